"""The `owners` table: each runtime that owns turns, and when its lease ends."""

from collections.abc import Callable

from pullcord.core import ids
from pullcord.journal.tables.clock_steps import ClockSteps
from pullcord.journal.tables.owners import Owner
from pullcord.journal.tables.sql import Database

FORGET_OWNERS_AFTER_S = 86_400
HAS_NO_WORK = (
    "NOT EXISTS (SELECT 1 FROM active a CROSS JOIN turns t"
    " WHERE t.key = a.turn AND t.owner = owners.id"
    " AND NOT EXISTS (SELECT 1 FROM released WHERE turn = a.turn))"
)
"""Only such an owner may be forgotten. Any other may be frozen, which a takeover has to record."""


class Leases:
    """Queries on `owners`. It borrows a `Store`'s connection, for one transaction."""

    def __init__(self, db: Database, now: Callable[[], float]) -> None:
        self._db, self._now = db, now

    def renew(self, owner: Owner, lease_s: float) -> None:
        now = self._now()
        steps = ClockSteps(self._db, now)
        self._db.execute(
            "INSERT INTO owners VALUES (?, ?, ?, ?, ?, ?)"
            " ON CONFLICT (id) DO UPDATE SET lease_until = excluded.lease_until",
            (owner.id, owner.host, owner.machine, owner.pid, owner.birth, now + lease_s),
        )
        if owner.is_here:
            steps.note_renewal(owner.id)
        long_ago = now - FORGET_OWNERS_AFTER_S
        query = f"SELECT * FROM owners WHERE lease_until < ? AND {HAS_NO_WORK}"
        rows = self._db.execute(query, (long_ago,)).fetchall()
        for each in steps.corrected(Owner(*row) for row in rows).values():
            if each.lease_until < long_ago:
                self.release(each)

    def add_lapsed(self, like: Owner) -> str:
        """Add an owner that is the same process but has no lease, and return its id."""
        id = ids.new_id("owner")
        values = id, like.host, like.machine, like.pid, like.birth
        self._db.execute("INSERT INTO owners VALUES (?, ?, ?, ?, ?, 0)", values)
        return id

    def release(self, owner: Owner) -> None:
        self._db.execute("DELETE FROM owners WHERE id = ?", (owner.id,))
        self._db.execute("DELETE FROM owner_clocks WHERE owner = ?", (owner.id,))
