"""A turn's model calls, each made to fit the model's window."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from pullcord.core import events as ev
from pullcord.core.errors import ErrorKind, ModelError
from pullcord.core.events import Event
from pullcord.core.messages import AssistantMessage, Message
from pullcord.core.model import ModelObserver, ModelRequest, Reply, ToolSpec, least
from pullcord.core.usage import Basis
from pullcord.models import ModelSession
from pullcord.models.faults.faults import ContextOverflow
from pullcord.runtime.execution.hooks import HookDidNotPass, HookRunner
from pullcord.runtime.execution.info import TurnInfo
from pullcord.runtime.execution.summariser import Summariser
from pullcord.runtime.execution.turn_log import TurnLog
from pullcord.turn.compaction import planning
from pullcord.turn.compaction.limits import Limits, Scale, looks_truncated
from pullcord.turn.compaction.planning import Plan
from pullcord.turn.compaction.sizes import BYTES_PER_TOKEN, doubtful_size, text_size, total_size
from pullcord.turn.transcript import Transcript

logger = logging.getLogger("pullcord")


class _Sized(msgspec.Struct, frozen=True):
    """A request as the hooks left it, with its measures."""

    request: ModelRequest
    size: int
    preamble_size: int
    scale: Scale
    limits: Limits

    @property
    def tokens(self) -> int:
        return self.scale.tokens_in(self.size)

    @property
    def output_cap(self) -> int | None:
        return self.limits.output_cap and self.limits.cap_for(self.tokens)


class ContextSession:
    """Wraps a `ModelSession`, and compacts the conversation when a request would not fit.

    It owns the turn's session, on the turn's loop. All that it must remember after a crash is in
    events. A stop cancels whichever request is in flight.
    """

    def __init__(
        self,
        info: TurnInfo,
        log: TurnLog,
        hooks: HookRunner,
        request: Callable[[], ModelRequest],
        new_session: Callable[[], ModelSession],
        reader_size: Callable[[], int | None],
    ) -> None:
        self._model, self._log, self._hooks = info.agent.model, log, hooks
        self._request, self._new_session, self._reader_size = request, new_session, reader_size
        self._session = new_session()
        self._tools: tuple[ToolSpec, ...] = ()
        self._tools_size = 0
        self._asked = self._warned = False
        self._provided: set[str] = set()
        """The provider-run tools that it has recorded as offered."""
        log.attachments.holders.append(self._session.drop_requests)

    async def ask(self, request: ModelRequest, observer: ModelObserver) -> Reply:
        """Get a reply to `request`, or to a compacted one if it is too large.

        A cancel ends whichever request is in flight, the summariser's included.
        """
        self._asked = False
        sized = self._measure(request)
        summariser = Summariser(self._hooks, self._request_of, self._new_session, observer)
        try:
            if plan := self._plan(sized, rejected=False):
                sized = await self._compact(sized, plan, summariser, observer)
            while True:
                try:
                    return await self._send(sized, observer)
                except ContextOverflow as overflow:
                    sized = await self._recover(sized, overflow, summariser, observer)
        except HookDidNotPass:
            await observer.checkpoint()  # A stop is to be reported as one, not as the hook's doing.
            raise

    async def with_files(
        self, request: ModelRequest, observer: ModelObserver | None
    ) -> ModelRequest:
        """Load the images and PDFs that the model has room for. `observer` hears of the others."""
        if not self._log.attachments.in_use:
            return request
        fitted = await self._session.fit(request, observer.record if observer else None)
        return await self._log.attachments.load(fitted)

    def whole(self) -> Reply | None:
        return self._session.whole() if self._asked else None

    def partial(self) -> AssistantMessage | None:
        return self._session.partial() if self._asked else None

    def enforces_only_without_tools(self, schema: dict[str, Any]) -> bool:
        return self._session.enforces_only_without_tools(schema)

    @property
    def _transcript(self) -> Transcript:
        assert self._log.transcript is not None
        return self._log.transcript

    async def _request_of(self, messages: Sequence[Message]) -> ModelRequest:
        """A request of only these messages. Their files are loaded if a hook is to see them."""
        request = replace(self._request(), messages=list(messages))
        has_hook = "before_model" in self._hooks.stages
        return await self.with_files(request, None) if has_hook else request

    def _measure(self, request: ModelRequest) -> _Sized:
        view, model = self._transcript.view, self._model
        if request.tools != self._tools:
            self._tools, self._tools_size = request.tools, len(msgspec.json.encode(request.tools))
        preamble_size = text_size(request.instructions + request.output_instructions)
        preamble_size += self._tools_size
        untouched = "before_model" not in self._hooks.stages or request.messages == view.messages
        size = preamble_size + (view.size if untouched else total_size(request.messages))
        cap = least(model.max_output_tokens, request.max_output_tokens)
        limits = Limits(model.context_window, cap).under(view.overflow)
        return _Sized(request, size, preamble_size, view.scale(size - view.size), limits)

    async def _send(self, sized: _Sized, observer: ModelObserver) -> Reply:
        if new := {tool.name for tool in sized.request.provider_tools} - self._provided:
            # Intent before effect: only this tells an undo what a lost reply may have run.
            self._provided |= new
            observer.record(ev.ProviderToolsOffered(names=tuple(sorted(new))))
            await observer.checkpoint()
        self._asked = True
        request, counter = (
            replace(sized.request, max_output_tokens=sized.output_cap),
            _Counter(observer),
        )
        reply = await self._session.ask(request, counter)
        plain_size = sized.size - self._transcript.view.doubtful_size
        if counter.tokens and not self._warned and looks_truncated(plain_size, counter.tokens):
            self._warned = True
            model, sent = reply.message.origin, plain_size // BYTES_PER_TOKEN
            observer.record(
                ev.PromptTruncated(model=model, sent_tokens=sent, counted_tokens=counter.tokens)
            )
            logger.warning(
                "%s counted %d of about %d tokens sent, so it has probably dropped the rest. "
                "Enlarge the server's window, or give it as Model(context_window=...).",
                *(model, counter.tokens, sent),
            )
        return reply

    async def _recover(
        self,
        rejected: _Sized,
        overflow: ContextOverflow,
        summariser: Summariser,
        observer: ModelObserver,
    ) -> _Sized:
        """Tighten the limits after a rejection, and return a smaller request."""
        counted = overflow.prompt_tokens
        scale = Scale(rejected.size, counted) if counted else rejected.scale
        notice = rejected.limits.next_rung(
            scale.tokens_in(rejected.size),
            scale.tokens_in(self._fixed_size(rejected)),
            counted=bool(counted),
            window=overflow.window,
        )
        if notice is None:
            self._session.give_up(overflow)
            raise ModelError(overflow.kind, f"{overflow} It was made smaller twice, in vain.")
        sized = replace(rejected, scale=scale, limits=rejected.limits.under(notice))
        plan = self._plan(sized, rejected=True)
        if plan or _is_smaller(sized, rejected):
            observer.record(notice)
            await observer.checkpoint()
            if plan:
                sized = await self._compact(sized, plan, summariser, observer)
        if not _is_smaller(sized, rejected):
            raise ModelError(
                overflow.kind,
                f"{overflow} What is left cannot be compacted: the prompt, the instructions "
                "and the tools.",
            )
        return sized

    def _fixed_size(self, sized: _Sized) -> int:
        """What no compaction can shrink."""
        return min(sized.preamble_size + planning.pinned_size(self._transcript.view), sized.size)

    def _plan(self, sized: _Sized, *, rejected: bool) -> Plan | None:
        budget = sized.limits.budget
        if budget is None or sized.tokens <= budget:
            return None
        view, limits, scale = self._transcript.view, sized.limits, sized.scale
        fixed_size = self._fixed_size(sized)
        # What an image or a PDF costs is a guess, so only the provider may refuse one as too large.
        if limits.cannot_hold(fixed_size - planning.pinned_size(view, doubtful_size), scale):
            raise ModelError(
                ErrorKind.CONTEXT_OVERFLOW,
                f"The prompt, the instructions and the tools alone are about "
                f"{scale.tokens_in(fixed_size)} tokens, and the window of {self._model} "
                f"is {limits.window}. Send less, or use a model with a larger window.",
            )
        budget_size, loose_size = scale.size_of(budget), view.size - planning.pinned_size(view)
        sent_size = sized.size - fixed_size  # A hook can make this more or less than `loose_size`.
        room = budget_size - fixed_size - max(sent_size - loose_size, 0)
        # Even beside a prompt that takes all of the budget, the model must see what its tools say.
        room = max(room, budget_size // 8)
        if sent_size < loose_size:
            room = room * loose_size // max(sent_size, 1)
        if rejected:
            room = min(room, loose_size * 3 // 4)
        originals, sent = self._transcript.messages, sized.request.messages
        return planning.plan(view, originals, room, sent, self._reader_size())

    async def _compact(
        self, sized: _Sized, plan: Plan, summariser: Summariser, observer: ModelObserver
    ) -> _Sized:
        summary = failure = ""
        if plan.cut and not plan.bare:
            piece_size = max(sized.scale.size_of(sized.limits.budget or 0) // 2, 1)
            summary, failure = await summariser.summarise(plan.old, plan.summary_size, piece_size)
        saved = self._transcript.view.size - plan.size - text_size(summary)
        observer.record(
            ev.Compacted(
                tokens_before=sized.tokens,
                tokens_after=sized.scale.tokens_in(max(sized.size - saved, 0)),
                results=plan.results,
                cut=plan.cut,
                kept=plan.kept,
                summary=summary,
                summary_failure=failure,
                bare=plan.bare,
            )
        )
        await observer.checkpoint()  # The view changes only once that is stored.
        request = await self.with_files(self._request(), observer)
        request = await self._hooks.apply("before_model", request)
        await observer.checkpoint()  # A hook outlasts a cancel, which would otherwise be lost.
        return self._measure(request)


def _is_smaller(new: _Sized, old: _Sized) -> bool:
    new_cap, old_cap = new.output_cap, old.output_cap
    return new.size < old.size or (new_cap is not None and (old_cap is None or new_cap < old_cap))


class _Counter:
    """A `ModelObserver` that forwards to another, and keeps the latest input token count."""

    def __init__(self, observer: ModelObserver) -> None:
        self._observer = observer
        self.text, self.reasoning = observer.text, observer.reasoning
        self.restart, self.checkpoint = observer.restart, observer.checkpoint
        self.tokens: int | None = None

    def record(self, event: Event) -> None:
        if isinstance(event, ev.AttemptEnded):
            self.tokens = event.usage.input_tokens if event.usage.basis is Basis.REPORTED else None
        self._observer.record(event)
