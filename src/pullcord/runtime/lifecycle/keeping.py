"""Releases the idle turns of one runtime, and keeps what it needs to pick them up again."""

import asyncio
import contextvars
import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from pullcord.core import ids
from pullcord.journal import Journal
from pullcord.runtime.execution.info import Setup
from pullcord.runtime.execution.run import TurnRun
from pullcord.runtime.log import releasing
from pullcord.runtime.log.releasing import Idle
from pullcord.turn.state import Phase

_RETRY_S = 1.0
logger = logging.getLogger("pullcord")


class Kept(NamedTuple):
    """What a released turn was started with, which no other runtime could make again."""

    setup: Setup
    context: contextvars.Context
    seq: int
    """Of the last event that this runtime's observers have seen."""

    def sharing_with(self, other: "Kept") -> "Kept":
        """The same, made of `other`'s parts where those are alike. Thousands may be kept."""
        setup, context = self.setup, self.context
        if setup.deps is other.setup.deps and setup == other.setup:
            setup = other.setup
        if _identities(context) == _identities(other.context):
            context = other.context
        return Kept(setup, context, self.seq)


class Keeper:
    """Owns the `Kept` of each released turn that only this runtime is to pick up, on its loop.

    A stop of a released turn does not come here: whoever asks for it ends the turn in the journal.
    """

    def __init__(self, journal: Journal, on_stored: Callable[[], object]) -> None:
        self._journal, self._on_stored = journal, on_stored
        self.kept: dict[int, Kept] = {}
        """By the turn's key."""
        self.unstored: set[int] = set()
        """The keys of the turns whose release the journal does not have yet."""

    def release(self, run: TurnRun, runs: Mapping[tuple[str, str], TurnRun]) -> list[TurnRun]:
        """Release the whole tree that `run` is part of, if all of it is idle. Returns its runs."""
        while run.parent is not None:
            run = run.parent
        policy = run.setup.waiting
        if not policy.releases or run.listens_for_cancel or (tree := _idle_tree(run, runs)) is None:
            return []
        for each in tree:
            each.driver.release()
        if policy.keeps:
            kept = Kept(run.setup, run.tasks.new_context(), run.driver.state.seq)
            last = next(reversed(self.kept.values()), kept)
            self.kept[run.info.row.key] = kept.sharing_with(last)
        self.unstored.add(run.info.row.key)
        keeper = self._journal.owner.id if policy.keeps else None
        self._store(
            [Idle(each.info.row, each.driver.state) for each in tree], keeper, policy.shared
        )
        return tree

    def stop_all(self) -> None:
        """End the kept turns, as their drivers would have, when the loop ends without a close."""
        keeper = self._journal.owner.id
        for key, kept in self.kept.items():
            if not kept.setup.waiting.outlives_runtime:
                stop = partial(releasing.stop_kept, key=key, keeper=keeper, watched=False)
                self._journal.submit(stop)

    def _store(self, tree: list[Idle], keeper: str | None, shared: bool, tries: int = 0) -> None:
        """Repeat the write until it is made. Until then the turn looks owned, and nothing runs."""

        def stored(writing: asyncio.Future[None]) -> None:
            if (error := writing.exception()) is None or self._journal.closed:
                self.unstored.discard(tree[0].row.key)
                self._on_stored()
                return
            if not tries:
                logger.warning("Turn %s cannot be released yet: %s", tree[0].row.id, error)
            writing.get_loop().call_later(_RETRY_S, self._store, tree, keeper, shared, tries + 1)

        write = self._journal.submit(
            lambda store: releasing.release(store, tree, keeper=keeper, shared=shared)
        )
        asyncio.wrap_future(write).add_done_callback(stored)


def _identities(context: contextvars.Context) -> dict[object, int]:
    return {variable: id(value) for variable, value in context.items()}


def _idle_tree(run: TurnRun, runs: Mapping[tuple[str, str], TurnRun]) -> list[TurnRun] | None:
    """The turn and its sub-agents, parents first, or None unless all of them are idle."""
    if not run.is_idle:
        return None
    state, tree = run.driver.state, [run]
    for call in state.calls:
        if call.phase is Phase.STARTED:
            child = runs.get((run.info.principal, ids.child_turn_id(call.id)))
            if child is None or (child.driver.state.pause is None) != (state.pause is None):
                return None
            if (below := _idle_tree(child, runs)) is None:
                return None
            tree += below
    return tree
