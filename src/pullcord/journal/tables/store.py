"""The queries on turns and their events, and the way to each other table, in one transaction."""

import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import msgspec

from pullcord.core import media
from pullcord.core.codec import encode_event
from pullcord.core.errors import OwnerReplaced
from pullcord.core.events import Event, WorkDetached, WorkSettled
from pullcord.core.outcomes import WorkKind
from pullcord.core.summary import Sample, Summary
from pullcord.journal.tables.allowed import AllowedTools
from pullcord.journal.tables.catalog import Catalog, Cursor
from pullcord.journal.tables.checkpoints import Checkpoints, changes_the_past
from pullcord.journal.tables.clock_steps import ClockSteps
from pullcord.journal.tables.copies import Copies
from pullcord.journal.tables.dispatched import DispatchedTurns
from pullcord.journal.tables.early_stops import EarlyStops
from pullcord.journal.tables.history import ALL_KEYS, History, KeyRange
from pullcord.journal.tables.keys import Keys
from pullcord.journal.tables.late_endings import LateEndings
from pullcord.journal.tables.leases import Leases
from pullcord.journal.tables.media import Media
from pullcord.journal.tables.owners import Owner
from pullcord.journal.tables.relayed import Relayed
from pullcord.journal.tables.released import ReleasedTurns
from pullcord.journal.tables.requests import RequestRow, Requests
from pullcord.journal.tables.results import KeptResults
from pullcord.journal.tables.rows import SELECT_TURNS, TurnRow, damaged, stored_event, turn_row
from pullcord.journal.tables.schema import EVENT_TIME, TOP_LEVEL
from pullcord.journal.tables.served import ServedTurns
from pullcord.journal.tables.sql import Database, Rows, where
from pullcord.journal.tables.stewards import Stewards
from pullcord.journal.tables.uploads import Uploads

_ANY_TURN = "turns t LEFT JOIN active a ON a.turn = t.key"
# CROSS JOIN fixes the order, so that the cost follows what is active and not what is stored.
_ACTIVE_TURN = "active a CROSS JOIN turns t"


