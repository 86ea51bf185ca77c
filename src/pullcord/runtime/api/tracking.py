"""`TrackedRun`: the block of `Runtime.track`, with or without an event loop."""

import asyncio
import contextlib
import sys
from types import FrameType
from typing import Self

from pullcord.core.errors import UsageError
from pullcord.core.outcomes import StopReason
from pullcord.core.reports import Receipt
from pullcord.runtime.api.blocking import BlockingCall, reason_for
from pullcord.runtime.api.lifecycle import Lifecycle
from pullcord.runtime.lifecycle.opening import NewTurn
from pullcord.runtime.lifecycle.tracked import TrackedTurn, current_tracked
from pullcord.runtime.setup.cancel_reason import reason_of_cancel
from pullcord.turn.accounts import Account
from pullcord.work.jobs.job import Ending
from pullcord.work.waiting import outlast, running_loop
from pullcord.work.workers.blocks import set_for_block


class TrackedRun:
    """Another framework's run, as one turn. Enter it once, with `async with` or `with`.

    It owns all that the block starts. A stop of the turn ends the block at its next await, wait or
    line, and the program goes on after it. A cancel or an interrupt from elsewhere stops the turn
    too, and is raised as usual once the turn has ended.
    """

    def __init__(self, lifecycle: Lifecycle, name: str, new: NewTurn) -> None:
        self.id = new.id
        self.conversation = new.conversation
        self.receipt: Receipt | None = None
        """Set when the block has been left, if the run was stopped."""
        self._lifecycle, self._name, self._new = lifecycle, name, new
        self._turn: TrackedTurn | None = None
        self._inside = contextlib.ExitStack()
        self._cancels = 0

    def __repr__(self) -> str:
        return f"<TrackedRun {self.id}>"

    async def __aenter__(self) -> Self:
        turn = self._new_turn(sys._getframe(1))
        await self._begin(turn)
        self._cancels = _cancels_so_far()
        self._inside.enter_context(set_for_block(current_tracked, turn))
        self._inside.enter_context(turn.block.in_this_task())
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> bool:
        self._leave(error)
        by_others = isinstance(error, asyncio.CancelledError) and _cancels_so_far() > self._cancels
        ours = not by_others and self._was_stopped_by(error)
        ending = asyncio.create_task(self._end(error, ours=ours))
        # A cancel of ours that the block never reached arrives here, and is no longer counted.
        if await outlast(ending) and _cancels_so_far() > self._cancels:
            raise asyncio.CancelledError from ending.exception()
        ending.result()
        return ours

    def __enter__(self) -> Self:
        if (loop := self._lifecycle.loop) is None or loop is running_loop():
            raise UsageError(
                "Use `async with` here. A plain `with` needs a pullcord.sync.Runtime, or a "
                "Runtime that is open on another thread's event loop."
            )
        turn = self._new_turn(sys._getframe(1))
        try:
            BlockingCall(loop, lambda: self._begin(turn)).wait()
        except BaseException as error:
            if turn.block.job is not None:  # The interrupt came just too late to cancel the start.
                self.__exit__(None, error, None)
            raise
        self._inside.enter_context(set_for_block(current_tracked, turn))
        self._inside.enter_context(turn.block.in_this_thread())
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        self._leave(error)
        assert self._turn is not None
        ours = self._was_stopped_by(error)

        async def end() -> None:
            await outlast(ending := asyncio.create_task(self._end(error, ours=ours)))
            ending.result()

        if self._turn.loop.is_running():
            BlockingCall(self._turn.loop, end).wait()
        else:  # The runtime has closed, and has stored the turn's end with the block abandoned.
            self._turn.block.end(Ending(error=error, touched=True))
            self._note_receipt()
        return ours

    def _leave(self, error: BaseException | None) -> None:
        assert self._turn is not None
        with self._inside:
            self._turn.block.release(error)

    def _new_turn(self, frame: FrameType) -> TrackedTurn:
        if self._turn is not None:
            raise UsageError(f"{self.id} has been entered already; call track() for each run.")
        self._turn = TrackedTurn(self._lifecycle.turns, self._name, self._new, frame)
        return self._turn

    async def _begin(self, turn: TrackedTurn) -> None:
        await self._lifecycle.ready_for_turns()
        await turn.begin()

    def _was_stopped_by(self, error: BaseException | None) -> bool:
        return self._turn is not None and self._turn.block.was_stopped_by(error)

    async def _end(self, error: BaseException | None, *, ours: bool) -> None:
        assert self._turn is not None
        stop_for = None if ours else _reason_to_stop(error)
        await self._turn.end(Ending(error=error, touched=ours or bool(stop_for)), stop_for)
        self._note_receipt()

    def _note_receipt(self) -> None:
        assert self._turn is not None
        if (driver := self._turn.driver).state.stop is not None:
            account = Account(driver.state, driver.events)
            self.receipt = account.receipt(None, {}, already_ended=False)


def _reason_to_stop(error: BaseException | None) -> StopReason | None:
    """None if the block ended by itself, even with an exception."""
    if isinstance(error, asyncio.CancelledError | GeneratorExit):
        return reason_of_cancel()
    # Celery's is an `Exception`. Any other timeout may be the block's own, and so is a failure.
    if "TimeLimit" in type(error).__name__:
        return StopReason.DEADLINE
    return None if error is None or isinstance(error, Exception) else reason_for(error)


def _cancels_so_far() -> int:
    task = asyncio.current_task()
    return 0 if task is None else task.cancelling()
