"""The official ACP client, against the real `pullcord acp`.

Each test goes through several scenes, because starting the command takes most of its time.
"""

import asyncio
import contextlib
import functools
import json
import os
import sys
from pathlib import Path

import jsonschema
import psutil
import pytest

from pullcord.testing import Call, Hold, HttpError, Think
from tests.server.pages.agents import make
from tests.server.pages.conftest import CLIENTS
from tests.server.pages.support import PNG, process_in, prompts
from tests.server.support import PULLCORD, Gate, until
from tests.tools.mcp.plain_server import OLD
from tests.tools.mcp.support import Peer

pytestmark = pytest.mark.front_ends
HERE = Path(__file__).parent
AGENT = f"{HERE / 'editor_agent.py'}:agent"
SHAPES = {
    "session/update": "SessionNotification",
    "session/request_permission": "RequestPermissionRequest",
    "elicitation/create": "CreateElicitationRequest",
    "$/cancel_request": "CancelRequestNotification",
}


@functools.cache
def validator(method):
    path = CLIENTS / "node_modules/@agentclientprotocol/sdk/schema/v1/schema.json"
    definitions = json.loads(path.read_text())["$defs"]
    return jsonschema.Draft202012Validator(
        {"$defs": definitions, "$ref": f"#/$defs/{SHAPES[method]}"}
    )


class Editor:
    def __init__(self, js, stage, folder):
        self.js, self._url, self._home = js, stage.model.base_url, folder
        self.folder, self.id, self.pid = folder / "project", None, None
        self.folder.mkdir()

    async def start(self, *arguments):
        env = {**os.environ, "SCRIPTED_URL": self._url}
        how = {"command": [*PULLCORD, "acp", *arguments], "cwd": str(self._home), "env": env}
        self.pid = await self.js("page.e = await editor(how); return page.e.child.pid", how=how)

    async def request(self, method, **params):
        params = {"sessionId": self.id, **params}
        return await self.js("return page.e.request(method, params)", method=method, params=params)

    async def new(self, *servers):
        made = await self.request("session/new", cwd=str(self.folder), mcpServers=servers)
        self.id = made["sessionId"]

    async def load(self, method="session/load", **params):
        await self.js("page.e.updates = []")
        return await self.request(method, **{"cwd": str(self.folder), "mcpServers": [], **params})

    async def send(self, *blocks):
        prompt = [{"type": "text", "text": b} if isinstance(b, str) else b for b in blocks]
        script = "page.e.updates = []; page.sent = page.e.request('session/prompt', params)"
        await self.js(script, params={"sessionId": self.id, "prompt": prompt})

    async def response(self):
        return await self.js("return page.sent")

    async def cancel(self):
        await self.js("await page.e.notify('session/cancel', {sessionId})", sessionId=self.id)
        return await self.response()

    async def asked(self):
        return await self.js("await until(() => page.e.asked[0]); return page.e.asked[0].params")

    async def reply(self, result):
        asked = await self.asked()
        await self.js("page.e.asked.shift().reply(result)", result=result)
        return asked

    async def choose(self, option):
        return await self.reply({"outcome": {"outcome": "selected", "optionId": option}})

    async def shown(self, awaited=""):
        """The thread as an editor draws it: joined text, and each call's latest state."""
        script = "await until(() => JSON.stringify(page.e.updates).includes(awaited));"
        rows, self.calls = [], {}
        for update in await self.js(script + "return page.e.updates", awaited=awaited):
            kind = update["sessionUpdate"].removesuffix("_chunk")
            if kind == "tool_call":
                rows.append(self.calls.setdefault(update["toolCallId"], update))
            elif kind == "tool_call_update":
                self.calls[update["toolCallId"]].update(update)
            else:
                if not rows or rows[-1]["sessionUpdate"] != kind:
                    rows.append({"sessionUpdate": kind, "text": ""})
                rows[-1]["text"] += update["content"].get("text", f"<{update['content']['type']}>")
        return [row.get("text") or f"{row['title'].split()[0]} {row['status']}" for row in rows]

    async def quit(self):
        """Hang up, and check all that the command wrote against the protocol's schema."""
        script = (
            "page.e.child.stdin.end(); return [await page.e.exited, page.e.stdout, page.e.stderr]"
        )
        status, stdout, stderr = await self.js(script)
        self.pid, self.messages = None, [json.loads(line) for line in stdout.splitlines()]
        for message in self.messages:
            if "method" in message:
                validator(message["method"]).validate(message["params"])
        assert (status, "Traceback" in stderr) == (0, False), stderr
        return stderr

    def kill(self):
        parent = psutil.Process(self.pid)
        for process in [*parent.children(recursive=True), parent]:
            process.kill()
        self.pid = None


