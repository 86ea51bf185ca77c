"""A node that loses its database, for less than its lease and for more."""

import asyncio
import threading
import time

import psycopg
import pytest

from pullcord import (
    Agent,
    Hooks,
    Image,
    JournalError,
    Outcome,
    OwnerReplaced,
    Runtime,
    Status,
    StopReason,
    tool,
)
from pullcord.core import events as ev
from pullcord.journal import lease
from pullcord.journal.postgres import pool
from pullcord.runtime.api.runtime import lifecycle_of
from pullcord.runtime.control.turn import handle_of
from pullcord.runtime.execution.run import TurnRun
from pullcord.runtime.execution.turn_log import TurnLog
from pullcord.runtime.hosting import hosting
from pullcord.runtime.log import outside_writes
from pullcord.runtime.single.caller import Caller
from pullcord.testing import Call, Hold, HttpError, ScriptedModel
from tests.cluster.link import Link
from tests.cluster.postgres import Postgres
from tests.durability.support import WAIT_S, Gate, checked, echo, first, outcomes, soon, sql, until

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


async def test_a_stream_a_parked_request_and_a_single_call_come_through_a_long_outage(
    node, link, gate
):
    with (
        ScriptedModel([["Half", Hold()], "Streamed."]) as streaming,
        ScriptedModel([HttpError(429, retry_after=200)]) as limited,
    ):
        turns = [await node.start(Agent(model.model), "Go") for model in (streaming, limited)]
        await first(turns[0], ev.TextDelta)
        await first(turns[1], ev.Parked)
        single = Caller("host", runtime=node).start(gate.tool)
        await soon(gate.entered)
        link.cut()
        await soon(gate.left)
        await streaming.disconnected(0)
        link.mend()
        assert (await soon(single.wait())).outcome is Outcome.CANCELLED
        assert (await checked(node, turns[0])).output == "Streamed."
        await first(turns[1], ev.TurnResumed)
        assert (await turns[1].cancel()).confirmed
        assert (await checked(node, turns[1])).status is Status.CANCELLED
        assert len(limited.requests) == 1, "The provider's wait still holds."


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
            executor = lifecycle_of(node).services.executor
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


@pytest.mark.parametrize("fault", [Link.cut, Link.freeze])
async def test_as_the_database_returns_its_nodes_get_time_to_renew(
    link, database_url, agent, gate, fault, monkeypatch
):
    monkeypatch.setattr(pool, "SILENCE_S", 600)
    url = f"{link.url}?connect_timeout=2"
    async with Runtime(database_url, lease=600) as owner, Runtime(url, lease=600) as judge:
        turn = await mid_tool(owner, agent, gate)
        sql(database_url, "UPDATE owners SET lease_until = lease_until - 601")
        assert (await judge.turn(turn.id)).status is Status.ORPHANED
        fault(link)
        looking = asyncio.create_task(judge.turn(turn.id))
        connections = (await hosting.journal_of(judge))._pool

        async def noticed():
            return connections._outage

        try:
            await until(noticed)
        finally:
            link.mend()
        assert (await looking).status is Status.RUNNING


async def test_a_frozen_database_holds_a_call_for_about_a_lease(node, link, agent, monkeypatch):
    monkeypatch.setattr(pool, "SILENCE_S", 600)
    await asyncio.gather(node.work(), node.work(), node.prune(older_than=0))
    link.freeze()
    calls = asyncio.gather(node.work(), node.delete("c"), return_exceptions=True)
    assert all("cannot be reached" in str(error) for error in await soon(calls))


async def test_a_commit_that_waits_long_for_a_standby_does_not_strand_its_turn(gate):
    """It keeps its locks meanwhile, so the node cannot find out whether it was made."""

    async def standby(names):
        sql(server.url(), f"ALTER SYSTEM SET synchronous_standby_names = '{names}'")
        sql(server.url(), "SELECT pg_reload_conf()")

    async def commits_wait():
        return sql(server.url(), "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'SyncRep'")

    async def gave_up():
        return handle_of(turn).run.driver.write_error

    script = [[Hold(), Call("wait")], "Done."]
    with Postgres(fsync=False) as server, ScriptedModel(script) as model:
        async with Runtime(server.url(), lease=LEASE_S) as node:
            turn = await node.start(Agent(model.model, tools=[gate.tool]), "Go")
            await model.holding()
            await standby("absent")
            await until(commits_wait)
            model.release()
            await until(gave_up)
            await standby("")
            result = await checked(node, turn)
    assert (result.output, outcomes(result)) == ("Done.", [Outcome.NOT_STARTED])
    assert not gate.entered.is_set()


