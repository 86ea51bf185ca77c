"""One executor's MCP sessions, and the thread that they run on."""

import asyncio
import contextlib
import contextvars
import dataclasses
import importlib.util
import threading
from collections.abc import Awaitable, Callable, Collection
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, TypeVar

from pullcord.core.errors import UsageError
from pullcord.tools.mcp.endpoint import Endpoint
from pullcord.tools.mcp.listing import Listing
from pullcord.tools.mcp.oauth_settings import logins_folder
from pullcord.work.jobs.executor import Executor
from pullcord.work.waiting import call_on

if TYPE_CHECKING:
    from pullcord.tools.mcp.oauth.logins import Logins
    from pullcord.tools.mcp.session import Session

_T = TypeVar("_T")
_CLOSED = "The runtime has closed."
_BEYOND_EXIT_S = 2.0
_TOKEN_REQUEST_S = 60.0


class SessionManager:
    """Owns one executor's sessions, and the thread and event loop on which the SDK runs.

    Its methods may be called from any thread, unless they say otherwise. A stop of a turn leaves
    the sessions running, and `close` ends them. The SDK gets a loop of its own because an executor
    serves several loops and may outlive each, and so that neither the SDK's slow import nor the
    parsing of a huge reply holds up a loop that has to honour a stop.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._sessions: dict[Endpoint, Session] = {}
        self._logins: Logins | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread = threading.Thread(target=self._main, name="pullcord-mcp", daemon=True)
        self._closing = asyncio.Event()
        self._released = threading.Event()
        self._closed = self._lingers = False

    def listing(self, endpoint: Endpoint) -> Listing | None:
        session = self._sessions.get(endpoint)
        return session.listing if session else None

    async def endpoint_for(self, endpoint: Endpoint, principal: str) -> Endpoint:
        """The principal's own endpoint if it has a login or can get one, or else the shared one."""
        if endpoint.oauth is None or (endpoint.oauth.needs_person and not logins_folder().exists()):
            return endpoint
        own = dataclasses.replace(endpoint, principal=principal)
        if endpoint.oauth.needs_person:
            return own if await self.run(lambda: self.logins().has_login(own)) else endpoint
        return own

    async def open(self, endpoint: Endpoint, executor: Executor, wait_s: float | None) -> Listing:
        """Start the server unless its tools are known. A cancel leaves it starting, for others."""
        return self.listing(endpoint) or await self.run(
            lambda: self.session(endpoint, executor).listed(wait_s)
        )

    async def disconnect(self, endpoints: Collection[Endpoint]) -> None:
        """End these servers, under every login, and wait as long for that as `close` would.

        A call in flight is left to finish first. A cancel ends only the wait.
        """

        async def disconnect() -> None:
            sessions = [
                session
                for endpoint, session in self._sessions.items()
                if dataclasses.replace(endpoint, principal=None) in endpoints
            ]
            # Before any await, or an open that came later could join what is about to end.
            if ending := [task for session in sessions for task in session.disconnect()]:
                await asyncio.wait(ending, timeout=self._close_timeout_s())

        if endpoints and self._loop is not None:
            await self.run(disconnect)

    async def run(self, work: Callable[[], Awaitable[_T]]) -> _T:
        """Do `work` on the sessions' loop. A cancel is passed on, and does not wait for it."""
        if importlib.util.find_spec("mcp") is None:
            raise UsageError("Using an MCP server needs an extra: pip install 'pullcord[mcp]'.")

        async def unless_closed() -> _T:
            if self._closed:
                raise UsageError(_CLOSED)
            return await work()

        with self._lock:
            if self._closed:
                raise UsageError(_CLOSED)
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                try:
                    self._thread.start()
                except RuntimeError:  # Later work would wait for a loop that nobody runs.
                    self._loop.close()
                    self._loop = None
                    raise
            # The session must not keep the context of whichever caller came first.
            running: Future[_T] = contextvars.Context().run(
                asyncio.run_coroutine_threadsafe, unless_closed(), self._loop
            )
        return await asyncio.wrap_future(running)

    def session(self, endpoint: Endpoint, executor: Executor) -> "Session":
        """On the sessions' loop."""
        from pullcord.tools.mcp.session import Session

        if endpoint not in self._sessions:
            auth = None if endpoint.principal is None else self.logins().auth(endpoint)
            self._sessions[endpoint] = Session(endpoint, executor, auth)
        return self._sessions[endpoint]

    def logins(self) -> "Logins":
        """On the sessions' loop."""
        from pullcord.tools.mcp.oauth.logins import Logins

        self._logins = self._logins or Logins()
        return self._logins

    def close(self) -> None:
        """End the sessions. A token request in flight is left to finish in the background."""
        with self._lock:
            was_open, self._closed = not self._closed, True
        if was_open and self._loop is not None:
            call_on(self._loop, self._closing.set)
            if self._released.wait(self._close_timeout_s()) and not self._lingers:
                self._thread.join(_BEYOND_EXIT_S)

    def _close_timeout_s(self) -> float:
        exits = [endpoint.exit_timeout_s for endpoint in self._sessions.copy()]
        return 2 * max(exits, default=0) + _BEYOND_EXIT_S

    def _main(self) -> None:
        loop = self._loop
        assert loop is not None
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(self._until_closed())

    async def _until_closed(self) -> None:
        await self._closing.wait()
        sessions = list(self._sessions.values())
        shared = asyncio.gather(*(s.close() for s in sessions if s.endpoint.principal is None))
        own = asyncio.gather(*(s.close() for s in sessions if s.endpoint.principal is not None))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._close_timeout_s()):
                await shared
                if self._logins is not None:
                    # A session cannot close while the SDK shields a refresh of its token.
                    refresh = asyncio.ensure_future(self._logins.token_requests.under_way.wait())
                    either: list[asyncio.Future[Any]] = [own, refresh]
                    await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        requests = self._logins.token_requests.tasks if self._logins else set()
        self._lingers = bool(requests)
        self._released.set()
        if requests:
            await asyncio.wait([*requests, own], timeout=_TOKEN_REQUEST_S)
