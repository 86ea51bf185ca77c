"""Writes to a turn by anyone but its running driver. Each runs inside one transaction."""

import dataclasses
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from pullcord.core import events as ev
from pullcord.core import ids
from pullcord.core.events import Event
from pullcord.core.outcomes import Outcome, Status, StopReason
from pullcord.journal import Store, TurnRow
from pullcord.runtime.setup.principals import not_found
from pullcord.turn import calls, machine
from pullcord.turn.accounts import Account, summarize
from pullcord.turn.exits import check_exit
from pullcord.turn.fold import fold, replay
from pullcord.turn.state import CallState, Phase, TurnState
from pullcord.turn.takeover import takeover_facts


def current(store: Store, key: int, turn_id: str) -> TurnRow:
    """The turn's row as it is now. Raises `NotFound` if it has been deleted."""
    row = store.turn(key)
    if row is None or (turn_id and row.id != turn_id):
        raise not_found(turn_id)
    return row


def lock_tree(store: Store, row: TurnRow) -> None:
    """Lock a sub-agent's top-level turn. Call it first in any write to the sub-agent.

    Such a write may wake that turn, whose own stop locks the two in the other order.
    """
    if (root_id := ids.root_of(row.id)) != row.id:
        store.lock_turns("turns t", "t.id = ? AND t.principal = ?", (root_id, row.principal))


def append_fact(
    store: Store, key: int, known: TurnState, fact_for: Callable[[TurnState], Event]
) -> bool:
    """Append one fact, chosen from the latest state. False if the machine had no use for it.

    `known` is any earlier state, which saves reading the whole turn under the write lock.
    """
    row = current(store, key, known.id)
    state = fold(known, store.events(key, known.seq))
    noted = machine.note(state, [fact_for(state)], store.now())
    if noted.events:
        store.append(key, row.epoch, row.seq, noted.events, summarize(noted.state))
        if row.released:
            attend_released(store, row, noted.state)
    return bool(noted.events)


def request_stop(store: Store, row: TurnRow, stop: ev.StopRequested) -> None:
    """Store a stop of the whole turn, and end the turn if it has no owner to do so."""
    if row.ownerless or row.released:
        end_orphan(store, row, stop)
        return
    # Only the stops are read, so that a long turn is as quick to stop as a short one.
    stops = store.events(row.key, tags=(ev.TurnCreated.tag, ev.StopRequested.tag))
    if row.summary.active:
        state = fold(replay(stops), [Event(seq=row.seq)])
        added = machine.note(state, [stop], store.now()).events
        # The owner brings the rest of the summary up to date, but it may die before it does.
        stopping = replace(row.summary, status=Status.STOPPING, approvals=(), questions=())
        store.append(row.key, row.epoch, row.seq, added, None if row.status.ended else stopping)


def has_stop(store: Store, row: TurnRow) -> bool:
    """Whether a stop of the whole turn was stored while it had an owner."""
    stops = store.events(row.key, tags=(ev.StopRequested.tag,)) if row.epoch else []
    return any(isinstance(stop, ev.StopRequested) and stop.work_id is None for stop in stops)


def end_orphan(store: Store, row: TurnRow, cause: Event | None) -> None:
    """End a turn that has no driver, and its sub-agents. Whatever was in flight becomes `unknown`.

    The cause is a stop or a fault, or None if the turn holds one already.
    """
    events = store.events(row.key)
    state = replay(events)
    if row.released:
        if cause is not None:
            append_fact(store, row.key, state, lambda _: cause)
        return
    stopped = machine.note(state, [] if state.ending or cause is None else [cause], store.now())
    lost = takeover_facts(stopped.state, lambda _: False, row.survivor) if row.epoch else []
    resting = [call for call in state.calls if call.child and call.phase is Phase.STARTED]
    lost += [end_child(store, row, stopped.state, call) for call in resting]
    ended = machine.advance(stopped.state, lost, store.now())
    added = [*stopped.events, *ended.events]
    if state.ending is None and ended.state.ending is not None:
        check_exit(ended.state.ending, [*events, *added[:-1]])
    store.take_over(row.key, None)
    store.append(row.key, row.epoch + 1, row.seq, added, summarize(ended.state))
    end_children(store, row)


def lost_calls(events: Sequence[Event]) -> list[str]:
    """The calls that these events give up as `unknown`."""
    return [
        e.call_id for e in events if isinstance(e, ev.CallEnded) and e.outcome is Outcome.UNKNOWN
    ]


def end_children(store: Store, row: TurnRow, of_calls: Sequence[str] | None = None) -> None:
    """End those of a turn's sub-agents, at any depth, that have no driver."""
    below = ("",) if of_calls is None else tuple(map(ids.child_turn_id, of_calls))
    children = store.descendants(row) if below else []
    for key in [each.key for each in children if each.summary.active and each.id.startswith(below)]:
        # Read again, since ending one ends those below it.
        if (child := store.turn(key)) and (child.orphaned or child.released):
            end_orphan(store, child, _stop_by_parent(row))


