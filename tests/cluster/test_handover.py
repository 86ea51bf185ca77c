"""Workers that die, freeze or drain, and services that restart, in the middle of a turn."""

import asyncio
import contextlib
import re
import signal
import sys
import time

import aiohttp
import pytest
from temporalio.api.enums.v1 import PendingActivityState
from temporalio.client import Client
from temporalio.service import RPCError

from pullcord import Agent, Runtime
from pullcord import events as ev
from tests.cluster.nodes import ROOT, Cluster, check_every_turn, plan, read, until, workflow_id
from tests.cluster.postgres import Postgres
from tests.cluster.temporal import TemporalServer

pytestmark = pytest.mark.cluster

STORE_AND_CRASH = """
import asyncio, os, signal, sys
from pullcord import Agent, Runtime
from pullcord.cluster import Temporal
from pullcord.runtime import dispatch

dispatch.RESEND_S = (0.1, 0.1)

class Crashing(Temporal):
    async def send(self, ticket):
        os.kill(os.getpid(), signal.SIGKILL)

async def main(journal, address, queue, prompt):
    async with Runtime(journal, dispatcher=Crashing(address, task_queue=queue)) as runtime:
        await runtime.start(Agent("compatible:unused"), prompt, turn_id="stored")
        await asyncio.Event().wait()

asyncio.run(main(*sys.argv[1:]))
"""


def three_steps(effects, prefix=""):
    tools = {"before": "effect", "during": "held", "after": "effect"}
    return *(effects.call(tool, prefix + word) for word, tool in tools.items()), "End"


def outcomes(turn):
    return [call["outcome"] for call in turn["work"] if call["kind"] == "tool"]


async def resumes(api, id):
    events = (await api.get(f"/v1/turns/{id}/log"))["data"]
    return sum(event["event"] == "turn_resumed" for event in events)


async def test_another_worker_continues_after_a_kill_and_repeats_no_effect(cluster, effects):
    one, other, *_ = cluster.start("serve", "serve", "worker", "worker")
    id = await one.start(*three_steps(effects))
    following = asyncio.create_task(other.ended(id))
    first = await effects.pid_of("during")

    cluster.node(first).kill()
    killed_at = time.time()

    turn = await following
    assert (turn["output"], outcomes(turn)) == ("End", ["completed", "unknown", "completed"])
    second = await effects.pid_of("after")
    assert effects.done == [("before", first), ("during", first), ("after", second)]
    assert second in {node.pid for node in cluster.nodes[2:]} - {first}
    events = (await one.get(f"/v1/turns/{id}/log"))["data"]
    (resumed,) = (event for event in events if event["event"] == "turn_resumed")
    assert resumed["at"] - killed_at < 10  # The promise itself: a lease of 6 s, and a retry.


async def test_a_frozen_worker_that_was_replaced_writes_and_starts_nothing(cluster, effects):
    api, *_ = cluster.start("serve", "worker", "worker")
    id = await api.start(*three_steps(effects)[:3], effects.call("held", "last"), "End")
    frozen = cluster.node(await effects.pid_of("during"))

    frozen.signal(signal.SIGSTOP)
    effects.release("during")  # It will wake to a finished tool, with the next one to ask for.
    successor = await effects.pid_of("last")
    log, asked = await api.get(f"/v1/turns/{id}/log"), len(cluster.scripted.requests)
    frozen.signal(signal.SIGCONT)
    await until(lambda: "took this turn over" in frozen.log)
    frozen.signal(signal.SIGTERM)
    assert await frozen.exited() == 0

    assert await api.get(f"/v1/turns/{id}/log") == log
    assert len(cluster.scripted.requests) == asked
    effects.release("last")
    assert outcomes(await api.ended(id)) == ["completed", "unknown", "completed", "completed"]
    started = [each for each in effects.done if each[0] != "during-stopped"]
    assert started == [
        *[("before", frozen.pid), ("during", frozen.pid)],
        *[("after", successor), ("last", successor)],
    ]


async def test_a_cancel_of_a_dead_workers_turn_is_not_confirmed(cluster, effects):
    (worker,) = cluster.start("worker")
    async with cluster.runtime() as runtime:
        awaited, swept, left = [
            await runtime.start(Agent(cluster.scripted.model), plan(effects.call("held", word)))
            for word in "abc"
        ]
        await until(lambda: len(effects.done) == 3)
        worker.kill()
        assert (await swept.cancel(timeout=0)).status == "stopping"
        async with Runtime(cluster.journal) as plain:
            receipts = [await plain.cancel(awaited.id, timeout=60), (await swept.result()).receipt]
        work = await runtime.work()
        assert [(item.status, item.owner) for item in work[:1]] == [("queued", None)]
        assert work[1].status == "orphaned"
        receipts.append(await left.cancel(timeout=0))
    for receipt in receipts:
        assert (receipt.confirmed, receipt.status) == (False, "cancelled")
        assert [item.outcome for item in receipt.work] == ["unknown"]


