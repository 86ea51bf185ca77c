"""Runs the turns in rounds, and takes a census whenever a round is over."""

import asyncio
import contextlib
import gc
import logging
import sqlite3
import sys
import threading
import time
import traceback
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

from pullcord import Operator, Runtime
from pullcord.journal.sqlite.journal import SqliteJournal
from pullcord.runtime.api.runtime import lifecycle_of
from pullcord.work import reserves
from pullcord.work.processes.guardian_link import guardian
from tests.simulation.checker import Broken
from tests.soak import audit, census, plans
from tests.soak.agents import make_agents
from tests.soak.provider import Provider
from tests.soak.users import Users

AT_ONCE = 48
JOURNAL_THREADS = 4
"""A writer and a reader, in each of two runtimes."""
STUCK_S = 300
"""Generous: on a loaded machine a turn can spend a minute queued behind others."""
EVERYONE = Operator("soak")


@dataclass
class Report:
    mix: Counter = field(default_factory=Counter)
    memory: list = field(default_factory=list)
    problems: list = field(default_factory=list)
    """Pairs of a rule and how it was broken."""

    @property
    def missing(self):
        return [kind for kind in audit.KINDS if not self.mix[kind]]


async def soak(folder, *, turns, seed=0, journal=None, rounds=10, patience_s=20, progress=None):
    """`patience_s` is how long things may take to be let go of once the runtime is idle."""
    report, trails = Report(), folder.resolve() / "trails"
    trails.mkdir()
    journal = journal or folder / "soak.db"
    await _fix_the_loops_threads()
    _open_what_a_process_keeps()
    # The shell remembers its last background commands. Filling that would look like a leak.
    few_remembered = mock.patch("pullcord.tools.commands.background.MAX_REMEMBERED", 4)
    with Provider(seed, trails) as provider, _listening(report.problems), few_remembered:
        agents = make_agents(provider.urls, trails)
        unopened = await census.holdings([], trails)
        settings = {"approval_timeout": plans.SHORT_S, "max_calls": AT_ONCE // 2}
        async with Runtime(journal, **settings) as runtime, Runtime(journal) as other:
            users = Users(runtime, other, agents, trails, report.mix)

            def count():
                return census.holdings([runtime, other], trails)

            baseline = await _baseline(users, count)
            for round in range(rounds):
                numbers = range(turns * round // rounds, turns * (round + 1) // rounds)
                waiting = (plans.Plan(seed, number) for number in numbers)
                players = [_play(users, waiting, report) for _ in range(AT_ONCE)]
                await asyncio.gather(*players)
                report.problems += await _until_idle(runtime)
                report.problems += await census.excess(baseline, count, patience_s)
                report.memory.append(census.Memory.now(numbers.stop))
                if progress is not None:
                    progress(report)
            report.problems += census.growth(report.memory)
            mix, problems = await audit.audit(other, trails)
        report.mix += mix
        report.problems += problems
        left = await census.excess(unopened, lambda: census.holdings([], trails), patience_s)
        report.problems += [(f"{kind} after closing", detail) for kind, detail in left]
        report.problems += [("valid_requests", why) for why in provider.refusals()]
    return report


async def _baseline(users, count):
    """What two open runtimes hold that have started all their helpers, and run no tool."""
    agent = users.agents[plans.DIALECTS[0]]
    turn = await users.runtime.start(agent, "Hello")
    await (await users.other.turn(turn.id)).result()
    await turn.result()
    await _until_idle(users.runtime)
    _fill_sqlites_spare_descriptors(users.runtime.journal)
    for runtime in (users.runtime, users.other):
        await _open_log_watch(lifecycle_of(runtime).services.journal)
    return await count()


async def _open_log_watch(journal):
    """Its thread opens two descriptors when it first finds nothing to do, which may come later."""
    if isinstance(journal, SqliteJournal):
        await journal.write(lambda _: journal._log_watch.arm())


def _fill_sqlites_spare_descriptors(journal):
    """A journal's threads sample its file, and SQLite keeps their descriptors to use again."""
    if "://" not in journal:
        uri = f"{Path(journal).as_uri()}?mode=ro&immutable=1"
        for db in [sqlite3.connect(uri, uri=True) for _ in range(JOURNAL_THREADS)]:
            db.close()


async def _play(users, waiting, report):
    for plan in waiting:
        try:
            async with asyncio.timeout(STUCK_S):
                await users.play(plan)
        except* Broken as group:
            report.problems += [(e.rule, f"t{plan.name}: {e.args[1]}") for e in group.exceptions]
        except* Exception as group:
            detail = "".join(traceback.format_exception(group.exceptions[0]))
            report.problems.append(("callers_get_an_answer", f"t{plan.name}: {detail}"))


async def _until_idle(runtime):
    give_up_at = time.monotonic() + STUCK_S
    while work := await runtime.work(principal=EVERYONE):
        if time.monotonic() > give_up_at:
            return [("all_work_ends", str(work))]
        await asyncio.sleep(0.05)
    return []


async def _fix_the_loops_threads():
    """The loop's own pool grows by chance and never shrinks, so it gets one thread, at once."""
    loop = asyncio.get_running_loop()
    loop.set_default_executor(ThreadPoolExecutor(1, "asyncio"))
    await asyncio.to_thread(int)


def _open_what_a_process_keeps():
    """The spare descriptors and the guardian's pipe are opened on first use, and kept for good."""
    reserves.hold()
    reserves.release()
    if guardian()._pipe is None:
        guardian()._start()


@contextlib.contextmanager
def _listening(problems):
    """Whatever would have gone to the terminal as an error is a problem."""

    def complain(text):
        problems.append(("no_complaints", text))

    def raised(hook):
        complain("".join(traceback.format_exception(hook.exc_value)))

    gc.collect()  # What was dropped earlier is not this run's.
    handler = logging.Handler(logging.ERROR)
    handler.emit = lambda record: complain(handler.format(record))
    # A tool's exception is logged as an error, and some tools here raise one by design.
    handler.addFilter(
        lambda record: not record.exc_info or str(record.exc_info[1]) != plans.ON_PURPOSE
    )
    hooks = sys.unraisablehook, threading.excepthook
    sys.unraisablehook = threading.excepthook = raised
    logging.root.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", ResourceWarning)
            warnings.simplefilter("error", RuntimeWarning)
            yield
    finally:
        logging.root.removeHandler(handler)
        sys.unraisablehook, threading.excepthook = hooks
