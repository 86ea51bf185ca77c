"""The journal: the only source of truth about turns."""

from pullcord.journal.journal import Journal, Unreachable
from pullcord.journal.locations import default_location, journal_at
from pullcord.journal.rows import TurnRow
from pullcord.journal.stewards import StewardRow
from pullcord.journal.store import Store

__all__ = [
    "Journal",
    "StewardRow",
    "Store",
    "TurnRow",
    "Unreachable",
    "default_location",
    "journal_at",
]
