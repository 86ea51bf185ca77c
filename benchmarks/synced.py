"""The least that durability adds to the bare loop: one synced row before and after each call."""

import asyncio
import contextlib
import queue
import sqlite3
import threading

from benchmarks.bare import quick

ROW = "x" * 500


@contextlib.contextmanager
def synced_tool(path):
    """Yields a tool for `bare_turn`. As in Pullcord, a thread waits for the disk."""
    loop, waiting = asyncio.get_running_loop(), queue.SimpleQueue()

    def write():
        with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
            db.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE log (row)"
            )
            while committed := waiting.get():
                db.execute("INSERT INTO log VALUES (?)", (ROW,))
                loop.call_soon_threadsafe(committed.set_result, None)

    async def commit():
        waiting.put(committed := loop.create_future())
        await committed

    async def tool(n):
        await commit()
        result = await quick(n)
        await commit()
        return result

    writer = threading.Thread(target=write)
    writer.start()
    try:
        yield tool
    finally:
        waiting.put(None)
        writer.join()
