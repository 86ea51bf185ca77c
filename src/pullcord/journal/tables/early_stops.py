"""The `early_stops` table: stops that arrived before their turns."""

from collections.abc import Callable

from pullcord.core.codec import encode_event
from pullcord.core.events import Event, StopRequested
from pullcord.journal.tables.rows import stored_event
from pullcord.journal.tables.sql import Database

_KEPT = "FROM early_stops WHERE principal = ? AND turn_id = ?"


class EarlyStops:
    """Queries on `early_stops`. It borrows a `Store`'s connection, for one transaction."""

    def __init__(self, db: Database, now: Callable[[], float]) -> None:
        self._db, self._now = db, now

    def remember(self, principal: str, turn_id: str, stop: StopRequested, for_s: float) -> int:
        """Keep the first such stop for a while. Returns how many the principal has."""
        now = self._now()
        self._db.execute("DELETE FROM early_stops WHERE expires_at <= ?", (now,))
        self._db.execute(
            "INSERT INTO early_stops VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING",
            (principal, turn_id, now + for_s, encode_event(stop)[1]),
        )
        query = "SELECT count(*) FROM early_stops WHERE principal = ?"
        return int(self._db.execute(query, (principal,)).fetchone()[0])

    def find(self, principal: str, turn_id: str) -> Event | None:
        query = f"SELECT expires_at, body {_KEPT}"
        row = self._db.execute(query, (principal, turn_id)).fetchone()
        return stored_event(StopRequested.tag, row[1]) if row and row[0] > self._now() else None

    def take(self, principal: str, turn_id: str) -> Event | None:
        if stop := self.find(principal, turn_id):
            self._db.execute(f"DELETE {_KEPT}", (principal, turn_id))
        return stop
