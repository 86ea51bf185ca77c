"""Works out whose work something is, from the code that starts it."""

import asyncio
import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from pullcord.work.cancel import current_signal
from pullcord.work.interrupt import settrace
from pullcord.work.interrupt.own_code import OwnCode, is_pullcords, passes_through
from pullcord.work.interrupt.safe_points import cleans_up, imports
from pullcord.work.owned import libraries
from pullcord.work.owned.generators import release_frames
from pullcord.work.owned.owned_thread import running
from pullcord.work.owned.scope import Member, Scope, StandIn, current_member
from pullcord.work.waiting import running_loop

# These start things on behalf of whoever called them.
_GO_BETWEENS = (
    *("asyncio.", "anyio.", "uvloop.", "threading.", "concurrent.futures.", "multiprocessing."),
    "queue.",
    *("sentry_sdk.integrations.", "opentelemetry.instrumentation.", "ddtrace.", "wrapt."),
)
_RUNS_A_LOOP = frozenset({"_run", "run", "run_forever", "run_until_complete"})
_RUNS_A_CHUNK = frozenset({"mapstar", "starmapstar", "_process_chunk"})
_TRACER = settrace.__name__
_RELEASES = release_frames.__code__
_MAX_DEPTH = 3
_MAX_ITEMS = 16

member_tasks: WeakKeyDictionary[asyncio.Task[Any], Member | None] = WeakKeyDictionary()
"""The tasks that calls have started. None for a library's, which is no member."""


class Origin(NamedTuple):
    """Where, inside a call, something is being started."""

    parent: Member
    by_own_code: bool
    """The tool's own code asked for it, or a framework that is running it, and no other library."""
    cleanup: bool
    by_service: bool
    """A library's task or thread asked for it, which may be serving other calls too."""
    modules: frozenset[str]
    """The modules between the own code and here."""
    by_housekeeper: bool
    """A library asked for it whose background loops are known to do no work for a caller."""

    @property
    def scope(self) -> Scope:
        return self.parent.scope

    def passed_through(self, *packages: str) -> bool:
        prefixes = tuple(f"{package}." for package in packages)
        return any(f"{module}.".startswith(prefixes) for module in self.modules)


def owner() -> Member | None:
    """The member of a call that is still open, if this code runs in one."""
    member = current_member.get(running.thread)
    if isinstance(member, StandIn) and member.has_ended():
        member = member.outer
    return member if member is not None and member.scope.reach and not member.scope.closed else None


def origin(parent: Member) -> Origin | None:
    """Read the stack of a wrapper's caller. None if Pullcord or an import is the starter."""
    task = asyncio.current_task() if running_loop() else None
    by_service = task is not None and member_tasks.get(task, parent) is None
    if not isinstance(parent, StandIn):
        parent = (task is not None and member_tasks.get(task)) or parent
    own, by_service = parent.scope.own, by_service or parent.scope.bystander(parent) is not None
    stack = _stack(task)
    nearest = next((at for at, frame in enumerate(stack) if own.runs_in(frame)), None)
    if nearest is None and parent is parent.scope.root:
        while stack and is_pullcords(stack[-1].f_code.co_filename):
            stack.pop()  # The worker that runs the body.
    between = stack[:nearest]
    if any(map(imports, stack)) or any(map(_is_pullcords_own_doing, between)):
        return None
    names = [str(frame.f_globals.get("__name__")) for frame in between]
    modules = frozenset(names) - {_TRACER}
    starter = next(
        (n for n in names if n != _TRACER and not f"{n}.".startswith(_GO_BETWEENS)), None
    )
    by_framework = starter is not None and libraries.runs_own_code(starter)
    # Pydantic AI runs tools as it leaves a `with` block, which is no cleanup before a stop.
    judged = filter(own.runs_in, stack) if by_framework and not parent.scope.acting else stack
    return Origin(
        parent,
        by_own_code=starter is None or by_framework,
        cleanup=parent.cleaning_up
        or not modules.isdisjoint(libraries.SAVES_FINISHED_WORK)
        or any(cleans_up(own, frame) for frame in judged),
        by_service=by_service and nearest is None,
        modules=modules,
        by_housekeeper=starter is not None and libraries.only_keeps_house(starter),
    )


def current_origin() -> Origin | None:
    """None outside a call too."""
    return None if (parent := owner()) is None else origin(parent)


