"""The journal in PostgreSQL: its threads and queues."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from pullcord.core.errors import JournalError
from pullcord.core.events import Event
from pullcord.core.summary import Summary
from pullcord.journal.journal import Journal, Receiver, Unreachable, WriteQueue, take_batch
from pullcord.journal.lease import Lease
from pullcord.journal.postgres import migrations
from pullcord.journal.postgres.address import Address
from pullcord.journal.postgres.appends import Append, append_together
from pullcord.journal.postgres.notifications import Notifications
from pullcord.journal.postgres.pool import Pool
from pullcord.journal.postgres.renewal import Renewal
from pullcord.journal.postgres.session import Session
from pullcord.journal.postgres.store import NOW, PostgresStore
from pullcord.journal.postgres.writer import Commit, Writer
from pullcord.journal.tables import older
from pullcord.journal.tables.requests import RequestRow
from pullcord.journal.tables.rows import TurnRow
from pullcord.journal.tables.store import Store

_T = TypeVar("_T")
_Write = tuple[Callable[[Store], Any], Receiver, float]

READERS = 4
_RELEASE_EVERY_S = 1.0
_BEGIN_READING = f"""
    BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY;
    SET LOCAL idle_in_transaction_session_timeout = '60s';
    SELECT version, channel, {NOW} FROM pullcord_format"""


class _NeedsLease(Exception):
    """Undoes a write, which is run again once the lease is renewed.

    A renewal inside the transaction would need a second connection. With none to spare, in the
    server or in a pooler, every node would hold one and wait for another.
    """


class PostgresJournal(Journal):
    """A journal in PostgreSQL. Every call waits out an outage for as long as a lease lasts.

    It owns the connection pool, a writer thread for transactions, an appender thread for batched
    appends, the reader threads, and the threads of `Notifications` and `Renewal`. A stop withdraws
    no write; `close` finishes what is queued, unless the database is away, and releases the lease.
    """

    shared = True
    lease: Lease

    def __init__(self, url: str, lease_s: float) -> None:
        address = Address(url)
        super().__init__(str(address))
        self.lease = Lease(lease_s)
        self._pool = Pool(address, lease_s)
        self._notifications = Notifications(self._pool, self.watchers)
        self._renewal = Renewal(self._pool, self.lease)
        self._writer = Writer(self._pool, self._notifications, self._is_lenient)
        self._writes: WriteQueue[_Write] = WriteQueue()
        self._appends: WriteQueue[Append] = WriteQueue()
        self._appender_is_done = self._has_just_renewed = False
        self._migrator = older.Migrator(self.location, self._migrate_if_unused)
        self._readers = ThreadPoolExecutor(READERS, "pullcord-journal-reader")

    @property
    def backlog(self) -> int:
        return self._writes.qsize() + self._appends.qsize()

    def post(self, action: Callable[[Store], Any], receiver: Receiver) -> None:
        self.enqueue(self._writes, (action, receiver, self._give_up_at()), receiver)

    def append(
        self,
        turn: TurnRow,
        seq: int,
        events: Sequence[Event],
        summary: Summary,
        receiver: Receiver,
        requests: Sequence[RequestRow] = (),
    ) -> None:
        append = Append(turn, seq, events, summary, receiver, self._give_up_at(), requests)
        if append.is_plain:
            self.enqueue(self._appends, append, receiver)
        else:
            self.post(append, receiver)

    async def read(self, action: Callable[[Store], _T]) -> _T:
        if self.closed or self.inherited:
            return await self.write(action)  # That raises the right error.

        def read(session: Session) -> _T:
            ((format, channel, now),) = session.begin(_BEGIN_READING)
            migrations.check_same(channel, self._notifications.channel, self.location)
            tables = older.tables_of(session, format)
            result = action(PostgresStore(tables, now, writing=False, lenient=self._is_lenient()))
            session.script("COMMIT")  # A rollback would cost the prepared statements.
            return result

        try:
            reading = self._readers.submit(self._pool.run, read, self._give_up_at())
        except RuntimeError:  # No further thread can start.
            return await self.write(action)
        return await asyncio.wrap_future(reading)

    def send(self, topic: str, text: str) -> None:
        self._notifications.send(topic, text)

    def subscribe(self, topic: str, listener: Callable[[str], object]) -> Callable[[], None]:
        return self._notifications.subscribe(topic, listener)

    def hold_lease(self, store: Store, abandoned: Callable[[], bool]) -> None:
        if older.is_older(store.db):
            raise older.NeedsMigration
        if self._renewal.is_due and not self._has_just_renewed:
            raise _NeedsLease
        self._renewal.hold(self.owner, abandoned)

    def watch_added(self) -> None:
        self._notifications.poll_soon()

    def wake(self) -> None:
        self._pool.begin_closing()
        self._appends.put(None)

    def _give_up_at(self) -> float:
        return time.monotonic() + self.lease.length_s

    def _is_lenient(self) -> bool:
        """Whether to count expired leases as held, since nobody could renew during an outage."""
        return time.monotonic() - self._pool.back_at < self.lease.length_s / 4

    def run(self) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(self._readers.shutdown, wait=False)
            stack.callback(self._pool.close)
            stack.callback(self._fail_pending)
            self._pool.wait_for_room(self._give_up_at())
            self._readers.submit(int)  # Starts one of their threads, while that is possible.
            _, channel = self._pool.run(
                lambda s: migrations.prepare(s, self.location, self.on_created)
            )
            self._notifications.start(channel, stack)
            stack.callback(self._release_lease)
            appender = threading.Thread(
                target=self._serve_appends, name="pullcord-journal-appender", daemon=True
            )
            appender.start()
            self.opened.set_result(None)
            self._serve_writes()
            appender.join()

    def _serve_writes(self) -> None:
        while not (self._appender_is_done and self._writes.empty()):
            wait_s = _RELEASE_EVERY_S if self._writer.given_up else None
            for action, receiver, give_up_at in take_batch(self._writes, wait_s, 1):
                self._write(action, receiver, give_up_at)
            if self._writer.given_up and self._writes.empty():
                with contextlib.suppress(JournalError):
                    self._writer.release_claims(self.owner.id)

    def _write(self, action: Callable[[Store], Any], receiver: Receiver, give_up_at: float) -> None:
        try:
            try:
                commit = self._write_with_lease(action, give_up_at)
            except older.NeedsMigration:
                self._migrator.migrate()
                commit = self._write_with_lease(action, self._give_up_at())
        except Exception as error:
            receiver.set_exception(self.explained(error))
            return
        for key, events in commit.store.appended:
            self.watchers.notify(key, events)
        receiver.set_result(commit.result)

    def _write_with_lease(self, action: Callable[[Store], Any], give_up_at: float) -> Commit:
        self._has_just_renewed = False
        try:
            return self._writer.write(action, give_up_at, self.owner.id)
        except _NeedsLease:
            self._renewal.renew(self.owner, give_up_at)
        self._has_just_renewed = True
        return self._writer.write(action, give_up_at, self.owner.id)

    def _migrate_if_unused(self) -> str | None:
        return self._pool.run(
            lambda session: migrations.migrate_if_unused(session, self.location), self._give_up_at()
        )

    def _serve_appends(self) -> None:
        while not (self.closed and self._appends.empty()):
            if batch := take_batch(self._appends, None):
                self._append_all(batch)
                del batch  # Or it would keep its turns' drivers until the next one comes.
        self._appender_is_done = True
        self._writes.put(None)

    def _append_all(self, batch: list[Append]) -> None:
        try:
            made = self._pool.run(
                lambda session: append_together(session, batch, self._notifications),
                batch[0].give_up_at,
                silence_s=max(1, self.lease.length_s),
            )
        except Unreachable as error:
            for each in batch:
                each.receiver.set_exception(error)
            return
        except Exception:
            made = set()  # Each is retried alone, so that one failure does not fail the rest.
        for index, each in enumerate(batch):
            if index in made:
                self.watchers.notify(each.turn.key, each.events)
                each.receiver.set_result([])
            else:
                self._writes.put((each, each.receiver, each.give_up_at))

    def _release_lease(self) -> None:
        def release_lease(session: Session) -> None:
            session.execute(
                "WITH owner AS (DELETE FROM owners WHERE id = ?)"
                " DELETE FROM last_commits WHERE writer = ?",
                (self.owner.id, self._writer.id),
            )

        self._renewal.stop()
        if self._writer.has_written or self.lease.term:
            with contextlib.suppress(JournalError):
                self._pool.run(release_lease, silence_s=1)

    def _fail_pending(self) -> None:
        self.close()
        while not self._writes.empty():
            for _, receiver, _ in take_batch(self._writes, 0):
                receiver.set_exception(self.closed_error())
