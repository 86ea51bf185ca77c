import asyncio
import contextlib
import os
import sqlite3
import stat
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from pullcord import Agent, JournalError, OwnerReplaced, Runtime, Status, UsageError, WorkKind
from pullcord.core import events as ev
from pullcord.core.reports import Work
from pullcord.core.summary import Summary
from pullcord.journal import journal_at
from pullcord.journal.sqlite import database
from pullcord.journal.tables import older, schema
from pullcord.journal.tables.owners import new_owner
from pullcord.testing import ScriptedModel
from tests.durability.support import locked, refusing, soon, sql

RUNNING = Summary(Status.RUNNING)
posix = pytest.mark.skipif(sys.platform == "win32", reason="It needs modes, fork or limits.")


@contextlib.asynccontextmanager
async def opened(path, **options):
    journal = journal_at(str(path), **options)
    try:
        await journal.open()
        yield journal
    finally:
        await asyncio.wrap_future(journal.close())


@pytest.fixture
async def journal(journal_path):
    async with opened(journal_path) as journal:
        yield journal


def note(seq, text="note"):
    return ev.NoteAdded(seq=seq, text=text)


def new_turn(id, *events):
    def create(store):
        key = store.create("local", id, "c", "agent", "owner")
        store.append(key, 1, 0, events, RUNNING)
        return key

    return create


def turn_ids(path):
    return [id for (id,) in sql(path, "SELECT id FROM turns ORDER BY key")]


@contextlib.contextmanager
def one_batch(journal):
    """Holds the journal's thread, so that what is submitted meanwhile shares a commit."""
    entered, release = threading.Event(), threading.Event()
    journal.submit(lambda _: (entered.set(), release.wait(30)))
    assert entered.wait(30)
    try:
        yield
    finally:
        release.set()


def python(source, *arguments, **options):
    command = [sys.executable, "-W", "ignore", "-c", textwrap.dedent(source), *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options)


@posix
@pytest.mark.parametrize("before", ["nothing", "an empty file", "a dangling link"])
@pytest.mark.sqlite
async def test_the_file_and_its_side_files_are_private(tmp_path, before):
    real = path = tmp_path / "new" / "journal.db"
    umask = os.umask(0)
    try:
        if before == "an empty file":
            real.parent.mkdir(0o700)
            real.touch(0o666)
        elif before == "a dangling link":
            (path := tmp_path / "link").symlink_to(real)
        async with opened(path) as journal:
            await journal.write(new_turn("t"))
            modes = {file.name: stat.S_IMODE(file.stat().st_mode) for file in real.parent.iterdir()}
    finally:
        os.umask(umask)
    assert modes == dict.fromkeys(["journal.db", "journal.db-wal", "journal.db-shm"], 0o600)
    assert stat.S_IMODE(real.parent.stat().st_mode) == 0o700


@pytest.mark.sqlite
async def test_commits_are_durable_grouped_and_off_the_loop(journal, journal_path):
    def settings(store):
        pragmas = [f"PRAGMA {name}" for name in ("journal_mode", "synchronous")]
        return [store.db.execute(pragma).fetchone()[0] for pragma in pragmas]

    assert await journal.write(settings) == ["wal", 2]  # 2 is FULL: each commit is synced.
    assert await journal.write(lambda _: threading.current_thread()) != threading.current_thread()
    statements, visible = [], []
    await journal.write(lambda store: store.db.set_trace_callback(statements.append))
    with one_batch(journal):
        statements.clear()
        writes = [journal.submit(new_turn(f"t{n}")) for n in range(50)]
        writes[0].add_done_callback(lambda _: visible.extend(turn_ids(journal_path)))
    await asyncio.wrap_future(writes[-1])
    assert statements.count("BEGIN IMMEDIATE") == 1
    assert len(visible) == 50, "No write is acknowledged before its commit."


async def test_one_writes_failure_is_undone_and_spares_its_batch(journal, journal_path):
    def regret(store):
        new_turn("regretted")(store)
        raise ValueError("No.")

    with refusing(journal_path, "note_added"):
        with one_batch(journal):
            actions = [new_turn("a"), regret, new_turn("refused", note(1)), new_turn("b")]
            writes = [asyncio.wrap_future(journal.submit(action)) for action in actions]
        answers = await asyncio.gather(*writes, return_exceptions=True)
    assert [type(answer) for answer in answers] == [int, ValueError, JournalError, int]
    assert turn_ids(journal_path) == ["a", "b"]


