"""Shutdowns, crashes, and the next server on the same journal."""

import asyncio
import signal

import pytest

from pullcord import Runtime
from pullcord.runtime.lifecycle import resumer
from pullcord.server import create_app
from pullcord.server.protocols.openai.answer import WITHDRAWN
from pullcord.testing import Call, Hold
from tests.server.served_agents import make
from tests.server.support import (
    Gate,
    Process,
    Sleeper,
    ended,
    frames,
    get,
    hosted,
    outcomes,
    read_until,
    start,
    turn_when,
    until,
)

pytestmark = pytest.mark.slow


def deltas(events):
    return "".join(event.get("delta", "") for event in events)


async def test_sigterm_drains_then_stops_and_the_next_server_resumes(tmp_path, stage, serve):
    quick, stuck = Gate(tmp_path / "quick"), Gate(tmp_path / "stuck")
    sleeper = Sleeper(tmp_path / "pid")
    stage.play(quick.call, stuck.call, sleeper.call)
    body = {"agent": "helper", "prompt": "Go"}
    with Process(tmp_path, stage, "--drain", "10m") as old:
        async with old.http() as http:
            finishing = asyncio.create_task(http.post("/v1/turns", json=body))
            await quick.entered()
            lingering = asyncio.create_task(http.post("/v1/turns", json=body | {"stream": True}))
            await stuck.entered()
            background = await start(http)
            process = await sleeper.process()
            following = await http.send(
                http.build_request("GET", f"/v1/turns/{background}/events"), stream=True
            )
            old.child.send_signal(signal.SIGTERM)

            async def draining():
                return (await http.get("/health")).status_code == 503

            await until(draining)
            refused = await http.post("/v1/turns", json=body)
            assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
            quick.open()
            assert (await finishing).json()["status"] == "completed" and process.is_running()
            old.child.send_signal(signal.SIGTERM)
            last = [event async for event in frames(await lingering)][-1]
            assert (last["status"], last["reason"]) == ("cancelled", "shutdown")
            assert [event async for event in frames(following)][-1]["error"]["code"] == "orphaned"
        assert await old.exited() == 0 and not process.is_running()
        assert "Traceback" not in old.log.read_text()
    async with (await serve()).http() as http:
        turn = await ended(http, background)
    assert (turn["status"], outcomes(turn), turn["receipt"]) == ("completed", ["cancelled"], None)
    assert "service restarted" in stage.said()[-1][1]


async def test_after_a_crash_background_turns_resume_and_foreground_ones_end(
    tmp_path, stage, serve, gate
):
    noting = Call("note", {"path": str(tmp_path / "f")})
    stage.play(gate.call, ["Kept.", noting], ["Lost dra", Hold()], "New text.")
    body = {"model": "helper", "input": "Go", "stream": True}
    with Process(tmp_path, stage) as old:
        async with old.http() as http, http.stream("POST", "/v1/responses", json=body) as first:
            await gate.entered()
            body |= {"background": True, "instructions": "Rhyme."}
            async with http.stream("POST", "/v1/responses", json=body) as second:
                seen = await read_until(frames(second), lambda seen: "Lost" in deltas(seen))
            old.child.kill()
            await old.exited()
    async with (await serve()).http() as http:
        lost = await get(http, f"/v1/turns/{first.headers['x-pullcord-turn']}")
        assert (lost["status"], outcomes(lost)) == ("cancelled", ["unknown"])
        assert not lost["receipt"]["confirmed"]

        async def resumed_after(event):
            query = {"stream": True, "starting_after": event["sequence_number"]}
            reply = await http.get(f"/v1/responses/{seen[0]['response']['id']}", params=query)
            return [event async for event in frames(reply)]

        rest = await resumed_after(seen[-1])
        assert deltas(seen + rest) == f"Kept.\n\nLost dra{WITHDRAWN}\n\nNew text."
        assert deltas(await resumed_after(seen[4])) == "\n\nNew text."
        assert deltas(await resumed_after(rest[0])) == "\n\nNew text."
    assert rest[-1]["response"]["output"][0]["content"][0]["text"] == "Kept.\n\nNew text."
    assert stage.said()[0] == ("system", "Be brief.\n\nRhyme.")
    assert (gate.runs, (tmp_path / "f").read_text()) == (1, "ran\n")


async def test_a_running_replica_takes_over_what_another_leaves(
    tmp_path, stage, serve, monkeypatch
):
    monkeypatch.setattr(resumer, "ORPHANS_EVERY_S", 0.02)
    stage.play(Call("gated", {"path": str(tmp_path / "f")}), ["Half", Hold()], Hold())
    async with (await serve()).http() as http, Runtime() as other:
        app = create_app(make(stage.model), runtime=other, drain=0.05)
        async with hosted(app) as old, old.http() as leaving:
            waiting = await start(leaving, conversation="c")
            before = await turn_when(http, waiting, lambda turn: turn["approvals"])
            queued = await start(leaving, conversation="c", if_busy="queue")
            writing = await start(leaving)
            async with leaving.stream("GET", f"/v1/turns/{writing}/events") as reply:
                await read_until(frames(reply), lambda seen: seen[-1]["event"] == "text_delta")
        await stage.disconnected(1)
        await stage.arrived(2)
        assert ("assistant", "Half") in [(role, text[:4]) for role, text in stage.said(2)]
        assert (await http.post(f"/v1/cancel/{writing}")).json()["confirmed"]
        assert (await get(http, "/v1/approvals"))["data"] == before["approvals"]
        await http.post(f"/v1/approvals/{waiting}.1/approve")
        assert (await ended(http, queued))["status"] == "completed"
        assert outcomes(await ended(http, waiting)) == ["completed"]


async def test_deploys_do_not_count_as_crashes(stage, runtime):
    stage.play(*[Hold()] * 8)
    for deploy in range(8):
        app = create_app(make(stage.model), runtime=runtime, drain=0)
        async with app:
            if deploy == 0:
                async with hosted(app) as server, server.http() as http:
                    id = await start(http)
                    await stage.arrived(0)
            await stage.arrived(deploy)
    receipt = await runtime.cancel(id)
    assert (receipt.status, receipt.confirmed) == ("cancelled", True)
