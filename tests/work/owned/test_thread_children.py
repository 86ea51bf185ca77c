"""The processes that a `def` tool starts."""

import asyncio
import contextlib
import multiprocessing
import os
import signal
import subprocess
import threading
import time
from concurrent.futures import ProcessPoolExecutor

import psutil
import pytest

from pullcord.core.outcomes import Outcome, StopReason
from pullcord.tools.context import ToolContext
from pullcord.tools.functions.function import tool
from pullcord.work.cancel import CancelSignal
from pullcord.work.owned.child_processes import ChildProcesses
from pullcord.work.owned.thread_children import ThreadChildren
from pullcord.work.processes.supervisor.procfs import read_process
from tests.work.support import (
    AMPLE_S,
    PATIENCE_S,
    Flag,
    Gate,
    alive,
    result,
    stopped,
    submit,
    until,
)
from tests.work.support import executor_fixture as executor_fixture

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


class Shell:
    """Starts scripts that print the pids of their children on one line."""

    def __init__(self):
        self.started, self.pids, self.ready = [], [], Flag()

    def __call__(self, script):
        child = subprocess.Popen(["sh", "-c", script], stdout=subprocess.PIPE)
        self.started.append(child)
        self.pids += [child.pid, *map(int, child.stdout.readline().split())]
        return child

    def run(self, script):
        child = self(script)
        return self.ready.set() or child.wait()


@pytest.fixture
def sh():
    shell = Shell()
    yield shell
    for child in shell.started:
        with child:
            child.kill()


async def test_a_tree_is_ended_and_the_tool_does_not_go_on(executor, sh):
    done = []

    @tool(grace=AMPLE_S)
    def work():
        sh.run("sleep 600 & a=$!; setsid sleep 600 & echo $a $!; wait")
        done.append("published")

    job = submit(executor, work)
    await sh.ready
    listed = await asyncio.to_thread(job.order.worker.processes)
    assert {process.pid for process in listed} == set(sh.pids)
    verdict = await stopped(job)
    assert (verdict.outcome, done) == (Outcome.CANCELLED, [])
    assert not any(map(alive, sh.pids))
    assert {(p.pid, p.ended) for p in verdict.ending.processes} == {(pid, True) for pid in sh.pids}


@pytest.mark.parametrize("stop_follows", [True, False])
async def test_a_child_that_ctrl_c_kills_first_does_not_let_the_tool_go_on(
    executor, sh, monkeypatch, stop_follows
):
    monkeypatch.setattr(
        "pullcord.work.workers.threads.CTRL_C_WAIT_S", AMPLE_S if stop_follows else 0
    )
    done = Flag()

    @tool(grace=AMPLE_S)
    def work():
        sh.run("echo; exit 130")
        done.set()

    job = submit(executor, work)
    await until(lambda: sh.pids and not psutil.pid_exists(sh.pids[0]))
    verdict = await (stopped(job) if stop_follows else result(job.ended))
    expected = (Outcome.CANCELLED, False) if stop_follows else (Outcome.COMPLETED, True)
    assert (verdict.outcome, done.is_set()) == expected


async def test_a_process_that_was_listed_is_ended_though_its_parent_went_first(executor, sh):
    gate = Gate()

    @tool(grace=AMPLE_S)
    def work():
        sh.run("sleep 600 & echo $!; wait")
        gate()

    job = submit(executor, work)
    await sh.ready
    orphan = psutil.Process(sh.pids[1])
    try:
        await asyncio.to_thread(job.order.worker.processes)
        sh.started[0].kill()
        await gate.stop_here(job)
        assert not alive(orphan.pid)
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            orphan.kill()


async def test_a_child_lives_on_through_a_stop_of_its_threads_next_call(executor, sh):
    gate, threads = Gate(), []

    def first():
        threads.append(threading.current_thread())
        sh("echo; exec sleep 600")

    def second():
        threads.append(threading.current_thread())
        gate()

    assert (await result(submit(executor, first).ended)).outcome is Outcome.COMPLETED
    await gate.stop_here(submit(executor, second), grace=False)
    assert threads[0] is threads[1]
    assert alive(sh.pids[0])


async def test_the_call_has_not_ended_while_an_orphan_ignores_term(executor, sh):
    returned = Flag()

    @tool(grace=AMPLE_S)
    def work():
        try:
            sh.run("""sh -c 'trap "" TERM; echo $$; exec sleep 600' & wait""")
        finally:
            returned.set()

    job = submit(executor, work)
    await sh.ready
    job.stop(StopReason.USER)
    await returned
    assert [alive(pid) for pid in sh.pids] == [False, True]
    assert not job.verdict.done()
    assert (await stopped(job, grace=False)).outcome is Outcome.CANCELLED
    assert not alive(sh.pids[1])


@pytest.mark.parametrize(("trap", "status"), [(":", -15), ('trap "" TERM', -9)])
async def test_the_exit_status_is_left_for_popen(executor, sh, trap, status):
    @tool(grace=0.05 if status == -9 else AMPLE_S)
    def work():
        sh(f"{trap}; echo; exec sleep 600")
        while True:
            sh.ready.set()

    job = submit(executor, work)
    await sh.ready
    assert (await stopped(job)).outcome is Outcome.CANCELLED
    assert sh.started[0].poll() == status


