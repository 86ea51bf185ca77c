"""Owners in real processes, killed, frozen and replaced."""

import asyncio
import contextlib
import signal
import sys
import time

import pytest

from pullcord import Agent, Busy, Conflict, NotFound, Runtime, Status, UsageError, tool
from pullcord.core import events as ev
from pullcord.runtime.api.runtime import lifecycle_of
from pullcord.runtime.log.outside_writes import append_fact
from pullcord.testing import Call, Hold, ScriptedModel
from pullcord.turn.fold import replay
from pullcord.turn.takeover import MAX_CRASHES
from tests.durability.crashes import crash_and_resume
from tests.durability.owners import Owners, let_go, lookup, make_agent, noted, notes
from tests.durability.support import (
    checked,
    first,
    in_postgres,
    locked,
    outcomes,
    said,
    soon,
    sql,
    until,
)
from tests.simulation.checker import check_journal, of

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="It forks and sends signals.")
HELD_CHARGE = Call("charge", {"name": "held", "hold": True})
HELD_LOOKUP = Call("lookup", {"name": "held", "hold": True})
QUICK_CHARGE = Call("charge", {"name": "quick"})
SHORT_LEASE_S = 1.0


@pytest.fixture(scope="module")
def owners():
    with Owners() as owners:
        yield owners


class Scene:
    """The turn `t` in another process, and this one's runtime on the same journal."""

    def __init__(self, owners, runtime, folder, stack):
        self.owners, self.runtime, self.folder, self.stack = owners, runtime, folder, stack

    def start(self, script, **options):
        self.model = self.stack.enter_context(ScriptedModel(script))
        self.agent = make_agent(self.model.base_url)
        return self.spawn(conversation="c", **options)

    def spawn(self, turn_id="t", **options):
        where = {"journal": self.runtime.journal, "folder": self.folder, "url": self.model.base_url}
        owner = self.owners.spawn(turn_id=turn_id, **where, **options)
        self.stack.callback(owner.send, signal.SIGKILL)
        return owner

    async def resume(self, agent=None):
        return await self.runtime.resume(agent or self.agent, "t", deps=self.folder)

    async def status(self):
        return (await self.runtime.turn("t")).status

    async def stored(self, kind, count=1, turn_id="t"):
        async def look():
            with contextlib.suppress(NotFound):
                return len(of(kind, await self.runtime.log(turn_id))) >= count

        await until(look)

    async def freeze(self, owner):
        """Stop it at a moment when it is not writing, as it would then hold the file's lock."""
        with locked(self.runtime.journal):
            owner.send(signal.SIGSTOP)
            await asyncio.sleep(0.02)


@pytest.fixture
def scene(owners, runtime, tmp_path):
    with contextlib.ExitStack() as stack:
        yield Scene(owners, runtime, tmp_path, stack)


async def test_sigkills_at_random_moments_lose_nothing_and_repeat_nothing(owners, tmp_path):
    seen = await crash_and_resume(owners, tmp_path, kills=20, seed=0)
    assert seen["kills"] == 20
    assert seen["resumes"] > 0


async def test_a_live_owner_is_not_displaced_and_finishes_its_turn(scene):
    owner = scene.start([HELD_CHARGE, "Done."])
    await noted(scene.folder, "charge")
    with pytest.raises(Conflict, match=f":{owner.pid}, which is alive"):
        await scene.resume()
    with pytest.raises(Busy):
        await scene.runtime.start(scene.agent, "Again", conversation="c")
    turn = await scene.runtime.turn("t")
    await turn.steer("Left")
    let_go(scene.folder)
    result = await checked(scene.runtime, turn)
    assert (outcomes(result), said(result.messages)) == (["completed"], ["t", "Left"])
    with pytest.raises(Conflict, match="already ended"):
        await scene.resume()


async def test_a_dead_owner_is_known_at_once_and_only_idempotent_calls_run_again(scene):
    owner = scene.start([[QUICK_CHARGE, HELD_CHARGE, HELD_LOOKUP], "Done."], lease=3600)
    await scene.stored(ev.CallEnded)
    await noted(scene.folder, "charge", 2)
    await noted(scene.folder, "lookup")
    await (await scene.runtime.turn("t")).steer("Before the crash")
    await owner.kill()
    assert await scene.status() is Status.ORPHANED
    await (await scene.runtime.turn("t")).steer("After it")

    let_go(scene.folder)
    result = await checked(scene.runtime, await scene.resume())
    assert (result.output, outcomes(result)) == ("Done.", ["completed", "unknown", "completed"])
    assert said(result.messages) == ["t", "Before the crash", "After it"]
    assert "outcome is unknown" in scene.model.requests[1].results[1].text
    charges, lookups = notes(scene.folder, "charge"), notes(scene.folder, "lookup")
    assert (len(charges), len(lookups), lookups[0]) == (2, 2, lookups[1])
    assert len({key for _, key in charges + lookups}) == 3


