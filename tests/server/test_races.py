"""Stops, retries and shutdowns that arrive at an awkward moment."""

import asyncio
import threading

import pytest

from pullcord import Agent
from pullcord.runtime.lifecycle import resumer
from pullcord.server import create_app
from pullcord.testing import Call, Hold
from tests.server.served_agents import make
from tests.server.support import WAIT_S, Gate, ended, hosted, make_key, outcomes, start, until

RETRY = {"x-stainless-retry-count": "1"}


async def test_a_shutdown_does_not_wait_for_the_step_of_a_gently_stopped_turn(stage, runtime, gate):
    stage.play(gate.call)
    app = create_app(make(stage.model), runtime=runtime, drain=0)
    rescue = asyncio.get_running_loop().call_later(WAIT_S / 4, gate.open)
    async with hosted(app) as server, server.http() as http:
        id = await start(http)
        await gate.entered()
        reply = await http.post(f"/v1/cancel/{id}", json={"after_step": True, "timeout": 0})
        assert reply.json()["status"] == "stopping"
    rescue.cancel()
    result = await (await runtime.turn(id)).result()
    assert (result.status, result.receipt.reason) == ("cancelled", "user")
    assert [call.outcome for call in result.calls] == ["cancelled"]


async def test_an_operators_remembered_cancel_stops_anothers_running_turn(
    serve, runtime, stage, gate
):
    stage.play(gate.call)
    server = await serve()
    keys = await make_key(runtime, "ann"), await make_key(runtime, "ops", operator=True)
    async with server.http(keys[0]) as ann, server.http(keys[1]) as operator:
        id = await start(ann)
        await gate.entered()
        receipt = (await operator.post(f"/v1/cancel/{id}", json={"remember": 60})).json()
    assert (receipt["confirmed"], outcomes(receipt)) == (True, ["cancelled"])


async def test_an_old_refusal_does_not_let_a_later_retry_run_twice(http, stage, gate, tmp_path):
    noting = Call("note", {"path": str(tmp_path / "f")})
    stage.play(gate.call, "First.", noting, "Second.", noting)
    previous = await start(http)
    await gate.entered()
    body = {"model": "helper", "input": "Once", "previous_response_id": previous}
    assert (await http.post("/v1/responses", json=body)).status_code == 409
    gate.open()
    await ended(http, previous)
    assert (await http.post("/v1/responses", json=body)).status_code == 200
    retry = await http.post("/v1/responses", json=body, headers=RETRY)
    assert (tmp_path / "f").read_text() == "ran\n"
    assert retry.json()["error"]["code"] == "already_started"


async def test_a_retry_does_not_overtake_a_background_turn_that_is_still_opening(
    serve, stage, gate
):
    opening, go_on = asyncio.Event(), asyncio.Event()

    async def deps(principal):
        if not opening.is_set():
            opening.set()
            await go_on.wait()

    stage.play(gate.call, gate.call)
    body = {"model": "helper", "input": "Once", "background": True}
    async with (await serve(deps=deps)).http() as http:
        first = asyncio.create_task(http.post("/v1/responses", json=body))
        await opening.wait()
        retry = asyncio.create_task(http.post("/v1/responses", json=body, headers=RETRY))
        # A request that was sent later runs its course, so the retry has had its chance.
        await http.post("/v1/responses", json=body | {"input": "Other"})
        await gate.entered()
        go_on.set()
        first, retry = await first, await retry
    assert (first.status_code, retry.status_code) == (200, 409)
    assert retry.headers["x-pullcord-turn"] == first.json()["id"]


@pytest.mark.parametrize(("tool", "warned"), [("wait_for", False), ("stubborn", True)])
async def test_a_cancelled_completion_says_if_its_work_runs_on(http, stage, tmp_path, tool, warned):
    gate = Gate(tmp_path / "gate", tool)
    stage.play(gate.call)
    body = {"model": "helper", "messages": [{"role": "user", "content": "Go"}]}
    asking = asyncio.create_task(http.post("/v1/chat/completions", json=body))
    await gate.entered()
    id = (await http.get("/v1/turns")).json()["data"][0]["id"]
    await http.post(f"/v1/cancel/{id}")
    error = (await asking).json()["error"]
    gate.open()
    assert (error["code"], "Not all of its work" in error["message"]) == ("cancelled", warned)


