"""A stopped call's query ends on the PostgreSQL server."""

import asyncio
import contextlib
import sqlite3
import threading

import psycopg
import psycopg2
import psycopg_pool
import pytest
import sqlalchemy

from pullcord.core.outcomes import Outcome, StopReason
from tests.work.owned import stress_nesting, stress_sharing
from tests.work.owned.support import assert_wakes, patient, waiting
from tests.work.support import ended, stopped, submit, until
from tests.work.support import executor_fixture as executor_fixture

pytestmark = pytest.mark.cluster
SLOW = "select pg_sleep(60)"


@pytest.fixture
def active(database_url):
    with psycopg.connect(database_url, autocommit=True) as watcher:
        query = "select count(*) from pg_stat_activity where state = 'active' and query = %s"
        yield lambda: watcher.execute(query, [SLOW]).fetchone()[0]


@pytest.mark.parametrize("driver", [psycopg, psycopg2])
async def test_the_query_ends_and_cleanup_rolls_back(executor, database_url, active, driver):
    with contextlib.closing(driver.connect(database_url)) as connection:
        cursor, after = connection.cursor(), []

        def query():
            try:
                cursor.execute(SLOW)
            finally:
                connection.rollback()
                cursor.execute("select 7 from pg_sleep(0.05)")
                after.append(cursor.fetchone())

        await assert_wakes(executor, query, active)
        assert (active(), after) == (0, [(7,)])


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
async def test_under_sqlalchemy_the_pool_survives(executor, database_url, active, driver):
    url = database_url.replace("://", f"+{driver}://")
    engine = sqlalchemy.create_engine(url, pool_size=1, max_overflow=0)

    def query(statement=SLOW):
        with engine.begin() as connection:
            return connection.exec_driver_sql(statement).scalar()

    holder, _ = await waiting(executor, query, active)
    await assert_wakes(executor, query)  # It waits for the pool's one connection.
    assert active() == 1
    assert ((await stopped(holder)).outcome, active()) == (Outcome.CANCELLED, 0)
    assert query("select 7") == 7
    engine.dispose()


async def test_a_cancel_on_its_way_does_not_hit_the_next_users_query(executor, database_url):
    rows = []

    def next_user():
        cursor = shared.cursor()
        cursor.execute("select 7 from pg_sleep(0.3)")
        rows.append(cursor.fetchone())

    class SlowToCancel(psycopg2.extensions.connection):
        def cancel(self):
            if other.ident is None:
                holder.execute("select pg_advisory_unlock(1)")
                other.start()
                other.join(0.1)
            super().cancel()

    other = threading.Thread(target=next_user)
    with (
        psycopg.connect(database_url, autocommit=True) as holder,
        contextlib.closing(SlowToCancel(database_url)) as shared,
    ):
        shared.autocommit = True
        holder.execute("select pg_advisory_lock(1)")
        await assert_wakes(
            executor,
            lambda: shared.cursor().execute("select pg_advisory_lock(1)"),
            lambda: holder.execute("select 1 from pg_locks where not granted").fetchone(),
        )
        other.join()
    assert rows == [(7,)]


async def test_a_query_that_a_sqlite_function_makes_harms_neither(executor, database_url):
    def work():
        with (
            contextlib.closing(psycopg2.connect(database_url)) as remote,
            contextlib.closing(sqlite3.connect(":memory:")) as local,
        ):
            local.create_function("ask", 0, lambda: remote.cursor().execute("select 1") or 7)
            return local.execute("select ask()").fetchall()

    assert (await ended(submit(executor, work))).ending.value == [(7,)]


async def test_psycopgs_pool_loses_no_connection(executor, database_url, active):
    with psycopg_pool.ConnectionPool(database_url, min_size=1, max_size=1, open=True) as pool:

        def query(statement=SLOW):
            with pool.connection() as connection:
                return connection.execute(statement).fetchone()

        holder, _ = await waiting(executor, query, active)
        await assert_wakes(executor, query)
        await stopped(holder)
        assert await asyncio.to_thread(query, "select 7") == (7,)


async def test_a_call_that_waits_its_turn_on_a_connection_cancels_nobody_elses_query(
    executor, database_url, active
):
    with contextlib.closing(psycopg2.connect(database_url)) as connection:
        holder, _ = await waiting(executor, lambda: connection.cursor().execute(SLOW), active)
        behind, _ = await waiting(executor, lambda: connection.cursor().execute("select 1"))
        behind.stop(StopReason.USER, grace=False)
        assert (await asyncio.wrap_future(behind.verdict)).outcome is Outcome.ABANDONED
        assert active() == 1
        await stopped(holder)
        await ended(behind)


async def test_a_query_in_a_thread_of_an_async_tool(executor, database_url, active):
    def query():
        with psycopg.connect(database_url) as connection:
            connection.execute(SLOW)

    async def work():
        await asyncio.to_thread(query)

    job = submit(executor, patient(work))
    await until(active)
    assert ((await stopped(job)).outcome, active()) == (Outcome.CANCELLED, 0)


def test_randomly_nested_work_with_queries_is_never_falsely_confirmed(database_url):
    assert stress_nesting.run(range(40, 80), database_url).false == []


def test_random_stops_harm_no_other_user_of_a_pool(database_url):
    assert stress_sharing.run(range(150), database_url) == []


async def test_a_wait_for_notifications_ends(executor, database_url):
    with psycopg.connect(database_url, autocommit=True) as connection:
        await assert_wakes(executor, lambda: next(connection.notifies()))
        assert connection.execute("select 7").fetchone() == (7,)


@pytest.mark.parametrize("how", ["commit", "with"])
async def test_a_stop_does_not_cancel_anothers_commit(executor, database_url, how):
    def commit():
        if how == "commit":
            return shared.commit()
        with shared:
            return None

    with (
        contextlib.closing(psycopg2.connect(database_url)) as shared,
        psycopg.connect(database_url, autocommit=True) as holder,
    ):
        holder.execute("select pg_advisory_lock(1)")
        shared.cursor().execute(
            """create temp table entries(amount int);
            create function pg_temp.hold() returns trigger language plpgsql
                as 'begin perform pg_advisory_xact_lock(1); return null; end';
            create constraint trigger held after insert on entries initially deferred
                for each row execute function pg_temp.hold();
            insert into entries values (1)"""
        )
        committing = asyncio.create_task(asyncio.to_thread(commit))
        await until(lambda: holder.execute("select 1 from pg_locks where not granted").fetchone())
        behind, _ = await waiting(executor, lambda: shared.cursor().execute("select 1"))
        behind.stop(StopReason.USER, grace=False)
        verdict = await asyncio.wrap_future(behind.verdict)
        holder.execute("select pg_advisory_unlock(1)")
        await committing
        await ended(behind)
        assert verdict.outcome is Outcome.ABANDONED
