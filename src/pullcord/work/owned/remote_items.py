"""Items that run in a pool's worker process. A stop ends the item, and the worker lives on.

The worker runs each item in a scope of its own. The two sides speak through the names of empty
folders, which can be made and tested without a file descriptor or a thread in the runtime:
`PREFIX.stop` asks for a stop, and `PREFIX.left/PID` says that an item left work in that worker.
`PREFIX.unseen` says that an item handed over work that its scope could not follow.
"""

import contextlib
import functools
import os
import secrets
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import Any

from pullcord.core.outcomes import StopReason, WorkKind
from pullcord.work.cancel import CancelSignal
from pullcord.work.clock import deadlines
from pullcord.work.interrupt.own_code import OwnCode
from pullcord.work.owned.origins import Origin, name_of, unowned
from pullcord.work.owned.owned_thread import OwnedThread
from pullcord.work.owned.scope import Member, Scope
from pullcord.work.processes.supervisor.procfs import Process, read_process
from pullcord.work.reserves import with_spare_descriptors

_POLL_S = 0.005
_SLOW_POLL_S = 0.1
_UNSEEN = "work that it handed over in a pool's worker process"


class Batch(Member):
    """Items that a pool has taken on together. It has ended when the pool says so."""

    def __init__(self, source: Origin, function: Callable[..., Any], *, spared: bool) -> None:
        super().__init__(source.scope, WorkKind.POOL_ITEM, name_of(function), spared=spared)
        self.parent = source.parent
        self._is_over: Callable[[], bool] | None = None
        self._cancel: Callable[[], object] | None = None
        self._stopping = False

    def follow(
        self, is_over: Callable[[], bool], cancel: Callable[[], object] | None = None
    ) -> None:
        self._is_over, self._cancel = is_over, cancel
        if self._stopping:
            self.stop()

    def look(self, _: object = None) -> None:
        if self.has_ended():
            self.scope.remove(self)

    def stop(self) -> None:
        self._stopping = True
        if self._is_over is not None and not self._is_over():
            self.scope.touch()
            if self._cancel is not None:
                self._cancel()

    def has_ended(self) -> bool:
        return self._is_over is not None and self._is_over()


class RemoteItems(Batch):
    """A batch for a process pool. A stop reaches the workers that are running its items."""

    def __init__(self, source: Origin, function: Callable[..., Any], *, spared: bool) -> None:
        super().__init__(source, function, spared=spared)
        self._prefix = os.path.join(tempfile.gettempdir(), f"pullcord-{secrets.token_hex(12)}")

    def item(self, function: Callable[..., Any], install: Callable[[], None]) -> "_Item":
        """What to give the pool in place of `function`."""
        scope = self.scope
        with unowned():  # The guardian may have to start.
            mark = scope.processes.mark(cleanup=self.spared)
        runtime = _this_process(os.getpid())
        return _Item(
            function, install, self._prefix, runtime, mark, scope.own.package, scope.grace_s
        )

    def stop(self) -> None:
        super().stop()
        if not self._has_ended():
            self.scope.touch()
            # `exist_ok` would still raise if another thread removed the folder in mid-call.
            with contextlib.suppress(FileExistsError):
                os.makedirs(f"{self._prefix}.stop", 0o700)
            self.has_ended()  # If it ended meanwhile, nobody else would remove the folder.

    def has_ended(self) -> bool:
        if not self._has_ended():
            return False
        if os.path.isdir(f"{self._prefix}.unseen"):
            self.scope.unseen = _UNSEEN
        for suffix in (".stop", ".left", ".unseen"):
            with contextlib.suppress(OSError):
                os.rmdir(self._prefix + suffix)
        return True

    def where(self) -> str:
        return "It is in a pool's worker, in a call that cannot be interrupted. Give it a timeout."

    def _has_ended(self) -> bool:
        if not super().has_ended():
            return False
        if not os.path.isdir(left := f"{self._prefix}.left"):
            return True
        try:
            for entry in with_spare_descriptors(lambda: os.listdir(left)):
                if _is_running(int(entry.partition("-")[0])):
                    return False
                os.rmdir(os.path.join(left, entry))  # Its worker has died.
        except OSError:
            return False
        return True


