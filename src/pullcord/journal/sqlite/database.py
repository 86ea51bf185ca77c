"""Opens and migrates the SQLite file, and translates SQLite's errors."""

import contextlib
import inspect
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from pullcord.core.errors import JournalError
from pullcord.journal.tables import schema
from pullcord.work import surroundings

MEMORY = ":memory:"
APPLICATION_ID = 0x50554C4C  # "PULL"
LOCK_TIMEOUT_S = 5.0
MIGRATION_BYTES_PER_S = 10_000_000
"""A low estimate. A migration keeps even readers out, so opening a file waits that much longer."""
_LOCK_RETRY_S = 0.001
_T = TypeVar("_T")
_creating = threading.Lock()
_retrying: set[int] = set()
"""The threads that are waiting for a lock."""


class _Unwrapped(sqlite3.Connection):
    """No call ever uses the journal's connection, so it needs no wrapper from `work.owned`."""

    execute = inspect.unwrap(sqlite3.Connection.execute)
    executemany = inspect.unwrap(sqlite3.Connection.executemany)


def connect(location: str) -> sqlite3.Connection:
    """Open the journal, or create it. An older one, or another program's file, is left as it is."""
    with translated_errors(location):
        wait_s = LOCK_TIMEOUT_S
        if location != MEMORY:
            _create_private(Path(os.path.realpath(location)))
            wait_s += os.path.getsize(location) / MIGRATION_BYTES_PER_S
        db = sqlite3.connect(
            location, timeout=0, isolation_level=None, check_same_thread=False, factory=_Unwrapped
        )
        try:
            version = retry_while_locked(format_of, db, location, timeout_s=wait_s)
            if version in (0, len(schema.MIGRATIONS)):
                retry_while_locked(lambda: db.execute("PRAGMA journal_mode = WAL").fetchall())
            db.execute("PRAGMA synchronous = FULL")
            db.execute("PRAGMA secure_delete = ON")
            if version == 0:
                with transaction(db, write=True):
                    _apply_migrations(db, location)
        except BaseException:
            db.close()
            raise
    return db


def migrate_if_unused(location: str) -> str | None:
    """Bring the file to the current format, or else return who is in the way.

    In WAL mode every connection holds a shared lock on the file for as long as it is open, so the
    exclusive lock is refused even by a program that is idle.
    """
    with contextlib.closing(connect(location)) as db, translated_errors(location):
        if retry_while_locked(format_of, db, location) < len(schema.MIGRATIONS):
            db.execute("PRAGMA locking_mode = EXCLUSIVE")
            try:
                db.execute("BEGIN EXCLUSIVE")
            except sqlite3.OperationalError as error:
                if not is_busy(error):
                    raise
                return "another program that has the file open"
            _apply_migrations(db, location)
            db.execute("COMMIT")
    return None


@contextlib.contextmanager
def as_if_migrated(db: sqlite3.Connection, location: str) -> Iterator[None]:
    """Hold the write lock and show the current format. The file is left as it was."""
    retry_while_locked(db.execute, "BEGIN IMMEDIATE")
    try:
        _apply_migrations(db, location)
        yield
    finally:
        db.rollback()


def check_not_migrated(db: sqlite3.Connection, location: str) -> None:
    """Raise `JournalError` if a newer release has migrated the file since it was opened."""
    if db.execute("PRAGMA user_version").fetchone()[0] > len(schema.MIGRATIONS):
        format_of(db, location)


def same(one: str, other: str) -> bool:
    """Whether two locations are one file."""
    return MEMORY not in (one, other) and os.path.realpath(one) == os.path.realpath(other)


def is_busy(error: BaseException | None) -> bool:
    return isinstance(error, sqlite3.Error) and _code(error) == sqlite3.SQLITE_BUSY


def retry_while_locked(
    action: Callable[..., _T], *arguments: object, timeout_s: float | None = None
) -> _T:
    """Retry while another process holds the lock.

    SQLite's own busy handler backs off to 100 ms between tries, which would delay a cancel. The
    threads of a process share one rate of tries, or dozens would starve the one that has the lock.
    """
    give_up_at = time.monotonic() + (timeout_s or LOCK_TIMEOUT_S)
    while True:
        try:
            return action(*arguments)
        except sqlite3.OperationalError as error:
            if not is_busy(error) or time.monotonic() >= give_up_at:
                raise
        _retrying.add(me := threading.get_ident())
        try:
            time.sleep(_LOCK_RETRY_S * len(_retrying))
        finally:
            _retrying.discard(me)


