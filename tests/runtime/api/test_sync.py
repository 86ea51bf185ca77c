"""`pullcord.sync`, and what `run_sync` shares with it."""

import asyncio
import contextvars
import inspect
import signal
import sqlite3
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import pullcord
from pullcord import Agent, JournalError, NotFound, ToolContext, UsageError, sync, tool
from pullcord import events as ev
from pullcord.runtime.api.background import READ_AHEAD
from pullcord.runtime.api.blocking import BlockingCall
from pullcord.testing import Call, Hold, ScriptedModel
from tests.runtime.support import add, outcomes
from tests.work.support import AMPLE_S


@pytest.fixture
def runtime():
    with sync.Runtime() as runtime:
        yield runtime


def without_twins(original, twin):
    """The public members of `original` that `twin` lacks, leaves async, or gives other options."""
    for name, member in inspect.getmembers(original):
        if name.startswith("_") and name != "__init__":
            continue
        if (other := getattr(twin, name, None)) is None:
            yield name
        elif callable(member) and not (name == "__init__" and twin is sync.Turn):
            is_async = inspect.iscoroutinefunction(other) or inspect.isasyncgenfunction(other)
            if is_async or options_of(member) != options_of(other):
                yield name


def options_of(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


@pytest.mark.parametrize("name", ["Runtime", "Turn"])
def test_every_public_member_has_a_blocking_twin(name):
    missing = list(without_twins(getattr(pullcord, name), getattr(sync, name)))
    assert not missing, f"Add a line for each to {name} in runtime/api/sync.py."


def test_the_check_of_twins():
    class Original:
        async def absent(self): ...
        async def still_async(self): ...
        async def narrower(self, *, option=1): ...
        async def right(self, *, option=1): ...

    class Twin:
        async def still_async(self): ...
        def narrower(self): ...
        def right(self, *, option=1): ...

    assert list(without_twins(Original, Twin)) == ["absent", "narrower", "still_async"]


async def test_a_handle_has_the_attributes_of_the_async_one(script, runtime, other):
    turn = runtime.start(Agent(script("ok").model), "go")
    original = await other.turn(turn.id)
    public = {name: value for name, value in vars(original).items() if name[0] != "_"}
    assert {name: getattr(turn, name) for name in public} == public


def test_a_turn_streams_takes_steering_and_is_stopped(script, runtime):
    model = script(["Once", Hold()])
    turn = runtime.start(Agent(model.model), "go")
    for event in turn.events():
        if isinstance(event, ev.TextDelta):
            assert [work.kind for work in runtime.work()] == ["turn", "model"]
            turn.steer("Shorter")
            receipt = turn.cancel()
    model.disconnected_sync(0)
    assert receipt.confirmed and [m.text for m in receipt.undelivered] == ["Shorter"]
    assert (event.status, turn.status, turn.result().output) == ("cancelled", "cancelled", "Once")


def test_a_reader_gets_every_event_and_leaving_stops_nothing(script, runtime):
    calls = [Call("add", {"a": n, "b": 1}) for n in range(READ_AHEAD)]
    model = script([Hold(), *calls], "ok")
    turn = runtime.start(Agent(model.model, tools=[add]), "go")
    reader = turn.events()
    next(reader)
    reader.close()
    model.release(0)
    assert [event for event in turn.events() if event.stored] == runtime.log(turn.id)
    assert turn.result().status == "completed"


def test_errors_reach_the_caller(script, runtime):
    with pytest.raises(NotFound):
        runtime.cancel("nothing")
    with pytest.raises(UsageError, match="after="):
        next(runtime.start(Agent(script("ok").model), "go").events(after=-1))
    with pytest.raises(UsageError, match="lease="):
        sync.Runtime(lease=-1)


def test_many_threads_share_a_runtime_that_nobody_opened(script):
    user = contextvars.ContextVar("user")
    model = script(lambda request: request.results[0].text if request.results else Call("who"))
    agent, runtime = (
        Agent(model.model, tools=[tool(lambda: user.get(), name="who")]),
        sync.Runtime(),
    )

    def serve(name):
        user.set(name)
        turn = runtime.start(agent, "go")
        return "".join(e.text for e in turn.events() if isinstance(e, ev.TextDelta))

    names = [f"user {n}" for n in range(24)]
    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(serve, names)) == names
    assert runtime.close() == []


