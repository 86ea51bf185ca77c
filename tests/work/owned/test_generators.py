"""Generators that a stopped call leaves suspended, whose cleanup runs when they are dropped."""

import asyncio
import threading
import time
import traceback
from concurrent.futures import Future, ThreadPoolExecutor

import pytest
import uvloop

from pullcord.core.outcomes import Outcome
from pullcord.work.jobs.executor import Executor
from tests.work.owned.support import patient
from tests.work.support import AMPLE_S, Flag, ended, stopped, submit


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


def failing(how, error):
    if how == "chained":
        raise ValueError from error
    if how == "grouped":
        return BaseExceptionGroup("all", [error])
    return error


@pytest.mark.parametrize("kind", ["sync", "async"])
@pytest.mark.parametrize("reader", ["the tool", "its task"])
@pytest.mark.parametrize("how", ["plain", "chained", "grouped"])
async def test_an_error_of_a_task_keeps_no_generator_open(executor, kind, reader, how):
    entered, closed, tasks = Flag(), [], []

    def rows():
        try:
            yield
        finally:
            closed.append(True)

    async def async_rows():
        try:
            yield
        finally:
            await asyncio.sleep(0.01)
            closed.append(True)

    async def read():
        source = rows() if kind == "sync" else async_rows()
        next(source) if kind == "sync" else await anext(source)
        try:
            entered.set() or await asyncio.sleep(AMPLE_S)
        finally:
            raise ConnectionError

    async def read_and_fail():
        try:
            await read()
        except ConnectionError as error:
            caught = error
        raise failing(how, caught)

    async def work():
        if reader == "the tool":
            await read_and_fail()
        tasks.append(asyncio.create_task(read_and_fail()))
        await asyncio.sleep(AMPLE_S)

    call = submit(executor, patient(work))
    await entered
    assert ((await stopped(call)).outcome, closed) == (Outcome.CANCELLED, [True])
    assert all(task.exception().__traceback__ for task in tasks)


@pytest.mark.parametrize("reader", ["the tool", "its thread", "its item"])
@pytest.mark.parametrize("how", ["plain", "chained", "grouped"])
async def test_an_error_of_a_thread_keeps_no_generator_open(executor, monkeypatch, reader, how):
    entered, closed, kept = Flag(), [], []
    monkeypatch.setattr(threading, "excepthook", kept.append)

    def rows():
        try:
            yield
        finally:
            time.sleep(0.01)
            closed.append(True)

    def read():
        next(source := rows())
        entered.set() or time.sleep(AMPLE_S)
        return source

    def read_and_fail():
        try:
            read()
        except BaseException as error:
            raise failing(how, error)  # noqa: B904

    def work():
        if reader == "the tool":
            read_and_fail()
        elif reader == "its thread":
            threading.Thread(target=read_and_fail).start()
        else:
            kept.append(pool.submit(read_and_fail))
        time.sleep(AMPLE_S)

    with ThreadPoolExecutor(1) as pool:
        call = submit(executor, patient(work))
        await entered
        assert ((await stopped(call)).outcome, closed) == (Outcome.CANCELLED, [True])


async def test_a_shared_generator_that_passes_an_error_on_is_not_closed(executor):
    reply = Future()

    def client():
        try:
            raise ConnectionError
        except ConnectionError as error:
            reply.set_exception(error)
        yield
        yield "still open"

    next(shared := client())
    call = submit(executor, patient(lambda: reply.result()))
    assert (await ended(call)).outcome is Outcome.FAILED
    assert next(shared) == "still open"


@pytest.mark.parametrize("failing_part", ["the tool", "its task", "its thread", "its item"])
async def test_without_a_stop_an_error_keeps_its_variables(executor, monkeypatch, failing_part):
    errors = []
    monkeypatch.setattr(threading, "excepthook", lambda raised: None)

    def fail(order=7):
        errors.append(ValueError())
        raise errors[0]

    async def fail_later():
        fail()

    async def work():
        if failing_part == "the tool":
            fail()
        elif failing_part == "its task":
            await asyncio.gather(fail_later(), return_exceptions=True)
        elif failing_part == "its thread":
            (thread := threading.Thread(target=fail)).start()
            thread.join()
        else:
            await asyncio.gather(asyncio.to_thread(fail), return_exceptions=True)

    await ended(submit(executor, patient(work)))
    *_, (frame, _) = traceback.walk_tb(errors[0].__traceback__)
    assert frame.f_locals["order"] == 7
