"""`pullcord acp` with a client that sends messages together, or stops reading."""

import asyncio
import itertools
import json
import os
import sys
from pathlib import Path

import psutil
import pytest

from pullcord.integrations.acp.rpc import MAX_OPEN_REQUESTS
from pullcord.integrations.pipes import MAX_LINE_BYTES
from pullcord.testing import Call
from pullcord.tools.mcp.session import MAX_RESTARTS
from tests.server.pages.support import process_in
from tests.server.support import PULLCORD, WAIT_S, Gate, until

AGENT = f"{Path(__file__).parent / 'editor_agent.py'}:agent"
GO = [{"type": "text", "text": "Go"}]
UNKNOWN_REQUEST = b'{"jsonrpc": "2.0", "id": 0, "method": "unknown"}\n'


def not_json(word):
    raise AssertionError(f"{word} is not JSON.")


class Client:
    """Reads only when asked to. What it is given to send goes out in one write."""

    def __init__(self, child, folder):
        self.child, self.seen, self._ids = child, [], itertools.count(1)
        self._place, self._unsent = {"cwd": str(folder)}, b""

    def queue(self, method, session=None, **params):
        params = {"sessionId": session, **self._place, **params}
        message = {"jsonrpc": "2.0", "method": method, "params": params}
        if method != "session/cancel":
            message["id"] = next(self._ids)
        self._unsent += json.dumps(message).encode() + b"\n"
        return message.get("id")

    def flush(self):
        self.child.stdin.write(self._unsent)
        self._unsent = b""

    async def read(self, wanted):
        self.flush()
        while not (found := [message for message in self.seen if wanted(message)]):
            line = await asyncio.wait_for(self.child.stdout.readline(), WAIT_S)
            self.seen.append(json.loads(line, parse_constant=not_json))
        return found[0]

    async def result(self, id):
        return (await self.read(lambda m: m.get("id") == id and "method" not in m))["result"]

    async def request(self, method, session=None, **params):
        return await self.result(self.queue(method, session, **params))

    async def begin(self):
        """Send a prompt in a new session, and return the session's id."""
        session = (await self.request("session/new"))["sessionId"]
        self.queue("session/prompt", session, prompt=GO)
        self.flush()
        return session

    async def unconfirmed(self, session):
        return (await self.request("session/close", session))["_meta"]["pullcord"]["unconfirmed"]

    async def quit(self):
        self.child.stdin.close()
        await asyncio.wait_for(self.child.communicate(), WAIT_S)


@pytest.fixture
async def connect(stage, tmp_path):
    clients, pipe = [], asyncio.subprocess.PIPE
    env = {**os.environ, "SCRIPTED_URL": stage.model.base_url}

    async def connect():
        command = [*PULLCORD, "acp", AGENT, "--drain", "1s"]
        child = await asyncio.create_subprocess_exec(
            *command, stdin=pipe, stdout=pipe, cwd=tmp_path, env=env
        )
        clients.append(client := Client(child, tmp_path))
        await client.request("initialize", protocolVersion=1)
        return client

    yield connect
    Gate(tmp_path / "gate").open()
    for client in clients:
        await client.quit()


async def test_a_close_lists_work_that_began_before_the_load(connect, stage, tmp_path):
    client, gate = await connect(), Gate(tmp_path / "gate", "stubborn")
    stage.play(gate.call)
    session = await client.begin()
    await gate.entered()
    (turn,) = await client.unconfirmed(session)
    await client.request("session/load", session)
    assert await client.unconfirmed(session) == [turn]
    gate.open()

    stage.play("Done.")
    session = (await client.request("session/new"))["sessionId"]
    await client.request("session/prompt", session, prompt=GO)
    assert await client.unconfirmed(session) == []


