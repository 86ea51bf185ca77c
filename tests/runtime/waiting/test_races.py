"""Waiting turns, met by a lease that runs out, a deploy, a loop's end, or another writer."""

import asyncio
import contextvars
import subprocess
import sys
import textwrap

import pytest

from pullcord import Busy, JournalError, NotFound, Runtime, ToolContext, tool
from pullcord.core import events as ev
from pullcord.core.outcomes import StopReason
from pullcord.runtime.api.runtime import lifecycle_of
from pullcord.runtime.lifecycle import resumer
from pullcord.runtime.log import outside_writes, releasing, view
from pullcord.testing import Call, Hold
from tests.runtime.support import eventually, outcomes
from tests.runtime.waiting.support import REFUND, SEAT, driven, of, released, soon

HELP = Call("helper", {"prompt": "Refund it."})


def journal_of(runtime):
    return lifecycle_of(runtime).services.journal


@pytest.fixture
def tree(script, shop):
    helper = shop.agent(script(REFUND, "Refunded."), name="helper")
    return shop.agent(script(HELP, "Done."), helper)


async def test_its_own_lapsed_lease_does_not_make_a_kept_turn_look_orphaned(script, shop):
    async with Runtime(lease=3600) as runtime:
        turn = await runtime.start(shop.agent(script(REFUND, "Done.")), "go")
        await released(runtime, turn)
        journal = journal_of(runtime)
        await journal.write(lambda s: s.leases.renew(journal.owner, -1))  # The machine has slept.
        reader = turn.events(after=len(await runtime.log(turn.id)))
        await turn.steer("Hurry.")
        assert isinstance(await anext(reader), ev.InputQueued)
        await turn.steer("Please.")
        assert isinstance(await anext(reader), ev.InputQueued)
        await runtime.approve(f"{turn.id}.1")
        assert [event async for event in reader][-1].status == "completed"


async def test_a_tree_is_not_stranded_if_a_sub_agent_was_ended_just_before_its_release(
    runtime, tree, shop, monkeypatch
):
    def release(store, idle, **options):
        # What a stop from elsewhere does to it while the owner's lease has run out.
        stop = ev.StopRequested(reason=StopReason.USER, requester="local")
        outside_writes.end_orphan(store, store.turn(idle[1].row.key), stop)
        real(store, idle, **options)

    real = releasing.release
    monkeypatch.setattr(releasing, "release", release)
    result = await soon((await runtime.start(tree, "go")).result())
    assert (result.output, outcomes(result.calls)) == ("Done.", [("helper", "cancelled")])
    assert shop.refunds == []


async def test_a_loop_that_ends_without_a_close_stops_its_waiting_turns(other, script, shop):
    async def main():
        runtime = Runtime()
        turn = await runtime.start(shop.agent(script(REFUND)), "go")
        await released(runtime, turn)
        await lifecycle_of(runtime).services.models.close()
        return turn.id, journal_of(runtime)

    id, journal = await asyncio.to_thread(asyncio.run, main())
    await asyncio.wrap_future(journal.close())
    (ending,) = of(ev.TurnEnded, await other.log(id))
    assert (ending.status, ending.reason, await other.approvals()) == ("cancelled", "shutdown", [])


@pytest.mark.parametrize("later", ["already queued", "queued", "refused"])
async def test_a_later_turn_does_not_end_one_that_a_deploy_has_just_suspended(
    script, shop, monkeypatch, later
):
    monkeypatch.setattr(resumer, "ORPHANS_EVERY_S", 3600)
    model, resumed = script(["Hal", Hold()], Call("slow")), shop.entered
    agent = shop.agent(model)
    async with Runtime(resumes=[agent]) as new:
        async with Runtime(resumes=[agent]) as old:
            one = await old.start(agent, "one", conversation="c")
            await model.holding()
            if later == "already queued":
                await new.start(agent, "two", conversation="c", if_busy="queue")
        if later == "queued":
            await new.start(agent, "two", conversation="c", if_busy="queue")
        elif later == "refused":
            with pytest.raises(Busy):
                await new.start(agent, "two", conversation="c")
        await soon(resumed.wait())
        assert one.id in driven(new)
        assert not of(ev.StopRequested, await new.log(one.id))


async def test_a_write_to_a_sub_agent_locks_its_top_level_turn_first(runtime, other, tree, shop):
    """In the other order, PostgreSQL would find it deadlocked with a stop, but only after 1 s."""
    turn = await runtime.start(tree, "go")
    await released(runtime, turn)
    (approval,) = await other.approvals()
    locked = []
    journal = journal_of(other)
    post = journal.post

    def watch(action, receiver):
        def watched(store):
            lock_turns = store.lock_turns
            store.lock_turns = lambda *query: (locked.append(query[2][0]), lock_turns(*query))
            try:
                return action(store)
            finally:
                del store.lock_turns

        post(watched, receiver)

    journal.post = watch
    await other.approve(approval.id)
    assert locked[0] == turn.id
    assert (await soon(turn.result())).output == "Done."


