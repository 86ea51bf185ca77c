"""Which tools a turn's model may call, and which of their schemas it is sent."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase

import msgspec

from pullcord.core.model import ToolSpec
from pullcord.runtime.execution.hooks import HookRunner
from pullcord.runtime.execution.info import TurnInfo
from pullcord.runtime.execution.long_results import LongResults, request_size
from pullcord.runtime.execution.turn_log import TurnLog
from pullcord.tools.base import Tool
from pullcord.tools.paging import ResultReader
from pullcord.tools.searching import SEARCH_TOOLS, ToolSearch, names_in_use
from pullcord.turn.shortened import READ_RESULT

MAX_FOUND_TOOLS = 40
BUILT_IN = (READ_RESULT, SEARCH_TOOLS)


class Toolbox:
    """The agent's tools, and Pullcord's own for reading long results and for finding tools.

    What the model has been shown follows from the transcript, so any owner of the turn offers the
    same. It owns nothing that changes, is used on the turn's loop, and a stop does not concern it.
    """

    def __init__(self, info: TurnInfo, log: TurnLog, hooks: HookRunner) -> None:
        self._info, self._log = info, log
        self.results = LongResults(info, log, hooks)

    def callable(self) -> dict[str, Tool]:
        """Every tool that a call may name, whether or not its schema has been sent."""
        tools, transcript = self._info.tools(), self._log.transcript
        if transcript is not None and transcript.shortened and self._has_room_for_reader(tools):
            tools = tools | {READ_RESULT: self._reader}
        if self._info.agent.tool_search and any(map(self._is_deferred, tools.values())):
            tools = tools | {SEARCH_TOOLS: self._search}
        return tools

    def offered(self) -> tuple[ToolSpec, ...]:
        """The schemas for the next request."""
        tools = self.callable()
        if SEARCH_TOOLS not in tools or tools[SEARCH_TOOLS] is not self._search:
            return tuple(tool.spec for tool in tools.values())
        deferred = {name for name, tool in tools.items() if self._is_deferred(tool)}
        in_use = dict.fromkeys(name for name in self._names_in_use() if name in deferred)
        latest = [tools[name].spec for name in itertools.islice(in_use, MAX_FOUND_TOOLS)]
        hidden = deferred.difference(spec.name for spec in self._that_fit(latest))
        return tuple(tool.spec for name, tool in tools.items() if name not in hidden)

    def can_offer_reader(self) -> bool:
        """Whether a result that is shortened now could be read in full. From any thread."""
        is_for_model = self._log.state.created.call is None
        return is_for_model and READ_RESULT not in self._info.agent.tools

    def reader_size(self) -> int | None:
        """The bytes that offering the reader would add to a request. None if it cannot be."""
        if self.callable().get(READ_RESULT) is self._reader:
            return 0
        fits = self._has_room_for_reader(self._info.tools())
        return _size(self._reader.spec) if fits else None

    @functools.cached_property
    def _reader(self) -> ResultReader:
        return ResultReader(READ_RESULT, self.results.load, self.results.page_size)

    @functools.cached_property
    def _search(self) -> ToolSearch:
        return ToolSearch(self._searchable)

    def _names_in_use(self) -> Iterator[str]:
        if (transcript := self._log.transcript) is not None:
            yield from names_in_use(transcript.messages[transcript.forgotten :])
            yield from transcript.forgotten_tools

    def _that_fit(self, specs: list[ToolSpec]) -> list[ToolSpec]:
        """The first, and those within a third of a request. No compaction could remove them."""
        if (size := request_size(self._info, self._log)) is None:
            return specs
        totals = itertools.accumulate(map(_size, specs))
        return specs[: max(sum(total <= size // 3 for total in totals), 1)]

    def _has_room_for_reader(self, tools: Iterable[str]) -> bool:
        # An agent with no tools may have a model that takes none.
        return bool(tools) and READ_RESULT not in tools

    def _searchable(self) -> list[ToolSpec]:
        return [tool.spec for tool in self._info.tools().values()]

    def _is_deferred(self, tool: Tool) -> bool:
        agent, name = self._info.agent, tool.name
        if tool is self._reader or tool is self._search or name == agent.tool_choice:
            return False
        return any(fnmatchcase(name, pattern) for pattern in agent.tool_search)


def _size(spec: ToolSpec) -> int:
    return len(msgspec.json.encode(spec)) + 1
