"""Reads and checks `pullcord.toml`. Reading imports and runs nothing that the file names."""

import dataclasses
import logging
import os
import re
import tomllib
import typing
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from pullcord.config.cards import HUB_PREFIX, Canary, Candidate, StewardSettings, positive
from pullcord.config.mcp import read_servers
from pullcord.config.settings import (
    ASK_USER,
    FILE_NAME,
    LOCAL,
    SHELL,
    WORKSPACE,
    AgentSettings,
    Config,
    ModelSettings,
)
from pullcord.config.tables import ConfigError, checked, located, nearest, options_of, typed
from pullcord.core import ids
from pullcord.core.events import Budget
from pullcord.core.model import ProviderTool
from pullcord.core.outcomes import StopMode
from pullcord.core.text import no_break_space_note
from pullcord.models import Model

logger = logging.getLogger("pullcord")

MAX_FILE_BYTES = 2**20

_Table = dict[str, Any]
_TOP = {
    "model": str,
    "agents": _Table,
    "models": _Table,
    "plugins": _Table,
    "mcp": _Table,
    "mcp_file": str,
    "limits": _Table,
    "steward": _Table,
    "server": _Table,
    "temporal": _Table,
    "worker": _Table,
}
_TEMPORAL_FILES = ("tls_ca", "tls_cert", "tls_key")
_TEMPORAL = {
    **dict.fromkeys(("address", "namespace", "task_queue", "api_key_env"), str),
    "tls": bool,
    **dict.fromkeys((*_TEMPORAL_FILES, "tls_server_name"), str),
    "worker_timeout": float,
}
SERVER_LIMITS = ("body_bytes", "nesting", "turns", "requests")
SERVER_KEYS = {
    "host": str,
    "port": int,
    "allow_hosts": list[str],
    "allow_origins": list[str],
    "agents": list[str],
    "drain": float,
    "steward_model": str,
    "otel": bool,
    **{f"max_{name}": int for name in SERVER_LIMITS},
}
_WORKER = {"agents": list[str], "concurrency": int, "drain": float, "metrics": str, "otel": bool}
_LIMITS = {
    "default_stop": StopMode,
    "reach": bool,
    "max_calls": int,
    "max_waiting": int,
    "slot_classes": dict[str, int],
    "require_approval": list[str],
    "approval_timeout": float | str,
    "profile": Literal["strict", "permissive"],
    "lease": float,
    "close_timeout": float,
}
_AGENT = {
    "object": str,
    "model": str,
    "description": str,
    "instructions": str,
    "tools": tuple[str, ...],
    "handoffs": tuple[str, ...],
    "provider_tools": list[str | _Table],
    "output_type": str,
    "output_validator": str,
    "output_retries": int,
    "tool_search": bool | tuple[str, ...],
    "plugins": tuple[str, ...],
    "shell": _Table,
    "workspace": _Table,
    "budget": _Table,
}
_STEWARD = {"enabled": bool, "canary": _Table, "candidates": list[Any]}
_NOT_FOR_LOCAL = ("name", "base_url", "api_key_env", "region", "project")


def find() -> Path | None:
    """The file that `PULLCORD_CONFIG` names, or else the current folder's, if it has one."""
    if chosen := os.environ.get("PULLCORD_CONFIG", "").strip():
        return Path(os.path.expanduser(chosen))
    # A broken link is found, and then reported: to skip it would drop the file's limits.
    return Path(FILE_NAME) if os.path.lexists(FILE_NAME) else None


def load(path: str | os.PathLike[str] | None = None) -> Config:
    """Read `path`, or the file that `find` gives. With neither, every setting has its default.

    Raises `ConfigError`, which names the file and the key.
    """
    chosen = find() if path is None else Path(path)
    return Config() if chosen is None else parse(read(chosen), chosen)


def read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ConfigError(
                f"{path} is over {MAX_FILE_BYTES // 2**20} MiB; is it the right file?"
            )
        return data.decode("utf-8-sig")
    except OSError as error:
        raise ConfigError(f"{path} cannot be read ({error.strerror}).") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8, as TOML must be; save it as UTF-8.") from None


