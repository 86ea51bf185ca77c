"""Makes a `with` block of the application's own a job, in the task or thread that it runs in."""

import asyncio
import concurrent.futures
import contextlib
import gc
import inspect
from collections.abc import Callable, Iterator
from contextvars import Context, ContextVar
from types import FrameType
from typing import TypeVar

from pullcord.core.errors import Cancelled
from pullcord.core.outcomes import StopReason, WorkKind
from pullcord.work.cancel import CancelSignal, current_signal
from pullcord.work.interrupt.own_code import OwnCode, is_pullcords
from pullcord.work.jobs.job import Ending, Job
from pullcord.work.owned.constructed_tasks import find_constructed_tasks
from pullcord.work.owned.generators import release_if_stopped
from pullcord.work.owned.origins import member_tasks
from pullcord.work.owned.owned_thread import OwnedThread
from pullcord.work.owned.scope import Scope, current_member
from pullcord.work.owned.tasks import OwnedTask
from pullcord.work.waiting import running_loop
from pullcord.work.workers.scoped import ScopedWorker, end_body

_T = TypeVar("_T")
_CANCELS = Cancelled, asyncio.CancelledError, concurrent.futures.CancelledError


class BlockWorker(ScopedWorker):
    """Owns the scope of a block that its caller runs, once the job has started.

    A stop cancels the block's task once, or interrupts its thread, and ends all that it owns.
    `frame` is the caller's. `on_start` is called on the job's loop.
    """

    def __init__(self, frame: FrameType, on_start: Callable[[], object]) -> None:
        self._frame: FrameType | None = _frame_of_block(frame)
        self._own, self._on_start = OwnCode.of_frame(self._frame), on_start
        self._name = self._frame.f_code.co_name
        self.job: Job | None = None

    def start(self, job: Job) -> None:
        self.open_scope_for(job, self._own)
        self.job = job
        self._on_start()

    def stop(self, deadline: float) -> None:
        if (scope := self.scope) is not None and not scope.closed:
            scope.stop(deadline)

    def forestall(self, reason: StopReason) -> None:
        """The job will never start. A block cannot be skipped, so it begins already stopped."""
        self.scope = Scope(CancelSignal(), self._own, 0, reach=True)
        self.scope.signal.set(reason)

    @contextlib.contextmanager
    def in_this_thread(self) -> Iterator[None]:
        scope, frame = self._take()
        scope.root = root = OwnedThread(scope, WorkKind.THREAD, self._name)
        try:
            with root.as_block(frame):
                scope.add(root)
                if self.job is None:
                    scope.stop(0)
                yield
        finally:
            scope.remove(root)

    @contextlib.contextmanager
    def in_this_task(self) -> Iterator[None]:
        """On leaving, the task counts only the cancels that others sent it."""
        (scope, _), task = self._take(), asyncio.current_task()
        assert task is not None
        scope.root = root = _BlocksTask(scope, self._name, task)
        outer = {task: member_tasks[task]} if task in member_tasks else {}
        try:
            with set_for_block(current_member, root), set_for_block(current_signal, scope.signal):
                root.attach(task)
                scope.add(root)
                if self.job is None:
                    root.cancelled = task.cancel()
                    scope.stop(0)
                yield
        finally:
            find_constructed_tasks(scope, task.get_loop())
            _release_closer(scope)
            root.end()
            member_tasks.update(outer)
            if root.cancelled:
                scope.touch()
                task.uncancel()

    def was_stopped_by(self, error: BaseException | None) -> bool:
        """Whether a stop has come, and this is its cancel or an error that wraps that."""
        if error is None or self.scope is None or self.scope.signal.reason is None:
            return False
        if isinstance(error, BaseExceptionGroup):
            return all(map(self.was_stopped_by, error.exceptions))
        return isinstance(error, _CANCELS) or isinstance(error.__cause__, _CANCELS)

    def release(self, error: BaseException | None) -> None:
        """Close what only this error keeps open, if a stop has come. For the block's last step."""
        if error is not None and self.scope is not None:
            release_if_stopped(self.scope, error)

    def end(self, ending: Ending) -> None:
        """The block has been left, or will never be entered."""
        if (scope := self.scope) is None:
            return
        if self.job is None:
            scope.wind_up(lambda: None)
        else:
            end_body(self.job, scope, ending)

    def _take(self) -> tuple[Scope, FrameType]:
        frame, self._frame = self._frame, None
        assert self.scope is not None and frame is not None
        return self.scope, frame


class _BlocksTask(OwnedTask):
    """The application's task while it is in a block. Its owner may be cancelling it already."""

    def __init__(self, scope: Scope, name: str, task: asyncio.Task[object]) -> None:
        super().__init__(scope, name)
        self._cancelling, self._earlier = task.cancelling, task.cancelling()

    @property
    def cleaning_up(self) -> bool:
        return self.cancelled or self._cancelling() > self._earlier


@contextlib.contextmanager
def set_for_block(variable: ContextVar[_T | None], value: _T) -> Iterator[None]:
    """Set a context variable until the block ends, also if another task closes its generator."""
    outer, token = variable.get(None), variable.set(value)
    try:
        yield
    finally:
        variable.set(outer)
        # The generator's reader still has the value. Python 3.11 shows its context in no other way.
        [entered_in] = (each for each in gc.get_referents(token) if isinstance(each, Context))
        if entered_in.get(variable) is value:
            with contextlib.suppress(RuntimeError):  # Another thread is running in it.
                entered_in.run(variable.set, outer)


def _release_closer(scope: Scope) -> None:
    """A task that closes the block's generator waits for the block's end, so it is no member."""
    if running_loop() is None or (task := asyncio.current_task()) is None:
        return
    scope.remove_bystander(task)
    if (member := member_tasks.get(task)) is not None and member is not scope.root:
        scope.remove(member, replaced=True)


def _frame_of_block(frame: FrameType) -> FrameType:
    """The frame with the `with` statement, also beyond an `ExitStack` or a `contextmanager`."""

    def is_contextlib(each: FrameType) -> bool:
        return each.f_globals.get("__name__") == "contextlib"

    while (caller := frame.f_back) is not None:
        yields = frame.f_code.co_flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR)
        passes_on = is_contextlib(frame) or (yields and is_contextlib(caller))
        if not (passes_on or is_pullcords(frame.f_code.co_filename)):
            break
        frame = caller
    return frame
