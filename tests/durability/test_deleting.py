"""Deleted means gone from the raw bytes of every file, or the caller is told what remains."""

import asyncio
import contextlib
import logging
import random
import subprocess
import sys
import zlib

import pytest

from pullcord import Agent, Document, Image
from pullcord.core import ids
from pullcord.journal.sqlite import erasing
from pullcord.journal.tables.schema import MIGRATIONS
from pullcord.runtime.api.runtime import lifecycle_of
from pullcord.runtime.control import deleting, housekeeping
from pullcord.runtime.log import checkpoints
from pullcord.runtime.single import Caller
from pullcord.server import create_app
from pullcord.testing import Call, ScriptedModel
from pullcord.tools import workspace
from tests.runtime.support import add
from tests.server.support import hosted, make_key

SECRET = "zq7secret"
READER = """
import sqlite3, sys
db = sqlite3.connect(sys.argv[1], isolation_level=None)
db.execute("BEGIN")
print(db.execute("SELECT count(*) FROM events").fetchone(), flush=True)
sys.stdin.read()
"""


@pytest.fixture
def agent():
    with ScriptedModel(lambda _: "Noted.") as scripted:
        yield Agent(scripted.model)


def holders(folder, text=SECRET):
    """The names of the files that have the text. Reading one here would drop SQLite's locks."""
    command = ["grep", "-rlaF", text, folder]
    found = subprocess.run(command, capture_output=True, text=True, check=False)
    assert found.returncode in (0, 1), found.stderr
    return sorted(line.rpartition("/")[2] for line in found.stdout.splitlines())


async def delete(runtime, name):
    """What remains, apart from what always does in PostgreSQL."""
    remnants = []
    assert await runtime.delete(name, on_remnant=remnants.append) is None
    shared = lifecycle_of(runtime).services.journal.shared
    assert [each.kind for each in remnants].count("database") == shared
    return [(each.kind, each.where) for each in remnants if each.kind != "database"]


async def filled_tables(runtime):
    made = (each.split() for migration in MIGRATIONS for each in migration)
    tables = {words[2] for words in made if words[:2] == ["CREATE", "TABLE"]}

    def read(store):
        return {t for t in tables if store.db.execute(f"SELECT 1 FROM {t} LIMIT 1").fetchone()}

    return await lifecycle_of(runtime).services.journal.read(read)


@contextlib.contextmanager
def reading(path):
    command = [sys.executable, "-c", READER, path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as reader:
        assert reader.stdout.readline()
        yield


@pytest.mark.parametrize("how", ["delete", "prune"])
async def test_no_table_and_no_file_keeps_anything(runtime, other, tmp_path, how):
    def long() -> str:
        return f"{SECRET} " * 20_000

    (root := tmp_path / "root").mkdir()
    write = Call("write_file", {"path": f"{SECRET}.txt", "content": SECRET})
    steps = [[Call("long"), write, Call("helper", {"prompt": SECRET})], SECRET, SECRET]
    with ScriptedModel(lambda r: steps[r.index] if r.index < 3 else SECRET) as scripted:
        helper = Agent(scripted.model, name="helper")
        tools = [long, helper, workspace(root, approval=False, sandbox=False)]
        agent = Agent(scripted.model, instructions=SECRET, tools=tools)
        files = Image(SECRET.encode(), "image/png"), Document(SECRET.encode(), "text/plain")
        options = {"runtime": runtime, "conversation": "c"}
        await agent.run([SECRET, *files], metadata={"note": SECRET}, **options)
        while "checkpoints" not in await filled_tables(runtime):
            last = await agent.run(SECRET, **options)
    await runtime.rewind("c", before=last.id)
    journal = lifecycle_of(runtime).services.journal
    await journal.write(lambda s: s.history.set_title(s.conversation("local", "c")[0].key, SECRET))
    (root / f"{SECRET}.txt").unlink()
    assert await filled_tables(runtime) >= {"events", "requests", "results", "media", "titles"}
    packed = zlib.compress(SECRET.encode(), 1)
    snapshots = [*(tmp_path / "snapshots").rglob("snapshots.db*")]
    assert packed in subprocess.check_output(["cat", *snapshots])
    assert journal.shared or "journal.db-wal" in holders(tmp_path)

    if how == "delete":
        assert await delete(other, "c") == [("workspace", str(root))]
    else:
        assert await other.prune(older_than=0, on_remnant=lambda _: None) == 1
    assert await filled_tables(runtime) <= {"owners", "owner_clocks"}
    assert holders(tmp_path) == []
    assert packed not in subprocess.check_output(["cat", *snapshots])


@pytest.mark.sqlite
async def test_a_reader_in_another_process_is_reported_and_the_next_prune_finishes(
    runtime, agent, journal_path, monkeypatch
):
    monkeypatch.setattr(erasing, "READER_WAIT_S", 0.05)
    await agent.run(SECRET, runtime=runtime, conversation="c")
    with reading(journal_path):
        assert await delete(runtime, "c") == [("log", str(journal_path))]
        assert holders(journal_path.parent) != []
        assert (await agent.run("Still writable?", runtime=runtime)).output == "Noted."
    monkeypatch.undo()
    remnants = []
    assert await runtime.prune(older_than=3600, on_remnant=remnants.append) == 0
    assert (remnants, holders(journal_path.parent)) == ([], [])


@pytest.mark.sqlite
async def test_rows_that_sqlite_had_moved_leave_no_fragments(runtime, journal_path, monkeypatch):
    def churn(store):
        chance = random.Random(1)
        for seq in range(3000):
            turn = seq // 20 + chance.randrange(10)
            body = ("other" if turn % 3 else SECRET) * chance.randrange(3, 100)
            store.db.execute("INSERT INTO events VALUES (?, ?, '', ?)", (-turn, seq, body))
        store.db.execute("DELETE FROM events WHERE turn % 3 = 0 AND turn <= 0")

    await lifecycle_of(runtime).services.journal.write(churn)
    for name in "ab":
        async with runtime.track(conversation=name):
            pass
    with monkeypatch.context() as patch:
        patch.setattr(erasing, "MAX_REWRITE_BYTES", 0)
        assert ("fragments", str(journal_path)) in await delete(runtime, "a")
        assert holders(journal_path.parent) == ["journal.db"]
    assert await delete(runtime, "b") == [("framework", "b")]
    assert holders(journal_path.parent) == []


async def test_forks_are_named_even_when_the_one_between_has_gone(runtime, agent):
    result = await agent.run([SECRET, Image(b"x", "image/png")], runtime=runtime, conversation="c")
    child = await runtime.fork("c", after=result.id)
    result = await agent.run("On", runtime=runtime, conversation=child)
    grandchild = await runtime.fork(child, after=result.id)
    assert ("fork", grandchild) in await delete(runtime, child)
    assert await delete(runtime, "c") == [("fork", grandchild)]
    result = await agent.run("On", runtime=runtime, conversation=grandchild)
    assert result.messages[0].parts[1].data == b"x"
    assert await delete(runtime, grandchild) == []


async def test_the_command_names_what_remains(runtime, agent):
    result = await agent.run(SECRET, runtime=runtime, conversation="c")
    await runtime.fork("c", after=result.id, name="twig")
    command = [sys.executable, "-m", "pullcord", "delete", "c"]
    done = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "Deleted c.\n")
    assert "Not deleted: The conversation 'twig' began with a copy" in done.stderr


