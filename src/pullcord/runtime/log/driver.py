"""Runs one turn's state machine: take facts, store the machine's events, then run its commands.

A fact is an event that has been recorded and not yet stored, such as a tool's result. A plan is
what the machine makes of some facts: the events to store, and the commands to run once they are.
"""

import asyncio
import dataclasses
import logging
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol

from msgspec.structs import replace

from pullcord.core import events as ev
from pullcord.core.errors import (
    ErrorKind,
    JournalError,
    OwnerReplaced,
    ProtocolViolation,
    PullcordError,
)
from pullcord.core.events import Event, Failure
from pullcord.core.outcomes import Status, StopReason, Urgency
from pullcord.core.text import describe, one_line
from pullcord.journal import Journal, Store, TurnRow
from pullcord.journal.tables.requests import RequestRow
from pullcord.runtime.log import outside_writes
from pullcord.runtime.log.view import View
from pullcord.runtime.log.waker import Waker
from pullcord.turn import machine
from pullcord.turn.accounts import summarize
from pullcord.turn.exits import check_exit
from pullcord.turn.fold import fold
from pullcord.turn.machine import RUNTIME, Command, Halt, Transition
from pullcord.turn.state import TurnState
from pullcord.work.pacing import Pacer
from pullcord.work.waiting import call_on, running_loop

_RETRY_S = 1.0
logger = logging.getLogger("pullcord")


class Effects(Protocol):
    """The actions that the driver delegates. Each must return without blocking."""

    def carry_out(self, command: Command) -> None:
        """Start the work that a command asks for. Its intent is already stored."""

    def halt(self, halt: Halt) -> None:
        """Signal the work that a stop covers. It may be repeated, and may precede the write."""

    def resume(self) -> None:
        """Take back the halt of a suspension. Nothing may start until `TurnResumed` is stored."""

    def idle(self) -> None:
        """Called when the turn has become idle, and so could be released."""

    def storing(self, events: Sequence[Event]) -> None:
        """Called just before the events are written."""

    def stored(self, events: Sequence[Event]) -> None:
        """Called with each batch of stored events, in order, whoever wrote them."""


class Write:
    """Receives the journal's answer to one append, on any thread, and wakes the driver.

    It owns that answer. A stop does not affect it.
    """

    def __init__(self, waker: Waker) -> None:
        self._waker = waker
        self.outcome: list[Event] | BaseException | None = None
        """The events that got in before ours, or the error. None until the answer has come."""

    def set_result(self, outcome: list[Event] | BaseException) -> None:
        self.outcome = outcome
        self._waker.wake_from_thread()

    set_exception = set_result


