"""`Runtime(resumes=...)`: turns that outlive the runtime that started them."""

import asyncio
import logging

import pytest

from pullcord import Agent, Hooks, Runtime, UsageError, tool
from pullcord.core import events as ev
from pullcord.testing import Call, Hold
from tests.runtime.support import eventually, first, outcomes
from tests.runtime.waiting.support import REFUND, SEAT, driven, released, soon, statuses
from tests.simulation.checker import check_journal
from tests.work.support import AMPLE_S


async def result_of(runtime, id):
    return await soon((await runtime.turn(id)).result())


async def deps_for(principal):
    return f"made for {principal}"


@pytest.mark.parametrize("answered", ["before opening", "afterwards"])
async def test_a_waiting_turn_outlives_its_runtime(other, script, shop, answered):
    agent = shop.agent(script(REFUND, "Done."))
    async with Runtime(resumes=[agent], deps=deps_for) as runtime:
        turn = await runtime.start(agent, "go")
        await released(runtime, turn)
    assert await statuses(other) == {turn.id: "waiting"}
    if answered == "before opening":
        await other.approve(f"{turn.id}.1")
    async with Runtime(resumes=[agent], deps=deps_for) as runtime:
        if answered == "afterwards":
            assert driven(runtime) == []
            await other.approve(f"{turn.id}.1")
        assert (await result_of(runtime, turn.id)).output == "Done."
    assert (shop.refunds, shop.deps) == ([900], ["made for local"])


async def test_of_several_runtimes_exactly_one_runs_the_call(script, shop):
    agent = shop.agent(script(lambda request: "Done." if request.results else REFUND))
    async with Runtime(resumes=[agent]) as one, Runtime(resumes=[agent]) as two:
        turns = [await one.start(agent, "go") for _ in range(10)]
        for turn, by in zip(turns, [one, two] * 5, strict=True):
            await released(one, turn)
            await by.approve(f"{turn.id}.1")
        results = await soon(asyncio.gather(*(turn.result() for turn in turns)))
    assert ({result.output for result in results}, len(shop.refunds)) == ({"Done."}, 10)


async def test_running_and_queued_turns_are_suspended_and_keep_their_order(script, shop):
    model = script(["Hal", Hold()], "First.", "Second.")
    agent, stranger = shop.agent(model), Agent(script([Hold()]).model, name="stranger")
    async with Runtime(resumes=[agent]) as runtime:
        one = await runtime.start(agent, "one", conversation="c")
        two = await runtime.start(agent, "two", conversation="c", if_busy="queue")
        stopped = await runtime.start(stranger, "go")
        await model.holding()
    assert stopped.status == "cancelled"
    async with Runtime(resumes=[agent]) as runtime:
        assert (await result_of(runtime, two.id)).output == "Second."
        assert (await result_of(runtime, one.id)).output == "First."
        check_journal(await runtime.log(one.id))


async def test_a_runtime_that_is_already_open_picks_up_what_another_leaves(script, shop):
    agent = shop.agent(script(Call("slow"), "Done."))
    async with Runtime(resumes=[agent]) as new:
        async with Runtime(resumes=[agent]) as old:
            turn = await old.start(agent, "go")
            await soon(shop.entered.wait())
        await eventually(lambda: _resumed(new, turn.id))
        assert outcomes((await result_of(new, turn.id)).calls) == [("slow", "cancelled")]


async def _resumed(runtime, id):
    return any(isinstance(event, ev.TurnResumed) for event in await runtime.log(id))


@pytest.mark.parametrize("then", ["approve", "cancel", "lose the tool"])
async def test_a_sub_agents_approval_outlives_a_deploy_beside_running_work(
    other, script, shop, then
):
    child = shop.agent(script(REFUND, "Ok."), name="child")
    model = script([Call("child", {"prompt": "x"}), Call("slow")], "Done.")
    agent = shop.agent(model, child)
    async with Runtime(resumes=[agent]) as runtime:
        turn = await runtime.start(agent, "go")
        await first(turn, ev.ChildStateChanged)
    [approval] = await other.approvals()
    if then == "cancel":
        receipt = await other.cancel(turn.id)
        assert (receipt.confirmed, await other.work()) == (True, [])
        return
    async with Runtime(resumes=[agent if then == "approve" else shop.agent(model)]) as runtime:
        if then == "approve":
            await released(runtime, turn)
            await runtime.approve(approval.id)
        result = await result_of(runtime, turn.id)
    assert result.calls[0].outcome == ("completed" if then == "approve" else "cancelled")
    assert (len(shop.refunds), await other.work()) == (then == "approve", [])


async def test_a_pause_outlives_a_deploy(other, script, shop):
    agent = shop.agent(script(SEAT, "Done."))
    async with Runtime(resumes=[agent]) as runtime:
        turn = await runtime.start(agent, "go")
        await released(runtime, turn)
    handle = await other.turn(turn.id)
    assert await soon(handle.pause()) == "paused"
    await other.answer(f"{turn.id}.1", "12A")
    async with Runtime(resumes=[agent]) as runtime:
        assert await statuses(runtime) == {turn.id: "paused"}
        await handle.resume()
        assert (await soon(handle.result())).output == "Done."


@pytest.mark.parametrize("restart", [False, True])
async def test_deps_that_were_passed_are_used_while_their_runtime_lives(script, shop, restart):
    agent = shop.agent(script(REFUND, "Done."))
    options = {"resumes": [agent], "deps": deps_for}
    async with Runtime(**options) as one, Runtime(**options) as two:
        turn = await two.start(agent, "go", deps="passed")
        await released(two, turn)
        if restart:
            await two.close()
            assert await statuses(one) == {turn.id: "waiting"}
        await one.approve(f"{turn.id}.1")
        await result_of(one, turn.id)
    assert shop.deps == ["made for local" if restart else "passed"]


