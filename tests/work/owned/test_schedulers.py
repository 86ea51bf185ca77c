"""Jobs that a call gives to a scheduler, a hand-made queue or another thread's event loop."""

import asyncio
import threading
import time

import pytest
import schedule
import uvloop

from pullcord import tool
from pullcord.core.outcomes import Outcome, StopReason, WorkKind
from pullcord.work.jobs.executor import Executor
from tests.work.support import AMPLE_S, Flag, ended, result, stopped, submit, until

pytestmark = pytest.mark.usefixtures("quick_verdicts")

LIBRARY = """
import heapq, threading, time

class Timers:
    def __init__(self):
        self.heap, self.changed = [], threading.Condition()

    def give(self, job):
        with self.changed:
            heapq.heappush(self.heap, (time.monotonic() + 60, job))
            self.changed.notify()

class Mailer:
    def __init__(self):
        self.outbox, self.changed, self.closed = [], threading.Condition(), False

    def give(self, job):
        with self.changed:
            self.outbox.append(job)
            self.changed.notify_all()

    def run(self):
        with self.changed:
            while not self.closed:
                self.changed.wait()
                self.outbox.clear()

class Waker:
    def __init__(self):
        self.due, self.woken = [], threading.Event()

    def give(self, job):
        self.due.append(job)
        self.woken.set()

    def run(self):
        while self.woken.wait():
            self.due.pop()

class Pool:
    def __init__(self):
        self.idle, self.changed = [], threading.Condition()

    def give(self, connection):
        with self.changed:
            self.idle.append(connection)
            self.changed.notify()

    def take(self):
        with self.changed:
            self.changed.wait_for(lambda: self.idle)
            return self.idle.pop()

class Report:
    def __init__(self):
        self.lines, self.ready = [], threading.Event()

    def give(self, line):
        self.lines.append(line)
        self.ready.set()

def send_later(loop, sent):
    loop.call_soon_threadsafe(loop.call_later, 0.3, sent.append, "mail")

def send_in(loop, delay, sent):
    return loop.call_later(delay, sent.append, "mail")

def send_often(loop, sent):
    sent.append("mail")
    loop.call_later(0, loop.call_soon, send_often, loop, sent)

def run_later(loop, function):
    loop.call_later(0.3, _run, function)

def _run(function):
    function()
"""
library = {"__name__": "library"}
exec(compile(LIBRARY, "/site-packages/library.py", "exec"), library)


async def giving(executor, give):
    given = Flag()

    def work():
        give()
        given.set()
        time.sleep(AMPLE_S)

    call = submit(executor, tool(work, grace=0))
    await given
    return call


async def is_unseen(executor, give):
    return bool((await stopped(await giving(executor, give))).unseen)


@pytest.mark.parametrize("kind", ["Timers", "Mailer", "Waker", "Pool", "Report"])
async def test_a_job_for_a_hand_made_worker_is_unseen(executor, kind):
    shared = library[kind]()
    is_a_job = kind not in ("Pool", "Report")
    assert await is_unseen(executor, lambda: shared.give("item")) == is_a_job


async def test_a_hand_made_worker_that_the_stop_ends_leaves_nothing_unseen(executor):
    mailer = library["Mailer"]()

    def give():
        threading.Thread(target=mailer.run).start()
        while not mailer.changed._waiters:
            time.sleep(0.001)
        mailer.give("mail")

    assert not await is_unseen(executor, give)


@pytest.mark.parametrize("made", ["by the call", "before"])
async def test_a_job_for_the_schedule_package_is_unseen(executor, made):
    shared = schedule.Scheduler() if made == "before" else None

    def give():
        (shared or schedule.Scheduler()).every().hour.do(print)

    assert await is_unseen(executor, give) == (made == "before")


@pytest.fixture(params=[asyncio.new_event_loop, uvloop.new_event_loop], ids=["asyncio", "uvloop"])
def other_loop(request):
    loop, running = request.param(), threading.Event()
    loop.call_soon(running.set)
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    running.wait()
    yield loop
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


async def test_a_timer_that_a_busy_loop_has_yet_to_set_is_the_calls(executor, other_loop):
    free, fired, later = Flag(), [], Flag()
    other_loop.call_soon_threadsafe(free.wait, AMPLE_S)
    timer = other_loop.call_later, 0, lambda: fired.append(True)
    call = await giving(executor, lambda: other_loop.call_soon_threadsafe(*timer))
    call.stop(StopReason.USER)
    verdict = await result(call.verdict)
    free.set()
    await ended(call)
    other_loop.call_soon_threadsafe(other_loop.call_later, 0.002, later.set)
    await later
    assert (verdict.outcome, fired) == (Outcome.ABANDONED, [])


async def test_a_librarys_timer_on_another_threads_loop_is_waited_for(executor, other_loop):
    sent = []
    call = await giving(executor, lambda: library["send_later"](other_loop, sent))
    call.stop(StopReason.USER)
    await ended(call)
    assert sent == ["mail"]


async def test_a_librarys_timer_that_is_given_own_code_is_waited_for(executor):
    ran, given = [], []

    async def work():
        given.append(library["run_later"](asyncio.get_running_loop(), lambda: ran.append(True)))
        await asyncio.sleep(AMPLE_S)

    call = submit(executor, tool(work, grace=0))
    await until(lambda: given)
    call.stop(StopReason.USER)
    await ended(call)
    assert ran


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
@pytest.mark.parametrize("state", ["pending", "repeating", "fired", "cancelled"])
def test_a_librarys_timer_with_only_data_is_unseen_while_it_may_fire(run, state):
    sent, handles, done = [], [], Flag()

    async def work():
        loop = asyncio.get_running_loop()
        if state == "repeating":
            library["send_often"](loop, sent)
        else:
            handles.append(library["send_in"](loop, 0 if state == "fired" else AMPLE_S, sent))
        if state == "cancelled":
            handles[0].cancel()
        await until(lambda: sent or state in ("pending", "cancelled"))
        done.set()
        await asyncio.sleep(AMPLE_S)

    async def main():
        call = submit(Executor(), work)
        await done
        return await stopped(call)

    assert bool(run(main()).unseen) is (state in ("pending", "repeating"))


async def test_a_callback_for_a_paused_loop_is_unseen(executor):
    loop = asyncio.new_event_loop()
    verdict = await stopped(await giving(executor, lambda: loop.call_soon_threadsafe(print)))
    loop.close()
    assert [member.kind for member in verdict.ending.members] == [WorkKind.UNSEEN]
