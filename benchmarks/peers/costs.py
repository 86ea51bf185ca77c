"""CPU per step and per streamed chunk, with the server, sizes and bare loop of `make bench`."""

import contextlib
import statistics

from benchmarks.cost import CHUNKS, PACED_CHUNKS, STEPS
from benchmarks.peers.frameworks import BARE, PULLCORD

FEW_STEPS = 20
WARM_UP = 3
CHEAP_REPEATS = 3


async def step_costs(hosts, base_url, rounds):
    """Milliseconds, by framework and then by figure."""
    cases = {f"steps_{count}": ("steps", count) for count in (FEW_STEPS, STEPS)}
    contenders = [(host, False) for host in hosts if host.framework is not PULLCORD]
    contenders += [(host, True) for host in hosts if host.framework is not BARE]
    return await _costs(contenders, base_url, cases, rounds, unit_s=1e-3)


async def chunk_costs(hosts, base_url, rounds):
    """Microseconds. Only Pullcord stores anything here."""
    cases = {"chunks": ("chunks", CHUNKS), "paced": ("paced", PACED_CHUNKS)}
    contenders = [(host, host.framework is PULLCORD) for host in hosts]
    return await _costs(contenders, base_url, cases, rounds, unit_s=1e-6)


async def _costs(contenders, base_url, cases, rounds, unit_s):
    """The contenders take turns, so that a change in the machine's load meets them all."""
    samples = {host.framework.name: {} for host, _ in contenders}
    async with contextlib.AsyncExitStack() as stack:
        subjects = []
        for host, stored in contenders:
            opening = host.subject(base_url, host.new_folder(), tools=["quick"], stored=stored)
            subjects.append(await stack.enter_async_context(opening))
        for case, (verb, count) in cases.items():
            for subject in subjects:
                await _cpu_s(subject, verb, WARM_UP)
            for number in range(rounds):
                for subject, (host, stored) in zip(subjects, contenders, strict=True):
                    key = f"{case}_stored" if stored else case
                    taken = samples[host.framework.name].setdefault(key, [])
                    for _ in range(_repeats(host.framework, stored, number)):
                        taken.append(await _cpu_s(subject, verb, count) / count / unit_s)
    return {name: summarised(figures) for name, figures in samples.items()}


def _repeats(framework, stored, round_number):
    """Pullcord and the bare loop are in every ratio, and quick. A peer on disk takes longest."""
    if not framework.is_peer:
        return CHEAP_REPEATS
    return 0 if stored and round_number else 1


def summarised(samples):
    return {key: {"median": statistics.median(v), "samples": v} for key, v in samples.items()}


async def _cpu_s(subject, verb, count):
    read = verb != "steps"
    measured = await subject.measure(prompt=f"{verb} {count}", read=read)
    # The server says "done" only to a request that holds every step's result.
    if measured["text"].split() != (["word"] * count if read else ["done"]):
        raise RuntimeError(f"`{verb} {count}` was not carried out: {measured['text'][-200:]!r}")
    return measured["cpu_s"]
