"""DuckDB queries that a stop interrupts.

DuckDB finds `df` in "select * from df" among the variables of the frame that calls it, so no
wrapper may stand between the two. Instead a thread is noted when it looks a method up.
"""

import contextlib
import os
import threading
import types
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary, ref

from pullcord.work.clock import deadlines
from pullcord.work.owned.owned_thread import SLICE_S, OwnedThread, running

_Call = Callable[..., Any]
_MODULE_QUERIES = frozenset({"sql", "execute", "executemany", "query", "from_query"})
_NO_QUERY = frozenset({"cursor", "duplicate", "interrupt", "close", "__class__"})

_last_user: WeakKeyDictionary[object, "ref[_Use]"] = WeakKeyDictionary()
_lock = threading.RLock()


class _Use:
    """The DuckDB connection that a thread used last. A stop interrupts it while that is so."""

    def __init__(self, thread: OwnedThread, connection: Any) -> None:
        self.connection = ref(connection)
        self._thread = ref(thread)
        self._cleanup = not thread.interrupt.could_end_a_wait()

    def __call__(self) -> None:
        thread, connection = self._thread(), self.connection()
        if thread is None or connection is None or self._cleanup:
            return
        with _lock:
            user = _last_user.get(connection)
            if user is None or user() is not self or thread.on_stop is not self:
                return
            if thread.interrupt.raised or not thread.interrupt.pending:
                return
            if not thread.scope.signal.shields:
                thread.scope.touch()
                with contextlib.suppress(Exception):  # It has been closed.
                    connection.interrupt()
        deadlines().call_later(SLICE_S, self)  # One that comes before the query is lost.


def wrap_lookup(look_up: _Call) -> _Call:
    def noting_lookup(connection: object, name: str) -> Any:
        if name not in _NO_QUERY:
            _note_use(connection)
        return look_up(connection, name)

    return noting_lookup


def watch_module(duckdb: types.ModuleType) -> None:
    """Note the uses of the default connection, as in `duckdb.sql(...)`."""

    class Watched(type(duckdb)):  # type: ignore[misc]
        def __getattribute__(self, name: str) -> Any:
            if name in _MODULE_QUERIES and (running.thread is not None or _last_user):
                default = duckdb.default_connection
                _note_use(default() if callable(default) else default)
            return super().__getattribute__(name)

    duckdb.__class__ = Watched


def _note_use(connection: object) -> None:
    if (thread := running.thread) is None:
        if _last_user:
            with _lock:
                _last_user.pop(connection, None)
        return
    use = _Use(thread, connection)
    with _lock:
        _last_user[connection], thread.on_stop = ref(use), use
    if thread.interrupt.pending:
        deadlines().call_later(0, use)


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)  # A thread that is gone may hold it.
