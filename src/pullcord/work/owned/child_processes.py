"""Finds the processes of one call, at any depth, and ends them on a stop."""

import contextlib
import math
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from pullcord.core.outcomes import ProcessInfo
from pullcord.work.cancel import CancelSignal
from pullcord.work.clock import sweeps
from pullcord.work.owned.thread_children import ThreadChildren, thread_is_childless
from pullcord.work.processes.guardian_link import guardian
from pullcord.work.processes.supervisor import marks
from pullcord.work.processes.supervisor.procfs import Process, read_process, ticks_now
from pullcord.work.reserves import with_spare_descriptors

_FREEZE_S = 0.02
# For a step that only comes at the deadline. Two fit in the time that a job allows after it.
_LATE_S = 0.12
_MAX_REPORTED = 256
_MAX_SPAWNS = 1024
# A daemon that got away before its parent was stamped may fork again in this time.
_GETAWAY_TICKS = 10


@dataclass
class _Child:
    """One process of the call, as last read, and what the stop may do to it."""

    process: Process
    doomed: bool
    """Part of the work, which gets TERM, rather than of the cleanup, which may use the grace."""
    proven: bool = True
    """False if it may be somebody else's. It is then waited for, and never signalled."""
    signalled: bool = False


class ChildProcesses:
    """The processes of one call: TERM when the stop acts, and KILL at the deadline.

    It learns of them from the wrappers that start them, from the kernel's list of each thread's
    children, and from the mark that they inherit. One that it has seen stays known, even if its
    parent goes first. `poll`, `track` and `live` read /proc, so keep them off an event loop. The
    rest do not block, and all are for any thread.
    """

    def __init__(self, cancel: CancelSignal, grace_s: float) -> None:
        self.involved = False
        """Whether the call has ever had a process."""
        self.on_involved: Callable[[], object] | None = None
        """Called, if it is set, whenever a process is about to be looked for."""
        self.touched = False
        self.body_ended = False
        self._cancel = cancel
        self._grace_s = grace_s
        self._lock = threading.RLock()
        self._threads: dict[ThreadChildren, None] = {}
        self._children: dict[tuple[int, int], _Child] = {}
        # By pid, since `collect` can bring back one that a scan has just seen end.
        self._ended: dict[int, ProcessInfo] = {}
        # Whoever starts a process must not wait for a scan, so these are used without the lock.
        self._unread: deque[tuple[int, bool, range]] = deque()
        self._spawns: deque[range] = deque(maxlen=_MAX_SPAWNS)
        self._mark: dict[str, int] = {}
        self._since_ticks = ticks_now() - 1
        self._guarded = self._released = False
        self._searches = True
        self._spared: frozenset[int] = frozenset()
        self._acting = self._hurried = self._search_due = self._signalled = False
        self._deadline = math.inf
        self._not_before = 0.0

    @property
    def kill_at(self) -> float:
        return self._deadline if self._hurried else max(self._deadline, self._not_before)

    @property
    def overdue(self) -> bool:
        """Whether the deadline is so long past that the call has been given up on."""
        return time.monotonic() > self._deadline + 3 * _LATE_S

    @property
    def needs_polling(self) -> bool:
        return self.involved or bool(self._threads)

    def mark(self, *, cleanup: bool) -> int:
        """The mark for a process that is about to start, of which the guardian has been told."""
        self.involved = True
        self._announce()
        mark = self._mark.get("work") or self._mark.setdefault("work", marks.new_mark())
        if not self._guarded and not self._released and sys.platform == "linux":
            guardian().guard(mark)
            self._guarded = True
        return mark + cleanup

    def share_mark(self, mark: int) -> None:
        """Give processes the mark of a call in another process, which searches for them."""
        self._mark["work"], self._released, self._searches = mark & ~1, True, False

    def add(self, pid: int, since_ticks: int, *, cleanup: bool) -> None:
        """Take in a process that the call has started since `since_ticks`."""
        marks.stamp(pid, self.mark(cleanup=cleanup))
        self._unread.append((pid, not cleanup, range(since_ticks, ticks_now() + 1)))
        self.note_spawn(since_ticks)
        if len(self._unread) == _MAX_REPORTED:
            sweeps().call_later(0, self.track)

    def note_spawn(self, since_ticks: int) -> None:
        """From then until now a process of the call ran with only its environment marked."""
        self._spawns.append(range(since_ticks, ticks_now() + _GETAWAY_TICKS))

    def watch_thread(self, thread: ThreadChildren) -> None:
        self._threads[thread] = None
        self._announce()

    def collect(self, thread: ThreadChildren) -> None:
        """Take in the children that a thread has now. Call it from that thread."""
        if thread_is_childless():
            return
        if found := with_spare_descriptors(lambda: thread.find(starting=False)):
            with self._lock:
                self._adopt(found, doomed=thread.doomed)
                with_spare_descriptors(self._scan_trees)

    def unwatch_thread(self, thread: ThreadChildren) -> None:
        del self._threads[thread]

    def stop(self, deadline: float) -> None:
        """Set the deadline. Nothing is signalled before `act`."""
        self._hurried = self._hurried or deadline <= time.monotonic()
        self._deadline = min(self._deadline, deadline)

    def act(self) -> None:
        self.allow_time()
        self._acting = self._search_due = True

    def allow_time(self) -> None:
        """A TERM or a cleanup that comes late still gets a moment before the KILL."""
        allowed_s = self._grace_s if self.overdue else min(self._grace_s, _LATE_S)
        self._not_before = time.monotonic() + allowed_s

    def spare(self, pids: Iterable[int]) -> None:
        """Treat these and their descendants as cleanup after all."""
        self._spared = self._spared.union(pids)

    def spare_nothing(self) -> None:
        for child in self._children.copy().values():
            child.doomed = True

    def close(self) -> None:
        """The call is over. What it has left running is meant to outlive the runtime too."""
        self._released, self.on_involved = True, None
        if self._guarded:
            self._guarded = False
            guardian().release(self._mark["work"])

    def track(self) -> None:
        """Note the processes now, before the call's own cleanup can orphan any of them."""
        with self._lock, contextlib.suppress(OSError):  # The next scan tries again.
            with_spare_descriptors(self._scan)

    def poll(self, *, last_look: bool) -> bool:
        """Send the signals that are due, and say whether no process is left."""

        def look_and_signal() -> bool:
            self._scan()
            if self._search_due or (last_look and not self._children):
                self._search()
            self._signal_due()
            return not self._children

        with self._lock:
            return with_spare_descriptors(look_and_signal)

    def has_just_signalled(self) -> bool:
        signalled, self._signalled = self._signalled, False
        return signalled

    def live(self) -> tuple[ProcessInfo, ...]:
        """Look for the processes, daemons included, and list them."""
        with self._lock, contextlib.suppress(OSError):
            with_spare_descriptors(self._scan)
            with_spare_descriptors(self._search)
        return self.last_seen()

    def last_seen(self) -> tuple[ProcessInfo, ...]:
        children = list(self._children.copy().values())[:_MAX_REPORTED]
        return tuple(ProcessInfo(child.process.pid, child.process.name) for child in children)

    def ended(self) -> tuple[ProcessInfo, ...]:
        """Those that have ended since the stop."""
        return tuple(self._ended.copy().values())

    def last_seen_or_ended(self) -> tuple[ProcessInfo, ...]:
        """Both lists. One that ends between the two reads stands once, as it was last seen."""
        seen = self.last_seen()
        pids = {process.pid for process in seen}
        return (*seen, *(process for process in self.ended() if process.pid not in pids))

    def _announce(self) -> None:
        if (listener := self.on_involved) is not None:
            listener()

    def _scan(self) -> None:
        while self._unread:
            pid, doomed, started = self._unread[0]
            process = read_process(pid)
            if process is not None and (process.hidden or process.started_ticks in started):
                self._adopt([process], doomed=doomed)
                self._children[process[:2]].doomed = doomed
            self._unread.popleft()
        for thread in self._threads.copy():
            found = thread.find(starting=True)
            if thread in self._threads:  # Otherwise it may be running somebody else's work now.
                self._adopt(found, doomed=thread.doomed)
        self._scan_trees()

    def _scan_trees(self) -> None:
        queue = list(self._children.values())
        while queue:
            child = queue.pop()
            if (now := child.process.now()) is not None:
                child.process = now
                queue += self._adopt_children(child)
                continue
            del self._children[child.process[:2]]
            if self._cancel.reason is not None and len(self._ended) < _MAX_REPORTED:
                pid = child.process.pid
                self._ended.setdefault(pid, ProcessInfo(pid, child.process.name, True))

    def _search(self) -> None:
        """Look through the whole process table for those that have left their trees."""
        if self._searches and (mark := self._mark.get("work")) is not None:
            found = marks.find((mark, mark + 1), self._since_ticks, self._may_have_got_away)
            for process, carried in found.items():
                self._adopt([process], doomed=carried == mark, proven=carried is not None)
            self._scan_trees()
        self._search_due = False

    def _may_have_got_away(self, process: Process, environment: list[bytes]) -> bool:
        """Whether it is an orphan without an environment, born when a spawn was not yet stamped."""
        names = {os.fsdecode(entry.partition(b"=")[0]) for entry in environment}
        if marks.VARIABLE in names or 2 * len(names & os.environ.keys()) > len(os.environ):
            return False
        if not any(process.started_ticks in spawn for spawn in self._spawns.copy()):
            return False
        try:
            os.kill(process.pid, 0)
        except OSError:
            return False  # It is another user's, whose environment only seems empty.
        parent = read_process(process.parent)
        return process.parent == 1 or (parent is not None and parent.name == "systemd")

    def _signal_due(self) -> None:
        if not self._acting:
            return
        children = [child for child in self._children.values() if child.proven]
        spared = set(self._spared)
        for child in children:  # Parents come before their children.
            if not spared.isdisjoint((child.process.pid, child.process.parent)):
                spared.add(child.process.pid)
                child.doomed = False
        if time.monotonic() < self.kill_at:
            self._send(signal.SIGTERM, [c for c in children if c.doomed and not c.signalled])
        else:
            shielded = self._cancel.shields and not self.body_ended
            self._send(signal.SIGKILL, [c for c in children if c.doomed or not shielded])

    def _send(self, number: int, children: list[_Child]) -> None:
        """Signal whole trees. They are frozen first, or a child forked meanwhile would be lost."""
        frozen: list[_Child] = []
        give_up = time.monotonic() + _FREEZE_S
        try:
            while children:
                first = len(frozen)
                frozen.extend(child for child in children if child.process.send(signal.SIGSTOP))
                for child in frozen[first:]:
                    while (now := child.process.now()) and now.state not in "Tt":
                        if time.monotonic() >= give_up:
                            break
                        time.sleep(0.0002)
                children = [new for child in frozen[first:] for new in self._adopt_children(child)]
            for child in frozen:
                if child.process.send(number):
                    self.touched = True
                    self._signalled |= not child.signalled or number == signal.SIGKILL
                    child.signalled = True
        finally:
            for child in reversed(frozen):
                child.process.send(signal.SIGCONT)

    def _adopt_children(self, parent: _Child) -> list[_Child]:
        # What a process starts after its TERM is its own cleanup.
        doomed = parent.doomed and not parent.signalled
        return self._adopt(parent.process.children(), doomed=doomed, proven=parent.proven)

    def _adopt(
        self, processes: Iterable[Process], *, doomed: bool, proven: bool = True
    ) -> list[_Child]:
        new = {p[:2]: _Child(p, doomed, proven) for p in processes if p[:2] not in self._children}
        self._children.update(new)
        self.involved = self.involved or bool(new)
        return list(new.values())
