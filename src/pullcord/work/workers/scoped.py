"""What the workers that run in this process share: a scope, and an ending that waits for it."""

import functools
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from msgspec.structs import replace

from pullcord.core.outcomes import MemberInfo, ProcessInfo, StopReason, WorkKind
from pullcord.work import reserves
from pullcord.work.forks import ForkLock
from pullcord.work.interrupt.own_code import OwnCode
from pullcord.work.jobs.job import Ending, Job, Worker
from pullcord.work.owned.scope import Member, Scope


@functools.cache
def install_wrappers() -> None:
    """Put the wrappers of `work.owned` in place, unless this process has them."""
    with ForkLock():  # A child would wait for ever for the import, or get half of the wrappers.
        from pullcord.work.owned.points import install

        install()


class ScopedWorker(Worker):
    """A worker whose job has not ended until all that its body started has.

    It owns the call's scope. If the body ends by itself and leaves something running, the job
    ends all the same, and a `Leftover` takes the scope over.
    """

    scope: Scope | None = None

    def processes(self) -> tuple[ProcessInfo, ...]:
        return self.scope.processes.live() if self.scope else ()

    def members(self) -> tuple[MemberInfo, ...]:
        return self.scope.members() if self.scope else ()

    def stuck(self) -> Ending:
        if (scope := self.scope) is None:
            return Ending()
        return Ending(
            processes=scope.processes.last_seen_or_ended(),
            members=(*scope.members(stuck=True), *_unseen(scope)),
            note=scope.where(),
        )

    def open_scope(self, job: Job, function: Callable[..., Any]) -> Scope:
        return self.open_scope_for(job, OwnCode(function))

    def open_scope_for(self, job: Job, own: OwnCode) -> Scope:
        if job.executor.reach:
            install_wrappers()
        self.scope = Scope(job.signal, own, job.order.grace_s, reach=job.executor.reach)
        job.signal.on_unshield = self.scope.act
        return self.scope


class Leftover(ScopedWorker):
    """What a call left running when it ended by itself. Only a stop of its own id ends it."""

    def __init__(self, scope: Scope) -> None:
        self.scope = self._scope = scope

    def start(self, job: Job) -> None:
        self._job = job
        reserves.hold()
        job.on_end(lambda _: reserves.release())
        self._scope.spare_nothing()
        self._scope.wind_up(self._finish)

    def stop(self, deadline: float) -> None:
        self._scope.signal.set(self._job.signal.reason or StopReason.USER)
        self._scope.stop(deadline)

    def _finish(self) -> None:
        if (reason := self._scope.signal.reason) is not None and self._scope.touched:
            self._job.signal.set(reason)  # The call's own stop came just as the call ended.
        self._job.finish(_with_what_ended(Ending(), self._scope))


def end_body(job: Job, scope: Scope, ending: Ending, *, stoppable: bool = True) -> None:
    """Finish a job whose function has ended, once its scope is empty or is left running."""
    for end in job.signal.left_running:
        _wait_for(end, scope)
    if stoppable and job.signal.reason is not None:
        scope.stop(time.monotonic() + job.order.grace_s)

    def finish() -> None:
        job.signal.on_unshield = job.signal.on_notice = None
        job.finish(_with_what_ended(ending, scope))

    def leave_running() -> None:
        job.finish(replace(ending, members=_unseen(scope), leftover=Leftover(scope)))

    scope.wind_up(finish, leave_running)


def _wait_for(end: Future[Any], scope: Scope) -> None:
    if not end.done():
        member = Member(scope, WorkKind.TOOL, "work that it runs through Pullcord")
        scope.add(member)
        end.add_done_callback(functools.partial(_strike, member))


def _strike(member: Member, _: object) -> None:
    member.scope.remove(member, replaced=True)  # Its own turn accounts for it.


def _with_what_ended(ending: Ending, scope: Scope) -> Ending:
    return replace(
        ending,
        touched=ending.touched or scope.touched,
        processes=scope.processes.ended() if scope.acting else (),
        members=(*scope.members(), *(_unseen(scope) if ending.entered else ())),
    )


def _unseen(scope: Scope) -> tuple[MemberInfo, ...]:
    return (MemberInfo(WorkKind.UNSEEN, scope.unseen),) if scope.unseen else ()
