import asyncio

import pytest

from pullcord import Runtime
from pullcord.runtime.api.runtime import lifecycle_of
from pullcord.testing import Call, ScriptedModel
from pullcord.tools.mcp import session
from pullcord.tools.mcp.transports import stdio, web
from tests.tools.mcp.plain_server import NEW, OLD, text
from tests.tools.mcp.support import AMPLE_S, EVERY_WAY, agent_for, alive, call, entered, run, until


def cancelled_ids(server, transport, revision):
    """The requests that were cancelled in the way that this revision and transport require."""
    if (transport, revision) == ("http", NEW):
        assert server.got("notifications/cancelled") == []
        return sorted(message["id"] for message in server.got("disconnected"))
    return sorted(m["params"]["requestId"] for m in server.got("notifications/cancelled"))


@pytest.mark.parametrize(("transport", "revision"), EVERY_WAY)
async def test_fifty_cancels_on_one_connection(runtime, peer, transport, revision):
    server = peer(transport, revision, mute_after=AMPLE_S)
    async with entered(
        runtime, server.source, *(Call("hang", {"n": n}) for n in range(50))
    ) as turn:
        assert set(turn.progress) == {"entered (1/2)"}
        receipt = await turn.cancel()
    assert not receipt.confirmed
    assert [work.outcome for work in receipt.work if work.kind == "tool"] == ["unknown"] * 50
    sent = sorted(message["id"] for message in server.got("tools/call"))
    await until(lambda: cancelled_ids(server, transport, revision) == sent)
    assert (await call(runtime, server.source, "echo")).outcome == "completed"
    assert server.calls() == ["hang"] * 50 + ["echo"]
    assert len(server.got("tools/list")) == 2, "one listing of two pages, so one connection"


@pytest.mark.parametrize(("transport", "revision"), EVERY_WAY)
async def test_a_timeout_sends_the_cancel_and_is_unknown(runtime, peer, transport, revision):
    server = peer(transport, revision, timeout=0.3)
    while (made := await call(runtime, server.source, "hang")).outcome == "not_started":
        pass  # On a loaded machine the time can run out before the call is sent.
    assert made.outcome == "unknown" and "timed out" in made.text
    await until(lambda: cancelled_ids(server, transport, revision))


@pytest.mark.parametrize("revision", [OLD, NEW])
async def test_a_server_that_goes_mute_after_a_cancel_is_restarted(runtime, peer, revision):
    server = peer("stdio", revision, mute_after=0.2)
    async with entered(runtime, server.source, Call("doom")) as turn:
        await turn.cancel()
    assert (await call(runtime, server.source, "echo")).outcome == "completed"
    first, second = server.pids()
    assert not alive(first) and alive(second)
    assert [(m["pid"], m["params"]["name"]) for m in server.got("tools/call")] == [
        (first, "doom"),
        (second, "echo"),
    ]


async def test_a_call_that_keeps_a_server_busy_outlives_its_restart(runtime, peer, tmp_path):
    server, done = peer(mute_after=0.1), tmp_path / "done"
    async with (
        entered(runtime, server.source, Call("hang")) as stopped,
        entered(runtime, server.source, Call("busy", {"until": str(done)})) as spared,
    ):
        await stopped.cancel()
        assert (await call(runtime, server.source, "echo")).outcome == "completed"
        old, _ = server.pids()
        done.touch()
        assert (await spared.result()).calls[0].outcome == "completed"
    await until(lambda: not alive(old))
    assert server.calls() == ["hang", "busy", "echo"]


async def test_a_call_that_was_never_sent_is_not_started(runtime, peer):
    server = peer(mute_after=AMPLE_S, exit_timeout=0.1)
    async with entered(runtime, server.source, Call("doom")) as turn:
        await turn.cancel()
    # This call waits to hear whether the server still answers.
    with ScriptedModel([Call("echo")]) as scripted:
        turn = await runtime.start(agent_for(scripted, server.source), "Go.")
        await until(lambda: [j for j in lifecycle_of(runtime).turns.jobs if j.order.name == "echo"])
        receipt = await turn.cancel()
    assert receipt.confirmed and receipt.work[-1].outcome == "not_started"
    assert server.calls() == ["doom"]


async def test_a_stop_does_not_wait_for_a_cancel_that_cannot_be_written(runtime, peer, monkeypatch):
    monkeypatch.setattr("mcp.shared.jsonrpc_dispatcher._ABANDON_WRITE_TIMEOUT", 10 * AMPLE_S)
    server = peer("http", OLD, grace=0.05, mute_after=0.1)
    server.http.stalls_on_cancel = True
    async with entered(runtime, server.source, Call("hang"), Call("hang", {"n": 2})) as turn:
        receipt = await turn.cancel()
    assert receipt.status == "cancelled"
    assert [work.outcome for work in receipt.work if work.kind == "tool"] == ["unknown"] * 2
    assert (await call(runtime, server.source, "echo")).outcome == "completed"
    assert len(server.got("initialize")) == 2


