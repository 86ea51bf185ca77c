"""A value that is given once, to listeners and to whoever asks for it as a future."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

from pullcord.work.waiting import running_future

_T = TypeVar("_T")
logger = logging.getLogger("pullcord")


class Announcement(Generic[_T]):
    """Calls its listeners with one value, which is not None, in the order that they were added.

    It owns them until then, and no longer, since they would hold their job in a cycle. Most jobs
    have only listeners, so the future, which costs several times as much, is made on request. It
    is for any thread, and a stop does not affect it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._value: _T | None = None
        self._listeners: list[Callable[[_T], object]] = []
        self._future: Future[_T] | None = None

    @property
    def future(self) -> Future[_T]:
        """It is done before any listener is called, and its callbacks take turns with them."""
        with self._lock:
            if self._future is None:
                self._future = running_future()
                if self._value is not None:
                    self._future.set_result(self._value)
                while self._listeners:
                    _listen_to(self._future, self._listeners.pop(0))
            return self._future

    def listen(self, listener: Callable[[_T], object]) -> None:
        """Add a listener, or call it now if the value has come. What it raises is logged."""
        with self._lock:
            if self._future is None and self._value is None:
                self._listeners.append(listener)
                return
        _listen_to(self.future, listener)

    def make(self, value: _T) -> None:
        with self._lock:
            self._value = value
            future, self._future = self._future, None
            listeners, self._listeners = self._listeners, []
        if future is not None:
            future.set_result(value)
        for listener in listeners:
            try:
                listener(value)
            except Exception:
                logger.exception("A listener of a job failed.")


def _listen_to(future: Future[_T], listener: Callable[[_T], object]) -> None:
    future.add_done_callback(lambda done: listener(done.result()))
