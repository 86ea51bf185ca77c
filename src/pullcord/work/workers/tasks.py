"""Runs a coroutine as a task of its own, and cancels it on a stop."""

import asyncio
import contextvars
import functools
import inspect
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from pullcord.work.cancel import current_signal
from pullcord.work.jobs.job import Ending, Job
from pullcord.work.owned.constructed_tasks import after_finding_tasks
from pullcord.work.owned.generators import release_if_stopped
from pullcord.work.owned.scope import Scope, current_member
from pullcord.work.owned.tasks import OwnedTask
from pullcord.work.workers.scoped import ScopedWorker, end_body
from pullcord.work.workers.steps import StepWatch


class TaskWorker(ScopedWorker):
    """Awaits `body()` on the job's loop, with the context variables of whoever made the worker.

    A stop cancels the task once, as soon as no shield is open, and ends all that the call owns. A
    body that swallows the cancel keeps its value, and one that carries on is abandoned.
    `function`, by default `body`, says which code is the tool's own.

    A coroutine in place of `body` is the rest of work already begun.
    """

    def __init__(
        self,
        body: Callable[[], Awaitable[object]] | Coroutine[Any, Any, object],
        *,
        function: Callable[..., object] | None = None,
    ) -> None:
        self._body = body
        self._function = function
        self._context = contextvars.copy_context()
        self._entered = self._has_left_scope = False

    def start(self, job: Job) -> None:
        assert callable(self._body)
        self.start_in(job, self.open_scope(job, self._function or self._body))

    def start_in(self, job: Job, scope: Scope) -> None:
        self.scope, self._job = scope, job
        self._root = scope.root = root = OwnedTask(scope, job.order.name)
        scope.add(root)
        self._context.run(current_signal.set, job.signal)
        self._context.run(current_member.set, root)
        job.signal.on_notice = scope.processes.track
        self._task = job.loop.create_task(
            self._run(job, root), name=f"pullcord:{job.order.name}", context=self._context
        )
        self._task.add_done_callback(functools.partial(self._on_done, job, root))
        root.attach(self._task)

    def stop(self, deadline: float) -> None:
        if (scope := self.scope) is None or scope.closed:
            return
        scope.stop(deadline)
        if self._task.get_loop().is_closed() and not self._has_left_scope:
            self._end(self._job, self._root, Ending(seen=False))  # It was closed mid-await.

    async def _run(self, job: Job, root: OwnedTask) -> None:
        if job.signal.reason is not None:
            return
        self._entered = True
        try:
            root.coroutine = self._body() if callable(self._body) else self._body
            value = await StepWatch(job).run(root.coroutine)
        except BaseException as error:
            release_if_stopped(root.scope, error)
            if root.cancelled and isinstance(error, asyncio.CancelledError):
                error.__traceback__ = None  # Its frames would hold the job in a cycle.
            # SystemExit and KeyboardInterrupt too: out of a task, they would stop the loop.
            self._end(job, root, Ending(error=error, touched=root.cancelled))
        else:
            self._end(job, root, Ending(value=value, touched=root.cancelled))

    def _on_done(self, job: Job, root: OwnedTask, _: object) -> None:
        if self._entered:
            return
        if inspect.iscoroutine(self._body):
            self._body.close()
            stopped = job.signal.reason is not None
            error = None if stopped else RuntimeError("The event loop is closing.")
            self._end(job, root, Ending(error=error, touched=stopped))
        else:
            self._end(job, root, Ending(entered=False))

    def _end(self, job: Job, root: OwnedTask, ending: Ending) -> None:
        after_finding_tasks(root.scope, job.loop, functools.partial(self._leave, job, root, ending))

    def _leave(self, job: Job, root: OwnedTask, ending: Ending) -> None:
        self._has_left_scope = True
        root.end()
        end_body(job, root.scope, ending)
        vars(self).pop("_job", None)  # It would leave the job to the cycle collector.
