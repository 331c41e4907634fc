"""An HTTP file system that retries a transient status, and takes only 404 for a missing file."""

from asyncio import sleep
from http import HTTPStatus
from typing import Any

from fsspec.implementations.http import HTTPFileSystem

from streampca.filesystem import retries

_MAX_RETRY_AFTER_SECONDS = 30


class StrictHTTPFileSystem(HTTPFileSystem):  # type: ignore[misc]
    """fsspec reports a denied or failed request as a file that does not exist."""

    def __init__(self, **storage_options: Any) -> None:
        super().__init__(**storage_options)
        client_options: dict[str, Any] = vars(self)["client_kwargs"]
        middlewares = (_retry_transient_status, *client_options.get("middlewares", ()))
        self.client_kwargs = client_options | {"middlewares": middlewares}

    async def _info(self, url: str, **options: Any) -> Any:
        try:
            return await super()._info(url, **options)
        except FileNotFoundError as error:
            cause = error.__cause__
            if cause is None or retries.get_http_status(cause) == HTTPStatus.NOT_FOUND:
                raise
        raise cause

    async def _exists(self, path: str, **options: Any) -> Any:
        return await super()._exists(path, **options | {"strict": True})


async def _retry_transient_status(request: Any, send: Any) -> Any:
    """An aiohttp middleware, which sees every request of every reader."""
    if request.method not in ("GET", "HEAD"):
        return await send(request)
    delays = iter(retries.RETRY_DELAYS)
    while retries.is_transient_status((response := await send(request)).status):
        response.release()
        if (delay_seconds := next(delays, None)) is None:
            raise retries.RetriedStatusError(response.status)
        if (retry_after := response.headers.get("Retry-After", "")).isdecimal():
            delay_seconds = max(delay_seconds, min(int(retry_after), _MAX_RETRY_AFTER_SECONDS))
        await sleep(delay_seconds)
    return response
