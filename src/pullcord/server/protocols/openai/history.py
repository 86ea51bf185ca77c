"""Converts the messages of a request into a turn's history and prompt."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self, TypeVar

from msgspec.structs import replace
from pydantic import BaseModel, BeforeValidator, ConfigDict, Discriminator, Field, Tag

from pullcord.core.errors import UsageError
from pullcord.core.json_size import MAX_JSON_VALUES, JsonSize
from pullcord.core.messages import (
    AssistantMessage,
    Message,
    Text,
    ToolCall,
    ToolMessage,
    UserMessage,
)
from pullcord.journal import Store
from pullcord.journal.tables.served import Served
from pullcord.runtime.api.agent import Agent
from pullcord.runtime.lifecycle.opening import NewTurn
from pullcord.server.http.content import Content, plain_text, text_and_attachments, user_message
from pullcord.server.http.errors import ApiError
from pullcord.server.http.request_context import RequestContext
from pullcord.server.protocols.openai import client_calls
from pullcord.server.protocols.openai.sources import ITEM_TYPES
from pullcord.turn import wording
from pullcord.turn.imported import as_history, as_user_message
from pullcord.work.off_loop import off_loop

_T = TypeVar("_T")
_R = TypeVar("_R")
_MANY_MESSAGES = 1000


class _Item(BaseModel):
    # Clients send back what they were given, with its ids and statuses.
    model_config = ConfigDict(strict=True, extra="ignore")


class _Function(_Item):
    name: str
    arguments: str


class _Call(_Item):
    id: str
    function: _Function


class Item(_Item):
    """A message of the history that a client brings."""

    type: Literal["message"] | None = None
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    refusal: str | None = None
    tool_calls: Annotated[list[_Call], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None
    function_call: None = None
    audio: None = None


class CallItem(_Function):
    type: Literal["function_call"]
    call_id: str


class OutputItem(_Item):
    type: Literal["function_call_output"]
    call_id: str
    output: Content


class ItemReference(_Item):
    type: Literal["item_reference"]
    id: str


def _kind(item: Any) -> str:
    return str(item.get("type") or "message") if isinstance(item, dict) else "message"


def _without_unused(items: Any) -> Any:
    """Clients send a response's whole output back. The model needs its message and calls."""
    if not isinstance(items, list):
        return items
    return [item for item in items if _kind(item) not in (*ITEM_TYPES, "reasoning")]


AnyItem = Item | CallItem | OutputItem
_TaggedItem = Annotated[
    Annotated[Item, Tag("message")]
    | Annotated[CallItem, Tag("function_call")]
    | Annotated[OutputItem, Tag("function_call_output")]
    | Annotated[ItemReference, Tag("item_reference")],
    Discriminator(_kind),
]
Items = Annotated[list[_TaggedItem], Field(fail_fast=True), BeforeValidator(_without_unused)]


@dataclass
class Dialogue:
    """A request's messages, as the client wrote them."""

    system: list[str] = field(default_factory=list)
    results: list[ToolMessage] = field(default_factory=list)
    """For the calls of the response that the request follows."""
    messages: list[Message] = field(default_factory=list)

    @classmethod
    async def read(cls, items: Sequence[AnyItem], *, follows: bool = False) -> Self:
        return await _converted(functools.partial(cls._of, follows=follows), items)

    @classmethod
    def _of(cls, items: Iterable[AnyItem], *, follows: bool) -> Self:
        dialogue = cls()
        for item in _with_calls_joined(items):
            if isinstance(item, list):
                dialogue._add_calls(item)
            elif isinstance(item, OutputItem):
                dialogue._add_result(item.call_id, item.output, follows)
            elif item.role == "tool":
                dialogue._add_result(item.tool_call_id or "", item.content, follows)
            elif item.role == "user":
                dialogue.messages.append(user_message(item.content, may_be_empty=True))
            elif item.role == "assistant":
                dialogue.messages += _assistant(item)
            else:
                dialogue.system.append(plain_text(item.content))
        dialogue._check_arguments()
        return dialogue

    def _check_arguments(self) -> None:
        """They are JSON inside strings, so the limit on a body's values has not counted them."""
        replies = (each for each in self.messages if isinstance(each, AssistantMessage))
        spent = 0
        for call in (call for reply in replies for call in reply.calls):
            size = JsonSize(MAX_JSON_VALUES - spent)
            if size.exceeded_by(call.arguments.encode()):
                message = f"The calls' arguments hold more than {MAX_JSON_VALUES} JSON values."
                raise ApiError(413, "body_too_large", message)
            spent += size.values

    def _add_calls(self, calls: list[ToolCall]) -> None:
        if self.messages and isinstance(last := self.messages[-1], AssistantMessage):
            self.messages[-1] = AssistantMessage((*last.parts, *calls))
        else:
            self.messages.append(AssistantMessage(tuple(calls)))

    def _add_result(self, call_id: str, content: Content | None, follows: bool) -> None:
        text, attached = text_and_attachments(content)
        result = ToolMessage(call_id, "", text, attachments=attached)
        (self.results if follows and not self.messages else self.messages).append(result)


