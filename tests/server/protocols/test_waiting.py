"""Pauses, questions, decisions and handoffs over HTTP."""

import asyncio
import contextlib
import signal

import pytest

from pullcord import Runtime
from pullcord.core.durations import NEVER
from pullcord.server import Limits, create_app
from pullcord.testing import Call
from tests.server.served_agents import desk
from tests.server.support import (
    Process,
    ended,
    get,
    hosted,
    make_key,
    outcomes,
    start,
    turn_when,
    until,
)

COLOUR = Call("ask_user", {"question": "Which?", "choices": ["red", "blue"]})


@pytest.fixture
async def serve(stage, runtime):
    async with contextlib.AsyncExitStack() as stack:

        async def serve(**options):
            app = create_app(desk(stage.model), **{"runtime": runtime, "drain": 0, **options})
            return await stack.enter_async_context(hosted(app))

        yield serve


async def waiting(http, id, kind):
    [request] = (await turn_when(http, id, lambda turn: turn[kind]))[kind]
    return request


async def refusal(http, path, **body):
    reply = await http.post(path, json=body)
    return reply.status_code, reply.json()["error"]["message"]


async def test_a_pause_finishes_the_step_and_steering_is_stored_once(http, stage, gate):
    stage.play(gate.call)
    id = await start(http, agent="desk")
    await gate.entered()
    pending = await http.post(f"/v1/turns/{id}/pause", json={"timeout": 0})
    assert (pending.status_code, pending.json()["pause_requested"]) == (202, True)
    gate.open()
    paused = await http.post(f"/v1/turns/{id}/pause")
    assert (paused.status_code, paused.json()["status"]) == (200, "paused")
    assert (outcomes(paused.json()), len(stage.requests)) == (["completed"], 1)
    for route in ("steer", "steer", "follow-up", "follow-up"):
        sent = await http.post(f"/v1/turns/{id}/{route}", json={"prompt": route, "id": route})
        assert sent.status_code == 202
    assert (await refusal(http, f"/v1/turns/{id}/steer", prompt="Other", id="steer"))[0] == 409
    assert (await http.post(f"/v1/turns/{id}/resume")).json()["pause_requested"] is False
    assert (await ended(http, id))["status"] == "completed"
    assert [text for role, text in stage.said() if role == "user"] == ["Go", "steer", "follow-up"]
    for route in ("pause", "resume"):
        assert await refusal(http, f"/v1/turns/{id}/{route}") == (409, f"{id} is completed.")


async def test_a_wrong_foreign_repeated_or_late_answer_changes_nothing(serve, runtime, stage):
    server = await serve()
    keys = [await make_key(runtime, name) for name in ("ann", "bob")]
    stage.play(Call("pick_seat"), COLOUR, COLOUR)
    async with server.http(keys[0]) as ann, server.http(keys[1]) as bob:
        id = await start(ann, agent="desk")
        seat = await waiting(ann, id, "questions")
        assert (await get(ann, "/v1/questions"))["data"] == [seat]
        assert (await get(bob, "/v1/questions"))["data"] == []
        route, seq = f"/v1/questions/{seat['id']}", (await get(ann, f"/v1/turns/{id}"))["seq"]
        for http, path, body, status, words in [
            (ann, f"{route}/answer", {"value": {"row": "A"}}, 400, "not of type 'integer'"),
            (ann, f"{route}/answer", {"value": {"row": 13}}, 400, "there is no row 13"),
            (ann, f"{route}/answer", {}, 400, "value: Field required"),
            (ann, f"/v1/approvals/{seat['id']}/approve", {}, 409, "it is a question"),
            (ann, f"/v1/questions/{id}.9/answer", {"value": 1}, 404, "no turn or call"),
            (bob, f"{route}/answer", {"value": {"row": 1}}, 404, "no turn or call"),
            (bob, f"{route}/decline", {}, 404, "no turn or call"),
            (bob, f"/v1/turns/{id}/pause", {}, 404, "no turn or call"),
            (bob, f"/v1/turns/{id}/resume", {}, 404, "no turn or call"),
        ]:
            got, message = await refusal(http, path, **body)
            assert got == status and words in message, message
        assert (await get(ann, f"/v1/turns/{id}"))["seq"] == seq

        for _ in range(2):
            reply = await ann.post(f"{route}/answer", json={"value": {"row": 2}, "id": "a"})
            assert reply.json() == {"id": seat["id"], "declined": False}
        assert "ann has answered" in (await refusal(ann, f"{route}/answer", value={"row": 3}))[1]
        await stage.arrived(1)
        assert stage.said(1)[-1] == ("tool", '{"row":2}')

        await turn_when(ann, id, lambda turn: turn["questions"])
        await ann.post(f"/v1/questions/{id}.2/decline", json={"reason": "Neither."})
        await stage.arrived(2)
        assert "Neither." in stage.said(2)[-1][1]
        await waiting(ann, id, "questions")
        assert (await ann.post(f"/v1/cancel/{id}")).json()["confirmed"]
        status, message = await refusal(ann, f"/v1/questions/{id}.3/answer", value="red")
        assert status == 409 and "a stop withdrew it" in message


