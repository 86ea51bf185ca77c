"""Picks up the turns that need a driver: those that were released, suspended or orphaned."""

import asyncio
import contextlib
import contextvars
import functools
import logging
import math
import time
from collections.abc import Collection
from typing import Protocol

from pullcord.core import ids
from pullcord.core.durations import NEVER
from pullcord.core.errors import Conflict, JournalError, NotFound, UsageError
from pullcord.core.text import describe
from pullcord.journal import Store, TurnRow
from pullcord.runtime.execution.info import Setup
from pullcord.runtime.execution.run import TurnRun
from pullcord.runtime.lifecycle.live_turns import LiveTurns
from pullcord.runtime.log.outside_writes import end_children
from pullcord.runtime.log.releasing import WAKE_TOPIC
from pullcord.work.owned.origins import leave_call
from pullcord.work.waiting import call_on

POLL_S = 2.0
"""A write or an expiry is noticed sooner. The poll is for retries, and for lost notifications."""
ORPHANS_EVERY_S = 2.0
RETRY_S = 2.0
SWEEP_EVERY_S = 60.0
PICKUPS_AT_ONCE = 64
PREPARE_TIMEOUT_S = 120.0
CATCH_UP_S = 10.0
"""How long an opening runtime waits for the turns that it found to be picked up."""
logger = logging.getLogger("pullcord")


class Recipe(Protocol):
    """Makes again what a stored turn was started with."""

    @property
    def agents(self) -> Collection[str]:
        """The names of the agents that it knows."""

    async def setup_for(self, row: TurnRow) -> Setup | None:
        """Prepare the turn's agent. None if this turn is not for this recipe."""

    def picked_up(self, run: TurnRun) -> None:
        """Take note of a turn that now runs here."""


