"""What only PostgreSQL has. `pytest --postgres` runs the contract's own tests on it."""

import asyncio
import contextlib
import subprocess
import sys
import threading
import time
from unittest.mock import ANY

import pytest

from pullcord import Agent, Busy, Conflict, JournalError, NotFound, Runtime, Status, UsageError
from pullcord.core import events as ev
from pullcord.core.messages import UserMessage
from pullcord.core.summary import Summary
from pullcord.journal import Unreachable, journal_at
from pullcord.journal.postgres.appends import Append
from pullcord.journal.tables import schema
from pullcord.journal.tables.served import Served, ServedTurns
from pullcord.runtime.hosting import hosting
from pullcord.runtime.hosting.service import Service
from pullcord.runtime.lifecycle.opening import NewTurn
from pullcord.server.http.errors import ApiError
from pullcord.server.protocols.openai.repeats import _refuse_repeat
from pullcord.testing import Call, ScriptedModel
from tests.cluster.link import Link
from tests.cluster.postgres import free_port
from tests.durability.support import Gate, checked, echo, locked, soon, sql, until
from tests.surface import archive

pytestmark = pytest.mark.cluster


@contextlib.asynccontextmanager
async def opened(url, **options):
    journal = journal_at(url, **options)
    try:
        await journal.open()
        yield journal
    finally:
        await asyncio.wrap_future(journal.close())


def new_turn(id, owner="owner"):
    def create(store):
        key = store.create("local", id, id, "agent", owner)
        store.append(key, 1, 0, [ev.NoteAdded(seq=1, text="note")], Summary(Status.RUNNING))
        return key

    return create


async def pullcord(*arguments):
    command = [sys.executable, "-m", "pullcord", *map(str, arguments)]
    return await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:hush@hush@127.0.0.1:1/db",
        "postgresql://me:hush/hush@127.0.0.1:1/db",
        "postgresql://me:hush%zz@127.0.0.1:1/db",
        "postgresql://me:hush@127.0.0.1:1/db?nonsense=1",
    ],
)
def test_a_bad_url_is_refused_without_being_quoted(url):
    with pytest.raises(UsageError, match="percent-encode") as caught:
        Runtime(url)
    assert "hush" not in str(caught.value)
    assert caught.value.__context__ is None


def test_a_parameter_of_another_driver_is_named_as_the_cause():
    with pytest.raises(UsageError, match="a parameter that libpq does not know"):
        Runtime("postgresql://me@127.0.0.1:1/db?pgbouncer=true")


async def test_a_command_says_that_a_database_had_no_journal(postgres):
    url = postgres.new_database()
    first, second = [await pullcord("ps", "--journal", url) for _ in range(2)]
    assert ("had no journal" in first.stderr, second.stderr) == (True, "")


@pytest.mark.parametrize(
    "mistake", ["postgresql:/me:hush@db/agents", "host=db user=me password=hush", "dbname=hush"]
)
def test_what_was_meant_for_a_database_is_not_taken_for_a_file(mistake):
    with pytest.raises(UsageError, match="postgresql://") as caught:
        Runtime(mistake)
    assert "hush" not in str(caught.value)


async def test_a_database_that_cannot_be_used_gives_one_line_with_no_password(postgres):
    foreign, newer = postgres.new_database(), postgres.new_database()
    sql(foreign, "CREATE SCHEMA pullcord; CREATE TABLE pullcord.theirs (x int)")
    async with opened(newer):
        sql(newer, "UPDATE pullcord_format SET version = 999")
    for url, says in {
        postgres.url(port=free_port()): "cannot be reached .*refused",
        "postgresql://pullcord@no..name:1/db": "cannot be reached",
        postgres.url("absent"): '"absent" does not exist',
        postgres.new_database("ENCODING LATIN1 TEMPLATE template0"): "create one in UTF8",
        foreign: "another program's",
        newer: "format 999, .* upgrade Pullcord",
    }.items():
        with pytest.raises(JournalError, match=says) as caught:
            async with Runtime(url.replace("@", ":hush@") + "?password=hush"):
                pass
        assert url in str(caught.value)
        assert not any(part in str(caught.value) for part in ("hush", "\n"))
    assert sql(foreign, "SELECT count(*) FROM pg_tables WHERE schemaname = 'pullcord'") == [(1,)]


