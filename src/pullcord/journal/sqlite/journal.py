"""The journal in a SQLite file: one thread makes grouped commits, renews the lease and polls."""

import asyncio
import contextlib
import functools
import sqlite3
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from pullcord.core.errors import JournalError
from pullcord.journal.journal import MAX_PENDING_WRITES, Journal, Receiver, WriteQueue, take_batch
from pullcord.journal.sqlite import commits, database, erasing
from pullcord.journal.sqlite.connection import Connection
from pullcord.journal.sqlite.files import Files
from pullcord.journal.sqlite.log_watch import LogWatch
from pullcord.journal.sqlite.notices import Notices
from pullcord.journal.sqlite.poller import Poller
from pullcord.journal.sqlite.renewal import Renewal
from pullcord.journal.sqlite.writer import Write, Writer
from pullcord.journal.tables.store import Store
from pullcord.work import surroundings
from pullcord.work.waiting import running_future

_T = TypeVar("_T")

POLL_S = 0.01
DOZE_AFTER_S = 0.05
"""With nothing to write for this long, the thread stops polling and waits to be woken."""
DOZE_S = 1.0
"""It still polls this often, in case the file system announces no writes."""


class SqliteJournal(Journal):
    """A journal in a SQLite file, or in memory.

    The writer thread owns one connection, on which it commits queued writes in batches, renews the
    lease and polls for other processes' events and notices. A reader thread owns a second, except
    in memory. A stop withdraws no write; `close` commits what is queued and releases the lease.
    """

    def __init__(self, location: str, lease_s: float) -> None:
        in_memory = location == database.MEMORY
        super().__init__(location if in_memory else str(surroundings.absolute(location)))
        self._lease_s = lease_s
        self._renewal = Renewal(lease_s)
        self._writes: WriteQueue[Write] = WriteQueue()
        self._readers = None if in_memory else ThreadPoolExecutor(1, "pullcord-journal-reader")
        self._files = Files(self.location)
        self._writing = Connection(self.location, self._files)
        self._reading = Connection(self.location, self._files)
        self._writer = Writer(self.location, self._writing, self._files, self.watchers)
        self._poller = Poller(self._writing, self._writer, self.watchers)
        self._notices = Notices(self._writing, self._files, lambda: self.owner.id)
        self._commits = commits.Commits()
        self._log_watch = LogWatch(self.location)

    @property
    def backlog(self) -> int:
        return self._writes.qsize()

    def post(self, action: Callable[[Store], Any], receiver: Receiver) -> None:
        self.enqueue(self._writes, (action, receiver), receiver)
        self._interrupt_doze()

    async def read(self, action: Callable[[Store], _T]) -> _T:
        if self._readers is None or self.closed or self.inherited:
            return await self.write(action)
        return await asyncio.wrap_future(self._readers.submit(self._read, action))

    def hold_lease(self, store: Store, abandoned: Callable[[], bool]) -> None:
        self._renew(store)
        self._renewal.hold(abandoned)

    def _renew(self, store: Store) -> None:
        store.leases.renew(self.owner, self._lease_s)

    def send(self, topic: str, text: str) -> None:
        if self._readers is not None:  # No other process can read a journal in memory.
            self._notices.send(topic, text)
            self.wake()

    def subscribe(self, topic: str, listener: Callable[[str], object]) -> Callable[[], None]:
        if self._readers is None:
            return lambda: None
        return self._notices.subscribe(topic, listener)

    def watch_commits(self, listener: Callable[[], object] | None) -> None:
        if listener != self._commits.listener:
            self._commits.listener = listener
            self.wake()

    def erase(self) -> erasing.Erased:
        """Clear the files of all that has been deleted. It blocks, on any thread."""
        if self.location == database.MEMORY:
            return erasing.Erased.WHOLLY
        return erasing.erase(self.location, self._files)

    def clashes_with(self, other: Journal) -> bool:
        # A fork closes the connections first, unless it was made from C or could not wait for
        # them. SQLite would then believe that it holds the parent's locks on the file, so that
        # even a new connection could write to a log that another process then deletes.
        return other is self or (
            isinstance(other, SqliteJournal)
            and (other._writing.is_open or other._reading.is_open)
            and database.same(other.location, self.location)
        )

    def watch_added(self) -> None:
        self.wake()

    def wake(self) -> None:
        self._writes.put(None)
        self._interrupt_doze()

    def _interrupt_doze(self) -> None:
        if not self.inherited:
            self._log_watch.interrupt()

    def _read(self, action: Callable[[Store], _T]) -> _T:
        def attempt() -> _T:
            with self._reading as db, database.transaction(db, write=False):
                self._files.check()
                return action(self._reading.store(db))

        with database.translated_errors(self.location):
            return database.retry_while_locked(attempt)

    def run(self) -> None:
        try:
            with contextlib.closing(self._log_watch), contextlib.closing(self._writing):
                with self._writing as db:
                    self._writer.store_on(db)
                if self._readers is not None:
                    self._readers.submit(int)  # Starts its thread, which may not be possible later.
                self.opened.set_result(None)
                self._serve()
                self._close_reader()
        finally:
            self.close()
            for _, receiver in take_batch(self._writes, 0, MAX_PENDING_WRITES):
                receiver.set_exception(self.closed_error())

    def _close_reader(self) -> None:
        if self._readers is not None:
            self._readers.shutdown()
        self._reading.close()

    def _serve(self) -> None:
        writer, poller = self._writer, self._poller
        poll_at, doze_at, dozing = 0.0, time.monotonic() + DOZE_AFTER_S, False
        while not (self.closed and self._writes.empty()):
            batch = take_batch(self._writes, self._wait_s(dozing=dozing))
            now = time.monotonic()
            doze_at = now + DOZE_AFTER_S if batch else doze_at
            if self._renewal.take_due(now):
                batch.append((functools.partial(self._commits.quietly, self._renew), self._renewal))
            # Before the last look at the file, so that whatever that misses ends the doze.
            dozing = not batch and now >= doze_at and self._prepare_to_doze()
            if batch and writer.commit(batch) and poller.is_up_to_date(writer.version):
                poll_at = now + POLL_S * 0.9  # The commit has seen all that a poll would.
            elif self.watchers and (dozing or now >= poll_at):
                poll_at = now + POLL_S * 0.9
                poller.poll()
            self._notices.flush()
            self._notices.deliver(at_once=dozing)
            if self._commits.is_due(now, at_once=dozing):
                with contextlib.suppress(sqlite3.Error, JournalError), self._writing as db:
                    self._commits.look(db, now)
            if dozing and self._readers is not None and self._doze():
                doze_at = time.monotonic() + POLL_S / 2  # The next poll comes first.
        if not writer.is_locked_out:
            self._notices.flush(closing=True)
        if self._renewal.is_held and not writer.is_locked_out:
            writer.commit([(lambda store: store.leases.release(self.owner), running_future())])

    def _wait_s(self, *, dozing: bool) -> float:
        """How long to wait for a write before looking for other processes' writes."""
        if dozing and self._readers is not None:
            return 0  # The doze was the wait. In memory, where nobody else writes, this is.
        if dozing or not (self.watchers or self._commits.listener):
            return self._lease_s / 4
        if self._writing.is_older and not self._log_watch.has_log:
            return DOZE_S  # Each poll would open the file anew, and no turn runs on it.
        return min(POLL_S if self.watchers else commits.POLL_S, self._lease_s / 4)

    def _prepare_to_doze(self) -> bool:
        """Whether every commit that cannot be read yet is sure to end a doze."""
        if not (self.watchers or self._commits.listener):
            return False  # It is not polling.
        if self._readers is None:
            return True
        if not self._log_watch.arm():
            return False
        # A commit can be read only some time after its write to the log, but its writer holds the
        # lock until then. So if that is free, no earlier write is still to show.
        try:
            with self._writing as db:
                db.executescript("BEGIN IMMEDIATE; ROLLBACK")
        except (sqlite3.Error, JournalError):
            return False
        return True

    def _doze(self) -> bool:
        """Sleep until there may be something to do. Returns whether the file was written to."""
        return self._log_watch.wait(
            min(DOZE_S, self._lease_s / 8),
            unless=lambda: self.closed or not self._writes.empty(),
        )
