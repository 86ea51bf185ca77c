"""How each stored event changes a turn's state. Nothing is decided here; see `machine`."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from pullcord.core import events as ev
from pullcord.core import ids, media
from pullcord.core.errors import ErrorKind, JournalError
from pullcord.core.events import Event, Failure, Finish
from pullcord.core.outcomes import Outcome, WorkKind
from pullcord.core.reports import Work
from pullcord.turn import wording
from pullcord.turn.repetition import Repetition
from pullcord.turn.state import CallState, Phase, TurnState

_REJECTED = {
    "schema": "The answer did not fit output_type",
    "validator": "The answer did not pass output_validator",
    "written_call": "The model or its server gave no usable tool call",
    "no_answer": "The model gave no answer",
}


def replay(events: Sequence[Event]) -> TurnState:
    """The state of a turn, from all of its events."""
    if not events or not isinstance(events[0], ev.TurnCreated):
        raise JournalError("The journal holds a turn with no beginning; restore it from a backup.")
    return fold(_turn_created(events[0]), events[1:])


def fold(state: TurnState, events: Iterable[Event]) -> TurnState:
    """The state after `events`."""
    return functools.reduce(apply, events, state)


def apply(state: TurnState, event: Event) -> TurnState:
    """The state after one event. One with no handler only advances `seq`."""
    handler = _HANDLERS.get(type(event))
    return replace(handler(state, event) if handler else state, seq=event.seq)


def calls_of(event: ev.ModelReplied, turn_id: str, earlier_calls: int) -> tuple[CallState, ...]:
    """The calls of a reply that have to be checked. The machine ends the others itself."""
    calls = _numbered_calls(event, turn_id, earlier_calls)
    return tuple(call for call in calls if call.phase is Phase.UNCHECKED)


def _numbered_calls(event: ev.ModelReplied, turn_id: str, earlier: int) -> tuple[CallState, ...]:
    calls, numbered = event.message.calls, []
    for number, call in enumerate(calls, 1):
        # Valid JSON proves nothing: some providers close, or empty, the arguments that they cut.
        cut_off = event.finish is Finish.LENGTH and number == len(calls)
        problem = call.problem or (wording.CUT_OFF_CALL if cut_off else "")
        numbered.append(
            CallState(
                id=ids.call_id(turn_id, earlier + number),
                name=call.name,
                arguments=call.arguments,
                since=event.at,
                phase=Phase.UNUSABLE if problem else Phase.UNCHECKED,
                refusal=problem,
            )
        )
    return tuple(numbered)


def _turn_created(event: ev.TurnCreated) -> TurnState:
    state = TurnState(created=event, seq=event.seq)
    if (call := event.call) is None:
        return state
    only = CallState(id=call.id, name=call.name, arguments=call.arguments, since=event.at)
    phase = Phase.READY if event.tracked else Phase.UNCHECKED
    return replace(state, calls=(replace(only, phase=phase),), call_count=1)


def _turn_started(state: TurnState, event: ev.TurnStarted) -> TurnState:
    return replace(state, started=True)


def _turn_resumed(state: TurnState, event: ev.TurnResumed) -> TurnState:
    crashed = not (state.suspended or state.idle)
    for call in state.calls:
        if call.id in event.rerunnable:
            state = _forget_questions(state, call.id)
            state = _change_call(state, call.id, phase=Phase.READY, rerun=True)
        elif call.phase is Phase.DEFERRED:
            state = _change_call(state, call.id, phase=Phase.UNCHECKED)
        elif call.child is not None and call.child.state == "suspended":
            child = dataclasses.replace(call.child, state="waiting")
            state = _change_call(state, call.id, child=child)
    return replace(state, suspended=False, crashes=state.crashes + crashed)


def _turn_suspended(state: TurnState, event: ev.TurnSuspended) -> TurnState:
    return replace(state, suspended=True)


def _pause_requested(state: TurnState, event: ev.PauseRequested) -> TurnState:
    return replace(state, pause=event)


def _pause_lifted(state: TurnState, event: ev.PauseLifted) -> TurnState:
    return replace(state, pause=None)


def _handed_off(state: TurnState, event: ev.HandedOff) -> TurnState:
    return replace(state, handed_to=event, handoff_due=None, rejections=0, misfit=False)


def _stop_requested(state: TurnState, event: ev.StopRequested) -> TurnState:
    if first := state.stop_of(event.work_id):
        if not event.urgency.exceeds(first.urgency):
            return state
        event = dataclasses.replace(first, urgency=event.urgency)
    if event.work_id is None:
        return replace(state, stop=event)
    others = tuple(stop for stop in state.work_stops if stop.work_id != event.work_id)
    return replace(state, work_stops=(*others, event))


def _input_queued(state: TurnState, event: ev.InputQueued) -> TurnState:
    return replace(state, inputs=(*state.inputs, event))


def _inputs_delivered(state: TurnState, event: ev.InputsDelivered) -> TurnState:
    waiting = tuple(queued for queued in state.inputs if queued.seq not in event.inputs)
    return replace(
        state,
        inputs=waiting,
        answered=False,
        continuing=False,
        continuations=0,
        rejections=0,
        misfit=False,
        written_calls=0,
        repetition=Repetition(),
    )


def _note_added(state: TurnState, event: ev.NoteAdded) -> TurnState:
    if event.kind == "continue":
        return replace(state, continuing=False, continuations=state.continuations + 1)
    if event.kind == "last_step":
        return replace(state, told_last_step=True)
    if event.kind in ("repetition", "") and not event.work_ids:
        return replace(state, repetition=replace(state.repetition, warned=True))
    untold = tuple(late for late in state.untold if late.work_id not in event.work_ids)
    return replace(state, untold=untold)


def _turn_faulted(state: TurnState, event: ev.TurnFaulted) -> TurnState:
    return _fail(state, event.error)


def _turn_ended(state: TurnState, event: ev.TurnEnded) -> TurnState:
    return replace(state, ending=event)


def _model_requested(state: TurnState, event: ev.ModelRequested) -> TurnState:
    last = state.steps_left <= 1
    return replace(state, step=event.step, on_last_step=last, asking_since=event.at, calls=())


def _attempt_ended(state: TurnState, event: ev.AttemptEnded) -> TurnState:
    failed = event.outcome is not Outcome.COMPLETED or event.purpose != "turn"
    if event.outcome is Outcome.COMPLETED and event.usage.cost_usd is None:
        state = _unpriced(state, event.model)
    return replace(state, usage=state.usage + event.usage, attempt_failed=failed)


def _child_used(state: TurnState, event: ev.ChildUsed) -> TurnState:
    if event.usage.output_tokens and event.usage.cost_usd is None:
        state = _unpriced(state, "a sub-agent's model")
    steps = state.child_steps + event.steps
    return replace(state, usage=state.usage + event.usage, child_steps=steps)


def _unpriced(state: TurnState, model: str) -> TurnState:
    return replace(state, unpriced_model=model) if state.unpriced_model is None else state


def _cost_unknown(state: TurnState, event: ev.CostUnknown) -> TurnState:
    return replace(state, warned_of_cost=True)


def _parked(state: TurnState, event: ev.Parked | ev.AwaitingModel) -> TurnState:
    return replace(state, parked=True)


def _woken(state: TurnState, event: ev.Woken) -> TurnState:
    return replace(state, parked=False)


def _model_replied(state: TurnState, event: ev.ModelReplied) -> TurnState:
    calls = _numbered_calls(event, state.id, state.call_count)
    continuing = not calls and event.finish is Finish.LENGTH and state.may_continue
    state = replace(
        _done_asking(state),
        calls=calls,
        call_count=state.call_count + len(calls),
        answered=not (calls or continuing) and event.finish is not Finish.PAUSED,
        continuing=continuing,
        misfit=state.misfit and continuing,
        continuations=0 if calls else state.continuations,
        written_calls=0 if calls else state.written_calls,
    )
    if event.finish is Finish.FILTERED:
        return _fail(state, Failure(ErrorKind.REFUSED, "The provider withheld the model's reply."))
    return state


def _model_interrupted(state: TurnState, event: ev.ModelInterrupted) -> TurnState:
    state = _done_asking(state)
    return replace(state, interrupted=(*state.interrupted, event.seq)) if event.message else state


def _output_rejected(state: TurnState, event: ev.OutputRejected) -> TurnState:
    state = replace(state, answered=False, continuations=0)
    if event.kind == "unchecked":
        return state
    state = replace(state, misfit=event.kind == "schema")
    if event.kind == "written_call":
        state = replace(state, written_calls=(tries := state.written_calls + 1))
    else:
        state = replace(state, rejections=(tries := state.rejections + 1))
    if tries <= state.created.output_retries:
        return state
    message = f"{_REJECTED[event.kind]} in {tries} tries: {event.problem}"
    return _fail(state, Failure(ErrorKind.INVALID_OUTPUT, message))


def _call_requested(state: TurnState, event: ev.CallRequested) -> TurnState:
    call = CallState(id=event.call_id, name=event.name, arguments=event.arguments, since=event.at)
    block, *others = state.calls
    calls = (block, *(other for other in others if other.phase is not Phase.ENDED), call)
    return replace(state, calls=calls, call_count=state.call_count + 1)


def _call_checked(state: TurnState, event: ev.CallChecked) -> TurnState:
    changed = {} if event.arguments is None else {"arguments": event.arguments}
    return _change_call(
        state,
        event.call_id,
        phase=Phase.GATED if event.needs_approval else Phase.READY,
        fingerprint=event.fingerprint,
        child_id=event.child_id,
        schema=event.schema,
        allowed=event.allowed_by is not None,
        external=event.external,
        handoff=event.handoff,
        sequential=event.sequential,
        ends_turn=event.ends_turn,
        **changed,
    )


def _approval_requested(state: TurnState, event: ev.ApprovalRequested) -> TurnState:
    return _change_call(state, event.call_id, phase=Phase.AWAITING, approval=event)


def _approval_decided(state: TurnState, event: ev.ApprovalDecided) -> TurnState:
    if event.arguments is not None:
        phase = Phase.DEFERRED if state.suspended else Phase.UNCHECKED
        return _change_call(state, event.call_id, phase=phase, arguments=event.arguments)
    phase = Phase.READY if event.approved else Phase.REFUSED
    return _change_call(state, event.call_id, phase=phase, refusal=event.reason)


def _question_asked(state: TurnState, event: ev.QuestionAsked) -> TurnState:
    if event.question_id == event.call_id:
        state = _change_call(state, event.call_id, phase=Phase.ASKED)
    return replace(state, questions=(*state.questions, event))


def _question_answered(state: TurnState, event: ev.QuestionAnswered) -> TurnState:
    # Only an external call's question has its call's id, so no running call is changed.
    state = _change_call(state, event.question_id, phase=Phase.READY, answer=event)
    still_open = tuple(each for each in state.questions if each.question_id != event.question_id)
    return replace(state, questions=still_open)


def _child_state_changed(state: TurnState, event: ev.ChildStateChanged) -> TurnState:
    return _change_call(state, event.call_id, child=None if event.state == "running" else event)


def _call_started(state: TurnState, event: ev.CallStarted) -> TurnState:
    return _change_call(state, event.call_id, phase=Phase.STARTED, since=event.at)


def _call_deferred(state: TurnState, event: ev.CallDeferred) -> TurnState:
    call = state.call(event.call_id)
    is_checked = call is not None and call.phase is Phase.STARTED
    return _change_call(state, event.call_id, phase=Phase.READY if is_checked else Phase.DEFERRED)


def _call_ended(state: TurnState, event: ev.CallEnded) -> TurnState:
    call = state.call(event.call_id)
    if call is None:
        return state
    files = tuple(map(media.as_reference, event.attachments))  # As a replay may have them.
    result_hash = hash((call.name, call.arguments, event.outcome, event.text, files))
    state = _change_call(
        _forget_questions(state, call.id),
        call.id,
        phase=Phase.ENDED,
        outcome=event.outcome,
        result_hash=result_hash,
    )
    if call.handoff is not None and event.outcome is Outcome.COMPLETED:
        state = replace(state, handoff_due=call.handoff)
    if call.ends_turn and event.outcome is Outcome.COMPLETED:
        state = replace(state, answered=True)
    if event.outcome is Outcome.FAILED and state.kind_of(call.id) is WorkKind.RUN:
        state = _fail(state, Failure(ErrorKind.APPLICATION, event.text))
    if event.outcome is Outcome.ABANDONED:
        work = Work(
            id=call.id,
            kind=state.kind_of(call.id),
            name=call.name,
            outcome=event.outcome,
            started_at=call.since,
            note=event.note,
        )
        state = replace(state, loose=(*state.loose, work))
        if call.sequential:
            state = replace(state, abandoned_sequential=call.id)
    else:
        state = _forget_stop(state, call.id)
    if event.outcome is Outcome.COMPLETED:
        state = replace(state, crashes=0) if state.crashes else state
    elif state.closing and event.outcome not in (Outcome.FAILED, Outcome.REJECTED):
        state = replace(state, interrupted=(*state.interrupted, event.seq))
    return state if state.busy else replace(state, repetition=_repetition_after_step(state))


def _repetition_after_step(state: TurnState) -> Repetition:
    """A step that asks after background work which still runs is waiting, not looping."""
    for work in state.loose:
        is_running = work.kind is WorkKind.BACKGROUND and work.outcome is None
        if is_running and any(work.id in call.arguments for call in state.calls):
            return Repetition()
    return state.repetition.after(hash(tuple(call.result_hash for call in state.calls)))


def _work_detached(state: TurnState, event: ev.WorkDetached) -> TurnState:
    outcome = Outcome.ABANDONED if event.abandoned else None
    work = Work(
        id=event.work_id, kind=event.kind, name=event.name, outcome=outcome, started_at=event.at
    )
    return replace(state, loose=(*state.loose, work))


def _work_settled(state: TurnState, event: ev.WorkSettled) -> TurnState:
    if event.outcome is Outcome.ABANDONED:
        loose = tuple(
            replace(work, outcome=event.outcome) if work.id == event.work_id else work
            for work in state.loose
        )
        return replace(state, loose=loose)
    loose = tuple(work for work in state.loose if work.id != event.work_id)
    untold = (*state.untold, event) if event.concerns_the_model else state.untold
    return _forget_stop(replace(state, loose=loose, untold=untold), event.work_id)


def _done_asking(state: TurnState) -> TurnState:
    return replace(state, asking_since=None, attempt_failed=False, parked=False)


def _fail(state: TurnState, failure: Failure) -> TurnState:
    if state.failure is not None:
        return state
    return replace(state, failure=failure, failed_first=state.stop is None)


def _change_call(state: TurnState, call_id: str, **changes: Any) -> TurnState:
    calls = [replace(call, **changes) if call.id == call_id else call for call in state.calls]
    return replace(state, calls=tuple(calls))


def _forget_questions(state: TurnState, call_id: str) -> TurnState:
    if not state.questions:
        return state
    return replace(state, questions=tuple(q for q in state.questions if q.call_id != call_id))


def _forget_stop(state: TurnState, work_id: str) -> TurnState:
    if not state.work_stops:
        return state
    return replace(state, work_stops=tuple(s for s in state.work_stops if s.work_id != work_id))


_HANDLERS: dict[type[Event], Callable[[TurnState, Any], TurnState]] = {
    ev.TurnStarted: _turn_started,
    ev.TurnSuspended: _turn_suspended,
    ev.TurnResumed: _turn_resumed,
    ev.PauseRequested: _pause_requested,
    ev.PauseLifted: _pause_lifted,
    ev.HandedOff: _handed_off,
    ev.StopRequested: _stop_requested,
    ev.InputQueued: _input_queued,
    ev.InputsDelivered: _inputs_delivered,
    ev.NoteAdded: _note_added,
    ev.TurnFaulted: _turn_faulted,
    ev.TurnEnded: _turn_ended,
    ev.ModelRequested: _model_requested,
    ev.AttemptEnded: _attempt_ended,
    ev.ChildUsed: _child_used,
    ev.CostUnknown: _cost_unknown,
    ev.Parked: _parked,
    ev.AwaitingModel: _parked,
    ev.Woken: _woken,
    ev.ModelReplied: _model_replied,
    ev.ModelInterrupted: _model_interrupted,
    ev.OutputRejected: _output_rejected,
    ev.CallRequested: _call_requested,
    ev.CallChecked: _call_checked,
    ev.ApprovalRequested: _approval_requested,
    ev.ApprovalDecided: _approval_decided,
    ev.QuestionAsked: _question_asked,
    ev.QuestionAnswered: _question_answered,
    ev.ChildStateChanged: _child_state_changed,
    ev.CallStarted: _call_started,
    ev.CallDeferred: _call_deferred,
    ev.CallEnded: _call_ended,
    ev.WorkDetached: _work_detached,
    ev.WorkSettled: _work_settled,
}
