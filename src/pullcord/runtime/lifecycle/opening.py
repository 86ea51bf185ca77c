"""Prepares an agent, and makes this runtime a turn's owner: by creating it or taking it over.

Each function that takes a `Store` runs inside one write transaction, on the journal's thread.
"""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from pullcord.core import events as ev
from pullcord.core import ids, media
from pullcord.core.errors import Busy, Conflict, UsageError
from pullcord.core.events import Budget, Event
from pullcord.core.messages import Message, ToolCall, UserMessage
from pullcord.core.outcomes import Status, StopReason
from pullcord.journal import Store, TurnRow
from pullcord.runtime.execution.approvals import Approver
from pullcord.runtime.execution.info import Setup
from pullcord.runtime.execution.toolbox import BUILT_IN
from pullcord.runtime.lifecycle.chosen_tools import with_chosen_tools
from pullcord.runtime.lifecycle.instructions import instructions_for
from pullcord.runtime.log import conversations, outside_writes
from pullcord.runtime.setup import cancel_source
from pullcord.runtime.setup.definition import Definition
from pullcord.runtime.setup.near_misses import warn_of_near_misses
from pullcord.runtime.setup.principals import Principal, find_turn, not_found, requester_of
from pullcord.runtime.setup.services import Services
from pullcord.runtime.setup.traceparent import current_traceparent
from pullcord.tools.searching import SEARCH_TOOLS
from pullcord.turn import machine
from pullcord.turn.accounts import summarize
from pullcord.turn.fold import replay
from pullcord.turn.state import CallState
from pullcord.turn.takeover import pickup_facts, takeover_facts
from pullcord.work.cancel import CancelSignal

IfBusy = Literal["refuse", "queue", "supersede"]
MAX_QUEUED_TURNS = 64
AgentCheck = Callable[[Definition], None]
"""Raises `UsageError` to refuse a turn of that agent."""


class Opened(NamedTuple):
    """A turn as it stands after the transaction that opened it."""

    row: TurnRow
    events: list[Event]
    has_past: bool
    """Whether its conversation may have earlier turns."""


@dataclass(frozen=True, kw_only=True)
class NewTurn:
    """What a caller asks for when it starts a turn, already checked."""

    id: str
    principal: str
    conversation: str
    prompt: UserMessage
    budget: Budget
    history: tuple[Message, ...] = ()
    system: str = ""
    if_busy: IfBusy = "refuse"
    metadata: dict[str, Any] | None = None
    call: ToolCall | None = None
    tracked: bool = False
    has_deps: bool = False
    traceparent: str | None = field(default_factory=current_traceparent)
    on_stored: Callable[[Store, int], None] | None = None
    """Given the turn's key, in the transaction that creates it. If it raises, there is no turn."""
    early_stop: Callable[[Store], Event | None] | None = None
    """Takes, in that transaction, a stop that was kept for the turn under another name."""


async def prepare(
    services: Services,
    agent: Definition,
    deps: Any,
    approver: Approver | None,
    principal: str,
    checks: Sequence[AgentCheck],
    caller: CancelSignal | None,
) -> Setup:
    """Get the model, tools and instructions ready, so that a mistake in them stores no turn.

    That is done for every agent that a handoff could lead to, so that a handoff cannot fail.
    """
    setup, *others = [
        await _prepare_one(services, each, deps, approver, principal, checks, caller)
        for each in (await with_chosen_tools(agent, deps, services.executor, caller)).values()
    ]
    return replace(setup, successors={s.agent.name: s for s in others}) if others else setup


async def _prepare_one(
    services: Services,
    agent: Definition,
    deps: Any,
    approver: Approver | None,
    principal: str,
    checks: Sequence[AgentCheck],
    caller: CancelSignal | None,
) -> Setup:
    agent.model.check()
    for name in agent.plugins:
        await services.plugins.load_unless_unloaded(name)
    if agent.sources:
        agent = replace(agent, sources=tuple(each.for_turn(principal) for each in agent.sources))
        await asyncio.gather(*(source.open(services.executor) for source in agent.sources))
    for check in checks:
        check(agent)
    tools = agent.tools_with(services.plugins, strict=True)
    if agent.tool_search and SEARCH_TOOLS in tools:
        raise UsageError(f"tool_search= needs the name {SEARCH_TOOLS!r}; rename that tool.")
    if (patterns := services.settings.require_approval) and not callable(patterns):
        warn_of_near_misses(tuple(patterns), tuple(tools))
    for tool in tools.values():
        await tool.prepare(services.executor, services.settings.default_stop, deps)
    await services.models.prepare(agent.model)
    instructions = await instructions_for(agent.instructions, deps, services.executor, caller)
    return Setup(agent, deps, approver, instructions)