async def test_an_append_that_is_behind_gets_the_news_and_a_stale_epoch_is_refused(journal):
    key = await journal.write(new_turn("t", note(1, "theirs")))
    assert await journal.write(lambda s: s.append(key, 1, 0, [note(1)], None)) == [
        note(1, "theirs")
    ]
    await journal.write(lambda store: store.take_over(key, "another"))
    with pytest.raises(OwnerReplaced):
        await journal.write(lambda store: store.append(key, 1, 1, [note(2)], None))
    assert await journal.write(lambda store: store.append(key, 2, 1, [note(2, "new")], None)) == []
    assert [e.text for e in await journal.read(lambda s: s.events(key))] == ["theirs", "new"]


async def test_work_that_is_detached_after_the_end_is_listed(journal):
    key = await journal.write(new_turn("t"))
    await journal.write(lambda s: s.append(key, 1, 0, [note(1)], Summary(Status.CANCELLED)))
    assert await journal.read(lambda store: store.active(None)) == []
    late = ev.WorkDetached(seq=2, work_id="t.h", kind=WorkKind.HOOK, name="h")
    summary = Summary(Status.CANCELLED, (Work(id="t.h", kind=WorkKind.HOOK, name="h"),))
    await journal.write(lambda store: store.append(key, 1, 1, [late], summary))
    assert [row.id for row in await journal.read(lambda store: store.active(None))] == ["t"]


@pytest.mark.parametrize("written", ["before the watch", "after it"])
async def test_a_watcher_hears_of_another_connections_write(journal, journal_path, written):
    key, heard, loop = (
        await journal.write(new_turn("t")),
        asyncio.Queue(),
        asyncio.get_running_loop(),
    )

    def watch():
        journal.watch(key, 0, lambda events: loop.call_soon_threadsafe(heard.put_nowait, events))

    async with opened(journal_path) as other:
        if written == "after it":
            watch()
        await other.write(lambda store: store.append(key, 1, 0, [note(1)], None))
        if written == "before the watch":
            watch()
        assert await soon(heard.get()) == [note(1)]


@pytest.mark.sqlite
def test_processes_that_race_to_create_the_file_and_to_append_lose_nothing(tmp_path):
    source = """
        import asyncio, os, sys
        from pullcord import Status
        from pullcord.core.events import NoteAdded
        from pullcord.core.summary import Summary
        from pullcord.journal import journal_at

        def create(store):
            if not store.find("t", None):
                key = store.create("p", "t", "c", "a", "o")
                store.append(key, 1, 0, [], Summary(Status.RUNNING))

        async def work(path):
            journal = journal_at(path)
            await journal.open()
            await journal.write(create)
            for _ in range(5):
                while True:
                    seq = (await journal.read(lambda store: store.turn(1))).seq
                    note = NoteAdded(seq=seq + 1, text=str(os.getpid()))
                    if not await journal.write(lambda s: s.append(1, 1, seq, [note], None)):
                        break
            await asyncio.wrap_future(journal.close())

        print("ready", flush=True)
        for path in sys.stdin:
            asyncio.run(work(path.strip()))
            print("done", flush=True)
    """
    with contextlib.ExitStack() as stack:
        racers = [stack.enter_context(python(source, stdin=subprocess.PIPE)) for _ in range(3)]
        assert [racer.stdout.readline() for racer in racers] == ["ready\n"] * 3
        for path in (tmp_path / f"{round}" / "journal.db" for round in range(8)):
            for racer in racers:
                print(path, file=racer.stdin, flush=True)
            assert [racer.stdout.readline() for racer in racers] == ["done\n"] * 3
            assert sql(path, "SELECT count(*), max(seq) FROM events") == [(15, 15)]
            each = "SELECT count(*) FROM events GROUP BY json_extract(body, '$.text')"
            assert sql(path, each) == [(5,)] * 3


def make_newer(path):
    database.connect(str(path)).close()
    sql(path, "PRAGMA user_version = 999")


def make_corrupt(path):
    database.connect(str(path)).close()
    whole = path.read_bytes()
    path.write_bytes(whole[:100] + b"\xff" * (len(whole) - 100))


