"""What a fresh interpreter pays to import a framework, and to finish a first turn with it.

The second figure includes the first, so an import that is only put off still counts.
"""

import asyncio

import psutil

from benchmarks.peers.costs import summarised
from benchmarks.peers.frameworks import ENVIRONMENT

# It imports nothing before the clock starts, and pauses twice to have its memory read.
PROGRAM = """
import sys, time

def pause(began):
    print(time.perf_counter() - began, flush=True)
    sys.stdin.readline()

began = time.perf_counter()
{imports}
pause(began)

began = time.perf_counter()
import asyncio
from benchmarks.peers.adapters.{name} import Subject

async def main():
    subject = Subject(*sys.argv[1:], tools=["quick"])
    await subject.open()
    await subject.new_conversation()
    assert await subject.turn("steps 1", read=False) == "done"
    pause(began)
    await subject.aclose()

asyncio.run(main())
"""


async def startup_costs(hosts, base_url, rounds):
    """Milliseconds and MiB. The first round only warms the caches."""
    taken = [[await _start(host, base_url) for host in hosts] for _ in range(rounds + 1)][1:]
    return {
        host.framework.name: summarised({key: [run[key] for run in runs] for key in runs[0]})
        for host, runs in zip(hosts, zip(*taken, strict=True), strict=True)
    }


async def _start(host, base_url):
    framework, pipe = host.framework, asyncio.subprocess.PIPE
    program = PROGRAM.format(imports=framework.imports, name=framework.name)
    process = await asyncio.create_subprocess_exec(
        *(framework.python, "-c", program, base_url, host.new_folder()),
        stdin=pipe,
        stdout=pipe,
        env=ENVIRONMENT,
    )
    figures, spent_s = {}, 0.0
    for stage in ("import", "first_turn"):
        if not (line := await process.stdout.readline()):
            raise RuntimeError(f"{framework.title} failed in its {stage}; its error is above.")
        spent_s += float(line)
        figures[f"{stage}_ms"] = spent_s * 1000
        figures[f"{stage}_mib"] = psutil.Process(process.pid).memory_info().rss / 2**20
        process.stdin.write(b"\n")
    await process.communicate()
    return figures
