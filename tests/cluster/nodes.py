"""Servers and workers as real processes, and a model whose script is the prompt."""

import asyncio
import contextlib
import inspect
import json
import os
import re
import secrets
import signal
import subprocess
import sys
import time
from pathlib import Path

import aiohttp

from pullcord import Runtime
from pullcord.core.messages import ToolMessage, UserMessage
from pullcord.journal import journal_at
from pullcord.testing import Call, Hold, ScriptedModel
from tests.simulation.checker import check_journal

ROOT = Path(__file__).parents[2]
AGENTS = "tests.cluster.agents:agent"
WAIT_S = 60


def plan(*steps):
    """A prompt. A step is a reply, or `[tool, arguments]`. A reply holds at each `|`."""
    return json.dumps(steps)


def follow_plan(request):
    messages = request.messages
    start = max(
        index
        for index, message in enumerate(messages)
        if isinstance(message, UserMessage) and message.text.startswith("[")
        if message.text.endswith("]") and message.text[1] in '["]'
    )
    steps = json.loads(messages[start].text)
    done = sum(isinstance(message, ToolMessage) for message in messages[start:])
    step = steps[done] if done < len(steps) else "done"
    if not isinstance(step, str):
        return Call(*step)
    first, *rest = step.split("|")
    return [first, *(action for piece in rest for action in (Hold(), piece))]


async def until(look, timeout_s=WAIT_S):
    """What `look` gives, once that is true. Other processes' state can only be polled."""
    give_up_at = time.monotonic() + timeout_s
    while True:
        found = look()
        if found := await found if inspect.isawaitable(found) else found:
            return found
        assert time.monotonic() < give_up_at, f"Still not so: {inspect.getsource(look)}"
        await asyncio.sleep(0.02)


class Effects:
    """What the tools of `tests.cluster.agents` have done, and in which process."""

    def __init__(self, path):
        self.path = path
        path.touch()

    def call(self, tool, word):
        return [tool, {"path": str(self.path), "word": word}]

    def release(self, word):
        Path(f"{self.path}.{word}").touch()

    @property
    def done(self):
        return [
            (word, int(pid)) for word, pid in map(str.split, self.path.read_text().splitlines())
        ]

    @property
    def words(self):
        return [word for word, _ in self.done]

    async def pid_of(self, word):
        return await until(lambda: dict(self.done).get(word))


class Node:
    def __init__(self, words, env, log):
        self._log = log
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "pullcord", *words],
                cwd=ROOT,
                env=os.environ | env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        self.pid, self.signal = self.process.pid, self.process.send_signal

    @property
    def log(self):
        return self._log.read_text()

    def wait_ready(self):
        give_up_at = time.monotonic() + WAIT_S
        while not (found := re.search(r"^(?:Serving|Running) .* on (\S+)$", self.log, re.M)):
            assert self.process.poll() is None and time.monotonic() < give_up_at, self.log
            time.sleep(0.02)
        self.url = found[1]

    async def exited(self):
        await until(lambda: self.process.poll() is not None)
        return self.process.returncode

    def kill(self):
        self.signal(signal.SIGKILL)
        self.process.wait()

    @contextlib.asynccontextmanager
    async def open(self, method, path, **body):
        async with (
            aiohttp.ClientSession() as http,
            http.request(method, self.url + path, json=body or None) as response,
        ):
            assert response.ok, await response.text()
            yield response

    async def get(self, path):
        async with self.open("GET", path) as response:
            return await response.json()

    async def post(self, path, **body):
        async with self.open("POST", path, **body) as response:
            return await response.json()

    async def start(self, *steps, **more):
        body = {"agent": "agent", "prompt": plan(*steps), "background": True}
        return (await self.post("/v1/turns", **body, **more))["id"]

    async def events(self, turn_id):
        async with self.open("GET", f"/v1/turns/{turn_id}/events") as response:
            async for line in response.content:
                if line.startswith(b"data:"):
                    yield json.loads(line[5:])

    async def ended(self, turn_id):
        """It follows the turn's stream, which must last to the end."""
        async with asyncio.timeout(WAIT_S):
            events = [event async for event in self.events(turn_id)]
        assert events[-1]["event"] == "turn_ended", events[-1]
        return await self.get(f"/v1/turns/{turn_id}")


class Cluster(contextlib.ExitStack):
    """Use it with `with`. Leaving kills its processes."""

    def __init__(self, folder, journal, temporal=None, *, agents=AGENTS, model=None):
        super().__init__()
        self.folder, self.journal, self.temporal, self._agents = folder, journal, temporal, agents
        self.queue = f"queue-{secrets.token_hex(4)}"
        self.scripted = self.enter_context(ScriptedModel(follow_plan))
        self._model = model or self.scripted.base_url
        self.nodes = []

    def spawn(self, command, *flags, **env):
        words = [command, self._agents, *flags]
        if command == "serve":
            words += ["--port", "0"]
        if self.temporal is not None:
            words += ["--temporal", self.temporal.address, "--temporal-task-queue", self.queue]
        env = {"PULLCORD_JOURNAL": self.journal, "CLUSTER_MODEL": self._model} | env
        node = Node(words, env, self.folder / f"{command}-{len(self.nodes)}.log")
        self.nodes.append(node)
        self.callback(node.kill)
        return node

    def start(self, *commands):
        """Each is a command and its flags. They start side by side."""
        nodes = [self.spawn(*command.split()) for command in commands]
        for node in nodes:
            node.wait_ready()
        return nodes

    def __exit__(self, *exception):
        # For the report of a test that failed. A node's first line only says that it is ready.
        for node in self.nodes:
            if node.log.count("\n") > 1:
                print(f"--- {node.pid}\n{node.log}")
        return super().__exit__(*exception)

    def node(self, pid):
        return next(node for node in self.nodes if node.pid == pid)

    def runtime(self, **options):
        """A node in this process."""
        from pullcord.cluster import Temporal

        dispatcher = Temporal(self.temporal.address, task_queue=self.queue, **options)
        return Runtime(self.journal, dispatcher=dispatcher)


async def read(location, look):
    journal = journal_at(location)
    await journal.open()
    try:
        return await journal.read(look)
    finally:
        await asyncio.wrap_future(journal.close())


async def workflow_id(location, turn_id):
    def look(store):
        (row,) = store.find(turn_id, None)
        query = "SELECT ticket FROM dispatched WHERE turn = ?"
        return store.db.execute(query, (row.key,)).fetchone()[0]

    return await read(location, look)


async def check_every_turn(location):
    """Every turn has ended, in good order."""
    logs = await read(location, lambda s: [s.events(row.key) for row in s.latest(None, 10_000)])
    assert logs
    for events in logs:
        if events[0].call is None:
            check_journal(events)
        else:  # An undo, which asks no model.
            assert any(event.tag == "turn_ended" for event in events)
