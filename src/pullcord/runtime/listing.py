"""What is running now, for this process and for any other that asks."""

import asyncio
import time
from collections.abc import Iterator, Mapping

from msgspec import Struct
from msgspec.structs import replace

from pullcord.core import ids
from pullcord.core.events import StopRequested
from pullcord.core.outcomes import Outcome, Status, StopReason, WorkKind
from pullcord.core.reports import Approval, Work
from pullcord.core.summary import Sample
from pullcord.core.text import storable
from pullcord.journal import Store, TurnRow
from pullcord.runtime import amendments
from pullcord.runtime.approvals import as_approval
from pullcord.runtime.services import Services
from pullcord.turn.accounts import process_work
from pullcord.turn.machine import RUNTIME
from pullcord.work.off_loop import off_loop
from pullcord.work.residents import Residents
from pullcord.work.stats import ToolStats

SAMPLE_EVERY_S = 0.25
OUTPUT_TAIL_CHARS = 2000
_MAX_PROCESSES = 64
_Samples = dict[int, dict[str, Sample]]


class Stats(Struct, frozen=True, kw_only=True):
    work: list[Work]
    """As `Runtime.work` gives it."""
    late_endings: dict[str, dict[Outcome, int]]
    """For each tool, how its abandoned calls ended, over the journal's life."""
    tools: dict[str, ToolStats]
    """The slots of this runtime, which all principals share."""
    plugins: list[str]
    cancel_source: str


async def work(services: Services, principal: str | None) -> list[Work]:
    rows = await services.journal.read(lambda store: store.active(principal))
    fresh = await off_loop(_sample, services) if services.jobs else {}
    if over := [row for row in rows if row.orphaned and _nothing_to_resume(row)]:
        # What a dead process left behind is closed as `unknown`, so that it is not listed for ever.
        services.journal.submit(lambda store: _write_off(store, over))
    items = [
        item
        for row in rows
        if row not in over
        for item in _items(row, fresh.get(row.key, row.samples))
    ]
    # They serve every principal, so only the runtime's own user and operators see them.
    if principal in (None, ids.LOCAL) and (residents := services.executor.resource(Residents)):
        items += await off_loop(residents.work)
    return items


async def approvals(services: Services, principal: str | None) -> list[Approval]:
    rows = await services.journal.read(lambda store: store.active(principal))
    now = time.time()
    return [
        as_approval(request, row.principal)
        for row in rows
        for request in row.summary.approvals
        if request.expires_at > now
    ]


async def share_samples(services: Services) -> None:
    """Keep the journal told of each long call's processes and output, for other processes' `ps`."""
    shared: _Samples = {}
    pause_s, owner = SAMPLE_EVERY_S, services.journal.owner.id
    while True:
        await asyncio.sleep(pause_s)
        began = time.monotonic()
        samples = await off_loop(_sample, services) if services.jobs else {}
        pause_s = max(SAMPLE_EVERY_S, 20 * (time.monotonic() - began))
        changed = {
            key: samples.get(key, {})
            for key in samples.keys() | shared.keys()
            if samples.get(key, {}) != shared.get(key, {})
        }
        shared = samples
        if changed:
            write = services.journal.submit(lambda store, new=changed: _put(store, owner, new))  # type: ignore[misc]
            await asyncio.wait([waiting := asyncio.wrap_future(write)])
            if waiting.exception():
                shared = {}


def _nothing_to_resume(row: TurnRow) -> bool:
    return row.status.ended or not row.summary.resumable


def _put(store: Store, owner: str, samples: _Samples) -> None:
    for key, of_turn in samples.items():
        store.put_samples(key, owner, of_turn)


def _sample(services: Services) -> _Samples:
    samples: _Samples = {}
    for job, run in services.jobs.copy().items():
        worker, sample = job.order.worker, Sample(queued=True)
        if job.started:
            output = "" if "after_tool" in run.hooks.stages else worker.output()
            processes = worker.processes()[:_MAX_PROCESSES]
            sample = Sample(processes=processes, output=storable(output[-OUTPUT_TAIL_CHARS:]))
        of_turn = samples.setdefault(run.row.key, {})
        if sample != Sample():
            of_turn[job.order.id] = sample
    return samples


def _items(row: TurnRow, samples: Mapping[str, Sample]) -> Iterator[Work]:
    owner = str(row.owner) if row.owner else None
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
        )
    for item in row.summary.work:
        item = replace(item, parent_id=row.id, principal=row.principal, owner=owner)
        if row.orphaned:
            yield replace(item, status=Status.ORPHANED)
            continue
        sample = samples.get(item.id, Sample())
        status = None if item.outcome else item.status or Status.RUNNING
        yield replace(
            item,
            status=Status.QUEUED if sample.queued else status,
            text=sample.output,
            children=process_work(sample.processes, Outcome.COMPLETED),
        )


def _write_off(store: Store, rows: list[TurnRow]) -> None:
    stop = StopRequested(reason=StopReason.SHUTDOWN, requester=RUNTIME)
    for row in rows:
        if (latest := store.turn(row.key)) and latest.orphaned:
            amendments.end_orphan(store, latest, stop)
