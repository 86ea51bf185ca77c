"""A dispatching runtime and its workers, from Python."""

import asyncio
import contextlib
import json
import threading

import pytest
from pydantic import BaseModel
from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.service import RPCError

from pullcord import (
    Agent,
    Budget,
    Busy,
    ProviderTool,
    Runtime,
    ToolContext,
    TurnFailed,
    UsageError,
    tool,
    tools_for,
)
from pullcord import events as ev
from pullcord.cluster import Temporal, Worker
from pullcord.runtime.dispatch import outbox, unclaimed
from pullcord.runtime.hosting import claims
from pullcord.testing import Hold, ScriptedModel
from tests.cluster.link import Link
from tests.cluster.nodes import Cluster, plan, until, workflow_id
from tests.cluster.temporal import TemporalServer

pytestmark = pytest.mark.cluster


class Tools:
    def __init__(self):
        self.entered, self.release = asyncio.Queue(), asyncio.Event()
        self.running = self.most = 0

    async def hold(self) -> str:
        self.running += 1
        self.most = max(self.most, self.running)
        self.entered.put_nowait(None)
        try:
            await self.release.wait()
        finally:
            self.running -= 1
        return "released"


@tool(approval=True)
def risky() -> str:
    return "did it"


def whose(ctx: ToolContext) -> str:
    return ctx.deps


HOLD, RISKY = ["hold", {}], ["risky", {}]


@pytest.fixture(autouse=True)
def quick_resends(monkeypatch):
    """Which also shows that a ticket may be sent any number of times."""
    monkeypatch.setattr(outbox, "RESEND_S", (0.5, 1.0))
    monkeypatch.setattr(claims, "DISPATCHED_LEASE_S", 0.5)
    unprepared = claims._UNPREPARED._replace(after_s=0.5)
    monkeypatch.setattr(claims, "_UNPREPARED", unprepared)


@pytest.fixture
def tools():
    return Tools()


@pytest.fixture
def agent(cluster, tools):
    return Agent(cluster.scripted.model, tools=[tools.hold, risky, whose])


@pytest.fixture
async def api(cluster):
    async with cluster.runtime() as runtime:
        yield runtime


@contextlib.asynccontextmanager
async def working(cluster, agents, **options):
    async with cluster.runtime() as runtime, Worker(agents, runtime=runtime, drain=0, **options):
        yield runtime


async def handle_of(cluster, turn):
    """The turn's workflow, once Temporal has it."""
    id = await workflow_id(cluster.journal, turn.id)
    handle = (await Client.connect(cluster.temporal.address)).get_workflow_handle(id)

    async def exists():
        with contextlib.suppress(RPCError):
            return await handle.describe()

    await until(exists)
    return handle


async def has_status(handle, status):
    return (await handle.describe()).status is status


async def test_a_turn_waits_as_queued_and_outlives_the_runtime_that_stored_it(cluster, agent):
    async with cluster.runtime() as first:
        turn = await first.start(agent, plan("Hello"), conversation="c")
        assert turn.status == "queued"
    async with Runtime(cluster.journal) as plain:
        assert [(item.status, item.owner) for item in await plain.work()] == [("queued", None)]
        with pytest.raises(Busy):
            await plain.start(agent, plan("Not yet"), conversation="c")
        with pytest.raises(Busy):
            await plain.delete("c")
        waiting = asyncio.create_task((await plain.turn(turn.id)).result())
        async with working(cluster, agent):
            result = await waiting
        assert (result.status, result.output) == ("completed", "Hello")
        assert not any(isinstance(event, ev.TurnResumed) for event in await plain.log(turn.id))


async def test_an_undo_knows_of_a_providers_tool_that_the_worker_chose(cluster, api):
    remote = ProviderTool("mcp", {"anthropic": {"name": "mcp"}})
    with ScriptedModel([[Hold()]], provider="anthropic") as scripted:
        agent = Agent(scripted.model, tools=[tools_for(lambda deps: [remote])])
        turn = await api.start(agent, "Go")
        async with working(cluster, agent):
            await scripted.holding()
            report = (await turn.cancel(undo=True)).undo
    assert [(effect.name, effect.state) for effect in report.effects] == [("mcp", "unknown")]


