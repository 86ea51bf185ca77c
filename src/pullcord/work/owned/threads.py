"""Threads and timers that a call starts."""

import functools
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

from pullcord.core.errors import Cancelled
from pullcord.core.outcomes import WorkKind
from pullcord.work.interrupt.bytecode import code_map
from pullcord.work.interrupt.safe_points import cleans_up
from pullcord.work.owned import services
from pullcord.work.owned.generators import release_if_stopped
from pullcord.work.owned.libraries import SERVICE_THREADS
from pullcord.work.owned.origins import (
    Origin,
    current_origin,
    holds_own_code,
    leave_call,
    name_of,
    origin,
    owner,
)
from pullcord.work.owned.owned_thread import OwnedThread, running
from pullcord.work.owned.scope import Bystander, Member, current_member
from pullcord.work.owned.thread_children import ThreadChildren


def wrap_start(start: Callable[..., None]) -> Callable[..., None]:
    def owned_start(thread: threading.Thread) -> None:
        if current_member.get(running.thread) is None or (parent := owner()) is None:
            return start(thread)
        source = origin(parent)
        if source is None or source.passed_through(*SERVICE_THREADS) or thread.ident is not None:
            return _start_as(thread, _Service(), functools.partial(start, thread))
        return _start_as(thread, _classify(thread, source), functools.partial(start, thread))

    return owned_start


def wrap_start_new_thread(start: Callable[..., int]) -> Callable[..., int]:
    def owned_start(function: Any, args: Any, kwargs: Any = None, /) -> int:
        source = current_origin()
        if source is None or not source.by_own_code:
            return start(function, args, kwargs or {})
        member = OwnedThread(
            source.scope, WorkKind.THREAD, name_of(function), spared=source.cleanup
        )
        role = _CallsThread(member) if source.scope.add(member) else _Service()
        try:
            return start(role.run, (functools.partial(function, *args, **kwargs or {}),))
        except BaseException:
            role.end()
            raise

    return owned_start


def wrap_join(join: Callable[..., Any]) -> Callable[..., Any]:
    def waking_join(thread: threading.Thread, timeout: float | None = None) -> Any:
        if (waiter := running.thread) is None or not isinstance(timeout, int | float | None):
            return join(thread, timeout)
        started = waiter.scope.bystander(thread)
        if isinstance(started, _LibraryThread) and waiter.scope.bystander(waiter) is None:
            started.claim(spared=waiter.cleaning_up)  # A call owns what it waits on.
        waiter.wait(lambda seconds: join(thread, seconds) or not thread.is_alive(), timeout)
        return None

    return waking_join


class _Service:
    """A thread that is not the call's. From Python 3.14 it could inherit the call's context."""

    def run(self, body: Callable[[], None]) -> None:
        leave_call()
        body()

    def end(self) -> None:
        pass


class _CallsThread(_Service):
    """A thread that runs the call's work. A stop that comes first keeps its body from starting."""

    def __init__(self, member: OwnedThread) -> None:
        self._member = member

    def run(self, body: Callable[[], None]) -> None:
        member = self._member
        try:
            if member.interrupt.pending:
                member.scope.touch()
                return
            member.run(body)
        except BaseException as error:
            if not member.was_stopped_by(error):
                raise
        finally:
            self.end()

    def end(self) -> None:
        self._member.release()
        self._member.scope.remove_bystander((self._member,))
        self._member.scope.remove(self._member)