async def test_a_close_lists_the_turn_of_another_process(connect, stage, tmp_path):
    (first, second), gate = await asyncio.gather(connect(), connect()), Gate(tmp_path / "gate")
    stage.play(gate.call, "Done.")
    session = await first.begin()
    await gate.entered()
    await second.request("session/resume", session)
    assert len(await second.unconfirmed(session)) == 1
    gate.open()
    assert (await first.result(3))["stopReason"] == "end_turn"


@pytest.mark.parametrize("stop", ["session/cancel", "session/close"])
async def test_a_stop_right_behind_a_load_ends_the_waiting_turn(
    connect, stage, runtime, tmp_path, stop
):
    client = await connect()
    stage.play(Call("gated", {"path": str(tmp_path / "ran")}))
    session = await client.begin()
    asked = await client.read(lambda m: m.get("method") == "session/request_permission")
    await client.quit()

    client = await connect()
    client.queue("session/load", session)
    client.queue(stop, session)
    await client.read(lambda m: "not_started" in str(m))
    turn = await runtime.turn(asked["params"]["toolCall"]["toolCallId"].split(".")[0])
    assert (await turn.result()).status == "cancelled"


async def test_numbers_that_json_lacks_are_shown_as_words(connect, stage):
    client = await connect()
    stage.play(Call("scale", '{"by": 1e999}'))
    await client.begin()
    asked = await client.read(lambda m: m.get("method") == "session/request_permission")
    assert asked["params"]["toolCall"]["rawInput"] == {"by": "Infinity"}


@pytest.mark.parametrize(
    "refused",
    [b"{\n", b"x" * MAX_LINE_BYTES + b"\n", UNKNOWN_REQUEST * (MAX_OPEN_REQUESTS + 5)],
    ids=["not JSON", "too long", "too many"],
)
async def test_a_refusal_that_is_not_read_holds_up_no_cancel(connect, stage, tmp_path, refused):
    client = await connect()
    stage.play(["x" * 2**20, Call("build", {"path": str(tmp_path / "pid")})])
    session = await client.begin()
    process = await process_in(tmp_path / "pid")
    client.child.stdin.write(refused)
    client.queue("session/cancel", session)
    client.flush()
    await until(lambda: not process.is_running())


async def prompt_with(client, servers, session=None):
    session = session or (await client.request("session/new", mcpServers=servers))["sessionId"]
    assert (await client.request("session/prompt", session, prompt=GO))["stopReason"] == "end_turn"
    return session


async def test_a_server_ends_with_the_last_session_that_has_it(connect, stage):
    client = await connect()
    script = str(Path(__file__).parent / "editor_mcp.py")
    how = {"command": sys.executable, "args": [script], "env": [{"name": "WHO", "value": "ide"}]}
    old, new = [{"name": "old", **how}], [{"name": "new", **how}]

    def running():
        family = psutil.Process(client.child.pid).children(recursive=True)
        return [each for each in family if each.cmdline()[1:] == [script]]

    async def answered(servers, session=None):
        stage.play("Done.")
        return await prompt_with(client, servers, session)

    first, second = await answered(old), await answered(old)
    (shared,) = running()
    await client.request("session/resume", first, mcpServers=new)
    await answered(new, first)
    assert len(running()) == 2
    await client.request("session/close", first)
    assert running() == [shared]
    await client.request("session/close", second)
    assert running() == []

    for _ in range(MAX_RESTARTS + 2):  # None of these counts as a restart after a failure.
        session = await answered(old)
        assert len(running()) == 1
        await client.request("session/close", session)
    assert "[Pullcord]" not in str(client.seen)


async def test_a_server_that_cannot_start_is_named_in_the_reply(connect, stage):
    client = await connect()
    stage.play("Done.")
    await prompt_with(client, [{"name": "ide", "command": "no-such-program"}])
    updates = [m["params"]["update"] for m in client.seen if m.get("method") == "session/update"]
    notice, *reply = (update["content"]["text"] for update in updates)
    assert "'ide' did not start" in notice
    assert "no-such-program" in notice
    assert "".join(reply) == "Done."
