import asyncio
import contextlib
import sqlite3

from pullcord import ToolContext, current_cancel, tool
from pullcord.core.messages import UserMessage
from tests.simulation.checker import check_history, check_journal, of

WAIT_S = 30


class Gate:
    """A tool named `wait` that says when it has been entered, and returns when it is let go."""

    def __init__(self, **options):
        self.entered, self.left, self.opened = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self.reason = None

        async def wait() -> str:
            self.entered.set()
            try:
                await self.opened.wait()
            finally:
                self.reason = current_cancel().reason
                self.left.set()
            return "let go"

        self.tool = tool(wait, **options)


async def echo(text: str, ctx: ToolContext) -> str:
    return text


async def soon(awaitable):
    return await asyncio.wait_for(
        awaitable.wait() if hasattr(awaitable, "set") else awaitable, WAIT_S
    )


async def until(condition):
    """For what gives no event to wait on, such as another process or a lease."""
    async with asyncio.timeout(WAIT_S):
        while not (found := await condition()):
            await asyncio.sleep(0.01)
    return found


async def first(turn, kind):
    async with asyncio.timeout(WAIT_S), contextlib.aclosing(turn.events()) as events:
        async for event in events:
            if isinstance(event, kind):
                return event
    raise AssertionError(f"The turn ended with no {kind.__name__}.")


async def checked(runtime, turn):
    """The turn's result, once its journal and its history have passed the checker."""
    result = await soon(turn.result())
    check_journal(await runtime.log(turn.id))
    check_history(result.messages)
    return result


def outcomes(result):
    return [call.outcome for call in result.calls]


def said(messages):
    return [message.text for message in of(UserMessage, messages)]


def in_postgres(path):
    return "://" in str(path)


def connected(path):
    if not in_postgres(path):
        return contextlib.closing(sqlite3.connect(path, isolation_level=None, timeout=WAIT_S))
    import psycopg

    db = psycopg.connect(path, autocommit=True, options="-c search_path=pullcord")
    return contextlib.closing(db)


def sql(path, statement):
    with connected(path) as db:
        cursor = db.execute(statement)
        return cursor.fetchall() if cursor.description else []


@contextlib.contextmanager
def refusing(path, tag):
    """The real database fails any write of an event with this tag."""
    if in_postgres(path):
        do = f"ALTER TABLE events ADD CONSTRAINT \"no room\" CHECK (tag <> '{tag}') NOT VALID"
        undo = 'ALTER TABLE events DROP CONSTRAINT "no room"'
    else:
        do = (
            f"CREATE TRIGGER refuse BEFORE INSERT ON events WHEN new.tag = '{tag}'"
            " BEGIN SELECT RAISE(ABORT, 'no room'); END"
        )
        undo = "DROP TRIGGER refuse"
    sql(path, do)
    try:
        yield
    finally:
        sql(path, undo)


@contextlib.contextmanager
def locked(path):
    """It can be read, and not written."""
    with connected(path) as db:
        db.execute(
            "BEGIN; LOCK turns IN EXCLUSIVE MODE" if in_postgres(path) else "BEGIN IMMEDIATE"
        )
        yield
