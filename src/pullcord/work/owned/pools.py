"""Items that a call gives to a pool. The item is the call's; the pool and its workers are not."""

import asyncio
import functools
import inspect
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import BrokenExecutor, CancelledError, Future
from typing import Any
from weakref import WeakKeyDictionary

from pullcord.core.errors import Cancelled
from pullcord.core.outcomes import WorkKind
from pullcord.work.clock import chores, deadlines
from pullcord.work.interrupt.interrupt import MOMENT_S
from pullcord.work.owned.origins import (
    Origin,
    current_origin,
    holds_own_code,
    name_of,
    origin,
    owner,
    reads_next_job,
    unowned,
)
from pullcord.work.owned.owned_thread import OwnedThread, running
from pullcord.work.owned.remote_items import Batch, RemoteItems
from pullcord.work.owned.scope import Member, Scope
from pullcord.work.owned.tasks import has_callback

_Call = Callable[..., Any]

_items: WeakKeyDictionary[Future[Any], Scope] = WeakKeyDictionary()


class _ThreadItem:
    """A function for a pool's thread. Each run of it is a member, and none begins after a stop."""

    def __init__(
        self,
        source: Origin,
        function: _Call,
        runner: _Call | None = None,
        *,
        queued: Member | None = None,
    ) -> None:
        self._scope = source.scope
        self._name = name_of(function)
        self._function = runner or function
        self._queued, self._source = queued, source
        self._spared = _is_spared(source, function)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        scope, queued = self._scope, self._queued
        spared = self._spared if queued is None else queued.spared
        member = OwnedThread(scope, WorkKind.POOL_ITEM, self._name, spared=spared)
        member.parent = queued or self._source.parent
        if (library := scope.bystander(self._source.parent)) is not None:
            member.interrupt.watch_for_own_code(library.count)  # Such as a scheduler's job.
        admitted = scope.add(member)
        if queued is not None:
            scope.remove(queued, replaced=True)
        try:
            if member.interrupt.pending or (not admitted and scope.acting):
                scope.touch()
                raise CancelledError
            body = functools.partial(self._function, *args, **kwargs)
            return member.run(body) if admitted else body()
        except BaseException as error:
            # A pool's worker may not survive a BaseException, and others may hold the future.
            if member.was_stopped_by(error):
                raise CancelledError from None
            raise
        finally:
            member.release()
            scope.remove(member)


class _Submitted(Member):
    """An item that has a future, and may still be in its pool's queue. A stop cancels it there."""

    def __init__(self, source: Origin, function: _Call) -> None:
        spared = _is_spared(source, function)
        super().__init__(source.scope, WorkKind.POOL_ITEM, name_of(function), spared=spared)
        self.parent = source.parent
        self._future: Future[Any] | None = None
        self._stopping = False
        self.awaits_a_new_worker = False
        """Then it stays in the queue, so that the worker's initializer is seen to end."""

    def submit(self, submit: Callable[[], Future[Any]]) -> Future[Any]:
        try:
            future = self._future = submit()
        except BaseException:
            self.scope.remove(self)
            raise
        _items[future] = self.scope
        future.add_done_callback(self.end)
        if self._stopping:
            self.stop()
        return future

    def end(self, _: object) -> None:
        self._future = self.parent = None
        self.scope.remove(self)

    def is_shielded(self) -> bool:
        # `run_in_executor` ties its own future to this one with a closure.
        callbacks = getattr(self._future, "_done_callbacks", ())
        cells = [cell for each in callbacks for cell in getattr(each, "__closure__", None) or ()]
        tied = (cell.cell_contents for cell in cells)
        shielded = any(isinstance(f, asyncio.Future) and has_callback(f, "shield.") for f in tied)
        return shielded or super().is_shielded()

    def stop(self) -> None:
        self._stopping = True
        if (future := self._future) is not None and not future.running() and not future.done():
            self.scope.touch()
            if not self.awaits_a_new_worker:
                _cancel(future)


