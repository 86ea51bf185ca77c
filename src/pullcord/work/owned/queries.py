"""Queries that a stop ends where they run, through the driver's own cancel."""

import contextlib
import functools
import gc
import inspect
import os
import re
import sys
import threading
from collections.abc import Callable, Generator
from typing import Any
from weakref import ref

from pullcord.core.outcomes import WorkKind
from pullcord.work.owned.owned_thread import OwnedThread, running
from pullcord.work.owned.scope import Scope
from pullcord.work.reserves import with_spare_descriptors

_Call = Callable[..., Any]
_CANCEL_TIMEOUT_S = 5.0
# Seeing whether an interrupt is safe takes a while, so a short query is left to finish.
_SQLITE_PATIENCE_S = 0.01
_PQ_ACTIVE = 1
_WRITES = re.compile(r"\b(insert|update|delete|replace|create|drop|alter)\b", re.IGNORECASE)

_in_use: dict[object, tuple[object, OwnedThread | None]] = {}
"""For each query or commit that is under way, its connection and its thread."""
_cancelling: dict[threading.Lock, object] = {}
"""Each cancel that is under way, with its connection. It holds the lock until it is over."""
_began_transaction: dict[int, "ref[Scope]"] = {}
"""By the id of a SQLite connection, the call that opened its transaction."""


def wrap_psycopg(wait: _Call) -> _Call:
    """psycopg 3 holds the connection's lock here, so the query is surely this thread's."""

    def cancel(connection: Any) -> bool:
        if hasattr(connection, "cancel_safe"):
            connection.cancel_safe(timeout=_CANCEL_TIMEOUT_S)
        else:
            connection.cancel()
        return True

    def stopping_wait(connection: Any, gen: Any, *args: Any, **kwargs: Any) -> Any:
        if (thread := running.thread) is None:
            return wait(connection, gen, *args, **kwargs)
        if connection.pgconn.transaction_status != _PQ_ACTIVE:  # Else it needs the cancel.
            thread.check()
        if getattr(gen, "__name__", "") == "notifies":  # There is no query to cancel.
            return wait(connection, _checking(gen, thread), *args, **kwargs)
        run = functools.partial(wait, connection, gen, *args, **kwargs)
        return _query(thread, "psycopg", run, functools.partial(cancel, connection))

    return stopping_wait


