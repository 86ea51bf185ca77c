"""Fixtures for tests that a tool does not run once its journal is lost."""

import pytest

from pullcord import Agent
from pullcord.testing import Call, ScriptedModel


@pytest.fixture(name="effects")
def effects_fixture():
    return []


@pytest.fixture(name="agent")
def agent_fixture(gate, effects):
    """It waits at `gate`, and then adds "charged" to `effects`."""

    async def charge() -> str:
        effects.append("charged")
        return "ok"

    with ScriptedModel([Call("wait"), Call("charge"), "Done."]) as model:
        yield Agent(model.model, tools=[gate.tool, charge])
