"""A Stop that comes before the turn that it is for has been stored."""

import asyncio

import pytest

from pullcord.server.protocols.pages.chats import Chat
from pullcord.testing import Hold
from tests.server.pages.support import CHAT, body, both, problem, user
from tests.server.support import until


def edit(path, run="r2"):
    changed = {**user("Go", {"type": "text", "text": "Run"}), "content": "Run"}
    return body(path, changed, runId=run)


@pytest.fixture
async def there(serve, other):
    async with (await serve(runtime=other)).http() as http:
        yield http


@pytest.fixture
def received(http, monkeypatch):
    """Sends a message whose turn is not stored until the function that is returned is awaited."""
    send, gates = Chat.send, asyncio.Queue()

    async def held(*arguments):
        gates.put_nowait(gate := asyncio.Event())
        await gate.wait()
        return await send(*arguments)

    async def received(text):
        sending = asyncio.create_task(http.post(CHAT, json=body(CHAT, text)))
        gate = await gates.get()

        async def reply():
            gate.set()
            return (await sending).text

        return reply

    monkeypatch.setattr(Chat, "send", held)
    return received


@both
async def test_a_stop_that_overtakes_its_message_still_stops_it(http, stage, path):
    reply = await http.post(f"{path}/c/cancel", json={"messageId": "Go"})
    assert "will not be run" in problem(path, reply, 404)
    assert "cancelled" in (await http.post(path, json=body(path, "Go"))).text
    assert stage.requests == []


@both
async def test_a_stop_that_overtakes_an_edit_stops_only_that(http, there, stage, path):
    await http.post(path, json=body(path, "Go"))
    for number, stop in enumerate([{"messageId": "Go"}, {"messageId": "Go", "runId": "r1"}]):
        assert (await there.post(f"{path}/c/cancel", json=stop)).json()["confirmed"]
        again = {**edit(path, f"r{number}"), "trigger": "regenerate-message"}
        assert "cancelled" in (await http.post(path, json=again)).text
        assert len(stage.requests) == 1
    assert "Done." in (await http.post(path, json={**again, "runId": "r2"})).text


@both
@pytest.mark.parametrize(("run", "edit_runs"), [("r2", False), ("r", True), (None, True)])
async def test_a_stop_of_a_running_turn_reaches_the_edit_whose_run_it_names(
    http, stage, path, run, edit_runs
):
    stage.play(Hold())
    first = asyncio.create_task(http.post(path, json=body(path, "Go")))
    await until(lambda: stage.requests)
    await http.post(f"{path}/c/cancel", json={"messageId": "Go", "runId": run})
    assert "cancelled" in (await first).text
    assert ("Done." in (await http.post(path, json=edit(path))).text) is edit_runs
    assert len(stage.requests) == 1 + edit_runs


async def test_a_stop_at_another_replica_meets_an_edit_at_any_moment(
    http, there, stage, runtime, monkeypatch
):
    await http.post(CHAT, json=body(CHAT, "Go"))
    rewind, again = runtime.rewind, body(CHAT, "Go", trigger="regenerate-message")

    async def stopped_before(*arguments, **options):
        assert (await there.post(f"{CHAT}/c/cancel", json=stop)).json()["confirmed"]
        await rewind(*arguments, **options)

    async def stopped_after(*arguments, **options):
        await rewind(*arguments, **options)
        problem(CHAT, await there.post(f"{CHAT}/c/cancel", json=stop), 404)

    for interrupted in (stopped_before, stopped_after):
        monkeypatch.setattr(runtime, "rewind", interrupted)
        for stop in ({"messageId": "Go"}, {"messageId": "Go", "runId": "old"}, {}):
            assert '"interrupted"' in (await http.post(CHAT, json=again)).text, stop
    assert len(stage.requests) == 1


async def test_a_stop_finds_the_edit_that_was_stored_while_it_looked(
    http, there, stage, other, monkeypatch
):
    stage.play("Old.", Hold())
    await http.post(CHAT, json=body(CHAT, "Go"))
    find, editing = Chat.find, []

    async def slow_find(chat, message_id):
        found = await find(chat, message_id)
        if chat.context.runtime is other and not editing:
            editing.append(asyncio.create_task(http.post(CHAT, json=edit(CHAT))))
            await until(lambda: len(stage.requests) == 2)
        return found

    monkeypatch.setattr(Chat, "find", slow_find)
    receipt = (await there.post(f"{CHAT}/c/cancel", json={"messageId": "Go"})).json()
    assert receipt["confirmed"] and not receipt["already_ended"]
    assert '"interrupted"' in (await editing[0]).text
    again = {**edit(CHAT, "r3"), "trigger": "regenerate-message"}
    assert "Done." in (await http.post(CHAT, json=again)).text


async def test_no_other_message_uses_up_a_stop_that_names_none(http, received):
    first, second = await received("one"), await received("two")
    problem(CHAT, await http.post(f"{CHAT}/c/cancel"), 404)
    later = await received("three")
    assert "Done." in await later()
    assert '"interrupted"' in await first()
    assert '"interrupted"' in await second()


async def test_nor_does_one_that_was_stored_while_the_stop_looked(http, received, monkeypatch):
    first, second = await received("one"), await received("two")
    cancel = Chat.cancel

    async def overtaken(*arguments):
        await first()
        return await cancel(*arguments)

    monkeypatch.setattr(Chat, "cancel", overtaken)
    assert (await http.post(f"{CHAT}/c/cancel")).json()["confirmed"]
    assert '"interrupted"' in await second()
