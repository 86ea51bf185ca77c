"""Timers that do not depend on an event loop, which may be blocked or gone when they are due."""

import heapq
import itertools
import logging
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from pullcord.work.per_process import per_process

logger = logging.getLogger("pullcord")

_IDLE_S = 1.0
_MIN_COMPACT_SIZE = 64


class Timer:
    """A scheduled callback. Any thread may cancel it; a stop does so only through its owner."""

    __slots__ = ("callback",)

    def __init__(self, callback: Callable[[], object]) -> None:
        self.callback: Callable[[], object] | None = callback

    def cancel(self) -> None:
        """Drop the callback. One that is already due may still run."""
        self.callback = None


class Clock:
    """One thread that runs callbacks in order of time. Every method is for any thread.

    The thread exists only while there are callbacks, or somebody holds it.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._heap: list[tuple[float, int, Timer]] = []
        self._order = itertools.count()
        self._compact_at = _MIN_COMPACT_SIZE
        self._ticking = False
        self._holds = 0

    def hold(self) -> None:
        """Start the thread and keep it until `release`, as none may start when it is needed."""
        with self._lock:
            self._holds += 1
            if not self._ticking:
                self._start()

    def release(self) -> None:
        with self._lock:
            self._holds -= 1

    def call_at(self, when: float, callback: Callable[[], object]) -> Timer:
        """Run `callback` at `when` (`time.monotonic`). From any thread."""
        timer = Timer(callback)
        with self._lock:
            if len(self._heap) >= self._compact_at:
                self._heap = sorted(entry for entry in self._heap if entry[2].callback)
                self._compact_at = max(_MIN_COMPACT_SIZE, 2 * len(self._heap))
            heapq.heappush(self._heap, (when, next(self._order), timer))
            if not self._ticking:
                self._start()
            elif self._heap[0][2] is timer:
                self._changed.notify()
        return timer

    def call_later(self, delay_s: float, callback: Callable[[], object]) -> Timer:
        return self.call_at(time.monotonic() + delay_s, callback)

    def call_if_running(self, callback: Callable[[], object]) -> bool:
        """Run `callback` next. False if the clock has no thread, so that it might never run."""
        with self._lock:
            if self._ticking:
                self.call_later(0, callback)
            return self._ticking

    def _start(self) -> None:
        try:
            threading.Thread(target=self._run, name=f"pullcord-{self._name}", daemon=True).start()
        except RuntimeError as error:  # The next timer tries again.
            logger.error("Pullcord's %s are late, as no thread can start: %s", self._name, error)
        else:
            self._ticking = True

    def _run(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._lock:
            while not self._heap or (wait_s := self._first_wait_s()) > 0:
                if self._heap:
                    self._changed.wait(min(wait_s, _IDLE_S))
                elif not self._changed.wait(_IDLE_S) and not self._heap and not self._holds:
                    self._ticking = False
                    return False
            callback = heapq.heappop(self._heap)[2].callback
        try:
            if callback is not None:
                callback()
        except Exception:
            logger.exception("One of Pullcord's %s failed.", self._name)
        return True

    def _first_wait_s(self) -> float:
        when, _, timer = self._heap[0]
        return when - time.monotonic() if timer.callback else 0


class _Clocks(NamedTuple):
    deadlines: Clock
    sweeps: Clock
    chores: Clock


@per_process
def all_clocks() -> _Clocks:
    return _Clocks(*map(Clock, _Clocks._fields))


def deadlines() -> Clock:
    """For callbacks that return at once."""
    return all_clocks().deadlines


def sweeps() -> Clock:
    """For callbacks that read and signal processes, and so could make a deadline late."""
    return all_clocks().sweeps


def chores() -> Clock:
    """For callbacks that may block for long, when no thread of their own can start."""
    return all_clocks().chores
