"""Events in the life of a turn as a whole."""

from typing import Any, Literal

from msgspec import Struct

from pullcord.core.errors import ErrorKind, UsageError
from pullcord.core.events.sites import CONSOLE, METRICS, OPENAI, PAGES, TERMINAL, TRACES, folded_by
from pullcord.core.ledger.declarations import Event, RecordedOnly
from pullcord.core.messages import Message, ToolCall, UserMessage
from pullcord.core.outcomes import Status, StopReason, Urgency


class Budget(Struct, frozen=True, kw_only=True):
    """What one turn may spend, its sub-agents included. `None` is no limit."""

    steps: int = 1000
    """Model calls. On the last one, the model is asked to answer without tools."""
    tokens: int | None = None
    cost_usd: float | None = None
    """It cannot count a model that has no known price; the turn then warns with `CostUnknown`."""
    seconds: float | None = None
    """Wall-clock time from the turn's creation. Running out stops it as `timed_out`."""
    repeats: int | None = 10
    """How often in a row the same calls may give the same results. It is warned halfway."""
    continuations: int = 0
    """How often an answer that the output cap cut off is continued, at one step each."""

    def __post_init__(self) -> None:
        if type(self.continuations) is not int or not 0 <= self.continuations < 2**53:
            raise UsageError(
                f"Budget(continuations=...) must be 0 or more, not {self.continuations!r:.80}."
            )
        for name in ("steps", "tokens", "cost_usd", "seconds", "repeats"):
            value = getattr(self, name)
            if value is None and name != "steps":
                continue
            if not isinstance(value, int | float if name in ("cost_usd", "seconds") else int):
                raise UsageError(f"Budget({name}=...) must be a number, not {value!r}.")
            if not 0 < value < 2**53:
                raise UsageError(f"Budget({name}=...) must be above zero and finite: {value!r}.")


class Failure(Struct, frozen=True):
    """Why a turn failed."""

    kind: ErrorKind
    message: str

    def __str__(self) -> str:
        return self.message


class TurnCreated(
    Event, tag="turn_created", posture=folded_by("_turn_created"), surfaces={CONSOLE}
):
    """The turn was accepted, with its prompt and any history brought in."""

    turn_id: str
    agent: str
    model: str
    prompt: UserMessage
    history: tuple[Message, ...] = ()
    system: str = ""
    """The system messages of the history that was brought in."""
    budget: Budget = Budget()
    output_retries: int = 2
    approval_timeout_s: float = 300.0
    cancel_source: str = "journal (live)"
    call: ToolCall | None = None
    """Set if the turn is this one call, made for another program's loop. It has no model."""
    metadata: dict[str, Any] | None = None
    """The application's own notes on the turn. No model sees them."""
    chosen_model: Literal["name", "object"] | None = None
    """Set if `model` replaces the agent's for this turn: how the caller gave it."""
    tracked: bool = False
    """`call` stands for another framework's whole run, which asks for the turn's other calls."""
    has_deps: bool = False
    """It was given `deps`, so a runtime that cannot make them must not pick it up."""
    traceparent: str | None = None
    """The OpenTelemetry span that was current when it was started, in W3C's form."""


class TurnStarted(Event, tag="turn_started", posture=folded_by("_turn_started")):
    """The turn has its conversation to itself, and its prompt joins the history."""


class TurnSuspended(
    Event, tag="turn_suspended", posture=folded_by("_turn_suspended"), surfaces={CONSOLE}
):
    """Its owner is shutting down. The work in flight is stopped, and the turn awaits a new one."""


class TurnResumed(
    Event, tag="turn_resumed", posture=folded_by("_turn_resumed"), surfaces={CONSOLE, TERMINAL}
):
    """A new owner took the turn over after the last one died."""

    rerunnable: tuple[str, ...] = ()
    """The calls in flight whose tools are idempotent."""
    survivor: str | None = None
    """The last owner's process, if it was not seen to end. It may go on with its calls."""


class StopRequested(
    Event,
    tag="stop_requested",
    posture=folded_by("_stop_requested"),
    surfaces={CONSOLE, TERMINAL, TRACES},
):
    """Someone asked to stop the turn, or with `work_id` one piece of its work."""

    reason: StopReason
    requester: str
    urgency: Urgency = Urgency.NOW
    work_id: str | None = None


class InputQueued(
    Event, tag="input_queued", posture=folded_by("_input_queued"), surfaces={CONSOLE}
):
    """Steering or a follow-up was stored. Its `seq` is its id."""

    queue: Literal["steer", "follow_up"]
    message: UserMessage
    requester: str
    request_id: str | None = None
    """The sender's own id for it, by which a resend is recognised."""


class InputsDelivered(
    Event,
    tag="inputs_delivered",
    posture=folded_by("_inputs_delivered"),
    surfaces={CONSOLE, TERMINAL, OPENAI, PAGES},
):
    """Queued inputs joined the history. This is their acknowledgement."""

    inputs: tuple[int, ...]


class NoteAdded(
    Event, tag="note_added", posture=folded_by("_note_added"), surfaces={CONSOLE, TERMINAL, OPENAI}
):
    """The runtime added a message for the model to the history. `kind` says what it is about."""

    text: str
    work_ids: tuple[str, ...] = ()
    """The work whose late results it reports."""
    kind: Literal["", "late_results", "repetition", "restart", "continue", "last_step"] = ""
    """It is empty in journals of formats 1 and 2."""


class HandedOff(
    Event,
    tag="handed_off",
    posture=folded_by("_handed_off"),
    surfaces={CONSOLE, TERMINAL, TRACES, PAGES},
):
    """Another agent has the conversation for the rest of the turn."""

    agent: str
    model: str


class OutputRejected(
    Event,
    tag="output_rejected",
    posture=folded_by("_output_rejected"),
    surfaces={CONSOLE, TERMINAL, OPENAI, PAGES},
):
    """The latest reply was not accepted as the answer. The model is told why."""

    problem: str
    kind: Literal["schema", "validator", "written_call", "no_answer", "unchecked"] = "schema"
    """It misfits `output_type`, failed the validator, holds a call as text, or is only reasoning.

    `unchecked` means that a stop interrupted the validator. That uses up no retry, and the model
    is not told.
    """


class CostUnknown(
    Event, tag="cost_unknown", posture=folded_by("_cost_unknown"), surfaces={CONSOLE}
):
    """A request had no known price, so `Budget(cost_usd=...)` cannot hold. Stored once a turn."""

    model: str
    """The model, or "a sub-agent's model"."""


class TurnFaulted(Event, tag="turn_faulted", posture=folded_by("_turn_faulted")):
    """The turn cannot go on. Its work is stopped, and then it fails."""

    error: Failure


class TurnEnded(
    Event,
    tag="turn_ended",
    posture=folded_by("_turn_ended"),
    surfaces={CONSOLE, TERMINAL, OPENAI, METRICS, TRACES},
):
    """The one terminal event, and the final checkpoint."""

    status: Status
    reason: StopReason | None = None
    error: Failure | None = None
    interrupted: tuple[int, ...] = ()
    """The `seq` of each message that a stop cut short: a partial reply, or a call's result."""


class UnknownEvent(
    Event,
    tag="unknown",
    posture=RecordedOnly("It carries an event that this program has no class for, unchanged."),
):
    """An event written by a newer release or another application."""

    original_tag: str
    body: str
