"""A thousand turns streaming at once in one process: their memory, and stopping them all."""

import asyncio
import gc
import resource
import sys
import time

import psutil

from benchmarks.harness import heading, row, scratch_folder
from pullcord import Agent, Model, Runtime
from pullcord.events import TextDelta
from pullcord.testing import Say, ScriptedModel

TURNS = 1000
WORDS_PER_S = 5
WORDS_READ = 20
PATIENCE_S = 120


async def main():
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(4 * TURNS, most), most))
    pipe = asyncio.subprocess.PIPE
    server = await asyncio.create_subprocess_exec(
        sys.executable, "-m", __name__, stdin=pipe, stdout=pipe
    )
    url = (await server.stdout.readline()).decode().strip()
    agent = Agent(Model("compatible:scripted", base_url=url))
    with scratch_folder() as folder:
        async with Runtime(folder / "journal.db") as runtime, asyncio.TaskGroup() as readers:
            await (await _streaming(runtime, agent, readers)).cancel()  # It loads what is lazy.
            before_kib = _rss_kib()
            async with asyncio.timeout(PATIENCE_S):
                starts = [_streaming(runtime, agent, readers) for _ in range(TURNS)]
                turns = await asyncio.gather(*starts)
            each_kib = (_rss_kib() - before_kib) / TURNS
            await asyncio.sleep(0.5)  # For what piled up behind the collection just now.
            # The monotonic clock is the same in every process of a machine.
            began, began_cpu_s = time.monotonic(), time.process_time()
            receipts = await asyncio.gather(*(turn.cancel() for turn in turns))
            confirmed_s, cpu_s = time.monotonic() - began, time.process_time() - began_cpu_s
            assert all(each.confirmed and each.status == "cancelled" for each in receipts)
            closed_s = float((await server.communicate(b""))[0]) - began
    heading(f"{TURNS:,} turns, each with a reader, streaming {WORDS_PER_S} words a second")
    row("memory for each", each_kib, "KiB", 150)
    row("all stopped and confirmed", confirmed_s, "s", 1, f"{cpu_s:.2f} s of CPU")
    row("the server has seen all disconnect", closed_s, "s", 1)


async def _streaming(runtime, agent, readers):
    """A turn whose reader has had `WORDS_READ` words, and reads on."""
    turn, flowing = await runtime.start(agent, "Go on."), asyncio.Event()

    async def read():
        words = 0
        async for event in turn.events():
            if isinstance(event, TextDelta):
                words += event.text.count("word")
                if words >= WORDS_READ:
                    flowing.set()

    readers.create_task(read())
    await flowing.wait()
    return turn


def _rss_kib():
    gc.collect()
    return psutil.Process().memory_info().rss / 1024


def _serve():
    """Print the base URL, and later when the last client hung up."""
    with ScriptedModel(lambda _: Say("word ", pace=1 / WORDS_PER_S, endless=True)) as scripted:
        print(scripted.base_url, flush=True)
        for index in range(TURNS + 1):
            scripted.disconnected_sync(index, timeout=PATIENCE_S)
        print(time.monotonic())
        assert len(scripted.requests) == TURNS + 1, "a stream broke and was retried"


if __name__ == "__main__":
    _serve()