async def test_steering_follow_ups_approvals_and_deps(cluster, api, agent, tools):
    turn = await api.start(agent, plan(HOLD, RISKY, ["whose", {}], "First"), principal="ann")
    await turn.follow_up(plan("Second"))
    async with working(cluster, agent, deps=lambda principal: f"deps of {principal}"):
        await tools.entered.get()
        await turn.steer("Go left")
        tools.release.set()
        (approval,) = await until(lambda: api.approvals(principal="ann"))
        await api.approve(approval.id, principal="ann")
        result = await turn.result()
    assert [call.text for call in result.calls] == ["released", "did it", "deps of ann"]
    assert result.output == "Second"
    assert cluster.scripted.requests[1].prompt == "Go left"


async def test_run_gives_typed_output_rejects_approvals_and_keeps_its_budget(cluster, api):
    class Sum(BaseModel):
        total: int

    agent = Agent(cluster.scripted.model, tools=[risky], output_type=Sum)
    async with working(cluster, agent):
        result = await agent.run(plan(RISKY, '{"total": 3}'), runtime=api)
        with pytest.raises(TurnFailed, match="1 steps"):
            await agent.run(plan(RISKY, "never"), runtime=api, budget=Budget(steps=1))
    assert result.output == Sum(total=3)
    assert [call.outcome for call in result.calls] == ["rejected"]


async def test_cancelling_run_stops_the_turn_on_its_worker(cluster, api, agent, tools):
    async with working(cluster, agent):
        running = asyncio.create_task(agent.run(plan(HOLD), runtime=api, turn_id="t"))
        await tools.entered.get()
        running.cancel()
        await asyncio.wait([running])
        assert running.cancelled() and not tools.running
        assert (await api.turn("t")).status == "cancelled"


async def test_a_turn_that_a_tool_runs_needs_no_second_slot(cluster, api):
    inner = Agent(cluster.scripted.model, name="inner")

    async def nested() -> str:
        return (await inner.run(plan("Inner"), runtime=runtime)).output

    outer = Agent(cluster.scripted.model, tools=[nested])
    async with working(cluster, outer, concurrency=1) as runtime:
        assert (await outer.run(plan(["nested", {}]), runtime=api)).calls[0].text == "Inner"


async def test_an_unclaimed_turn_ends_at_once_and_never_runs(cluster, api, agent):
    turn = await api.start(agent, plan("Never"))
    handle = await handle_of(cluster, turn)
    receipt = await turn.cancel(timeout=0)
    assert (receipt.confirmed, receipt.status, receipt.work) == (True, "cancelled", ())

    await api.cancel("early", remember=60)
    early = await (await api.start(agent, plan("Never"), turn_id="early")).result()
    late = await (await api.start(agent, plan("Never"), budget=Budget(seconds=0.1))).result()
    assert (early.status, late.status) == ("cancelled", "timed_out")
    async with working(cluster, agent):
        await handle.result()
    assert not cluster.scripted.requests


async def test_a_turn_that_no_worker_serves_warns_and_then_fails(
    cluster, agent, caplog, monkeypatch
):
    monkeypatch.setattr(unclaimed, "WARN_AFTER_S", 0)
    stranger = Agent(cluster.scripted.model, name="stranger")
    async with working(cluster, agent), cluster.runtime(worker_timeout=0.5) as api:
        result = await (await api.start(stranger, plan("Never"))).result()
    assert (result.status, result.error.kind) == ("failed", "no_worker")
    assert "serves the agent 'stranger'" in result.error.message
    assert "start one with `pullcord worker`" in caplog.text


async def test_an_unserved_turn_is_not_offered_again_until_its_worker_comes(
    cluster, api, agent, monkeypatch
):
    monkeypatch.setattr(outbox, "RESEND_S", (3600, 3600))
    stranger = Agent(cluster.scripted.model, name="stranger")
    async with working(cluster, agent):
        turn = await api.start(stranger, plan("At last"))
        await (await handle_of(cluster, turn)).result()
        async with working(cluster, stranger):
            assert (await turn.result()).output == "At last"


async def test_a_turn_waits_for_a_full_worker_past_the_worker_timeout(cluster, agent, tools):
    async with working(cluster, agent, concurrency=2), cluster.runtime(worker_timeout=0.1) as api:
        turns = [await api.start(agent, plan(HOLD)) for _ in range(4)]
        await until(lambda: tools.running == 2)
        # Its end shows that the sweeps have gone on for longer than the timeout.
        await (await api.start(agent, plan("Never"), budget=Budget(seconds=1.2))).result()
        tools.release.set()
        assert [(await turn.result()).status for turn in turns] == ["completed"] * 4
    assert tools.most == 2


