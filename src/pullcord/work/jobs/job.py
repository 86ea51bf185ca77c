"""Jobs: each runs one order's worker, stops it on request, and decides its outcome."""

import asyncio
import contextlib
import functools
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, Protocol, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from pullcord.core import ids
from pullcord.core.outcomes import (
    DEFAULT_GRACE_S,
    MemberInfo,
    Outcome,
    ProcessInfo,
    StopReason,
    WorkKind,
)
from pullcord.work.cancel import CancelSignal
from pullcord.work.clock import Clock, Timer, deadlines
from pullcord.work.jobs.announcement import Announcement
from pullcord.work.jobs.loop_clock import LoopClock
from pullcord.work.waiting import call_on

# After the grace, this long to see a kill or an interrupt take effect. The rest of the half
# second that a stop may take beyond the grace is left for storing the outcome.
OBSERVE_S = 0.35


class Ending(Struct, frozen=True, kw_only=True):
    """What a worker saw when its work really ended."""

    value: Any = None
    error: BaseException | None = None
    touched: bool = False
    """The stop reached it: it was interrupted, caught the cancel, or lost a process."""
    entered: bool = True
    """False if its body never began."""
    seen: bool = True
    """False if nobody can tell how, or whether, it ended."""
    processes: tuple[ProcessInfo, ...] = ()
    members: tuple[MemberInfo, ...] = ()
    note: str = ""
    """For abandoned work, where it is stuck and the remedy."""
    leftover: "Worker | None" = None
    """What it has left running, if it ended by itself."""


class Verdict(Struct, frozen=True):
    """An outcome, with what was seen."""

    outcome: Outcome
    ending: Ending
    leftover: "Job | None" = None
    """The job that stands for what it left running. It holds no slot, and no runtime stops it."""

    @property
    def unseen(self) -> tuple[MemberInfo, ...]:
        """Work that it may have started, and that there was no means to see."""
        return tuple(member for member in self.ending.members if member.kind is WorkKind.UNSEEN)


class Resource(Protocol):
    """Something that workers share, such as warm processes. It is made with no arguments."""

    def close(self) -> None:
        """Release what is idle now, and the rest as it becomes idle. May block briefly."""


R = TypeVar("R", bound=Resource)


class JobHost(Protocol):
    """What a job needs of its executor."""

    reach: bool

    def resource(self, kind: type[R]) -> R: ...
    def clock_of(self, loop: asyncio.AbstractEventLoop) -> LoopClock: ...
    def note_abandoned(self, job: "Job") -> None: ...
    def retire(self, job: "Job", verdict: Verdict, *, was_abandoned: bool) -> None: ...


class Worker(ABC):
    """A way of running work: a task, a thread, a process."""

    @abstractmethod
    def start(self, job: "Job") -> None:
        """Begin, on the job's loop and without blocking it.

        Unless this raises, the worker calls `job.finish` exactly once, from any thread, when its
        work has really ended, whether or not the loop is still alive.
        """

    @abstractmethod
    def stop(self, deadline: float) -> None:
        """Stop the work, by force at `deadline` (`time.monotonic`). Must not block.

        It is called after `start`, from any thread, with the signal already set. It may be called
        again with an earlier deadline, and may race with the work's own end.
        """

    def output(self) -> str:
        """What the work has produced so far."""
        return ""

    def processes(self) -> tuple[ProcessInfo, ...]:
        """Its live processes. Called from any thread, never from the event loop."""
        return ()

    def members(self) -> tuple[MemberInfo, ...]:
        """Its live threads, tasks and the like. Called from any thread, and must not block."""
        return ()

    def stuck(self) -> Ending:
        """What to report when it has outlasted its stop. Must not block."""
        return Ending(value=self.output() or None)


class Group:
    """Orders that can be shut out together, such as the calls of one plugin."""

    refusal: str | None = None
    """Once this is set, new orders of the group are turned away, with this as the reason."""


class Order(Struct, frozen=True, kw_only=True):
    """What to run, for whom, and within which limits."""

    id: str
    name: str
    worker: Worker
    principal: str = "local"
    slots: int | str | None = None
    """How many calls of this name may run at once, or the name of a class that says so."""
    needs_slot: bool = True
    """False for the runtime's own work, such as a hook, which starts without waiting in line."""
    timeout_s: float | None = None
    grace_s: float = DEFAULT_GRACE_S
    group: Group | None = None


