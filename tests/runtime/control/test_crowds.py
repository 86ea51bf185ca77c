"""Many turns at once: how their work is spread over the loop's passes, and what each one holds."""

import asyncio
import gc
import weakref

import pytest

from pullcord import Agent, Outcome
from pullcord.models.http.attempt import Attempt
from pullcord.runtime.api.runtime import lifecycle_of
from pullcord.runtime.log.driver import Driver
from pullcord.runtime.setup import services
from pullcord.testing import Call
from tests.work.support import Flag

CROWD = 24


@pytest.fixture
def one_a_pass(monkeypatch):
    monkeypatch.setattr(services, "STOPPED_TURNS_PER_PASS", 1)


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
