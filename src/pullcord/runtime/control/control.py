"""Stops a turn or a call, from this process or any other, and builds the receipt."""

import asyncio
import contextlib
import time

from msgspec.structs import replace

from pullcord.core import events as ev
from pullcord.core import ids
from pullcord.core.errors import Busy, JournalError, NotFound, UsageError
from pullcord.core.outcomes import Outcome, Status, StopReason, Urgency, WorkKind
from pullcord.core.reports import Receipt, Work
from pullcord.journal import Store, TurnRow
from pullcord.runtime.control import requests
from pullcord.runtime.lifecycle.live_turns import LiveTurns
from pullcord.runtime.log import outside_writes
from pullcord.runtime.log.driver import Driver
from pullcord.runtime.log.view import View, follow
from pullcord.runtime.setup.principals import (
    Operator,
    Principal,
    check_id,
    find_turn,
    not_found,
    requester_of,
    scope_of,
)
from pullcord.runtime.undo.files import with_files
from pullcord.turn.accounts import Account, with_child
from pullcord.turn.fold import replay
from pullcord.turn.state import TurnState

CANCEL_TIMEOUT_S = 15.0
MAX_REMEMBER_S = 3600
MAX_EARLY_STOPS = 10_000
_OWNER_CHECK_S = 0.2
_SIGNAL_TRIES = 60


def stop_request(
    id: str, who: Principal, reason: StopReason | str | None, *, after_step: bool, grace: bool
) -> ev.StopRequested:
    """Check the arguments of a cancel, and make the event that records it."""
    if reason is None:
        reason = StopReason.OPERATOR if isinstance(who, Operator) else StopReason.USER
    if reason not in list(StopReason):
        raise UsageError(f"{reason!r:.80} is not a reason; choose from {', '.join(StopReason)}.")
    work_id = None if ids.turn_of(check_id(id)) == id else id
    if after_step and (work_id or not grace):
        raise UsageError("after_step is for a whole turn, and does not go with grace=False.")
    urgency = Urgency.AFTER_STEP if after_step else Urgency.NOW if grace else Urgency.NO_GRACE
    return ev.StopRequested(
        at=time.time(),
        reason=StopReason(reason),
        requester=requester_of(who),
        urgency=urgency,
        work_id=work_id,
    )


async def cancel(
    turns: LiveTurns, id: str, who: Principal, stop: ev.StopRequested, timeout_s: float
) -> Receipt:
    """Stop a turn or a call, wait for its end, and return the receipt.

    A turn of this runtime is signalled before the first await.
    """
    name = scope_of(who) or "", ids.turn_of(id)
    if name not in turns.runs:
        await turns.starting.wait(*name, timeout_s)
    run = turns.runs.get(name)
    row = run.info.row if run else await turns.journal.read(lambda s: find_turn(s, id, who))
    run = turns.runs.get((row.principal, row.id))
    if run is not None and not run.driver.retired:
        return await _cancel_here(turns, row, run.driver, stop, timeout_s)
    return await _cancel_elsewhere(turns, row, stop, timeout_s)


def signal_elsewhere(
    turns: LiveTurns, row: TurnRow, stop: ev.StopRequested, tries: int = _SIGNAL_TRIES
) -> asyncio.Future[None]:
    """Store a stop without waiting. Nobody hears of a failure, so it is tried again each second."""

    def write(store: Store) -> None:
        outside_writes.lock_tree(store, row)
        if latest := store.turn_again(row):
            outside_writes.request_stop(store, latest, stop)

    def retry(writing: asyncio.Future[None]) -> None:
        if writing.exception() is None:
            turns.look_for_work.set()
        elif tries > 1 and not turns.closing:
            writing.get_loop().call_later(1, signal_elsewhere, turns, row, stop, tries - 1)

    writing = asyncio.wrap_future(turns.journal.submit(write))
    writing.add_done_callback(retry)
    return writing


async def cancel_early(
    turns: LiveTurns, id: str, who: Principal, stop: ev.StopRequested, remember_s: float
) -> Receipt | None:
    """Remember a stop for a turn that does not exist yet. None if it does exist."""
    principal = scope_of(who)
    if not 0 < remember_s <= MAX_REMEMBER_S:
        raise UsageError(f"remember= is a number of seconds, up to {MAX_REMEMBER_S}.")
    if principal is None:
        raise UsageError("Say whose turn it will be, with Operator(name, over=principal).")
    if (principal, ids.check_turn_id(id)) in turns.runs:
        return None

    def remember(store: Store) -> bool:
        if store.find(id, principal):
            return False
        keep_early_stop(store, principal, id, stop, remember_s)
        return True

    if not await turns.journal.write(remember):
        return None
    return Receipt(
        id=id,
        confirmed=False,
        status=Status.STOPPING,
        work=(),
        reason=stop.reason,
        requester=stop.requester,
        requested_at=stop.at,
    )


def keep_early_stop(
    store: Store, principal: str, name: str, stop: ev.StopRequested, for_s: float
) -> None:
    if store.early_stops.remember(principal, name, stop, for_s) > MAX_EARLY_STOPS:
        raise Busy(f"{MAX_EARLY_STOPS} stops are already waiting for their turns.")


