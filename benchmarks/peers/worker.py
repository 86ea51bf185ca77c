"""A framework's own process: it carries out commands on adapters, a line of JSON for each."""

import asyncio
import importlib
import json
import os
import sys
import traceback


async def serve(subject_class, replies):
    subjects, running = {}, set()

    async def carry_out(number, subject, method, arguments):
        try:
            if method == "create":
                subjects[subject] = subject_class(**arguments)
                reply = {"value": None}
            else:
                reply = {"value": await getattr(subjects[subject], method)(**arguments)}
        except (Exception, asyncio.CancelledError):
            reply = {"error": traceback.format_exc()}
        print(json.dumps([number, reply]), file=replies, flush=True)

    commands = asyncio.StreamReader()
    await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(commands), sys.stdin
    )
    async for line in commands:
        task = asyncio.create_task(carry_out(*json.loads(line)))
        running.add(task)
        task.add_done_callback(running.discard)


if __name__ == "__main__":
    # Whatever a framework prints goes to the log, and not among the replies.
    with os.fdopen(os.dup(1), "w") as replies:
        os.dup2(2, 1)
        module = importlib.import_module(f"benchmarks.peers.adapters.{sys.argv[1]}")
        asyncio.run(serve(module.Subject, replies))
