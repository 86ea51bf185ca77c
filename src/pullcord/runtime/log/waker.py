"""How a driver sleeps and is woken. The simulator passes its own, to choose when a driver runs."""

import asyncio

from pullcord.work.waiting import call_on


class Waker:
    """Puts one task to sleep until it is woken.

    It owns the future of that sleep, on the loop that it was made on. A cancel ends the sleep.
    """

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self._woken: asyncio.Future[None] | None = None

    async def sleep(self, timeout_s: float | None) -> None:
        """Return at the next wake-up or after the timeout. Earlier wake-ups do not count."""
        self._woken = self.loop.create_future()
        timer = None if timeout_s is None else self.loop.call_later(timeout_s, self.wake)
        try:
            await self._woken
        finally:
            if timer is not None:
                timer.cancel()

    def wake(self) -> None:
        if self._woken is not None and not self._woken.done():
            self._woken.set_result(None)

    def wake_from_thread(self) -> None:
        """Like `wake`, from any thread. It arrives by the loop, so it cannot precede a sleep."""
        call_on(self.loop, self.wake)
