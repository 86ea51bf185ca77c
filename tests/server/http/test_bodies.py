"""What a request's body may cost, and the forms that clients send back."""

import asyncio
import contextlib
import itertools
import json
import threading

import pydantic
import pytest
import uvicorn

from pullcord.core.json_size import MAX_JSON_VALUES
from pullcord.models.wire.encoder import MESSAGES_AT_ONCE
from pullcord.models.wire.history import History
from pullcord.runtime.requests import deltas
from pullcord.server import create_app, process
from pullcord.server.app import lifecycle_of
from pullcord.server.http import guard
from pullcord.server.protocols.ag_ui.request import RunAgentInput
from pullcord.server.protocols.native.turns import StartTurn
from pullcord.server.protocols.openai import history
from pullcord.server.protocols.openai.chat import CreateCompletion
from pullcord.server.protocols.vercel.request import ChatRequest
from pullcord.testing import Hold
from tests.server.served_agents import make
from tests.server.support import WAIT_S, Endpoint, until

ROUTES = ["/v1/turns", "/v1/responses", "/v1/agents/helper/chat", "/v1/agents/helper/ag-ui"]


@pytest.fixture
async def server(stage, runtime):
    """The app, served with the command's own settings."""
    app = create_app(make(stage.model), runtime=runtime, drain=0)
    listener, url = await process.listen(lifecycle_of(app).access, "127.0.0.1", 0)
    running = uvicorn.Server(process.config_for(app, timeout_graceful_shutdown=1))
    running.capture_signals = contextlib.nullcontext
    serving = asyncio.create_task(running.serve([listener]))
    yield Endpoint(url)
    running.should_exit = True
    await serving


@contextlib.asynccontextmanager
async def sending(server, data):
    reader, writer = await asyncio.open_connection("127.0.0.1", server.url.rpartition(":")[2])
    with contextlib.closing(writer):
        writer.write(data)
        async with asyncio.timeout(WAIT_S):
            yield reader, writer


def head(path, length):
    return f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {length}\r\n\r\n".encode()


async def test_too_many_values_are_refused_before_the_rest_has_come(server):
    for path, each in zip(ROUTES, [b"[],", b"[", b'{"a":', b"0,"], strict=True):
        beginning = head(path, 16_000_000) + b"[" + each * (MAX_JSON_VALUES + 1)
        async with sending(server, beginning) as (reader, _):
            assert b" 413 " in await reader.readuntil(b"JSON values")


async def test_very_long_numbers_count_as_many_values(server):
    beginning = head(ROUTES[0], 16_000_000) + b"[" + (b"9" * 4000 + b",") * 601
    async with sending(server, beginning) as (reader, _):
        assert b" 413 " in await reader.readuntil(b"digits")


async def test_a_body_in_tiny_chunks_is_read_a_little_at_a_time(server, monkeypatch):
    sizes, receive = [], process._Connection.data_received

    def measured(connection, data):
        sizes.append(len(data))
        receive(connection, data)

    monkeypatch.setattr(process._Connection, "data_received", measured)
    text = json.dumps({"agent": "helper", "prompt": "Go" * 1500})
    chunks = "".join(f"1\r\n{each}\r\n" for each in text)
    headers = "host: localhost\r\ncontent-type: application/json\r\ntransfer-encoding: chunked"
    request = f"POST {ROUTES[0]} HTTP/1.1\r\n{headers}\r\n\r\n{chunks}0\r\n\r\n"
    async with sending(server, request.encode()) as (reader, _):
        await reader.readuntil(b"Done.")
    assert max(sizes) <= 4096


async def test_a_long_history_is_worked_on_in_steps_and_arrives_whole(
    http, stage, runtime, monkeypatch
):
    threads, lengths, convert, update = [], [0], history.as_history, History.update

    def converted(messages):
        threads.append(threading.current_thread())
        return convert(messages)

    def encoded(self, messages):
        lengths.append(len(messages))
        update(self, messages)

    monkeypatch.setattr(history, "as_history", converted)
    monkeypatch.setattr(History, "update", encoded)
    monkeypatch.setattr(deltas, "_MAX_TEXTS", 100)
    monkeypatch.setattr(deltas, "_MAX_DEFLATED_BYTES", 100)
    said = [(("user", "assistant")[n % 2], f"Message {n}") for n in range(1101)]
    messages = [{"role": role, "content": text} for role, text in said]
    reply = await http.post("/v1/chat/completions", json={"model": "helper", "messages": messages})
    assert stage.said()[-len(said) :] == said
    assert threads and threading.current_thread() not in threads
    assert max(after - before for before, after in itertools.pairwise(lengths)) == MESSAGES_AT_ONCE
    [kept] = await runtime.requests(reply.json()["id"])
    assert kept.body == stage.requests[0].json


