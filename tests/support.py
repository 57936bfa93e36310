"""Data and processes for tests."""

import contextlib
import gzip
import io
import os
import re
import signal
import struct
import subprocess
import sys
import textwrap
from pathlib import Path

import fork_server
import google_crc32c
import numpy as np
import pytest
import simplejpeg
from PIL import Image

import tfbridge
from tfbridge import FixedLen, RecordWriter, encode_example

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
BACKENDS = ["python", "numba", pytest.param("tensorflow", marks=pytest.mark.tensorflow)]
ID = {"id": FixedLen((), "int64")}
# From TensorFlow's types.proto.
DTYPE_CODES = {
    "float32": 1,
    "float64": 2,
    "int32": 3,
    "uint8": 4,
    "int16": 5,
    "int8": 6,
    "complex64": 8,
    "int64": 9,
    "bool": 10,
    "uint16": 17,
    "complex128": 18,
    "float16": 19,
    "uint32": 22,
    "uint64": 23,
}
NUMPY_DTYPES = list(DTYPE_CODES)
TORCH_ONLY_DTYPES = [
    "bfloat16",
    "complex32",
    *(f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")),
]


def varint(value):
    """Encode a protobuf integer. These writers share no code with tfbridge, and so check it."""
    encoded = bytearray()
    while value >= 128:
        value, low_bits = divmod(value, 128)
        encoded.append(128 + low_bits)
    encoded.append(value)
    return bytes(encoded)


def integer_field(number, value):
    """Encode a protobuf field that holds an integer. Protobuf leaves out a zero."""
    return varint(number << 3) + varint(value) if value else b""


def delimited(number, content):
    """Encode a protobuf field that holds bytes or a message."""
    return varint(number << 3 | 2) + varint(len(content)) + content


def checksum(data):
    """Return the four bytes of TFRecord's masked CRC-32C."""
    crc = google_crc32c.value(data)
    rotated = crc >> 15 | crc << 17
    return struct.pack("<I", (rotated + 0xA282EAD8) % 2**32)


def frame_header(length):
    """Return the bytes before a TFRecord payload of this length."""
    packed = struct.pack("<Q", length)
    return packed + checksum(packed)


def framed(record):
    """Return the TFRecord frame of a payload, or of a dict as an Example."""
    payload = encode_example(record) if isinstance(record, dict) else record
    return frame_header(len(payload)) + payload + checksum(payload)


def write(path, records, compression=None):
    with RecordWriter(path, compression) as writer:
        for record in records:
            writer.write(record)
    return path


def write_unchecked(path, records):
    """For records whose keys change type, which a writer refuses as mappings."""
    return write(path, (encode_example(r) if isinstance(r, dict) else r for r in records))


def numbered(directory, *sizes, compression=None):
    """Shards of the given sizes, whose records have the ids 0, 1, 2, ..."""
    first = 0
    for shard, size in enumerate(sizes):
        records = ({"id": number} for number in range(first, first + size))
        write(directory / f"part-{shard}", records, compression)
        first += size
    return directory


def shards(paths, features=ID, **options):
    return tfbridge.TFRecordShards(paths, features, **options)


def ids(items):
    """The ids in examples or batches, in one list."""
    return [number for item in items for number in item["id"].reshape(-1).tolist()]


def epoch_steps(paths, epoch, **options):
    """The ids in each batch of one shuffled epoch."""
    dataset = shards(paths, shuffle=True, **options)
    dataset.set_epoch(epoch)
    return [ids([batch]) for batch in dataset]


def contents(directory):
    """Every file below a directory, hidden ones too, by relative path."""
    files = (path for path in sorted(directory.rglob("*")) if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}


def stored_ids(paths):
    return [int(tfbridge.decode_example(data)["id"][0]) for data in tfbridge.read_records(paths)]


def original_windows(tokens, length, stride):
    """The rule of the program that `tfbridge windows` replaces, step by step."""
    windows, start = [], 0
    while start < len(tokens) - length:
        windows.append(tokens[start : start + length])
        start += stride
    return windows + [tokens[start:]] * (start < len(tokens) - length // 2)


def saved_as_people_do(text):
    return {
        "BOM": text.encode("utf-8-sig"),
        "UTF-16": text.replace("\n", "\r\n").encode("utf-16"),
        "UTF-16 without a mark": text.encode("utf-16-be"),
        "UTF-32": text.encode("utf-32"),
        "CRLF": text.replace("\n", "\r\n").encode(),
        "CR": text.replace("\n", "\r").encode(),
        "no final newline": text.rstrip("\n").encode(),
        "blank lines": ("\n" + text.replace("\n", "\n\n  \n", 1) + "\n\n").encode(),
        "joined files": text.replace("\n", "\n\ufeff", 1).encode("utf-8-sig"),
        "gzip": gzip.compress(text.encode("utf-16")),
    }


def plain(item):
    """Nested lists and dicts of Python values, whatever held them."""
    if isinstance(item, dict):
        return {key: plain(value) for key, value in item.items()}
    if hasattr(item, "tolist"):
        return item.tolist()
    return item if isinstance(item, (bytes, str, int, float)) else [plain(part) for part in item]


def last_score(output):
    """The last "(correct of seen)" that an example printed."""
    return tuple(map(int, re.findall(r"\((\d+) of (\d+)\)", output)[-1]))


def drained(loader):
    """`list(loader)`. After an error, PyTorch would wait 5 s for each worker, in a later test."""
    batches = iter(loader)
    try:
        return list(batches)
    finally:
        if loader.num_workers:
            batches._shutdown_workers()


def picture(height, width, seed=0):
    """Smooth colours with some noise: like a photograph, it shows any shift or flip."""
    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(0, 256, (9, 9, 3), np.uint8))
    smooth = np.array(coarse.resize((width, height), Image.BICUBIC), int)
    return Image.fromarray((smooth + rng.integers(-20, 20, smooth.shape)).clip(0, 255).astype("u1"))


def encoded(image, format="JPEG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def serialized(array):
    """The bytes of `tf.io.serialize_tensor`, as the tests against TensorFlow confirm."""
    dtype = integer_field(1, DTYPE_CODES[array.dtype.name])
    dimensions = b"".join(delimited(2, integer_field(1, size)) for size in array.shape)
    content = delimited(4, array.tobytes()) if array.size else b""
    return dtype + delimited(2, dimensions) + content


def jpeg_kinds(image):
    inks = np.dstack([np.array(image), np.array(image.convert("L"))])
    plain, cmyk = encoded(image), encoded(Image.frombytes("CMYK", image.size, inks.tobytes()))
    tables = plain.index(b"\xff\xdb")
    rotated = Image.Exif()
    rotated[0x0112] = 6
    thumbnail = encoded(picture(8, 8))
    return {
        "4:2:0": plain,
        "4:2:2": encoded(image, subsampling=1),
        "4:4:4": encoded(image, subsampling=0, quality=100),
        "4:4:0": simplejpeg.encode_jpeg(np.array(image), colorsubsampling="440"),
        "4:1:1": simplejpeg.encode_jpeg(np.array(image), colorsubsampling="411"),
        "grey": encoded(image.convert("L")),
        "progressive": encoded(image, progressive=True),
        "restart markers": encoded(image, restart_marker_blocks=3),
        "CMYK": cmyk,
        "CMYK without Adobe's marker": cmyk.replace(b"Adobe", b"Other"),
        "YCCK": simplejpeg.encode_jpeg(inks, colorspace="CMYK"),
        "rotated by EXIF": encoded(image, exif=rotated),
        "with a thumbnail": encoded(image, comment=thumbnail),
        "bytes after the end": plain + b"trailer",
        "bytes before the end": plain[:-2] + bytes(40) + plain[-2:],
        "bytes in the header": plain[:tables] + b"junk" + plain[tables:],
        "unknown JFIF version": plain.replace(b"JFIF\0\x01", b"JFIF\0\x02"),
    }


def one_crop(pixels, height, width, boxes, seeds):
    sizes, cuts = np.array([[height, width]]), np.array([0, len(boxes)])
    return tuple(pixels.sample_crops(sizes, boxes, cuts, seeds[None])[0].tolist())


def image_records(images):
    return [
        {"image/encoded": image, "image/class/label": number % 1000 + 1}
        for number, image in enumerate(images)
    ]


def environment(changes):
    """Return the variables with which a child imports this checkout and these helpers."""
    inherited = filter(None, [os.environ.get("PYTHONPATH")])
    paths = os.pathsep.join([str(ROOT), str(ROOT / "tests"), *inherited])
    return {**os.environ, "PYTHONPATH": paths, **(changes or {})}


def run(*command, env=None, check=True, launcher=(), timeout=300):
    """Run Python with these arguments. A hang fails the test, and leaves no process behind."""
    process = subprocess.Popen(
        [*launcher, sys.executable, *map(str, command)],
        env=environment(env),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    except BaseException:
        process.terminate()  # torchrun stops its ranks on this signal.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(40)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        raise
    assert not check or process.returncode == 0, stderr
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


def without_packages(directory, *names):
    """The `env` in which Python, and any Python that it starts, cannot import these."""
    code = f"import sys\nsys.modules.update(dict.fromkeys({names!r}))"
    (directory / "sitecustomize.py").write_text(code)
    return {"PYTHONPATH": str(directory)}


def run_code(code, *arguments, **options):
    return run("-c", textwrap.dedent(code), *arguments, **options)


def fork(*command, env=None, check=True, timeout=300):
    """Like `run`, but seconds quicker: in a fork of a process that has imported torch and tfbridge.

    Use `run` where the interpreter is the subject: what gets imported, first runs, kernel caches,
    start methods, signals and launchers. Use it too for ranks that must agree with each other,
    because forks share one hash seed.
    """
    code, stdout, stderr = fork_server.run(list(map(str, command)), environment(env), timeout)
    assert not check or code == 0, stderr
    return subprocess.CompletedProcess(command, code, stdout, stderr)


def fork_code(code, *arguments, **options):
    return fork("-c", textwrap.dedent(code), *arguments, **options)


def end_process_group():
    """torch 2.1 deadlocks if a Gloo thread frees a gather's tensors while the group is ending.

    A barrier refers to the work before it, so holding the barrier leaves that to this thread.
    """
    import torch.distributed as dist

    barrier = dist.barrier(async_op=True)
    barrier.wait()
    dist.destroy_process_group()


def torchrun(ranks, script, *arguments, checks_memory=False, **options):
    """Run a job. With `checks_memory`, a rank aborts if anything allocates without the GIL."""
    launch = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", ranks]
    if checks_memory:  # Only in the ranks: torchrun 2.1 itself would abort.
        launch += ["--no-python", "env", "PYTHONMALLOC=debug", sys.executable]
    return run("-m", "torch.distributed.run", *launch, script, *arguments, **options)


def torchrun_example(ranks, script, *arguments, **options):
    return torchrun(ranks, ROOT / "tests" / "example_script.py", script, *arguments, **options)