def test_closing_stops_its_turns_and_it_can_be_entered_again(script):
    model, runtime = script(Hold(), "ok"), sync.Runtime()
    with runtime:
        turn = runtime.start(Agent(model.model), "go")
        model.holding_sync(0)
    assert turn.result().receipt.reason == "shutdown"
    with pytest.raises(UsageError, match="has closed"):
        runtime.work()
    with runtime:
        assert Agent(model.model).run_sync("go", runtime=runtime).output == "ok"


def test_a_failure_to_open_is_not_for_good(tmp_path):
    (path := tmp_path / "other.db").write_text("This is no database, though it is long enough.")
    runtime = sync.Runtime(path)
    with pytest.raises(JournalError, match="not a journal"):
        runtime.work()
    path.unlink()
    assert runtime.work() == runtime.close() == []


def test_an_async_tool_is_refused_a_call_that_would_never_return(script, runtime):
    async def blocks() -> None:
        runtime.work()

    def may_block() -> int:
        return len(runtime.conversations())

    agent = Agent(
        script([Call("blocks"), Call("may_block")], "ok").model, tools=[blocks, may_block]
    )
    refused, allowed = runtime.start(agent, "go").result().calls
    assert (refused.outcome, allowed.text) == ("failed", "1")


@pytest.mark.parametrize("how", ["result", "events", "run_sync"])
def test_a_turn_that_a_tool_waits_for_stops_with_it(script, runtime, how):
    inner = script(Hold())

    def delegate() -> None:
        if how == "run_sync":
            Agent(inner.model).run_sync("go", runtime=runtime, turn_id="inner")
        turn = runtime.start(Agent(inner.model), "go", turn_id="inner")
        turn.result() if how == "result" else list(turn.events())

    turn = runtime.start(
        Agent(script(Call("delegate")).model, tools=[tool(delegate, grace=9)]), "go"
    )
    inner.holding_sync(0)
    assert outcomes(turn.cancel().work) == [("delegate", "cancelled")]
    assert runtime.turn("inner").result().receipt.reason == "parent"


@pytest.mark.parametrize("own_runtime", [True, False])
def test_twenty_calls_open_one_connection(runtime, own_runtime):
    model, peers = ScriptedModel(lambda _: "ok"), set()
    handle = model._handle

    async def note_peer(http):
        peers.add(http.transport.get_extra_info("peername"))
        return await handle(http)

    model._handle = note_peer
    with model:
        for _ in range(20):
            Agent(model.model).run_sync("go", runtime=runtime if own_runtime else None)
    assert len(peers) == 1


def test_run_sync_keeps_async_tools_on_the_callers_thread_and_ends_their_tasks(script):
    database, ended = sqlite3.connect(":memory:"), []

    async def linger():
        try:
            await asyncio.Event().wait()
        finally:
            ended.append(True)

    async def query(ctx: ToolContext) -> int:
        with pullcord.detached():
            query.task = asyncio.create_task(linger())
        return ctx.deps.execute("SELECT 7").fetchone()[0]

    result = Agent(script(Call("query"), "ok").model, tools=[query]).run_sync("go", deps=database)
    database.close()
    assert (result.calls[0].text, ended) == ("7", [True])


def test_each_kind_of_runtime_is_refused_by_the_other_kind_of_run(script, runtime):
    agent = Agent(script().model)
    with pytest.raises(UsageError, match="run_sync"):
        asyncio.run(agent.run("go", runtime=runtime))
    with pytest.raises(UsageError, match=r"pullcord\.sync"):
        agent.run_sync("go", runtime=pullcord.Runtime())


class SoftTimeLimitExceeded(Exception):
    pass


@pytest.fixture
def interrupt():
    """Gives a function that raises an exception in the main thread, from a signal handler."""
    errors = []

    def handler(*_):
        raise errors.pop(0)

    def send(error):
        errors.append(error)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    earlier = signal.signal(signal.SIGUSR1, handler)
    yield send
    assert signal.signal(signal.SIGUSR1, earlier) is handler


WAITS = {
    "run_sync": lambda runtime, agent: agent.run_sync("go"),
    "run_sync on a runtime": lambda runtime, agent: agent.run_sync("go", runtime=runtime),
    "result": lambda runtime, agent: runtime.start(agent, "go").result(),
    "events": lambda runtime, agent: list(runtime.start(agent, "go").events()),
}


