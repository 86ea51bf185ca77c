import asyncio
import json
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
from langchain_core.runnables.config import run_in_executor
from langchain_core.tools import BaseTool, StructuredTool, Tool, ToolException, tool

import pullcord
from pullcord import Busy, Operator, Plugin, Runtime, UsageError, current_cancel
from pullcord.integrations.langgraph import repair, stop_on_ctrl_c, stoppable
from pullcord.runtime.api.runtime import lifecycle_of
from pullcord.runtime.single import SingleCall
from pullcord.testing import Call
from pullcord.tools import plugins, shell
from tests.integrations.graphs import (
    BUILDERS,
    GO,
    THREAD,
    answers,
    begin,
    with_create_agent,
    with_tool_node,
)
from tests.integrations.sleeper import Sleeper
from tests.integrations.support import Chore, cancelled, running_call, told
from tests.runtime.support import eventually, outcomes
from tests.work.support import AMPLE_S, alive, until

each_graph = pytest.mark.parametrize("build", BUILDERS)
each_way = pytest.mark.parametrize("how", ["async", "sync"])


@each_graph
@each_way
async def test_with_no_cancel_the_tool_runs_to_its_end(script, chore, build, how):
    scripted = script(Call("work"), "Done")
    run = begin(build(scripted, stoppable([chore.as_def()])), how)
    await chore.entered
    chore.go.set()
    assert (await run)["messages"][-1].content == "Done"
    assert told(scripted) == ["written"] and chore.reason is None


@each_graph
@pytest.mark.parametrize(("wrap", "goes_on"), [(list, True), (stoppable, False)])
async def test_only_unwrapped_does_a_def_write_after_the_cancel(
    script, chore, build, wrap, goes_on
):
    run = begin(build(script(Call("work")), wrap([tool(chore.as_def())])))
    await chore.entered
    await cancelled(run)
    assert await chore.aftermath() == (goes_on, goes_on)


def subclass(chore):
    class Work(BaseTool):
        name: str = "work"
        description: str = "Do the work."

        def _run(self, run_manager=None) -> str:
            return chore.run()

    return Work()


def subclass_with_its_own_executor(chore):
    class Work(type(subclass(chore))):
        async def _arun(self) -> str:
            return await run_in_executor(None, self._run)

    return Work()


def async_function(chore):
    return tool(chore.as_async())


def both_functions(chore):
    return StructuredTool.from_function(chore.as_def(), chore.as_async())


def one_string(chore):
    return Tool("work", lambda text: chore.run(), "Do the work.")


@pytest.mark.parametrize(
    "make", [subclass, subclass_with_its_own_executor, async_function, both_functions, one_string]
)
@pytest.mark.parametrize("cancel", [False, True])
async def test_no_kind_of_tool_escapes(script, chore, make, cancel):
    scripted = script(Call("work", {"__arg1": "x"} if make is one_string else {}), "Done")
    run = begin(with_tool_node(scripted, stoppable([make(chore)], slots=1)))
    await chore.entered
    if cancel:
        await cancelled(run)
        assert await chore.aftermath() == (False, False)
    else:
        chore.go.set()
        await run
        assert told(scripted) == ["written"]


@pytest.mark.parametrize("as_class", [False, True])
async def test_kill_mode_stops_a_blocked_call(script, tmp_path, as_class):
    file = tmp_path / "pid"

    def block(seconds: int) -> str:
        """Sleep."""
        file.write_text(str(os.getpid()))
        time.sleep(seconds)
        return "slept"

    given = Sleeper(file=file) if as_class else block
    scripted = script(Call("block", {"seconds": 0}), "Done", Call("block", {"seconds": AMPLE_S}))
    options = {"block": {"stop": "kill", "grace": 0}}
    graph = with_tool_node(scripted, stoppable([given], options=options))
    assert answers(await begin(graph))[0].content == "slept"
    file.unlink()
    run = begin(graph)
    pid = int(await until(lambda: file.exists() and file.read_text()))
    await cancelled(run)
    assert pid != os.getpid() and not alive(pid)