class Job:
    """Runs one order's worker. It owns the stop signal, the deadline and the outcome.

    `verdict` is its one outcome, which may be `abandoned`. `ended` is its real end, and is the
    same as `verdict` otherwise. Both resolve on any thread, `verdict` first, and never raise.
    """

    def __init__(self, order: Order, executor: JobHost, loop: asyncio.AbstractEventLoop) -> None:
        self.order = order
        self.executor = executor
        self.loop = loop
        self.signal = CancelSignal()
        self._verdict: Announcement[Verdict] = Announcement()
        self._end: Announcement[Verdict] = Announcement()
        self.started = False
        self.before_late_start: Callable[[], object] | None = None
        """Called if it had to wait for a slot, on getting one. It may stop the job."""
        self._deadline: float | None = None
        self._timers: list[Timer] = []
        # Lock order: `_control`, the worker's own locks, then `_state` or the executor's lock.
        # `_control` keeps `start` and `stop` in sequence. `finish` never takes it, so a worker
        # may call that from anywhere. Nothing is announced under `_state`.
        self._control = threading.RLock()
        self._state = threading.Lock()
        self._ending: Ending | None = None
        self._final: Verdict | None = None
        self._abandoned = False
        self._announcing = False

    def __repr__(self) -> str:
        return f"{self.order.name} ({self.order.id})"

    @property
    def final(self) -> Verdict | None:
        """Its real ending. That is known before its slot is freed, and `ended` only after."""
        return self._final

    @property
    def verdict(self) -> Future[Verdict]:
        return self._verdict.future

    @property
    def ended(self) -> Future[Verdict]:
        return self._end.future

    def on_verdict(self, listener: Callable[[Verdict], object]) -> None:
        self._verdict.listen(listener)

    def on_end(self, listener: Callable[[Verdict], object]) -> None:
        self._end.listen(listener)

    def stop(self, reason: StopReason, *, grace: bool = True) -> None:
        """Signal the work, then stop it as its kind allows. From any thread; never blocks.

        The first reason stays. A repeat matters only if it takes the grace away.
        """
        grace_s = self.order.grace_s if grace else 0
        deadline = time.monotonic() + grace_s
        with self._control:
            if self._final or (self._deadline is not None and deadline >= self._deadline):
                return
            self._deadline = deadline
            self.signal.set(reason)
            if self.started:
                try:
                    self.order.worker.stop(deadline)
                finally:
                    self._arm(deadlines(), grace_s, self._observe)
                return
        self.finish(Ending(entered=False))

    def begin(self) -> None:
        """Start the worker. The executor calls this as soon as it has given the job a slot."""
        if self.before_late_start is not None:
            self.before_late_start()
        with self._control:
            if self._final or self._deadline is not None:
                return
            self.started = True
            try:
                self.order.worker.start(self)
            except Exception as error:
                self.finish(Ending(error=error, entered=False))
                return
        if self.order.timeout_s is not None:
            time_out = functools.partial(self.stop, StopReason.DEADLINE)
            self._arm(deadlines(), self.order.timeout_s, time_out)

    def finish(self, ending: Ending) -> None:
        """Take the work's real end, free the slot, and resolve `verdict` and `ended`.

        Nothing else frees the slot. Any thread may call it, and only the first ending counts.
        """
        with self._state:
            ending = first = self._ending = self._ending or ending
        for end in self.signal.left_running if self.signal.reason and not ending.leftover else ():
            if not end.done():
                end.add_done_callback(lambda _: self.finish(first))
                return
            if end.result() is not None and end.result().outcome is Outcome.UNKNOWN:
                ending = replace(ending, seen=False)
        for end in self.signal.left_running:
            if end.done() and isinstance(inner := end.result(), Verdict):
                unseen = (member for member in inner.unseen if member not in ending.members)
                ending = replace(ending, members=(*ending.members, *unseen))
        with self._state:
            if self._final:
                return
            self._final = verdict = Verdict(self._outcome(ending), ending, self._follow(ending))
            for timer in self._timers:
                timer.cancel()
            self._timers.clear()
            abandoned, announcing = self._abandoned, self._announcing
        if announcing:
            return  # `_abandon` is still resolving `verdict`, and goes on to this.
        self._retire(verdict, was_abandoned=abandoned)

    def _retire(self, verdict: Verdict, *, was_abandoned: bool) -> None:
        if verdict.leftover is not None:
            verdict.leftover.begin()
        self.executor.retire(self, verdict, was_abandoned=was_abandoned)
        if not was_abandoned:
            self._verdict.make(verdict)
        self._end.make(verdict)

    def _follow(self, ending: Ending) -> "Job | None":
        if ending.leftover is None:
            return None
        order = Order(
            id=ids.leftover_id(self.order.id),
            name=self.order.name,
            worker=ending.leftover,
            principal=self.order.principal,
            needs_slot=False,
            grace_s=self.order.grace_s,
        )
        return Job(order, self.executor, self.loop)

    def _outcome(self, ending: Ending) -> Outcome:
        reason = self.signal.reason
        if not ending.seen:
            return Outcome.UNKNOWN
        if not ending.entered:
            return Outcome.NOT_STARTED
        if reason is not None and (ending.touched or self.signal.noticed):
            return reason.outcome
        return Outcome.COMPLETED if ending.error is None else Outcome.FAILED

    def _observe(self) -> None:
        """The grace runs in real time. Only the moment after it makes allowance for a busy loop."""
        self._arm(self.executor.clock_of(self.loop), OBSERVE_S, self._abandon)

    def _abandon(self) -> None:
        with self._state:
            if self._final or self._abandoned:
                return
            self._abandoned = self._announcing = True
        stuck = Ending()
        try:
            self.executor.note_abandoned(self)
            stuck = self.order.worker.stuck()
        finally:
            self._verdict.make(Verdict(Outcome.ABANDONED, stuck))
            with self._state:
                self._announcing = False
                final = self._final
            if final:
                self._retire(final, was_abandoned=True)

    def _arm(
        self, clock: Clock | LoopClock, delay_s: float, callback: Callable[[], object]
    ) -> None:
        with self._state:
            if not self._final:
                self._timers.append(clock.call_later(delay_s, callback))


def stop_together(jobs: Iterable[Job], reason: StopReason, *, grace: bool = True) -> None:
    """Stop the queued ones first, so that none starts in a slot that another one frees.

    On the jobs' own loop a plain `for` does as well, since queued jobs start only from that loop.
    """
    for job in sorted(jobs, key=lambda job: job.started):
        job.stop(reason, grace=grace)


async def wait_ended(jobs: Iterable[Job], timeout_s: float) -> list[Job]:
    """Wait up to `timeout_s` for the jobs' real ends, and return those that have not come."""
    loop = asyncio.get_running_loop()
    left = {job for job in jobs if not job.ended.done()}
    none_left = asyncio.Event()

    def strike(job: Job, _: object) -> None:
        left.discard(job)
        if not left:
            call_on(loop, none_left.set)

    for job in left.copy():
        job.on_end(functools.partial(strike, job))
    if left:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await none_left.wait()
    return list(left.copy())
