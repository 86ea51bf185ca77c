"""Holds a finished turn to the contract. It shares no code with the turn machine.

`check_journal` needs only stored events, so it works on a real journal. `check_world` compares
them with a `Record` of what really happened.
"""

from collections import Counter
from dataclasses import dataclass, field

from pullcord.core import events as ev
from pullcord.core.messages import AssistantMessage, ToolMessage, UserMessage

URGENCIES = ["after_step", "now", "no_grace"]
NEVER_RAN = {"not_started", "rejected"}
ASKS = (ev.ApprovalRequested, ev.QuestionAsked)
STARTS = (ev.TurnStarted, ev.ModelRequested, ev.CallStarted, ev.HandedOff, *ASKS)
ANSWERS = (ev.ApprovalDecided, ev.QuestionAnswered, ev.PauseRequested, ev.PauseLifted)
REFUSED_WHEN_CLOSING = (*STARTS, *ANSWERS, ev.InputQueued, ev.InputsDelivered, ev.CallDeferred)
REFUSED_WHEN_OVER = (*REFUSED_WHEN_CLOSING, ev.ModelReplied, ev.CallEnded, ev.TurnResumed)


class Broken(AssertionError):
    def __init__(self, rule, detail):
        super().__init__(rule, str(detail))  # Both, so that it can be pickled.
        self.rule = rule

    def __str__(self):
        return ": ".join(self.args)


def require(holds, rule, detail=""):
    if not holds:
        raise Broken(rule, detail)


@dataclass
class Run:
    """One real execution of a model request, a tool or a background job."""

    id: str
    kind: str
    owner: int
    began: int
    """How many events were stored when it began."""
    idempotent: bool = False
    history: list = field(default_factory=list)
    after_giving_up: bool = False
    """Its owner had already told the caller that the turn was over."""
    outcome: str | None = None
    text: str = ""
    ended: int | None = None


@dataclass
class Record:
    runs: list[Run] = field(default_factory=list)
    writers: list[int | None] = field(default_factory=list)
    """The owner that stored each event, or None for anyone else."""
    cut_off: set[int] = field(default_factory=set)
    """Owners that died or lost the journal with something left to store."""
    inputs: list[str] = field(default_factory=list)
    """Those whose sender was told that they were stored."""
    receipts: list[tuple] = field(default_factory=list)
    """Each with how many events were stored then, and the runs that were going on."""
    unstored_exits: list[tuple] = field(default_factory=list)
    """The owner, the status that it could not store, how many events it knew of, and the work
    that it had not signalled."""
    history: list = field(default_factory=list)


def of(kind, events):
    return [event for event in events if isinstance(event, kind)]


def check_journal(events):
    require([e.seq for e in events] == list(range(1, len(events) + 1)), "sequence")
    require(of(ev.TurnCreated, events) == events[:1], "one_beginning")
    endings = of(ev.TurnEnded, events)
    require(len(endings) == 1, "one_ending", f"there are {len(endings)}")
    before, after = events[: endings[0].seq - 1], events[endings[0].seq :]
    require(not of(REFUSED_WHEN_OVER, after), "nothing_after_the_end", after)
    _check_stops(before, endings[0])
    _check_calls(before)
    _check_waits(before)
    _check_pauses(before)
    _check_approvals_hold(before)
    _check_steps(before, endings[0])
    _check_output_cap(before, endings[0])
    _check_loose_work(events)


def _check_stops(events, ending):
    created, urgency, closing, causes = events[0], {}, False, []
    seconds, rejections = created.budget.seconds, Counter()
    for event in events:
        if isinstance(event, REFUSED_WHEN_CLOSING):
            id = getattr(event, "call_id", "") or getattr(event, "question_id", "")
            stopped = closing or id in urgency
            require(not stopped, "nothing_new_after_a_stop", event)
        if isinstance(event, ev.ModelRequested | ev.CallStarted) and seconds is not None:
            require(event.at < created.at + seconds, "nothing_new_after_the_deadline", event)
        if isinstance(event, ev.StopRequested):
            rank = URGENCIES.index(event.urgency)
            require(rank > urgency.get(event.work_id, -1), "repeats_only_raise_urgency", event)
            urgency[event.work_id] = rank
            closing = closing or event.work_id is None
            causes += [event] if event.work_id is None else []
        elif isinstance(event, ev.InputsDelivered):
            rejections.clear()
        elif isinstance(event, ev.ModelReplied) and event.message.calls:
            rejections["calls"] = 0
        elif isinstance(event, ev.OutputRejected) and event.kind != "unchecked":
            rejections["calls" if event.kind == "written_call" else "answers"] += 1
        worn_out = max(rejections.values(), default=0) > created.output_retries
        withheld = isinstance(event, ev.ModelReplied) and event.finish == "filtered"
        if isinstance(event, ev.TurnFaulted) or withheld or worn_out:
            closing = True
            causes.append(event)
    require(not ending.error or ending.error.kind != "internal", "no_internal_error", ending)
    if ending.status == "completed":
        require(not causes, "a_stored_stop_wins", causes)
    elif ending.status == "failed":
        require(ending.error and not of(ev.StopRequested, causes[:1]), "first_cause_wins", ending)
    else:
        require(of(ev.StopRequested, causes[:1]), "cancelled_needs_a_request", ending)
        status = "timed_out" if causes[0].reason == "deadline" else "cancelled"
        require((ending.status, ending.reason) == (status, causes[0].reason), "first_cause_wins")
        cut = {e.seq for e in of(ev.ModelInterrupted, events) if e.message} | {
            e.seq
            for e in of(ev.CallEnded, events[causes[0].seq :])
            if e.outcome in ("cancelled", "timed_out", "abandoned")
        }
        require(cut <= set(ending.interrupted), "names_what_it_interrupted", ending)


