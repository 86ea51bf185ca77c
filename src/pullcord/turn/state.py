"""A turn's state, as folded from its events. It holds no messages, so it stays small."""

from collections.abc import Collection
from enum import StrEnum

from msgspec import Struct

from pullcord.core.events import (
    ApprovalRequested,
    ChildStateChanged,
    External,
    Failure,
    HandedOff,
    InputQueued,
    PauseRequested,
    QuestionAnswered,
    QuestionAsked,
    StopRequested,
    Successor,
    TurnCreated,
    TurnEnded,
    WorkSettled,
)
from pullcord.core.outcomes import Outcome, Status, Urgency, WorkKind
from pullcord.core.reports import Work
from pullcord.core.usage import Usage
from pullcord.turn.repetition import Repetition


class Phase(StrEnum):
    """How far a tool call has got."""

    UNUSABLE = "unusable"
    """It arrived cut off or malformed, and will end without being checked."""
    UNCHECKED = "unchecked"
    DEFERRED = "deferred"
    """Its approver changed its arguments, and a suspension has put off their check."""
    GATED = "gated"
    """It needs approval, which has not been asked for yet."""
    AWAITING = "awaiting"
    REFUSED = "refused"
    READY = "ready"
    ASKED = "asked"
    """It is an external call, and waits for its answer."""
    STARTED = "started"
    ENDED = "ended"


class CallState(Struct, frozen=True, kw_only=True):
    """One tool call of the latest reply."""

    id: str
    name: str
    arguments: str
    since: float
    phase: Phase = Phase.UNCHECKED
    fingerprint: str = ""
    child_id: str | None = None
    child: ChildStateChanged | None = None
    """Set while its sub-agent is at rest. Any owner can then take that turn up again."""
    approval: ApprovalRequested | None = None
    schema: str | None = None
    """Of its arguments, if it needs approval."""
    allowed: bool = False
    """An approval of its tool was remembered."""
    external: External | None = None
    answer: QuestionAnswered | None = None
    handoff: Successor | None = None
    sequential: bool = False
    ends_turn: bool = False
    refusal: str = ""
    """What the model is told if the call is unusable or refused."""
    rerun: bool = False
    """An earlier owner started it, and nobody saw how that run ended."""
    outcome: Outcome | None = None
    result_hash: int = 0

    @property
    def has_waited(self) -> bool:
        """It has waited for a decision or an answer. A pause does not wait for it to finish."""
        return self.approval is not None or self.answer is not None

    @property
    def is_waiting(self) -> bool:
        """It waits for a decision or an answer, or its sub-agent does."""
        if self.phase is Phase.STARTED:
            return self.child is not None and self.child.state == "waiting"
        return self.phase in (Phase.AWAITING, Phase.ASKED)


