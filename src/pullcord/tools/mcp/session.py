"""Keeps a connection to one server for a runtime's life, with a cap on restarts."""

import asyncio
import json
import math
import time
from collections import deque

import anyio
from mcp import types
from mcp.client.oauth import OAuthError, UserAuth
from mcp.shared.exceptions import MCPError

from pullcord.core.errors import PullcordError
from pullcord.core.model import ToolSpec
from pullcord.core.text import one_line
from pullcord.tools.base import Call
from pullcord.tools.mcp import content, requests
from pullcord.tools.mcp.call import CallWorker
from pullcord.tools.mcp.connection import Connection
from pullcord.tools.mcp.endpoint import Endpoint
from pullcord.tools.mcp.listing import Listing, Request
from pullcord.tools.mcp.mending import Mender
from pullcord.tools.mcp.transports.base import Transport
from pullcord.tools.mcp.transports.http import HttpTransport
from pullcord.tools.mcp.transports.sse import SseTransport
from pullcord.tools.mcp.transports.stdio import StdioTransport
from pullcord.tools.mcp.transports.web import Exchange, exchange
from pullcord.work.jobs.executor import Executor
from pullcord.work.jobs.job import Worker

MAX_RESTARTS = 5
RESTART_WINDOW_S = 60.0


class Session:
    """Owns one server's connections and its latest list of tools.

    It lives on the `SessionManager`'s loop; only `worker` and `listing` are for other threads. A
    stop of a call leaves it open, though the next call may need a new connection.
    """

    def __init__(self, endpoint: Endpoint, executor: Executor, auth: UserAuth | None) -> None:
        self.endpoint = endpoint
        self.loop = asyncio.get_running_loop()
        self.listing: Listing | None = None
        self._executor, self._auth = executor, auth
        self._mender = Mender(endpoint)
        self._current: Connection | None = None
        self._open: set[Connection] = set()
        self._starts: deque[float] = deque(maxlen=MAX_RESTARTS + 1)
        self._closed = self._is_slow = False

    def worker(self, request: Request, call: Call) -> Worker:
        return CallWorker(self.endpoint, self.loop, self.connection, request, call)

    async def listed(self, wait_s: float | None) -> Listing:
        """Start the server and return its tools, or give up waiting and leave it to start.

        Once it has been too slow, it is waited for again only without a limit.
        """
        earlier = self._current.end_reason if self._current else ""
        try:
            async with asyncio.timeout(wait_s and (0 if self._is_slow else wait_s)):
                await self.connection()
        except TimeoutError:
            self._is_slow = True
            last = f" The last time, it {earlier}." if earlier else ""
            raise PullcordError(f"{self.endpoint} is still starting.{last}") from None
        assert self.listing is not None
        return self.listing

    async def fetch(self, request: Request) -> object:
        """Make a request that is not a call of any turn. Raises `PullcordError` if it fails."""
        endpoint, connection = self.endpoint, await self.connection()
        exchange.set(Exchange())
        try:
            with connection.counting_call(), anyio.fail_after(endpoint.call_timeout_s):
                result = await requests.send(connection.client.session, request)
        except TimeoutError:
            raise PullcordError(f"{endpoint} did not answer in time.") from None
        except (MCPError, OAuthError, ValueError) as error:
            ending = connection.ending(error, stopped=False)
            why = str(ending.error) if ending else f"{endpoint} answered: {error}"
            raise PullcordError(one_line(endpoint.redact(why))) from None
        match result:
            case types.ReadResourceResult():
                return content.resource_content(result, endpoint.redact)
            case types.GetPromptResult():
                return content.prompt_messages(result, endpoint.redact)
            case list():
                return json.loads(endpoint.redact(json.dumps(result)))
        raise PullcordError(f"{endpoint} asked a question, which only a turn can be asked.")

    async def connection(self) -> Connection:
        """A working connection, started if need be. Send the call before the next `await`."""
        while True:
            if self._current is None or self._current.retired:
                self._current = self._start()
            connection = self._current
            await connection.ready()
            if not connection.retired:
                return connection

    def disconnect(self) -> list[asyncio.Task[None]]:
        """End each connection after its last call, and return their tasks.

        Whoever needs the server next starts it afresh.
        """
        self._current, self.listing, self._is_slow = None, None, False
        self._starts.clear()
        for connection in self._open:
            connection.retire("was no longer needed")
        return [connection.task for connection in self._open]

    async def close(self) -> None:
        self._closed = True
        await asyncio.gather(*(connection.close() for connection in self._open))

    def _start(self) -> Connection:
        if self._closed:
            raise PullcordError("The runtime has closed.")
        now = time.monotonic()
        if len(self._starts) > MAX_RESTARTS and now < self._starts[0] + RESTART_WINDOW_S:
            assert self._current is not None
            wait_s = math.ceil(self._starts[0] + RESTART_WINDOW_S - now)
            raise PullcordError(
                f"{self.endpoint} has been restarted {MAX_RESTARTS} times in a minute, so it is "
                f"left alone for {wait_s} s. The last time, it {self._current.end_reason}."
            )
        self._starts.append(now)
        endpoint = self.endpoint
        # Two copies of a server may fight over a lock or a port, so they overlap only if they must.
        leaving = [old.task for old in self._open if not old.calls and not endpoint.url]
        connection = Connection(
            endpoint, self._transport(), self._mender, self._on_tools, after=leaving
        )
        self._open.add(connection)
        connection.task.add_done_callback(lambda _: self._open.discard(connection))
        return connection

    def _transport(self) -> Transport:
        endpoint = self.endpoint
        if not endpoint.url:
            return StdioTransport(endpoint, self._executor, endpoint.protocol)
        return (SseTransport if endpoint.transport == "sse" else HttpTransport)(
            endpoint, self._auth
        )

    def _on_tools(self, specs: tuple[ToolSpec, ...]) -> None:
        if self.listing is None or specs != self.listing.specs:
            earlier = self.listing.ever_listed if self.listing else frozenset()
            names = earlier | self._mender.skipped | {spec.name for spec in specs}
            oauth = self.endpoint.oauth
            is_personal = self._auth is not None and oauth is not None and oauth.needs_person
            self.listing = Listing(specs, names, self.worker, is_personal)
