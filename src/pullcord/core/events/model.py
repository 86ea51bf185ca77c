"""Events around a model call."""

from enum import StrEnum

from pullcord.core.errors import ErrorKind
from pullcord.core.events.sites import CONSOLE, METRICS, OPENAI, PAGES, TERMINAL, TRACES, folded_by
from pullcord.core.events.turn import Failure
from pullcord.core.ledger.declarations import Behavioural, Event, Surfaced
from pullcord.core.messages import AssistantMessage
from pullcord.core.outcomes import Outcome
from pullcord.core.usage import Usage


class Finish(StrEnum):
    """Why the model stopped writing."""

    STOP = "stop"
    """It finished its answer or its tool calls."""
    LENGTH = "length"
    FILTERED = "filtered"
    PAUSED = "paused"
    """The provider wants this reply sent back, so that the model can carry on."""


class ModelRequested(
    Event,
    tag="model_requested",
    posture=folded_by("_model_requested"),
    surfaces={CONSOLE, TRACES, PAGES},
):
    """The checkpoint before a model call."""

    step: int


class ProviderToolsOffered(
    Event,
    tag="provider_tools_offered",
    posture=Behavioural("pullcord.runtime.undo.plan:_unseen_provider_deeds"),
):
    """The next request lets the provider run these tools, and later ones may too."""

    names: tuple[str, ...]


class ProviderCallsRemoved(
    Event,
    tag="provider_calls_removed",
    posture=Behavioural("pullcord.runtime.undo.plan:_provider_deeds"),
):
    """The provider ran these tools, and an `after_model` hook took the calls out of its reply."""

    names: tuple[str, ...]


class TextDelta(
    Event,
    tag="text_delta",
    posture=Surfaced(),
    surfaces={CONSOLE, TERMINAL, OPENAI, PAGES},
    stored=False,
):
    """More of the reply's text."""

    text: str


class ReasoningDelta(
    Event,
    tag="reasoning_delta",
    posture=Surfaced(),
    surfaces={CONSOLE, TERMINAL, PAGES},
    stored=False,
):
    """More of the model's reasoning."""

    text: str


class TextReset(
    Event,
    tag="text_reset",
    posture=Surfaced(),
    surfaces={CONSOLE, TERMINAL, OPENAI, PAGES},
    stored=False,
):
    """The text shown of this reply came from a failed attempt. Drop it; the real text follows."""


class AttemptEnded(
    Event,
    tag="attempt_ended",
    posture=folded_by("_attempt_ended"),
    surfaces={CONSOLE, OPENAI, METRICS, TRACES},
):
    """The usage record of one dispatched request, however it ended."""

    model: str
    outcome: Outcome
    usage: Usage
    error: Failure | None = None
    streamed: bool = True
    purpose: str = "turn"


class RetryScheduled(
    Event, tag="retry_scheduled", posture=Surfaced(), surfaces={CONSOLE, TERMINAL, TRACES, PAGES}
):
    """An attempt failed, and another follows after a short wait."""

    kind: ErrorKind
    wait_s: float
    model: str


class Parked(
    Event, tag="parked", posture=folded_by("_parked"), surfaces={CONSOLE, TERMINAL, METRICS, PAGES}
):
    """The provider is throttled or overloaded, and the turn waits for it."""

    kind: ErrorKind
    wait_s: float
    model: str


class StillParked(
    Event, tag="still_parked", posture=Surfaced(), surfaces={CONSOLE, TERMINAL}, stored=False
):
    """The keep-alive of a parked turn."""

    remaining_s: float


class AwaitingModel(
    Event, tag="awaiting_model", posture=folded_by("_parked"), surfaces={CONSOLE, TERMINAL, PAGES}
):
    """The turn waits for a local model to be ready, or in its model's queue, until `Woken`."""

    model: str
    detail: str


class DownloadProgress(
    Event, tag="download_progress", posture=Surfaced(), surfaces={CONSOLE, TERMINAL}, stored=False
):
    """How much of the awaited model has been downloaded."""

    model: str
    done_bytes: int
    total_bytes: int


class Woken(
    Event, tag="woken", posture=folded_by("_woken"), surfaces={CONSOLE, TERMINAL, TRACES, PAGES}
):
    """A park ran its course, and the turn tries again."""


class FellBack(Event, tag="fell_back", posture=Surfaced(), surfaces={CONSOLE, TERMINAL, PAGES}):
    """`model` cannot answer for now, so the call goes to `fallback`."""

    kind: ErrorKind
    model: str
    fallback: str


class ModelReplied(
    Event,
    tag="model_replied",
    posture=folded_by("_model_replied"),
    surfaces={CONSOLE, TERMINAL, OPENAI, TRACES, PAGES},
):
    """A whole reply came back."""

    message: AssistantMessage
    finish: Finish = Finish.STOP


class ModelInterrupted(
    Event,
    tag="model_interrupted",
    posture=folded_by("_model_interrupted"),
    surfaces={CONSOLE, TERMINAL, OPENAI, TRACES},
):
    """A model call was stopped, failed or was lost in a crash. `message` is what had arrived."""

    outcome: Outcome
    message: AssistantMessage | None = None
