"""Stores a turn for a worker to run, and sends its ticket until a worker has it.

The journal is the outbox: a turn and its ticket are one commit. Sending a ticket twice does no
harm, so no send is recorded. A ticket is simply sent again for as long as no worker has its turn.
"""

import asyncio
import contextlib
import logging
import random
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Protocol, runtime_checkable

from pullcord.core import events as ev
from pullcord.core.errors import PullcordError, UsageError
from pullcord.core.outcomes import Status, StopReason
from pullcord.journal import Store, TurnRow
from pullcord.journal.tables.dispatched import Terms, Ticket, new_ticket_id
from pullcord.runtime.control import control
from pullcord.runtime.control.turn import Turn, TurnHandle
from pullcord.runtime.dispatch.unclaimed import UnclaimedTurns
from pullcord.runtime.execution.approvals import Answer, Approve, nobody_to_answer, nobody_to_ask
from pullcord.runtime.lifecycle import opening
from pullcord.runtime.lifecycle.live_turns import LiveTurns
from pullcord.runtime.lifecycle.opening import NewTurn
from pullcord.runtime.log import outside_writes
from pullcord.runtime.log.releasing import WAKE_TOPIC
from pullcord.runtime.setup.cancel_reason import reason_of_cancel
from pullcord.runtime.setup.definition import Definition
from pullcord.work.waiting import call_on, outlast

CHECK_EVERY_S = 0.5
RESEND_S = (5.0, 60.0)
"""The least and the most time between two sends of a ticket. It grows with the turn's age."""
MAX_SENDS = 10_000
SENDS_AT_ONCE = 8
"""A burst waits here. At the dispatcher all its sends would time out together, and come again."""
_FLUSH_S = 2.0
logger = logging.getLogger("pullcord")


@runtime_checkable
class Dispatcher(Protocol):
    """Brings each ticket to one worker at a time, until a worker says that its turn has ended."""

    @property
    def name(self) -> str:
        """The requester that is recorded for a stop made in the dispatcher's own tools."""

    @property
    def queue(self) -> str:
        """Equal for the dispatchers that reach the same workers."""

    @property
    def worker_timeout(self) -> float:
        """The seconds after which a new turn fails if no live worker serves its agent."""

    async def send(self, ticket: str) -> bool:
        """Send a ticket, perhaps again. Returns False if someone has withdrawn it.

        It takes a bounded time, and raises `PullcordError` if the ticket may not have arrived.
        """


def check_dispatchable(
    agent: Definition, deps: Any, approve: Approve | None, answer: Answer | None
) -> None:
    """Refuse the options that are objects of this process, which no worker can be given."""
    if agent.chosen_model == "object":
        raise UsageError("A Model cannot travel to a worker; give model= as 'provider:name'.")
    if deps is not None:
        raise UsageError("deps= cannot travel to a worker; give the Worker a deps= function.")
    if approve not in (None, nobody_to_ask):
        raise UsageError(
            "approve= cannot travel to a worker; use runtime.start without it, and decide "
            "with runtime.approve and runtime.reject."
        )
    if answer not in (None, nobody_to_answer):
        raise UsageError(
            "answer= cannot travel to a worker; use runtime.start without it, and runtime.answer."
        )


def stop_by_ticket(store: Store, ticket_id: str, requester: str) -> None:
    """Store a stop of the ticket's turn, if there still is one."""
    if (ticket := store.dispatched.find(ticket_id)) and (row := store.turn(ticket.key)):
        stop = ev.StopRequested(reason=StopReason.OPERATOR, requester=requester)
        outside_writes.request_stop(store, row, stop)


def _still_due(ticket: Ticket, store: Store) -> TurnRow | None:
    latest, row = store.dispatched.find(ticket.id), store.turn(ticket.key)
    return row if latest and row and row.unclaimed and latest.due_at <= store.now() else None


def _postpone(ticket: Ticket, row: TurnRow, store: Store) -> None:
    now, (least_s, most_s) = store.now(), RESEND_S
    wait_s = min(max(least_s, (now - row.created_at) / 2), most_s)
    store.dispatched.postpone(ticket.id, now + wait_s)