def on_its_model(setup: Setup, created: Event) -> Setup:
    """Keep a turn that was started with a model's name on that model, whoever runs it now."""
    assert isinstance(created, ev.TurnCreated)
    if created.chosen_model != "name" or setup.agent.chosen_model is not None:
        return setup
    return replace(setup, agent=setup.agent.on_model(created.model))


def check_agent(row: TurnRow, agent: Definition) -> None:
    """Raise `UsageError` unless the turn is one of this agent's."""
    if row.agent != agent.name:
        raise UsageError(f"{row.id} belongs to the agent {row.agent!r}, not {agent.name!r}.")


def take_orphan(
    store: Store, services: Services, setup: Setup, turn_id: str, who: Principal
) -> Opened:
    """Take over a turn that has no driver, and lift any pause. Raises `Conflict` if it cannot."""
    row = find_turn(store, turn_id, who)
    if row.id != turn_id:
        raise not_found(turn_id)
    if ids.parent_call_of(turn_id):
        raise UsageError(f"{turn_id} is a sub-agent's turn; resume {turn_id.split('.')[0]}.")
    if row.status.ended:
        raise Conflict(f"{turn_id} has already ended: {row.status}.")
    if not row.summary.resumable:
        raise Conflict(
            f"{turn_id} is a tracked run or a single call, which cannot be resumed; cancel it."
        )
    if row.kept and row.status is not Status.PAUSED:
        raise Conflict(f"{row.id} is being run by {row.owner}, which is alive.")
    lift = ev.PauseLifted(requester=requester_of(who))
    return _take_over(store, services, setup, row, then=[lift])


def pick_up(store: Store, services: Services, setup: Setup, key: int) -> Opened:
    """Take a released turn or an orphan. Raises `Conflict` if another runtime has it."""
    row = outside_writes.current(store, key, "")
    kept_here = row.released and row.owner is not None and row.owner.id == services.journal.owner.id
    if kept_here and row.status.ended:  # Its handles here have yet to see that.
        store.released.remove(key)
        return Opened(row, store.events(key), has_past=True)
    if row.status.ended or not (kept_here or row.orphaned or (row.released and not row.kept)):
        raise Conflict(f"{row.id} is not waiting to be picked up.")
    return _take_over(store, services, setup, row)


def claim(store: Store, services: Services, setup: Setup, known: TurnRow) -> Opened:
    """Take a dispatched turn. Raises `Conflict` if it is not this worker's to run after all."""
    # The conversation is locked before the turn, as a new turn would do it.
    earlier = conversations.active_before(store, known)
    row = outside_writes.current(store, known.key, known.id)
    if not row.unclaimed or conversations.end_orphans(store, earlier, row.principal):
        raise Conflict(f"{row.id} is not waiting for a worker.")
    has_past = store.last_key(row.principal, row.conversation, before=row.key) is not None
    return _take_over(store, services, setup, row, first=[ev.TurnStarted()], has_past=has_past)


def create_or_take_child(store: Store, services: Services, setup: Setup, new: NewTurn) -> Opened:
    """Create a call's child turn. After a crash it exists already, and goes on where it was."""
    for row in store.find(new.id, new.principal):
        return _take_over(store, services, setup, row)
    return create(store, services, setup.agent, new, services.journal.owner.id)


def create(
    store: Store, services: Services, agent: Definition, new: NewTurn, owner: str | None
) -> Opened:
    """Store a new turn. With no `owner` it stays queued until a worker claims it."""
    if store.find(new.id, new.principal):
        raise Conflict(f"There is already a turn with the id {new.id!r}.")
    has_past = store.last_key(new.principal, new.conversation) is not None
    if has_past and (new.history or new.system):
        raise UsageError(
            f"The conversation {new.conversation!r} has its own history; leave out history=."
        )
    first: list[Event] = []
    stop = new.early_stop(store) if new.early_stop else None
    if stop := store.early_stops.take(new.principal, new.id) or stop:
        first = [stop]
    elif not (has_past and _apply_if_busy(store, new)) and owner is not None:
        first = [ev.TurnStarted()]
    created = ev.TurnCreated(
        seq=1,
        at=store.now(),
        turn_id=new.id,
        agent=agent.name,
        model="" if new.call else str(agent.model),
        chosen_model=agent.chosen_model,
        metadata=new.metadata,
        call=new.call,
        tracked=new.tracked,
        has_deps=new.has_deps,
        traceparent=new.traceparent,
        prompt=new.prompt,
        history=new.history,
        system=new.system,
        budget=new.budget,
        output_retries=agent.output_retries,
        approval_timeout_s=services.settings.approval_timeout_s,
        cancel_source=cancel_source.label(services.settings.cancel_source),
    )
    noted = machine.note(replay([created]), first, store.now())
    events = [created, *noted.events]
    key = store.create(new.principal, new.id, new.conversation, agent.name, owner)
    store.append(key, 0 if owner is None else 1, 0, events, summarize(noted.state))
    if new.on_stored is not None:
        new.on_stored(store, key)
    return Opened(outside_writes.current(store, key, new.id), events, has_past)


