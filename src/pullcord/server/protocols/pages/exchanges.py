"""Finds a chat's exchanges, without reading those that a request does not concern."""

from collections.abc import Iterable
from dataclasses import dataclass

from pullcord.core import ids
from pullcord.journal import Store, TurnRow
from pullcord.journal.tables.served import Served
from pullcord.runtime.control import branching
from pullcord.server.protocols.pages import copied

_LOOKED_UP = 1000
"""Of a page's last messages. Each takes queries, for which a stop's own have to wait."""


@dataclass(frozen=True)
class Exchange:
    """A turn that is part of the chat's history."""

    row: TurnRow
    served: Served

    @property
    def message_id(self) -> str:
        """Of its prompt. The ids of all that the turn adds to a page begin with the turn's."""
        return self.served.message_id or f"{self.row.id}.prompt"

    def has(self, id: str) -> bool:
        return id == self.message_id or ids.root_of(id) == self.row.id


@dataclass(frozen=True)
class Exchanges:
    """A chat's exchanges up to the turn `last_key`, so a request sees none that overtook it."""

    principal: str
    chat: str
    last_key: int

    def latest(self, store: Store) -> Exchange | None:
        rows = branching.latest_exchanges(store, self.principal, self.chat, self.last_key + 1)
        return next((_exchange(store, row) for row in rows), None)

    def between(self, store: Store, after: int = 0, before: int | None = None) -> list[Exchange]:
        """Those between two keys, the earliest first."""
        before = before or self.last_key + 1
        rows = store.conversation(self.principal, self.chat, after=after, before=before)
        return self._among(store, rows)

    def running(self, store: Store) -> list[Exchange]:
        rows = store.active_in(self.principal, self.chat)
        return self._among(store, (row for row in rows if not row.status.ended))

    def find(self, store: Store, message_id: str) -> Exchange | None:
        """The latest that has this message."""
        if not message_id.isprintable():  # No stored id is, and a database may refuse it.
            return None
        keys = store.served.with_message(self.principal, self.chat, message_id)
        rows = [*filter(None, map(store.turn, keys))]
        rows += store.find(ids.root_of(message_id), self.principal)
        return max(self._among(store, rows), key=lambda each: each.row.key, default=None)

    def first_unseen(self, store: Store, message_ids: list[str]) -> Exchange | None:
        """The exchange after the last that a page has, if it has any and lacks that one."""
        if (latest := self.latest(store)) is None or any(map(latest.has, message_ids)):
            return None
        found = filter(None, (self.find(store, id) for id in message_ids[-_LOOKED_UP:]))
        seen = max((each.row.key for each in found), default=0)
        if not (seen or any(map(copied.is_copied, message_ids))):
            return None
        return next(iter(self.between(store, after=seen)), None)

    def _among(self, store: Store, rows: Iterable[TurnRow]) -> list[Exchange]:
        ours = [row for row in rows if row.conversation == self.chat and row.key <= self.last_key]
        return [_exchange(store, row) for row in branching.exchanges(store, ours)]


def _exchange(store: Store, row: TurnRow) -> Exchange:
    return Exchange(row, store.served.get(row.key) or Served())
