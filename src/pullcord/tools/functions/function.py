"""Makes a tool of any function."""

import dataclasses
import functools
import inspect
import re
import types
from collections.abc import Callable
from typing import Any, Generic, Literal, ParamSpec, TypedDict, TypeVar, Unpack, overload

from pullcord.core.durations import is_seconds
from pullcord.core.effects import Footprint
from pullcord.core.errors import UsageError
from pullcord.core.events import QuestionAnswered
from pullcord.core.model import ToolSpec
from pullcord.core.outcomes import DEFAULT_GRACE_S, StopMode
from pullcord.tools.base import ApprovalRule, Call, InvalidArguments, PastCall, Tool
from pullcord.tools.context import context_for
from pullcord.tools.functions.adapters import is_langchain_tool, langchain_adapter
from pullcord.tools.results import ToolError, collected, collected_async
from pullcord.work.cancel import CancelSignal, current_signal
from pullcord.work.forks import ForkLock
from pullcord.work.jobs.executor import Executor
from pullcord.work.jobs.job import Worker
from pullcord.work.workers.functions import function_worker, is_async
from pullcord.work.workers.tasks import TaskWorker
from pullcord.work.workers.threads import ThreadWorker

P = ParamSpec("P")
R = TypeVar("R")

# What OpenAI, Anthropic, Gemini and Bedrock all accept.
TOOL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")


class ToolOptions(TypedDict, total=False):
    name: str | None
    description: str | None
    stop: StopMode | Literal["interrupt", "finish", "kill"] | None
    timeout: float | None
    grace: float
    slots: int | str | None
    approval: ApprovalRule
    idempotent: bool
    sequential: bool
    undo: Callable[[PastCall], object] | None
    read_only: bool
    strict: bool | None
    external: bool


class FunctionTool(Tool, Generic[P, R]):
    """A function as a tool. Calling it calls the function, with no runtime involved."""

    def __init__(self, function: Callable[P, R], options: ToolOptions) -> None:
        from pullcord.tools.functions.external import ReturnType
        from pullcord.tools.functions.fingerprint import function_fingerprint
        from pullcord.tools.functions.signature import Signature

        name = tool_name(function, options.get("name"))
        check_options(name, options)
        _check_function(name, function, options)
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.options = options
        self.stop = StopMode(mode) if (mode := options.get("stop")) else None
        self.timeout_s = options.get("timeout")
        self.grace_s = options.get("grace", DEFAULT_GRACE_S)
        self.slots = options.get("slots")
        self.approval = options.get("approval", False)
        self.footprint = Footprint(
            read_only=options.get("read_only", False), has_undo=options.get("undo") is not None
        )
        # Passing an answer on again repeats nothing.
        self.idempotent = options.get("idempotent", False) or options.get("external", False)
        self.sequential = options.get("sequential", False)
        self._as_method: FunctionTool[..., R] | None = None
        self._is_async = is_async(function)
        self._signature = Signature(function, name)
        self._returns = ReturnType(function, name) if options.get("external") else None
        description = options.get("description") or self._signature.description
        self.spec = ToolSpec(name, description, self._signature.schema, options.get("strict"))
        self.fingerprint = function_fingerprint(function, self.spec)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> "FunctionTool[..., R]":
        """On a method, give each instance a tool of its own."""
        if instance is None or not _lacks_self(self.function):
            return self
        method = types.MethodType(self.function, instance)
        if self._as_method is None:
            # Reading a signature is slow, and every instance's is the same.
            unowned = types.MethodType(self.function, object())
            self._as_method = FunctionTool(unowned, self.options)
        bound: FunctionTool[..., R] = object.__new__(FunctionTool)
        vars(bound).update(vars(self._as_method), function=method, __wrapped__=method)
        return bound

    def __reduce__(self) -> tuple[Any, ...]:
        # A `kill` tool that calls another tool takes it along, and needs only the function.
        return functools.partial, (self.function,)

    def __copy__(self) -> "FunctionTool[P, R]":
        return self

    def __deepcopy__(self, memo: object) -> "FunctionTool[P, R]":
        return self

    def __repr__(self) -> str:
        return f"<tool {self.name}>"

    async def prepare(self, executor: Executor, default_stop: StopMode, deps: Any) -> None:
        await super().prepare(executor, default_stop, deps)
        if self._returns is None and self._mode(default_stop) is StopMode.KILL:
            with ForkLock():  # A child would wait for ever for an import that is under way.
                from pullcord.tools.functions.kill import prepare_kill

            takes_context = self._signature.context_parameter is not None
            await prepare_kill(
                executor, self.function, name=self.name, deps=deps, takes_context=takes_context
            )

    def parse(self, arguments: str) -> dict[str, Any]:
        return self._signature.parse(arguments)

    def needs_approval(self, arguments: dict[str, Any]) -> bool:
        return super().needs_approval(self._signature.defaults | arguments)

    def answer_schema(self, arguments: dict[str, Any]) -> dict[str, Any] | None:
        return self._returns.schema if self._returns else None

    def parse_answer(self, answer: str) -> Any:
        return self._returns.parse(answer) if self._returns else super().parse_answer(answer)

    def worker(self, arguments: dict[str, Any], call: Call) -> Worker:
        if self._returns is not None:
            if call.answer is None:
                raise InvalidArguments(f"{self.name} is external, and nobody here can answer it.")
            return function_worker(self._result_from, call.answer)
        function: Callable[..., Any] = self.function
        context_parameter = self._signature.context_parameter
        mode = self._mode(call.default_stop)
        if mode is StopMode.KILL:
            from pullcord.tools.functions.kill import kill_worker

            return kill_worker(function, arguments, call, context_parameter)
        body = functools.partial(self._body, arguments, call)
        if self._is_async:
            return TaskWorker(body, function=function)
        patient = context_parameter is not None
        return ThreadWorker(body, mode=mode, patient=patient, function=function)

    def _body(self, arguments: dict[str, Any], call: Call) -> Any:
        if (name := self._signature.context_parameter) is not None:
            arguments = arguments | {
                name: context_for(call, current_signal.get() or CancelSignal())
            }
        function: Callable[..., Any] = self.function
        value = function(**arguments)
        if not call.for_model:
            return value
        return collected_async(value) if self._is_async else collected(value)

    def undo_worker(self, call: PastCall) -> Worker:
        undo = self.options["undo"]
        assert undo is not None
        call = dataclasses.replace(call, arguments=self._signature.defaults | call.arguments)
        body = functools.partial(undo, call)
        if is_async(undo):
            return TaskWorker(body, function=undo)  # type: ignore[arg-type]
        mode = StopMode.FINISH if self.stop is StopMode.FINISH else StopMode.INTERRUPT
        return ThreadWorker(body, mode=mode, function=undo)

    async def _result_from(self, answer: QuestionAnswered) -> Any:
        if answer.error is not None:
            raise ToolError(answer.error)
        try:
            return self.parse_answer(answer.value)
        except UsageError as error:
            raise ToolError(str(error)) from None

    def _mode(self, default: StopMode) -> StopMode:
        return self.stop or (StopMode.INTERRUPT if self._is_async else StopMode(default))


