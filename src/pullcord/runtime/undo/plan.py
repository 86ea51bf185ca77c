"""Reads from the journal which of a turn's calls may have had effects, and what is undone."""

from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from pullcord.core import events as ev
from pullcord.core import ids
from pullcord.core.effects import Footprint, UndoReport
from pullcord.core.errors import ErrorKind
from pullcord.core.events import Event
from pullcord.core.model import Purpose
from pullcord.core.outcomes import Outcome, WorkKind
from pullcord.core.reports import Work
from pullcord.journal import Store, TurnRow
from pullcord.tools.base import call_key
from pullcord.turn.accounts import Account
from pullcord.turn.answers import provider_calls
from pullcord.turn.fold import replay

_NEVER_RAN = (Outcome.NOT_STARTED, Outcome.REJECTED)
_HARMLESS_AT_PROVIDERS = ("web_search", "web_fetch", "code_execution")
_Step = ev.UndoStarted | ev.UndoEnded


class Deed(Struct, frozen=True, kw_only=True):
    """A call that ran, and whose tool does not say that it is read-only."""

    call: Work
    arguments: str
    began_at: float
    ended_at: float = 0.0
    key: str = ""
    agent: str = ""
    fingerprint: str = ""
    footprint: Footprint = Footprint()
    still_running: str | None = None
    """The id of the call, or of what it left running, if that has not ended."""
    out_of_sight: str = ""
    """Says what it may have done that nobody can account for."""


class Attempts(Struct):
    """What the earlier undos of one turn have stored. Only `read_attempts` changes it."""

    latest: dict[str, _Step] = {}
    """By the id of the call to be undone."""
    report: UndoReport | None = None
    overtaken: bool = False
    """A later turn was undone after the report, which may have brought this one's files back."""
    still_running: str | None = None
    """An undo that outlasted its stop."""


class Plan(Struct, frozen=True):
    """All that one turn and its sub-agents did, the earliest first."""

    row: TurnRow
    deeds: list[Deed]
    ended_at: float | None
    keys: set[str]
    """Of every call in a workspace, even one that never ran."""


def read_plan(store: Store, row: TurnRow) -> Plan:
    turns = {each.id: store.events(each.key) for each in (row, *store.descendants(row))}
    deeds = sorted(_deeds(row.principal, row.id, turns, 0), key=lambda deed: deed.began_at)
    ending = next((event for event in turns[row.id] if isinstance(event, ev.TurnEnded)), None)
    keys = {
        call_key(row.principal, event.call_id, events[0].at)
        for events in turns.values()
        for event in events
        if isinstance(event, ev.CallChecked) and event.footprint.snapshots
    }
    return Plan(row, deeds, ending.at if ending else None, keys)


def read_attempts(store: Store, row: TurnRow) -> Attempts:
    attempts = Attempts()
    tags = (ev.UndoStarted.tag, ev.UndoEnded.tag, ev.UndoReported.tag)
    turns = store.conversation(row.principal, row.conversation, after=row.key)
    later_ids = {turn.id for turn in turns}
    for later in turns:
        for event in store.events(later.key, tags=tags):
            if isinstance(event, ev.UndoReported) and event.report.id == row.id:
                attempts.report, attempts.overtaken = event.report, False
            elif isinstance(event, ev.UndoStarted) and ids.root_of(event.call_id) in later_ids:
                attempts.overtaken = True
            elif isinstance(event, _Step) and event.call_id.startswith(f"{row.id}."):
                attempts.latest[event.call_id] = event
                if later.summary.active and later.status.ended and not later.orphaned:
                    attempts.still_running = later.summary.work[0].id
    return attempts


def snapshots_of(store: Store, rows: Iterable[TurnRow]) -> dict[Footprint, list[str]]:
    """The keys of these turns' calls in each workspace that has snapshots."""
    found: dict[Footprint, list[str]] = {}
    for row in rows:
        checks = store.events(row.key, tags=(ev.CallChecked.tag,))
        checks = [e for e in checks if isinstance(e, ev.CallChecked) and e.footprint.snapshots]
        for created in (
            store.events(row.key, tags=(ev.TurnCreated.tag,), whole=False) if checks else ()
        ):
            for check in checks:
                assert isinstance(check, ev.CallChecked)
                key = call_key(row.principal, check.call_id, created.at)
                found.setdefault(workspace_of(check.footprint), []).append(key)
    return found


def workspace_of(footprint: Footprint) -> Footprint:
    """What the footprints of all one workspace's tools have in common."""
    return Footprint(root=footprint.root, snapshots=footprint.snapshots)