async def test_a_role_needs_only_to_own_the_schema_and_text_order_is_no_matter(postgres):
    url = postgres.new_database(
        "LOCALE_PROVIDER icu ICU_LOCALE 'en-u-ka-shifted' TEMPLATE template0"
    )
    sql(url, "CREATE ROLE humble LOGIN")
    humble = url.replace("pullcord@", "humble@")
    with pytest.raises(JournalError, match="must own the schema 'pullcord'"):
        await Runtime(humble).__aenter__()
    sql(url, "CREATE SCHEMA pullcord AUTHORIZATION humble")
    async with opened(humble) as journal:
        keys = [await journal.write(new_turn(id)) for id in ("t", "t.1.sub", "t1", "t-2")]
        below = await journal.read(lambda store: store.descendants(store.turn(keys[0])))
    assert [row.id for row in below] == ["t.1.sub"]


async def test_nodes_that_open_an_empty_database_together_create_one_journal(database_url):
    journals = [journal_at(database_url) for _ in range(6)]
    try:
        await asyncio.gather(*(journal.open() for journal in journals))
    finally:
        await asyncio.gather(*(asyncio.wrap_future(each.close()) for each in journals))
    assert sql(database_url, "SELECT version FROM pullcord_format") == [(len(schema.MIGRATIONS),)]


@pytest.mark.parametrize("skew_s", [-3600, 3600])
async def test_leases_go_by_the_databases_clock(database_url, monkeypatch, skew_s):
    real = time.time
    monkeypatch.setattr(time, "time", lambda: real() + skew_s)
    async with opened(database_url, lease_s=60) as journal:
        await journal.write(lambda store: journal.hold_lease(store, lambda: True))
        key = await journal.write(new_turn("t", journal.owner.id))
        row = await journal.read(lambda store: store.turn(key))
        assert not row.orphaned
        assert 0 < row.owner.lease_until - real() <= 60
        sql(database_url, "UPDATE owners SET lease_until = lease_until - 61")
        assert (await journal.read(lambda store: store.turn(key))).orphaned


async def test_a_slow_read_judges_leases_as_of_its_snapshot(database_url):
    async with opened(database_url, lease_s=3) as owner, opened(database_url) as reader:
        await owner.write(lambda store: owner.hold_lease(store, lambda: False))
        key = await owner.write(new_turn("t", owner.owner.id))

        def read_slowly(store):
            before = store.turn(key)
            time.sleep(max(0, before.owner.lease_until - store.now()) + 0.01)
            return before.orphaned, store.turn(key).orphaned

        assert await reader.read(read_slowly) == (False, False)


async def test_of_nodes_that_race_for_a_conversation_an_id_or_an_orphan_one_wins(database_url):
    gate = Gate()

    async def one_wins(attempts, loser):
        results = await asyncio.gather(*attempts, return_exceptions=True)
        (winner,) = [result for result in results if not isinstance(result, loser)]
        return winner

    async with contextlib.AsyncExitStack() as stack:
        nodes = [await stack.enter_async_context(Runtime(database_url)) for _ in range(4)]
        model = stack.enter_context(ScriptedModel(lambda _: Call("wait")))
        agent = Agent(model.model, tools=[gate.tool])
        for n in range(5):
            await one_wins([node.start(agent, "Go", conversation=f"c{n}") for node in nodes], Busy)
            turn = await one_wins([x.start(agent, "Go", turn_id=f"t{n}") for x in nodes], Conflict)
            await hosting.suspend(turn)
            await soon(hosting.released(turn))
            await one_wins([node.resume(agent, turn.id) for node in nodes], Conflict)


async def test_a_stop_that_races_its_turns_start_on_another_node_is_not_lost(database_url):
    with ScriptedModel(lambda _: Call("wait")) as model:
        agent = Agent(model.model, tools=[Gate().tool])
        async with Runtime(database_url) as here, Runtime(database_url) as there:
            for id in map("t{}".format, range(20)):
                stopping = there.cancel(id, remember=60)
                turn, _ = await asyncio.gather(here.start(agent, "Go", turn_id=id), stopping)
                assert (await checked(here, turn)).status is Status.CANCELLED


