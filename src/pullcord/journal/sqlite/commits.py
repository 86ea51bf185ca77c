"""Notices that anyone has written to a SQLite file, without reading any table."""

import sqlite3
from collections.abc import Callable

from pullcord.journal.tables.store import Store

POLL_S = 0.04


class Commits:
    """Owns the listener of `Journal.watch_commits`, and how the file was when it was last called.

    Any thread may set `listener`, and the rest is for the journal's. A stop does not affect it.
    """

    def __init__(self) -> None:
        self.listener: Callable[[], object] | None = None
        self._seen: tuple[sqlite3.Connection, int, int] | None = None
        self._look_at = 0.0
        self._quiet_changes = 0

    def quietly(self, write: Callable[[Store], object], store: Store) -> None:
        """Make a write of this journal's that the listener need not hear of."""
        [(before,)] = store.db.execute("SELECT total_changes()")
        write(store)
        [(after,)] = store.db.execute("SELECT total_changes()")
        self._quiet_changes += after - before

    def is_due(self, now: float, *, at_once: bool) -> bool:
        return self.listener is not None and (at_once or now >= self._look_at)

    def look(self, db: sqlite3.Connection, now: float) -> None:
        self._look_at = now + POLL_S * 0.9
        # The version counts other connections' writes, and the changes this one's. A new
        # connection counts both afresh, so it cannot tell that nobody wrote before it opened.
        [(version,)] = db.execute("PRAGMA data_version")
        seen = db, version, db.total_changes - self._quiet_changes
        if seen != self._seen and (listener := self.listener):
            self._seen = seen
            listener()
