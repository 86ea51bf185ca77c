"""A turn's stored events and state, kept current in memory."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Sequence

from pullcord.core.errors import PullcordError
from pullcord.core.events import Event
from pullcord.journal import Journal, Store, TurnRow, Unreachable
from pullcord.runtime.setup.principals import not_found
from pullcord.turn.fold import fold, replay
from pullcord.work.waiting import Changes, call_on

MAX_OUTAGE_S = 600
"""How long those who wait for a turn go on waiting for its journal to come back."""
_OWNER_CHECK_S = 0.2
_DISPATCHED_CHECK_S = 2.0
"""Such a turn cannot be orphaned, and a long queue of them should cost little to wait for."""
_IDLE_CHECK_S = 2.0
"""Nothing of an idle turn is lost if its owner dies, and it may be followed for days."""
_ASLEEP_CHECK_S = 60.0


class View:
    """Owns a turn's stored events and the state that they add up to. Used on one loop.

    Whoever keeps it current announces on `changes`. A stop is one more event here.
    """

    def __init__(self, events: Sequence[Event]) -> None:
        self.events = list(events)
        self.state = replay(events)
        self.changes = Changes()
        self.error: PullcordError | None = None
        """Why the turn's end could not be stored or seen."""
        self.orphaned = False
        self.asleep = False
        """The turn is released, and no other runtime's death can orphan it."""
        self.moved = False
        """The turn has been released or picked up here, so a new view must take over."""

    async def wait(self, condition: Callable[[], object], timeout_s: float | None = None) -> None:
        """Return when `condition` holds, the time is up, or this view can no longer tell."""
        await self.changes.until(
            lambda: condition() or self.error or self.orphaned or self.moved, timeout_s
        )


@contextlib.asynccontextmanager
async def follow(journal: Journal, row: TurnRow) -> AsyncIterator[View]:
    """Keep a view current from the journal, for a turn that this runtime does not drive."""
    loop, me = asyncio.get_running_loop(), journal.owner.id
    view = View(await journal.read(lambda store: _look(store, row, 0)[0]))
    appended = asyncio.Event()

    async def refresh() -> None:
        after = view.state.seq
        events, current = await journal.read(lambda store: _look(store, row, after))
        view.events += events
        view.state = fold(view.state, events)
        # After a sleep of the machine, this runtime's own lease has run out until it is renewed.
        kept_here = current.released and current.owner is not None and current.owner.id == me
        view.orphaned = current.orphaned and not kept_here
        unowned = current.released and not (current.kept or current.orphaned)
        view.asleep = view.state.idle and (kept_here or unowned)
        view.changes.announce()

    async def keep_up() -> None:
        seen_at = time.monotonic()
        try:
            while True:
                # An owner's death writes nothing, so that has to be looked for.
                safe = row.dispatched and view.state.ending is None
                check_s = _IDLE_CHECK_S if view.state.idle else _OWNER_CHECK_S
                check_s = _DISPATCHED_CHECK_S if safe else check_s
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_ASLEEP_CHECK_S if view.asleep else check_s):
                        await appended.wait()
                appended.clear()
                try:
                    await refresh()
                    seen_at = time.monotonic()
                except Unreachable:
                    if time.monotonic() - seen_at > MAX_OUTAGE_S:
                        raise
        except PullcordError as error:
            view.error = error
            view.changes.announce()

    if row.orphaned:
        await refresh()
    unwatch = journal.watch(row.key, view.state.seq, lambda _: call_on(loop, appended.set))
    task = asyncio.create_task(keep_up())
    try:
        yield view
    finally:
        unwatch()
        task.cancel()


def _look(store: Store, row: TurnRow, after: int) -> tuple[list[Event], TurnRow]:
    current = store.turn_again(row)
    if current is None:
        raise not_found(row.id)
    return store.events(row.key, after), current
