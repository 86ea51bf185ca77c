"""Spreads a burst of work over several passes of the event loop, so that none of them is long."""

import asyncio
from collections import deque
from collections.abc import Callable

from pullcord.work import collector

REST_S = 0.002
MAX_RESTS = 25


class Pacer:
    """Lets `per_pass` tasks go on in one pass of their loop, and the rest later, in order.

    It owns the queue, on one loop. Nobody holds a place, so slow work delays no other. A cancel
    ends a wait. While `is_backed_up` holds, the next batch waits, for `MAX_RESTS` rests at most.
    A long queue postpones full garbage collections.
    """

    def __init__(self, per_pass: int, is_backed_up: Callable[[], bool] = lambda: False) -> None:
        self._is_backed_up = is_backed_up
        self._per_pass = self._left = per_pass
        self._waiting: deque[asyncio.Future[None]] = deque()

    async def wait(self) -> None:
        if self._left:
            self._left -= 1
            if not self._left:
                asyncio.get_running_loop().call_soon(self._next_pass)
        else:
            self._waiting.append(waiter := asyncio.get_running_loop().create_future())
            collector.note_waiting(len(self._waiting))
            await waiter

    def _next_pass(self, rests: int = 0) -> None:
        collector.note_waiting(len(self._waiting))
        if rests < MAX_RESTS and self._is_backed_up():
            asyncio.get_running_loop().call_later(REST_S, self._next_pass, rests + 1)
            return
        woken = 0
        while woken < self._per_pass and self._waiting:
            if not (waiter := self._waiting.popleft()).done():
                waiter.set_result(None)
                woken += 1
        if woken:  # They go on only in the next pass, and no newcomer may overtake them.
            asyncio.get_running_loop().call_soon(self._next_pass)
        else:
            self._left = self._per_pass