async def test_a_clients_retry_sees_the_turn_that_another_replica_is_committing(
    database_url, monkeypatch
):
    added, may_commit, add = threading.Event(), threading.Event(), ServedTurns.add

    def add_slowly(*arguments):
        add(*arguments)
        added.set()
        may_commit.wait(30)

    async def request(runtime, id, on_stored=None):
        service = Service(runtime, {agent.name: agent}, {}, deps=None, max_turns=10)
        new = NewTurn(
            id=id,
            principal="local",
            conversation=id,
            prompt=UserMessage.of("Go"),
            budget=agent.budget,
            on_stored=on_stored,
        )
        return await service.start(agent, new, Served(digest="same"))

    async def waiting():
        return sql(database_url, "SELECT 1 FROM pg_locks WHERE NOT granted")

    monkeypatch.setattr(ServedTurns, "add", add_slowly)
    with ScriptedModel(lambda _: Call("wait")) as model:
        agent = Agent(model.model, tools=[Gate().tool])
        async with Runtime(database_url, lease=60) as one, Runtime(database_url, lease=60) as two:
            original = asyncio.create_task(request(one, "t1"))
            await asyncio.to_thread(added.wait, 30)
            retry = asyncio.create_task(request(two, "t2", lambda s, _: _refuse_repeat(s, "same")))
            await until(waiting)
            may_commit.set()
            await original
            with pytest.raises(ApiError, match="retry of a request that started t1"):
                await retry


async def test_a_turn_that_a_writer_has_read_stays_as_it_is_until_that_commits(database_url):
    has_read, may_commit = threading.Event(), threading.Event()
    async with opened(database_url, lease_s=60) as slow, opened(database_url, lease_s=60) as quick:
        key = await slow.write(new_turn("t"))

        def read_twice(store):
            before = store.turn(key).epoch
            has_read.set()
            may_commit.wait(30)
            return before, store.turn(key).epoch

        async def waiting_or_done():
            return taking.done() or sql(database_url, "SELECT 1 FROM pg_locks WHERE NOT granted")

        reading = asyncio.wrap_future(slow.submit(read_twice))
        await asyncio.to_thread(has_read.wait, 30)
        taking = asyncio.wrap_future(quick.submit(lambda store: store.take_over(key, "quick")))
        await until(waiting_or_done)
        may_commit.set()
        assert await reading == (1, 1)
        await taking


async def test_a_locked_table_can_be_read_and_says_why_it_cannot_be_written(database_url):
    async with opened(database_url, lease_s=0.5) as journal:
        key = await journal.write(new_turn("t"))
        with locked(database_url):
            assert (await journal.read(lambda store: store.turn(key))).id == "t"
            with pytest.raises(JournalError, match="locked by another program"):
                await journal.write(new_turn("u"))
        await journal.write(new_turn("u"))


async def test_a_node_that_freezes_in_a_transaction_loses_its_locks(database_url):
    entered, thawed = threading.Event(), threading.Event()
    async with opened(database_url, lease_s=4) as frozen, opened(database_url) as other:
        key = await other.write(new_turn("t"))

        def take_if_first(owner):
            def take(store):
                if (epoch := store.turn(key).epoch) == 1:
                    store.take_over(key, owner)
                if owner == "frozen":
                    entered.set()
                    thawed.wait(30)
                return epoch

            return take

        late = asyncio.wrap_future(frozen.submit(take_if_first("frozen")))
        await asyncio.to_thread(entered.wait, 30)
        assert await other.write(take_if_first("other")) == 1
        thawed.set()
        assert await late == 2
    assert sql(database_url, "SELECT owner FROM turns") == [("other",)]


@pytest.mark.parametrize("lost", ["request", "answer"])
async def test_a_write_whose_commit_is_lost_is_made_exactly_once(database_url, lost):
    with Link(database_url) as link:
        async with opened(link.url) as journal:
            link.lose(lost, of=b"COMMIT")
            key = await journal.write(new_turn("t"))
    assert link.sprung.is_set()
    assert sql(database_url, "SELECT key, id FROM turns") == [(key, "t")]


@pytest.mark.parametrize("lost", ["request", "answer"])
@pytest.mark.parametrize("tag", ["model_requested", "call_started", "call_ended", "turn_ended"])
async def test_a_turn_goes_on_once_after_a_lost_append(database_url, lost, tag):
    runs = []

    async def count() -> None:
        runs.append(1)

    with Link(database_url) as link, ScriptedModel([Call("count"), "Done."]) as model:
        async with Runtime(link.url) as runtime:
            link.lose(lost, of=tag.encode())
            turn = await runtime.start(Agent(model.model, tools=[count]), "Go")
            result = await checked(runtime, turn)
    assert link.sprung.is_set()
    assert (result.output, runs, result.usage.requests) == ("Done.", [1], 2)


