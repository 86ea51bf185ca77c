"""The agent of the cluster benchmark's workers."""

import asyncio
import os
import time

from benchmarks.bare import quick
from pullcord import Agent, Model


async def waiting(path: str) -> None:
    """Notes when it is entered and left. The monotonic clock is the same in every process."""
    with open(path, "w", buffering=1) as notes:
        try:
            print(time.monotonic(), file=notes)
            await asyncio.Event().wait()
        finally:
            print(time.monotonic(), file=notes)


model = Model("compatible:scripted", base_url=os.environ["CLUSTER_MODEL"])
agent = Agent(model, tools=[waiting, quick])
