"""A node that loses its database, for less than its lease and for more."""

import asyncio
import time

import pytest

from pullcord import Agent, JournalError, Outcome, OwnerReplaced, Runtime, Status, StopReason, tool
from pullcord.core import events as ev
from pullcord.journal import lease
from pullcord.runtime import hosting
from pullcord.testing import Call, ScriptedModel
from tests.cluster.link import Link
from tests.cluster.postgres import Postgres
from tests.durability.support import Gate, checked, echo, first, outcomes, soon, sql, until

pytestmark = pytest.mark.cluster
LEASE_S = 3


@pytest.fixture
def link(database_url):
    with Link(database_url) as link:
        yield link


@pytest.fixture
async def node(link):
    async with Runtime(link.url, lease=LEASE_S) as runtime:
        yield runtime
        link.mend()


@pytest.fixture
async def other(database_url):
    async with Runtime(database_url) as runtime:
        yield runtime


@pytest.fixture
def gate():
    return Gate()


@pytest.fixture
def agent(gate):
    with ScriptedModel([Call("wait"), "Done."]) as model:
        yield Agent(model.model, tools=[gate.tool])


async def mid_tool(runtime, agent, gate):
    turn = await runtime.start(agent, "Go")
    await soon(gate.entered)
    return turn


async def shows(runtime, turn, status):
    async def look():
        return (await runtime.turn(turn.id)).status is status

    await until(look)


async def tags(runtime, turn):
    return [event.tag for event in await runtime.log(turn.id)]


@pytest.mark.parametrize("crash", [False, True])
async def test_a_restart_of_the_database_interrupts_nothing(agent, gate, crash):
    with Postgres(fsync=False) as server:
        async with (
            Runtime(server.url(), lease=60) as runtime,
            Runtime(server.url(), lease=60) as other,
        ):
            turn = await mid_tool(runtime, agent, gate)
            from_afar = asyncio.create_task((await other.turn(turn.id)).result())
            await asyncio.to_thread(server.stop, crash=crash)
            gate.opened.set()
            await soon(gate.left)
            listing = asyncio.create_task(other.conversations())
            await asyncio.to_thread(server.start)
            result = await checked(runtime, turn)
            assert (result.output, outcomes(result)) == ("Done.", [Outcome.COMPLETED])
            assert (await soon(from_afar)).messages == result.messages
            assert len(await listing) == 1
            assert "turn_suspended" not in await tags(runtime, turn)


@pytest.mark.parametrize("fault", [Link.cut, Link.freeze])
async def test_work_is_stopped_before_the_lease_runs_out_and_the_turn_resumes_afterwards(
    node, link, database_url, agent, gate, fault
):
    turn = await mid_tool(node, agent, gate)
    fault(link)
    await soon(gate.left)
    stopped_at = time.time()
    ((lease_until,),) = sql(database_url, "SELECT lease_until FROM owners")
    link.mend()
    result = await checked(node, turn)
    assert gate.reason is StopReason.SHUTDOWN
    assert (result.status, result.output) == (Status.COMPLETED, "Done.")
    assert outcomes(result) == [Outcome.CANCELLED], "Its owner saw it end."
    assert stopped_at < lease_until


async def test_what_nobody_could_report_is_unknown_and_the_old_owner_cannot_write(
    node, link, other, agent, gate
):
    turn = await mid_tool(node, agent, gate)
    link.cut()
    await shows(other, turn, Status.ORPHANED)
    receipt = await other.cancel(turn.id)
    assert (receipt.confirmed, [work.outcome for work in receipt.work]) == (False, ["unknown"])
    assert gate.left.is_set()
    stored = await other.log(turn.id)
    link.mend()
    with pytest.raises(OwnerReplaced):
        await soon(turn.result())
    assert await other.log(turn.id) == stored


async def test_a_cancel_through_another_node_is_unconfirmed_until_the_owner_is_back(
    link, other, agent, gate
):
    async with Runtime(link.url, lease=60) as node:
        turn = await mid_tool(node, agent, gate)
        link.cut()
        early = await other.cancel(turn.id, timeout=0.3)
        assert (early.confirmed, early.status, gate.left.is_set()) == (False, "stopping", False)
        link.mend()
        assert (await other.cancel(turn.id)).confirmed


