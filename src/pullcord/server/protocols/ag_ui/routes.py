"""AG-UI's route, and a stop route beside it."""

import contextlib
import functools
import hashlib

from fastapi import APIRouter
from starlette.responses import Response

from pullcord.core import events as ev
from pullcord.core.errors import UsageError
from pullcord.core.reports import Receipt
from pullcord.journal.tables.served import Served
from pullcord.server.http.errors import ApiError, as_api_error
from pullcord.server.http.replies import Attended, Frames, json_reply
from pullcord.server.http.request_context import Context
from pullcord.server.http.schema import returns
from pullcord.server.protocols.ag_ui.events import RunEvents, finished, run_error, started
from pullcord.server.protocols.ag_ui.messages import Messages, message_id, snapshot
from pullcord.server.protocols.ag_ui.request import RunAgentInput, RunMessage
from pullcord.server.protocols.pages import stopping
from pullcord.server.protocols.pages import updates as up
from pullcord.server.protocols.pages.chats import Chat, Reading, Settlement
from pullcord.server.protocols.pages.exchanges import Exchange
from pullcord.server.protocols.pages.following import follow
from pullcord.server.protocols.pages.streams import (
    Attendance,
    Json,
    OnDisconnect,
    as_frames,
    stream,
)

_ERRORS = {
    "application/json": {"schema": {"type": "object", "required": ["type", "message", "code"]}}
}
_returns = functools.partial(returns, errors=_ERRORS)

router = APIRouter(prefix="/v1/agents/{name}/ag-ui", tags=["AG-UI"])
router.post("/{id:path}/cancel", name="cancel_thread", openapi_extra=_returns(Receipt))(
    stopping.cancel
)


def refusal(error: ApiError) -> Response:
    return json_reply(run_error(str(error), error.code), error.status, error.headers)


@router.post("", openapi_extra=_returns(None, stream=True))
async def run_agent(
    name: str, body: RunAgentInput, context: Context, on_disconnect: OnDisconnect = "stop"
) -> Response:
    """Send a message or answers. With neither, get the thread and follow its latest turn."""
    chat = await Chat.open(context, name, body.threadId)

    async def respond(stack: contextlib.ExitStack) -> Response:
        attendance = Attendance(on_disconnect, stack)
        sending = await _to_send(chat, body)
        answers = body.resolved
        if not (sending or answers or chat.latest) and (copy := await chat.copied_history()):
            return _whole_run(body, snapshot(copy), finished(body, {"type": "success"}))
        if sending is None or answers:
            await chat.require(None)
        await chat.check_has(answers)
        try:
            settlements = await _settlements(chat, body, sending is not None)
            if sending is None:
                # It is read first, so that what the answers lead to is sent as events.
                [reading] = await chat.read([await chat.require(None)])
            await chat.settle(settlements)
        except (ApiError, UsageError) as error:
            refused = as_api_error(error)
            return _whole_run(body, run_error(str(refused), refused.code))
        if sending is not None:
            reading = await _send(chat, body, *sending, attendance)
        return await _reply(chat, body, reading, attendance, catch_up=sending is None)

    return Attended(respond)


def _whole_run(run: RunAgentInput, *events: Json) -> Response:
    return Response(as_frames([*started(run), *events]), media_type="text/event-stream")


async def _to_send(chat: Chat, run: RunAgentInput) -> tuple[RunMessage, Exchange | None] | None:
    """The message that starts a turn, and the exchange that it replaces. None if there is none."""
    spoken = [each for each in run.messages if each.role in ("user", "assistant", "tool")]
    if not spoken or (last := spoken[-1]).role != "user":
        return None
    await chat.check_copy_is_kept([each.id for each in spoken])
    if (known := await chat.find(last.id)) is None:
        return last, await chat.first_unseen(each.id for each in run.messages)
    if last.id != known.message_id:
        return None  # It is steering, which a snapshot gave the page.
    if await chat.prompt_of(known) != last.prompt():
        return last, known
    goes_on = run.resolved or not (known.row.status.ended or run.resume)
    return None if goes_on or known.served.digest == _digest(run) else (last, known)


async def _settlements(chat: Chat, run: RunAgentInput, superseding: bool) -> list[Settlement]:
    if chat.latest is None:
        return []
    asked, who = await chat.requests(chat.latest), chat.principal
    resumed = [each for entry in run.resume or () if (each := entry.settlement(asked, who))]
    if not superseding:
        return [*run.results(asked, who), *resumed]
    if any(isinstance(each, ev.ApprovalDecided) and each.approved for each in resumed):
        raise UsageError("A new message stops the turn, so send the approval without it.")
    # The stop withdraws the rest. What the page has found out is kept.
    given = [e for e in resumed if isinstance(e, ev.QuestionAnswered) and e.error is None]
    return [*run.results(asked, who), *given]


async def _send(
    chat: Chat,
    run: RunAgentInput,
    message: RunMessage,
    replacing: Exchange | None,
    attendance: Attendance,
) -> Reading:
    served = Served(
        message_id=message.id,
        digest=_digest(run),
        client_tools=run.client_tools,
        instructions=run.instructions,
    )
    exchange = await chat.send(message.prompt(), served, run.runId, replacing, attendance.attend)
    feed = await chat.feed_through(exchange, ())
    return Reading(exchange, feed.state.created.prompt, [], feed)


async def _reply(
    chat: Chat, run: RunAgentInput, reading: Reading, attendance: Attendance, *, catch_up: bool
) -> Response:
    exchange, messages = reading.exchange, Messages(reading.passage)
    turn = await chat.turn_of(exchange)
    writer = RunEvents(run, messages, {spec.name for spec in exchange.served.client_tools})

    if message_id(messages.step, "reasoning") in {each.id for each in run.messages}:
        # A client keeps reasoning that a snapshot lacks, and would add the replay of it to that.
        messages.take(up.Wrote("reasoning", ""))

    async def thread() -> Json:
        before = await chat.exchanges(before=exchange)
        passages = [each.passage for each in await chat.read(before)]
        return snapshot([*await chat.copied_history(), *passages], messages)

    async def frames() -> Frames:
        yield as_frames([*started(run), await thread()] if catch_up else started(run))
        async with contextlib.aclosing(follow(chat.journal, turn, reading.feed)) as updates:
            async for update in updates:
                messages.take(update)
                events = writer.take(update)
                if isinstance(update, up.Withdrawn | up.Steered | up.Waiting):
                    events.append(await thread())
                if isinstance(update, up.Waiting | up.Ended):
                    attendance.dismiss()
                    events.append(writer.last(update))
                yield as_frames(events)

    def on_error(error: ApiError) -> bytes:
        return as_frames([run_error(str(error), error.code)])

    return stream(chat, turn, attendance, frames(), on_error)


def _digest(run: RunAgentInput) -> str:
    return hashlib.sha256(ascii((run.threadId, run.runId)).encode()).hexdigest()[:32]
