"""What a turn asks of a model, and what it gets back."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Any, Protocol

from msgspec import Struct

from pullcord.core.events import Event, Finish
from pullcord.core.messages import AssistantMessage, Message


class ToolSpec(Struct, frozen=True):
    """A tool as the model sees it. `parameters` is a JSON Schema of type object."""

    name: str
    description: str
    parameters: dict[str, Any]


class ModelRequest(Struct, frozen=True, kw_only=True):
    messages: Sequence[Message]
    instructions: str = ""
    tools: tuple[ToolSpec, ...] = ()
    output_schema: dict[str, Any] | None = None
    """The instructions already ask for it. A dialect enforces it too where it safely can."""
    max_output_tokens: int | None = None
    """Lowers the model's own output cap for this request."""


def least(limit: int | None, other: int | None) -> int | None:
    """The tighter of two limits, either of which may be unset."""
    return min(limit, other) if limit and other else limit or other or None


class Reply(Struct, frozen=True):
    message: AssistantMessage
    finish: Finish


class Purpose(StrEnum):
    TURN = "turn"
    SUMMARY = "summary"
    CANARY = "canary"


class ModelObserver(Protocol):
    """Where a model call reports as it goes. Only `checkpoint` waits."""

    def text(self, piece: str) -> None: ...

    def reasoning(self, piece: str) -> None: ...

    def restart(self) -> None:
        """The pieces so far belong to an attempt that failed. The next starts from nothing."""

    def record(self, event: Event) -> None:
        """Queue an event for the journal, or for readers alone if it is a live one."""

    async def checkpoint(self) -> None:
        """Wait until what was recorded is stored. Await it before every further attempt.

        It raises `asyncio.CancelledError` if the turn may not make another request.
        """
