"""What a server or a worker needs of a runtime, beyond the methods that applications use."""

import asyncio
import contextlib
import contextvars
import copy
import inspect
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

from pullcord.core import events as ev
from pullcord.core import ids
from pullcord.core.errors import UsageError
from pullcord.core.events import Event
from pullcord.core.outcomes import Status, StopReason, Urgency
from pullcord.core.reports import Question
from pullcord.journal import Journal
from pullcord.journal.tables.served import Served
from pullcord.models.providers.model import tuned
from pullcord.runtime.api.agent import Agent, with_output, with_source, with_tool_choice
from pullcord.runtime.api.runtime import Runtime, lifecycle_of
from pullcord.runtime.control.turn import Turn, TurnHandle, handle_of
from pullcord.runtime.dispatch.outbox import Outbox
from pullcord.runtime.execution.approvals import Approver
from pullcord.runtime.execution.info import WaitPolicy
from pullcord.runtime.execution.run import TurnRun
from pullcord.runtime.hosting.client_format import ClientFormat
from pullcord.runtime.hosting.client_tools import ClientTools
from pullcord.runtime.lifecycle.live_turns import Observer as Observer
from pullcord.runtime.lifecycle.opening import AgentCheck, NewTurn
from pullcord.runtime.setup.definition import definition_of
from pullcord.tools.results import ToolError
from pullcord.turn.machine import RUNTIME
from pullcord.work.jobs.executor import Executor
from pullcord.work.jobs.stats import ToolStats
from pullcord.work.off_loop import off_loop
from pullcord.work.workers.functions import is_async

logger = logging.getLogger("pullcord")


async def journal_of(runtime: Runtime) -> Journal:
    """The runtime's journal, opening the runtime if this is its first use."""
    return (await lifecycle_of(runtime).ready()).journal


def outbox_of(runtime: Runtime) -> Outbox | None:
    """The runtime's outbox, or None if it has no dispatcher."""
    return lifecycle_of(runtime).outbox


def by_name(agents: object) -> dict[str, Agent[Any]]:
    """Index one agent, or a list of them, by name."""
    found: dict[str, Agent[Any]] = {}
    for agent in agents if isinstance(agents, list | tuple) else [agents]:
        if not isinstance(agent, Agent):
            raise UsageError(f"Serve an Agent or a list of them, not {type(agent).__name__}.")
        if found.setdefault(agent.name, agent) is not agent:
            raise UsageError(f"Two agents are named {agent.name!r}; rename one with name=.")
    return found


def as_asked(agent: Agent[Any], served: Served) -> Agent[Any]:
    """A copy of the agent, with the settings that a request gave for this one turn."""
    asked = copy.copy(agent)
    if served.temperature is not None or served.max_output_tokens is not None:
        asked.model = tuned(agent.model, served.temperature, served.max_output_tokens)
    if served.client_tools:
        asked = with_source(asked, ClientTools(served.client_tools, returned=served.returns_calls))
    if served.tool_choice is not None:
        asked = with_tool_choice(asked, served.tool_choice)
    if served.output_schema is not None:
        asked = with_output(asked, ClientFormat(served.output_schema))
    if extra := served.instructions:

        async def instructions(deps: Any) -> str:
            own = agent.instructions
            if callable(own) and not is_async(own):  # It may block.
                given = await off_loop(contextvars.copy_context().run, own, deps)
            else:
                given = own(deps) if callable(own) else own
            text = await given if inspect.isawaitable(given) else given
            return "\n\n".join(filter(None, (text, extra)))

        asked.instructions = instructions
    return asked


def approver_for(served: Served) -> Approver | None:
    """What settles a served turn's requests in place of its client, if anything must."""
    return _Decliner(served) if served.declines_questions else None


class _Decliner(Approver):
    """Declines every question but the calls of the client's own tools."""

    def __init__(self, served: Served) -> None:
        super().__init__(None, _client_cannot_answer)
        self._client_tools = {spec.name for spec in served.client_tools}

    def can_settle(self, request: ev.ApprovalRequested | ev.QuestionAsked) -> bool:
        of_sub_agent = ids.parent_call_of(ids.turn_of(request.call_id)) is not None
        is_clients = request.name in self._client_tools and not of_sub_agent
        return super().can_settle(request) and not is_clients


