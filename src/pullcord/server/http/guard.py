"""Middleware that applies the access rules and the request limits before every route."""

import asyncio
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, fields

import msgspec
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pullcord.core.errors import UsageError
from pullcord.core.json_size import DIGITS_PER_VALUE, MAX_JSON_VALUES, JsonSize
from pullcord.server.http.access import Access, Caller
from pullcord.server.http.errors import ApiError
from pullcord.server.http.replies import error_reply

BODY_TIMEOUT_S = 30.0
HEADERS_TIMEOUT_S = 10.0
"""For the servers to apply, since an application never sees a request that lacks its headers."""
_MANY_VALUES = 10_000
_REST_S = 0.05
"""The loop is left free for this long before each body of many values, so stops get through."""
_CALLER = "pullcord.caller"


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Bounds on one request, and on what one principal may have under way."""

    body_bytes: int = 16 * 2**20
    nesting: int = 64
    """How deep a JSON body's arrays and objects may go."""
    turns: int = 1000
    """One principal's turns that run or have left work running, over all replicas."""
    requests: int = 2000
    """One principal's requests in flight on one replica, streams included."""

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self)):
            if type(value := getattr(self, name)) is not int or value < 1:
                raise UsageError(f"The limit {name} must be 1 or more, not {value!r:.80}.")


class Guard:
    """Admits or refuses each request. A path needs a caller unless `is_public` says otherwise.

    It owns each principal's count of requests in flight, on the server's loop.
    Each lane that `lane_of` names is counted apart, so that a principal at its limit can still
    stop its work, and answer the turns that wait for it. A body is JSON, except at `form_paths`.
    """

    def __init__(
        self,
        app: ASGIApp,
        access: Access,
        limits: Limits,
        *,
        is_public: Callable[[str], bool] = lambda path: False,
        lane_of: Callable[[str], str] = lambda path: "",
        refuse: Callable[[str, Exception], Response] = lambda path, error: error_reply(error),
        form_paths: Collection[str] = (),
    ) -> None:
        self._form_paths = form_paths
        self._app, self._access, self._limits = app, access, limits
        self._is_public, self._lane_of, self._refuse = is_public, lane_of, refuse
        self.in_flight: Counter[tuple[str, str]] = Counter()
        self._resting = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        started = False

        async def send_marked(message: Message) -> None:
            nonlocal started
            if message["type"] == "http.response.start":
                started = True
                headers = MutableHeaders(scope=message)
                headers.setdefault("cache-control", "no-store")
                headers.setdefault("x-content-type-options", "nosniff")
            await send(message)

        try:
            await self._admit(Request(scope, receive), send_marked)
        except ClientDisconnect:
            pass
        except Exception as error:
            if started:
                raise
            await self._refuse(path_in_app(scope), error)(scope, receive, send_marked)

    async def _admit(self, request: Request, send: Send) -> None:
        scope, path = request.scope, path_in_app(request.scope)
        self._access.check_site(request)
        if request.method in ("GET", "HEAD") and self._is_public(path):
            return await self._app(scope, request.receive, send)
        caller = scope[_CALLER] = await self._access.caller(request)
        account = caller.principal, self._lane_of(path)
        if self.in_flight[account] >= self._limits.requests:
            message = f"You have {self._limits.requests} requests in flight, which is the limit."
            raise ApiError(429, "too_many_requests", message, retry_after_s=1)
        self.in_flight[account] += 1
        try:
            unread: list[Message] = [{"type": "http.request", "body": await self._body(request)}]

            async def receive() -> Message:
                return unread.pop() if unread else await request.receive()

            await self._app(scope, receive, send)
        finally:
            self.in_flight[account] -= 1
            if not self.in_flight[account]:
                del self.in_flight[account]

    async def _body(self, request: Request) -> bytes:
        limit, declared = self._limits.body_bytes, request.headers.get("content-length", "")
        too_large = ApiError(413, "body_too_large", f"The body is over the limit of {limit} bytes.")
        if declared.isdecimal() and (len(declared) > 18 or int(declared) > limit):
            raise too_large
        body, size = bytearray(), JsonSize()
        is_json = path_in_app(request.scope) not in self._form_paths
        try:
            async with asyncio.timeout(BODY_TIMEOUT_S):
                async for piece in request.stream():
                    body += piece
                    if len(body) > limit:
                        raise too_large
                    if is_json and size.exceeded_by(piece):
                        raise _too_many_values()
        except TimeoutError:
            message = f"The body did not arrive within {BODY_TIMEOUT_S:g} s."
            raise ApiError(408, "body_timeout", message, retry_after_s=1) from None
        if is_json and body:
            await self._rest_before(size)
            _check_json(body, self._limits.nesting)
            await self._rest_before(size)  # The route decodes it again, and validates it.
        return bytes(body)

    async def _rest_before(self, size: JsonSize) -> None:
        if size.values > _MANY_VALUES:
            async with self._resting:
                await asyncio.sleep(_REST_S)


def caller_of(request: HTTPConnection) -> Caller:
    caller: Caller = request.scope[_CALLER]
    return caller


def path_in_app(scope: Scope) -> str:
    path: str = scope["path"]
    prefix = scope.get("root_path", "")
    return path[len(prefix) :] if f"{path}/".startswith(f"{prefix}/") else path


def _too_many_values() -> ApiError:
    message = (
        f"The body holds more than {MAX_JSON_VALUES} JSON values, "
        f"or more than {MAX_JSON_VALUES * DIGITS_PER_VALUE} digits in its numbers."
    )
    return ApiError(413, "body_too_large", message)


def _check_json(body: bytearray, nesting: int) -> None:
    """Refuse JSON that is too deep or too large, or has NaN or a lone surrogate."""
    too_deep = ApiError(413, "body_too_deep", f"The body nests deeper than {nesting} levels.")
    try:
        level = [msgspec.json.decode(body)]
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ApiError(400, "invalid_json", f"The body is not valid JSON: {error}.") from None
    values = 0
    for _ in range(nesting):
        values += sum(len(value) for value in level if isinstance(value, dict | list))
        if values > MAX_JSON_VALUES:
            raise _too_many_values()
        level = [
            inner
            for value in level
            if isinstance(value, dict | list)
            for inner in (value.values() if isinstance(value, dict) else value)
        ]
    if any(isinstance(value, dict | list) for value in level):
        raise too_deep
