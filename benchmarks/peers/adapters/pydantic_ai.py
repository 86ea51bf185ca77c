"""Pydantic AI. A `CancellationToken` stops it, and `RunCancelled` gives the history so far."""

from pydantic_ai import Agent, CancellationToken, RunContext
from pydantic_ai.exceptions import RunCancelled
from pydantic_ai.messages import PartDeltaEvent, PartStartEvent, TextPart, TextPartDelta
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai.usage import UsageLimits

from benchmarks.peers.adapter import API_KEY, LONGEST_RETRY_S, MODEL, MOST_STEPS, RETRIES, Adapter


async def shell(ctx: RunContext, command: str) -> str:
    """Run a command in the workspace."""
    return str(await ctx.workspace.run(command, shell=True))


class Subject(Adapter):
    async def open(self):
        provider = OpenAIProvider(base_url=self.base_url, api_key=API_KEY)
        self.agent = Agent(
            OpenAIChatModel(MODEL, provider=provider),
            tools=[*self.functions, shell] if self.with_shell else self.functions,
            capabilities=list(self._capabilities()),
        )

    def _capabilities(self):
        if self.with_shell:
            from pydantic_ai.capabilities import LocalWorkspace

            yield LocalWorkspace(self.folder)
        if self.stored:
            from pydantic_ai_harness.step_persistence import SqliteStepStore, StepPersistence

            yield StepPersistence(store=SqliteStepStore(database=self.folder / "steps.db"))
        if self.recovering:
            from pydantic_ai.capabilities import RetryOnModelErrors
            from pydantic_ai_harness.compaction import SummarizingCompaction

            yield RetryOnModelErrors(max_attempts=RETRIES + 1, max_delay=LONGEST_RETRY_S)
            yield SummarizingCompaction(keep_messages=2)

    async def new_conversation(self):
        self.messages = []

    async def turn(self, prompt, read):
        self.token = CancellationToken()
        try:
            result = await self.agent.run(
                prompt,
                message_history=self.messages,
                cancellation_token=self.token,
                event_stream_handler=self._read,  # Without one, it does not stream.
                usage_limits=UsageLimits(request_limit=MOST_STEPS),
            )
        except RunCancelled as cancelled:
            self.messages = cancelled.all_messages()
            return None
        self.messages = result.all_messages()
        return result.output

    async def _read(self, ctx, events):
        async for event in events:
            if isinstance(event, PartDeltaEvent) and isinstance(event.delta, TextPartDelta):
                self.pieces.append(event.delta.content_delta)
            elif isinstance(event, PartStartEvent) and isinstance(event.part, TextPart):
                self.pieces.append(event.part.content)

    async def cancel(self):
        self.token.cancel()
