"""A program that stores some of everything in the default journal, and then dies at work."""

import asyncio
import contextlib
import logging
import os
import socket
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from pullcord import (
    Agent,
    Budget,
    Document,
    Hooks,
    Image,
    ProviderTool,
    Runtime,
    ToolContext,
    events,
    handoff,
    steward,
    tool,
)
from pullcord.journal.tables import clock_steps, owners
from pullcord.journal.tables.history import ActionRow
from pullcord.messages import AssistantMessage, Text, UserMessage
from pullcord.runtime.hosting import hosting
from pullcord.runtime.single import Caller
from pullcord.server import create_app
from pullcord.testing import (
    Call,
    Hold,
    HttpError,
    ScriptedModel,
    Search,
    Think,
    Tokens,
    VirtualClock,
)
from pullcord.tools import ask_user, shell
from tests.runtime.execution.context.support import provider
from tests.server.support import hosted, make_key, until
from tests.steward.support import Engines, first
from tests.surface.archive import MADE_AT, Tickets, add, claims_of, clerk, clock_from, entered

_models = contextlib.ExitStack()


def says(*steps, **settings):
    return _models.enter_context(ScriptedModel(steps, **settings))


async def start(runtime, name, agent, prompt="Go", **options):
    options = {"conversation": name, **options}
    return await runtime.start(agent, prompt, turn_id=name, **options)


async def run(*arguments, **options):
    return await (await start(*arguments, **options)).result()


async def completed(runtime):
    """Two turns, with an image, signed reasoning, parallel calls, approvals and queued input."""
    calls = [Call("add", {"a": 1, "b": 2}), Call("pay", {"cents": 5}), Call("pay", {"cents": 900})]
    first_step = [Think("Sums first."), *calls, Hold()]
    scripted = says(first_step, "Trois, 三 🎉", "Filed.", "Again.", provider="anthropic")
    agent = clerk(scripted.model)
    turn = await start(
        runtime,
        "completed",
        agent,
        ["What is this?", Image(b"\x89PNG\r\n", "image/png")],
        history=[{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}],
        approve=lambda request: request.arguments["cents"] < 100 or "Too much.",
    )
    await scripted.holding(0)
    await turn.steer("In French")
    await turn.follow_up("Then file it")
    scripted.release(0)
    await turn.result()
    await run(runtime, "completed-2", agent, conversation="completed")


async def extended(runtime):
    """Typed output, a sub-agent, an application's own event, and a call with no model."""

    class Stamped(events.Event, tag="app.stamped", posture=events.RecordedOnly("An example.")):
        mark: str

    @dataclass
    class Answer:
        year: int

    async def stamp(ctx: ToolContext) -> None:
        ctx.emit(Stamped(mark="seen"))

    calls = [Call("researcher", {"prompt": "When?"}), Call("stamp")]
    model = says(calls, "1969.", "Not JSON", '{"year": 1969}').model
    agent = clerk(model, stamp, Agent(model, name="researcher"), output_type=Answer)
    await run(runtime, "delegated", agent, principal="alice")
    await Caller("framework", runtime=runtime).start(add, {"a": 2, "b": 2}).wait()
    async with runtime.track(turn_id="tracked", conversation="tracked"):
        await Caller("framework").start(add, {"a": 2, "b": 3}).wait()


async def stopped(runtime):
    scripted = says(["Once upon", Hold()])
    turn = await start(runtime, "cancelled", clerk(scripted.model))
    await first(turn, events.TextDelta)
    await turn.steer("Never read")
    await turn.cancel()

    await run(runtime, "timed-out", clerk(says(Hold()).model), budget=Budget(seconds=0.3))
    await runtime.cancel("stopped-early", remember=3600)

    script = says(Call("shell", {"command": "exec sleep 600", "background": True}), Hold())
    turn = await start(
        runtime, "detached", clerk(script.model, shell(approval=False, background=True))
    )
    await script.holding(1)
    await turn.cancel()


async def ended_late(runtime):
    began, free = threading.Event(), threading.Event()

    @tool(stop="finish", grace=0)
    def write() -> str:
        began.set()
        free.wait()
        return "Written."

    agent = clerk(says(Call("write"), "Noted.").model, write)
    turn = await start(runtime, "abandoned", agent)
    await until(began.is_set)
    await turn.cancel()
    free.set()

    async def settled():
        return (await runtime.stats()).late_endings

    await until(settled)
    await run(runtime, "abandoned-2", agent, conversation="abandoned")