def holds_own_code(own: OwnCode, thing: object, depth: int = _MAX_DEPTH) -> bool:
    """Whether it is a function or coroutine of own code, or a thin wrapper around one."""
    inside: list[object] = []
    if isinstance(thing, types.FunctionType):
        if own.includes(thing.__code__, thing.__globals__):
            return True
        inside = [getattr(thing, "__wrapped__", None)]
        for cell in thing.__closure__ or ():
            with contextlib.suppress(ValueError):  # It is still empty.
                inside.append(cell.cell_contents)
    elif isinstance(thing, types.CoroutineType):
        if (frame := thing.cr_frame) is not None:
            if own.runs_in(frame):
                return True
            inside = list(frame.f_locals.values())
    elif isinstance(thing, types.MethodType):
        return holds_own_code(own, thing.__func__, depth)
    elif isinstance(thing, functools.partial):
        inside = [thing.func, *thing.args, *thing.keywords.values()]
    elif type(thing) is tuple:
        inside = list(thing[:_MAX_ITEMS])
    elif type(thing) is dict and len(thing) <= _MAX_ITEMS:
        inside = list(thing.values())
    elif callable(thing) and inspect.isfunction(call := type(thing).__call__):
        return holds_own_code(own, call, 0)
    return depth > 0 and any(holds_own_code(own, each, depth - 1) for each in inside[:_MAX_ITEMS])


def reads_next_job(parent: Member, reading: object) -> bool:
    """Whether a shared worker starts this function or coroutine only to read its queue again."""
    if not isinstance(parent, StandIn):
        return False
    function = _innermost(reading)
    code = getattr(function, "__code__", None) or getattr(function, "cr_code", None)
    return name_of(function) in ("Queue.get", "SimpleQueue.get") or parent.reads_through(code)


def name_of(function: object) -> str:
    """The name of the function that a partial or a `Context.run` leads to."""
    function = _innermost(function)
    return str(getattr(function, "__qualname__", type(function).__qualname__))


def _innermost(function: object) -> object:
    while isinstance(function, functools.partial):
        runs_another = getattr(function.func, "__qualname__", "") == "Context.run"
        function = function.args[0] if runs_another and function.args else function.func
    return function


@contextlib.contextmanager
def unowned() -> Iterator[None]:
    """What starts in the `with` block is no call's."""
    thread = running.thread or current_member.get(None)
    children = getattr(thread, "children", None)
    with children.excluding() if children else contextlib.nullcontext():
        token = current_member.set(None)
        try:
            yield
        finally:
            current_member.reset(token)


@contextlib.contextmanager
def detached() -> Iterator[None]:
    """Start work that is meant to outlive the tool call that this code runs in.

    Threads, tasks, pool items and processes that start in the `with` block are not the call's.
    No stop reaches them, and no listing or receipt names them. The block's own code is still the
    call's, and a stop interrupts it as usual. Outside a call this does nothing.
    """
    token = current_signal.set(None)
    try:
        with unowned():
            yield
    finally:
        current_signal.reset(token)


def leave_call() -> None:
    """Make the current context no call's, for good."""
    current_signal.set(None)
    current_member.set(None)


def _stack(task: asyncio.Task[Any] | None) -> list[types.FrameType]:
    """The frames of this piece of work, innermost first, without those of the wrappers."""
    top = getattr(task.get_coro(), "cr_frame", None) if task is not None else None
    base = running.thread.interrupt.base if running.thread is not None else None
    stack = []
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None and frame is not base and not _runs_a_loop(frame):
        if (
            not passes_through(frame.f_code.co_filename)
            and frame.f_code.co_name not in _RUNS_A_CHUNK
        ):
            stack.append(frame)
        is_last = frame is top or frame.f_code is _RELEASES  # Cleanup is not its closer's doing.
        frame = None if is_last else frame.f_back
    if frame is not None and frame is base and not is_pullcords(frame.f_code.co_filename):
        stack.append(frame)  # The work is a block in it.
    return stack


def _runs_a_loop(frame: types.FrameType) -> bool:
    return (
        frame.f_code.co_name in _RUNS_A_LOOP
        and running_loop() is not None
        and str(frame.f_globals.get("__name__")).startswith(("asyncio.", "uvloop"))
    )


def _is_pullcords_own_doing(frame: types.FrameType) -> bool:
    return is_pullcords(frame.f_code.co_filename) and frame.f_globals.get("__name__") != _TRACER
