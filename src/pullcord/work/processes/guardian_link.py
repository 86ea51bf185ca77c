"""The runtime's end of the pipe to its guardian process."""

import logging
import os
import subprocess
import sys

from pullcord.work.forks import ForkLock
from pullcord.work.per_process import per_process
from pullcord.work.processes.link import boot_environment

logger = logging.getLogger("pullcord")

_BOOT = "import sys; sys.path += sys.argv[1:]; from supervisor.guardian import serve; serve()"
# The shell exits at once, so the guardian is not a child that the application could wait for.
_IN_THE_BACKGROUND = 'exec 3<&0; "$@" <&3 3<&- &'


class GuardianLink:
    """Tells the guardian which marks belong to running calls. Every method is for any thread.

    It starts the guardian when first needed, and again if that has died.
    """

    def __init__(self) -> None:
        self._lock = ForkLock()  # A fork must not copy a pipe that is still being set up.
        self._marks: set[int] = set()
        self._pipe: int | None = None
        os.register_at_fork(after_in_child=self._close)  # A fork's copy would hold the pipe open.

    def guard(self, mark: int) -> None:
        with self._lock:
            self._marks.add(mark)
            if self._send(f"+{mark}\n"):
                return
            try:
                self._start()
            except (OSError, subprocess.SubprocessError) as error:
                logger.warning("A tool's processes would outlive a killed runtime: %s", error)
            self._send("".join(f"+{each}\n" for each in self._marks))

    def release(self, mark: int) -> None:
        with self._lock:
            self._marks.discard(mark)
            self._send(f"-{mark}\n")

    def _send(self, text: str) -> bool:
        if self._pipe is None:
            return False
        try:
            os.write(self._pipe, text.encode())
        except BlockingIOError:
            logger.warning("Pullcord's guardian process has stopped reading.")
        except BrokenPipeError:
            self._close()
        return self._pipe is not None

    def _start(self) -> None:
        theirs, self._pipe = os.pipe()
        os.set_blocking(self._pipe, False)
        guardian = [sys.executable, "-S", "-P", "-c", _BOOT, os.path.dirname(__file__)]
        try:
            subprocess.run(
                ["/bin/sh", "-c", _IN_THE_BACKGROUND, "sh", *guardian],
                stdin=theirs,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env=boot_environment(),
                start_new_session=True,
                check=True,
            )
        finally:
            os.close(theirs)

    def _close(self) -> None:
        if self._pipe is not None:
            os.close(self._pipe)
            self._pipe = None


@per_process
def guardian() -> GuardianLink:
    return GuardianLink()
