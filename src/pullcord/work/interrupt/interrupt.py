"""Raises `Cancelled` in a thread, from inside it: at a line of its own code, or where it waits.

From Python 3.12 `sys.monitoring` reports lines, and only while an interrupt is pending. Before
that a trace function has to be in place from the start.
"""

import gc
import os
import sys
import threading
import time
from collections.abc import Callable
from signal import SIGINT
from types import FrameType

from pullcord.core.errors import Cancelled
from pullcord.work.cancel import CancelSignal
from pullcord.work.interrupt import safe_points
from pullcord.work.interrupt.bytecode import code_map
from pullcord.work.interrupt.own_code import OwnCode
from pullcord.work.interrupt.safe_points import When
from pullcord.work.interrupt.settrace import Tracer
from pullcord.work.interrupt.sys_monitoring import Listener, monitor, this_thread

MOMENT_S = 0.05
"""How long risky code, such as a library's callback, is given to return by itself."""
_LONG_S = 0.25
# The wait statuses of a process that SIGINT killed, and of a shell whose command it killed.
_BY_CTRL_C = (SIGINT, (128 + SIGINT) << 8)


class Interrupt:
    """The interrupt of one thread, for as long as it runs one piece of a call's work.

    It is raised once, and again only if a library swallows it. Methods are for that thread unless
    they say otherwise.

    `on_cleanup` runs at the first own line after `arm`, safe or not, or before a wait raises:
    whatever the thread was in the middle of is over. `on_ctrl_c` runs when `subprocess` finds
    that a child died of SIGINT, before the tool can learn of it.
    """

    def __init__(
        self,
        own: OwnCode,
        signal: CancelSignal,
        on_cleanup: Callable[[], None] = lambda: None,
        on_ctrl_c: Callable[[], None] = lambda: None,
    ) -> None:
        self.own = own
        self.raised = False
        self.pending = False
        self.base: FrameType | None = None
        """The frame beneath which the work runs. If that is own code, the work is a block in it."""
        self._signal = signal
        self._on_cleanup: Callable[[], None] | None = on_cleanup
        self._on_ctrl_c = on_ctrl_c
        self._on_own_code: Callable[[], None] | None = None
        self._pid = os.getpid()
        self._thread_id = 0
        self._outer: Listener | None = None
        self._monitor = monitor()
        self._tracer = None
        if self._monitor is None:
            self._tracer = Tracer(own.runs_in, self.at_start, self.at_line, self.at_reaping)
        self._lock = threading.Lock()
        self._over = False
        self._last: Cancelled | None = None
        self._patient_until: float | None = None
        self._callback: _Callback | None = None

    def run(self, body: Callable[[], object]) -> object:
        """Call `body` in this thread, open to the interrupt."""
        self.open(sys._getframe())
        try:
            return body()
        finally:
            self.close()

    def open(self, base: FrameType, *, is_block: bool = False) -> None:
        """Open this thread to the interrupt beneath `base`, and for a `with` block in it too."""
        self.base, self._thread_id = base, threading.get_ident()
        self._outer, this_thread.interrupt = this_thread.interrupt, self
        if self._tracer is not None:
            self._tracer.begin(base if is_block else None)

    def close(self) -> None:
        if threading.get_ident() == self._thread_id:  # A generator's block can end on another.
            this_thread.interrupt = self._outer
            if self._tracer is not None:
                self._tracer.end()
        elif self._tracer is not None:
            self._tracer.retire()
        self.base = self._last = self._tracer = self._callback = self._outer = None
        self._on_ctrl_c = _nothing
        self.disarm()

    def arm(self) -> None:
        """Raise at the next safe point. From any thread; a repeat does nothing."""
        with self._lock:
            if self.pending or self._over:
                return
            self.pending = True
            if self._monitor is not None:
                self._monitor.watch(self, lines=True)
            elif (tracer := self._tracer) is not None:
                tracer.report_lines()

    def disarm(self) -> None:
        """Never raise again. From any thread."""
        with self._lock:
            self.pending, self._over = False, True
            self._on_cleanup = self._on_own_code = None
            if self._monitor is not None:
                self._monitor.unwatch(self)

    def retire(self) -> None:
        """Disarm, and stop tracing a thread that goes on with other work. From any thread."""
        self.disarm()
        if (tracer := self._tracer) is not None:
            tracer.retire()

    def watch_for_own_code(self, callback: Callable[[], None]) -> None:
        """Call `callback` when the thread first runs own code. From any thread."""
        with self._lock:
            self._on_own_code = callback
            if self._monitor is not None:
                self._monitor.watch(self, lines=False)

    @property
    def answered(self) -> bool:
        """Whether the exception is unwinding the stack, or own code has caught it.

        Either way, what runs now is cleanup.
        """
        if (last := self._last) is None:
            return self.raised
        handled = sys.exception()
        for _ in range(100):  # A chain can be a cycle.
            if handled is last or handled is None:
                break
            handled = handled.__context__
        if handled is last or last.__traceback__ is None:
            return True
        catcher = last.__traceback__.tb_frame
        if self.own.runs_in(catcher) and (
            _is_running(catcher) or code_map(catcher.f_code).returns_at(catcher.f_lasti)
        ):
            self.disarm()
            return True
        return False

    def where(self) -> FrameType | None:
        """The innermost frame of own code that the thread is running. From any thread."""
        if (tracer := self._tracer) is not None:
            return tracer.innermost_frame()  # On 3.11, walking another thread's frames can crash.
        frame = sys._current_frames().get(self._thread_id) if self.base else None
        while frame is not None and not self.own.runs_in(frame):
            frame = frame.f_back
        return frame

    def at_start(self, frame: FrameType) -> None:
        notify = self._on_own_code
        if notify and this_thread.interrupt is self and self.own.runs_in(frame):
            with self._lock:
                self._on_own_code = None
                if self._monitor is not None and not self.pending:
                    self._monitor.unwatch(self)
            notify()

    def at_reaping(self, frame: FrameType) -> None:
        if frame.f_locals.get("sts") in _BY_CTRL_C and os.getpid() == self._pid:
            self._on_ctrl_c()

    def at_line(self, frame: FrameType, offset: int) -> None:
        """Raise if one is pending and this instruction of `frame` is safe."""
        base = self.base
        if not self.pending or base is None or this_thread.interrupt is not self:
            return
        try:
            # A process forked from this thread has a copy of all this, but is not the call.
            if not self.own.runs_in(frame) or os.getpid() != self._pid:
                return
            self._begin_cleanup()
            if self._signal.shields or self.answered:
                return
            when = safe_points.at_line(self.own, frame, offset, base)
            if when is When.NEVER or (when is When.SOON and not self._may_cut_callback(frame)):
                return
        except Exception:  # Such as RecursionError. It must not surface in the tool's cleanup.
            return
        raise self.cancelled()

    def wait_is_due(self, *, sleep: bool = False) -> bool:
        """Whether the wait that the thread is in should end now."""
        return self.pending and not self.answered and self.is_due_at(sys._getframe(1), sleep=sleep)

    def is_due_at(self, frame: FrameType, *, sleep: bool = False) -> bool:
        """Whether a wait in `frame` should end. From any thread that keeps it from returning."""
        if not self.pending or self._signal.shields or self.base is None:
            return False
        return self._is_time(safe_points.at_wait(self.own, frame, self.base, sleep=sleep))

    def could_end_a_wait(self) -> bool:
        """Whether a stop, if it came, could end a wait that the thread begins here."""
        if self.base is None or self.answered:
            return False
        return safe_points.at_wait(self.own, sys._getframe(1), self.base, sleep=False) != When.NEVER

    def cancelled(self) -> Cancelled:
        """The exception to raise now."""
        self._begin_cleanup()
        self.raised, self._patient_until, self._callback = True, None, None
        self._last = Cancelled(self._signal.reason)
        return self._last

    def _may_cut_callback(self, frame: FrameType) -> bool:
        """After a moment a library's next callback is refused, and one that goes on is cut."""
        callback = safe_points.callback_of(self.own, frame)
        library_had_its_moment = self._is_time(When.SOON)
        if self._callback is None or self._callback.frame is not callback:
            begins = self._callback is not None and frame is callback
            self._callback = _Callback(callback)
            return begins and library_had_its_moment
        return self._callback.has_had_its_moment()

    def _is_time(self, when: When) -> bool:
        if when is not When.SOON:
            return when is When.NOW
        self._patient_until = self._patient_until or time.monotonic() + MOMENT_S
        return time.monotonic() >= self._patient_until

    def _begin_cleanup(self) -> None:
        if (notify := self._on_cleanup) is not None:
            self._on_cleanup = None
            notify()


class _Callback:
    """Times one call that a library makes to own code, from its first line after a stop."""

    def __init__(self, frame: FrameType) -> None:
        self.frame = frame
        self._collections: int | None = _full_collections()
        self._start_timing()

    def has_had_its_moment(self) -> bool:
        # Processor time first, so that a busy machine does not cut short ones.
        busy_s, took_s = time.thread_time() - self._busy_since, time.monotonic() - self._since
        if busy_s <= MOMENT_S and took_s <= _LONG_S:
            return False
        if self._collections in (None, _full_collections()):
            return True
        # In a large process, one garbage collection takes longer than the whole moment.
        self._collections = None
        self._start_timing()
        return False

    def _start_timing(self) -> None:
        self._busy_since, self._since = time.thread_time(), time.monotonic()


def _full_collections() -> int:
    return int(gc.get_stats()[-1]["collections"])


def _is_running(frame: FrameType) -> bool:
    walker: FrameType | None = sys._getframe()
    while walker is not None and walker is not frame:
        walker = walker.f_back
    return walker is frame


def _nothing() -> None:
    pass
