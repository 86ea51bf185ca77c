import asyncio
import gc
import os
import warnings

import pytest

from pullcord.work import collector
from pullcord.work.pacing import Pacer
from tests.work.support import until

USUAL = 700, 10, 10


@pytest.fixture(autouse=True)
async def usual_thresholds(monkeypatch):
    await ended()  # An earlier test's crowd.
    before = gc.get_threshold()
    monkeypatch.setattr(collector, "LINGER_S", 0.5)
    try:
        gc.set_threshold(*USUAL)
        if gc.get_threshold() != USUAL:
            pytest.skip("This Python's collector is incremental, and makes no full collections.")
        yield
    finally:
        gc.set_threshold(*before)


@pytest.fixture
def full_collections():
    seen = []

    def note(phase, details):
        if phase == "start" and details["generation"] == 2:
            seen.append(gc.get_count()[2])

    gc.freeze()  # Python makes fewer in a large process, such as this one.
    gc.collect()
    gc.callbacks.append(note)
    yield seen
    gc.callbacks.remove(note)
    gc.unfreeze()


async def crowd(size, work=lambda: None):
    pacer = Pacer(32)

    async def go():
        await pacer.wait()
        return work()

    return await asyncio.gather(*(go() for _ in range(size)))


def objects_of_a_turn(count=250):
    return [[] for _ in range(count)]


async def ended():
    await until(lambda: collector._postponement._raised is None)


async def test_a_crowd_causes_no_full_collection_and_leaves_the_thresholds_as_they_were(
    full_collections, monkeypatch
):
    await crowd(2000, objects_of_a_turn)
    assert full_collections == []
    await ended()
    assert gc.get_threshold() == USUAL

    monkeypatch.setattr(collector, "CROWD", 10**6)
    gc.collect()
    full_collections.clear()
    await crowd(2000, objects_of_a_turn)
    assert len(full_collections) >= 3


async def test_a_crowd_that_makes_far_more_objects_still_has_full_collections(full_collections):
    await crowd(400, lambda: objects_of_a_turn(2000))
    assert full_collections[0] == (400 - 32) // collector.TASKS_PER_COLLECTION + 1


async def test_a_small_burst_changes_nothing():
    assert set(await crowd(collector.CROWD, gc.get_threshold)) == {USUAL}


async def test_a_higher_threshold_of_the_applications_is_not_lowered():
    gc.set_threshold(700, 10, 5000)
    assert set(await crowd(1000, gc.get_threshold)) == {(700, 10, 5000)}
    await ended()
    assert gc.get_threshold() == (700, 10, 5000)


@pytest.mark.parametrize("crowd_goes_on", [False, True])
@pytest.mark.parametrize(("chosen", "left"), [((900,), (900, 10, 10)), ((900, 8, 3), (900, 8, 3))])
async def test_what_the_application_sets_meanwhile_stands(chosen, left, crowd_goes_on):
    collector.note_waiting(1000)
    gc.set_threshold(*chosen)
    if crowd_goes_on:
        collector.note_waiting(1000)
    await ended()
    assert gc.get_threshold() == left


async def test_a_forked_child_has_the_usual_thresholds():
    collector.note_waiting(1000)
    with collector._postponement._lock, warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Of a fork beside threads.
        during = gc.get_threshold()
        if (child := os.fork()) == 0:
            os._exit(gc.get_threshold() != USUAL)
    assert os.waitpid(child, 0)[1] == 0
    assert during != USUAL
