"""Checks one TOML table, with errors that name the key."""

import contextlib
import difflib
import enum
import inspect
import re
import typing
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import msgspec

from pullcord.core.errors import UsageError

_TOML_WORDS = {
    "str": "text",
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "array": "a list",
    "object": "a table",
}


class ConfigError(UsageError):
    """`pullcord.toml` cannot be read, or says something that cannot be done."""


def checked(table: object, where: str, keys: Mapping[str, Any]) -> dict[str, Any]:
    """Return the table's values, each converted to the type that `keys` gives for it."""
    values = {}
    for key, value in typed(table, where, dict[str, Any]).items():
        path = f"{where}.{key}" if where else key
        if key not in keys:
            raise ConfigError(f"there is no setting {path!r}; {nearest(key, keys)}")
        values[key] = typed(value, path, keys[key])
    return values


def typed(value: object, where: str, kind: Any) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        if isinstance(value, str) and (choices := _choices(kind)):
            raise ConfigError(f"{where}: that is not a choice; {nearest(value, choices)}") from None
        # The value is never quoted back, because a misplaced one may be a key.
        problem, _, inside = str(error).partition(" - at `$")
        problem = re.sub(r"`([^`]*)`", lambda found: _in_toml_words(found[1]), problem)
        place = where + inside.rstrip("`")
        raise ConfigError(f"{place}: {problem[0].lower()}{problem[1:]}.") from None


def nearest(word: str, choices: Collection[str]) -> str:
    if near := difflib.get_close_matches(word.lower(), choices, n=1):
        return f"did you mean {near[0]!r}?"
    return f"use {', '.join(sorted(set(choices)))}." if choices else "none is defined."


def options_of(function: Callable[..., Any], **overrides: Any) -> dict[str, Any]:
    """Return a function's parameters as keys, so that the file keeps up with the Python API.

    An override of None leaves a parameter out.
    """
    hints = typing.get_type_hints(function)
    keys = {name: hints[name] for name in inspect.signature(function).parameters if name in hints}
    return {name: kind for name, kind in (keys | overrides).items() if kind is not None}


@contextlib.contextmanager
def located(where: str) -> Iterator[None]:
    """Put `where` before the message of any `UsageError`, and raise it as a `ConfigError`."""
    try:
        yield
    except UsageError as error:
        raise ConfigError(f"{where}: {error}") from None


def _choices(kind: Any) -> list[str]:
    if isinstance(kind, enum.EnumType):
        return list(map(str, kind))
    return list(typing.get_args(kind)) if typing.get_origin(kind) is typing.Literal else []


def _in_toml_words(kinds: str) -> str:
    return " or ".join(_TOML_WORDS.get(kind, kind) for kind in kinds.split(" | ") if kind != "null")
