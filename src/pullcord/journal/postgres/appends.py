"""Appends the events of many turns in one statement. Nearly all writes are such appends.

It takes one round trip, waits for no other node, and leaves no lock with a node that freezes.
"""

from collections.abc import Sequence

import msgspec
from msgspec import Struct

from pullcord.core import media
from pullcord.core.codec import encode_event
from pullcord.core.events import Event, WorkDetached, WorkSettled
from pullcord.core.summary import Summary
from pullcord.journal.journal import Receiver
from pullcord.journal.postgres.notifications import Notifications
from pullcord.journal.postgres.session import Session
from pullcord.journal.postgres.store import NOW
from pullcord.journal.tables import schema
from pullcord.journal.tables.checkpoints import changes_the_past
from pullcord.journal.tables.requests import ON_CONFLICT, RequestRow
from pullcord.journal.tables.rows import TurnRow
from pullcord.journal.tables.store import Store

_APPEND = f"""
    WITH asked AS (
        SELECT * FROM unnest(?::bigint[], ?::bigint[], ?::bigint[], ?::bigint[], ?::text[],
                             ?::boolean[], ?::text[], ?::text[], ?::text[])
        WITH ORDINALITY AS a (key, epoch, seq, last, summary, active, notice, turn, whose, number)
        WHERE (SELECT version FROM pullcord_format WHERE channel = ?) = ?),
    free AS (
        SELECT key FROM turns WHERE key = ANY (ARRAY(SELECT key FROM asked))
        FOR UPDATE SKIP LOCKED),
    noted AS (
        SELECT t.key FROM turns t
        JOIN conversations c ON c.principal = t.principal AND c.name = t.conversation
        WHERE t.key = ANY (ARRAY(SELECT key FROM free JOIN asked USING (key) WHERE NOT active))
        FOR UPDATE OF c SKIP LOCKED),
    moved AS (
        UPDATE turns t SET seq = a.last, updated_at = {NOW}, summary = a.summary FROM asked a
        WHERE t.key = ANY (ARRAY(SELECT key FROM free))
        AND t.key = a.key AND t.epoch = a.epoch AND t.seq = a.seq
        AND t.id = a.turn AND t.principal = a.whose
        AND (a.active OR NOT {schema.TOP_LEVEL} OR t.key IN (SELECT key FROM noted))
        RETURNING a.number, a.key, a.active, a.notice, id, principal, conversation, updated_at),
    added AS (
        INSERT INTO events SELECT key, seq, tag, body
        FROM unnest(?::bigint[], ?::bigint[], ?::text[], ?::text[]) AS e (number, seq, tag, body)
        JOIN moved USING (number)),
    sent AS (
        INSERT INTO requests SELECT key, seq, r.id, delta
        FROM unnest(?::bigint[], ?::bigint[], ?::text[], ?::bytea[]) AS r (number, seq, id, delta)
        JOIN moved USING (number) {ON_CONFLICT}),
    finished AS (SELECT key FROM moved WHERE NOT active),
    listed AS (
        UPDATE conversations c SET updated_at = greatest(c.updated_at, m.at)
        FROM (SELECT principal, conversation, max(updated_at) AS at FROM moved
              WHERE NOT active AND {schema.TOP_LEVEL} GROUP BY principal, conversation) m
        WHERE c.principal = m.principal AND c.name = m.conversation),
    ended AS (DELETE FROM active WHERE turn = ANY (ARRAY(SELECT key FROM finished))),
    unlisted AS (DELETE FROM active_in WHERE turn = ANY (ARRAY(SELECT key FROM finished)))
    SELECT number, pg_notify(?, notice) FROM moved"""


class Append(Struct, frozen=True):
    """One queued `Journal.append`."""

    turn: TurnRow
    seq: int
    events: Sequence[Event]
    summary: Summary
    receiver: Receiver
    give_up_at: float
    requests: Sequence[RequestRow]

    @property
    def is_plain(self) -> bool:
        """Whether it can join a batch: it adds events, and none of them touches another table."""
        if not self.events or changes_the_past(self.events, self.summary):
            return False
        if media.in_events(self.events) or any(request.files for request in self.requests):
            return False
        return not any(isinstance(event, WorkSettled | WorkDetached) for event in self.events)

    def __call__(self, store: Store) -> list[Event]:
        """Run it in a transaction of its own. Finding its events stored already is no conflict."""
        turn = self.turn
        theirs = store.append(
            turn.key, turn.epoch, self.seq, self.events, self.summary, self.requests, turn
        )
        if not theirs:
            return theirs
        ours = [encode_event(event) for event in self.events]
        if ours and ours == [encode_event(event) for event in theirs[: len(ours)]]:
            store.appended.append((turn.key, theirs))
            return []
        return theirs


def append_together(
    session: Session, batch: Sequence[Append], notifications: Notifications
) -> set[int]:
    """Returns the indexes of those stored. The rest met a lock, a new event or a new epoch."""
    turns = [
        (
            each.turn.key,
            each.turn.epoch,
            each.seq,
            each.events[-1].seq,
            msgspec.json.encode(each.summary).decode(),
            each.summary.active,
            notifications.notice(each.turn.key),
            each.turn.id,
            each.turn.principal,
        )
        for each in batch
    ]
    events = [
        (number, event.seq, *encode_event(event))
        for number, each in enumerate(batch, 1)
        for event in each.events
    ]
    requests = [
        (number, row.seq, row.provider_id, row.delta)
        for number, each in enumerate(batch, 1)
        for row in each.requests
    ]
    values = [
        *map(list, zip(*turns, strict=True)),
        notifications.channel,
        len(schema.MIGRATIONS),
        *map(list, zip(*events, strict=True)),
        *([row[column] for row in requests] for column in range(4)),
        notifications.channel,
    ]
    return {number - 1 for number, _ in session.execute(_APPEND, values)}
