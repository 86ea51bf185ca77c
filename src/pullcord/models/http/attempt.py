"""One HTTP request to a model, from signing it to its usage record. It never resends."""

import asyncio
import contextlib
from collections.abc import Mapping
from typing import TYPE_CHECKING

import msgspec

from pullcord.core.errors import ErrorKind
from pullcord.core.events import AttemptEnded, Failure, Finish
from pullcord.core.messages import AssistantMessage
from pullcord.core.model import ModelObserver, ModelRequest, Purpose, Reply
from pullcord.core.outcomes import Outcome
from pullcord.models.clock import Clock
from pullcord.models.faults.classify import classify, redact
from pullcord.models.faults.faults import ErrorFields, Fault, ProviderError, malformed
from pullcord.models.faults.wording import explain
from pullcord.models.http.outgoing import Outgoing, RequestWatcher, request_id
from pullcord.models.http.route import Route
from pullcord.models.http.time_limit import TimeLimit
from pullcord.models.wire.body import Body
from pullcord.models.wire.draft import Draft

if TYPE_CHECKING:
    from aiohttp import ClientResponse

MAX_ERROR_BYTES = 64 * 2**10
MAX_BODY_BYTES = 64 * 2**20
END_MARKER_TOKENS = 3
TAIL_TIMEOUT_S = 5.0
"""How long to wait for the usage after a whole reply, or for the body after an error status."""
DRAIN_TIMEOUT_S = 0.25
"""How long to wait, after the last frame, for the end that lets the connection be used again."""
_MALFORMED = (msgspec.DecodeError, ValueError, RecursionError)