async def test_a_start_that_failed_but_was_stored_is_not_left_looking_alive(database_url):
    with Link(database_url) as link, ScriptedModel(["Done."]) as model:
        async with Runtime(link.url, lease=2) as runtime, Runtime(database_url) as other:
            agent = Agent(model.model)
            link.lose("answer", of=b"COMMIT", then_cut=True)
            with pytest.raises(Unreachable, match="may or may not be stored"):
                await runtime.start(agent, "Go", turn_id="t")
            link.mend()

            async def released():
                return sql(database_url, "SELECT 1 FROM turns WHERE owner IS NULL")

            await until(released)
            assert (await checked(other, await other.resume(agent, "t"))).output == "Done."


async def test_any_text_is_kept_and_a_nul_in_a_name_finds_nothing(database_url):
    text = "nul \0, quote ' \" \\u0000 ? % $1 {} \U0001f600"
    with ScriptedModel([Call("echo", {"text": text}), text]) as model:
        async with Runtime(database_url) as runtime, Runtime(database_url) as other:
            agent = Agent(model.model, tools=[echo])
            mine = await checked(runtime, await runtime.start(agent, text, conversation="it's ?"))
            assert (await (await other.turn(mine.id)).result()).messages == mine.messages
            journal = await hosting.journal_of(other)
            assert await journal.read(lambda s: s.page(None, "a\0", before=None, limit=1)) == []
            with pytest.raises(NotFound):
                await other.turn("a\0")


async def test_the_copy_command_moves_a_whole_journal_or_nothing(database_url, tmp_path):
    archive.unpack(1, path := tmp_path / "old.db")
    async with Runtime(path) as runtime:
        with ScriptedModel([Call("wait")]) as model:
            gate = Gate()
            turn = await runtime.start(Agent(model.model, tools=[gate.tool]), "Go")
            await soon(gate.entered)
            busy = await pullcord("copy", database_url, "--journal", path)
            await turn.cancel()
        expected = await archive.reading(runtime) | {"steward": ANY}
    assert (busy.returncode != 0, f"{turn.id} is still running" in busy.stderr) == (True, True)

    copied = await pullcord("copy", database_url, "--journal", path)
    assert copied.stdout.startswith(f"Copied {len(sql(path, 'SELECT 1 FROM turns'))} turns")
    for table in ("api_keys", "served", "late_endings", "early_stops", "active"):
        rows = sql(path, f"SELECT * FROM {table}")
        assert rows
        assert set(sql(database_url, f"SELECT * FROM {table}")) == set(rows)
    async with Runtime(database_url) as runtime:
        assert await archive.reading(runtime) == expected
        with ScriptedModel(["New."]) as model:
            assert (await Agent(model.model).run("Go", runtime=runtime)).output == "New."
    again = await pullcord("copy", database_url, "--journal", path)
    assert (again.returncode != 0, "is not empty" in again.stderr) == (True, True)


@pytest.mark.parametrize("format", [1, 2])
async def test_the_copy_command_leaves_an_older_file_in_its_format(format, database_url, tmp_path):
    archive.unpack(format, path := tmp_path / "old.db")
    tables = sql(path, "SELECT * FROM sqlite_master")
    copied = await pullcord("copy", database_url, "--journal", path)
    assert copied.returncode == 0, copied.stderr
    assert sql(path, "PRAGMA user_version") == [(format,)]
    assert sql(path, "SELECT * FROM sqlite_master") == tables
    async with Runtime(path) as old, Runtime(database_url) as new:
        assert await archive.reading(new) == await archive.reading(old) | {"steward": ANY}


async def test_a_plain_turns_appends_need_no_transaction_of_their_own(database_url, monkeypatch):
    """One that fails in a batch is repeated alone, which would hide a batch that never works."""
    alone, call = [], Append.__call__
    monkeypatch.setattr(Append, "__call__", lambda *given: alone.append(given) or call(*given))
    with ScriptedModel(["Hello."]) as scripted:
        async with Runtime(database_url) as runtime:
            await Agent(scripted.model).run("Hi", runtime=runtime)
    assert len(alone) == 0
    assert sql(database_url, "SELECT count(*) FROM requests") == [(1,)]
    listed = "SELECT c.updated_at = t.updated_at FROM conversations c, turns t"
    assert sql(database_url, listed) == [(True,)]
    assert sql(database_url, "SELECT turn FROM active UNION SELECT turn FROM active_in") == []