@pytest.mark.parametrize("wait", WAITS)
@pytest.mark.parametrize(
    ("kind", "reason"),
    [(KeyboardInterrupt, "user"), (SoftTimeLimitExceeded, "deadline"), (SystemExit, "shutdown")],
)
def test_an_interrupted_wait_stops_the_turn_for_its_true_reason(
    script, runtime, interrupt, wait, kind, reason
):
    @tool(grace=AMPLE_S)
    def work(ctx: ToolContext) -> str:
        interrupt(kind())
        ctx.cancel.wait(AMPLE_S)
        return ctx.cancel.reason

    with pytest.raises(kind) as raised:
        WAITS[wait](runtime, Agent(script(Call("work")).model, tools=[work]))
    result = raised.value.result
    assert (result.receipt.reason, result.calls[0].text) == (reason, reason)
    assert raised.value.__notes__ == [str(result.receipt)] and result.receipt.confirmed


def test_a_timeout_that_strikes_inside_the_loop_is_not_swallowed(script, interrupt):
    def on_the_loop():
        interrupt(SoftTimeLimitExceeded())

    async def work() -> None:
        asyncio.get_running_loop().call_soon(on_the_loop, context=contextvars.Context())
        await asyncio.Event().wait()

    with pytest.raises(SoftTimeLimitExceeded) as raised:
        Agent(script(Call("work")).model, tools=[work]).run_sync("go")
    assert raised.value.result.status == "timed_out"


def test_a_timeout_that_ends_asyncio_run_is_no_users_stop(script, runtime):
    model, ids = script(lambda _: Hold()), [f"t{number}" for number in range(12)]
    agent = Agent(model.model)

    async def main():
        runs = asyncio.gather(*(agent.run("go", turn_id=id) for id in ids), return_exceptions=True)
        await model.holding(len(ids) - 1)
        asyncio.get_running_loop().call_soon(sys.exit)  # As gunicorn's handler of SIGABRT does.
        await runs

    with pytest.raises(SystemExit):
        asyncio.run(main())
    assert {runtime.turn(id).result().receipt.reason for id in ids} == {"shutdown"}


@pytest.mark.parametrize("second", ["later", "while the first is passed on"])
def test_a_second_interrupt_takes_the_grace_away(script, runtime, interrupt, monkeypatch, second):
    waiting, block, pass_on = threading.Event(), BlockingCall._block, BlockingCall._call_soon

    def note_waiting(self, how):
        waiting.set()
        block(self, how)

    def pass_on_and_be_interrupted(self, callback):
        pass_on(self, callback)
        if callback == self._stop:
            monkeypatch.setattr(BlockingCall, "_call_soon", pass_on)
            raise KeyboardInterrupt

    @tool(grace=AMPLE_S)
    def stubborn(ctx: ToolContext) -> None:
        waiting.wait(AMPLE_S)
        interrupt(KeyboardInterrupt())
        ctx.cancel.wait(AMPLE_S)
        if second == "later":
            interrupt(KeyboardInterrupt())
        threading.Event().wait(AMPLE_S * 10)

    turn = runtime.start(Agent(script(Call("stubborn")).model, tools=[stubborn]), "go")
    monkeypatch.setattr(BlockingCall, "_block", note_waiting)
    if second != "later":
        monkeypatch.setattr(BlockingCall, "_call_soon", pass_on_and_be_interrupted)
    with pytest.raises(KeyboardInterrupt) as raised:
        turn.result()
    assert outcomes(raised.value.result.calls) == [("stubborn", "cancelled")]
    stops = [event for event in runtime.log(turn.id) if isinstance(event, ev.StopRequested)]
    assert stops[-1].urgency == "no_grace"


def test_interrupting_a_mere_reader_stops_nothing(script, runtime, interrupt):
    model = script(Hold(), "ok")
    turn = runtime.start(Agent(model.model), "go")
    watched = runtime.turn(turn.id)
    timer = threading.Timer(0.02, interrupt, [KeyboardInterrupt()])
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        watched.result()
    assert not [event for event in runtime.log(turn.id) if isinstance(event, ev.StopRequested)]