async def test_a_draining_worker_finishes_what_it_can_and_hands_over_the_rest(cluster, effects):
    flags = "--drain", "1h", "--metrics", "127.0.0.1:0", "--otel"
    leaving = cluster.spawn("worker", *flags, CLUSTER_SPANS="1")
    leaving.wait_ready()
    agent = Agent(cluster.scripted.model)
    async with cluster.runtime() as runtime:
        short = await runtime.start(agent, plan(effects.call("held", "short"), "Short"))
        long = await runtime.start(agent, plan(*three_steps(effects)))
        await effects.pid_of("short"), await effects.pid_of("during")

        leaving.signal(signal.SIGTERM)

        async def is_draining():
            queue = f"default/{cluster.queue}"
            return not await read(cluster.journal, lambda s: s.dispatched.agents_served(queue, 0))

        await until(is_draining)
        new = await runtime.start(agent, plan(effects.call("effect", "new"), "New"))
        effects.release("short")
        assert [call.outcome for call in (await short.result()).calls] == ["completed"]
        async with aiohttp.request("GET", re.search(r"http://\S+", leaving.log)[0]) as metrics:
            assert 'turns_total{agent="agent",status="completed"} 1' in await metrics.text()
        (staying,) = cluster.start("worker")
        assert (await new.result()).output == "New"
        assert "during-stopped" not in effects.words

        leaving.signal(signal.SIGTERM)
        assert await leaving.exited() == 0
        result = await long.result()
        assert any(isinstance(event, ev.TurnSuspended) for event in await runtime.log(long.id))
    assert [call.outcome for call in result.calls] == ["completed", "cancelled", "completed"]
    assert effects.done[3:] == [
        ("new", staying.pid),
        ("during-stopped", leaving.pid),
        ("after", staying.pid),
    ]
    spans = re.findall(r"^span (invoke_agent|execute_tool) (\w+)$", leaving.log, re.M)
    assert sorted(name for _, name in spans) == ["agent", "agent", "effect", "held", "held"]


async def test_a_crash_between_storing_and_dispatching_loses_nothing(cluster, effects):
    arguments = [cluster.journal, cluster.temporal.address, cluster.queue]
    arguments.append(plan(effects.call("effect", "once"), "End"))
    crashing = await asyncio.create_subprocess_exec(
        sys.executable, "-c", STORE_AND_CRASH, *arguments, cwd=ROOT
    )
    assert await crashing.wait() == -signal.SIGKILL
    cluster.start("worker", "worker")
    await effects.pid_of("once")
    async with cluster.runtime() as runtime:
        assert (await (await runtime.turn("stored")).result()).output == "End"
    assert effects.words == ["once"]


async def offer_again(temporal, workflow):
    """Return once Temporal has given up on a turn's first worker, and another attempt is taken.

    Missed heartbeats usually see to that. But one can reach a restarted server before its timer has
    fired, and then the attempt is failed from here.
    """
    client = await Client.connect(temporal.address)

    async def offered_again():
        described = await client.get_workflow_handle(workflow).describe()
        (attending,) = described.raw_description.pending_activities
        if attending.attempt == 1:
            first = client.get_async_activity_handle(
                workflow_id=workflow, run_id=described.run_id, activity_id=attending.activity_id
            )
            with contextlib.suppress(RPCError):  # The timer has fired meanwhile.
                await first.fail(TimeoutError())
        taken = attending.state == PendingActivityState.PENDING_ACTIVITY_STATE_STARTED
        return attending.attempt >= (2 if taken else 3)

    await until(offered_again)


async def test_a_temporal_restart_interrupts_nothing(tmp_path, database_url, effects):
    with TemporalServer() as temporal, Cluster(tmp_path, database_url, temporal) as cluster:
        one, other, *_ = cluster.start("serve", "serve", "worker", "worker")
        kept = await one.start(*three_steps(effects))
        stopped = await one.start(effects.call("held", "doomed"))
        await effects.pid_of("during"), await effects.pid_of("doomed")

        temporal.stop()
        receipt = await other.post(f"/v1/cancel/{stopped}")
        assert receipt["confirmed"] and "doomed-stopped" in effects.words
        waiting = await one.start(effects.call("effect", "meanwhile"), "Late")
        # An outage longer than a heartbeat's timeout, which the node has noticed.
        await until(lambda: "wait to be sent" in one.log)
        assert (await other.get(f"/v1/turns/{waiting}"))["status"] == "queued"
        temporal.start()

        assert (await other.ended(waiting))["output"] == "Late"

        await offer_again(temporal, await workflow_id(database_url, kept))
        effects.release("during")
        assert outcomes(await other.ended(kept)) == ["completed"] * 3
        assert await resumes(one, kept) == 0
        assert len(effects.words) == len(set(effects.words)) == 6
        await check_every_turn(database_url)


async def test_a_postgresql_restart_loses_nothing(tmp_path, temporal, effects):
    with (
        Postgres(fsync=False) as postgres,
        Cluster(tmp_path, postgres.new_database(), temporal) as cluster,
    ):
        one, other, *_ = cluster.start("serve", "serve", "worker", "worker")
        id = await one.start(*three_steps(effects))
        following = asyncio.create_task(other.ended(id))
        await effects.pid_of("during")

        postgres.stop(crash=True)
        effects.release("during")  # Its result has nowhere to go yet.
        await asyncio.to_thread(postgres.start)

        assert outcomes(await following) == ["completed"] * 3
        assert effects.words == ["before", "during", "after"]

        # An outage longer than the lease: the worker stops its own work, and the turn resumes.
        id = await one.start(*three_steps(effects, "long-"))
        await effects.pid_of("long-during")
        postgres.stop(crash=True)
        await effects.pid_of("long-during-stopped")
        await asyncio.to_thread(postgres.start)

        await effects.pid_of("long-after")
        turn = await other.ended(id)
        assert turn["output"] == "End" and outcomes(turn)[1] in ("cancelled", "unknown")
        assert len(effects.words) == len(set(effects.words)) == 7
        await check_every_turn(cluster.journal)
