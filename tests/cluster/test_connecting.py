"""Reaching Temporal: namespaces, TLS and keys."""

import asyncio
import contextlib
import ssl

import pytest
import trustme

from pullcord import Agent, PullcordError, Runtime
from pullcord.cluster import Temporal, Worker
from tests.cluster.nodes import plan, until
from tests.cluster.postgres import free_port

pytestmark = pytest.mark.cluster

KEY = "XZ" * 16
KEY_IN_HTTP2 = b"\xfc\xfd" * 16  # HPACK's code for each of those letters is one whole byte.


@contextlib.asynccontextmanager
async def tls_front(authority, port):
    """What stands before a hosted Temporal. Yields its address, and all that clients sent."""
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.verify_mode = ssl.CERT_REQUIRED
    context.set_alpn_protocols(["h2"])
    authority.configure_trust(context)
    authority.issue_cert("temporal.test").configure_cert(context)
    sent, links = bytearray(), set()

    async def pump(reader, writer, kept):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(65536):
                kept += data
                writer.write(data)

    async def link(reader, writer):
        back, forth = await asyncio.open_connection("127.0.0.1", port)
        links.add(asyncio.gather(pump(reader, forth, sent), pump(back, writer, bytearray())))

    server = await asyncio.start_server(link, "127.0.0.1", 0, ssl=context)
    yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}", sent
    server.close()
    for each in links:
        each.cancel()
    await asyncio.gather(*links, return_exceptions=True)


async def test_a_turn_crosses_mutual_tls_with_a_key_in_another_namespace(cluster, tmp_path):
    authority, files = trustme.CA(), {name: tmp_path / name for name in ("ca", "cert", "key")}
    client = authority.issue_cert("client.test")
    authority.cert_pem.write_to_path(files["ca"])
    client.cert_chain_pems[0].write_to_path(files["cert"])
    client.private_key_pem.write_to_path(files["key"])
    trust = {"tls_ca": files["ca"], "tls_server_name": "temporal.test", "api_key": KEY}
    agent = Agent(cluster.scripted.model)

    async def run(temporal):
        runtime = Runtime(cluster.journal, dispatcher=temporal)
        async with runtime, Worker(agent, runtime=runtime):
            return await agent.run(plan("Hello"), runtime=runtime)

    async with tls_front(authority, cluster.temporal.port) as (address, sent):
        with pytest.raises(PullcordError, match=f"Temporal at {address} cannot be used") as refused:
            await run(Temporal(address, api_key=KEY))  # The system does not know that authority.
        assert not sent and KEY not in str(refused.value)
        proof = {"tls_cert": files["cert"], "tls_key": files["key"]}
        result = await run(Temporal(address, namespace="other", **trust, **proof))
    assert result.output == "Hello" and KEY_IN_HTTP2 in sent

    def listed():
        return cluster.temporal.command("workflow", "list", "--namespace", "other")

    assert await until(lambda: result.id in listed())


@pytest.mark.parametrize("wrong", ["address", "namespace"])
async def test_a_worker_that_cannot_use_temporal_says_why(temporal, wrong):
    if wrong == "address":
        dispatcher, cause = Temporal(f"127.0.0.1:{free_port()}"), "(?i)refused"
    else:
        dispatcher, cause = Temporal(temporal.address, namespace="absent"), "absent is not found"
    async with Runtime(dispatcher=dispatcher) as runtime:
        with pytest.raises(PullcordError, match=cause):
            await Worker(Agent("compatible:unused"), runtime=runtime).__aenter__()