async def test_a_turn_whose_commits_a_failover_has_lost_stops_and_can_be_resumed(
    database_url, other, agent, gate
):
    async with Runtime(database_url) as node:
        turn = await mid_tool(node, agent, gate)
        sql(database_url, "DELETE FROM events WHERE seq > 3; UPDATE turns SET seq = 3")
        gate.opened.set()
        with pytest.raises(OwnerReplaced, match="has lost"):
            await soon(turn.result())
        await shows(other, turn, Status.ORPHANED)
        assert (await checked(other, await other.resume(agent, turn.id))).output == "Done."


async def test_a_queued_turn_outlasts_a_look_at_its_queue_that_gets_no_answer(
    node, database_url, agent, gate, monkeypatch
):
    held, timed_out, locked = threading.Event(), threading.Event(), pool.Pool._locked

    def hold_the_conversation(store):
        store.lock("conversation", "local", "c")
        held.set()
        timed_out.wait(WAIT_S)

    monkeypatch.setattr(pool.Pool, "_locked", lambda self: timed_out.set() or locked(self))
    async with Runtime(database_url, lease=600) as other:
        with ScriptedModel(["Second."]) as model:
            await other.start(agent, "One", conversation="c")
            await soon(gate.entered)
            queued = await node.start(Agent(model.model), "Two", conversation="c", if_busy="queue")
            (await hosting.journal_of(other)).submit(hold_the_conversation)
            await asyncio.to_thread(held.wait, WAIT_S)
            gate.opened.set()
            assert (await checked(node, queued)).output == "Second."
    assert timed_out.is_set()


@pytest.mark.parametrize("stopped", [False, True])
async def test_an_approval_is_asked_for_again_on_resuming_unless_a_stop_got_in_first(
    node, link, other, monkeypatch, stopped
):
    asked, resume = [], TurnRun.resume

    async def approve(approval):
        asked.append(approval.id)
        return len(asked) > 1 or await asyncio.Event().wait()

    def stop_and_resume(run):
        stop, key = ev.StopRequested(reason=StopReason.USER, requester="local"), run.info.row.key
        journal = lifecycle_of(other).services.journal
        journal.submit(lambda s: outside_writes.request_stop(s, s.turn(key), stop)).result(WAIT_S)
        resume(run)

    async def is_asked():
        return asked

    async def is_cut_off():
        return handle_of(turn).run.driver.cut_off

    if stopped:
        monkeypatch.setattr(TurnRun, "resume", stop_and_resume)
    with ScriptedModel([Call("gated"), "Done."]) as model:
        agent = Agent(model.model, tools=[tool(lambda: "ran", name="gated", approval=True)])
        turn = await node.start(agent, "Go", approve=approve)
        await until(is_asked)
        link.cut()
        await until(is_cut_off)
        link.mend()
        result = await checked(node, turn)
    expected = (1, [Outcome.NOT_STARTED]) if stopped else (2, [Outcome.COMPLETED])
    assert (len(asked), outcomes(result)) == expected


