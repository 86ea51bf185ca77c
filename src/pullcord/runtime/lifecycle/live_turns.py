"""The turns that one runtime is running: starting, resuming, finding and suspending them."""

import asyncio
import contextlib
import dataclasses
import functools
import itertools
import weakref
from collections.abc import AsyncIterator, Callable, Mapping, MutableMapping, Sequence
from typing import Any

from pullcord.core import ids
from pullcord.core.errors import UsageError
from pullcord.core.events import Event, StopRequested
from pullcord.core.outcomes import Status, StopReason
from pullcord.journal import Store, TurnRow
from pullcord.runtime.execution.approvals import Approver
from pullcord.runtime.execution.calls import Subagent
from pullcord.runtime.execution.info import Setup
from pullcord.runtime.execution.run import TurnRun
from pullcord.runtime.lifecycle import opening
from pullcord.runtime.lifecycle.adoption import Adopter, Guard, after_adoption
from pullcord.runtime.lifecycle.keeping import Keeper
from pullcord.runtime.lifecycle.opening import AgentCheck, NewTurn, Opened
from pullcord.runtime.lifecycle.starting import Starting
from pullcord.runtime.lifecycle.subagents import ChildWorker
from pullcord.runtime.lifecycle.undoers import Undoers
from pullcord.runtime.lifecycle.unloading import UnloadedTools
from pullcord.runtime.log import conversations, outside_writes
from pullcord.runtime.log.releasing import WAKE_TOPIC
from pullcord.runtime.log.view import View, follow
from pullcord.runtime.setup.cancel_reason import reason_of_cancel
from pullcord.runtime.setup.definition import Definition
from pullcord.runtime.setup.principals import Principal
from pullcord.runtime.setup.services import Services
from pullcord.tools import answers
from pullcord.tools.base import CallHost
from pullcord.turn.machine import RUNTIME
from pullcord.work.cancel import CancelSignal, current_signal
from pullcord.work.jobs.job import Job
from pullcord.work.waiting import outlast
from pullcord.work.workers.scoped import install_wrappers

Observer = Callable[[TurnRun, Sequence[Event]], None]
"""Is told what a turn has stored, on the loop. It must neither block nor raise."""
SHUTDOWN = StopRequested(reason=StopReason.SHUTDOWN, requester=RUNTIME)


class Seat:
    """Where the handles on one turn find its current run. It lasts as long as they do.

    It is used on the runtime's loop, and a stop does not concern it.
    """

    __slots__ = ("__weakref__", "run", "status")

    def __init__(self, run: TurnRun | None, status: Status) -> None:
        self.run = run
        """None while the turn is released or runs elsewhere."""
        self.status = status
        """As it was last seen, for when there is no run."""