async def test_what_is_inside_a_string_is_no_value(http):
    messages = [{"role": "user", "content": "Hi", "name": '\\"[],' * 2 * MAX_JSON_VALUES}]
    reply = await http.post("/v1/chat/completions", json={"model": "helper", "messages": messages})
    assert reply.status_code == 200


async def test_the_values_in_calls_arguments_count_together(http):
    arguments = json.dumps({"a": [0] * (MAX_JSON_VALUES // 2)})
    call = {"type": "function_call", "name": "f", "call_id": "c", "arguments": arguments}
    reply = await http.post("/v1/responses", json={"model": "helper", "input": [call] * 3})
    assert reply.status_code == 413 and "arguments" in reply.text


async def test_a_slow_body_is_refused(server, monkeypatch):
    monkeypatch.setattr(guard, "BODY_TIMEOUT_S", 0.01)
    async with sending(server, head(ROUTES[0], 10) + b"{") as (reader, _):
        assert b" 408 " in await reader.readuntil(b"body_timeout")


async def test_a_connection_that_brings_no_request_is_closed(server, stage, monkeypatch):
    stage.play([Hold(), "Late."])
    monkeypatch.setattr(process, "HEADERS_TIMEOUT_S", 0.2)
    async with server.http() as http:
        slow = asyncio.create_task(http.post(ROUTES[0], json={"agent": "helper", "prompt": "Go"}))
        await until(lambda: stage.requests or slow.done())
        for unfinished in (b"", b"GET /health HTTP/1.1\r\nhost: loc"):
            async with sending(server, unfinished) as (reader, _):
                assert await reader.read() == b""
        async with sending(server, head(ROUTES[0], 10**9)) as (reader, writer):
            await reader.readuntil(b"}}")
            writer.write(b"more of the refused body")
            with contextlib.suppress(ConnectionResetError):
                assert await reader.read() == b""
        stage.release()
        assert (await slow).json()["output"] == "Late."


@pytest.mark.parametrize("more", [b"a" * 1000, b"a" * 995 + b"\r\nx: "], ids=["one", "many"])
async def test_headers_have_a_size_limit(server, more):
    start = b"GET /health HTTP/1.1\r\nhost: localhost\r\nx: "
    async with sending(server, start + more * 64 + b"\r\n\r\n") as (reader, _):
        assert b" 200 " in await reader.readline()
    async with sending(server, start + more * 66) as (reader, _):
        assert b" 400 " in await reader.readline()
        await reader.readuntil(b"headers can have 64 KiB")


async def test_a_small_body_of_very_many_values_is_refused(http):
    body = {"model": "helper", "messages": [[1] * (MAX_JSON_VALUES // 2)] * 2}
    reply = await http.post("/v1/chat/completions", json=body)
    assert (reply.status_code, reply.json()["error"]["code"]) == (413, "body_too_large")


@pytest.mark.parametrize(
    "messages",
    [
        [1] * 100,
        [{"role": "user", "content": [1] * 100}],
        [{"role": "assistant", "tool_calls": [1] * 100}],
    ],
)
def test_validation_stops_at_a_lists_first_bad_item(messages):
    with pytest.raises(pydantic.ValidationError) as raised:
        CreateCompletion(model="helper", messages=messages)
    assert raised.value.error_count() <= 2


MANY = dict.fromkeys(map(str, range(1000)), 1)
RUN = {"threadId": "c", "runId": "r", "messages": []}


@pytest.mark.parametrize(
    ("model", "given"),
    [
        (StartTurn, MANY),
        (CreateCompletion, {"metadata": MANY}),
        (CreateCompletion, {"stream_options": MANY}),
        (ChatRequest, {"tools": MANY}),
        *((RunAgentInput, {**RUN, name: [{}] * 1000}) for name in ("tools", "context", "resume")),
    ],
)
def test_a_thousand_faults_do_not_make_a_thousand_errors(model, given):
    with pytest.raises(pydantic.ValidationError) as raised:
        model.model_validate(given)
    assert raised.value.error_count() < 100


async def test_a_message_may_spell_out_its_unused_fields_as_null(http):
    unused = dict.fromkeys(("name", "tool_calls", "tool_call_id", "function_call"))
    body = {"model": "helper", "messages": [{"role": "user", "content": "Hi", **unused}]}
    reply = await http.post("/v1/chat/completions", json=body)
    assert reply.json()["choices"][0]["message"]["content"] == "Done."


async def test_only_the_last_user_message_has_to_say_something(http, stage):
    empty, full = ({"role": "user", "content": text} for text in ("", "Hi"))
    for messages, status in [([empty, full], 200), ([full, empty], 400)]:
        body = {"model": "helper", "messages": messages}
        assert (await http.post("/v1/chat/completions", json=body)).status_code == status
    assert [request.prompt for request in stage.requests] == ["Hi"]


async def test_health_answers_a_head_request(http):
    assert (await http.head("/health")).status_code == 200