def _check_calls(events):
    asked = sum(len(reply.message.calls) for reply in of(ev.ModelReplied, events))
    expected = Counter(f"{events[0].turn_id}.{n}" for n in range(1, asked + 1))
    outcomes = Counter(end.call_id for end in of(ev.CallEnded, events))
    require(outcomes == expected, "one_outcome_each", outcomes)
    may_start, gated, refused, lost, running, expiry = set(), set(), set(), set(), set(), {}
    asked, resting = set(), set()
    for event in events:
        id = getattr(event, "call_id", None)
        if isinstance(event, ev.CallChecked):
            (gated if event.needs_approval else may_start).add(id)
        elif isinstance(event, ev.ApprovalRequested):
            require(id in gated, "asked_once", event)
            gated.remove(id)
            expiry[id] = event.expires_at
        elif isinstance(event, ev.ApprovalDecided):
            require(id in expiry, "decided_once", event)
            in_time = event.at < expiry.pop(id)
            require(in_time or not event.approved, "approved_in_time", event)
            if event.arguments is None:  # Or else it is checked again first.
                (may_start if event.approved else refused).add(id)
        elif isinstance(event, ev.QuestionAsked) and event.question_id == id:
            require(id in may_start, "starts_only_when_cleared", event)
            may_start.remove(id)
            asked.add(id)
        elif isinstance(event, ev.QuestionAnswered) and event.question_id in asked:
            may_start |= set() if event.expired else {event.question_id}
        elif isinstance(event, ev.ChildStateChanged):
            (resting.discard if event.state == "running" else resting.add)(id)
        elif isinstance(event, ev.TurnResumed):
            # The turn of a sub-agent that was at rest accounts for its own work.
            lost |= running - resting
            running &= resting
            require(set(event.rerunnable) <= lost, "reruns_only_what_was_lost", event)
            may_start = (may_start - lost) | set(event.rerunnable)
        elif isinstance(event, ev.CallStarted):
            require(id in may_start, "starts_only_when_cleared", event)
            may_start.remove(id)
            running.add(id)
        elif isinstance(event, ev.CallDeferred) and id in running:
            running.remove(id)
            may_start.add(id)
        elif isinstance(event, ev.CallEnded):
            if id in asked:
                require(event.outcome not in NEVER_RAN, "a_question_may_have_had_effects", event)
            elif id in lost:
                seen = {"completed", "failed", "abandoned"} if id in running else set()
                require(event.outcome in {"unknown", *seen}, "a_lost_call_is_unknown", event)
            elif id in refused:
                require(event.outcome == "rejected", "refused_is_rejected", event)
            elif id not in running:
                require(event.outcome in NEVER_RAN, "no_effect_without_intent", event)
            for group in (may_start, gated, lost, running):
                group.discard(id)
            expiry.pop(id, None)


def _check_waits(events):
    approved, questions = {}, {}
    for event in events:
        if isinstance(event, ev.ApprovalRequested) or (
            isinstance(event, ev.ApprovalDecided) and event.arguments is not None
        ):
            approved[event.call_id] = event.arguments
        elif isinstance(event, ev.QuestionAnswered):
            require(event.question_id in questions, "answered_once", event)
            in_time = event.at < questions.pop(event.question_id)
            require(in_time or event.expired, "answered_in_time", event)
        elif isinstance(event, ev.QuestionAsked):
            questions[event.question_id] = event.expires_at
        if isinstance(event, ev.CallStarted) and event.call_id in approved:
            require(event.arguments == approved[event.call_id], "runs_only_as_approved", event)


