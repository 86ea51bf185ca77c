"""A process tree on Linux, where a child subreaper can account for every descendant."""

import contextlib
import os
import signal
from collections.abc import Callable

from .family import Member

_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_PF_EXITING = 0x4


def become_subreaper() -> None:
    """Adopt every orphaned descendant, and be woken when the parent dies."""
    import ctypes

    prctl = ctypes.CDLL(None, use_errno=True).prctl
    unused = [ctypes.c_ulong(0)] * 3
    if prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), *unused) != 0:
        raise OSError(ctypes.get_errno(), "cannot become a child subreaper")
    # Only a wake-up: this also fires when just the thread that started us ends.
    prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGCHLD), *unused)
    prctl(_PR_SET_NAME, b"pullcord-super", *unused)


def inspect(pid: int) -> Member | None:
    head, _, tail = _read(f"/proc/{pid}/stat").rpartition(b") ")
    if not (fields := tail.split()):
        return None
    # A process whose main thread has exited looks dead, yet its other threads run on.
    live = not int(fields[6]) & _PF_EXITING or int(fields[17]) > 1
    name = head.partition(b"(")[2].decode(errors="replace")
    return Member(pid, int(fields[19]), int(fields[1]), name, live)


def descendants(pid: int) -> list[Member]:
    """Everything below `pid`, parents first. It can miss a process that moves meanwhile."""
    if (top := inspect(pid)) is None:
        return []
    listed = os.path.exists("/proc/thread-self/children")
    children_of = _listed_children if listed else _scan()
    found = [top]
    for parent in found:
        children = [child for child in children_of(parent.pid) if child.parent == parent.pid]
        # They are ours only if the parent's pid had not passed to a stranger when we looked.
        if children and _is_same(parent):
            found += children
    return found[1:]


def is_only_descendant(pid: int, subreaper_pid: int) -> bool:
    """Quicker than `descendants`, but false if there is a zombie or the kernel cannot say."""
    # In this order, since an orphan only ever moves from below the one to below the other.
    return not _child_pids(pid) and _child_pids(subreaper_pid) == {pid}


class Descendants:
    """The family of a subreaper: with no child left, it has no descendant left."""

    def __init__(self, root_pid: int) -> None:
        self.exit_code: int | None = None
        self._root_pid = root_pid

    def members(self) -> list[Member]:
        return descendants(os.getpid())

    def terminate(self, member: Member) -> bool:
        # A stopped process acts on TERM only once it is continued.
        return _signal(member, signal.SIGTERM, signal.SIGCONT)

    def kill(self, members: list[Member]) -> list[Member]:
        reached = [member for member in members if _signal(member, signal.SIGKILL)]
        for member in members:
            if member.parent == os.getpid():
                # No fork can outrun a signal to a whole group. A child that we have not reaped
                # keeps its group's id taken, and the group lies in a session of the command's.
                with contextlib.suppress(OSError):
                    os.killpg(os.getpgid(member.pid), signal.SIGKILL)
        return reached

    def reap(self) -> bool:
        # Bounded, so that a stream of dying orphans cannot keep a stop waiting.
        for _ in range(1000):
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                break
            if pid == self._root_pid and self.exit_code is None:
                self.exit_code = os.waitstatus_to_exitcode(status)
        return True


def _signal(member: Member, *signums: int) -> bool:
    """Signal this very process. The descriptor pins it, so the check cannot go stale."""
    try:
        pidfd = os.pidfd_open(member.pid)
    except (AttributeError, OSError):
        pidfd = None
    reached = False
    try:
        if (now := inspect(member.pid)) is None or now.birth != member.birth:
            return False
        with contextlib.suppress(ProcessLookupError, PermissionError):
            for signum in signums:
                if pidfd is None:
                    os.kill(member.pid, signum)
                else:
                    signal.pidfd_send_signal(pidfd, signum)
                reached = now.live
    finally:
        if pidfd is not None:
            os.close(pidfd)
    return reached


def _is_same(member: Member) -> bool:
    now = inspect(member.pid)
    return now is not None and now.birth == member.birth


def _listed_children(pid: int) -> list[Member]:
    return [member for child in sorted(_child_pids(pid)) if (member := inspect(child))]


def _child_pids(pid: int) -> set[int]:
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return set()
    return {int(p) for tid in threads for p in _read(f"/proc/{pid}/task/{tid}/children").split()}


def _scan() -> Callable[[int], list[Member]]:
    """For kernels built without the `children` file."""
    by_parent: dict[int, list[Member]] = {}
    for entry in os.listdir("/proc"):
        if entry.isdigit() and (member := inspect(int(entry))):
            by_parent.setdefault(member.parent, []).append(member)
    return lambda pid: by_parent.pop(pid, [])


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""
