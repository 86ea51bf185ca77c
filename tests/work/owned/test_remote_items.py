"""Items in a pool's worker process, when a stop meets a crash or the item's own end."""

import asyncio
import contextlib
import multiprocessing
import os
import sched
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import CancelledError, ProcessPoolExecutor
from pathlib import Path

import psutil
import pytest
from joblib.externals.loky import process_executor as loky

from pullcord.core.outcomes import Outcome, StopReason
from pullcord.work.owned import remote_items
from pullcord.work.processes.supervisor.procfs import read_process
from tests.work.owned.support import patient, toil
from tests.work.support import AMPLE_S, PATIENCE_S, Flag, ended, stopped, submit, until

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
FORK = multiprocessing.get_context("fork")
SHARED = sched.scheduler()


def schedule_a_job():
    SHARED.enter(AMPLE_S, 0, print)


def leave_a_thread(path):
    threading.Thread(target=toil, args=[path], daemon=True).start()


def ignore_term():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def then_idle(executor, action):
    done = Flag()

    def work():
        action()
        done.set()
        time.sleep(AMPLE_S)

    return submit(executor, patient(work)), done


@pytest.fixture
def pool():
    with ProcessPoolExecutor(1, FORK) as pool:
        yield pool


async def test_an_item_that_outlives_its_broken_pool_is_stopped(executor, work):
    futures = []
    with ProcessPoolExecutor(2, FORK, initializer=ignore_term) as pool:
        job, _ = then_idle(executor, lambda: futures.append(pool.submit(toil, work.path)))
        survivor = psutil.Process(int(await until(lambda: futures and work.began())))
        pool.submit(os._exit, 1)
        await until(futures[0].done)
        job.stop(StopReason.USER)
        await until(lambda: work.left() or job.ended.done())
        left = work.left()
        with contextlib.suppress(psutil.NoSuchProcess):
            survivor.kill()  # Newer Pythons' pools wait for it for ever.
    assert ((await ended(job)).outcome, left) == (Outcome.CANCELLED, True)


async def test_an_item_that_loky_has_failed_but_not_yet_killed_is_stopped(
    executor, work, monkeypatch
):
    futures, may_kill, kill = [], Flag(), loky.kill_process_tree
    monkeypatch.setattr(loky, "kill_process_tree", lambda it: may_kill.hold() or kill(it))
    pool = loky.ProcessPoolExecutor(1, context=FORK)
    job, _ = then_idle(executor, lambda: futures.append(pool.submit(toil, work.path)))
    await until(lambda: futures and work.began())
    pool.shutdown(wait=False, kill_workers=True)
    await until(futures[0].done)
    job.stop(StopReason.USER)
    await until(lambda: work.left() or job.ended.done())
    left = work.left()
    may_kill.set()
    assert ((await ended(job)).outcome, left) == (Outcome.CANCELLED, True)


async def test_what_is_unseen_in_the_worker_is_unseen_in_the_receipt(executor, pool):
    job, done = then_idle(executor, lambda: pool.submit(schedule_a_job).result())
    await done
    assert (await stopped(job)).unseen


@pytest.mark.parametrize("lacking", ["/proc", "a folder for notes"])
async def test_a_thread_left_in_the_worker_is_never_confirmed_away(
    executor, pool, work, monkeypatch, lacking
):
    makedirs, failed = os.makedirs, Path(f"{work.path}.failed")

    def refuse_notes(path, *args, **options):
        if ".left" in path:
            failed.touch()
            raise OSError("No space left on device")
        makedirs(path, *args, **options)

    if lacking != "/proc":
        monkeypatch.setattr(os, "makedirs", refuse_notes)
    pool.submit(int).result(PATIENCE_S)
    if lacking == "/proc":
        monkeypatch.setattr(sys, "platform", "darwin")
    job, done = then_idle(executor, lambda: pool.submit(leave_a_thread, work.path).exception())
    await until(lambda: work.began() and (done.is_set() or failed.exists()))
    await asyncio.to_thread(done.wait, 0.05)  # With no note, the item must not be reported done.
    assert ((await stopped(job)).outcome, work.left()) == (Outcome.CANCELLED, True)


async def test_no_item_begins_once_its_runtime_has_died(executor, pool, tmp_path, monkeypatch):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as runtime:
        dead = read_process(runtime.pid)
    monkeypatch.setattr(remote_items, "_this_process", lambda _: dead)
    job = submit(executor, patient(lambda: [pool.submit((tmp_path / "effect").touch).exception()]))
    [error] = (await ended(job)).ending.value
    assert (type(error), (tmp_path / "effect").exists()) == (CancelledError, False)


@pytest.mark.parametrize("found_then_removed", [False, True])
async def test_a_stop_that_crosses_the_items_end_leaves_no_folder_and_no_error(
    executor, pool, work, tmp_path, monkeypatch, caplog, found_then_removed
):
    pool.submit(int).result(PATIENCE_S)
    (folder := tmp_path / "notes").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    os.mkfifo(work.path)
    makedirs, over, futures = os.makedirs, Flag(), []

    def after_the_end(*args, **options):
        pipe.close()  # Two threads may each carry out the stop.
        over.hold()
        if found_then_removed:
            raise FileExistsError
        makedirs(*args, **options)

    job, done = then_idle(executor, lambda: futures.append(pool.submit(Path(work.path).read_text)))
    await done
    futures[0].add_done_callback(lambda _: over.set())
    pipe = await asyncio.to_thread(open, work.path, "w")  # It returns once the item is reading.
    monkeypatch.setattr(os, "makedirs", after_the_end)
    job.stop(StopReason.USER)
    await ended(job)
    assert over.is_set() and not list(folder.iterdir())
    assert "could not be stopped" not in caplog.text
