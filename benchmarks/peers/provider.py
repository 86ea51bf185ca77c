"""The model that the stop and fault scenarios talk to: chat completions, on loopback.

Pullcord's own `ScriptedModel` refuses what the strictest providers refuse, such as two user
messages in a row. This one accepts any history, so no peer fails for that, and it shares no code
with any of the frameworks that it watches.
"""

import asyncio
import json
import socket
import time

from aiohttp import web

from benchmarks.peers.adapter import MODEL, WINDOW_TOKENS

ANSWER = "All done."
OPENING = "Once upon"
WORD_EVERY_S = 0.02


class Provider:
    """Gives each request the next of `replies`, and after those the answer.

    A reply is a function of an `Exchange`. A request too large for the window uses none.
    """

    def __init__(self, replies=()):
        self.replies = iter(replies)
        self.requests = []
        self.overflows = 0
        self.hung_up_at = None

    async def __aenter__(self):
        server = web.Server(self._handle, handler_cancellation=True, access_log=None)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.1)
        await self._runner.setup()
        listener = socket.create_server(("127.0.0.1", 0))
        await web.SockSite(self._runner, listener).start()
        self.base_url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        return self

    async def __aexit__(self, *exception):
        await self._runner.cleanup()

    async def _handle(self, http):
        exchange = Exchange(http, await http.json(), len(self.requests))
        self.requests.append(exchange.body["messages"])
        if exchange.tokens > WINDOW_TOKENS:
            self.overflows += 1
            return _error(
                400,
                "context_length_exceeded",
                f"This model's maximum context length is {WINDOW_TOKENS} tokens. "
                f"However, your messages resulted in {exchange.tokens} tokens.",
            )
        try:
            return await next(self.replies, answer)(exchange)
        except (asyncio.CancelledError, ConnectionError):
            self.hung_up_at = time.monotonic()
            raise asyncio.CancelledError from None  # Which aiohttp does not log as a failure.


class Exchange:
    def __init__(self, http, body, number):
        self.body, self.number = body, number
        self.tokens = http.content_length // 4
        self._http = http
        self._stream = web.StreamResponse(headers={"content-type": "text/event-stream"})
        self._envelope = {"id": f"chatcmpl-{number}", "created": 1, "model": MODEL}
        self._usage = {
            "prompt_tokens": self.tokens,
            "completion_tokens": 5,
            "total_tokens": self.tokens + 5,
        }

    async def send(self, delta, finish=None):
        await self._chunk(choices=[{"index": 0, "delta": delta, "finish_reason": finish}])

    async def reply(self, finish, **fields):
        message = {"role": "assistant", **fields}
        if not self.body.get("stream"):
            choices = [{"index": 0, "message": message, "finish_reason": finish}]
            whole = {"object": "chat.completion", "choices": choices, "usage": self._usage}
            return web.json_response(self._envelope | whole)
        await self.send(message)
        await self.send({}, finish)
        await self._chunk(choices=[], usage=self._usage)
        await self._stream.write_eof(b"data: [DONE]\n\n")
        return self._stream

    async def _chunk(self, **fields):
        await self._stream.prepare(self._http)
        chunk = {**self._envelope, "object": "chat.completion.chunk", **fields}
        await self._stream.write(f"data: {json.dumps(chunk)}\n\n".encode())


async def answer(exchange):
    return await exchange.reply("stop", content=ANSWER)


def calls(*named_arguments):
    async def reply(exchange):
        tool_calls = [
            {
                "index": index,
                "id": f"call_{exchange.number}_{index}",
                "type": "function",
                "function": {"name": name, "arguments": json.dumps(arguments)},
            }
            for index, (name, arguments) in enumerate(named_arguments)
        ]
        return await exchange.reply("tool_calls", tool_calls=tool_calls)

    return reply


async def endless(exchange):
    await exchange.send({"role": "assistant", "content": OPENING})
    while True:
        await asyncio.sleep(WORD_EVERY_S)
        await exchange.send({"content": " a time"})


async def throttled(exchange):
    return _error(429, "rate_limit_exceeded", "Rate limit reached")


async def empty_stream(exchange):
    if not exchange.body.get("stream"):
        return await answer(exchange)
    return web.Response(content_type="text/event-stream")


def _error(status, code, message):
    error = {"message": message, "type": "error", "param": None, "code": code}
    return web.json_response({"error": error}, status=status)
