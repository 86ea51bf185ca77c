"""OpenAI Agents. `cancel()` on the streamed result stops it, and a session has the history."""

import uuid

from agents import (
    Agent,
    ModelRetrySettings,
    ModelSettings,
    OpenAIChatCompletionsModel,
    RunConfig,
    Runner,
    SessionSettings,
    SQLiteSession,
    function_tool,
    retry_policies,
)
from openai import AsyncOpenAI

from benchmarks.peers.adapter import API_KEY, MODEL, MOST_STEPS, RETRIES, Adapter


class Subject(Adapter):
    async def open(self):
        client = AsyncOpenAI(base_url=self.base_url, api_key=API_KEY)
        model = OpenAIChatCompletionsModel(MODEL, client)
        self.agent = Agent("agent", model=model, tools=list(map(function_tool, self.functions)))
        self.config = RunConfig(tracing_disabled=True)
        if self.with_shell:
            from agents.sandbox import SandboxAgent, SandboxRunConfig
            from agents.sandbox.capabilities import Shell
            from agents.sandbox.sandboxes.unix_local import UnixLocalSandboxClient

            self.agent = SandboxAgent("agent", model=model, capabilities=[Shell()])
            self.config.sandbox = SandboxRunConfig(client=UnixLocalSandboxClient())
        if self.recovering:
            policy = retry_policies.any(
                retry_policies.provider_suggested(),
                retry_policies.network_error(),
                retry_policies.http_status([429]),
            )
            retry = ModelRetrySettings(max_retries=RETRIES, policy=policy)
            self.config.model_settings = ModelSettings(retry=retry)
            # Its compaction is a service of OpenAI's Responses API. Elsewhere, one sends less.
            self.config.session_settings = SessionSettings(limit=4)

    async def shell_call(self, command):
        return "exec_command", {"cmd": command, "login": False}

    async def new_conversation(self):
        self.session = None
        if self.stored:
            self.session = SQLiteSession(uuid.uuid4().hex, self.folder / "sessions.db")
            self.cleanup.callback(self.session.close)

    async def turn(self, prompt, read):
        self.result = Runner.run_streamed(
            self.agent, prompt, session=self.session, max_turns=MOST_STEPS, run_config=self.config
        )
        async for event in self.result.stream_events():
            if (
                event.type == "raw_response_event"
                and event.data.type == "response.output_text.delta"
            ):
                self.pieces.append(event.data.delta)
        return self.result.final_output

    async def cancel(self):
        self.result.cancel()  # Its other mode, "after_turn", lets the stream and the tools finish.