class Attempt:
    """Sends one request to one model, reads the reply, and records the usage. It is used once.

    It owns the response, the reply so far and the time limit, all on the event loop. A stop aborts
    the connection and records the attempt as cancelled, or as completed if the whole reply was in.
    """

    def __init__(
        self,
        route: Route,
        observer: ModelObserver,
        purpose: Purpose,
        clock: Clock,
        watcher: RequestWatcher | None,
        *,
        stream: bool,
    ) -> None:
        self.route = route
        self.stream = stream
        self.reply: Reply | None = None
        """Set when the attempt ends with a whole reply, even if it ends by a cancel."""
        self._observer = observer
        self._purpose = purpose
        self._clock = clock
        self._draft = Draft(observer.text, observer.reasoning) if stream else Draft()
        self._watcher = watcher
        self._outgoing: Outgoing | None = None
        """Set when the request is handed to the network."""
        self._response: ClientResponse | None = None
        self._headers: Mapping[str, str] = {}
        self._limit = TimeLimit()
        self._cut_off: Fault | None = None

    @property
    def progress(self) -> tuple[int, bool]:
        """A count that grows while the server works, and whether any token has come."""
        return self._draft.progress, not self._draft.empty

    def cut_off(self, detail: str) -> None:
        """Fail at once, because the server is known to be gone."""
        self._cut_off = Fault(ErrorKind.TRANSPORT, detail, retry=True)
        self._limit.expire()

    def partial(self) -> AssistantMessage | None:
        """The text and reasoning that were streamed to the observer, if any."""
        return self._draft.partial(self.route.name) if self.stream else None

    @property
    def model_said_nothing(self) -> bool:
        """Whether the reply is empty and its usage shows that only an end marker was generated."""
        draft = self._draft
        marker_only = 0 < draft.counts.get("output_tokens", 0) <= END_MARKER_TOKENS
        return draft.empty and draft.finish is not None and marker_only

    async def run(self, request: ModelRequest) -> Reply | Fault:
        """Send the request, and return its reply or why it failed.

        A cancel closes the connection and records the attempt, with no further await.
        """
        try:
            fault = self._cut_off or await self._try(request)
        except BaseException as error:
            cancelled = isinstance(error, asyncio.CancelledError)
            self._end(Outcome.CANCELLED if cancelled else Outcome.FAILED, None)
            raise
        if fault is None and not self._is_whole():
            fault = self._cut_short()
        if fault is not None and self._outgoing is not None:
            fault = msgspec.structs.replace(fault, request_id=self._outgoing.provider_request_id)
        self._end(Outcome.FAILED, fault)
        result = self.reply or fault
        assert result is not None
        return result

    async def _try(self, request: ModelRequest) -> Fault | None:
        route = self.route
        limit_s = route.first_token_timeout_s if self.stream else route.model.unary_timeout
        try:
            while route.encoder.encode_ahead(request):
                await asyncio.sleep(0)  # All at once, a long history would keep stops waiting.
                if self._cut_off is not None:
                    return self._cut_off
            url, self._headers, text = route.encode(request, stream=self.stream)
            if route.encoder.has_attachments:
                request = route.fitter.fit(request, self._observer.record)
                url, self._headers, text = route.encode(request, stream=self.stream)
            async with self._limit:
                self._limit.allow(limit_s)
                await self._exchange(request, url, Body(text, route.encoder.files()))
        except ProviderError as error:
            if (call := error.fields.failed_call) is None:
                return self._classify(error.fields)
            problem = redact(call.problem, route.secrets(self._headers))
            self._draft.end_with(msgspec.structs.replace(call, problem=problem))
        except route.pool.errors as error:
            if self._limit.expired:
                return self._cut_off or self._timed_out(self._limit.limit_s)
            return route.endpoint.network.fault(error, route.secrets(self._headers))
        finally:
            if self._response is not None:
                self._response.close()
        return None

    async def _exchange(self, request: ModelRequest, url: str, body: Body) -> None:
        route, endpoint = self.route, self.route.endpoint
        if endpoint.signer is not None:
            signed = await endpoint.signer.sign(url, self._headers, body)
            self._headers = {**self._headers, **{name.lower(): signed[name] for name in signed}}
        outgoing = self._outgoing = Outgoing(
            model=route.name,
            url=url,
            body=route.encoder.shown(body.text),
            files=body.files,
            purpose=self._purpose,
            request=request,
        )
        if self._watcher is not None:
            self._watcher.sending(outgoing)
        response = await route.pool.post(endpoint.network, url, self._headers, body)
        self._response = response
        endpoint.has_answered = True
        if (given := request_id(response.headers)) is not None:
            outgoing.provider_request_id = redact(given, route.secrets(self._headers))

        if response.status >= 300:
            self._limit.allow(TAIL_TIMEOUT_S)
            raise ProviderError(await self._http_error(response))
        media_type = response.headers.get("content-type", "")
        if media_type.startswith("text/html"):
            raise malformed("it sent a web page; check base_url", retry=False)
        if self.stream and not media_type.startswith("application/json"):
            await self._read_stream(response)
            return
        whole = await _read_up_to(response, MAX_BODY_BYTES)
        if len(whole) > MAX_BODY_BYTES:
            raise malformed(f"the response is over {MAX_BODY_BYTES // 2**20} MiB", retry=False)
        try:
            if whole.strip():
                route.dialect.reader(self._draft).whole(whole)
        except _MALFORMED as error:
            raise malformed(f"the response is malformed ({error})") from None

    async def _read_stream(self, response: "ClientResponse") -> None:
        draft, content, route = self._draft, response.content, self.route
        feed, take = route.dialect.framer().feed, route.dialect.reader(draft).frame

        def consume(data: bytes) -> None:
            try:
                for frame in feed(data):
                    if not draft.ended:
                        take(frame)
            except _MALFORMED as error:
                raise malformed(f"a frame is malformed ({error})") from None

        first_s, idle_s = route.first_token_timeout_s, route.model.idle_timeout
        seen: tuple[int, bool, Finish | None] = (0, False, None)

        def on_data(data: bytes) -> bool:
            nonlocal seen
            consume(data)
            if not draft.ended and seen != (
                state := (draft.progress, draft.withheld, draft.finish)
            ):
                seen = state
                if draft.finish is not None:
                    self._limit.allow(TAIL_TIMEOUT_S)
                elif draft.withheld:
                    self._limit.allow(route.model.unary_timeout)
                else:
                    self._limit.allow(first_s if draft.empty else idle_s)
            return not draft.ended

        try:
            await route.pool.read(response, on_data)
        except asyncio.CancelledError:
            # What came in during the same pass of the loop as the cancel may be the reply's end.
            with contextlib.suppress(Exception):
                consume(content.read_nowait())
            raise
        if not content.is_eof():
            self._limit.allow(DRAIN_TIMEOUT_S)
            await _read_up_to(response, MAX_ERROR_BYTES)

    async def _http_error(self, response: "ClientResponse") -> ErrorFields:
        if response.status < 400:
            where = response.headers.get("location", "").partition("?")[0]
            message = f"it redirects to {where or 'nowhere'}; if you trust that, make it base_url"
            return ErrorFields(message=message, status=response.status, kind=ErrorKind.INVALID)
        try:
            body = await _read_up_to(response, MAX_ERROR_BYTES)
        except self.route.pool.errors:
            body = b""
        return self.route.dialect.error(response.status, response.headers, body)

    def _is_whole(self) -> bool:
        draft = self._draft
        if draft.finish is None and not draft.ended:
            return False
        # A stream of nothing may be a gateway's doing. Only a unary reply proves a silent model.
        return not (draft.empty and self.stream and draft.finish in (None, Finish.STOP))

    def _cut_short(self) -> Fault:
        if self._draft.empty:
            return Fault(ErrorKind.TRANSPORT, "the response was empty", retry=True, silent=True)
        return Fault(ErrorKind.TRANSPORT, "the reply broke off before its end", retry=True)

    def _timed_out(self, limit_s: float) -> Fault:
        if self._response is not None and self._response.status >= 300:
            return self._classify(ErrorFields(status=self._response.status))
        if self._outgoing is None:
            detail = f"no credentials were found within {limit_s:g} s"
            return Fault(ErrorKind.TRANSPORT, detail, retry=True)
        if self._draft.finish is not None or self._draft.ended:
            return self._cut_short()
        silent, unstreamed = self._draft.empty, self._draft.withheld or not self.stream
        setting = "unary" if unstreamed else "first_token" if silent else "idle"
        detail = f"no token came for {limit_s:g} s ({setting}_timeout)"
        return Fault(ErrorKind.TRANSPORT, detail, retry=True, silent=silent)

    def _classify(self, fields: ErrorFields) -> Fault:
        headers: Mapping[str, str] = {}
        if self._response is not None and self._response.status >= 300:
            headers = self._response.headers
        return classify(fields, headers, self._clock.now(), self.route.secrets(self._headers))

    def _end(self, outcome: Outcome, fault: Fault | None) -> None:
        if self._outgoing is None:
            return
        draft, route = self._draft, self.route
        if self._is_whole():
            self.reply = Reply(route.message(draft), draft.finish or Finish.STOP)
            outcome, fault = Outcome.COMPLETED, None
            if not self.stream and (reasoning := self.reply.message.reasoning):
                self._observer.reasoning(reasoning)
            if not self.stream and (text := self.reply.message.text):
                self._observer.text(text)
        refused = outcome is Outcome.FAILED and draft.empty
        usage = route.usage(draft, self._clock.now(), whole=self.reply is not None, refused=refused)
        if self._watcher is not None:
            self._watcher.ended(connected=not (fault and fault.unreachable))
        self._observer.record(
            AttemptEnded(
                model=route.name,
                outcome=outcome,
                usage=usage,
                error=Failure(fault.kind, explain(fault, route.target)) if fault else None,
                streamed=self.stream,
                purpose=str(self._purpose),
            )
        )


async def _read_up_to(response: "ClientResponse", limit: int) -> bytes:
    """Read the body, or a little more than `limit` bytes of it."""
    body = bytearray()
    while len(body) <= limit and (data := await response.content.readany()):
        body += data
    return bytes(body)
