"""A real Temporal server on loopback, for tests and benchmarks."""

import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from tests.cluster.postgres import START_TIMEOUT_S, free_port

_FETCHED = Path(__file__).parents[2] / ".tools/temporal/bin/temporal"


class TemporalServer:
    """Use it with `with`. `stop` and `start` keep its port and its data."""

    def __init__(self):
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self._program = shutil.which("temporal") or _FETCHED
        assert Path(self._program).exists(), "Temporal is not installed: make test-cluster."

    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="pullcord-temporal-"))
        self.start()
        return self

    def __exit__(self, *exception):
        self.stop()
        shutil.rmtree(self._folder, ignore_errors=True)

    def start(self):
        command = [self._program, "server", "start-dev", "--headless", "--ip", "127.0.0.1"]
        command += ["--port", str(self.port), "--namespace", "other"]
        command += ["--db-filename", self._folder / "temporal.db"]
        command += ["--sqlite-pragma", "journal_mode=WAL", "--sqlite-pragma", "synchronous=1"]
        log = self._folder / "log"
        with log.open("wb") as output:
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
        self.pid = self._process.pid
        give_up_at = time.monotonic() + START_TIMEOUT_S
        while self._process.poll() is None and time.monotonic() < give_up_at:
            if self.address in log.read_text() or f"localhost:{self.port}" in log.read_text():
                probe = self.command("operator", "cluster", "health", check=False)
                if "SERVING" in probe:
                    return
            time.sleep(0.02)
        self.stop()
        raise AssertionError(f"Temporal did not start:\n{log.read_text()}")

    def stop(self):
        self._process.kill()
        self._process.wait(START_TIMEOUT_S)

    def forget(self):
        """While it is stopped."""
        for file in self._folder.glob("temporal.db*"):
            file.unlink()

    def command(self, *words, check=True):
        """What Temporal's own command prints."""
        command = [self._program, *words, "--address", self.address]
        done = subprocess.run(command, capture_output=True, text=True, timeout=START_TIMEOUT_S)
        assert not (check and done.returncode), done.stderr
        return done.stdout
