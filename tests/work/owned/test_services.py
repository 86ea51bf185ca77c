"""Threads and tasks that a library starts in a call: its services, and those that are in doubt."""

import asyncio
import contextlib
import io
import socket
import threading
import time
import types

import aiohttp
import httpx
import psycopg_pool.sched
import pytest
import tqdm
import websockets.sync.client
import websockets.sync.server
from apscheduler.schedulers.asyncio import AsyncIOScheduler
from apscheduler.schedulers.background import BackgroundScheduler

from pullcord import tool
from pullcord.core.outcomes import Outcome, StopReason
from tests.work.owned.support import assert_wakes, waiting
from tests.work.support import AMPLE_S, Flag, ended, result, stopped, submit, until

pytestmark = pytest.mark.usefixtures("quick_verdicts")

LIBRARY = """
import asyncio, queue, select, threading, time, weakref

def start(target, *args):
    threading.Thread(target=target, args=args, daemon=True).start()

def after_a_delay(over, scene):
    over.wait(60)

def in_steps(over, scene):
    for step in range(60_000):
        if over.wait(0.001):
            return

def counting(over, scene):
    sent = 0
    while sent < 60_000 and not over.is_set():
        sent += 1
        over.wait(60)

def draining(over, scene):
    parts = ["part"]
    while parts:
        parts.pop()
        over.wait(60)

def paging(over, scene):
    page = "first"
    while page is not None:
        over.wait(60)
        page = None

def polling_until_done(over, scene):
    while True:
        done = over.is_set()
        if done:
            break
        over.wait(60)

def computing(over, scene):
    while not over.is_set():
        sum(range(1000))

def writing(over, scene):
    while not over.wait(0.001):
        with open(scene.path, "a") as file:
            file.write("more")

def downloading(over, scene):
    scene.near.sendall(b"GET")
    while scene.near.recv(1):
        pass

def polling_for_the_call(over, scene):
    while not over.wait(0.001):
        pass
    scene.ready.set()

class Client:
    def __init__(self, over, scene):
        self.over, self.scene, self.finished, self.closed = over, scene, False, False
        self.latest = []

    def status(self):
        return "done" if self.over.is_set() else "running"

    def send(self):
        if not self.over.is_set():
            raise ConnectionError

    def step(self):
        self.finished = self.status() == "done"

    def ping(self):
        try:
            self.latest = [time.time()]
        except OSError:
            self.closed = True
        return True

    def retrying(self):
        while True:
            try:
                return self.send()
            except ConnectionError:
                self.over.wait(60)

    def retrying_after_a_pause(self):
        while not self.over.wait(60):
            try:
                self.send()
            except ConnectionError:
                continue
            break

    def asking_in_the_condition(self):
        while self.status() == "running":
            self.over.wait(60)

    def asking_after_a_pause(self):
        while not self.over.wait(60):
            state = self.status()
            if state == "done":
                return

    def stepping(self):
        while not self.finished:
            self.step()
            self.over.wait(60)

    def pinging(self):
        while not self.closed and not self.over.wait(60):
            if not self.ping():
                break

    def pinging_while_in_use(self):
        client_ref = weakref.ref(self)
        while not self.over.wait(60):
            client = client_ref()
            if client is None:
                return
            client.ping()

    def is_closed(self):
        return self.status() == "done"

    def polling_until_closed(self):
        while not self.is_closed():
            time.sleep(0.02)

    def polling_between_reads(self):
        while not self.over.is_set():
            try:
                queue.Queue().get(timeout=0.02)
            except queue.Empty:
                self.status()

    def polling_between_selects(self):
        while not self.over.is_set():
            select.select([], [], [], 0.02)

    def pausing_then_asking(self):
        while not self.over.is_set():
            time.sleep(0.001)
            self.scene.set() or self.over.wait()

    def waiting_for_its_turn(self):
        while not self.over.is_set():
            self.scene.acquire()

    def awaiting_a_reply(self):
        while not self.over.is_set():
            self.over.wait()

def flush_when_told(over, flushed):
    over.wait()
    flushed.append(True)

async def flush_soon_when_told(over, flushed):
    await over.wait()
    await asyncio.sleep(0.01)
    flushed.append(True)

async def upload_for_ever(began):
    while True:
        began.set() or await asyncio.sleep(60)

async def upload_after_a_timeout(began):
    while True:
        async with asyncio.timeout(60):
            began.set() or await asyncio.Event().wait()

async def upload_awaiting_a_reply(began):
    while True:
        began.set() or await asyncio.get_running_loop().create_future()

async def upload_awaiting_its_turn(began):
    while True:
        began.set() or await asyncio.Semaphore(0).acquire()

async def upload_awaiting_an_event(began):
    while True:
        began.set() or await asyncio.Event().wait()

async def upload_awaiting_a_queue(began):
    while True:
        began.set() or await asyncio.Queue().get()

async def upload_with_retries(over):
    while True:
        try:
            return Client(over, None).send()
        except ConnectionError:
            await asyncio.sleep(0.001)

async def upload_and_poll(over):
    while Client(over, None).status() != "done":
        try:
            await asyncio.wait_for(asyncio.Event().wait(), 0.2)
        except TimeoutError:
            pass

async def upload(over):
    for step in range(60_000):
        await asyncio.sleep(0.001)
        if over.is_set():
            return

async def upload_parts(over):
    parts = iter(range(1, 60_000))
    while not over.is_set() and (part := next(parts, None)):
        await asyncio.sleep(0.001)

def start_upload(upload, over):
    return asyncio.create_task(upload(over))
"""
library = {"__name__": "library"}
exec(compile(LIBRARY, "/site-packages/library.py", "exec"), library)


