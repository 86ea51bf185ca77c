"""Reads the parameters of OpenAI's requests, and refuses by name those an agent cannot honour."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from pullcord.core.errors import UsageError
from pullcord.core.model import ToolSpec
from pullcord.journal.tables.served import Served
from pullcord.runtime.api.agent import Agent
from pullcord.runtime.hosting import client_format
from pullcord.runtime.setup.definition import definition_of
from pullcord.server.http.content import Strict, at_most
from pullcord.server.http.errors import unsupported
from pullcord.work.off_loop import off_loop

TokenCap = Annotated[int, Field(ge=1, lt=2**31)]
NO_LOGPROBS = "a turn keeps no probabilities"
ANY_OBJECT = {"type": "object", "additionalProperties": True}
# For each, the values that ask for nothing, which clients send unprompted, and why no other works.
_NEUTRAL: dict[str, tuple[tuple[object, ...], str]] = {
    "functions": (([],), "use tools"),
    "function_call": (("auto",), "use tool_choice"),
    "response_format": (({"type": "text"},), "use text.format"),
    "text": (({}, {"format": {"type": "text"}}), "use response_format"),
    "n": ((1,), "a turn has one answer"),
    "conversation": ((), "use previous_response_id"),
    "logprobs": ((False,), NO_LOGPROBS),
    "top_logprobs": ((0,), NO_LOGPROBS),
    "include": (([],), "it is a parameter of responses"),
    "modalities": ((["text"],), "an answer is text"),
}
UNUSED = (
    *("top_p", "top_k", "min_p", "seed", "stop", "logit_bias"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
    *("reasoning", "reasoning_effort", "verbosity", "prediction"),
    *("store", "truncation", "service_tier", "user", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
)
"""Settings that the agent's model or the server decides. docs/reference/http.md must list each."""


_MetadataValue = Annotated[str, Field(max_length=512)]


class Function(Strict):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def spec(self) -> ToolSpec:
        parameters = {"type": "object"} | (self.parameters or {"properties": {}})
        # Clients ask for `strict` by default, and True would refuse every model that lacks it.
        strict = False if self.strict is False else None
        return ToolSpec(self.name, self.description or "", parameters, strict)


class FunctionName(Strict):
    name: str


class Schema(Strict):
    name: str | None = None
    description: str | None = None
    schema_: dict[str, Any] = Field(alias="schema")
    strict: bool | None = None

    def described(self) -> dict[str, Any]:
        descriptions = (self.description, self.schema_.get("description"))
        joined = "\n\n".join(dict.fromkeys(str(each) for each in descriptions if each))
        return self.schema_ | {"description": joined} if joined else self.schema_


class PlainFormat(Strict):
    type: Literal["text", "json_object"]

    def described(self) -> dict[str, Any] | None:
        return ANY_OBJECT if self.type == "json_object" else None


class StreamOptions(Strict):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None


class Parameters(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")
    model: str = Field(description="An agent's name.")
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    parallel_tool_calls: bool | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    metadata: Annotated[dict[str, _MetadataValue], at_most(16, "keys here")] | None = None

    def refuse_the_rest(self) -> None:
        for name, value in (self.model_extra or {}).items():
            neutral, why = _NEUTRAL.get(name, ((), ""))
            if value is not None and value not in neutral and name not in UNUSED:
                raise unsupported(name, why)

    def unused(self) -> list[str]:
        """The names of the settings that the request gave, and that will have no effect."""
        given = {name: getattr(self, name, None) for name in UNUSED}
        if given["store"] is True:
            del given["store"]
        return [name for name, value in given.items() if value is not None]

    async def served(
        self,
        agent: Agent[Any],
        tools: list[Function],
        choice: str | FunctionName | None,
        schema: dict[str, Any] | None,
        **more: Any,
    ) -> Served:
        """Check what both APIs ask of a turn, and return it in the form that is stored."""
        self.refuse_the_rest()
        names = [tool.name for tool in tools]
        if isinstance(choice, FunctionName):
            if choice.name not in names or choice.name in ("auto", "none", "required"):
                raise UsageError(f"tool_choice cannot be {choice.name!r:.80}; name one of tools.")
            choice = choice.name
        elif choice == "required" and not tools:
            raise UsageError("tool_choice is 'required', but the request has no tools.")
        if schema is not None:
            await off_loop(client_format.check, schema, definition_of(agent))
        return Served(
            temperature=self.temperature,
            metadata=self.metadata or {},
            client_tools=tuple(tool.spec() for tool in tools),
            returns_calls=bool(tools),
            returns_one_call=self.parallel_tool_calls is False,
            unused=tuple(self.unused()),
            tool_choice=None if choice == "auto" else choice,
            output_schema=schema,
            **more,
        )
