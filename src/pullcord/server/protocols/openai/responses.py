"""`/v1/responses`: create, retrieve, follow and cancel."""

import contextlib
import dataclasses
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query
from pydantic import Field
from starlette.responses import Response

from pullcord.core import ids
from pullcord.core.errors import Busy, NotFound
from pullcord.core.messages import ToolMessage
from pullcord.core.outcomes import Status
from pullcord.journal import Store, TurnRow
from pullcord.journal.tables.served import Served
from pullcord.runtime.api.agent import Agent
from pullcord.runtime.control.turn import Turn
from pullcord.runtime.hosting import hosting
from pullcord.runtime.lifecycle.opening import NewTurn
from pullcord.runtime.log import checkpoints, conversations
from pullcord.runtime.setup.principals import find_turn, not_found
from pullcord.server.http.content import FEW_TOOLS, Strict
from pullcord.server.http.errors import ApiError, unsupported
from pullcord.server.http.replies import Attended, json_reply
from pullcord.server.http.request_context import TURN_HEADER, Context, RequestContext
from pullcord.server.http.schema import returns
from pullcord.server.protocols.openai.client_calls import with_results
from pullcord.server.protocols.openai.history import Dialogue, Item, Items, new_turn
from pullcord.server.protocols.openai.parameters import (
    NO_LOGPROBS,
    Function,
    FunctionName,
    Parameters,
    PlainFormat,
    Schema,
    TokenCap,
)
from pullcord.server.protocols.openai.references import resolved
from pullcord.server.protocols.openai.repeats import start_once
from pullcord.server.protocols.openai.report import report
from pullcord.server.protocols.openai.response_objects import ResponseStream, response

router = APIRouter(prefix="/v1/responses", tags=["openai"])


class ResponseTool(Function):
    type: Literal["function"]


class ResponseToolChoice(FunctionName):
    type: Literal["function"]


class ResponseSchemaFormat(Schema):
    type: Literal["json_schema"]


class ResponseText(Strict):
    format: Annotated[PlainFormat | ResponseSchemaFormat, Field(discriminator="type")] | None = None
    verbosity: str | None = None


class CreateResponse(Parameters):
    input: str | Items
    instructions: str | None = None
    background: bool | None = None
    previous_response_id: str | None = None
    max_output_tokens: TokenCap | None = None
    tools: Annotated[list[ResponseTool], Field(fail_fast=True), FEW_TOOLS] | None = None
    tool_choice: Literal["auto", "none", "required"] | ResponseToolChoice | None = None
    text: ResponseText | None = None
    include: Annotated[list[str], Field(fail_fast=True)] | None = None

    def unused(self) -> list[str]:
        own = {"include": self.include, "text.verbosity": self.text and self.text.verbosity}
        return [*super().unused(), *(name for name, value in own.items() if value)]


@router.post("", openapi_extra=returns(None, stream=True))
async def create_response(body: CreateResponse, context: Context) -> Response:
    """Run one turn. The response's id is the turn's. A disconnect cancels a foreground one."""
    if "message.output_text.logprobs" in (body.include or ()):
        raise unsupported("include", NO_LOGPROBS)
    agent, given = context.agent(body.model, "model"), body.input
    served = await body.served(
        agent,
        [*(body.tools or ())],
        body.tool_choice,
        body.text.format.described() if body.text and body.text.format else None,
        background=bool(body.background),
        instructions=body.instructions,
        max_output_tokens=body.max_output_tokens,
        previous_id=body.previous_response_id,
    )
    items = [Item(role="user", content=given)] if isinstance(given, str) else given
    follows = served.previous_id is not None
    dialogue = await Dialogue.read(await resolved(context, items), follows=follows)
    new = await new_turn(context, agent, served, dialogue, "input")

    async def start(new: NewTurn, served: Served) -> Turn[Any]:
        if served.previous_id is None:
            return await context.start(agent, new, served)
        return await _start_after(context, agent, new, served, served.previous_id, dialogue.results)

    async def respond(stack: contextlib.ExitStack) -> Response:
        turn = await start_once(context, new, served, start, stack)
        waits = not (body.stream or body.background)
        if waits:
            await hosting.wait_ended(turn)
        now = await context.read(turn.id, report)
        if body.stream:
            stream = ResponseStream(now)
            return context.stream(turn, stream.frames(context, turn), stream.error_frame)
        # A cancelled response can say so itself, but a failed one would pass for an empty answer.
        if waits and now.turn.status is not Status.CANCELLED and (error := now.error()):
            raise error
        return json_reply(response(now), headers={TURN_HEADER: turn.id})

    return Attended(respond)


