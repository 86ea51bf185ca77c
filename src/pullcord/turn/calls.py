"""The turn machine's decisions about one tool call: ask, start it, or end it without running it."""

import dataclasses

import msgspec

from pullcord.core import events as ev
from pullcord.core.durations import NEVER, has_expired
from pullcord.core.events import Event
from pullcord.core.outcomes import Outcome
from pullcord.core.text import clip
from pullcord.turn import wording
from pullcord.turn.state import CallState, Phase, TurnState

RUNTIME = "runtime"
"""The requester that is recorded for a deadline, an expiry or a shutdown."""
MAX_KEPT_ANSWER_CHARS = 16_000
_SETTLING = (Outcome.COMPLETED, Outcome.FAILED, Outcome.ABANDONED)
_NOTHING_TO_DECIDE = (Phase.UNCHECKED, Phase.STARTED, Phase.ENDED)


def decide(state: TurnState, call: CallState, now: float, *, queued: bool = False) -> Event | None:
    """The call's next event, or None if it has to wait, as it does while it is `queued`."""
    if call.phase in _NOTHING_TO_DECIDE:
        return None  # Whoever is checking or running it reports.
    if call.phase in (Phase.REFUSED, Phase.UNUSABLE):
        outcome = Outcome.REJECTED if call.phase is Phase.REFUSED else Outcome.NOT_STARTED
        return _ended(call, outcome, call.refusal)
    if call.answer is not None and call.answer.expired:
        return _ended(call, Outcome.TIMED_OUT, wording.UNANSWERED)
    if state.is_withdrawn(call.id):
        return withdrawn(state, call)
    if state.created.tracked and not state.started:
        return None  # It waits for an earlier turn of its conversation.
    if state.suspended or call.phase is Phase.ASKED:
        return None
    if call.phase is Phase.READY:
        return None if queued or (state.pause and call.has_waited) else _begin(state, call, now)
    if call.approval is None:
        expires_at = expiry(state, now)
        return ev.ApprovalRequested(
            call_id=call.id, name=call.name, arguments=call.arguments, expires_at=expires_at
        )
    if has_expired(call.approval.expires_at, now):
        reason = "The request for approval expired."
        return ev.ApprovalDecided(call_id=call.id, approved=False, decider=RUNTIME, reason=reason)
    return None


def expire_question(state: TurnState, now: float) -> ev.QuestionAnswered | None:
    """The event that closes the first question whose time is up."""
    for question in () if state.suspended else state.questions:
        if has_expired(question.expires_at, now) and not state.is_withdrawn(question.call_id):
            id = question.question_id
            return ev.QuestionAnswered(question_id=id, answerer=RUNTIME, expired=True)
    return None


def expiry(state: TurnState, now: float, timeout_s: float | None = None) -> float:
    """When a request made now expires: after `timeout_s`, or else after the turn's own time."""
    return min(now + (timeout_s or state.created.approval_timeout_s), NEVER)


def withdrawn(state: TurnState, call: CallState) -> ev.CallEnded:
    """The outcome of a call that a stop met while no owner was running it."""
    if call.answer is not None:
        return _kept(call, call.answer)
    if call.phase is Phase.ASKED:
        # Not `not_started`: the application may have acted on the question.
        stop = state.stop_of(call.id) or state.stop
        return _ended(call, stop.reason.outcome if stop else Outcome.CANCELLED)
    return _ended(call, Outcome.UNKNOWN if call.rerun else Outcome.NOT_STARTED)


def truthful(state: TurnState, fact: Event) -> Event:
    """Correct the outcome of a call that was cut short, by what the journal already knows of it."""
    if not isinstance(fact, ev.CallEnded) or fact.outcome in _SETTLING:
        return fact
    call = state.call(fact.call_id)
    if call is not None and fact.outcome is Outcome.NOT_STARTED and _can_be_deferred(state, call):
        return ev.CallDeferred(call_id=call.id)
    if call is not None and call.answer is not None:
        return _kept(call, call.answer)
    # Nobody saw how the first run ended.
    return dataclasses.replace(fact, outcome=Outcome.UNKNOWN) if call and call.rerun else fact


def _can_be_deferred(state: TurnState, call: CallState) -> bool:
    """Whether only a suspension is in the way of a call, which a person would have to clear again.

    If something else kept it from starting, the next owner finds that too.
    """
    in_hand = call.phase in (Phase.UNCHECKED, Phase.STARTED) and call.child is None
    return state.suspended and in_hand and call.has_waited and not state.is_withdrawn(call.id)


def _begin(state: TurnState, call: CallState, now: float) -> Event:
    if (
        call.sequential
        and call.answer is None
        and (stuck := state.loose_work(state.abandoned_sequential))
    ):
        outcome = Outcome.UNKNOWN if call.rerun else Outcome.NOT_STARTED
        return _ended(call, outcome, wording.CANNOT_OVERLAP.format(stuck.name))
    if call.external is None or call.answer is not None:
        return ev.CallStarted(call_id=call.id, name=call.name, arguments=call.arguments)
    return ev.QuestionAsked(
        question_id=call.id,
        call_id=call.id,
        name=call.name,
        arguments=call.arguments,
        schema=call.external.schema,
        expires_at=expiry(state, now, call.external.timeout_s),
    )


def _kept(call: CallState, answer: ev.QuestionAnswered) -> ev.CallEnded:
    """An answer is finished work, so it is kept even if no owner could pass it on."""
    if answer.expired:
        return _ended(call, Outcome.TIMED_OUT, wording.UNANSWERED)
    outcome = Outcome.COMPLETED if answer.error is None else Outcome.FAILED
    if call.external is not None and call.external.filtered:
        return _ended(call, outcome, wording.ANSWER_WITHHELD)
    value = answer.error or msgspec.json.decode(answer.value)
    text = value if isinstance(value, str) else answer.value
    return _ended(call, outcome, clip(text, MAX_KEPT_ANSWER_CHARS))


def _ended(call: CallState, outcome: Outcome, text: str = "") -> ev.CallEnded:
    return ev.CallEnded(call_id=call.id, name=call.name, outcome=outcome, text=text)