@overload
def tool(function: Callable[P, R], /, **options: Unpack[ToolOptions]) -> FunctionTool[P, R]: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> Callable[[Callable[P, R]], FunctionTool[P, R]]: ...
def tool(function: Any = None, /, **options: Unpack[ToolOptions]) -> Any:
    """Make a tool of a function. Its schema comes from the type hints and the docstring.

    Args:
        name: What the model calls it. By default, the function's name.
        description: What the model is told. By default, the docstring.
        stop: What a stop does to a `def`. "interrupt" raises `Cancelled` in its own code and ends
            the processes it started; "finish" only sets the signal; "kill" runs it in a process
            that can be killed. An `async def` is always cancelled as a task.
        timeout: Seconds from its start until it is stopped, and ends as `timed_out`.
        grace: Seconds from a stop until force is used, or the call is listed as abandoned.
        slots: How many calls may run at once, or a class such as "interactive" or "batch".
        approval: True, or a predicate on the arguments, if someone must approve a call first.
        idempotent: True if a call may be run again after a crash.
        sequential: True if a call must not overlap the other calls of its reply.
        undo: A function, plain or async, that takes a `PastCall` and reverses its effects. It is
            also given calls that failed or were cut short, and is stopped as the tool is.
        read_only: True if a call has no effects, so that there is nothing to undo.
        strict: Whether the provider must hold the model's arguments to the schema. By default it
            is asked to where it can. With True, a model that cannot is refused.
        external: True if the application gives the result, through `Runtime.answer`. The body
            never runs, `timeout` is how long the question stays open, and a stop withdraws it.
    """
    if function is None:
        check_options("a tool", options)
        return functools.partial(tool, **options)
    if isinstance(function, FunctionTool):
        return FunctionTool(function.function, function.options | options)
    if not callable(function) or isinstance(function, type):
        hint = f" Did you mean tool(name={function!r})?" if isinstance(function, str) else ""
        if is_langchain_tool(function):
            hint = " Wrap it in pullcord.integrations.langgraph.from_langchain()."
        what = "a class" if isinstance(function, type) else f"a {type(function).__name__}"
        raise UsageError(f"A tool is made from a function, not from {what}.{hint}")
    return FunctionTool(function, options)


