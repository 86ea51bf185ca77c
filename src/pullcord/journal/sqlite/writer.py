"""Commits a batch of writes to the SQLite file as one transaction."""

import sqlite3
from collections.abc import Callable, Sequence
from typing import Any

from pullcord.core.errors import JournalError
from pullcord.journal.journal import Receiver
from pullcord.journal.sqlite import database
from pullcord.journal.sqlite.connection import Connection
from pullcord.journal.sqlite.files import Files
from pullcord.journal.tables.older import Migrator, NeedsMigration
from pullcord.journal.tables.store import Store
from pullcord.journal.watchers import Watchers

Write = tuple[Callable[[Store], Any], Receiver]


class Writer:
    """Commits writes, migrates the file if one needs that, and tells the watchers what was added.

    Only the journal's writer thread uses it, and a stop does not interrupt it.
    """

    def __init__(
        self, location: str, connection: Connection, files: Files, watchers: Watchers
    ) -> None:
        self._location, self._connection = location, connection
        self._files, self._watchers = files, watchers
        self._migrator = Migrator(location, connection.migrate_if_unused)
        self.store: Store | None = None
        """There is a new one for each connection, since each counts its own `data_version`."""
        self.version: int | None = None
        """The `data_version` at which the last commit found the file's format to be ours."""
        self.is_locked_out = False
        """Whether the last commit gave up on another program's lock."""

    def store_on(self, db: sqlite3.Connection) -> Store:
        if self.store is None or self.store.db is not db:
            self.store, self.version = self._connection.store(db), None
        return self.store

    def commit(self, batch: Sequence[Write]) -> bool:
        """Give each write's receiver its result. Returns whether they all made one commit."""
        try:
            return self._commit_together(batch)
        except NeedsMigration:
            pass
        # One by one, so that a stop is stored even if the migration is refused.
        refusal = None
        for action, receiver in batch:
            try:
                self._commit_together([(action, receiver)])
            except NeedsMigration:
                try:
                    if refusal is not None:
                        raise refusal from None
                    self._migrator.migrate()
                    self._commit_together([(action, receiver)])
                except JournalError as error:
                    receiver.set_exception(refusal := error)
        return False

    def _commit_together(self, batch: Sequence[Write]) -> bool:
        results: list[tuple[Any, Exception | None]]
        try:
            with (
                database.translated_errors(self._location),
                self._connection as db,
                database.transaction(db, write=True),
            ):
                # Losing the file after this is no different from losing it after the commit.
                self._files.check()
                store = self.store_on(db)
                store.appended.clear()
                [(version,)] = db.execute("PRAGMA data_version")
                if version != self.version:  # Another connection has written.
                    database.check_not_migrated(db, self._location)
                    self.version = version
                if len(batch) == 1:
                    results = [(batch[0][0](store), None)]
                else:
                    results = [self._in_savepoint(db, store, action) for action, _ in batch]
        except NeedsMigration:
            raise
        except Exception as error:
            self.is_locked_out = database.is_busy(error.__cause__)
            cause = self._files.fault() or error  # Such a file may first show as corrupt.
            for _, future in batch:
                future.set_exception(cause)
            return False
        self.is_locked_out = False
        self._files.committed()
        for key, events in store.appended:
            self._watchers.notify(key, events)
        store.appended.clear()
        for (_, future), (value, failure) in zip(batch, results, strict=True):
            if failure is None:
                future.set_result(value)
            else:
                future.set_exception(failure)
        return True

    def _in_savepoint(
        self, db: sqlite3.Connection, store: Store, action: Callable[[Store], Any]
    ) -> tuple[Any, Exception | None]:
        """Run one write of a batch, so that its failure undoes none of the others."""
        appended = len(store.appended)
        db.execute("SAVEPOINT one")
        try:
            with database.translated_errors(self._location):
                result: tuple[Any, Exception | None] = action(store), None
        except Exception as error:
            if not db.in_transaction or isinstance(error, NeedsMigration):
                raise  # The whole transaction is rolled back.
            db.execute("ROLLBACK TO one")
            del store.appended[appended:]
            result = None, error
        db.execute("RELEASE one")
        return result
