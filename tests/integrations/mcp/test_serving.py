"""The official client, against `pullcord mcp` as a process of its own."""

import asyncio
import contextlib
import json
import os
import signal
import sqlite3
import subprocess

import httpx2
import pytest
from mcp import Client, MCPError, StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client

from pullcord import Operator, Runtime
from pullcord.runtime.hosting import hosting, keys
from pullcord.testing import Call, ScriptedModel
from pullcord.tools import mcp_server
from tests.searching import PAGE, TEXT, searched
from tests.tools.mcp.plain_server import NEW, OLD
from tests.tools.mcp.support import AMPLE_S, ROOT, alive, entered, http_process, pullcord_mcp, until

pytestmark = pytest.mark.slow

MODES = {OLD: "legacy", NEW: "auto"}


@pytest.fixture(scope="module")
def http_server(tmp_path_factory):
    with http_process(tmp_path_factory.mktemp("http"), "served.py:tools") as server:
        yield server


def over_stdio(target, revision, *options, errors, **env):
    program, *arguments = pullcord_mcp(target, *options)
    server = StdioServerParameters(
        command=program, args=arguments, env={**os.environ, **env}, cwd=ROOT
    )
    return Client(stdio_client(server, errlog=errors), mode=MODES[revision])


@pytest.fixture
def errors(tmp_path):
    with open(tmp_path / "stderr", "w+") as file:
        yield file


async def begin(client, name, folder):
    """A call, once its body has been entered, and the process that it is in."""
    folder.mkdir(exist_ok=True)
    task = asyncio.create_task(client.call_tool(name, {"folder": str(folder)}))
    mark = folder / "entered"
    await until(lambda: task.done() or (mark.exists() and mark.read_text()))
    assert not task.done(), task.result()
    return task, int(mark.read_text())


async def cancel(task):
    task.cancel()
    await asyncio.wait([task])


async def states(client, *wanted):
    async def reached():
        report = (await client.call_tool("pullcord_stats")).structured_content
        return [each["state"] for each in report["calls"]] == list(wanted) and report["tools"]

    return await until(reached)


def rows(folder):
    with contextlib.closing(sqlite3.connect(folder / "rows.db")) as db:
        return [half for (half,) in db.execute("select half from rows")]


async def a_cancel_leaves_finish_its_slot(client, folder):
    first, _ = await begin(client, "transfer", folder)
    await cancel(first)
    await states(client, "abandoned")
    second = asyncio.create_task(client.call_tool("transfer", {"folder": str(folder)}))
    slots = (await states(client, "abandoned", "queued"))["transfer"]
    assert (slots["slots"], slots["running"], slots["waiting"], slots["abandoned"]) == (1, 1, 1, 1)
    assert rows(folder) == ["debit"]
    (folder / "go").touch()
    assert (await second).content[0].text == "written"
    assert rows(folder) == ["debit", "credit"] * 2
    before = slots["abandoned_ended"].get("completed", 0)
    assert (await states(client))["transfer"]["abandoned_ended"] == {"completed": before + 1}


async def a_cancel_stops(client, name, folder):
    task, pid = await begin(client, name, folder)
    await cancel(task)
    await states(client)
    assert not alive(pid) and not (folder / "built").exists()


@pytest.mark.parametrize("revision", [OLD, NEW])
async def test_http_cancels_stop_each_tool_by_its_mode(http_server, tmp_path, revision):
    async with Client(http_server.url, mode=MODES[revision]) as client:
        assert client.protocol_version == revision
        task, _ = await begin(client, "build", tmp_path)
        (tmp_path / "go").touch()
        assert (await task).content[0].text == "built" and (tmp_path / "built").exists()
        await a_cancel_stops(client, "build", tmp_path / "interrupt")
        await a_cancel_stops(client, "build_elsewhere", tmp_path / "kill")
        await a_cancel_leaves_finish_its_slot(client, tmp_path / "finish")


@pytest.mark.parametrize("revision", [OLD, NEW])
async def test_an_http_disconnect_lets_finish_complete(http_server, tmp_path, revision):
    async with Client(http_server.url, mode=MODES[revision]) as client:
        write, _ = await begin(client, "transfer", tmp_path)
        command, pid = await begin(client, "build", tmp_path / "build")
    await asyncio.gather(write, command, return_exceptions=True)
    async with Client(http_server.url) as client:
        assert (await states(client, "abandoned"))["transfer"]["running"] == 1
        assert rows(tmp_path) == ["debit"] and not alive(pid)
        (tmp_path / "go").touch()
        assert (await states(client))["transfer"]["running"] == 0
    assert rows(tmp_path) == ["debit", "credit"]