def end_child(store: Store, parent: TurnRow, state: TurnState, call: CallState) -> ev.CallEnded:
    """End a sub-agent that no driver runs, and return the outcome of the call that started it.

    The text names the child's calls without their results, since no `after_tool` hook sees it.
    """
    ended = ev.CallEnded(call_id=call.id, name=call.name, outcome=Outcome.UNKNOWN, partial=True)
    lock_tree(store, parent)
    store.turn(parent.key)  # Parents are locked before their children.
    for child in store.find(ids.child_turn_id(call.id), parent.principal):
        request_stop(store, child, _stop_by_parent(parent))
        events = store.events(child.key)
        account = Account(replay(events), events)
        lines = [f"The sub-agent's turn is {child.id}."]
        lines += [f"- {each.name}: {each.outcome or 'running'}" for each in account.calls]
        ended = dataclasses.replace(ended, text="\n".join(lines))
        if account.state.ending and all(work.seen_to_end for work in account.met_by_stop()):
            stop = state.stop_of(call.id) or state.stop
            outcome = stop.reason.outcome if stop else Outcome.CANCELLED
            ended = dataclasses.replace(ended, outcome=outcome)
    return ended


def attend_released(store: Store, row: TurnRow, state: TurnState) -> None:
    """Act on what has been stored in a released turn, as far as that needs no agent.

    Nothing of it runs, so a stop or a pause takes hold in this transaction. For anything else, the
    turn is marked for a runtime to pick up.
    """
    facts = [fact for call in state.calls if (fact := _fact_of(store, row, state, call))]
    if state.closing:
        plan = machine.advance(state, facts, store.now())
    else:
        plan = machine.note(state, facts, store.now())
    if state.ending is None and plan.state.ending is not None:
        check_exit(plan.state.ending, [*store.events(row.key), *plan.events[:-1]])
    if plan.events:
        store.append(row.key, row.epoch, state.seq, plan.events, summarize(plan.state))
    is_root = ids.parent_call_of(row.id) is None
    # A keeper hears of everything, even of the ending, so that its handles stay current.
    kept = is_root and row.kept
    if plan.state.ending is not None and not kept:
        store.released.remove(row.key)
    if kept or not plan.state.idle:
        store.released.wake(row.principal, ids.root_of(row.id))


def record_late(store: Store, owned: TurnRow, facts: Sequence[Event]) -> None:
    """Store what an owner learned after its driver had gone, unless it has been replaced."""
    if (row := store.turn_again(owned)) and row.epoch == owned.epoch:
        noted = machine.note(replay(store.events(row.key)), facts, store.now())
        store.append(row.key, row.epoch, row.seq, noted.events, summarize(noted.state))
        # A suspended turn was kept only for its abandoned work. Its next owner honours any stop.
        if replace(noted.state, stop=None).at_rest and not noted.state.loose:
            leave_suspended(store, row)


def leave_suspended(store: Store, row: TurnRow) -> None:
    """Give up a suspended turn, unless a sub-agent's abandoned work still needs this owner."""
    if all(
        child.ownerless or child.released or not child.summary.active
        for child in store.descendants(row)
    ):
        disown(store, row, work_has_ended=True)


def disown(store: Store, owned: TurnRow, *, work_has_ended: bool = False) -> None:
    """Make a turn an orphan, unless another owner has already taken it over.

    Work that may still run is left in the name of its process, so that a takeover records that.
    """
    if (row := store.turn_again(owned)) and row.epoch == owned.epoch:
        survivor = None if work_has_ended else row.owner
        store.take_over(row.key, store.leases.add_lapsed(survivor) if survivor else None)


def _fact_of(store: Store, row: TurnRow, state: TurnState, call: CallState) -> Event | None:
    """What a stop or a pause does to one call of a released turn."""
    if call.phase is Phase.ENDED:
        return None
    has_child = call.phase is Phase.STARTED
    if state.is_withdrawn(call.id):
        if has_child:
            return end_child(store, row, state, call)
        return calls.decide(state, call, store.now()) or calls.withdrawn(state, call)
    if has_child and (pause := state.pause) and not (call.child and call.child.pause == pause.seq):
        for child in store.find(ids.child_turn_id(call.id), row.principal):
            request = ev.PauseRequested(requester=row.id)
            append_fact(store, child.key, replay(store.events(child.key)), lambda _: request)  # noqa: B023
        return ev.ChildStateChanged(call_id=call.id, state="paused", pause=pause.seq)
    return None


def _stop_by_parent(parent: TurnRow) -> ev.StopRequested:
    return ev.StopRequested(reason=StopReason.PARENT, requester=parent.id)
