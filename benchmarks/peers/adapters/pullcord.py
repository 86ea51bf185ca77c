"""Pullcord, always with its default settings and its journal on disk."""

import uuid

from benchmarks.peers.adapter import MODEL, Adapter
from pullcord import Agent, Model, Runtime
from pullcord.events import TextDelta


class Subject(Adapter):
    async def open(self):
        tools = self.functions
        if self.with_shell:
            from pullcord.tools import shell

            tools = [*tools, shell(root=self.folder, approval=False)]
        self.agent = Agent(Model(f"compatible:{MODEL}", base_url=self.base_url), tools=tools)
        self.runtime = await self.cleanup.enter_async_context(Runtime(self.folder / "journal.db"))

    async def new_conversation(self):
        self.conversation = uuid.uuid4().hex

    async def turn(self, prompt, read):
        if not read:
            run = self.agent.run(prompt, runtime=self.runtime, conversation=self.conversation)
            return (await run).output
        self.handle = await self.runtime.start(self.agent, prompt, conversation=self.conversation)
        async for event in self.handle.events():
            if isinstance(event, TextDelta):
                self.pieces.append(event.text)
        return (await self.handle.result()).output

    async def cancel(self):
        return (await self.handle.cancel()).confirmed
