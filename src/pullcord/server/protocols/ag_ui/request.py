"""AG-UI's `RunAgentInput`, and the few things that are taken from it."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from pullcord.core.errors import UsageError
from pullcord.core.json_size import structure_in
from pullcord.core.messages import PDF, Attachment, UserMessage
from pullcord.core.model import ToolSpec
from pullcord.core.text import storable
from pullcord.runtime.control import answers
from pullcord.server.http.content import FEW_TOOLS, Strict
from pullcord.server.http.errors import ApiError
from pullcord.server.protocols.pages.chats import Requests, Settlement
from pullcord.server.protocols.pages.files import attachment
from pullcord.turn.imported import as_user_message

QUESTION = "question:"
"""Begins the id of a question's interrupt, since one call can need an approval and an answer."""
_ABANDONED = "The user left this unanswered."


class _Open(BaseModel):
    model_config = ConfigDict(strict=True, extra="ignore")


class PartSource(_Open):
    type: str
    value: str
    mimeType: str | None = None


class ContentPart(_Open):
    type: str
    text: str | None = None
    source: PartSource | None = None


class RunMessage(_Open):
    id: str
    role: str
    content: str | Annotated[list[ContentPart], Field(fail_fast=True)] | dict[str, Any] | None = (
        None
    )
    toolCallId: str | None = None
    error: str | None = None

    def prompt(self) -> UserMessage:
        return as_user_message(self._pieces())

    def text(self) -> str:
        pieces = self._pieces()
        if not all(isinstance(piece, str) for piece in pieces):
            raise UsageError("The result of a page's tool must be text.")
        return "\n".join(map(str, pieces))

    def _pieces(self) -> list[str | Attachment]:
        if isinstance(self.content, dict):
            raise UsageError(f"The content of a {self.role} message is text, or a list of parts.")
        if isinstance(self.content, list):
            return [_piece(part) for part in self.content]
        return [self.content or ""]


class RunTool(_Open):
    name: str
    description: str = ""
    parameters: dict[str, Any] | None = None


class RunContext(_Open):
    description: str
    value: str


class Verdict(Strict):
    """The payload that resolves an approval."""

    # A field that is dropped in silence could be one that changes what is approved.
    approved: bool
    reason: str = Field(default="", description="Why not. The model is told.")
    editedArgs: dict[str, Any] | None = Field(default=None, description="All the arguments.")
    remember: bool = Field(default=False, description="Ask no more in this thread.")


class ResumeEntry(_Open):
    interruptId: str
    status: Literal["resolved", "cancelled"]
    payload: Any = None

    def settlement(self, asked: Requests, who: str) -> Settlement | None:
        """None if it is settled already. Raises `ApiError` if it is unknown or has expired."""
        id, resolved = self.interruptId.removeprefix(QUESTION), self.status == "resolved"
        is_question = id != self.interruptId
        is_open = (asked.questions if is_question else asked.approvals).get(id)
        if is_open is None and resolved:
            raise ApiError(404, "unknown_interrupt", f"There is no interrupt {id!r:.200}.")
        if not is_open and resolved and id in asked.expired:
            raise ApiError(409, "interrupt_expired", f"The interrupt {id} expired; cancel it.")
        if not is_open:
            return None
        if is_question:
            value, error = (self.payload, None) if resolved else (None, _ABANDONED)
            return answers.reply(id, who, value, error, id=None)
        verdict = self._verdict() if resolved else Verdict(approved=False, reason=_ABANDONED)
        if not verdict.approved:
            return answers.rejection(id, who, verdict.reason, id=None)
        return answers.approval(id, who, verdict.editedArgs, remember=verdict.remember, id=None)

    def _verdict(self) -> Verdict:
        try:
            return Verdict.model_validate(self.payload)
        except ValidationError:
            raise UsageError(
                "The payload of an approval is {approved: true or false}, and may also have "
                "reason, editedArgs and remember."
            ) from None


class RunAgentInput(_Open):
    threadId: str = Field(description="A conversation of the caller's.")
    runId: str
    messages: list[RunMessage] = Field(fail_fast=True)
    tools: Annotated[list[RunTool], FEW_TOOLS] | None = None
    context: Annotated[list[RunContext], Field(fail_fast=True)] | None = None
    resume: Annotated[list[ResumeEntry], Field(fail_fast=True)] | None = None
    state: Any = Field(default=None, description="Unused.")
    forwardedProps: Any = Field(default=None, description="Unused.")
    parentRunId: Any = Field(default=None, description="Unused.")

    @property
    def unused(self) -> list[str]:
        """Those of the fields that nothing here reads which the page has filled."""
        names = ("state", "forwardedProps", "parentRunId")
        return [name for name in names if getattr(self, name) not in (None, {})]

    @property
    def resolved(self) -> list[str]:
        """The ids of the calls and questions whose interrupts the run resolves."""
        entries = (each for each in self.resume or () if each.status == "resolved")
        return [each.interruptId.removeprefix(QUESTION) for each in entries]

    @property
    def client_tools(self) -> tuple[ToolSpec, ...]:
        empty = {"type": "object", "properties": {}}
        return tuple(
            ToolSpec(t.name, t.description, t.parameters or empty) for t in self.tools or ()
        )

    @property
    def instructions(self) -> str | None:
        lines = [f"- {each.description}: {each.value}" for each in self.context or ()]
        return storable("\n".join(["Context from the user's page:", *lines])) if lines else None

    def results(self, asked: Requests, who: str) -> Iterator[Settlement]:
        for message in self.messages:
            id = message.toolCallId if message.role == "tool" else None
            if id is None or not asked.questions.get(id):
                continue
            if message.error and message.error.strip():
                yield answers.reply(id, who, None, message.error, id=None)
            else:
                yield answers.reply(id, who, _value(message.text()), None, id=None)


def _value(text: str) -> Any:
    """A tool's message holds only text, so an object or an array comes spelled out."""
    return text if (value := structure_in(text)) is None else value


def _piece(part: ContentPart) -> str | Attachment:
    if part.type == "text" and part.text is not None:
        return part.text
    source = part.source
    if part.type not in ("image", "document") or source is None:
        raise UsageError(
            "A message takes text parts with `text`, and image and document parts with `source`, "
            f"and this {part.type!r:.80} part is none of those."
        )
    media_type = source.mimeType or ("image/*" if part.type == "image" else PDF)
    if source.type == "data":
        return attachment(f"data:{media_type};base64,{source.value}", media_type)
    if source.type != "url":
        raise UsageError("A part's source is `data` or `url`; there are no stored files.")
    return attachment(source.value, media_type)