class LiveTurns:
    """Owns the `TurnRun` of every turn that a runtime drives, and their unfinished jobs.

    It is used on the runtime's loop. A stopped turn stays in `runs` until its driver retires, and
    a job stays in `jobs` until it really ends. Cancelling a method that opens a turn stops that
    turn, if it was stored, and waits for it to end.

    An idle turn leaves `runs` when it is released, and gets a new run when it is picked up.
    """

    def __init__(self, services: Services) -> None:
        self.services, self.journal = services, services.journal
        self.runs: dict[tuple[str, str], TurnRun] = {}
        """By principal and turn id."""
        self.jobs: dict[Job, TurnRun] = {}
        """Other threads remove from this, so iterate over a copy."""
        self.job_added = asyncio.Event()
        """Cleared by the sampler, which rests while nothing changes."""
        self.opening: set[asyncio.Future[Opened]] = set()
        """The writes of turns that are being stored and have no driver yet."""
        self.starting = Starting()
        self.observers: list[Observer] = []
        self.agent_checks: list[AgentCheck] = []
        self.closing = False
        """Set when the runtime begins to close. No turn is opened after that."""
        self.adopter: Adopter | None = None
        """Set once the runtime picks up other runtimes' turns."""
        self.look_for_work = asyncio.Event()
        """Set when a released turn may have become due."""
        self.keeper = Keeper(self.journal, self.look_for_work.set)
        self.on_wake: list[Callable[[], object]] = [self.look_for_work.set]
        self.undoers = Undoers()
        self._unloaded = UnloadedTools(services.plugins)
        self._seats: weakref.WeakValueDictionary[int, Seat] = weakref.WeakValueDictionary()
        self._definitions: MutableMapping[str, Definition] = weakref.WeakValueDictionary()
        self._by_conversation: dict[tuple[str, str], set[TurnRun]] = {}
        self._followers: dict[int, set[View]] = {}

    async def prepare(
        self,
        agent: Definition,
        deps: Any,
        approver: Approver | None,
        principal: str,
        caller: CancelSignal | None = None,
    ) -> Setup:
        """Get an agent's model and tools ready for one turn. Nothing is stored.

        `caller` is the signal of the call that asks for the turn, by default the current one.
        """
        caller = caller or current_signal.get()
        # Thousands of waiting turns may be of one agent, and each keeps its definition.
        same = self._definitions.get(agent.name)
        if same is not None and same.tools is agent.tools and same == agent:
            agent = same
        self._definitions[agent.name] = agent
        return await opening.prepare(
            self.services, agent, deps, approver, principal, self.agent_checks, caller
        )

    async def start(self, setup: Setup, new: NewTurn) -> TurnRun:
        """Store a new turn and start running it."""
        for run in list(self._by_conversation.get((new.principal, new.conversation), ())):
            if run.driver.unstored:
                # That turn has ended, but its ending is not stored. Try that write again first, or
                # the conversation would look busy.
                await run.driver.settled()
        owner = self.journal.owner.id
        new = dataclasses.replace(new, has_deps=setup.deps is not None)

        async def create(guard: Guard) -> TurnRun:
            def write(store: Store) -> Opened:
                guard(store)
                return opening.create(store, self.services, setup.agent, new, owner)

            return await self._open(setup, write)

        def ahead(store: Store) -> list[TurnRow]:
            store.lock("turn", new.id)  # In the order in which `create` takes its locks.
            return store.active_in(new.principal, new.conversation)

        adopter = None if new.if_busy == "supersede" else self.adopter
        return await after_adoption(adopter, ahead, create)

    async def start_child(self, setup: Setup, new: NewTurn, parent: TurnRun) -> TurnRun:
        """Start a sub-agent's turn, or continue it if it was stored before a crash."""
        return await self._open(
            setup,
            lambda store: opening.create_or_take_child(store, self.services, setup, new),
            parent,
        )

    async def resume(self, setup: Setup, turn_id: str, who: Principal) -> TurnRun:
        """Take over an orphaned or released turn, lift any pause, and continue it."""
        return await self._open(
            setup,
            lambda store: opening.take_orphan(store, self.services, setup, turn_id, who),
        )

    async def pick_up(self, setup: Setup, key: int) -> TurnRun:
        """Continue a released turn or an orphan. Raises `Conflict` if another runtime has it."""
        return await self._open(setup, lambda s: opening.pick_up(s, self.services, setup, key))

    async def pick_up_kept(self, key: int) -> None:
        """Continue a turn that this runtime keeps, as whoever started it. Also while it closes."""
        setup, context, _ = self.keeper.kept[key]
        taking = self._take(setup, lambda s: opening.pick_up(s, self.services, setup, key), None)
        await asyncio.create_task(taking, context=context.copy())

    async def claim(self, setup: Setup, row: TurnRow) -> TurnRun:
        """Run a dispatched turn. Raises `Conflict` if it is not free for this worker."""
        return await self._open(
            setup, lambda store: opening.claim(store, self.services, setup, row)
        )

    async def suspend(self, run: TurnRun) -> None:
        """Stop a turn's work in flight, record how each piece ended, and leave it to be resumed.

        A turn that is already stopping ends instead, and at once even if that stop was after-step.
        """
        driver = run.driver
        driver.suspend()
        await driver.wait(lambda: driver.state.closing or driver.state.ending or driver.retired)
        if driver.state.closing and not driver.state.ending:
            driver.stop(SHUTDOWN)
        await driver.wait(lambda: driver.state.ending or driver.retired)
        # Abandoned work keeps the turn this runtime's, so that its real ending can still be stored.
        if driver.state.at_rest and not driver.state.loose:
            await self.disown(run)

    def disown(self, run: TurnRun) -> asyncio.Future[None]:
        """Give up a suspended turn, so that another runtime need not wait for this one's lease."""
        row = run.info.row
        write = self.journal.submit(lambda store: outside_writes.leave_suspended(store, row))
        return asyncio.wrap_future(write)

    async def load_plugin(self, name: str, settings: Mapping[str, Any]) -> None:
        await self.services.plugins.load(name, **settings)
        self._unloaded.discard(name)

    async def unload_plugin(self, name: str, timeout_s: float) -> list[Job]:
        """Unload a plugin, and withdraw its requests for approval. Returns its surviving jobs."""
        self._unloaded.add(name)
        affected = [run for run in self.runs.values() if self._unloaded.withdraw_from(run)]
        survivors = await self.services.plugins.unload(name, timeout_s=timeout_s)
        agents = self.adopter.agents if self.adopter else ()
        if self.keeper.kept or agents:
            owner = self.journal.owner.id
            await self.journal.write(self._unloaded.withdraw_from_released(owner, agents))
            self.look_for_work.set()
        await asyncio.gather(*(run.driver.settled() for run in affected))
        return survivors

    def run_to_watch(self, row: TurnRow) -> TurnRun | None:
        """The turn's run in this runtime, if any. None for a dispatched turn, which may move."""
        return None if row.dispatched else self.runs.get((row.principal, row.id))

    def seat(self, row: TurnRow, run: TurnRun | None) -> Seat:
        """The seat for a new handle. `run` is the turn's, if the handle is to use it."""
        if row.dispatched and run is None:
            return Seat(None, row.status)
        seat = self._seats.get(row.key)
        if seat is None or seat.run is not run:
            seat = self._seats[row.key] = Seat(run, row.status)
        seat.status = row.status
        return seat

    def _let_go_when_unseen(self, run: TurnRun) -> None:
        """Free the files of a finished run once no handle is left that could show them."""
        seat, let_go = self._seats.get(run.info.row.key), run.log.attachments.let_go
        if seat is None or seat.run is not run:
            let_go()
            return
        # Weakly, since a tool of the turn may hold the handle, which would then never go.
        weakly = weakref.WeakMethod(let_go)
        weakref.finalize(seat, lambda: (method := weakly()) and method()).atexit = False

    def has_handle(self, key: int) -> bool:
        return key in self._seats

    def agents_of(self, row: TurnRow) -> list[Definition]:
        """The turn's agent, if this runtime drives or keeps the turn."""
        if run := self.runs.get((row.principal, row.id)):
            return [run.info.agent]
        return [kept.setup.agent] if (kept := self.keeper.kept.get(row.key)) else []

    def written(self, row: TurnRow) -> None:
        """Take note of a request that this runtime has stored in a turn, which `row` includes."""
        if seat := self._seats.get(row.key):
            seat.status = row.status
        if row.released or ids.parent_call_of(row.id):
            for wake in self.on_wake:
                wake()
            if self.journal.shared:
                self.journal.send(WAKE_TOPIC, "")

    @contextlib.asynccontextmanager
    async def view(self, row: TurnRow) -> AsyncIterator[View]:
        """A current view of any turn: its driver if it runs here, or else from the journal.

        If the view is `moved`, ask for another.
        """
        run = self.run_to_watch(row)
        if run is not None and run.driver.error is None:
            yield run.driver
            return
        async with follow(self.journal, row) as view:
            view.moved = self.run_to_watch(row) not in (None, run)
            followers = self._followers.setdefault(row.key, set())
            followers.add(view)
            try:
                yield view
            finally:
                followers.remove(view)
                if not followers:
                    del self._followers[row.key]

    def end_views(self) -> None:
        """Tell those who follow turns of the close. A sleeping turn is seldom looked at."""
        for view in itertools.chain(*self._followers.values()):
            view.error = view.error or self.journal.closed_error()
            view.changes.announce()

    # These implement `OtherTurns`, the protocol through which a `TurnRun` calls this object.

    def track(self, run: TurnRun, job: Job) -> None:
        self.jobs[job] = run
        self.job_added.set()
        job.on_end(lambda _: self.jobs.pop(job, None))

    def notify(self, run: TurnRun, events: Sequence[Event]) -> None:
        self.undoers.note(run, events)
        for observer in self.observers:
            observer(run, events)
        # A call that was being checked during an unload asks for its approval only now.
        self._unloaded.withdraw_from(run)

    def release(self, run: TurnRun) -> None:
        released = () if self.closing else self.keeper.release(run, self.runs)
        for each in released:
            del self.runs[each.info.principal, each.info.id]
            if seat := self._seats.get(each.info.row.key):
                seat.run, seat.status = None, each.driver.state.status
        if released:
            self.prepare_for_answers()

    def prepare_for_answers(self) -> None:
        """Do what a process does only once, so that its first answer need not wait for that."""
        if self.services.executor.reach:
            install_wrappers()
        answers.load_validator()

    async def wait_for_earlier(self, row: TurnRow) -> None:
        async def still_ahead(guard: Guard) -> list[TurnRow]:
            def write(store: Store) -> list[TurnRow]:
                guard(store)
                return conversations.still_ahead(store, row)

            if self.closing:  # It can resume nothing now, and this wait is about to be halted.
                await asyncio.Future()
            return await self.journal.write(write)

        earlier = functools.partial(conversations.active_before, row=row)
        while ahead := await after_adoption(self.adopter, earlier, still_ahead):
            async with self.view(ahead[-1]) as view:
                await view.wait(lambda: view.state.ending)

    def subagent(self, parent: TurnRun, agent: Definition, prompt: str, host: CallHost) -> Subagent:
        return ChildWorker(self, parent, agent, prompt, host)

    async def _open(
        self, setup: Setup, transaction: Callable[[Store], Opened], parent: TurnRun | None = None
    ) -> TurnRun:
        # A sub-agent is let in: it is stopped or suspended along with its parent.
        if self.closing and parent is None:
            raise UsageError("This runtime has closed.")
        return await self._take(setup, transaction, parent)

    async def _take(
        self, setup: Setup, transaction: Callable[[Store], Opened], parent: TurnRun | None
    ) -> TurnRun:
        """Become a turn's owner through `transaction`, and give the turn a `TurnRun`."""
        loop = asyncio.get_running_loop()

        def write(store: Store) -> Opened:
            self.services.hold_lease(store, loop)
            return transaction(store)

        # Once stored, the turn must have a driver, whatever becomes of the task that asked for it.
        writing = asyncio.wrap_future(self.journal.submit(write))
        self.opening.add(writing)
        cancelled = await outlast(writing)
        self.opening.discard(writing)
        if cancelled and writing.exception():
            raise asyncio.CancelledError
        row, events, has_past = writing.result()
        setup = opening.on_its_model(setup, events[0])
        run = TurnRun(self.services, self, setup, row, events, has_past=has_past, parent=parent)
        self._register(run)
        self._unloaded.withdraw_from(run)
        if self.closing and parent is None and setup.waiting.outlives_runtime:
            run.driver.suspend()
        elif self.closing and parent is None:
            run.driver.leave()
        if cancelled:
            run.driver.stop(StopRequested(reason=reason_of_cancel(), requester=row.principal))
            await outlast(run.task)
            raise asyncio.CancelledError
        return run

    def _unregister(self, run: TurnRun, _: object) -> None:
        key, place = (run.info.principal, run.info.id), (run.info.principal, run.info.conversation)
        if self.runs.get(key) is run:
            del self.runs[key]
        self._by_conversation[place].remove(run)
        if not self._by_conversation[place]:
            del self._by_conversation[place]
        if run.log.attachments.in_use:
            self._let_go_when_unseen(run)

    def _register(self, run: TurnRun) -> None:
        info = run.info
        self.runs[info.principal, info.id] = run
        self._by_conversation.setdefault((info.principal, info.conversation), set()).add(run)
        run.task.add_done_callback(functools.partial(self._unregister, run))
        row = run.info.row
        if kept := self.keeper.kept.pop(row.key, None):
            self.notify(run, run.driver.events[kept.seq :])
        if (seat := self._seats.get(row.key)) and seat.run is None:
            seat.run = run
        for view in () if row.dispatched else self._followers.get(row.key, ()):
            view.moved = True
            view.changes.announce()
