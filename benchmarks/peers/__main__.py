"""Runs Pullcord, its peers and a bare loop side by side, and prints the results as Markdown."""

import argparse
import asyncio
import contextlib
import json
import sys
import time
from pathlib import Path

from benchmarks.harness import scratch_folder
from benchmarks.model_server import model_server
from benchmarks.peers import machine, report
from benchmarks.peers.costs import chunk_costs, step_costs
from benchmarks.peers.faults import fault_scenarios
from benchmarks.peers.frameworks import BARE, FRAMEWORKS
from benchmarks.peers.host import Host
from benchmarks.peers.startup import startup_costs
from benchmarks.peers.stops import stop_scenarios

COSTS = {"steps": step_costs, "chunks": chunk_costs, "startup": startup_costs}
SECTIONS = ["stops", "faults", *COSTS]
FAULTS_BUSY_S = 15
BEGAN = time.monotonic()


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    parser.add_argument("--frameworks", nargs="+", choices=FRAMEWORKS, default=list(FRAMEWORKS))
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, help="save the results, with every sample")
    parser.add_argument("--load", type=Path, help="show saved results, and measure nothing")
    parser.add_argument("--page", type=Path, help="put the tables into this Markdown page")
    options = parser.parse_args()
    options.frameworks = [FRAMEWORKS[name] for name in FRAMEWORKS if name in options.frameworks]
    # Better now than after minutes of measuring.
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"there is no folder {options.json.parent}")
    if options.page and not (
        options.page.is_file() and report.MEASURED.search(options.page.read_text())
    ):
        parser.error(f"{options.page} is no page with a <!-- measured --> part")
    if options.load and not options.load.is_file():
        parser.error(f"there is no file {options.load}")
    for framework in () if options.load else options.frameworks:
        if not Path(framework.python).exists():
            parser.error(f"{framework.title} is not installed; `make bench-peers` installs it")
    return options


async def measure(frameworks, sections, rounds, scratch):
    scenarios, figures, faults = {}, {}, {}
    results = {
        "machine": machine.describe(scratch),
        "versions": {framework.name: machine.version(framework) for framework in frameworks},
        "rounds": rounds,
        "scenarios": scenarios,
        "figures": figures,
    }
    agents = [framework for framework in frameworks if framework is not BARE]
    async with contextlib.AsyncExitStack() as stack:
        if "faults" in sections:
            # After their first seconds these only sit out back-offs, so the rest goes on meanwhile.
            progress("faults")
            for framework in agents:
                faults[framework.name] = asyncio.create_task(faults_of(framework, scratch))
            if faults:
                await asyncio.wait(faults.values(), timeout=FAULTS_BUSY_S)
        hosts = [await stack.enter_async_context(Host(each, scratch)) for each in frameworks]
        base_url = stack.enter_context(model_server())
        for section, costs in COSTS.items():
            if section in sections:
                progress(section)
                for name, found in (await costs(hosts, base_url, rounds)).items():
                    figures[name] = figures.get(name, {}) | found
        for host in hosts:
            if "stops" in sections and host.framework in agents:
                progress(f"stops: {host.framework.title}")
                scenarios[host.framework.name] = await stop_scenarios(host, rounds)
        for name, column in faults.items():
            scenarios[name] = scenarios.get(name, {}) | await column
    results["figures"] = {each.name: figures[each.name] for each in frameworks if figures}
    progress("done")
    return results


async def faults_of(framework, scratch):
    async with Host(framework, scratch) as host:
        return await fault_scenarios(host)


def progress(text):
    print(f"{time.monotonic() - BEGAN:4.0f} s  {text}", file=sys.stderr, flush=True)


def main():
    options = parse_options()
    if options.load:
        results = json.loads(options.load.read_text())
    else:
        with scratch_folder() as scratch:
            if machine.file_system(scratch) in machine.IN_MEMORY:
                sys.exit("This folder is in memory, where a commit costs nothing. Run from a disk.")
            run = measure(options.frameworks, options.sections, options.rounds, scratch)
            results = asyncio.run(run)
    print(report.markdown(results), end="")
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))
    if options.page:
        options.page.write_text(report.with_results(options.page.read_text(), results))
    if failed := report.unhandled(results):
        sys.exit(f"Pullcord did not handle: {'; '.join(failed)}.")


main()