def as_tool(function_or_tool: Tool | Callable[..., Any]) -> Tool:
    """A tool as it is, or a plain function as a tool with the default options."""
    if is_langchain_tool(function_or_tool):
        function_or_tool = langchain_adapter()(function_or_tool)
    made = function_or_tool if isinstance(function_or_tool, Tool) else tool(function_or_tool)
    if isinstance(made, FunctionTool) and _lacks_self(made.function):
        raise UsageError(f"{made.name} is a method, so take it from an instance, not the class.")
    return made


def _lacks_self(function: Callable[..., Any]) -> bool:
    if not inspect.isfunction(function) or not inspect.isfunction(
        inner := inspect.unwrap(function)
    ):
        return False
    return inner.__code__.co_varnames[: inner.__code__.co_argcount][:1] == ("self",)


def tool_name(function: Callable[..., Any], given: str | None) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__name__", type(function).__name__) if given is None else given
    if name == "<lambda>":
        raise UsageError("A lambda has no name; give it one with tool(function, name=...).")
    if not isinstance(name, str) or not TOOL_NAME.fullmatch(name):
        raise UsageError(
            f"Providers refuse the tool name {name!r}. Pass name= with 1 to 64 ASCII letters, "
            "digits, _ or -, starting with a letter or _."
        )
    return name


def _check_function(name: str, function: Callable[..., Any], options: ToolOptions) -> None:
    if options.get("read_only") and options.get("undo"):
        raise UsageError(f"{name} is read_only, so it has nothing to undo; drop one of the two.")
    while isinstance(function, functools.partial):
        function = function.func
    for candidate in (function, type(function).__call__):
        if inspect.isgeneratorfunction(candidate) or inspect.isasyncgenfunction(candidate):
            raise UsageError(
                f"{name} is a generator. Return one result, and report with ctx.progress()."
            )
    if is_async(function) and options.get("stop") in (StopMode.FINISH, StopMode.KILL):
        raise UsageError(
            f"{name} is async, so a stop cancels its task; stop='{options['stop']}' is for a plain "
            "def. Use `with ctx.shield():`, or a def that calls asyncio.run()."
        )


def _takes_one(function: Any) -> bool:
    """A generator is refused, since calling it would run nothing."""
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        return False
    try:
        inspect.signature(function).bind("call")
    except TypeError:
        return False
    except ValueError:  # Some built-in functions have no signature.
        pass
    return True


_OPTION_RULES: dict[str, tuple[str, Callable[[Any], object]]] = {
    "name": ("text", lambda value: value is None or isinstance(value, str)),
    "description": ("text", lambda value: value is None or isinstance(value, str)),
    "stop": ("'interrupt', 'finish' or 'kill'", lambda value: value in (None, *StopMode)),
    "timeout": ("seconds above 0", lambda value: value is None or is_seconds(value)),
    "grace": ("seconds, 0 or more", lambda value: is_seconds(value, zero=True)),
    "slots": (
        "a whole number above 0, or the name of a slot class",
        lambda value: value is None or isinstance(value, str) or (type(value) is int and value > 0),
    ),
    "approval": (
        "True, False or a plain function of the arguments",
        lambda value: isinstance(value, bool) or (callable(value) and not is_async(value)),
    ),
    "sequential": ("True or False", lambda value: isinstance(value, bool)),
    "idempotent": ("True or False", lambda value: isinstance(value, bool)),
    "undo": ("a function of one argument, the call", lambda v: v is None or _takes_one(v)),
    "read_only": ("True or False", lambda value: isinstance(value, bool)),
    "external": ("True or False", lambda value: isinstance(value, bool)),
    "strict": ("True, False or None", lambda value: isinstance(value, bool | None)),
}


def check_options(name: str, options: ToolOptions) -> None:
    for option, value in options.items():
        if option not in _OPTION_RULES:
            raise UsageError(f"{option!r} is not a tool option; use {', '.join(_OPTION_RULES)}.")
        expected, is_valid = _OPTION_RULES[option]
        if not is_valid(value):
            raise UsageError(f"{option}= of {name} must be {expected}, not {value!r}.")
