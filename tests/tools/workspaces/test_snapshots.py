"""What a turn changed in a workspace, and what an undo puts back."""

import os
import shlex
import shutil
import sqlite3
import subprocess
import sys
import threading
import time

import psutil
import pytest

from pullcord import Agent, NotFound, PullcordError, Runtime, events, tool
from pullcord.runtime.undo import files
from pullcord.testing import Call, Hold, ScriptedModel
from pullcord.tools import workspace
from pullcord.tools.workspaces.snapshots import scan
from pullcord.tools.workspaces.snapshots.recorder import Recorder
from pullcord.tools.workspaces.snapshots.states import MAX_FILE_BYTES
from tests.runtime.support import first
from tests.tools.workspaces.support import edit, fill, run, sh, states, tree, write
from tests.work.support import AMPLE_S, Flag, until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The sandbox needs Linux.")


@pytest.fixture(autouse=True)
def patient_receipts(monkeypatch):
    monkeypatch.setattr(files, "RECEIPT_WAIT_S", AMPLE_S)


@pytest.fixture
def before(root):
    fill(root, {"a": "a\n", "b": "b\n", "dir/c": "c\n", ".gitignore": "*.log\nbuild/\n"})
    return tree(root)


@pytest.fixture
def start(runtime, root):
    """Starts a turn, and returns it once a command has made the file `ready`."""
    models = []

    async def start(*steps, **options):
        models.append(ScriptedModel([*steps, Hold()]).__enter__())
        agent = Agent(models[-1].model, tools=[workspace(root, approval=False, **options)])
        turn = await runtime.start(agent, "Go")
        await until((root / "ready").exists)
        return turn

    yield start
    for model in models:
        model.__exit__(None, None, None)


def changes(receipt):
    return {file.path: file.change for file in receipt.files}


async def test_a_command_that_is_killed_halfway_is_listed_and_taken_back(start, root, before):
    damage = "rm -r dir; chmod 700 b; ln -s a link; mkdir empty; > ready; trap '' TERM; sleep 300"
    turn = await start(edit("a", "a", "z"), write("new/file", "x"), sh(damage), grace=0)
    receipt = await turn.cancel(undo=True)
    assert receipt.confirmed and receipt.files_complete
    assert changes(receipt) == {
        **dict.fromkeys(["a", "b"], "changed"),
        **dict.fromkeys(["dir", "dir/c"], "deleted"),
        **dict.fromkeys(["empty", "link", "new", "new/file", "ready"], "created"),
    }
    assert receipt.undo.complete and states(receipt.undo).keys() == changes(receipt).keys()
    assert tree(root) == before
    assert (await turn.result()).receipt.files == receipt.files


@pytest.mark.parametrize(
    "command",
    [
        "rm a; mkdir a; > a/x; rm -r dir; ln -s .. dir",
        "touch -r a /tmp/t; echo z > a; touch -r /tmp/t a",
        "mv dir old; mkdir dir; cp a dir/c; chmod 555 dir old; chmod 700 .",
        "ln a hard; echo more >> hard; chmod 0 b; mv b $'\\xff\\n'",
        f"truncate -s {MAX_FILE_BYTES + 1} a; echo b >> .gitignore; rm b; mkfifo b",
        "chmod 0 a; rm -rf ./* .gitignore",
    ],
)
async def test_any_change_to_covered_files_is_undone(runtime, root, before, command):
    result = await run(runtime, root, sh(f"set -e; {command}"))
    assert result.calls[0].text == "[exit code 0]" and tree(root) != before
    assert (await runtime.undo(result.id)).complete
    assert tree(root) == before


async def test_what_a_person_changed_is_left_alone(runtime, root, before):
    @tool(read_only=True)
    def pause() -> None:
        fill(root, {"b": "between", "other": "theirs"})

    steps = [sh("echo 1 | tee a b dir/c made"), Call("pause"), sh("echo 2 > b; mkdir d")]
    result = await run(runtime, root, *steps, tools=[pause])
    fill(root, {"a": "theirs", "d/theirs": ""})
    (root / "made").chmod(0o700)
    theirs = tree(root)
    report = await runtime.undo(result.id)
    assert states(report) == {
        **dict.fromkeys(["a", "b", "d", "made"], "conflict"),
        "dir/c": "undone",
    }
    assert not report.complete and tree(root) == theirs | {"dir/c": before["dir/c"]}

    fill(root, {"a": "1\n", "dir/c": "1\n"})
    assert states(await runtime.undo(result.id))["a"] == "undone"
    assert (root / "dir/c").read_text() == "1\n"


