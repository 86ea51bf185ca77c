"""A web app of your own, whose Stop button ends the tool's subprocess and shows the receipt.

pip install '.[server]'
python examples/stop_button.py [PORT]
PULLCORD_MODEL=ollama:qwen3 python examples/stop_button.py
"""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import AsyncIterator

import uvicorn
from fastapi import FastAPI, Request
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import HTMLResponse, PlainTextResponse, StreamingResponse
from pydantic import BaseModel

from pullcord import Agent, NotFound, PullcordError, Runtime
from pullcord.events import event_as_dict
from pullcord.testing import Call, Say, ScriptedModel

PAGE = """<!doctype html>
<title>Stop button</title>
<input id="ask" value="Render the film" aria-label="Prompt">
<button id="go">Go</button> <button id="halt" disabled>Stop</button>
<pre id="log" aria-live="polite"></pre>
<script type="module">
  const { ask, go, halt, log } = window;
  const post = (path, body) => fetch(path, {
    method: "POST", headers: { "content-type": "application/json" }, body: JSON.stringify(body),
  });
  const busy = (is) => { go.disabled = is; halt.disabled = !is; };

  go.onclick = async () => {
    const reply = await post("turns", { prompt: ask.value });
    if (!reply.ok) return log.append(await reply.text(), "\\n");
    const id = await reply.json();
    halt.onclick = async () => log.append(await (await post(`turns/${id}/stop`)).text(), "\\n");
    busy(true);
    const events = new EventSource(`turns/${id}/events`);
    const leave = () => { events.close(); busy(false); };
    events.onerror = leave;
    events.onmessage = ({ data }) => {
      const { event, text, name, outcome, status, error } = JSON.parse(data);
      if (event === "text_delta") log.append(text);
      if (event === "text_reset") log.append("\\n[starting over]\\n");
      if (event === "call_started") log.append(`\\n[${name} is running]\\n`);
      if (event === "call_ended") log.append(`[${name}: ${outcome}]\\n`);
      if (event === "turn_ended") { log.append(`\\n[${error?.message ?? status}]\\n`); leave(); }
    };
  };
</script>
"""


def render() -> str:
    """Render the film. It takes a minute."""
    subprocess.run([sys.executable, "-c", "import time; time.sleep(60)"], check=True)
    return "Rendered."


class Question(BaseModel):
    prompt: str


def make_app(agent: Agent) -> FastAPI:
    """With several users, pass each one's name as `principal=` to every call of the runtime."""
    runtime = Runtime()

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with runtime:  # Leaving it stops whatever still runs.
            yield

    app = FastAPI(lifespan=lifespan)
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])

    @app.exception_handler(PullcordError)
    async def refuse(_: Request, error: PullcordError) -> PlainTextResponse:
        return PlainTextResponse(str(error), 404 if isinstance(error, NotFound) else 400)

    @app.get("/", response_class=HTMLResponse)
    async def page() -> str:
        return PAGE

    @app.post("/turns")
    async def start(question: Question) -> str:
        return (await runtime.start(agent, question.prompt)).id

    @app.get("/turns/{id}/events")
    async def events(id: str) -> StreamingResponse:
        turn = await runtime.turn(id)
        frames = (f"data: {json.dumps(event_as_dict(event))}\n\n" async for event in turn.events())
        return StreamingResponse(frames, media_type="text/event-stream")

    @app.post("/turns/{id}/stop", response_class=PlainTextResponse)
    async def stop(id: str) -> str:
        # This reaches the turn from any process on the journal, so it works with many workers.
        return str(await runtime.cancel(id))

    return app


if __name__ == "__main__":
    starting = [Say("I will render it now. Stop me if you like.", pace=0.05), Call("render")]
    with ScriptedModel(lambda request: "It is done." if request.results else starting) as scripted:
        app = make_app(Agent(os.environ.get("PULLCORD_MODEL") or scripted.model, tools=[render]))
        uvicorn.run(
            app, port=int(sys.argv[1]) if sys.argv[1:] else 8000, timeout_graceful_shutdown=1
        )