def parse(text: str, path: Path) -> Config:
    with located(str(path)):
        try:
            document = tomllib.loads(text)
        except (ValueError, RecursionError) as error:
            raise ConfigError(
                f"it is not valid TOML: {error}.{_odd_character(text, error)}"
            ) from None
        if note := no_break_space_note(text):
            logger.warning("%s: %s", path, note)
        _refuse_misplaced_limits(document)
        top, path = checked(document, "", _TOP), Path(os.path.abspath(path))
        config = Config(
            path=path,
            model=top.get("model"),
            agents={name: _agent(name, table) for name, table in top.get("agents", {}).items()},
            models={name: _model(name, table) for name, table in top.get("models", {}).items()},
            plugins={
                name: typed(table, f"plugins.{name}", _Table)
                for name, table in top.get("plugins", {}).items()
            },
            limits=_limits(top.get("limits", {})),
            mcp=read_servers(top, path.parent, [SHELL, *top.get("agents", {})]),
            steward=_steward(top.get("steward", {}), path.parent),
            server=top.get("server", {}),
            temporal=_temporal(top.get("temporal", {}), path.parent),
            worker=checked(top.get("worker", {}), "worker", _WORKER),
        )
        _check_references(config)
    return config


def _odd_character(text: str, error: Exception) -> str:
    """Name the character at which TOML gave up, if an editor would show it as an ordinary one."""
    if not (place := re.search(r"at line (\d+), column (\d+)", str(error))):
        return ""
    line = text.replace("\r\n", "\n").split("\n")[int(place[1]) - 1]
    character = line[int(place[2]) - 1 :][:1]
    if character == "\r":
        return " Its lines end in CR alone; save it with LF or CRLF."
    if line.startswith("```"):
        return " That is a Markdown fence; keep only the TOML."
    if character.isascii():
        return ""
    name = unicodedata.name(character, "character").lower()
    return f" There is a {name} (U+{ord(character):04X}) there; type a plain one."


def server_table(config: Config) -> _Table:
    """Check the `[server]` table, and return it. Loading does not, as few commands need it."""
    with located(str(config.path)):
        table = checked(config.server, "server", SERVER_KEYS)
        for key in (f"max_{name}" for name in SERVER_LIMITS):
            positive(f"server.{key}", table.get(key, 1), whole=True)
    return table


def ineffective_settings(config: Config) -> Iterator[tuple[str, str]]:
    """List the restrictions that restrict nothing, each with its remedy."""
    for name, table in (("server", config.server), ("worker", config.worker)):
        if table.get("agents") == []:
            yield f"{name}.agents is empty, which stands for every agent", "name those to run"
    used = {tool for agent in config.agents.values() for tool in agent.tools}
    for name, table in config.mcp.items():
        if name not in used and (table.get("approval") or "tools" in table):
            remedy = f"add {name!r} to an agent's tools; a server made in Python has its own"
            yield f"no agent uses mcp.{name}, so its restrictions have no effect", remedy


def _refuse_misplaced_limits(document: _Table) -> None:
    """A line added at the end of a file lands in the last table, which may never be checked."""
    agents = document.get("agents")
    tables = {"": document, **{f"{name}.": document.get(name) for name in ("server", "worker")}}
    if isinstance(agents, dict):
        tables |= {f"agents.{name}.": table for name, table in agents.items()}
    for where, table in tables.items():
        if isinstance(table, dict) and (misplaced := table.keys() & _LIMITS.keys()):
            raise ConfigError(
                f"there is no setting {where + min(misplaced)!r}; put it in [limits]."
            )


def _temporal(table: _Table, folder: Path) -> _Table:
    if "api_key" in table:
        raise ConfigError("temporal: keep the key out of this file; use api_key_env.")
    return {
        name: folder / os.path.expanduser(value) if name in _TEMPORAL_FILES else value
        for name, value in checked(table, "temporal", _TEMPORAL).items()
    }


def _limits(table: object) -> dict[str, Any]:
    if limits := checked(table, "limits", _LIMITS):
        from pullcord.runtime.api.runtime import Runtime

        if "require_approval" in limits:
            limits["require_approval"] = [entry.strip() for entry in limits["require_approval"]]
        if isinstance(timeout := limits.get("approval_timeout"), str):
            if timeout.strip().lower() != "never":
                raise ConfigError('limits.approval_timeout is a number of seconds, or "never".')
            limits["approval_timeout"] = None
        # A `module:function` reaches a runtime only later, as the name of its tool.
        names = [entry for entry in limits.get("require_approval", ()) if ":" not in entry]
        with located("limits"):  # It checks them, and starts nothing until it is opened.
            Runtime(":memory:", **{**limits, "require_approval": names})
    return limits