async def test_a_person_may_prefer_a_state_that_the_turn_passed_through(runtime, root, before):
    result = await run(runtime, root, write("a", "1"), sh("rm b"), write("a", "2"), write("b", "2"))
    fill(root, {"a": "1"})
    (root / "b").unlink()
    theirs = tree(root)
    assert states(await runtime.undo(result.id)) == dict.fromkeys("ab", "conflict")
    assert tree(root) == theirs


@pytest.mark.parametrize("folder", [".", "dir"])
async def test_a_file_whose_folder_was_moved_is_not_taken_for_gone(runtime, root, before, folder):
    result = await run(runtime, root, write("dir/new", ""))
    (root / folder).rename(aside := root.parent / "aside")
    assert states(await runtime.undo(result.id)) == {"dir/new": "conflict"}
    aside.rename(root / folder)
    assert (await runtime.undo(result.id)).complete and tree(root) == before


@pytest.mark.parametrize("then", ["true", "rm a"])
async def test_a_write_through_a_hard_link_that_leads_out_is_unknown(runtime, root, before, then):
    os.link(root / "a", root.parent / "outside")
    os.link(root / "b", root / "inside")
    before = tree(root)
    result = await run(runtime, root, sh(f"echo more | tee -a a b; {then}"))
    report = await runtime.undo(result.id)
    assert states(report) == {"a": "unknown", "b": "undone", "inside": "undone"}
    assert tree(root) == before


async def test_an_archive_of_what_no_snapshot_covers_is_kept(runtime, root, before):
    fill(root, {"build/data": "only copy"})
    steps = [sh("tar czf data.tgz build; echo text > new"), sh("rm -r build")]
    result = await run(runtime, root, *steps)
    report = await runtime.undo(result.id)
    assert states(report) == {"build": "irreversible", "data.tgz": "irreversible", "new": "undone"}
    assert (root / "data.tgz").exists()


async def test_turns_come_off_in_reverse_and_not_out_of_order(runtime, root, before):
    one = await run(runtime, root, edit("a", "a", "1"), conversation="c")
    two = await run(runtime, root, sh("echo 2 > a"), conversation="c")
    assert states(await runtime.undo(one.id)) == {"a": "conflict"}
    assert (await runtime.undo(two.id)).complete and (await runtime.undo(one.id)).complete
    assert tree(root) == before


async def test_what_is_not_covered_is_named_and_never_lost(runtime, root, before):
    fill(root, {"old.log": "only copy", "same.log": "", "build/x": "", ".env": "key", "big": ""})
    os.truncate(root / "big", MAX_FILE_BYTES + 1)
    command = "mv old.log kept; echo >> big; rm -r build; > .env; echo 1 > a"
    result = await run(
        runtime, root, sh(command), write("new.log", ""), hide=[".env"], sandbox=False
    )
    report = await runtime.undo(result.id)
    assert states(report) == {
        **dict.fromkeys([".env", "big", "build", "kept", "new.log", "old.log"], "irreversible"),
        "a": "undone",
        "shell": "unknown",
    }
    assert (root / "kept").read_text() == "only copy"


@pytest.mark.parametrize("options", [{"sandbox": False}, {"network": True}, {"snapshots": False}])
async def test_a_command_that_could_reach_further_is_never_wholly_undone(runtime, root, options):
    result = await run(runtime, root, sh("true"), **options)
    assert not (await runtime.undo(result.id)).complete


async def test_the_users_repository_is_only_ever_reported(runtime, root, before):
    git = "git -c user.name=a -c user.email=a@example.com"
    subprocess.run(f"git init -q; git add .; {git} commit -qm 1", shell=True, cwd=root, check=True)
    before = tree(root)
    result = await run(runtime, root, sh("echo 1 > a; git status"))
    assert (await runtime.undo(result.id)).complete and tree(root) == before
    result = await run(
        runtime, root, sh("chmod +t .git"), sh(f"chmod -t .git; echo 1 > a; {git} commit -qam 2")
    )
    committed = tree(root / ".git")
    assert states(await runtime.undo(result.id)) == {".git": "irreversible", "a": "undone"}
    assert tree(root / ".git") == committed


