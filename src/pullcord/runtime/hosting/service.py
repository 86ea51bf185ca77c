"""Starts, resumes and drains the turns of one server, whatever protocol it speaks.

It raises plain errors, which each front end translates into its own.
"""

import asyncio
import contextlib
import dataclasses
import logging
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from typing import Any, TypeVar

from pullcord.core.errors import NotFound, PullcordError
from pullcord.core.events import ApprovalDecided, QuestionAnswered
from pullcord.core.outcomes import StopReason
from pullcord.core.text import describe
from pullcord.journal import Store, TurnRow
from pullcord.journal.tables.served import Served
from pullcord.runtime.api.agent import Agent
from pullcord.runtime.api.runtime import Runtime, lifecycle_of
from pullcord.runtime.control import answers
from pullcord.runtime.control.turn import Turn, handle_of
from pullcord.runtime.dispatch.outbox import Outbox
from pullcord.runtime.execution.info import ANYWHERE, HELD, Setup
from pullcord.runtime.execution.run import TurnRun
from pullcord.runtime.hosting import client_tools, hosting
from pullcord.runtime.lifecycle.live_turns import SHUTDOWN
from pullcord.runtime.lifecycle.opening import NewTurn
from pullcord.runtime.lifecycle.resumer import Resumer
from pullcord.runtime.lifecycle.resumes import deps_of
from pullcord.runtime.log import outside_writes
from pullcord.runtime.setup.definition import definition_of
from pullcord.runtime.setup.principals import Principal
from pullcord.work.waiting import Changes, resolve

_T = TypeVar("_T")
_OPENING_S = 1.0
"""How long a shutdown waits for a turn that is about to be stored."""
_REMOTE_STOP_S = 5.0
"""How long a shutdown waits for a worker to end a foreground turn."""
logger = logging.getLogger("pullcord")


class UnknownAgent(NotFound):
    """The service has no agent of that name."""


class NotAdmitted(PullcordError):
    """The turn was refused before it had any effect, so the same request may be sent again."""


class TooManyTurns(NotAdmitted):
    """The principal has as many turns running as the service allows."""


class ShuttingDown(NotAdmitted):
    """The service is draining, or has closed."""

    def __init__(self) -> None:
        super().__init__("The server is shutting down.")


@dataclasses.dataclass(frozen=True)
class Variant:
    """How one served agent differs from the rest. It runs here even if they are dispatched."""

    for_operators: Agent[Any]
    check_ready: Callable[[], Awaitable[None]]
    """Raises if a new turn should be refused for now."""


