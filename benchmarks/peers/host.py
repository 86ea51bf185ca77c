"""Starts a framework's worker process, and drives the adapters in it."""

import asyncio
import contextlib
import functools
import itertools
import json
import tempfile
from pathlib import Path

from benchmarks.peers.frameworks import ENVIRONMENT

COMMAND_S = 400
EXIT_S = 10


class Host:
    def __init__(self, framework, scratch):
        self.framework, self._scratch = framework, scratch
        self._log = self.new_folder() / "log"
        self._numbers = itertools.count()
        self._replies = {}

    async def __aenter__(self):
        with self._log.open("w") as log:
            self._process = await asyncio.create_subprocess_exec(
                *(self.framework.python, "-m", "benchmarks.peers.worker", self.framework.name),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=log,
                env=ENVIRONMENT,
                limit=2**22,
            )
        self._reader = asyncio.create_task(self._read())
        return self

    async def __aexit__(self, *exception):
        self._process.stdin.close()
        try:
            await asyncio.wait_for(self._process.wait(), EXIT_S)
        except TimeoutError:
            self._process.kill()
            await self._process.wait()
        self._reader.cancel()

    def new_folder(self):
        return Path(tempfile.mkdtemp(dir=self._scratch, prefix=self.framework.name)).resolve()

    @contextlib.asynccontextmanager
    async def subject(self, base_url, folder, **options):
        """An open `Adapter` in the worker, whose commands take keywords only."""
        subject = _Remote(functools.partial(self._command, next(self._numbers)))
        await subject.create(base_url=base_url, folder=str(folder), **options)
        await subject.open()
        await subject.new_conversation()
        yield subject
        await subject.aclose()

    async def _command(self, subject, method, **arguments):
        number = next(self._numbers)
        reply = self._replies[number] = asyncio.get_running_loop().create_future()
        self._process.stdin.write(f"{json.dumps([number, subject, method, arguments])}\n".encode())
        await asyncio.wait(
            [reply, self._reader], timeout=COMMAND_S, return_when=asyncio.FIRST_COMPLETED
        )
        if reply.done() and "value" in reply.result():
            return reply.result()["value"]
        cause = reply.result()["error"] if reply.done() else self._log.read_text()[-3000:]
        raise RuntimeError(f"{self.framework.title} did not carry out `{method}`:\n{cause}")

    async def _read(self):
        async for line in self._process.stdout:
            number, reply = json.loads(line)
            self._replies.pop(number).set_result(reply)


class _Remote:
    def __init__(self, command):
        self._command = command

    def __getattr__(self, method):
        return functools.partial(self._command, method)
