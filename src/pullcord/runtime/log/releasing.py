"""Releases a waiting turn in the journal, so that it needs no driver until it is woken."""

from collections.abc import Sequence
from typing import NamedTuple

from pullcord.core.durations import NEVER
from pullcord.core.events import StopRequested
from pullcord.core.outcomes import StopReason
from pullcord.journal import Store, TurnRow
from pullcord.runtime.log import outside_writes
from pullcord.turn import machine
from pullcord.turn.fold import fold
from pullcord.turn.state import TurnState

WAKE_TOPIC = "wake"
"""Of the `Journal.send` that hastens other nodes' next look for turns to wake."""


class Idle(NamedTuple):
    """A turn as its driver left it."""

    row: TurnRow
    state: TurnState


def release(store: Store, tree: Sequence[Idle], *, keeper: str | None, shared: bool) -> None:
    """Release a turn and its sub-agents, parents first. Repeating it changes nothing.

    Their drivers have already retired, so this also acts on whatever was stored since then.
    """
    # If the lease ran out meanwhile, others may have taken or ended any part of the tree.
    ours = [e for e in tree if (row := store.turn_again(e.row)) and row.epoch == e.row.epoch]
    alarms = [alarm for each in tree if (alarm := machine.next_alarm(each.state)) is not None]
    for each in ours:
        wake_at = NEVER
        if each is tree[0]:
            wake_at = min(alarms, default=NEVER) if len(ours) == len(tree) else 0
            store.dispatched.renew(each.row.key, each.row.id)
        store.released.add(each.row.key, keeper=keeper, shared=shared, wake_at=wake_at)
    for each in reversed(ours):
        row = outside_writes.current(store, each.row.key, each.row.id)
        if row.released and row.seq != each.state.seq:
            state = fold(each.state, store.events(row.key, each.state.seq))
            outside_writes.attend_released(store, row, state)


def stop_kept(store: Store, key: int, keeper: str, *, watched: bool) -> bool:
    """End a turn whose keeper is shutting down. True if the keeper is still to pick it up.

    It is left for that only if it is `watched`, so that its handles can see how it ended.
    """
    if not (row := store.turn(key)) or not row.owner or row.owner.id != keeper:
        return False
    stop = StopRequested(reason=StopReason.SHUTDOWN, requester=machine.RUNTIME)
    outside_writes.request_stop(store, row, stop)
    if not watched:
        store.released.remove(key)
    return outside_writes.current(store, key, row.id).released
