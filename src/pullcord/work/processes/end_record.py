"""A file from which any process can learn whether, and when, a command's processes ended.

The supervisor keeps it locked and writes in it, so it tells the truth after the runtime's death.
"""

import fcntl
import os
from typing import Literal, NamedTuple


class EndRecord(NamedTuple):
    """What the file says."""

    state: Literal["never_ran", "running", "ended", "lost"]
    """`lost` means that the supervisor died before it saw the end."""
    at_ns: int = 0
    """When it ended or, if it is lost, when it began."""
    began_ns: int = 0


def create(path: str) -> int:
    """Make the file, and return the locked descriptor for `Command.end_record`."""
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o600)
    fcntl.flock(fd, fcntl.LOCK_EX)
    return fd


def read(path: str) -> EndRecord:
    try:
        with open(path, "rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                held = False
            except BlockingIOError:
                held = True
            times = [int(line) for line in file]
    except (FileNotFoundError, ValueError):
        return EndRecord("lost")
    if len(times) == 2:
        return EndRecord("ended", times[1], times[0])
    if held:
        return EndRecord("running")
    return EndRecord("lost", times[0], times[0]) if times else EndRecord("never_ran")
