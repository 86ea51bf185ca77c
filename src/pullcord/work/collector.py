"""Postpones Python's full garbage collections while a crowd of turns is being started or stopped.

A full collection reads every live object and holds up every thread. Python makes one each time the
live objects have grown by a quarter, so a crowd of 10,000 turns causes twenty, and they free
nothing. Collections of young objects go on as usual.
"""

import gc
import os
import threading
import time

from pullcord.work.clock import deadlines

CROWD = 256
"""Fewer waiting tasks than this change nothing."""
TASKS_PER_COLLECTION = 16
"""Python's third threshold counts collections of the middle generation. About 20 starts cause one.

So the postponement just covers the crowd, and one that never ends still has its full collections.
"""
LINGER_S = 1.0
"""The last tasks to leave a queue still have their work to do."""


class _Postponement:
    """Owns the collector's third threshold while that is raised. It is for any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._usual = 0
        self._raised: int | None = None
        self._ends_at = 0.0

    def extend(self, threshold: int) -> None:
        with self._lock:
            if self._raised is None:
                deadlines().call_later(LINGER_S, self._end_if_due)
            young, middle, current = gc.get_threshold()
            if current != self._raised:  # The application has chosen it.
                self._usual = current
            self._raised, self._ends_at = max(current, threshold), time.monotonic() + LINGER_S
            gc.set_threshold(young, middle, self._raised)

    def end_in_child(self) -> None:
        """A forked child has neither the crowd nor the timer."""
        self._lock = threading.Lock()
        self._end()

    def _end_if_due(self) -> None:
        with self._lock:
            if time.monotonic() < self._ends_at:
                deadlines().call_at(self._ends_at, self._end_if_due)
            else:
                self._end()

    def _end(self) -> None:
        young, middle, current = gc.get_threshold()
        if current == self._raised:
            gc.set_threshold(young, middle, self._usual)
        self._raised = None


_postponement = _Postponement()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_postponement.end_in_child)


def note_waiting(tasks: int) -> None:
    """Say how many tasks are queued. A crowd postpones full collections until it has gone."""
    if tasks >= CROWD:
        _postponement.extend(tasks // TASKS_PER_COLLECTION)
