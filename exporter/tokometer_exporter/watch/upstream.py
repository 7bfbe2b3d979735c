"""The engine's end of the proxy: one address, and what is changed of a request on its way there."""

from collections.abc import AsyncIterator, Iterable

import httpx
from starlette.types import Scope

from ..errors import RequestError

Headers = list[tuple[bytes, bytes]]

CONNECT_SECONDS = 10
TIMEOUTS = {"connect": CONNECT_SECONDS}  # only the client knows how long a reply is worth waiting for
HOP_BY_HOP = (
    b"connection",
    b"keep-alive",
    b"proxy-authenticate",
    b"proxy-authorization",
    b"proxy-connection",
    b"te",
    b"trailer",
    b"transfer-encoding",
    b"upgrade",
)
KEY_HEADERS = (b"authorization", b"x-api-key")


def end_to_end(headers: Iterable[tuple[bytes, bytes]], without: Iterable[bytes] = ()) -> Headers:
    """Without those that are about one connection."""
    headers = list(headers)
    named = b",".join(value for name, value in headers if name.lower() == b"connection")
    dropped = {*HOP_BY_HOP, *without, *(name.strip() for name in named.lower().split(b","))}
    return [(name, value) for name, value in headers if name.lower() not in dropped]


class Upstream:
    """Sends requests to the engine's address, whatever their targets and headers name.

    If the watcher has keys of its own, a client's stays here, and the engine gets `engine_key`. Otherwise
    the client's passes, and `engine_key` never does: it would open the engine to anyone.
    """

    def __init__(
        self, root: httpx.URL, transport: httpx.AsyncBaseTransport, has_keys: bool, engine_key: str | None
    ) -> None:
        self._root = root
        self._prefix = root.raw_path.rstrip(b"/")
        self._transport = transport
        self._replaced = (b"host", b"expect", b"content-length", *(KEY_HEADERS if has_keys else ()))
        self._own_headers = [(b"host", root.netloc)]
        if has_keys and engine_key:
            self._own_headers.append((b"authorization", f"Bearer {engine_key}".encode()))

    def check_target(self, scope: Scope) -> None:
        """Raises a RequestError for a target that names another host, or climbs out of the address's path."""
        climbs = self._prefix and ".." in scope["path"].replace("\\", "/").split("/")
        if climbs or not scope["raw_path"].startswith(b"/"):
            raise RequestError("The target must be a plain path on this server", None, "invalid_value")

    async def send(self, scope: Scope, body: bytes | AsyncIterator[bytes], readable: bool) -> httpx.Response:
        """Returns once the head has come. `readable` asks for a body that is not compressed."""
        given = dict(scope["headers"])
        headers = self._own_headers + end_to_end(
            scope["headers"], (*self._replaced, *([b"accept-encoding"] if readable else ()))
        )
        if isinstance(body, bytes):
            if body or b"content-length" in given:
                headers.append((b"content-length", b"%d" % len(body)))
        elif b"transfer-encoding" in given:
            headers.append((b"transfer-encoding", b"chunked"))
        else:
            headers.append((b"content-length", given[b"content-length"]))
        query = b"?" + scope["query_string"] if scope["query_string"] else b""
        request = httpx.Request(
            scope["method"],
            self._root,
            headers=headers,
            stream=httpx.ByteStream(body) if isinstance(body, bytes) else Pieces(body),
            extensions={"target": self._prefix + scope["raw_path"] + query, "timeout": TIMEOUTS},
        )
        return await self._transport.handle_async_request(request)


class Pieces(httpx.AsyncByteStream):
    def __init__(self, pieces: AsyncIterator[bytes]) -> None:
        self._pieces = pieces

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self._pieces
