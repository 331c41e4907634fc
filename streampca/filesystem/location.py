"""Paths and URLs: one canonical name for each location, without credentials."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from http import HTTPStatus
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from streampca.errors import NotFoundError, ReadError, StreamPCAError, create_missing_extra_error
from streampca.filesystem.retries import call_with_retries, get_http_status
from streampca.options import PathLike

_EXTRA_BY_PROTOCOL = {"s3": "s3", "s3a": "s3", "http": "http", "https": "http"}
ACCESS_DENIED = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
_HTTP_PROTOCOLS = ("http", "https")
_USER_INFO = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"(https?://[^\s?'\"]*)\?[^\s'\"]*")
_SECRET_WORDS = ("key", "secret", "token", "pass", "auth", "credential", "cookie", "connection")


def strip_credentials(text: str) -> str:
    """Remove the user, password and query from every URL in ``text``."""
    return _QUERY.sub(r"\1", _USER_INFO.sub("", text))


def _find_secrets(options: Any, is_secret: bool = False) -> Iterator[str]:
    if isinstance(options, Mapping):
        for key, value in options.items():
            yield from _find_secrets(
                value, is_secret or any(w in str(key).lower() for w in _SECRET_WORDS)
            )
    elif is_secret and isinstance(options, str) and len(options) > 3:
        yield options


@dataclass(frozen=True, repr=False)
class Location:
    """``path`` within the file system ``fs``. ``label`` is the user's spelling, for messages."""

    fs: Any
    path: str
    label: str

    @staticmethod
    def parse(path_or_url: PathLike, storage_options: Mapping[str, Any] | None = None) -> Location:
        text = os.fspath(path_or_url)
        label = strip_credentials(text)
        if not text:
            raise StreamPCAError("The path is empty. Pass a file path or a URL.")
        if "://" not in text:
            return Location(LocalFileSystem(), os.path.abspath(os.path.expanduser(text)), label)
        protocol = text.split("://")[0].split("::")[-1]
        # A cached listing would hide files that were added later.
        default_options: dict[str, Any] = (
            {"use_listings_cache": False} if protocol in ("s3", "s3a", "gs", "gcs") else {}
        )
        options = {**default_options, **(storage_options or {})}
        if protocol in ("s3", "s3a") and "::" not in text:
            # Otherwise s3fs sends a HEAD before each GET, to decide whether to split it.
            options.setdefault("max_concurrency", 1)
            # The client's default of ten connections would queue the reads that are in flight.
            options["config_kwargs"] = {
                "max_pool_connections": 128,
                **(options.get("config_kwargs") or {}),
            }
        try:
            if protocol in _HTTP_PROTOCOLS and "::" not in text.split("://")[0]:
                from streampca.filesystem.http import StrictHTTPFileSystem

                fs, path = StrictHTTPFileSystem(**options.pop(protocol, {}), **options), text
            else:
                fs, path = fsspec.core.url_to_fs(text, **options)
        except ImportError as error:
            if protocol in _EXTRA_BY_PROTOCOL:
                raise create_missing_extra_error(
                    f"Opening {label}", _EXTRA_BY_PROTOCOL[protocol]
                ) from None
            raise StreamPCAError(f"Cannot open {label}: {error}") from None
        except (ValueError, TypeError, OSError) as error:
            reason = _format_redacted_error(error, storage_options)
            raise StreamPCAError(f"Cannot open {label}: {reason}") from None
        return Location(fs, path.rstrip("/"), label)

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    @property
    def canonical_name(self) -> str:
        """The same text for every spelling of this location."""
        if self.is_local:
            return os.path.realpath(self.path)
        return strip_credentials(self.fs.unstrip_protocol(self.path))

    @property
    def suffix(self) -> str:
        return os.path.splitext(strip_credentials(self.path))[1].lower()

    def __truediv__(self, child: str) -> Location:
        label = f"{self.label.rstrip('/')}/{child}"
        return replace(self, path=f"{self.path}/{child}", label=label)

    def with_path(self, path: str) -> Location:
        """Another path in the same file system, such as a match of this pattern."""
        is_relative = self.is_local and not os.path.isabs(self.label)
        label = os.path.relpath(path) if is_relative else path
        if not self.is_local:
            label = strip_credentials(self.fs.unstrip_protocol(path))
        return replace(self, path=path.rstrip("/"), label=label)

    def get_hidden_sibling(self, suffix: str) -> Location:
        """Return a hidden path in the same directory, which directory and glob sources skip."""
        directory, _, basename = self.path.rpartition("/")
        return replace(self, path=f"{directory}/.{basename}.{suffix}")

    def resolve_links(self) -> Location:
        """Follow symbolic links, so that a write replaces the link's target."""
        return replace(self, path=self.canonical_name) if self.is_local else self

    def exists(self) -> bool:
        """Whether the path exists. A failed request raises, where fsspec would return False."""
        try:
            call_with_retries(lambda: self.fs.info(self.path))
        except FileNotFoundError, NotADirectoryError:
            return False
        except Exception as error:
            raise ReadError(f"Cannot reach {self.label}: {self.describe_error(error)}") from None
        return True

    def create_not_found_error(self) -> NotFoundError:
        status = " (HTTP 404 Not Found)" if "http" in self.fs.protocol else ""
        return NotFoundError(f"{self.label} does not exist{status}.")

    def describe_error(self, error: BaseException) -> str:
        """Format ``error`` as one sentence, with credentials redacted."""
        return _format_redacted_error(error, getattr(self.fs, "storage_options", None))

    def __repr__(self) -> str:
        return self.label


def _format_redacted_error(error: BaseException, options: Any) -> str:
    os_message = error.strerror if isinstance(error, OSError) else None
    text = strip_credentials(os_message or str(error) or type(error).__name__)
    for secret in _find_secrets(options):
        text = text.replace(secret, "***")
    text = " ".join(text.split()).rstrip(".")
    if (status := get_http_status(error)) is None:
        return f"{text}."
    phrase = f" {HTTPStatus(status).phrase}" if status in HTTPStatus else ""
    # An object store explains the status, whereas aiohttp's message only repeats it.
    detail = "" if text.startswith(f"{status}, ") else f" ({text})"
    advice = " Check the credentials in storage_options." if status in ACCESS_DENIED else ""
    return f"HTTP {status}{phrase}{detail}.{advice}"


def are_nested(first: str, second: str) -> bool:
    """Whether two names are the same location, or one contains the other."""
    first, second = first.split("::")[0] + "/", second.split("::")[0] + "/"
    return first.startswith(second) or second.startswith(first)
