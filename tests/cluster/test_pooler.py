"""The journal behind a real PgBouncer."""

import asyncio
import contextlib

import psycopg
import pytest

from pullcord import Agent, JournalError, Runtime
from pullcord.core import events as ev
from pullcord.journal.postgres import notifications
from pullcord.runtime.hosting import hosting
from pullcord.testing import Call, Hold, ScriptedModel
from tests.cluster.pgbouncer import pgbouncer
from tests.durability.support import Gate, checked, echo, first, soon, sql, until

pytestmark = pytest.mark.cluster

SESSION_STATE = """
    SELECT (SELECT array_agg(name || '=' || setting ORDER BY name) FROM pg_settings),
           (SELECT count(*) FROM pg_prepared_statements),
           (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()),
           (SELECT count(*) FROM pg_listening_channels())"""


@pytest.fixture
def database_url(postgres):
    return postgres.emptied()


def state_of_backends(url, count):
    """What other clients of the pool find, on that many of its connections at once."""
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(psycopg.connect(url)) for _ in range(count)]
        return [client.execute(SESSION_STATE).fetchone() for client in clients]


async def is_deaf(runtime):
    return (await hosting.journal_of(runtime))._notifications._listener.is_deaf


async def listeners(url, count):
    async def look():
        query = "SELECT 1 FROM pg_stat_activity WHERE query ~ 'LISTEN pullcord_[0-9a-f]{32}'"
        return len(sql(url, query)) == count

    await until(look)


@pytest.mark.parametrize(("size", "round_robin"), [(1, 0), (2, 1)])
async def test_turns_complete_and_nothing_is_left_to_the_pools_other_clients(
    database_url, size, round_robin
):
    settings = {"default_pool_size": size, "server_round_robin": round_robin}
    with (
        pgbouncer(database_url, pool_mode="transaction", **settings) as url,
        contextlib.ExitStack() as stack,
    ):
        before = state_of_backends(url, size)
        script = [Call("echo", {"text": "hi"}), "Done."]
        agent = Agent(stack.enter_context(ScriptedModel(script * 6)).model, tools=[echo])
        async with Runtime(url) as one, Runtime(url) as other:
            for runtime in [one, other] * 3:
                result = await checked(runtime, await runtime.start(agent, "Go", conversation="c"))
                assert (result.output, result.checkpointed) == ("Done.", True)
            await until(lambda: is_deaf(one))
        assert state_of_backends(url, size) == before


async def test_statement_mode_is_refused_with_the_remedy(database_url):
    refused = pytest.raises(JournalError, match="session or transaction mode")
    with pgbouncer(database_url, pool_mode="statement") as url, refused:
        async with Runtime(url) as runtime:
            await runtime.work()


async def test_our_settings_hold_whatever_another_client_has_left(database_url):
    query = "SELECT " + ", ".join(
        f"current_setting('{name}')"
        for name in ("lock_timeout", "synchronous_commit", "transaction_isolation")
    )
    with pgbouncer(database_url, pool_mode="transaction", default_pool_size=1) as url:
        with psycopg.connect(url) as client:
            client.execute("SET synchronous_commit = off; SET search_path = public")
            client.execute("SET default_transaction_isolation = serializable")
        async with Runtime(url) as runtime:
            journal = await hosting.journal_of(runtime)
            written = await journal.write(lambda store: store.db.execute(query).fetchone())
            read = await journal.read(lambda store: store.db.execute(query).fetchone())
            alone = journal._pool.run(lambda session: session.execute(query).fetchone())
    assert written == alone == ("1s", "on", "read committed")
    assert read == ("1s", "on", "repeatable read")


@pytest.mark.parametrize("direct", [None, "unreachable", "the pooler"])
async def test_a_stop_from_another_runtime_arrives_by_the_quick_poll(
    database_url, monkeypatch, caplog, direct
):
    async def warned():
        return "PULLCORD_LISTEN_URL cannot be used" in caplog.text

    monkeypatch.setattr(notifications, "POLL_S", 600)
    gate = Gate()
    with (
        pgbouncer(database_url, pool_mode="transaction") as url,
        ScriptedModel([Call("wait")]) as model,
    ):
        if direct:
            monkeypatch.setenv("PULLCORD_LISTEN_URL", url + "_absent" * (direct == "unreachable"))
        async with Runtime(url) as owner, Runtime(url) as other:
            turn = await owner.start(Agent(model.model, tools=[gate.tool]), "Go")
            await soon(gate.entered)
            assert (await other.cancel(turn.id)).confirmed
            if direct:
                await until(warned)


@pytest.mark.parametrize("mode", ["transaction", "session"])
async def test_live_text_comes_by_a_direct_address_or_in_session_mode(
    database_url, monkeypatch, mode
):
    if mode == "transaction":
        monkeypatch.setenv("PULLCORD_LISTEN_URL", database_url)
    with (
        pgbouncer(database_url, pool_mode=mode) as url,
        ScriptedModel([["Half", Hold()]]) as model,
    ):
        async with Runtime(url) as owner, Runtime(url) as other:
            await listeners(database_url, 2)
            turn = await owner.start(Agent(model.model), "Go")
            assert (await first(await other.turn(turn.id), ev.TextDelta)).text == "Half"
            assert (await other.cancel(turn.id)).confirmed
            assert not any(await asyncio.gather(is_deaf(owner), is_deaf(other)))