# These two are in every commit, where generators would cost several times as much.
class transaction:
    """Commits when its block ends, or rolls back on any exception, a cancel included.

    It holds the connection only for the block, on the caller's thread.
    """

    def __init__(
        self, db: sqlite3.Connection, *, write: bool, timeout_s: float | None = None
    ) -> None:
        self._db, self._timeout_s = db, timeout_s
        self._begin = "BEGIN IMMEDIATE" if write else "BEGIN"

    def __enter__(self) -> None:
        retry_while_locked(self._db.execute, self._begin, timeout_s=self._timeout_s)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            if error is None:
                self._db.execute("COMMIT")
        finally:
            if self._db.in_transaction:
                self._db.execute("ROLLBACK")


class translated_errors:
    """Turns SQLite and OS errors in its block into a `JournalError` that names the remedy."""

    def __init__(self, location: str) -> None:
        self._location = location

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is not None and isinstance(error, sqlite3.Error | OSError):
            problem = _explain(error, self._location)
            raise JournalError(f"The journal {self._location} {problem}") from error


def _explain(error: sqlite3.Error | OSError, location: str) -> str:
    elsewhere = "set PULLCORD_JOURNAL to another path"
    if isinstance(error, OSError):
        if cause := surroundings.shortage(error):
            return f"cannot be opened, as {cause}."
        return f"cannot be opened ({error.strerror}); fix that, or {elsewhere}."
    if getattr(error, "sqlite_errorcode", 0) == sqlite3.SQLITE_IOERR_SHORT_READ:
        return (
            "has a file that was deleted or cut short while another program had it open; "
            "stop that program and try again."
        )
    # SQLite gives one of these for many causes, and does not pass the system's error on.
    vague = sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_IOERR
    if _code(error) in vague and (cause := surroundings.why_unwritable(location)):
        return f"cannot be used, as {cause}."
    match _code(error):
        case sqlite3.SQLITE_BUSY | sqlite3.SQLITE_LOCKED:
            return "is locked by another program; close that program and try again."
        case sqlite3.SQLITE_FULL:
            return "cannot grow because the disk is full; free some space and try again."
        case sqlite3.SQLITE_CORRUPT | sqlite3.SQLITE_NOTADB:
            return f"is corrupt or is not a journal ({error}); restore a backup, or {elsewhere}."
        case sqlite3.SQLITE_IOERR:
            return f"cannot be written ({error}); check that the disk is not full or failing."
    return f"cannot be used ({error}); check the file and its permissions, or {elsewhere}."


def _code(error: sqlite3.Error) -> int:
    code: int = getattr(error, "sqlite_errorcode", 0)
    return code & 0xFF


def _create_private(path: Path) -> None:
    # An existing file is never opened here: closing any descriptor of it would drop the locks
    # that SQLite holds on it for this process. SQLite gives its side files the same mode.
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        with _creating:  # No other thread may lock the new file before this descriptor is closed.
            os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
    except FileExistsError:
        if path.is_file() and path.stat().st_size == 0:
            path.chmod(0o600)


def format_of(db: sqlite3.Connection, location: str) -> int:
    """The file's format, or 0 if it is empty. Raises `JournalError` if it is newer or not ours."""
    application, version, tables = db.execute(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)"
        " FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if application != APPLICATION_ID and (tables or application or version):
        raise JournalError(
            f"{location} is another program's database, not a journal; choose another path."
        )
    if version > len(schema.MIGRATIONS):
        raise schema.too_new(location, version)
    return int(version)


def _apply_migrations(db: sqlite3.Connection, location: str) -> None:
    # Read again under the lock: another process may have got here first.
    for migration in schema.MIGRATIONS[format_of(db, location) :]:
        for statement in migration:
            db.execute(statement)
    db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
    db.execute(f"PRAGMA user_version = {len(schema.MIGRATIONS)}")