def _check_pauses(events):
    paused, suspended, waited = False, False, set()
    for event in events:
        if isinstance(event, ev.PauseRequested | ev.PauseLifted):
            require(paused == isinstance(event, ev.PauseLifted), "pauses_alternate", event)
            paused = not paused
        elif isinstance(event, ev.TurnSuspended | ev.TurnResumed):
            suspended = isinstance(event, ev.TurnSuspended)
        elif isinstance(event, ev.ModelRequested | ev.CallStarted):
            require(not suspended, "nothing_new_while_suspended", event)
            # A step's calls finish, unless they have had to wait.
            is_due = isinstance(event, ev.CallStarted) and event.call_id not in waited
            require(not paused or is_due, "nothing_new_in_a_pause", event)
        elif isinstance(event, ASKS):
            waited.add(event.call_id)


def _check_approvals_hold(events):
    """From a suspension until a resumption or a cause to end, no approved call is dropped."""
    suspended, approved = False, set()
    for event in events:
        if isinstance(event, ev.TurnSuspended | ev.TurnResumed | ev.TurnFaulted):
            suspended = isinstance(event, ev.TurnSuspended)
        elif isinstance(event, ev.StopRequested):
            suspended = suspended and event.work_id is not None
            approved.discard(event.work_id)
        elif isinstance(event, ev.ApprovalDecided) and event.approved:
            approved.add(event.call_id)
        elif isinstance(event, ev.CallEnded) and suspended and event.call_id in approved:
            require(event.outcome != "not_started", "an_approval_outlasts_a_suspension", event)


def _check_steps(events, ending):
    waiting, asking, open_calls, answered, steps = {}, False, 0, False, 0
    for event in events:
        if isinstance(event, ev.InputQueued):
            waiting[event.seq] = event.queue
        elif isinstance(event, ev.InputsDelivered):
            require(not asking and not open_calls, "inputs_wait_for_a_boundary", event)
            for seq in event.inputs:
                require(seq in waiting, "delivered_once", event)
                queue = waiting.pop(seq)
                require(all(s > seq for s, q in waiting.items() if q == queue), "inputs_in_order")
                require(queue == "steer" or answered, "follow_ups_wait_for_the_answer", event)
            answered = False
        elif isinstance(event, ev.ModelRequested):
            steps += 1
            require(not asking and not open_calls and event.step == steps, "one_step_at_a_time")
            require("steer" not in waiting.values(), "steering_at_the_next_boundary", event)
            require(steps <= events[0].budget.steps, "step_budget", event)
            asking = True
        elif isinstance(event, ev.ModelReplied | ev.ModelInterrupted):
            require(asking, "one_reply_each", event)
            whole, asking = isinstance(event, ev.ModelReplied), False
            open_calls = len(event.message.calls) if whole else 0
            answered = whole and not open_calls and event.finish != "paused"
        elif isinstance(event, ev.CallEnded):
            open_calls -= 1
        elif isinstance(event, ev.OutputRejected):
            answered = False
    require(not asking, "one_reply_each", "the last request has none")
    if ending.status == "completed":
        require(answered and not waiting, "completed_needs_an_answer_to_everything", waiting)


def _check_output_cap(events, ending):
    created, calls, cut_off, continued, owed = events[0], 0, set(), 0, False
    for event in events:
        if isinstance(event, ev.ModelRequested):
            require(not owed, "a_cut_off_answer_is_continued", event)
            step = event.step
        elif isinstance(event, ev.ModelReplied):
            calls += len(event.message.calls)
            if event.message.calls:
                continued = 0
                cut_off |= {f"{created.turn_id}.{calls}"} if event.finish == "length" else set()
            elif event.finish == "length":
                owed = continued < created.budget.continuations and step < created.budget.steps
        elif isinstance(event, ev.InputsDelivered | ev.OutputRejected):
            continued, owed = 0, False
        elif isinstance(event, ev.NoteAdded) and event.kind == "continue":
            continued, owed = continued + 1, False
            require(continued <= created.budget.continuations, "continuation_budget", event)
        elif isinstance(event, ev.CallStarted | ev.ApprovalRequested):
            require(event.call_id not in cut_off, "a_cut_off_call_never_runs", event)
    require(not owed or ending.status != "completed", "a_cut_off_answer_is_continued", ending)
    attempts = of(ev.AttemptEnded, events)
    if any(each.outcome == "completed" and each.usage.cost_usd is None for each in attempts):
        warnings, due = len(of(ev.CostUnknown, events)), created.budget.cost_usd is not None
        require(warnings == due, "a_cost_cap_is_never_ignored", warnings)