@pytest.fixture
def editor(js, stage, tmp_path):
    made = Editor(js, stage, tmp_path)
    yield made
    if made.pid is not None:
        made.kill()


async def a_turn(editor, stage):
    stage.play([Think("Hm."), "Look.", Call("noisy")], "Seen.")
    image = {"type": "image", "data": PNG, "mimeType": "image/png"}
    file = {"type": "resource", "resource": {"uri": "file:///a.py", "text": "unsaved = 1"}}
    await editor.send("Go", image, file)
    assert (await editor.response())["stopReason"] == "end_turn"
    assert await editor.shown() == ["Hm.", "Look.", "noisy completed", "Seen."]
    assert PNG in str(prompts(stage)) and "unsaved = 1" in str(prompts(stage))


async def a_reload_in_mid_reply(editor, stage):
    stage.play(["Half", Hold(), " and half."])
    await editor.send("Again")
    await editor.shown("Half")
    assert (await editor.request("session/prompt", prompt=[]))["code"] == -32600
    assert await editor.load() == {}
    stage.release()
    assert (await editor.response())["stopReason"] == "end_turn"
    first = ["Go<image><resource>", "Hm.", "Look.", "noisy completed", "Seen."]
    assert await editor.shown() == [*first, "Again", "Half and half."]


async def a_stop_of_a_subprocess(editor, stage, path):
    stage.play(Call("build", {"path": str(path)}))
    await editor.send("Build")
    process = await process_in(path)
    response = await editor.cancel()
    assert not process.is_running()
    assert response["stopReason"] == "cancelled"
    assert response["_meta"]["pullcord"]["receipt"]["confirmed"] is True
    assert await editor.shown() == ["build failed"]


async def a_stop_of_work_that_goes_on(editor, stage, gate):
    stage.play(gate.call)
    await editor.send("Hold on")
    await gate.entered()
    response = await editor.cancel()
    assert response["stopReason"] == "cancelled"
    assert response["_meta"]["pullcord"]["receipt"]["confirmed"] is False
    assert "Not everything was seen to end" in (await editor.shown())[-1]
    assert "may still be running" in str(editor.calls)
    assert (await editor.request("session/close"))["_meta"]["pullcord"]["unconfirmed"]
    gate.open()


async def test_turns_reloads_and_stops(editor, stage, tmp_path):
    await editor.start(AGENT)
    await editor.new()
    await a_turn(editor, stage)
    await a_reload_in_mid_reply(editor, stage)
    await a_stop_of_a_subprocess(editor, stage, tmp_path / "pid")
    await a_stop_of_work_that_goes_on(editor, stage, Gate(tmp_path / "gate", "stubborn"))

    await editor.new()
    stage.play([Hold()])
    script = """
        const prompt = [{type: "text", text: "No"}];
        const sent = page.e.request("session/prompt", {sessionId, prompt});
        page.e.notify("session/cancel", {sessionId});
        return sent"""
    assert (await editor.js(script, sessionId=editor.id))["stopReason"] == "cancelled"

    stage.play(HttpError(401))
    await editor.send("Fail")
    assert (await editor.response())["code"] == -32603

    stage.play(Call("build", {"path": str(tmp_path / "last")}))
    await editor.send("Build")
    process = await process_in(tmp_path / "last")
    assert (await editor.quit()).count("noise") == 4
    assert not process.is_running()


