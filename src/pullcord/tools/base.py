"""What the runtime needs from any tool."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import msgspec

from pullcord.core.effects import Footprint
from pullcord.core.errors import PullcordError
from pullcord.core.events import Event, QuestionAnswered
from pullcord.core.model import ToolSpec
from pullcord.core.outcomes import DEFAULT_GRACE_S, Outcome, StopMode
from pullcord.work.jobs.executor import Executor
from pullcord.work.jobs.job import Job, Order, Worker

ApprovalRule = bool | Callable[[Mapping[str, Any]], bool]


class InvalidArguments(PullcordError):
    """The model's arguments cannot be used. The message is written for the model."""


def json_object(arguments: str) -> dict[str, Any]:
    """The model's arguments, unchecked against any schema. A blank or a null means none."""
    try:
        return msgspec.json.decode(arguments.strip() or "{}", type=dict[str, Any] | None) or {}
    except (ValueError, RecursionError) as error:
        raise InvalidArguments(f"The arguments must be one JSON object: {error}") from None


class CallHost(Protocol):
    """What a running call can ask of whoever runs it."""

    def progress(self, text: str) -> None:
        """Tell live readers how the call is getting on. From any thread; never blocks."""

    def emit(self, event: Event) -> None:
        """Journal one of the application's own events. From any thread; never blocks."""

    def detach(self, name: str, worker: Worker, *, slots: int | None, grace_s: float) -> Job:
        """Start work that outlives the call, once per call. On the event loop.

        It stays listed under the job's id, and a stop of the turn ends it. At most `slots` jobs
        of the calling tool run detached at once; beyond that this raises `Busy`.
        """

    def subagent(self, agent: Any, prompt: str) -> Worker:
        """Make the worker that runs an `Agent` as this call's child turn. On the event loop."""

    async def ask(
        self, name: str, arguments: Mapping[str, Any], schema: Mapping[str, Any]
    ) -> QuestionAnswered:
        """Store a question, and wait for an answer that fits `schema`. On the event loop.

        Any process can answer it. It also returns if the question expires or is declined. A cancel
        withdraws the question. Where nobody can be asked, the answer is an `error` at once.
        """


@dataclass(frozen=True, kw_only=True)
class Call:
    """The ids and settings of one tool call. All come from the runtime, and none from the model."""

    id: str
    host: CallHost
    turn_id: str = ""
    conversation: str = ""
    principal: str = "local"
    salt: float | str = ""
    """Tells it from any other call with this id, such as one in a turn since deleted."""
    deps: Any = None
    journal: str = ""
    """Where the call is stored, if it is."""
    default_stop: StopMode = StopMode.INTERRUPT
    for_model: bool = True
    """False if a program gets the tool's own value, so that an iterator is left unread."""
    answer: QuestionAnswered | None = None
    """For an external tool, what the application gave as its result."""

    @property
    def idempotency_key(self) -> str:
        return call_key(self.principal, self.id, self.salt)


def call_key(principal: str, call_id: str, salt: float | str) -> str:
    """Names one call among all that any journal has held."""
    return hashlib.sha256(f"{principal}\n{call_id}\n{salt!r}".encode()).hexdigest()[:32]


@dataclass(frozen=True, kw_only=True)
class PastCall:
    """What a tool's `undo` is told of the call that it has to take back."""

    id: str
    name: str
    arguments: dict[str, Any]
    """As the tool got them."""
    text: str
    """Its result, its error, or its output so far."""
    outcome: Outcome
    """Unless this is `completed`, the call may have done all of its work, some, or none."""
    deps: Any
    idempotency_key: str
    """The one that the call had."""


class Tool(ABC):
    """Something that an agent can call. Make one with `@tool`."""

    spec: ToolSpec
    fingerprint: str
    """The same in every process for the same tool; different if its schema or code differs."""
    approval: ApprovalRule = False
    idempotent: bool = False
    sequential: bool = False
    """Whether a call of it runs only while no other call of its reply does."""
    ends_turn: bool = False
    """Whether the model is asked nothing more once a call of it has completed."""
    footprint: Footprint = Footprint()
    gated: bool = True
    """False for the runtime's own call, to which `require_approval` does not apply."""
    is_agent: bool = False
    """Whether each call of it is a child turn."""
    slots: int | str | None = None
    timeout_s: float | None = None
    grace_s: float = DEFAULT_GRACE_S
    companions: tuple["Tool", ...] = ()
    """Further tools that an agent gets along with this one."""

    @property
    def name(self) -> str:
        return self.spec.name

    async def prepare(self, executor: Executor, default_stop: StopMode, deps: Any) -> None:
        """Get ready before a turn starts, or raise `UsageError` if this tool cannot run in it."""
        executor.slots_for(self.slots)

    @abstractmethod
    def parse(self, arguments: str) -> dict[str, Any]:
        """Validate the model's JSON, or raise `InvalidArguments`."""

    @abstractmethod
    def worker(self, arguments: dict[str, Any], call: Call) -> Worker:
        """Make the worker for one call, without starting anything."""

    def needs_approval(self, arguments: dict[str, Any]) -> bool:
        return bool(self.approval(arguments)) if callable(self.approval) else self.approval

    def undo_worker(self, call: PastCall) -> Worker:
        """Make the worker that takes a call back. Only a tool whose footprint has an undo can."""
        raise NotImplementedError

    def answer_schema(self, arguments: dict[str, Any]) -> dict[str, Any] | None:
        """For an external tool, the JSON Schema that the answer to this call must fit."""
        return None

    def parse_answer(self, answer: str) -> Any:
        """Validate the JSON of an external tool's answer, or raise `UsageError`."""
        return msgspec.json.decode(answer)

    def successor(self) -> Any:
        """For a handoff, the `Agent` that a completed call passes the conversation to."""
        return None

    def order(self, arguments: dict[str, Any], call: Call) -> Order:
        """Make the executor's order for one call: its worker, and this tool's limits."""
        return Order(
            id=call.id,
            name=self.name,
            worker=self.worker(arguments, call),
            principal=call.principal,
            slots=self.slots,
            timeout_s=self.timeout_s,
            grace_s=self.grace_s,
        )


class ToolSource(ABC):
    """Stands in `tools=[...]` for tools that are known only once something has started."""

    name: str
    fingerprint: str
    grace_s: float
    why_missing: str | None = None
    """Set by `open`, to a sentence, if the turn is to begin without this source's tools."""

    def for_turn(self, principal: str) -> "ToolSource":
        """The source as one turn of `principal` is to see it. That turn opens what this returns."""
        return self

    def withdrawn(self, name: str) -> Tool | None:
        """A tool that it had earlier in the turn, which the model may have been offered."""
        return None

    @abstractmethod
    async def open(self, executor: Executor) -> None:
        """Find the tools out, before a turn starts. What it starts ends with `executor`."""

    @abstractmethod
    def tools(self, executor: Executor) -> Sequence[Tool]:
        """Those that it has at this moment. It never blocks."""
