"""Runs a plain function in a thread, and interrupts it on a stop."""

import contextvars
import functools
import inspect
import threading
from collections.abc import Callable, Coroutine
from typing import Any

from msgspec.structs import replace

from pullcord.core.outcomes import StopMode, WorkKind
from pullcord.work.jobs.job import Ending, Job
from pullcord.work.owned.generators import release_frames
from pullcord.work.owned.owned_thread import OwnedThread
from pullcord.work.owned.scope import Scope
from pullcord.work.waiting import call_on
from pullcord.work.workers.scoped import ScopedWorker, end_body
from pullcord.work.workers.tasks import TaskWorker
from pullcord.work.workers.thread_pool import ThreadPool, wait_at_exit

CTRL_C_WAIT_S = 0.5
_FINISHES = 'It has stop="finish", so it runs to its end.'


class ThreadWorker(ScopedWorker):
    """Calls `body()` in a thread, with the context variables of whoever made the worker.

    In `interrupt` mode a stop raises `Cancelled` in the code of `function` (by default `body`),
    and ends all that the call owns. A `patient` worker first waits for the deadline. In `finish`
    mode a stop only sets the signal.

    If `body` returns a coroutine, as a lambda or a decorator may, that goes on as a task.
    """

    def __init__(
        self,
        body: Callable[[], object],
        *,
        mode: StopMode = StopMode.INTERRUPT,
        patient: bool = False,
        function: Callable[..., object] | None = None,
    ) -> None:
        self._body = body
        self._interruptible = mode is not StopMode.FINISH
        self._patient = patient
        self._function = body if function is None else function
        self._context = contextvars.copy_context()
        self._sequel: TaskWorker | None = None
        self._stopped = threading.Event()

    def start(self, job: Job) -> None:
        scope = self.open_scope(job, self._function)
        await_ctrl_c = functools.partial(self._await_ctrl_c, scope)
        root = OwnedThread(scope, WorkKind.THREAD, job.order.name, on_ctrl_c=await_ctrl_c)
        scope.root = root
        scope.add(root)
        if self._interruptible:
            job.signal.on_notice = scope.processes.track
        else:
            wait_at_exit(job)
        job.executor.resource(ThreadPool).run(functools.partial(self._run, job, root))

    def stop(self, deadline: float) -> None:
        if self._sequel is not None:
            self._sequel.stop(deadline)
        elif self._interruptible and self.scope is not None:
            self.scope.stop(deadline, patient=self._patient)
            self._stopped.set()

    def stuck(self) -> Ending:
        stuck = super().stuck()
        return stuck if self._interruptible or self._sequel else replace(stuck, note=_FINISHES)

    def _await_ctrl_c(self, scope: Scope) -> None:
        """A terminal signals the tool's processes too, and they die before the loop has heard it.

        The tool would take that for their end and go on, so it is held for the stop to catch up.
        """
        if self._stopped.wait(CTRL_C_WAIT_S):
            scope.signal.notice()

    def _run(self, job: Job, root: OwnedThread) -> Callable[[], object]:
        threading.current_thread().name = f"pullcord:{job.order.name}"
        ending = self._call(root) if job.signal.reason is None else Ending(entered=False)
        root.release()
        root.scope.remove(root)
        if inspect.iscoroutine(ending.value):
            return functools.partial(self._hand_over, job, root.scope, ending.value)
        return functools.partial(end_body, job, root.scope, ending, stoppable=self._interruptible)

    def _call(self, root: OwnedThread) -> Ending:
        try:
            value = self._context.run(root.run, self._body, interruptible=self._interruptible)
        except BaseException as error:
            release_frames(error)  # Or a generator's blocking cleanup would run on the event loop.
            return Ending(error=error)
        return Ending(value=value)

    def _hand_over(self, job: Job, scope: Scope, coroutine: Coroutine[Any, Any, object]) -> None:
        def begin() -> None:
            # A stop that does not find the sequel has set the signal before its first step.
            sequel = self._context.run(TaskWorker, coroutine)
            sequel.start_in(job, scope)
            self._sequel = sequel

        if not call_on(job.loop, begin):
            coroutine.close()
            end_body(job, scope, Ending(error=RuntimeError("The event loop has closed.")))
