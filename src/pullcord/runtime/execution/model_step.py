"""One model call of a turn, from its hooks to the checks of the calls that it asks for."""

import asyncio
from collections import Counter
from collections.abc import Callable

from msgspec.structs import replace

from pullcord.core import events as ev
from pullcord.core.errors import ErrorKind, ModelError
from pullcord.core.events import Event, Failure
from pullcord.core.messages import AssistantMessage, ToolCall
from pullcord.core.model import ModelRequest, Reply
from pullcord.core.outcomes import Outcome, Urgency
from pullcord.models.recovery.hosted import UnseenCancel
from pullcord.runtime.execution.answer_checks import AnswerChecker
from pullcord.runtime.execution.checks import CallChecker
from pullcord.runtime.execution.context import ContextSession
from pullcord.runtime.execution.halts import Halts
from pullcord.runtime.execution.hooks import HookDidNotPass, HookRunner
from pullcord.runtime.execution.info import TurnInfo
from pullcord.runtime.execution.tasks import TurnTasks
from pullcord.runtime.execution.turn_log import TurnLog
from pullcord.runtime.setup.points import Point
from pullcord.turn.fold import calls_of
from pullcord.turn.machine import Halt
from pullcord.turn.reading.reasoning import with_reasoning_apart


class ModelStep:
    """Makes one model call, and receives its text and events as the call's `ModelObserver`.

    It owns one task on the turn's loop, which records exactly one of `ModelReplied` and
    `ModelInterrupted` whatever happens. A stop cancels the request and keeps the text so far.
    """

    def __init__(
        self,
        info: TurnInfo,
        halts: Halts,
        log: TurnLog,
        tasks: TurnTasks,
        hooks: HookRunner,
        checker: CallChecker,
        session: ContextSession,
        request: Callable[[], ModelRequest],
    ) -> None:
        self._info, self._halts, self._log, self._hooks = info, halts, log, hooks
        self._checker, self._session, self._request = checker, session, request
        self._earlier_calls = log.state.call_count
        self._answers = AnswerChecker(info, log, hooks, checker.toolbox)
        # Text that a hook may redact is not shown before the hook has seen it.
        self._shows_draft = "after_model" not in hooks.stages
        self._asking = self._between_attempts = self._reported = False
        self._task = tasks.spawn(self._step())
        self._task.add_done_callback(self._make_sure_of_report)

    def halt(self, halt: Halt) -> None:
        gentle = halt.urgency is Urgency.AFTER_STEP
        if self._asking and (self._between_attempts or not gentle):
            self._asking = False
            self._task.cancel()

    def text(self, piece: str) -> None:
        if self._shows_draft:
            self._log.live.text.append(piece)
            self._log.driver.changes.announce()
        self._log.reach(Point.MODEL_TEXT)

    def reasoning(self, piece: str) -> None:
        if self._shows_draft:
            self._log.live.reasoning.append(piece)
            self._log.driver.changes.announce()

    def restart(self) -> None:
        self._log.live.clear_draft()

    def record(self, event: Event) -> None:
        if isinstance(event, ev.RetryScheduled | ev.Parked | ev.AwaitingModel):
            self._between_attempts = True
        self._log.publish(event)

    async def checkpoint(self) -> None:
        await self._log.driver.settled()
        if self._halts.turn:
            raise asyncio.CancelledError
        self._between_attempts = False

    async def _step(self) -> None:
        """Get the reply, pass it through the hooks, record it, and check its tool calls."""
        reply = None
        try:
            reply = await self._ask()
            if reply is None:
                return
            self._log.reach(Point.REPLY_RETURNED)
            message = await self._hooks.apply("after_model", self._answers.read(reply))
        except HookDidNotPass as error:
            self._hook_did_not_pass(error, asked=reply is not None)
            return
        if "after_model" in self._hooks.stages:
            self._note_removed_calls(reply.message, message)
        event = ev.ModelReplied(message=message, finish=reply.finish)
        objections = await self._answers.check(event)
        # Nothing suspends from here to the first `before_tool` hook, so all of this is stored in
        # one commit, and the machine never sees an answer without its rejection.
        self._report(event)
        for objection in objections:
            self._log.record(objection)
        await self._checker.check(calls_of(event, self._info.id, self._earlier_calls))

    async def _ask(self) -> Reply | None:
        """Send the request and return the reply, or record `ModelInterrupted` and return None."""
        request = self._request()
        if self._log.attachments.in_use:
            if (loaded := await self._with_files(request)) is None:
                self._report(ev.ModelInterrupted(outcome=Outcome.NOT_STARTED))
                return None
            request = loaded
        request = await self._hooks.apply("before_model", request)
        if self._halts.turn:
            self._report(ev.ModelInterrupted(outcome=Outcome.NOT_STARTED))
            return None
        self._asking = True
        try:
            await self._log.requests.prepare()
            return await self._session.ask(request, self)
        except asyncio.CancelledError as cancel:
            if reply := self._session.whole():
                return reply
            outcome = halt.reason.outcome if (halt := self._halts.turn) else Outcome.CANCELLED
            if isinstance(cancel, UnseenCancel):
                outcome = Outcome.UNKNOWN
        except ModelError as error:
            self._log.record(ev.TurnFaulted(error=Failure(error.kind, str(error))))
            outcome = Outcome.FAILED
        finally:
            self._asking = False
        self._report(ev.ModelInterrupted(outcome=outcome, message=await self._partial()))
        return None

    async def _with_files(self, request: ModelRequest) -> ModelRequest | None:
        """None if a stop or a failure comes first."""
        self._asking = True
        try:
            return None if self._halts.turn else await self._session.with_files(request, self)
        except asyncio.CancelledError:
            return None
        except ModelError as error:
            self._log.record(ev.TurnFaulted(error=Failure(error.kind, str(error))))
            return None
        finally:
            self._asking = False

    async def _partial(self) -> AssistantMessage | None:
        if (message := self._session.partial()) is None:
            return None
        try:
            message = await self._hooks.apply("after_model", with_reasoning_apart(message))
        except HookDidNotPass:
            return None
        parts = tuple(part for part in message.parts if not isinstance(part, ToolCall))
        return replace(message, parts=parts, partial=True)

    def _note_removed_calls(self, sent: AssistantMessage, kept: AssistantMessage) -> None:
        """An undo must know what the provider ran. A name is all that is kept against a hook."""
        ran, shown = (Counter(call.name for call in each.provider_calls) for each in (sent, kept))
        if removed := ran - shown:
            self._log.record(ev.ProviderCallsRemoved(names=tuple(removed.elements())))

    def _hook_did_not_pass(self, error: HookDidNotPass, *, asked: bool) -> None:
        outcome = Outcome.CANCELLED
        if error.outcome is not Outcome.NOT_STARTED:
            outcome = Outcome.FAILED
            kind = ErrorKind.REFUSED if error.outcome is Outcome.REJECTED else ErrorKind.HOOK
            self._log.record(ev.TurnFaulted(error=Failure(kind, str(error))))
        self._report(ev.ModelInterrupted(outcome=outcome if asked else Outcome.NOT_STARTED))

    def _report(self, event: Event) -> None:
        self._reported = True
        self._log.record(event)

    def _make_sure_of_report(self, task: asyncio.Task[None]) -> None:
        if not self._reported:
            outcome = Outcome.NOT_STARTED if task.cancelled() else Outcome.FAILED
            self._report(ev.ModelInterrupted(outcome=outcome))
