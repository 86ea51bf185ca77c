"""The tools, the same for every framework. They know nothing about stopping.

Each slow one keeps writing to its folder until a file named `release` appears there.
"""

import asyncio
import subprocess
import time
from pathlib import Path

from benchmarks.bare import quick

PAUSE_S = 0.002
MOST_WRITES = 30_000


def tree_command(folder):
    return ["sh", str(Path(__file__).with_name("tree.sh")), str(folder)]


def tools_in(folder):
    def write():
        with open(folder / "writes", "a") as writes:
            writes.write(".")
        return (folder / "release").exists()

    async def waiting() -> str:
        """Work for a long time, in a coroutine."""
        try:
            for _ in range(MOST_WRITES):
                if write():
                    break
                await asyncio.sleep(PAUSE_S)
        finally:
            (folder / "ended").touch()
        return "SLOW_RESULT"

    def looping() -> str:
        """Work for a long time, in a plain function."""
        try:
            for _ in range(MOST_WRITES):
                if write():
                    break
                time.sleep(PAUSE_S)
        finally:
            (folder / "ended").touch()
        return "SLOW_RESULT"

    def spawning() -> str:
        """Work for a long time, in subprocesses."""
        subprocess.run(tree_command(folder), check=False)
        return "SLOW_RESULT"

    return {tool.__name__: tool for tool in (quick, waiting, looping, spawning)}
