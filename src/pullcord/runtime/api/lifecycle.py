"""Opens and closes a runtime's services, and runs its background tasks in between."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from typing import Any

from pullcord.core.errors import UsageError
from pullcord.core.reports import Work
from pullcord.runtime.control import notebook
from pullcord.runtime.dispatch.outbox import Dispatcher, Outbox
from pullcord.runtime.execution.approvals import Approver
from pullcord.runtime.execution.info import HELD, Setup, WaitPolicy
from pullcord.runtime.lifecycle import closing, sampling
from pullcord.runtime.lifecycle.live_turns import LiveTurns
from pullcord.runtime.lifecycle.resumer import Recipe, Resumer
from pullcord.runtime.lifecycle.resumes import MakeDeps, Resumes
from pullcord.runtime.log import whole_past
from pullcord.runtime.setup.cancel_source import prove_live
from pullcord.runtime.setup.definition import BaseAgent, Definition
from pullcord.runtime.setup.services import Services
from pullcord.work.cancel import current_signal
from pullcord.work.jobs.executor import Executor
from pullcord.work.waiting import outlast

logger = logging.getLogger("pullcord")


class Lifecycle:
    """The internal side of a `Runtime`. Get it with `lifecycle_of`.

    It owns the tasks that open and close the runtime, the sampler, the resumer and the outbox, all
    on the loop that first used the runtime. A stop of a turn does not touch it. Closing stops or
    suspends every turn.
    """

    def __init__(
        self,
        services: Services,
        *,
        dispatcher: Dispatcher | None,
        resumes: Mapping[str, BaseAgent[Any]],
        deps: MakeDeps | None,
        require_live_cancel: bool,
        close_timeout_s: float,
        close_executor: Callable[[Executor], Awaitable[None]],
    ) -> None:
        self.services = services
        self.turns = LiveTurns(services)
        self.outbox = None if dispatcher is None else Outbox(self.turns, dispatcher)
        self.resumes = Resumes(self.turns, resumes, deps)
        self.resumer = Resumer(self.turns)
        self._require_live_cancel = require_live_cancel
        self._close_timeout_s, self._close_executor = close_timeout_s, close_executor
        self._opening: asyncio.Task[None] | None = None
        self._closing: asyncio.Task[list[Work]] | None = None
        self._sampler: asyncio.Task[None] | None = None

    @property
    def loop(self) -> asyncio.AbstractEventLoop | None:
        """The runtime's event loop, or None before its first use. Any thread may read this."""
        return None if self._opening is None else self._opening.get_loop()

    async def ready(self) -> Services:
        """Open the runtime if this is its first use. Raises `UsageError` once it has closed.

        It does not suspend when the runtime is open, so a cancel reaches its turn at once.
        """
        if self.turns.closing:
            raise UsageError("This runtime has closed; enter it again, or make a new one.")
        self._opening = self._opening or asyncio.create_task(self._open())
        if self._opening.get_loop() is not asyncio.get_running_loop():
            raise UsageError("A Runtime serves one event loop; open another on the same journal.")
        if not self._opening.done():
            await asyncio.wait([self._opening])  # A close cancels that, but not this caller.
            # A failure is raised as it is, even if another caller has closed the runtime for it.
            if self._opening.cancelled() or self._opening.exception() is None:
                return await self.ready()
        self._opening.result()
        return self.services

    async def ready_for_turns(self) -> Services:
        """Like `ready`, and start the sampler, which only a runtime that runs turns needs."""
        await self.ready()
        self._sampler = self._sampler or asyncio.create_task(sampling.share_samples(self.turns))
        return self.services

    async def prepare(
        self,
        agent: Definition,
        deps: Any,
        approver: Approver | None,
        principal: str,
        waiting: WaitPolicy | None = None,
    ) -> Setup:
        """Get the runtime and the agent ready for one turn. Nothing is stored.

        Without `waiting` it is a turn of the application's own, to which `resumes=` applies.
        """
        await (await self.ready()).new_turns.wait()
        await self.ready_for_turns()  # It may have closed meanwhile.
        await self.resumer.caught_up()
        if waiting is None and current_signal.get() is not None:
            waiting = HELD  # The call that starts it may answer for its work.
        elif waiting is None:
            own_deps, own_functions = deps is not None, approver is not None
            waiting = self.resumes.policy_for(agent, own_deps=own_deps, own_functions=own_functions)
            deps = deps if own_deps else await self.resumes.deps_for(agent, principal)
        return replace(await self.turns.prepare(agent, deps, approver, principal), waiting=waiting)

    def pick_up_turns_of(self, recipe: Recipe) -> None:
        """Have the open runtime pick up the stored turns that `recipe` knows."""
        self._sampler = self._sampler or asyncio.create_task(sampling.share_samples(self.turns))
        self.resumer.add(recipe)

    async def close(self) -> list[Work]:
        """Close once, and return the work that is still running. A cancel is raised afterwards."""
        if self._closing is None:
            self.turns.closing = True
            self._closing = asyncio.create_task(self._close())
        if await outlast(self._closing):
            raise asyncio.CancelledError
        return self._closing.result()

    async def is_over(self) -> bool:
        """Whether it has closed, or is a fork's copy of an open one. It waits out a close."""
        if self.services.journal.inherited:
            return True
        if self._closing is not None and self._closing.get_loop() is asyncio.get_running_loop():
            await asyncio.wait([self._closing])
        return self._closing is not None

    async def _open(self) -> None:
        services = self.services
        notebook.watch(self.turns)
        await services.journal.open()
        if self._require_live_cancel:
            await prove_live(services.settings.cancel_source, services.journal)
        for name, settings in services.plugins.configured.items():
            try:
                await services.plugins.load(name, **settings)
            except UsageError:
                raise
            except Exception as error:  # One plugin's failure spares the others.
                logger.error("%s", error)
        if self.outbox is not None:
            self.outbox.open()
        self.resumer.open()
        if self.resumes.agents:
            self.pick_up_turns_of(self.resumes)

    async def _close(self) -> list[Work]:
        background = [task for task in (self._opening, self._sampler) if task is not None]
        for task in background:
            task.cancel()
        survivors = await closing.stop_everything(self.turns, self.resumer, self._close_timeout_s)
        await asyncio.gather(*background, return_exceptions=True)
        if self.outbox is not None:
            await self.outbox.close()
        await self._close_executor(self.services.executor)
        await whole_past.outlast_journal(self.services)
        await closing.close_journal(self.services, survivors)
        self.turns.end_views()
        return [closing.as_work(job) for job in survivors]
