"""Notices that a journal's files were deleted, moved, replaced or written over while in use.

SQLite does not: it goes on committing to files that nobody will open again.
"""

import contextlib
import os
import sqlite3
import sys
import threading
import time
from pathlib import Path

from pullcord.core.errors import JournalError
from pullcord.journal.sqlite.database import MEMORY
from pullcord.journal.sqlite.log_index import LogIndex, Progress

INDEX_CHECK_S = 0.005
"""The loss of the `-shm` file harms no write until another program has opened the journal."""
_GONE = (FileNotFoundError, NotADirectoryError)
_MOVED, _REPLACED = "was deleted or moved", "was replaced by another file"
_LOST_LOG = "lost its -wal file"
# Closing any descriptor of the file drops SQLite's locks, and the next program to leave it then
# takes itself for the last.
_HOW_A_LOG_IS_LOST = " That can also happen after this program read or copied the file itself."
_SAMPLE = (
    "PRAGMA page_count",
    "PRAGMA schema_version",
    "SELECT * FROM turns ORDER BY key DESC LIMIT 1",
    "SELECT * FROM owners",
)


class Files:
    """Owns what is known of the files that one journal's connections have open.

    A check of a busy journal takes two system calls. A fault is final, since others may have made
    new files by then. It is for the threads that hold the connections, and no stop affects it.
    """

    def __init__(self, location: str) -> None:
        self._location = location
        # Windows lets nobody delete or move an open file.
        self._is_watched = location != MEMORY and sys.platform != "win32"
        self._lock = threading.Lock()
        self._fault: str | None = None
        self._main: os.stat_result | None = None
        self._connections = 0
        self._open: _OpenFiles | None = None

    def connected(self) -> None:
        """Call it once a new connection has read from the file."""
        with self._lock:
            if self._is_watched and not self._connections:
                self._main = self._main or os.stat(self._location)
                self._open = _OpenFiles(os.path.realpath(self._location))
            self._connections += 1

    def disconnect(self, db: sqlite3.Connection) -> None:
        """Close a connection that `connected` was called for."""
        self.fault()  # It could not be seen afterwards.
        with self._lock:
            self._connections -= 1
            if not self._connections:
                if self._fault in (_MOVED, _REPLACED) and self._open:
                    self._open.empty_log(db)
                self._open = None  # The side files may now go.
        db.close()
        LogIndex.forget_deleted()

    def check(self) -> None:
        """Raise `JournalError` unless a write would reach whoever opens the journal next."""
        if error := self.fault():
            raise error

    def fault(self) -> JournalError | None:
        with self._lock:
            self._fault = self._fault or self._find_fault()
        if self._fault is None:
            return None
        hint = _HOW_A_LOG_IS_LOST if self._fault == _LOST_LOG else ""
        return JournalError(
            f"The journal {self._location} {self._fault} while it was in use; stop every "
            f"program that has it open, and then start them again.{hint}"
        )

    def committed(self) -> None:
        """Call it after a commit, which may have made a checkpoint."""
        with self._lock:
            if self._open is not None:
                self._open.follow_checkpoints()

    def _find_fault(self) -> str | None:
        if self._main is None:
            return None
        try:
            if not os.path.samestat(main := os.stat(self._location), self._main):
                return _REPLACED
            return self._open.find_fault(main) if self._open else None
        except _GONE:
            return _MOVED
        except OSError:
            return None  # It proves nothing: this process may have given up its rights.


class _OpenFiles:
    """The side files and the main file's content, for as long as a connection is open."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._sides: dict[str, os.stat_result] = {}
        self._index_due_at = 0.0
        self._index: LogIndex | None = None
        self._progress: Progress | None = None
        self._written: tuple[int, int] | None = None
        self._sample: list[object] | None = None
        with contextlib.suppress(FileNotFoundError):  # The file is not in WAL mode.
            self._sides = {suffix: os.stat(path + suffix) for suffix in ("-wal", "-shm")}
            self._index = LogIndex.at(f"{path}-shm")
        self.follow_checkpoints()

    def find_fault(self, main: os.stat_result) -> str | None:
        if self._index is None:
            return None
        if not self._has_log(self._index):
            return _LOST_LOG
        if (now := time.monotonic()) >= self._index_due_at:
            self._index_due_at = now + INDEX_CHECK_S
            if not self._side("-shm"):
                return "lost its -shm file"
        if self._was_written_over(main, self._index):
            return "was written over"
        self.follow_checkpoints()
        return None

    def follow_checkpoints(self) -> None:
        if self._index is not None and (progress := self._index.progress()) != self._progress:
            self._progress, self._written = progress, None
            self._sample = _sample_of(self._path) if progress.is_at_rest else None

    def empty_log(self, db: sqlite3.Connection) -> None:
        """Move the log's writes to their own file, wherever that now is.

        SQLite would leave the log behind, and later apply it to whichever file has taken the path.
        """
        with contextlib.suppress(OSError, sqlite3.Error):
            if all(map(self._side, self._sides)):  # Or they may be a new journal's by now.
                db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()

    def _side(self, suffix: str) -> os.stat_result | None:
        """The side file's status, if it is still the one that was opened."""
        try:
            found = os.stat(self._path + suffix)
        except _GONE:
            return None
        return found if os.path.samestat(found, self._sides[suffix]) else None

    def _has_log(self, index: LogIndex) -> bool:
        extent = index.extent()
        if (log := self._side("-wal")) is None:
            return False
        return log.st_size >= extent.size or index.extent() != extent  # A checkpoint may empty it.

    def _was_written_over(self, main: os.stat_result, index: LogIndex) -> bool:
        """Whether the content has changed with no checkpoint, as a copy onto the file does."""
        written = main.st_mtime_ns, main.st_size
        if written == self._written or self._sample is None:
            return False
        self._written = written
        sample = _sample_of(self._path)
        # The progress was read before the first sample, and is read again after this one.
        return sample not in (None, self._sample) and index.progress() == self._progress


def _sample_of(path: str) -> list[object] | None:
    """A little of the main file, without its log. None if it cannot be read at the moment."""
    # Through SQLite, which puts off closing the descriptor while this process has locks on it.
    uri = f"{Path(path).as_uri()}?mode=ro&immutable=1"
    sample: list[object] = []
    try:
        with contextlib.closing(sqlite3.connect(uri, uri=True)) as db:
            for query in _SAMPLE:
                sample += db.execute(query).fetchall()
    except sqlite3.Error as error:
        lasting = sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB
        if getattr(error, "sqlite_errorcode", None) not in lasting:
            return None
    return sample
