"""The interface of a journal, and the writer thread that both databases' journals share."""

import asyncio
import atexit
import contextlib
import inspect
import logging
import os
import queue
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Protocol, TypeVar

from pullcord.core.errors import JournalError
from pullcord.core.events import Event
from pullcord.core.summary import Summary
from pullcord.journal.lease import Lease
from pullcord.journal.tables.owners import new_owner
from pullcord.journal.tables.requests import RequestRow
from pullcord.journal.tables.rows import TurnRow
from pullcord.journal.tables.store import Store
from pullcord.journal.watchers import Listener, Watchers
from pullcord.work.surroundings import shortage
from pullcord.work.waiting import running_future

_T = TypeVar("_T")

MAX_BATCH = 512
MAX_PENDING_WRITES = 100_000
_EXIT_TIMEOUT_S = 5.0
logger = logging.getLogger("pullcord")
_open_journals: set["Journal"] = set()
"""After a fork this still holds the parent's, which is how the child knows of them."""


class Receiver(Protocol):
    """Takes the result of a write, once and on any thread. It must not raise or block."""

    def set_result(self, result: Any, /) -> None: ...

    def set_exception(self, error: BaseException, /) -> None: ...


class WriteQueue(queue.SimpleQueue[_T | None]):
    """The writes that wait for the journal's thread. A None only wakes it.

    They are never a call's jobs, so it needs no wrapper from `work.owned`.
    """

    put = inspect.unwrap(queue.SimpleQueue.put)
    get = inspect.unwrap(queue.SimpleQueue.get)
    get_nowait = inspect.unwrap(queue.SimpleQueue.get_nowait)


class Unreachable(JournalError):
    """The database has not answered for as long as a lease lasts. It may come back."""