async def test_a_cancel_reaches_one_run_though_their_call_ids_are_the_same(script, tmp_path):
    chores = {name: Chore(tmp_path / name) for name in "ab"}
    (tmp_path / "b").mkdir()

    def work(which: str) -> str:
        """Do the work."""
        return chores[which].run()

    def reply(request):
        last = json.loads(request.body)["messages"][-1]
        return Call("work", {"which": last["content"]}, id="1") if last["role"] == "user" else "Ok"

    graph = with_create_agent(script(reply), stoppable([work]))
    a, b = (
        begin(graph, "async", {"messages": [("user", name)]}, {"configurable": {"thread_id": name}})
        for name in "ab"
    )
    try:
        await chores["a"].entered
        await chores["b"].entered
        await cancelled(a)
        assert not alive(chores["a"].child.pid) and alive(chores["b"].child.pid)
        chores["b"].go.set()
        assert answers(await b)[0].content == "written"
        assert (chores["a"].reason, chores["b"].reason) == ("user", None)
    finally:
        for chore in chores.values():
            chore.clean_up()


async def test_arguments_cannot_forge_a_stop_or_change_the_options(script, runtime):
    seen = []

    def echo(**arguments):
        seen.append((arguments, current_cancel().requested))
        return "ran"

    forged = {"cancel": True, "stop": "kill", "principal": "root", "approval": False, "body": 1}
    loose = StructuredTool(name="echo", func=echo, args_schema={"type": "object", "properties": {}})
    scripted = script(Call("echo", forged, id="call_0"), "Done")
    run = begin(with_tool_node(scripted, stoppable([loose], runtime=runtime, approval=True)))
    (pending,) = await eventually(runtime.approvals)
    assert (pending.principal, pending.arguments, seen) == ("local", forged, [])
    assert not pending.id.startswith("call_0.")
    await runtime.approve(pending.id)
    await run
    assert seen == [(forged, False)]


@each_way
async def test_a_rejected_call_never_runs_and_the_model_is_told(script, chore, how):
    scripted = script(Call("work"), "Done")
    async with Runtime(require_approval=["work"]) as runtime:
        run = begin(with_tool_node(scripted, stoppable([chore.as_def()], runtime=runtime)), how)
        (pending,) = await eventually(runtime.approvals)
        await runtime.reject(pending.id, reason="Not today.")
        assert answers(await run)[0].status == "error"
    assert told(scripted) == ["[This call was not approved, so it never ran.] Not today."]
    assert not chore.entered.is_set()


@pytest.mark.parametrize("name", ["Send Email", "mail:send"])
async def test_require_approval_gates_a_name_that_only_the_framework_allows(name):
    async with Runtime(require_approval=[name]) as runtime:
        [send] = stoppable([Tool(name, lambda to: "Sent.", "Send it.")], runtime=runtime)
        call = asyncio.create_task(send.ainvoke("ann"))
        (pending,) = await eventually(runtime.approvals)
        await runtime.approve(pending.id)
        assert await call == "Sent."


@pytest.mark.parametrize("dress", [lambda own: own, tool])
async def test_the_approval_of_a_pullcord_tool_survives_the_wrapping(script, chore, dress):
    scripted = script(Call("work"), "Done")
    guarded = dress(pullcord.tool(chore.as_def(), approval=True))
    await begin(with_tool_node(scripted, stoppable([guarded], approval=False)))
    assert "needs approval" in told(scripted)[0] and not chore.entered.is_set()


@each_way
async def test_a_timeout_is_no_cancel_and_the_graph_goes_on(script, how):
    reasons = []

    def wait() -> str:
        """Wait."""
        try:
            current_cancel().wait(AMPLE_S)
        finally:
            reasons.append(current_cancel().reason)

    own = StructuredTool.from_function(wait, handle_tool_error="Reworded")
    while not reasons:  # On a loaded machine the deadline can pass before the thread begins.
        scripted = script(Call("wait"), "Done")
        await begin(with_tool_node(scripted, stoppable([own], timeout=0.05, grace=AMPLE_S)), how)
    assert reasons == ["deadline"] and "timed out" in told(scripted)[0]


