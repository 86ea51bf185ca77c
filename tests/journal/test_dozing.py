"""An idle SQLite journal stops polling, and whatever it would have found still wakes it."""

import asyncio
import contextlib
import os
import queue
import sqlite3
import sys
import threading

import pytest

from pullcord.journal import Store
from pullcord.journal.sqlite import database, log_watch
from pullcord.journal.sqlite import journal as sqlite_journal
from pullcord.journal.sqlite.renewal import Renewal
from pullcord.journal.tables import schema
from tests.journal.test_journal import RUNNING, new_turn, note, opened

pytestmark = [
    pytest.mark.sqlite,
    pytest.mark.skipif(sys.platform != "linux", reason="Other systems keep polling."),
]


@pytest.fixture
def dozes(monkeypatch):
    """Set while a journal dozes. No slow poll comes to the help of one that is not woken."""
    dozing, wait = threading.Event(), log_watch.LogWatch.wait

    def wait_for_ever(watch, timeout_s, *, unless):
        def is_busy():
            return unless() or dozing.set()

        try:
            return wait(watch, 3600, unless=is_busy)
        finally:
            dozing.clear()

    monkeypatch.setattr(sqlite_journal, "DOZE_AFTER_S", 0)
    monkeypatch.setattr(log_watch.LogWatch, "wait", wait_for_ever)
    return dozing


@pytest.fixture
async def pair(journal_path, dozes):
    """A journal that watches turn 1, what that has heard, and another on the same file."""
    async with opened(journal_path) as idle, opened(journal_path) as other:
        await other.write(new_turn("a", note(1)))
        heard = queue.SimpleQueue()
        idle.watch(1, 1, lambda events: heard.put(events[-1].seq))
        assert dozes.wait(30)
        yield idle, heard, other


def append(seq):
    return lambda store: store.append(1, 1, seq - 1, [note(seq)], RUNNING)


async def test_each_commit_of_another_journal_wakes_it(pair, dozes):
    _, heard, other = pair
    for seq in range(2, 12):
        assert dozes.wait(30)
        await other.write(append(seq))
        assert heard.get(timeout=30) == seq


async def test_a_notice_wakes_it(pair):
    idle, heard, other = pair
    idle.subscribe("topic", heard.put)
    other.send("topic", "text")
    assert heard.get(timeout=30) == "text"


async def test_its_own_write_and_a_new_watcher_wake_it(pair, dozes):
    idle, heard, _ = pair
    key = await asyncio.wait_for(idle.write(new_turn("b", note(1))), 30)
    assert dozes.wait(30)
    idle.watch(key, 0, lambda _: heard.put("behind"))
    assert heard.get(timeout=30) == "behind"


async def test_it_does_not_doze_while_a_commit_may_be_about_to_show(
    pair, dozes, journal_path, monkeypatch
):
    idle, heard, _ = pair
    armed, arm = threading.Semaphore(0), log_watch.LogWatch.arm
    monkeypatch.setattr(log_watch.LogWatch, "arm", lambda w: (arm(w), armed.release())[0])
    with contextlib.closing(sqlite3.connect(journal_path, isolation_level=None)) as db:
        db.execute("BEGIN IMMEDIATE")
        append(2)(Store(db))
        idle.wake()
        assert all(armed.acquire(timeout=30) for _ in range(3))
        assert not dozes.is_set()
        db.execute("COMMIT")
    assert heard.get(timeout=30) == 2


async def test_without_inotify_it_keeps_polling(journal_path, dozes, monkeypatch):
    refused = threading.Event()
    monkeypatch.setattr(log_watch._libc(), "inotify_init1", lambda _: refused.set() or -1)
    async with opened(journal_path) as idle, opened(journal_path) as other:
        await other.write(new_turn("a", note(1)))
        heard = queue.SimpleQueue()
        idle.watch(1, 1, heard.put)
        assert refused.wait(30)
        await other.write(append(2))
        assert heard.get(timeout=30)[-1].seq == 2
        assert not dozes.is_set()


async def test_an_older_journal_that_nobody_has_open_is_seldom_opened(journal_path, monkeypatch):
    def noting(writes, wait_s, *limit):
        if journal.watchers:
            waits.put(wait_s)
        return take_batch(writes, min(wait_s, 0.01), *limit)

    with monkeypatch.context() as earlier:
        earlier.setattr(schema, "MIGRATIONS", schema.MIGRATIONS[:-1])
        database.connect(str(journal_path)).close()
    waits, take_batch = queue.SimpleQueue(), sqlite_journal.take_batch
    async with opened(journal_path) as journal:
        monkeypatch.setattr(sqlite_journal, "take_batch", noting)
        journal.watch(1, 0, print)
        assert waits.get(timeout=30) == sqlite_journal.DOZE_S


async def test_renewing_its_lease_is_no_commit_to_tell_of(journal_path, monkeypatch):
    heard, renewed = queue.SimpleQueue(), threading.Semaphore(0)
    monkeypatch.setattr(Renewal, "set_result", lambda *_: renewed.release())
    async with opened(journal_path, lease_s=0.2) as journal:
        await journal.write(lambda store: journal.hold_lease(store, lambda: False))
        journal.watch_commits(lambda: heard.put("written"))
        assert heard.get(timeout=30)
        while renewed.acquire(blocking=False):
            pass
        assert all(renewed.acquire(timeout=30) for _ in range(3))
        await journal.write(lambda store: store.turn(1))  # As every read is, in memory.
        assert all(renewed.acquire(timeout=30) for _ in range(2))
        assert heard.empty()
        await journal.write(new_turn("a", note(1)))
        assert heard.get(timeout=30)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
async def test_a_commit_that_follows_a_fork_is_told_of(pair, dozes):
    idle, heard, other = pair
    commits = queue.SimpleQueue()
    idle.watch_commits(lambda: commits.put("written"))
    assert commits.get(timeout=30)
    for seq in range(2, 8):
        assert dozes.wait(30)
        while not commits.empty():
            commits.get()
        if not (child := os.fork()):  # It closes the connection, and the next counts afresh.
            os._exit(0)
        os.waitpid(child, 0)
        await other.write(append(seq))
        idle.wake()
        assert heard.get(timeout=30) == seq
        assert commits.get(timeout=30)