async def test_an_expired_question_takes_no_answer(serve, stage):
    stage.play(COLOUR)
    async with (
        Runtime(approval_timeout=0.01) as runtime,
        (await serve(runtime=runtime)).http() as http,
    ):
        id = await start(http, agent="desk")
        assert outcomes(await ended(http, id)) == ["timed_out"]
        status, message = await refusal(http, f"/v1/questions/{id}.1/answer", value="red")
    assert status == 409 and "it expired" in message


async def test_arguments_are_changed_and_an_approval_is_remembered_and_taken_back(
    http, stage, tmp_path
):
    asked, meant = tmp_path / "asked", tmp_path / "meant"
    gated = Call("gated", {"path": str(asked)})
    stage.play(Call("transfer_to_billing"), gated, gated, "Done.", gated)
    id = await start(http, agent="desk", conversation="a/b")
    route = f"/v1/approvals/{(await waiting(http, id, 'approvals'))['id']}/approve"
    assert (await get(http, "/v1/work"))["data"][0]["handed_to"] == "billing"
    assert (await refusal(http, route, arguments={"path": 1}))[0] == 400
    body = {"arguments": {"path": str(meant)}, "remember": True, "id": "d"}
    assert [(await http.post(route, json=body)).status_code for _ in range(2)] == [200, 200]
    turn = await ended(http, id)
    assert (turn["agent"], turn["handed_to"]) == ("desk", "billing")
    assert asked.read_text() == meant.read_text() == "ran\n"

    forgotten = await http.post("/v1/approvals/forget", json={"conversation": "a/b"})
    assert forgotten.json() == {"conversation": "a/b", "tools": ["gated"]}
    assert (await refusal(http, "/v1/approvals/forget", conversation="other"))[0] == 404
    await waiting(http, await start(http, agent="desk", conversation="a/b"), "approvals")


async def test_a_principal_at_its_limits_can_still_answer(serve, stage, runtime):
    stage.play(COLOUR)
    async with (await serve(limits=Limits(requests=1, turns=1))).http() as http:
        asking = asyncio.create_task(http.post("/v1/turns", json={"agent": "desk", "prompt": "Go"}))
        await until(runtime.questions)
        assert (await http.get("/v1/turns")).status_code == 429
        [question] = (await get(http, "/v1/questions"))["data"]
        await http.post(f"/v1/questions/{question['id']}/answer", json={"value": "red"})
        assert (await asking).json()["status"] == "completed"


@pytest.mark.parametrize("how", ["chat", "response", "background"])
async def test_openais_routes_decline_a_question(serve, stage, how):
    stage.play(COLOUR)
    server = await serve()
    async with server.openai() as client, server.http() as http:
        if how == "chat":
            messages = [{"role": "user", "content": "Go"}]
            made = await client.chat.completions.create(model="desk", messages=messages)
        else:
            made = await client.responses.create(
                model="desk", input="Go", background=how == "background"
            )
        assert outcomes(await ended(http, made.id)) == ["failed"]
    assert "cannot show a question" in stage.said()[-1][1]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
async def test_paused_and_waiting_turns_outlive_their_server(tmp_path, stage, serve, gate, number):
    (tmp_path / "pullcord.toml").write_text('[limits]\napproval_timeout = "never"\n')
    stage.play(gate.call, COLOUR)
    with Process(tmp_path, stage, "--drain", "10m", agents=["front_desk"]) as old:
        async with old.http() as http:
            paused = await start(http, agent="desk")
            await gate.entered()
            asking = await start(http, agent="desk")
            question = await waiting(http, asking, "questions")
            await http.post(f"/v1/turns/{paused}/pause", json={"timeout": 0})
            gate.open()
            await turn_when(http, paused, lambda turn: turn["status"] == "paused")
        old.child.send_signal(number)
        await old.exited()
    async with (await serve()).http() as http:
        await turn_when(http, paused, lambda turn: turn["status"] == "paused")
        assert await waiting(http, asking, "questions") == question | {"expires_at": NEVER}
        assert len(stage.requests) == 2
        await http.post(f"/v1/turns/{paused}/resume")
        await http.post(f"/v1/questions/{question['id']}/answer", json={"value": "blue"})
        for id in (paused, asking):
            turn = await ended(http, id)
            assert (turn["status"], outcomes(turn)) == ("completed", ["completed"])
    assert gate.runs == 1
