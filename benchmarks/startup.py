"""What a fresh interpreter pays to import Pullcord. `make bench-peers` compares it."""

import functools
import subprocess
import sys

from benchmarks.harness import heading, medians, row

ROUNDS = 11
IMPORT = "from pullcord import Agent, Runtime, tool"
FIRST_AGENT = f"""{IMPORT}
@tool
def add(a: int, b: int) -> int: ...
Agent("ollama:any", tools=[add]).tools["add"].spec
"""


async def main():
    programs = ["import asyncio", IMPORT, FIRST_AGENT]
    asyncio_ms, import_ms, agent_ms = await medians(
        ROUNDS, *(functools.partial(_run_ms, program) for program in programs)
    )
    heading(f"Importing, in a fresh interpreter (median of {ROUNDS})")
    row("asyncio alone", asyncio_ms, "ms")
    row("Agent, Runtime and tool", import_ms, "ms")
    row("and a first tool's schema", agent_ms, "ms")


async def _run_ms(program):
    timed = f"import time; t = time.perf_counter()\n{program}\nprint(time.perf_counter() - t)"
    return float(subprocess.check_output([sys.executable, "-c", timed])) * 1000
