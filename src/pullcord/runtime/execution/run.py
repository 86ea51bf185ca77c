"""Runs one turn in this process, routing the driver's commands and stops to its parts."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

from pullcord.core import events as ev
from pullcord.core import ids
from pullcord.core.events import Event
from pullcord.core.outcomes import StopReason, Urgency
from pullcord.core.usage import Usage
from pullcord.journal import TurnRow
from pullcord.runtime.execution.calls import Subagent, ToolCalls
from pullcord.runtime.execution.checks import CallChecker
from pullcord.runtime.execution.halts import Halts
from pullcord.runtime.execution.hooks import HookRunner
from pullcord.runtime.execution.info import Setup, TurnInfo
from pullcord.runtime.execution.model_calls import ModelCalls
from pullcord.runtime.execution.tasks import TurnTasks
from pullcord.runtime.execution.turn_log import TurnLog
from pullcord.runtime.execution.waits import Waits
from pullcord.runtime.log import outside_writes, remote_readers
from pullcord.runtime.log.driver import Driver
from pullcord.runtime.log.leased import LeasedDriver
from pullcord.runtime.log.waker import Waker
from pullcord.runtime.requests.recorder import RequestRecorder
from pullcord.runtime.setup.definition import Definition
from pullcord.runtime.setup.services import Services
from pullcord.tools.base import CallHost
from pullcord.turn.machine import AskModel, AskPerson, Command, Halt
from pullcord.turn.state import Phase
from pullcord.turn.transcript import Transcript
from pullcord.work.jobs.job import Job
from pullcord.work.waiting import call_on, outlast, running_loop


class OtherTurns(Protocol):
    """What a running turn needs from the object that holds all the turns of its runtime."""

    def track(self, run: "TurnRun", job: Job) -> None:
        """List one of the turn's jobs until it really ends, which may be after the turn has."""

    def notify(self, run: "TurnRun", events: Sequence[Event]) -> None:
        """Show the runtime's observers what the turn has just stored."""

    def release(self, run: "TurnRun") -> None:
        """Release an idle turn, if the rest of its tree is idle too."""

    async def wait_for_earlier(self, row: TurnRow) -> None:
        """Return once every earlier turn of the conversation has ended."""

    def subagent(
        self, parent: "TurnRun", agent: Definition, prompt: str, host: CallHost
    ) -> Subagent:
        """Make the worker that runs `agent` as a child turn, for the call that `host` serves."""


class _Part(Protocol):
    def halt(self, halt: Halt) -> None: ...


