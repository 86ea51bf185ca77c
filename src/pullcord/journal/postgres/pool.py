"""The connection pool, which retries through an outage and translates psycopg's errors.

psycopg's own pool reconnects with a growing delay and hides why it cannot. A lease needs the
database as soon as it is back, and a user needs the reason.
"""

import math
import re
import threading
import time
from collections.abc import Callable
from typing import TypeVar

import psycopg
from psycopg import errors

from pullcord.core.errors import JournalError
from pullcord.core.text import one_line
from pullcord.journal.journal import Unreachable
from pullcord.journal.postgres.address import Address
from pullcord.journal.postgres.session import Connection, Session

_T = TypeVar("_T")

SILENCE_S = 30.0
RETRY_S = 0.1
DROPPED = "was dropped while it was in use; start every program that has it open again."
_CLOSING_S = 1.0
_FIRST_ANSWER_S = 1.0
_CONTENDED = (errors.DeadlockDetected, errors.LockNotAvailable, errors.SerializationFailure)
# libpq gives no code for a refused connection. These are PostgreSQL's words, and poolers'.
_NO_ROOM = re.compile(
    "too many (clients|connections)|remaining connection slots|no more connections allowed"
    "|max client",
    re.IGNORECASE,
)


class Pool:
    """Owns the idle connections, at most one for each thread that uses it, and the outage state.

    Any of the journal's threads may use it. A stop does not interrupt `run`; `begin_closing` cuts
    its retries short.
    """

    def __init__(self, address: Address, lease_s: float) -> None:
        self.address = address
        self.back_at = -math.inf
        """When the database last came back after it could not be reached."""
        self._settings = {
            "search_path": "pullcord",
            "lock_timeout": "1s",
            "statement_timeout": round(SILENCE_S * 900),
            # A node that freezes inside a transaction must not keep its locks.
            "idle_in_transaction_session_timeout": round(min(max(lease_s / 2, 2), SILENCE_S) * 1e3),
            "jit": "off",
        }
        self._lock = threading.Lock()
        self._idle: list[Session] = []
        self._outage: psycopg.Error | None = None
        self._closing_at = math.inf
        self._closed = False

    def connect(self, name: str = "pullcord", address: Address | None = None) -> Session:
        options = (address or self.address).options
        # The name is not sent with the options, as a pooler would leave it to its other clients.
        named = {} if "application_name" in options else {"application_name": name}
        began_at = time.monotonic()
        try:
            connection = Connection.connect(
                autocommit=True, cursor_factory=psycopg.RawCursor, **options
            )
        except UnicodeError as error:  # The host cannot be a name.
            raise psycopg.OperationalError(str(error)) from error
        try:
            session = Session(connection, time.monotonic() - began_at)
            session.configure(self._settings | named)
        except BaseException:
            connection.close()
            raise
        return session

    def wait_for_room(self, give_up_at: float) -> None:
        """Make the first connection. Of all refusals, only a full server's is waited out."""
        while True:
            try:
                return self.run(lambda session: None)
            except Unreachable as error:
                if not _is_full(error.__cause__) or self._is_late(give_up_at):
                    raise
            time.sleep(RETRY_S)

    def run(
        self, work: Callable[[Session], _T], give_up_at: float = 0, silence_s: float = SILENCE_S
    ) -> _T:
        """Do `work`, and again after a lost connection or a contended lock, until `give_up_at`.

        With no `give_up_at` it is tried without waiting. A transaction left open is rolled back.
        """
        if give_up_at and (outage := self._outage) and self._is_late(give_up_at):
            raise self._unreachable(outage)  # It has spent its time waiting behind others.
        retried = False
        while True:
            session = None
            try:
                session = self._borrow(patient=retried)
                session.connection.silence_s = silence_s
                result = work(session)
            except psycopg.Error as error:
                lost = session is None or _is_lost(error)
                if lost:
                    self._note_loss(session, error)
                elif not isinstance(error, _CONTENDED):
                    raise self.translate(error) from error
                # A pooled connection may have died long ago, so a new one always gets its try.
                if (retried or session is None) and self._is_late(give_up_at):
                    raise (self._unreachable(error) if lost else self._locked()) from error
            else:
                self._note_answer()
                return result
            finally:
                if session is not None:
                    self._give_back(session)
            time.sleep(RETRY_S if retried else 0)
            retried = True

    def begin_closing(self) -> None:
        """Stop waiting out outages, a moment from now."""
        self._closing_at = min(self._closing_at, time.monotonic() + _CLOSING_S)

    def close(self) -> None:
        self._closed = True
        self._drop_idle()

    def translate(self, error: psycopg.Error) -> JournalError:
        if isinstance(error, errors.DiskFull):
            problem = "cannot grow because the database's disk is full; free some space."
        elif isinstance(error, errors.InsufficientPrivilege):
            problem = f"cannot be used ({_why(error)}); the role must own the schema 'pullcord'."
        elif isinstance(error, errors.UndefinedTable):
            problem = f"has lost a table ({_why(error)}), as if its schema {DROPPED}"
        else:
            problem = f"cannot be used ({_why(error)})."
        return JournalError(f"The journal {self.address} {problem}")

    def _is_late(self, give_up_at: float) -> bool:
        return time.monotonic() >= min(give_up_at, self._closing_at)

    def _borrow(self, *, patient: bool) -> Session:
        with self._lock:
            session = self._idle.pop() if self._idle else None
        if session is not None:
            # A firewall may have dropped it without a word. If it is only slow, the retry waits.
            soon_s = max(_FIRST_ANSWER_S, session.connecting_s * 2)
            session.connection.next_answer_s = math.inf if patient else soon_s
            return session
        session = self.connect()
        self._note_answer()
        return session

    def _give_back(self, session: Session) -> None:
        connection = session.connection
        try:
            if session.in_transaction:
                connection.rollback()
        except psycopg.Error:
            connection.close()
        with self._lock:
            if not (self._closed or connection.closed):
                self._idle.append(session)
                return
        connection.close()

    def _note_answer(self) -> None:
        if self._outage:
            self.back_at, self._outage = time.monotonic(), None

    def _note_loss(self, session: Session | None, error: psycopg.Error) -> None:
        if session is None and _is_full(error):
            return  # The connections that it has are sound, and could not be replaced.
        if session is None:
            self._outage = error.with_traceback(None)
        else:
            session.connection.close()
        self._drop_idle()

    def _drop_idle(self) -> None:
        with self._lock:
            idle, self._idle = self._idle, []
        for session in idle:
            session.connection.close()

    def _unreachable(self, error: psycopg.Error) -> Unreachable:
        remedy = "; close other connections to it, or raise its limit" if _is_full(error) else ""
        if "statement pooling" in str(error):
            remedy = "; put the pooler in session or transaction mode"
        return Unreachable(f"The journal {self.address} cannot be reached ({_why(error)}){remedy}.")

    def _locked(self) -> Unreachable:
        """`Unreachable`, as the lock may be that of our own commit, whose answer was lost."""
        return Unreachable(
            f"The journal {self.address} is locked by another program; end its transaction."
        )


def _is_lost(error: psycopg.Error) -> bool:
    if error.sqlstate is None:
        return isinstance(error, psycopg.OperationalError | psycopg.InterfaceError)
    # A connection fault, a shutdown, an idle transaction cut off, or a primary that is no more.
    return error.sqlstate.startswith(("08", "57P", "25P03", "25006"))


def _is_full(error: BaseException | None) -> bool:
    return bool(_NO_ROOM.search(str(error)))


def _why(error: psycopg.Error) -> str:
    first_line = (str(error).strip() or "it did not answer in time").splitlines()[0]
    return one_line(first_line.rpartition("failed: ")[2])