@pytest.mark.parametrize(
    ("spoil", "says"),
    [
        (make_newer, "format 999, newer than this Pullcord's .*; upgrade Pullcord"),
        (make_corrupt, "is corrupt .*; restore a backup"),
        (lambda path: path.write_text("Dear diary, " * 100), "not a journal .*; restore a backup"),
        (lambda path: sql(path, "CREATE TABLE turns (x)"), "another program's .*; choose another"),
    ],
    ids=["newer", "corrupt", "text", "foreign"],
)
@pytest.mark.sqlite
async def test_a_file_that_cannot_be_used_gives_one_line_and_is_left_unchanged(
    journal_path, spoil, says
):
    spoil(journal_path)
    before = journal_path.read_bytes(), journal_path.stat().st_mode
    with pytest.raises(JournalError, match=says) as caught:
        async with Runtime():
            pass
    assert "\n" not in str(caught.value)
    assert str(journal_path) in str(caught.value)
    assert (journal_path.read_bytes(), journal_path.stat().st_mode) == before
    assert list(journal_path.parent.iterdir()) == [journal_path]


@pytest.mark.sqlite
async def test_a_path_that_is_no_file_is_explained(tmp_path):
    (tmp_path / "file").touch()
    for path in (tmp_path, tmp_path / "file" / "journal.db"):
        with pytest.raises(JournalError, match=r"it is a folder|to another path"):
            async with opened(path):
                pass
    with pytest.raises(UsageError, match="mysql://") as caught:
        Runtime("mysql://user:secret@host/db")
    assert "secret" not in str(caught.value)


def test_threads_that_wait_for_a_lock_share_one_rate_of_tries(monkeypatch):
    threads, rests = 8, []
    all_rest, busy = threading.Barrier(threads), sqlite3.OperationalError()
    busy.sqlite_errorcode = sqlite3.SQLITE_BUSY

    def rest(seconds):
        rests.append(seconds)
        all_rest.wait(30)

    monkeypatch.setattr(database, "time", SimpleNamespace(monotonic=lambda: 0, sleep=rest))
    with ThreadPoolExecutor(threads) as pool:
        list(
            pool.map(
                database.retry_while_locked, [Mock(side_effect=[busy, 1]) for _ in range(threads)]
            )
        )
    assert max(rests) >= threads * database._LOCK_RETRY_S


@pytest.mark.sqlite
async def test_a_locked_file_can_be_read_and_says_why_it_cannot_be_written(
    journal, journal_path, monkeypatch
):
    monkeypatch.setattr(database, "LOCK_TIMEOUT_S", 0.05)
    key = await journal.write(new_turn("t", note(1)))
    with locked(journal_path):
        async with opened(journal_path) as late:
            assert await late.read(lambda store: store.events(key)) == [note(1)]
            with pytest.raises(JournalError, match="locked by another program; close that"):
                await late.write(new_turn("u"))
    await journal.write(new_turn("v"))
    assert turn_ids(journal_path) == ["t", "v"]


async def test_a_damaged_event_is_named_and_an_unknown_one_is_carried(journal, journal_path):
    key = await journal.write(new_turn("t", note(1)))
    sql(journal_path, "UPDATE events SET tag = 'from_the_future'")
    (event,) = await journal.read(lambda store: store.events(key))
    assert (event.seq, event.original_tag) == (1, "from_the_future")
    sql(journal_path, "UPDATE events SET tag = 'note_added', body = '{\"seq\":'")
    with pytest.raises(JournalError, match="corrupt: a 'note_added' event is unreadable"):
        await journal.read(lambda store: store.events(key))


@posix
@pytest.mark.sqlite
def test_a_file_that_cannot_grow_says_so_and_keeps_what_was_acknowledged(journal_path):
    source = """
        import asyncio, itertools, os, resource, sys
        from pullcord import JournalError
        from pullcord.journal import journal_at

        async def main():
            journal = journal_at(sys.argv[1])
            await journal.open()
            limit = os.path.getsize(f"{sys.argv[1]}-wal") + 300_000
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
            for n in itertools.count():
                try:
                    await journal.write(lambda s: s.create("p", str(n), "c", "x" * 9000, "o"))
                except JournalError as error:
                    return print(n, error)

        asyncio.run(main())
    """
    stored, message = python(source, journal_path).communicate()[0].split(" ", 1)
    assert "disk is not full" in message or "disk is full" in message
    database.connect(str(journal_path)).close()
    assert sql(journal_path, "PRAGMA integrity_check") == [("ok",)]
    assert len(turn_ids(journal_path)) == int(stored) > 0


