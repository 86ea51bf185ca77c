"""One simulated process: a real `Runtime` on a loop and a journal that are stepped by hand."""

import asyncio
import contextlib
import contextvars
import functools
import math
import sqlite3
from collections import deque
from types import SimpleNamespace

from pullcord.core.errors import JournalError
from pullcord.journal import Journal, Store, Unreachable
from pullcord.journal.lease import Lease
from pullcord.journal.sqlite import commits
from pullcord.journal.sqlite.journal import DOZE_S
from pullcord.journal.tables import schema
from pullcord.journal.tables.owners import Owner
from pullcord.journal.watchers import Watchers
from pullcord.work.waiting import running_future

LEASE_S = 6.0
FOR_EVER_S = 1e12


@functools.cache
def _database():
    db = sqlite3.connect(":memory:", isolation_level=None)
    for migration in schema.MIGRATIONS:
        for statement in migration:
            db.execute(statement)
    return db


def empty_database():
    """The same connection for every seed, which keeps its compiled statements."""
    db = _database()
    for (table,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
        db.execute(f"DELETE FROM {table}")
    return db


class Loop(asyncio.BaseEventLoop):
    """An event loop with no I/O, on the world's clock."""

    _world = None

    def __init__(self, world):
        super().__init__()
        self._world, self._selector = world, SimpleNamespace(select=lambda timeout: ())

    def time(self):
        return self._world.now

    def is_running(self):
        return self._world is not None

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        pass

    @property
    def due_at(self):
        return 0 if self._ready else self._scheduled[0].when() if self._scheduled else FOR_EVER_S

    @contextlib.contextmanager
    def entered(self):
        asyncio._set_running_loop(self)
        try:
            yield
        finally:
            asyncio._set_running_loop(None)

    def step(self):
        asyncio._set_running_loop(self)
        try:
            self._run_once()
        finally:
            asyncio._set_running_loop(None)

    def close(self):
        self._world = None
        super().close()


class SteppedJournal(Journal):
    """The real tables. Each read, write and notification waits until the world lets it happen."""

    inherited = False

    def __init__(self, node):
        self._node, self._world = node, node.world
        self.location, self.closed, self.watchers = "simulated", False, Watchers()
        self.owner = Owner(f"owner{node.number}", "host", "elsewhere", node.number, "")
        self.shared = self._world.networked
        self.lease = Lease(LEASE_S) if self.shared else None
        self.writes, self.reads, self.holds_lease = deque(), deque(), False
        self.has_news, self.on_commit, self.tell_at = False, None, math.inf
        self._finished = running_future()

    async def open(self):
        pass

    def post(self, action, receiver):
        if self.closed:
            receiver.set_exception(self.closed_error())
        else:
            self.writes.append((action, receiver, self._world.now))

    async def read(self, action):
        if self.closed:
            raise self.closed_error()
        self.reads.append((action, future := running_future(), self._world.now))
        return await asyncio.wrap_future(future)

    def hold_lease(self, store, abandoned):
        store.leases.renew(self.owner, FOR_EVER_S)
        self.holds_lease = True
        if self.lease is not None:
            self.lease.renewed(self._world.now)

    def close(self):
        if not self.closed:
            last = (lambda store: store.leases.release(self.owner), self._finished, FOR_EVER_S)
            self.writes.append(last)
            self.closed = True
        return self._finished

    def watch_commits(self, listener):
        self.on_commit = None if self.shared else listener

    def note_commit(self):
        """As on SQLite, the listener may hear late, and once for many commits, but it does hear."""
        delay_s = self._world.rng.choice([0, commits.POLL_S, DOZE_S, DOZE_S, DOZE_S])
        self.tell_at = min(self.tell_at, self._world.now + delay_s)

    def tell_of_commits(self):
        self.tell_at = math.inf
        self.on_commit()

    def watch_added(self):
        self.has_news = True

    def run(self):
        raise NotImplementedError

    wake = run

    def commit(self):
        action, receiver, _ = self.writes.popleft()
        db, store = self._world.db, Store(self._world.db)
        db.execute("BEGIN")
        try:
            if not self.closed and self._world.write_fails():
                self._node.lost_writes = True
                raise JournalError("The disk is full.")
            result = action(store)
        except Exception as error:
            db.execute("ROLLBACK")
            receiver.set_exception(error)
            return
        db.execute("COMMIT")
        self._world.committed(store.appended)
        for key, events in store.appended:
            self.watchers.notify(key, events)
        receiver.set_result(result)

    def answer_read(self):
        action, future, _ = self.reads.popleft()
        try:
            result = action(Store(self._world.db))
        except Exception as error:
            future.set_exception(error)
        else:
            future.set_result(result)

    def poll(self):
        self.has_news = False
        if heads := self.watchers.heads(only_new=False):
            for key, events in Store(self._world.db).new_events(heads).items():
                self.watchers.notify(key, events)

    def give_up(self, asked_before):
        for pending in (self.writes, self.reads):
            while pending and pending[0][2] <= asked_before:
                pending.popleft()[1].set_exception(Unreachable("The journal cannot be reached."))


class Node:
    """It can be closed, killed, frozen, or cut off from its journal."""

    def __init__(self, world, number):
        self.world, self.number = world, number
        self.loop, self.journal = Loop(world), SteppedJournal(self)
        self.loop.node = self
        self.runtime = self.claims = None
        self.frozen = self.cut_off = self.closing = self.dead = False
        self.lapsed = False
        """Its lease has been left to run out, so it may have been replaced without knowing."""
        self.lost_writes = False
        self.left = []
        """The work that died with it."""
        self._must_renew = False

    @property
    def is_healthy(self):
        return not (self.frozen or self.cut_off or self.closing or self.dead)

    def spawn(self, coroutine):
        return self.loop.create_task(coroutine, context=contextvars.Context())

    def add_moves(self, moves):
        """Everything that could happen next here."""
        journal, now = self.journal, self.world.now
        if self.loop.due_at <= now:
            moves += [self.loop.step] * 3
        if self.cut_off:
            journal.give_up(now - LEASE_S)
            return
        if self._must_renew:
            moves.append(self._renew)
        if journal.writes:
            moves.append(journal.commit)
        if journal.reads:
            moves.append(journal.answer_read)
        if journal.has_news:
            moves.append(journal.poll)
        if journal.on_commit and journal.tell_at <= now:
            moves.append(journal.tell_of_commits)

    def keep_lease_until(self, time):
        """Stand in for the renewals that happen while the clock jumps."""
        renews = self.journal.holds_lease and not (self.frozen or self.cut_off or self._must_renew)
        if renews and self.journal.lease is not None:
            self.journal.lease.renewed(time)

    def stop_renewing(self, left_s=LEASE_S):
        self.keep_lease_until(self.world.now)
        self.lapsed, self._must_renew = True, False
        self.world.db.execute(
            "UPDATE owners SET lease_until = min(lease_until, ?) WHERE id = ?",
            (self.world.now + left_s, self.journal.owner.id),
        )

    def recover(self):
        if self.frozen or self.cut_off:
            self.frozen = self.cut_off = False
            self._must_renew = True

    def _renew(self):
        self._must_renew = False
        if self.journal.holds_lease and not self.journal.closed:
            self.journal.hold_lease(Store(self.world.db), None)

    def bury(self):
        """Unwind whatever tasks are left, without letting them reach the journal."""
        self.dead = self.journal.closed = True
        self.loop.set_exception_handler(lambda loop, context: None)
        for _ in range(50):
            self.journal.give_up(FOR_EVER_S)
            self.left += [work for work in self.world.working if work.node is self]
            while self.left and (work := self.left.pop()):
                work.finish()
            if not (tasks := asyncio.all_tasks(self.loop)):
                break
            for task in tasks:
                task.cancel()
            self.world.now += 1
            for _ in range(8):
                if self.loop.due_at <= self.world.now:
                    self.loop.step()
        self.loop.close()
