"""What all the turns of one runtime share."""

import asyncio
import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from pullcord.core.outcomes import StopMode
from pullcord.journal import Journal, Store
from pullcord.models import ModelClient
from pullcord.runtime.setup.cancel_source import CancelSource
from pullcord.tools.plugins import PluginHost
from pullcord.work.jobs.executor import Executor
from pullcord.work.pacing import Pacer

ApprovalPolicy = Collection[str] | Callable[[str, Mapping[str, Any]], bool]
TURNS_PER_PASS = 32


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options of a `Runtime` that its turns read, already checked."""

    default_stop: StopMode
    require_approval: ApprovalPolicy
    approval_timeout_s: float
    permissive: bool
    cancel_source: CancelSource | None
    keep_requests: bool


@dataclass(frozen=True, kw_only=True)
class Services:
    """The long-lived parts of one runtime. Its `Lifecycle` opens and closes them."""

    settings: Settings
    journal: Journal
    new_journal: Callable[[], Journal]
    """Gives the same journal again, not yet opened, for reading once `journal` has closed."""
    executor: Executor
    models: ModelClient
    plugins: PluginHost

    @functools.cached_property
    def new_turns(self) -> Pacer:
        """Spreads turns that are started together, so that the first need not wait for the last."""
        return self._pacer()

    @functools.cached_property
    def stopped_turns(self) -> Pacer:
        """Spreads the endings of turns that are stopped together, so that other turns go on."""
        return self._pacer()

    def _pacer(self) -> Pacer:
        journal = self.journal
        return Pacer(TURNS_PER_PASS, lambda: journal.backlog >= TURNS_PER_PASS)

    def hold_lease(self, store: Store, loop: asyncio.AbstractEventLoop) -> None:
        """Make this runtime an owner when the transaction commits, and keep its lease renewed.

        If `loop` is closed under the runtime, nothing can drive its turns again. The lease then
        lapses as soon as the last job of that loop has ended.
        """

        def abandoned() -> bool:
            return loop.is_closed() and all(job.loop is not loop for job in self.executor.jobs())

        self.journal.hold_lease(store, abandoned)
