"""Servers that are down, slow, old or not quite valid."""

import asyncio
import json

import pytest

from pullcord import Agent, PullcordError
from pullcord.runtime.api.runtime import lifecycle_of
from pullcord.testing import Call, ScriptedModel
from pullcord.tools import mcp_server
from tests.tools.mcp.plain_server import NEW, OLD, text
from tests.tools.mcp.support import AMPLE_S, call, entered, run, until

REFUSAL = {"error": {"code": -32601, "message": "Method not found"}}
MALFORMED = [
    ({"result": None}, "its result is null"),
    ({"result": "done"}, 'its result is "done"'),
    ({"result": [1]}, "its result is [1]"),
    ({"error": "No luck."}, 'its error is "No luck."'),
    ({"error": {"message": "No luck."}}, "No luck."),
    ({}, "neither a result nor an error"),
    ('{"jsonrpc": "2.0", "id": ID, "result": {"content": [', "cannot be parsed"),
]


@pytest.mark.parametrize("transport", ["stdio", "sse"])
async def test_a_malformed_answer_ends_its_call_with_the_cause(runtime, peer, transport):
    asked = [Call("echo", {"answer": answer}) for answer, _ in MALFORMED]
    calls = await run(runtime, peer(transport).source, asked)
    for made, (_, cause) in zip(calls, MALFORMED, strict=True):
        assert made.outcome == "failed" and "not valid MCP" in made.text and cause in made.text


async def test_a_malformed_http_reply_ends_its_call_too(runtime, peer):
    made = await call(runtime, peer("http").source, "echo", answer={"result": None})
    assert made.outcome == "unknown" and "not valid MCP" in made.text


async def test_an_odd_answer_that_can_be_read_is_read(runtime, peer):
    ok = json.dumps(text("ok"))
    cases = [
        (f'{{"id": ID, "result": {ok}}}', "ok"),
        (f'{{"jsonrpc": "2.0", "id": ID, "result": {ok}, "error": null}}', "ok"),
        (f'[{{"jsonrpc": "2.0", "id": ID, "result": {ok}}}]', "ok"),
        (f'Working...{{"jsonrpc": "2.0", "id": ID, "result": {ok}}}', "ok"),
        (f'{{"id": ID, "level": "info"}}\n{{"jsonrpc": "2.0", "id": ID, "result": {ok}}}', "ok"),
        ('{"id": ID, "result": {"content": "a\\ud800"}}', "a?"),
        ({"result": {"structuredContent": [1, 2]}}, "[1, 2]"),
        ({"result": {"toolResult": {"n": 1}}}, '{"toolResult": {"n": 1}}'),
        ({"result": {"content": [{"type": "json", "json": 1}]}}, '{"type": "json", "json": 1}'),
        ({"result": {"content": [{"type": "text", "text": "ok", "annotations": 1}]}}, "ok"),
    ]
    calls = await run(runtime, peer().source, [Call("echo", {"answer": a}) for a, _ in cases])
    assert [(c.outcome, c.text) for c in calls] == [("completed", said) for _, said in cases]


async def test_an_errors_data_reaches_the_model(runtime, peer):
    error = {"code": -32602, "message": "Invalid params", "data": {"missing": "city"}}
    made = await call(runtime, peer("http").source, "echo", answer={"error": error})
    assert (made.outcome, made.text) == ("failed", 'Invalid params\n{"missing": "city"}')


