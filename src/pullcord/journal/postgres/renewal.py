"""Renews an owner's lease, on a thread that no other write can hold up."""

import contextlib
import threading
import time
from collections.abc import Callable

from pullcord.core.errors import JournalError
from pullcord.journal import lease
from pullcord.journal.lease import Lease
from pullcord.journal.postgres.pool import RETRY_S, Pool
from pullcord.journal.postgres.session import Session
from pullcord.journal.postgres.store import NOW
from pullcord.journal.tables.leases import FORGET_OWNERS_AFTER_S, HAS_NO_WORK
from pullcord.journal.tables.owners import Owner

_FORGET = f"""
    DELETE FROM owners WHERE lease_until < {NOW} - {FORGET_OWNERS_AFTER_S} AND {HAS_NO_WORK};
    DELETE FROM last_commits WHERE at < now() - interval '30 days'"""


class Renewal:
    """Owns the thread that renews the lease, from the first `hold` until `stop`.

    A stop of a turn does not affect it. It skips renewals while the runtime is abandoned.
    """

    def __init__(self, pool: Pool, held: Lease) -> None:
        self._pool, self._lease = pool, held
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        self._abandoned: Callable[[], bool] = lambda: False
        self._thread: threading.Thread | None = None

    @property
    def is_due(self) -> bool:
        return self._lease.left_s(self._lease.term) < self._lease.length_s / 2

    def hold(self, owner: Owner, abandoned: Callable[[], bool]) -> None:
        """Renew now unless half of the lease is left, and keep renewing. On the writer thread."""
        self._abandoned = abandoned
        if self.is_due:
            self.renew(owner, time.monotonic() + self._lease.length_s)
        if self._thread is None:
            thread = threading.Thread(
                target=self._renew_until_stopped,
                args=(owner,),
                name="pullcord-journal-lease",
                daemon=True,
            )
            thread.start()
            self._thread = thread

    def stop(self) -> None:
        self._stopped.set()
        if self._thread is not None:
            self._thread.join()

    def _renew_until_stopped(self, owner: Owner) -> None:
        pause_s = usual_s = self._lease.length_s / lease.RENEWALS_PER_LEASE
        with contextlib.suppress(JournalError):
            self._pool.run(lambda session: session.script(_FORGET))
        while not self._stopped.wait(pause_s):
            try:
                if not self._abandoned():
                    self.renew(owner)
                pause_s = usual_s
            except JournalError:
                pause_s = min(usual_s, RETRY_S)

    def renew(self, owner: Owner, give_up_at: float = 0) -> None:
        def attempt(session: Session) -> None:
            asked_at = lease.clock()
            _store_lease(session, owner, self._lease.length_s)
            with self._lock:
                self._lease.renewed(asked_at)

        self._pool.run(attempt, give_up_at, silence_s=max(1, self._lease.length_s / 4))


def _store_lease(session: Session, owner: Owner, lease_s: float) -> None:
    """One statement, so that a node which freezes here holds no lock."""
    session.execute(
        f"INSERT INTO owners VALUES (?, ?, ?, ?, ?, {NOW} + ?)"
        " ON CONFLICT (id) DO UPDATE SET lease_until = excluded.lease_until",
        (owner.id, owner.host, owner.machine, owner.pid, owner.birth, lease_s),
    )
