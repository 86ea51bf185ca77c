"""The events that a new owner records for the work that a dead owner had in flight."""

from collections.abc import Callable

from pullcord.core import events as ev
from pullcord.core.errors import ErrorKind
from pullcord.core.events import Event, Failure
from pullcord.core.outcomes import Outcome
from pullcord.core.usage import UNKNOWN_USAGE
from pullcord.turn import wording
from pullcord.turn.state import CallState, Phase, TurnState

MAX_CRASHES = 5


def takeover_facts(
    state: TurnState, may_rerun: Callable[[CallState], bool], survivor: str | None = None
) -> list[Event]:
    """The facts that account for everything the dead owner had in flight.

    Calls that are left unchecked afterwards are for the new owner to check. So are sub-agents
    that were at rest: their own turns say what became of their work. `survivor` names that owner's
    process if it was not seen to end.
    """
    lost = [
        ev.WorkSettled(
            work_id=work.id,
            kind=work.kind,
            name=work.name,
            outcome=Outcome.UNKNOWN,
            survivor=survivor,
        )
        for work in state.loose
    ]
    if state.ending is not None:
        return [*lost]
    giving_up = state.crashes >= MAX_CRASHES
    closing = state.closing or giving_up
    started = [call for call in state.calls if _was_started(call)]
    rerunnable = () if closing else tuple(call.id for call in started if may_rerun(call))
    facts: list[Event] = [ev.TurnResumed(rerunnable=rerunnable, survivor=survivor), *lost]
    if giving_up and not state.closing:
        message = f"The turn was given up: it crashed {state.crashes + 1} times with no progress."
        facts.append(ev.TurnFaulted(error=Failure(ErrorKind.CRASHED, message)))
    if state.suspended and state.step and not (state.busy or state.answered or state.pause):
        facts.append(wording.restart_note())
    if state.asking:
        if not state.parked:
            model = state.model
            facts.append(ev.AttemptEnded(model=model, outcome=Outcome.UNKNOWN, usage=UNKNOWN_USAGE))
        facts.append(ev.ModelInterrupted(outcome=Outcome.UNKNOWN))
    for call in state.calls:
        if _was_started(call) and call.id not in rerunnable:
            facts.append(ev.CallEnded(call_id=call.id, name=call.name, outcome=Outcome.UNKNOWN))
        elif call.phase in (Phase.UNCHECKED, Phase.DEFERRED) and closing:
            facts.append(ev.CallEnded(call_id=call.id, name=call.name, outcome=Outcome.NOT_STARTED))
    return facts


def pickup_facts(state: TurnState, may_rerun: Callable[[CallState], bool]) -> list[Event]:
    """The facts for a released turn, where nothing was in flight but a pause can hold a rerun."""
    return [
        ev.CallEnded(call_id=call.id, name=call.name, outcome=Outcome.UNKNOWN)
        for call in state.calls
        if _was_started(call) and not may_rerun(call)
    ]


def _was_started(call: CallState) -> bool:
    # The last owner may have meant to rerun it, but this one's tool need not be idempotent.
    rerun = call.phase is Phase.READY and call.rerun
    return rerun or (call.phase is Phase.STARTED and call.child is None)