@pytest.mark.parametrize("revision", [OLD, NEW])
async def test_stdio_survives_prints_cancels_and_a_disconnect(
    tmp_path, errors, revision, monkeypatch
):
    # The client kills its server's process group when these have run out.
    monkeypatch.setattr("mcp.client.stdio.PROCESS_TERMINATION_TIMEOUT", 0.1)
    monkeypatch.setattr("mcp.client.stdio.FORCE_KILL_TIMEOUT", 0.1)
    last = tmp_path / "last"
    async with over_stdio("served.py:tools", revision, errors=errors) as client:
        assert client.protocol_version == revision
        assert (await client.call_tool("noisy")).content[0].text == "('', b'', 0)"
        await a_cancel_stops(client, "build", tmp_path / "interrupt")
        await a_cancel_leaves_finish_its_slot(client, tmp_path / "finish")
        write, pid = await begin(client, "transfer", last)
    await asyncio.gather(write, return_exceptions=True)
    try:
        async with Runtime() as runtime:

            async def listed():
                return [(w.name, w.outcome) for w in await runtime.work()] == [
                    ("transfer", "abandoned")
                ]

            await until(listed)
        assert rows(last) == ["debit"]
    finally:
        (last / "go").touch()
    await until(lambda: not alive(pid))
    assert rows(last) == ["debit", "credit"]
    errors.seek(0)
    printed = errors.read()
    for source in ("Printed on", "Written on", "from print", "first stdout", "from C", "a child"):
        assert source in printed
    assert "Traceback" not in printed


async def test_a_server_that_cannot_drain_is_not_left_behind(tmp_path, errors, monkeypatch):
    monkeypatch.setattr("mcp.client.stdio.PROCESS_TERMINATION_TIMEOUT", 0.1)
    monkeypatch.setattr("mcp.client.stdio.FORCE_KILL_TIMEOUT", 0.1)
    try:
        async with over_stdio("served.py:tools", NEW, "--drain", "1s", errors=errors) as client:
            task, pid = await begin(client, "block", tmp_path)
        await asyncio.gather(task, return_exceptions=True)
        await until(lambda: not alive(pid))
    finally:
        (tmp_path / "go").touch()


def test_one_flag_makes_finish_the_default_even_when_every_pipe_closes(tmp_path):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = pullcord_mcp("served.py:tools", "--default-stop", "finish")
    meta = {
        "io.modelcontextprotocol/protocolVersion": NEW,
        "io.modelcontextprotocol/clientCapabilities": {},
    }

    def send(id, name, **arguments):
        params = {"name": name, "arguments": arguments, "_meta": meta}
        request = {"jsonrpc": "2.0", "id": id, "method": "tools/call", "params": params}
        server.stdin.write(json.dumps(request).encode() + b"\r\n")
        server.stdin.flush()

    async def stopped():
        async with Runtime() as runtime:

            async def abandoned():
                return any(work.outcome == "abandoned" for work in await runtime.work())

            await until(abandoned)

    with subprocess.Popen(command, **pipes) as server:
        try:
            send(1, "noisy")
            assert json.loads(server.stdout.readline())["id"] == 1
            server.stdin.write(b"\n\xff not JSON\n")
            send(2, "write_rows", folder=str(tmp_path))
            asyncio.run(until((tmp_path / "entered").exists))
            for name in pipes:
                getattr(server, name).close()
            server.send_signal(signal.SIGTERM)
            asyncio.run(stopped())
        finally:
            (tmp_path / "go").touch()
        assert server.wait(AMPLE_S) == 0
    assert rows(tmp_path) == ["debit", "credit"]


@pytest.mark.parametrize("revision", [OLD, NEW])
async def test_results_errors_and_progress(http_server, revision):
    heard = []

    async def on_progress(count, total, message):
        heard.append((count, message))

    async with Client(http_server.url, mode=MODES[revision]) as client:
        listed = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert list(listed["listen"].input_schema["properties"]) == ["folder"]
        result = await client.call_tool("whoami", progress_callback=on_progress)
        assert json.loads(result.content[0].text) == {"principal": "local"}
        await until(lambda: heard == [(1, "one"), (2, "two")])
        failed = await client.call_tool("fail")
        assert (failed.is_error, failed.content[0].text) == (True, "It broke.")
        invalid = await client.call_tool("fail", {"count": "many"})
        assert invalid.is_error and "never started" in invalid.content[0].text
        with pytest.raises(MCPError, match="Unknown tool: nope"):
            await client.call_tool("nope")