async def test_a_folder_that_cannot_be_read_is_not_vouched_for(runtime, root, monkeypatch):
    monkeypatch.setattr(scan, "_MAX_DEPTH", 1)
    fill(root, {"a/b/c": ""})
    result = await run(runtime, root, sh("> a/b/new"))
    assert states(await runtime.undo(result.id)) == {"a/b": "irreversible"}


async def test_a_journal_or_database_in_the_root_is_never_copied_or_restored(root, before):
    database = sqlite3.connect(root / "app.db", isolation_level=None)
    database.execute("BEGIN EXCLUSIVE")
    async with Runtime(root / "agents.db") as runtime:
        result = await run(runtime, root, sh("rm a"))
        assert states(await runtime.undo(result.id)) == {"a": "undone"}
    probe = "import sqlite3; sqlite3.connect('app.db', timeout=0).execute('BEGIN EXCLUSIVE')"
    ran = subprocess.run([sys.executable, "-c", probe], cwd=root, capture_output=True)
    database.close()
    assert b"locked" in ran.stderr


async def test_files_and_tools_are_undone_in_one_order(runtime, root, before):
    seen = []

    @tool(undo=lambda call: seen.append((root / "a").read_text()))
    def deploy() -> None:
        pass

    steps = [write("a", "1"), Call("deploy"), sh("echo 2 > a")]
    result = await run(runtime, root, *steps, tools=[deploy])
    assert (await runtime.undo(result.id)).complete
    assert seen == ["1"] and tree(root) == before


@pytest.mark.parametrize("command", ["echo more >> dir/c", "rm -r dir"])
async def test_what_a_command_changes_just_before_a_write_is_not_lost(
    runtime, root, before, monkeypatch, command
):
    real = Recorder.begin_write

    def begin_write(self, key):
        real(self, key)
        subprocess.run(command, shell=True, cwd=root)  # As if by the command that is running.

    monkeypatch.setattr(Recorder, "begin_write", begin_write)
    steps = [sh("> ready; sleep 300", background=True), sh("until rm ready; do :; done")]
    result = await run(runtime, root, *steps, write("dir/c", "1"), background=True)
    assert (await runtime.cancel(result.id, undo=True)).undo.complete
    assert tree(root) == before


async def test_a_write_stays_the_turns_if_the_scan_after_it_is_cut_short(
    runtime, root, before, monkeypatch
):
    real_begin, real_run, failures = Recorder.begin_write, scan.Scan.run, []

    def begin_write(self, key):
        """The command ends after the write's first scan, and before the file is replaced."""
        real_begin(self, key)
        (command,) = (call.key for call in self.store.open_calls() if call.key != key)
        (root / "go").touch()
        while self.is_running(command):
            time.sleep(0.001)
        time.sleep(0.02)  # A tick of the file system's clock.
        failures.append(OSError("As if by a stop or a crash"))

    def run_scan(self):
        if failures:
            raise failures.pop()
        return real_run(self)

    monkeypatch.setattr(Recorder, "begin_write", begin_write)
    monkeypatch.setattr(scan.Scan, "run", run_scan)
    steps = [sh("> ready; until rm go; do :; done", background=True)]
    steps += [sh("until rm ready; do :; done"), write("a", "1")]
    result = await run(runtime, root, *steps, background=True)
    assert states((await runtime.cancel(result.id, undo=True)).undo) == {"a": "undone"}
    assert tree(root) == before


WRITES_THROUGH_A_MAPPING = """
import mmap, os, time
with open("dir/c", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
    mapped[0] = mapped[0]  # Only this first store moves the ctime.
    time.sleep(0.05)
    open("ready", "x").close()
    while not os.path.exists("go"):
        time.sleep(0.001)
    mapped[0] = 0x21
"""