class Service:
    """Serves a set of agents on one runtime.

    It owns the turns that it has started or picked up, on the runtime's loop, and is the `Recipe`
    for its background turns. A turn is dropped once its work has ended or it is released. `drain`
    stops the foreground turns that are left, and suspends the background ones.
    """

    def __init__(
        self,
        runtime: Runtime,
        agents: Mapping[str, Agent[Any]],
        variants: Mapping[str, Variant],
        *,
        deps: Callable[[str], Any] | None,
        max_turns: int,
    ) -> None:
        self.runtime, self.agents = runtime, agents
        self._variants = variants
        self.draining = False
        self._deps, self._max_turns = deps, max_turns
        self._turns: dict[Turn[Any], Served] = {}
        self._dispatched: dict[Turn[Any], asyncio.Task[None]] = {}
        """The foreground turns that workers run, each with the wait for its end."""
        self._starting: list[str] = []
        """The request digest of each turn that is being opened."""
        self._hurried = self._leaving = False
        self._changes = Changes()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._resumer: Resumer | None = None

    async def open(self) -> None:
        """Resume the background turns that a dead server left, and keep looking for more."""
        self.closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.journal = await hosting.journal_of(self.runtime)
        lifecycle = lifecycle_of(self.runtime)
        self._resumer = lifecycle.resumer
        lifecycle.pick_up_turns_of(self)
        await self._resumer.caught_up()

    def agent(self, name: str) -> Agent[Any]:
        """The served agent of that name. Raises `UnknownAgent`."""
        if name not in self.agents:
            message = f"There is no agent named {name!r:.80}; there are: {', '.join(self.agents)}."
            raise UnknownAgent(message)
        return self.agents[name]

    async def start(self, agent: Agent[Any], new: NewTurn, served: Served) -> Turn[Any]:
        """Start a turn, or raise `NotAdmitted`.

        Cancelling this stops a foreground turn, and leaves a background one to go on.
        """
        if self.draining:
            raise ShuttingDown
        if served.client_tools:
            client_tools.check(served.client_tools, definition_of(agent))
        if variant := self._variants.get(agent.name):
            await variant.check_ready()

        def admit(store: Store, key: int) -> None:
            if self._leaving:  # It was slow to prepare, and the drain would miss it.
                raise ShuttingDown
            # First, since its lock lets `on_stored` see what another replica is admitting.
            running = store.served.count_active(new.principal)
            if new.on_stored is not None:
                new.on_stored(store, key)
            if running >= self._max_turns:
                raise TooManyTurns(f"You have {self._max_turns} turns running, which is the limit.")
            store.served.add(key, served)

        async def launch() -> Turn[Any]:
            admitted = dataclasses.replace(new, on_stored=admit)
            self._starting.append(served.digest)
            try:
                if variant is None and (outbox := hosting.outbox_of(self.runtime)):
                    return await self._dispatch(outbox, agent, admitted, served)
                deps = await deps_of(self._deps, new.principal)
                if self._leaving:
                    raise ShuttingDown
                # A foreground turn ends with its request, which is held open here anyway.
                waiting = ANYWHERE if served.background else HELD
                asked, approver = self._agent_for(agent.name, served), hosting.approver_for(served)
                turn = await hosting.start(self.runtime, asked, admitted, deps, approver, waiting)
                return self._track(turn, served)
            finally:
                self._starting.remove(served.digest)
                self._changes.announce()

        return await (self.finish(launch()) if served.background else launch())

    async def finish(self, work: Coroutine[Any, Any, _T]) -> _T:
        """Await `work`, which goes on to its end if this is cancelled."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return await asyncio.shield(task)

    async def deps_for(self, principal: str) -> Any:
        return await deps_of(self._deps, principal)

    async def decide(self, decision: ApprovalDecided, who: Principal) -> None:
        """Store a decision, once the served tool's own validators have passed its arguments."""
        turns = lifecycle_of(self.runtime).turns
        await answers.decide(turns, decision, who, map(definition_of, self.agents.values()))

    async def answer(self, answer: QuestionAnswered, who: Principal) -> None:
        """Store an answer, once the served tool's own validators have passed it."""
        turns = lifecycle_of(self.runtime).turns
        await answers.answer(turns, answer, who, map(definition_of, self.agents.values()))

    async def opened(self, digest: str) -> None:
        """Wait until no turn is being opened here for a request with that digest."""
        await self._changes.until(lambda: digest not in self._starting)

    def hurry(self) -> None:
        """Cut the drain short."""
        self._hurried = True
        self._changes.announce()

    async def drain(self, timeout_s: float) -> None:
        """Start nothing more, and give the turns that are running time to end.

        Then the foreground ones are cancelled, and the background ones suspended.
        """
        self.draining = True
        self._changes.announce()
        if self._resumer is None:
            return
        await self._resumer.remove(self, _OPENING_S)
        ended = asyncio.create_task(self._all_ended())
        ended.add_done_callback(lambda _: self._changes.announce())
        await self._changes.until(lambda: ended.done() or self._hurried, timeout_s)
        ended.cancel()
        self._leaving = True
        await self._changes.until(lambda: not self._starting, _OPENING_S)
        leaving = [self._stop_or_suspend(turn, served) for turn, served in self._turns.items()]
        leaving += [self._stop_dispatched(turn, ended) for turn, ended in self._dispatched.items()]
        for error in filter(None, await asyncio.gather(*leaving, return_exceptions=True)):
            logger.error("A turn could not be left in good order: %s", describe(error))
        resolve(self.closed)

    async def _all_ended(self) -> None:
        await self._changes.until(lambda: not self._starting)
        for turn in list(self._turns):
            if run := handle_of(turn).run:  # A turn that is released has nothing left to finish.
                await run.driver.wait(lambda: run.driver.state.ending)
        if self._dispatched:
            await asyncio.wait(self._dispatched.values())

    async def _stop_dispatched(self, turn: Turn[Any], ended: asyncio.Task[None]) -> None:
        hosting.signal(turn, StopReason.SHUTDOWN)
        await asyncio.wait(
            [ended], timeout=_REMOTE_STOP_S
        )  # The stop stands if its worker is slow.
        ended.cancel()

    async def _stop_or_suspend(self, turn: Turn[Any], served: Served) -> None:
        if served.background and not turn.status.ended:
            await hosting.suspend(turn)
        else:
            hosting.signal(turn, StopReason.SHUTDOWN)
            await hosting.wait_ended(turn)

    def _agent_for(self, name: str, served: Served) -> Agent[Any]:
        variant = self._variants.get(name) if served.operator else None
        return hosting.as_asked(variant.for_operators if variant else self.agents[name], served)

    def _track(self, turn: Turn[Any], served: Served) -> Turn[Any]:
        self._turns[turn] = served
        hosting.released(turn).add_done_callback(lambda _: self._turns.pop(turn))
        return turn

    async def _dispatch(
        self, outbox: Outbox, agent: Agent[Any], new: NewTurn, served: Served
    ) -> Turn[Any]:
        """Hand a turn to the workers. A foreground one is still followed, for its client."""
        if hosting.is_closed(self.runtime):
            raise ShuttingDown
        turn = await outbox.start(definition_of(agent), new, tied=not served.background)
        if not served.background:
            task = self._dispatched[turn] = asyncio.create_task(self._follow(turn))
            task.add_done_callback(lambda _: self._dispatched.pop(turn))
        return turn

    async def _follow(self, turn: Turn[Any]) -> None:
        with contextlib.suppress(PullcordError):
            await hosting.wait_ended(turn)

    # These implement `Recipe`, with `agents`.

    async def setup_for(self, row: TurnRow) -> Setup | None:
        if (served := await self.journal.read(lambda store: store.served.get(row.key))) is None:
            return None
        if not served.background:
            # Its client lost the connection when its server died.
            await self.journal.write(lambda store: _end(store, row))
        if not served.background or row.agent not in self.agents:
            return None
        agent = definition_of(self._agent_for(row.agent, served))
        deps = await deps_of(self._deps, row.principal)
        turns, approver = lifecycle_of(self.runtime).turns, hosting.approver_for(served)
        setup = await turns.prepare(agent, deps, approver, row.principal)
        return dataclasses.replace(setup, waiting=ANYWHERE)

    def picked_up(self, run: TurnRun) -> None:
        self._track(hosting.handle_on(self.runtime, run), Served(background=True))


def _end(store: Store, row: TurnRow) -> None:
    if (latest := store.turn_again(row)) and latest.orphaned:
        outside_writes.end_orphan(store, latest, SHUTDOWN)
