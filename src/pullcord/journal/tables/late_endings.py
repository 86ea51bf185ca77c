"""The `late_endings` table, which counts how each tool's abandoned calls ended."""

from pullcord.core.events import WorkSettled
from pullcord.core.outcomes import Outcome
from pullcord.journal.tables.sql import Database


class LateEndings:
    """Queries on `late_endings`. It borrows a `Store`'s connection, for one transaction."""

    def __init__(self, db: Database) -> None:
        self._db = db

    def add(self, key: int, event: WorkSettled) -> None:
        self._db.execute(
            "INSERT INTO late_endings SELECT principal, ?, ?, 1 FROM turns WHERE key = ?"
            " ON CONFLICT (principal, tool, outcome) DO UPDATE SET count = late_endings.count + 1",
            (event.name, event.outcome.value, key),
        )

    def counts(self, principal: str | None) -> dict[str, dict[Outcome, int]]:
        counts: dict[str, dict[Outcome, int]] = {}
        for tool, outcome, count in self._db.execute(
            "SELECT tool, outcome, sum(count) FROM late_endings"
            " WHERE principal = coalesce(?, principal) GROUP BY tool, outcome",
            (principal,),
        ):
            counts.setdefault(tool, {})[Outcome(outcome)] = int(count)
        return counts
