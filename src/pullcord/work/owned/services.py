"""Tells a library's service, such as a keep-alive, from a thread or task that does a call's work.

Both are started by a library and run no code of the tool's. But a service rests between rounds of
a loop that has no end of its own, and holds nothing of the tool's to run later. Whatever is not
seen to be a service is in doubt, and the call waits for it.

A keep-alive and an endless upload rest alike, and so do a worker that awaits a job and an upload
that awaits a reply. So a service is left out of the receipt only if its library is known.
"""

import asyncio
import collections
import contextvars
import dis
import gc
import logging
import sys
import threading
import types
from collections.abc import Iterable, Iterator
from pathlib import Path

from pullcord.work.interrupt.bytecode import code_map
from pullcord.work.interrupt.own_code import OwnCode, is_pullcords
from pullcord.work.owned.loop_variables import ends_by_itself, runs_out

_MAX_OBJECTS = 5000
_SLEEP, _WAIT_FOR = asyncio.sleep.__code__, asyncio.wait_for.__code__
_FOR_ITER = dis.opmap["FOR_ITER"]
# The loops in these are only the way in which they wait.
_PRIMITIVES = ("threading.", "queue.", "selectors.", "asyncio.queues.", "asyncio.locks.", "anyio.")
# Whoever waits in these has asked for something that is still to come.
_AWAITS_A_RESULT = ("subprocess.", "concurrent.futures.", "asyncio.subprocess.")
_READS = ("read", "SocketStream.receive")
# These lead to everything in the program.
_NOT_FOLLOWED = (
    *(type, types.ModuleType, types.FrameType, types.TracebackType, types.CodeType),
    *(logging.Logger, contextvars.Context, asyncio.AbstractEventLoop, threading.Thread),
    asyncio.Future,
)
_SET_BY_THREAD = frozenset({"_invoke_excepthook", "_stderr"})
MAY_GO_ON = "what a library's background loop, which it started, may still do"


def thread_rests(base: types.FrameType | None, *, is_pause: bool) -> bool:
    """Whether the wait that this thread is about to begin is a service's rest."""
    frames = []
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None and frame is not base:
        if not is_pullcords(frame.f_code.co_filename):
            frames.append(frame)
        frame = frame.f_back
    if any(each.f_code.co_name == "run_until_complete" for each in frames):
        return False
    reads_a_queue = any(each.f_code.co_qualname == "Queue.get" for each in frames)
    return _rests(frames, is_pause=is_pause and not reads_a_queue)


def task_rests(coroutine: object) -> bool:
    """Whether a suspended coroutine is a service at rest."""
    frames, awaited = awaits(coroutine)
    if type(awaited).__name__ == "async_generator_asend":  # What that awaits cannot be seen.
        return False
    codes = [frame.f_code for frame in frames]
    if any(c.co_name.startswith(_READS) or c.co_qualname.startswith(_READS) for c in codes):
        return False
    if limit := next((each for each in frames if each.f_code is _WAIT_FOR), None):
        # Before Python 3.12 it waits through a task of its own.
        inner = limit.f_locals.get("fut")
        inner = inner.get_coro() if isinstance(inner, asyncio.Task) else inner
        if getattr(inner, "__qualname__", "") == "Event.wait":
            return _rests(frames[: frames.index(limit)][::-1], is_pause=True)
    return _rests(frames[::-1], is_pause=codes[-1:] == [_SLEEP])


def awaits(coroutine: object) -> tuple[list[types.FrameType], object]:
    """The frames of a suspended coroutine, outermost first, and what the last of them awaits."""
    frames = []
    while frame := getattr(coroutine, "cr_frame", None):
        frames.append(frame)
        coroutine = getattr(coroutine, "cr_await", None)
    return frames, coroutine


def holds_work(holder: object, own: OwnCode, awaited: Iterable[object] = ()) -> bool:
    """Whether a thread or other object can reach own code, as a scheduler does, or `awaited`."""
    wanted = set(map(id, awaited))
    given = [value for name, value in vars(holder).copy().items() if name not in _SET_BY_THREAD]
    return any(id(each) in wanted or _is_own_code(own, each) for each in _reachable(given))


def has_written_files(thread: threading.Thread) -> bool:
    """Linux counts that for each thread. Elsewhere it is not known."""
    try:
        counts = Path(f"/proc/self/task/{thread.native_id}/io").read_text()
    except OSError:
        return False
    return "\nwrite_bytes: 0\n" not in counts


def _rests(frames: list[types.FrameType], *, is_pause: bool) -> bool:
    """`frames` are innermost first."""
    modules = [f"{frame.f_globals.get('__name__')}." for frame in frames]
    if any(module.startswith(_AWAITS_A_RESULT) for module in modules):
        return False
    is_innermost = True
    for frame, module in zip(frames, modules, strict=True):
        if frame.f_code.co_qualname == "Event.wait" and frame.f_locals.get("timeout") is None:
            return True  # It does nothing until somebody tells it to.
        if module.startswith(_PRIMITIVES):
            continue
        if frame.f_code.co_code[frame.f_lasti] == _FOR_ITER and is_innermost:
            return True  # As in `for item in iter(queue.get, None)`.
        loops = code_map(frame.f_code).loops_at(line := frame.f_lineno)
        if loops := [loop for loop in loops if not (loop.is_for and loop.first == line)]:
            if runs_out(frame.f_code, loops[-1], line):
                return False
            return not (is_pause and ends_by_itself(frame, loops[-1]))
        is_innermost = False
    return False


def _reachable(roots: list[object]) -> Iterator[object]:
    """Nearest first, up to a bound. No code of the objects' runs."""
    seen: set[int] = set()
    pending = collections.deque(roots)
    while pending and len(seen) < _MAX_OBJECTS:
        if id(each := pending.popleft()) in seen or issubclass(type(each), _NOT_FOLLOWED):
            continue
        seen.add(id(each))
        yield each
        if type(each) is types.FunctionType:
            if not is_pullcords(each.__code__.co_filename):
                pending += [each.__closure__, each.__defaults__]
        elif not str(type(each).__module__).startswith("pullcord."):
            pending += filter(gc.is_tracked, gc.get_referents(each)[:_MAX_OBJECTS])


def _is_own_code(own: OwnCode, thing: object) -> bool:
    """A function of own code, or an object with a method of own code for a library to call."""
    methods = vars(type(thing)).items()
    offered = (each for name, each in methods if name == "__call__" or not name.startswith("_"))
    return any(
        type(each) is types.FunctionType and own.includes(each.__code__, each.__globals__)
        for each in (thing, *offered)
    )