async def test_an_odd_tool_is_mended_or_left_out_with_a_warning(runtime, peer, caplog):
    server, city = peer("http", approval=["array"]), {"city": {"type": "string"}}
    schemas = {
        "fine": {"type": "object"},
        "empty": {},
        "null": None,
        "untyped": {"properties": city, "required": True},
        "encoded": json.dumps({"type": "object", "properties": city}),
        "array": {"type": "array"},
    }
    listed = [{"name": n, "inputSchema": s, "outputSchema": {}} for n, s in schemas.items()]
    server.http.plain.canned["tools/list"] = {"result": {"tools": [*listed, {"title": "?"}]}}
    assert (await call(runtime, server.source, "empty")).outcome == "completed"
    tools = server.source.tools(lifecycle_of(runtime).services.executor)
    assert {tool.name: tool.spec.parameters["properties"] for tool in tools} == {
        **{name: {} for name in ("fine", "empty", "null")},
        **dict.fromkeys(("untyped", "encoded"), city),
    }
    assert [name for name in schemas if repr(name) not in caplog.text] == ["fine"]
    assert "a tool with no name" in caplog.text


@pytest.mark.parametrize(("revision", "protocol"), [(OLD, "auto"), (NEW, "auto"), (NEW, NEW)])
async def test_a_server_with_no_tools_adds_none(runtime, peer, revision, protocol):
    server = peer("http", revision, protocol=protocol)
    stateless = {"supportedVersions": [NEW], "resultType": "complete", "ttlMs": 0}
    greeting = (
        stateless | {"cacheScope": "private"} if revision == NEW else {"protocolVersion": OLD}
    )
    server.http.plain.canned = {
        "server/discover" if revision == NEW else "initialize": {
            "result": greeting | {"capabilities": {}}
        },
        "tools/list": REFUSAL,
    }
    assert "There are no tools." in (await call(runtime, server.source, "echo")).text


async def test_a_server_that_declares_tools_must_list_them(runtime, peer):
    server = peer("http")
    server.http.plain.canned["tools/list"] = REFUSAL
    with pytest.raises(PullcordError, match=r"did not start: it failed .Method not found"):
        await run(runtime, server.source)


async def test_a_server_that_dies_of_the_probe_gets_the_handshake(runtime, peer):
    server = peer(env={"DIES_OF_PROBE": "1"})
    assert (await call(runtime, server.source, "echo")).outcome == "completed"
    assert len(server.pids()) == 2


def rpc_error(message):
    return json.dumps({"jsonrpc": "2.0", "id": None, "error": {"code": -32000, "message": message}})


@pytest.mark.parametrize(
    ("status", "kind", "body", "outcome"),
    [
        (
            400,
            "application/json",
            rpc_error("Bad Request: No valid session id provided"),
            "not_started",
        ),
        (400, "application/json", rpc_error("Bad Request: Server not initialized"), "not_started"),
        (400, "text/html", "Invalid or missing session id", "not_started"),
        (401, "text/plain", "Unauthorized: Session not found", "not_started"),
        (400, "text/plain", "", "unknown"),
        (200, "application/json", rpc_error("Session expired"), "failed"),
    ],
)
async def test_a_forgotten_session_is_replaced_however_that_is_said(
    runtime, peer, status, kind, body, outcome
):
    server = peer("http")
    await run(runtime, server.source)
    server.http.session, server.http.for_old_session = "second", (status, kind, body)
    calls = await run(runtime, server.source, Call("fail"), Call("echo"))
    assert [each.outcome for each in calls] == [outcome, "completed"]
    assert server.calls() == ["echo"]


async def test_a_tools_own_word_of_a_session_costs_none(runtime, peer):
    server, error = peer("http"), {"code": -32000, "message": "Invalid session: no such browser"}
    calls = await run(
        runtime, server.source, Call("echo", {"answer": {"error": error}}), Call("echo")
    )
    assert [each.outcome for each in calls] == ["failed", "completed"]
    assert len(server.got("initialize")) == 1


