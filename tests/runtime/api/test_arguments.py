"""Options that take a collection or a number either work in full, or are refused by name."""

import math

import pytest

from pullcord import Agent, Runtime, UsageError, tool
from pullcord.core import events as ev
from pullcord.runtime.setup.near_misses import warn_of_near_misses
from pullcord.testing import Call
from tests.runtime.support import WAITERS, add, first, outcomes

ADD = Call("add", {"a": 1, "b": 1})


async def policy_that_awaits(name, arguments):
    return False


@pytest.mark.parametrize(
    "patterns",
    [
        lambda: (name for name in ["add"]),
        lambda: iter(["other", "a*"]),
        lambda: map(str.lower, ["ADD"]),
        lambda: {"add"},
        lambda: {"add": None}.keys(),
        lambda: "add",
    ],
    ids=["generator", "iterator", "map", "set", "keys", "string"],
)
async def test_require_approval_gates_every_call_however_its_patterns_come(script, patterns):
    agent = Agent(script(ADD, ADD, "Done.").model, tools=[add])
    async with Runtime(require_approval=patterns()) as runtime:
        result = await agent.run("go", runtime=runtime)
    assert outcomes(result.calls) == [("add", "rejected")] * 2


async def test_a_pattern_that_is_added_to_the_list_later_gates_too(script):
    agent, patterns = Agent(script(ADD, "Done.").model, tools=[add]), []
    async with Runtime(require_approval=patterns) as runtime:
        patterns.append("add")
        result = await agent.run("go", runtime=runtime)
    assert outcomes(result.calls) == [("add", "rejected")]


@pytest.mark.parametrize("entry", ["shop:refund", "shop.refund", "add refund"])
def test_a_pattern_that_only_a_foreign_tool_can_match_gets_a_warning(entry, caplog):
    Runtime(":memory:", require_approval=["deploy_*", entry])
    [warning] = caplog.messages
    assert f"require_approval= has {entry!r}" in warning


@pytest.mark.parametrize(
    ("entries", "warnings"),
    [(["refnud"], 1), (["Refund"], 1), (["RE-*"], 1), (["deploy"], 0), (["refunds", "ref*"], 0)],
)
async def test_a_pattern_that_nearly_matches_a_tool_is_warned_of_once(
    script, caplog, entries, warnings
):
    def refund() -> None: ...

    warn_of_near_misses.cache_clear()
    agent = Agent(script("One.", "Two.").model, tools=[refund])
    async with Runtime(require_approval=entries) as runtime:
        for _ in range(2):
            await agent.run("go", runtime=runtime)
    assert len(caplog.messages) == warnings
    assert all(
        f"{entries[0]!r}, which does not match the tool 'refund'" in each
        for each in caplog.messages
    )


async def test_no_approval_policy_gates_nothing(script):
    agent = Agent(script(ADD, "Done.").model, tools=[add])
    async with Runtime(require_approval=None) as runtime:
        result = await agent.run("go", runtime=runtime)
    assert outcomes(result.calls) == [("add", "completed")]


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("require_approval", tool(add)),
        ("require_approval", [tool(add)]),
        ("require_approval", [add]),
        ("require_approval", [["add"]]),
        ("require_approval", True),
        ("require_approval", b"add"),
        ("require_approval", "add,refund"),
        ("require_approval", ["add", " refund"]),
        ("require_approval", ["add\r"]),
        ("require_approval", ["\ufeffadd"]),
        ("require_approval", policy_that_awaits),
        ("plugins", 5),
        ("plugins", [5]),
        ("plugins", {"weather": "metric"}),
        ("slot_classes", ["gpu"]),
        ("slot_classes", 2),
        ("max_calls", "5"),
        ("max_waiting", -1),
        ("lease", "5"),
        ("close_timeout", math.nan),
        ("approval_timeout", True),
    ],
    ids=lambda each: repr(each)[:20],
)
def test_an_option_that_cannot_work_is_refused_by_name(option, value):
    with pytest.raises(UsageError, match=option):
        Runtime(":memory:", **{option: value})


@pytest.mark.parametrize("timeout", ["5", math.nan, [5]])
async def test_a_cancel_with_a_timeout_that_is_no_number_says_so_and_stops_nothing(script, timeout):
    agent = Agent(script(Call("wait", {"label": "it"})).model, tools=[WAITERS["async"]])
    async with Runtime() as runtime:
        turn = await runtime.start(agent, "go")
        await first(turn, ev.CallProgress)
        with pytest.raises(UsageError, match="timeout="):
            await turn.cancel(timeout=timeout)
        assert turn.status == "running"


@pytest.mark.parametrize("timeout", [None, math.inf])
@pytest.mark.parametrize("remote", [False, True])
async def test_a_turns_cancel_may_wait_without_limit(script, timeout, remote):
    agent = Agent(script(Call("wait", {"label": "it"})).model, tools=[WAITERS["async"]])
    async with Runtime() as runtime, Runtime() as other:
        turn = await runtime.start(agent, "go")
        await first(turn, ev.CallProgress)
        handle = await other.turn(turn.id) if remote else turn
        assert (await handle.cancel(timeout=timeout)).confirmed


async def test_the_limit_of_a_listing_is_a_number(script):
    async with Runtime() as runtime:
        await Agent(script("Done.").model).run("go", runtime=runtime)
        assert len(await runtime.conversations(limit=10**30)) == 1
        for limit in ("5", None, math.nan):
            with pytest.raises(UsageError, match="limit="):
                await runtime.conversations(limit=limit)
