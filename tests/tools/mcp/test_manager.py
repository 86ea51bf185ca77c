"""The thread that MCP sessions run on."""

import asyncio
import threading

import pytest

from pullcord.tools.mcp.manager import SessionManager
from pullcord.work.jobs.executor import Executor
from tests.work.support import AMPLE_S


async def test_a_thread_that_could_not_start_is_tried_again(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    async def where():
        return threading.current_thread().name

    manager = SessionManager()
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="new thread"):
        patch.setattr(threading.Thread, "start", refuse)
        await manager.run(where)
    try:
        assert await asyncio.wait_for(manager.run(where), AMPLE_S) == "pullcord-mcp"
    finally:
        manager.close()


async def test_an_open_right_behind_a_disconnect_starts_the_server_afresh(peer):
    executor, endpoint, release = Executor(), peer().source.endpoint, threading.Event()
    manager = executor.resource(SessionManager)

    async def hold_the_loop():
        release.wait(AMPLE_S)

    try:
        together = asyncio.gather(
            manager.run(hold_the_loop),
            manager.open(endpoint, executor, None),
            manager.disconnect({endpoint}),
            manager.open(endpoint, executor, None),
            return_exceptions=True,
        )
        asyncio.get_running_loop().call_soon(release.set)  # Once all four are queued.
        _, given_up, _, listing = await together
    finally:
        await executor.close(0)
    assert "no longer needed" in str(given_up)
    assert listing.specs
