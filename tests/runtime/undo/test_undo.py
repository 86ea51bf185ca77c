"""Tools' own undos: their order, their journal, and what the report and the model are told."""

import asyncio
import subprocess
import sys
import threading

import pytest
from msgspec.structs import replace

from pullcord import (
    Agent,
    Busy,
    Hooks,
    JournalError,
    NotFound,
    ProviderTool,
    Runtime,
    ToolContext,
    UsageError,
    events,
    handoff,
    sync,
    tool,
    tools_for,
)
from pullcord.runtime.control.turn import handle_of
from pullcord.runtime.single import Caller
from pullcord.runtime.undo import plan
from pullcord.testing import Call, Drop, Hold, HttpError, Search
from tests.durability.support import Gate, refusing, soon
from tests.runtime.support import eventually
from tests.simulation.checker import check_history


def booking(undo, **options):
    def book(flight: str, seats: int = 1) -> str:
        if flight == "full":
            raise ValueError("No seats.")
        return f"ticket for {flight}"

    return tool(book, undo=undo, **options)


def books(*flights):
    return [Call("book", {"flight": flight}) for flight in flights]


def listed(report):
    return [(effect.name, effect.state) for effect in report.effects]


@tool(read_only=True)
def search() -> str:
    return "found"


def email() -> str:
    return "sent"


async def test_undos_run_last_first_through_sub_agents_and_only_once(runtime, script):
    undone = []
    book = booking(undone.append)
    clerk = Agent(script(*books("B", "C"), "Booked.").model, name="clerk", tools=[book])
    steps = [*books("A"), Call("search"), Call("clerk", {"prompt": "Go"}), *books("full")]
    scripted = script(*steps, Call("book", {}), "Done.", "I see.")
    agent = Agent(scripted.model, tools=[book, search, clerk])
    result = await agent.run("Book a trip", runtime=runtime, conversation="c", deps="db")

    report = await runtime.undo(result.id)
    assert report.complete and listed(report) == [("book", "undone")] * 4
    assert [call.arguments["flight"] for call in undone] == ["full", "C", "B", "A"]
    assert (undone[0].outcome, undone[0].text) == ("failed", "ValueError: No seats.")
    assert (undone[3].arguments, undone[3].text) == ({"flight": "A", "seats": 1}, "ticket for A")
    assert {call.deps for call in undone} == {"db"}
    assert await runtime.undo(result.id) == report and len(undone) == 4

    later = await agent.run("And now?", runtime=runtime, conversation="c")
    check_history(later.messages)
    answer, note, prompt, _ = (message.text for message in later.messages[-4:])
    assert (answer, prompt) == ("Done.", "And now?")
    assert "undid" in note and "Book a trip" in note and "All of them are gone" in note


async def test_what_remains_is_named_and_only_that_is_tried_again(runtime, script):
    tried = []

    async def cancel(call):
        tried.append(call.arguments["flight"])
        if tried == ["B"]:
            raise OSError("The airline is down.")

    model = script(*books("A"), Call("email"), *books("B"), "Done.").model
    result = await Agent(model, tools=[booking(cancel), email]).run("Go", runtime=runtime)
    report = await runtime.undo(result.id)
    assert listed(report) == [("book", "failed"), ("email", "irreversible"), ("book", "undone")]
    assert "The airline is down" in report.effects[0].note and not report.complete
    report = await runtime.undo(result.id)
    assert tried == ["B", "A", "B"]
    assert listed(report)[0] == ("book", "undone") and not report.complete


async def test_a_stop_can_undo_and_offers_the_call_that_it_cut_short(runtime, script):
    undone, keys, entered = [], [], asyncio.Event()

    @tool(undo=lambda call: undone.append((call.outcome, call.idempotency_key)))
    async def pay(ctx: ToolContext) -> None:
        keys.append(ctx.idempotency_key)
        entered.set()
        await asyncio.Event().wait()

    turn = await runtime.start(Agent(script(Call("pay")).model, tools=[pay]), "Go")
    await soon(entered)
    with pytest.raises(Busy, match="has not ended"):
        await runtime.undo(turn.id)
    with pytest.raises(UsageError, match="whole turn"):
        await runtime.cancel(f"{turn.id}.1", undo=True)
    receipt = await turn.cancel(undo=True)
    assert receipt.confirmed and receipt.undo.complete
    assert undone == [("cancelled", keys[0])]