class _LibraryThread(_Service, Bystander):
    """A thread that a library starts for itself, such as a keep-alive. A stop leaves it alone.

    The call waits for it unless it is seen to be a service, and stops it only if it joins it.
    """

    def __init__(self, thread: threading.Thread, member: OwnedThread, source: Origin) -> None:
        self._thread = thread
        self._member = member
        self._is_known = source.by_housekeeper
        self._lock = threading.Lock()
        self._ended = False
        self._claimed = self._may_go_on = False
        self._children: ThreadChildren | None = None
        member.is_watched = True
        member.interrupt.watch_for_own_code(self.count)

    @property
    def is_busy(self) -> bool:
        return not self._ended and not self._member.rests

    def as_member(self) -> Member | None:
        thread, scope = self._thread, self._member.scope
        self._may_go_on = False
        if self._ended:
            return None
        if not self._member.rests:
            return _BusyThread(self, self._member)
        # An event loop's tasks and timers are judged one by one.
        self._may_go_on = not (self._is_known or self._member.runs_a_loop)
        if services.holds_work(thread, scope.own, scope.cut_waits) or services.has_written_files(
            thread
        ):
            self.count()
        return None

    def claim(self, *, spared: bool) -> None:
        with self._lock:
            if not self._ended:
                self._member.spared = self._member.spared and spared
                self._claimed = self._member.scope.add(self._member)
                self._count_children()

    def count(self) -> None:
        self.claim(spared=True)

    def let_go(self) -> None:
        if self._may_go_on:
            self._member.scope.unseen = services.MAY_GO_ON
        self._member.interrupt.retire()

    def run(self, body: Callable[[], None]) -> None:
        leave_call()
        current_member.set(self._member)
        with self._lock:
            self._children = ThreadChildren()
            self._count_children()
        outer, running.thread = running.thread, self._member
        try:
            self._member.interrupt.run(body)
        except BaseException as error:
            release_if_stopped(self._member.scope, error)
            if not isinstance(error, Cancelled):
                raise
        finally:
            running.thread = outer
            self.end()

    def end(self) -> None:
        with self._lock:
            self._ended = True
        self._member.release()
        self._member.scope.remove_bystander(self._thread)
        self._member.scope.remove_bystander(self._member)
        self._member.scope.remove(self._member)

    def _count_children(self) -> None:
        if self._claimed and self._children is not None:
            self._children.doomed = not self._member.spared
            self._member.children = self._children
            self._member.scope.processes.watch_thread(self._children)


class _BusyThread(Member):
    """Stands in the scope for a library's thread until that rests. A stop only waits for it."""

    def __init__(self, thread: _LibraryThread, member: OwnedThread) -> None:
        super().__init__(member.scope, member.kind, member.name, spared=True)
        self._thread, self._member = thread, member

    def has_ended(self) -> bool:
        return not self._thread.is_busy

    def where(self) -> str:
        return self._member.where()


class _Fallback(Bystander):
    """A thread that an `except` body started. It is cleanup only while that body lasts."""

    def __init__(self, member: OwnedThread, handlers: list[types.FrameType]) -> None:
        self._member, self._handlers = member, handlers

    def on_stop(self) -> None:
        member = self._member
        # A body that raised, or returned, has stayed on its last line.
        if not any(
            code_map(f.f_code).cleans_up_at(f.f_lasti, excepts=True) for f in self._handlers
        ):
            member.spared = False


def _except_bodies(source: Origin) -> list[types.FrameType]:
    """The frames whose `except` bodies make this cleanup. Empty if anything else does too."""
    own, handlers = source.scope.own, []
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None:
        if cleans_up(own, frame):
            code = code_map(frame.f_code)
            if code.cleans_up_at(frame.f_lasti, excepts=False) or not code.cleans_up_at(
                frame.f_lasti, excepts=True
            ):
                return []
            handlers.append(frame)
        frame = frame.f_back
    return [] if source.parent.cleaning_up else handlers


def _classify(thread: threading.Thread, source: Origin) -> _Service:
    scope = source.scope
    kind = WorkKind.TIMER if isinstance(thread, threading.Timer) else WorkKind.THREAD
    # Its target and arguments, or a timer's function, under whatever names.
    given = (thread.run, *vars(thread).values())
    if source.by_own_code or any(holds_own_code(scope.own, each) for each in given):
        member = OwnedThread(scope, kind, thread.name, spared=source.cleanup)
        member.parent = source.parent
        if source.cleanup and (handlers := _except_bodies(source)):
            scope.add_bystander((member,), _Fallback(member, handlers))
        return _CallsThread(member) if scope.add(member) else _Service()
    member = OwnedThread(scope, kind, thread.name, spared=True)
    started = _LibraryThread(thread, member, source)
    if not (scope.add_bystander(thread, started) and scope.add_bystander(member, started)):
        started.let_go()
        return _Service()
    if not thread.daemon:  # A service that ran for ever would have to be a daemon.
        started.claim(spared=True)
    return started


def _start_as(thread: threading.Thread, role: _Service, start: Callable[[], None]) -> None:
    earlier, body = vars(thread).get("run"), thread.run

    def restore() -> None:
        if getattr(vars(thread).get("run"), "__func__", None) is run:
            del vars(thread)["run"]
            vars(thread).update({} if earlier is None else {"run": earlier})

    def run(_: threading.Thread) -> None:
        restore()
        role.run(body)

    # A bound method, since Sentry takes it apart and binds it again.
    vars(thread)["run"] = types.MethodType(run, thread)
    waiter, running.thread = running.thread, None  # A stop must not end the wait for the start.
    try:
        start()
    except BaseException:
        restore()
        role.end()
        raise
    finally:
        running.thread = waiter
