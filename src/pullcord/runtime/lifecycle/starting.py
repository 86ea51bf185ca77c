"""The turns whose ids a caller has chosen, from its call of `start` until they are stored."""

import asyncio
import contextlib
from collections.abc import Iterator


class Starting:
    """Lets a stop by id wait for its turn, which it would not yet find in the journal.

    It owns one event for each such start, on the runtime's loop. A cancel ends a wait.
    """

    def __init__(self) -> None:
        self._ends: dict[tuple[str, str], asyncio.Event] = {}

    @contextlib.contextmanager
    def noting(self, principal: str, turn_id: str | None) -> Iterator[None]:
        """Enclose a start. Nobody can know an id that was not given, and a repeat is refused."""
        if turn_id is None or (principal, turn_id) in self._ends:
            yield
            return
        self._ends[principal, turn_id] = asyncio.Event()
        try:
            yield
        finally:
            self._ends.pop((principal, turn_id)).set()

    async def wait(self, principal: str, turn_id: str, timeout_s: float) -> None:
        """Wait until that start has succeeded or failed. With none, it does not suspend."""
        if end := self._ends.get((principal, turn_id)):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout_s):
                    await end.wait()