def _check_loose_work(events):
    loose = set()
    for event in events:
        if isinstance(event, ev.CallEnded) and event.outcome == "abandoned":
            loose.add(event.call_id)
        elif isinstance(event, ev.WorkDetached):
            loose.add(event.work_id)
        elif isinstance(event, ev.WorkSettled) and event.outcome != "abandoned":
            require(event.work_id in loose, "settled_once", event)
            loose.remove(event.work_id)
    require(not loose, "real_endings_are_journaled", loose)


def check_history(messages):
    """Each reply's calls are followed at once by their results, in order, and by no others."""
    due = []
    for message in messages:
        if isinstance(message, ToolMessage):
            require(due and due.pop(0) == message.tool_call_id, "valid_history", message)
        else:
            require(not due, "valid_history", f"{due} have no results")
            if isinstance(message, AssistantMessage):
                due = [call.id for call in message.calls]
    require(not due, "valid_history", f"{due} have no results")


def check_world(events, record):
    _check_effects(events, record)
    _check_receipts(events, record)
    check_history(record.history)
    results = [message.outcome for message in of(ToolMessage, record.history)]
    require(len(results) == len(of(ev.CallEnded, events)), "valid_history", "calls are missing")
    for owner, status, known, untouched in record.unstored_exits:
        require(not untouched, "a_failed_write_stops_the_work", untouched)
        (ending,) = of(ev.TurnEnded, events)
        if set(record.writers[known : ending.seq]) == {owner}:
            require(ending.status == status, "an_unstored_exit_stands", ending)


def _check_effects(events, record):
    runs = {}
    for run in record.runs:
        runs.setdefault(run.id, []).append(run)
        require(not run.after_giving_up, "nothing_new_after_giving_up", run)
        stored = events[: run.began]
        if run.kind == "model":
            steps = [f"model{request.step}" for request in of(ev.ModelRequested, stored)]
            require(run.id.rpartition(".")[2] in steps, "intent_before_effect", run)
            check_history(run.history)
        elif run.kind == "tool":
            intents = sum(start.call_id == run.id for start in of(ev.CallStarted, stored))
            require(intents >= len(runs[run.id]), "intent_before_effect", run)
        require(sum(not r.idempotent for r in runs[run.id]) <= 1, "no_repeated_effect", run)
    claims, external = {}, {asked.call_id for asked in of(ev.QuestionAsked, events)}
    for event in of(ev.CallEnded | ev.WorkSettled, events):
        id = event.call_id if isinstance(event, ev.CallEnded) else event.work_id
        claims[id] = event
        if event.outcome in NEVER_RAN:
            require(id not in runs, "outcomes_are_true", event)
        elif event.outcome not in ("abandoned", "unknown") and id not in external:
            seen = [(r.outcome, r.text) for r in runs.get(id, ()) if r.ended < event.seq]
            require((event.outcome, event.text) in seen, "outcomes_are_true", event)
    said = {e.message.text for e in of(ev.ModelReplied | ev.ModelInterrupted, events) if e.message}
    for run in record.runs:
        if run.text and run.owner not in record.cut_off:
            kept = run.text in said if run.kind == "model" else claims[run.id].text == run.text
            require(kept, "finished_work_is_kept", run)


def _check_receipts(events, record):
    rerun = {id for resumed in of(ev.TurnResumed, events) for id in resumed.rerunnable}
    heard = Counter(message.text for message in of(UserMessage, record.history))
    for receipt, stored, running in record.receipts:
        whole_turn = receipt.id == events[0].turn_id
        if receipt.confirmed:
            # What a frozen owner still holds of a request, or of a call that was safe to run
            # again, stops when that owner wakes.
            live = [r for r in running if r.id not in rerun and (whole_turn or r.id == receipt.id)]
            live = [r for r in live if r.kind != "model" or r.owner not in record.cut_off]
            require(not live, "confirmed_means_ended", live)
        handed_back = Counter(message.text for message in receipt.undelivered)
        require(not handed_back & heard, "handed_back_means_undelivered", receipt)
        if whole_turn and receipt.ended_at is not None:
            for text in record.inputs:
                require(heard[text] + handed_back[text] == 1, "inputs_arrive_once", text)
        stops = [s for s in of(ev.StopRequested, events[:stored]) if s.work_id is None]
        if whole_turn and stops:
            first = stops[0].reason, stops[0].requester, stops[0].at
            require(
                (receipt.reason, receipt.requester, receipt.requested_at) == first, "first_stop"
            )
