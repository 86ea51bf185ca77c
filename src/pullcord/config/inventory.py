"""Lists the tools of some agents, and finds the one that a misspelt name was meant for."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from pullcord.core.spelling import stands_for
from pullcord.runtime.setup.agent_tool import AgentTool
from pullcord.runtime.setup.definition import BaseAgent, definition_of
from pullcord.runtime.setup.tool_entries import ToolsFor
from pullcord.tools.base import Tool, ToolSource
from pullcord.tools.functions.function import FunctionTool, as_tool
from pullcord.tools.plugins import PluginHost

WILDCARD = re.compile(r"[*?[]")


class Inventory:
    """The names of a set of tools, as far as they are known at one moment.

    `servers` has the settings of the file's MCP servers. `plugins` is the host of a running
    runtime, without which no plugin's or server's tools are known. Whoever makes an inventory
    fills it and reads it on one thread, and it starts nothing that a stop could reach.
    """

    def __init__(
        self, servers: Mapping[str, Mapping[str, Any]], plugins: PluginHost | None = None
    ) -> None:
        self.plugins = plugins
        self.names: set[str] = set()
        self.gated: set[str] = set()
        """Those whose every call needs approval already."""
        self.provider_tools: set[str] = set()
        """Those that a provider runs itself, so that no approval can hold them back."""
        self.started: set[str] = set()
        """The MCP servers whose tools are among them."""
        self.is_open_ended = False
        """More tools may come, under any name."""
        self._prefixes: dict[str, str] = {}
        """For each MCP server that has not started, how its tools' names will begin."""
        self._aliases: list[tuple[str, str]] = []
        """Words that a person might take for a tool's name, each with the name to use."""
        self._agents: set[BaseAgent[Any]] = set()
        self._servers = servers

    def add(self, entry: Any) -> None:
        """Add anything that an agent's `tools` may hold."""
        if isinstance(found := as_tool_or_source(entry), ToolSource):
            self._add_source(found)
        elif isinstance(found, ToolsFor):
            self.is_open_ended = True
        else:
            self._add_tool(found)

    def add_tools_of(self, agent: BaseAgent[Any]) -> None:
        """Add an agent's tools, those of its sub-agents, and those of its handoffs' targets."""
        if agent in self._agents:  # Handoffs may go round in a ring.
            return
        self._agents.add(agent)
        definition = definition_of(agent)
        for entry in (*definition.tools.values(), *definition.sources):
            self.add(entry)
        self.provider_tools.update(tool.name for tool in definition.provider_tools)
        self.is_open_ended |= bool(definition.choosers)
        for name in definition.plugins:
            self.add_plugin(name)

    def add_plugin(self, name: str) -> None:
        if self.plugins is None or name not in self.plugins.loaded():
            self.is_open_ended = True
            return
        for tool in self.plugins.tools(name):
            self._add_tool(tool, name)

    def add_server(self, name: str) -> None:
        """Add an MCP server that has not started."""
        if prefix := self._prefix_of(name):
            self._prefixes[name] = prefix
            self._aliases.append((name, f"{prefix}*"))
        else:
            self.is_open_ended = True

    def has(self, pattern: str) -> bool:
        return any(fnmatchcase(name, pattern) for name in self.names)

    def servers_for(self, pattern: str) -> set[str]:
        """List the MCP servers that have not started, and whose tools the pattern could match."""
        head, *wild = WILDCARD.split(pattern, maxsplit=1)
        return {
            server
            for server, prefix in self._prefixes.items()
            if head.startswith(prefix) or (wild and prefix.startswith(head))
        }

    def meant_by(self, entry: str) -> list[str]:
        """List the tools that `entry` plainly stands for, although it does not match them."""
        known = [*((name, name) for name in self.names), *self._aliases]
        return sorted({name for alias, name in known if stands_for(entry, alias)})

    def _add_tool(self, tool: Tool, *aliases: str) -> None:
        for each in (tool, *tool.companions):
            self.names.add(each.name)
            if each.approval is True:
                self.gated.add(each.name)
        if isinstance(tool, FunctionTool):
            aliases = (*aliases, getattr(tool.function, "__name__", tool.name))
        self._aliases += [(alias, tool.name) for alias in aliases]
        if isinstance(tool, AgentTool):
            self.add_tools_of(tool.agent)
        elif (successor := tool.successor()) is not None:
            self.add_tools_of(successor)

    def _add_source(self, source: ToolSource) -> None:
        tools = source.tools(self.plugins.executor) if self.plugins else ()
        if not tools:
            self.add_server(source.name)
            return
        self.started.add(source.name)
        self._prefixes.pop(source.name, None)
        prefix = self._prefix_of(source.name) or f"{source.name}_"
        for tool in tools:
            self._add_tool(tool, source.name, tool.name.removeprefix(prefix))

    def _prefix_of(self, server: str) -> str:
        """How the server's tools' names begin. It is empty if that cannot be told."""
        prefix = (
            self._servers[server].get("prefix", f"{server}_") if server in self._servers else ""
        )
        return prefix if re.fullmatch(r"[A-Za-z_][\w-]*", prefix, re.ASCII) else ""


def as_tool_or_source(entry: Any) -> Tool | ToolSource | ToolsFor:
    """Convert an entry of an agent's `tools` as `Agent` does."""
    if isinstance(entry, ToolSource | ToolsFor):
        return entry
    return AgentTool(entry) if isinstance(entry, BaseAgent) else as_tool(entry)