async def test_a_migration_is_all_or_nothing_and_runs_once(journal, journal_path, monkeypatch):
    async def write_together():
        journals = [journal_at(str(journal_path)) for _ in range(4)]
        try:
            await asyncio.gather(*(each.open() for each in journals))
            await asyncio.gather(*(j.write(new_turn(f"u{n}")) for n, j in enumerate(journals)))
        finally:
            await asyncio.gather(*(asyncio.wrap_future(each.close()) for each in journals))

    await journal.write(new_turn("t", note(1)))
    await asyncio.wrap_future(journal.close())
    released = schema.MIGRATIONS
    add = "CREATE TABLE copied (id TEXT)", "INSERT INTO copied SELECT id FROM turns"
    monkeypatch.setattr(older, "WAIT_S", 30)
    monkeypatch.setattr(schema, "MIGRATIONS", (*released, add, ("SELECT nonsense",)))
    with pytest.raises(JournalError, match="nonsense"):
        await write_together()

    monkeypatch.setattr(schema, "MIGRATIONS", (*released, add))
    await write_together()
    assert sql(journal_path, "SELECT id FROM copied") == [("t",)]
    assert len(sql(journal_path, "SELECT id FROM turns")) == 5


async def test_a_journal_that_was_migrated_under_it_takes_no_write(journal, journal_path):
    key = await journal.write(new_turn("t"))
    turn = await journal.read(lambda store: store.turn(key))
    is_file = not journal.shared
    sql(journal_path, f"{'PRAGMA user_' if is_file else 'UPDATE pullcord_format SET '}version = 99")
    with pytest.raises(JournalError, match="upgrade Pullcord"):
        await journal.write(new_turn("u"))
    journal.append(turn, 1, [note(2)], Summary(Status.RUNNING), appended := Future())
    assert "upgrade Pullcord" in str(appended.exception(30))


async def test_memory_keeps_a_conversation_and_writes_no_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ScriptedModel(["One.", "Two."]) as scripted:
        async with Runtime(":memory:") as runtime, Runtime(":memory:") as other:
            for _ in range(2):
                result = await Agent(scripted.model).run("Go", runtime=runtime, conversation="c")
            assert (len(result.messages), await other.conversations()) == (4, [])
    assert list(tmp_path.iterdir()) == []


async def test_closing_finishes_what_was_submitted_and_refuses_the_rest(journal, journal_path):
    with one_batch(journal):
        journal.submit(new_turn("t"))
        closed = journal.close()
    await asyncio.wrap_future(closed)
    with pytest.raises(JournalError, match="is closed"):
        await journal.read(lambda store: store.turn(1))
    assert turn_ids(journal_path) == ["t"]


@posix
@pytest.mark.sqlite
def test_a_forked_child_opens_the_file_anew_and_leaves_it_unharmed(tmp_path):
    source = """
        import asyncio, os, sys
        from pullcord import JournalError
        from pullcord.journal import journal_at

        async def use(journal, id):
            try:
                await journal.open()
                await journal.write(lambda s: s.create("p", id, "c", "a", "o"))
                await journal.read(lambda s: s.events(1))
                print(id, journal.owner.pid == os.getpid(), flush=True)
            except JournalError as error:
                print(id, "use the 'spawn' start method" in str(error) and "refused", flush=True)

        inherited, unopened = journal_at(sys.argv[1]), journal_at(sys.argv[2])
        asyncio.run(use(inherited, "before"))
        if not os.fork():
            asyncio.run(use(inherited, "inherited"))
            asyncio.run(use(journal_at(sys.argv[1]), "reopened"))
            asyncio.run(use(unopened, "unopened"))
            print(type(inherited.submit(print).exception(30)).__name__, flush=True)
            inherited.close().result(30)
            sys.exit()
        print("child", os.wait()[1])
        asyncio.run(use(inherited, "after"))
    """
    lines = python(source, tmp_path / "a.db", tmp_path / "b.db").communicate()[0].splitlines()
    in_child = ["inherited refused", "reopened True", "unopened True", "JournalError"]
    assert lines == ["before True", *in_child, "child 0", "after True"]
    assert turn_ids(tmp_path / "a.db") == ["before", "reopened", "after"]


def test_an_owner_is_dead_only_on_proof_or_when_its_lease_is_over():
    me = replace(new_owner(), lease_until=100)
    with python("pass") as ended:
        pass
    assert me.is_alive(99)
    assert not me.is_alive(100)
    assert not replace(me, pid=ended.pid).is_alive(99)
    assert not replace(me, birth="another process with this pid").is_alive(99)
    assert replace(me, pid=ended.pid, machine="elsewhere").is_alive(99)
