"""Real node processes on one PostgreSQL journal, each as if on a machine of its own."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import psycopg

from tests.steward.support import ENGINE, Engines, status_when, until

ROOT = Path(__file__).parents[2]


class Cluster:
    """A node's engine has its host's name, so an answer says which node served it."""

    def __init__(self, folder, url):
        self.folder, self.url, self.engines = folder, url, Engines(folder)
        self.nodes = {}

    def configure(self, host, needs=None, *, lease=10, canary="interval = 600"):
        """`needs` has each candidate's gigabytes."""
        (self.folder / host).mkdir(exist_ok=True)
        cards = [
            f'[[steward.candidates]]\nname = "{name}"\ntools = true\nmemory_gb = {gigabytes}\n'
            f"command = {json.dumps([*ENGINE, '--port', '{port}'])}\n"
            f'env = {{ ENGINE_FOLDER = "{self.folder}", ENGINE_NAME = "{host}" }}\n'
            for name, gigabytes in (needs or {"m": 4}).items()
        ]
        head = f'model = "local"\n[limits]\nlease = {lease}\n[steward.canary]\n{canary}\n'
        (self.folder / host / "pullcord.toml").write_text(head + "".join(cards))

    def start(self, host, *command, memory=8, url=None, **settings):
        self.configure(host, **settings)
        kept = {name: value for name, value in os.environ.items() if "PULLCORD_" not in name}
        own = {"PULLCORD_JOURNAL": url or self.url, "TMPDIR": self.folder / host, "PATH": ""}
        with (self.folder / host / "log").open("w") as log:
            self.nodes[host] = subprocess.Popen(
                [sys.executable, "-m", "tests.steward.node", host, str(memory), *command],
                cwd=self.folder / host,
                env=kept | own | {"PYTHONPATH": ROOT},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
            )
        return self.nodes[host]

    async def run(self, host, *command, **settings):
        """A command's exit status and output, on a machine too small for any model."""
        process = self.start(host, *command, memory=1, **settings)
        process.stdin.close()
        await until(lambda: process.poll() is not None)
        return process.returncode, self.log(host)

    async def address(self, host):
        def served():
            assert self.nodes[host].poll() is None, self.log(host)
            return re.search(r" on (http://\S+)\n", self.log(host))

        return (await until(served))[1]

    def log(self, host):
        return (self.folder / host / "log").read_text()

    def starts(self):
        """The pids of the engines that each node has started."""
        pids = {host: [e["pid"] for e in self.engines.seen(host, "start")] for host in self.nodes}
        return {host: each for host, each in pids.items() if each}

    def rows(self, table):
        with psycopg.connect(self.url) as db:
            return db.execute(f"SELECT * FROM {table}").fetchall()

    def close(self):
        for process in self.nodes.values():
            process.kill()
            process.stdin.close()
            process.wait()
        for host in self.nodes:
            assert "Traceback" not in self.log(host), self.log(host)


def host_of(owner):
    return owner and owner.partition(":")[0]


async def held(runtime, by=None, *, among=(), candidate=None, other_than=None):
    """The status, once the model is ready and the nodes `among` have joined."""

    def is_it(status):
        return (
            status.state == "ready"
            and by in (None, host_of(status.owner))
            and candidate in (None, status.placed.candidate)
            and status.placed.pid != other_than
            and set(among) <= {host_of(node.owner) for node in status.nodes}
        )

    return await status_when(runtime, is_it)
