"""Supervisors and the guardian, when the application forks or starts them from two threads."""

import asyncio
import contextlib
import os
import signal
import socket
import threading
import time

import psutil
import pytest

from pullcord.core.outcomes import Outcome
from pullcord.tools import shell
from pullcord.tools.results import result_text
from pullcord.work.processes.link import Link
from pullcord.work.processes.supervisor import wire
from pullcord.work.processes.supervisors import Supervisors
from pullcord.work.processes.tree import Command
from tests.work.support import AMPLE_S, PATIENCE_S, ended, until

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


@contextlib.contextmanager
def forked(action=lambda: time.sleep(AMPLE_S)):
    if (pid := os.fork()) == 0:
        try:
            action()
        finally:
            os._exit(0)
    try:
        yield pid
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


async def test_a_fork_that_closes_its_copy_ends_none_of_the_parents_commands(host, tmp_path):
    supervisors = host.executor.resource(Supervisors)
    supervisors.release(supervisors.lease(), reusable=True)
    os.mkfifo(go := tmp_path / "go")

    def close_later():
        go.read_text()
        supervisors.close()

    with forked(close_later) as pid:
        job = host.submit(shell(tmp_path), command="echo > go; until [ -e closed ]; do :; done")
        await until(lambda: psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)
    (tmp_path / "closed").touch()
    verdict = await ended(job)
    assert (verdict.outcome, result_text(verdict)) == (Outcome.COMPLETED, "[exit code 0]")


async def test_a_fork_does_not_hold_a_commands_input_open(host, tmp_path):
    command, ends = Command(argv=("/bin/cat",), cwd=str(tmp_path), env={}), []
    tree = host.executor.resource(Supervisors).tree(command, print, ends.append)
    tree.start()
    await until(lambda: tree.pid)
    with forked():
        tree.close_input()
        await until(lambda: ends)
    assert ends[0].exit_code == 0


async def test_a_fork_as_a_supervisor_starts_does_not_hide_its_death(monkeypatch):
    socketpair, forks, forking = socket.socketpair, contextlib.ExitStack(), []

    def with_a_fork():
        pair = socketpair()
        forking.append(threading.Thread(target=forks.enter_context, args=[forked()]))
        forking[0].start()
        forking[0].join(0.1)  # It is held up until the supervisor alone has its end.
        return pair

    with forks, monkeypatch.context() as patch:
        patch.setattr(socket, "socketpair", with_a_fork)
        link = await asyncio.to_thread(Link, subreaper=True)
        forking[0].join()
        link.process.kill()
        link.socket.settimeout(PATIENCE_S)
        with contextlib.closing(link), pytest.raises(EOFError):
            wire.receive(link.socket)
