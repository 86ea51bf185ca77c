"""Objects of which each process has one."""

import functools
import os
from collections.abc import Callable
from typing import TypeVar

_T = TypeVar("_T")


def per_process(make: Callable[[], _T]) -> Callable[[], _T]:
    """Like `functools.cache`, but a forked child, which inherits no threads, makes its own.

    Threads that come at once all get the same object. Each may call `make`, so that must not
    start anything.
    """
    made: dict[int, _T] = {}

    @functools.wraps(make)
    def get() -> _T:
        pid = os.getpid()
        return made[pid] if pid in made else made.setdefault(pid, make())

    return get
