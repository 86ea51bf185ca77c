"""What the two HTTP transports share: the client, the login, and what a status proves."""

import contextlib
import json
import re
import shlex
from collections.abc import AsyncIterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, cast

import httpx2
from mcp.client.oauth import AuthorizationRequiredError, OAuthError, UserAuth
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from pullcord.core import ids
from pullcord.tools.mcp.endpoint import Endpoint
from pullcord.tools.mcp.network import server_routes
from pullcord.tools.mcp.transports.base import Transport
from pullcord.tools.results import ToolError
from pullcord.work.jobs.job import Ending

MAX_EVENT_BYTES = 64 << 20
FORGOTTEN = "had forgotten the session"
_CONNECT_S = 10.0
_REFUSED = (401, 403, 404, 405, 413, 429)
_FROM_A_GATEWAY = (502, 503, 504)
# The SDK makes these errors up itself, and only their words tell them from a server's answer.
_NO_ANSWER = (
    *("Connection closed", "SSE stream", "Failed to parse", "Unexpected content type"),
    *("Server returned an error response", "server answered a request with 202", "Redirect to"),
)
# The protocol asks for status 404. Servers built from the SDKs' examples say it in words.
_NO_SESSION = re.compile(
    r"(no valid|invalid|unknown|missing|expired|no|not find|found for) (mcp.)?session"
    r"|session(.?id)? (\S+ )?(is |was |has )?(not found|expired|invalid|unknown|terminated)"
    r"|not initiali[sz]ed",
    re.I,
)


@dataclass
class Exchange:
    """How the latest request of one task has fared. The SDK posts in its sender's context."""

    status: int = 0
    refused_session: bool = False
    failure: Exception | None = None
    was_unauthorized: bool = False
    """Whether any of them got a 401. After a refused probe, the handshake may fail another way."""


exchange: ContextVar[Exchange] = ContextVar("pullcord_mcp_exchange")


class WebTransport(Transport):
    """Owns the HTTP client of one connection, on the session's event loop.

    A stop of a call leaves the client open. The server is not ours, so nothing here ends it.
    """

    def __init__(self, endpoint: Endpoint, auth: UserAuth | None) -> None:
        self.protocol = endpoint.protocol
        self.endpoint, self.auth = endpoint, auth
        self.lost = ""

    @property
    def end_reason(self) -> str:
        return self.lost

    def client_options(self, silence_s: float | None) -> dict[str, Any]:
        # Admission bounds the calls. A pool's limit would queue a cancel behind them.
        # And a call that met a stale kept-alive connection would be `unknown`.
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
        return {
            "headers": dict(self.endpoint.headers),
            "auth": self.auth,
            "timeout": httpx2.Timeout(_CONNECT_S, read=silence_s),
            "event_hooks": {"request": [self._on_request], "response": [_bound_body, _note_status]},
            **server_routes(self.endpoint.url, limits),
        }

    async def prepare(self) -> None:
        if self.auth is not None:
            # Without a token the request goes out anyway, and its challenge says what is needed.
            with contextlib.suppress(AuthorizationRequiredError):
                await self.auth.get_access_token()

    async def close(self, *, gracefully: bool) -> None:
        """Do nothing: leaving `streams` has ended the session."""

    def needs_login(self, error: Exception) -> bool:
        if (settings := self.endpoint.oauth) is None or not settings.needs_person:
            return False
        refused = self.auth is None and (_latest().was_unauthorized or status_of(error) == 401)
        return refused or isinstance(_cause(error), AuthorizationRequiredError)

    def explain(self, error: Exception) -> str:
        cause, status = _cause(error), status_of(error)
        if self.needs_login(error):
            return _login_needed(self.endpoint, cause)
        if isinstance(cause, OAuthError):
            return f"could not be given a token ({cause})"
        if isinstance(cause, httpx2.RequestError):
            return f"could not be reached ({type(cause).__name__}: {cause})"
        return f"answered with HTTP status {status}" if status >= 300 else ""

    def doubts_session(self, error: Exception) -> bool:
        words = str(error)
        is_unexplained = words.startswith(_NO_ANSWER) or "session" in words.lower()
        return (status_of(error) in (400, 410) and is_unexplained) or bool(
            _NO_SESSION.search(words)
        )

    def ending(self, error: Exception, *, stopped: bool) -> Ending | None:
        endpoint, cause, status = self.endpoint, _cause(error), status_of(error)
        if not isinstance(error, MCPError | OAuthError):
            return None
        if isinstance(error, SessionNotFoundError) or _latest().refused_session:
            self.lost = FORGOTTEN
            message = f"{endpoint} {FORGOTTEN}. The next call opens a new one."
            return Ending(error=ToolError(message), entered=False)
        # With a status, the connection that failed was only an attempt to resume the stream.
        unconnected = isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout) and not status
        if unconnected or status in _REFUSED or isinstance(cause, OAuthError):
            message = f"{endpoint} {self.explain(error)}."
            return Ending(error=ToolError(endpoint.redact(message)), entered=False)
        made_up = isinstance(error, ConnectionClosedError) or str(error).startswith(_NO_ANSWER)
        if made_up or status in _FROM_A_GATEWAY:
            why = f"HTTP status {status}" if status >= 300 else "the reply broke off"
            if str(error).startswith(("Failed to parse", "Unexpected content type")):
                why = "its reply is not valid MCP"
            return Ending(error=ToolError(f"{endpoint} gave no answer: {why}."), seen=False)
        return None

    async def _on_request(self, request: httpx2.Request) -> None:
        if self.auth is not None:
            self.endpoint.redact.add_token(
                request.headers.get("authorization", "").partition(" ")[2]
            )
        if request_id(request) is not None:
            # It may be the same request again, with a new token, and this time it may run.
            latest = _latest()
            latest.status, latest.refused_session, latest.failure = 0, False, None


