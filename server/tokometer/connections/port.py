"""Accepts connections, as many as the limit on open files allows."""

import asyncio
import logging
import math
import resource
import socket
from itertools import islice

import psutil
from hypercorn import Config
from hypercorn.asyncio.worker_context import WorkerContext
from starlette.types import ASGIApp

from ..heap import Trimmer
from .connection import READ_BYTES, Connection, Site
from .turnstile import Turnstile

log = logging.getLogger("tokometer.http")

RESERVED_FILES = 64  # for /proc, checkpoints, imports and the pipes to child processes
LEAST_SHARE = 0.25  # of a limit so low that the reserve would leave less for connections
ACCEPTS_PER_TURN = 8  # so that a crowd that arrives at once does not make one turn of the loop long
RETRY_SECONDS = 0.5  # nothing tells us when another file closes, or when the limit is raised
EPISODE_GAP_SECONDS = 60


class Port:
    """Serves an application on a listening socket, which it owns.

    Connections may take the limit on open files, less a reserve. When there is no room for a new one, those
    that have been idle longest are closed. If none is idle, it waits in the kernel's backlog. No request
    or response is dropped to make room. One line is logged for each episode of this.
    """

    def __init__(self, listener: socket.socket, app: ASGIApp, client_timeout: float) -> None:
        self._listener = listener
        context = WorkerContext(max_requests=None)
        self._site = Site(app, client_timeout, Config(), context, Turnstile(READ_BYTES), Trimmer())
        self._loop = asyncio.get_running_loop()
        self._other_files = psutil.Process().num_fds()
        self._sockets = 0  # counted from `accept`, which is a little before each has its Connection
        self._connections: set[Connection] = set()
        self._spare: dict[Connection, None] = {}  # the longest idle first
        self._tasks: set[asyncio.Task[None]] = set()
        self._retry: asyncio.TimerHandle | None = None  # set while accepting is paused
        self._last_shortage = -math.inf

    async def serve(self, until: asyncio.Event) -> None:
        """After `until`, close the port and each connection that is idle, and wait for the others."""
        self._listener.setblocking(False)
        self._loop.add_reader(self._listener, self._accept)
        try:
            await until.wait()
        finally:
            self._resume()  # which leaves no timer behind
            self._loop.remove_reader(self._listener)
            self._listener.close()
        await self._site.context.terminated.set()
        for connection in list(self._connections):
            connection.close_if_idle()
        if self._tasks:
            await asyncio.wait(self._tasks)

    def _accept(self) -> None:
        """Called when at least one client is waiting."""
        room = self._capacity() - self._sockets
        if room <= 0:
            return self._make_room(1 - room, "no room for more under the limit on open files")
        for attempt in range(min(room, ACCEPTS_PER_TURN)):
            try:
                client, _ = self._listener.accept()
            except (BlockingIOError, ConnectionError):
                break
            except OSError as error:
                if attempt == 0:  # a later one fails in this way even if nobody is waiting
                    self._make_room(RESERVED_FILES, str(error.strerror))
                break
            self._sockets += 1
            task = self._loop.create_task(self._run(client))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        return None

    def _capacity(self) -> int:
        """The limit is read each time, since it can be changed from outside."""
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        return max(limit - self._other_files - RESERVED_FILES, math.ceil(limit * LEAST_SHARE))

    def _make_room(self, wanted: int, reason: str) -> None:
        now = self._loop.time()
        if now - self._last_shortage > EPISODE_GAP_SECONDS:
            log.warning(
                "Out of file descriptors with %d connections open (%s): idle ones are closed, "
                "and new ones wait; raise `ulimit -n`",
                self._sockets,
                reason,
            )
        self._last_shortage = now
        self._loop.remove_reader(self._listener)
        self._retry = self._loop.call_later(RETRY_SECONDS, self._resume)
        idle = (connection for connection in self._spare if not connection.has_work_in_transit)
        for connection in list(islice(idle, wanted)):
            connection.release()

    def _resume(self) -> None:
        if self._retry:
            self._retry.cancel()
            self._retry = None
            self._loop.add_reader(self._listener, self._accept)

    async def _run(self, client: socket.socket) -> None:
        try:
            reader, writer = await asyncio.open_connection(sock=client, limit=READ_BYTES)
        except OSError:
            client.close()
            self._sockets -= 1
            return
        # asyncio's transport would read 256 KiB at a time, whatever the limit. A replica has uvloop's.
        if hasattr(writer.transport, "max_size"):
            writer.transport.max_size = READ_BYTES
        connection = Connection(self._site, reader, writer, self._connection_changed)
        self._connections.add(connection)
        await connection.run()

    def _connection_changed(self, connection: Connection) -> None:
        self._spare.pop(connection, None)
        if connection.released.is_set():
            self._connections.remove(connection)
            self._sockets -= 1
            self._resume()
        elif connection.spare:
            self._spare[connection] = None
            self._resume()