class Journal(ABC):
    """One runtime's access to a journal.

    It owns the writer thread, the watchers and the runtime's identity as an owner. Its methods may
    be called from any thread. Its own threads make every write, so that neither the lease nor a
    late result depends on an event loop. A stop of a turn withdraws no write, and `close` finishes
    those already submitted.
    """

    shared = False
    """Whether other machines can reach it."""
    lease: Lease | None = None
    """None for SQLite, where an owner cannot be cut off from its journal."""

    def __init__(self, location: str) -> None:
        self.location = location
        """The path or URL, without any password."""
        self.owner = new_owner()
        self._lock = threading.Lock()
        self.closed = False
        self.opened: Future[None] = running_future()
        self._finished: Future[None] = running_future()
        self._thread = threading.Thread(target=self._main, name="pullcord-journal", daemon=True)
        self.watchers = Watchers()
        self.on_created: Callable[[], object] | None = None
        """Called, on the journal's thread, if opening has to create a database's tables."""

    @property
    def backlog(self) -> int:
        """About how many writes are queued, and so would come before a new one."""
        return 0

    async def open(self) -> None:
        """Connect, and create or migrate the tables. A cancel leaves the opening to go on."""
        if any(other.inherited and self.clashes_with(other) for other in _open_journals.copy()):
            raise self._forked_error()
        with self._lock:
            if self._thread.ident is None:
                _open_journals.add(self)
                try:
                    self.owner = new_owner()  # It may have been made before a fork.
                    self._thread.start()
                except (OSError, RuntimeError) as error:
                    _open_journals.discard(self)
                    raise self.explained(error) from error
                atexit.register(self._close_at_exit)
        if not self.opened.done():
            await asyncio.wrap_future(self.opened)
        self.opened.result()

    def submit(self, action: Callable[[Store], _T]) -> Future[_T]:
        """Run `action` in a write transaction. From any thread; never blocks.

        The future resolves once the commit is durable. If `action` raises, its writes are undone.
        It is run again if the database undid it, so it should change nothing but the store.
        """
        future: Future[_T] = running_future()
        self.post(action, future)
        return future

    @abstractmethod
    def post(self, action: Callable[[Store], Any], receiver: Receiver) -> None:
        """Like `submit`, without the cost of a future's locks."""

    def append(
        self,
        turn: TurnRow,
        seq: int,
        events: Sequence[Event],
        summary: Summary,
        receiver: Receiver,
        requests: Sequence[RequestRow] = (),
    ) -> None:
        """Submit a `Store.append`. After `Unreachable` it may be stored; repeat it to find out.

        `turn` is the row as it was when its owner took it.
        """
        self.post(
            lambda store: store.append(turn.key, turn.epoch, seq, events, summary, requests, turn),
            receiver,
        )

    async def write(self, action: Callable[[Store], _T]) -> _T:
        """Like `submit`. Cancelling the wait does not take the write back."""
        return await asyncio.wrap_future(self.submit(action))

    @abstractmethod
    async def read(self, action: Callable[[Store], _T]) -> _T:
        """Run `action` on a consistent snapshot, without waiting for writers."""

    def watch(self, key: int, seq: int, listener: Listener) -> Callable[[], None]:
        """Call `listener`, on a thread of the journal, when the turn has events after `seq`.

        It is a wake-up: events may repeat or be skipped. Returns a function that ends the watch.
        """
        unwatch = self.watchers.add(key, seq, listener)
        self.watch_added()
        return unwatch

    def send(self, topic: str, text: str) -> None:  # noqa: B027
        """Tell the subscribers in every process that has the journal open, this one included.

        Nothing is kept, and a text may be lost. It is at most 7 kB. From any thread.
        """

    def subscribe(self, topic: str, listener: Callable[[str], object]) -> Callable[[], None]:
        """`listener` runs on a thread of the journal. Returns a function that unsubscribes."""
        return lambda: None

    def watch_commits(self, listener: Callable[[], object] | None) -> None:  # noqa: B027
        """Call `listener`, on a thread of the journal, soon after any process has written.

        There is one such listener, which None removes. A `shared` journal never calls it, and
        the renewals of this journal's lease do not count. One call may stand for many writes, but
        none may be missed, because a resumer with nothing to do stops polling.
        """

    @abstractmethod
    def hold_lease(self, store: Store, abandoned: Callable[[], bool]) -> None:
        """Take the lease with this transaction, and renew it until `abandoned()` or `close`."""

    def close(self) -> Future[None]:
        """Finish the writes already submitted, give up the lease and close. From any thread."""
        if self.inherited:
            nothing_to_do = running_future()
            nothing_to_do.set_result(None)
            return nothing_to_do
        with self._lock:
            if not self.closed:
                self.closed = True
                self.wake()
                if self._thread.ident is None:
                    self._finished.set_result(None)
        return self._finished

    # The rest is for subclasses.

    @abstractmethod
    def run(self) -> None:
        """The writer thread's body: connect, resolve `opened`, and serve until `closed`."""

    @abstractmethod
    def wake(self) -> None:
        """Wake `run`, so that it notices `closed`."""

    @abstractmethod
    def watch_added(self) -> None:
        """Have the new watcher's turn polled."""

    def clashes_with(self, other: "Journal") -> bool:
        """Whether a journal that was open before a fork keeps this one from being opened."""
        return other is self

    @property
    def inherited(self) -> bool:
        """Whether it was opened in a parent process, before a fork."""
        return self._thread.ident is not None and self.owner.pid != os.getpid()

    def enqueue(self, writes: WriteQueue[_T], write: _T, receiver: Receiver) -> None:
        """Queue a write, or fail its receiver if the journal is closed, inherited or full."""
        if self.inherited:
            receiver.set_exception(self._forked_error())
            return
        with self._lock:
            if self.closed:
                receiver.set_exception(self.closed_error())
            elif writes.qsize() >= MAX_PENDING_WRITES:
                receiver.set_exception(JournalError(f"The journal {self.location} cannot keep up."))
            else:
                writes.put(write)

    def _main(self) -> None:
        try:
            self.run()
        except Exception as error:
            if self.opened.done():
                logger.exception("The journal's thread failed.")
            else:
                self.opened.set_exception(self.explained(error))
        finally:
            atexit.unregister(self._close_at_exit)
            _open_journals.discard(self)
            self._finished.set_result(None)

    def _close_at_exit(self) -> None:
        with contextlib.suppress(TimeoutError):
            self.close().result(_EXIT_TIMEOUT_S)

    def closed_error(self) -> JournalError:
        return JournalError(f"The journal {self.location} is closed.")

    def explained(self, error: Exception) -> Exception:
        """A `JournalError` that names the shortage behind `error`, if there is one."""
        if cause := shortage(error):
            return JournalError(f"The journal {self.location} cannot be used, as {cause}.")
        return error

    def _forked_error(self) -> JournalError:
        return JournalError(
            f"The journal {self.location} was open when this process was forked, and cannot be "
            "shared that way; open a Runtime in the child, or use the 'spawn' start method."
        )


def take_batch(writes: WriteQueue[_T], wait_s: float | None, limit: int = MAX_BATCH) -> list[_T]:
    """Take the queued writes, waiting up to `wait_s` for the first."""
    batch: list[_T] = []
    try:
        write = writes.get(timeout=wait_s)
    except queue.Empty:
        return batch
    while True:
        if write is not None:
            batch.append(write)
        if len(batch) >= limit or writes.empty():
            return batch
        write = writes.get_nowait()
