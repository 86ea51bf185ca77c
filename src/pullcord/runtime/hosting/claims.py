"""A worker's side of dispatch: claims the turn that a ticket names, and runs it.

The journal decides who owns a turn. A ticket only says that it is worth looking, so one that comes
twice, or while the turn's owner is alive, starts nothing.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, NamedTuple, TypeVar

from pullcord.core import events as ev
from pullcord.core.errors import Conflict, ErrorKind, JournalError, NotFound, UsageError
from pullcord.core.events import Failure
from pullcord.core.text import describe, one_line
from pullcord.journal import Store, TurnRow, Unreachable
from pullcord.journal.tables.dispatched import Terms
from pullcord.journal.tables.served import Served
from pullcord.runtime.api.agent import Agent
from pullcord.runtime.api.runtime import DISPATCHED_LEASE_S, Runtime, lifecycle_of
from pullcord.runtime.dispatch import outbox
from pullcord.runtime.execution.approvals import Approver, nobody_to_answer, nobody_to_ask
from pullcord.runtime.execution.info import ANYWHERE, Setup
from pullcord.runtime.execution.run import TurnRun
from pullcord.runtime.hosting import hosting
from pullcord.runtime.lifecycle.resumes import deps_of
from pullcord.runtime.log import outside_writes
from pullcord.runtime.setup.definition import definition_of
from pullcord.work.waiting import Changes

_T = TypeVar("_T")
LOOK_EVERY_S = 1.0
"""How often to poll for a stop that nothing would announce."""
NOT_SERVED_MOST_S = 5.0
"""The longest pause between offers of a ticket that keeps reaching the wrong workers."""
logger = logging.getLogger("pullcord")


class GivenBack(NamedTuple):
    """A ticket whose turn has not ended, and which must be delivered again after a delay."""

    why: str
    """Fixed words, which say nothing of the turn."""
    after_s: float


_OWNED = GivenBack("Another worker has the turn, or it is not next in its conversation.", 0.5)
_NO_ROOM = GivenBack("The worker is full or draining.", 0.1)
_LEFT = GivenBack("The worker left the turn for another to continue.", 0.01)
_CUT_OFF = GivenBack("The worker cannot reach the journal.", 0.5)
_NOT_SERVED = GivenBack("The worker does not serve the turn's agent.", 0.5)
_UNPREPARED = GivenBack("The worker could not prepare the turn's agent; see its log.", 5.0)


class Claims:
    """Runs the dispatched turns of one worker, up to `limit` at once.

    It owns those turns and the tasks that prepare them, on the runtime's loop. A stop reaches a
    turn by the journal, and frees its place here. `drain` suspends the turns that are left.
    """

    def __init__(
        self,
        runtime: Runtime,
        outbox: outbox.Outbox,
        agents: Mapping[str, Agent[Any]],
        *,
        deps: Callable[[str], Any] | None,
        limit: int,
    ) -> None:
        self._lifecycle, self._outbox, self._agents = lifecycle_of(runtime), outbox, agents
        self._turns, self._deps, self._limit = self._lifecycle.turns, deps, limit
        self._journal = self._turns.journal
        self._runs: dict[str, TurnRun] = {}
        """The turns that have not ended, by ticket, whether or not that is still held."""
        self._held: list[str] = []
        self._tasks: set[asyncio.Task[Any]] = set()
        self._preparing: set[asyncio.Task[Setup]] = set()
        self._hastening: asyncio.Task[None] | None = None
        self._claiming = 0
        self._changes = Changes()
        self._draining = self._hurried = False

    async def open(self) -> None:
        """Record in the journal which agents this worker serves, and send for their turns."""
        queue = self._outbox.dispatcher.queue

        def enlist(store: Store) -> set[str]:
            self._journal.hold_lease(store, lambda: False)
            served = store.dispatched.agents_served(queue, store.lease_time())
            store.dispatched.add_worker(self._journal.owner.id, queue, self._agents)
            return self._agents.keys() - served

        async def hasten(agents: set[str]) -> None:
            # Twice, since another worker may be letting go of a ticket just as it is sent again.
            for pause_s in (0, 2 * LOOK_EVERY_S):
                await asyncio.sleep(pause_s)
                with contextlib.suppress(JournalError):  # They are sent in time anyway.
                    await self._journal.write(lambda s: s.dispatched.hasten(queue, agents))

        await self._lifecycle.ready()
        if unserved := await self._journal.write(enlist):
            self._hastening = self._spawn(hasten(unserved))

    async def attend(self, ticket_id: str, attempt: int = 1) -> GivenBack | None:
        """Run the ticket's turn, if it is free or runs here already.

        None means that the turn has ended, or has been released and will have a new ticket, or that
        no live worker serves it, so that it waits for the outbox to send the ticket again.
        Cancelling this lets go of the ticket, and does not stop the turn.
        """
        self._held.append(ticket_id)
        try:
            run = await asyncio.shield(self._spawn(self._take(ticket_id)))
            if run is _NOT_SERVED:
                after_s = _NOT_SERVED.after_s * max(1, attempt / 10)
                return GivenBack(_NOT_SERVED.why, min(after_s, NOT_SERVED_MOST_S))
            if not isinstance(run, TurnRun):
                return run
            driver = run.driver
            await driver.changes.until(lambda: _is_over(run) or driver.cut_off or driver.error)
        finally:
            self._held.remove(ticket_id)
        if not _is_over(run):
            return _CUT_OFF
        self._forget(ticket_id, run)  # Its slot is free before the next ticket can come.
        return None if driver.state.ending or driver.released else _LEFT

    async def stop(self, ticket_id: str) -> None:
        """Store the stop that was asked for in the dispatcher's own tools."""
        name = self._outbox.dispatcher.name
        await self._journal.write(lambda store: outbox.stop_by_ticket(store, ticket_id, name))

    def hurry(self) -> None:
        """Cut the drain short."""
        self._hurried = True
        self._changes.announce()

    async def drain(self, timeout_s: float) -> None:
        """Take no more turns, give those that run time to end, and suspend the rest."""
        self._draining = True
        owner = self._journal.owner.id
        self._journal.submit(lambda store: store.dispatched.remove_worker(owner, self._agents))
        for task in filter(None, (*self._preparing, self._hastening)):
            task.cancel()
        await self._changes.until(lambda: not self._claiming)
        await self._changes.until(lambda: not self._runs or self._hurried, timeout_s)
        leaving = [self._suspend(run) for run in self._runs.values()]
        for error in filter(None, await asyncio.gather(*leaving, return_exceptions=True)):
            logger.error("A turn could not be left in good order: %s", describe(error))

    async def _suspend(self, run: TurnRun) -> None:
        await self._turns.suspend(run)
        if run.driver.retired:
            await asyncio.wait([run.task])  # Or else closing the runtime would stop the turn.

    def _spawn(self, work: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _forget(self, ticket_id: str, run: TurnRun) -> None:
        if self._runs.get(ticket_id) is run:
            del self._runs[ticket_id]
            self._changes.announce()

    async def _take(self, ticket_id: str) -> TurnRun | GivenBack | None:
        if ticket_id in self._runs:
            return self._runs[ticket_id]
        if any(run.driver.cut_off for run in self._runs.values()):
            return _CUT_OFF
        if self._draining or len(self._runs) + self._claiming >= self._limit:
            return _NO_ROOM
        self._claiming += 1
        try:
            return await self._claim(ticket_id)
        except JournalError:
            return _CUT_OFF
        finally:
            self._claiming -= 1
            self._changes.announce()

    async def _claim(self, ticket_id: str) -> TurnRun | GivenBack | None:
        found = await self._journal.read(lambda store: _look_up(store, ticket_id))
        if found is None:
            return None
        row, terms, served, now = found
        if not row.unclaimed:
            # Nothing can be taken over before that lease runs out, so the ticket comes back then.
            left_s = row.owner.lease_until - now if row.owner else 0
            return GivenBack(_OWNED.why, min(max(left_s, _OWNED.after_s), DISPATCHED_LEASE_S))
        if row.agent not in self._agents:
            queue = self._outbox.dispatcher.queue
            others = await self._journal.read(
                lambda store: store.dispatched.agents_served(queue, store.lease_time())
            )
            return _NOT_SERVED if row.agent in others else None
        if self._draining:
            return _NO_ROOM
        preparing = asyncio.create_task(self._prepare(row, terms, served))
        self._preparing.add(preparing)
        preparing.add_done_callback(self._preparing.discard)
        try:
            # A stop ends the turn in the journal, and a `deps` that hangs must not keep the slot.
            while not (await asyncio.wait([preparing], timeout=LOOK_EVERY_S))[0]:
                if await self._journal.read(lambda store: _look_up(store, ticket_id)) is None:
                    return None
        finally:
            preparing.cancel()
        if preparing.cancelled() or self._turns.closing:
            return _NO_ROOM
        if isinstance(preparing.exception(), Unreachable):
            return _CUT_OFF
        if error := preparing.exception():
            return await self._prepare_failed(row, error)
        try:
            run = await self._turns.claim(preparing.result(), row)
        except (Conflict, NotFound):
            return _OWNED
        self._runs[ticket_id] = run
        self._spawn(self._watch_to_end(ticket_id, run))
        return run

    async def _prepare(self, row: TurnRow, terms: Terms, served: Served | None) -> Setup:
        rule = self._turns.services.settings.require_approval
        if not callable(rule) and (terms.gated is None or set(terms.gated) - set(rule)):
            raise UsageError(
                "The runtime that started this turn requires approvals that this worker's does "
                "not; give both the same require_approval=."
            )
        served = served or Served()
        agent = hosting.as_asked(self._agents[row.agent], served)
        deps = await deps_of(self._deps, row.principal)
        unattended = Approver(nobody_to_ask, nobody_to_answer)
        approver = unattended if terms.unattended else hosting.approver_for(served)
        return await self._lifecycle.prepare(
            definition_of(agent), deps, approver, row.principal, ANYWHERE
        )

    async def _prepare_failed(self, row: TurnRow, error: BaseException) -> GivenBack | None:
        """Fail a new turn, as `start` would have raised. Give back one that has begun."""
        problem = one_line(str(error) if isinstance(error, UsageError) else describe(error))
        logger.error("Cannot run %s: %s", row.id, problem)
        fault = ev.TurnFaulted(
            error=Failure(ErrorKind.NO_WORKER, f"The worker could not prepare the agent: {problem}")
        )

        def fail(store: Store) -> bool:
            if (latest := store.turn_again(row)) is None or latest.epoch:
                return False
            outside_writes.end_orphan(store, latest, fault)
            return True

        return None if await self._journal.write(fail) else _UNPREPARED

    async def _watch_to_end(self, ticket_id: str, run: TurnRun) -> None:
        while not await run.driver.changes.until(lambda: _is_over(run), LOOK_EVERY_S):
            if ticket_id not in self._held and not run.driver.cut_off:
                self._outbox.send(ticket_id)  # If it was withdrawn, this stores a stop.
        self._forget(ticket_id, run)
        if run.driver.state.ending is not None and not self._turns.closing:
            # A turn that was queued behind it has not been sent, so that it took nobody's slot.
            try:
                waiting = await self._journal.read(
                    lambda store: store.dispatched.first_in(
                        run.info.principal, run.info.conversation
                    )
                )
            except JournalError:
                return  # The outbox's next check will find it.
            if waiting is not None and waiting.queue == self._outbox.dispatcher.queue:
                self._outbox.send(waiting.id)


def _look_up(store: Store, ticket_id: str) -> tuple[TurnRow, Terms, Served | None, float] | None:
    ticket = store.dispatched.find(ticket_id)
    row = store.turn(ticket.key) if ticket else None
    if ticket is None or row is None or row.status.ended:
        return None
    return row, ticket.terms, store.served.get(row.key), store.now()


def _is_over(run: TurnRun) -> bool:
    return run.driver.state.ending is not None or run.driver.retired