async def new_turn(
    context: RequestContext, agent: Agent[Any], served: Served, dialogue: Dialogue, param: str
) -> NewTurn:
    """The turn that goes on from the last message, whoever wrote it."""
    messages = dialogue.messages.copy()
    match messages[-1] if messages else next(iter(dialogue.results), None):
        case UserMessage() as last:
            prompt = as_user_message(last)
            messages.pop()
        case ToolMessage():
            prompt = UserMessage(())
        case AssistantMessage(calls=[]):
            prompt = wording.carry_on_prompt()
        case AssistantMessage():
            raise UsageError(f"The last of {param} has tool calls; add their results.")
        case _:
            raise UsageError(f"{param} needs a user's message.")
    if any(isinstance(each, AssistantMessage) and each.calls for each in messages):
        declared, principal = {spec.name for spec in served.client_tools}, context.caller.principal
        messages = await context.service.journal.read(
            lambda store: list(_verified(store, principal, messages, declared))
        )
    system = "\n\n".join(dialogue.system)
    history, _ = await _converted(as_history, messages)
    return context.new_turn(agent, prompt, history=history, system=system)


async def _converted(convert: Callable[[Sequence[_T]], _R], messages: Sequence[_T]) -> _R:
    """A long history is converted in a thread, so that the loop can serve stops meanwhile."""
    return (
        await off_loop(convert, messages) if len(messages) > _MANY_MESSAGES else convert(messages)
    )


def _with_calls_joined(items: Iterable[AnyItem]) -> Iterator[Item | OutputItem | list[ToolCall]]:
    """Each run of calls as one list, since adding them to a reply singly takes quadratic time."""
    calls: list[ToolCall] = []
    for item in items:
        if isinstance(item, CallItem):
            calls.append(ToolCall(item.call_id, item.name, item.arguments))
        else:
            yield from [calls, item] if calls else [item]
            calls = []
    if calls:
        yield calls


def _assistant(item: Item) -> list[Message]:
    parts: list[Any] = [Text(text)] if (text := plain_text(item.content) or item.refusal) else []
    parts += [ToolCall(c.id, c.function.name, c.function.arguments) for c in item.tool_calls or ()]
    return [AssistantMessage(tuple(parts))] if parts else []


def _verified(
    store: Store, principal: str, messages: list[Message], declared: Collection[str]
) -> Iterator[Message]:
    """Replace each reply that the journal has by its turn's steps, and label unproven results."""
    restored: set[str] = set()
    for message, results in _with_their_results(messages):
        calls = message.calls if isinstance(message, AssistantMessage) else []
        turn_id = client_calls.turn_named_by(calls[0].id) if calls else None
        if turn_id and turn_id not in restored and (rows := store.find(turn_id, principal)):
            restored.add(turn_id)  # Or a small request could name a large turn without end.
            events = store.events(rows[0].key)
            if {c.id for c in calls} <= {c.id for c in client_calls.returned_calls(events)}:
                yield from client_calls.with_results(client_calls.steps_of(events), events, results)
                continue
        yield message
        # A declared name is never that of one of the agent's tools.
        undeclared = {call.id for call in calls if call.name not in declared}
        for result in results:
            if result.tool_call_id in undeclared:
                yield replace(result, text=wording.unverified_result(result.text))
            else:
                yield result


def _with_their_results(messages: list[Message]) -> Iterator[tuple[Message, list[ToolMessage]]]:
    starts = [at for at, each in enumerate(messages) if not (at and isinstance(each, ToolMessage))]
    for start, end in itertools.pairwise([*starts, len(messages)]):
        yield messages[start], [m for m in messages[start + 1 : end] if isinstance(m, ToolMessage)]
