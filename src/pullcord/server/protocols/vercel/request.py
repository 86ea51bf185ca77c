"""What `useChat` posts, and the few things that are taken from it."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from pullcord.core.errors import UsageError
from pullcord.core.messages import Attachment, UserMessage
from pullcord.core.model import ToolSpec
from pullcord.runtime.control import answers
from pullcord.server.http.content import FEW_TOOLS
from pullcord.server.protocols.pages.chats import Requests, Settlement
from pullcord.server.protocols.pages.files import attachment
from pullcord.turn.imported import as_user_message


class _Open(BaseModel):
    # Pages add fields of their own, and send back all that they were given.
    model_config = ConfigDict(strict=True, extra="ignore")


class UIApproval(_Open):
    id: str
    approved: bool | None = None
    reason: str | None = None


class UIPart(_Open):
    type: str
    text: str | None = None
    url: str | None = None
    mediaType: str | None = None
    filename: str | None = None
    toolCallId: str | None = None
    state: str | None = None
    output: Any = None
    errorText: str | None = None
    approval: UIApproval | None = None


class UIMessage(_Open):
    id: str
    role: Literal["system", "user", "assistant"]
    parts: list[UIPart] = Field(fail_fast=True)

    def prompt(self) -> UserMessage:
        return as_user_message([_piece(part) for part in self.parts])

    @property
    def approvals(self) -> list[UIApproval]:
        """Those that the page has responded to."""
        return [p.approval for p in self.parts if p.approval and p.state == "approval-responded"]

    def decisions(self, asked: Requests, who: str) -> Iterator[Settlement]:
        for given in self.approvals:
            if not asked.approvals.get(given.id):
                continue
            if given.approved is None:
                raise UsageError(f"The response to the approval {given.id} lacks `approved`.")
            if given.approved:
                yield answers.approval(given.id, who, None, remember=False, id=None)
            else:
                yield answers.rejection(given.id, who, given.reason or "", id=None)

    def results(self, asked: Requests, who: str) -> Iterator[Settlement]:
        for part in self.parts:
            if (id := part.toolCallId) is None or not asked.questions.get(id):
                continue
            if part.state == "output-available":
                yield answers.reply(id, who, part.output, None, id=None)
            elif part.state == "output-error":
                error = (part.errorText or "").strip() or answers.DECLINED
                yield answers.reply(id, who, None, error, id=None)


class UITool(_Open):
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}


class ChatRequest(_Open):
    model_config = ConfigDict(extra="allow")
    id: str = Field(description="The chat, which is a conversation of the caller's.")
    messages: list[UIMessage] = Field(min_length=1, fail_fast=True)
    trigger: Literal["submit-message", "regenerate-message"] = "submit-message"
    runId: str | None = Field(None, description="New in each request, for a stop to name.")
    tools: Annotated[dict[str, UITool], FEW_TOOLS] = Field(
        {}, description="Tools that the page runs, by name."
    )

    @property
    def unused(self) -> list[str]:
        """The fields that the page added to the body, which nothing here reads."""
        given = self.model_extra or {}
        return [name for name, value in given.items() if name != "messageId" and value is not None]

    @property
    def client_tools(self) -> tuple[ToolSpec, ...]:
        return tuple(ToolSpec(name, t.description, t.parameters) for name, t in self.tools.items())


def _piece(part: UIPart) -> str | Attachment:
    if part.type == "text" and part.text is not None:
        return part.text
    if part.type == "file" and part.url is not None:
        return attachment(part.url, part.mediaType or "", part.filename)
    raise UsageError(
        f"A user's message takes text parts with `text` and file parts with `url`, "
        f"and this {part.type!r:.80} part is neither."
    )