async def assert_in_doubt(call, end):
    call.stop(StopReason.USER)
    verdict = await result(call.verdict)
    end()
    assert verdict.outcome is Outcome.ABANDONED
    assert (await ended(call)).outcome is Outcome.CANCELLED


async def started(executor, start, *, awaiting=False, wait=lambda: time.sleep(AMPLE_S)):
    done = Flag()

    def blocks():
        start()
        done.set() or wait()

    async def awaits():
        start()
        done.set()
        await asyncio.sleep(AMPLE_S)

    call = submit(executor, tool(awaits if awaiting else blocks, grace=0))
    await done
    return call


@pytest.mark.parametrize(
    "how",
    [
        *("after_a_delay", "in_steps", "counting", "draining", "paging", "computing", "writing"),
        *("downloading", "polling_until_done", "polling_for_the_call"),
    ],
)
async def test_a_librarys_thread_that_does_the_calls_work_is_waited_for(executor, tmp_path, how):
    near, far = socket.socketpair()
    over, ready = threading.Event(), threading.Event()
    scene = types.SimpleNamespace(path=tmp_path / "file", near=near, ready=ready)

    def start():
        library["start"](library[how], over, scene)
        while how == "writing" and not scene.path.exists():
            time.sleep(0.001)

    with near, far:
        wait = ready.wait if how == "polling_for_the_call" else threading.Event().wait
        call = await started(executor, start, wait=wait)
        await assert_in_doubt(call, lambda: over.set() or far.shutdown(socket.SHUT_WR))


@pytest.mark.parametrize(
    "how",
    [
        *("retrying", "retrying_after_a_pause", "stepping"),
        *("asking_in_the_condition", "asking_after_a_pause"),
    ],
)
async def test_a_loop_that_ends_when_its_work_is_done_is_no_keep_alive(executor, how):
    client = library["Client"](threading.Event(), None)
    call = await started(executor, lambda: library["start"](getattr(client, how)))
    await assert_in_doubt(call, client.over.set)


@pytest.mark.parametrize(
    "how",
    [
        *("pinging", "pinging_while_in_use", "polling_until_closed", "polling_between_reads"),
        *("polling_between_selects", "pausing_then_asking", "waiting_for_its_turn"),
        "awaiting_a_reply",
    ],
)
async def test_an_endless_thread_is_unseen(executor, how):
    paused, turn = threading.Event(), threading.Semaphore(0)
    client = library["Client"](threading.Event(), turn if "turn" in how else paused)
    call = await started(executor, lambda: library["start"](getattr(client, how)))
    await until(lambda: how != "pausing_then_asking" or paused.is_set())
    verdict = await stopped(call)
    client.over.set()
    turn.release()
    assert verdict.unseen


@pytest.mark.parametrize(
    "how",
    [
        *("for_ever", "after_a_timeout", "awaiting_a_reply", "awaiting_its_turn"),
        *("awaiting_an_event", "awaiting_a_queue"),
    ],
)
async def test_an_endless_task_is_unseen(executor, how):
    began, tasks, start = Flag(), [], library["start_upload"]
    upload = library[f"upload_{how}"]
    call = await started(executor, lambda: tasks.append(start(upload, began)), awaiting=True)
    await began
    verdict = await stopped(call)
    assert tasks[0].cancel(), "the stop left it alone"
    assert verdict.unseen


@pytest.mark.parametrize("kind", ["thread", "task"])
async def test_a_service_that_cleanup_tells_to_end_is_waited_for(executor, kind):
    over = threading.Event() if kind == "thread" else asyncio.Event()
    began, flushed = Flag(), []

    async def work():
        if kind == "thread":
            library["start"](library["flush_when_told"], over, flushed)
        else:
            library["start_upload"](lambda it: flushing, over)
        try:
            await until(lambda: (over._cond if kind == "thread" else over)._waiters)
            began.set() or await asyncio.sleep(AMPLE_S)
        finally:
            over.set()

    flushing = kind == "task" and library["flush_soon_when_told"](over, flushed)
    call = submit(executor, work)
    await began
    assert ((await stopped(call)).unseen, flushed) == ((), [True])


