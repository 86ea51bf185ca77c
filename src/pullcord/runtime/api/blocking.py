"""Lets a thread wait for async work, and stops that work if the wait is interrupted."""

import asyncio
import contextvars
import re
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, Generic, TypeVar, cast

from pullcord.core.errors import Cancelled
from pullcord.core.outcomes import StopReason
from pullcord.runtime.control import notebook
from pullcord.runtime.control.turn import Result, Turn, handle_of
from pullcord.runtime.lifecycle.instructions import waiting_threads
from pullcord.runtime.setup.cancel_reason import cancelled_for
from pullcord.work.owned.origins import unowned

_T = TypeVar("_T")

INTERRUPTS_HANDLED = 2
"""The first stops the work, and the second takes its grace away. A third is raised at once."""
SLICE_S = 0.25
"""A signal that another thread took, and any on Windows, is handled only between two waits."""
_A_TIME_LIMIT = re.compile("time_?(out|limit)|deadline", re.IGNORECASE)


def reason_for(error: BaseException) -> StopReason:
    """Why a turn stops, when `error` was raised in the thread that waited for it.

    Task queues raise their time limits from a signal handler, and share no base class for them.
    """
    if isinstance(error, KeyboardInterrupt):
        return StopReason.USER
    if isinstance(error, Cancelled):
        return StopReason.PARENT
    if any(_A_TIME_LIMIT.search(kind.__name__) for kind in type(error).__mro__):
        return StopReason.DEADLINE
    return StopReason.SHUTDOWN


class BlockingCall(Generic[_T]):
    """Runs `work()` as a task on `loop`, for a thread that waits for it.

    It owns that task, which has the thread's context variables and can have the thread call a
    plain `instructions` function. An exception that interrupts the wait stops `turn`, or with no
    turn cancels the task. It is raised once the task has ended, with the turn's receipt as a note
    and the turn's result as its `result`.
    """

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        work: Callable[[], Awaitable[_T]],
        *,
        starts_turn: bool = False,
    ) -> None:
        self.turn: Turn[Any] | None = None
        """The turn that `work` waits for. `work` may set this."""
        self.task: asyncio.Task[_T] | None = None
        self.on_wake: Callable[[], object] | None = None
        """Called on the loop when the waiting thread is needed."""
        self._loop, self._work, self._starts_turn = loop, work, starts_turn
        self._done, self._woken = False, threading.Event()
        self._errands: deque[tuple[Callable[[], object], Future[object]]] = deque()
        self._interrupts: list[BaseException] = []
        with unowned():  # The task is no part of a tool call that this thread may be running.
            self._context = contextvars.copy_context()

    def wait(self, block: Callable[[], object] | None = None) -> _T:
        """Start the task, and give what it gave. `block` waits, if the loop needs this thread."""
        try:
            self._call_soon(self._start)
            self._block(block)
        except BaseException as error:
            self._outlast(error, block)
        return self._outcome()

    def interrupt(self, error: BaseException) -> None:
        """Stop the work because of `error`, from any thread or a signal handler."""
        self._note(error)
        self._call_soon(self._stop)

    def _note(self, error: BaseException) -> None:
        if len(self._interrupts) >= INTERRUPTS_HANDLED:
            raise error
        self._interrupts.append(error)

    def _call_soon(self, callback: Callable[[], None]) -> None:
        # Even on the loop's thread, since a signal handler may have run inside its `select`.
        self._loop.call_soon_threadsafe(callback, context=contextvars.Context())

    def _block(self, block: Callable[[], object] | None) -> None:
        while not self._done:
            block() if block else self._woken.wait(SLICE_S)
            self._woken.clear()
            while self._errands and not self._interrupts:
                self._run_errand(*self._errands.popleft())

    def _run_errand(self, function: Callable[[], object], future: Future[object]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except Exception as error:  # Anything else is an interrupt, which cancels the task.
                future.set_exception(error)

    def _outlast(self, error: BaseException, block: Callable[[], object] | None) -> None:
        self._note(error)
        try:  # Waking the loop lets other threads run, so the next interrupt can come that soon.
            self._call_soon(self._stop)
            self._block(block)
        except BaseException as another:
            self._outlast(another, block)

    def _outcome(self) -> _T:
        task = self.task
        if not self._interrupts:
            assert task is not None
            return task.result()
        error, value = self._interrupts[0], None
        if task is not None and task.done() and not task.cancelled():
            if failure := task.exception():
                error.add_note(f"The stop could not be confirmed: {failure}")
            else:
                value = task.result()
        if self._starts_turn and isinstance(value, Turn):  # It started just too soon to cancel.
            waiting = BlockingCall(self._loop, value.result)
            waiting.turn, waiting._interrupts = value, self._interrupts[:-1]
            waiting._outlast(self._interrupts[-1], None)
            return cast(_T, waiting._outcome())
        result = value if isinstance(value, Result) else None
        if result is not None or isinstance(error, KeyboardInterrupt):
            vars(error).setdefault("result", result)
        if result is not None and result.receipt is not None:
            error.add_note(str(result.receipt))
        raise error

    # The rest runs on the loop.

    def _start(self) -> None:
        async def run() -> _T:
            return await self._work()

        if self.task is None and not self._done:
            self.task = self._loop.create_task(run(), context=self._context)
            self.task.add_done_callback(self._finish)
            waiting_threads[self.task] = self._submit

    def _stop(self) -> None:
        reason = reason_for(self._interrupts[0])
        if self._done:
            return
        if self.turn is not None:
            self._start()
            notebook.mark_shown(self.turn.id)
            handle_of(self.turn).signal(reason, grace=len(self._interrupts) == 1)
        elif self.task is None:
            self._finish()
        else:
            self._context.run(cancelled_for.set, reason)
            self.task.cancel()

    def _finish(self, *_: object) -> None:
        waiting_threads.pop(self.task, None)
        self._done = True
        self._wake()

    def _submit(self, function: Callable[[], object]) -> Future[object]:
        self._errands.append((function, future := Future[object]()))
        self._wake()
        return future

    def _wake(self) -> None:
        self._woken.set()
        if self.on_wake is not None:
            self.on_wake()
