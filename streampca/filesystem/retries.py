"""Bounded retries of requests to a remote store."""

import time
from collections.abc import Callable
from http import HTTPStatus

RETRY_DELAYS = (0.1, 0.4, 1.2)
_PERMANENT_ERRORS = (
    PermissionError,
    FileNotFoundError,
    IsADirectoryError,
    NotADirectoryError,
    ValueError,
    TypeError,
    KeyError,
)


class RetriedStatusError(Exception):
    """Every attempt at a request gave a transient HTTP status."""

    def __init__(self, status: int) -> None:
        super().__init__(status)
        self.status = status

    def __str__(self) -> str:
        return f"after {len(RETRY_DELAYS) + 1} attempts"


def is_transient_status(status: int) -> bool:
    # A server without HEAD answers 501, and fsspec then sends a GET.
    is_server_error = status >= 500 and status != HTTPStatus.NOT_IMPLEMENTED
    return is_server_error or status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


def is_transient_error(error: Exception) -> bool:
    """Each store's client has its own types of transient error, so the others are listed."""
    if isinstance(error, (RetriedStatusError, *_PERMANENT_ERRORS)):
        return False
    return (status := get_http_status(error)) is None or is_transient_status(status)


def get_http_status(error: BaseException | None) -> int | None:
    """The error status behind ``error``, which a file system or a reader may have wrapped."""
    while error is not None:
        # aiohttp's errors have a status, and botocore's have the parsed response.
        status, response = getattr(error, "status", None), getattr(error, "response", None)
        if isinstance(response, dict):
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        if isinstance(status, int) and status >= 400:
            return status
        error = error.__cause__ or (error.__context__ if error.__suppress_context__ else None)
    return None


def call_with_retries[T](request: Callable[[], T]) -> T:
    for delay_seconds in RETRY_DELAYS:
        try:
            return request()
        except Exception as error:
            if not is_transient_error(error):
                raise
            time.sleep(delay_seconds)
    return request()
