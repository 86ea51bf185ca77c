"""A call's work as it runs on one thread, and the means by which its waits end on a stop."""

import asyncio
import concurrent.futures
import contextlib
import logging
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TypeVar

from pullcord.core.errors import Cancelled
from pullcord.core.outcomes import MemberInfo, WorkKind
from pullcord.work.cancel import current_signal
from pullcord.work.clock import deadlines
from pullcord.work.interrupt.interrupt import Interrupt
from pullcord.work.owned import places, services
from pullcord.work.owned.generators import release_if_stopped
from pullcord.work.owned.scope import Member, Scope, current_member
from pullcord.work.owned.thread_children import ThreadChildren
from pullcord.work.reserves import run_blocking
from pullcord.work.waiting import running_loop

logger = logging.getLogger("pullcord")

_T = TypeVar("_T")
SLICE_S = 0.02
"""A wait that nothing can wake looks for a stop this often."""
_LONGEST_S = 3600.0
_RETRY_S = 0.01
_COLLECT_S = 0.2


def monotonic(clock: Callable[[], float] = time.monotonic) -> float:
    """The real clock, kept where freezegun does not replace it, or a wait would never time out."""
    return clock()


class _Running(threading.local):
    """What each thread is running for a call."""

    thread: "OwnedThread | None" = None


running = _Running()
"""`running.thread` is the work whose waits a stop can end, if this thread is running any."""


