"""Strands. The agent holds the history.

`agent.cancel()` acts only at its next safe point, so the task is cancelled as well.
"""

import uuid

from openai import AsyncOpenAI
from strands import Agent, tool
from strands.models.openai import OpenAIModel

from benchmarks.peers.adapter import API_KEY, MODEL, Adapter


class Subject(Adapter):
    async def open(self):
        # Given only arguments, it would build a new client for each request.
        client = AsyncOpenAI(base_url=self.base_url, api_key=API_KEY)
        self.model = OpenAIModel(client=client, model_id=MODEL)
        self.tools = list(map(tool, self.functions))
        if self.with_shell:
            from strands.vended_tools import shell

            self.tools.append(shell)

    async def new_conversation(self):
        sessions = None
        if self.stored:
            from strands.session import FileSessionManager

            sessions = FileSessionManager(uuid.uuid4().hex, str(self.folder))
        self.agent = Agent(
            model=self.model, tools=self.tools, callback_handler=None, session_manager=sessions
        )

    async def turn(self, prompt, read):
        async for event in self.agent.stream_async(prompt):
            if "data" in event:
                self.pieces.append(event["data"])
        return str(event["result"]).strip()

    async def cancel(self):
        self.agent.cancel()
        self.task.cancel()
