"""The driver of a turn whose journal is across a network, and so can be lost for a while.

A short outage only delays the turn's writes. Before the lease runs out, and another node may take
the turn over, its work is stopped and it is suspended. It resumes here if it is still ours when the
journal is back: like every start of work, that waits for a write under the turn's epoch.
"""

import logging
import time
from collections.abc import Awaitable, Callable, Sequence

from msgspec.structs import replace

from pullcord.core import events as ev
from pullcord.core import ids
from pullcord.core.errors import OwnerReplaced
from pullcord.core.events import Event
from pullcord.core.outcomes import StopReason, Urgency
from pullcord.journal import Journal, TurnRow, Unreachable
from pullcord.runtime.log import outside_writes
from pullcord.runtime.log.driver import Driver, Effects
from pullcord.runtime.log.view import MAX_OUTAGE_S
from pullcord.runtime.log.waker import Waker
from pullcord.turn.machine import RUNTIME, Halt, Transition
from pullcord.turn.takeover import takeover_facts

_LEASE_POLL_S = 0.1
logger = logging.getLogger("pullcord")


class LeasedDriver(Driver):
    """A `Driver` that rides out an outage of its journal, and stops its work before its lease ends.

    It also owns the term of the lease under which the work was started. A stop during an outage is
    signalled as always, and its caller is told that it could not be stored.
    """

    def __init__(
        self,
        journal: Journal,
        turn: TurnRow,
        events: Sequence[Event],
        effects: Effects,
        waker: Waker,
    ) -> None:
        super().__init__(journal, turn, events, effects, waker)
        assert journal.lease is not None
        self._lease, self._term = journal.lease, journal.lease.term
        self._caller_waits = False
        """Somebody here has stopped or suspended it, and waits to hear how that went."""
        self._gave_up = False

    def stop(self, request: ev.StopRequested) -> None:
        super().stop(request)
        if request.work_id is None:
            self._report_outage()

    def suspend(self) -> None:
        super().suspend()
        self._report_outage()

    def keep_lease(self) -> None:
        if not self._lease.left_s(self._term):
            self._cut_off()

    async def read_before_driving(self, read: Callable[[], Awaitable[None]]) -> None:
        """Repeat it until it is answered, or until the turn is stopped or suspended.

        Such a turn starts no more work, and so can do without what was to be read.
        """
        began = time.monotonic()
        while True:
            try:
                await read()
            except Unreachable as outage:
                self.outage = outage
            else:
                self.outage = None
                return
            if self._caller_waits or time.monotonic() - began > MAX_OUTAGE_S:
                self.error = self.error or self.outage
            self.changes.announce()
            if self._caller_waits:
                self._cut_off()
                return

    async def drive(self) -> None:
        await super().drive()
        if isinstance(self.broken, OwnerReplaced):
            # If a failover lost its last commits, the turn is still in this owner's name.
            self.journal.submit(lambda store: outside_writes.disown(store, self.turn))

    def _report_outage(self) -> None:
        """From now on, an outage is an error for those who wait on the turn."""
        self._caller_waits = True
        self.waker.wake()
        if self.outage is not None:
            self.error = self.error or self.outage
            self.changes.announce()

    def _cut_off(self) -> None:
        """Stop the work, and suspend the turn if it can be resumed or else end it."""
        if self.cut_off:
            return
        self.cut_off, state = True, self.state
        logger.warning("Turn %s has lost touch with its journal, and stops its work.", state.id)
        if state.created.call is None and ids.parent_call_of(state.id) is None:
            self.record(ev.TurnSuspended())
        else:  # Its caller gives up on it.
            self.record(
                ev.StopRequested(at=time.time(), reason=StopReason.SHUTDOWN, requester=RUNTIME)
            )
        self.effects.halt(Halt(StopReason.SHUTDOWN, Urgency.NOW))
        self.changes.announce()

    @property
    def _waits_to_resume(self) -> bool:
        return self.cut_off and self.state.at_rest and not (self._caller_waits or self.broken)

    def is_finished(self) -> bool:
        return not self._waits_to_resume and super().is_finished()

    async def advance(self) -> None:
        self.keep_lease()
        term = self._lease.term
        if self._waits_to_resume and not self.has_facts and self._lease.left_s(term):
            self._term, self.cut_off = term, False
            # Unlike a new owner, this one still sees the work that the turn has left running.
            for fact in takeover_facts(replace(self.state, loose=()), lambda _: False):
                self.record(fact)
            self.effects.resume()
        await super().advance()

    async def sleep(self, timeout_s: float | None) -> None:
        if not self.cut_off:
            limit_s: float | None = self._lease.left_s(self._term)
        else:
            limit_s = _LEASE_POLL_S if self._waits_to_resume else None
        await super().sleep(min((s for s in (timeout_s, limit_s) if s is not None), default=None))
        self.keep_lease()

    async def append(self, plan: Transition) -> list[Event] | BaseException:
        """Repeat a write until it is answered. It may have been stored, so no other can be made."""
        began = time.monotonic()
        while not self._gave_up:
            write = self.begin_write(plan)
            while write.outcome is None and not (self.leaving and self.outage):
                await self.sleep(self.enforce_deadline(plan.state))
            outcome = write.outcome
            if isinstance(outcome, Unreachable):
                self.outage = outcome
            elif outcome is not None:
                self.outage = None
                self.keep_lease()
                return outcome
            self._cut_off()
            if self._caller_waits or time.monotonic() - began > MAX_OUTAGE_S:
                self.error = self.error or self.outage
            self._gave_up = self.leaving
            self.changes.announce()
        assert self.outage is not None
        return self.outage
