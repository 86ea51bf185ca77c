"""Names under .invalid resolve nowhere, so only the proxy that a test starts can serve them."""

import asyncio
import base64
import contextlib
import gzip
import os
import socket
import ssl
from urllib.parse import urlsplit

import pytest
import trustme
import uvloop

from pullcord.core.errors import ErrorKind, ModelError, UsageError
from pullcord.core.messages import UserMessage
from pullcord.core.outcomes import Outcome
from pullcord.models import Model
from pullcord.models.http import attempt
from pullcord.models.http.transport import Network, Pool
from pullcord.models.wire import sse
from pullcord.models.wire.body import Body
from pullcord.testing import Drop, Hold, HttpError, ScriptedModel, StreamError
from tests.models.support import delta, failure, frames, rigged

KEY = "sk-0123456789abcdef"


@pytest.fixture(autouse=True)
def no_network_settings(monkeypatch):
    for name in list(os.environ):
        if name.upper().endswith(("_PROXY", "CA_BUNDLE")) or name.startswith("SSL_CERT"):
            monkeypatch.delenv(name)


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    ca, bundle = trustme.CA(), tmp_path_factory.mktemp("ca") / "ca.pem"
    ca.cert_pem.write_to_path(bundle)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    ca.issue_cert("127.0.0.1", "model.invalid").configure_cert(context)
    return str(bundle), context


@contextlib.asynccontextmanager
async def serving(handle):
    """A bare TCP server. Gives its host and port."""
    tasks = []

    async def run(reader, writer):
        tasks.append(asyncio.current_task())
        with (
            contextlib.closing(writer),
            contextlib.suppress(OSError, EOFError, asyncio.CancelledError),
        ):
            await handle(reader, writer)

    server = await asyncio.start_server(run, "127.0.0.1", 0)
    try:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
    finally:
        server.close()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks)


