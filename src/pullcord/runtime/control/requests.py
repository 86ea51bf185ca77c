"""What the requests to a turn have in common: finding it, writing to it, and knowing a resend."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

from pullcord.core import events as ev
from pullcord.core import ids
from pullcord.core.errors import Conflict
from pullcord.core.events import Event
from pullcord.journal import Store, TurnRow
from pullcord.runtime.lifecycle.live_turns import LiveTurns
from pullcord.runtime.log import outside_writes
from pullcord.runtime.setup.principals import Principal, check_id, find_turn, not_found, scope_of
from pullcord.turn.accounts import Account
from pullcord.turn.fold import replay
from pullcord.turn.state import TurnState

_T = TypeVar("_T")
_Resendable = ev.InputQueued | ev.ApprovalDecided | ev.QuestionAnswered


def check_request_id(id: str | None) -> str | None:
    return None if id is None else ids.check_name("id=", id)


async def look_up(turns: LiveTurns, id: str, who: Principal) -> tuple[TurnRow, TurnState]:
    """The turn that `id` names or belongs to, and a recent state of it."""
    if run := turns.runs.get((scope_of(who) or "", ids.turn_of(check_id(id)))):
        return run.info.row, run.driver.state

    def read(store: Store) -> tuple[TurnRow, TurnState]:
        row = find_turn(store, id, who)
        return row, replay(store.events(row.key))

    return await turns.journal.read(read)


async def write(turns: LiveTurns, row: TurnRow, action: Callable[[Store], _T]) -> _T:
    """Run a write to the turn, and if that is released, hasten its pickup."""

    def locked(store: Store) -> tuple[_T, TurnRow | None]:
        outside_writes.lock_tree(store, row)
        return action(store), store.turn_again(row)

    result, latest = await turns.journal.write(locked)
    if latest is not None:
        turns.written(latest)
    return result


def is_resend(store: Store, row: TurnRow, event: _Resendable) -> bool:
    """Whether the turn has this very request already. Raises `Conflict` if its id is another's."""
    if event.request_id is None:
        return False
    store.turn(row.key)  # That locks the turn, so two copies cannot both find nothing.
    for stored in store.events(row.key, tags=(event.tag,)):
        if isinstance(stored, _Resendable) and stored.request_id == event.request_id:
            if dataclasses.replace(stored, seq=0, at=0) != event:
                raise Conflict(f"The id {event.request_id!r} was already used for something else.")
            return True
    return False


def events_with(store: Store, row: TurnRow, id: str) -> list[Event]:
    """The turn's events, provided that `id` is the turn, or some work or a question of it."""
    events = store.events(row.key)
    asked = (event.question_id for event in events if isinstance(event, ev.QuestionAsked))
    if id != row.id and id not in Account(replay(events), events).work and id not in asked:
        raise not_found(id)
    return events
