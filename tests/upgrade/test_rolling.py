"""Today's code beside a live process of an earlier release, on one journal."""

import asyncio
import contextlib
import itertools
import re
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

from pullcord import JournalError, Runtime
from pullcord.journal.postgres import migrations
from pullcord.journal.sqlite import database
from pullcord.journal.tables import older, schema
from pullcord.testing import ScriptedModel
from tests.durability.support import connected, soon, sql, until
from tests.surface import archive
from tests.upgrade import program, releases

pytestmark = pytest.mark.slow

CURRENT = len(schema.MIGRATIONS)
REFUSAL = f"has to be migrated to format {CURRENT} .* stop the programs that run an earlier"
FORMATS = [pytest.param(1, marks=pytest.mark.sqlite), 2]


class Earlier:
    def __init__(self, process):
        self.process = process

    async def line(self):
        return (await soon(self.process.stdout.readline())).decode().strip()

    async def __call__(self, order):
        self.process.stdin.write(f"{order}\n".encode())
        return await self.line()

    async def close(self):
        self.process.stdin.close()
        assert await soon(self.process.wait()) == 0


@contextlib.asynccontextmanager
async def earlier(format, journal):
    folder = releases.checkout(releases.BY_FORMAT[format])
    process = await asyncio.create_subprocess_exec(
        sys.executable,
        program.__file__,
        env=releases.environment(folder, journal),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    try:
        old = Earlier(process)
        assert Path(await old.line()).is_relative_to(folder)
        yield old
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()


@pytest.fixture
def agent(monkeypatch):
    monkeypatch.setattr(older, "WAIT_S", 0.1)
    with ScriptedModel(program.script) as scripted:
        yield program.clerk(scripted)


def format_of(journal):
    is_file = isinstance(journal, Path)
    query = "PRAGMA user_version" if is_file else "SELECT version FROM pullcord_format"
    return sql(journal, query)[0][0]


def command(*arguments):
    done = subprocess.run([sys.executable, "-m", "pullcord", *arguments], capture_output=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode()


@pytest.mark.parametrize("format", FORMATS)
async def test_a_rolling_upgrade_breaks_no_turn(format, journal_path, agent):
    async with earlier(format, journal_path) as old, Runtime(resumes=[agent]) as new:
        for id in ("running", "stopped"):
            assert await old(f"work {id}") == "running"
        for id in ("approved", "rejected", "left"):
            assert await old(f"pay {id}") == "waiting"

        seen = await archive.reading(new)
        assert len(seen["conversations"]) == 5 and len(seen["approvals"]) == 3
        with pytest.raises(JournalError, match=REFUSAL):
            await new.start(agent, "pay")
        # The earlier release would overlook the new arguments, and pay what the model asked for.
        with pytest.raises(JournalError, match=REFUSAL):
            await new.approve("approved.1", arguments={"cents": 1})

        refused, receipt = await asyncio.gather(
            new.start(agent, "pay"), new.cancel("stopped"), return_exceptions=True
        )
        assert re.search(REFUSAL, str(refused))
        assert receipt.confirmed and [work.outcome for work in receipt.work] == ["cancelled"]
        await new.approve("approved.1")
        await new.reject("rejected.1", reason="Too dear.")
        assert (await old("result stopped")).startswith("cancelled")
        assert await old("result approved") == "completed Paid 5."
        assert "Too dear." in await old("result rejected")
        assert await old("finish running") == "completed Worked."
        assert format_of(journal_path) == format

        old.process.kill()

        async def is_migrated():
            return format_of_or_none(journal_path) == CURRENT

        await until(is_migrated)  # By the runtime itself, which picks up the turn that was left.
        await new.approve("left.1")
        await until(lambda: has_ended(new, "left"))
        assert (await (await new.turn("left")).result()).output == "Paid 5."


def format_of_or_none(journal):
    with contextlib.suppress(sqlite3.OperationalError):  # It is locked by the migration.
        return format_of(journal)


async def has_ended(runtime, id):
    return (await runtime.log(id))[-1].tag == "turn_ended"


async def test_a_prune_that_deletes_nothing_does_not_migrate(journal_path):
    async with earlier(2, journal_path) as old:
        await old.close()
    await asyncio.to_thread(command, "prune", "--older-than", "30d")
    assert format_of(journal_path) == 2


async def test_an_idle_process_holds_the_migration_back_and_todays_do_not(journal_path, agent):
    async with earlier(2, journal_path) as old, Runtime() as one, Runtime() as two:
        assert sql(journal_path, "SELECT id FROM owners") == []
        with pytest.raises(JournalError, match=REFUSAL):
            await one.start(agent, "pay")
        assert await old("work first") == "running"
        assert "first" in await asyncio.to_thread(command, "ps")
        assert await old("finish first") == "completed Worked."
        await old.close()

        async with Runtime() as three, Runtime() as four:
            await asyncio.gather(one.work(), two.work())
            older.WAIT_S = 30
            runs = [agent.run("pay", approve=lambda _: True, runtime=new) for new in (three, four)]
            assert [result.output for result in await asyncio.gather(*runs)] == ["Paid 5."] * 2
        assert format_of(journal_path) == CURRENT
        assert len(await two.conversations()) == 3


@pytest.mark.sqlite
async def test_opening_a_file_waits_for_a_migration_as_long_as_its_size_asks(
    journal_path, monkeypatch
):
    def end_migration_at_the_third_try(error):
        if next(tries) == 2:
            migrating.close()
        return is_busy(error)

    database.connect(str(journal_path)).close()
    migrating = sqlite3.connect(journal_path, check_same_thread=False)
    migrating.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE")
    tries, is_busy = itertools.count(), database.is_busy
    monkeypatch.setattr(database, "is_busy", end_migration_at_the_third_try)
    monkeypatch.setattr(database, "LOCK_TIMEOUT_S", 0)
    monkeypatch.setattr(database, "MIGRATION_BYTES_PER_S", 10_000)
    async with Runtime() as runtime:
        assert await runtime.conversations() == []


@pytest.mark.cluster
async def test_opening_a_database_waits_for_a_long_migration(postgres):
    async def read():
        async with Runtime(url) as runtime:
            return await runtime.conversations()

    async def is_waiting():
        waits = "SELECT 1 FROM pg_locks WHERE locktype = 'advisory' AND NOT granted"
        return reading.done() or sql(url, waits)

    url = postgres.emptied()
    await read()
    with connected(url) as migrating, migrating.transaction():
        migrating.execute("SELECT pg_advisory_xact_lock(%s)", [migrations._MIGRATION_LOCK])
        migrating.execute("LOCK TABLE pullcord_format")
        reading = asyncio.create_task(read())
        await until(is_waiting)
    assert await reading == []


def test_a_migration_only_adds_what_an_older_journal_can_be_read_without():
    """`OlderTables` stands in for whole tables, and fills them as one INSERT ... SELECT does."""
    tables = "|".join(re.findall(r"CREATE TABLE (\w+)", "".join(schema.MIGRATIONS[-1])))
    additions = rf"CREATE (TABLE|(UNIQUE )?INDEX|TRIGGER) |DROP INDEX |INSERT INTO ({tables})\s+SEL"
    assert [each for each in schema.MIGRATIONS[-1] if not re.match(additions, each)] == []