def wrap_psycopg2(method: _Call) -> _Call:
    def stopping_method(cursor: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (thread := running.thread) is None:
            return method(cursor, *args, **kwargs)
        thread.check()
        run = functools.partial(method, cursor, *args, **kwargs)
        cancel = functools.partial(_cancel_if_alone, cursor.connection, cursor.connection.cancel)
        return _query(thread, "psycopg2", run, cancel)

    return wrap_use(stopping_method)


def wrap_use(method: _Call) -> _Call:
    """For a method of a connection or cursor, such as `commit`, that another's cancel could hit."""

    def noting_method(subject: Any, /, *args: Any, **kwargs: Any) -> Any:
        connection = getattr(subject, "connection", subject)
        _in_use[use := object()] = connection, running.thread
        try:
            if _cancelling:
                _await_cancels(connection)
            return method(subject, *args, **kwargs)
        finally:
            _in_use.pop(use, None)

    return noting_method


def wrap_sqlite(method: _Call) -> _Call:
    def stopping_method(subject: Any, /, *args: Any, **kwargs: Any) -> Any:
        connection, thread = getattr(subject, "connection", subject), running.thread
        if thread is not None and thread.query is not None:  # A function that a query is calling.
            return method(subject, *args, **kwargs)
        if _began_transaction and not connection.in_transaction:
            _began_transaction.pop(id(connection), None)
        if thread is None:
            return method(subject, *args, **kwargs)
        if thread.interrupt.pending and not _under_sqlalchemy():
            thread.check()
        if not connection.in_transaction:
            _began_transaction[id(connection)] = ref(thread.scope)
        run = functools.partial(method, subject, *args, **kwargs)
        interrupt = functools.partial(_interrupt_sqlite, connection, thread, args[:1])
        try:
            return _query(thread, "sqlite3", run, interrupt, subject)
        finally:
            if not connection.in_transaction:
                _began_transaction.pop(id(connection), None)

    return wrap_use(stopping_method)


def _interrupt_sqlite(connection: Any, thread: OwnedThread, statement: tuple[object, ...]) -> bool:
    """Interrupt the connection, unless that would reach beyond the thread's own statement."""
    # An interrupted write rolls its whole transaction back.
    began = _began_transaction.get(id(connection))
    writes = any(_WRITES.search(sql) for sql in statement if isinstance(sql, str))
    if writes and (began is None or began() is not thread.scope):
        return False
    # It also fails every statement of the connection for as long as any of them is open.
    cursors = [each for each in gc.get_referrers(connection) if hasattr(type(each), "fetchmany")]
    open_cursors = sum(
        any(type(part).__name__ == "Statement" for part in gc.get_referents(cursor))
        for cursor in cursors
    )
    return open_cursors <= 1 and _cancel_if_alone(connection, connection.interrupt)


def _cancel_if_alone(connection: object, cancel: Callable[[], object]) -> bool:
    """Threads queue up inside these drivers, where a cancel could hit another's query."""
    (under_way := threading.Lock()).acquire()
    # Noted before the users are read, so either this sees a newcomer or the newcomer waits.
    _cancelling[under_way] = connection
    try:
        users = [thread for used, thread in _in_use.copy().values() if used is connection]
        if alone := all(user and user.interrupt.pending for user in users):
            cancel()
        return alone
    finally:
        del _cancelling[under_way]
        under_way.release()


def _await_cancels(connection: object) -> None:
    for under_way, cancelled in _cancelling.copy().items():
        if cancelled is connection and under_way.acquire(timeout=_CANCEL_TIMEOUT_S):
            under_way.release()


def _query(
    thread: OwnedThread, driver: str, run: Callable[[], Any], cancel: _Call, subject: object = None
) -> Any:
    embedded, thread.query = driver == "sqlite3", driver
    try:
        value, error, cancelled = thread.call_abortable(
            run,
            functools.partial(with_spare_descriptors, cancel),
            after_s=_SQLITE_PATIENCE_S if embedded else 0,
        )
    finally:
        thread.query = None
    if cancelled:
        thread.scope.note_ended(WorkKind.QUERY, driver)
        if embedded and error is None:
            _end_statement(subject if hasattr(subject, "fetchone") else value)
        # SQLAlchemy closes a connection on `Cancelled`, and a database in memory would go with it.
        if error is None or not embedded or not _under_sqlalchemy():
            raise thread.interrupt.cancelled()
    if error is not None:
        raise error
    return value


def _end_statement(cursor: Any) -> None:
    """An interrupt that came too late for a statement fails every query while that is open."""
    sqlite3 = sys.modules["sqlite3"]
    with contextlib.suppress(sqlite3.Error):  # It has been closed.
        # Unlike a close, this leaves it usable for cleanup. The wrapper would raise instead.
        inspect.unwrap(sqlite3.Cursor.execute)(cursor, "")


def _checking(steps: Generator[Any, Any, Any], thread: OwnedThread) -> Generator[Any, Any, Any]:
    """Pass psycopg's steps through, and look for a stop each time its poll returns."""
    try:
        wanted = next(steps)
        while True:
            ready = yield wanted
            thread.check()
            wanted = steps.send(ready)
    except StopIteration as done:
        return done.value


def _under_sqlalchemy() -> bool:
    frame: Any = sys._getframe(1)
    while frame.f_globals is globals():
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).startswith("sqlalchemy.")


def _forget_in_child() -> None:
    """The other threads are gone, and will never take their entries out."""
    _in_use.clear()
    _cancelling.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
