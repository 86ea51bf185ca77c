"""CPU per step and per streamed chunk: the whole process, with the durable journal on.

Each function gives the medians of two contenders, whose rounds alternate.
"""

import gc
import statistics
import time

from benchmarks.bare import bare_turn, quick
from pullcord import Agent, Budget
from pullcord.events import TextDelta

STEPS = 200
MANY_STEPS = 2000
CHUNKS = 5000
PACED_CHUNKS = 1000
ROUNDS = 7
LONG_ROUNDS = 3
MS, US = 1e-3, 1e-6


async def cpu_per_step_ms(runtime, model, http):
    """The bare loop's and Pullcord's."""
    return await _medians(
        ROUNDS,
        lambda: _cpu_each(bare_turn(http, model.base_url, f"steps {STEPS}"), STEPS, MS),
        lambda: _cpu_each(_steps(runtime, model, STEPS), STEPS, MS),
    )


async def cpu_per_step_as_history_grows_ms(runtime, model):
    """Pullcord's at `STEPS` and at `MANY_STEPS`. Give it the lean server, or it takes minutes."""
    return await _medians(
        LONG_ROUNDS,
        lambda: _cpu_each(_steps(runtime, model, STEPS), STEPS, MS),
        lambda: _cpu_each(_steps(runtime, model, MANY_STEPS), MANY_STEPS, MS),
    )


async def cpu_per_chunk_us(runtime, model, http, *, paced=False):
    """The bare loop's and Pullcord's, with every word delivered to a reader.

    Unpaced, many chunks come in one read. Paced, each one wakes the process, as a real model's do.
    """
    count = PACED_CHUNKS if paced else CHUNKS
    prompt = f"{'paced' if paced else 'chunks'} {count}"

    async def bare():
        pieces = []
        await bare_turn(http, model.base_url, prompt, pieces.append)
        return "".join(pieces).count("word")

    async def ours():
        turn = await runtime.start(Agent(model), prompt)
        pieces = [event.text async for event in turn.events() if isinstance(event, TextDelta)]
        return "".join(pieces).count("word")

    return await _medians(
        LONG_ROUNDS if paced else ROUNDS,
        lambda: _cpu_each(bare(), count, US),
        lambda: _cpu_each(ours(), count, US),
    )


async def _steps(runtime, model, count):
    agent = Agent(model, tools=[quick], budget=Budget(steps=count + 1))
    result = await agent.run(f"steps {count}", runtime=runtime)
    return sum(call.outcome == "completed" for call in result.calls)


async def _medians(rounds, *contenders):
    """The first round only warms up."""
    figures = [[await contender() for contender in contenders] for _ in range(rounds + 1)]
    return [statistics.median(column) for column in zip(*figures[1:], strict=True)]


async def _cpu_each(work, count, unit_s):
    """The CPU time for each of the `count` things that `work` must say it did."""
    gc.collect()
    began = time.process_time()
    done = await work
    spent_s = time.process_time() - began
    assert done == count
    return spent_s / count / unit_s