async def test_an_approval_outlives_a_quit_and_a_kill(editor, stage, tmp_path):
    ran, gate = tmp_path / "ran", Gate(tmp_path / "gate")
    gated = Call("gated", {"path": str(ran)})
    stage.play(["May I?", gated])
    await editor.start(AGENT)
    await editor.new()
    await editor.send("Go")
    first, waiting = await editor.asked(), editor.id
    await editor.js("page.e.asked = []")
    await editor.new()
    stage.play(gated)
    await editor.send("Forgotten")
    await editor.asked()
    await editor.quit()

    await editor.start(AGENT)
    stage.play("Moved on.")
    script = """
        await page.e.request("session/load", {sessionId, cwd, mcpServers: []});
        const prompt = [{type: "text", text: "Next"}];
        return page.e.request("session/prompt", {sessionId, prompt})"""
    response = await editor.js(script, sessionId=editor.id, cwd=str(editor.folder))
    assert response["stopReason"] == "end_turn"
    assert await editor.shown() == ["Forgotten", "gated failed", "Moved on."]
    await editor.js("page.e.asked = []")
    editor.id = waiting
    await editor.load()
    assert await editor.asked() == first
    stage.play(gate.call)
    await editor.new()
    await editor.send("Work")
    await gate.entered()
    editor.kill()

    await editor.start(AGENT)
    await editor.load()
    assert (await editor.shown())[:2] == ["Work", "wait_for failed"]
    assert "Nobody saw how it ended" in str(editor.calls)
    stage.play("I did.")
    editor.id = waiting
    await editor.load()
    assert not ran.exists()
    assert await editor.choose("allow_once") == first
    assert await editor.shown("did.") == ["Go", "May I?", "gated completed", "I did."]
    assert (ran.read_text(), gate.runs) == ("ran\n", 1)

    await editor.new()
    stage.play(gated, Call("clerk", {"prompt": "File it"}), gated, gated, "Filed.", "Done.")
    await editor.send("More")
    await editor.choose("reject_once")
    assert (await editor.choose("allow_always"))["toolCall"]["rawInput"] == gated.arguments
    await editor.response()
    assert await editor.shown() == ["gated failed", "clerk completed", "Done."]
    assert ran.read_text() == "ran\n" * 3

    await editor.new()
    stage.play(Call("ask_user", {"question": "Tea?", "choices": ["yes", "no"]}), gated)
    await editor.send("Ask")
    form = await editor.reply({"action": "accept", "content": {"answer": "no"}})
    assert form["message"] == "Tea?"
    await editor.reply({"outcome": {"outcome": "cancelled"}})
    assert (await editor.response())["stopReason"] == "cancelled"
    assert (stage.said()[-1], ran.read_text()) == (("tool", "no"), "ran\n" * 3)
    await editor.quit()


async def a_server_at_an_address(editor, stage, log, transport):
    peer = Peer(log, transport, OLD, {})
    with contextlib.closing(peer.http):
        headers = [{"name": "Authorization", "value": "Bearer of-the-editor"}]
        await editor.new(
            {"name": "My IDE", "type": transport, "url": peer.http.url, "headers": headers}
        )
        stage.play(Call("My_IDE_echo", {"text": transport}), Call("My_IDE_hang"))
        await editor.send("Go")
        await editor.choose("allow_once")
        await editor.choose("allow_once")
        await until(lambda: peer.calls() == ["echo", "hang"])
        response = await editor.cancel()
        await until(lambda: peer.got("notifications/cancelled"))
    assert transport in stage.said()[-1][1]
    assert response["_meta"]["pullcord"]["receipt"]["confirmed"] is False  # It never answered.
    assert transport == "sse" or peer.http.authorizations == {"Bearer of-the-editor"}


