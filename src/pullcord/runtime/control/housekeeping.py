"""Listing, exporting and deleting conversations."""

import asyncio
import functools
from collections.abc import Callable

import msgspec
from msgspec import Struct

from pullcord.core import ids
from pullcord.core.codec import event_as_dict
from pullcord.core.errors import Busy, NotFound, UsageError
from pullcord.journal import Journal, Store, TurnRow
from pullcord.journal.tables.history import ActionRow
from pullcord.journal.tables.older import is_older
from pullcord.runtime.control.deleting import Deletion, Remnant, Traces, delete_turns
from pullcord.runtime.log import whole_past
from pullcord.runtime.setup.principals import Principal, requester_of, scope_of
from pullcord.runtime.setup.services import Services

PRUNE_SEARCH = 20_000
PRUNE_BATCH = 50
Report = Callable[[Remnant], object]
# JSON allows these raw, but `str.splitlines` and others would end a line at them.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


class Conversation(Struct, frozen=True):
    """One entry of `Runtime.conversations`."""

    principal: str
    name: str
    turns: int
    created_at: float
    updated_at: float


def export(store: Store, name: str, who: Principal) -> list[str]:
    return [
        msgspec.json.encode(
            {
                **event_as_dict(event),
                "turn": row.id,
                "conversation": name,
                "principal": row.principal,
            }
        )
        .decode()
        .translate(_LINE_BREAKS)
        for row in _turns_of(store, name, who)
        for event in store.events(row.key)
    ]


async def delete(services: Services, name: str, who: Principal, report: Report) -> None:
    # A deletion that is refused must not first read the whole conversation into memory.
    first, *_ = await services.journal.read(functools.partial(_to_delete, name, who))
    await whole_past.copy_out(services, [(first.principal, name)])

    async def delete_and_clear() -> None:
        deletion = Deletion(services)
        await deletion.follow(await services.journal.write(functools.partial(_delete, name, who)))
        await deletion.finish(report, deleted_any=True)

    await asyncio.shield(delete_and_clear())  # A cancel does not take the write back.


def _to_delete(name: str, who: Principal, store: Store) -> list[TurnRow]:
    rows = _turns_of(store, name, who)
    if running := [row for row in rows if row.summary.active and not row.orphaned]:
        raise Busy(f"{running[0].id} of {name!r} is still running; cancel it first.")
    return rows


def _delete(name: str, who: Principal, store: Store) -> Traces:
    rows = _to_delete(name, who, store)
    _drop_leftovers(store)
    return delete_turns(store, rows)


async def record_deletion(journal: Journal, who: Principal, owner: str | None, what: str) -> None:
    """List a person's deletion among the actions. A program's leaves not even a name."""

    def write(store: Store) -> None:
        action = ActionRow(store.now(), requester_of(who), "deleted", owner or "", what)
        store.history.record(action, ids.new_id("action"))

    await journal.write(write)


def forget_approvals(store: Store, name: str, who: Principal) -> list[str]:
    return store.allowed.forget(owner_of(store, name, who), name)


async def prune(services: Services, who: Principal, older_than_s: float, report: Report) -> int:
    """Delete the conversations that have been idle for `older_than_s`, and return how many.

    A cancel from another process needs the write lock, so that is never held for long. The search
    runs outside it, and the deletions go in batches. After a cancel no batch begins, but what the
    earlier ones left is still cleared and reported, since no later call could find it.
    """

    def search(store: Store) -> list[Conversation]:
        since = store.now() - older_than_s
        rows = store.conversations(scope_of(who), idle_since=since, limit=PRUNE_SEARCH)
        return [Conversation(*row) for row in rows]

    async def delete_and_clear() -> int:
        journal, deletion, total = services.journal, Deletion(services), 0
        while is_awaited:
            idle, before = await journal.read(search), total
            await whole_past.copy_out(services, {(each.principal, each.name) for each in idle})
            for at in range(0, len(idle), PRUNE_BATCH):
                if not is_awaited:
                    break
                batch = functools.partial(_delete_if_still_idle, idle[at : at + PRUNE_BATCH])
                count, traces = await journal.write(batch)
                await deletion.follow(traces)
                total += count
            if len(idle) < PRUNE_SEARCH or total == before:
                break
        await journal.write(_drop_leftovers)
        await deletion.finish(report, deleted_any=total > 0)
        return total

    is_awaited = True
    try:
        return await asyncio.shield(delete_and_clear())
    finally:
        is_awaited = False


def _drop_leftovers(store: Store) -> None:
    """Delete expired uploads, and the proxied requests and live text that dead processes left."""
    if is_older(store.db):
        return  # These are no reason to migrate a journal.
    store.uploads.sweep(store.now())
    store.drop_notices()
    store.relayed.sweep(store.lease_time())


def _delete_if_still_idle(found: list[Conversation], store: Store) -> tuple[int, Traces]:
    deleted, rows = 0, []
    for each in found:
        turns = store.conversation(each.principal, each.name)
        began = [turn.created_at for turn in turns if not ids.parent_call_of(turn.id)]
        unchanged = len(began) == each.turns and min(began) == each.created_at
        if unchanged and not any(turn.summary.active for turn in turns):
            rows += _with_children(store, turns)
            deleted += 1
    return deleted, delete_turns(store, rows)


def owner_of(store: Store, name: str, who: Principal) -> str:
    """The principal whose conversation that is. Raises `NotFound` if there is none."""
    principals = store.principals_of(ids.check_name("A conversation", name), scope_of(who))
    if not principals:
        raise NotFound(f"There is no conversation named {name!r}.")
    if len(principals) > 1:
        raise UsageError(f"Several principals have a conversation {name!r}; say whose you mean.")
    return principals[0]


def top_level_turns(store: Store, name: str, who: Principal) -> list[TurnRow]:
    """A conversation's turns, the earliest first. Raises `NotFound` if it has none."""
    if not (turns := store.conversation(owner_of(store, name, who), name)):  # Deleted just now.
        raise NotFound(f"There is no conversation named {name!r}.")
    return turns


def _turns_of(store: Store, name: str, who: Principal) -> list[TurnRow]:
    return _with_children(store, top_level_turns(store, name, who))


def _with_children(store: Store, turns: list[TurnRow]) -> list[TurnRow]:
    return [row for turn in turns for row in (turn, *store.descendants(turn))]