async def left_over(runtime):
    """A document, and a thread that its call leaves running until it is stopped."""

    def browse() -> str:
        threading.Thread(target=time.sleep, args=[60], name="browser").start()
        return "Opened."

    prompt = ["Read this.", Document(b"The terms.", "text/plain", "terms.txt")]
    await run(runtime, "leftover", clerk(says(Call("browse"), "Read.").model, browse), prompt)
    await runtime.cancel("leftover.1-left")


async def undone(runtime):
    """One call that is taken back, and one that cannot be."""
    calls = [Call("add", {"a": 1, "b": 2}), Call("book")]
    book = tool(lambda: "Booked.", name="book", undo=lambda call: None)
    await run(runtime, "undone", clerk(says(calls, "Done.").model, book))
    await runtime.undo("undone")


async def searched(runtime):
    """A provider-run tool, whose call a hook takes out of the reply."""
    model = says([Search("flights"), "Found."], provider="anthropic").model
    hooks = Hooks(after_model=lambda reply, _: AssistantMessage((Text(reply.text),)))
    await run(runtime, "searched", clerk(model, ProviderTool("web_search"), hooks=[hooks]))


async def troubled(runtime):
    await run(runtime, "failed", clerk(says(HttpError(401)).model))
    throttled = says(HttpError(500), HttpError(429, retry_after=200), "Through.")
    await run(runtime, "parked", clerk(throttled.model))
    broke = says(HttpError(402), fallbacks=[says("From the spare.").model])
    await run(runtime, "fell-back", clerk(broke.model))
    await run(runtime, "truncated", clerk(says(["Eh?", Tokens(9, 1)]).model), "word " * 4000)


async def crowded(runtime):
    """More images than the provider takes, and a fork that shares them."""
    agent = clerk(says("Five.", "Six.", provider="groq").model)
    photos = [Image(b"\x89PNG\r\n%d" % number, "image/png") for number in range(6)]
    await run(runtime, "crowded", agent, photos[:5])
    await run(runtime, "crowded-2", agent, photos[5], conversation="crowded")
    await runtime.fork("crowded", after="crowded-2")


async def continued(runtime):
    """A tool's image, a call and an answer that the cap cut off, and a cap on an unknown cost."""

    def photo() -> Image:
        return Image(b"\x89PNG\r\n", "image/png")

    cut = events.Finish.LENGTH
    model = says([Call("photo"), Call("add"), cut], ["Once up", cut], "on a time.").model
    await run(runtime, "continued", clerk(model, photo), budget=Budget(continuations=1, cost_usd=1))


async def compacted(runtime):
    exchange = [UserMessage.of("why " * 120), AssistantMessage((Text("thus " * 100),))]
    model = _models.enter_context(ScriptedModel(provider(2000))).model
    await run(runtime, "compacted", clerk(model), history=exchange * 8)


async def chatted(runtime):
    """A page's chat, long enough to have checkpoints."""
    app = create_app(clerk(says(*["Yes."] * 13).model), runtime=runtime, drain=0)
    async with hosted(app) as server, server.http(await make_key(runtime, "bob")) as http:
        for number in range(13):
            message = {"id": f"m{number}", "role": "user", "content": "And then?"}
            body = {"threadId": "chatted", "runId": "r", "messages": [message]}
            (await http.post("/v1/agents/clerk/ag-ui", json=body)).raise_for_status()


async def paged(runtime):
    def dump() -> str:
        return "line\n" * 11_000

    read = Call("read_full_result", {"id": "r2", "offset": 54_000})
    await run(runtime, "paged", clerk(says(Call("dump"), read, "Read.").model, dump))


async def branched(runtime):
    agent = clerk(says("One.", "Two.").model)
    await run(runtime, "branched", agent)
    await run(runtime, "rewound", agent, conversation="branched")
    await runtime.rewind("branched", before="rewound")
    await runtime.fork("branched", after="branched", name="forked")


async def waited(runtime):
    """A handoff, a sub-agent's question, a pause, and a changed approval that is remembered."""
    ask = Call("ask_user", {"question": "How much?"})
    helper = Agent(says(ask, "Five.").model, name="helper", tools=[ask_user])
    steps = Call("helper", {"prompt": "Find out"}), Call("pay", {"cents": 900}), "Paid."
    successor = clerk(says(*steps).model, helper)
    desk = Agent(says(Call("transfer_to_clerk")).model, name="desk", tools=[handoff(successor)])
    turn = await start(runtime, "waited", desk)
    await first(turn, events.ChildStateChanged)
    await turn.pause()
    await runtime.answer("waited.2.sub.1", "5", id="answer-1")
    await turn.resume()
    request = await first(turn, events.ApprovalRequested)
    await runtime.approve(request.call_id, arguments={"cents": 500}, remember=True)
    await turn.result()


