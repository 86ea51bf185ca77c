"""Async generators that a stopped call leaves suspended, which asyncio closes in a new task."""

import asyncio

import pytest
import uvloop

from pullcord.core.outcomes import Outcome
from pullcord.work.jobs.executor import Executor
from tests.work.owned.support import patient
from tests.work.support import AMPLE_S, Flag, stopped, submit


async def in_a_loop(rows, entered):
    async for _ in rows():
        entered.set() or await asyncio.sleep(AMPLE_S)


async def in_a_variable(rows, entered):
    source = rows()
    await anext(source)
    entered.set() or await asyncio.sleep(AMPLE_S)


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
@pytest.mark.parametrize("reader", ["the tool", "its task"])
@pytest.mark.parametrize("read", [in_a_loop, in_a_variable])
def test_a_generators_cleanup_is_waited_for_and_not_cut(run, reader, read):
    entered, closed, tasks = Flag(), [], []

    async def rows():
        try:
            yield
        finally:
            await asyncio.sleep(0.02)
            closed.append(True)

    async def work():
        if reader == "the tool":
            await read(rows, entered)
        tasks.append(asyncio.create_task(read(rows, entered)))
        await asyncio.sleep(AMPLE_S)

    async def main():
        call = submit(Executor(), patient(work))
        await entered
        return (await stopped(call)).outcome, bool(closed)

    assert run(main()) == (Outcome.CANCELLED, True)
