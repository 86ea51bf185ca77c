"""The server's CPU for each chunk that `useChat` is streamed, beside Pydantic AI's adapter.

Both run here under uvicorn. The model and the reader are in other processes, and are not counted.
The chunks are the model's. Pullcord joins those that come less than 50 ms apart, so the pace of
60 ms, at which it joins none, is the one that compares the cost of a chunk itself.
"""

import asyncio
import contextlib
import functools
import json
import socket
import sys
import time
import urllib.request
import uuid

from benchmarks.harness import heading, medians, ratio_row, scratch_folder

SCRIPTS = {
    "60 ms apart": "paced 200 0.06",
    "20 ms apart": "paced 400 0.02",
    "10 ms apart": "paced 400 0.01",
    "1 ms apart": "paced 1000 0.001",
    "all at once": "chunks 1000",
}
ROUNDS = 3
PATH = "/v1/agents/agent/chat"


async def main():
    from benchmarks.model_server import model_server
    from pullcord import Agent, Model, Runtime
    from pullcord.server import create_app

    with model_server(lean=True) as model_url, scratch_folder() as folder:
        async with Runtime(folder / "journal.db") as runtime:
            agent = Agent(Model("compatible:lean", base_url=model_url))
            async with (
                _served(create_app(agent, runtime=runtime)) as ours,
                _served(_pydantic_ai_app(model_url)) as theirs,
            ):
                heading("useChat: CPU for each chunk, over Pydantic AI's adapter")
                for name, script in SCRIPTS.items():
                    both = [functools.partial(_cpu_us, url, script) for url in (theirs, ours)]
                    ratio_row(name, *await medians(ROUNDS, *both), "µs", 0.33)


def _pydantic_ai_app(model_url):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider
    from pydantic_ai.ui.vercel_ai import VercelAIAdapter
    from starlette.applications import Starlette
    from starlette.routing import Route

    agent = Agent(OpenAIChatModel("lean", provider=OpenAIProvider(model_url, api_key="unused")))

    async def chat(request):
        return await VercelAIAdapter.dispatch_request(request, agent=agent)

    return Starlette(routes=[Route(PATH, chat, methods=["POST"])])


@contextlib.asynccontextmanager
async def _served(app):
    import uvicorn

    server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False))
    server.capture_signals = contextlib.nullcontext
    done = asyncio.Event()
    server.main_loop = done.wait  # Both servers' idle ticks would be counted for either.
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}{PATH}"
        finally:
            done.set()
            await serving


async def _cpu_us(url, script):
    pipe = asyncio.subprocess.PIPE
    reader = await asyncio.create_subprocess_exec(
        sys.executable, "-m", __name__, url, script, stdin=pipe, stdout=pipe
    )
    await reader.stdout.readline()  # It has started, and waits.
    began_s = time.process_time()
    words, _ = await reader.communicate(b"")
    spent_s = time.process_time() - began_s
    assert int(words) == int(script.split()[1])
    return spent_s / int(words) * 1e6


def _read(url, script):
    print(flush=True)
    sys.stdin.read()
    message = {"id": "m", "role": "user", "parts": [{"type": "text", "text": script}]}
    body = {"id": uuid.uuid4().hex, "messages": [message], "trigger": "submit-message"}
    headers = {"content-type": "application/json"}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(urllib.request.Request(url, json.dumps(body).encode(), headers)) as reply:
        print(sum(line.count(b"word ") for line in reply))


if __name__ == "__main__":
    _read(*sys.argv[1:])