def relay_to(scripted, heads):
    """A proxy that sends everything to `scripted`, and notes each connection's first head."""

    async def pipe(reader, writer):
        with contextlib.closing(writer):
            while data := await reader.read(2**16):
                writer.write(data)

    async def handle(reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        heads.append(head.decode())
        far = await asyncio.open_connection("127.0.0.1", urlsplit(scripted.base_url).port)
        if head.startswith(b"CONNECT"):
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        else:
            far[1].write(head)
        await asyncio.gather(pipe(reader, far[1]), pipe(far[0], writer))

    return handle


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"])
async def test_a_custom_bundle_is_trusted(variable, authority, monkeypatch):
    monkeypatch.setenv(variable, authority[0])
    async with rigged(["Secure", ["Half", Hold()]], tls=authority[1]) as rig:
        assert (await rig.ask()).message.text == "Secure"
        task = rig.start()
        await rig.scripted.holding(1)
        task.cancel()
        await rig.scripted.disconnected(1)


@pytest.mark.parametrize("secure", [False, True])
@pytest.mark.parametrize("new_loop", [asyncio.new_event_loop, uvloop.new_event_loop])
def test_a_piece_wakes_no_task_and_its_connection_is_handed_back(
    new_loop, secure, authority, monkeypatch
):
    monkeypatch.setenv("SSL_CERT_FILE", authority[0])
    whole, broken = ["One", Hold(), " two"], ["Lost", Hold(), Drop()]
    script = [whole, broken, "Again", whole, ["Half", Hold()]]

    async def main():
        async with rigged(script, tls=authority[1] if secure else None) as rig:
            tasks = {}

            def text(piece):
                tasks[piece] = asyncio.current_task()
                if piece in ("One", "Lost"):
                    rig.scripted.release(len(rig.requests) - 1)

            rig.seen.text = text
            replies = [(await rig.ask()).message.text for _ in range(3)]
            assert replies == ["One two", "Again", "One two"] and tasks[" two"] is None
            asking = rig.start()
            await rig.scripted.holding(4)
            asking.cancel()
            await rig.scripted.disconnected(4)

    with asyncio.Runner(loop_factory=new_loop) as runner:
        runner.run(main())


async def test_an_untrusted_certificate_fails_at_once_with_the_remedy(authority):
    async with rigged(["Never"], tls=authority[1]) as rig:
        assert "SSL_CERT_FILE" in await failure(rig, ErrorKind.TRANSPORT)
    assert not rig.requests
    assert not rig.clock.sleeps


async def test_a_missing_bundle_is_named(authority, monkeypatch, tmp_path):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "gone.pem"))
    async with rigged([], tls=authority[1]) as rig:
        with pytest.raises(UsageError, match=r"gone\.pem.*SSL_CERT_FILE"):
            await rig.client.prepare(rig.model)


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_proxy_variables_are_honoured(scheme, authority, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", authority[0])
    heads, tls = [], authority[1] if scheme == "https" else None
    async with (
        rigged(["Proxied"], tls=tls, base_url=f"{scheme}://model.invalid/v1", api_key=KEY) as rig,
        serving(relay_to(rig.scripted, heads)) as proxy,
    ):
        monkeypatch.setenv(f"{scheme.upper()}_PROXY", f"http://me:pw@{proxy}")
        assert (await rig.ask()).message.text == "Proxied"
    (head,) = heads
    assert head.startswith("CONNECT model.invalid:443" if tls else "POST http://model.invalid/v1")
    assert base64.b64encode(b"me:pw").decode() in head
    assert (KEY in head) == (scheme == "http")


async def test_a_proxy_that_refuses_is_named_without_its_password(monkeypatch):
    async def refuse(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 407 No\r\nContent-Length: 0\r\n\r\n")

    async with rigged([], base_url="https://model.invalid/v1") as rig, serving(refuse) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", f"http://me:hunter2@{proxy}")
        error = await failure(rig, ErrorKind.TRANSPORT)
    assert f"proxy http://{proxy}: it answered 407" in error
    assert "hunter2" not in error


def test_loopback_and_no_proxy_hosts_go_direct_and_socks_is_refused(monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "socks5://proxy.invalid")
    monkeypatch.setenv("NO_PROXY", ".inside.invalid")
    for host in ("localhost", "127.0.0.1:8080", "[::1]", "model.inside.invalid"):
        assert Network(f"http://{host}/v1").proxy is None
    with pytest.raises(UsageError, match="HTTP_PROXY"):
        Network("http://model.invalid/v1")


async def test_netrc_is_not_read(monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password pw\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    async with rigged(["Hi"], api_key="") as rig:
        await rig.ask()
    assert "authorization" not in rig.requests[0].headers


async def test_a_cookie_is_not_sent_back():
    script = [HttpError(500, headers={"set-cookie": "user=alice"}), "Hi"]
    async with rigged(script) as rig:
        # By name, because aiohttp's usual jar ignores the cookies of a bare address.
        address = rig.model.base_url.replace("127.0.0.1", "localhost")
        await rig.another_turn(Model(str(rig.model), base_url=address)).ask()
    assert "cookie" not in rig.requests[1].headers


async def test_a_request_that_dies_on_a_reused_connection_is_not_resent_unseen():
    body, received = frames(delta("stop", content="Hi"), "[DONE]").data, []

    async def answer_once(reader, writer):
        received.append(await reader.readuntil(b"}}"))
        writer.write(f"HTTP/1.1 200 OK\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)
        received.append(await reader.readuntil(b"}}"))

    async with (
        serving(answer_once) as host,
        rigged([], base_url=f"http://{host}/v1", retries=0) as rig,
    ):
        await rig.ask()
        await failure(rig, ErrorKind.TRANSPORT)
    assert len(received) == 2


async def test_a_redirect_is_not_followed():
    with ScriptedModel(["Elsewhere"]) as elsewhere:
        location = f"{elsewhere.base_url}/chat/completions"
        async with rigged([HttpError(307, headers={"location": location})]) as rig:
            assert location in await failure(rig, ErrorKind.INVALID)
    assert not elsewhere.requests


@pytest.mark.parametrize(
    "step",
    [
        HttpError(401, f"Bad key {KEY} for team-secret-7"),
        HttpError(401, body="x" * 290 + KEY),
        HttpError(401, body={"error": {"code": KEY}}),
        StreamError(ErrorKind.AUTH, f"Bad header: Bearer {KEY}"),
    ],
    ids=["message", "at the cut", "code", "in a stream"],
)
async def test_keys_are_redacted_from_what_a_provider_says(step):
    async with rigged([step], api_key=KEY, extra_headers={"X-Auth": "team-secret-7"}) as rig:
        told = await failure(rig, ErrorKind.AUTH) + repr(rig.seen.events)
    assert KEY[:5] not in told
    assert "team-secret" not in told


async def test_a_cancel_during_the_tls_handshake_closes_the_socket(authority, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", authority[0])
    greeted, closed = asyncio.Event(), asyncio.Event()

    async def never_answer(reader, writer):
        await reader.read(1)
        greeted.set()
        try:
            await reader.read()
        finally:
            closed.set()

    async with serving(never_answer) as host, rigged([], base_url=f"https://{host}/v1") as rig:
        task = rig.start()
        await greeted.wait()
        task.cancel()
        await asyncio.wait_for(closed.wait(), 20)
        await asyncio.wait([task])
    assert [attempt.outcome for attempt in rig.seen.attempts] == [Outcome.CANCELLED]


async def test_a_cancel_discards_a_request_that_the_server_has_stopped_reading():
    size, loop = 32 * 2**20, asyncio.get_running_loop()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        async with rigged([], base_url=f"http://127.0.0.1:{listener.getsockname()[1]}/v1") as rig:
            task = rig.start(UserMessage.of("x" * size))
            connection, _ = await loop.sock_accept(listener)
            with connection, contextlib.suppress(ConnectionError):
                received = len(await loop.sock_recv(connection, 2**12))
                task.cancel()
                await asyncio.wait([task])
                while data := await loop.sock_recv(connection, 2**20):
                    received += len(data)
    assert 0 < received < size


@pytest.mark.parametrize(("server", "connections"), [("other", 1), ("llama.cpp", 3)])
async def test_connections_are_reused_except_with_llama_cpp(server, connections):
    body, accepted = frames(delta("stop", content="Hi"), "[DONE]").data, []

    async def answer(reader, writer):
        accepted.append(writer)
        while await reader.readuntil(b"}}"):
            head = f"HTTP/1.1 200 OK\r\nServer: {server}\r\nContent-Length: {len(body)}\r\n\r\n"
            writer.write(head.encode() + body)

    async with serving(answer) as host, rigged([], base_url=f"http://{host}/v1") as rig:
        for _ in range(3):
            await rig.ask()
    assert len(accepted) == connections
    assert len(rig.seen.attempts) == 3


async def test_interim_responses_are_passed_over_and_a_body_may_be_compressed_and_unsized():
    async def answer(reader, writer):
        await reader.readuntil(b"}}")
        writer.write(b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Early Hints\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\nConnection: close\r\n\r\n")
        writer.write(gzip.compress(frames(delta("stop", content="Hi"), "[DONE]").data))

    async with serving(answer) as host, rigged([], base_url=f"http://{host}/v1") as rig:
        assert (await rig.ask()).message.text == "Hi"


@pytest.mark.parametrize("kind", [b"application/json", b"text/event-stream"])
async def test_a_compressed_body_is_bounded_by_its_decoded_size(kind, monkeypatch):
    monkeypatch.setattr(attempt, "MAX_BODY_BYTES", 2**20)
    body = gzip.compress(b"data: " + b"x" * sse.MAX_FRAME_BYTES * 2, 1)

    async def answer(reader, writer):
        await reader.readuntil(b"}}")
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\nConnection: close\r\n")
        writer.write(b"Content-Type: %s\r\n\r\n" % kind + body)

    async with serving(answer) as host, rigged([], base_url=f"http://{host}/v1") as rig:
        with pytest.raises(ModelError, match=" is over "):
            await asyncio.wait_for(rig.ask(), 20)


async def test_a_connection_that_was_answered_before_the_request_was_out_is_not_reused():
    async def refuse_unread(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 413 Too Large\r\nContent-Length: 0\r\n\r\n")
        await asyncio.Event().wait()

    async with serving(refuse_unread) as host, contextlib.AsyncExitStack() as stack:
        pool, url = Pool(), f"http://{host}/v1"
        stack.push_async_callback(pool.close)
        for body in (b"x" * 32 * 2**20, b"{}"):
            response = await asyncio.wait_for(pool.post(Network(url), url, {}, Body(body, {})), 20)
            response.close()
            assert response.status == 413


async def test_a_header_cannot_start_another():
    url = "http://127.0.0.1/v1"
    with pytest.raises(UsageError, match="not one line") as refusal:
        Network(url).headers({"x-token": f"{KEY}\r\nx-other: 1"})
    assert KEY not in str(refusal.value)


async def test_extra_body_may_replace_the_messages():
    messages = [{"role": "user", "content": "Instead"}]
    async with rigged(["Hi"], extra_body={"messages": messages}) as rig:
        await rig.ask()
    assert rig.requests[0].json["messages"] == messages


async def test_a_server_that_does_not_speak_http_is_a_transport_error():
    async def babble(reader, writer):
        await reader.read(1)
        writer.write(b"SSH-2.0\r\n\r\n")

    async with serving(babble) as host, rigged([]) as rig:
        turn = rig.another_turn(Model("vllm:m", base_url=f"http://{host}/v1", retries=0))
        assert host in await failure(turn, ErrorKind.TRANSPORT)


async def test_the_pool_does_not_queue_streams():
    count = 300  # Three times aiohttp's default limit, and within a limit of 1,024 open files.
    async with rigged(lambda request: ["Hi", Hold()]) as rig:
        tasks = [rig.another_turn().start() for _ in range(count)]
        await rig.scripted.holding(count - 1)
        for task in tasks:
            task.cancel()
        for index in range(count):
            await rig.scripted.disconnected(index)