class TurnRun:
    """Builds the parts of one running turn, and passes the driver's commands and halts to them.

    It owns `task`, which runs the driver on the runtime's loop until the turn and the work that it
    left running have ended, or the turn is suspended or released. A stop arrives as `halt`, before
    it is stored. It is noted first, and then passed to the model call, the tool calls, the hooks
    and the waits.
    """

    def __init__(
        self,
        services: Services,
        others: OtherTurns,
        setup: Setup,
        row: TurnRow,
        events: Sequence[Event],
        *,
        has_past: bool,
        parent: "TurnRun | None" = None,
    ) -> None:
        self.setup, self.parent = setup, parent
        self.around_call: Callable[[str], contextlib.AbstractContextManager[object]] | None = None
        """Set by a tracer. A call with that id is started inside it, and so inherits its span."""
        self._journal, self._others, self._has_past = services.journal, others, has_past
        self._services = services
        self._cancel_source = services.settings.cancel_source
        driver_class = Driver if self._journal.lease is None else LeasedDriver
        self.driver = driver_class(self._journal, row, events, self, Waker())

        # Each part is given only parts that are built before it.
        self.info = info = TurnInfo(
            row=row,
            agent=setup.agent,
            deps=setup.deps,
            instructions=setup.instructions,
            plugins=services.plugins,
            requested=setup.requested,
        )
        self.halts = halts = Halts()
        keeps = services.settings.keep_requests
        requests = RequestRecorder(self._journal, row, self.driver, keeps=keeps, has_past=has_past)
        self.log = log = TurnLog(services, row, self.driver, requests)
        self.tasks = tasks = TurnTasks(log, services.executor, self._on_job)
        self._waits = Waits(info, halts, log, tasks, setup.approver)
        self._parts: list[_Part] = [self._waits]
        self._all_calls: list[ToolCalls] = []
        self.redacts_results = False
        """Whether an `after_tool` hook must see a tool's output before anyone else does."""
        self._give_to(log.state.agent)

        self.task = asyncio.create_task(
            self._run(), name=f"pullcord {row.id}", context=tasks.new_context()
        )

    @property
    def opened_after_its_end(self) -> bool:
        """It was ended in the journal while it was released, and is here only to be read."""
        return self.info.row.status.ended

    @property
    def listens_for_cancel(self) -> bool:
        """Whether it holds a handle of the application's `cancel_source`, or is about to."""
        return self._cancel_source is not None

    @property
    def is_idle(self) -> bool:
        """Whether nothing in memory is needed to go on with the turn, its sub-agents aside."""
        return self.driver.is_idle and not (self._waits.is_asking or self.halts.turn)

    def _give_to(self, agent: str) -> None:
        """Build the parts that depend on the agent. An earlier agent's finish what they started."""
        halts, log, tasks, services = self.halts, self.log, self.tasks, self._services
        setup = self.setup.successors.get(agent, self.setup)
        self.info = info = replace(self.info, agent=setup.agent, instructions=setup.instructions)
        hooks = HookRunner(info, halts, log, tasks)
        self._checker = checker = CallChecker(info, halts, log, hooks, services.settings)
        self._tool_calls = ToolCalls(
            info, halts, log, tasks, hooks, checker, self._waits, services.settings, self._subagent
        )
        self._model_calls = ModelCalls(info, halts, log, tasks, hooks, checker, services.models)
        self._parts[:0] = self._model_calls, checker, self._tool_calls, hooks
        self._all_calls.append(self._tool_calls)
        self.redacts_results |= "after_tool" in hooks.stages

    # These implement `Effects`, the protocol through which the driver calls this object.

    def carry_out(self, command: Command) -> None:
        """Pass a command of the turn machine to the part that carries it out."""
        if isinstance(command, AskModel):
            self._model_calls.start()
        elif isinstance(command, AskPerson):
            self._waits.ask(command.request)
        elif self.around_call is None:
            self._tool_calls.start(command.call)
        else:
            with self.around_call(command.call.id):
                self._tool_calls.start(command.call)

    def halt(self, halt: Halt) -> None:
        halt = self.halts.add(halt)
        for part in self._parts:
            part.halt(halt)
        self.tasks.leftovers.halt(halt)
        if halt.work_id is None and halt.urgency is not Urgency.AFTER_STEP:
            # All its work has now been signalled, so the driver has only endings to store.
            self.driver.pacer = self._services.stopped_turns

    def resume(self) -> None:
        self.halts.lift()
        self.driver.pacer = None

    def idle(self) -> None:
        self._others.release(self)

    def storing(self, events: Sequence[Event]) -> None:
        self.log.storing(events)

    def stored(self, events: Sequence[Event]) -> None:
        self.log.stored(events)
        self._others.notify(self, events)
        self._waits.stored(events)
        self._model_calls.stored(events)
        self._tool_calls.stored(events)
        if lost := outside_writes.lost_calls(events):
            self._end_orphaned_children(lost)
        for event in events:
            if isinstance(event, ev.TurnResumed):
                self._continue_after_outage()
            elif isinstance(event, ev.HandedOff):
                self._give_to(event.agent)
            elif isinstance(event, ev.CallRequested) or (
                isinstance(event, ev.ApprovalDecided) and event.arguments is not None
            ):
                if (call := self.log.state.call(event.call_id)) and call.phase is Phase.UNCHECKED:
                    self.tasks.spawn(self._checker.check([call]))
            elif self.parent is not None:
                self._charge(self.parent, event)

    # The turn's own task

    async def _run(self) -> None:
        """Set up the transcript or the wait for earlier turns, then run the driver to its end."""
        log, driver = self.log, self.driver
        with contextlib.ExitStack() as stack:
            try:
                self._listen_to_cancel_source(stack)
                stack.enter_context(
                    remote_readers.offering(self._journal, self.info.row, driver, log.live)
                )
                if not log.state.started:
                    self._queue()
                elif not self._has_past:
                    log.begin_transcript(Transcript())
                else:
                    reading = self.tasks.spawn(driver.read_before_driving(log.load_transcript))
                    if await outlast(reading):
                        driver.leave()
            except Exception as error:
                driver.fault(error)
            self._continue_calls()
            await driver.drive()
        for tool_calls in self._all_calls:
            await tool_calls.all_reported()
        if log.state.ending is not None:
            self._end_orphaned_children()

    def _listen_to_cancel_source(self, stack: contextlib.ExitStack) -> None:
        source, loop = self._cancel_source, self.tasks.loop
        if source is None or self.parent is not None:
            return

        def on_fire(reason: StopReason) -> None:
            known = StopReason(reason) if reason in list(StopReason) else StopReason.USER
            stop = ev.StopRequested(at=time.time(), reason=known, requester=f"host:{source.name}")
            if running_loop() is loop:
                self.driver.stop(stop)
            else:
                call_on(loop, self.driver.stop, stop)

        handle = source.open(self.info.id, self.info.principal)
        stack.callback(handle.close)
        handle.subscribe(on_fire)

    def _queue(self) -> None:
        self._waits.queue(lambda: self._others.wait_for_earlier(self.info.row))

    def _continue_after_outage(self) -> None:
        """Go on with a turn that resumes here, once `TurnResumed` is stored.

        Only that write proves that the turn is still this runtime's, and that no stop got in first.
        """
        if not (self.log.state.started or self.halts.turn):
            self._queue()
        self._continue_calls()

    def _continue_calls(self) -> None:
        """After a takeover, go on with the calls that no owner was running."""
        calls = self.log.state.calls
        if unchecked := [call for call in calls if call.phase is Phase.UNCHECKED]:
            self.tasks.spawn(self._checker.check(unchecked))
        for call in calls:
            if call.phase is Phase.STARTED and call.child is not None:
                self._tool_calls.rejoin(call)
        for request in self.log.state.open_requests:
            self._waits.ask(request)

    def _end_orphaned_children(self, of_calls: Sequence[str] | None = None) -> None:
        """End an earlier owner's sub-agents, whose calls were stopped before they were resumed."""
        if (row := self.info.row).epoch > 1:
            self._journal.submit(lambda store: outside_writes.end_children(store, row, of_calls))

    # Links to other turns

    def _on_job(self, job: Job) -> None:
        self._others.track(self, job)
        if self.setup.on_job is not None:
            self.setup.on_job(job)

    def _subagent(self, agent: Definition, prompt: str, host: CallHost) -> Subagent:
        return self._others.subagent(self, agent, prompt, host)

    def _charge(self, parent: "TurnRun", event: Event) -> None:
        """Count a sub-agent's steps and usage against its parent's budget."""
        if isinstance(event, ev.ModelRequested):
            usage, steps = Usage(), 1
        elif isinstance(event, ev.AttemptEnded):
            usage, steps = event.usage, 0
        elif isinstance(event, ev.ChildUsed):
            usage, steps = event.usage, event.steps
        else:
            return
        call_id = ids.parent_call_of(self.info.id) or ""
        parent.log.record(ev.ChildUsed(call_id=call_id, usage=usage, steps=steps))