@pytest.mark.parametrize("transport", ["http", "sse"])
@pytest.mark.parametrize("variable", ["HTTP_PROXY", "all_proxy"])
async def test_loopback_is_reached_past_a_proxy(runtime, peer, monkeypatch, transport, variable):
    server, proxy = peer(transport), peer("http")
    for name in ("NO_PROXY", "no_proxy", "http_proxy"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(variable, proxy.http.url.removesuffix("/mcp"))
    assert (await call(runtime, server.source, "echo")).outcome == "completed"
    assert (server.calls(), proxy.got()) == (["echo"], [])


async def test_a_server_that_is_down_costs_only_its_own_tools(runtime, peer, caplog):
    good, flaky = peer("http"), peer("http", prefix="flaky_", required=False)
    flaky.http.status = 503
    sources = [mcp_server("absent", command=["no-such-program"]), flaky.source, good.source]
    with ScriptedModel([[Call("echo"), Call("flaky_echo")], "."] * 2) as scripted:
        agent = Agent(scripted.model, tools=sources)
        first = await agent.run("Go.", runtime=runtime)
        flaky.http.status = None
        second = await agent.run("Go.", runtime=runtime)
    assert [each.outcome for each in first.calls] == ["completed", "not_started"]
    assert [each.outcome for each in second.calls] == ["completed", "completed"]
    assert "'absent' did not start" in caplog.text and "HTTP status 503" in caplog.text


@pytest.mark.parametrize(("guarded", "outcome"), [("fail", "completed"), ("fial", "not_started")])
async def test_a_slow_server_joins_a_turn_that_began_without_it(
    runtime, peer, tmp_path, caplog, guarded, outcome
):
    gate = tmp_path / "gate"
    slow = peer(
        env={"STARTS_AFTER": str(gate)}, required=False, start_wait=0.01, approval=[guarded]
    )

    async def let_it_start():
        gate.touch()
        executor = lifecycle_of(runtime).services.executor
        await until(lambda: slow.source.tools(executor) or "None of them" in caplog.text)

    with ScriptedModel([Call("let_it_start"), Call("echo"), "."]) as scripted:
        agent = Agent(scripted.model, tools=[slow.source, let_it_start])
        calls = (await agent.run("Go.", runtime=runtime)).calls
    assert "is still starting" in caplog.text and calls[1].outcome == outcome


@pytest.mark.parametrize("transport", ["auto", "sse"])
async def test_the_older_transport_calls_and_cancels(runtime, peer, transport):
    server = peer("sse")
    source = mcp_server("old", url=server.http.url, prefix="", transport=transport)
    async with entered(runtime, source, Call("hang")) as turn:
        receipt = await turn.cancel()
    assert not receipt.confirmed and receipt.work[-1].outcome == "unknown"
    assert (await call(runtime, source, "echo", text="é")).text == "é"
    assert len(server.got("notifications/cancelled")) == len(server.got("initialize")) == 1


async def test_on_the_older_transport_a_failed_post_costs_one_call(runtime, peer):
    server = peer("sse")
    await run(runtime, server.source)
    for status, outcome in [(500, "unknown"), (429, "not_started"), (None, "completed")]:
        server.http.status = status
        assert (await call(runtime, server.source, "echo")).outcome == outcome
    async with entered(runtime, server.source, Call("hang")) as turn:
        server.http.hang_up.set()
        assert (await turn.result()).calls[0].outcome == "unknown"
    assert (await call(runtime, server.source, "echo")).outcome == "completed"


async def test_on_the_older_transport_a_redirect_is_followed_or_costs_one_call(runtime, peer):
    server = peer("sse")
    await run(runtime, server.source)
    server.http.redirect = 302  # As to a page for logging in. Following it would drop the body.
    made = await asyncio.wait_for(call(runtime, server.source, "fail"), AMPLE_S)
    assert made.outcome == "unknown" and "302" in made.text
    server.http.redirect = 307
    assert (await call(runtime, server.source, "echo")).outcome == "completed"
    assert (server.calls(), len(server.got("initialize"))) == (["echo"], 1)


async def test_a_wrong_address_is_reported_as_the_first_transport_saw_it(runtime, peer):
    server = peer("http")
    server.http.status = 404
    with pytest.raises(PullcordError, match="it answered with HTTP status 404"):
        await run(runtime, server.source)
