"""Runs a process tree under a supervisor: the runtime's side, on Linux and macOS."""

import contextlib
import math
import os
import select
import time
from collections.abc import Callable
from typing import Any, Protocol

from msgspec.structs import replace

from pullcord.core.errors import PullcordError
from pullcord.core.outcomes import ProcessInfo
from pullcord.work.processes import pipes
from pullcord.work.processes.link import Link
from pullcord.work.processes.supervisor import linux, wire
from pullcord.work.processes.supervisor.family import without_wrappers
from pullcord.work.processes.tree import (
    DRAIN_S,
    OUTPUT_HELD,
    READ_BYTES,
    Command,
    Tree,
    TreeEnd,
    ended,
    running,
)

_KILL_WAIT_S = 0.25
_LARGEST_PIPE_BYTES = 1 << 20


class Links(Protocol):
    """Lends out supervisors, one tree at a time."""

    def lease(self) -> Link: ...

    def release(self, link: Link, *, reusable: bool) -> None: ...


class SupervisedTree(Tree):
    """A `Tree` that a supervisor process launches, signals and reaps.

    It owns the command's pipes, and holds a supervisor until the tree has ended. A stop is passed
    on by the tree's thread, which alone talks to the supervisor, so a late stop cannot reach the
    next tree.
    """

    def __init__(
        self,
        links: Links,
        command: Command,
        on_output: Callable[[bytes], None],
        on_end: Callable[[TreeEnd], None],
    ) -> None:
        super().__init__(command, on_output, on_end)
        self._links = links
        self._link: Link | None = None
        self._link_leaving = False
        self._birth: float | None = None
        self._wake_fd: int | None = None
        self._open: set[int] = set()

    def list_processes(self) -> tuple[ProcessInfo, ...]:
        members = link.descendants() if (link := self._link) else []
        if self.command.wrapped:
            members = without_wrappers(members, self.pid)
        # Once released, the supervisor may already have another call's tree below it.
        return running(members) if self._link else ()

    def is_alone(self) -> bool:
        link, pid = self._link, self.pid
        if link and link.subreaper and pid and linux.is_only_descendant(pid, link.process.pid):
            return True
        return super().is_alone()

    def wake(self) -> None:
        with self.lock, contextlib.suppress(BlockingIOError):
            if self._wake_fd is not None:
                os.write(self._wake_fd, b"!")

    def run(self) -> TreeEnd:
        link = self._link = self._links.lease()
        reusable = False
        try:
            end = self._supervise(link)
            reusable = end.seen and not self._link_leaving
            return end
        finally:
            with self.lock:
                self._link = self._wake_fd = None
            self._close(*self._open)
            self._links.release(link, reusable=reusable)

    def _supervise(self, link: Link) -> TreeEnd:
        command = self.command
        start = (
            "start",
            [os.fsencode(argument) for argument in command.argv],
            os.fsencode(command.cwd),
            {os.fsencode(name): os.fsencode(value) for name, value in command.env.items()},
            float(command.grace_s),
            command.wrapped,
        )
        (woken, wake), (their_input, stdin), (stdout, their_output) = (
            self._pipe() for _ in range(3)
        )
        for fd in (wake, stdin, stdout):
            os.set_blocking(fd, False)
        self._wake_fd = wake
        if not self.may_launch():
            return TreeEnd(started=False)
        if not command.has_input:
            self._close(their_input)
            self._open.add(their_input := os.open(os.devnull, os.O_RDONLY))
        their_errors = their_output if command.merge_stderr else 2
        record = () if command.end_record is None else (command.end_record,)
        try:
            wire.send(link.socket, start, (their_input, their_output, their_errors, *record))
        except ConnectionError:
            return TreeEnd(started=False, error=PullcordError("The process supervisor has gone."))
        self._close(their_input, their_output)
        try:
            end = self._serve(link, woken, stdin, stdout)
        except (EOFError, OSError):
            end = self._kill_without_supervisor(link)
        self._drain(stdout, wait=not link.subreaper)
        if stdout in self._open and end.started and end.seen and not link.subreaper:
            return replace(end, seen=False, error=PullcordError(OUTPUT_HELD))
        return end

    def _serve(self, link: Link, woken: int, stdin: int, stdout: int) -> TreeEnd:
        told = (math.inf, False)
        while True:
            if (wanted := (self.deadline, self.term)) != told:
                told = wanted
                # If it has gone, what it said before that is still there to be read.
                with contextlib.suppress(ConnectionError):
                    wire.send(link.socket, ("stop", *wanted))
                link.nudge()
            self._feed(stdin)
            poller = select.poll()
            for fd in {woken, stdout} & self._open | {link.socket.fileno()}:
                poller.register(fd, select.POLLIN)
            if self.pending_input and stdin in self._open:
                poller.register(stdin, select.POLLOUT)
            ready = {fd for fd, _ in poller.poll()}
            if woken in ready:
                os.read(woken, READ_BYTES)
            if link.socket.fileno() in ready and (
                end := self._on_message(wire.receive(link.socket)[0])
            ):
                return end
            if stdout in ready:
                self._read(stdout)

    def _on_message(self, message: tuple[Any, ...]) -> TreeEnd | None:
        match message:
            case ("started", pid, birth):
                self.pid, self._birth = pid, birth
            case ("refused", None, _, reason):
                return TreeEnd(started=False, error=ValueError(reason))
            case ("refused", errno, filename, reason):
                error = OSError(errno, reason, filename and os.fsdecode(filename))
                return TreeEnd(started=False, error=error)
            case ("ended", exit_code, touched, signalled, leaving):
                self._link_leaving = leaving
                return TreeEnd(exit_code=exit_code, touched=touched, processes=ended(signalled))
        return None

    def _feed(self, stdin: int) -> None:
        while self.pending_input:
            data = self.pending_input.popleft()
            if stdin not in self._open:
                continue
            if data is None:
                self._close(stdin)
                continue
            try:
                written = os.write(stdin, data)
            except BlockingIOError:
                written = 0
            except BrokenPipeError:
                self._close(stdin)
                continue
            if written < len(data):
                self.pending_input.appendleft(data[written:])
                return

    def _read(self, stdout: int) -> int:
        try:
            data = os.read(stdout, READ_BYTES)
        except BlockingIOError:
            return 0
        if data:
            self.on_output(data)
        else:
            self._close(stdout)
        return len(data)

    def _drain(self, stdout: int, *, wait: bool) -> None:
        """Read the tree's last output. A process outside it may hold the pipe open for ever."""
        give_up_at = time.monotonic() + (DRAIN_S if wait else 0)
        room = _LARGEST_PIPE_BYTES
        while stdout in self._open and room >= 0:
            size = self._read(stdout)
            room -= size
            if size == 0 and stdout in self._open:
                if time.monotonic() >= give_up_at:
                    return
                time.sleep(DRAIN_S / 20)

    def _kill_without_supervisor(self, link: Link) -> TreeEnd:
        """Kill what is provably the command's, and report that the end was not seen."""
        import psutil

        from pullcord.work.processes.supervisor.ending import Ender
        from pullcord.work.processes.supervisor.sampled import Sampled

        processes: tuple[ProcessInfo, ...] = ()
        with contextlib.suppress(psutil.Error, OSError):
            if self.pid is not None:
                family = Sampled(self.pid, lambda: 0)
                if (root := link.inspect(self.pid)) and root.birth == self._birth:
                    ender = Ender(family, self.pid, 0)
                    ender.stop()
                    give_up_at = time.monotonic() + _KILL_WAIT_S
                    while (pause_s := ender.step()) is not None and time.monotonic() < give_up_at:
                        time.sleep(pause_s)
                    left = running(family.members())
                    for process in left:
                        ender.signalled.pop(process.pid, None)
                    processes = ended(ender.signalled.items()) + left
        error = PullcordError("The process supervisor was killed, so some processes may run on.")
        return TreeEnd(seen=False, error=error, processes=processes)

    def _pipe(self) -> tuple[int, int]:
        ends = pipes.open_pipe()
        self._open.update(ends)
        return ends

    def _close(self, *fds: int) -> None:
        for fd in fds:
            self._open.remove(fd)
            pipes.close(fd)
