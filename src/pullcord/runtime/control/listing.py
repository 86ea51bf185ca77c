"""What is running now, for this process and for any other that asks."""

import time
from collections.abc import Iterator, Mapping

from msgspec import Struct
from msgspec.structs import replace

from pullcord.core import ids
from pullcord.core.durations import has_expired
from pullcord.core.events import StopRequested
from pullcord.core.outcomes import Outcome, Status, StopReason, WorkKind
from pullcord.core.reports import Approval, Question, Work
from pullcord.core.summary import Sample
from pullcord.journal import Store, TurnRow
from pullcord.journal.tables.history import ALL_KEYS, KeyRange
from pullcord.journal.tables.older import is_older
from pullcord.runtime.execution.approvals import as_approval, as_question
from pullcord.runtime.lifecycle import sampling
from pullcord.runtime.lifecycle.live_turns import LiveTurns
from pullcord.runtime.log import outside_writes
from pullcord.runtime.setup.services import Services
from pullcord.turn.accounts import owned_work
from pullcord.turn.machine import RUNTIME
from pullcord.work.jobs.residents import Residents
from pullcord.work.jobs.stats import ToolStats
from pullcord.work.off_loop import off_loop


class Stats(Struct, frozen=True, kw_only=True):
    """What `Runtime.stats` returns."""

    work: list[Work]
    """As `Runtime.work` gives it."""
    late_endings: dict[str, dict[Outcome, int]]
    """For each tool, how its abandoned calls ended, over the journal's life."""
    tools: dict[str, ToolStats]
    """The slots of this runtime, which all principals share."""
    plugins: list[str]
    cancel_source: str


async def work(turns: LiveTurns, principal: str | None, keys: KeyRange = ALL_KEYS) -> list[Work]:
    """Each active turn in the journal, followed by its work."""
    services = turns.services
    rows, older = await services.journal.read(lambda s: (s.active(principal, keys), is_older(s.db)))
    fresh = await sampling.take(turns)
    over = [row for row in rows if row.orphaned and _nothing_to_resume(row)]
    if over and not older:  # The write would migrate it.
        # What a dead process left behind is closed as `unknown`, so that it is not listed for ever.
        services.journal.submit(lambda store: _write_off(store, over))
    items = [
        item
        for row in rows
        if row not in over
        for item in _items(row, fresh.get(row.key, row.samples))
    ]
    # They serve every principal, so only the runtime's own user and operators see them.
    sees_residents = principal in (None, ids.LOCAL) and keys.before is None  # On the first page.
    if sees_residents and (residents := services.executor.resource(Residents)):
        items += await off_loop(residents.work)
    return items


async def approvals(
    services: Services, principal: str | None, keys: KeyRange = ALL_KEYS
) -> list[Approval]:
    rows = await services.journal.read(lambda store: store.active(principal, keys))
    now = time.time()
    return [
        as_approval(request, row.principal)
        for row in rows
        for request in row.summary.approvals
        if not has_expired(request.expires_at, now)
    ]


async def questions(
    services: Services, principal: str | None, keys: KeyRange = ALL_KEYS
) -> list[Question]:
    rows = await services.journal.read(lambda store: store.active(principal, keys))
    now = time.time()
    return [
        as_question(request, row.principal)
        for row in rows
        for request in row.summary.questions
        if not has_expired(request.expires_at, now)
    ]


def _nothing_to_resume(row: TurnRow) -> bool:
    return row.status.ended or not row.summary.resumable


def _items(row: TurnRow, samples: Mapping[str, Sample]) -> Iterator[Work]:
    owner = str(row.owner) if row.owner and not row.unclaimed else None
    if not row.status.ended:
        yield Work(
            id=row.id,
            kind=WorkKind.TURN,
            name=row.agent,
            status=row.status,
            started_at=row.created_at,
            parent_id=ids.parent_call_of(row.id),
            principal=row.principal,
            owner=owner,
            handed_to=row.summary.handed_to,
            note=_why_orphaned(row),
        )
    for item in row.summary.work:
        item = replace(item, parent_id=row.id, principal=row.principal, owner=owner)
        if row.orphaned or (row.unclaimed and not row.released):
            yield replace(item, status=Status.ORPHANED)
            continue
        sample = samples.get(item.id, Sample())
        status = None if item.outcome else item.status or Status.RUNNING
        yield replace(
            item,
            status=Status.QUEUED if sample.queued else status,
            text=sample.output,
            children=owned_work(item.id, sample.processes, sample.members, Outcome.COMPLETED),
        )


def _why_orphaned(row: TurnRow) -> str:
    if not (row.orphaned and row.owner and row.owner.has_process()):
        return ""
    return (
        f"Its process {row.owner} still exists, and may still be running its work, but has not "
        "renewed its lease. It is frozen, or cannot write to the journal, as on a full disk."
    )


def _write_off(store: Store, rows: list[TurnRow]) -> None:
    stop = StopRequested(reason=StopReason.SHUTDOWN, requester=RUNTIME)
    for row in rows:
        if (latest := store.turn_again(row)) and latest.orphaned:
            outside_writes.end_orphan(store, latest, stop)
