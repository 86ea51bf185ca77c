"""Reads a turn's requests back from the journal."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from pullcord.core import events as ev
from pullcord.core import ids
from pullcord.core.events import Event, Failure
from pullcord.core.outcomes import Outcome
from pullcord.journal import Store, TurnRow
from pullcord.journal.tables.checkpoints import Draft, draft
from pullcord.journal.tables.requests import RequestRow
from pullcord.journal.tables.rows import damaged
from pullcord.models.wire.body import Body, marks_in
from pullcord.runtime.log import checkpoints
from pullcord.runtime.requests.deltas import QUOTED_TAGS, Chain, Head

_CHECKPOINT = "requests"
_STEP_TAGS = (ev.ModelRequested.tag, ev.AttemptEnded.tag, ev.ModelInterrupted.tag)


class SentRequest(Struct, frozen=True, kw_only=True):
    """One HTTP request to a model, as it was sent. Its headers are not kept."""

    step: int
    purpose: str
    """`turn`, or `summary` for a request that compaction made."""
    model: str
    url: str
    raw: bytes
    """The body's very bytes, except that a key among the settings reads `[redacted]`."""
    provider_request_id: str | None
    outcome: Outcome | None
    """None while it is in flight, and `unknown` if its process died meanwhile."""
    error: Failure | None

    @property
    def body(self) -> dict[str, Any]:
        """The body's JSON, decoded anew each time."""
        return msgspec.json.decode(self.raw, type=dict[str, Any])

    def as_dict(self) -> dict[str, Any]:
        """Its fields as plain JSON values, with `body` in place of `raw`."""
        fields: dict[str, Any] = msgspec.to_builtins(msgspec.structs.replace(self, raw=b""))
        del fields["raw"]
        return {**fields, "body": self.body}


class _SavedChain(Struct, frozen=True):
    """A chain as the last request of a checkpoint's last turn left it."""

    seq: int
    body: bytes
    dictionary: bytes


class Position:
    """Follows a conversation's requests in order up to one turn's, within one transaction.

    It owns the chain, and the events that have been stored since the chain's latest request.
    """

    def __init__(self, store: Store, turn: TurnRow) -> None:
        """Pass through the earlier turns, from the latest checkpoint on."""
        self._store, self._turn = store, turn
        self._base, saved = store.checkpoints.before(turn, _CHECKPOINT, _SavedChain)
        self.chain = Chain()
        self.events: list[Event] = []
        if saved is not None:
            self.chain = Chain(saved.body, saved.dictionary)
            self.events = store.events(self._base.turn, saved.seq, QUOTED_TAGS, whole=False)
        self._passed: list[TurnRow] = []
        """The turns after the checkpoint, up to the last that has a request."""
        self._seq = 0
        names = turn.principal, turn.conversation
        earlier = store.conversation(*names, after=self._base.turn, before=turn.key)
        for count, each in enumerate(earlier, 1):
            if ids.parent_call_of(each.id):
                continue  # It is deleted with its parent, so no later turn may depend on it.
            ahead = store.events(each.key, tags=QUOTED_TAGS, whole=False)[::-1]
            for row, _ in self._follow(each, ahead):
                self._passed += earlier[len(self._passed) : count]
                self._seq = row.seq
            self.events += reversed(ahead)

    def checkpoint(self) -> Draft | None:
        """The next checkpoint, if one is due. Ask for it before `advance`."""
        if not self._passed or sum(turn.seq for turn in self._passed) < checkpoints.SPACING:
            return None
        saved = _SavedChain(self._seq, self.chain.body, self.chain.dictionary)
        return draft(_CHECKPOINT, self._base, self._passed, saved)

    def advance(self) -> Iterator[tuple[RequestRow, Head]]:
        """Pass through the turn itself, stopping at each of its rows."""
        events = self._store.events(self._turn.key, tags=QUOTED_TAGS, whole=False)
        return self._follow(self._turn, events[::-1])

    def _follow(self, turn: TurnRow, ahead: list[Event]) -> Iterator[tuple[RequestRow, Head]]:
        """`ahead` has the turn's events, the latest first, and is left with those not reached."""
        for row in self._store.requests.of(turn.key):
            while ahead and ahead[-1].seq <= row.seq:
                self.events.append(ahead.pop())
            try:
                head = self.chain.read(row.delta, self.events)
            except ValueError as error:
                raise damaged(f"a request of {turn.id}", error) from error
            self.events = []
            yield row, head


def sent_requests(store: Store, turn: TurnRow, step: int | None = None) -> list[SentRequest]:
    """The requests of a turn or of one of its steps, in the order in which they were sent."""
    position, events = Position(store, turn), store.events(turn.key, tags=_STEP_TAGS)
    found, current_step, passed = [], 0, 0
    for row, head in position.advance():
        while passed < len(events) and (event := events[passed]).seq <= row.seq:
            current_step = event.step if isinstance(event, ev.ModelRequested) else current_step
            passed += 1
        if step in (None, current_step):
            outcome, error = _ending(events[passed : passed + 1], turn)
            text = position.chain.body
            request = SentRequest(
                step=current_step,
                purpose=head.purpose,
                model=head.model,
                url=head.url,
                raw=Body(text, store.media.contents(turn.key, marks_in(text))).whole(),
                provider_request_id=row.provider_id,
                outcome=outcome,
                error=error,
            )
            found.append(request)
    return found


def _ending(following: Sequence[Event], turn: TurnRow) -> tuple[Outcome | None, Failure | None]:
    if following and isinstance(attempt := following[0], ev.AttemptEnded):
        return attempt.outcome, attempt.error
    return Outcome.UNKNOWN if following or turn.ownerless else None, None
