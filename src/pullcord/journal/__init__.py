"""The journal: the only source of truth about turns."""

from pullcord.journal.journal import Journal, Unreachable
from pullcord.journal.locations import default_location, journal_at
from pullcord.journal.store import StewardRow, Store, TurnRow

__all__ = [
    "Journal",
    "StewardRow",
    "Store",
    "TurnRow",
    "Unreachable",
    "default_location",
    "journal_at",
]
