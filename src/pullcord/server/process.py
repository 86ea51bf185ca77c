"""Running the app as a process: its socket, its signals, and a drain that still answers."""

import asyncio
import contextlib
import socket
import sys
from collections.abc import Awaitable, Callable
from types import FrameType
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from pullcord.core.errors import UsageError
from pullcord.server.app import App, lifecycle_of
from pullcord.server.http.access import Access
from pullcord.server.http.guard import HEADERS_TIMEOUT_S
from pullcord.server.http.replies import STALL_S

_BACKLOG = 4096
_MAX_HEADER_BYTES = 64 * 2**10
_HEADERS_TOO_LARGE = 431
_WANTED_FILES = 65536
_LAST_REPLIES_S = 3
_SMALL_READ_BYTES, _LARGE_READ_BYTES = 2**12, 2**18


async def serve(app: App, host: str, port: int, on_ready: Callable[[str], Awaitable[None]]) -> None:
    """Serve until SIGTERM or SIGINT, and drain. A second signal cuts the drain short."""
    listener, url = await listen(lifecycle_of(app).access, host, port)
    with listener:
        server = _Server(app, lambda: on_ready(url))
        with server.capture_signals():
            async with app:
                await server.serve([listener])


async def listen(access: Access, host: str, port: int) -> tuple[socket.socket, str]:
    """A listening socket and its URL, if the access rules allow that address."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError):
        raise UsageError(f"{host!r:.80} is not an address to listen on.") from None
    await access.check_listener(str(address[0]))
    try:
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except OSError as error:
        why = str(error.strerror).partition(" (")[0]
        raise UsageError(f"Cannot listen on {host}:{port} ({why}); try another --port.") from None
    _tune(listener)
    name = f"[{address[0]}]" if family == socket.AF_INET6 else address[0]
    return listener, f"http://{name}:{listener.getsockname()[1]}"


def config_for(app: ASGIApp, **more: Any) -> uvicorn.Config:
    """The settings of every HTTP server that the command runs."""
    return uvicorn.Config(
        app,
        interface="asgi3",
        http=_Connection,
        h11_max_incomplete_event_size=_MAX_HEADER_BYTES,
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        backlog=_BACKLOG,
        **more,
    )


class _Connection(H11Protocol):
    """Closes a connection that is too long without a request, and owns the timer for that.

    uvicorn's own timer starts only after a response, and any byte cancels it. This one also ends
    the trickling of a body that has already been refused. It parses with h11, because httptools,
    which uvicorn prefers if it is installed, takes headers of any size.
    """

    _headers_due: asyncio.TimerHandle

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_headers()
        self._size_reads()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._size_reads()

    def on_response_complete(self) -> None:
        self._headers_due.cancel()
        if not self.transport.is_closing():
            self._expect_headers()
        super().on_response_complete()

    def connection_lost(self, error: Exception | None) -> None:
        self._headers_due.cancel()
        super().connection_lost(error)

    def send_400_response(self, msg: str) -> None:
        # uvicorn calls this while it handles h11's error, and has one message for every cause.
        if getattr(sys.exception(), "error_status_hint", None) == _HEADERS_TOO_LARGE:
            msg = f"A request's URL and headers can have {_MAX_HEADER_BYTES >> 10} KiB together."
        super().send_400_response(msg)

    def _size_reads(self) -> None:
        """A large read of a body in tiny chunks would hold the loop for most of a second."""
        if hasattr(self.transport, "max_size"):  # Only asyncio's selector loop has it.
            names = dict(self.headers) if self.cycle and self.cycle.more_body else {}
            is_plain = b"content-length" in names and b"transfer-encoding" not in names
            self.transport.max_size = _LARGE_READ_BYTES if is_plain else _SMALL_READ_BYTES

    def _expect_headers(self) -> None:
        self._headers_due = self.loop.call_later(HEADERS_TIMEOUT_S, self._close_if_idle)

    def _close_if_idle(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()


class _Server(uvicorn.Server):
    """A uvicorn server that drains the app before it closes its socket."""

    def __init__(self, app: App, on_ready: Callable[[], Awaitable[None]]) -> None:
        super().__init__(config_for(app, lifespan="off", timeout_graceful_shutdown=_LAST_REPLIES_S))
        self._lifecycle, self._on_ready = lifecycle_of(app), on_ready
        self._loop = asyncio.get_running_loop()
        self._exiting = asyncio.Event()

    async def main_loop(self) -> None:
        await self._on_ready()
        # uvicorn's own loop wakes ten times a second. Its tick 0 renews the Date header.
        while not await self.on_tick(0):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await self._exiting.wait()
        # The socket stays open meanwhile, because a draining turn may need a stop or an approval.
        await self._lifecycle.drain()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.should_exit:
            self._loop.call_soon_threadsafe(self._lifecycle.service.hurry)
        self.should_exit = True
        self._loop.call_soon_threadsafe(self._exiting.set)


def _tune(listener: socket.socket) -> None:
    # Connections inherit these. asyncio sets the first only on sockets that it made itself.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if sys.platform == "linux":
        # A client that vanishes, or stops reading, counts as gone after about this long.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(STALL_S * 1000))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, int(STALL_S / 2))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, int(STALL_S / 6))
    if sys.platform != "win32":
        import resource

        # A stream takes two sockets, and the usual soft limit is 1024 or less.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _WANTED_FILES if hard == resource.RLIM_INFINITY else min(hard, _WANTED_FILES)
        if 0 <= soft < wanted:
            with contextlib.suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
