"""Turns a turn's requests to one model into HTTP bodies, encoding each message once."""

import logging
import re
from collections.abc import Collection, Mapping
from typing import Any, NoReturn

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from pullcord.core import media
from pullcord.core.errors import ErrorKind
from pullcord.core.messages import AssistantMessage, ProviderData, Text, UserMessage
from pullcord.core.model import ModelRequest, ToolSpec, least
from pullcord.core.text import one_line, storable
from pullcord.models.faults.faults import ErrorFields, Fault, ProviderError
from pullcord.models.providers.model import Model
from pullcord.models.wire.cut_off import Bounds, cap_in
from pullcord.models.wire.dialect import HISTORY, Dialect, Extra, Post, Prompt, Query, ToolAccess
from pullcord.models.wire.draft import Draft
from pullcord.models.wire.history import History
from pullcord.models.wire.secrets import secrets_in, without

logger = logging.getLogger("pullcord")

MESSAGES_AT_ONCE = 250
_HEADERS = {"content-type": "application/json", "user-agent": "pullcord"}
_REFUSALS = {
    Extra.ATTACHMENTS: r"image|vision|multi.?modal|mmproj|document|pdf|\bfile\b|tool call should",
    Extra.REASONING: r"reasoning_content.{0,40}(unsupported|not (allowed|permitted))"
    r"|(extra|unknown|unexpected).{0,200}reasoning_content",
    Extra.PROVIDER_PARTS: r"container|citation|server_tool_use|srvtoolu_|item with id|_call'",
    Extra.STRICT_TOOLS: r"strict|invalid schema for function",
    Extra.OUTPUT_FORMAT: r"schema|response_format|text\.format|output_(config\.)?format|grammar"
    r"|structured output|mime type|json mode",
}
"""The words of an error that blames each extra."""


class _Preamble(Struct, frozen=True):
    """What follows from a request's instructions, tools and output schema."""

    given: tuple[Any, ...]
    query: Query
    extras: frozenset[Extra]
    bare_tools: frozenset[str]


class Shown(Struct):
    """A request's body, less any key that a setting has put into it."""

    data: bytes
    mark: object
    follows: object = None
    repeated: int = 0
    """It begins with this many bytes of the body whose `mark` is `follows`."""


class _Template:
    """An encoded request with a gap for its history."""

    def __init__(self, query: Query, post: Post, model: Model, keys: Collection[str]) -> None:
        self.query, self.url, self._reopened = query, post.url, post.reopened
        headers = {name.lower(): value for name, value in post.headers.items()}
        self.headers = {**_HEADERS, **headers, **model.extra_headers}
        fields = _merged(post.body, model.extra_body)
        self.cap = cap_in(fields)
        body = msgspec.json.encode(fields)
        self._before, self._gap, self._after = body.partition(HISTORY)
        self._shown = without(keys, self._before), without(keys, self._after)
        self.start = self._shown[0], self._reopened
        """If this is the same, two bodies begin alike for as long as their histories do."""
        self._has_keys = self._shown != (self._before, self._after)

    def body(self, history: bytearray) -> bytes:
        if not self._gap:  # `extra_body` has replaced the messages.
            return self._before
        entries = history[: -self._reopened] if self._reopened else history
        return b"".join((self._before, entries, self._after))

    def shown_before(self, history_bytes: int) -> int:
        """How many bytes of a shown body are settled by that many of its history."""
        return len(self._shown[0]) + (max(history_bytes - self._reopened, 0) if self._gap else 0)

    def without_keys(self, body: bytes) -> bytes:
        if not self._has_keys:
            return body
        before, after = self._shown
        return b"".join((before, body[len(self._before) : len(body) - len(self._after)], after))