async def test_an_operator_lists_stops_and_approves_served_calls(http_server, tmp_path):
    async with Client(http_server.url) as client, Runtime(http_server.journal) as runtime:
        task, _ = await begin(client, "listen", tmp_path)
        [listed] = [work for work in await runtime.work() if work.name == "listen"]
        assert (await runtime.cancel(listed.id, principal=Operator("ops"))).confirmed
        assert (await task).is_error and (tmp_path / "reason").read_text() == "operator"
        task = asyncio.create_task(client.call_tool("guarded"))
        [approval] = await until(runtime.approvals)
        await runtime.approve(approval.id)
        assert not (await task).is_error


@pytest.mark.parametrize("revision", [OLD, NEW])
async def test_our_clients_stop_reaches_the_served_tool(http_server, runtime, tmp_path, revision):
    source = mcp_server("own", url=http_server.url, protocol=revision)
    async with entered(runtime, source, Call("own_listen", {"folder": str(tmp_path)})) as turn:
        assert (await turn.cancel()).work[-1].outcome == "unknown"
    reason = tmp_path / "reason"
    await until(lambda: reason.exists() and reason.read_text() == "user")


async def test_an_agent_is_one_tool_whose_cancel_stops_its_turn(tmp_path, errors, runtime):
    steps = [searched(), Call("build", {"folder": str(tmp_path)})]
    with ScriptedModel(steps) as scripted:
        env = {"SCRIPTED_URL": scripted.base_url}
        async with over_stdio("served_agent.py:agent", NEW, errors=errors, **env) as client:
            assert (await client.list_tools()).tools[0].description == "Builds things."
            answer, link = (await client.call_tool("builder", {"prompt": "Hi"})).content
            assert (answer.text, link.uri) == (TEXT, PAGE)
            task = asyncio.create_task(client.call_tool("builder", {"prompt": "Build."}))
            await until((tmp_path / "entered").exists)
            turn = await runtime.turn((await runtime.work())[0].id)
            await cancel(task)
            result = await turn.result()
    assert (result.status, result.calls[0].outcome) == ("cancelled", "cancelled")
    assert not alive((tmp_path / "entered").read_text()) and not (tmp_path / "built").exists()


async def test_http_follows_the_access_rules_and_drains_on_term(tmp_path):
    @contextlib.asynccontextmanager
    async def client_with(key, revision):
        async with (
            httpx2.AsyncClient(headers={"authorization": f"Bearer {key}"}, timeout=AMPLE_S) as http,
            Client(streamable_http_client(url, http_client=http), mode=MODES[revision]) as client,
        ):
            yield client

    async def post(key="", **headers):
        info = {"name": "test", "version": "1"}
        params = {"protocolVersion": OLD, "capabilities": {}, "clientInfo": info}
        body = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": params}
        headers |= {"accept": "application/json, text/event-stream"}
        headers |= {"authorization": f"Bearer {key}"} if key else {}
        return await plain.post(url, json=body, headers=headers)

    with http_process(tmp_path, "served.py:tools", "--allow-host", "tools.test") as server:
        url = server.url
        async with Runtime() as runtime, httpx2.AsyncClient(timeout=AMPLE_S) as plain:
            assert (await post()).status_code == 200
            assert (await post(host="other.test")).status_code == 403
            assert (await post(origin="http://other.test")).status_code == 403
            journal = await hosting.journal_of(runtime)
            alice, bob = [
                (await journal.write(lambda s, n=name: keys.create(s, n, operator=False)))[1]
                for name in ("alice", "bob")
            ]
            assert [(await post(key)).status_code for key in ("", "wrong")] == [401, 401]
            opened = await post(alice, host="tools.test")
            session = {"mcp-session-id": opened.headers["mcp-session-id"]}
            for key, status in [(bob, 404), (alice, 200)]:
                headers = session | {"authorization": f"Bearer {key}"}
                assert (await plain.delete(url, headers=headers)).status_code == status
            async with client_with(alice, NEW) as hers, client_with(bob, OLD) as his:
                assert "alice" in (await hers.call_tool("whoami")).content[0].text
                assert "bob" in (await his.call_tool("whoami")).content[0].text
            async with client_with(alice, NEW) as hers, client_with(bob, NEW) as his:
                write, _ = await begin(hers, "transfer", tmp_path)
                await states(hers, "running")
                await states(his)
                server.terminate()
                assert "still running" in (await write).content[0].text
        assert server.poll() is None
        (tmp_path / "go").touch()
        assert server.wait(AMPLE_S) == 0
    assert rows(tmp_path) == ["debit", "credit"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["served.py:missing"], "served has no 'missing'."),
        (["served.py:tools", "--port", "1"], "go with --http"),
    ],
)
def test_wrong_usage_is_one_line_on_stderr(arguments, cause):
    run = subprocess.run(
        pullcord_mcp(*arguments), stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert (run.returncode, run.stdout) == (2, "") and cause in run.stderr
