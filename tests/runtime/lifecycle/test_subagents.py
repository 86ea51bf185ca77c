import asyncio

import pytest

from pullcord import Agent, Budget, Runtime, tool
from pullcord.core import events as ev
from pullcord.runtime.setup.agent_tool import MAX_DEPTH
from pullcord.testing import Call, Hold, HttpError, Tokens
from pullcord.tools import shell
from tests.runtime.support import WAITERS, add, eventually, first, outcomes
from tests.work.support import AMPLE_S

DELEGATE = Call("child", {"prompt": "the task"})


def flatten(work):
    return [pair for item in work for pair in [(item.name, item.outcome), *flatten(item.children)]]


async def entered(runtime, turn_id):
    async def found():
        return [work for work in await runtime.work() if work.id == turn_id]

    await eventually(found)
    await first(await runtime.turn(turn_id), ev.CallProgress)


async def test_a_child_answers_its_parent_and_its_usage_adds_up(script):
    inner = script(["child's answer", Tokens(100, 10)])
    outer = script([DELEGATE, Tokens(1, 1)], ["done", Tokens(2, 2)])
    child = Agent(inner.model, name="child", description="Does tasks.")
    result = await Agent(outer.model, tools=[child]).run("go")
    assert outer.requests[0].tools[0].description == "Does tasks."
    assert [m.text for m in inner.requests[0].messages] == ["the task"]
    assert outer.requests[1].results[0].text == "child's answer"
    assert (result.usage.requests, result.usage.total_tokens) == (3, 116)


@pytest.mark.parametrize("remote", [False, True])
async def test_one_outer_id_stops_the_whole_tree(script, runtime, other, remote):
    leaf = Agent(script(Call("wait", {"label": "it"})).model, name="leaf", tools=[WAITERS["sync"]])
    child = Agent(script(Call("leaf", {"prompt": "x"})).model, name="child", tools=[leaf])
    await runtime.start(Agent(script(DELEGATE).model, tools=[child]), "go", turn_id="t")
    await entered(runtime, "t.1.sub.1.sub")
    assert [w.parent_id for w in await other.work() if w.kind == "turn"] == [
        None,
        "t.1",
        "t.1.sub.1",
    ]
    receipt = await (other if remote else runtime).cancel("t")
    names = ["child", "child", "leaf", "leaf", "wait"]
    assert receipt.confirmed and flatten(receipt.work) == [(name, "cancelled") for name in names]
    assert "it saw parent" in receipt.work[0].text
    assert await runtime.work() == []


@pytest.mark.parametrize("target", ["t.1", "t.1.sub"])
async def test_a_stopped_childs_id_and_finished_work_reach_the_parent(script, runtime, target):
    sums = [Call("add", {"a": n, "b": 100}) for n in (1, 2)]
    inner = script(*sums, Call("wait", {"label": "it"}))
    child = Agent(inner.model, name="child", tools=[add, WAITERS["async"]])
    outer = script(DELEGATE, "carried on")
    turn = await runtime.start(Agent(outer.model, tools=[child]), "go", turn_id="t")
    await entered(runtime, "t.1.sub")
    assert (await runtime.cancel(target)).confirmed
    result = await turn.result()
    assert (result.output, outcomes(result.calls)) == ("carried on", [("child", "cancelled")])
    told = outer.requests[1].results[0].text
    assert all(part in told for part in ("t.1.sub", "completed: 101", "completed: 102"))


async def test_a_childs_abandoned_work_keeps_the_parent_unconfirmed(script, runtime, blocker):
    child = Agent(script(Call("stuck")).model, name="child", tools=[blocker.tool()])
    turn = await runtime.start(Agent(script(DELEGATE).model, tools=[child]), "go")
    await blocker.entered()
    receipt = await turn.cancel()
    assert not receipt.confirmed
    assert flatten(receipt.work)[::2] == [("child", "abandoned"), ("stuck", "abandoned")]
    blocker.release()

    async def confirmed():
        return (await turn.cancel()).confirmed

    await eventually(confirmed)


@pytest.mark.parametrize("by", ["its own id", "its deadline"])
async def test_a_child_that_is_stopped_alone_and_leaves_work_running_is_abandoned(
    script, runtime, blocker, by
):
    budget = Budget(seconds=1 if by == "its deadline" else None)
    child = Agent(script(Call("stuck")).model, name="child", tools=[blocker.tool()], budget=budget)
    outer = Agent(script(DELEGATE, "coped").model, tools=[child])
    turn = await runtime.start(outer, "go", turn_id="t")
    await blocker.entered()
    if by == "its own id":
        assert not (await runtime.cancel("t.1.sub")).confirmed
    result = await turn.result()
    assert (result.output, outcomes(result.calls)) == ("coped", [("child", "abandoned")])
    assert not (await runtime.cancel("t.1", timeout=0)).confirmed
    blocker.release()

    async def settled():
        return [e.outcome for e in await runtime.log("t") if isinstance(e, ev.WorkSettled)]

    assert await eventually(settled) == ["cancelled" if by == "its own id" else "timed_out"]
    assert (await runtime.cancel("t.1")).confirmed
    stops = [e for e in await runtime.log("t.1.sub") if isinstance(e, ev.StopRequested)]
    assert len(stops) == 1


