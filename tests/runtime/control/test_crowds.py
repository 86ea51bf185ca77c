"""Many turns at once: how their work is spread over the loop's passes, and what each one holds."""

import asyncio
import gc
import weakref

import pytest

from pullcord import Agent, Outcome, UsageError
from pullcord.models.http.attempt import Attempt
from pullcord.runtime.api.runtime import lifecycle_of
from pullcord.runtime.lifecycle.live_turns import LiveTurns
from pullcord.runtime.log.driver import Driver
from pullcord.runtime.setup import services
from pullcord.testing import Call, Hold
from tests.work.support import Flag

CROWD = 24


@pytest.fixture
def one_a_pass(monkeypatch):
    monkeypatch.setattr(services, "TURNS_PER_PASS", 1)


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def spy(monkeypatch, owner, name, note):
    """Pass `self` to `note` before each call of a method."""
    method = getattr(owner, name)

    def noting(self, *arguments):
        note(self)
        return method(self, *arguments)

    monkeypatch.setattr(owner, name, noting)


async def test_the_first_turn_of_a_crowd_begins_before_the_last_is_stored(
    one_a_pass, script, runtime, monkeypatch
):
    agent, order = Agent(script(lambda _: "Done").model), []
    await agent.run("Load what a first turn needs", runtime=runtime)
    # As if the journal were always behind, so that the test does not depend on its speed.
    monkeypatch.setattr(type(lifecycle_of(runtime).services.journal), "backlog", 1)
    spy(monkeypatch, LiveTurns, "start", lambda _: order.append("start"))
    spy(monkeypatch, Driver, "advance", lambda _: order.append("advance"))

    turns = await asyncio.gather(*(runtime.start(agent, "go") for _ in range(CROWD)))

    assert order.index("advance") < CROWD
    assert [(await turn.result()).output for turn in turns] == ["Done"] * CROWD


async def test_a_cancel_or_a_close_ends_the_wait_to_start_before_anything_is_prepared(
    one_a_pass, script, runtime
):
    prepared = []
    agent = Agent(script(lambda _: "Done").model)
    lifecycle_of(runtime).turns.agent_checks.append(lambda *_: prepared.append(None))
    await lifecycle_of(runtime).ready()
    starts = [asyncio.create_task(runtime.start(agent, "go")) for _ in range(CROWD)]
    await asyncio.sleep(0)
    starts[1].cancel()
    await runtime.close()

    await asyncio.gather(*starts, return_exceptions=True)
    assert starts[1].cancelled() and len(prepared) < CROWD / 2
    with pytest.raises(UsageError, match="has closed"):
        await starts[-1]


async def test_a_stop_by_id_finds_a_turn_that_is_still_waiting_to_start(
    one_a_pass, script, runtime
):
    agent, ids = Agent(script(lambda _: Hold()).model), [f"t{n}" for n in range(CROWD)]
    await lifecycle_of(runtime).ready()
    starts = [asyncio.create_task(runtime.start(agent, "go", turn_id=id)) for id in ids]
    await asyncio.sleep(0)

    receipts = await asyncio.gather(*map(runtime.cancel, ids))

    assert {(each.status, each.confirmed) for each in receipts} == {("cancelled", True)}
    assert {turn.status for turn in await asyncio.gather(*starts)} == {"cancelled"}


async def test_a_stop_reaches_a_whole_crowd_at_once_and_its_endings_let_another_turn_by(
    one_a_pass, script, runtime, monkeypatch
):
    entered, left, advanced = asyncio.Semaphore(0), [], set()

    async def sleep() -> None:
        try:
            entered.release()
            await asyncio.Event().wait()
        finally:
            left.append(None)

    agent = Agent(script(lambda _: Call("sleep")).model, tools=[sleep])
    bystander, *crowd = [await runtime.start(agent, "go") for _ in range(CROWD + 1)]
    for _ in range(CROWD + 1):
        await entered.acquire()
    spy(monkeypatch, Driver, "advance", lambda driver: advanced.add(driver.state.id))

    receipts = asyncio.gather(*(turn.cancel() for turn in crowd))
    steering = asyncio.create_task(bystander.steer("Go on"))
    while len(left) < CROWD or bystander.id not in advanced:
        await asyncio.sleep(0)
    assert len(advanced) < CROWD / 2

    await steering
    for receipt in await receipts:
        assert receipt.confirmed and [work.outcome for work in receipt.work] == [Outcome.CANCELLED]


async def test_a_turn_frees_its_model_call_and_its_stopped_job_without_the_collector(
    no_collector, script, runtime, monkeypatch
):
    entered, attempts = Flag(), []
    spy(monkeypatch, Attempt, "run", lambda attempt: attempts.append(weakref.ref(attempt)))

    async def sleep() -> None:
        entered.set()
        await asyncio.Event().wait()

    turn = await runtime.start(Agent(script(Call("sleep")).model, tools=[sleep]), "go")
    await entered
    assert [attempt() for attempt in attempts] == [None]
    [job] = map(weakref.ref, lifecycle_of(runtime).turns.jobs)
    assert (await turn.cancel()).confirmed
    assert job() is None
