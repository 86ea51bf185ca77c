"""Starting and stopping ten times as many turns in one process, each asleep in a tool.

`python -m benchmarks.crowd TURNS` tries it with fewer.
"""

import asyncio
import gc
import multiprocessing
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor

from benchmarks.harness import heading, ratio_row, row, scratch_folder
from benchmarks.model_server import model_server
from pullcord import Agent, Model, Outcome, Runtime, Status

TURNS = 10_000
LIMIT = 12
ROUNDS = 3


async def main(turns=TURNS):
    with model_server(lean=True) as url, scratch_folder() as folder:
        for way in ("cancel", "close"):
            heading(f"{turns:,} turns over {turns // 10:,}, started together and ended by {way}")
            runs = [
                await _in_new_process(folder / f"{way}-{n}.db", url, count, way)
                for n, count in enumerate((turns // 10, turns) * ROUNDS)
            ]
            for name in ("start", "stop"):
                few, many = _medians(runs[::2], name), _medians(runs[1::2], name)
                ratio_row(name, few[0], many[0], "s", LIMIT)
                ratio_row(f"{name}, CPU", few[1], many[1], "s", LIMIT)
                ratio_row(f"{name}, and a full collection after it", few[2], many[2], "s", LIMIT)
            row("calls not seen to end as cancelled", sum(run["missed"] for run in runs), "", 0)
            row("longest hold-up of the loop in a stop", max(run["held_s"] for run in runs), "s")


def _medians(runs, name):
    return [statistics.median(each) for each in zip(*(run[name] for run in runs), strict=True)]


async def _in_new_process(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return await asyncio.wrap_future(process.submit(_run, *arguments))


def _run(*arguments):
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    return asyncio.run(_measure(*arguments))


async def _measure(journal, url, count, way):
    entered, left = asyncio.Semaphore(0), []

    async def quick(n: int) -> None:
        try:
            entered.release()
            await asyncio.Event().wait()
        finally:
            left.append(n)

    async def start(count):
        turns = await asyncio.gather(*(runtime.start(agent, "steps 1") for _ in range(count)))
        for _ in turns:
            await entered.acquire()
        return turns

    async def cancel(turns):
        return await asyncio.gather(*(turn.cancel(timeout=600) for turn in turns))

    agent = Agent(Model("compatible:scripted", base_url=url), tools=[quick])
    async with Runtime(journal, max_calls=count) as runtime:
        await cancel(await start(1))  # It loads what the first turn needs.
        left.clear()
        gc.collect()
        turns, start_s = await _timed(start(count))
        delays_s = [0.0]
        ticking = asyncio.create_task(_note_delays(delays_s))
        _, stop_s = await _timed(cancel(turns) if way == "cancel" else runtime.close())
        ticking.cancel()
    assert len(left) == count
    async with Runtime(journal) as reader:
        receipts = [await reader.cancel(turn.id) for turn in turns]
    assert all(each.already_ended and each.status is Status.CANCELLED for each in receipts)
    missed = sum(
        not each.confirmed or [work.outcome for work in each.work] != [Outcome.CANCELLED]
        for each in receipts
    )
    return {"start": start_s, "stop": stop_s, "missed": missed, "held_s": max(delays_s)}


async def _timed(work):
    """The result, and the seconds: elapsed, of CPU, and with the collection that was postponed."""
    began, cpu = time.perf_counter(), time.process_time()
    result = await work
    took_s, cpu_s = time.perf_counter() - began, time.process_time() - cpu
    gc.collect()
    return result, (took_s, cpu_s, time.perf_counter() - began)


async def _note_delays(delays_s):
    while True:
        began = time.perf_counter()
        await asyncio.sleep(0.01)
        delays_s.append(time.perf_counter() - began)


if __name__ == "__main__":
    asyncio.run(main(*map(int, sys.argv[1:])))