class Resumer:
    """Looks in the journal for turns that this runtime should drive, and picks them up.

    It owns the tasks that look and that prepare those turns, on the runtime's loop. While it has
    no recipe and the runtime keeps no turn, it reads nothing. A stop of a turn that is being
    prepared ends the turn in the journal, and the pickup then finds nothing to take.
    """

    def __init__(self, turns: LiveTurns) -> None:
        self._turns, self._journal = turns, turns.journal
        self._recipes: list[Recipe] = []
        self._pickups: dict[int, asyncio.Task[bool]] = {}
        self._preparing: set[asyncio.Task[object]] = set()
        self._retry_at: dict[int, float] = {}
        self._reported: set[int] = set()
        self._looking: asyncio.Task[None] | None = None
        self._adopting: asyncio.Task[None] | None = None
        self._commits = 0
        self._alone_at: int | None = None
        """`_commits` before the last look for orphans that found only this runtime's turns."""

    def open(self) -> None:
        # A runtime that a tool opens picks up turns that are no part of that tool's call.
        self._context = contextvars.copy_context()
        self._context.run(leave_call)
        self._looking = asyncio.create_task(
            self._keep_looking(), name="pullcord resumer", context=self._context.copy()
        )
        self._looking.add_done_callback(self._on_looking_ended)

    def add(self, recipe: Recipe) -> None:
        """Begin to pick up the turns that `recipe` knows, starting with every orphan."""
        self._recipes.append(recipe)
        self._turns.adopter = self
        self._turns.prepare_for_answers()
        self._adopting = self._spawn_adoption(after=self._adopting, everything=True)
        self._turns.look_for_work.set()

    async def remove(self, recipe: Recipe, timeout_s: float) -> None:
        """Pick up no more of the recipe's turns, and wait for those that are being stored."""
        with contextlib.suppress(ValueError):
            self._recipes.remove(recipe)
        if self._pickups:
            await asyncio.wait(self._pickups.values(), timeout=timeout_s)

    @property
    def agents(self) -> set[str]:
        """The names of the agents whose turns it picks up."""
        return {name for recipe in self._recipes for name in recipe.agents}

    async def adopt(self, row: TurnRow) -> None:
        """Try now to pick up an orphan. Cancelling this leaves the attempt to go on."""
        if earlier := self._pickups.get(row.key):  # That one may have looked too soon.
            await asyncio.wait([earlier])
        await asyncio.wait([self._start_pickup(row.key)])

    async def caught_up(self) -> None:
        """Wait for the orphans that are being picked up, or a new turn could supersede one."""
        if self._adopting is not None and not self._adopting.done():
            await asyncio.wait([self._adopting], timeout=CATCH_UP_S)

    async def close(self) -> None:
        """Stop looking. A turn that is already being taken over gets its driver."""
        tasks = [task for task in (self._looking, self._adopting) if task is not None]
        for task in (*tasks, *self._preparing):
            task.cancel()
        await asyncio.gather(*tasks, *self._pickups.values(), return_exceptions=True)

    def _on_looking_ended(self, _: object) -> None:
        if not self._turns.closing:
            self._turns.keeper.stop_all()

    async def _keep_looking(self) -> None:
        loop, poked = asyncio.get_running_loop(), self._turns.look_for_work
        due_in_s, poke = POLL_S, functools.partial(call_on, loop, poked.set)
        adopt_at, sweep_at = loop.time() + ORPHANS_EVERY_S, loop.time() + SWEEP_EVERY_S

        def on_commit() -> None:
            self._commits += 1
            poke()

        with contextlib.ExitStack() as stack:
            if self._journal.shared:
                stack.callback(self._journal.subscribe(WAKE_TOPIC, lambda _: poke()))
            stack.callback(self._journal.watch_commits, None)
            while True:
                wanted = self._recipes or self._turns.keeper.kept
                self._journal.watch_commits(on_commit if wanted else None)
                poll_s = min(POLL_S, due_in_s)
                if due_in_s == math.inf and self._is_alone:  # Only a commit can make work.
                    poll_s = sweep_at - loop.time()
                elif self._recipes:
                    poll_s = min(poll_s, adopt_at - loop.time())
                timer = loop.call_later(poll_s, poked.set) if wanted else None
                await poked.wait()
                poked.clear()
                if timer is not None:
                    timer.cancel()
                if not (self._recipes or self._turns.keeper.kept):
                    continue
                if self._recipes and loop.time() >= adopt_at:
                    adopt_at = loop.time() + ORPHANS_EVERY_S
                    if self._adopting is None or self._adopting.done():
                        self._adopting = self._spawn_adoption(after=None, everything=False)
                # It is tried again; a broken journal shows itself to whoever writes to it.
                due_in_s = POLL_S
                with contextlib.suppress(JournalError):
                    due_in_s = await self._wake_due()
                    if loop.time() >= sweep_at:
                        sweep_at = loop.time() + SWEEP_EVERY_S
                        await self._sweep()

    @property
    def _is_alone(self) -> bool:
        """Whether no other runtime is driving a turn, and the journal would tell of a new one."""
        return self._alone_at == self._commits and not self._journal.shared

    async def _wake_due(self) -> float:
        """Begin to pick up the turns that are due, and return the seconds until one may be."""
        owner, agents = self._journal.owner.id, self.agents

        def look(store: Store) -> tuple[list[int], float]:
            wake_at = store.released.next_wake(now := store.now())
            wait_s = wake_at - now if wake_at < NEVER else math.inf
            return store.released.due(now, owner, agents), wait_s

        due, wait_s = await self._journal.read(look)
        now = time.monotonic()
        for key in due:
            if len(self._pickups) >= PICKUPS_AT_ONCE:
                break
            if self._retry_at.get(key, 0) <= now:
                self._start_pickup(key)
        return min(wait_s, POLL_S) if due else wait_s

    async def _sweep(self) -> None:
        """Forget the turns that another runtime has taken over, or that have been deleted."""
        keeper, owner = self._turns.keeper, self._journal.owner.id
        before = {key: kept for key, kept in keeper.kept.items() if key not in keeper.unstored}
        still = await self._journal.read(lambda s: s.released.kept_by(owner)) if before else set()
        for key in before.keys() - still - self._pickups.keys():
            if keeper.kept.get(key) is before[key]:
                del keeper.kept[key]
        now = time.monotonic()
        self._retry_at = {key: at for key, at in self._retry_at.items() if at > now - RETRY_S * 2}
        self._reported &= self._retry_at.keys()

    def _spawn_adoption(
        self, *, after: asyncio.Task[None] | None, everything: bool
    ) -> asyncio.Task[None]:
        """Pick up orphans. Those that are released and not yet due count only in `everything`."""
        commits, me = self._commits, self._journal.owner.id

        def look(store: Store) -> tuple[list[TurnRow], list[TurnRow]]:
            awake = store.awake()
            orphans = _orphans([*awake, *(store.unshared() if everything else ())])
            are_mine = all(row.owner is not None and row.owner.id == me for row in awake)
            self._alone_at = commits if are_mine and not orphans else None
            return orphans, _ended_roots(store, orphans)

        async def adopt() -> None:
            if after is not None:
                await after
            try:
                orphans, ended = await self._journal.read(look)
                for root in ended:
                    await self._journal.write(functools.partial(end_children, row=root))
            except JournalError as error:
                logger.warning("Could not look for turns to resume: %s", error)
                return
            # The oldest first, since a queued turn would end an orphan that is ahead of it.
            stuck = set()
            for row in filter(_is_root, orphans):
                place = row.principal, row.conversation
                if place not in stuck and not await asyncio.shield(self._start_pickup(row.key)):
                    stuck.add(place)

        return asyncio.create_task(adopt(), context=self._context.copy())

    def _start_pickup(self, key: int) -> asyncio.Task[bool]:
        def done(_: object) -> None:
            # Others may wait for its place, and the turn itself may be due again.
            self._turns.look_for_work.set()
            del self._pickups[key]

        if key not in self._pickups:
            task = asyncio.create_task(self._pick_up(key), context=self._context.copy())
            self._pickups[key] = task
            task.add_done_callback(done)
        return self._pickups[key]

    async def _pick_up(self, key: int) -> bool:
        """False if the turn could not be prepared, and so is still to be picked up."""
        turns, row = self._turns, None
        try:
            row = await self._journal.read(lambda store: store.turn(key))
            if row is None or turns.closing:
                return True
            mine = row.owner is not None and row.owner.id == self._journal.owner.id
            if row.released and mine and key in turns.keeper.kept:
                with _unless_beaten():
                    await turns.pick_up_kept(key)
            elif not (row.released or row.orphaned):
                pass  # Another runtime was quicker.
            elif row.kept or row.dispatched or not await self._pick_up_by_recipe(row):
                self._retry_at[key] = time.monotonic() + RETRY_S
        except Exception as error:
            self._retry_at[key] = time.monotonic() + RETRY_S
            if key not in self._reported and not turns.closing:
                self._reported.add(key)
                why = str(error) if isinstance(error, UsageError) else describe(error)
                logger.error("Cannot resume %s yet: %s", row.id if row else "a turn", why)
            return False
        return True

    async def _pick_up_by_recipe(self, row: TurnRow) -> bool:
        if row.status.ended:  # Its keeper died before it had seen that.
            await self._journal.write(lambda store: store.released.remove(row.key))
            return True
        for recipe in self._recipes.copy():
            if setup := await self._prepare(recipe, row):
                if recipe in self._recipes:
                    with _unless_beaten():
                        recipe.picked_up(await self._turns.pick_up(setup, row.key))
                return True
        return False

    async def _prepare(self, recipe: Recipe, row: TurnRow) -> Setup | None:
        # Only this part may be cancelled. A cancel of the takeover would stop the turn.
        task = asyncio.current_task()
        assert task is not None
        self._preparing.add(task)
        try:
            async with asyncio.timeout(PREPARE_TIMEOUT_S):
                return None if self._turns.closing else await recipe.setup_for(row)
        finally:
            self._preparing.discard(task)


def _unless_beaten() -> contextlib.suppress:
    """For a takeover, which another runtime may make first. Not for the application's code."""
    return contextlib.suppress(Conflict, NotFound)


def _orphans(rows: list[TurnRow]) -> list[TurnRow]:
    """The turns whose owner died before they ended, the oldest first."""
    found = {row.key: row for row in rows if row.orphaned and not row.status.ended}
    return [found[key] for key in sorted(found)]


def _ended_roots(store: Store, orphans: list[TurnRow]) -> list[TurnRow]:
    """The top-level turns that have ended, and left some of `orphans` behind as sub-agents."""
    names = dict.fromkeys(
        (ids.root_of(row.id), row.principal) for row in orphans if not _is_root(row)
    )
    return [root for name in names for root in store.find(*name) if root.status.ended]


def _is_root(row: TurnRow) -> bool:
    return ids.root_of(row.id) == row.id