def _deeds(
    principal: str, turn_id: str, turns: dict[str, list[Event]], now: float
) -> Iterator[Deed]:
    """`now` only moves on, so that a clock which was set back cannot reorder one turn's calls."""
    events = turns[turn_id]
    state = replay(events)
    work = Account(state, events).work
    checks = {e.call_id: e for e in events if isinstance(e, ev.CallChecked)}
    ends = {e.call_id: e.at for e in events if isinstance(e, ev.CallEnded)}
    survivors = _survivors(events)
    yield from _provider_deeds(turn_id, events)
    yield from _unseen_provider_deeds(state.created, events)
    for call_id, (agent, arguments, at) in _starts(events, checks).items():
        now = max(now, at)
        call, check = work[call_id], checks.get(call_id, ev.CallChecked(call_id=call_id))
        background = work.get(ids.detached_id(call_id))
        leftover = work.get(ids.leftover_id(call_id))
        if check.child_id in turns:
            yield from _deeds(principal, check.child_id or "", turns, now)
            continue
        never_ran = call.outcome in _NEVER_RAN or (check.child_id and not call.seen_to_end)
        if check.footprint.root and background and background.outcome in _NEVER_RAN:
            never_ran = True
        if never_ran or check.footprint.read_only:
            continue
        parts = [part for part in (call, background, leftover) if part is not None]
        running = (part.id for part in parts if part.outcome in (None, Outcome.ABANDONED))
        survivor = next((survivors[part.id] for part in parts if part.id in survivors), None)
        yield Deed(
            call=call,
            key=call_key(principal, call_id, state.created.at),
            agent=agent,
            arguments=arguments,
            fingerprint=check.fingerprint,
            footprint=check.footprint,
            began_at=now,
            ended_at=ends.get(call_id, now),
            still_running=next(running, None),
            out_of_sight=_out_of_sight(call, leftover, check.footprint, survivor),
        )


def _provider_deeds(turn_id: str, events: Sequence[Event]) -> Iterator[Deed]:
    """The calls that a provider ran itself, of tools that are not known to be harmless."""
    calls = [(call.name, call.arguments) for call in provider_calls(events)]
    calls += [(n, "") for e in events if isinstance(e, ev.ProviderCallsRemoved) for n in e.names]
    for number, (name, arguments) in enumerate(calls, 1):
        if not name.endswith(_HARMLESS_AT_PROVIDERS):
            id = f"{turn_id}.provider{number}"
            work = Work(id=id, kind=WorkKind.TOOL, name=name, outcome=Outcome.COMPLETED)
            yield Deed(call=work, arguments=arguments, began_at=events[0].at)


def _unseen_provider_deeds(created: ev.TurnCreated, events: Sequence[Event]) -> Iterator[Deed]:
    """The calls of such tools that a provider may have made for a reply that was not kept whole."""
    offered = {name for e in events if isinstance(e, ev.ProviderToolsOffered) for name in e.names}
    names = sorted(name for name in offered if not name.endswith(_HARMLESS_AT_PROVIDERS))
    if names and sum(map(_may_have_run, events)) > sum(
        isinstance(e, ev.ModelReplied) for e in events
    ):
        id, name = f"{created.turn_id}.provider", ", ".join(names)
        yield Deed(
            call=Work(id=id, kind=WorkKind.MODEL, name=name, outcome=Outcome.UNKNOWN),
            arguments="",
            began_at=created.at,
            out_of_sight="The provider may have run it for a reply that was cut off or not kept.",
        )


def _may_have_run(event: Event) -> bool:
    """Whether it records a request that offered the turn's tools and was not turned away."""
    if not isinstance(event, ev.AttemptEnded) or event.purpose != Purpose.TURN:
        return False
    if event.error is None or event.error.kind is ErrorKind.TRANSPORT:
        return True
    return event.usage.input_tokens is not None


def _starts(
    events: Sequence[Event], checks: dict[str, ev.CallChecked]
) -> dict[str, tuple[str, str, float]]:
    """The agent, arguments and time of each call that began, here or in the application."""
    starts: dict[str, tuple[str, str, float]] = {}
    agent = next_agent = ""
    for event in events:
        if isinstance(event, ev.TurnCreated):
            agent = next_agent = event.agent
        elif isinstance(event, ev.ModelRequested):
            agent = next_agent
        elif isinstance(event, ev.CallStarted | ev.QuestionAsked):
            starts.setdefault(event.call_id, (agent, event.arguments, event.at))
        elif isinstance(event, ev.CallEnded) and event.outcome is Outcome.COMPLETED:
            check = checks.get(event.call_id)
            next_agent = check.handoff.agent if check and check.handoff else next_agent
    return starts


def _survivors(events: Sequence[Event]) -> dict[str, str]:
    """By the id of each piece of work, the process that lost it and may still be running it."""
    found: dict[str, str] = {}
    running: set[str] = set()
    for event in events:
        if isinstance(event, ev.CallStarted):
            running.add(event.call_id)
        elif isinstance(event, ev.CallEnded | ev.CallDeferred):
            running.discard(event.call_id)
        elif isinstance(event, ev.TurnResumed) and event.survivor:
            found |= dict.fromkeys(running, event.survivor)
        elif isinstance(event, ev.WorkSettled) and event.survivor:
            found[event.work_id] = event.survivor
    return found


def _out_of_sight(
    call: Work, leftover: Work | None, footprint: Footprint, survivor: str | None
) -> str:
    if survivor is not None:
        return f"The process {survivor} was running it and was not seen to end, so it may yet act."
    if leftover is not None and leftover.outcome is Outcome.UNKNOWN:
        return "It left work running, and nobody saw that end."
    if call.outcome is not Outcome.UNKNOWN and not all(c.seen_to_end for c in call.children):
        return "It may have started work that nobody saw end."
    if footprint.beyond_root:
        return f"It {footprint.beyond_root}, so it may have had effects beyond the workspace."
    return ""
