"""The CPU of a runtime with nothing to do, and how soon another process's stop still reaches it."""

import asyncio
import contextlib
import os
import random
import statistics
import sys

import psutil

from benchmarks.harness import heading, row, scratch_folder
from benchmarks.model_server import model_server
from benchmarks.stopping import Work, start_canceller
from pullcord import Agent, Model, Runtime, tool

TURNS = 100
SETTLE_S, IDLE_S = 10, 60  # CPU time is counted in ticks of 10 ms.
ROUNDS = 11
LIMIT_PERCENT = 0.3


@tool(external=True)
def pick_seat() -> str: ...


async def sleep() -> None:
    await asyncio.Event().wait()


CASES = {
    "no turn left": (1, "hello"),
    "one turn in a sleeping tool": (1, "call sleep {}"),
    f"{TURNS} turns in sleeping tools": (TURNS, "call sleep {}"),
    f"{TURNS} turns that wait for answers": (TURNS, "call pick_seat {}"),
}


async def main():
    with model_server() as url, scratch_folder() as folder:
        heading(f"Idle for {IDLE_S} s, of one core")
        commands = {name: [__name__, url, name] for name in CASES}
        model = ["--model", "compatible:scripted", "--base-url", url]
        commands["pullcord serve"] = ["pullcord", "serve", "--port", "0", *model]
        shares = [
            _idle_percent(command, folder / f"{n}.db")
            for n, command in enumerate(commands.values())
        ]
        for name, percent in zip(commands, await asyncio.gather(*shares), strict=True):
            row(name, percent, "%", LIMIT_PERCENT)

        heading(f"A stop from another process, to a runtime that has been idle ({ROUNDS} times)")
        delays_ms = await _stops_ms(folder / "stops.db", url)
        median = f"median {statistics.median(delays_ms):.1f} ms"
        row("slowest, to the tool's last line", max(delays_ms), "ms", 50, median)


async def _idle_percent(command, journal):
    """Run a module, which prints a line once it is ready, and measure all of its threads."""
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", *command),
        env=os.environ | {"PULLCORD_JOURNAL": str(journal)},
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    try:
        said = await process.stdout.readline()
        await asyncio.sleep(SETTLE_S)
        assert process.returncode is None, said + await process.stdout.read()
        before = sum(psutil.Process(process.pid).cpu_times()[:2])
        await asyncio.sleep(IDLE_S)
        return (sum(psutil.Process(process.pid).cpu_times()[:2]) - before) / IDLE_S * 100
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.terminate()
        await process.communicate()


async def _stops_ms(journal, url):
    delays_ms = []
    async with Runtime(journal) as runtime:
        canceller, cancel = await start_canceller(runtime.journal)
        for _ in range(ROUNDS + 1):
            work = Work()
            agent = Agent(Model("compatible:scripted", base_url=url), tools=work.tools)
            turn = await runtime.start(agent, "call waiting {}")
            await asyncio.to_thread(work.entered.wait)
            await asyncio.sleep(random.uniform(1, 1.5))
            began, _ = await cancel(turn.id)
            delays_ms.append((work.left_at - began) * 1000)
        await canceller.communicate(b"\n")
    return delays_ms[1:]


async def _be_idle(url, case):
    count, prompt = CASES[case]
    agent = Agent(Model("compatible:scripted", base_url=url), tools=[sleep, pick_seat])
    async with Runtime() as runtime:
        turns = [await runtime.start(agent, prompt) for _ in range(count)]
        print(len(turns), flush=True)
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(_be_idle(*sys.argv[1:]))