async def test_changed_arguments_that_get_in_before_the_resumption_are_checked_once(
    node, link, other, monkeypatch
):
    seen, resume, entered, opened = [], TurnRun.resume, asyncio.Event(), asyncio.Event()

    @tool(approval=True)
    async def refund(cents: int) -> int:
        entered.set()
        await opened.wait()
        return cents

    async def check(arguments, ctx):
        seen.append(arguments["cents"])
        if seen.count(5) == 2:
            await entered.wait()
            raise ValueError("The service that this hook asks is down.")

    def approve_and_resume(run):
        change = ev.ApprovalDecided(
            call_id=f"{turn.id}.1", approved=True, decider="local", arguments='{"cents":5}'
        )
        key, state = run.info.row.key, run.driver.state
        journal = lifecycle_of(other).services.journal
        journal.submit(
            lambda s: outside_writes.append_fact(s, key, state, lambda _: change)
        ).result(WAIT_S)
        resume(run)

    async def is_cut_off():
        return handle_of(turn).run.driver.cut_off

    monkeypatch.setattr(TurnRun, "resume", approve_and_resume)
    with ScriptedModel([Call("refund", {"cents": 9}), "Done."]) as model:
        agent = Agent(model.model, tools=[refund], hooks=[Hooks(before_tool=check)])
        turn = await node.start(agent, "Go", approve=lambda _: asyncio.Event().wait())
        await first(turn, ev.ApprovalRequested)
        link.cut()
        await until(is_cut_off)
        link.mend()
        await soon(entered)
        await handle_of(turn).run.driver.settled()
        opened.set()
        result = await checked(node, turn)
    assert ([(call.outcome, call.text) for call in result.calls], seen) == (
        [("completed", "5")],
        [9, 5],
    )


@pytest.fixture
async def taken_over(link, other, agent, gate, monkeypatch):
    """Gives a node a turn with a past, and cuts it off between the takeover and its next read."""
    with ScriptedModel(["Earlier."]) as earlier:
        await Agent(earlier.model).run("Hi", conversation="c", runtime=other)
    turn = await other.start(agent, "Go", conversation="c")
    await soon(gate.entered)
    await hosting.suspend(turn)
    load, failed = TurnLog.load_transcript, asyncio.Event()

    async def load_in_an_outage(log):
        if not failed.is_set():
            link.cut()
        try:
            await load(log)
        except JournalError:
            failed.set()
            raise

    monkeypatch.setattr(TurnLog, "load_transcript", load_in_an_outage)
    async with Runtime(link.url, lease=1, resumes=[agent]) as node:
        await soon(failed)
        yield node, turn
        link.mend()


async def test_a_turn_goes_on_after_an_outage_between_its_takeover_and_its_history(
    taken_over, link, other
):
    _, turn = taken_over
    link.mend()
    await shows(other, turn, Status.COMPLETED)
    result = await checked(other, await other.turn(turn.id))
    assert (result.messages[1].text, result.output) == ("Earlier.", "Done.")


async def test_it_can_be_resumed_elsewhere_if_its_node_closes_during_that_outage(
    taken_over, other, agent
):
    node, turn = taken_over
    await soon(node.close())
    await shows(other, turn, Status.ORPHANED)
    assert (await checked(other, await other.resume(agent, turn.id))).output == "Done."


async def test_a_stop_during_that_outage_is_reported_as_unstored_and_then_holds(
    taken_over, link, other
):
    node, turn = taken_over
    with pytest.raises(JournalError, match="cannot be reached"):
        await soon(node.cancel(turn.id))
    link.mend()
    await shows(other, turn, Status.CANCELLED)
    assert (await tags(other, turn)).count("model_requested") == 1


async def test_a_turn_waits_for_an_earlier_image_that_cannot_be_read_for_a_while(
    database_url, other, monkeypatch
):
    gave_up, locked = threading.Event(), pool.Pool._locked
    monkeypatch.setattr(pool.Pool, "_locked", lambda self: gave_up.set() or locked(self))
    with ScriptedModel(["A dot.", "Still a dot."]) as scripted, psycopg.connect(database_url) as db:
        agent, image = Agent(scripted.model), Image(b"\x89PNG\r\n" * 1000, "image/png")
        await agent.run(["What is this?", image], conversation="c", runtime=other)
        db.execute("LOCK TABLE pullcord.media")
        async with Runtime(database_url, lease=LEASE_S) as node:
            turn = await node.start(agent, "And now?", conversation="c")
            assert await asyncio.to_thread(gave_up.wait, WAIT_S)
            db.rollback()
            assert (await checked(node, turn)).output == "Still a dot."
        assert b"data:image/png;base64,iVBORw0K" in scripted.requests[1].body
