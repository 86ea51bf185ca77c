"""A database that drops connections in silence, has no room for one, or loses the journal."""

import asyncio
import contextlib
import sys
import threading

import psycopg
import pytest

from pullcord import Agent, JournalError, Runtime
from pullcord.journal import Unreachable
from pullcord.journal.postgres import listener, notifications
from pullcord.runtime.hosting import hosting
from pullcord.testing import Call, ScriptedModel
from tests.cluster.link import Link
from tests.durability.charging import agent_fixture as agent_fixture
from tests.durability.charging import effects_fixture as effects_fixture
from tests.durability.support import Gate, checked, soon, sql, until

pytestmark = pytest.mark.cluster


@pytest.fixture
def database_url(postgres):
    return postgres.emptied()


@pytest.fixture
def gate():
    return Gate()


async def test_connections_that_were_dropped_in_silence_are_replaced(
    database_url, agent, gate, monkeypatch
):
    """Every other limit on a silence is longer here than the test will wait."""
    monkeypatch.setattr(listener, "HEARTBEAT_S", 0.1)
    heard = []

    async def hears():
        journal.send("topic", "text")
        return heard

    with Link(database_url) as link:
        async with Runtime(link.url, lease=600) as node:
            journal = await hosting.journal_of(node)
            journal.subscribe("topic", heard.append)
            await until(hears)
            turn = await node.start(agent, "Go")
            await soon(gate.entered)
            link.forget()
            gate.opened.set()
            assert (await checked(node, turn)).output == "Done."
            heard.clear()
            await until(hears)


@contextlib.contextmanager
def role_with_a_limit(database_url, limit):
    sql(database_url, f"CREATE ROLE limited LOGIN CONNECTION LIMIT {limit} IN ROLE pullcord")
    try:
        yield database_url.replace("pullcord@", "limited@")
    finally:
        sql(database_url, "DROP ROLE limited")


async def test_the_cancel_command_waits_for_room_and_needs_one_connection(
    postgres, database_url, agent, gate
):
    async def was_refused():
        return postgres.log().count("too many connections") > refusals

    refusals = postgres.log().count("too many connections")
    async with Runtime(database_url) as owner:
        turn = await owner.start(agent, "Go")
        await soon(gate.entered)
        with role_with_a_limit(database_url, 1) as url, psycopg.connect(url) as hog:
            command = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "pullcord", "cancel", turn.id, "--journal", url)
            )
            await until(was_refused)
            hog.close()
            assert await command.wait() == 0
        assert (await checked(owner, turn)).status == "cancelled"


async def test_a_server_that_stays_full_is_named_as_the_cause(database_url):
    cause = r"too many connections.*raise its limit"
    with role_with_a_limit(database_url, 0) as url, pytest.raises(Unreachable, match=cause):
        await Runtime(url, lease=1).__aenter__()


@pytest.mark.parametrize("recreated", [False, True])
async def test_a_dropped_schema_is_a_failed_write(database_url, agent, gate, effects, recreated):
    async with contextlib.AsyncExitStack() as stack:
        node = await stack.enter_async_context(Runtime(database_url, profile="permissive"))
        turn = await node.start(agent, "Go")
        await soon(gate.entered)
        sql(database_url, "DROP SCHEMA pullcord CASCADE")
        if recreated:  # With a turn that has the same key, epoch and number of events.
            twin_gate = Gate()
            model = stack.enter_context(ScriptedModel([Call("wait")]))
            other = await stack.enter_async_context(Runtime(database_url))
            twin = await other.start(Agent(model.model, tools=[twin_gate.tool]), "Go")
            await soon(twin_gate.entered)
            log = await other.log(twin.id)
        gate.opened.set()
        result = await soon(turn.result())
        assert (result.status, result.checkpointed, effects) == ("failed", False, [])
        assert "was dropped" in result.error.message
        for refused in node.start(agent, "Again"), node.conversations():
            with pytest.raises(JournalError, match="was dropped"):
                await refused
        if recreated:
            assert await other.log(twin.id) == log


async def test_a_stop_that_came_while_nobody_listened_waits_for_no_poll(
    database_url, agent, gate, monkeypatch
):
    monkeypatch.setattr(notifications, "POLL_S", 600)
    monkeypatch.setattr(notifications, "LISTENING_POLL_S", 600)
    may_listen, receive = threading.Event(), listener.Listener._receive
    monkeypatch.setattr(
        listener.Listener, "_receive", lambda *given: may_listen.wait(30) and receive(*given)
    )

    async def is_stored():
        return sql(database_url, "SELECT 1 FROM events WHERE tag = 'stop_requested'")

    async with Runtime(database_url) as owner, Runtime(database_url) as other:
        turn = await owner.start(agent, "Go")
        await soon(gate.entered)
        stopping = asyncio.create_task(other.cancel(turn.id))
        await until(is_stored)
        may_listen.set()
        assert (await soon(stopping)).confirmed
