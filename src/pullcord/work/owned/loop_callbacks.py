"""What a call asks an event loop to run later: callbacks, readers and servers."""

import asyncio
import contextvars
import sys
import threading
import time
import types
import weakref
from collections.abc import Callable
from typing import Any

from pullcord.core.outcomes import WorkKind
from pullcord.work.interrupt.interrupt import MOMENT_S
from pullcord.work.interrupt.own_code import NEVER_OWN, package_of
from pullcord.work.owned import libraries, services
from pullcord.work.owned.generators import release_if_stopped
from pullcord.work.owned.origins import (
    Origin,
    current_origin,
    holds_own_code,
    name_of,
    origin,
    owner,
)
from pullcord.work.owned.scope import Bystander, Member, Scope, current_member
from pullcord.work.waiting import call_on, running_loop

_Call = Callable[..., Any]
_FOR_A_PAUSED_LOOP = "callbacks that it gave to an event loop that is not running"
_SET_BY_A_LIBRARY = "timers that a library set for it, which have yet to fire"

_handed_over = threading.local()
"""`running` is true while this thread's loop runs a `_Handover`."""


class _LoopTimer(Member):
    """A callback of own code that a loop is to run later. A stop cancels it."""

    def __init__(self, source: Origin, loop: asyncio.AbstractEventLoop, callback: _Call) -> None:
        super().__init__(source.scope, WorkKind.TIMER, name_of(callback), spared=source.cleanup)
        self.handle: asyncio.Handle | None = None
        self._loop = loop
        self._callback = callback
        self._running = self._stopped = False

    def __call__(self, *args: Any) -> None:
        self._running = True
        try:
            if not self._stopped:
                self._callback(*args)
        except BaseException as error:
            release_if_stopped(self.scope, error)
            raise
        finally:
            self.handle = None
            self.scope.remove(self)

    def stop(self) -> None:
        self._stopped = True
        if not self._running and not self.has_ended():
            self.scope.touch()

    def has_ended(self) -> bool:
        handle = self.handle
        over = self._stopped or self._loop.is_closed() or bool(handle and handle.cancelled())
        return over and not self._running


class _Handover(Member):
    """A callback on its way to another thread's loop. Others may need it, so a stop only waits."""

    def __init__(self, source: Origin, loop: asyncio.AbstractEventLoop, callback: _Call) -> None:
        super().__init__(source.scope, WorkKind.TIMER, name_of(callback), spared=source.cleanup)
        self.handle: asyncio.Handle | None = None
        self._loop, self._callback = loop, callback

    def __call__(self, *args: Any) -> None:
        _handed_over.running = True
        current_member.set(self)  # By now the sender may have gone over to cleanup.
        try:
            self._callback(*args)
        except BaseException as error:
            release_if_stopped(self.scope, error)
            raise
        finally:
            _handed_over.running, self.handle = False, None
            self.scope.remove(self, replaced=True)

    def has_ended(self) -> bool:
        handle = self.handle
        if self._loop.is_closed() or (handle and handle.cancelled()):
            return True
        if is_paused := handle is not None and not self._loop.is_running():
            self.scope.unseen = _FOR_A_PAUSED_LOOP
            self.spared = True  # Or it would be listed as ended.
        return is_paused

    def where(self) -> str:
        return "Its event loop is busy, and has yet to finish this callback."


class _Scheduler(Member, Bystander):
    """A library's object that sets timers for itself, and holds own code that they may run.

    It may serve other calls too, so a stop only waits until it has set no more.
    """

    def __init__(self, scope: Scope, loop: asyncio.AbstractEventLoop, subject: object) -> None:
        super().__init__(scope, WorkKind.TIMER, type(subject).__name__, spared=True)
        key = id(subject)
        self._subject = weakref.ref(subject, lambda _: scope.remove_bystander(key))
        self._loop = loop
        self._timers: set[asyncio.Handle] = set()
        self._fired_at = 0.0

    def set_timer(self, callback: _Call, schedule: Callable[[Any], Any]) -> Any:
        def fire(*args: Any) -> None:
            self._fired_at = time.monotonic()
            self._timers.discard(handle)
            callback(*args)

        handle = schedule(fire)
        self._timers = {handle, *(each for each in self._timers if not each.cancelled())}
        return handle

    def as_member(self) -> Member | None:
        if self.has_ended() or (subject := self._subject()) is None:
            return None
        return self if services.holds_work(subject, self.scope.own) else None

    def has_ended(self) -> bool:
        # It may set the next timer only some rounds of the loop after the last one fired.
        if time.monotonic() < self._fired_at + MOMENT_S:
            return False
        return self._loop.is_closed() or all(each.cancelled() for each in self._timers.copy())

    def where(self) -> str:
        return "It may run the tool's code later. Shut it down, or start it under detached()."