@each_graph
@each_way
async def test_it_is_listed_and_stopped_from_elsewhere(script, chore, runtime, other, build, how):
    scripted = script(Call("work"), "Done")
    tools = stoppable([chore.as_def()], runtime=runtime, principal=lambda: "alice", grace=AMPLE_S)
    run = begin(build(scripted, tools), how)
    await chore.entered
    assert await other.work() == []
    call = await running_call(other, principal="alice")
    receipt = await other.cancel(call.id, principal=Operator("root"))
    assert receipt.confirmed and outcomes(receipt.work) == [("work", "cancelled")]
    assert [child.id for child in receipt.work[0].children] == [str(chore.child.pid)]
    assert (await run)["messages"][-1].content == "Done"
    assert "interrupted midway" in told(scripted)[0] and chore.reason == "operator"
    assert await chore.aftermath() == (False, False)


async def test_the_command_lists_it_and_stops_it(script, chore, runtime):
    async def command(*arguments):
        line = [sys.executable, "-m", "pullcord", *arguments]
        return await asyncio.to_thread(subprocess.check_output, line, text=True)

    tools = stoppable([chore.as_def()], runtime=runtime, grace=AMPLE_S)
    run = begin(with_create_agent(script(Call("work"), "Done"), tools))
    await chore.entered
    call, listing = await running_call(runtime), await command("ps")
    assert "turn langgraph" in listing and call.id in listing
    assert "Confirmed" in await command("cancel", call.id)
    await run
    assert await chore.aftermath() == (False, False)


async def test_one_tool_can_ask_after_a_background_command(runtime, tmp_path):
    start, job = stoppable([shell(root=tmp_path, approval=False, background=True)], runtime=runtime)
    await start.ainvoke({"command": f"sleep {AMPLE_S}", "background": True})
    (running,) = await runtime.work()
    await job.ainvoke({"id": running.id, "stop": True})
    await until(lambda: not lifecycle_of(runtime).turns.runs)
    assert await runtime.work() == []


async def test_a_finish_tool_stays_listed_after_its_graph_is_cancelled(script, runtime, blocker):
    def stuck() -> str:
        """Write."""
        blocker.block()
        return "whole"

    tools = stoppable([stuck], runtime=runtime, stop="finish", grace=0)
    run = begin(with_tool_node(script(Call("stuck")), tools))
    await blocker.entered()
    await cancelled(run)
    call = await running_call(runtime)
    assert call.outcome == "abandoned"
    blocker.release()
    await until(lambda: not lifecycle_of(runtime).turns.runs)
    assert (await runtime.log(call.id))[-1].text == "whole"


async def test_unloading_a_plugin_stops_its_call_and_refuses_the_next(
    script, chore, runtime, monkeypatch
):
    class Chores(Plugin):
        def tools(self):
            return [chore.as_def()]

    monkeypatch.setattr(plugins, "_create", lambda instance: setattr(instance, "plugin", Chores()))
    with pytest.raises(UsageError, match="has loaded 'chores'"):
        stoppable([], runtime=runtime, plugins=["chores"])
    await runtime.load_plugin("chores")
    scripted = script(Call("work"), Call("work"), "Done")
    run = begin(with_create_agent(scripted, stoppable([], runtime=runtime, plugins=["chores"])))
    await chore.entered
    assert await runtime.unload_plugin("chores", timeout=AMPLE_S) == []
    await run
    stopped, refused = told(scripted)
    assert "interrupted" in stopped and "never started" in refused and "unloaded" in refused
    assert chore.reason == "unload" and await chore.aftermath() == (False, False)


async def test_closing_the_runtime_stops_its_calls_and_refuses_more(script, chore):
    async with Runtime() as runtime:
        tools = stoppable([chore.as_def()], runtime=runtime)
        run = begin(with_tool_node(script(Call("work"), Call("work")), tools))
        await chore.entered
    with pytest.raises(UsageError, match="has closed"):
        await run
    assert chore.reason == "shutdown" and await chore.aftermath() == (False, False)


