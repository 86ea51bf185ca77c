"""Asyncio tasks that a call starts, on its own loop or on any other."""

import asyncio
import contextlib
import contextvars
import functools
import gc
from collections.abc import Callable
from typing import Any

from pullcord.core.outcomes import WorkKind
from pullcord.work.interrupt.interrupt import MOMENT_S
from pullcord.work.owned import libraries, places, services
from pullcord.work.owned.generators import release_if_stopped
from pullcord.work.owned.origins import (
    Origin,
    holds_own_code,
    member_tasks,
    name_of,
    origin,
    owner,
    reads_next_job,
)
from pullcord.work.owned.owned_thread import running
from pullcord.work.owned.scope import Bystander, Member, Scope, current_member
from pullcord.work.waiting import call_on, running_loop

_Call = Callable[..., Any]


class OwnedTask(Member):
    """A task of the call. A stop cancels it once, on its own loop.

    A second cancel would cut its cleanup, and its parent may send one, as `TaskGroup` does. So
    the parent is cancelled first, and is given a moment to see to its children.
    """

    def __init__(
        self, scope: Scope, name: str, parent: Member | None = None, *, spared: bool = False
    ) -> None:
        super().__init__(scope, WorkKind.TASK, name, spared=spared)
        self.cancelled = False
        self.coroutine: object = None
        self._task: asyncio.Task[Any] | None = None
        self.parent = parent
        self._thread = running.thread
        self.heeds_shield = True
        self._stopping = self._shielded = False

    @property
    def needs_polling(self) -> bool:
        return self is not self.scope.root

    @property
    def cleaning_up(self) -> bool:
        return self.spared or self.cancelled or self._cancelled_by_the_stop()

    def attach(self, task: asyncio.Task[Any]) -> None:
        """Give it its task, which did not exist when it joined its scope."""
        self._task, self.coroutine = task, self.coroutine or task.get_coro()
        member_tasks[task] = self
        if self._stopping:
            self.stop()

    def end(self, _: object = None) -> None:
        if (task := self._task) is not None:
            if self._cancelled_by_the_stop():
                self.scope.touch()
            if task.done():
                _as(self, lambda: _release_frames_of(task, self.scope))
            member_tasks.pop(task, None)
        self._task = self._thread = self.parent = self.coroutine = None
        self.scope.remove(self)

    def is_shielded(self) -> bool:
        self._shielded = self._shielded or (
            self.heeds_shield and has_callback(self._task, "shield.")
        )
        return self._shielded or super().is_shielded()

    def stop(self) -> None:
        self._stopping = True
        if (task := self._task) is None:
            return
        loop = task.get_loop()
        if running_loop() is loop and asyncio.current_task() is task:
            loop.call_soon(self._cancel_in_turn)  # It has just left a shield.
        else:
            # Two hops, so that code that awaits the signal wakes with its reason before the cancel.
            call_on(loop, loop.call_soon, self._cancel_in_turn)

    def has_ended(self) -> bool:
        """True also if its loop has closed, or is paused with nobody of the call's to resume it."""
        if (task := self._task) is None or self is self.scope.root:
            return False
        loop, thread = task.get_loop(), self._thread
        if loop.is_running() or (thread is not None and thread.interrupt.base is not None):
            return False
        if not (loop.is_closed() or task.done()):
            if not self._stopping:
                return False
            self.cancelled = self.cleaning_up or task.cancel()  # For whoever resumes the loop.
        self.end()
        return True

    def where(self) -> str:
        return places.of_coroutine(
            self.coroutine, self.scope, spared=self.spared, cancelled=self.cleaning_up
        )

    def _cancelled_by_the_stop(self) -> bool:
        task = self._task
        if task is None or not self.scope.acting or self is self.scope.root:
            return False
        return task.cancelling() > 0

    def _cancel_in_turn(self) -> None:
        parent = self.parent._task if isinstance(self.parent, OwnedTask) else None
        if (task := self._task) is None:
            return
        if parent is None or parent.done() or parent.get_loop() is not task.get_loop():
            self._cancel()
        else:
            parent.add_done_callback(lambda _: self._cancel(), context=contextvars.Context())
            task.get_loop().call_later(MOMENT_S, self._cancel, context=contextvars.Context())

    def _cancel(self) -> None:
        task = self._task
        if task is None or self.cleaning_up or self.scope.signal.shields:
            return
        self.scope.processes.allow_time()
        self.cancelled = task.cancel()