async def test_a_turn_is_never_picked_up_without_its_deps(script, shop, caplog):
    agent = shop.agent(script(REFUND, "Done."))
    async with Runtime(resumes=[agent]) as runtime:
        turn = await runtime.start(agent, "go", deps="passed")
        await released(runtime, turn)
    with caplog.at_level(logging.ERROR, "pullcord"):
        async with Runtime(resumes=[agent]) as runtime:
            assert "Give the Runtime a deps= function" in caplog.text
            await runtime.approve(f"{turn.id}.1")
            assert await statuses(runtime) == {turn.id: "orphaned"}
            await soon((await runtime.resume(agent, turn.id, deps="again")).result())
    assert shop.deps == ["again"]


async def test_a_pickup_that_hangs_delays_neither_a_stop_nor_the_close(other, script, shop):
    agent, asked = shop.agent(script(REFUND)), asyncio.Event()

    async def hang(principal):
        asked.set()
        await asyncio.Event().wait()

    async with Runtime(resumes=[agent]) as runtime:
        turn = await runtime.start(agent, "go")
        await released(runtime, turn)
    async with Runtime(resumes=[agent], deps=hang) as runtime:
        await other.approve(f"{turn.id}.1")
        await soon(asked.wait())
        receipt = await runtime.cancel(turn.id, timeout=0)
        await soon(runtime.close())
    assert (receipt.confirmed, outcomes(receipt.work)) == (True, [("refund", "not_started")])


def test_mistakes_in_the_options_are_named():
    one, two = Agent("ollama:m"), Agent("ollama:m")
    for options, cause in [
        ({"resumes": ["agent"]}, "takes a list of agents"),
        ({"resumes": [one, two]}, "Two agents"),
        ({"resumes": [one], "deps": {"db": 1}}, "takes a function"),
        ({"deps": deps_for}, "there are none"),
    ]:
        with pytest.raises(UsageError, match=cause):
            Runtime(**options)


async def test_a_namesake_with_other_guards_is_refused(script, shop):
    model = script("Fine.")
    async with Runtime(resumes=[shop.agent(model)]) as runtime:
        guarded = shop.agent(model, hooks=Hooks(before_tool=lambda arguments, ctx: None))
        for namesake in (guarded, Agent(model.model, name="shop")):
            with pytest.raises(UsageError, match="another agent named 'shop'"):
                await runtime.start(namesake, "go")
        assert (await shop.agent(model).run("go", runtime=runtime)).output == "Fine."


async def _has(runtime, turn, kind):
    return any(isinstance(event, kind) for event in await runtime.log(turn.id))


@pytest.mark.parametrize("then", ["resume", "cancel"])
async def test_what_people_send_during_a_suspension_holds(other, script, shop, then):
    async def lingers() -> str:
        shop.entered.set()
        try:
            await asyncio.Event().wait()
        finally:
            await shop.opened.wait()

    model = script([REFUND, REFUND, SEAT, Call("lingers")], "Done.")
    agent = shop.agent(model, tool(grace=AMPLE_S)(lingers))
    async with Runtime(resumes=[agent]) as old:
        turn = await old.start(agent, "go")
        await soon(shop.entered.wait())
        closing = asyncio.create_task(old.close())
        await eventually(lambda: _has(other, turn, ev.TurnSuspended))
        await other.approve(f"{turn.id}.1", arguments={"cents": 5})
        await other.approve(f"{turn.id}.2")
        await other.answer(f"{turn.id}.3", "12A")
        await (await other.turn(turn.id)).steer("Be quick")
        await first(turn, ev.InputQueued)  # The old owner has heard of it all.
        shop.opened.set()
        await soon(closing)
    if then == "cancel":
        assert (await other.cancel(turn.id)).confirmed
    async with Runtime(resumes=[agent]) as new:
        result = await result_of(new, turn.id)
    check_journal(await other.log(turn.id))
    refunds = "completed" if then == "resume" else "not_started"
    assert [call.outcome for call in result.calls] == [refunds, refunds, "completed", "cancelled"]
    assert sorted(shop.refunds) == ([5, 900] if then == "resume" else [])
    assert ("Be quick" in str(result.messages)) == (then == "resume")


@pytest.mark.parametrize("met", ["in its check", "waiting for a slot"])
async def test_an_approved_call_that_a_suspension_keeps_from_running_runs_later(
    other, script, shop, met
):
    async def check(arguments, ctx):
        if arguments == {"cents": 5} and met == "in its check":
            await shop.opened.wait()

    hooks = [Hooks(before_tool=check)]
    agent = shop.agent(script([Call("slow"), REFUND], "Done."), hooks=hooks)
    async with Runtime(resumes=[agent], max_calls=1) as old:
        turn = await old.start(agent, "go")
        await first(turn, ev.ApprovalRequested)
        await old.approve(f"{turn.id}.2", arguments={"cents": 5})
        async for event in turn.events():
            reached = ev.ApprovalDecided if met == "in its check" else ev.CallStarted
            if isinstance(event, reached) and event.call_id == f"{turn.id}.2":
                break
    assert shop.refunds == []
    shop.opened.set()
    async with Runtime(resumes=[agent]) as new:
        result = await result_of(new, turn.id)
    check_journal(await other.log(turn.id))
    assert outcomes(result.calls) == [("slow", "cancelled"), ("refund", "completed")]
    assert shop.refunds == [5]
