"""Commands under real bubblewrap, on files and sockets that the tests make."""

import os
import pwd
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from msgspec.structs import replace

from pullcord import Outcome, Runtime, UsageError
from pullcord.steward.diagnosis.doctor import examine
from pullcord.tools.results import result_text
from pullcord.work.jobs.job import Order
from pullcord.work.processes.command import CommandWorker
from pullcord.work.processes.sandbox import Sandbox
from pullcord.work.processes.tree import Command
from tests.tools.workspaces.support import fill, run, sh, tools_of
from tests.work.processes.support import printed
from tests.work.support import AMPLE_S, alive, stopped

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The sandbox needs Linux.")
CLEANS_UP = "trap 'sleep 0.1; echo cleaned > done; exit' TERM; sleep 300 & echo ready; wait"


@pytest.fixture
def beside():
    """A folder that the sandbox shows. It empties /tmp, where anything would seem out of reach."""
    with tempfile.TemporaryDirectory(dir="/opt" if os.getuid() == 0 else Path.home()) as folder:
        os.chmod(folder, 0o777)
        (Path(folder) / "root").mkdir()
        yield Path(folder).resolve()


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"echo > /dev/tcp/127.0.0.1/{listener.getsockname()[1]}"


@pytest.mark.parametrize("user", ["ours", "nobody"])
def test_only_the_root_is_in_reach(beside, server, user):
    root = beside / "root"
    fill(beside, {"open": "open", "key": "secret", "root/data/journal": "secret", "root/conf": ""})
    as_user = {}
    if user == "nobody" and os.getuid() == 0:
        nobody = pwd.getpwnam(user)
        as_user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        for path in (beside, *beside.rglob("*")):
            os.chown(path, nobody.pw_uid, nobody.pw_gid)
    hidden = [str(beside / "key"), str(root / "data/journal")]
    sandbox = Sandbox(root=str(root), hidden=hidden, read_only=[str(root / "conf")])

    def works(line, sandbox=None):
        command = Command(argv=("/bin/bash", "-c", line), cwd=str(root), env={})
        argv = (sandbox.around(command) if sandbox else command).argv
        return subprocess.run(argv, cwd=root, capture_output=True, **as_user).returncode == 0

    assert works("echo x > new && echo x > /tmp/scratch && grep open ../open", sandbox)
    assert (root / "new").exists()
    for line in (
        "echo x > ../new",
        "echo x > conf",
        "grep secret ../key",
        "grep secret data/journal",
        "mv data moved && mv moved data",
        server,
    ):
        assert not works(line, sandbox), line
        assert works(line), line
    assert works("grep -E 'CapEff:.0+$' /proc/self/status", sandbox)


async def test_the_network_can_be_allowed(host, root, server):
    assert "refused" in await host.text(tools_of(root)["shell"], command=server)
    assert await host.text(tools_of(root, network=True)["shell"], command=server) == "[exit code 0]"


async def test_a_services_socket_file_is_covered(host, root):
    # Not in `beside`: other tests' sandboxes would cover it too, and fail to start as it goes.
    with socket.socket(socket.AF_UNIX) as service:
        service.bind(str(root / "s"))
        service.listen()
        for sandbox, code in ((True, 1), (False, 0)):
            shell = tools_of(root, sandbox=sandbox)["shell"]
            assert await host.text(shell, command="test -S s") == f"[exit code {code}]"


@pytest.mark.parametrize("journal", ["agents.db", "root/agents.db"])
async def test_the_journal_snapshots_and_keys_are_hidden(beside, journal, monkeypatch):
    monkeypatch.setenv("HOME", str(beside))
    fill(beside, {".ssh/id": "Mark", "root/.env": "Mark", "root/plain": "Mark", "kept/x": "Mark"})
    async with Runtime(beside / journal) as runtime:
        search = sh(f"grep -rls Mark {beside}")
        result = await run(
            runtime, beside / "root", search, hide=[".env"], snapshots=beside / "kept"
        )
        assert result.calls[0].text.splitlines()[:-1] == [f"{beside}/root/plain"]
        result = await run(runtime, beside / "root", search, sandbox=False)
        assert f"{beside / journal}-wal" in result.calls[0].text


async def test_git_works_but_its_hooks_and_our_config_are_read_only(host, root):
    subprocess.run(["git", "init", "-q", root], check=True)
    fill(root, {"pullcord.toml": "", ".git/hooks/sample": ""})
    shell = tools_of(root)["shell"]
    commit = "git add . && git -c user.name=a -c user.email=a@example.com commit -qm first"
    assert await host.text(shell, command=commit) == "[exit code 0]"
    for line in ("echo > .git/hooks/new", "echo >> .git/config", "mv .git x", "rm pullcord.toml"):
        assert (await host.text(shell, command=line)).endswith("[exit code 1]"), line
    assert "only the user may create .mcp.json" in await host.text(shell, command="> .mcp.json")
    assert sorted(os.listdir(root)) == [".git", ".mcp.json.blocked", "pullcord.toml"]


