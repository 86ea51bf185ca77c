"""`Runtime.track` around plain code. Frameworks are in tests/integrations/test_tracking.py."""

import asyncio
import contextlib
import multiprocessing
import threading
import time

import pytest

from pullcord import Agent, Busy, Runtime, UsageError, current_cancel, sync, tool
from pullcord.runtime.single import Caller
from tests.work.owned.fanning import Fan, fan_out
from tests.work.support import AMPLE_S, Flag, until


def add(a: int, b: int) -> int:
    return a + b


def outcomes(receipt):
    return [(work.kind, work.name, work.outcome) for work in receipt.work]


async def tracking(runtime, body, **options):
    """Start a task that awaits `body` in a tracked block, and returns the run."""
    entered = Flag()

    async def run():
        async with runtime.track(**{"turn_id": "r1"} | options) as run:
            entered.set()
            await body()
        assert asyncio.current_task().cancelling() == 0 and not current_cancel().requested
        return run

    task = asyncio.create_task(run())
    await until(lambda: entered.is_set() or task.done())
    return task


def forever():
    return asyncio.sleep(AMPLE_S)


async def test_a_run_that_ends_by_itself_is_one_completed_turn(runtime):
    async with runtime.track(conversation="thread", name="graph", metadata={"user": 7}) as run:
        assert (await Caller("any").start(add, {"a": 1, "b": 2}).wait()).value == 3
        assert [(work.kind, work.name) for work in await runtime.work()] == [
            ("turn", "graph"),
            ("run", "graph"),
        ]
    result = await (await runtime.turn(run.id)).result()
    assert (run.receipt, result.status, result.conversation) == (None, "completed", "thread")
    assert [(call.id, call.text) for call in result.calls] == [(f"{run.id}.2", "3")]
    assert (result.metadata, result.messages, await runtime.work()) == ({"user": 7}, [], [])


async def test_a_stop_from_another_runtime_ends_the_block_and_all_that_it_started(tmp_path):
    fan = Fan(tmp_path)
    async with Runtime(tmp_path / "j.db") as runtime, Runtime(tmp_path / "j.db") as other:
        task = await tracking(runtime, lambda: asyncio.to_thread(fan_out, **fan.arguments))
        await fan.began()
        receipt = await other.cancel("r1")
        assert (receipt.confirmed, fan.running()) == (True, 0)
        assert outcomes((await task).receipt) == [("run", "tracked", "cancelled")]


async def test_a_generator_that_a_stopped_blocks_error_holds_is_closed_first(runtime):
    began, closed = Flag(), []

    async def rows():
        try:
            yield
        finally:
            await asyncio.sleep(0.05)
            closed.append(True)

    async def read():
        source = rows()
        await anext(source)
        try:
            began.set() or await forever()
        finally:
            raise KeyError("lost")

    task = await tracking(runtime, read)
    await began
    assert ((await runtime.cancel("r1")).confirmed, closed) == (True, [True])
    await asyncio.gather(task, return_exceptions=True)


async def test_an_exception_fails_the_turn_and_is_raised(runtime):
    with pytest.raises(KeyError):
        async with runtime.track() as run:
            raise KeyError("lost")
    result = await (await runtime.turn(run.id)).result()
    assert (result.status, result.error.kind, run.receipt) == ("failed", "application", None)


async def test_an_error_in_cleanup_is_not_hidden_by_the_stop(runtime):
    async def body():
        try:
            await forever()
        finally:
            raise KeyError("rollback")

    task = await tracking(runtime, body)
    await runtime.cancel("r1")
    with pytest.raises(KeyError):
        await task


@pytest.mark.parametrize("also_by_id", [False, True])
async def test_the_applications_own_cancel_stops_the_turn_and_goes_on(runtime, also_by_id):
    cleaned = []

    async def body():
        try:
            await forever()
        finally:
            await asyncio.sleep(0.02)
            cleaned.append(True)

    task = await tracking(runtime, body)
    task.cancel()
    if also_by_id:
        await runtime.cancel("r1")
    await asyncio.wait([task])
    result = await (await runtime.turn("r1")).result()
    assert (task.cancelled(), result.status, cleaned) == (True, "cancelled", [True])


async def test_a_timeout_ends_the_block(runtime):
    receipt = (await (await tracking(runtime, forever, timeout=0.05))).receipt
    assert (receipt.status, receipt.confirmed) == ("timed_out", True)


