"""The engine's end of the proxy: one address, and what is changed of a request on its way there."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, closing

import h11
import httpx
from starlette.types import Scope

from ..errors import RequestError
from .exchange import Exchange

Headers = list[tuple[bytes, bytes]]

CONNECT_SECONDS = 10  # there is no other limit: only the client knows how long a reply is worth
NEXT_ADDRESS_SECONDS = 0.25
PORTS = {"http": 80, "https": 443}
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

    def __init__(self, root: httpx.URL, has_keys: bool, engine_key: str | None) -> None:
        self._root = root
        self._prefix = root.raw_path.rstrip(b"/")
        self._tls = httpx.create_ssl_context() if root.scheme == "https" else None
        self._address: str | None = None  # of its name, that answered last
        self._replaced = (b"host", b"expect", b"content-length", *(KEY_HEADERS if has_keys else ()))
        self._own_headers = [(b"host", root.netloc), (b"connection", b"close")]
        if has_keys and engine_key:
            self._own_headers.append((b"authorization", f"Bearer {engine_key}".encode()))

    def check_target(self, scope: Scope) -> None:
        """Raises a RequestError for a target that names another host, or climbs out of the address's path."""
        climbs = self._prefix and ".." in scope["path"].replace("\\", "/").split("/")
        if climbs or not scope["raw_path"].startswith(b"/"):
            raise RequestError("The target must be a plain path on this server", None, "invalid_value")

    @asynccontextmanager
    async def exchange(
        self, scope: Scope, body: AsyncIterator[bytes], length: int | None, readable: bool
    ) -> AsyncIterator[Exchange]:
        """Sends the request. `length` overrules the client's, and `readable` asks for no compression."""
        dropped = (*self._replaced, *([b"accept-encoding"] if readable else ()))
        headers = [*self._own_headers, *end_to_end(scope["headers"], dropped), *framing(scope, length)]
        query = b"?" + scope["query_string"] if scope["query_string"] else b""
        target = self._prefix + scope["raw_path"] + query
        with closing(await self._connect()) as exchange:
            await exchange.send(h11.Request(method=scope["method"], target=target, headers=headers), body)
            yield exchange

    async def _connect(self) -> Exchange:
        """The address is kept until it fails: looking up `localhost` and trying IPv6 first takes time."""
        name = self._root.raw_host.decode()
        if address := self._address:
            try:
                return await self._connect_to(address, name)
            except OSError:
                self._address = None
        return await self._connect_to(name, name)

    async def _connect_to(self, host: str, name: str) -> Exchange:
        async with asyncio.timeout(CONNECT_SECONDS):
            transport, exchange = await asyncio.get_running_loop().create_connection(
                Exchange,
                host,
                self._root.port or PORTS[self._root.scheme],
                ssl=self._tls,
                server_hostname=name if self._tls else None,
                happy_eyeballs_delay=None if host == self._address else NEXT_ADDRESS_SECONDS,
            )
        self._address = (transport.get_extra_info("peername") or [None])[0]
        return exchange


def framing(scope: Scope, length: int | None) -> Headers:
    given = dict(scope["headers"])
    if length is not None:
        return [(b"content-length", b"%d" % length)] if length or b"content-length" in given else []
    if b"transfer-encoding" in given:
        return [(b"transfer-encoding", b"chunked")]
    return [(b"content-length", given[b"content-length"])]
