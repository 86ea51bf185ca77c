"""A journal that is deleted, moved or replaced while a turn runs."""

import os
import shutil
import subprocess
import sys

import pytest

from pullcord import JournalError, Runtime
from pullcord.journal.sqlite import files
from pullcord.runtime.hosting import hosting
from tests.durability.charging import agent_fixture as agent_fixture
from tests.durability.charging import effects_fixture as effects_fixture
from tests.durability.support import checked, soon, sql

pytestmark = pytest.mark.sqlite


def shell(command):
    """In another process, since this one would lose SQLite's locks by closing the file."""
    return lambda path: subprocess.run(command, shell=True, check=True, cwd=path.parent)


FAULTS = {
    "deleted": (os.remove, "was deleted or moved"),
    "folder deleted": (lambda path: shutil.rmtree(path.parent), "was deleted or moved"),
    "folder moved": (lambda path: path.parent.rename(f"{path.parent}2"), "was deleted or moved"),
    "renamed": (shell("mv journal.db other.db"), "was deleted or moved"),
    "replaced": (shell("mv backup.db journal.db"), "was replaced"),
    "copied over": (shell("cp backup.db journal.db"), "was written over"),
    "emptied": (shell(": > journal.db"), "was written over"),
    "log deleted": (shell("rm journal.db-wal"), "lost its -wal file"),
    "log replaced": (shell("cp journal.db-wal a && mv a journal.db-wal"), "lost its -wal file"),
    "log emptied": (shell(": > journal.db-wal"), "lost its -wal file"),
    "index deleted": (shell("rm journal.db-shm"), "lost its -shm file"),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data" / "journal.db"


@pytest.mark.parametrize("fault", FAULTS)
async def test_no_further_tool_runs_and_nothing_is_said_to_be_stored(
    path, agent, gate, effects, fault, monkeypatch
):
    monkeypatch.setattr(files, "INDEX_CHECK_S", 0)
    do, cause = FAULTS[fault]
    async with Runtime(path, profile="permissive") as runtime:
        sql(path, f"VACUUM INTO '{path.parent}/backup.db'")
        turn = await runtime.start(agent, "Go")
        await soon(gate.entered)
        do(path)
        left = sorted(path.parent.parent.rglob("*"))
        gate.opened.set()
        result = await soon(turn.result())
        assert (result.status, result.checkpointed, effects) == ("failed", False, [])
        assert cause in result.error.message
        for refused in runtime.start(agent, "Again"), runtime.conversations():
            with pytest.raises(JournalError, match=cause):
                await refused
        assert sorted(path.parent.parent.rglob("*")) == left, "No empty journal takes its place."


async def test_a_moved_file_keeps_its_turns_and_its_replacement_is_not_spoilt(path, scripted):
    async with Runtime(path) as runtime:
        sql(path, f"VACUUM INTO '{path.parent}/backup.db'")
        await scripted(["One."])[0].run("Go", runtime=runtime)
        shell("mv journal.db moved.db && mv backup.db journal.db")(path)
    for file, turns in (path, 0), (path.with_name("moved.db"), 1):
        assert sql(file, "PRAGMA integrity_check") == [("ok",)]
        assert sql(file, "SELECT count(*) FROM turns") == [(turns,)]


async def test_a_newcomer_is_told_that_another_program_holds_the_remains(path):
    async with Runtime(path):
        os.remove(f"{path}-wal")
        program = f"import pullcord.journal.sqlite.database as d; d.connect({str(path)!r})"
        ran = subprocess.run([sys.executable, "-c", program], capture_output=True, check=False)
    assert b"while another program had it open" in ran.stderr


async def test_a_busy_journal_is_checked_with_two_system_calls_a_commit(path, monkeypatch):
    monkeypatch.setattr(files, "INDEX_CHECK_S", 600)
    async with Runtime(path) as runtime:
        journal, real, calls = await hosting.journal_of(runtime), os.stat, []
        await journal.write(lambda store: None)
        with monkeypatch.context() as patch:
            patch.setattr(os, "stat", lambda *a, **k: calls.append(str(a[0])) or real(*a, **k))
            await journal.write(lambda store: None)
    assert calls == [str(path), f"{path}-wal"]


async def test_a_copy_is_noticed_right_after_a_checkpoint(path, scripted):
    async with Runtime(path) as runtime:
        sql(path, f"VACUUM INTO '{path.parent}/backup.db'")
        journal, size = await hosting.journal_of(runtime), path.stat().st_size
        await journal.write(lambda store: store.db.execute("PRAGMA wal_autocheckpoint = 1"))
        await scripted(["One."])[0].run("Go", runtime=runtime)
        assert path.stat().st_size > size
        shell("cp backup.db journal.db")(path)
        with pytest.raises(JournalError, match="was written over"):
            await journal.write(lambda store: None)


async def test_a_fork_does_not_hide_it(path, agent):
    async with Runtime(path) as runtime:
        if (child := os.fork()) == 0:
            os._exit(0)
        os.waitpid(child, 0)
        shutil.rmtree(path.parent)
        with pytest.raises(JournalError, match="was deleted"):
            await runtime.start(agent, "Go")
    assert not path.parent.exists()


async def test_a_new_runtime_works_after_the_journal_was_deleted(path, scripted):
    agent, _ = scripted(["One.", "Two."])
    async with Runtime(path) as runtime:
        await agent.run("Go", runtime=runtime)
        path.unlink()
    async with Runtime(path) as runtime:
        assert (await agent.run("Go", runtime=runtime)).checkpointed


UPKEEP = """
import sqlite3, sys
db = sqlite3.connect("journal.db", isolation_level=None, timeout=30)
db.backup(sqlite3.connect("backup.db"))
db.execute("VACUUM")
db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
db.close()  # It would delete the log, had the runtime lost its locks.
"""


async def test_ordinary_upkeep_is_no_fault(path, agent, gate, effects):
    link = path.parent.with_name("link.db")
    link.symlink_to(path)
    async with Runtime(link) as runtime:
        turn = await runtime.start(agent, "Go")
        await soon(gate.entered)
        subprocess.run([sys.executable, "-Sc", UPKEEP], cwd=path.parent, check=True)
        await runtime.conversations()
        shell("touch journal.db* other && chmod 640 journal.db && ln journal.db hard")(path)
        gate.opened.set()
        result = await checked(runtime, turn)
    assert (result.output, result.checkpointed, effects) == ("Done.", True, ["charged"])


async def test_checkpoints_that_race_the_check_are_no_fault(path):
    def write(store):
        store.db.execute("PRAGMA wal_autocheckpoint = 1")
        store.leases.renew(busy.owner, 60)

    async with Runtime(path) as one, Runtime(path) as other:
        busy, reading = await hosting.journal_of(one), await hosting.journal_of(other)
        reads = 0
        for _ in range(40):
            writing = busy.submit(write)
            while not writing.done():
                reads += await reading.read(lambda store: 1)
            writing.result()
    assert reads


async def test_a_program_that_copies_its_own_journal_is_told_how_that_lost_the_log(path):
    async with Runtime(path) as runtime:
        # The whole folder, since newer SQLite keeps the log while the -shm file's locks hold.
        shutil.copytree(path.parent, path.parent.with_name("copy"))
        look = "import sqlite3, sys; sqlite3.connect(sys.argv[1]).execute('SELECT * FROM turns')"
        subprocess.run([sys.executable, "-c", look, path], check=True)
        with pytest.raises(JournalError, match=r"lost its -wal .* this program read or copied"):
            await runtime.conversations()
