"""Runs a sub-agent: a child turn that is one job of its parent, and stops with it."""

import asyncio
import dataclasses
import time
from collections.abc import Callable
from typing import Any, Literal, Protocol

from msgspec.structs import replace

from pullcord.core import events as ev
from pullcord.core import ids
from pullcord.core.errors import PullcordError
from pullcord.core.events import Budget
from pullcord.core.messages import UserMessage
from pullcord.core.outcomes import Outcome, Status, StopReason, Urgency, WorkKind
from pullcord.core.text import clip
from pullcord.runtime.execution.approvals import Approver
from pullcord.runtime.execution.calls import Subagent
from pullcord.runtime.execution.info import Setup
from pullcord.runtime.execution.run import TurnRun
from pullcord.runtime.lifecycle.opening import NewTurn
from pullcord.runtime.setup.definition import Definition
from pullcord.tools.base import CallHost
from pullcord.tools.results import ToolError
from pullcord.turn.accounts import Account
from pullcord.turn.answers import last_text
from pullcord.turn.state import TurnState
from pullcord.work.cancel import CancelSignal
from pullcord.work.jobs.job import Ending, Job, Worker
from pullcord.work.waiting import call_on, outlast, running_loop


class ChildOpener(Protocol):
    """Opens the child turns of a runtime."""

    async def prepare(
        self,
        agent: Definition,
        deps: Any,
        approver: Approver | None,
        principal: str,
        caller: CancelSignal,
    ) -> Setup: ...

    async def start_child(self, setup: Setup, new: NewTurn, parent: TurnRun) -> TurnRun: ...

    def disown(self, run: TurnRun) -> asyncio.Future[None]: ...


class ChildWorker(Subagent):
    """Runs one child turn as a job of its parent.

    It owns the task that opens the child and waits for it, on the parent's loop. A stop becomes a
    stop of the child. The job really ends when the child has ended and has no abandoned work, or
    when the child has been suspended or released along with its parent.
    """

    def __init__(
        self, opener: ChildOpener, parent: TurnRun, agent: Definition, prompt: str, host: CallHost
    ) -> None:
        self._opener, self._parent, self._host = opener, parent, host
        self._agent, self._prompt = agent, prompt
        self._child: TurnRun | None = None
        self._stop: ev.StopRequested | None = None
        self._preparing = self._suspending = False

    def start(self, job: Job) -> None:
        self._task = self._parent.tasks.spawn(self._run(job))
        # Reached first only if the task was cancelled before the child existed.
        self._task.add_done_callback(
            lambda _: job.finish(Ending(entered=False, seen=self._child is None))
        )

    def stop(self, deadline: float) -> None:
        urgency = Urgency.NO_GRACE if deadline <= time.monotonic() else Urgency.NOW
        if running_loop() is self._parent.tasks.loop:
            self._stop_child(urgency)
        else:
            call_on(self._parent.tasks.loop, self._stop_child, urgency)

    def stop_after_step(self) -> None:
        self._stop_child(Urgency.AFTER_STEP)

    def suspend(self) -> bool:
        if self._child is not None and not self._suspending and self._stop is None:
            self._suspending = True
            self._child.driver.suspend()
        return self._suspending

    def parent_changed(self) -> None:
        if self._child is not None:
            self._child.driver.changes.announce()

    def _stop_child(self, urgency: Urgency) -> None:
        if self._stop is not None and not urgency.exceeds(self._stop.urgency):
            return
        parent = self._parent.info.id
        self._stop = ev.StopRequested(reason=StopReason.PARENT, requester=parent, urgency=urgency)
        if self._child is not None:
            self._child.driver.stop(self._stop)
        elif self._preparing:
            self._task.cancel()

    def output(self) -> str:
        """The child's id and the work that it finished, for a parent that gets no answer."""
        if self._child is None:
            return ""
        driver = self._child.driver
        lines = [f"The sub-agent's turn is {self._child.info.id}."]
        for call in Account(driver.state, driver.events.copy()).calls:
            lines.append(f"- {call.name}: {call.outcome or 'running'}: {clip(call.text, 2000)}")
        if text := last_text(driver.events):
            lines.append(f"Its last words: {text}")
        return "\n".join(lines)

    async def _run(self, job: Job) -> None:
        parent, agent, id = self._parent, self._agent, ids.child_turn_id(job.order.id)
        try:
            if self._stop is not None:
                return
            if parent.info.agent.sequential:  # It shares the parent's deps.
                agent = dataclasses.replace(agent, sequential=True)
            self._preparing = True
            setup = await self._opener.prepare(
                agent, parent.setup.deps, parent.setup.approver, parent.info.principal, job.signal
            )
            self._preparing = False
            new = NewTurn(
                id=id,
                principal=parent.info.principal,
                conversation=id,
                prompt=UserMessage.of(self._prompt),
                budget=_inherited(agent.budget, parent.driver.state),
            )
            child = self._child = await self._opener.start_child(setup, new, parent)
        except Exception as error:
            job.finish(Ending(error=error, entered=False))
            return
        child.driver.callers = (parent.driver, *parent.driver.callers)
        if self._stop is not None:
            child.driver.stop(self._stop)
        await self._accompany(child, job.order.id)
        if child.driver.released or child.driver.orphaned:
            if not (child.driver.released or child.driver.state.loose):
                await outlast(self._opener.disown(child))
            self.left = True
            job.finish(Ending(entered=False))
            return
        state = child.driver.state
        reason = state.ending.reason if state.ending else None
        if state.awaited_work and state.stop and reason and not job.signal.reason:
            # The child alone was stopped. Its call must not count as cancelled while work runs.
            # That work has had its grace, so this stop allows none and is not passed down.
            self._stop = dataclasses.replace(state.stop, urgency=Urgency.NO_GRACE)
            job.stop(reason, grace=False)
        if state.awaited_work and job.signal.reason is None:
            self._host.detach(
                agent.name, _ChildsBackground(self), slots=None, grace_s=job.order.grace_s
            )
        else:
            await _until(child, lambda state: not state.awaited_work)
            # A closing runtime retires the child without waiting for its abandoned work.
            job.signal.left_running += child.tasks.ends_to_come()
        self._finish(job, child)

    async def _accompany(self, child: TurnRun, call_id: str) -> None:
        """Until the child ends or leaves, pause it with its parent, and tell that when it rests."""
        driver, parent = child.driver, self._parent.driver
        call = parent.state.call(call_id)
        told = (call.child.state, call.child.pause) if call and call.child else ("running", 0)
        paused = driver.state.pause is not None

        def standing() -> tuple[Literal["running", "waiting", "paused"], int]:
            if (pause := parent.state.pause) and driver.state.paused:
                return "paused", pause.seq
            return "waiting" if driver.state.idle and not paused else "running", 0

        def has_news(state: TurnState) -> bool:
            changed = standing() != told and not (state.closing or state.suspended)
            return state.ending is not None or changed or paused != bool(parent.state.pause)

        while not (driver.state.ending or driver.retired or driver.error):
            if paused != bool(parent.state.pause):
                paused = not paused
                change = ev.PauseRequested if paused else ev.PauseLifted
                driver.record(change(requester=self._parent.info.id))
                # Only once that is stored does the child's state say whether it obeys this pause.
                await outlast(asyncio.ensure_future(driver.settled()))
            elif has_news(driver.state):
                told = state, pause = standing()
                parent.record(ev.ChildStateChanged(call_id=call_id, state=state, pause=pause))
            else:
                await _until(child, has_news)

    def _finish(self, job: Job, child: TurnRun) -> None:
        driver, ending = child.driver, child.driver.state.ending
        if ending is None:
            job.finish(Ending(error=driver.error or PullcordError("It was lost."), seen=False))
            return
        seen = _all_seen(child)
        if ending.status is Status.COMPLETED:
            touched = job.signal.reason is not None and driver.state.stop is not None
            job.finish(
                Ending(value=last_text(driver.events), touched=touched, seen=seen or not touched)
            )
        elif ending.reason is None:
            job.finish(Ending(error=ToolError(f"{ending.error}\n{self.output()}"), seen=seen))
        else:
            job.signal.set(ending.reason)  # The child may have been stopped by its own id.
            job.finish(Ending(value=self.output(), touched=True, seen=seen))

    def follow_background(self, job: Job) -> None:
        """Finish `job` when the work that the child left running has ended."""
        self._parent.tasks.spawn(self._wait_for_background(job))

    async def _wait_for_background(self, job: Job) -> None:
        assert self._child is not None
        await _until(self._child, lambda state: not state.awaited_work)
        state = self._child.driver.state
        value = "\n".join(f"{late.name}: {late.outcome}: {late.text}" for late in state.untold)
        job.signal.left_running += self._child.tasks.ends_to_come()
        seen = _all_seen(self._child) and (not state.awaited_work or job.signal.reason is not None)
        job.finish(Ending(value=value, touched=state.stop is not None, seen=seen))


