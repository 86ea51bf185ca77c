"""The scope of one call: everything that it has started or waits on."""

import contextlib
import itertools
import logging
import math
import threading
import time
from collections.abc import Callable
from contextvars import ContextVar

from pullcord.core.outcomes import MemberInfo, WorkKind
from pullcord.core.text import one_line, storable
from pullcord.work.cancel import CancelSignal
from pullcord.work.clock import Timer, deadlines, sweeps
from pullcord.work.interrupt.own_code import OwnCode
from pullcord.work.owned.child_processes import ChildProcesses

logger = logging.getLogger("pullcord")

LINGER_S = 0.025
"""How long the end of a call waits for work that is all but over, before listing it as left."""
MAX_LISTED = 64
_OUT_OF_REACH = "threads, tasks, pool items and daemons that it may have started (reach=False)"
_FIRST_POLL_S = 0.002
_POLL_S = 0.02
_LATE_POLL_S = 0.1
_LEFTOVER_POLL_S = 0.5


class Member:
    """One thing that a call owns. It is in its scope from before it starts until it has ended.

    A subclass says how its kind is stopped. No method blocks, and each is for any thread.
    """

    def __init__(self, scope: "Scope", kind: WorkKind, name: str, *, spared: bool = False) -> None:
        self.scope = scope
        self.kind = kind
        self.name = name
        self.spared = spared
        """A stop waits for it but leaves it alone, as it is cleanup or may serve others."""
        self.parent: Member | None = None
        """What started it, if that can be under `asyncio.shield`."""
        self.pids: list[int] = []
        """The latest processes that it started."""

    @property
    def needs_polling(self) -> bool:
        """False if it is sure to report its own end."""
        return True

    @property
    def cleaning_up(self) -> bool:
        """Whether what it starts now is cleanup. Only its own thread may ask."""
        return self.spared

    def is_shielded(self) -> bool:
        """Whether `asyncio.shield` guards it. That shows only until a task is cancelled."""
        return self.parent is not None and self.parent.is_shielded()

    def inner(self) -> tuple[MemberInfo, ...]:
        """What to list along with it, such as the query that it is running."""
        return ()

    def arm(self) -> None:
        """Prepare for `stop`. All members are armed before any of them is stopped."""

    def stop(self) -> None:
        """End it. This may be repeated, and may race with its own end."""

    def has_ended(self) -> bool:
        """Polled, for a kind that cannot take itself out of its scope."""
        return False

    def where(self) -> str:
        """Where it is, and what would let a stop end it there."""
        return ""


class StandIn(Member):
    """The owner of what a shared worker starts while it has a call's job. It is in no scope."""

    def __init__(self, scope: "Scope", kind: WorkKind, name: str) -> None:
        super().__init__(scope, kind, name, spared=True)
        outer = current_member.get(None)
        self.outer: Member | None = outer.outer if isinstance(outer, StandIn) else outer
        """Whose code the worker runs once the job is done."""

    def reads_through(self, code: object) -> bool:
        """Whether the worker took the job by running this code in another thread or task."""
        return False


class Bystander:
    """A library's thread or task that a call started, or a queue that it used. It may be shared."""

    def as_member(self) -> Member | None:
        """What the scope should count for it now, if anything."""
        return None

    def count(self) -> None:
        """It has had own code run, so the call must wait for it."""

    def on_stop(self) -> None:
        """The stop is about to act. If the call is waiting for it, it should become a member."""

    def let_go(self) -> None:
        """The scope has closed."""


current_member: ContextVar[Member | None] = ContextVar("pullcord_member")
"""Whose code is running. None where it is known to be no call's."""