def request_id(request: httpx2.Request) -> int | str | None:
    """The JSON-RPC id of a POST that carries a request, and not a notification or our reply."""
    message = json.loads(request.read()) if request.method == "POST" else {}
    return cast(int | str | None, message.get("id")) if "method" in message else None


def status_of(error: Exception) -> int:
    if isinstance(error, httpx2.HTTPStatusError):
        return error.response.status_code
    return _latest().status


def _latest() -> Exchange:
    return exchange.get(Exchange())


def _cause(error: Exception) -> BaseException | None:
    if isinstance(error, OAuthError | httpx2.RequestError):
        return error
    return _latest().failure or error.__cause__


def _login_needed(endpoint: Endpoint, cause: BaseException | None) -> str:
    principal = endpoint.principal
    whose = "" if principal in (None, ids.LOCAL) else f" --principal {shlex.quote(principal or '')}"
    command = f"`pullcord mcp login {shlex.quote(endpoint.name)}{whose}`"
    if not isinstance(cause, AuthorizationRequiredError):
        # A connection with no login is shared, so it cannot say whose is missing.
        others = ", and add --principal NAME for another principal" if principal is None else ""
        return f"answered with HTTP status 401; if it uses OAuth, log in with {command}{others}"
    if cause.reason == "insufficient_scope":
        return f"needs more access than the login gave it; grant that with {command}"
    return f"needs a new login, with {command}"


async def _note_status(response: httpx2.Response) -> None:
    if request_id(response.request) is None:
        return
    latest = _latest()
    latest.status = response.status_code
    latest.was_unauthorized |= response.status_code == 401
    has_session = "mcp-session-id" in response.request.headers
    if has_session and response.status_code in (400, 401, 409, 410, 422):
        await response.aread()
        challenged = "www-authenticate" in response.headers
        latest.refused_session = not challenged and bool(_NO_SESSION.search(response.text[:2000]))


async def _bound_body(response: httpx2.Response) -> None:
    """Limit a body's size. The SDK bounds each event of a stream, but reads other bodies whole."""
    kind = response.headers.get("content-type", "").lower()
    if not (response.is_success and kind.startswith("text/event-stream")):
        response.stream = _Bounded(response)
        response.headers.pop("content-encoding", None)  # Or it would be decoded twice.


class _Bounded(httpx2.AsyncByteStream):
    """Decodes one response's body, for the task that reads it, and fails past `MAX_EVENT_BYTES`."""

    def __init__(self, response: httpx2.Response) -> None:
        self._encoded = httpx2.Response(
            response.status_code,
            headers=response.headers,
            stream=response.stream,
            request=response.request,
        )

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async with contextlib.aclosing(self._encoded.aiter_bytes()) as chunks:
            async for chunk in chunks:
                if (size := size + len(chunk)) > MAX_EVENT_BYTES:
                    raise httpx2.ReadError(f"the reply is over {MAX_EVENT_BYTES >> 20} MiB")
                yield chunk

    async def aclose(self) -> None:
        await self._encoded.aclose()