class _LibraryTimers(Bystander):
    """The timers that libraries have set on one loop for a call, and have given only data.

    One may send the call's mail or close an idle connection, and nothing tells which. So a stop
    leaves them alone, and the receipt names them as unseen if any is still to fire.
    """

    def __init__(self, scope: Scope, loop: asyncio.AbstractEventLoop) -> None:
        self._scope, self._loop = scope, loop
        # A timer's handle alone holds the callback, and lets go of it when it is cancelled.
        self._pending: dict[object, object] = {}
        self._was_pending = False

    def follow(self, callback: _Call) -> _Call:
        pending, key = self._pending, object()

        def fire(*args: Any) -> None:
            pending[key] = None  # The loop is about to drop the handle.
            try:
                callback(*args)
            finally:  # After what it has asked the loop to run next, which may set another.
                self._loop.call_soon(pending.pop, key, None, context=contextvars.Context())

        pending[key] = weakref.ref(fire, lambda _: pending.pop(key, None))
        return fire

    def as_member(self) -> None:
        # One may fire between the scope's closing and `let_go`, and start work with no owner.
        self._was_pending = bool(self._pending)

    def let_go(self) -> None:
        if (self._was_pending or self._pending) and not self._loop.is_closed():
            self._scope.unseen = _SET_BY_A_LIBRARY


class _Listener(Member):
    """A reader, writer or server that runs code whenever its socket is ready. A stop removes it."""

    def __init__(
        self,
        source: Origin,
        loop: asyncio.AbstractEventLoop,
        name: str,
        remove: Callable[[], object],
        is_listening: Callable[[], object],
    ) -> None:
        super().__init__(source.scope, WorkKind.LISTENER, name, spared=source.cleanup)
        self._loop, self._remove, self._is_listening = loop, remove, is_listening

    def stop(self) -> None:
        call_on(self._loop, self._remove_now)

    def has_ended(self) -> bool:
        return self._loop.is_closed() or not self._is_listening()

    def _remove_now(self) -> None:
        if self._is_listening():
            self.scope.touch()
            self._remove()
        self.scope.remove(self)


def wrap_call_later(schedule: _Call) -> _Call:
    """For `call_at` and `call_later`."""

    def owned_schedule(loop: Any, /, *args: Any, **options: Any) -> Any:
        if (parent := owner()) is None:
            return schedule(loop, *args, **options)
        if "callback" in options:
            when = args[0] if args else options.pop("when" if "when" in options else "delay", None)
            args = when, options.pop("callback")
        if len(args) < 2:
            return schedule(loop, *args, **options)
        return _schedule(
            parent,
            loop,
            args[1:],
            lambda it: schedule(loop, args[0], it, *args[2:], **options),
        )

    return owned_schedule


def wrap_call_soon(call_soon: _Call) -> _Call:
    def owned_call_soon(loop: Any, callback: Any, *args: Any, context: Any = None) -> Any:
        # Tasks and futures, which make nearly all of these calls, pass a context.
        if context is not None or (parent := owner()) is None:
            return call_soon(loop, callback, *args, context=context)
        # A library's own callbacks, such as a protocol's `connection_lost`, must still run.
        if not parent.scope.own.runs_in(sys._getframe(1)):
            return call_soon(loop, callback, *args)
        return _schedule(parent, loop, (callback, *args), lambda it: call_soon(loop, it, *args))

    return owned_call_soon


def wrap_threadsafe(call_soon: _Call) -> _Call:
    """Keeps the call open until the callback has run, so that what it starts is the call's too."""

    def owned_call_soon(loop: Any, callback: Any, *args: Any, context: Any = None) -> Any:
        source = None
        if context is None and (parent := owner()) is not None and _may_start_work(callback):
            is_by_python = package_of(sys._getframe(1).f_code.co_filename) == NEVER_OWN
            # The loop's hook for a dropped async generator asks for a task that closes it.
            is_closing = bool(args) and type(args[0]).__name__ == "async_generator_athrow"
            source = None if is_by_python and not is_closing else origin(parent)
            if source is not None and is_closing:
                source = source._replace(cleanup=True)
        if source is None or source.by_service or source.passed_through(*libraries.NO_JOBS):
            return call_soon(loop, callback, *args, context=context)
        if not source.scope.add(handover := _Handover(source, loop, callback)):
            return call_soon(loop, callback, *args)
        try:
            handle = handover.handle = call_soon(loop, handover, *args)
        except BaseException:
            source.scope.remove(handover)
            raise
        return handle

    return owned_call_soon