async def test_the_call_of_a_child_that_is_stopped_alone_gets_no_second_grace(
    script, runtime, blocker
):
    child = Agent(script(Call("stuck")).model, name="child", tools=[blocker.tool(grace=3600)])
    outer = Agent(script(DELEGATE, "coped").model, tools=[child])
    turn = await runtime.start(outer, "go", turn_id="t")
    await blocker.entered()
    await runtime.cancel("t.1.sub", grace=False)
    result = await asyncio.wait_for(turn.result(), AMPLE_S / 2)
    assert outcomes(result.calls) == [("child", "abandoned")]


async def test_a_child_that_is_stopped_gently_gets_no_stop_from_its_parent(
    script, runtime, blocker
):
    inner = script(Call("stuck"), [Hold(), Call("stuck")])
    child = Agent(inner.model, name="child", tools=[blocker.tool()])
    outer = Agent(script(DELEGATE, "coped").model, tools=[child])
    turn = await runtime.start(outer, "go", turn_id="t")
    await blocker.entered()
    await runtime.cancel("t.1.sub.1")
    await inner.holding(1)
    await runtime.cancel("t.1.sub", after_step=True, timeout=0)
    inner.release()
    assert outcomes((await turn.result()).calls) == [("child", "abandoned")]
    stops = [e for e in await runtime.log("t.1.sub") if isinstance(e, ev.StopRequested)]
    assert [stop.reason for stop in stops] == ["user", "user"]


@pytest.mark.parametrize(("last", "outcome"), [("done", "completed"), (HttpError(401), "failed")])
async def test_what_an_unstopped_child_abandoned_keeps_its_parent_unconfirmed(
    script, runtime, blocker, last, outcome
):
    child = Agent(script(Call("stuck"), last).model, name="child", tools=[blocker.tool()])
    outer = Agent(script(DELEGATE, "coped").model, tools=[child])
    turn = await runtime.start(outer, "go", turn_id="t")
    await blocker.entered()
    await runtime.cancel("t.1.sub.1")
    assert outcomes((await turn.result()).calls) == [("child", outcome)]
    assert "child (background)" in [work.name for work in await runtime.work()]
    assert not (await turn.cancel()).confirmed
    assert not (await runtime.cancel("t.1")).confirmed
    blocker.release()

    async def confirmed():
        return (await turn.cancel()).confirmed

    await eventually(confirmed)


async def test_a_stop_of_the_parent_reaches_what_a_finished_child_left(script, runtime, tmp_path):
    inner = script(Call("shell", {"command": "sleep 600", "background": True}), "started")
    child = Agent(
        inner.model, name="child", tools=[shell(tmp_path, approval=False, background=True)]
    )
    outer = script(DELEGATE, Hold())
    turn = await runtime.start(Agent(outer.model, tools=[child]), "go")
    await outer.holding(1)
    assert "shell (background)" in [work.name for work in await runtime.work()]
    assert (await turn.cancel()).confirmed and await runtime.work() == []


async def test_a_gentle_stop_lets_the_childs_step_finish_and_no_more(script, runtime):
    inner = script([Hold(), Call("add", {"a": 1, "b": 1})])
    child = Agent(inner.model, name="child", tools=[add])
    turn = await runtime.start(Agent(script(DELEGATE).model, tools=[child]), "go")
    await inner.holding(0)
    await turn.cancel(after_step=True, timeout=0)
    inner.release()
    assert flatten((await turn.result()).receipt.work)[-1] == ("add", "not_started")


async def test_a_failed_child_is_an_error_result(script):
    child, outer = Agent(script(HttpError(401)).model, name="child"), script(DELEGATE, "coped")
    result = await Agent(outer.model, tools=[child]).run("go")
    assert (result.output, outcomes(result.calls)) == ("coped", [("child", "failed")])


async def test_a_childs_approvals_go_to_the_parents_approver(script):
    inner = script(Call("add", {"a": 1, "b": 1}), "ok")
    child, asked = Agent(inner.model, name="child", tools=[tool(add, approval=True)]), []
    parent = Agent(script(DELEGATE, "ok").model, tools=[child])
    await parent.run("go", turn_id="t", approve=lambda request: not asked.append(request.id))
    assert (asked, inner.requests[1].results[0].text) == (["t.1.sub.1"], "2")


async def test_parents_hold_no_slot_and_depth_is_bounded(script):
    def step(request):
        if request.results:
            return request.results[0].text
        return [DELEGATE, Call("add", {"a": 1, "b": 1})]

    model = script(step)
    agent = Agent(model.model, name="child", tools=[add])
    for _ in range(MAX_DEPTH + 1):
        agent = Agent(model.model, name="child", tools=[agent, add])
    async with Runtime(max_calls=1) as runtime:
        result = await agent.run("go", runtime=runtime)
    assert f"at most {MAX_DEPTH} deep" in result.output
    assert len(model.requests) == 2 * (MAX_DEPTH + 1)


async def test_a_receipt_does_not_vouch_for_a_child_that_it_cannot_read(script):
    child = Agent(script("answer").model, name="child")
    async with Runtime() as runtime:
        turn = await runtime.start(Agent(script(DELEGATE, "ok").model, tools=[child]), "go")
        await turn.result()
        assert (await turn.cancel()).confirmed
    assert not (await turn.cancel()).confirmed
