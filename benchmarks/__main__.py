"""`make bench`: each section's figures, beside their targets."""

import argparse
import asyncio
import importlib
import os
import platform
import subprocess
import sys

# Each is a module of this package with an `async def main()`.
SECTIONS = ["startup", "cost", "stopping", "calls", "interrupt", "streams", "big_journal"]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    chosen = parser.parse_args().sections or SECTIONS
    if unknown := [name for name in chosen if name not in SECTIONS]:
        parser.error(f"there is no section {unknown[0]!r}; choose from {', '.join(SECTIONS)}")
    if len(chosen) == 1:
        section = importlib.import_module(f"benchmarks.{chosen[0]}")
        asyncio.run(getattr(section, "main", _cost)())
        return
    print(f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores")
    sys.stdout.flush()
    # A process each, so that no section inherits another's heap or threads.
    statuses = [subprocess.call([sys.executable, "-m", "benchmarks", name]) for name in chosen]
    sys.exit(any(statuses))


async def _cost():
    import aiohttp

    from benchmarks import cost
    from benchmarks.harness import heading, row, scratch_folder
    from benchmarks.model_server import model_server
    from pullcord import Model, Runtime

    with model_server() as url, scratch_folder() as folder:
        model = Model("compatible:scripted", base_url=url)
        async with Runtime(folder / "journal.db") as runtime, aiohttp.ClientSession() as http:
            bare_ms, our_ms = await cost.cpu_per_step_ms(runtime, model, http)
    heading(f"CPU per step at {cost.STEPS} steps, journal on (median of {cost.ROUNDS})")
    row("Pullcord / bare loop", our_ms / bare_ms, "x", 1.5, f"{our_ms:.2f} / {bare_ms:.2f} ms")


main()
