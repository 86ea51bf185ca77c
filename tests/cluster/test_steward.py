"""Exactly one steward in a cluster: who gets it, and how it moves."""

import asyncio
import json
import signal
from pathlib import Path

import psycopg
import pytest

from pullcord import Agent, Runtime, steward
from pullcord.core.errors import Conflict
from pullcord.steward import LocalModel, steward_agent
from pullcord.testing import Call, ScriptedModel
from tests.cli.support import alive
from tests.steward.cluster import Cluster, held, host_of
from tests.steward.support import status_when, until

pytestmark = pytest.mark.cluster
SHORT_LEASE_S = 3
GUEST = Agent(LocalModel([]))


@pytest.fixture
def cluster(tmp_path, database_url):
    cluster = Cluster(tmp_path, database_url)
    yield cluster
    cluster.close()


@pytest.fixture
async def runtime(database_url):
    async with Runtime(database_url) as runtime:
        yield runtime


async def joined(runtime, count):
    return await status_when(runtime, lambda status: len(status.nodes) == count)


async def test_of_nodes_that_start_together_one_that_can_serve_it_does(cluster, runtime):
    cluster.start("small", memory=1)
    for host in ("a", "b", "c"):
        cluster.start(host)
    status = await held(runtime, among=["small", "a", "b", "c"])
    holder, nodes = host_of(status.owner), {host_of(node.owner): node for node in status.nodes}
    assert [host for host, node in nodes.items() if node.holds] == [holder]
    assert (nodes["a"].engines, nodes["a"].memory_gb) == (("command",), 8)
    assert (nodes["a"].can_serve, nodes["small"].can_serve) == (("m",), ())
    assert "needs 4 GB" in nodes["small"].skipped["m"]

    exit_status, shown = await cluster.run("desk", "steward", "status")
    assert exit_status == 0 and f"node {status.owner}: holds it; command; 8 GB" in shown
    assert f"node {nodes['small'].owner}: can serve nothing; command; 1 GB" in shown
    assert cluster.starts() == {holder: [status.placed.pid]} and holder != "small"


async def test_runtimes_that_bid_in_the_same_instant_start_one_engine(cluster):
    runtimes = [Runtime(cluster.url) for _ in range(6)]
    model = LocalModel([cluster.engines.candidate("a")])
    try:
        await asyncio.gather(*(each.work() for each in runtimes))
        answers = await asyncio.gather(*(Agent(model).run("Hi", runtime=each) for each in runtimes))
        assert [each.output for each in answers] == ["a"] * 6
        assert len(cluster.engines.seen("a", "start")) == 1
    finally:
        await asyncio.gather(*(each.close() for each in runtimes))


async def test_an_offer_waits_to_be_needed_and_the_best_one_wins(cluster, runtime):
    needs = {"large": 16, "little": 4}
    for host, memory in [("a", 8), ("big", 32), ("c", 8)]:
        cluster.start(host, "offer", memory=memory, needs=needs)
    status = await joined(runtime, 3)
    assert (status.state, status.detail) == ("disabled", "no node has needed it yet")
    assert cluster.starts() == {} and cluster.log("a") == ""
    assert (await GUEST.run("Hi", runtime=runtime)).output == "big"
    assert (await held(runtime)).placed.candidate == "large"
    await until(lambda: "skips large" in cluster.log("a"))


async def test_a_node_that_cannot_serve_never_takes_it(cluster, runtime):
    cluster.start("small", memory=1)
    await joined(runtime, 1)
    result = await (await runtime.start(GUEST, "Hi")).result()
    status = await steward.status(runtime)
    assert (status.state, status.owner, cluster.starts()) == ("unplaceable", None, {})
    assert result.status == "failed" and "On small:" in result.error.message
    assert "needs 4 GB" in result.error.message


async def test_a_holder_that_turns_out_unable_gives_way(cluster, runtime):
    cluster.engines.set("a", "mute")
    cluster.start("a")
    await until(cluster.starts)
    cluster.start("b")
    assert host_of((await joined(runtime, 2)).owner) == "a"
    cluster.engines.set("a", "crash")
    await steward.restart(runtime)
    status = await held(runtime, "b", among=["a"])
    assert "out of memory" in status.setbacks[-1].log
    assert not any(map(alive, cluster.starts()["a"]))


async def test_it_moves_when_its_node_is_killed_and_the_turn_goes_on(cluster, runtime):
    holder = cluster.start("a", lease=SHORT_LEASE_S)
    before = await held(runtime, "a")
    cluster.start("b")
    await joined(runtime, 2)
    cluster.engines.set("a", "drip")
    turn = await runtime.start(GUEST, "Hi")
    await until(lambda: cluster.engines.seen("a", "turn"))
    holder.kill()
    assert (await turn.result()).output == "b"
    status = await held(runtime, "b")
    assert status.setbacks[-1].reason == f"its node {before.owner} died or stopped answering"
    assert "a" not in {host_of(node.owner) for node in status.nodes}
    assert not alive(before.placed.pid)
    # Its pid means nothing on another machine, which therefore leaves its files alone.
    assert Path(before.placed.key_file).exists()


