"""The floor, for costs only: it has no history, no store and no recovery."""

import aiohttp

from benchmarks.bare import bare_turn
from benchmarks.peers.adapter import Adapter


class Subject(Adapter):
    async def open(self):
        self.http = await self.cleanup.enter_async_context(aiohttp.ClientSession())

    async def new_conversation(self):
        self.pieces = []

    async def turn(self, prompt, read):
        await bare_turn(self.http, self.base_url, prompt, self.pieces.append)
        return "".join(self.pieces)

    async def cancel(self):
        self.task.cancel()