async def test_a_librarys_idle_event_loop_leaves_nothing_unseen(executor):
    loop = asyncio.new_event_loop()
    call = await started(executor, lambda: library["start"](loop.run_forever))
    assert (await stopped(call)).unseen == ()
    loop.call_soon_threadsafe(loop.stop)
    await until(lambda: not loop.is_running())
    loop.close()


async def test_the_timers_and_tasks_of_known_clients_leave_nothing_unseen(executor, server):
    connected, clients = Flag(), contextlib.AsyncExitStack()

    async def work():
        session = await clients.enter_async_context(aiohttp.ClientSession())
        await (await session.get(f"{server.url}/echo/kept")).read()
        client = await clients.enter_async_context(httpx.AsyncClient(verify=False, trust_env=False))
        await client.get(f"{server.url}/echo/kept")
        await clients.enter_async_context(websockets.connect(url, proxy=None))
        connected.set()
        await asyncio.sleep(AMPLE_S)

    async with websockets.serve(lambda it: it.wait_closed(), "127.0.0.1", 0) as peer, clients:
        url = f"ws://127.0.0.1:{peer.sockets[0].getsockname()[1]}"
        call = submit(executor, work)
        await connected
        verdict = await stopped(call)
    assert (verdict.outcome, verdict.unseen) == (Outcome.CANCELLED, ())


@pytest.mark.parametrize(
    "how", ["upload", "upload_parts", "upload_with_retries", "upload_and_poll"]
)
async def test_a_librarys_task_that_does_the_calls_work_is_waited_for(executor, how):
    over, start = threading.Event(), library["start_upload"]
    call = await started(executor, lambda: start(library[how], over), awaiting=True)
    await assert_in_doubt(call, over.set)


@pytest.mark.parametrize("kind", [BackgroundScheduler, AsyncIOScheduler])
async def test_a_scheduler_is_in_doubt_before_its_first_job(executor, kind):
    scheduler = kind(timezone="UTC")

    def start():
        scheduler.start()
        scheduler.add_job(lambda: None, "interval", hours=1)

    call = await started(executor, start, awaiting=kind is AsyncIOScheduler)
    await assert_in_doubt(call, scheduler.shutdown)


async def test_a_progress_bars_monitor_is_a_service(executor, monkeypatch):
    monkeypatch.setattr(tqdm.tqdm, "monitor", None)
    await assert_wakes(
        executor, lambda: [time.sleep(AMPLE_S) for _ in tqdm.trange(2, file=io.StringIO())]
    )
    assert tqdm.tqdm.monitor.is_alive()
    tqdm.tqdm.monitor.exit()


async def test_a_connection_pools_scheduler_is_a_service(executor):
    scheduler = psycopg_pool.sched.Scheduler()
    call = await started(executor, lambda: library["start"](scheduler.run))
    try:
        call.stop(StopReason.USER)
        assert (await ended(call)).outcome is Outcome.CANCELLED
    finally:
        scheduler.enter(0, None)


async def test_a_clients_reader_and_keep_alive_are_services(executor):
    clients = []
    with websockets.sync.server.serve(lambda it: [it.send(m) for m in it], "127.0.0.1", 0) as echo:
        threading.Thread(target=echo.serve_forever).start()
        url = f"ws://127.0.0.1:{echo.socket.getsockname()[1]}"

        def work():
            clients.append(websockets.sync.client.connect(url, proxy=None).__enter__())
            time.sleep(AMPLE_S)

        call, _ = await waiting(executor, work, lambda: clients)
        verdict = await stopped(call)
        assert (verdict.outcome, verdict.unseen) == (Outcome.CANCELLED, ())
        with clients[0] as client:
            client.send("still here")
            assert client.recv() == "still here"


@pytest.mark.parametrize("then", ["moves on", "raises"])
async def test_a_thread_that_an_except_body_started_is_cleanup_until_that_moves_on(executor, then):
    began, may_end, whole = Flag(), threading.Event(), []

    def helper():
        began.set()
        whole.append(may_end.wait(AMPLE_S))

    def attempt():
        try:
            raise ConnectionError
        except ConnectionError:
            threading.Thread(target=helper).start()
            if then == "raises":
                raise
        return "carried on"

    def work():
        with contextlib.suppress(ConnectionError):
            attempt()
        time.sleep(AMPLE_S)

    call, _ = await waiting(executor, work, began.is_set)
    call.stop(StopReason.USER)
    if then == "raises":
        may_end.set()
    await ended(call)
    assert whole == ([True] if then == "raises" else [])