class Scope:
    """Owns the members and the processes of one call. Every method is for any thread.

    A stop reaches each of them, and the call has ended only when none is left. Once it is empty
    and its body has returned it closes, and takes no new member.
    """

    def __init__(self, signal: CancelSignal, own: OwnCode, grace_s: float, *, reach: bool) -> None:
        self.signal = signal
        self.own = own
        self.grace_s = grace_s
        self.reach = reach
        """False if the wrappers are not to be used, so that only the body's own thread is seen."""
        self.processes = ChildProcesses(signal, grace_s)
        self.root: Member | None = None
        """The member that runs the body."""
        self.acting = False
        """The stop has begun to end things."""
        self.closed = False
        self.unseen = "" if reach else _OUT_OF_REACH
        """What the call may have started that could not be seen."""
        self.cut_waits: list[object] = []
        """The first few conditions on which the stop ended a wait."""
        self._touched = False
        # Nothing that could take another lock is called under this one. It is reentrant because
        # a finalizer can run, and start something, at any allocation.
        self._lock = threading.RLock()
        self._members: dict[Member, None] = {}
        self._bystanders: dict[object, Bystander] = {}
        self._ended: list[MemberInfo] = []
        self._additions = 0
        self._drop_at = MAX_LISTED
        self._act_at = math.inf
        self._on_empty: Callable[[], None] | None = None
        self._on_leftover: Callable[[], None] | None = None
        self._linger_until = math.inf
        self._timer: Timer | None = None
        self._poll_s = _FIRST_POLL_S

    @property
    def touched(self) -> bool:
        """Whether the stop cut anything short."""
        return self._touched or self.processes.touched

    def touch(self) -> None:
        self._touched = True

    def add(self, member: Member) -> bool:
        """False if the scope has closed. A member that comes after the stop is stopped at once."""
        with self._lock:
            if self.closed:
                return False
            self._members[member] = None
            self._additions += 1
        if self.acting and not self.signal.shields:
            self._stop_each([member])
            self._keep_polling()
        self._drop_ended()
        return True

    def remove(self, member: Member, *, replaced: bool = False) -> None:
        """Report that it has really ended, or that another member now stands for it."""
        with self._lock:
            if member not in self._members:
                return
            del self._members[member]
            if not replaced:
                member.parent = None  # Or a chain of timers would keep them all.
            listed = self.acting and not (replaced or member.spared or member is self.root)
            if listed and len(self._ended) < MAX_LISTED:
                self._ended.append(_describe(member, ended=True))
            if self._members or self._on_empty is None:
                return
        self._close_or_poll()

    def add_bystander(self, key: object, bystander: Bystander) -> bool:
        with self._lock:
            if not self.closed:
                self._bystanders[key] = bystander
            return not self.closed

    def bystander(self, key: object) -> Bystander | None:
        return self._bystanders.get(key)

    def remove_bystander(self, key: object) -> None:
        with self._lock:
            self._bystanders.pop(key, None)

    def has_stopped_all_but(self, member: Member) -> bool:
        return self.acting and not self.signal.shields and self._members.keys() == {member}

    def members(self, *, stuck: bool = False) -> tuple[MemberInfo, ...]:
        """Those that the stop has ended, and the live ones, with their places if `stuck`."""
        if self.closed:
            return tuple(self._ended[:MAX_LISTED])
        others = (each for each in self._members.copy() if each is not self.root)
        live = list(itertools.islice((each for each in others if not each.has_ended()), MAX_LISTED))
        inner = [info for each in (self.root, *live) if each is not None for info in each.inner()]
        described = (_describe(member, stuck=stuck) for member in live)
        return (*described, *inner, *self._ended)[:MAX_LISTED]

    def note_ended(self, kind: WorkKind, name: str) -> None:
        """List something that the stop has cut short, and that was no member."""
        self._touched = True
        if len(self._ended) < MAX_LISTED:
            self._ended.append(MemberInfo(kind, name, ended=True))

    def where(self) -> str:
        """Where the body is, if it is still running."""
        root = self.root
        return storable(root.where()) if root is not None and root in self._members else ""

    def stop(self, deadline: float, *, patient: bool = False) -> None:
        """End everything, by force at `deadline`. A `patient` stop does nothing before then."""
        self._act_at = min(self._act_at, deadline if patient else 0)
        self.processes.stop(deadline)
        if self._act_at > time.monotonic():
            deadlines().call_at(self._act_at, self.act)
            self._poll_in(_FIRST_POLL_S)
        else:
            self.act()

    def act(self) -> None:
        """Carry the stop out, if it is due and no shield is open."""
        if time.monotonic() < self._act_at or self.signal.shields or self.closed:
            return
        for bystander in self._bystanders.copy().values():
            bystander.on_stop()
        with self._lock:
            self.acting = True
            members = list(self._members)
        self._stop_each(members)
        self.processes.act()
        self._poll_s = _FIRST_POLL_S
        # Thousands of bare tasks may be stopped at once, and polls would only hold up their loop.
        self.processes.on_involved = self._keep_polling
        if self.processes.needs_polling or any(each.needs_polling for each in members):
            self._poll_in(0)

    def spare_nothing(self) -> None:
        """Let the next stop end cleanup too, as the call that it served is long over."""
        with self._lock:
            for member in self._members:
                member.spared = False
        self.processes.spare_nothing()

    def wind_up(
        self, on_empty: Callable[[], None], on_leftover: Callable[[], None] | None = None
    ) -> None:
        """The body has ended. Call `on_empty` once nothing is left.

        If that has not happened after `LINGER_S`, and no stop has come, `on_leftover` is called
        in its place and may wind the scope up anew.
        """
        self.processes.body_ended = True
        with self._lock:
            self._on_empty, self._on_leftover = on_empty, on_leftover
            self._linger_until = time.monotonic() + LINGER_S if on_leftover else math.inf
        self._close_or_poll()

    def _drop_ended(self) -> None:
        """Poll the members now and then, so that a long call does not pile up ended ones."""
        if len(self._members) >= self._drop_at:
            for member in list(self._members.copy()):
                if member.has_ended():
                    self.remove(member)
            self._drop_at = max(MAX_LISTED, 2 * len(self._members))

    def _stop_each(self, members: list[Member]) -> None:
        for member in members:
            if not member.spared and member.is_shielded():
                member.spared = True
                self.processes.spare(member.pids)
        # In two rounds, or a thread could take a stopped member for a finished one and go on.
        for member in members:
            if not member.spared:
                member.arm()
        for member in members:
            if not member.spared:
                try:
                    member.stop()
                except Exception:  # It stays a member, so the call will not be confirmed.
                    logger.exception("The %s %s could not be stopped.", member.kind, member.name)

    def _close_or_poll(self) -> None:
        if self.processes.involved or not self._close_if_empty(self._additions):
            self._poll_s = _FIRST_POLL_S
            self._poll_in(0)

    def _close_if_empty(self, additions: int) -> bool:
        """`additions` is that count from before the processes were looked at."""
        if self._members:  # The last of them to go comes here again.
            return False
        for bystander in (asked := self._bystanders.copy()).values():
            if (member := bystander.as_member()) is not None:
                self.add(member)
        with self._lock:
            if self._members or self._on_empty is None or additions != self._additions:
                return False
            if not self._bystanders.keys() <= asked.keys():  # One has started another meanwhile.
                return False
            on_empty, self.closed = self._on_empty, True
            self._on_empty = self._on_leftover = self.root = None
            bystanders, self._bystanders = self._bystanders, {}
            if self._timer is not None:
                self._timer.cancel()
        for bystander in bystanders.values():
            bystander.let_go()
        self.processes.close()
        on_empty()
        return True

    def _keep_polling(self) -> None:
        self._poll_in(_FIRST_POLL_S, unless_due=True)

    def _poll_in(self, delay_s: float, *, unless_due: bool = False) -> None:
        with self._lock:
            if self.closed or (unless_due and self._timer is not None):
                return
            if self._timer is not None:
                self._timer.cancel()
            self._timer = sweeps().call_later(delay_s, self._poll)

    def _poll(self) -> None:
        with self._lock:
            if self._timer is not None:
                self._timer.cancel()
            self._timer = None
            members, additions = list(self._members), self._additions
        try:
            for member in members:
                if member.has_ended():
                    self.remove(member)
            # Only a member can start a process, so a look that began with none is the last word.
            with contextlib.suppress(OSError):  # The next poll tries again.
                if self.processes.poll(last_look=not members) and not members:
                    self._close_if_empty(additions)
            self._leave_running()
        finally:
            self._poll_in(self._next_delay_s(), unless_due=True)

    def _leave_running(self) -> None:
        with self._lock:
            if time.monotonic() < self._linger_until or self._act_at < math.inf:
                return
            on_leftover, self._on_leftover, self._on_empty = self._on_leftover, None, None
            self._linger_until = math.inf
        if on_leftover is not None:
            self.processes.close()
            on_leftover()

    def _next_delay_s(self) -> float:
        now = time.monotonic()
        if self._act_at == math.inf:
            slowest_s = _LEFTOVER_POLL_S
        else:
            slowest_s = _LATE_POLL_S if self.processes.overdue else _POLL_S
        if self.processes.has_just_signalled():
            self._poll_s = _FIRST_POLL_S
        delay_s, self._poll_s = self._poll_s, min(self._poll_s * 1.5, slowest_s)
        due = (at - now for at in (self.processes.kill_at, self._linger_until) if at > now)
        return min([delay_s, *due])


def _describe(member: Member, *, ended: bool = False, stuck: bool = False) -> MemberInfo:
    name = storable(one_line(member.name, 200))
    return MemberInfo(member.kind, name, ended, storable(member.where()) if stuck else "")