async def test_a_rerun_that_a_pause_put_off_needs_a_tool_that_is_still_idempotent(
    scene, monkeypatch
):
    owner = scene.start([HELD_LOOKUP, "Done."], gated=["lookup"])
    await scene.stored(ev.ApprovalRequested)
    await scene.runtime.approve("t.1")
    await noted(scene.folder, "lookup")
    await (await scene.runtime.turn("t")).pause(wait=False)
    await owner.kill()
    async with Runtime(resumes=[scene.agent], deps=lambda *_: scene.folder) as between:
        await scene.stored(ev.TurnResumed)
        await until(lambda: is_released(between, "t"))

    let_go(scene.folder)
    monkeypatch.setattr(lookup, "idempotent", False)
    result = await checked(scene.runtime, await scene.resume())
    assert (outcomes(result), len(notes(scene.folder, "lookup"))) == (["unknown"], 1)


async def is_released(runtime, turn_id):
    [row] = await lifecycle_of(runtime).turns.journal.read(lambda s: s.find(turn_id, "local"))
    return row.released


async def test_a_lost_request_is_asked_again_and_its_usage_is_unknown(scene):
    owner = scene.start([["Half", Hold()], "Whole."])
    await scene.model.holding(0)
    await owner.kill()
    result = await checked(scene.runtime, await scene.resume())
    assert (result.output, result.usage.requests, result.usage.basis) == ("Whole.", 2, "unknown")


async def test_resume_gives_the_tools_its_own_deps(scene):
    owner = scene.start([HELD_LOOKUP, "Done."])
    await noted(scene.folder, "lookup")
    await owner.kill()
    (elsewhere := scene.folder / "elsewhere").mkdir()
    let_go(elsewhere)
    await checked(scene.runtime, await scene.runtime.resume(scene.agent, "t", deps=elsewhere))
    assert notes(elsewhere, "lookup") == notes(scene.folder, "lookup")


async def test_one_of_two_resumes_wins_and_the_wrong_agent_or_principal_changes_nothing(
    scene, other
):
    owner = scene.start([HELD_LOOKUP, "Done."])
    await noted(scene.folder, "lookup")
    await owner.kill()
    with pytest.raises(UsageError, match="belongs to the agent 'agent'"):
        await scene.resume(Agent(scene.agent.model, name="another"))
    with pytest.raises(NotFound):
        await other.resume(scene.agent, "t", principal="stranger")
    both = scene.resume(), other.resume(scene.agent, "t", deps=scene.folder)
    answers = await asyncio.gather(*both, return_exceptions=True)
    assert sum(isinstance(answer, Conflict) for answer in answers) == 1
    assert len(of(ev.TurnResumed, await other.log("t"))) == 1


@pytest.mark.parametrize("call", [HELD_CHARGE, Call("block")], ids=["long tool", "blocked loop"])
async def test_the_lease_is_renewed_while_a_tool_outlasts_it(scene, journal_path, call):
    scene.start([call, "Done."], lease=SHORT_LEASE_S)
    await noted(scene.folder, call.name)
    [(first_until,)] = sql(journal_path, "SELECT lease_until FROM owners")

    async def outlasted():
        return time.time() > first_until and await scene.status() is Status.RUNNING

    await until(outlasted)
    with pytest.raises(Conflict, match="alive"):
        await scene.resume()
    let_go(scene.folder)
    assert await noted(scene.folder, "exit") == [["completed"]]


async def test_a_frozen_owner_is_replaced_and_then_cannot_write_and_stops_its_work(scene):
    owner = scene.start([HELD_CHARGE, "Done."], lease=SHORT_LEASE_S)
    await noted(scene.folder, "charge")
    await scene.freeze(owner)

    async def lapsed():
        return await scene.status() is Status.ORPHANED

    await until(lapsed)
    result = await checked(scene.runtime, await scene.resume())
    assert outcomes(result) == ["unknown"]
    log = await scene.runtime.log("t")
    owner.send(signal.SIGCONT)
    await owner.exited()
    # On PostgreSQL it sees that its lease is gone before it learns who has the turn.
    reason = "shutdown" if in_postgres(scene.runtime.journal) else "superseded"
    assert notes(scene.folder, "stopped") == [["held", reason]]
    assert notes(scene.folder, "exit") == [["OwnerReplaced"]]
    assert (await scene.runtime.log("t"), len(scene.model.requests)) == (log, 2)


