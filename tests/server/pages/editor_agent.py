"""The agent that editors talk to. It prints in every way that could spoil the protocol."""

import os
import subprocess

from pullcord import Agent, tool
from tests.server.pages.agents import page

print("noise on import")


def noisy() -> str:
    """Print."""
    print("noise from print")
    os.write(1, b"noise from a descriptor\n")
    subprocess.run(["echo", "noise from a child"])
    return "made ``` noise"


@tool(approval=True)
def scale(by: float) -> str:
    """Take a number."""
    return "scaled"


agent = Agent(page.model, name="editor", tools=[*page.tools.values(), noisy, scale])
