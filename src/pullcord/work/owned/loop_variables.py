"""Reads from a loop's bytecode what it carries from one round to the next, and what ends it."""

import dis
import functools
import itertools
import re
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import NamedTuple

from pullcord.work.interrupt.bytecode import Loop, code_map

_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_NAME", "LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD")
_STORES = ("STORE_FAST", "STORE_DEREF", "STORE_NAME", "STORE_GLOBAL", "STORE_ATTR")
_EMPTYING = frozenset({"clear", "pop", "popleft", "popitem"})
_COLLECTING = frozenset({"append", "appendleft", "extend", "add"})
_FILLING = _COLLECTING | {"insert", "update", "setdefault"}
_ADDING = frozenset({"+", "+=", "|", "|="})
_ORDERINGS = frozenset({"<", "<=", ">", ">="})
_MAX_HELPERS = 32
# A test with such a name asks whether the service is still wanted, and not whether work is done.
_ABOUT_ITS_LIFE = re.compile(
    r"is_?set|wait|alive|clos|connect|stop|shut|cancel|exit|ping$|(?<![a-z])ping|pong|beat"
    r"|timeout|weak|(?<![a-z])ref$",
    re.IGNORECASE,
)


class Uses(NamedTuple):
    """What some lines do with variables and attributes, by name."""

    loaded: frozenset[str]
    stored: frozenset[str]
    emptied: frozenset[str]
    filled: frozenset[str]
    orders: bool
    """They compare two things by size."""
    calls: bool


class Kept(NamedTuple):
    """The names of what a loop carries from one read to the next."""

    names: frozenset[str]
    batches: frozenset[str]
    """Those of them that it is seen to fill."""


@functools.lru_cache(maxsize=4096)
def uses(code: CodeType, first: int = 0, last: int = sys.maxsize) -> Uses:
    """`first` and `last` are line numbers."""
    steps = [step for step in _steps(code) if first <= _line(step) <= last]
    loaded, stored, emptied, filled = set[str](), set[str](), set[str](), set[str]()
    for _, group in itertools.groupby(steps, _line):
        on_line, seen = list(group), set[str]()
        adds = any(it.argrepr in _ADDING or it.opname == "LIST_EXTEND" for it in on_line)
        for name, is_store in _accesses(on_line):
            (stored if is_store else seen).add(name)
            if adds and is_store and name in seen:  # As in `batch += [row]`.
                filled.add(name)
        loaded |= seen
        for at, step in enumerate(on_line):
            if step.opname in ("STORE_SUBSCR", "DELETE_SUBSCR"):
                changed = filled if step.opname == "STORE_SUBSCR" else emptied
                changed.update(_subscripted(step, on_line[:at]))
            elif _FILLING.intersection(_names(step)) and at and not _names(on_line[at - 1]):
                filled.update(_subscripted(step, on_line[:at]))  # As in `rows[key].append(row)`.
    for subject, step in itertools.pairwise(steps):
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval in _EMPTYING | _FILLING:
            (emptied if step.argval in _EMPTYING else filled).update(_names(subject)[-1:])
    return Uses(
        frozenset(loaded),
        frozenset(stored),
        frozenset(emptied),
        frozenset(filled),
        orders=any(step.opname == "COMPARE_OP" and step.argval in _ORDERINGS for step in steps),
        calls=any(step.opname.startswith("CALL") for step in steps),
    )


def kept_names(frame: FrameType, loop: Loop, line: int) -> Kept:
    """What a loop that reads at `line` keeps while it reads again, and later lets go of."""
    return _kept_names(frame.f_code, loop, line, _helpers(frame, loop))


def values_of(frame: FrameType, names: Iterable[str]) -> list[object]:
    """The variables, attributes of `self` and globals with these names."""
    variables = frame.f_locals
    holders = variables, getattr(variables.get("self"), "__dict__", {}), frame.f_globals
    return [holder[name] for name in names for holder in holders if name in holder]


@functools.lru_cache(maxsize=1024)
def returns_a_value(code: CodeType) -> bool:
    return any(
        step.opname == "RETURN_VALUE" and before.opname != "LOAD_CONST"
        for before, step in itertools.pairwise(_steps(code))
    )


def carries_over(code: CodeType, loop: Loop, line: int) -> bool:
    """Whether the lines above `line` may use what the previous round left from that line on."""
    above, below = uses(code, loop.first, line - 1), uses(code, line, loop.last)
    return not above.loaded.isdisjoint(below.stored) or not below.loaded.isdisjoint(_COLLECTING)


def runs_out(code: CodeType, loop: Loop, line: int) -> bool:
    """Whether a loop that is waiting at `line` works through something, and so will end.

    A `while` loop does if its condition counts, fetches the next piece, or tests a variable that
    its body changes. So does one that tests such a variable for a `break` before it waits. One
    that tests only a flag, or what it has waited for, goes on until it is told to end.
    """
    if loop.is_for or line == loop.first:
        return loop.is_for
    condition, body = uses(code, loop.first, loop.first), uses(code, loop.first + 1, loop.last)
    variables = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
    changed = (body.stored | body.emptied) & variables
    if condition.orders or condition.stored or condition.loaded & (changed | body.emptied):
        return True
    changed -= uses(code, line, line).stored
    tests = (at for at, later in loop.exits if at < line and line in later)
    return any(uses(code, at, at).loaded & changed for at in tests)