async def test_a_write_that_lands_after_its_ctime_was_scanned_is_found(runtime, root, before):
    command = shlex.join([sys.executable, "-c", WRITES_THROUGH_A_MAPPING])
    steps = [sh(command, background=True), sh("until rm ready; do :; done"), sh("> go")]
    wait = sh("until grep -q '!' dir/c; do :; done")
    result = await run(runtime, root, *steps, wait, background=True, sandbox=False)
    report = (await runtime.cancel(result.id, undo=True)).undo
    assert states(report).get("dir/c") == "undone"
    assert tree(root) == before


async def test_another_turns_command_at_the_same_time_is_a_conflict(runtime, start, root, before):
    turn = await start(sh("> ready; sleep 300"))
    written = await run(runtime, root, write("b", "1"))
    shared = await run(runtime, root, sh("echo 1 > a"))
    assert states(await runtime.undo(written.id)) == {"b": "undone"}
    assert states(await runtime.undo(shared.id)) == {"a": "conflict"}
    assert states((await turn.cancel(undo=True)).undo) == {"a": "conflict", "ready": "undone"}


async def test_a_background_command_must_end_first_and_owns_only_its_turns_time(
    runtime, root, before
):
    steps = [sh("rm a; sleep 300", background=True), sh("while [ -e a ]; do sleep 0.01; done")]
    result = await run(runtime, root, *steps, background=True)
    assert not (await runtime.undo(result.id)).complete and not (root / "a").exists()
    ended_ns = (await runtime.log(result.id))[-1].at * 1e9
    await until(lambda: fill(root, {"b": "theirs"}) or (root / "b").stat().st_ctime_ns > ended_ns)
    receipt = await runtime.cancel(result.id, undo=True)
    assert states(receipt.undo) == {"a": "undone", "b": "conflict"}


DIES_IN_A_COMMAND = """
import sys
from pullcord import Agent
from pullcord.testing import Call, ScriptedModel
from pullcord.tools import workspace

command = "trap 'sleep 0.2; rm b; exit' TERM; echo 1 > a; > ready; sleep 300 & wait"
with ScriptedModel([Call("shell", {"command": command})]) as scripted:
    tools = [workspace(sys.argv[1], approval=False, grace=60)]
    Agent(scripted.model, tools=tools).run_sync("Go", turn_id="t")
"""


async def test_after_a_crash_the_undo_waits_for_the_commands_last_write(runtime, root, before):
    with subprocess.Popen([sys.executable, "-c", DIES_IN_A_COMMAND, root]) as owner:
        await until((root / "ready").exists)
        owner.kill()
    report = await runtime.undo("t")
    assert states(report) == dict.fromkeys(["a", "b", "ready"], "undone")
    assert report.complete and tree(root) == before


async def test_after_a_crash_a_persons_later_work_is_not_put_down_to_the_command(
    runtime, root, before
):
    with subprocess.Popen([sys.executable, "-c", DIES_IN_A_COMMAND, root]) as owner:
        await until((root / "ready").exists)
        owner.kill()
    (record,) = (root.parent / "snapshots").glob("*/*.end")
    await until(lambda: len(record.read_text().split()) == 2)
    ended_ns = int(record.read_text().split()[1])
    await until(lambda: fill(root, {"a": "theirs"}) or (root / "a").stat().st_ctime_ns > ended_ns)
    assert states(await runtime.undo("t")) == {"a": "conflict", "b": "undone", "ready": "undone"}


async def test_a_command_whose_supervisor_was_killed_is_unknown(start, root, before):
    turn = await start(sh("> ready; sleep 300"))
    (supervisor,) = [
        child
        for child in psutil.Process().children()
        if child.name() == "pullcord-super" and any(c.name() == "bwrap" for c in child.children())
    ]
    supervisor.kill()
    await first(turn, events.CallEnded)
    receipt = await turn.cancel(undo=True)
    assert not receipt.files_complete and states(receipt.undo)["shell"] == "unknown"


@pytest.mark.parametrize("lost", ["*", "*/snapshots.db*"])
async def test_lost_snapshots_are_unknown(runtime, root, before, lost):
    result = await run(runtime, root, sh("rm a"))
    for path in (root.parent / "snapshots").glob(lost):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert states(await runtime.undo(result.id)) == {"shell": "unknown"}
    with pytest.raises(PullcordError, match="snapshots are gone"):
        await runtime.diff(result.id)