@pytest.mark.parametrize("awaits", [True, False])
async def test_a_stop_that_came_first_ends_the_block_at_its_first_await(runtime, awaits):
    await runtime.cancel("r1", remember=60)
    async with runtime.track(turn_id="r1") as run:
        if awaits:
            await asyncio.sleep(0)
            pytest.fail("It went on.")
    await asyncio.sleep(0)
    assert run.receipt.status == "cancelled"


async def test_a_block_that_carries_on_is_abandoned_and_its_calls_never_start(runtime):
    release, results = Flag(), []

    async def body():
        with contextlib.suppress(asyncio.CancelledError):
            await forever()
        await release
        results.append(await Caller("any").start(add, {"a": 1, "b": 2}).wait())

    task = await tracking(runtime, body)
    receipt = await runtime.cancel("r1", grace=False)
    release.set()
    assert (receipt.confirmed, receipt.work[0].outcome) == (False, "abandoned")
    assert ((await task).receipt.work[0].outcome, results[0].outcome) == (
        "cancelled",
        "not_started",
    )


async def test_after_step_lets_the_running_call_finish(runtime):
    began, release = Flag(), Flag()

    async def save() -> str:
        began.set()
        await release
        return "saved"

    async def body():
        await Caller("any").start(save).wait()
        await forever()

    task = await tracking(runtime, body)
    await began
    stopping = asyncio.create_task(runtime.cancel("r1", after_step=True))
    await asyncio.sleep(0)
    release.set()
    assert [outcome for *_, outcome in outcomes(await stopping)] == ["cancelled", "completed"]
    await task


async def test_one_call_can_be_stopped_or_approved_while_the_run_goes_on():
    began = Flag()

    async def slow():
        began.set()
        await forever()

    async def pending():
        while not (approvals := await runtime.approvals()):
            await asyncio.sleep(0.001)
        return approvals[0].id

    async with Runtime(":memory:", require_approval=["*"]) as runtime, runtime.track() as run:
        call = Caller("any").start(slow)
        await runtime.approve(await pending())
        await began
        assert (await runtime.cancel(call.id)).confirmed
        asking = Caller("any", approve=lambda approval: "Not today.")
        refused = await asking.start(add, {"a": 1, "b": 2}).wait()
    assert ((await call.wait()).outcome, refused.text) == ("cancelled", "Not today.")
    assert run.receipt is None


async def test_one_run_at_a_time_in_a_conversation(runtime, script):
    first = await tracking(runtime, forever, conversation="c")
    with pytest.raises(Busy):
        async with runtime.track(conversation="c"):
            pytest.fail("It began.")
    async with runtime.track(conversation="c", if_busy="supersede"):
        assert (await runtime.turn("r1")).status == "cancelled"
    assert (await first).receipt.reason == "superseded"
    agent = Agent(script("Hello.").model)
    assert len((await agent.run("Hi.", runtime=runtime, conversation="c")).messages) == 2


async def test_closing_the_runtime_ends_the_block():
    async with Runtime(":memory:") as runtime:
        task = await tracking(runtime, forever)
    assert (await task).receipt.reason == "shutdown"


async def test_misuse_is_refused(runtime):
    with pytest.raises(UsageError, match="async with"), runtime.track():
        pass
    async with runtime.track(principal="alice") as run:
        with pytest.raises(UsageError, match="same principal"):
            Caller("any").start(add, principal="bob")
    with pytest.raises(UsageError, match="entered already"):
        await run.__aenter__()


@contextlib.contextmanager
def stopping_when(runtime, ready):
    receipts = []

    def stop():
        asyncio.run(ready())
        receipts.append(runtime.cancel("r1"))

    (thread := threading.Thread(target=stop)).start()
    yield receipts
    thread.join()