async def test_a_cancel_in_an_outage_stops_the_work_says_it_is_not_stored_and_still_holds(
    node, link, agent, gate
):
    turn = await mid_tool(node, agent, gate)
    link.cut()
    with pytest.raises(JournalError, match="cannot be reached"):
        await soon(turn.cancel())
    assert gate.reason is StopReason.USER
    link.mend()
    await soon(hosting.released(turn))
    result = await checked(node, turn)
    assert (result.status, result.receipt.confirmed) == (Status.CANCELLED, True)


async def test_closing_does_not_wait_for_the_database_to_come_back(link, other, agent, gate):
    async with Runtime(link.url, lease=LEASE_S) as node:
        turn = await mid_tool(node, agent, gate)
        link.cut()
    assert gate.left.is_set()
    await shows(other, turn, Status.ORPHANED)
    result = await checked(other, await other.resume(agent, turn.id))
    assert (result.output, outcomes(result)) == ("Done.", [Outcome.UNKNOWN])


async def test_approvals_queued_turns_and_sub_agents_come_through_a_long_outage(node, link, gate):
    asked, answer = asyncio.Queue(), asyncio.Event()

    async def approve(approval):
        asked.put_nowait(approval)
        return await answer.wait()

    with (
        ScriptedModel([Call("echo", {"text": "hi"}), "First.", "Second."]) as model,
        ScriptedModel([Call("child", {"prompt": "Wait"}), "Parent."]) as parent_model,
        ScriptedModel([Call("wait")]) as child_model,
    ):
        agent = Agent(model.model, tools=[tool(echo, approval=True)])
        child = Agent(child_model.model, name="child", tools=[gate.tool])
        gated = await node.start(agent, "One", conversation="c", approve=approve)
        queued = await node.start(agent, "Two", conversation="c", if_busy="queue")
        parent = await mid_tool(node, Agent(parent_model.model, tools=[child]), gate)
        await soon(asked.get())
        link.cut()
        await soon(gate.left)
        link.mend()
        await soon(asked.get())
        await first(queued, ev.TurnResumed)
        answer.set()
        results = [await checked(node, turn) for turn in (gated, queued, parent)]
    assert [result.output for result in results] == ["First.", "Second.", "Parent."]
    assert outcomes(results[0]) == [Outcome.COMPLETED]


@pytest.mark.parametrize("lapsed", [False, True])
async def test_a_call_that_waited_for_a_slot_does_not_start_after_a_lapse(
    database_url, monkeypatch, lapsed
):
    """As when a machine wakes from sleep: its timers have not fired, and its lease is gone."""
    gate, entries = Gate(slots=1), []

    async def waiting():
        return len([work for work in await node.work() if work.status is Status.QUEUED]) == 1

    with ScriptedModel([[Call("wait"), Call("wait")], "Done."]) as model:
        async with Runtime(database_url, lease=600) as node:
            turn = await mid_tool(node, Agent(model.model, tools=[gate.tool]), gate)
            await until(waiting)
            journal = await hosting.journal_of(node)
            executor = node._services.executor
            dispatch, queued = executor._dispatch, executor.jobs()[1]

            def wake_up_and_dispatch():
                if lapsed and not entries:
                    entries.append(real := lease.clock)
                    monkeypatch.setattr(lease, "clock", lambda: real() + 600)
                    journal.lease.renewed(lease.clock())
                dispatch()

            monkeypatch.setattr(executor, "_dispatch", wake_up_and_dispatch)
            gate.opened.set()
            result = await checked(node, turn)
    assert queued.started is not lapsed
    second = Outcome.NOT_STARTED if lapsed else Outcome.COMPLETED
    assert (outcomes(result), result.output) == ([Outcome.COMPLETED, second], "Done.")


async def test_as_the_database_returns_its_nodes_get_time_to_renew(link, database_url, agent, gate):
    async with Runtime(database_url, lease=600) as owner, Runtime(link.url, lease=600) as judge:
        turn = await mid_tool(owner, agent, gate)
        sql(database_url, "UPDATE owners SET lease_until = lease_until - 601")
        assert (await judge.turn(turn.id)).status is Status.ORPHANED
        link.cut()
        looking = asyncio.create_task(judge.turn(turn.id))
        pool = (await hosting.journal_of(judge))._pool

        async def noticed():
            return pool._outage

        await until(noticed)
        link.mend()
        assert (await looking).status is Status.RUNNING