@pytest.mark.parametrize("resumes", [False, True])
async def test_waiting_for_a_released_turn_does_not_poll(script, shop, monkeypatch, resumes):
    monkeypatch.setattr(view, "_IDLE_CHECK_S", 0)
    agent = shop.agent(script(REFUND, "Done."))
    async with Runtime(resumes=[agent] * resumes) as runtime:
        turn = await runtime.start(agent, "go")
        await released(runtime, turn)
        looks, look = [], view._look
        monkeypatch.setattr(view, "_look", lambda *given: looks.append(1) or look(*given))
        waiting = asyncio.create_task(turn.result())
        for _ in range(50):
            await runtime.approvals()  # Time for as many polls.
        assert len(looks) <= 3
        await runtime.approve(f"{turn.id}.1")
        assert (await soon(waiting)).output == "Done."


async def test_an_answer_from_elsewhere_and_an_expiry_need_no_poll(
    other, script, shop, monkeypatch
):
    monkeypatch.setattr(resumer, "POLL_S", 3600)
    async with Runtime() as patient, Runtime(approval_timeout=0.3) as hasty:
        answered = await patient.start(shop.agent(script(REFUND, "Done.")), "go")
        await released(patient, answered)
        await other.approve(f"{answered.id}.1")
        assert outcomes((await soon(answered.result())).calls) == [("refund", "completed")]
        expiring = await hasty.start(shop.agent(script(REFUND, "Done.")), "go")
        assert outcomes((await soon(expiring.result())).calls) == [("refund", "rejected")]


async def test_kept_turns_do_not_mix_up_deps_or_contexts_that_are_only_equal(runtime, script, shop):
    variable, seen = contextvars.ContextVar("request"), []

    @tool(approval=True)
    async def look(ctx: ToolContext) -> str:
        seen.append((ctx.deps, variable.get()))
        return "seen"

    agent = shop.agent(script(lambda request: "Done." if request.results else Call("look")), look)
    given, turns = [([], []), ([], [])], []
    for deps, value in given:
        variable.set(value)
        turns.append(await runtime.start(agent, "go", deps=deps))
        await released(runtime, turns[-1])
    for turn in turns:
        await runtime.approve(f"{turn.id}.1")
        await soon(turn.result())
    assert [id(each) for pair in seen for each in pair] == [id(e) for pair in given for e in pair]


def test_a_first_answer_in_plain_text_does_not_wait_for_the_validators_import():
    code = """
        import sys
        from pullcord.tools.answers import check_fit
        check_fit("It", '"a"', '{"type": "string"}')
        check_fit("It", '"a"', '{"type": "string", "enum": ["a"]}')
        assert "jsonschema" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(code)], check=True)


async def test_a_stop_from_outside_withdraws_requests_before_the_owner_writes(
    runtime, other, script, shop
):
    turn = await runtime.start(shop.agent(script([REFUND, SEAT, Call("slow")])), "go")
    await soon(shop.entered.wait())
    await eventually(other.approvals)
    await eventually(other.questions)

    def stop_and_list(store):  # One transaction, so that the owner cannot write in between.
        (row,) = store.find(turn.id, turn.principal)
        stop = ev.StopRequested(reason=StopReason.USER, requester="local")
        outside_writes.request_stop(store, row, stop)
        return store.turn(row.key).summary

    listed = await journal_of(other).write(stop_and_list)
    assert (listed.status, listed.approvals, listed.questions) == ("stopping", (), ())
    assert (await soon(turn.result())).status == "cancelled"


async def test_a_close_ends_the_wait_for_a_turn_that_outlives_it(script, shop, monkeypatch):
    monkeypatch.setattr(view, "_IDLE_CHECK_S", 3600)  # As for a turn that has been seen asleep.
    agent = shop.agent(script(REFUND))
    async with Runtime(resumes=[agent]) as runtime:
        turn = await runtime.start(agent, "go")
        await released(runtime, turn)
        waiting = asyncio.create_task(turn.result())

        async def is_followed():
            return lifecycle_of(runtime).turns._followers

        await eventually(is_followed)
    with pytest.raises(JournalError, match="is closed"):
        await soon(waiting)


async def test_a_cancel_after_the_close_does_not_call_a_suspended_turn_ended(script, shop):
    agent = shop.agent(script(Call("slow")))
    async with Runtime(resumes=[agent]) as runtime:
        turn = await runtime.start(agent, "go")
        await soon(shop.entered.wait())
    with pytest.raises(JournalError, match="is closed"):
        await turn.cancel()


async def test_deps_that_cannot_be_found_are_reported_and_not_asked_for_in_a_loop(
    other, script, shop, caplog
):
    agent, asked = shop.agent(script(REFUND)), []

    def deps(principal):
        asked.append(principal)
        if len(asked) > 1:
            raise NotFound("The account has gone.")

    async def is_logged():
        return "The account has gone." in caplog.text or len(asked) > 10

    async with Runtime(resumes=[agent], deps=deps) as runtime:
        turn = await runtime.start(agent, "go")
        await released(runtime, turn)
        await runtime.approve(f"{turn.id}.1")
        await eventually(is_logged)
        assert len(asked) <= 10


async def test_all_who_wait_for_a_failed_opening_hear_its_cause(tmp_path):
    (path := tmp_path / "other.db").write_text("This is no database, though it is long enough.")
    runtime = Runtime(path)

    async def use():
        try:
            await runtime.work()
        finally:
            await runtime.close()

    errors = await asyncio.gather(use(), use(), return_exceptions=True)
    assert ["not a journal" in str(error) for error in errors] == [True, True]
