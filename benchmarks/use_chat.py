"""The server's CPU for each chunk that `useChat` is streamed, beside Pydantic AI's adapter.

Each server runs under uvicorn in a process of its own, all of whose CPU time is counted. The chunks
are the model's. Pullcord joins those that come less than 50 ms apart, and none at 60 ms. The relay
passes the model's bytes on unread, which is the least that any server must do.
"""

import asyncio
import contextlib
import functools
import socket
import sys
import time
import uuid

import aiohttp

from benchmarks.harness import heading, medians, ratio_row, row, scratch_folder
from benchmarks.model_server import model_server

# The chunks of a reply, the seconds between them, and the replies that are streamed at once.
CASES = {
    "in a burst": (1000, 0, 1),
    "1 ms apart": (1000, 0.001, 1),
    "20 ms apart": (400, 0.02, 1),
    "60 ms apart, 20 replies at once": (200, 0.06, 20),
    "60 ms apart, one reply": (200, 0.06, 1),
}
ROUNDS = 3
PATH = "/v1/agents/agent/chat"


async def main():
    async with contextlib.AsyncExitStack() as stack:
        model_url = stack.enter_context(model_server(lean=True))
        http = await stack.enter_async_context(aiohttp.ClientSession())
        servers = [await stack.enter_async_context(_started(name, model_url)) for name in APPS]
        heading("useChat: CPU for each chunk, over Pydantic AI's adapter")
        for name, case in CASES.items():
            each = [functools.partial(_cpu_us, http, *server, *case) for server in servers]
            theirs, ours, relay = await medians(ROUNDS, *each)
            ratio_row(name, theirs, ours, "µs", 0.33)
            row("  the relay", relay / theirs, "x")


@contextlib.asynccontextmanager
async def _started(name, model_url):
    """Yields a server's URL, and a function that reads its CPU time."""
    pipe = asyncio.subprocess.PIPE
    server = await asyncio.create_subprocess_exec(
        sys.executable, "-m", __name__, name, model_url, stdin=pipe, stdout=pipe
    )

    async def cpu_s():
        server.stdin.write(b"\n")
        return float(await server.stdout.readline())

    try:
        yield (await server.stdout.readline()).decode().strip(), cpu_s
    finally:
        server.stdin.close()
        await server.wait()


async def _cpu_us(http, url, cpu_s, chunks, pace_s, replies):
    script = f"paced {chunks} {pace_s}" if pace_s else f"chunks {chunks}"
    message = {"id": "m", "role": "user", "parts": [{"type": "text", "text": script}]}

    async def read(number):
        await asyncio.sleep(pace_s * number / replies)  # So that the chunks do not come in step.
        body = {"id": uuid.uuid4().hex, "messages": [message], "trigger": "submit-message"}
        async with http.post(url, json=body) as reply:
            assert (await reply.read()).count(b"word ") == chunks

    began_s = await cpu_s()
    await asyncio.gather(*map(read, range(replies)))
    return (await cpu_s() - began_s) / (chunks * replies) * 1e6


async def _pydantic_ai(model_url, stack):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider
    from pydantic_ai.ui.vercel_ai import VercelAIAdapter

    agent = Agent(OpenAIChatModel("lean", provider=OpenAIProvider(model_url, api_key="unused")))

    async def chat(request):
        return await VercelAIAdapter.dispatch_request(request, agent=agent)

    return _app_of(chat)


async def _pullcord(model_url, stack):
    from pullcord import Agent, Model, Runtime
    from pullcord.server import create_app

    folder = stack.enter_context(scratch_folder())
    runtime = await stack.enter_async_context(Runtime(folder / "journal.db"))
    return create_app(Agent(Model("compatible:lean", base_url=model_url)), runtime=runtime)


async def _relay(model_url, stack):
    from starlette.responses import StreamingResponse

    http = await stack.enter_async_context(aiohttp.ClientSession())

    async def chat(request):
        script = (await request.json())["messages"][0]["parts"][0]["text"]
        reply = await http.post(model_url, json={"messages": [{"content": script}]})
        return StreamingResponse(reply.content.iter_any())

    return _app_of(chat)


def _app_of(chat):
    from starlette.applications import Starlette
    from starlette.routing import Route

    return Starlette(routes=[Route(PATH, chat, methods=["POST"])])


APPS = {"pydantic-ai": _pydantic_ai, "pullcord": _pullcord, "relay": _relay}


async def _serve(name, model_url):
    """Print the URL, and then the CPU time for each line of input, until that ends."""
    import uvicorn

    def report():
        for _ in sys.stdin:
            print(time.process_time(), flush=True)

    async with contextlib.AsyncExitStack() as stack:
        app = await APPS[name](model_url, stack)
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False))
        server.main_loop = lambda: asyncio.to_thread(report)  # Its own wakes ten times a second.
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        print(f"http://127.0.0.1:{listener.getsockname()[1]}{PATH}", flush=True)
        await server.serve([listener])


if __name__ == "__main__":
    asyncio.run(_serve(*sys.argv[1:]))
