"""Queries that run in this process. PostgreSQL's are in tests/cluster."""

import contextlib
import os
import sqlite3
import threading

import aiosqlite
import duckdb
import pytest
import sqlalchemy

from pullcord import ToolContext, UsageError, current_cancel
from pullcord.core.outcomes import Outcome, StopReason, WorkKind
from pullcord.work.owned import duckdb_queries, queries
from pullcord.work.workers.scoped import install_wrappers
from tests.work.owned.support import patient
from tests.work.support import Flag, ended, result, stopped, submit, until

ENDLESS = "with recursive n(i) as (select 1 union all select i + 1 from n) select count(*) from n"
LONG = "select sum(a.range * b.range) from range(1000000) a, range(1000000) b"


def querying(job):
    return any(member.kind is WorkKind.QUERY for member in job.order.worker.members())


@pytest.fixture
def db():
    with contextlib.closing(sqlite3.connect(":memory:", check_same_thread=False)) as db:
        db.execute("create table entries(amount)")
        yield db


@pytest.mark.parametrize("how", ["connection", "cursor", "script"])
async def test_sqlite_is_interrupted_and_cleanup_can_query(executor, db, how):
    subject, name = (
        db.cursor() if how == "cursor" else db,
        "executescript" if how == "script" else "execute",
    )

    def work():
        try:
            getattr(subject, name)(ENDLESS)
        finally:
            db.execute("insert into entries values (1)")

    job = submit(executor, patient(work))
    await until(lambda: querying(job))
    verdict = await stopped(job)
    assert (verdict.outcome, verdict.ending.members[0].ended) == (Outcome.CANCELLED, True)
    assert db.execute("select count(*) from entries").fetchone() == (1,)


async def test_a_database_in_memory_survives_under_sqlalchemy(executor):
    options = {"poolclass": sqlalchemy.StaticPool, "connect_args": {"check_same_thread": False}}
    engine = sqlalchemy.create_engine("sqlite://", **options)
    with engine.begin() as connection:
        connection.exec_driver_sql("create table kept as select 7")
    entered = Flag()

    def work():
        with engine.begin() as connection:
            entered.set() or connection.exec_driver_sql(ENDLESS)

    job = submit(executor, patient(work))
    await entered
    assert (await stopped(job)).outcome is Outcome.CANCELLED
    with engine.connect() as connection:
        assert connection.exec_driver_sql("select * from kept").scalar() == 7
    engine.dispose()


async def test_aiosqlite(executor):
    async with aiosqlite.connect(":memory:") as db:

        async def work():
            await db.execute(ENDLESS)

        job = submit(executor, patient(work))
        await until(lambda: querying(job))
        assert (await stopped(job)).outcome is Outcome.CANCELLED
        assert await db.execute_fetchall("select 1") == [(1,)]


@pytest.mark.parametrize("how", ["execute", "relation", "cursor", "default"])
async def test_duckdb(executor, how):
    entered = Flag()
    with duckdb.connect(config={"threads": 1}) as db:
        run = {
            "execute": lambda: entered.set() or db.execute(LONG).fetchall(),
            "relation": lambda: entered.set() or db.sql(LONG).fetchall(),
            "cursor": lambda: entered.set() or db.cursor().execute(LONG).fetchall(),
            "default": lambda: entered.set() or duckdb.sql(LONG).fetchall(),
        }[how]
        job = submit(executor, patient(run))
        await entered
        assert (await stopped(job)).outcome is Outcome.CANCELLED
        assert db.sql("select 1").fetchall() == duckdb.sql("select 1").fetchall() == [(1,)]


async def test_duckdb_still_finds_the_callers_variables(executor):
    def work():
        numbers = duckdb.sql("select 7 as n")  # noqa: F841
        return duckdb.sql("select n from numbers").fetchall()

    assert (await ended(submit(executor, work))).ending.value == [(7,)]


@pytest.mark.parametrize("stop", [True, False])
async def test_on_stop_cancels_any_other_driver_from_another_thread(executor, stop):
    entered, cancelled, threads = Flag(), Flag(), []

    def cancel():
        threads.append(threading.get_ident())
        cancelled.set()

    def work(ctx: ToolContext):
        threads.append(threading.get_ident())
        with ctx.cancel.on_stop(cancel):
            entered.set()
            cancelled.hold()
        return "partial"

    job = submit(executor, patient(work))
    await entered
    job.stop(StopReason.USER) if stop else cancelled.set()
    verdict = await ended(job)
    assert verdict.outcome is (Outcome.CANCELLED if stop else Outcome.COMPLETED)
    assert len({threading.get_ident(), *threads}) == 2 + stop