async def test_turns_queued_on_a_conversation_take_no_slot_and_keep_their_order(
    cluster, api, agent, tools
):
    async with working(cluster, agent, concurrency=2):
        first = await api.start(agent, plan(HOLD, "0"), conversation="c")
        queued = [
            await api.start(agent, plan(str(n)), conversation="c", if_busy="queue")
            for n in (1, 2, 3)
        ]
        await tools.entered.get()
        assert (await agent.run(plan("Beside"), runtime=api)).output == "Beside"
        assert (await queued[1].cancel()).confirmed
        tools.release.set()
        result = await queued[-1].result()
    assert (await first.result()).status == "completed"
    assert [m.text for m in result.messages if m.text.isdecimal()] == ["0", "1", "3"]


async def test_superseding_ends_a_running_turn_and_a_queued_one(cluster, api, agent, tools):
    async with working(cluster, agent, concurrency=1):
        running = await api.start(agent, plan(HOLD), conversation="c")
        queued = await api.start(agent, plan("Never"), conversation="c", if_busy="queue")
        await tools.entered.get()
        last = await api.start(agent, plan("Last"), conversation="c", if_busy="supersede")
        assert (await last.result()).output == "Last"
    for turn in (running, queued):
        assert (await turn.result()).receipt.reason == "superseded"


async def test_a_worker_without_the_starters_approval_rule_refuses_the_turn(cluster, agent, tools):
    dispatcher = Temporal(cluster.temporal.address, task_queue=cluster.queue)
    async with (
        Runtime(cluster.journal, dispatcher=dispatcher, require_approval=["hold"]) as careful,
        working(cluster, agent),
    ):
        result = await (await careful.start(agent, plan(HOLD))).result()
    assert "require_approval" in result.error.message
    assert not tools.most


async def test_leaving_a_worker_suspends_its_turn_for_the_next(cluster, api, agent, tools):
    turn = await api.start(agent, plan(HOLD, "After"))
    waiting = asyncio.create_task(turn.result())
    async with working(cluster, agent):
        await tools.entered.get()
    assert [(item.status, item.owner) for item in await api.work()] == [("queued", None)]
    async with working(cluster, agent):
        result = await waiting
    assert (result.output, [call.outcome for call in result.calls]) == ("After", ["cancelled"])


@pytest.mark.parametrize("verb", ["cancel", "terminate"])
async def test_temporals_own_tools_stop_a_turn_through_the_journal(
    cluster, api, agent, tools, verb
):
    async with working(cluster, agent, concurrency=1):
        turn = await api.start(agent, plan(HOLD))
        await tools.entered.get()
        handle = await handle_of(cluster, turn)
        assert handle.id.startswith(turn.id)
        await asyncio.to_thread(cluster.temporal.command, "workflow", verb, "-w", handle.id)
        receipt = (await turn.result()).receipt
        if verb == "cancel":
            await until(lambda: has_status(handle, WorkflowExecutionStatus.CANCELED))
    assert (receipt.confirmed, receipt.reason, receipt.requester) == (True, "operator", "temporal")
    assert [item.outcome for item in receipt.work] == ["cancelled"]


async def test_temporals_own_tools_stop_turns_while_there_is_no_worker(cluster, api, agent):
    turns = {verb: await api.start(agent, plan("Never")) for verb in ("cancel", "terminate")}
    for verb, turn in turns.items():
        handle = await handle_of(cluster, turn)
        await getattr(handle, verb)()
    for turn in turns.values():
        assert (await turn.result()).receipt.requester == "temporal"


async def test_only_opaque_ids_enter_temporals_history(cluster, api, tools):
    agent = Agent(cluster.scripted.model, name="secret-agent", tools=[tools.hold])
    names = {"principal": "secret-user", "conversation": "secret-topic", "turn_id": "secret-id"}
    turn = await api.start(agent, plan(HOLD, "secret answer"), **names)
    handle = await handle_of(cluster, turn)

    def broken(principal):
        raise RuntimeError(f"secret trouble of {principal}")

    async def failed_to_prepare():
        pending = (await handle.describe()).raw_description.pending_activities
        return pending and "could not prepare" in pending[0].last_failure.message and pending

    async with working(cluster, agent):
        await tools.entered.get()
    async with working(cluster, agent, deps=broken):
        pending = await until(failed_to_prepare)
        fresh = await (await api.start(agent, plan("Never"))).result()
    assert fresh.status == "failed" and "secret trouble of local" in fresh.error.message
    async with working(cluster, agent):
        assert (await turn.result()).output == "secret answer"
        await handle.result()
    history = await handle.fetch_history()
    stored = b"".join(each.SerializeToString() for each in [*history.events, *pending])
    assert json.dumps(handle.id).encode() in stored and b"could not prepare" in stored
    assert b"secret" not in stored