async def test_nothing_is_undone_while_a_survivor_runs(runtime, script, blocker):
    undone = []
    tools = [booking(undone.append), blocker.tool(undo=undone.append)]
    turn = await runtime.start(Agent(script(*books("A"), Call("stuck")).model, tools=tools), "Go")
    await blocker.entered()
    report = (await turn.cancel(undo=True)).undo
    assert listed(report) == [("stuck", "unknown"), ("book", "failed")]
    assert "still running" in report.effects[1].note
    assert not report.complete and undone == []

    async def ended():
        return not await runtime.work()

    blocker.release()
    await eventually(ended)
    assert (await runtime.undo(turn.id)).complete
    assert [call.text for call in undone] == ["late value", "ticket for A"]


async def test_a_call_that_outlasts_its_failed_driver_is_not_called_undone(
    runtime, script, blocker, monkeypatch
):
    agent = Agent(script(Call("stuck")).model, tools=[blocker.tool(undo=lambda call: None)])
    turn = await runtime.start(agent, "Go")
    await blocker.entered()
    monkeypatch.setattr(handle_of(turn).run.driver, "_checked", lambda plan: 1 / 0)
    await turn.steer("Wake the driver")

    async def orphaned():
        return [work for work in await runtime.work() if work.status == "orphaned"]

    await eventually(orphaned)
    report = await runtime.undo(turn.id)
    assert (report.complete, listed(report)) == (False, [("stuck", "unknown")])


async def test_a_turn_that_still_has_a_thread_running_is_not_undone(runtime, script, blocker):
    @tool(undo=lambda call: pytest.fail("It ran."))
    def browse() -> None:
        threading.Thread(target=lambda: blocker.block()).start()

    result = await Agent(script(Call("browse"), "Ok.").model, tools=[browse]).run(
        "Go", runtime=runtime
    )
    (effect,) = (await runtime.undo(result.id)).effects
    assert (effect.state, effect.note) == ("unknown", f"{result.id}.1-left is still running.")


@pytest.mark.parametrize("how", ["by its id", "by cancelling the task"])
async def test_an_undo_is_listed_holds_its_conversation_and_can_be_stopped(
    runtime, other, script, how
):
    gate, tried = Gate(), []

    async def cancel(call):
        tried.append(call.arguments["flight"])
        await gate.tool()

    agent = Agent(script(*books("A", "B"), "Done.").model, tools=[booking(cancel)])
    result = await agent.run("Go", runtime=runtime, conversation="c")
    undoing = asyncio.create_task(runtime.undo(result.id))
    await soon(gate.entered)
    with pytest.raises(Busy):
        await runtime.start(agent, "Again", conversation="c")
    if how == "by its id":
        assert (await other.cancel((await other.work())[0].id)).confirmed
        assert listed(await undoing) == [("book", "unknown"), ("book", "failed")]
    else:
        undoing.cancel()
        await asyncio.wait([undoing])
    assert gate.left.is_set() and tried == ["B"] and await other.work() == []
    gate.opened.set()
    assert (await runtime.undo(result.id)).complete
    assert tried == ["B", "B", "A"]


async def test_an_undo_that_outlasts_its_stop_holds_the_rest_back(runtime, script, blocker):
    tried = []

    def cancel(call):
        tried.append(call.arguments["flight"])
        if len(tried) == 1:
            blocker.block()

    book = booking(cancel, stop="finish", grace=0)
    result = await Agent(script(*books("A", "B"), "Done.").model, tools=[book]).run(
        "Go", runtime=runtime
    )
    undoing = asyncio.create_task(runtime.undo(result.id))
    await blocker.entered()
    assert not (await runtime.cancel((await runtime.work())[0].id)).confirmed
    assert listed(await undoing) == [("book", "unknown"), ("book", "failed")]
    assert not (await runtime.undo(result.id)).complete and tried == ["B"]

    async def ended():
        return not await runtime.work()

    blocker.release()
    await eventually(ended)
    assert (await runtime.undo(result.id)).complete and tried == ["B", "A"]


