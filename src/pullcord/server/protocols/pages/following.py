"""Follows a turn for a page, until it ends or can go no further without an answer."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Collection, Sequence
from typing import Any

from pullcord.core import events as ev
from pullcord.core import ids
from pullcord.core.durations import has_expired
from pullcord.core.events import Event
from pullcord.core.outcomes import Outcome
from pullcord.journal import Journal, Store, TurnRow
from pullcord.runtime.control import control
from pullcord.runtime.control.turn import Turn, handle_of
from pullcord.server.http.cursor import events_of
from pullcord.server.protocols.pages import updates as up
from pullcord.server.protocols.pages.feed import Feed, result_of
from pullcord.server.protocols.pages.updates import Request, Update
from pullcord.turn.accounts import Account
from pullcord.turn.fold import replay
from pullcord.turn.state import Phase, TurnState
from pullcord.work.waiting import outlast

SUB_AGENT_CHECK_S = 0.25
"""A sub-agent can come to need an answer without its parent storing anything."""
TEXT_EVERY_S = 0.05
"""A page redraws for each piece of text, so text that comes faster is sent in larger pieces."""
_AT_ONCE_S = 0.002
_DELTAS = (ev.TextDelta, ev.ReasoningDelta)


async def follow(journal: Journal, turn: Turn[Any], feed: Feed) -> AsyncGenerator[Update, None]:
    """The updates after those that `feed` has given. The last is `Waiting` or `Ended`."""
    row = handle_of(turn).row
    coming: asyncio.Future[Event | None] | None = None
    async with contextlib.aclosing(events_of(turn, feed.state.seq)) as events:
        try:
            may_have_halted, last_kind, slow_after = True, Event, 0.0
            while True:
                if may_have_halted and (feed.nested or _may_have_halted(feed.state)):
                    updates = await journal.read(lambda store: closing_updates(store, row, feed))
                    for update in updates:
                        yield update
                    if updates and isinstance(updates[-1], up.Waiting | up.Ended):
                        return
                if coming is None and not _has_sub_agent(feed.state):
                    event = await anext(events)
                else:
                    coming = coming or asyncio.ensure_future(anext(events, None))
                    if not (await asyncio.wait([coming], timeout=SUB_AGENT_CHECK_S))[0]:
                        may_have_halted = True
                        continue
                    came, coming = coming.result(), None
                    assert came is not None  # The ending is the last, and returns above.
                    event = came
                for update in feed.take(event):
                    yield update
                may_have_halted = event.seq > 0
                more_text = type(event) is last_kind and isinstance(event, _DELTAS)
                last_kind, slow_gap_s = type(event), TEXT_EVERY_S
                if more_text and time.monotonic() < slow_after:
                    await _let_text_gather(turn, feed.state.seq)
                    slow_gap_s = _AT_ONCE_S  # If none has gathered, the model has slowed down.
                slow_after = time.monotonic() + slow_gap_s
        finally:
            if coming is not None:
                coming.cancel()
                await outlast(asyncio.gather(coming, return_exceptions=True))


async def _let_text_gather(turn: Turn[Any], seq: int) -> None:
    """Wait `TEXT_EVERY_S`, or less if the turn runs here and stores an event after `seq`."""
    if (run := handle_of(turn).run) is None:
        await asyncio.sleep(TEXT_EVERY_S)
    elif run.driver.state.seq == seq:
        await run.driver.changes.next(TEXT_EVERY_S, lambda: run.driver.state.seq != seq)


def closing_updates(store: Store, row: TurnRow, feed: Feed) -> list[Update]:
    """The results of sub-agents' calls, and then `Waiting` or `Ended` if either is so."""
    updates: list[Update] = [*_nested_results(store, row.principal, feed.nested)]
    state = feed.state
    if state.ending is not None:
        receipt = None
        if state.stop is not None:
            events = store.events(row.key)
            account = Account(replay(events), events)
            children = control.children_of(store, row.principal, account)
            receipt = account.receipt(None, children, already_ended=False)
        updates.append(up.Ended(state.ending, feed.finish, receipt))
    elif not store.events(row.key, state.seq) and (held := _held_by(store, row.principal, state)):
        updates.append(feed.waiting(held))
    return updates


def with_sub_agents(store: Store, row: TurnRow) -> list[Event]:
    """The events of a turn, and then of every sub-agent that it has started."""
    events = store.events(row.key)
    children = [e.child_id for e in events if isinstance(e, ev.CallChecked) and e.child_id]
    rows = [found for id in children for found in store.find(id, row.principal)]
    return [*events, *(event for child in rows for event in with_sub_agents(store, child))]


def _has_sub_agent(state: TurnState) -> bool:
    return any(call.child_id and call.phase is Phase.STARTED for call in state.calls)


def _may_have_halted(state: TurnState) -> bool:
    return bool(state.ending or state.open_requests) or _has_sub_agent(state)


def _held_by(store: Store, principal: str, state: TurnState) -> list[Request]:
    """The open requests, here and in sub-agents, if nothing else can move. Otherwise none."""
    requests, queued = state.open_requests, state.queued_calls
    asking = {request.call_id for request in requests}
    if any(has_expired(request.expires_at, store.now()) for request in requests):
        return []
    for call in state.calls:
        if call.phase is Phase.ENDED or call.id in asking or call.id in queued:
            continue
        running = call.child_id if call.phase is Phase.STARTED else None
        rows = store.find(running, principal) if running else []
        below = rows and _held_by(store, principal, replay(store.events(rows[0].key)))
        if not below:
            return []
        requests += below
    return requests


def _nested_results(store: Store, principal: str, lacking: set[str]) -> list[up.CallResult]:
    """The results that have come for the sub-agents' calls in `lacking`, which they leave."""
    results: list[up.CallResult] = []
    for turn_id in {ids.turn_of(id) for id in lacking}:
        for row in store.find(turn_id, principal):
            results += _results_in(store.events(row.key), lacking)
    lacking.difference_update(result.id for result in results)
    return results


def _results_in(events: Sequence[Event], wanted: Collection[str]) -> list[up.CallResult]:
    results: dict[str, up.CallResult] = {}
    asked: list[ev.QuestionAsked] = []
    for event in events:
        if isinstance(event, ev.QuestionAsked) and event.question_id != event.call_id:
            asked.append(event)
        elif isinstance(event, ev.QuestionAnswered):
            if any(each.question_id == event.question_id for each in asked):
                results[event.question_id] = result_of(event)
        elif isinstance(event, ev.CallEnded):
            results[event.call_id] = result_of(event)
            for id in (each.question_id for each in asked if each.call_id == event.call_id):
                results.setdefault(id, up.CallResult(id, Outcome.CANCELLED, ""))
    return [result for id, result in results.items() if id in wanted]
