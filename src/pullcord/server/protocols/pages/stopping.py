"""The stop route, which is the same under both protocols."""

from pydantic import Field
from starlette.responses import Response

from pullcord.server.http.content import Strict
from pullcord.server.http.replies import json_reply
from pullcord.server.http.request_context import Context
from pullcord.server.protocols.pages.chats import Chat


class StopChat(Strict):
    messageId: str | None = Field(
        default=None, description="Any message of the turn. By default, the latest turn."
    )
    runId: str | None = Field(
        default=None, description="Of the page's latest request, which the stop may overtake."
    )


async def cancel(name: str, id: str, context: Context, body: StopChat | None = None) -> Response:
    """Stop a turn of the chat, and say what was seen to end. It is safe to repeat."""
    chat, stop = await Chat.open(context, name, id), body or StopChat()
    return json_reply(await chat.cancel(stop.messageId, stop.runId))
