"""Compares what was stored, and what people were told, with what really ran in a `World`.

Like `tests.simulation.checker`, it shares no logic with the runtime.
"""

import json
import math
import re
from collections import Counter, defaultdict

from pullcord.core import events as ev
from pullcord.core import ids
from pullcord.core.errors import JournalError, UsageError
from pullcord.core.messages import UserMessage
from pullcord.journal import Store
from pullcord.runtime.api.runtime import lifecycle_of
from tests.simulation.checker import NEVER_RAN, check_history, check_journal, of, require
from tests.simulation.runtimes.agents import GATED

REFUSALS = (JournalError, UsageError)
_CAUSED_BY_A_FAULT = re.compile("cannot be reached|disk is full|yet: TimeoutError|took this turn")


def is_within(id, outer):
    return id == outer or id.startswith((f"{outer}.", f"{outer}-"))


def note_statuses(world, keys):
    """After a commit, remember the status that any process would now read."""
    for key in sorted(keys):
        (summary,) = world.db.execute("SELECT summary FROM turns WHERE key = ?", (key,)).fetchone()
        id, status = world.logs[key][0].turn_id, json.loads(summary)["status"]
        world.statuses.append((id, status, world.now))


def check_rest(world):
    """When nothing can move, a turn that only waits for a person has no driver and no ticket."""
    if world.working or world.people.being_asked or _is_troubled(world):
        return
    rows = Store(world.db).active(None)
    for node in filter(lambda node: node.is_healthy, world.nodes):
        for _, id in lifecycle_of(node.runtime).turns.runs:
            tree = [row for row in rows if is_within(row.id, id)]
            started = tree and of(ev.TurnStarted, world.logs[tree[0].key])
            if "." not in id and started and all(_only_waits(row) for row in tree):
                require(False, "a_waiting_turn_has_no_driver", id)
    if world.tickets.held:
        require(any(not row.released for row in rows), "a_waiting_turn_holds_no_ticket")


def _is_troubled(world):
    return any(node.lapsed or node.lost_writes for node in world.all_nodes)


def _only_waits(row):
    resting = ("waiting", "paused")
    return row.status in resting and all(work.status in resting for work in row.summary.work)


def check(world):
    unexpected = [text for text in world.complaints if not _CAUSED_BY_A_FAULT.search(text)]
    require(not unexpected, "no_internal_error", unexpected[:1])
    for _, task in world.people.tasks:
        if task.done():
            task.result()
    logs = {events[0].turn_id: events for events in world.logs.values()}
    runs = defaultdict(list)
    for work in world.work:
        if work.arguments is None:
            check_history(work.messages)
        else:
            runs[work.id].append(work)
    _check_approvals(world, runs)
    for events in logs.values():
        check_journal(events)
    _check_outcomes(world, runs)
    _check_pauses(world)
    _check_receipts(world)
    _check_conversations(world, logs)
    _check_handoffs(world, logs)
    _check_handles(world, logs)


def _check_approvals(world, runs):
    requests = world.people.requests
    heard = Counter((r.id, r.kind == "answer") for r in requests if r.accepted)
    require(max(heard.values(), default=0) <= 1, "one_decision_each", heard)
    remembered = {e.call_id: e for e in of(ev.CallChecked, world.events) if e.allowed_by}
    names = {end.call_id: end.name for end in of(ev.CallEnded, world.events)}
    asked = {e.call_id: json.loads(e.arguments) for e in of(ev.ApprovalRequested, world.events)}
    for id, each in runs.items():
        require(each[0].idempotent or len(each) == 1, "runs_at_most_once", each)
        for work in each if each[0].name in GATED else ():
            yeses = [r for r in requests if r.accepted is not False and r.sent_at <= work.began]
            always = any(r.remember and names[r.id] == work.name for r in yeses)
            if id in remembered:
                require(always, "runs_only_as_approved", work)
            else:
                approved = [r.value for r in yeses if r.id == id and r.kind != "reject"]
                # An "always" also settles the requests that an `approve` function has yet to see.
                approved += [asked[id]] if always and id in asked else []
                require(work.arguments in approved, "runs_only_as_approved", work)
    ends = {end.call_id: end for end in of(ev.CallEnded, world.events)}
    for request in filter(lambda request: request.accepted, requests):
        end = ends[request.id]
        if request.kind == "answer":
            kept = (end.outcome, end.text) == ("completed", request.value)
            require(kept, "an_answer_is_kept", (request, end))
        for work in runs.get(request.id, ()):
            as_told = request.kind != "reject" and work.arguments == request.value
            require(as_told, "runs_only_as_approved", (request, work))


