"""`make bench-cluster`: real PostgreSQL and Temporal, with every process on this machine."""

import asyncio
import json
import os
import statistics
import time

import aiohttp
import psutil
import psycopg

from benchmarks.harness import heading, row, scratch_folder
from benchmarks.model_server import model_server
from pullcord import Agent, Budget
from pullcord.events import ModelRequested
from tests.cluster.nodes import Cluster, until
from tests.cluster.postgres import Postgres
from tests.cluster.temporal import TemporalServer

ROUNDS = 41
TURNS, AT_ONCE = 200, 16
FEW_STEPS, MANY_STEPS, SIZED_TURNS = 1, 101, 10
AGENT = Agent("compatible:on-the-workers")
_SIZES = """
    SELECT (SELECT count(*) FROM pullcord.events),
           (SELECT sum(n_tup_upd) FROM pg_stat_user_tables),
           pg_snapshot_xmax(pg_current_snapshot())::text::bigint,
           (SELECT coalesce(sum(pg_column_size(e)), 0) FROM pullcord.events e),
           pg_current_wal_insert_lsn() - '0/0'"""
_SIZE_NAMES = [
    ("event rows", ""),
    ("rows updated", ""),
    ("write transactions", ""),
    ("event rows' bytes, without the index", "B"),
    ("write-ahead log", "B"),
]


async def main():
    with (
        Postgres() as postgres,
        TemporalServer() as temporal,
        model_server() as model,
        scratch_folder() as folder,
    ):
        # The steward's reports would be counted as the turns' writes.
        (folder / "pullcord.toml").write_text("steward.enabled = false")
        os.environ["PULLCORD_CONFIG"] = str(folder / "pullcord.toml")

        def cluster():
            agents = "benchmarks.cluster_agent:agent"
            return Cluster(folder, postgres.new_database(), temporal, agents=agents, model=model)

        with cluster() as nodes:
            await stopping(nodes)
        heading(f"Turns of one tool call, {AT_ONCE} at once ({TURNS} turns)")
        for workers in (1, 2):
            with cluster() as nodes:
                await throughput(nodes, workers, postgres, temporal)
        await sizes(cluster)


async def stopping(cluster):
    api, *_ = cluster.start("serve", "worker", "worker")
    async with cluster.runtime() as runtime, aiohttp.ClientSession() as http:

        async def from_python(id):
            return (await runtime.cancel(id)).confirmed

        async def over_http(id):
            async with http.post(f"{api.url}/v1/cancel/{id}") as response:
                return (await response.json())["confirmed"]

        async def once(cancel):
            notes = cluster.folder / f"notes-{time.monotonic_ns()}"
            notes.touch()
            turn = await runtime.start(AGENT, f"call waiting {json.dumps({'path': str(notes)})}")
            await until(notes.read_text)
            began = time.monotonic()
            assert await cancel(turn.id)
            confirmed_at = time.monotonic()
            return float(notes.read_text().split()[1]) - began, confirmed_at - began

        async def first_request():
            began = time.time()
            turn = await runtime.start(AGENT, "steps 0")
            events = [event async for event in turn.events()]
            return [next(e.at for e in events if isinstance(e, ModelRequested)) - began]

        heading(f"Cancel to work ended, an async tool on another node (median of {ROUNDS})")
        for name, cancel in [("Runtime.cancel", from_python), ("POST /v1/cancel", over_http)]:
            ended_ms, receipt_ms = await _medians_ms(lambda cancel=cancel: once(cancel))
            row(name, ended_ms, "ms", 25, f"receipt after {receipt_ms:.2f} ms")
        heading(f"Dispatch (median of {ROUNDS})")
        row("start to the first model request", (await _medians_ms(first_request))[0], "ms")


async def throughput(cluster, workers, postgres, temporal):
    pids = [node.pid for node in cluster.start(*["worker"] * workers)]
    parts = {"workers": pids, "Temporal": [temporal.pid], "PostgreSQL": [postgres._process.pid]}
    async with cluster.runtime() as runtime:
        await _run_turns(runtime, AT_ONCE * 2, steps=1)
        before = {name: _cpu_s(each) for name, each in parts.items()}
        began, own_s = time.monotonic(), time.process_time()
        await _run_turns(runtime, TURNS, steps=1)
        rate = TURNS / (time.monotonic() - began)
        spent = {name: _cpu_s(each) - before[name] for name, each in parts.items()}
        spent["caller"] = time.process_time() - own_s
    note = ", ".join(f"{name} {cpu_s / TURNS * 1000:.1f}" for name, cpu_s in spent.items())
    row(f"{workers} worker{'s' * (workers > 1)}", rate, "/s", note=f"CPU ms a turn: {note}")


async def sizes(new_cluster):
    async def per_turn(steps):
        with new_cluster() as cluster, psycopg.connect(cluster.journal, autocommit=True) as db:
            (worker,) = cluster.start("worker")
            before = db.execute(_SIZES).fetchone()
            async with cluster.runtime() as runtime:
                # One at a time, so that no two turns share a commit.
                await _run_turns(runtime, SIZED_TURNS, steps=steps, at_once=1)
            worker.process.terminate()
            # A backend has reported its counts by the time that it has gone.
            others = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()"
            await until(lambda: db.execute(others).fetchone()[0] == 1)
            after = db.execute(_SIZES).fetchone()
        return [float(b - a) / SIZED_TURNS for a, b in zip(before, after, strict=True)]

    few, many = await per_turn(FEW_STEPS), await per_turn(MANY_STEPS)
    heading("PostgreSQL, for each step (a model call and a tool call, with short texts)")
    for (name, unit), short, long in zip(_SIZE_NAMES, few, many, strict=True):
        each = (long - short) / (MANY_STEPS - FEW_STEPS)
        row(name, each, unit, note=f"a whole turn of one tool call: {short:.0f}")


async def _run_turns(runtime, count, *, steps, at_once=AT_ONCE):
    left = iter(range(count))

    async def client():
        for _ in left:
            result = await AGENT.run(f"steps {steps}", runtime=runtime, budget=Budget(steps=1000))
            assert [call.outcome for call in result.calls] == ["completed"] * steps

    await asyncio.gather(*(client() for _ in range(at_once)))


async def _medians_ms(once):
    rounds = [await once() for _ in range(ROUNDS + 2)]
    return [statistics.median(column) * 1000 for column in zip(*rounds[2:], strict=True)]


def _cpu_s(pids):
    """With their children's, living and dead."""
    roots = [psutil.Process(pid) for pid in pids]
    family = [each for root in roots for each in (root, *root.children())]
    return sum(sum(process.cpu_times()[:4]) for process in family)


if __name__ == "__main__":
    asyncio.run(main())
