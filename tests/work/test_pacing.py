import asyncio
import itertools

from pullcord.work.pacing import MAX_RESTS, Pacer
from tests.work.support import AMPLE_S


async def test_a_burst_goes_on_in_order_and_a_few_in_each_pass():
    pacer, through, counts = Pacer(3), [], []

    async def go(number):
        await pacer.wait()
        through.append(number)

    tasks = [asyncio.create_task(go(number)) for number in range(10)]
    await asyncio.sleep(0)
    tasks[4].cancel()
    for _ in range(6):
        counts.append(len(through))
        await asyncio.sleep(0)
    assert sorted(set(counts)) == [3, 6, 9]
    assert through == [0, 1, 2, 3, 5, 6, 7, 8, 9]


async def test_a_newcomer_does_not_overtake_a_task_that_has_just_been_let_through():
    for passes in range(5):
        pacer, through = Pacer(2), []

        async def go(number, pacer=pacer, through=through):
            await pacer.wait()
            through.append(number)

        tasks = [asyncio.create_task(go(number)) for number in range(3)]
        for _ in range(passes):
            await asyncio.sleep(0)
        await asyncio.gather(*tasks, go(3))
        assert through == [0, 1, 2, 3]


async def test_the_next_batch_waits_for_a_backlog_to_clear_but_not_for_ever():
    for backed_up_for, expected in ((3, 3), (10**9, MAX_RESTS)):
        asked = itertools.count()
        pacer = Pacer(1, lambda asked=asked, times=backed_up_for: next(asked) < times)
        await pacer.wait()
        await asyncio.wait_for(pacer.wait(), AMPLE_S)
        assert expected <= next(asked) <= expected + 2