@pytest.mark.parametrize(
    ("fate", "call"),
    [("killed", HELD_CHARGE), ("frozen for days", HELD_CHARGE), ("frozen", HELD_LOOKUP)],
)
async def test_an_undo_is_complete_only_if_the_last_owner_cannot_act_again(scene, fate, call):
    owner = scene.start([call, "Done."], lease=SHORT_LEASE_S)
    await noted(scene.folder, call.name)
    await (owner.kill() if fate == "killed" else scene.freeze(owner))

    async def lapsed():
        return await scene.status() is Status.ORPHANED

    await until(lapsed)
    if fate == "frozen for days":
        await let_days_pass(scene.runtime.journal)
    if call is HELD_LOOKUP:  # Its second run completes, while its first has yet to.
        let_go(scene.folder)
        assert outcomes(await checked(scene.runtime, await scene.resume())) == ["completed"]
    report = await scene.runtime.undo("t", agent=scene.agent, deps=scene.folder)
    assert notes(scene.folder, "refund") == [["held"]]
    (effect,) = report.effects
    if fate == "killed":
        assert (report.complete, effect.state) == (True, "undone")
    else:
        assert (report.complete, effect.state) == (False, "unknown")
        assert f":{owner.pid}" in effect.note


async def let_days_pass(journal):
    """Age every lease, and have a new runtime forget the owners that are no longer needed."""
    sql(journal, "INSERT INTO owners VALUES ('without turns', '', '', 0, '', 0)")
    sql(journal, "UPDATE owners SET lease_until = lease_until - 200000")

    async def forgotten():
        return not sql(journal, "SELECT 1 FROM owners WHERE id = 'without turns'")

    with ScriptedModel(["Hello."]) as scripted:
        async with Runtime(journal) as later:
            await Agent(scripted.model).run("Hi", runtime=later)
            await until(forgotten)


async def test_a_stop_stored_before_the_crash_still_holds(scene):
    owner = scene.start([HELD_LOOKUP])
    await noted(scene.folder, "lookup")
    await scene.runtime.cancel("t", reason="policy", after_step=True, timeout=0)
    await owner.kill()
    result = await checked(scene.runtime, await scene.resume())
    assert (result.status, result.receipt.reason) == ("cancelled", "policy")
    assert (outcomes(result), result.receipt.confirmed) == (["unknown"], False)
    assert len(notes(scene.folder, "lookup")) == 1


@pytest.mark.parametrize("decided", ["while orphaned", "after the resume"])
async def test_an_approval_survives_a_restart(scene, decided):
    owner = scene.start([Call("deploy", {"name": "site"}), "Done."])
    await scene.stored(ev.ApprovalRequested)
    await owner.kill()
    (approval,) = await scene.runtime.approvals()
    if decided == "while orphaned":
        await scene.runtime.approve(approval.id)
    turn = await scene.resume()
    if decided == "after the resume":
        assert (await scene.runtime.approvals(), turn.status) == ([approval], "waiting")
        await scene.runtime.approve(approval.id)
    assert outcomes(await checked(scene.runtime, turn)) == ["completed"]
    assert len(notes(scene.folder, "deploy")) == 1


async def test_an_approval_does_not_pass_to_a_tool_that_has_changed(scene):
    ran = []

    @tool(approval=True)
    async def deploy(name: str, everywhere: bool = True) -> str:
        ran.append(name)

    owner = scene.start([Call("deploy", {"name": "site"}), "Done."])
    await scene.stored(ev.ApprovalRequested)
    await owner.kill()
    await scene.runtime.approve("t.1")
    turn = await scene.resume(make_agent(scene.model.base_url, deploy))
    result = await checked(scene.runtime, turn)
    assert (outcomes(result), ran) == (["not_started"], [])
    assert "replaced after it was approved" in result.calls[0].text


async def crash_in_a_child(scene, *later_steps):
    script = [Call("helper", {"prompt": "Work"}), QUICK_CHARGE, HELD_CHARGE, *later_steps]
    owner = scene.start(script)
    await noted(scene.folder, "charge", 2)
    await owner.kill()


async def test_a_sub_agent_goes_on_where_it_was(scene):
    await crash_in_a_child(scene, "Child done.", "Done.")
    with pytest.raises(UsageError, match="resume t"):
        await scene.runtime.resume(scene.agent, "t.1.sub")
    result = await checked(scene.runtime, await scene.resume())
    child = await checked(scene.runtime, await scene.runtime.turn("t.1.sub"))
    assert (result.calls[0].text, outcomes(child)) == ("Child done.", ["completed", "unknown"])
    assert len(notes(scene.folder, "charge")) == 2


async def test_cancelling_an_orphan_ends_its_tree_and_claims_nothing_unseen(scene):
    await crash_in_a_child(scene)
    receipt = await scene.runtime.cancel("t")
    assert (receipt.status, receipt.confirmed) == ("cancelled", False)
    (call,) = receipt.work
    assert call.outcome == "unknown"
    assert [work.outcome for work in call.children[0].children] == ["completed", "unknown"]
    for id in ("t", "t.1.sub"):
        check_journal(await scene.runtime.log(id))
    assert await scene.runtime.work() == []


