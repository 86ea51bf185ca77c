"""Events in the life of a tool call, and of work that outlasts one."""

from msgspec import Struct

from pullcord.core.effects import Footprint
from pullcord.core.events.sites import CONSOLE, METRICS, PAGES, TERMINAL, TRACES, folded_by
from pullcord.core.ledger.declarations import Event, Surfaced
from pullcord.core.messages import Attachment
from pullcord.core.outcomes import MemberInfo, Outcome, ProcessInfo, WorkKind
from pullcord.core.usage import Usage


class External(Struct, frozen=True, kw_only=True):
    """How to ask for the result of a call that the application runs."""

    schema: str
    """The JSON Schema of the tool's return type."""
    timeout_s: float | None = None
    """The tool's own. Without one, the question waits as long as an approval."""
    filtered: bool = False
    """An `after_tool` hook must see the answer before the model does."""


class Successor(Struct, frozen=True):
    """The agent that a handoff leads to, and its model."""

    agent: str
    model: str


class CallRequested(
    Event, tag="call_requested", posture=folded_by("_call_requested"), surfaces={CONSOLE}
):
    """The framework of a tracked run asked for a call."""

    call_id: str
    name: str
    arguments: str


class CallChecked(
    Event, tag="call_checked", posture=folded_by("_call_checked"), surfaces={CONSOLE}
):
    """A call names a real tool, its arguments are valid, and the hooks let it through."""

    call_id: str
    needs_approval: bool = False
    fingerprint: str = ""
    """Identifies the tool, so that an approval cannot pass to another of the same name."""
    arguments: str | None = None
    """Set when they were repaired, or a hook changed them."""
    child_id: str | None = None
    """The id that the child turn will have, when the tool is an agent."""
    footprint: Footprint = Footprint()
    """What the tool says of its effects, for an undo."""
    schema: str | None = None
    """If it needs approval, the JSON Schema by which any process checks changed arguments."""
    allowed_by: str | None = None
    """Who had approved this tool for the whole conversation, so that nobody is asked."""
    external: External | None = None
    handoff: Successor | None = None
    """The agent that takes the conversation over if this call completes."""
    sequential: bool = False
    """It starts after the earlier calls of its reply have ended, and the later ones wait for it."""
    ends_turn: bool = False
    """If it completes, the turn ends with this step, as it does after an answer."""


class ApprovalRequested(
    Event,
    tag="approval_requested",
    posture=folded_by("_approval_requested"),
    surfaces={CONSOLE, TERMINAL},
):
    """The checkpoint before waiting for a person."""

    call_id: str
    name: str
    arguments: str
    expires_at: float


class ApprovalDecided(
    Event,
    tag="approval_decided",
    posture=folded_by("_approval_decided"),
    surfaces={CONSOLE, TERMINAL, PAGES},
):
    """The one decision on an approval request."""

    call_id: str
    approved: bool
    decider: str
    reason: str = ""
    arguments: str | None = None
    """Set if the decider changed them. The request holds the model's own."""
    remember: bool = False
    """The tool needs no further approval in this conversation."""
    request_id: str | None = None
    """The sender's own id for it, by which a resend is recognised."""


class CallStarted(
    Event,
    tag="call_started",
    posture=folded_by("_call_started"),
    surfaces={CONSOLE, TERMINAL, TRACES, PAGES},
):
    """The intent to run a tool: the checkpoint before its side effects."""

    call_id: str
    name: str
    arguments: str


class CallDeferred(
    Event, tag="call_deferred", posture=folded_by("_call_deferred"), surfaces={TRACES}
):
    """A suspension kept an approved or answered call from running. It runs after the resumption."""

    call_id: str


class CallProgress(
    Event,
    tag="call_progress",
    posture=Surfaced(),
    surfaces={CONSOLE, TERMINAL, PAGES},
    stored=False,
):
    """A running tool said how it is getting on."""

    call_id: str
    text: str


class CallEnded(
    Event,
    tag="call_ended",
    posture=folded_by("_call_ended"),
    surfaces={CONSOLE, TERMINAL, METRICS, TRACES, PAGES},
):
    """The call's one outcome. `text` is its value, its error, or why it did not run."""

    call_id: str
    name: str
    outcome: Outcome
    text: str = ""
    partial: bool = False
    processes: tuple[ProcessInfo, ...] = ()
    """The processes that a stop found under the call."""
    attachments: tuple[Attachment, ...] = ()
    """The images and PDFs that the tool returned."""
    members: tuple[MemberInfo, ...] = ()
    """The threads, tasks, timers, pool items and queries that it found there."""
    note: str = ""
    """If the call is abandoned, where it is stuck and the remedy."""
    kept_chars: int = 0
    """If `text` is only the head and tail, the length of the whole, which the model can read."""


class ChildUsed(Event, tag="child_used", posture=folded_by("_child_used")):
    """A sub-agent made a model request, which counts against this turn too."""

    call_id: str
    usage: Usage
    steps: int = 0


class WorkDetached(
    Event, tag="work_detached", posture=folded_by("_work_detached"), surfaces={CONSOLE, TERMINAL}
):
    """Work that the turn does not wait for: a background command, a leftover or a hook."""

    work_id: str
    kind: WorkKind
    name: str
    processes: tuple[ProcessInfo, ...] = ()
    members: tuple[MemberInfo, ...] = ()
    note: str = ""

    @property
    def abandoned(self) -> bool:
        """Whether it outlasted a stop, rather than being meant to run on."""
        return self.kind not in (WorkKind.BACKGROUND, WorkKind.LEFTOVER)


class WorkSettled(
    Event,
    tag="work_settled",
    posture=folded_by("_work_settled"),
    surfaces={CONSOLE, TERMINAL, METRICS, TRACES},
):
    """The real ending of abandoned or detached work. It can follow the terminal event.

    Detached work that outlasts a stop gets two: first `abandoned`, then its real ending.
    """

    work_id: str
    kind: WorkKind
    name: str
    outcome: Outcome
    text: str = ""
    processes: tuple[ProcessInfo, ...] = ()
    members: tuple[MemberInfo, ...] = ()
    note: str = ""
    kept_chars: int = 0
    survivor: str | None = None
    """The process that had the work when it lost its lease, if that was not seen to end."""

    @property
    def concerns_the_model(self) -> bool:
        """Whether the model was told of this work, and so is told of its end."""
        return self.kind not in (WorkKind.HOOK, WorkKind.LEFTOVER)
