"""Pipes to a command. A fork of the runtime does not hold them open, so an end of input arrives."""

import os

from pullcord.work.forks import ForkLock

_lock = ForkLock()
_open: set[int] = set()


def open_pipe() -> tuple[int, int]:
    with _lock:
        ends = os.pipe()
        _open.update(ends)
    return ends


def close(fd: int) -> None:
    with _lock:
        _open.discard(fd)
        os.close(fd)


def _let_go_in_child() -> None:
    # The numbers stay taken, since the child's copy of a tree may still write to one.
    while _open:
        os.close(fd := _open.pop())  # This makes room, should no descriptor be free.
        if (null := os.open(os.devnull, os.O_RDWR)) != fd:
            os.dup2(null, fd, inheritable=False)
            os.close(null)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go_in_child)