async def test_the_default_agent_has_the_sessions_folder_and_servers(
    editor, stage, runtime, tmp_path
):
    await editor.start("--model", "compatible:scripted", "--base-url", stage.model.base_url)
    server = {"name": "My IDE", "command": sys.executable, "args": [str(HERE / "editor_mcp.py")]}
    await editor.new(server | {"env": [{"name": "WHO", "value": "ide"}]})
    write = Call("write_file", {"path": "a.txt", "content": "hello\n"})
    stage.play(write, Call("My_IDE_where"), "Done.")
    await editor.send("Go")
    assert "+hello" in str((await editor.choose("allow_once"))["toolCall"]["content"])
    await editor.choose("allow_once")
    response = await editor.response()
    assert response["stopReason"] == "end_turn"
    assert (editor.folder / "a.txt").read_text() == "hello\n"
    assert stage.said()[-1] == ("tool", f"ide {editor.folder}")

    fork = await runtime.fork(editor.id, after=response["_meta"]["pullcord"]["turnId"])
    assert await editor.load(sessionId=fork) == {}
    assert await editor.shown() == ["Go", "write_file completed", "My_IDE_where completed", "Done."]

    assert "folder is" in (await editor.load(cwd=str(editor.folder.parent)))["message"]
    assert (await editor.load("session/resume"), await editor.shown()) == ({}, [])
    await make(stage.model)[0].run("Hers", runtime=runtime, principal="alice", conversation="hers")
    for id in ("hers", "nobodys"):
        for method in ("load", "resume", "prompt"):
            asked = await editor.load(f"session/{method}", sessionId=id, prompt=[])
            assert asked.get("code") == -32002, method
    for transport in ("http", "sse"):  # Each has the name that the first session's server has.
        await a_server_at_an_address(editor, stage, tmp_path / transport, transport)
    await editor.quit()


def request(method, id=7, **params):
    return json.dumps({"jsonrpc": "2.0", "id": id, "method": method, "params": params}).encode()


async def test_bad_messages_get_errors_and_spoil_nothing(stage, tmp_path):
    command = [*PULLCORD, "acp", "-m", "compatible:scripted", "--base-url", stage.model.base_url]
    pipe = asyncio.subprocess.PIPE
    child = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, cwd=tmp_path)

    async def send(line):
        child.stdin.write(line + b"\r\n")
        return json.loads(await child.stdout.readline())

    try:
        assert "initialize first" in (await send(request("session/new")))["error"]["message"]
        hello = await send(b"\xef\xbb\xbf" + request("initialize", protocolVersion=9))
        assert hello["result"]["protocolVersion"] == 1
        made = await send(request("session/new", cwd=str(tmp_path), mcpServers=[]))
        prompt = functools.partial(request, "session/prompt", **made["result"])
        for line, id, code, words in [
            (b"{", None, -32700, "not JSON"),
            (b'"\xff"', None, -32700, "UTF-8"),
            (b"[" * 100_000, None, -32700, "not JSON"),
            (b"[]", None, -32600, "one object"),
            (request("initialize", id=True), None, -32600, "An id"),
            (request(5), 7, -32600, "method"),
            (request("session/fork"), 7, -32601, "session/fork"),
            (request("session/new", cwd="here"), 7, -32602, "absolute"),
            (request("session/new", cwd="/", mcpServers=[{"name": "x"}]), 7, -32602, "command"),
            (request("session/prompt", sessionId="x", prompt=[]), 7, -32002, "not open"),
            (request("session/close", sessionId="x"), 7, -32002, "not open"),
            (prompt(prompt="Go"), 7, -32602, "$.prompt"),
            (prompt(prompt=[]), 7, -32602, "empty"),
            (prompt(prompt=[{"type": "audio"}]), 7, -32602, "audio"),
            (prompt(prompt=[{"type": "text", "text": "x" * 2**24}]), 7, -32600, "16 MiB"),
            (prompt(prompt=[[]] * 100_001), 7, -32600, "JSON values"),
        ]:
            reply = await send(line)
            assert (reply["id"], reply["error"]["code"]) == (id, code), reply
            assert words in reply["error"]["message"]
        stage.play([Hold()])
        child.stdin.write(prompt(prompt=[{"type": "text", "text": "Go"}]) + b"\n")
        await until(lambda: stage.requests)
        stopped = await send(request("$/cancel_request", requestId=7).replace(b'"id": 7,', b""))
        assert stopped["result"]["stopReason"] == "cancelled"
    finally:
        child.stdin.close()
        assert await child.wait() == 0
