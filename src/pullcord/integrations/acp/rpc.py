"""JSON-RPC 2.0, one message to a line."""

import asyncio
import itertools
import json
import logging
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from pullcord.core.errors import Busy, Conflict, NotFound, PullcordError, UsageError
from pullcord.core.text import describe
from pullcord.integrations.pipes import INVALID_REQUEST, Pipes, RequestId, id_in

Json = dict[str, Any]
PARSE_ERROR, UNKNOWN_METHOD = -32700, -32601
INVALID_PARAMS, INTERNAL_ERROR, NOT_FOUND = -32602, -32603, -32002
MAX_OPEN_REQUESTS = 256
_CODES = {
    NotFound: NOT_FOUND,
    Busy: INVALID_REQUEST,
    Conflict: INVALID_REQUEST,
    UsageError: INVALID_PARAMS,
    msgspec.ValidationError: INVALID_PARAMS,
    PullcordError: INTERNAL_ERROR,
}
logger = logging.getLogger("pullcord")


class RpcError(PullcordError):
    """An error response, to send or as it was received."""

    def __init__(self, code: int, message: str, data: Json | None = None) -> None:
        super().__init__(message)
        self.code, self.data = code, data


class Peer:
    """The client, as this process talks to it. It owns a task for each open request, on one loop.

    A stop cancels none of those: each request is answered when its handler returns.
    """

    def __init__(self, pipes: Pipes) -> None:
        self._pipes, self._ids = pipes, itertools.count(1)
        self._asked: dict[RequestId, asyncio.Future[Json]] = {}
        self._answering: set[asyncio.Task[None]] = set()

    async def listen(
        self,
        on_request: Callable[[RequestId, str, Any], Awaitable[Json]],
        on_notification: Callable[[str, Any], Awaitable[None]],
    ) -> None:
        """Handle messages until the client goes. Handlers begin in the order of the messages."""

        async def notified(method: str, params: Any) -> None:
            try:
                await on_notification(method, params)
            except (PullcordError, msgspec.ValidationError) as error:
                logger.warning("The notification %r was not understood: %s", method[:80], error)

        async def answer(id: RequestId, method: str, params: Any) -> None:
            try:
                result = await on_request(id, method, params)
            except Exception as error:
                await self._send(_refusal(id, _as_rpc_error(error)))
            else:
                await self._send({"id": id, "result": result})

        async for line in self._pipes.lines():
            try:
                message = _decode(line)
            except RpcError as error:
                await self._pipes.write_soon(_encode(_refusal(id_in(line), error)))
                continue
            method, params = message.get("method"), message.get("params", {})
            if method is None:
                if (asked := self._asked.pop(message["id"], None)) and not asked.done():
                    asked.set_result(message)
            elif "id" not in message:
                self._begin(notified(method, params))
            elif len(self._answering) >= MAX_OPEN_REQUESTS:
                busy = f"{MAX_OPEN_REQUESTS} requests are open, which is the limit."
                refusal = _refusal(message["id"], RpcError(INVALID_REQUEST, busy))
                await self._pipes.write_soon(_encode(refusal))
            else:
                self._begin(answer(message["id"], method, params))

    async def close(self) -> None:
        """Give up the requests that are still open."""
        for task in self._answering:
            task.cancel()
        await asyncio.gather(*self._answering, return_exceptions=True)

    async def notify(self, method: str, params: Json) -> None:
        await self._send({"method": method, "params": params})

    async def request(self, method: str, params: Json) -> Any:
        """Ask the client, and return its result. Cancelling this withdraws the request."""
        id = next(self._ids)
        asked = self._asked[id] = asyncio.get_running_loop().create_future()
        try:
            await self._send({"id": id, "method": method, "params": params})
            response = await asked
        finally:
            if self._asked.pop(id, None):
                self._begin(self.notify("$/cancel_request", {"requestId": id}))
        if "error" in response:
            raise RpcError(INTERNAL_ERROR, f"it answered {response['error']!r:.300}")
        return response["result"]

    def _begin(self, work: Awaitable[None]) -> None:
        task = asyncio.ensure_future(work)
        self._answering.add(task)
        task.add_done_callback(self._answering.discard)

    async def _send(self, message: Json) -> None:
        await self._pipes.write(_encode(message))


def _refusal(id: RequestId, error: RpcError) -> Json:
    data = {} if error.data is None else {"data": error.data}
    return {"id": id, "error": {"code": error.code, "message": str(error), **data}}


def _encode(message: Json) -> str:
    message = {"jsonrpc": "2.0", **message}
    try:
        return json.dumps(message, allow_nan=False) + "\n"
    except ValueError:  # A call's arguments can hold NaN or an infinity, which JSON lacks.
        return json.dumps(json.loads(json.dumps(message), parse_constant=str)) + "\n"


def _decode(line: bytes) -> Json:
    try:
        message = msgspec.json.decode(line.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise RpcError(PARSE_ERROR, f"The line is not JSON in UTF-8: {error}") from None
    if not isinstance(message, dict) or message.get("jsonrpc") != "2.0":
        raise RpcError(INVALID_REQUEST, 'A message is one object, with "jsonrpc": "2.0".')
    if type(message.get("id")) not in (int, str, type(None)):
        raise RpcError(INVALID_REQUEST, "An id is a whole number or a string.")
    is_response = "id" in message and ("result" in message or "error" in message)
    if not (isinstance(message["method"], str) if "method" in message else is_response):
        raise RpcError(INVALID_REQUEST, "A message has a method's name, or an id and a result.")
    return message


def _as_rpc_error(error: Exception) -> RpcError:
    if isinstance(error, RpcError):
        return error
    for kind, code in _CODES.items():
        if isinstance(error, kind):
            return RpcError(code, str(error))
    logger.error("A request failed.", exc_info=error)
    return RpcError(INTERNAL_ERROR, describe(error))
