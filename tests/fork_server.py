"""Run Python programs in forks of a process that has imported torch and tfbridge already.

A fresh interpreter spends seconds on those imports. Here a *server* makes them once. For each
program it forks a *monitor*, which forks the program's process and reports how that ended. The
program ends as in any interpreter, with its exit handlers, traceback and exit code.

multiprocessing's fork server would not do: there is only one, which tests of start methods need
as it is, and its children know that they have a parent, which changes what tfbridge does.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor, wait

# Python and the preloaded libraries read these only once, so each setting gets its own server.
STARTUP_VARIABLES = "PYTHON", "LANG", "LC_", "NUMBA_", "OMP_", "CUDA_"

_server_lock = threading.Lock()


def run(arguments, env, timeout):
    """Run what `python *arguments` would, and return its exit code, stdout and stderr."""
    request = {"arguments": arguments, "env": env, "cwd": os.getcwd()}
    stdout, stdout_writer = os.pipe()
    stderr, stderr_writer = os.pipe()
    connection, monitor_end = socket.socketpair()
    with _server_lock, monitor_end:
        startup = frozenset(item for item in env.items() if item[0].startswith(STARTUP_VARIABLES))
        descriptors = [monitor_end.fileno(), stdout_writer, stderr_writer]
        socket.send_fds(_connect(startup), [b"!"], descriptors)
    os.close(stdout_writer)
    os.close(stderr_writer)

    with connection, connection.makefile() as replies, ThreadPoolExecutor(3) as pool:
        connection.sendall(json.dumps(request).encode() + b"\n")
        group = int(replies.readline())
        reads = [pool.submit(replies.readline), *(pool.submit(_read, n) for n in (stdout, stderr))]
        try:
            if wait(reads, timeout).not_done:
                raise subprocess.TimeoutExpired(arguments, timeout)
        except BaseException:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(group, signal.SIGKILL)
            raise
    exit_code, printed, errors = (read.result() for read in reads)
    return int(exit_code), printed, errors


def _read(descriptor):
    with open(descriptor) as pipe:
        return pipe.read()


@functools.cache
def _connect(startup):
    """Start a server with these environment variables, and return the socket to it."""
    connection, server_end = socket.socketpair()
    with server_end:
        server = subprocess.Popen(
            [sys.executable, "-c", "import fork_server; fork_server.serve()"],
            env={**os.environ, **dict(startup)},
            cwd="/",  # So that it imports nothing from a test's directory.
            stdin=server_end,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
    atexit.register(connection.close)
    atexit.register(server.wait)
    atexit.register(server.kill)
    return connection


def serve():
    """Be the server, until the socket on stdin closes. Only a program's process returns."""
    _preload()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Nobody waits for a monitor.
    with socket.socket(fileno=os.dup(0)) as requests:
        while True:
            _, descriptors, _, _ = socket.recv_fds(requests, 1, 3)
            if not descriptors:
                os._exit(0)
            if os.fork() == 0:
                break
            for descriptor in descriptors:
                os.close(descriptor)
    request = _monitor(*descriptors)
    _imitate_fresh_process(request)
    _execute(*request["arguments"])


def _preload():
    for module in "torch", "numba", "support":
        importlib.import_module(module)
    for name in "TFRecordShards", "Loader", "Mix", "Frames":
        getattr(sys.modules["tfbridge"], name)
    gc.freeze()  # Or each program would copy all these objects as it ends.


def _monitor(connection, stdout, stderr):
    """Fork the program's process, and return the request there. Report its exit code here."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setsid()
    with open(connection, "rb") as client:
        request = json.loads(client.readline())
        os.write(connection, b"%d\n" % os.getpgrp())
        if program := os.fork():
            _, status = os.waitpid(program, 0)
            os.write(connection, b"%d\n" % os.waitstatus_to_exitcode(status))
            os._exit(0)
    for number, descriptor in enumerate([os.open(os.devnull, os.O_RDONLY), stdout, stderr]):
        os.dup2(descriptor, number)
        os.close(descriptor)
    return request


def _imitate_fresh_process(request):
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    importlib.invalidate_caches()
    sys.modules["tempfile"].tempdir = None
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].default_generator.seed()


def _execute(first, *rest):
    """Do what Python does with `-c code`, `-m module` or a script, and their arguments."""
    if first == "-c":
        code, *arguments = rest
        sys.argv = ["-c", *arguments]
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        exec(compile(code, "<string>", "exec"), vars(main))
    elif first == "-m":
        sys.argv = list(rest)
        sys.path[0] = os.getcwd()
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = [first, *rest]
        sys.path[0] = os.path.dirname(os.path.realpath(first))
        runpy.run_path(first, run_name="__main__")
