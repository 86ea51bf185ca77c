"""The older HTTP transport, in which every answer comes on one stream of server-sent events."""

import contextlib
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable
from typing import Any

import anyio
import httpx2
from anyio.abc import ObjectSendStream
from mcp import types
from mcp.client.oauth import UserAuth
from mcp.client.sse import sse_client
from mcp.shared.message import SessionMessage
from pydantic import ValidationError

from pullcord.tools.mcp.endpoint import HANDSHAKE_REVISION, Endpoint
from pullcord.tools.mcp.transports import envelopes, web


class SseTransport(web.WebTransport):
    """Reads one stream, and posts to the address that it names. The session ends with the stream.

    It is used on the session's loop, and a stop of a call leaves the stream open. `after` is why
    streamable HTTP failed, if this was tried in its place.
    """

    def __init__(self, endpoint: Endpoint, auth: UserAuth | None, *, after: str = "") -> None:
        super().__init__(endpoint, auth)
        if self.protocol == "auto":
            self.protocol = (
                HANDSHAKE_REVISION  # Its servers predate the probe, and some choke on it.
            )
        self._after = after

    @contextlib.asynccontextmanager
    async def streams(self, on_gone: Callable[[], None]) -> AsyncIterator[Any]:
        inbox, incoming = anyio.create_memory_object_stream[SessionMessage]()

        def make_client(*_: object, **__: object) -> httpx2.AsyncClient:
            return _Client(inbox, self.client_options(silence_s=None))

        async def relay(events: AsyncIterable[SessionMessage | Exception]) -> None:
            with inbox, contextlib.suppress(anyio.BrokenResourceError):
                async for event in events:
                    for message in _messages(event):
                        await inbox.send(SessionMessage(message))
                self.lost = self.lost or "closed its stream of events"
                on_gone()

        with inbox, incoming:
            async with (
                sse_client(
                    self.endpoint.url,
                    httpx_client_factory=make_client,
                    max_sse_event_size=web.MAX_EVENT_BYTES,
                ) as (events, outgoing),
                anyio.create_task_group() as relaying,
            ):
                self._after = ""
                relaying.start_soon(relay, events)
                yield incoming, outgoing
                relaying.cancel_scope.cancel()

    def explain(self, error: Exception) -> str:
        return (
            self._after if self._after and not self.needs_login(error) else super().explain(error)
        )


class _Client(httpx2.AsyncClient):
    """Fails only the request whose POST failed. The SDK would hang it and send nothing more.

    It lives as long as the stream, on the session's loop.
    """

    def __init__(self, inbox: ObjectSendStream[SessionMessage], options: dict[str, Any]) -> None:
        super().__init__(**options)
        self._inbox = inbox

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        if request.method != "POST":
            return await super().send(request, **options)
        latest = web.exchange.get(web.Exchange())
        try:
            response = await self._post(request, options)
            if response.is_success:
                return response
            await response.aclose()
            latest.refused_session = response.status_code in (404, 410)
        except httpx2.RequestError as error:
            latest.failure = error
        if (id := web.request_id(request)) is not None:
            failure = envelopes.failure(id, "Server returned an error response")
            with contextlib.suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                await self._inbox.send(SessionMessage(failure))
        return httpx2.Response(202, request=request)

    async def _post(self, request: httpx2.Request, options: dict[str, Any]) -> httpx2.Response:
        """Follow redirects here, since one that the SDK declines to follow ends its writing too."""
        response = await super().send(request, **options)
        for _ in range(self.max_redirects):
            if (moved := response.next_request) is None or not _stays(response.request, moved):
                break
            await response.aclose()
            response = await super().send(moved, **options)
        return response


def _stays(sent: httpx2.Request, moved: httpx2.Request) -> bool:
    """Whether a redirect keeps the message, and gives it and its credentials to nobody else."""
    old, new = sent.url, moved.url
    same_server = (new.netloc, new.userinfo) == (old.netloc, old.userinfo)
    return moved.method == sent.method and same_server and new.scheme in (old.scheme, "https")


def _messages(event: SessionMessage | Exception) -> Iterable[types.JSONRPCMessage]:
    if isinstance(event, SessionMessage):
        return [event.message]
    # The SDK passes on only the error, in which a missing field comes with the whole message.
    for detail in event.errors() if isinstance(event, ValidationError) else ():
        if detail["type"] == "json_invalid":
            return envelopes.read_line(detail["input"])
        if detail["type"] == "missing" and len(detail["loc"]) == 2:
            return envelopes.read_parsed(detail["input"])
    return []
