"""`/v1/models` and `/v1/chat/completions`."""

import contextlib
import functools
import time
from typing import Annotated, Any, Literal

from fastapi import APIRouter
from pydantic import Field
from starlette.responses import Response

from pullcord.core.events import Finish
from pullcord.core.messages import ToolCall
from pullcord.runtime.control.turn import Turn
from pullcord.runtime.hosting import hosting
from pullcord.server.http.content import FEW_TOOLS, Strict
from pullcord.server.http.cursor import events_of
from pullcord.server.http.errors import ApiError
from pullcord.server.http.replies import Attended, Frames, frame, json_reply
from pullcord.server.http.request_context import TURN_HEADER, Context, RequestContext
from pullcord.server.http.schema import returns
from pullcord.server.protocols.openai.answer import Answer
from pullcord.server.protocols.openai.history import Dialogue, Items, new_turn
from pullcord.server.protocols.openai.parameters import (
    Function,
    FunctionName,
    Parameters,
    PlainFormat,
    Schema,
    TokenCap,
)
from pullcord.server.protocols.openai.references import resolved
from pullcord.server.protocols.openai.repeats import start_once
from pullcord.server.protocols.openai.report import Report, report
from pullcord.server.protocols.openai.sources import chat_annotations

router = APIRouter(prefix="/v1", tags=["openai"])
_DONE = b"data: [DONE]\n\n"


class ChatTool(Strict):
    type: Literal["function"]
    function: Function


class ChatToolChoice(Strict):
    type: Literal["function"]
    function: FunctionName


class ChatSchemaFormat(Strict):
    type: Literal["json_schema"]
    json_schema: Schema

    def described(self) -> dict[str, Any]:
        return self.json_schema.described()


class CreateCompletion(Parameters):
    messages: Items
    max_tokens: TokenCap | None = None
    max_completion_tokens: TokenCap | None = None
    store: bool | None = None
    tools: Annotated[list[ChatTool], Field(fail_fast=True), FEW_TOOLS] | None = None
    tool_choice: Literal["auto", "none", "required"] | ChatToolChoice | None = None
    response_format: (
        Annotated[PlainFormat | ChatSchemaFormat, Field(discriminator="type")] | None
    ) = None


@router.get("/models", openapi_extra=returns(None))
async def list_models(context: Context) -> Response:
    """The agents."""
    return json_reply({"object": "list", "data": [_model(name) for name in context.service.agents]})


@router.get("/models/{name:path}", openapi_extra=returns(None))
async def get_model(name: str, context: Context) -> Response:
    return json_reply(_model(context.agent(name, "model").name))


@router.post("/chat/completions", openapi_extra=returns(None, stream=True))
async def create_completion(body: CreateCompletion, context: Context) -> Response:
    """Run one turn. The completion's id is the turn's, and a disconnect cancels it."""
    agent, choice = context.agent(body.model, "model"), body.tool_choice
    served = await body.served(
        agent,
        [tool.function for tool in body.tools or ()],
        choice.function if isinstance(choice, ChatToolChoice) else choice,
        body.response_format.described() if body.response_format else None,
        max_output_tokens=body.max_completion_tokens or body.max_tokens,
    )
    dialogue = await Dialogue.read(await resolved(context, body.messages))
    new = await new_turn(context, agent, served, dialogue, "messages")

    async def respond(stack: contextlib.ExitStack) -> Response:
        turn = await start_once(
            context, new, served, functools.partial(context.start, agent), stack
        )
        if body.stream:
            answer = Answer(context.settled(agent, served))
            return context.stream(turn, _chunks(context, turn, answer, body), _error_frame)
        await hosting.wait_ended(turn)
        ended = await context.read(turn.id, report)
        if error := ended.error():
            raise error
        return json_reply(_completion(ended), headers={TURN_HEADER: turn.id})

    return Attended(respond)


async def _chunks(
    context: RequestContext, turn: Turn[Any], answer: Answer, body: CreateCompletion
) -> Frames:
    head = {
        "id": turn.id,
        "object": "chat.completion.chunk",
        "created": int(time.time()),
        "model": body.model,
    }

    def chunk(delta: dict[str, Any], finish: str | None = None, **more: object) -> bytes:
        choice = {"index": 0, "delta": delta, "finish_reason": finish, "logprobs": None}
        return frame({**head, "choices": [choice], **more})

    yield chunk({"role": "assistant", "content": ""})
    async with contextlib.aclosing(events_of(turn)) as events:
        async for event in events:
            for piece in answer.take(event):
                if piece.withdraws:
                    yield chunk({"content": piece.text}, pullcord={"keep": len(answer.text)})
                else:
                    yield chunk({"content": piece.text})
    ended = await context.read(turn.id, report)
    # Each finish reason that clients know would pass for an answer, so a stop is sent as an error.
    if error := ended.error():
        raise error
    # All in one chunk: the official client cannot join lists whose items have no `index`.
    if annotations := chat_annotations(ended.answer.citations):
        yield chunk({"annotations": annotations})
    for index, call in enumerate(ended.calls):
        yield chunk({"tool_calls": [{"index": index, **_tool_call(call)}]})
    yield chunk({}, _finish_reason(ended), pullcord=ended.extension)
    if body.stream_options and body.stream_options.include_usage:
        yield frame({**head, "choices": [], "usage": _usage(ended)})
    yield _DONE


def _error_frame(error: ApiError) -> bytes:
    return frame(error.body) + _DONE


def _model(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": 0, "owned_by": "pullcord"}


def _completion(ended: Report) -> dict[str, Any]:
    message: dict[str, Any] = {
        "role": "assistant",
        "content": ended.answer.text,
        "refusal": None,
        "annotations": chat_annotations(ended.answer.citations),
    }
    if ended.calls:
        message["content"] = ended.answer.text or None
        message["tool_calls"] = [_tool_call(call) for call in ended.calls]
    finish = _finish_reason(ended)
    return {
        "id": ended.turn.id,
        "object": "chat.completion",
        "created": int(ended.turn.created_at),
        "model": ended.turn.agent,
        "choices": [{"index": 0, "message": message, "finish_reason": finish, "logprobs": None}],
        "usage": _usage(ended),
        "pullcord": ended.extension,
    }


def _tool_call(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _finish_reason(ended: Report) -> str:
    if ended.calls:
        return "tool_calls"
    return "length" if ended.answer.finish is Finish.LENGTH else "stop"


def _usage(ended: Report) -> dict[str, Any] | None:
    if (tokens := ended.tokens) is None:
        return None
    return {
        "prompt_tokens": tokens[0],
        "completion_tokens": tokens[1],
        "total_tokens": sum(tokens),
        "prompt_tokens_details": {"cached_tokens": ended.turn.usage["cache_read_tokens"]},
        "completion_tokens_details": {"reasoning_tokens": ended.turn.usage["reasoning_tokens"]},
    }
