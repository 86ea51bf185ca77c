"""The bodies of the soak's tools, which leave a trail. It imports little, for `kill` mode's sake.

All the work of a turn appends to one file, and so does whoever is told that a stop is confirmed.
The order of the lines is therefore the order in which things really happened.
"""

import asyncio
import subprocess
import threading
import time

TICK_S = 0.01


def mark(trail, line):
    with open(trail, "ab", buffering=0) as file:
        file.write(f"{line}\n".encode())


async def awaits(work: str, seconds: float, manner: str) -> str:
    tag, trail = work.split()
    try:
        mark(trail, f"began {tag}")
        if manner == "raises":
            raise RuntimeError("on purpose")
        until = time.monotonic() + seconds
        while (left_s := until - time.monotonic()) > 0:
            try:
                await asyncio.sleep(min(left_s, 5 * TICK_S))
            except asyncio.CancelledError:
                if manner == "swallows":
                    return "cut short"
                if manner != "stubborn":
                    raise
            mark(trail, f"worked {tag}")
        mark(trail, f"finished {tag}")
        return "done"
    finally:
        mark(trail, f"left {tag}")


def blocks(work: str, seconds: float, manner: str) -> str:
    tag, trail = work.split()
    try:
        mark(trail, f"began {tag}")
        if manner == "raises":
            raise RuntimeError("on purpose")
        if manner == "stubborn":
            with (lock := threading.Lock()):
                lock.acquire(timeout=seconds)  # A stop would end a `time.sleep`, but not this.
        elif manner == "spawns":
            command = ["sh", "-c", script(trail, tag, seconds, "plain")]
            subprocess.run(command, stdout=subprocess.PIPE, check=True)
        else:
            until = time.monotonic() + seconds
            while time.monotonic() < until:
                time.sleep(TICK_S)
                mark(trail, f"worked {tag}")
        mark(trail, f"finished {tag}")
        return "done"
    finally:
        mark(trail, f"left {tag}")


def script(trail, tag, seconds, manner):
    """The same as a shell command. Its children would go on for a minute if nothing ended them."""
    work = f"echo worked {tag} >> {trail}"
    child = f"for n in $(seq 600); do {work}; sleep 0.1; done"
    children = {
        "tree": f"({child}) & ({child}) &",
        "daemon": f"(setsid sh -c '{child}' &);",
        "stubborn": f"trap '' TERM; ({child}) &",
    }
    return (
        f"echo began {tag} >> {trail}; {children.get(manner, '')} echo so far; "
        f"sleep {seconds}; echo finished {tag} >> {trail}"
    )
