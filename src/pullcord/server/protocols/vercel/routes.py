"""The routes of `useChat`: send, resume, stop, and read the history."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Annotated

from fastapi import APIRouter, Query
from starlette.responses import PlainTextResponse, Response

from pullcord.core.errors import Conflict, UsageError
from pullcord.core.reports import Receipt
from pullcord.journal.tables.served import Served
from pullcord.server.http.errors import ApiError
from pullcord.server.http.replies import Attended, Frames, json_reply
from pullcord.server.http.request_context import Context
from pullcord.server.http.schema import returns
from pullcord.server.protocols.pages import stopping
from pullcord.server.protocols.pages import updates as up
from pullcord.server.protocols.pages.chats import Chat
from pullcord.server.protocols.pages.exchanges import Exchange
from pullcord.server.protocols.pages.feed import Feed, is_nested
from pullcord.server.protocols.pages.following import follow
from pullcord.server.protocols.pages.streams import (
    Attendance,
    Json,
    OnDisconnect,
    as_frames,
    stream,
)
from pullcord.server.protocols.vercel.chunks import Chunks
from pullcord.server.protocols.vercel.messages import messages_of
from pullcord.server.protocols.vercel.request import ChatRequest, UIMessage

_DONE = b"data: [DONE]\n\n"
_FINAL_STATES = ("output-available", "output-error", "output-denied")
_ERRORS = {"text/plain": {"schema": {"type": "string"}}}
_returns = functools.partial(returns, errors=_ERRORS)

router = APIRouter(prefix="/v1/agents/{name}/chat", tags=["useChat"])
router.post("/{id:path}/cancel", name="cancel_chat", openapi_extra=_returns(Receipt))(
    stopping.cancel
)


def refusal(error: ApiError) -> Response:
    """`useChat` shows the body of a refusal as the message of its error."""
    return PlainTextResponse(str(error), error.status, error.headers)


@router.post("", openapi_extra=_returns(None, stream=True))
async def send_to_chat(
    name: str, body: ChatRequest, context: Context, on_disconnect: OnDisconnect = "continue"
) -> Response:
    """Send a message, edit or regenerate one, or go on after an approval or a page's tool."""
    chat, last = await Chat.open(context, name, body.id), body.messages[-1]

    async def respond(stack: contextlib.ExitStack) -> Response:
        attendance = Attendance(on_disconnect, stack)
        if last.role == "user":
            exchange = await _send(chat, body, attendance)
            return await _reply(chat, exchange, attendance, unused=body.unused)
        if last.role == "system" or body.trigger == "regenerate-message":
            raise UsageError("The last message must be the user's.")
        exchange = await chat.require(last.id)
        await chat.check_has(each.id for each in last.approvals)
        asked, who = await chat.requests(exchange), chat.principal
        await chat.settle([*last.results(asked, who), *last.decisions(asked, who)])
        return await _reply(chat, exchange, attendance, continuing=last)

    return Attended(respond)


@router.get("/{id:path}/stream", openapi_extra=_returns(None, 200, 204, stream=True))
async def resume_chat(
    name: str,
    id: str,
    context: Context,
    message: Annotated[str | None, Query(description="Replay this one, even if it ended.")] = None,
    on_disconnect: OnDisconnect = "continue",
) -> Response:
    """Replay the message that is being written, and follow it. 204 if there is none.

    That is also the answer for a name that the caller has never used, since `useChat` asks this of
    every new chat and takes a 404 for a failure. An id that Pullcord made, and that is not the
    caller's, is a 404.
    """
    chat = await Chat.open(context, name, id)
    if message is None and (chat.latest is None or chat.latest.row.status.ended):
        return Response(status_code=204)
    exchange = await chat.require(message)
    return Attended(lambda stack: _reply(chat, exchange, Attendance(on_disconnect, stack)))


@router.get("/{id:path}/messages", openapi_extra=_returns(None))
async def chat_messages(name: str, id: str, context: Context) -> Response:
    """The history, as `{messages}`. It has no reply that is still being written."""
    chat = await Chat.open(context, name, id)
    passages = await chat.copied_history()
    if not passages:
        await chat.require(None)
    passages += [reading.passage for reading in await chat.read(await chat.exchanges())]
    return json_reply({"messages": [each for passage in passages for each in messages_of(passage)]})


async def _send(chat: Chat, body: ChatRequest, attendance: Attendance) -> Exchange:
    *earlier, last = body.messages
    await chat.check_copy_is_kept([each.id for each in body.messages])
    prompt, known = last.prompt(), await chat.find(last.id)
    if known is None and await chat.first_unseen(each.id for each in earlier):
        raise Conflict("The chat has later messages than this page shows; load it again.")
    if known and body.trigger == "submit-message" and await chat.prompt_of(known) == prompt:
        return known  # It was sent twice.
    if known is None and earlier and (previous := await chat.find(earlier[-1].id)):
        # What the page's tools did is kept, although the turn is about to be superseded.
        with contextlib.suppress(UsageError):
            await chat.settle(earlier[-1].results(await chat.requests(previous), chat.principal))
    served = Served(message_id=last.id, client_tools=body.client_tools)
    return await chat.send(prompt, served, body.runId, known, attendance.attend)


async def _reply(
    chat: Chat,
    exchange: Exchange,
    attendance: Attendance,
    continuing: UIMessage | None = None,
    unused: Sequence[str] = (),
) -> Response:
    turn, writer = await chat.turn_of(exchange), Chunks(exchange.row.id)
    opening = writer.start()
    if unused:
        opening.append({"type": "data-unused", "data": unused, "transient": True})
    if continuing is None:
        feed = await chat.feed_through(exchange, ())
    else:
        feed = await _feed_after(chat, exchange, continuing, writer, opening)

    async def frames() -> Frames:
        yield as_frames(opening)
        async with contextlib.aclosing(follow(chat.journal, turn, feed)) as updates:
            async for update in updates:
                if isinstance(update, up.Waiting | up.Ended):
                    attendance.dismiss()
                yield as_frames(writer.take(update))
        yield _DONE

    def on_error(error: ApiError) -> bytes:
        return as_frames([{"type": "error", "errorText": str(error)}]) + _DONE

    response = stream(chat, turn, attendance, frames(), on_error)
    response.headers["x-vercel-ai-ui-message-stream"] = "v1"
    return response


async def _feed_after(
    chat: Chat, exchange: Exchange, message: UIMessage, writer: Chunks, opening: list[Json]
) -> Feed:
    """A feed that goes on from the last reply whose calls the page has, since it keeps its parts.

    What the page says of those calls is not believed: their results are all sent again.
    """
    calls = {p.toolCallId: p for p in message.parts if p.toolCallId and exchange.has(p.toolCallId)}
    feed = await chat.feed_through(exchange, calls)
    feed.shown |= calls.keys()
    feed.nested |= set(filter(is_nested, calls))
    writer.unfinished |= {id for id, part in calls.items() if part.state not in _FINAL_STATES}
    writer.asked |= {id for id, part in calls.items() if part.approval}
    if message.parts and not _last_step_has_calls(message):  # A connection broke in mid-reply.
        opening.append({"type": "reset-step"})
        writer.blank_step = True
    return feed


def _last_step_has_calls(message: UIMessage) -> bool:
    for part in reversed(message.parts):
        if part.toolCallId or part.type == "step-start":
            return bool(part.toolCallId)
    return False