@pytest.mark.parametrize("cooperative", [True, False])
async def test_grandchildren_that_the_tools_own_cleanup_orphans_are_ended(
    executor, sh, cooperative
):
    def body(wait):
        child = sh("sleep 600 & echo $!; wait")
        try:
            sh.ready.set()
            wait()
        finally:
            child.kill()
            child.wait()

    def listens(ctx: ToolContext):
        body(ctx.cancel.wait)

    def spins():
        body(lambda: any(False for _ in iter(int, 1)))

    job = submit(executor, tool(listens if cooperative else spins, grace=AMPLE_S))
    await sh.ready
    assert (await stopped(job)).outcome is Outcome.CANCELLED
    assert not any(map(alive, sh.pids))


async def test_a_tree_that_keeps_forking_leaves_nothing(executor, sh, tmp_path):
    record = tmp_path / "pids"

    @tool(grace=AMPLE_S)
    def work():
        sh.run(f"echo; for n in $(seq 200); do sleep 600 & echo $! >> {record}; done; wait")

    job = submit(executor, work)
    await until(lambda: record.exists() and record.read_text())
    assert (await stopped(job)).outcome is Outcome.CANCELLED
    assert not any(alive(int(pid)) for pid in record.read_text().split())


async def test_a_process_that_the_interrupted_line_starts_late_gets_term(executor):
    gate, status = Gate(), []
    opened = gate.opened.lock

    @tool(grace=AMPLE_S)
    def work():
        status.append(gate.reached.set() or (opened.acquire() and os.system("exec sleep 600")))

    assert (await gate.stop_here(submit(executor, work))).outcome is Outcome.CANCELLED
    assert status == [signal.SIGTERM]


async def test_cleanup_may_run_a_command_until_the_deadline(executor, sh):
    statuses, stuck = [], Flag()

    @tool(grace=AMPLE_S)
    def work():
        try:
            sh.run("echo; exec sleep 600")
        finally:
            statuses.append(subprocess.call(["sleep", "0.1"]))
            child = sh("echo; exec sleep 600")
            stuck.set()
            statuses.append(child.wait())

    job = submit(executor, work)
    await sh.ready
    job.stop(StopReason.USER)
    await stuck
    assert (await stopped(job, grace=False)).outcome is Outcome.CANCELLED
    assert statuses == [0, -signal.SIGKILL]


async def test_a_shield_covers_processes_too(executor, sh):
    statuses = []

    @tool(grace=0)
    def work(ctx: ToolContext):
        with ctx.shield():
            statuses.append(sh.run("echo; exec sleep 600"))

    job = submit(executor, work)
    await sh.ready
    job.stop(StopReason.USER)
    assert (await result(job.verdict)).outcome is Outcome.ABANDONED
    sh.started[0].send_signal(signal.SIGUSR1)
    assert (await result(job.ended)).outcome is Outcome.COMPLETED
    assert statuses == [-signal.SIGUSR1]


def test_a_pid_that_changed_hands_is_not_signalled(sh):
    child = sh("echo; exec sleep 600")
    process = read_process(child.pid)
    predecessor = process._replace(started_ticks=process.started_ticks - 1)
    assert not predecessor.send(signal.SIGKILL)
    assert process.send(signal.SIGTERM)
    assert child.wait() == -signal.SIGTERM


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.parametrize("kind", ["executor", "pool"])
async def test_a_pool_that_the_stopped_call_started_goes_on_working(executor, kind, method):
    context, stack = multiprocessing.get_context(method), contextlib.ExitStack()
    gate, shared = Gate(), []

    def starts_it():
        if kind == "pool":
            shared.append(stack.enter_context(context.Pool(1)).apply)
        else:
            pool = stack.enter_context(ProcessPoolExecutor(1, context))
            shared.append(lambda function: pool.submit(function).result(PATIENCE_S))
        shared.append(shared[0](os.getpid))
        shared.append({child.pid for child in psutil.Process().children() if alive(child.pid)})
        gate()
        shared.clear()

    def uses_it():
        return shared[0](os.getpid)

    with stack:
        verdict = await gate.stop_here(submit(executor, starts_it), grace=False)
        assert (verdict.outcome, verdict.ending.processes) == (Outcome.CANCELLED, ())
        assert all(map(alive, shared[2]))
        assert (await result(submit(executor, uses_it).ended)).ending.value == shared[1]


async def test_a_process_of_its_own_is_not_taken_for_a_pools(executor):
    started = Flag()
    process = multiprocessing.get_context("fork").Process(target=time.sleep, args=[AMPLE_S])

    @tool(grace=AMPLE_S)
    def work():
        process.start() or started.set() or process.join()

    job = submit(executor, work)
    await started
    assert (await stopped(job)).outcome is Outcome.CANCELLED
    assert process.exitcode == -signal.SIGTERM


def test_a_child_that_ends_while_its_thread_hands_it_over_is_listed_once(sh):
    cancel = CancelSignal()
    processes = ChildProcesses(cancel, grace_s=0)

    class Overtaken(ThreadChildren):
        def find(self, *, starting):
            found = super().find(starting=starting)
            if not starting:
                child.kill()
                child.wait()
                processes.track()
            return found

    thread = Overtaken()
    processes.watch_thread(thread)
    child = sh("echo; exec sleep 60")
    processes.track()
    cancel.set(StopReason.USER)
    processes.collect(thread)
    assert [process.pid for process in processes.ended()] == [child.pid]
