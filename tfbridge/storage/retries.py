"""Which failures of a remote store are worth another try, and how long to wait."""

from __future__ import annotations

import errno
import random
import re
import ssl
import time
from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import TypeVar

Result = TypeVar("Result")

ATTEMPTS = 8
# In seconds.
_FIRST_WAIT = 0.1
_LONGEST_WAIT = 10.0
_LONGEST_REQUESTED_WAIT = 300  # The Hugging Face Hub rations requests in periods of this length.

_MAX_CHAIN_LENGTH = 8
_TRANSIENT_STATUSES = 408, 429, 500, 502, 503, 504
_TRANSIENT_ERRNOS = errno.EBUSY, errno.EAGAIN, errno.EHOSTUNREACH, errno.ENETUNREACH
# By name, as each store brings its own HTTP client.
_TRANSIENT_CLASSES = {
    "ChunkedEncodingError",
    "ClientConnectionError",
    "ClientPayloadError",
    "ConnectionError",
    "ContentLengthError",
    "HTTPClientError",
    "IncompleteRead",
    "IncompleteReadError",
    "NetworkError",
    "ProxyError",
    "RemoteProtocolError",
    "ServiceRequestError",
    "ServiceResponseError",
    "Timeout",
    "TimeoutError",
    "TimeoutException",
}
# Codes that come with status 400. They are sought in messages: clients share no field for them.
_TRANSIENT_CODES = "RequestTimeout", "SlowDown", "Throttling"
_jitter = random.SystemRandom()  # Not the shared generator, which is seeded for transforms.


def call_with_retries(action: Callable[[], Result]) -> Result:
    """Return the result of `action`. After a transient error, wait ever longer and try again."""
    for attempt in range(ATTEMPTS - 1):
        try:
            return action()
        except Exception as error:
            if not is_transient(error):
                raise
            requested_wait = _requested_wait(error)
        backoff = min(_FIRST_WAIT * 2**attempt, _LONGEST_WAIT)
        time.sleep(requested_wait + backoff * _jitter.uniform(0.5, 1))
    return action()


def is_transient(error: BaseException) -> bool:
    """Return whether an error is worth another try.

    Its causes count too: fsspec reports a refused connection as a missing file.
    """
    chain = _cause_chain(error)
    if any(isinstance(cause, ssl.SSLCertVerificationError) for cause in chain):
        return False
    # Before the status: aiohttp gives a body that was cut short a 400 of its own.
    if any(_has_transient_class(cause) for cause in chain):
        return True
    status = status_of(error)
    if status is None:
        return any(getattr(cause, "errno", None) in _TRANSIENT_ERRNOS for cause in chain)
    if status == HTTPStatus.BAD_REQUEST:
        return any(_has_transient_code(cause) for cause in chain)
    return status in _TRANSIENT_STATUSES


def status_of(error: BaseException) -> int | None:
    """Return the HTTP error status of an error or of one of its causes, if any has one."""
    for cause in _cause_chain(error):
        status = _find_status_field(cause)
        if isinstance(status, int) and status >= HTTPStatus.BAD_REQUEST:
            return status
    return None


def root_cause(error: BaseException) -> BaseException:
    """Return the error that led to all the others in the chain of `error`."""
    return _cause_chain(error)[-1]


def _has_transient_class(error: BaseException) -> bool:
    return any(cls.__name__ in _TRANSIENT_CLASSES for cls in type(error).__mro__)


def _has_transient_code(error: BaseException) -> bool:
    return any(code in str(error) for code in _TRANSIENT_CODES)


def _find_status_field(error: BaseException) -> object:
    """Return the first that is set of the fields in which the stores' clients put a status."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # As botocore gives it.
        metadata = response.get("ResponseMetadata", {})
        if status := metadata.get("HTTPStatusCode"):
            return status
    for name in ("status", "status_code", "code"):
        if status := getattr(error, name, None):
            return status
    return getattr(response, "status_code", None)


def _requested_wait(error: BaseException) -> int:
    """Return the seconds for which the server asked to be left alone."""
    response = getattr(error, "response", error)
    headers: Mapping[str, str] = getattr(response, "headers", None) or {}
    # "r" is the number of requests that remain, and "t" the seconds until there are more.
    if used_up := re.search(r"\br=0\s*;\s*t=(\d+)", headers.get("RateLimit", "")):
        seconds = used_up[1]
    else:
        seconds = headers.get("Retry-After", "")
    if not seconds.isdecimal():
        return 0
    return min(int(seconds), _LONGEST_REQUESTED_WAIT)


def _cause_chain(error: BaseException) -> list[BaseException]:
    """Return the error, its cause, that one's cause, and so on."""
    chain = [error]
    while error.__cause__ is not None and len(chain) < _MAX_CHAIN_LENGTH:
        error = error.__cause__
        chain.append(error)
    return chain