async def operated(runtime):
    """What the console stores: a conversation's title, and an operator's action."""

    def write(store):
        store.history.set_title(store.find("waited", "local")[0].key, "A refund")
        restart = ActionRow(
            at=store.now(), actor="operator:ops", action="restarted", principal="", target="local"
        )
        store.history.record(restart, "action-1")

    await (await hosting.journal_of(runtime)).write(write)


async def local(runtime):
    candidate = Engines(Path.cwd()).candidate("tiny")
    await run(runtime, "local", clerk(steward.LocalModel([candidate])))
    await steward.set_preferences(runtime, ["tiny"])
    await steward.restart(runtime)


async def served(runtime):
    """An answer, a stored file, a call that ends its turn, and a shutdown in mid-request."""
    key = await make_key(runtime, "alice")
    scripted = says("Served.", Call("locate"), Hold())
    app = create_app(clerk(scripted.model), runtime=runtime, drain=0)
    async with hosted(app) as server, server.http(key) as http:
        body = {"model": "clerk", "input": "Hi", "metadata": {"ticket": "7"}}
        response = (await http.post("/v1/responses", json=body)).json()
        named = {"conversation": response["pullcord"]["conversation"]}
        await http.post("/v1/conversations/rename", json=named | {"title": "Ticket 7"})
        form = {"files": {"file": ("terms.txt", b"The terms.")}, "data": {"purpose": "user_data"}}
        stored = (await http.post("/v1/files", **form)).json()
        terms = {"type": "input_file", "file_id": stored["id"]}
        body = {"model": "clerk", "input": [{"role": "user", "content": [terms]}], "top_p": 0.5}
        body |= {"tools": [{"type": "function", "name": "locate"}], "parallel_tool_calls": False}
        (await http.post("/v1/responses", json=body)).raise_for_status()
        body = {"agent": "clerk", "prompt": "Go", "background": True, "turn_id": "suspended"}
        await http.post("/v1/turns", json=body)
        await scripted.holding(2)
    return key, response["id"]


async def resumed(runtime):
    scripted = says(Hold(), "Back.")
    async with Runtime() as earlier:
        turn = await start(earlier, "resumed", clerk(scripted.model))
        await scripted.holding(0)
        await hosting.suspend(turn)
    await (await runtime.resume(clerk(scripted.model), "resumed")).result()


async def deferred(runtime):
    """An approved call that a suspension finds waiting for a slot."""

    @tool(approval=True)
    async def wire() -> None: ...

    async def hog() -> None:
        await asyncio.Event().wait()

    agent = clerk(says([Call("hog"), Call("wire")], "Sent.").model, hog, wire)
    async with Runtime(max_calls=1) as earlier:
        turn = await start(earlier, "deferred", agent, approve=lambda _: True)
        async for event in turn.events():
            if isinstance(event, events.CallStarted) and event.name == "wire":
                break
        await hosting.suspend(turn)
    await (await runtime.resume(agent, "deferred")).result()


async def left_running(runtime):
    await start(runtime, "orphaned", clerk(says([Call("fetch"), Call("send")]).model))
    await until(lambda: len(entered) == 2)
    agent = clerk(says(Call("pay", {"cents": 250})).model)
    await first(await start(runtime, "waiting", agent), events.ApprovalRequested)
    await start(runtime, "queued", agent, conversation="waiting", if_busy="queue")


async def clustered(runtime):
    """A turn that waits for a worker, a worker that has not heard of it, and a relayed request."""
    await start(runtime, "dispatched", agent := clerk(says().model))
    await claims_of(runtime, agent).open()
    journal = await hosting.journal_of(runtime)
    await journal.write(lambda store: store.relayed.ask("relay", "engine", journal.owner.id, "{}"))


async def main():
    async with Runtime(clock=VirtualClock()) as runtime:
        for scene in (completed, extended, stopped, ended_late, troubled, compacted, resumed):
            await scene(runtime)
        await deferred(runtime)
        await continued(runtime)
        await crowded(runtime)
        await branched(runtime)
        await left_over(runtime)
        await undone(runtime)
        await searched(runtime)
        await paged(runtime)
        await waited(runtime)
        await operated(runtime)
    async with Runtime() as runtime:
        await chatted(runtime)
    async with Runtime() as runtime:
        await local(runtime)
        key, response_id = await served(runtime)
    async with Runtime(approval_timeout=3600) as runtime:
        await left_running(runtime)
        await clustered(Runtime(dispatcher=Tickets()))
        print(key, response_id)
        sys.stdout.flush()
        os._exit(0)


if __name__ == "__main__":
    logging.getLogger("pullcord").setLevel(logging.ERROR)
    time.time = clock_from(MADE_AT)
    socket.gethostname = owners._machine = clock_steps._clock = lambda: "archive"
    asyncio.run(main())