@router.get("/{id}", openapi_extra=returns(None, stream=True))
async def get_response(
    id: str,
    context: Context,
    stream: bool = False,
    starting_after: Annotated[int | None, Query(ge=-1, le=2**53)] = None,
) -> Response:
    """Leaving this stream does not stop the turn."""
    now = await context.read(id, report)
    if not stream:
        return json_reply(response(now))
    turn = await context.turn(id)
    if starting_after is None:
        events = ResponseStream(now, by_character=True)
    else:
        events = ResponseStream(now, after=starting_after)

    async def respond(_: contextlib.ExitStack) -> Response:
        return context.stream(turn, events.frames(context, turn), events.error_frame)

    return Attended(respond)


@router.post("/{id}/cancel", openapi_extra=returns(None))
async def cancel_response(id: str, context: Context) -> Response:
    """Stop a response, foreground or background. The receipt is under `pullcord`."""
    if ids.turn_of(id) != id:
        raise not_found(id)
    receipt = await context.runtime.cancel(id, principal=await context.acting_on(id))
    stopped = response(await context.read(id, report))
    stopped["pullcord"]["receipt"] = receipt
    return json_reply(stopped)


async def _start_after(
    context: RequestContext,
    agent: Agent[Any],
    new: NewTurn,
    served: Served,
    previous_id: str,
    results: list[ToolMessage],
) -> Turn[Any]:
    """Continue the previous response's conversation if that is its last turn, or else branch."""
    journal = context.service.journal
    previous = await journal.read(lambda store: _previous(store, previous_id, new.principal))

    def still_last(store: Store, key: int) -> None:
        if new.on_stored is not None:
            new.on_stored(store, key)
        before = store.page(new.principal, previous.conversation, before=key, limit=1)
        if [row.key for row in before] != [previous.key]:
            raise Busy("Another turn has followed it.")
        if conversations.is_rewound(store, previous):
            raise Busy("Its conversation no longer has it.")

    if not (new.history or new.system or results):
        onward = dataclasses.replace(new, conversation=previous.conversation, on_stored=still_last)
        with contextlib.suppress(Busy):
            return await context.start(agent, onward, served)
    branch = await journal.read(lambda store: _branch(store, previous, new, results))
    return await context.start(agent, branch, served)


def _previous(store: Store, id: str, principal: str) -> TurnRow:
    param = "previous_response_id"
    try:
        row = find_turn(store, id, principal)
        if "." in id:
            raise not_found(id)
    except NotFound as error:
        raise ApiError(404, "previous_response_not_found", str(error), param=param) from None
    if not row.status.ended:
        message = f"{id} has not ended; wait for it, steer it or cancel it."
        raise ApiError(409, "previous_response_running", message, param=param)
    return row


def _branch(store: Store, previous: TurnRow, new: NewTurn, results: list[ToolMessage]) -> NewTurn:
    if results:
        # Every round of a client's tools comes here, and would have all of the past cut anew.
        transcript, _ = checkpoints.recent_past(store, previous)
        transcript.extend(store.events(previous.key, whole=False))
        messages = transcript.view.messages
    else:
        transcript = conversations.through(store, previous)
        messages = transcript.messages
    system = "\n\n".join(filter(None, (transcript.system, new.system)))
    past = with_results(messages, store.events(previous.key), results)

    def note_copy(store: Store, key: int) -> None:
        if new.on_stored is not None:
            new.on_stored(store, key)
        # It is locked now, so a deletion has either come first or will find this copy.
        store.copies.add(key, _previous(store, previous.id, new.principal).key)

    history = (*past, *new.history)
    return dataclasses.replace(new, history=history, system=system, on_stored=note_copy)