class TurnState(Struct, frozen=True, kw_only=True):
    """All that the machine needs to decide. It is immutable, so any thread may read it."""

    created: TurnCreated
    seq: int
    started: bool = False
    suspended: bool = False
    """Nothing new starts until another owner resumes it."""
    pause: PauseRequested | None = None
    """No new step begins until it is lifted."""
    ending: TurnEnded | None = None
    handed_to: HandedOff | None = None
    """The agent that has the conversation, after a handoff."""
    handoff_due: Successor | None = None

    step: int = 0
    on_last_step: bool = False
    """The latest model call is the last that the budget allows."""
    told_last_step: bool = False
    asking_since: float | None = None
    """Set while a model call is in flight."""
    attempt_failed: bool = False
    """The model call's last attempt did not bring its reply, so another would follow."""
    parked: bool = False
    answered: bool = False
    """The history ends with a reply that asks for nothing more, or a call that ends the turn."""
    continuing: bool = False
    """The output cap cut the answer off, and the model has yet to be asked for the rest."""
    continuations: int = 0
    """How often the current answer has been continued."""
    calls: tuple[CallState, ...] = ()
    """The calls of the latest reply."""
    call_count: int = 0
    loose: tuple[Work, ...] = ()
    """Work that the turn does not wait for and that still runs: abandoned or detached."""
    abandoned_sequential: str = ""
    """The last sequential call that was abandoned. No other starts while it is in `loose`."""
    untold: tuple[WorkSettled, ...] = ()
    """Late results that the model has not been told of."""
    inputs: tuple[InputQueued, ...] = ()
    questions: tuple[QuestionAsked, ...] = ()
    """Those that have no answer, of calls that have no outcome."""

    stop: StopRequested | None = None
    """The first request, at the highest urgency asked for so far."""
    work_stops: tuple[StopRequested, ...] = ()
    failure: Failure | None = None
    failed_first: bool = False
    """The failure came before any stop request, so it decides the status."""
    interrupted: tuple[int, ...] = ()

    usage: Usage = Usage()
    child_steps: int = 0
    unpriced_model: str | None = None
    """The first model that answered at an unknown cost."""
    warned_of_cost: bool = False
    rejections: int = 0
    """Answers sent back by the schema or the validator, since the user last spoke."""
    misfit: bool = False
    """The latest answer was sent back because it did not fit the schema."""
    written_calls: int = 0
    """Replies sent back for holding a call as text, since the last proper call."""
    crashes: int = 0
    """Takeovers since a call last completed."""
    repetition: Repetition = Repetition()

    @property
    def id(self) -> str:
        return self.created.turn_id

    @property
    def agent(self) -> str:
        return (self.handed_to or self.created).agent

    @property
    def model(self) -> str:
        return (self.handed_to or self.created).model

    @property
    def asking(self) -> bool:
        return self.asking_since is not None

    @property
    def steps_left(self) -> int:
        return self.created.budget.steps - self.step - self.child_steps

    @property
    def may_continue(self) -> bool:
        """If the output cap cuts off the reply in flight, the model will be asked for the rest."""
        return self.continuations < self.created.budget.continuations and not self.on_last_step

    @property
    def must_answer(self) -> bool:
        """The model call in flight may not call tools.

        On the last try at a schema, that lets servers enforce it: many cannot beside tools.
        Earlier tries keep the tools, or a model that had not finished would have to make things up.
        """
        last_try = self.misfit and self.rejections == self.created.output_retries
        return self.on_last_step or last_try

    @property
    def closing(self) -> bool:
        """Nothing new may start."""
        return self.stop is not None or self.failure is not None

    @property
    def busy(self) -> bool:
        """A model call is in flight, or a tool call has no outcome yet."""
        for call in self.calls:
            if call.phase is not Phase.ENDED:
                return True
        return self.asking_since is not None

    @property
    def at_rest(self) -> bool:
        """It is suspended, and everything that was in flight has reported."""
        if not self.suspended or self.closing or self.ending:
            return False
        reporting = any(
            call.phase in (Phase.UNCHECKED, Phase.STARTED)
            and not (call.child and call.child.state == "suspended")
            for call in self.calls
        )
        return not (self.asking or reporting or self.background_runs)

    @property
    def paused(self) -> bool:
        """A pause has taken hold: no model call or tool runs, here or in any sub-agent."""
        if self.pause is None or self.asking or self.closing or self.ending:
            return False
        queued = self.queued_calls
        return all(call.id in queued or self._is_held(call, self.pause) for call in self.calls)

    @staticmethod
    def _is_held(call: CallState, pause: PauseRequested) -> bool:
        if call.phase is Phase.STARTED:
            return call.child is not None and call.child.pause == pause.seq
        return call.phase in (Phase.ENDED, Phase.ASKED) or call.has_waited

    @property
    def idle(self) -> bool:
        """Nothing runs, and only a write to the journal or the clock can change that.

        Such a turn needs no owner.
        """
        if self.asking or self.loose or self.work_stops or self.suspended or not self.started:
            return False
        if self.pause is not None:
            return self.paused and all(call.phase is not Phase.UNCHECKED for call in self.calls)
        queued = self.queued_calls
        for call in self.calls:
            if not (call.phase is Phase.ENDED or call.is_waiting or call.id in queued):
                return False
        return self.busy and not self.closing

    @property
    def queued_calls(self) -> Collection[str]:
        """The calls that are ready, and wait because they or an earlier call are sequential.

        A sequential call also waits for the checks of later ones, whose hooks get the same `deps`.
        A pause holds the whole queue, so that nothing starts when a call ahead is rejected.
        """
        for call in self.calls:
            if call.sequential:
                return self._queued_calls()
        return ()

    def _queued_calls(self) -> set[str]:
        queued, behind_sequential = set(), self.pause is not None
        behind_any = any(call.phase is Phase.UNCHECKED for call in self.calls)
        for call in self.calls:
            must_wait = behind_sequential or (call.sequential and behind_any)
            if call.phase is Phase.READY and must_wait:
                queued.add(call.id)
            if call.phase is not Phase.ENDED:
                behind_any, behind_sequential = True, behind_sequential or call.sequential
        return queued

    @property
    def halting(self) -> bool:
        """Whatever runs must be stopped. A gentle stop gets here once the step is over."""
        if self.failure is not None:
            return True
        if self.stop is None or self.stop.urgency is not Urgency.AFTER_STEP:
            return self.stop is not None
        if self.created.tracked:  # The step is the calls in flight, without the block around them.
            return all(call.phase is Phase.ENDED for call in self.calls[1:])
        return not self.busy

    @property
    def deadline(self) -> float | None:
        seconds = self.created.budget.seconds
        return None if seconds is None else self.created.at + seconds

    @property
    def status(self) -> Status:
        if self.ending is not None:
            return self.ending.status
        if self.closing:
            return Status.STOPPING
        if self.paused:
            return Status.PAUSED
        if not self.started:
            return Status.QUEUED
        for call in self.calls:
            if call.is_waiting:
                return Status.WAITING
        return Status.WAITING if self.parked or self.questions else Status.RUNNING

    def call(self, call_id: str) -> CallState | None:
        """The call with this id, unless it has its outcome."""
        for call in self.calls:
            if call.id == call_id and call.phase is not Phase.ENDED:
                return call
        return None

    @property
    def open_requests(self) -> list[ApprovalRequested | QuestionAsked]:
        """The approvals and questions that can still be settled, unless they have expired."""
        requests: list[ApprovalRequested | QuestionAsked] = []
        for call in self.calls:
            if call.approval and call.phase is Phase.AWAITING and not self.is_withdrawn(call.id):
                requests.append(call.approval)
        for question in self.questions:
            if not self.is_withdrawn(question.call_id):
                requests.append(question)
        return requests

    def question(self, question_id: str) -> QuestionAsked | None:
        return next((each for each in self.questions if each.question_id == question_id), None)

    def kind_of(self, call_id: str) -> WorkKind:
        first = self.created.call
        is_block = self.created.tracked and first is not None and first.id == call_id
        return WorkKind.RUN if is_block else WorkKind.TOOL

    def is_withdrawn(self, call_id: str) -> bool:
        """Whether a stop or a failure covers the call, so that it takes no decision or answer."""
        return self.closing or self.stop_of(call_id) is not None

    def loose_work(self, work_id: str) -> Work | None:
        return next((work for work in self.loose if work.id == work_id), None)

    def stop_of(self, work_id: str | None) -> StopRequested | None:
        """The request that names this work, or with None the turn."""
        if work_id is None:
            return self.stop
        for stop in self.work_stops:
            if stop.work_id == work_id:
                return stop
        return None

    @property
    def awaited_work(self) -> tuple[Work, ...]:
        """The loose work that a parent turn waits for. A leftover may be meant to last."""
        return tuple(work for work in self.loose if work.kind is not WorkKind.LEFTOVER)

    @property
    def background_runs(self) -> bool:
        return any(work.kind is WorkKind.BACKGROUND and not work.outcome for work in self.loose)