@dataclass(frozen=True)
class _Item:
    """Calls a function in a worker, as the work of a call in another process."""

    function: Callable[..., Any]
    install: Callable[[], None]
    prefix: str
    runtime: Process | None
    mark: int
    package: str
    grace_s: float

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if os.path.isdir(f"{self.prefix}.stop") or _has_died(self.runtime):
            raise CancelledError
        self.install()
        own = OwnCode(self.function)
        own.package = self.package or own.package
        scope = Scope(CancelSignal(), own, self.grace_s, reach=True)
        scope.processes.share_mark(self.mark)
        body = scope.root = OwnedThread(scope, WorkKind.POOL_ITEM, name_of(self.function))
        scope.signal.on_unshield = scope.act
        scope.add(body)
        _watcher(os.getpid()).watch(scope, self)
        try:
            return body.run(functools.partial(self.function, *args, **kwargs))
        except BaseException as error:
            # A pool's worker may not survive a BaseException, and others may hold the future.
            if body.was_stopped_by(error):
                raise CancelledError from None
            raise
        finally:
            scope.remove(body)
            self._wind_up(scope)

    def _wind_up(self, scope: Scope) -> None:
        settled = threading.Lock()
        settled.acquire()

        def report(then: Callable[[], object]) -> None:
            try:
                if scope.unseen:
                    os.makedirs(f"{self.prefix}.unseen", 0o700, exist_ok=True)
            except OSError:  # Without that note, the runtime must not hear of the end.
                deadlines().call_later(_SLOW_POLL_S, functools.partial(report, then))
            else:
                then()

        def leave_running() -> None:
            entry = f"{self.prefix}.left/{os.getpid()}-{id(scope)}"
            try:
                os.makedirs(entry, 0o700)
            except OSError:  # Then only the item's own lasting can tell of it.
                scope.wind_up(lambda: report(settled.release))
            else:
                scope.wind_up(lambda: report(lambda: os.rmdir(entry)))
                report(settled.release)

        scope.wind_up(lambda: report(settled.release), leave_running)
        settled.acquire()  # After a stop this may last; the call is then listed as abandoned.


class _Watcher:
    """A worker's thread that passes stops on to the scopes of its items, while it has any."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._scopes: dict[Scope, _Item] = {}
        self._watching = False

    def watch(self, scope: Scope, item: _Item) -> None:
        with self._lock:
            self._scopes[scope] = item
            if not self._watching:
                threading.Thread(target=self._run, name="pullcord-items", daemon=True).start()
                self._watching = True

    def _run(self) -> None:
        next_slow_poll = 0.0
        while True:
            time.sleep(_POLL_S)
            with self._lock:
                self._scopes = {scope: i for scope, i in self._scopes.items() if not scope.closed}
                if not (scopes := self._scopes.copy()):
                    self._watching = False
                    return
            if slow := time.monotonic() >= next_slow_poll:
                next_slow_poll = time.monotonic() + _SLOW_POLL_S
            for scope, item in scopes.items():
                stopped = os.path.isdir(f"{item.prefix}.stop")
                orphaned = slow and not scope.processes.body_ended and _has_died(item.runtime)
                if (stopped or orphaned) and scope.signal.set(StopReason.PARENT):
                    scope.stop(time.monotonic() + item.grace_s)


@functools.cache
def _watcher(pid: int) -> _Watcher:
    return _Watcher()


@functools.cache
def _this_process(pid: int) -> Process | None:
    return with_spare_descriptors(lambda: read_process(pid))


def _is_running(pid: int) -> bool:
    if sys.platform == "linux":
        return read_process(pid) is not None
    import psutil

    return psutil.pid_exists(pid)


def _has_died(process: Process | None) -> bool:
    try:
        return process is not None and process.now() is None
    except OSError:
        return False