async def test_a_protected_name_is_cleared_though_it_was_a_link_or_blocked_before(host, root):
    fill(root, {"shared.json": "{}", "pullcord.toml.blocked/kept": ""})
    (root / ".mcp.json").symlink_to("shared.json")
    command = "rm .mcp.json; touch .mcp.json pullcord.toml"
    await host.text(tools_of(root)["shell"], command=command)
    assert sorted(os.listdir(root)) == [
        *(".mcp.json.blocked", "pullcord.toml.blocked", "pullcord.toml.blocked.blocked"),
        "shared.json",
    ]


def test_a_pattern_that_would_hide_nothing_is_refused(root):
    with pytest.raises(UsageError, match="not patterns"):
        tools_of(root, hide=["*.pem"])


async def test_cleanup_gets_its_grace_after_the_first_process_has_gone(host, root):
    fill(root, {"job.sh": CLEANS_UP})
    job = host.submit(tools_of(root, grace=AMPLE_S)["shell"], command="bash job.sh; touch next")
    await printed(job)
    verdict = await stopped(job)
    assert verdict.outcome is Outcome.CANCELLED
    assert sorted(os.listdir(root)) == ["done", "job.sh"]
    assert {process.name for process in verdict.ending.processes} <= {"bash", "sleep"}


@pytest.mark.skipif(os.getuid() != 0, reason="The test above is then not run as root.")
async def test_cleanup_gets_its_grace_without_root_too(host, beside):
    (root := beside / "root").chmod(0o777)
    fill(root, {"job.sh": CLEANS_UP})
    line = ("/bin/bash", "-c", "bash job.sh; touch next")
    command = Sandbox(root=str(root)).around(Command(argv=line, cwd=str(root), env={}))
    nobody = pwd.getpwnam("nobody")
    ids = (f"--reuid={nobody.pw_uid}", f"--regid={nobody.pw_gid}", "--clear-groups")
    command = replace(command, argv=(shutil.which("setpriv"), *ids, *command.argv))
    worker = CommandWorker(lambda: command, max_output_bytes=100)
    job = host.executor.submit(Order(id="1", name="shell", worker=worker, grace_s=AMPLE_S))
    await printed(job)
    assert (await stopped(job)).outcome is Outcome.CANCELLED
    assert (root / "done").stat().st_uid == nobody.pw_uid and not (root / "next").exists()


async def test_what_ignores_the_stop_is_killed_and_seen_to_end(host, root):
    command = "setsid bash -c \"trap '' TERM; echo ready; while :; do sleep 1; done\" & wait"
    job = host.submit(tools_of(root, grace=0.05)["shell"], command=command)
    await printed(job)
    listed = job.order.worker.processes()
    assert "bwrap" not in {process.name for process in listed}
    processes = [psutil.Process(each.pid) for each in listed if each.name == "bash"]
    verdict = await stopped(job)
    assert verdict.outcome is Outcome.CANCELLED
    assert len(processes) >= 2 and not any(map(alive, processes))


async def test_a_command_that_ends_by_itself_reads_as_outside(host, root):
    shell = tools_of(root)["shell"]
    assert await host.text(shell, command="echo hi; exit 3") == "hi\n[exit code 3]"
    verdict = await host.run(shell, command="sleep 300 &")
    assert verdict.outcome is Outcome.COMPLETED
    assert "left running were ended" in result_text(verdict)
    assert "bwrap" not in result_text(verdict)


@pytest.mark.parametrize("cause", ["bwrap is not on PATH", "bwrap: no namespaces here"])
async def test_nothing_runs_if_the_sandbox_cannot_start(
    runtime, root, tmp_path, monkeypatch, cause
):
    shutil.copy("/bin/true", root / "bwrap")
    if "namespaces" in cause:
        fill(tmp_path, {"bin/bwrap": f"#!/bin/sh\necho '{cause}' >&2; exit 1"})
        (tmp_path / "bin/bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", f"{root}:{tmp_path / 'bin'}")
    with pytest.raises(UsageError, match=f"{cause}.*sandbox=False"):
        await run(runtime, root, sh("> ran"))
    assert os.listdir(root) == ["bwrap"]
    assert await runtime.conversations() == []
    (root / "bwrap").unlink()
    assert any(cause in finding.message and finding.remedy for finding in await examine(runtime))