class Driver(View):
    """Runs one turn's loop: asks the machine, stores its events, and hands on its commands.

    It is the turn's only writer, apart from requests such as stops and approvals.

    It owns the turn's state, its stored events and the facts that wait to be stored. `record` is
    for any thread, and the rest for the loop. A stop is signalled first and stored afterwards. The
    driver retires once the turn has ended and the work that it left running has too, or once the
    turn is suspended or released.

    `LeasedDriver` extends `is_finished`, `advance`, `sleep` and `append`.
    """

    def __init__(
        self,
        journal: Journal,
        turn: TurnRow,
        events: Sequence[Event],
        effects: Effects,
        waker: Waker,
    ) -> None:
        super().__init__(events)
        self.journal, self.turn, self.key = journal, turn, turn.key
        self.effects, self.waker = effects, waker
        self.unstored: Transition | None = None
        """The plan that ends the turn, for as long as the journal fails to store it."""
        self.cut_off = False
        """The lease may have run out, so the turn's work has been stopped."""
        self.outage: JournalError | None = None
        """Set while a write is being repeated to a journal that does not answer."""
        self.broken: JournalError | None = None
        """Why the last write failed. No work starts while this is set."""
        self.leaving = False
        """Set by `leave`: it will not wait for abandoned work."""
        self.retired = False
        """`drive` has returned. Facts now go straight to the journal."""
        self.released = False
        """Set by `release`. The turn goes on without this driver."""
        self.pacer: Pacer | None = None
        """While this is set, each pass waits for it first. It delays no halt."""
        self.callers: tuple[Driver, ...] = ()
        """For a sub-agent, the drivers of the turns above it. The nearest is first."""
        self._loop = waker.loop
        self._between_passes = False
        self._lock = threading.Lock()
        self._facts: list[Event] = []
        """Everything recorded and not yet stored, oldest first."""
        self._flushes_asked = self._flushes_done = 0
        """Counts that tell `settled` when a pass has covered what was recorded before it."""
        self._due = True
        """There may be something to do, so the next pass comes without a sleep."""
        self._behind = False
        """Someone else has appended, and a write, even an empty one, will fetch their events."""
        self._known_seq = self.state.seq
        self._facts_in_plan = 0
        self._overdue = False
        self._requests: dict[int, RequestRow] = {}
        """Requests to the model that the next write is to take along, by their `seq`."""
        self._requests_in_plan: tuple[RequestRow, ...] = ()

    @property
    def write_error(self) -> JournalError | None:
        """Why recorded facts are not being stored."""
        return self.broken or self.outage

    @property
    def has_facts(self) -> bool:
        """Whether anything has been recorded and not yet stored."""
        return bool(self._facts)

    @property
    def is_idle(self) -> bool:
        """Whether the turn is idle, and this driver has nothing to store or to catch up with."""
        busy = self._due or self._facts or self.broken or self.cut_off or self.leaving
        return self._between_passes and not (busy or self.released) and self.state.idle

    def release(self) -> None:
        """Retire an idle driver. The caller must submit the release to the journal at once."""
        self.released = self.moved = True
        self._wake()

    def record(self, fact: Event) -> None:
        """Queue a fact for the next pass, and wake the driver. From any thread; never blocks."""
        with self._lock:
            self._facts.append(fact)
            if not self.retired and running_loop() is self._loop:
                self._wake()
            elif self.retired or not call_on(self._loop, self._wake):
                self._store_directly()

    def attach(self, request: RequestRow) -> None:
        """Have the record of a request to the model stored with the next write."""
        self._requests[request.seq] = request

    def write_soon(self) -> None:
        """Make a write, even if there is no event to store."""
        self._behind = True
        self._wake()

    def stop(self, request: ev.StopRequested) -> None:
        """Halt the work now and store the stop later, so that the journal cannot delay a kill."""
        self.record(request if request.at else dataclasses.replace(request, at=time.time()))
        self._signal(request)

    def suspend(self) -> None:
        """Stop the work in flight, and leave the turn for another owner."""
        self.record(ev.TurnSuspended())

    def keep_lease(self) -> None:
        """Do nothing. `LeasedDriver` stops the turn's work here if its lease may have run out."""

    async def read_before_driving(self, read: Callable[[], Awaitable[None]]) -> None:
        """Read what the turn needs before `drive`. `LeasedDriver` repeats that in an outage."""
        await read()

    def fault(self, error: BaseException) -> None:
        """Fail the turn because of a bug in Pullcord, and log the traceback."""
        logger.error("Turn %s met an internal error.", self.state.id, exc_info=error)
        self.record(ev.TurnFaulted(error=Failure(ErrorKind.INTERNAL, one_line(describe(error)))))

    def leave(self) -> None:
        """Stop the turn, and retire once it has ended without waiting for abandoned work."""
        self.leaving = True
        self.stop(ev.StopRequested(reason=StopReason.SHUTDOWN, requester=RUNTIME))

    async def settled(self) -> None:
        """Wait until what has been recorded so far is stored, or has failed to be."""
        flush = self._flushes_asked = self._flushes_asked + 1
        self._wake()
        await self.changes.until(lambda: self._flushes_done >= flush or self.retired or self.outage)

    async def drive(self) -> None:
        """Run the turn until the driver retires. A cancel stops the turn, and is not raised."""
        unwatch = self.journal.watch(self.key, self.state.seq, self._on_appended)
        try:
            while not self.is_finished():
                self._between_passes = True
                if self.is_idle:
                    self.effects.idle()
                if not self._due:
                    await self.sleep(self._time_to_alarm())
                if self.pacer is not None:
                    await self._unless_cancelled(self.pacer.wait())
                if self.released:
                    break
                self._due = self._between_passes = False
                await self.advance()
            self.orphaned = self.state.at_rest
        except Exception as error:
            logger.exception("The driver of turn %s failed.", self.state.id)
            self.error = PullcordError(f"The turn failed inside Pullcord: {describe(error)}")
            self.effects.halt(Halt(StopReason.SHUTDOWN, Urgency.NOW))
            self.journal.submit(lambda store: outside_writes.disown(store, self.turn))
        finally:
            unwatch()
            with self._lock:
                self.retired = True
                if self.broken is None:
                    self._store_directly()
            if not self._loop.is_closed():
                self.changes.announce()

    def is_finished(self) -> bool:
        """Whether there is nothing left to store or wait for."""
        if self.unstored is not None:
            return self.leaving or isinstance(self.broken, OwnerReplaced)
        state = self.state
        if state.ending is None:
            return state.at_rest and not self._facts
        return not state.loose or (self.leaving and not state.background_runs)

    async def advance(self) -> None:
        """Make one pass: plan from the facts so far, store the plan, and run its commands."""
        self.enforce_deadline(self.unstored.state if self.unstored else self.state)
        with self._lock:
            facts, flush = self._facts.copy(), self._flushes_asked
        behind, self._behind = self._behind, False
        # The caller may have been told of an unstored ending, so later facts do not change it.
        plan = self.unstored
        if plan is None:
            plan = self._checked(machine.advance(self.state, facts, time.time()))
            self._facts_in_plan = len(facts)
        for halt in machine.halts(plan.state):
            self.effects.halt(halt)
        if self.broken is not None and plan.state.ending is None:
            pass  # Nothing more is written, or started, until the work has stopped.
        elif (plan.events or behind or self.broken) and not await self._store(plan):
            if self._due:
                return
        else:
            with self._lock:
                del self._facts[: self._facts_in_plan]
            if self._facts_in_plan < len(facts):
                self._due, flush = True, self._flushes_done
            for command in plan.commands:
                self.effects.carry_out(command)
        self._flushes_done = flush
        self.changes.announce()

    async def _store(self, plan: Transition) -> bool:
        """Write a plan. False if that failed, or if another writer got in first."""
        self.effects.storing(plan.events)
        self._known_seq = plan.state.seq
        self._requests_in_plan = tuple(self._requests.values())
        theirs = await self.append(plan)
        if isinstance(theirs, BaseException):
            self._known_seq = self.state.seq
            self._write_failed(plan, theirs)
            return False
        self.broken = self.unstored = None
        if isinstance(self.error, JournalError):
            self.error = None
        self.state = fold(self.state, theirs) if theirs else plan.state
        self.events += theirs or plan.events
        self.effects.stored(theirs or plan.events)
        if theirs:
            # The plan's halts have been given and cannot be taken back, so their causes stand.
            causes = [e for e in plan.events if isinstance(e, ev.TurnFaulted | ev.StopRequested)]
            with self._lock:
                self._facts[self._facts_in_plan : self._facts_in_plan] = causes
            self._due = self._behind = True
            self.changes.announce()
        else:
            for request in self._requests_in_plan:
                if self._requests[request.seq] is request:
                    del self._requests[request.seq]
        return not theirs

    async def append(self, plan: Transition) -> list[Event] | BaseException:
        """Write a plan's events, and return the error or any events that got in before them."""
        write = self.begin_write(plan)
        while write.outcome is None:
            await self.sleep(self.enforce_deadline(plan.state))
        return write.outcome

    def begin_write(self, plan: Transition) -> Write:
        """Hand a plan's events to the journal's thread. The driver is woken when it has done."""
        write, summary = Write(self.waker), summarize(plan.state)
        self.journal.append(
            self.turn, self.state.seq, plan.events, summary, write, self._requests_in_plan
        )
        return write

    def _write_failed(self, plan: Transition, error: BaseException) -> None:
        if not isinstance(error, JournalError):
            error = JournalError(f"The journal could not store an event: {describe(error)}")
        if self.broken is None:
            logger.warning("Turn %s cannot be stored: %s", self.state.id, error)
            # Even if this was the ending: an input that gets in first must not revive the turn.
            with self._lock:
                self._facts.append(ev.TurnFaulted(error=Failure(ErrorKind.JOURNAL, str(error))))
        self.broken = error
        reason = StopReason.SUPERSEDED if isinstance(error, OwnerReplaced) else StopReason.SHUTDOWN
        self.effects.halt(Halt(reason, Urgency.NOW))
        self._due = plan.state.ending is None
        if plan.state.ending is not None:
            self.unstored, self.error = plan, self.error or error

    def enforce_deadline(self, state: TurnState) -> float | None:
        """Stop an overdue turn without waiting for the journal. Returns the time that is left."""
        if state.deadline is None or state.ending or state.halting or self._overdue:
            return None
        if (left_s := state.deadline - time.time()) > 0:
            return left_s
        self._overdue = True
        self.stop(ev.StopRequested(reason=StopReason.DEADLINE, requester=RUNTIME))
        return None

    def _checked(self, plan: Transition) -> Transition:
        """Check a plan's ending against the events. A false one becomes a failure of the turn."""
        claim = plan.state.ending
        if claim is None or self.state.ending is not None:
            return plan
        try:
            check_exit(claim, [*self.events, *plan.events[:-1]])
        except ProtocolViolation as violation:
            self.error = violation
            failure = Failure(ErrorKind.INTERNAL, str(violation))
            claim = ev.TurnEnded(seq=claim.seq, at=claim.at, status=Status.FAILED, error=failure)
            return Transition(replace(plan.state, ending=claim), [*plan.events[:-1], claim], ())
        return plan

    def _time_to_alarm(self) -> float | None:
        if self.unstored is not None:
            return _RETRY_S
        alarm = machine.next_alarm(self.state)
        return None if alarm is None or self.broken else alarm - time.time()

    async def sleep(self, timeout_s: float | None) -> None:
        """Wait for a wake-up or the timeout. Without a `pacer`, the driver suspends only here."""
        await self._unless_cancelled(self.waker.sleep(timeout_s))

    async def _unless_cancelled(self, wait: Awaitable[None]) -> None:
        try:
            await wait
        except asyncio.CancelledError:
            # The loop is shutting down, and waits for this task as it does so. Stopping the turn
            # bounds that wait, and lets its ending be stored.
            self.leave()

    def _wake(self) -> None:
        if not self._due:  # The driver never rests while this is set.
            self._due = True
            self.waker.wake()

    def _on_appended(self, events: Sequence[Event]) -> None:
        # On the journal's thread. Events up to `_known_seq` are this driver's own, or else they
        # made its write fail and come back with that.
        if events[-1].seq > self._known_seq:
            call_on(self._loop, self._catch_up, events)

    def _catch_up(self, events: Sequence[Event]) -> None:
        for event in events:
            if isinstance(event, ev.StopRequested):
                self._signal(event)
        self._behind = True
        self._wake()

    def _signal(self, request: ev.StopRequested) -> None:
        self.effects.halt(Halt(request.reason, request.urgency, request.work_id))

    def _store_directly(self) -> None:
        """Write the facts without running commands, because the driver or its loop has gone."""
        facts, self._facts = self._facts, []
        if facts and self.released:
            self.journal.submit(lambda store: self._pass_on(store, facts))
        elif facts or (self.state.ending and any(caller.orphaned for caller in self.callers)):
            self.journal.submit(lambda store: self._record_late(store, facts))

    def _record_late(self, store: Store, facts: Sequence[Event]) -> None:
        """Store late facts, and give up the suspended callers that were kept only for this turn."""
        outside_writes.lock_tree(store, self.turn)
        outside_writes.record_late(store, self.turn, facts)
        row = store.turn_again(self.turn) if self.callers else None
        if row is not None and (row.ownerless or not row.summary.active):
            for caller in self.callers:
                # Read inside the write: a caller that retires later gives itself up after it.
                if caller.orphaned:
                    outside_writes.record_late(store, caller.turn, ())

    def _pass_on(self, store: Store, facts: Sequence[Event]) -> None:
        """Store, as any outsider would, what came too late for the release. Such as a stop."""
        for fact in facts:
            if not isinstance(fact, ev.TurnSuspended):
                outside_writes.append_fact(store, self.key, self.state, lambda _: fact)  # noqa: B023
