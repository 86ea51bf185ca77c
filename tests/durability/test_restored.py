"""A backup is restored while a turn runs, so that the next turn is given that turn's key."""

import asyncio
import subprocess
from pathlib import Path

import pytest

from pullcord import Agent, JournalError, NotFound, Runtime
from pullcord.testing import Call, ScriptedModel
from tests.durability.support import Gate, connected, in_postgres, soon, sql


def back_up(journal, file):
    """Returns a function that restores it, with the database's own tools."""
    if in_postgres(journal):
        [(folder,)] = sql(journal, "SELECT setting FROM pg_config WHERE name = 'BINDIR'")
        dump = [Path(folder, "pg_dump"), "--clean", "--schema=pullcord", "-f", file, journal]
        subprocess.run(dump, check=True)
        load = [Path(folder, "psql"), "-1qX", "-v", "ON_ERROR_STOP=1", "-f", file, journal]
        return lambda: subprocess.run(load, check=True, stdout=subprocess.DEVNULL)

    def copy(source, target):
        with connected(source) as one, connected(target) as other:
            one.backup(other)

    copy(journal, file)
    return lambda: copy(file, journal)


@pytest.mark.parametrize("other_id", ["first", "second"])
async def test_the_lost_turn_fails_and_neither_writes_nor_reads_the_other(
    other_id, journal_path, tmp_path
):
    alices, bobs = Gate(), Gate()
    with ScriptedModel(lambda request: "Done." if request.results else Call("wait")) as scripted:

        async def start(gate, principal, turn_id):
            agent = Agent(scripted.model, tools=[gate.tool])
            turn = await runtime.start(agent, "Go", principal=principal, turn_id=turn_id)
            await soon(gate.entered)
            return turn

        async with Runtime() as runtime, Runtime() as reader:
            await runtime.work()
            restore = await asyncio.to_thread(back_up, journal_path, tmp_path / "backup")
            lost = await start(alices, "alice", "first")
            seen_elsewhere = await reader.turn("first", principal="alice")
            keys = sql(journal_path, "SELECT key, seq FROM turns")
            await asyncio.to_thread(restore)
            other = await start(bobs, "bob", other_id)
            assert sql(journal_path, "SELECT key, seq FROM turns") == keys

            alices.opened.set()
            with pytest.raises(JournalError, match="restored from a backup"):
                await soon(lost.result())
            assert sql(journal_path, "SELECT key, seq FROM turns") == keys
            bobs.opened.set()
            assert (await soon(other.result())).output == "Done."
            with pytest.raises(NotFound):
                await soon(seen_elsewhere.result())