async def test_a_client_that_is_no_operator_is_told_of_no_path(runtime, agent, monkeypatch):
    monkeypatch.setattr(erasing, "MAX_REWRITE_BYTES", 0)
    await agent.run(SECRET, runtime=runtime, conversation="c", principal="alice")
    key = await make_key(runtime, "alice")
    async with hosted(create_app([agent], runtime=runtime)) as server, server.http(key) as http:
        reply = await http.post("/v1/conversations/delete", json={"conversation": "c"})
    (remnant,) = reply.json()["remnants"]
    assert remnant["kind"] in ("fragments", "database")
    assert lifecycle_of(runtime).services.journal.location not in reply.text


async def test_a_shared_file_goes_with_its_last_conversation(runtime, agent, caplog):
    for name in "abc":
        await agent.run(Image(b"x", "image/png"), runtime=runtime, conversation=name)
    assert await delete(runtime, "a") in ([("attachment", "b")], [("attachment", "c")])
    with caplog.at_level(logging.WARNING, "pullcord"):
        await runtime.delete("b")
    assert "Not deleted: An image or document is kept, because 'c' has it too." in caplog.text
    assert await delete(runtime, "c") == []
    assert "media" not in await filled_tables(runtime)


async def test_a_sub_agents_conversation_that_went_on_is_named_and_forgets(runtime, monkeypatch):
    monkeypatch.setattr(checkpoints, "SPACING", 1)
    steps = [Call("helper", {"prompt": SECRET}), "One.", "Two.", "Three.", "Four.", "Five."]
    with ScriptedModel(steps) as scripted:
        helper = Agent(scripted.model, name="helper")
        parent = Agent(scripted.model, tools=[helper])
        result = await parent.run("Go", runtime=runtime, conversation="c")
        child = ids.child_turn_id(result.calls[0].id)
        later = [await helper.run("More", runtime=runtime, conversation=child) for _ in range(2)]
        assert SECRET.encode() in scripted.requests[-1].body
        assert await delete(runtime, "c") == [("fork", child)]
        later.append(await helper.run("More", runtime=runtime, conversation=child))
    assert SECRET.encode() not in scripted.requests[-1].body
    kept = [request.raw for turn in later for request in await runtime.requests(turn.id)]
    assert kept == [request.body for request in scripted.requests[-3:]]


async def test_a_prune_names_no_fork_that_it_deleted_too(runtime, agent):
    result = await agent.run(SECRET, runtime=runtime, conversation="c")
    await runtime.fork("c", after=result.id)
    remnants = []
    assert await runtime.prune(older_than=0, on_remnant=remnants.append) == 2
    assert {each.kind for each in remnants} <= {"database"}


async def test_a_cancelled_prune_names_the_forks_of_what_it_deleted(runtime, agent, monkeypatch):
    async def cancel_and_forget(*args):
        pruning.cancel()
        await asyncio.wait([pruning])
        return {}

    monkeypatch.setattr(housekeeping, "PRUNE_BATCH", 1)
    monkeypatch.setattr(deleting, "forget", cancel_and_forget)
    result = await agent.run(SECRET, runtime=runtime, conversation="c")
    await runtime.fork("c", after=result.id, name="twig")
    await agent.run(SECRET, runtime=runtime, conversation="c")
    remnants = asyncio.Queue()
    pruning = asyncio.create_task(runtime.prune(older_than=0, on_remnant=remnants.put_nowait))
    assert (await asyncio.wait_for(remnants.get(), 10)).where == "twig"
    assert pruning.cancelled()
    assert [each.name for each in await runtime.conversations()] == ["twig"]


async def test_another_frameworks_own_store_is_named(runtime):
    async with runtime.track(conversation="thread"):
        await Caller("framework").start(add, {"a": 2, "b": 3}).wait()
    assert await delete(runtime, "thread") == [("framework", "thread")]