class Store:
    """The journal's tables, within one transaction.

    It borrows the connection, and records what was appended. Only the journal thread that runs the
    transaction may use it, and a stop does not interrupt it. In a write transaction, the turns that
    it has read stay as they are until the commit.
    """

    event_time = EVENT_TIME
    """The SQL for an event's `at`, in this database's dialect."""

    def __init__(self, db: Database) -> None:
        self.db = db
        self.appended: list[tuple[int, Sequence[Event]]] = []
        """What this transaction added, for waking watchers once it is committed."""

    # Made when asked for, since most transactions use none of them.

    @property
    def keys(self) -> Keys:
        return Keys(self.db)

    @property
    def leases(self) -> Leases:
        return Leases(self.db, self.now)

    @property
    def early_stops(self) -> EarlyStops:
        return EarlyStops(self.db, self.now)

    @property
    def late_endings(self) -> LateEndings:
        return LateEndings(self.db)

    @property
    def served(self) -> ServedTurns:
        return ServedTurns(self.db, self.lock)

    @property
    def dispatched(self) -> DispatchedTurns:
        return DispatchedTurns(self.db)

    @property
    def released(self) -> ReleasedTurns:
        return ReleasedTurns(self.db)

    @property
    def allowed(self) -> AllowedTools:
        return AllowedTools(self.db)

    @property
    def relayed(self) -> Relayed:
        return Relayed(self.db)

    @property
    def requests(self) -> Requests:
        return Requests(self.db)

    @property
    def results(self) -> KeptResults:
        return KeptResults(self.db)

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.db, self.lock)

    @property
    def media(self) -> Media:
        return Media(self.db, self.lock)

    @property
    def uploads(self) -> Uploads:
        return Uploads(self.db, self.lock)

    @property
    def copies(self) -> Copies:
        return Copies(self.db)

    @property
    def stewards(self) -> Stewards:
        return Stewards(self.db, self)

    @property
    def catalog(self) -> Catalog:
        return Catalog(self.db)

    @property
    def history(self) -> History:
        return History(self.db, self.event_time)

    def now(self) -> float:
        return time.time()

    def lease_time(self) -> float:
        """The time by which to judge whether a lease has run out."""
        return self.now()

    def lease_corrector(self, now: float) -> Callable[[Iterable[Owner]], dict[str, Owner]]:
        """Makes owners' leases comparable with `now`, which `lease_time` has just returned."""
        return ClockSteps(self.db, now).corrected

    def lock(self, *name: str) -> None:
        """Exclude other writers that lock this name. SQLite already excludes all other writers."""

    # Turns

    def turn(self, key: int) -> TurnRow | None:
        return next(iter(self._turns(_ANY_TURN, "t.key = ?", key)), None)

    def turn_again(self, known: TurnRow) -> TurnRow | None:
        """The same turn as it is now, or None. After a restore, its key may be another turn's."""
        row = self.turn(known.key)
        return row if row and (row.id, row.principal) == (known.id, known.principal) else None

    def find(self, turn_id: str, principal: str | None) -> list[TurnRow]:
        """The principal's turn with this id or, with no principal, everyone's."""
        self.lock("turn", turn_id)
        mine = "t.id = ? AND t.principal = coalesce(?, t.principal)"
        return self._turns(_ANY_TURN, mine, turn_id, principal)

    def active(self, principal: str | None, keys: KeyRange = ALL_KEYS) -> list[TurnRow]:
        """The turns that have not ended, or that left work running."""
        mine = "t.key = a.turn AND t.principal = coalesce(?, t.principal)"
        tests, values = where({"a.turn >=": keys.first, "a.turn <": keys.before})
        return self._turns(_ACTIVE_TURN, f"{mine} AND {tests}", principal, *values)

    def awake(self) -> list[TurnRow]:
        """The active turns, but for the released ones that are not yet due to be woken."""
        # Counting is far cheaper than the search, and an idle runtime asks again and again.
        count = "SELECT count(*) - (SELECT count(*) FROM released WHERE wake_at > ?) FROM active"
        if not self.db.execute(count, (self.now(),)).fetchone()[0]:
            return []
        asleep = "SELECT 1 FROM released WHERE turn = a.turn AND wake_at > ?"
        return self._turns(_ACTIVE_TURN, f"t.key = a.turn AND NOT EXISTS ({asleep})", self.now())

    def unshared(self) -> list[TurnRow]:
        """The released turns that become orphans if their keepers die."""
        return self._turns(_ANY_TURN, "t.key IN (SELECT turn FROM released WHERE shared = 0)")

    def conversation(
        self, principal: str, name: str, *, after: int | None = None, before: int | None = None
    ) -> list[TurnRow]:
        """A conversation's turns, or those between two keys. The earliest is first."""
        self.lock("conversation", principal, name)
        mine = {"t.principal =": principal, "t.conversation =": name}
        tests, values = where({**mine, "t.key >": after, "t.key <": before})
        return self._turns(_ANY_TURN, tests, *values)

    def active_in(self, principal: str, name: str) -> list[TurnRow]:
        """A conversation's turns that have not ended, or that left work running."""
        self.lock("conversation", principal, name)
        keys = "SELECT turn FROM active_in WHERE principal = ? AND conversation = ?"
        return self._turns(_ANY_TURN, f"t.key IN ({keys})", principal, name)

    def last_key(self, principal: str, name: str, *, before: int | None = None) -> int | None:
        """The key of a conversation's latest turn, or of its latest below the key `before`."""
        self.lock("conversation", principal, name)
        tests, values = where({"principal =": principal, "conversation =": name, "key <": before})
        key: int | None = self.db.execute(
            f"SELECT max(key) FROM turns WHERE {tests}", values
        ).fetchone()[0]
        return key

    def latest(self, principal: str | None, limit: int) -> list[TurnRow]:
        """The turns that were created last, the oldest first."""
        tests, values = where({"principal =": principal})
        keys = f"SELECT key FROM turns WHERE {tests} ORDER BY key DESC LIMIT ?"
        return self._turns(_ANY_TURN, f"t.key IN ({keys})", *values, limit)

    def page(
        self, principal: str | None, conversation: str | None, *, before: int | None, limit: int
    ) -> list[TurnRow]:
        """A page of top-level turns, the latest first, below the key `before`."""
        if principal is None and conversation is not None:
            # The index has a conversation's turns in order only for each principal.
            owners = self.principals_of(conversation, None)
            principal = owners[0] if len(owners) == 1 else None
        wanted = {"principal =": principal, "conversation =": conversation, "key <": before}
        tests, values = where(wanted)
        page = f"SELECT key FROM turns WHERE {TOP_LEVEL} AND {tests} ORDER BY key DESC LIMIT ?"
        return self._turns(_ANY_TURN, f"t.key IN ({page})", *values, limit)[::-1]

    def create(
        self, principal: str, id: str, conversation: str, agent: str, owner: str | None
    ) -> int:
        """Add a turn with no events yet, and return its key. Its first owner's epoch is 1."""
        now = self.now()
        self.db.execute(
            "INSERT INTO turns (principal, id, conversation, agent, created_at, updated_at, seq,"
            " epoch, owner, summary) VALUES (?, ?, ?, ?, ?, ?, 0, ?, ?, '')",
            (principal, id, conversation, agent, now, now, 0 if owner is None else 1, owner),
        )
        query = "SELECT key FROM turns WHERE id = ? AND principal = ?"
        key: int = self.db.execute(query, (id, principal)).fetchone()[0]
        self._activate(key)
        self.catalog.add_turn(key)
        return key

    def take_over(self, key: int, owner: str | None) -> None:
        """Start a new epoch, after which the last owner cannot write. None leaves it an orphan."""
        self.db.execute("UPDATE turns SET epoch = epoch + 1, owner = ? WHERE key = ?", (owner, key))
        self.db.execute("UPDATE active SET samples = '{}' WHERE turn = ?", (key,))
        self.released.remove(key)

    def put_samples(self, key: int, owner: str, samples: Mapping[str, Sample]) -> None:
        self.db.execute(
            "UPDATE active SET samples = ?"
            " WHERE turn = (SELECT key FROM turns WHERE key = ? AND owner = ?)",
            (_json(samples), key, owner),
        )

    # Events

    def events(
        self, key: int, after: int = 0, tags: Collection[str] = (), *, whole: bool = True
    ) -> list[Event]:
        """Unless `whole`, references stand for images and PDFs. See `core/media.py`."""
        chosen = f" AND tag IN ({', '.join('?' * len(tags))})" if tags else ""
        query = f"SELECT tag, body FROM events WHERE turn = ? AND seq > ?{chosen} ORDER BY seq"
        events = [stored_event(*row) for row in self.db.execute(query, (key, after, *tags))]
        if not media.in_events(events):
            return events
        return self.media.whole_events(key, events, None if whole else media.is_text)

    def new_events(self, heads: Mapping[int, int]) -> dict[int, list[Event]]:
        """For each turn in `heads`, the events after the `seq` given there. No file is read."""
        found: dict[int, list[Event]] = {}
        for key, tag, body in self.events_after(heads):
            found.setdefault(key, []).append(stored_event(tag, body))
        return found

    def append(
        self,
        key: int,
        epoch: int,
        seq: int,
        events: Sequence[Event],
        summary: Summary | None,
        requests: Sequence[RequestRow] = (),
        known: TurnRow | None = None,
    ) -> list[Event]:
        """Add `events` after event `seq`, and `requests`. A summary of None keeps the stored one.

        If someone else wrote first, this adds nothing and returns what they wrote. It raises
        `OwnerReplaced` if `epoch` is over, or if the key is no longer that of the turn `known`.
        Pass that unless this transaction has read the turn.
        """
        now, name = self.now(), (known.id, known.principal) if known else (None, None)
        moved = self.db.execute(
            "UPDATE turns SET seq = ?, updated_at = ?, summary = coalesce(?, summary)"
            " WHERE key = ? AND epoch = ? AND seq = ?"
            " AND id = coalesce(?, id) AND principal = coalesce(?, principal)",
            (seq + len(events), now, summary and _json(summary), key, epoch, seq, *name),
        ).rowcount
        if not moved:
            row = self.turn_again(known) if known else self.turn(key)
            if row is None:
                raise OwnerReplaced(
                    "The journal no longer has this turn. It was deleted, or the journal was "
                    "restored from a backup or failed over to a replica that was behind."
                )
            if row.epoch != epoch:
                raise OwnerReplaced("Another runtime took this turn over after its lease ran out.")
            if row.seq < seq:
                raise OwnerReplaced("The journal has lost this turn's last writes; resume it.")
            return self.events(key, seq)
        light = self.media.take_out(key, events) if media.in_events(events) else events
        self.db.executemany(
            "INSERT INTO events VALUES (?, ?, ?, ?)",
            [(key, event.seq, *encode_event(event)) for event in light],
        )
        if requests:
            self.requests.put(key, requests)
            for request in requests:
                if request.files:
                    self.media.put(key, request.files)
        if summary is not None and not summary.active:
            self._deactivate(key)
        if summary is None or not summary.active:
            self.catalog.note_write(key, now)
        for event in events:
            if isinstance(event, WorkSettled) and event.kind is WorkKind.TOOL:
                self.late_endings.add(key, event)
            elif isinstance(event, WorkDetached) and summary is not None and summary.active:
                # It can follow the terminal event, which took the turn off the list.
                self._activate(key)
        if events:
            if changes_the_past(events, summary):
                self.checkpoints.remove_from(key)
            self.appended.append((key, events))
        return []

    # Conversations and housekeeping

    def conversations(
        self,
        principal: str | None,
        *,
        idle_since: float | None = None,
        before: Cursor | None = None,
        limit: int,
    ) -> list[tuple[str, str, int, float, float]]:
        """Principal, name, turn count, first and last write; the latest first. No sub-agents."""
        if idle_since is None:
            rows = self.catalog.last_written(principal, before, limit)
        else:
            rows = self.catalog.idle(principal, idle_since, limit)
        return [(r.principal, r.name, r.turns, r.created_at, r.updated_at) for r in rows]

    def principals_of(self, conversation: str, principal: str | None) -> list[str]:
        """Who has a conversation of this name: nobody, one principal, or two of several."""
        if principal is not None:
            query = "SELECT principal FROM turns WHERE conversation = ? AND principal = ? LIMIT 1"
            return [name for (name,) in self.db.execute(query, (conversation, principal))]
        # With =, PostgreSQL may walk every principal's turns until it meets one of that name.
        end = (
            "(SELECT principal FROM turns WHERE conversation BETWEEN ? AND ?"
            " ORDER BY conversation {0}, principal {0} LIMIT 1)"
        )
        query = f"SELECT {end.format('ASC')}, {end.format('DESC')}"
        found = self.db.execute(query, [conversation] * 4).fetchone()
        return sorted(set(found) - {None})

    def descendants(self, turn: TurnRow) -> list[TurnRow]:
        """The turn's sub-agents, to any depth: the ids that go on from its own with a dot."""
        # The || keeps the planner off the principal's index, which holds all of their turns.
        below = "t.id > ? AND t.id < ? AND t.principal || '' = ?"
        return self._turns(_ANY_TURN, below, f"{turn.id}.", f"{turn.id}/", turn.principal)

    def delete(self, keys: Iterable[int]) -> None:
        places = set()
        for key in keys:
            places.update(self.catalog.place_of(key))
            self.db.execute("DELETE FROM events WHERE turn = ?", (key,))
            self.db.execute("DELETE FROM requests WHERE turn = ?", (key,))
            self._deactivate(key)
            self.db.execute("DELETE FROM results WHERE turn = ?", (key,))
            self.db.execute("DELETE FROM served WHERE turn = ?", (key,))
            self.db.execute("DELETE FROM page_messages WHERE turn = ?", (key,))
            self.db.execute("DELETE FROM allowed WHERE turn = ?", (key,))
            self.db.execute("DELETE FROM titles WHERE turn = ?", (key,))
            self.db.execute("DELETE FROM checkpoints WHERE turn = ?", (key,))
            self.media.release(key)
            self.copies.remove(key)
            self.released.remove(key)
            self.dispatched.remove(key)
            self.db.execute("DELETE FROM turns WHERE key = ?", (key,))
        for place in places:
            self.catalog.recount(place)

    def drop_notices(self) -> None:
        """Delete the texts of `Journal.send`. Any of them may be lost, so live ones go too."""
        self.db.execute("DELETE FROM notices")

    def _activate(self, key: int) -> None:
        self.db.execute("INSERT INTO active VALUES (?, '{}') ON CONFLICT DO NOTHING", (key,))
        self.db.execute(
            "INSERT INTO active_in SELECT key, principal, conversation FROM turns WHERE key = ?"
            " ON CONFLICT DO NOTHING",
            (key,),
        )

    def _deactivate(self, key: int) -> None:
        self.db.execute("DELETE FROM active WHERE turn = ?", (key,))
        self.db.execute("DELETE FROM active_in WHERE turn = ?", (key,))

    def events_after(self, heads: Mapping[int, int]) -> Rows:
        """The rows behind `new_events`. Each database has its own query for them."""
        return self.db.execute(
            "SELECT e.turn, e.tag, e.body FROM json_each(?) h CROSS JOIN events e"
            " ON e.turn = CAST(h.key AS INTEGER) AND e.seq > h.value",
            (_json(heads),),
        )

    def lock_turns(self, tables: str, where: str, values: Sequence[Any]) -> None:
        """Lock the rows of the turns that are about to be read, where the database needs that."""

    def _turns(self, tables: str, where: str, *values: Any) -> list[TurnRow]:
        self.lock_turns(tables, where, values)
        now = self.lease_time()  # Before the leases are read, or a pause between could end them.
        corrected = self.lease_corrector(now)
        rows = self.db.execute(SELECT_TURNS.format(tables, where), values).fetchall()
        owners = corrected(
            Owner(*row[10:16]) for row in rows if row[10] and (row[9] or row[18] is not None)
        )
        alive = {id for id, owner in owners.items() if owner.is_alive(now)}
        now = self.now()
        try:
            return [turn_row(row, owners.get(row[10]), row[10] in alive, now) for row in rows]
        except ValueError as error:
            raise damaged("a turn", error) from error


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()