@pytest.mark.parametrize("status", ["completed", "cancelled"])
async def test_a_suspended_turn_is_let_go_once_its_abandoned_call_ends(
    serve, stage, runtime, tmp_path, monkeypatch, status
):
    monkeypatch.setattr(resumer, "ORPHANS_EVERY_S", 0.02)
    gate = Gate(tmp_path / "gate", "stubborn")
    stage.play(gate.call)
    app = create_app(make(stage.model), runtime=runtime, drain=0)
    async with hosted(app) as old, old.http() as http:
        id = await start(http)
        await gate.entered()
    if status == "cancelled":
        assert not (await runtime.cancel(id, timeout=0)).confirmed
    gate.open()
    async with (await serve()).http() as http:
        turn = await ended(http, id)
    assert (turn["status"], outcomes(turn), gate.runs) == (status, ["completed"], 1)


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("status", ["completed", "cancelled"])
async def test_a_suspended_turn_is_let_go_once_its_sub_agents_abandoned_call_ends(
    stage, runtime, tmp_path, monkeypatch, status, depth
):
    monkeypatch.setattr(resumer, "ORPHANS_EVERY_S", 0.02)
    gate, agent, script = Gate(tmp_path / "gate", "stubborn"), make(stage.model)[0], []
    for level in range(depth):
        script.insert(0, Call(agent.name, {"prompt": "Go"}))
        agent = Agent(stage.model, name=f"caller{level}", tools=[agent])
    stage.play(*script, gate.call)
    async with hosted(create_app(agent, runtime=runtime, drain=0)) as old, old.http() as http:
        id = await start(http, agent=agent.name)
        await gate.entered()
    if status == "cancelled":
        assert not (await runtime.cancel(id, timeout=0)).confirmed
    gate.open()
    async with hosted(create_app(agent, runtime=runtime, drain=0)) as new, new.http() as http:
        turn = await ended(http, id)
    assert (turn["status"], outcomes(turn), gate.runs) == (status, [status], 1)


async def test_a_suspended_turn_is_let_go_once_a_finished_sub_agents_thread_ends(
    stage, runtime, monkeypatch
):
    monkeypatch.setattr(resumer, "ORPHANS_EVERY_S", 0.02)
    go_on = threading.Event()

    def leave_a_thread() -> str:
        def linger():
            go_on.wait(WAIT_S)

        threading.Thread(target=linger).start()
        return "Started."

    child = Agent(stage.model, name="child", tools=[leave_a_thread])
    agent = Agent(stage.model, name="helper", tools=[child])
    stage.play(Call("child", {"prompt": "Go"}), Call("leave_a_thread"), "Left.", [Hold()], "Done.")
    async with hosted(create_app(agent, runtime=runtime, drain=0)) as old, old.http() as http:
        id = await start(http)
        await until(lambda: len(stage.requests) == 4)
    go_on.set()
    async with hosted(create_app(agent, runtime=runtime, drain=0)) as new, new.http() as http:
        assert (await ended(http, id))["output"] == "Done."


async def test_a_turn_that_is_slow_to_prepare_does_not_start_after_the_drain(stage, runtime):
    preparing, go_on = asyncio.Event(), asyncio.Event()

    async def instructions(deps):
        preparing.set()
        await go_on.wait()
        return "Be brief."

    agent = Agent(stage.model, name="slow", instructions=instructions)
    app = create_app(agent, runtime=runtime, drain=0)
    async with hosted(app) as server, server.http() as http:
        async with app:
            body = {"agent": "slow", "prompt": "Go", "background": True}
            asking = asyncio.create_task(http.post("/v1/turns", json=body))
            await preparing.wait()
        go_on.set()
        reply = await asking
    assert (reply.status_code, await runtime.conversations()) == (503, [])
