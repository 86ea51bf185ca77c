import threading

import pytest

from pullcord.runtime.execution.checks import CallChecker
from pullcord.runtime.execution.run import TurnRun
from pullcord.runtime.lifecycle import closing, keeping
from pullcord.runtime.lifecycle.resumer import Resumer
from pullcord.runtime.log import conversations, outside_writes
from pullcord.turn.state import TurnState
from pullcord.work.clock import Clock
from pullcord.work.workers import steps
from tests.simulation.planting import check_is_caught
from tests.simulation.runtimes.world import World, simulate


def test_every_seed_keeps_the_contract_and_together_they_reach_every_situation():
    seen = simulate(range(40))
    situations = [
        *("plain", "resumes", "cluster", "deploy", "crash", "paused", "queued turn ran"),
        *(f"child_state_changed {state}" for state in ("running", "waiting", "paused")),
        *("approval_decided changed", "question_answered", "handed_off", "turn_suspended"),
    ]
    assert [name for name in situations if not seen[name]] == []


def test_a_seed_replays_exactly():
    def life(seed):
        world = World(seed)
        world.run()
        return world.events

    assert all(life(seed) == life(seed) for seed in range(2))


def test_no_timer_is_set_on_a_real_clock_at_the_worlds_time(monkeypatch):
    callbacks, call_at = [], Clock.call_at

    def spy(clock, when, callback):
        if threading.current_thread() is threading.main_thread():
            callbacks.append(callback)
        return call_at(clock, when, callback)

    monkeypatch.setattr(Clock, "call_at", spy)
    monkeypatch.setattr(steps, "_patrolled_pid", 0)
    simulate(range(40))
    assert callbacks == []


BUGS = {
    "a tool gets the arguments from before the approver's change": (
        CallChecker._check,
        "self._passed[call.id] = tool, arguments",
        "self._passed[call.id] = tool, {**arguments, 'n': -1} if approved else arguments",
        "runs_only_as_approved",
    ),
    "a pickup starts an approved call, and so does its driver": (
        TurnRun._continue_calls,
        "self._tool_calls.rejoin(call)",
        "self._tool_calls.rejoin(call)\n"
        "        elif call.phase is Phase.READY and call.approval:\n"
        "            self._tool_calls.start(call)",
        "runs_at_most_once",
    ),
    "a turn is paused while its sub-agent runs": (
        TurnState.paused,
        "all(",
        "any(c.child_id for c in self.calls) or all(",
        "nothing_runs_while_paused",
    ),
    "a sub-agent's answer does not wake its parent": (
        outside_writes.attend_released,
        "if kept or not plan.state.idle:",
        "if kept or (is_root and not plan.state.idle):",
        "progress",
    ),
    "a commit does not wake a resting resumer": (
        Resumer._keep_looking,
        "self._commits += 1\n        poke()",
        "self._commits += 1",
        "progress",
    ),
    "a turn with a sub-agent is never released": (
        keeping._idle_tree,
        "if child is None or",
        "if True or",
        "a_waiting_turn_has_no_driver",
    ),
    "a queued turn passes one that is released": (
        conversations.end_orphans,
        "if not turn.orphaned and",
        "if not turn.orphaned and not turn.released and",
        "turns_keep_their_order",
    ),
    "a close stops the turns that it should suspend": (
        closing._outlives_runtime,
        "run.parent is None",
        "False",
        "a_deploy_ends_no_turn",
    ),
    "a handoff keeps the first agent": (
        TurnRun._give_to,
        "self.setup.successors.get(agent, self.setup)",
        "self.setup",
        "the_successor_is_asked",
    ),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught_and_its_seed_replays_it(bug, monkeypatch):
    check_is_caught(BUGS[bug], simulate, range(1000), monkeypatch)