async def test_a_worker_that_is_cut_off_gives_its_turn_to_one_that_is_not(
    cluster, api, agent, tools
):
    dispatcher = Temporal(cluster.temporal.address, task_queue=cluster.queue)
    with Link(cluster.journal) as link:
        async with (
            Runtime(link.url, dispatcher=dispatcher, lease=3) as far,
            Worker(agent, runtime=far, drain=0),
        ):
            turn = await api.start(agent, plan(HOLD, "After"))
            await tools.entered.get()
            link.freeze()
            async with working(cluster, agent):
                result = await turn.result()
            assert not tools.running
            link.mend()
            assert (await agent.run(plan("Back"), runtime=api)).output == "Back"
    assert (result.output, [call.outcome for call in result.calls]) == ("After", ["unknown"])
    assert tools.entered.empty()


async def test_a_terminate_reaches_a_turn_that_resumed_after_an_outage(cluster, api, agent, tools):
    dispatcher = Temporal(cluster.temporal.address, task_queue=cluster.queue)
    with Link(cluster.journal) as link:
        far = Runtime(link.url, dispatcher=dispatcher, lease=3)
        async with far, Worker(agent, runtime=far, drain=0):
            turn = await api.start(agent, plan(HOLD, HOLD))
            await tools.entered.get()
            link.cut()
            await until(lambda: not tools.running)
            link.mend()
            await tools.entered.get()
            await (await handle_of(cluster, turn)).terminate()
            receipt = (await asyncio.wait_for(turn.result(), 30)).receipt
    assert receipt.requester == "temporal"


async def test_a_turn_stays_with_a_leaving_worker_while_its_abandoned_work_runs(cluster, api):
    entered, release = threading.Event(), threading.Event()

    @tool(stop="finish", grace=0)
    def stubborn() -> str:
        entered.set()
        release.wait(60)
        return "finished late"

    agent = Agent(cluster.scripted.model, tools=[stubborn])
    turn = await api.start(agent, plan(["stubborn", {}], "After"))
    async with working(cluster, agent):
        await asyncio.to_thread(entered.wait)
    async with working(cluster, agent):
        assert [item.outcome for item in await api.work()] == [None, "abandoned"]
        release.set()
        result = await turn.result()
    assert (result.output, result.calls[0].text) == ("After", "finished late")


async def test_a_workflow_that_ended_before_its_turn_is_started_again(cluster, api, agent):
    dispatcher = Temporal(cluster.temporal.address, task_queue=cluster.queue)
    async with Runtime(dispatcher=dispatcher) as astray, Worker(agent, runtime=astray):
        turn = await api.start(agent, plan("Hello"))  # That worker has another journal.
        await (await handle_of(cluster, turn)).result()
    async with working(cluster, agent):
        assert (await turn.result()).output == "Hello"


async def test_a_turn_that_temporal_has_forgotten_is_sent_again(tmp_path, database_url):
    with TemporalServer() as temporal, Cluster(tmp_path, database_url, temporal) as cluster:
        agent = Agent(cluster.scripted.model)
        async with cluster.runtime() as api:
            turn = await api.start(agent, plan("Hello"))
            await handle_of(cluster, turn)
            temporal.stop()
            temporal.forget()
            await asyncio.to_thread(temporal.start)
            async with working(cluster, agent):
                assert (await turn.result()).output == "Hello"


async def test_what_cannot_travel_is_refused(cluster, api, agent):
    with pytest.raises(UsageError, match="deps= cannot travel"):
        await api.start(agent, "Hi", deps=object())
    with pytest.raises(UsageError, match="approve= cannot travel"):
        await agent.run("Hi", runtime=api, approve=lambda _: True)
    assert not await api.work()
    await (await api.start(agent, "Hi")).cancel()