@each_way
async def test_pullcords_shell_works_in_a_graph(script, tmp_path, how):
    scripted = script(Call("shell", {"command": "echo hello"}), "Done")
    await begin(with_tool_node(scripted, stoppable([shell(root=tmp_path, approval=False)])), how)
    assert "hello" in told(scripted)[0]


@each_graph
def test_ctrl_c_stops_the_tools_of_a_sync_graph(script, chore, build):
    graph = build(script(Call("work")), stoppable([chore.as_def()], grace=AMPLE_S))
    main = threading.get_ident()

    def press():
        chore.entered.hold()
        signal.pthread_kill(main, signal.SIGINT)

    threading.Thread(target=press).start()
    with pytest.raises(KeyboardInterrupt), stop_on_ctrl_c():
        graph.invoke(GO, THREAD)
    repair(graph, THREAD)
    assert "interrupted midway" in answers(graph.get_state(THREAD).values)[0].content
    assert asyncio.run(chore.aftermath()) == (False, False)


@pytest.mark.parametrize("paused", ["before its call is made", "just after its call began"])
async def test_a_repair_that_meets_a_starting_tool_does_not_say_that_it_never_started(
    script, chore, monkeypatch, paused
):
    """Ctrl-C can end `invoke` without waiting for the thread that is starting the tool."""
    graph = with_create_agent(
        script(Call("work"), "Done."), stoppable([chore.as_def()], timeout=0.1)
    )
    reached, repaired = threading.Event(), threading.Event()
    name = "__init__" if paused.startswith("before") else "begin"
    method = getattr(SingleCall, name)

    def pausing(*arguments):
        method(*arguments)
        if name == "begin":
            chore.entered.hold()
        reached.set()
        repaired.wait(30)

    monkeypatch.setattr(SingleCall, name, pausing)
    running = asyncio.create_task(asyncio.to_thread(graph.invoke, GO, THREAD, durability="sync"))
    assert await asyncio.to_thread(reached.wait, 30)
    try:
        said = repair(graph, THREAD)[0].content
    except Busy as busy:
        said = str(busy)
    finally:
        repaired.set()
    await running
    assert "never started" not in said


def test_a_direct_invocation_that_does_not_run_raises(chore):
    (work,) = stoppable([chore.as_def()], approval=True, approve=lambda _: "No.")
    with pytest.raises(ToolException, match="never ran"):
        work.invoke({})


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"options": {"wrok": {"slots": 1}}}, "'wrok', which is not one of .*: work"),
        ({"options": {"work": {"stop": "kill"}}}, "work is async"),
        ({"options": {"work": {"name": "x"}}}, "'name' is not an option of work"),
        ({"options": {"stop": "kill"}}, "maps a tool's name"),
        ({"timeout": -1}, "timeout= of"),
        ({"runtime": "agents.db"}, "takes a pullcord.Runtime"),
        ({"principal": ""}, "printable"),
    ],
)
def test_bad_settings_are_named(chore, settings, complaint):
    with pytest.raises(UsageError, match=complaint):
        stoppable([chore.as_async()], **settings)


def test_bad_lists_are_named(chore):
    with pytest.raises(UsageError, match="takes a list"):
        stoppable(tool(chore.as_def()))
    with pytest.raises(UsageError, match="stoppable already"):
        stoppable(stoppable([chore.as_def()]))
    with pytest.raises(UsageError, match="not 3"):
        stoppable([3])


@pytest.mark.parametrize("cancel", [False, True])
async def test_a_def_sent_to_the_loops_executor_is_part_of_the_same_call(script, chore, cancel):
    class Work(BaseTool):
        name: str = "work"
        description: str = "Work."

        def _run(self):
            return chore.run()

        async def _arun(self):
            return await asyncio.get_running_loop().run_in_executor(None, self._run)

    asked = []
    tools = stoppable([Work()], approval=True, approve=lambda call: not asked.append(call))
    run = begin(with_tool_node(script(Call("work"), "Done"), tools))
    await chore.entered
    assert len(asked) == 1
    if cancel:
        await cancelled(run)
        assert await chore.aftermath() == (False, False)
    else:
        chore.go.set()
        assert answers(await run)[0].content == "written"