class _ChildsBackground(Worker):
    """The work that a child left running when it answered. The parent's stop still reaches it."""

    def __init__(self, child: ChildWorker) -> None:
        self._child = child

    def start(self, job: Job) -> None:
        self._child.follow_background(job)

    def stop(self, deadline: float) -> None:
        self._child.stop(deadline)


def _all_seen(child: TurnRun) -> bool:
    work = Account(child.driver.state, child.driver.events).met_by_stop()
    # The receipt lists a leftover under the child, whatever becomes of the call.
    return all(w.outcome is not Outcome.UNKNOWN or w.kind is WorkKind.LEFTOVER for w in work)


async def _until(child: TurnRun, condition: Callable[[TurnState], bool]) -> None:
    """Wait for `condition`. A cancel, from a loop that is shutting down, stops the child."""
    driver = child.driver
    while not (condition(driver.state) or driver.retired or driver.error):
        try:
            await driver.changes.next()
        except asyncio.CancelledError:
            driver.leave()


def _inherited(own: Budget, parent: TurnState) -> Budget:
    """The child's own budget, within what the parent has left."""
    limit, usage = parent.created.budget, parent.usage

    def least(mine: Any, theirs: Any, spent: float, floor: float) -> Any:
        left = None if theirs is None else max(floor, theirs - spent)
        return min((value for value in (mine, left) if value is not None), default=None)

    return replace(
        own,
        steps=least(own.steps, limit.steps, parent.step + parent.child_steps, 1),
        tokens=least(own.tokens, limit.tokens, usage.total_tokens or 0, 1),
        cost_usd=least(own.cost_usd, limit.cost_usd, usage.cost_usd or 0, 1e-9),
        seconds=least(own.seconds, limit.seconds, time.time() - parent.created.at, 1e-3),
    )