async def _client_cannot_answer(question: Question) -> object:
    raise ToolError("This client cannot show a question. If you need to, ask in your reply.")


async def start(
    runtime: Runtime,
    agent: Agent[Any],
    new: NewTurn,
    deps: Any,
    approver: Approver | None,
    waiting: WaitPolicy,
) -> Turn[Any]:
    """Like `Runtime.start`, for a turn that is already checked and is to run here."""
    lifecycle = lifecycle_of(runtime)
    setup = await lifecycle.prepare(definition_of(agent), deps, approver, new.principal, waiting)
    return handle_on(runtime, await lifecycle.turns.start(setup, new))


def handle_on(runtime: Runtime, run: TurnRun) -> Turn[Any]:
    return Turn(TurnHandle(lifecycle_of(runtime).turns, run.info.row, run.info.principal, run))


def before_turns(runtime: Runtime, check: AgentCheck) -> None:
    """Call `check` on the loop before each turn, once the agent's plugins and sources are open."""
    lifecycle_of(runtime).turns.agent_checks.append(check)


def observe(runtime: Runtime, observer: Observer) -> Callable[[], None]:
    """Show `observer` what this runtime's turns store. Returns a function that ends that."""
    observers = lifecycle_of(runtime).turns.observers

    def guarded(run: TurnRun, events: Sequence[Event]) -> None:
        try:
            observer(run, events)
        except Exception:
            logger.exception("An observer of %s failed.", run.info.id)

    observers.append(guarded)
    return lambda: observers.remove(guarded)


def load(runtime: Runtime) -> tuple[list[Status], dict[str, ToolStats]]:
    """The status of each turn that this runtime drives, and each tool's use of its slots."""
    turns = lifecycle_of(runtime).turns
    return [run.driver.state.status for run in turns.runs.values()], executor_of(runtime).stats()


def is_closed(runtime: Runtime) -> bool:
    return lifecycle_of(runtime).turns.closing


def runs_here(runtime: Runtime, principal: str, turn_id: str) -> bool:
    return (principal, turn_id) in lifecycle_of(runtime).turns.runs


def missing_tools(turn: Turn[Any]) -> list[str]:
    """A sentence on each source of tools that a turn, which runs here, had to begin without."""
    run = handle_of(turn).run
    sources = run.info.agent.sources if run else ()
    return [source.why_missing for source in sources if source.why_missing]


def executor_of(runtime: Runtime) -> Executor:
    return lifecycle_of(runtime).turns.services.executor


def released(turn: Turn[Any]) -> asyncio.Future[None]:
    """Done once this runtime no longer drives the turn, or any work that it left running."""
    run = handle_of(turn).run
    assert run is not None
    return run.task


def signal(turn: Turn[Any], reason: StopReason, *, grace: bool = True) -> None:
    """Stop a turn, without waiting."""
    requester = RUNTIME if reason is StopReason.SHUTDOWN else turn.principal
    urgency = Urgency.NOW if grace else Urgency.NO_GRACE
    handle_of(turn).stop(
        ev.StopRequested(at=time.time(), reason=reason, requester=requester, urgency=urgency)
    )


async def pause(turn: Turn[Any], timeout_s: float) -> None:
    """Store a pause, and wait up to `timeout_s` for it to take hold or to be overtaken."""
    await turn.pause(wait=False)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await handle_of(turn).until(lambda s: s.paused or s.ending or not s.pause)


async def wait_ended(turn: Turn[Any]) -> None:
    await handle_of(turn).wait_ended()


async def suspend(turn: Turn[Any]) -> None:
    """Stop a turn that runs here and leave it to be resumed. See `LiveTurns.suspend`."""
    handle = handle_of(turn)
    turns, key = handle.turns, handle.row.key
    if handle.run is not None:
        await turns.suspend(handle.run)
    if turns.keeper.kept.pop(key, None):
        await turns.journal.write(lambda store: store.released.give_up(key, turns.journal.owner.id))