async def test_two_undos_at_once_run_each_step_once(runtime, other, script):
    undone = []
    agent = Agent(script(*books("A", "B"), "Done.").model, tools=[booking(undone.append)])
    result = await agent.run("Go", runtime=runtime)
    reports = await asyncio.gather(runtime.undo(result.id), other.undo(result.id, agent=agent))
    assert all(report.complete for report in reports) and len(undone) == 2


async def test_another_runtime_needs_the_agent_and_the_right_principal(runtime, script):
    undone = []
    clerk = Agent(script(*books("A"), "Ok.").model, name="clerk", tools=[booking(undone.append)])
    agent = Agent(script(Call("clerk", {"prompt": "Go"}), "Done.").model, tools=[clerk])
    id = (await agent.run("Go", runtime=runtime, principal="alice")).id
    async with Runtime(require_approval=["*"]) as other:
        with pytest.raises(NotFound):
            await other.undo(id, agent=agent)
        (effect,) = (await other.undo(id, principal="alice")).effects
        assert effect.state == "failed" and "agent=" in effect.note
        assert (await other.undo(id, agent=agent, deps=7, principal="alice")).complete
    assert [call.deps for call in undone] == [7]


async def test_undo_follows_handoffs_changed_arguments_and_external_calls(runtime, other, script):
    undone = []
    book = booking(lambda call: undone.append(call.arguments["flight"]), approval=True)

    @tool(external=True, undo=lambda call: undone.append(call.outcome))
    def pick_seat() -> str: ...

    desk = Agent(script(*books("A"), Call("pick_seat")).model, name="desk", tools=[book, pick_seat])
    decoy = booking(lambda call: pytest.fail("It is another agent's."))
    front = Agent(script(Call("transfer_to_desk")).model, tools=[decoy, handoff(desk)])
    turn = await runtime.start(front, "Go")
    (request,) = await eventually(runtime.approvals)
    await runtime.approve(request.id, arguments={"flight": "B"})
    await eventually(runtime.questions)
    with pytest.raises(Busy):
        await other.undo(turn.id, agent=front)
    await turn.cancel()
    assert (await other.undo(turn.id, agent=front)).complete
    assert undone == ["cancelled", "B"]


async def test_a_call_made_for_another_framework_can_be_undone(runtime):
    undone = []
    call = Caller("framework", runtime=runtime).start(booking(undone.append), {"flight": "A"})
    await call.wait()
    assert (await runtime.undo(call.turn_id)).complete and len(undone) == 1


async def test_a_providers_own_tool_remains_unless_it_is_harmless(runtime, script, monkeypatch):
    model = script([Search("flights"), "Found."], provider="anthropic").model
    result = await Agent(model, tools=[ProviderTool("web_search")]).run("Go", runtime=runtime)
    assert (await runtime.undo(result.id)).complete
    monkeypatch.setattr(plan, "_HARMLESS_AT_PROVIDERS", ())
    assert listed(await runtime.undo(result.id)) == [("web_search", "irreversible")]


@pytest.mark.parametrize(
    ("tool_name", "first_try", "remains"),
    [
        ("mcp", [Hold()], True),
        ("mcp", ["Let me", Drop()], True),
        ("mcp", HttpError(429, retry_after=0), False),
        ("web_search", [Hold()], False),
    ],
)
async def test_a_reply_that_was_lost_may_have_run_the_providers_tools(
    runtime, script, tool_name, first_try, remains
):
    scripted = script(first_try, "Done.", provider="anthropic")
    provided = ProviderTool(tool_name, {"anthropic": {"name": tool_name}})
    turn = await runtime.start(Agent(scripted.model, tools=[provided]), "Go")
    if first_try == [Hold()]:
        await scripted.holding()
        await turn.cancel()
    await soon(turn.result())
    report = await runtime.undo(turn.id)
    assert (report.complete, listed(report)) == (not remains, [("mcp", "unknown")] * remains)


REMOTE = ProviderTool("mcp", {"anthropic": {"name": "mcp"}})


