"""LangGraph, through LangChain's `create_agent`. A checkpointer has the history.

A drain keeps the next step from starting, and cancelling the task reaches the step in flight.
"""

import uuid

from langchain.agents import create_agent
from langchain.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.runtime import RunControl

from benchmarks.peers.adapter import (
    API_KEY,
    LONGEST_RETRY_S,
    MODEL,
    RETRIES,
    WINDOW_TOKENS,
    Adapter,
)


class Subject(Adapter):
    async def open(self):
        model = ChatOpenAI(model=MODEL, base_url=self.base_url, api_key=API_KEY, streaming=True)
        saver = None
        if self.stored:
            from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

            opening = AsyncSqliteSaver.from_conn_string(str(self.folder / "checkpoints.db"))
            saver = await self.cleanup.enter_async_context(opening)
        self.agent = create_agent(
            model,
            list(map(tool, self.functions)),
            checkpointer=saver,
            middleware=list(self._middleware(model)),
        )

    def _middleware(self, model):
        if self.with_shell:
            from langchain.agents.middleware import ShellToolMiddleware

            yield ShellToolMiddleware(self.folder)
        if self.recovering:
            from langchain.agents.middleware import ModelRetryMiddleware, SummarizationMiddleware

            yield ModelRetryMiddleware(
                max_retries=RETRIES, max_delay=LONGEST_RETRY_S, on_failure="error"
            )
            trigger = ("tokens", WINDOW_TOKENS * 3 // 4)
            yield SummarizationMiddleware(model, trigger=trigger, keep=("messages", 2))

    async def new_conversation(self):
        self.config = {"configurable": {"thread_id": uuid.uuid4().hex}}

    async def turn(self, prompt, read):
        self.control = RunControl()
        given = {"messages": [("user", prompt)]}
        if not read:
            state = await self.agent.ainvoke(given, self.config, control=self.control)
            return state["messages"][-1].content
        async for part in self.agent.astream(
            given, self.config, stream_mode="messages", version="v2", control=self.control
        ):
            message, _ = part["data"]
            if message.type != "tool":
                self.pieces.append(message.content)
        return "".join(self.pieces)

    async def cancel(self):
        self.control.request_drain()
        self.task.cancel()
