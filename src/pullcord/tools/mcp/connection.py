"""One process or HTTP session of a server, from its handshake to its end."""

import asyncio
import contextlib
import contextvars
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import version

import anyio
from mcp import Client, types
from mcp.client.oauth import OAuthError
from mcp.shared.exceptions import ConnectionClosedError, MCPError, RequestTimeoutError

from pullcord.core.errors import PullcordError
from pullcord.core.model import ToolSpec
from pullcord.core.text import describe, one_line
from pullcord.tools.mcp.endpoint import (
    HANDSHAKE_REVISION,
    STATELESS_REVISION,
    Endpoint,
    LoginNeeded,
)
from pullcord.tools.mcp.mending import Mender
from pullcord.tools.mcp.questions import QuestionRouter
from pullcord.tools.mcp.tool_list import ToolList
from pullcord.tools.mcp.transports.base import Transport
from pullcord.tools.mcp.transports.web import FORGOTTEN, Exchange, exchange
from pullcord.work.jobs.job import Ending

logger = logging.getLogger("pullcord")

IDLE_S = 900.0
"""After this long without a call, a connection that serves only one principal is closed."""
_FLUSH_S = 0.5


class Connection:
    """Owns one transport, the SDK's client on it, and the task that keeps them open.

    It is used only on the session's event loop. After a stopped call it probes the server, and is
    retired if no answer comes. Once retired it takes no new calls, and closes when its last call is
    over, so a server that was only busy with one call can still answer that.
    """

    client: Client

    def __init__(
        self,
        endpoint: Endpoint,
        transport: Transport,
        mender: Mender,
        on_tools: Callable[[tuple[ToolSpec, ...]], None],
        *,
        after: Sequence[asyncio.Task[None]],
    ) -> None:
        self.transport = transport
        self.calls = 0
        self.messages_received = 0
        """Results and progress so far. A server that sends any during a probe is alive."""
        self.tools = ToolList(endpoint, on_tools, self._on_listing_failed)
        self.questions = QuestionRouter(endpoint)
        self._endpoint, self._mender = endpoint, mender
        self._end_reason = ""
        self._failure: type[PullcordError] | None = None
        self._started = asyncio.Event()
        self._drained = asyncio.Event()
        self._scope = anyio.CancelScope()
        self._gracefully = False
        self._probe: asyncio.Task[None] | None = None
        self._probe_again = False
        self._idle: asyncio.TimerHandle | None = None
        self.task = asyncio.create_task(self._run(after), context=contextvars.Context())

    @property
    def end_reason(self) -> str:
        """Why it was retired, as the rest of a sentence. Empty while it is in service."""
        # While it starts, a transport that has ended may yet be replaced by an older kind.
        return self._end_reason or (self.transport.end_reason if self._started.is_set() else "")

    @property
    def retired(self) -> bool:
        return bool(self.end_reason)

    async def ready(self) -> None:
        """Wait for the handshake, and for the result of any probe."""
        await self._started.wait()
        if self._failure is not None:
            raise self._failure(f"{self._endpoint} did not start: it {self._end_reason}.")
        # The probe under way may be older than the latest cancel. The next one is not.
        for _ in range(2):
            if self._probe is not None:
                await asyncio.wait([self._probe])

    @contextlib.contextmanager
    def counting_call(self) -> Iterator[None]:
        """Keep the connection open while the block makes a call."""
        self.calls += 1
        try:
            yield
        finally:
            self.calls -= 1
            self._close_if_drained()

    def ending(self, error: Exception, *, stopped: bool) -> Ending | None:
        """The ending of a call that raised `error`, or None if that was the server's answer."""
        was_in_service = not self.retired
        ending = self.transport.ending(error, stopped=stopped)
        if was_in_service and self.retired:
            self._on_gone()
        elif self.transport.doubts_session(error):
            self.probe()
        return ending

    def probe(self) -> None:
        """Find out whether the server still answers, as some do not after a cancel."""
        if self._probe is not None:
            self._probe_again = True
        elif not self.retired:
            self._probe = asyncio.create_task(self._run_probe(), context=contextvars.Context())

    def retire(self, reason: str) -> None:
        """Take no new calls, and close after the last. A start that is under way is given up."""
        if not self.retired:
            self._gracefully, self._end_reason = self._started.is_set(), reason
        if not self._started.is_set():
            self._scope.cancel()
        self._close_if_drained()

    async def close(self) -> None:
        self.retire("was closed with the runtime")
        # The calls have been stopped. This is for their cancels to get out.
        self._scope.deadline = anyio.current_time() + (_FLUSH_S if self._gracefully else 0)
        await asyncio.wait([self.task])

    async def _run(self, after: Sequence[asyncio.Task[None]]) -> None:
        endpoint = self._endpoint
        exchange.set(Exchange())
        problem = f"did not answer within {endpoint.start_timeout_s:g} s"
        needs_login = False
        try:
            with self._scope:
                if after:
                    await asyncio.wait(after)
                if not self._end_reason:
                    self._scope.deadline = anyio.current_time() + endpoint.start_timeout_s
                await self._serve_or_fall_back()
        except Exception as error:
            cause = _first_leaf(error)
            problem = self.transport.explain(cause) or f"failed ({_message(cause)})"
            needs_login = self.transport.needs_login(cause)
        finally:
            reason = self._end_reason or self.transport.end_reason or problem
            self._end_reason = one_line(endpoint.redact(reason))
            if not self._started.is_set():
                self._failure = LoginNeeded if needs_login else PullcordError
                self._started.set()
            for pending in (self._probe, self._idle):
                if pending is not None:
                    pending.cancel()
            await self.transport.close(gracefully=self._gracefully)

    async def _serve_or_fall_back(self) -> None:
        try:
            await self._serve()
        except Exception as error:
            older = None if self._started.is_set() else self.transport.fallback(_first_leaf(error))
            if older is None:
                raise
            await self.transport.close(gracefully=False)
            self.transport = older
            exchange.set(Exchange())
            await self._serve()

    async def _serve(self) -> None:
        protocol = self.transport.protocol
        client = Client(
            self.transport.streams(self._on_gone),
            mode="legacy" if protocol == HANDSHAKE_REVISION else protocol,
            client_info=types.Implementation(name="pullcord", version=version("pullcord")),
            message_handler=self._on_message,
            elicitation_callback=self.questions.elicit if self._endpoint.elicitation else None,
            middleware=[self._mender.mend],
            validate_tool_results=False,
            cache=None,
        )
        async with client as self.client, anyio.create_task_group() as helpers:
            await self.tools.fetch(client)
            if not self._end_reason:
                self._scope.deadline = math.inf
            self._started.set()
            self.tools.follow(client, helpers)
            self._close_if_drained()
            await self._drained.wait()
            helpers.cancel_scope.cancel()
            self._scope.deadline = anyio.current_time() + _FLUSH_S

    async def _on_message(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self.tools.changed()

    def _on_listing_failed(self, why: str) -> None:
        if not self.retired:
            why = one_line(self._endpoint.redact(why))
            logger.warning("%s could not list its new tools: %s", self._endpoint, why)

    async def _run_probe(self) -> None:
        # A task of its own, as the SDK may take seconds over giving a request up.
        before, asking = self.messages_received, asyncio.create_task(self._answers())
        try:
            await asyncio.wait([asking], timeout=self._endpoint.mute_after_s)
            answered = asking.done() and asking.result()
        finally:
            asking.cancel()
        again, self._probe, self._probe_again = self._probe_again, None, False
        if not answered and self.messages_received == before and not self.retired:
            self._end_reason = "stopped answering after a cancel"
            self._on_gone()
        elif again:
            self.probe()

    async def _answers(self) -> bool:
        session = self.client.session
        exchange.set(Exchange())
        try:
            if session.protocol_version == STATELESS_REVISION:
                await session.send_discover(STATELESS_REVISION)
            else:
                await session.send_request(types.PingRequest(), types.EmptyResult)
        except RequestTimeoutError:
            return await self._answers()  # The SDK's timeout is shorter than `mute_after`.
        except ConnectionClosedError:
            return False
        except (MCPError, OAuthError, ValueError) as error:
            # A refusal is an answer too, unless it is the session that is refused.
            has_session = session.protocol_version != STATELESS_REVISION
            if has_session and self.transport.doubts_session(error) and not self.retired:
                self._end_reason = FORGOTTEN
                self._on_gone()
        return True

    def _on_gone(self) -> None:
        if self._started.is_set() and self._failure is None and not self._drained.is_set():
            if not self._gracefully:
                logger.warning(
                    "%s %s; the next call starts afresh.", self._endpoint, self.end_reason
                )
            self._close_if_drained()

    def _close_if_drained(self) -> None:
        if self.retired and not self.calls:
            self._drained.set()
        elif self._endpoint.principal is not None and not self.calls:
            if self._idle is not None:
                self._idle.cancel()
            self._idle = asyncio.get_running_loop().call_later(IDLE_S, self._close_if_idle)

    def _close_if_idle(self) -> None:
        if not self.calls and not self.retired:
            self._end_reason = "was idle"
            self._drained.set()


def _first_leaf(error: Exception) -> Exception:
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    return error


def _message(error: Exception) -> str:
    return str(error) if isinstance(error, MCPError | PullcordError) else describe(error)