async def test_a_providers_tool_counts_if_a_hook_added_it(runtime, script):
    scripted = script([Hold()], provider="anthropic")
    hooks = Hooks(before_model=lambda request, _: replace(request, provider_tools=(REMOTE,)))
    turn = await runtime.start(Agent(scripted.model, hooks=[hooks]), "Go")
    await scripted.holding()
    assert listed((await turn.cancel(undo=True)).undo) == [("mcp", "unknown")]


async def test_a_providers_tool_counts_if_it_was_chosen_after_a_restart(script, journal_path):
    scripted = script([Hold()], [Hold()], provider="anthropic")
    agent = Agent(scripted.model, tools=[tools_for(lambda deps: [REMOTE] if deps else [])])
    async with Runtime(journal_path, resumes=[agent]) as runtime:
        turn = await runtime.start(agent, "Go")
        await scripted.holding(0)
    async with Runtime(journal_path) as runtime:
        turn = await runtime.resume(agent, turn.id, deps="administrator")
        await scripted.holding(1)
        assert listed((await turn.cancel(undo=True)).undo) == [("mcp", "unknown")]


async def test_a_providers_call_remains_if_a_hook_took_it_out_of_the_reply(
    runtime, script, monkeypatch
):
    monkeypatch.setattr(plan, "_HARMLESS_AT_PROVIDERS", ())
    model = script([Search("flights"), "Found."], provider="anthropic").model
    hooks = Hooks(after_model=lambda reply, _: replace(reply, parts=reply.parts[-1:]))
    agent = Agent(model, tools=[ProviderTool("web_search")], hooks=[hooks])
    result = await agent.run("Go", runtime=runtime)
    assert listed(await runtime.undo(result.id)) == [("web_search", "irreversible")]


async def test_no_undo_runs_unless_its_intent_is_stored(runtime, script, journal_path):
    undone = []
    agent = Agent(script(*books("A"), "Done.").model, tools=[booking(undone.append)])
    result = await agent.run("Go", runtime=runtime)
    with (
        refusing(journal_path, events.UndoStarted.tag),
        pytest.raises(JournalError, match="no room"),
    ):
        await runtime.undo(result.id)
    assert undone == []


async def test_a_stop_keeps_its_receipt_if_the_undo_cannot_begin(runtime, script):
    scripted = script(*books("A"), Hold(), Hold())
    agent = Agent(scripted.model, tools=[booking(print)])
    turn = await runtime.start(agent, "Go", conversation="c")
    await scripted.holding(1)
    await runtime.start(agent, "Next", conversation="c", if_busy="queue")
    receipt = await turn.cancel(undo=True)
    assert receipt.confirmed and listed(receipt.undo) == [("book", "failed")]


DIES_IN_AN_UNDO = """
import os
from pullcord import Agent, sync
from pullcord.testing import ScriptedModel
from tests.runtime.undo.test_undo import booking, books

def cancel(call):
    if call.arguments["flight"] == "B":
        os.kill(os.getpid(), 9)

with ScriptedModel([*books("A", "B", "C"), "Done."]) as scripted, sync.Runtime() as runtime:
    agent = Agent(scripted.model, tools=[booking(cancel)])
    runtime.start(agent, "Go", turn_id="t", conversation="c").result()
    runtime.undo("t")
"""


@pytest.mark.parametrize("idempotent", [False, True])
def test_an_undo_survives_a_crash_and_repeats_nothing_unasked(script, idempotent):
    assert subprocess.run([sys.executable, "-c", DIES_IN_AN_UNDO]).returncode == -9
    undone, scripted = [], script("I see.")
    book = booking(lambda call: undone.append(call.arguments["flight"]), idempotent=idempotent)
    agent = Agent(scripted.model, tools=[book])
    with sync.Runtime() as runtime:
        told = runtime.start(agent, "And?", conversation="c").result().messages[-3].text
        assert "cut short" in told
        report = runtime.undo("t", agent=agent)
        if not idempotent:
            assert [effect.state for effect in report.effects] == ["undone", "unknown", "undone"]
            assert undone == ["A"]
            report = runtime.undo("t", agent=agent)
    assert report.complete and sorted(undone) == ["A", "B"]