async def test_a_dead_server_fails_its_calls_and_is_restarted(runtime, peer):
    server = peer()
    async with entered(runtime, server.source, Call("hang")) as bystander:
        [running] = [work for work in await runtime.work() if work.name == "hang"]
        assert [int(process.id) for process in running.children] == server.pids()
        died, after = await run(runtime, server.source, Call("die"), Call("echo"))
        [lost] = (await bystander.result()).calls
    assert (died.outcome, lost.outcome, after.outcome) == ("failed", "failed", "completed")
    assert "exit code 7" in lost.text and "may have had effects" in lost.text
    assert server.calls() == ["hang", "die", "echo"]
    assert not alive(next(message["child"] for message in server.got() if "child" in message))


async def test_restarts_are_capped(runtime, peer, monkeypatch):
    monkeypatch.setattr(session, "MAX_RESTARTS", 2)
    server = peer()
    calls = await run(runtime, server.source, *(Call("die", {"n": n}) for n in range(4)))
    assert [each.outcome for each in calls] == ["failed"] * 3 + ["not_started"]
    assert "restarted 2 times" in calls[-1].text and "exit code 7" in calls[-1].text
    monkeypatch.setattr(session, "RESTART_WINDOW_S", 0)
    assert (await call(runtime, server.source, "echo")).outcome == "completed"


async def test_a_flood_ends_the_server(runtime, peer, monkeypatch):
    monkeypatch.setattr(stdio, "MAX_UNREAD_BYTES", 1 << 20)
    flood, after = await run(runtime, peer().source, Call("flood"), Call("echo"))
    assert (flood.outcome, after.outcome) == ("failed", "completed")
    assert "over 1 MiB" in flood.text


@pytest.mark.parametrize("revision", [OLD, NEW])
async def test_http_failures_claim_only_what_they_prove(runtime, peer, revision):
    server = peer("http", revision)
    assert (await call(runtime, server.source, "die")).outcome == "unknown"
    assert (await call(runtime, server.source, "echo")).outcome == "completed"
    for status, outcome in [(429, "not_started"), (504, "unknown")]:
        server.http.status = status
        made = await call(runtime, server.source, "echo")
        assert made.outcome == outcome and str(status) in made.text
    await asyncio.to_thread(server.http.close)
    assert (await call(runtime, server.source, "echo")).outcome == "not_started"
    assert server.calls() == ["die", "echo"]


async def test_a_refused_reply_to_a_ping_says_nothing_of_the_call(runtime, peer, monkeypatch):
    server, note_status = peer("http", OLD), web._note_status

    async def noting(response):
        await note_status(response)
        if response.status_code == 429:
            server.http.noted.set()

    monkeypatch.setattr(web, "_note_status", noting)
    made = await call(runtime, server.source, "die", after_a_ping=True)
    assert server.http.noted.is_set() and server.calls() == ["die"]
    assert made.outcome == "unknown"


async def test_a_gateways_own_error_is_not_the_servers_answer(runtime, peer):
    server = peer("http", OLD)
    await run(runtime, server.source)
    for status, outcome in [(400, "failed"), (504, "unknown")]:
        server.http.json_reply = status, {"error": {"code": -32603, "message": "No luck."}}
        assert (await call(runtime, server.source, "echo")).outcome == outcome


@pytest.mark.parametrize("gzipped", [False, True])
async def test_a_json_reply_has_a_bound(runtime, peer, monkeypatch, gzipped):
    monkeypatch.setattr(web, "MAX_EVENT_BYTES", 10_000)
    server = peer("http", OLD)
    await run(runtime, server.source)
    server.http.gzips = gzipped
    for size, outcome in [(9_000, "completed"), (11_000, "unknown")]:
        server.http.json_reply = 200, {"result": text("x" * size)}
        assert (await call(runtime, server.source, "echo")).outcome == outcome


async def test_a_forgotten_session_is_replaced_and_nothing_is_replayed(runtime, peer):
    server = peer("http", OLD)
    await run(runtime, server.source)
    server.http.session = "second"
    calls = await run(runtime, server.source, Call("fail"), Call("echo"))
    assert [each.outcome for each in calls] == ["not_started", "completed"]
    assert server.calls() == ["echo"]


async def test_closing_the_runtime_sends_the_cancel_first(peer):
    server = peer()
    async with Runtime() as runtime, entered(runtime, server.source, Call("hang")):
        assert await runtime.close() == []
    methods = [message["method"] for message in server.got()]
    assert methods.index("notifications/cancelled") < methods.index("end of input")
