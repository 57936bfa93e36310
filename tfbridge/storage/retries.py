"""Which failures of a remote store are worth another try, and how long to wait."""

from __future__ import annotations

import errno
import random
import re
import ssl
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

Result = TypeVar("Result")

ATTEMPTS, _FIRST_WAIT, _LONGEST_WAIT = 8, 0.1, 10.0
_LONGEST_ASKED_WAIT = 300  # The Hugging Face Hub rations requests in periods of this length.
_TRANSIENT_ERRNOS = errno.EBUSY, errno.EAGAIN, errno.EHOSTUNREACH, errno.ENETUNREACH
# By name, as each store brings its own HTTP client.
_TRANSIENT_CLASSES = {
    *("ConnectionError", "TimeoutError", "IncompleteRead", "IncompleteReadError"),
    *("ClientConnectionError", "ClientPayloadError", "HTTPClientError", "ContentLengthError"),
    *("TimeoutException", "NetworkError", "RemoteProtocolError", "ChunkedEncodingError"),
    *("Timeout", "ProxyError", "ServiceRequestError", "ServiceResponseError"),
}
_TRANSIENT_CODES = "RequestTimeout", "SlowDown", "Throttling"
_jitter = random.SystemRandom()  # Not the shared generator, which transforms are seeded in.


def retried(action: Callable[[], Result]) -> Result:
    """The result of `action`, which is tried again, after growing waits, on transient errors."""
    for attempt in range(ATTEMPTS - 1):
        try:
            return action()
        except Exception as error:
            if not is_transient(error):
                raise
            asked = _asked_wait(error)
        time.sleep(asked + min(_FIRST_WAIT * 2**attempt, _LONGEST_WAIT) * _jitter.uniform(0.5, 1))
    return action()


def is_transient(error: BaseException) -> bool:
    """Whether an error is worth another try.

    Its whole chain counts: fsspec reports a refused connection as a missing file.
    """
    chain = list(_chain(error))
    if any(isinstance(own, ssl.SSLCertVerificationError) for own in chain):
        return False
    # Before the status: aiohttp gives a body that was cut short a 400 of its own.
    if any(kind.__name__ in _TRANSIENT_CLASSES for own in chain for kind in type(own).__mro__):
        return True
    if (status := status_of(error)) is not None:
        is_slow = any(code in str(own) for own in chain for code in _TRANSIENT_CODES)
        return status in (408, 429, 500, 502, 503, 504) or (status == 400 and is_slow)
    return any(getattr(own, "errno", None) in _TRANSIENT_ERRNOS for own in chain)


def status_of(error: BaseException) -> int | None:
    """The HTTP status, wherever the store's client has put it."""
    for own in _chain(error):
        response = getattr(own, "response", None)
        metadata = response.get("ResponseMetadata", {}) if isinstance(response, dict) else {}
        places = (own, "status"), (own, "status_code"), (own, "code"), (response, "status_code")
        found = (getattr(holder, name, None) for holder, name in places)
        status = metadata.get("HTTPStatusCode") or next(filter(None, found), None)
        if isinstance(status, int) and status >= 400:
            return status
    return None


def _asked_wait(error: BaseException) -> int:
    """The seconds for which the server asked to be left alone."""
    headers: Any = getattr(getattr(error, "response", error), "headers", None) or {}
    ration = re.search(r"\br=0\s*;\s*t=(\d+)", headers.get("RateLimit", ""))
    seconds = ration[1] if ration else headers.get("Retry-After", "")
    return min(int(seconds), _LONGEST_ASKED_WAIT) if seconds.isdecimal() else 0


def root_cause(error: BaseException) -> BaseException:
    return list(_chain(error))[-1]


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(8):
        if error is None:
            return
        yield error
        error = error.__cause__
