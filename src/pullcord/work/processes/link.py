"""The runtime's connection to one supervisor process."""

import contextlib
import importlib.util
import os
import signal
import socket
import subprocess
import sys

from pullcord.core.errors import PullcordError
from pullcord.work.forks import ForkLock
from pullcord.work.processes.supervisor import linux, wire
from pullcord.work.processes.supervisor.family import Member
from pullcord.work.processes.supervisor.marks import VARIABLE

_BOOT = (
    "import sys; sys.path += sys.argv[3:]; from supervisor.main import serve; "
    "serve(int(sys.argv[1]), sys.argv[2] == 'subreaper')"
)
# All that an interpreter may need in order to start. Keys stay out of a process that every
# command has for a parent.
_BOOT_ENV = ("PYTHONHOME", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "DYLD_FRAMEWORK_PATH")
_START_TIMEOUT_S = 30
_EXIT_TIMEOUT_S = 5

_starting = ForkLock()
"""A fork with a copy of the supervisor's end of the socket would hide that supervisor's death."""


class Link:
    """Starts a supervisor, and blocks until it is ready.

    It owns that process and the socket to it, and is used by one tree's thread at a time. A stop
    ends the supervisor's tree, and leaves the link to be used again.
    """

    def __init__(self, *, subreaper: bool) -> None:
        self.subreaper = subreaper
        self._made_in = os.getpid()
        arguments = [str(self._made_in), "subreaper" if subreaper else "sampled"]
        paths = [os.path.dirname(__file__), *([] if subreaper else _psutil_paths())]
        with _starting:
            self.socket, theirs = socket.socketpair()
            try:
                with theirs:
                    # An application's default timeout would have made these non-blocking.
                    theirs.setblocking(True)
                    # Its own session keeps the terminal's Ctrl-C away from it.
                    self.process = subprocess.Popen(
                        [sys.executable, "-S", "-P", "-c", _BOOT, *arguments, *paths],
                        stdin=theirs.fileno(),
                        stdout=subprocess.DEVNULL,
                        cwd="/",
                        env=boot_environment(),
                        start_new_session=True,
                    )
            except BaseException:
                self.socket.close()
                raise
        try:
            self.socket.settimeout(_START_TIMEOUT_S)
            wire.receive(self.socket)
        except (EOFError, OSError):
            self.close()
            raise PullcordError(
                f"The process supervisor did not start under {sys.executable}; "
                "see standard error for its reason."
            ) from None

    @property
    def alive(self) -> bool:
        return self.process.poll() is None

    def nudge(self) -> None:
        """Continue the supervisor, in case something has suspended it."""
        self.process.send_signal(signal.SIGCONT)

    def descendants(self) -> list[Member]:
        if self.subreaper:
            return linux.descendants(self.process.pid)
        from pullcord.work.processes.supervisor import sampled

        return sampled.descendants(self.process.pid)

    def inspect(self, pid: int) -> Member | None:
        if self.subreaper:
            return linux.inspect(pid)
        from pullcord.work.processes.supervisor import sampled

        return sampled.inspect(pid)

    def close(self) -> None:
        """Let the supervisor go. It ends its tree first, if it has one."""
        if self._made_in != os.getpid():  # This is a fork, and the supervisor is its parent's.
            self.socket.close()
            return
        # Unlike a close, this reaches it even if a fork of ours holds the socket too.
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()
        self.nudge()
        try:
            self.process.wait(_EXIT_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


def boot_environment() -> dict[str, str]:
    """The environment for a helper process. Its empty mark shows that it belongs to no call."""
    return {name: os.environ[name] for name in _BOOT_ENV if name in os.environ} | {VARIABLE: ""}


def _psutil_paths() -> list[str]:
    spec = importlib.util.find_spec("psutil")
    return [os.path.dirname(os.path.dirname(spec.origin))] if spec and spec.origin else []
