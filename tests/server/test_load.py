import asyncio
import json
import random
import resource

import psutil
import pytest

from pullcord.runtime.api.runtime import lifecycle_of
from pullcord.server import create_app
from pullcord.testing import Call, Hold, ScriptedModel
from tests.server.served_agents import make
from tests.server.support import hosted, until

STREAMS = 500
WITH_PROCESS = 10


@pytest.mark.slow
async def test_500_streams_half_of_them_dropped_leave_nothing_behind(runtime, tmp_path):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 8192) if hard > 0 else 8192, hard))
    me, chance, go = psutil.Process(), random.Random(7), tmp_path / "go"
    dropped = set(chance.sample(range(STREAMS), STREAMS // 2))
    # A third of the drops come as soon as the request is sent, before any byte of the answer.
    early = {n for n in dropped if n >= WITH_PROCESS and chance.random() < 1 / 3}
    command = f"touch {tmp_path}/began.$$; until [ -e {go} ]; do sleep 0.2; done"

    def script(request):
        last = request.json["messages"][-1]
        if last["role"] == "tool":
            return "Some more"
        if int(last["content"]) < WITH_PROCESS:
            return ["Some ", Call("shell", {"command": command})]
        return ["Some ", Hold(), "more"]

    async def connect(number):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        messages = [{"role": "user", "content": str(number)}]
        body = json.dumps({"model": "helper", "messages": messages, "stream": True})
        writer.write(
            "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        if number in early:
            await asyncio.sleep(chance.random() / 2)
            writer.close()
        else:
            await reader.readuntil(b"Some ")
        return reader, writer

    def shells():
        pids = [int(path.suffix[1:]) for path in tmp_path.glob("began.*")]
        return [pid for pid in pids if psutil.pid_exists(pid)]

    def sockets_to(port):
        ends = ((each.laddr, each.raddr) for each in me.net_connections() if each.raddr)
        return [pair for pair in ends if port in (pair[0].port, pair[1].port)]

    async def turns_running():
        return sum(work.kind == "turn" for work in await runtime.work())

    with ScriptedModel(script) as scripted:
        app = create_app(make(scripted.model), runtime=runtime)
        async with hosted(app) as server:
            port = int(server.url.rpartition(":")[2])
            tasks = asyncio.all_tasks()
            clients = await asyncio.gather(*map(connect, range(STREAMS)))
            await until(lambda: len(shells()) == WITH_PROCESS)
            for number in chance.sample(sorted(dropped), len(dropped)):
                clients[number][1].transport.abort()
                await asyncio.sleep(0)

            async def only_the_rest_run():
                return await turns_running() == STREAMS // 2

            await until(only_the_rest_run)
            assert len(shells()) == len(set(range(WITH_PROCESS)) - dropped) < WITH_PROCESS
            go.touch()
            scripted.release()
            for number in set(range(STREAMS)) - dropped:
                reader, writer = clients[number]
                assert b'"finish_reason":"stop"' in await reader.read()
                writer.close()
            await until(lambda: asyncio.all_tasks() <= tasks and not sockets_to(port))
            assert await runtime.work() == [] == shells()
            services = lifecycle_of(runtime).services
            assert not (
                lifecycle_of(runtime).turns.runs
                or lifecycle_of(runtime).turns.jobs
                or services.journal.watchers
            )
            assert not (app._lifecycle.service._turns or app._guard.in_flight)