class Encoder:
    """Encodes one turn's requests to one model, on the event loop.

    It owns the encoded history and the extras that the server has refused. It never waits, so a
    stop cannot come in the middle of its work.
    """

    def __init__(self, dialect: Dialect, model: Model, api_key: str | None = None) -> None:
        self._api_key = api_key or ""
        self._dialect = dialect
        self._model = model
        self._name = str(model)
        self._history = History(dialect, self._name)
        self._preamble: _Preamble | None = None
        self._template: _Template | None = None
        self._last_shown: tuple[_Template, object] | None = None
        self._refused: frozenset[Extra] = frozenset()
        self._encoded = False
        """False if the last request was refused here, and so never reached the server."""
        self.chars = 0
        """About how much the request last encoded gives the model to read."""

    def check(self, request: ModelRequest) -> None:
        """Raise `ProviderError` if the model lacks what the tools or the newest prompt need."""
        self._check_prompt(request)
        self._make_preamble(request, ())

    def encode_ahead(self, request: ModelRequest) -> bool:
        """Encode a part of a long history that is new. False once `encode` has little left."""
        if len(request.messages) <= MESSAGES_AT_ONCE:
            return False
        self._encoded = False
        self._current_preamble(request)  # A change in it may clear what is encoded.
        if (end := self._history.length + MESSAGES_AT_ONCE) >= len(request.messages):
            return False
        self._history.update(request.messages[:end])
        return True

    def encode(
        self, request: ModelRequest, *, stream: bool
    ) -> tuple[str, Mapping[str, str], bytes]:
        """The URL, headers and body, with marks for `files`. It raises as `check` does."""
        history, model, messages = self._history, self._model, request.messages
        self._encoded = False
        if self._template is None or (messages and isinstance(messages[-1], UserMessage)):
            self._check_prompt(request)
        usual = self._current_preamble(request).query
        history.update(messages)
        self.chars = history.chars + len(usual.instructions) + len(usual.tools or b"")
        last, choice = history.last, usual.tool_choice
        after_results = isinstance(last, Prompt) and bool(last.results) and not last.parts
        if after_results and choice != "none" and not request.tool_choice:
            choice = None  # A call forced at every step would never let the turn end.
        query = replace(
            usual,
            opening=history.opening,
            after_results=after_results,
            tool_choice=choice,
            max_output_tokens=least(model.max_output_tokens, request.max_output_tokens),
            stream=stream,
        )
        template = self._template
        if template is None or template.query != query:
            settings = [model.extra_body, *(tool.options for tool in request.provider_tools)]
            keys = {self._api_key, *secrets_in(settings)}
            template = self._template = _Template(query, self._dialect.post(query), model, keys)
        self._encoded = True
        return template.url, template.headers, template.body(history.encoded)

    @property
    def has_attachments(self) -> bool:
        """Whether the request last encoded has an image or a PDF."""
        return bool(self._history.attachments)

    def files(self) -> media.Contents:
        """The data behind the marks in the body last encoded."""
        return media.contents_of(self._history.attachments)

    def shown(self, body: bytes) -> Shown:
        """The body last encoded, for the record. Call it once for each body that is sent."""
        template, history, last = self._template, self._history, self._last_shown
        assert template is not None
        shown = Shown(template.without_keys(body), mark=object())
        if last is not None and last[0].start == template.start:
            shown.follows, shown.repeated = last[1], template.shown_before(history.untouched)
        self._last_shown, history.untouched = (template, shown.mark), len(history.encoded)
        return shown

    def message(self, draft: Draft) -> AssistantMessage:
        """The whole reply to the request last encoded."""
        bounds = Bounds(
            cap=self._template.cap if self._template else None,
            window=self._model.context_window,
            hidden_cap=self._dialect.features.hides_cap,
            bare_tools=self._preamble.bare_tools if self._preamble else frozenset(),
        )
        message = draft.message(self._name, bounds)
        for part in message.parts:
            if isinstance(part, ProviderData) and "block" not in (part.opaque or {}):
                logger.warning(
                    "%s sent a part of the kind %r. It is kept in the reply as ProviderData, but"
                    " Pullcord does not act on it.",
                    self._name,
                    one_line(part.kind, 80),
                )
        return self._history.stamped(message)

    def enforces_only_without_tools(self, schema: dict[str, Any]) -> bool:
        """Whether forbidding calls would make the server hold its answer to `schema`."""
        form = self._dialect.output_format
        if Extra.OUTPUT_FORMAT in self._refused or form(schema, ToolAccess.CALLABLE):
            return False
        return form(schema, ToolAccess.FORBIDDEN) is not None

    def concede(self, fault: Fault) -> bool:
        """If `fault` blames an extra that the last request had, leave that out from now on.

        True means that the request is worth sending again. That happens once for each extra.
        """
        # llama.cpp and Ollama answer 500 to an image for a model that cannot see.
        refused = fault.kind is ErrorKind.INVALID or fault.status == 500
        if self._preamble is None or not (self._encoded and refused):
            return False
        sent = (self._preamble.extras | self._history.extras) - self._refused
        for extra, words in _REFUSALS.items():
            if extra in sent and re.search(words, fault.detail, re.IGNORECASE):
                logger.warning(
                    "%s refused %s, so this turn goes on without. It said: %s",
                    self._name,
                    extra.value,
                    fault.detail,
                )
                self._refused |= {extra}
                return True
        return False

    def _check_prompt(self, request: ModelRequest) -> None:
        """Older prompts were for another model; in them, a note stands in for what this lacks."""
        prompts = (each for each in reversed(request.messages) if isinstance(each, UserMessage))
        for part in next(prompts, UserMessage(())).parts:
            if not isinstance(part, Text) and (lack := self._dialect.features.lacks(part)):
                _refuse(f"it {lack}")

    def _current_preamble(self, request: ModelRequest) -> _Preamble:
        given = (
            request.instructions,
            request.tools,
            request.provider_tools,
            request.tool_choice,
            request.output_schema,
            request.output_instructions,
            self._refused,
        )
        if self._preamble is None or self._preamble.given != given:
            self._preamble = self._make_preamble(request, given)
            query, extra_body = self._preamble.query, self._model.extra_body
            overrides = [extra_body.get(name) for name in ("system", "tools", "toolConfig")]
            preamble = msgspec.json.encode([query.instructions, overrides]) + (query.tools or b"")
            self._history.set_preamble(preamble, has_tools=bool(query.tools), refused=self._refused)
        return self._preamble

    def _make_preamble(self, request: ModelRequest, given: tuple[Any, ...]) -> _Preamble:
        dialect, choice = self._dialect, request.tool_choice or self._model.tool_choice
        tools, provided = [*map(self._tool, request.tools)], self._provider_tools(request)
        if choice == "none" and not (tools and dialect.features.tool_choice_none):
            tools, provided = [], []
        access = ToolAccess.FORBIDDEN if choice == "none" else ToolAccess.CALLABLE
        access = access if tools or provided else ToolAccess.ABSENT

        output, instructions = None, request.instructions
        if request.output_schema is not None and Extra.OUTPUT_FORMAT not in self._refused:
            output = dialect.output_format(request.output_schema, access)
        if request.output_instructions and not (output and output.replaces_instructions):
            instructions = "\n\n".join(filter(None, (instructions, request.output_instructions)))

        extras = {Extra.OUTPUT_FORMAT} if output else set()
        if sum(bool(t.strict) for t in tools) > sum(bool(t.strict) for t in request.tools):
            extras.add(Extra.STRICT_TOOLS)
        query = Query(
            instructions=storable(instructions),
            tools=Raw(dialect.encode_tools(tools, provided)) if tools or provided else None,
            has_functions=bool(tools),
            strict=any(tool.strict for tool in tools),
            provider_tools=tuple(tool.name for tool in request.provider_tools if provided),
            tool_choice=choice if tools else None,
            output=output,
        )
        bare = (tool.name for tool in request.tools if tool.parameters.get("properties") == {})
        return _Preamble(given, query, frozenset(extras), frozenset(bare))

    def _tool(self, tool: ToolSpec) -> ToolSpec:
        """The tool with `strict` settled, and with the schema that strict mode needs."""
        wanted = tool.strict or (tool.strict is None and Extra.STRICT_TOOLS not in self._refused)
        schema = self._dialect.strict_schema(tool) if wanted else None
        if schema is not None:
            return replace(tool, parameters=schema, strict=True)
        if tool.strict:
            _refuse(f"it cannot enforce the schema of the tool {tool.name!r}; leave strict unset")
        return replace(tool, strict=False)

    def _provider_tools(self, request: ModelRequest) -> list[dict[str, Any]]:
        features, definitions = self._dialect.features, []
        for tool in request.provider_tools:
            if (definition := features.definition(tool, self._model.provider)) is None:
                known = ", ".join(features.provider_tools) or "none"
                _refuse(f"it has no provider-run tool {tool.name!r} (it has {known})")
            if request.tools and not features.mixes_tools:
                _refuse(f"it cannot use the provider-run tool {tool.name!r} beside other tools")
            definitions.append(definition)
        return definitions


def _refuse(problem: str) -> NoReturn:
    raise ProviderError(ErrorFields(message=problem, kind=ErrorKind.INVALID, retry=False))


def _merged(body: Mapping[str, Any], extra: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(body)
    for name, value in extra.items():
        both_objects = isinstance(value, dict) and isinstance(merged.get(name), dict)
        merged[name] = _merged(merged[name], value) if both_objects else value
    return {name: value for name, value in merged.items() if value is not None}
