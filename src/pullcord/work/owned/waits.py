"""Sleeps, and waits on conditions, queues and file descriptors, that end on a stop."""

import _thread
import asyncio
import contextlib
import queue
import sys
from collections.abc import Callable
from typing import Any

from pullcord.core.errors import Cancelled
from pullcord.work.owned import conditions, libraries
from pullcord.work.owned.owned_thread import OwnedThread, running
from pullcord.work.owned.scope import MAX_LISTED
from pullcord.work.waiting import running_loop

_Call = Callable[..., Any]


def wrap_sleep(sleep: _Call) -> _Call:
    def waking_sleep(seconds: Any) -> Any:
        if (thread := running.thread) is None or seconds is None or not _would_block(seconds):
            return sleep(seconds)
        alarm = _Alarm(thread)
        thread.wait(alarm.wait, seconds, alarm.ring, sleep=True)
        return None

    return waking_sleep


def wrap_condition_wait(wait: _Call) -> _Call:
    """Events, queues, semaphores, barriers and futures all wait here."""

    def waking_wait(condition: Any, timeout: float | None = None) -> Any:
        if (thread := running.thread) is None or not _would_block(timeout):
            return wait(condition, timeout)
        if not condition._is_owned():
            raise RuntimeError("cannot wait on un-acquired lock")
        conditions.note_wait(condition, thread)
        try:
            return _wait_on(condition, timeout, thread)
        except Cancelled:
            if len(thread.scope.cut_waits) < MAX_LISTED:
                thread.scope.cut_waits.append(condition)
            if libraries.recover_from_cut_wait():
                return False
            raise

    return waking_wait


def wrap_get(get: _Call) -> _Call:
    """For the queues that wait in C."""

    def waking_get(source: object, block: bool = True, timeout: float | None = None) -> Any:
        if (thread := running.thread) is None or not block or not _would_block(timeout):
            return get(source, block, timeout)
        taken: list[object] = []

        def take(seconds: float) -> bool:
            # Nothing beneath may raise, or a lock or half a message could be left behind.
            running.thread = None
            try:
                with contextlib.suppress(queue.Empty):
                    taken.append(get(source, True, seconds))
            finally:
                running.thread = thread
            return bool(taken)

        if not thread.wait(take, timeout, for_input=True):
            raise queue.Empty
        return taken[0]

    return waking_get


def wrap_selector(select: _Call) -> _Call:
    def waking_select(selector: object, timeout: float | None = None) -> Any:
        if (thread := running.thread) is None or not _would_block(timeout):
            return select(selector, timeout)
        # An event loop is stopped through its tasks, so that their cleanup runs.
        if (loop := running_loop()) is not None and asyncio.all_tasks(loop):
            thread.note_wait(begins=True)
            try:
                return select(selector, timeout)
            finally:
                thread.note_wait(begins=False)
        return _in_slices(thread, lambda seconds: select(selector, seconds), timeout)

    return waking_select


def wrap_select(select: _Call) -> _Call:
    def waking_select(readers: Any, writers: Any, failed: Any, timeout: Any = None) -> Any:
        if (thread := running.thread) is None or not _would_block(timeout) or running_loop():
            return select(readers, writers, failed, timeout)
        lists = list(readers), list(writers), list(failed)
        return _in_slices(thread, lambda seconds: select(*lists, seconds), timeout, any)

    return waking_select


def wrap_httpcore_lock(enter: _Call) -> _Call:
    """Requests that share an HTTP/2 connection wait here while one of them reads for all."""

    def waking_enter(lock: Any) -> Any:
        if (thread := running.thread) is None:
            return enter(lock)
        if sys._getframe(1).f_code.co_name != "_receive_events":
            return enter(lock)
        thread.wait(lambda seconds: lock._lock.acquire(timeout=seconds), None)
        return lock

    return waking_enter


class _Alarm:
    """Ends one thread's wait. A condition's `notify` can take it for the lock of a waiter."""

    def __init__(self, thread: OwnedThread) -> None:
        self.notified = False
        self._thread = thread
        self._lock = _thread.allocate_lock()
        self._lock.acquire()

    def wait(self, seconds: float) -> bool:
        self._lock.acquire(timeout=seconds)
        return self.notified

    def ring(self) -> None:
        with contextlib.suppress(RuntimeError):  # It has been rung already.
            self._lock.release()

    def release(self) -> None:
        self._thread.rests = False  # It has work from now on, though it has yet to wake.
        self.notified = True
        self.ring()


def _wait_on(condition: Any, timeout_s: float | None, thread: OwnedThread) -> bool:
    """`Condition.wait` has no public way to wake one chosen waiter, so this takes its steps."""
    alarm = _Alarm(thread)
    condition._waiters.append(alarm)
    held = condition._release_save()
    stop = None
    try:
        thread.wait(alarm.wait, timeout_s, alarm.ring)
    except Cancelled as cancelled:
        stop = cancelled
    finally:
        condition._acquire_restore(held)
        if not alarm.notified:
            condition._waiters.remove(alarm)
    # A notification that it got in the same instant is not dropped, or another waiter would
    # sleep through it. The interrupt then comes again at the next safe point.
    if stop is not None and not alarm.notified:
        raise stop
    return alarm.notified


def _in_slices(
    thread: OwnedThread,
    select: Callable[[float], Any],
    timeout_s: float | None,
    is_ready: Callable[[Any], bool] = bool,
) -> Any:
    ready = None

    def look(seconds: float) -> bool:
        nonlocal ready
        ready = select(seconds)
        return is_ready(ready)

    thread.wait(look, timeout_s, for_input=True)
    return ready


def _would_block(timeout: object) -> bool:
    """False also for a bad value, so that the original can refuse it in its own words."""
    return timeout is None or (isinstance(timeout, int | float) and 0 < timeout < 1e9)