def ends_by_itself(frame: FrameType, loop: Loop) -> bool:
    """Whether a loop that is pausing in `frame` ends once its work succeeds, as a poller does.

    It does if it goes round only after an error, or if a way out depends on what a call returns
    or on what the loop has changed. A keep-alive ends only on an error, or when it is told to.
    """
    return _ends_by_itself(frame.f_code, loop, frame.f_lineno, _helpers(frame, loop))


@functools.lru_cache(maxsize=1024)
def _ends_by_itself(code: CodeType, loop: Loop, line: int, helpers: tuple[CodeType, ...]) -> bool:
    if loop.retries:
        return True
    rounds = [
        uses(code, at, at)
        for at in range(loop.first, loop.last + 1)
        if at != line and at not in code_map(code).guarded_lines
    ]
    changed = {name for each in rounds for name in each.stored}
    changed.update(*map(_attributes_set, helpers))
    for at, later in loop.exits:
        if at == line or (loop.first < at < line and line not in later):
            continue
        test = uses(code, at, at)
        names = test.loaded.union(*(each.loaded for each in rounds if each.stored & test.loaded))
        if (test.calls or test.loaded & changed) and not any(map(_ABOUT_ITS_LIFE.search, names)):
            return True
    return False


@functools.lru_cache(maxsize=1024)
def _kept_names(code: CodeType, loop: Loop, line: int, helpers: tuple[CodeType, ...]) -> Kept:
    filled = uses(code, loop.first, loop.last).filled.union(*(uses(it).filled for it in helpers))
    steps = [step for step in _steps(code) if loop.first <= _line(step) <= loop.last]
    steps.sort(key=lambda step: (_line(step) < line, _line(step)))
    # A variable that is next assigned, and not read, holds only what an earlier round left.
    next_use = dict(reversed(list(_accesses(steps))))
    stale = {name for name, is_store in next_use.items() if is_store and name not in code.co_names}
    replaced = set[str]()
    for each, part in _lines_run(code, loop, helpers):
        names = part.stored - part.filled
        replaced |= names if each is code else names.intersection(each.co_names)
    kept = frozenset(replaced | _drained_names(code, loop, helpers)) - stale
    return Kept(kept, kept & filled)


def _drained_names(code: CodeType, loop: Loop, helpers: tuple[CodeType, ...]) -> frozenset[str]:
    """What the loop takes things out of, itself or through the functions that it calls."""
    drained, earlier = set[str](), set[str]()
    for each, part in _lines_run(code, loop, helpers):
        earlier |= part.loaded
        # Or it is read and then replaced, as in `batch, self.rows = self.rows, []`.
        replaced = (part.stored - part.filled) & earlier
        drained |= part.emptied | replaced.intersection(each.co_names)
    return frozenset(drained)


def _lines_run(
    code: CodeType, loop: Loop, helpers: tuple[CodeType, ...]
) -> Iterator[tuple[CodeType, Uses]]:
    for each in (code, *helpers):
        for at in sorted(set(map(_line, _steps(each)))):
            if each is not code or loop.first <= at <= loop.last:
                yield each, uses(each, at, at)


def _helpers(frame: FrameType, loop: Loop) -> tuple[CodeType, ...]:
    """The methods of `self`, and the module's functions, that the loop calls at any depth."""
    classes = type(frame.f_locals.get("self")).__mro__[:-1]
    holders = [*map(vars, classes), frame.f_globals]
    found: list[CodeType] = []
    pending = sorted(uses(frame.f_code, loop.first, loop.last).loaded)
    while pending and len(found) < _MAX_HELPERS:
        name = pending.pop(0)
        function = next((holder[name] for holder in holders if name in holder), None)
        if type(function) is FunctionType and function.__code__ not in (frame.f_code, *found):
            found.append(function.__code__)
            pending += sorted(uses(function.__code__).loaded)
    return tuple(found)


def _attributes_set(code: CodeType) -> set[str]:
    """Those that it sets when nothing has gone wrong."""
    guarded = code_map(code).guarded_lines
    return {s.argval for s in _steps(code) if s.opname == "STORE_ATTR" and _line(s) not in guarded}


def _subscripted(step: dis.Instruction, earlier: list[dis.Instruction]) -> tuple[str, ...]:
    """The name before the bracket. It starts in the same column as the whole target."""
    column = step.positions and step.positions.col_offset
    loads = [each for each in earlier if "LOAD_" in each.opname and _names(each)]
    same = [each for each in loads if each.positions and each.positions.col_offset == column]
    fused = [each for each in loads if len(_names(each)) > 1]
    if not same:
        return _names(fused[0])[1:] if fused else ()
    return _names(same[-1])[:1]


def _accesses(steps: Iterable[dis.Instruction]) -> Iterator[tuple[str, bool]]:
    """Each name that is read or assigned, and whether it is assigned."""
    for step in steps:
        if step.opname == "STORE_FAST_LOAD_FAST":
            yield from zip(step.argval, (True, False), strict=True)
        elif step.opname.startswith(_LOADS + _STORES):
            yield from ((name, step.opname.startswith(_STORES)) for name in _names(step))


@functools.lru_cache(maxsize=256)
def _steps(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]


def _line(step: dis.Instruction) -> int:
    return (step.positions and step.positions.lineno) or 0


def _names(step: dis.Instruction) -> tuple[str, ...]:
    """From Python 3.13 one instruction can name two variables."""
    if not step.opname.startswith(_LOADS + _STORES):
        return ()
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)