@pytest.mark.parametrize("how", [signal.SIGSTOP, signal.SIGUSR1], ids=["process", "event loop"])
async def test_a_frozen_holder_is_replaced_and_ends_its_engine_when_it_thaws(cluster, runtime, how):
    holder = cluster.start("a", lease=SHORT_LEASE_S)
    old = (await held(runtime, "a")).placed.pid
    cluster.start("b")
    await joined(runtime, 2)
    (blocked := cluster.folder / "a" / "blocked").touch()
    holder.send_signal(how)
    assert (await GUEST.run("Hi", runtime=runtime)).output == "b"
    assert alive(old)
    blocked.unlink()
    holder.send_signal(signal.SIGCONT)
    await until(lambda: not alive(old))
    status = await held(runtime, "b", among=["a"])
    assert [host_of(node.owner) for node in status.nodes if node.holds] == ["b"]
    assert cluster.starts()["a"] == [old] and not cluster.engines.seen("a", "turn")


async def test_a_holder_that_is_cut_off_ends_its_engine_by_itself(cluster, runtime):
    def admit(permission):
        with psycopg.connect(cluster.url, autocommit=True) as db:
            db.execute(f"ALTER ROLE cut {permission}")
            db.execute("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename='cut'")

    with psycopg.connect(cluster.url, autocommit=True) as db:
        db.execute("CREATE ROLE cut SUPERUSER LOGIN")
    cluster.start("a", lease=SHORT_LEASE_S, url=cluster.url.replace("pullcord@", "cut@"))
    old = (await held(runtime, "a")).placed.pid
    admit("LOGIN")  # A mere loss of its connections interrupts nothing.
    assert (await GUEST.run("Hi", runtime=runtime)).output == "a"
    assert cluster.starts() == {"a": [old]}

    admit("NOLOGIN")
    await until(lambda: not alive(old))
    admit("LOGIN")
    await held(runtime, "a", other_than=old)


async def test_orders_go_through_any_node_and_outlive_the_holder(cluster, runtime):
    needs = {"x": 4, "y": 4}
    first = cluster.start("a", needs=needs)
    await held(runtime, "a", candidate="x")
    assert (await cluster.run("desk", "steward", "prefer", "y"))[0] == 0
    pid = (await held(runtime, "a", candidate="y")).placed.pid
    await steward.restart(runtime)
    pid = (await held(runtime, "a", other_than=pid)).placed.pid

    second = cluster.start("b", needs=needs)
    await joined(runtime, 2)
    first.stdin.close()
    assert (await held(runtime, "b")).placed.candidate == "y"
    assert not alive(pid) and len(cluster.starts()["b"]) == 1

    await steward.set_preferences(runtime, [])
    await status_when(runtime, lambda status: status.state == "disabled" and not status.owner)
    cluster.configure("b", {"z": 4})
    await held(runtime, "b", candidate="z")

    await steward.set_preferences(runtime, [])
    second.stdin.close()
    assert (await joined(runtime, 0)).state == "disabled"
    with pytest.raises(Conflict):
        await steward.restart(runtime)
    cluster.start("c", needs=needs)
    await held(runtime, "c", candidate="x")


async def test_the_doctor_and_the_stewards_evidence(cluster, runtime):
    cluster.start("a")
    owner = (await held(runtime, "a")).owner
    secret = cluster.url.replace("pullcord@", "pullcord:hunter2@")
    exit_status, shown = await cluster.run("desk", "doctor", "--json", url=secret)
    said = [f"{each['level']} {each['message']}" for each in json.loads(shown)["findings"]]
    assert exit_status == 0 and "hunter2" not in shown
    assert said[0].startswith(f"ok {cluster.url} answers")
    assert {f"ok local is ready in {owner}", "warning no other node could take local over"} < {
        *said
    }
    exit_status, shown = await cluster.run("desk", "doctor", url=f"{secret}_missing")
    assert exit_status == 1 and "does not exist" in shown and "hunter2" not in shown

    cluster.engines.set("a", "blab")
    failed = await runtime.start(GUEST, "Hi")
    await failed.result()
    expected = {
        "running_work": "Nothing else",
        "slots": "No other call",
        "recent_failures": f"{failed.id} failed",
        "provider_state": "1 of 1 recent requests failed",
        "placement": f"node {owner}: holds it",
        "doctor": f"{cluster.url} answers",
    }
    calls = [*map(Call, expected), Call("turn_history", {"turn_id": failed.id})]
    with ScriptedModel([calls, "Done."]) as scripted:
        result = await steward_agent(runtime, scripted.model).run("Well?", runtime=runtime)
    for call, text in zip(result.calls, [*expected.values(), "turn_ended"], strict=True):
        assert text in call.text