class OwnedThread(Member):
    """A tool's body, a thread that it started or an item that it gave to a pool.

    It owns the thread's interrupt, and the processes that the thread starts while `run` lasts. A
    stop arms the interrupt and wakes the wait that the thread is in.
    """

    def __init__(
        self,
        scope: Scope,
        kind: WorkKind,
        name: str,
        *,
        spared: bool = False,
        on_ctrl_c: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__(scope, kind, name, spared=spared)
        self.interrupt = Interrupt(scope.own, scope.signal, self._begin_cleanup, on_ctrl_c)
        self.children: ThreadChildren | None = None
        self.on_stop: Callable[[], None] | None = None
        """Ends a wait whose beginning alone can be seen."""
        self.query: str | None = None
        """The driver in which it is running a query."""
        self.is_watched = False
        """Somebody wants to know whether it is a service."""
        self.rests = False
        """It is watched, and waits as a service does between rounds."""
        self.runs_a_loop = False
        """It is watched, and its last wait was under an event loop."""
        self._wake: Callable[[], object] | None = None
        self._blocked: _Blocked | None = None
        self._wake_lock = threading.Lock()
        self._wake_descriptor: int | None = None

    @property
    def cleaning_up(self) -> bool:
        return self.spared or self.interrupt.answered

    def run(self, body: Callable[[], _T], *, interruptible: bool = True) -> _T:
        """Call `body` on this thread as the call's work. The caller adds and removes the member."""
        with self._as_the_calls(interruptible=interruptible):
            try:
                return self.interrupt.run(body) if interruptible else body()  # type: ignore[return-value]
            except BaseException as error:
                release_if_stopped(self.scope, error)
                raise

    @contextlib.contextmanager
    def as_block(self, frame: FrameType) -> Iterator[None]:
        """Like `run`, for the body of a `with` statement in `frame`."""
        with self._as_the_calls(interruptible=True):
            self.interrupt.open(frame, is_block=True)
            try:
                yield
            finally:
                self.interrupt.close()

    @contextlib.contextmanager
    def _as_the_calls(self, *, interruptible: bool) -> Iterator[None]:
        outer, scope = running.thread, self.scope
        running.thread = self if interruptible and scope.reach else None
        member, signal = current_member.set(self), current_signal.set(scope.signal)
        self.children = ThreadChildren()
        scope.processes.watch_thread(self.children)
        try:
            yield
        finally:
            running.thread = outer
            with contextlib.suppress(ValueError):  # A generator's block can end in another context.
                current_member.reset(member)
                current_signal.reset(signal)
            self.release()

    def release(self) -> None:
        """Hand over to the scope what the thread has started, as it may now do other work."""
        self.interrupt.disarm()
        self.on_stop = None
        if self.interrupt.raised:
            self.scope.touch()
        with self._wake_lock:
            if self._wake_descriptor is not None:
                os.close(self._wake_descriptor)
                self._wake_descriptor = None
        if (children := self.children) is not None:
            self._collect(children)
            self.scope.processes.unwatch_thread(children)
            self.children = None

    def was_stopped_by(self, error: BaseException) -> bool:
        """Whether a stop has come, and this is its interrupt or a nested loop's cancel."""
        if isinstance(error, BaseExceptionGroup):
            return all(map(self.was_stopped_by, error.exceptions))
        cancels = Cancelled, asyncio.CancelledError, concurrent.futures.CancelledError
        return self.scope.signal.reason is not None and isinstance(error, cancels)

    def inner(self) -> tuple[MemberInfo, ...]:
        return () if (driver := self.query) is None else (MemberInfo(WorkKind.QUERY, driver),)

    def arm(self) -> None:
        self.interrupt.arm()

    def stop(self) -> None:
        if (wake := self._wake) is not None:
            wake()
        if (blocked := self._blocked) is not None:
            blocked.abort_when_due()
        if (on_stop := self.on_stop) is not None:
            on_stop()

    def where(self) -> str:
        return places.of_thread(self.interrupt.where(), self.scope, spared=self.spared)

    def check(self, *, sleep: bool = False) -> None:
        """Raise `Cancelled` if the wait that this thread is in, or about to begin, should end."""
        if self.interrupt.pending and self.interrupt.wait_is_due(sleep=sleep):
            raise self.interrupt.cancelled()

    def wait(
        self,
        block: Callable[[float], object],
        timeout_s: float | None,
        wake: Callable[[], object] | None = None,
        *,
        sleep: bool = False,
        for_reply: bool = False,
        for_input: bool = False,
    ) -> bool:
        """Call `block(seconds)` until it returns true. False on timeout; raises on a stop.

        `wake` makes `block` return early, from another thread. Without it the wait is sliced.
        """
        give_up_at = math.inf if timeout_s is None else monotonic() + timeout_s
        # Set before the interrupt is read, so either this thread sees a stop or the stop wakes it.
        outer, self._wake = self._wake, wake
        try:
            self.note_wait(begins=not for_reply, is_pause=timeout_s is not None and not for_input)
            while True:
                self.check(sleep=sleep)
                sliced = self.interrupt.pending or (wake is None and not self.scope.closed)
                longest_s = SLICE_S if sliced else _LONGEST_S
                if block(max(0, min(give_up_at - monotonic(), longest_s))):
                    return True
                if monotonic() >= give_up_at:
                    return False
        finally:
            self._wake = outer
            self.note_wait(begins=False)

    def note_wait(self, *, begins: bool, is_pause: bool = False) -> None:
        if self.is_watched and not self.scope.closed:
            base = self.interrupt.base
            self.runs_a_loop = running_loop() is not None
            self.rests = begins and services.thread_rests(base, is_pause=is_pause)

    def wake_descriptor(self) -> int | None:
        """A file descriptor that `wake_by_descriptor` makes readable. None if there is none."""
        if self._wake_descriptor is None and sys.platform == "linux":
            with contextlib.suppress(OSError):
                self._wake_descriptor = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        return self._wake_descriptor

    def wake_by_descriptor(self) -> None:
        with self._wake_lock:
            if self._wake_descriptor is not None and sys.platform == "linux":
                os.eventfd_write(self._wake_descriptor, 1)

    def call_abortable(
        self, action: Callable[[], _T], abort: Callable[[], bool], *, after_s: float = 0
    ) -> tuple[_T | None, Exception | None, bool]:
        """Run a call that only `abort`, from another thread, can end. `abort` says if it acted.

        Returns the value, the error, and whether it was aborted. A stop that comes meanwhile
        calls `abort` after `after_s`, again and again, and never once this has returned.
        """
        if self._blocked is not None or (self.interrupt.raised and self.interrupt.answered):
            return action(), None, False
        blocked = self._blocked = _Blocked(self.interrupt, sys._getframe(1), abort, after_s)
        value, error = None, None
        try:
            if self.interrupt.pending:
                blocked.abort_when_due()
            value = action()
        except Exception as raised:
            error = raised
        finally:
            self._blocked = None
            blocked.end()
        try:
            return value, error, blocked.aborted
        finally:
            del error  # Its traceback holds this frame.

    def _begin_cleanup(self) -> None:
        if (children := self.children) is not None:
            with contextlib.suppress(OSError):
                self.scope.processes.collect(children)
            children.doomed = False
            self.scope.processes.allow_time()

    def _collect(self, children: ThreadChildren) -> None:
        # They can be told from others' only now, so a stopped call keeps trying.
        give_up_at = monotonic() + _COLLECT_S
        while True:
            try:
                return self.scope.processes.collect(children)
            except OSError as error:
                if self.scope.signal.reason is None and monotonic() > give_up_at:
                    self.scope.unseen = f"processes that it may have started ({error.strerror})"
                    return None
            time.sleep(_RETRY_S)


class _Blocked:
    """One abortable call. The lock keeps its thread from returning while an abort is under way."""

    def __init__(
        self, interrupt: Interrupt, frame: FrameType, abort: Callable[[], bool], after_s: float
    ) -> None:
        self.aborted = False
        self._interrupt = interrupt
        self._frame: FrameType | None = frame
        self._abort = abort
        self._delay_s = after_s
        self._lock = threading.Lock()
        self._trying = False

    def abort_when_due(self) -> None:
        if not self._trying:
            self._trying = True
            self._try_later()

    def end(self) -> None:
        with self._lock:
            self._frame = None

    def _try_later(self) -> None:
        deadlines().call_later(self._delay_s, self._try_in_a_thread)
        self._delay_s = min(max(2 * self._delay_s, SLICE_S), 1.0)

    def _try_in_a_thread(self) -> None:
        if self._frame is not None:
            run_blocking(self._try)

    def _try(self) -> None:
        with self._lock:
            if self._frame is None:
                return
            try:
                if self._interrupt.is_due_at(self._frame):
                    self.aborted = self._abort() or self.aborted
            except Exception as error:
                logger.warning("A tool's blocked call could not be cancelled: %s", error)
        self._try_later()  # A cancel that comes before its query has begun is lost.


def _forget_in_child() -> None:
    running.thread = None
    current_member.set(None)


if hasattr(os, "register_at_fork"):
    # A fork has a copy of the call's state, but is not the call.
    os.register_at_fork(after_in_child=_forget_in_child)