@pytest.mark.parametrize("on_main_thread", [True, False])
@pytest.mark.parametrize("how", ["sleeps", "spins", "spins in an ExitStack"])
def test_a_plain_with_block_is_interrupted(how, on_main_thread):
    began, seen = Flag(), []

    def serve():
        with contextlib.ExitStack() as stack:
            if how == "spins in an ExitStack":
                run = stack.enter_context(runtime.track(turn_id="r1"))
                while True:
                    began.set()
            with runtime.track(turn_id="r1") as run:
                try:
                    while True:
                        began.set()
                        if how == "sleeps":
                            time.sleep(AMPLE_S)
                finally:
                    time.sleep(0.03)
                    seen.append("whole cleanup")
        time.sleep(0.001)
        seen.append(run.receipt.confirmed)

    runtime = sync.Runtime(":memory:")
    with runtime, stopping_when(runtime, lambda: until(began.is_set)) as receipts:
        if on_main_thread:
            serve()
        else:
            (thread := threading.Thread(target=serve)).start()
            thread.join()
    assert receipts[0].confirmed
    assert seen == ([True] if "ExitStack" in how else ["whole cleanup", True])


def test_a_plain_with_block_owns_what_it_starts_and_its_calls(tmp_path):
    fan = Fan(tmp_path)
    with sync.Runtime(":memory:") as runtime, stopping_when(runtime, fan.began):
        caller = Caller("any", runtime=runtime)
        with runtime.track(turn_id="r1") as run:
            caller.start(tool(add), {"a": 1, "b": 2}, blocking=True).wait_sync()
            fan_out(**fan.arguments)
        assert fan.running() == 0
    assert outcomes(run.receipt) == [("run", "tracked", "cancelled"), ("tool", "add", "completed")]


def test_ctrl_c_in_a_plain_with_block_stops_the_turn_and_is_raised():
    runtime = sync.Runtime(":memory:")
    with runtime, pytest.raises(KeyboardInterrupt), runtime.track() as run:
        raise KeyboardInterrupt
    assert (run.receipt.reason, run.receipt.confirmed) == ("user", True)


def test_a_plain_with_block_that_was_stopped_first_does_nothing():
    with sync.Runtime(":memory:") as runtime:
        runtime.cancel("r1", remember=60)
        with runtime.track(turn_id="r1") as run:
            time.sleep(AMPLE_S)
    assert run.receipt.status == "cancelled"


async def test_an_undo_cannot_vouch_for_a_block(runtime):
    async with runtime.track() as run:
        pass
    assert not (await runtime.undo(run.id)).complete


async def test_a_run_inside_another_is_not_seen_to_end_before_its_calls(runtime, blocker):
    async def body():
        async with runtime.track():
            await Caller("any").start(blocker.tool()).wait()

    task = await tracking(runtime, body)
    await blocker.entered()
    assert not (await runtime.cancel("r1")).confirmed
    blocker.release()
    await task


async def test_what_a_run_inside_another_left_running_stops_with_the_outer_one(runtime):
    left, tasks = Flag(), []

    async def body():
        async with runtime.track():
            tasks.append(asyncio.create_task(forever()))
        left.set()
        await forever()

    task = await tracking(runtime, body)
    await left
    assert (await runtime.cancel("r1")).confirmed and tasks[0].cancelled()
    await task


async def test_a_reader_that_drops_a_generator_is_no_part_of_its_block(runtime, script):
    runs = []

    async def frames():
        async with runtime.track() as run:
            runs.append(run)
            yield

    async def read():
        async for _ in frames():
            break
        async with runtime.track() as second:
            await until(lambda: runs[0].receipt)
        result = await Agent(script("Hello.").model).run("Hi.", runtime=runtime)
        call = await Caller("any").start(add, {"a": 1, "b": 1}).wait()
        return second.receipt, result.status, call.value

    assert await asyncio.create_task(read()) == (None, "completed", 2)
    events = await runtime.log(runs[0].id)
    assert [event.outcome for event in events if event.tag == "call_ended"] == ["cancelled"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_that_is_forked_in_a_block_makes_its_own_calls():
    def call():
        assert Caller("any").start(add, {"a": 1, "b": 2}, blocking=True).wait_sync().value == 3

    with sync.Runtime(":memory:") as runtime, runtime.track():
        (child := multiprocessing.get_context("fork").Process(target=call)).start()
        child.join(AMPLE_S)
    assert child.exitcode == 0


@pytest.mark.parametrize(
    ("name", "status"), [("SoftTimeLimitExceeded", "timed_out"), ("ReadTimeout", "failed")]
)
def test_a_task_queues_time_limit_is_a_stop_and_other_timeouts_are_failures(name, status):
    kind = type(name, (Exception,), {})
    with sync.Runtime(":memory:") as runtime:
        with pytest.raises(kind), runtime.track() as run:
            raise kind
        assert runtime.turn(run.id).status == status