def wrap_thread_submit(submit: _Call) -> _Call:
    def owned_submit(pool: Any, function: _Call, /, *args: Any, **kwargs: Any) -> Any:
        source = current_origin()
        if source is not None and reads_next_job(source.parent, function):
            with unowned():
                return submit(pool, function, *args, **kwargs)
        if source is None or not source.scope.add(queued := _Submitted(source, function)):
            return submit(pool, function, *args, **kwargs)
        item: _Call = _ThreadItem(source, function, queued=queued)
        if type(pool).__name__ == "InterpreterPoolExecutor":
            item = function  # It is out of reach in its interpreter, and can only be waited for.

        def hand_over() -> Any:
            workers = len(pool._threads)
            future = submit(pool, item, *args, **kwargs)
            queued.awaits_a_new_worker = len(pool._threads) > workers
            return future

        return queued.submit(hand_over)

    return owned_submit


def wrap_process_submit(install: Callable[[], None], submit: _Call) -> _Call:
    """`install` puts the wrappers in place in a worker."""

    def owned_submit(pool: Any, function: _Call, /, *args: Any, **kwargs: Any) -> Any:
        if (source := current_origin()) is None:
            return submit(pool, function, *args, **kwargs)
        remote = RemoteItems(source, function, spared=_is_spared(source, function))
        if not source.scope.add(remote):
            return submit(pool, function, *args, **kwargs)
        workers = pool._processes  # The pool drops this when it is shut down.
        try:
            with unowned():  # The pool may start its workers now.
                future = submit(pool, remote.item(function, install), *args, **kwargs)
        except BaseException:
            source.scope.remove(remote)
            raise
        _items[future] = source.scope
        if hasattr(pool, "_flags"):
            manager = pool._executor_manager_thread
            is_over = functools.partial(_has_left_loky, future, pool._flags, manager)
        else:
            is_over = functools.partial(_has_left_its_worker, future, pool, workers)
        remote.follow(is_over, cancel=functools.partial(_cancel, future))
        future.add_done_callback(remote.look)
        return future

    return owned_submit


def wrap_pool_method(install: Callable[[], None], method: _Call) -> _Call:
    """For the methods of `multiprocessing.Pool` and `ThreadPool` that hand work over."""
    signature = inspect.signature(method)

    def owned_method(pool: Any, *args: Any, **kwargs: Any) -> Any:
        if (source := current_origin()) is None:
            return method(pool, *args, **kwargs)
        given = signature.bind(pool, *args, **kwargs).arguments
        scope, spared = source.scope, _is_spared(source, given["func"])
        runs = "mapper" if "mapper" in given else "func"  # A mapper takes a whole chunk at once.
        if _uses_threads(pool):
            batch = Batch(source, given["func"], spared=spared)
            given[runs] = _ThreadItem(source, given["func"], given[runs])
        else:
            batch = remote = RemoteItems(source, given["func"], spared=spared)
            given[runs] = remote.item(given[runs], install)
        if not scope.add(batch):
            return method(pool, *args, **kwargs)
        for name in given.keys() & {"callback", "error_callback"}:
            given[name] = given[name] and _Callback(source, given[name])
        if method.__name__.startswith("imap") and not spared:
            given["iterable"] = _until_stopped(given["iterable"], scope)  # It may be endless.
        try:
            result = method(given.pop("self"), **given)
        except BaseException:
            scope.remove(batch)
            raise
        # With a chunk size, `imap` returns a generator over the pool's own iterator.
        job = (
            inspect.getgeneratorlocals(result)[".0"] if inspect.isgenerator(result) else result
        )._job
        batch.follow(lambda: _is_over(pool, job))
        return result

    return owned_method


def wrap_run_in_thread(run: _Call) -> _Call:
    """For a coroutine function that hands its second argument to a thread, and awaits it."""

    def owned_run(subject: object, func: _Call, /, *args: Any, **kwargs: Any) -> Any:
        function = func if (source := current_origin()) is None else _ThreadItem(source, func)
        return run(subject, function, *args, **kwargs)

    return owned_run