class Outbox:
    """Starts turns on the workers of a cluster.

    It owns the sends in flight and the task that checks unclaimed turns, on the runtime's loop. A
    stop does not pass through it: it is stored, and the turn's worker or the next check acts on it.
    """

    def __init__(self, turns: LiveTurns, dispatcher: Dispatcher) -> None:
        if not isinstance(dispatcher, Dispatcher):
            raise UsageError("dispatcher= takes a pullcord.cluster.Temporal(...).")
        if turns.journal.location == ":memory:":
            raise UsageError(
                "No worker can reach a journal in memory; give the runtime a shared one."
            )
        self.dispatcher, self._turns = dispatcher, turns
        self._sending: dict[str, asyncio.Task[bool]] = {}
        self._send_slots = asyncio.Semaphore(SENDS_AT_ONCE)
        self._checker: asyncio.Task[None] | None = None
        self._woken = asyncio.Event()
        """Set when a released turn may have become due."""
        self._failing: set[str] = set()
        self._quiet_until: dict[str, float] = {}

    def open(self) -> None:
        self._checker = asyncio.create_task(self._keep_checking(), name="pullcord outbox")
        self._turns.on_wake.append(self._woken.set)

    async def close(self) -> None:
        """Give the sends in flight a moment to finish. Another node sends any that are left."""
        tasks: list[asyncio.Task[Any]] = [*self._sending.values()]
        if tasks and "send" not in self._failing:
            await asyncio.wait(tasks, timeout=_FLUSH_S)
        tasks = [*self._sending.values(), *filter(None, [self._checker])]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def start(
        self, agent: Definition, new: NewTurn, *, tied: bool = False, unattended: bool = False
    ) -> Turn[Any]:
        """Store the turn. It never waits for the dispatcher. A `tied` one dies with this owner."""
        services, journal = self._turns.services, self._turns.journal
        rule = services.settings.require_approval
        ticket_id = new_ticket_id(new.id)

        def write(store: Store) -> tuple[TurnRow, bool]:
            if tied:
                journal.hold_lease(store, lambda: False)
            row, events, has_past = opening.create(store, services, agent, new, None)
            seconds = new.budget.seconds
            terms = Terms(
                deadline=None if seconds is None else events[0].at + seconds,
                tied_to=journal.owner.id if tied else None,
                unattended=unattended,
                gated=None if callable(rule) else tuple(rule),
            )
            ready = not (has_past and opening.ahead_of(store, row))
            due_at = store.now() + (RESEND_S[0] if ready else 0)
            store.dispatched.add(Ticket(row.key, ticket_id, self.dispatcher.queue, due_at, terms))
            if row.summary.status is Status.STOPPING:  # A stop was waiting for it.
                outside_writes.end_orphan(store, row, None)
            row = outside_writes.current(store, row.key, row.id)
            return row, ready and row.unclaimed

        writing = asyncio.wrap_future(journal.submit(write))
        if await outlast(writing):
            if writing.exception() is None:
                stop = ev.StopRequested(reason=reason_of_cancel(), requester=new.principal)
                await outlast(control.signal_elsewhere(self._turns, writing.result()[0], stop))
            raise asyncio.CancelledError
        row, ready = writing.result()
        if ready:
            self.send(ticket_id)
        return Turn(TurnHandle(self._turns, row, new.principal, agent=agent))

    def send(self, ticket_id: str) -> "asyncio.Task[bool] | None":
        """Begin sending a ticket, and return a task that says whether it arrived.

        With too many sends waiting it returns None, and a later check sends the ticket.
        """
        if ticket_id not in self._sending and len(self._sending) < MAX_SENDS:
            task = self._sending[ticket_id] = asyncio.create_task(self._send(ticket_id))
            task.add_done_callback(lambda _: self._sending.pop(ticket_id))
        return self._sending.get(ticket_id)

    async def _send(self, ticket_id: str) -> bool:
        async def send() -> None:
            async with self._send_slots:
                wanted = await self.dispatcher.send(ticket_id)
            if not wanted:
                name = self.dispatcher.name
                await self._turns.journal.write(lambda s: stop_by_ticket(s, ticket_id, name))

        return await self._attempt("send", send, "Turns are stored, and wait to be sent")

    async def _keep_checking(self) -> None:
        unclaimed = UnclaimedTurns(
            self._turns.journal, self.dispatcher.queue, self.dispatcher.worker_timeout
        )
        resending: asyncio.Task[bool] | None = None

        async def once() -> None:
            nonlocal resending
            due = await unclaimed.check()
            # Apart, so that a dispatcher that hangs delays no deadline.
            if due and (resending is None or resending.done()):
                resend = partial(self._resend, due)
                again = self._attempt("resend", resend, "Could not note what was sent")
                resending = asyncio.create_task(again)

        loop, journal = asyncio.get_running_loop(), self._turns.journal
        unsubscribe = journal.subscribe(WAKE_TOPIC, lambda _: call_on(loop, self._woken.set))
        try:
            while True:
                began = time.process_time()
                self._woken.clear()
                await self._attempt("check", once, "Could not look over the dispatched turns")
                # A long backlog makes the checks rarer, and not the node slower.
                await asyncio.sleep(min(5.0, 10 * (time.process_time() - began)))
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(CHECK_EVERY_S):
                        await self._woken.wait()
        finally:
            unsubscribe()
            if resending is not None:
                resending.cancel()

    async def _resend(self, due: list[Ticket]) -> None:
        """Resend tickets one at a time, since most are only waiting for a busy worker."""
        journal = self._turns.journal
        for ticket in random.sample(due, len(due)):
            if ticket.id in self._sending:
                continue
            if (row := await journal.read(partial(_still_due, ticket))) is None:
                continue
            if (sending := self.send(ticket.id)) is None or not await sending:
                return
            await journal.write(partial(_postpone, ticket, row))

    async def _attempt(self, what: str, work: Callable[[], Awaitable[None]], failure: str) -> bool:
        """Run `work` and say whether it succeeded. Each kind of failure is logged once a minute."""
        try:
            await work()
        except Exception as error:
            now = time.monotonic()
            if now >= self._quiet_until.get(what, now) and not self._turns.closing:
                self._quiet_until[what] = now + 60
                unexpected = None if isinstance(error, PullcordError) else error
                logger.warning("%s: %s", failure, error, exc_info=unexpected)
            self._failing.add(what)
            return False
        self._failing.discard(what)
        return True