class _LibraryTask(Bystander):
    """A task that a library starts for itself, such as a keep-alive. A stop leaves it alone.

    The call waits for it unless it is a service at rest, outside own code. But one that
    the call is waiting on, through `asyncio.wait` or `as_completed`, is the call's.
    """

    def __init__(self, source: Origin, task: asyncio.Task[Any]) -> None:
        self._scope, self._source = source.scope, source
        self.task = task
        self._ended = self._may_go_on = False
        member_tasks[task] = None

    def as_member(self) -> Member | None:
        if self.is_busy():
            return _BusyTask(self._scope, self)
        self._may_go_on = not (self.task.done() or self.task.get_loop().is_closed())
        return None

    def on_stop(self) -> None:
        source, task = self._source, self.task
        if source.by_service or not has_callback(task, "_wait.", "as_completed.", "_AsCompleted"):
            return
        member = OwnedTask(
            self._scope, name_of(task.get_coro()), source.parent, spared=source.cleanup
        )
        self._scope.remove_bystander(task)
        if self._scope.add(member):
            member.attach(task)
            if not call_on(task.get_loop(), task.add_done_callback, member.end):
                member.end()

    def let_go(self) -> None:
        if self._may_go_on and not self._source.by_housekeeper:
            self._scope.unseen = services.MAY_GO_ON

    def end(self, task: asyncio.Task[Any]) -> None:
        _release_frames_of(task, self._scope)
        self._ended = True
        self._scope.remove_bystander(task)

    def is_busy(self) -> bool:
        task = self.task
        if self._ended or not task.get_loop().is_running():
            return False
        # Without a future to wait for, it is running or about to, whatever its frames say.
        if (awaited := getattr(task, "_fut_waiter", None)) is None or awaited.done():
            return True
        coroutine = task.get_coro()
        if task.cancelling() > 0 or places.own_frames(coroutine, self._scope):
            return True
        return not services.task_rests(coroutine)


class _BusyTask(Member):
    """Stands in the scope for a library's task while that is busy. A stop only waits for it."""

    def __init__(self, scope: Scope, task: _LibraryTask) -> None:
        super().__init__(scope, WorkKind.TASK, name_of(task.task.get_coro()), spared=True)
        self._library_task = task

    def has_ended(self) -> bool:
        return not self._library_task.is_busy()

    def where(self) -> str:
        coroutine = self._library_task.task.get_coro()
        return places.of_coroutine(coroutine, self.scope, spared=True, cancelled=False)


def wrap_create_task(create_task: _Call) -> _Call:
    def owned_create_task(loop: asyncio.AbstractEventLoop, coro: Any, **options: Any) -> Any:
        if (parent := owner()) is None:
            return create_task(loop, coro, **options)
        if reads_next_job(parent, coro) or (source := origin(parent)) is None:
            return _as(None, lambda: create_task(loop, coro, **options))
        scope = source.scope
        if not (source.by_own_code and not source.by_service) and not holds_own_code(
            scope.own, coro
        ):
            task = create_task(loop, coro, **options)
            if scope.add_bystander(task, started := _LibraryTask(source, task)):
                task.add_done_callback(started.end)
            return task
        member = OwnedTask(scope, name_of(coro), source.parent, spared=source.cleanup)
        member.heeds_shield = not source.passed_through(*libraries.SHIELDS_TOOLS)
        if not scope.add(member):
            return create_task(loop, coro, **options)
        if (context := options.get("context")) is not None:
            with contextlib.suppress(RuntimeError):  # It is the current one, which has an owner.
                context.run(current_member.set, member)
        try:
            task = _as(member, lambda: create_task(loop, coro, **options))
        except BaseException:
            member.end()
            raise
        member.attach(task)
        task.add_done_callback(member.end, context=contextvars.Context())
        return task

    return owned_create_task


def wrap_run_threadsafe(run_coroutine_threadsafe: _Call) -> _Call:
    """Keeps the call open until the other loop has made the task, and tells it if it is cleanup."""

    def owned_run(coro: Any, loop: asyncio.AbstractEventLoop) -> Any:
        if (parent := owner()) is None:
            return run_coroutine_threadsafe(coro, loop)
        if (source := origin(parent)) is None:
            return _as(None, lambda: run_coroutine_threadsafe(coro, loop))
        handover = Member(source.scope, WorkKind.TASK, name_of(coro), spared=source.cleanup)
        source.scope.add(handover)
        leave = functools.partial(source.scope.remove, handover)
        try:
            return _as(handover, lambda: run_coroutine_threadsafe(coro, loop))
        finally:
            if not call_on(loop, leave):
                leave()

    return owned_run


def wrap_closing_cancel(cancel_all_tasks: _Call) -> _Call:
    """`asyncio.run` cancels what is left when it ends, which would cut a stopped task's cleanup."""

    def patient_cancel(loop: asyncio.AbstractEventLoop) -> Any:
        if (parent := owner()) is not None and parent.scope.acting:
            members = [task for task in asyncio.all_tasks(loop) if member_tasks.get(task)]
            if members:
                loop.run_until_complete(asyncio.wait(members, timeout=parent.scope.grace_s))
        return cancel_all_tasks(loop)

    return patient_cancel


def _as(member: Member | None, create: Callable[[], Any]) -> Any:
    """Call `create` so that what it schedules inherits `member` with the context."""
    token = current_member.set(member)
    try:
        return create()
    finally:
        current_member.reset(token)


def _release_frames_of(task: asyncio.Task[Any], scope: Scope) -> None:
    # To ask for its error would take that from the task, or count as having handled it.
    for each in (getattr(task, "_exception", None), *gc.get_referents(task)):
        if isinstance(each, BaseException):
            release_if_stopped(scope, each)


def has_callback(future: object, *functions: str) -> bool:
    """Whether one of asyncio's `functions` is following it. asyncio has no public way to ask."""
    callbacks = getattr(future, "_callbacks", None) or ()
    return any(getattr(each, "__qualname__", "").startswith(functions) for each, _ in callbacks)