async def test_on_stop_is_not_called_after_its_block_and_its_failure_is_logged(executor, caplog):
    entered, called = Flag(), []

    def work(ctx: ToolContext):
        with ctx.cancel.on_stop(lambda: called.append(1)):
            pass
        with ctx.cancel.on_stop(lambda: 1 / 0):
            entered.set()
            ctx.cancel.wait()

    job = submit(executor, patient(work))
    await entered
    assert ((await stopped(job)).outcome, called) == (Outcome.CANCELLED, [])
    assert "ZeroDivisionError" in caplog.text
    with pytest.raises(UsageError, match="function"), current_cancel().on_stop(None):
        pass


@pytest.mark.parametrize("others", ["cursor", "transaction"])
async def test_sqlite_is_left_to_finish_where_an_interrupt_would_hit_another(executor, db, others):
    entered, release = Flag(), Flag()
    db.create_function("hold", 0, lambda: entered.set() or release.hold())
    rows = db.execute(
        "values (1), (2), (3)" if others == "cursor" else "insert into entries values (1)"
    )
    count = ENDLESS.replace("from n)", "from n limit 1000)")
    job = submit(
        executor,
        patient(
            lambda: db.execute(f"insert into entries select hold() union all select ({count})")
        ),
    )
    await entered
    job.stop(StopReason.USER, grace=False)
    assert (await result(job.verdict)).outcome is Outcome.ABANDONED
    release.set()
    await ended(job)
    if others == "cursor":
        assert rows.fetchall() == [(1,), (2,), (3,)]
    else:
        assert (1,) in db.execute("select * from entries").fetchall()


@pytest.mark.parametrize("how", ["execute", "fetchone", "fetchmany"])
async def test_an_interrupt_that_comes_with_a_row_does_not_fail_later_queries(executor, how):
    entered, interrupted, after = [], Flag(), []

    class Connection(sqlite3.Connection):
        def interrupt(self):
            super().interrupt()
            interrupted.set()

    def work():
        try:
            cursor.execute("select enter(n), hold(n = ?) from numbers", [row])
            getattr(cursor, how)()
        finally:
            after.append(db.execute("select 7").fetchone())
            after.append(cursor.execute("select 8").fetchone())

    with contextlib.closing(Connection(":memory:", check_same_thread=False)) as db:
        db.executescript("create table numbers(n); insert into numbers values (1), (2), (3)")
        # Neither is own code, which the stop would interrupt.
        db.create_function("enter", 1, entered.append)
        db.create_function("hold", 1, interrupted.lock.acquire)
        cursor, row = db.cursor(), 1 if how == "execute" else 2
        job = submit(executor, patient(work))
        await until(lambda: row in entered)
        assert ((await stopped(job)).outcome, after) == (Outcome.CANCELLED, [(7,), (8,)])


@pytest.mark.parametrize("how", ["commit", "rollback", "with"])
def test_sqlite_is_not_interrupted_while_a_transaction_ends(db, how):
    install_wrappers()
    interrupted = []
    db.execute("insert into entries values (1)")
    # SQLite calls this as the statement begins, where a stopped thread's interrupt could come.
    db.set_trace_callback(lambda _: interrupted.append(queries._cancel_if_alone(db, db.interrupt)))
    db.__exit__(None, None, None) if how == "with" else getattr(db, how)()
    assert interrupted == [False]


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
async def test_a_fork_inherits_no_query_and_no_lock_of_another_thread(executor, db):
    entered, release = Flag(), Flag()

    def hold():
        with duckdb_queries._lock:
            entered.set() or release.hold()

    db.create_function("hold", 0, hold)
    job = submit(executor, patient(lambda: db.execute("select hold()").fetchall()))
    await entered
    if (pid := os.fork()) == 0:
        # The lost thread's query would keep every stop from cancelling one on that connection.
        os._exit(bool(queries._in_use) + 2 * (not duckdb_queries._lock.acquire(blocking=False)))
    release.set()
    await ended(job)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 0