def _check_outcomes(world, runs):
    children = {e.turn_id for e in of(ev.TurnCreated, world.events)}
    child_of = {e.call_id: e.child_id for e in of(ev.CallChecked, world.events)}
    lost = set()
    for end in of(ev.CallEnded, world.events):
        id = end.call_id
        if end.outcome in NEVER_RAN:
            require(id not in runs and child_of.get(id) not in children, "outcomes_are_true", end)
        elif end.outcome == "unknown":
            lost.add(id)
        elif end.outcome != "abandoned":
            live = _running(world, id, _accounted_until(world, end))
            if end.outcome == "completed":
                # A sub-agent may answer after losing sight of a call. No receipt confirms that.
                live = [work for work in live if work.id not in lost]
            require(not live, "outcomes_are_true", end)
            if id in runs:
                seen = [(work.text, work.cut_short) for work in runs[id]]
                require((end.text, end.outcome != "completed") in seen, "outcomes_are_true", end)


def _accounted_until(world, end):
    """When a call's work is said to be over. A sub-agent that was not stopped may leave some."""
    background = ids.detached_id(end.call_id)
    listed = [e.at for e in of(ev.WorkDetached, world.events) if e.work_id == background]
    if end.outcome not in ("completed", "failed") or not listed or listed[0] > end.at:
        return end.at
    settled = [e for e in of(ev.WorkSettled, world.events) if e.work_id == background]
    return min((e.at for e in settled if _seen_to_end(e)), default=math.inf)


def _running(world, id, since, until=math.inf):
    """The work of a turn or a call, sub-agents included, that ran at some time in between.

    An owner that has been replaced stops when it notices. Until then it may hold a request, or a
    call that was safe to run again.
    """
    return [
        work
        for work in world.work
        if is_within(work.id, id) and work.began < until and work.ended > since
        if not (work.node.lapsed and (work.idempotent or work.arguments is None))
    ]


def _check_pauses(world):
    lost = {e.call_id: e.at for e in of(ev.CallEnded, world.events) if not _seen_to_end(e)}
    since = {}
    for id, status, at in world.statuses:
        if status == "paused":
            since.setdefault(id, at)
        elif (began := since.pop(id, None)) is not None:
            # Such a call is listed as still running, or as lost sight of.
            live = [w for w in _running(world, id, began, at) if lost.get(w.id, math.inf) > began]
            require(not live, "nothing_runs_while_paused", live)
            world.seen["paused"] += 1


def _seen_to_end(end):
    return end.outcome not in ("abandoned", "unknown")


def _check_receipts(world):
    for receipt, at in world.people.receipts:
        if receipt.confirmed:
            live = _running(world, receipt.id, at)
            require(not live, "confirmed_means_ended", (receipt, live))


def _check_conversations(world, logs):
    lines = defaultdict(list)
    for row in Store(world.db).latest(None, 1000):
        lines[row.conversation].append(logs[row.id])
    for line in lines.values():
        for index, events in enumerate(line):
            for started in of(ev.TurnStarted, events):
                ahead = [of(ev.TurnEnded, earlier)[0] for earlier in line[:index]]
                require(all(e.at <= started.at for e in ahead), "turns_keep_their_order", started)
                world.seen["queued turn ran"] += started.at > events[0].at and index > 0
    troubled = _is_troubled(world)
    asked_to = "supersede" in world.people.started.values()
    for id, events in logs.items():
        reason = of(ev.TurnEnded, events)[0].reason
        # A dispatched turn that `resume` takes is that runtime's own, and stops when it closes.
        is_own = world.setup == "plain" or (world.setup == "cluster" and id in world.people.resumed)
        # A clock that jumps can time a pickup out, and the next turn then takes the orphan's place.
        timed_out = f"Cannot resume {id} yet: TimeoutError" in world.complaints
        if not (is_own or troubled or timed_out or "." in id):
            lost = reason == "shutdown" or (reason == "superseded" and not asked_to)
            require(not lost, "a_deploy_ends_no_turn", id)
    for id, text in world.people.steered:
        if of(ev.TurnEnded, logs[id])[0].status == "completed":
            last = [work for work in world.work if work.id == id and not work.node.lapsed][-1:]
            said = [m.text for work in last for m in of(UserMessage, work.messages)]
            require(troubled or said.count(text) == 1, "inputs_arrive_once", text)


def _check_handoffs(world, logs):
    for work in world.work:
        if work.arguments is None and not work.node.lapsed:
            events = [event for event in logs[work.id] if event.at <= work.began]
            handed = any(
                end.name == "transfer_to_billing" and end.outcome == "completed"
                for end in of(ev.CallEnded, events)
            )
            agent = "billing" if handed else events[0].agent
            require(work.name == agent, "the_successor_is_asked", work)


def _check_handles(world, logs):
    for id, node, outcome in world.people.results:
        (ending,) = of(ev.TurnEnded, logs[id])
        if not isinstance(outcome, Exception):
            status, seqs = outcome
            require(status == ending.status, "a_handle_sees_the_end", (id, status))
            whole = seqs in (None, list(range(1, ending.seq + 1)))
            require(whole, "a_reader_gets_each_event_once", seqs)
        elif not (node.lost_writes or node.closing):
            # Nobody else has written to it since, so it was this runtime's all along.
            taken = len(world.all_nodes) > 1 or world.networked
            require(taken, "a_handle_sees_the_end", (id, outcome))