def wrap_add_done_callback(add_done_callback: _Call) -> _Call:
    def owned_add(future: Future[Any], fn: _Call) -> Any:
        parent = owner()
        if parent is None or not holds_own_code(parent.scope.own, fn, 1):
            return add_done_callback(future, fn)
        if (source := origin(parent)) is None:
            return add_done_callback(future, fn)
        callback = _Callback(source, fn)
        if _items.get(future) is source.scope:  # It is sure to be called, so it can be waited for.
            source.scope.add(callback.due)
        return add_done_callback(future, callback)

    return owned_add


class _Callback:
    """What a pool calls when an item is done. It always begins, and has a moment to finish."""

    def __init__(self, source: Origin, function: _Call) -> None:
        self.due = Member(source.scope, WorkKind.POOL_ITEM, name_of(function))
        self._source = source
        self._function = function

    def __call__(self, result: object) -> None:
        scope = self._source.scope
        member = _PatientThread(scope, self.due.kind, self.due.name, spared=self._source.cleanup)
        admitted = running.thread is None and scope.add(member)
        try:
            body = functools.partial(self._function, result)
            member.run(body) if admitted else body()
        except Cancelled:
            if not admitted:
                raise
        finally:
            member.release()
            scope.remove(self.due, replaced=True)
            scope.remove(member, replaced=not member.interrupt.raised)


class _PatientThread(OwnedThread):
    """A thread that a stop interrupts only after a moment."""

    def arm(self) -> None:
        deadlines().call_later(MOMENT_S, self._arm_and_stop)

    def _arm_and_stop(self) -> None:
        self.interrupt.arm()
        self.stop()


def _cancel(future: Future[Any]) -> None:
    """Cancelling runs its callbacks, and another's must not hold up the thread that is stopping."""
    callbacks = getattr(future, "_done_callbacks", ())
    modules = [getattr(each, "__globals__", {}).get("__name__", "") for each in callbacks]
    if all(module.startswith(("pullcord.", "asyncio.")) for module in modules):
        future.cancel()
    else:
        chores().call_later(0, future.cancel)


def _is_spared(source: Origin, function: _Call) -> bool:
    # A library's task may be looking a name up, say, for every request of a shared session.
    return source.cleanup or (source.by_service and not holds_own_code(source.scope.own, function))


def _uses_threads(pool: object) -> bool:
    return any(kind.__name__ == "ThreadPool" for kind in type(pool).__mro__)


def _has_left_its_worker(future: Future[Any], pool: object, workers: dict[int, Any]) -> bool:
    """A broken pool fails all its futures first. Then it sends TERM, which a worker may survive."""
    if not future.done():
        return False
    if future.cancelled() or not getattr(pool, "_broken", False):
        return True
    was_failed = isinstance(future.exception(), BrokenExecutor)
    return not (was_failed and any(each.is_alive() for each in workers.copy().values()))


def _has_left_loky(future: Future[Any], flags: Any, manager: threading.Thread | None) -> bool:
    """loky's manager also fails the futures first. It ends when it has killed the workers."""
    if not future.done():
        return False
    if future.cancelled() or future.exception() is None or manager is None:
        return True
    return not ((flags.broken or flags.kill_workers) and manager.is_alive())


def _is_over(pool: Any, job: int) -> bool:
    """Whether a pool has finished a batch, or has been terminated. It has no public way to ask."""
    if job not in pool._cache:
        return True
    terminated = pool._state == "TERMINATE" and not pool._worker_handler.is_alive()
    return terminated and (_uses_threads(pool) or not any(each.is_alive() for each in pool._pool))


def _until_stopped(items: Iterable[Any], scope: Scope) -> Iterable[Any]:
    for item in items:
        yield item
        if scope.acting:
            raise CancelledError  # Not the end of the items, which would pass for the whole.
