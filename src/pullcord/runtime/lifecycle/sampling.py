"""The processes, members and latest output of running calls, which are shown but are not events."""

import asyncio
import contextlib
import functools
import time

from pullcord.core.summary import Sample
from pullcord.core.text import storable
from pullcord.journal import Store
from pullcord.runtime.execution.run import TurnRun
from pullcord.runtime.lifecycle.live_turns import LiveTurns
from pullcord.work.jobs.job import Job
from pullcord.work.off_loop import off_loop

SAMPLE_EVERY_S = 0.25
QUIET_EVERY_S = (2.0, 30.0)
"""While nothing changes the pause grows to the first, or up to the second if samples are slow."""
OUTPUT_EVERY_S = 2.0
"""New output is cheap to see, so even a long pause looks for it this often."""
OUTPUT_TAIL_CHARS = 2000
_MAX_PROCESSES = 64
_Samples = dict[int, dict[str, Sample]]


async def take(turns: LiveTurns) -> _Samples:
    """Sample this runtime's jobs, by turn key and work id."""
    jobs = turns.jobs.copy()
    jobs |= {job: run for run in turns.runs.values() for job in run.tasks.leftovers.jobs()}
    return await off_loop(_sample, jobs) if jobs else {}


async def share_samples(turns: LiveTurns) -> None:
    """Keep the journal told of each long call's processes and output, for other processes' `ps`."""
    shared: _Samples = {}
    owner = turns.services.journal.owner.id
    took_s, changed_at = 0.0, time.monotonic()
    while True:
        if added := await _pause(turns, shared, took_s, time.monotonic() - changed_at):
            changed_at = time.monotonic()
        began = time.monotonic()
        samples = await take(turns)
        took_s = time.monotonic() - began
        # One empty look is not enough: it may fall between a job's end and its leftover's start.
        if not (samples or shared or added):
            await turns.job_added.wait()
        changed = {
            key: samples.get(key, {})
            for key in samples.keys() | shared.keys()
            if samples.get(key, {}) != shared.get(key, {})
        }
        shared = samples
        if changed:
            changed_at = began
            write = turns.services.journal.submit(functools.partial(_put, owner, changed))
            await asyncio.wait([waiting := asyncio.wrap_future(write)])
            if waiting.exception():
                shared = {}


async def _pause(turns: LiveTurns, shared: _Samples, took_s: float, quiet_s: float) -> bool:
    """Wait until the next sample is due, and return whether there is a new job."""
    least_s = max(SAMPLE_EVERY_S, 20 * took_s)
    most_s = min(max(QUIET_EVERY_S[0], 2000 * took_s), QUIET_EVERY_S[1])
    rest_s = min(quiet_s / 2, most_s) - least_s
    while rest_s > 0 and not turns.job_added.is_set():
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(min(rest_s, OUTPUT_EVERY_S)):
                await turns.job_added.wait()
        rest_s -= OUTPUT_EVERY_S
        if rest_s > 0 and await off_loop(_has_new_output, turns.jobs.copy(), shared):
            break
    await asyncio.sleep(least_s)
    added = turns.job_added.is_set()
    turns.job_added.clear()
    return added


def _has_new_output(jobs: dict[Job, TurnRun], shared: _Samples) -> bool:
    return any(
        tail != shared.get(run.info.row.key, {}).get(job.order.id, Sample()).output
        for job, run in jobs.items()
        if job.started and (tail := _output_tail(job, run))
    )


def _output_tail(job: Job, run: TurnRun) -> str:
    output = "" if run.redacts_results else job.order.worker.output()
    return output and storable(output[-OUTPUT_TAIL_CHARS:])


def _put(owner: str, samples: _Samples, store: Store) -> None:
    for key, of_turn in samples.items():
        store.put_samples(key, owner, of_turn)


def _sample(jobs: dict[Job, TurnRun]) -> _Samples:
    samples: _Samples = {}
    for job, run in jobs.items():
        worker, sample = job.order.worker, Sample(queued=True)
        if job.started:
            tail, processes = _output_tail(job, run), worker.processes()[:_MAX_PROCESSES]
            sample = Sample(processes=processes, members=worker.members(), output=tail)
        of_turn = samples.setdefault(run.info.row.key, {})
        if sample != Sample():
            of_turn[job.order.id] = sample
    return samples