def _may_start_work(callback: object) -> bool:
    """False for one that only wakes somebody, or stops the loop."""
    wakes = isinstance(getattr(callback, "__self__", None), asyncio.Future | asyncio.Event)
    return callable(callback) and not wakes and not name_of(callback).endswith("Loop.stop")


def wrap_add_watcher(add: _Call) -> _Call:
    """For `add_reader` and `add_writer`."""

    def owned_add(loop: Any, fd: Any, callback: Any, *args: Any) -> Any:
        parent = owner()
        source = parent and parent.scope.own.runs_in(sys._getframe(1)) and origin(parent)
        if not source:
            return add(loop, fd, callback, *args)

        def watcher() -> None:
            callback(*args)

        add(loop, fd, watcher)
        remove = getattr(loop, add.__name__.replace("add", "remove"))
        # The loop alone holds the watcher, and lets go of it when it is removed or replaced.
        is_listening = weakref.ref(watcher)
        source.scope.add(
            _Listener(source, loop, name_of(callback), lambda: remove(fd), is_listening)
        )
        return None

    return owned_add


def wrap_create_server(create_server: _Call) -> _Call:
    async def owned_create(loop: Any, *args: Any, **options: Any) -> Any:
        source = current_origin()
        server = await create_server(loop, *args, **options)
        if source is not None and not source.by_service:
            source.scope.add(
                _Listener(source, loop, "server", server.close, lambda: server.sockets)
            )
        return server

    return owned_create


def _scheduler_of(callback: Any, parent: Member, loop: Any) -> _Scheduler | None:
    if type(callback) is not types.MethodType:
        return None
    scope, kind = parent.scope, type(subject := callback.__self__)
    if isinstance(known := scope.bystander(id(subject)), _Scheduler):
        return known
    has_state = kind.__weakrefoffset__ and kind.__dictoffset__
    if not has_state or kind.__module__.startswith(("asyncio.", "anyio.")) or not origin(parent):
        return None
    scope.add_bystander(id(subject), scheduler := _Scheduler(scope, loop, subject))
    return scheduler


def _followed(callback: _Call, parent: Member, loop: Any, module: str) -> _Call:
    """What to schedule in place of a callback that a library in `module` gives only data."""
    scope = parent.scope
    if module.startswith(("asyncio.", "anyio.", "pullcord.")):  # These start no work with one.
        return callback
    if libraries.only_keeps_house(module) or origin(parent) is None:
        return callback
    if not isinstance(timers := scope.bystander(loop), _LibraryTimers):
        scope.add_bystander(loop, timers := _LibraryTimers(scope, loop))
    return timers.follow(callback)


def _is_from_another_thread(loop: asyncio.AbstractEventLoop) -> bool:
    is_handed_over: bool = getattr(_handed_over, "running", False)
    return is_handed_over or (loop is not running_loop() and loop.is_running())


def _schedule(
    parent: Member, loop: Any, call: tuple[Any, ...], schedule: Callable[[Any], Any]
) -> Any:
    """Schedule a callback with its arguments, as a member if it does the call's work.

    A stop cancels it if it is own code or own code is asking. It only waits for a library's, if
    that is given own code or comes from another thread.
    """
    own, caller, callback = parent.scope.own, sys._getframe(2), call[0]
    if caller.f_code.co_name == "call_later" and caller.f_back is not None:
        caller = caller.f_back
    if not callable(callback):
        return schedule(callback)
    is_librarys = not (own.runs_in(caller) or holds_own_code(own, callback, 1))
    if is_librarys and not holds_own_code(own, call[1:], 1) and not _is_from_another_thread(loop):
        scheduler = _scheduler_of(callback, parent, loop)
        callback = _followed(callback, parent, loop, str(caller.f_globals.get("__name__")))
        return schedule(callback) if scheduler is None else scheduler.set_timer(callback, schedule)
    timer = None if (source := origin(parent)) is None else _LoopTimer(source, loop, callback)
    if timer is not None and is_librarys:
        timer.spared = True
    if timer is None or not timer.scope.add(timer):
        return schedule(callback)
    try:
        handle = timer.handle = schedule(timer)
    except BaseException:
        timer.scope.remove(timer)
        raise
    return handle