async def test_no_command_runs_without_its_snapshot(runtime, root, before):
    (root.parent / "snapshots").write_text("")
    result = await run(runtime, root, [sh("rm a"), write("b", "")])
    assert [call.outcome for call in result.calls] == ["not_started"] * 2
    assert "snapshots of" in result.calls[0].text and tree(root) == before


@pytest.mark.parametrize("held", [1, 2], ids=["before", "after"])
async def test_a_stop_waits_for_no_scan(runtime, root, before, monkeypatch, held):
    scanning, go_on, count, real = Flag(), threading.Event(), iter(range(1, 99)), scan.Scan.run

    def run_slowly(self):
        if next(count) == held:
            scanning.set()
            go_on.wait(60)
        return real(self)

    monkeypatch.setattr(scan.Scan, "run", run_slowly)
    if held == 2:
        monkeypatch.setattr(files, "RECEIPT_WAIT_S", 0)
    with ScriptedModel([sh("rm a")]) as scripted:
        agent = Agent(scripted.model, tools=[workspace(root, approval=False)])
        turn = await runtime.start(agent, "Go")
        await scanning
        receipt = await turn.cancel()
        go_on.set()
    assert receipt.confirmed and receipt.files_complete == (held == 1)
    assert receipt.work[0].outcome == {1: "not_started", 2: "completed"}[held]
    assert (await runtime.undo(turn.id)).complete and tree(root) == before


async def test_the_diff_of_an_edit_before_its_approval_and_of_the_turn(
    runtime, other, root, before
):
    steps = [edit("a", "a", "z"), edit("a", "nope", ""), sh("rm b; chmod 700 dir; > x.log"), "Ok."]
    previews = []

    async def approve(request):
        previews.append(await other.diff(request.id))
        return True

    with ScriptedModel(steps) as scripted:
        agent = Agent(scripted.model, tools=[workspace(root)])
        result = await agent.run("Go", runtime=runtime, approve=approve)
    edited = "--- a/a\n+++ b/a\n@@ -1 +1 @@\n-a\n+z\n"
    assert previews[0] == edited == await other.diff(f"{result.id}.1")
    assert "would fail" in previews[1] and previews[2] == ""
    assert await other.diff(result.id) == (
        f"{edited}--- a/b\n+++ /dev/null\n@@ -1 +0,0 @@\n-b\n"
        f"# dir: folder with mode {before['dir'][0] & 0o777:o} became folder with mode 700\n"
        "# x.log was created; snapshots do not hold its contents.\n"
    )
    with pytest.raises(NotFound):
        await other.diff(result.id, principal="bob")


def stored_bytes(root):
    return sum(path.stat().st_size for path in (root.parent / "snapshots").glob("*/*.db*"))


async def test_deleting_a_conversation_frees_its_snapshots_and_no_others(runtime, root, before):
    fill(root, {"big": os.urandom(2 << 20), "kept": os.urandom(1 << 20)})
    await run(runtime, root, sh("rm big"), conversation="one")
    two = await run(runtime, root, sh("rm kept"))
    assert stored_bytes(root) > 3 << 20
    await runtime.delete("one")
    assert 1 << 20 < stored_bytes(root) < 2 << 20
    assert (await runtime.undo(two.id)).complete
    await runtime.prune(older_than=0)
    assert stored_bytes(root) < 1 << 18


async def test_a_journal_in_memory_leaves_no_snapshots(root):
    fill(root, {"big": os.urandom(1 << 20)})
    async with Runtime(":memory:") as runtime:
        assert (await runtime.undo((await run(runtime, root, sh("rm big"))).id)).complete
    assert stored_bytes(root) < 1 << 18


async def test_an_undo_is_done_again_if_a_later_turns_undo_brought_its_change_back(
    runtime, root, before
):
    one = await run(runtime, root, write("a", "one\n"), conversation="c")
    two = await run(runtime, root, write("a", "a\n"), conversation="c")
    for turn in (one, two):
        assert (await runtime.undo(turn.id)).complete
    assert (root / "a").read_text() == "one\n"
    assert (await runtime.undo(one.id)).complete
    assert tree(root) == before
