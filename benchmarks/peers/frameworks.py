"""Who is compared, and the environment in which each one runs."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]

# Nothing else is inherited, so no framework finds a key, a proxy or an exporter.
ENVIRONMENT = {
    **{name: os.environ[name] for name in ("PATH", "HOME", "LANG") if name in os.environ},
    "PYTHONPATH": str(ROOT),
    "DO_NOT_TRACK": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "OTEL_SDK_DISABLED": "true",
    "AWS_EC2_METADATA_DISABLED": "true",
    "OPENAI_API_KEY": "unused",
}


@dataclass(frozen=True)
class Framework:
    name: str
    title: str
    distribution: str
    imports: str
    """The least that a program with an agent and a tool begins with."""
    is_peer: bool = True
    has_recovery_options: bool = False

    @property
    def python(self):
        own = ROOT / ".tools/peers" / self.name / "bin/python"
        return str(own) if self.is_peer else sys.executable


PULLCORD = Framework(
    "pullcord", "Pullcord", "pullcord", "from pullcord import Agent, Runtime, tool", is_peer=False
)
BARE = Framework("bare", "Bare aiohttp loop", "aiohttp", "import aiohttp", is_peer=False)
PEERS = [
    Framework(
        "pydantic_ai",
        "Pydantic AI",
        "pydantic-ai-slim",
        "from pydantic_ai import Agent",
        has_recovery_options=True,
    ),
    Framework(
        "openai_agents",
        "OpenAI Agents",
        "openai-agents",
        "from agents import Agent, Runner, function_tool",
        has_recovery_options=True,
    ),
    Framework(
        "langgraph",
        "LangGraph",
        "langgraph",
        "from langchain.agents import create_agent; from langchain.tools import tool",
        has_recovery_options=True,
    ),
    Framework("strands", "Strands", "strands-agents", "from strands import Agent, tool"),
]
FRAMEWORKS = {framework.name: framework for framework in (PULLCORD, *PEERS, BARE)}
