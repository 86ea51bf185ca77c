import asyncio
import json
import os

import pytest

from pullcord.integrations import pipes


def pipe():
    reading, writing = os.pipe()
    return open(reading, "rb", buffering=0), open(writing, "wb", buffering=0)


@pytest.mark.parametrize("params, why", [([[]] * 20, "10 JSON values"), (["x" * 5000], "MiB")])
@pytest.mark.parametrize("order", ["jsonrpc id method params", "method params jsonrpc id"])
async def test_a_request_that_is_too_large_is_answered_by_its_id(monkeypatch, params, why, order):
    monkeypatch.setattr(pipes, "MAX_LINE_BYTES", 2000)
    fields = {"jsonrpc": "2.0", "id": 7, "method": "tools/call", "params": params}
    line = json.dumps({name: fields[name] for name in order.split()})
    (incoming, sent), (replies, outgoing) = pipe(), pipe()
    with incoming, replies, outgoing, sent:
        sent.write(f"{line}\n\n[1]\n".encode())
        async for passed in pipes.Pipes(incoming, outgoing, asyncio.Event(), max_values=10).lines():
            assert passed == b"[1]\n"
            reply = json.loads(await asyncio.wait_for(asyncio.to_thread(replies.readline), 30))
            sent.close()
    assert (reply["id"], reply["error"]["code"]) == (7, -32600) and why in reply["error"]["message"]


async def test_only_short_lines_pile_up_for_a_client_that_is_not_reading():
    (incoming, sent), (replies, outgoing) = pipe(), pipe()
    short, long, over = "x" * 999 + "\n", "y" * 5000 + "\n", asyncio.Event()
    with incoming, replies, outgoing, sent:
        served = pipes.Pipes(incoming, outgoing, over)
        for _ in range(500):  # Far more than a pipe holds.
            await served.write_soon(short)
        writing = asyncio.ensure_future(served.write_soon(long))
        await asyncio.sleep(0)
        waited = not writing.done()
        unread = len(short) * 500 + len(long)
        while unread:
            unread -= len(await asyncio.to_thread(replies.read, unread))
        await writing
        sent.close()
        await over.wait()
    assert waited