def ahead_of(store: Store, row: TurnRow) -> bool:
    """Whether an earlier turn of its conversation has yet to end."""
    return any(not turn.status.ended for turn in conversations.active_before(store, row))


def _apply_if_busy(store: Store, new: NewTurn) -> list[TurnRow]:
    """Apply `if_busy`, and return the turns that the new one has to wait for."""
    active = store.active_in(new.principal, new.conversation)
    ahead = conversations.end_orphans(store, active, new.principal)
    if ahead and new.if_busy == "refuse":
        raise Busy(
            f"The conversation {new.conversation!r} is busy with {ahead[0].id}; wait for it "
            "or cancel it. The library, the native route and `pullcord run` can also queue or "
            "supersede, with if_busy (--if-busy)."
        )
    if new.if_busy == "supersede":
        stop = ev.StopRequested(reason=StopReason.SUPERSEDED, requester=new.principal)
        for row in ahead:
            outside_writes.request_stop(store, row, stop)
    elif len(ahead) > MAX_QUEUED_TURNS:
        raise Busy(f"{MAX_QUEUED_TURNS} turns are already queued on {new.conversation!r}.")
    return ahead


def _events_to_drive(store: Store, key: int) -> list[Event]:
    """A turn's events, with the data of only those files that its state hands back to users."""
    events = store.events(key, whole=False)
    if not media.in_events(events):
        return events
    store.media.take_out(key, events)  # An older format's files, so that the turn can let them go.
    said = [event.prompt for event in events if isinstance(event, ev.TurnCreated)]
    said += [event.message for event in events if isinstance(event, ev.InputQueued)]
    return store.media.whole_events(key, events, set(media.in_messages(said)).__contains__)


def _take_over(
    store: Store,
    services: Services,
    setup: Setup,
    row: TurnRow,
    *,
    first: Sequence[Event] = (),
    then: Sequence[Event] = (),
    has_past: bool = True,
) -> Opened:
    """Become the owner of a stored turn. `first` is recorded if it has never had one."""
    if row.summary.active and not (row.ownerless or row.released):
        raise Conflict(f"{row.id} is being run by {row.owner}, which is alive.")
    check_agent(row, setup.agent)
    events = _events_to_drive(store, row.key)
    state = replay(events)
    due = [state.handoff_due, *(call.handoff for call in state.calls)]
    for name in (state.agent, *(each.agent for each in due if each)):
        if name != row.agent and name not in setup.successors:
            raise UsageError(f"{row.id} needs {name!r}, which {row.agent!r} has no handoff to.")
    tools = setup.successors.get(state.agent, setup).agent.tools_with(services.plugins)

    def may_rerun(call: CallState) -> bool:
        return tools[call.name].idempotent if call.name in tools else call.name in BUILT_IN

    if state.created.chosen_model == "object" and setup.agent.chosen_model is None:
        # Its address and key are not stored, and the prompt may not be meant for another.
        raise UsageError(
            f"{row.id} was started with model=Model({state.created.model!r}, ...); "
            "pass that to resume too."
        )
    facts = takeover_facts(state, may_rerun, row.survivor) if row.epoch else first
    if row.released and not row.orphaned:
        facts = pickup_facts(state, may_rerun)
    noted = machine.note(state, [*facts, *then], store.now())
    store.take_over(row.key, services.journal.owner.id)
    store.append(row.key, row.epoch + 1, row.seq, noted.events, summarize(noted.state))
    outside_writes.end_children(store, row, outside_writes.lost_calls(noted.events))
    latest = outside_writes.current(store, row.key, row.id)
    return Opened(latest, [*events, *noted.events], has_past)