async def receipt(
    turns: LiveTurns, principal: str, account: Account, work_id: str | None, *, already: bool
) -> Receipt:
    """Build the receipt of a turn or a call, with the work of its sub-agents."""
    children: dict[str, Work] = {}
    if account.child_ids:
        # Without them the receipt is still true: it confirms only what it can see.
        with contextlib.suppress(JournalError):
            children = await turns.journal.read(lambda s: children_of(s, principal, account))
    found = account.receipt(work_id, children, already_ended=already)
    return found if found.files_complete else await with_files(turns.services, principal, found)


async def _cancel_here(
    turns: LiveTurns, row: TurnRow, driver: Driver, stop: ev.StopRequested, timeout_s: float
) -> Receipt:
    if stop.work_id and driver.state.asking and not driver.state.loose_work(stop.work_id):
        await driver.settled()  # A hook is told a call's id while the reply is being stored.
    already = _had_ended(driver, stop.work_id)
    driver.stop(stop)
    await driver.settled()
    await driver.wait(lambda: _is_over(driver.state, stop.work_id), timeout_s)
    if driver.released:  # A stop of one call can leave the rest of the turn idle.
        return replace(await _cancel_elsewhere(turns, row, stop, timeout_s), already_ended=already)
    if driver.error is not None and driver.unstored is not None:
        raise driver.error
    if driver.write_error is not None:  # The wait ran out before the turn's end was due.
        raise driver.write_error
    account = Account(driver.state, driver.events)
    return await receipt(turns, row.principal, account, stop.work_id, already=already)


async def _cancel_elsewhere(
    turns: LiveTurns, row: TurnRow, stop: ev.StopRequested, timeout_s: float
) -> Receipt:
    journal, work_id = turns.journal, stop.work_id

    def stop_turn(store: Store) -> bool:
        latest = outside_writes.current(store, row.key, row.id)
        outside_writes.request_stop(store, latest, stop)
        return latest.status.ended

    def close_if_orphaned(store: Store) -> None:
        latest = outside_writes.current(store, row.key, row.id)
        if latest.ownerless and (work_id is None or latest.status.ended):
            outside_writes.end_orphan(store, latest, stop)

    already = row.status.ended
    if work_id is None and row.summary.active:
        already = await requests.write(turns, row, stop_turn)
    async with follow(journal, row) as view:
        if work_id is not None:
            already, known = _had_ended(view, work_id), view.state
            await requests.write(
                turns, row, lambda s: outside_writes.append_fact(s, row.key, known, lambda _: stop)
            )
        ownerless = await _wait_for_owner(turns, row, view, work_id, timeout_s)
    if view.error is not None:
        raise view.error
    if ownerless:
        await requests.write(turns, row, close_if_orphaned)
    seq = view.state.seq
    events = view.events + await journal.read(lambda store: store.events(row.key, seq))
    account = Account(replay(events), events)
    return await receipt(turns, row.principal, account, work_id, already=already)


async def _wait_for_owner(
    turns: LiveTurns, row: TurnRow, view: View, work_id: str | None, timeout_s: float
) -> bool:
    """Wait for the owner to end the stopped work. Returns True if the owner died first.

    It polls the row, because a view would go on waiting for a dispatched turn's next worker.
    """
    give_up_at = time.monotonic() + timeout_s
    while True:
        left_s = give_up_at - time.monotonic()
        await view.wait(lambda: _is_over(view.state, work_id), min(left_s, _OWNER_CHECK_S))
        if view.orphaned or view.error or _is_over(view.state, work_id) or left_s <= _OWNER_CHECK_S:
            return view.orphaned
        with contextlib.suppress(JournalError):  # The view says so if that lasts.
            latest = await turns.journal.read(lambda store: store.turn_again(row))
            if latest is not None and latest.unclaimed and work_id is None:
                return True


def _had_ended(view: View, work_id: str | None) -> bool:
    """Whether the turn or work has ended. Raises if `work_id` cannot be stopped by itself."""
    state = view.state
    if work_id is None:
        return state.ending is not None
    if state.call(work_id) or state.loose_work(work_id):
        return False
    work = Account(state, view.events).work.get(work_id)
    if work is None:
        raise not_found(work_id)
    if work.kind is WorkKind.MODEL:
        raise UsageError(f"A model call stops only with its turn; cancel {state.id}.")
    return True


def _is_over(state: TurnState, work_id: str | None) -> bool:
    if work_id is None:
        return state.ending is not None and not state.background_runs
    loose = state.loose_work(work_id)
    return state.call(work_id) is None and (loose is None or loose.outcome is not None)


def children_of(store: Store, principal: str, account: Account) -> dict[str, Work]:
    """For each call that is a sub-agent, its turn with that turn's own work."""
    found = {}
    for call_id, child_id in account.child_ids.items():
        with contextlib.suppress(NotFound):
            row = find_turn(store, child_id, principal)
            events = store.events(row.key)
            child = Account(replay(events), events)
            listed = {work.id for work in (*child.calls, *child.met_by_stop())}
            below = children_of(store, principal, child)
            found[call_id] = Work(
                id=row.id,
                kind=WorkKind.TURN,
                name=row.agent,
                outcome=Outcome(row.status.value) if row.status.ended else None,
                started_at=row.created_at,
                children=tuple(
                    with_child(work, below) for work in child.work.values() if work.id in listed
                ),
            )
    return found