def _agent(name: str, table: object) -> AgentSettings:
    where = f"agents.{name}"
    values = checked(table, where, _AGENT)
    if "object" in values and len(values) > 1:
        raise ConfigError(f"{where} has an object, which brings its own settings; drop the rest.")
    if "shell" in values:
        from pullcord.tools import shell

        keys = options_of(shell, root=str | list[str], approval=bool)
        values["shell"] = checked(values["shell"], f"{where}.shell", keys)
        if SHELL not in values.get("tools", ()):
            raise ConfigError(f'{where}.shell has no effect; add "shell" to {where}.tools.')
    if "workspace" in values:
        from pullcord.tools import workspace

        keys = options_of(workspace, root=str, approval=bool, snapshots=bool | str, hide=list[str])
        values["workspace"] = checked(values["workspace"], f"{where}.workspace", keys)
        if WORKSPACE not in values.get("tools", ()):
            raise ConfigError(f'{where}.workspace has no effect; add "workspace" to {where}.tools.')
    values["provider_tools"] = tuple(
        _provider_tool(each, f"{where}.provider_tools[{index}]")
        for index, each in enumerate(values.get("provider_tools", ()))
    )
    budget = checked(values.pop("budget", {}), f"{where}.budget", typing.get_type_hints(Budget))
    with located(where):
        ids.check_name("An agent's name", name)
        return AgentSettings(budget=Budget(**budget), **values)


def _provider_tool(given: str | _Table, where: str) -> ProviderTool:
    table = {"name": given} if isinstance(given, str) else given
    values = checked(table, where, {"name": str, "options": dict[str, _Table]})
    with located(where):
        return ProviderTool(values.get("name", ""), values.get("options", {}))


def _model(alias: str, table: object) -> ModelSettings:
    where = f"models.{alias}"
    keys = options_of(Model.__init__, api_key=None, api_key_env=str, fallbacks=tuple[str, ...])
    if alias == LOCAL:
        keys = {key: kind for key, kind in keys.items() if key not in _NOT_FOR_LOCAL}
        keys["max_wait"] = float
    values = checked(table, where, keys)
    if alias != LOCAL and "name" not in values:
        raise ConfigError(f'{where} needs a name, such as name = "ollama:qwen3".')
    settings = ModelSettings(
        name=values.pop("name", LOCAL),
        api_key_env=values.pop("api_key_env", None),
        fallbacks=values.pop("fallbacks", ()),
        options=values,
    )
    with located(where):
        positive("max_wait", values.get("max_wait", 1))
        common = {key: value for key, value in values.items() if key != "max_wait"}
        Model(f"compatible:{LOCAL}" if alias == LOCAL else settings.name, **common)
    return settings


def _steward(table: object, folder: Path) -> StewardSettings:
    values = checked(table, "steward", _STEWARD)
    canary = checked(values.pop("canary", {}), "steward.canary", typing.get_type_hints(Canary))
    if "candidates" in values:
        values["candidates"] = tuple(
            _candidate(each, f"steward.candidates[{index}]", folder)
            for index, each in enumerate(values["candidates"])
        )
    with located("steward.canary"):
        return StewardSettings(canary=Canary(**canary), **values)


def _candidate(table: object, where: str, folder: Path) -> Candidate:
    hints = typing.get_type_hints(Candidate)
    values = checked(table, where, {f.name: hints[f.name] for f in dataclasses.fields(Candidate)})
    if "name" not in values:
        raise ConfigError(f"{where} needs a name.")
    if (gguf := values.get("gguf")) and not gguf.startswith(HUB_PREFIX):
        values["gguf"] = str(folder / os.path.expanduser(gguf))
    if (command := values.get("command")) and os.path.dirname(command[0]):
        values["command"] = [str(folder / os.path.expanduser(command[0])), *command[1:]]
    with located(where):
        return Candidate(**values)


def _check_references(config: Config) -> None:
    def check_model(name: str, where: str) -> None:
        if name == LOCAL or name in config.models:
            return
        if ":" not in name:
            hint = nearest(name, [*config.models, LOCAL])
            raise ConfigError(
                f"{where}: {name!r} is neither provider:name nor a model here; {hint}"
            )
        with located(where):
            Model(name)

    if config.model is not None:
        check_model(config.model, "model")
    for alias, model in config.models.items():
        for fallback in model.fallbacks:
            check_model(fallback, f"models.{alias}.fallbacks")
    for name, agent in config.agents.items():
        if agent.model is not None:
            check_model(agent.model, f"agents.{name}.model")
        elif agent.object is None and config.model is None:
            raise ConfigError(f'agents.{name} needs a model, such as model = "local".')
        for tool in agent.tools:
            if (
                tool not in (named := [SHELL, WORKSPACE, ASK_USER, *config.agents, *config.mcp])
                and ":" not in tool
            ):
                hint = nearest(tool, named)
                raise ConfigError(
                    f"agents.{name}.tools: {tool!r} is not module:function or an agent; {hint}"
                )
        for target in agent.handoffs:
            if target not in (others := [each for each in config.agents if each != name]):
                hint = nearest(target, others)
                raise ConfigError(
                    f"agents.{name}.handoffs: {target!r} is not another agent of this file; {hint}"
                )