async def test_a_resumed_turn_that_is_stopped_leaves_no_orphaned_child(scene):
    owner = scene.start([Call("helper", {"prompt": "Work"}), HELD_CHARGE])
    await noted(scene.folder, "charge")
    await scene.runtime.cancel("t", after_step=True, timeout=0)
    await owner.kill()
    result = await checked(scene.runtime, await scene.resume())
    assert not result.receipt.confirmed
    await scene.stored(ev.TurnEnded, turn_id="t.1.sub")
    assert await scene.runtime.work() == []


@pytest.mark.parametrize("why", ["its call was stopped", "its tool is gone"])
async def test_a_sub_agent_that_is_not_resumed_ends_while_its_parent_goes_on(scene, why):
    await crash_in_a_child(scene, Hold())
    agent = Agent(scene.model.model, name=scene.agent.name)
    if why == "its call was stopped":
        stop = ev.StopRequested(reason="user", requester="local", work_id="t.1")
        journal, agent = lifecycle_of(scene.runtime).turns.journal, scene.agent
        [row] = await journal.read(lambda store: store.find("t", "local"))
        state = replay(await scene.runtime.log("t"))
        await journal.write(lambda store: append_fact(store, row.key, state, lambda _: stop))
    turn = await scene.resume(agent)
    await scene.stored(ev.TurnEnded, turn_id="t.1.sub")
    assert not turn.status.ended
    await turn.cancel()


async def test_a_sub_agent_that_a_crash_left_below_an_ended_turn_is_ended(scene, monkeypatch):
    await crash_in_a_child(scene)
    with monkeypatch.context() as crashing:
        crashing.setattr("pullcord.runtime.log.outside_writes.end_children", lambda *_: None)
        await scene.runtime.cancel("t")
    assert (await scene.runtime.turn("t.1.sub")).status == "orphaned"
    async with Runtime(scene.runtime.journal, resumes=[scene.agent]):
        await scene.stored(ev.TurnEnded, turn_id="t.1.sub")


async def test_a_cancel_that_is_waiting_when_the_owner_dies_ends_the_turn(scene):
    owner = scene.start([Call("block")])
    await noted(scene.folder, "block")
    cancelling = asyncio.create_task(scene.runtime.cancel("t", timeout=60))
    await scene.stored(ev.StopRequested)
    await owner.kill()
    receipt = await soon(cancelling)
    assert (receipt.status, receipt.confirmed) == ("cancelled", False)


@pytest.mark.parametrize("queued_before_the_crash", [False, True])
async def test_a_new_turn_on_an_orphans_conversation_just_works(scene, queued_before_the_crash):
    owner = scene.start([HELD_CHARGE, "Fresh."])
    await noted(scene.folder, "charge")
    if not queued_before_the_crash:
        await owner.kill()
    if_busy = "queue" if queued_before_the_crash else "refuse"
    turn = await scene.runtime.start(scene.agent, "Again", conversation="c", if_busy=if_busy)
    await owner.kill()
    assert (await checked(scene.runtime, turn)).output == "Fresh."
    assert "outcome is unknown" in scene.model.requests[1].results[0].text
    assert (await first(await scene.runtime.turn("t"), ev.TurnEnded)).reason == "superseded"


async def test_a_queued_orphan_can_be_resumed(scene):
    ahead = scene.start([HELD_CHARGE, "One.", "Two."], turn_id="ahead")
    await noted(scene.folder, "charge")
    owner = scene.spawn(conversation="c", if_busy="queue")
    await scene.stored(ev.TurnCreated)
    await owner.kill()
    turn = await scene.resume()
    assert turn.status == "queued"
    let_go(scene.folder)
    assert said((await checked(scene.runtime, turn)).messages) == ["ahead", "t"]
    await ahead.exited()


async def test_a_turn_that_keeps_crashing_is_given_up(scene):
    await scene.start([Call("die")]).exited()
    for _ in range(MAX_CRASHES):
        assert await scene.status() is Status.ORPHANED
        await scene.spawn(resume=True).exited()
    await scene.spawn(resume=True).exited()
    result = await checked(scene.runtime, await scene.runtime.turn("t"))
    assert (result.status, result.error.kind) == ("failed", "crashed")
    assert (outcomes(result), len(notes(scene.folder, "die"))) == (["unknown"], MAX_CRASHES + 1)


async def test_an_owner_renews_its_lease_as_the_machine_wakes(other, scripted, gate, monkeypatch):
    async def alive():
        return (await other.turn(turn.id)).status == "running"

    async with Runtime(lease=600) as runtime:
        turn = await runtime.start(scripted([Call("wait")])[0], "Go")
        await soon(gate.entered)
        monkeypatch.setattr(time, "time", lambda now=time.time: now() + 3600)
        await until(alive)
