"""`Agent`: a model, instructions and tools, and the one-line ways to run them."""

import asyncio
import contextlib
import copy
import inspect
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Generic, TypedDict, Unpack, cast, overload

from pullcord.core import ids
from pullcord.core.errors import TurnFailed, UsageError
from pullcord.core.events import Budget
from pullcord.core.model import ProviderTool
from pullcord.core.outcomes import Status, StopReason
from pullcord.models import Model
from pullcord.runtime.api import options, sync
from pullcord.runtime.api.background import background_loop
from pullcord.runtime.api.blocking import BlockingCall
from pullcord.runtime.api.implicit import implicit_runtime
from pullcord.runtime.api.new_loop import run_on_own_loop
from pullcord.runtime.api.runtime import Runtime
from pullcord.runtime.control import notebook
from pullcord.runtime.control.turn import Result, TurnHandle, handle_of
from pullcord.runtime.execution.approvals import Answer, Approve, nobody_to_answer, nobody_to_ask
from pullcord.runtime.lifecycle.opening import IfBusy
from pullcord.runtime.setup.cancel_reason import reason_of_cancel
from pullcord.runtime.setup.definition import BaseAgent, Definition, Deps, Output
from pullcord.runtime.setup.hooks import HookContext, Hooks
from pullcord.runtime.setup.output import OutputType
from pullcord.runtime.setup.tool_entries import ToolEntries, ToolsFor, search_patterns
from pullcord.tools.base import Tool, ToolSource
from pullcord.turn.imported import History, Prompt
from pullcord.work.cancel import CancelSignal, current_signal
from pullcord.work.waiting import call_on, outlast, running_loop

if TYPE_CHECKING:
    from typing_extensions import TypeForm


_Tools = Iterable["Tool | ToolSource | ToolsFor | ProviderTool | Agent[Any] | Callable[..., Any]"]


class RunOptions(TypedDict, Generic[Deps], total=False):
    """The same as those of `Runtime.start`."""

    conversation: str | None
    principal: str
    turn_id: str | None
    history: History | None
    deps: Deps | None
    approve: Approve | None
    answer: Answer | None
    budget: Budget | None
    if_busy: IfBusy
    model: Model | str | None
    metadata: Mapping[str, Any] | None


class AgentOptions(TypedDict, total=False):
    """The options of `Agent` whose types are the same for every agent."""

    name: str
    description: str
    tools: _Tools
    output_retries: int
    hooks: Hooks | Iterable[Hooks]
    plugins: Iterable[str]
    budget: Budget | None
    sequential: bool
    tool_search: bool | Iterable[str]


class Agent(BaseAgent[Output, Deps]):
    """A model with its instructions and tools.

    It holds no state, so one agent can serve any number of turns at once. For type checkers it is
    `Agent[Output, Deps]`, where `Deps` is what `instructions` takes, or else `Any`.

    A tool is a `@tool`, a plain function, an MCP server, a `ProviderTool`, or another agent, run
    as a child turn. `instructions` may be a function of `deps`, plain or async; it is called once
    for each turn, and a plain one may block. With `sequential`, its calls run one at a time.

    `tools_for` in `tools` gives each turn the tools that its `deps` allow. With `tool_search`, the
    model is sent a search tool in place of every schema, or of those whose names match a pattern.

    `output_validator` is a function, plain or async, of the answer and a `HookContext`. It raises
    `Refuse` to send the answer back, up to `output_retries` times. A stop gives it half a second,
    as it does an `after` hook, and an answer that it has not passed is never the typed output.
    """

    @overload
    def __init__(
        self,
        model: Model | str,
        *,
        instructions: str | Callable[[Deps], str | Awaitable[str]] = "",
        output_type: type[Output] | None = None,
        output_validator: Callable[[Output, HookContext], object] | None = None,
        **options: Unpack[AgentOptions],
    ) -> None: ...
    @overload
    def __init__(  # For a union or a `Literal`, which is no class.
        self,
        model: Model | str,
        *,
        instructions: str | Callable[[Deps], str | Awaitable[str]] = "",
        output_type: "TypeForm[Output]",
        output_validator: Callable[[Output, HookContext], object] | None = None,
        **options: Unpack[AgentOptions],
    ) -> None: ...
    def __init__(
        self,
        model: Model | str,
        *,
        name: str = "agent",
        description: str = "",
        instructions: str | Callable[[Deps], str | Awaitable[str]] = "",
        tools: _Tools = (),
        output_type: Any = None,
        output_retries: int = 2,
        output_validator: Callable[[Output, HookContext], object] | None = None,
        hooks: Hooks | Iterable[Hooks] = (),
        plugins: Iterable[str] = (),
        budget: Budget | None = None,
        sequential: bool = False,
        tool_search: bool | Iterable[str] = False,
    ) -> None:
        if type(output_retries) is not int or output_retries < 0:
            raise UsageError(f"output_retries= must be 0 or more, not {output_retries!r:.80}.")
        if not isinstance(tools, Iterable) or isinstance(tools, str | bytes):
            raise UsageError("tools= takes a list, even of one tool.")
        if not isinstance(description or "", str):
            raise UsageError(f"description= must be text, not {description!r:.80}.")
        if not isinstance(instructions or "", str) and not callable(instructions):
            raise UsageError(f"instructions= must be text or a function, not {instructions!r:.80}.")
        if not isinstance(sequential, bool):
            raise UsageError(f"sequential= must be True or False, not {sequential!r:.80}.")
        _check_validator(output_validator)
        self.model = model if isinstance(model, Model) else Model(model)
        self.name = ids.check_name("An agent's name", name)
        self.description = description
        self.instructions = instructions or ""
        self._entries = ToolEntries()
        self._entries.add(tools)
        self.tools = self._entries.tools
        self.tool_search = search_patterns(tool_search)
        self._output = None if output_type in (None, str) else OutputType(output_type)
        self._asked_tool_choice: str | None = None
        self.output_retries = output_retries
        self.output_validator = output_validator
        self.hooks = tuple(hooks) if isinstance(hooks, Iterable) else (hooks,)
        if not all(isinstance(each, Hooks) for each in self.hooks):
            raise UsageError("hooks= takes Hooks(before_tool=..., ...), or a list of those.")
        several = isinstance(plugins, Iterable) and not isinstance(plugins, str)
        self.plugins = tuple(plugins) if several else (cast(str, plugins),)
        if not all(isinstance(each, str) for each in self.plugins):
            raise UsageError("plugins= takes the names of plugins, as text.")
        self.budget = options.budget(budget) or Budget()
        self.sequential = sequential

    def __repr__(self) -> str:
        return f"Agent({str(self.model)!r}, name={self.name!r}, tools={list(self.tools)})"

    async def run(
        self,
        prompt: Prompt,
        *,
        runtime: Runtime | None = None,
        **options: Unpack[RunOptions[Deps]],
    ) -> Result[Output]:
        """Run one turn to its end, on `runtime` or else on the default journal.

        A stop by id returns a result that says so. Cancelling the task stops the turn, waits for
        its work to end, and then raises `CancelledError`. A failure raises `TurnFailed`. With no
        `approve` function, a call that needs approval is rejected at once. With no `answer`
        function, a call of an external tool fails at once.
        """
        if isinstance(runtime, sync.Runtime):
            raise UsageError("That runtime's methods block; use `agent.run_sync(runtime=...)`.")
        return _unless_failed(await _run(self, prompt, runtime, options))

    def run_sync(
        self,
        prompt: Prompt,
        *,
        runtime: sync.Runtime | None = None,
        **options: Unpack[RunOptions[Deps]],
    ) -> Result[Output]:
        """Like `run`, for code with no event loop, and for notebooks.

        Ctrl-C stops the turn, and a second one kills without grace. `KeyboardInterrupt` is then
        raised with the receipt as its note, and the result as its `result`. So is any other
        exception that interrupts the wait, such as a task queue's time limit.
        """
        if runtime is not None and not isinstance(runtime, sync.Runtime):
            raise UsageError("run_sync(runtime=) takes a pullcord.sync.Runtime.")
        if runtime is not None:
            inner, loop = sync.async_runtime_of(runtime), background_loop()
        elif running_loop() is None:
            return _unless_failed(run_on_own_loop(lambda c: _run(self, prompt, None, options, c)))
        elif notebook.shell() is not None and current_signal.get() is None:
            notebook.listen()
            inner, loop = None, background_loop()
        else:
            raise UsageError(
                "An event loop is running here; use `await agent.run(...)`, or to block that loop "
                "pass runtime=pullcord.sync.Runtime()."
            )
        call: BlockingCall[Result[Output]]
        call = BlockingCall(loop, lambda: _run(self, prompt, inner, options, call))
        return _unless_failed(call.wait())

    def _define(self) -> Definition:
        return Definition(
            name=self.name,
            description=self.description,
            model=self.model,
            instructions=self.instructions,
            tools=self.tools,
            sources=tuple(self._entries.sources),
            provider_tools=tuple(self._entries.provider_tools),
            choosers=tuple(self._entries.choosers),
            tool_search=self.tool_search,
            plugins=self.plugins,
            output=self._output,
            asked_tool_choice=self._asked_tool_choice,
            output_retries=self.output_retries,
            output_validator=self.output_validator,
            hooks=self.hooks,
            budget=self.budget,
            sequential=self.sequential,
        )


def with_source(agent: Agent[Output], source: ToolSource) -> Agent[Output]:
    """A copy of the agent that has one more source of tools, after all its own."""
    other = copy.copy(agent)
    other._entries = copy.copy(agent._entries)
    other._entries.sources = [*agent._entries.sources, source]
    return other


def with_tool_choice(agent: Agent[Output], choice: str) -> Agent[Output]:
    """A copy of the agent that sends this `tool_choice` with each request."""
    other = copy.copy(agent)
    other._asked_tool_choice = choice
    return other


def with_output(agent: Agent[Any], output: OutputType) -> Agent[Any]:
    """A copy of the agent whose answers must fit `output`."""
    other = copy.copy(agent)
    other._output = output
    return other


async def _run(
    agent: BaseAgent[Output],
    prompt: Prompt,
    runtime: Runtime | None,
    options: RunOptions[Any],
    caller: BlockingCall[Result[Output]] | None = None,
) -> Result[Output]:
    """Start a turn and wait for its result. `caller` is told which turn to stop."""
    options["approve"] = options.get("approve") or nobody_to_ask
    options["answer"] = options.get("answer") or nobody_to_answer
    async with contextlib.AsyncExitStack() as stack:
        runtime = runtime or await stack.enter_async_context(implicit_runtime())
        turn = await runtime.start(agent, prompt, **options)
        handle = handle_of(turn)
        if caller is not None:
            caller.turn = turn
        if signal := current_signal.get():
            stack.callback(_stop_with_call(handle, signal))
        try:
            return await turn.result()
        except asyncio.CancelledError:
            # If the turn's own task is cancelled too, an error or an exit is closing the loop.
            closing = (run := handle.run) is not None and run.task.cancelling()
            handle.signal(StopReason.SHUTDOWN if closing else reason_of_cancel())
            await outlast(asyncio.create_task(handle.wait_ended()))
            raise


def _stop_with_call(handle: TurnHandle, signal: CancelSignal) -> Callable[[], None]:
    """A turn run from inside a tool stops with that tool's call, which answers for its work."""
    loop = asyncio.get_running_loop()

    def stop() -> None:
        signal.notice()
        handle.signal(StopReason.PARENT)

    def leave() -> None:
        unsubscribe()
        assert handle.run is not None
        tasks = handle.run.tasks
        signal.left_running += [*tasks.ends_to_come(), *tasks.out_of_sight.copy().values()]
        signal.left_running += [job.ended for job in tasks.leftovers.jobs()]

    unsubscribe = signal.subscribe(lambda _: call_on(loop, stop))
    return leave


def _check_validator(validator: Callable[..., object] | None) -> None:
    if validator is None:
        return
    try:
        inspect.signature(validator).bind("answer", "context")
    except (TypeError, ValueError):
        raise UsageError(
            "output_validator= must be a function of two arguments: the answer and a HookContext."
        ) from None


def _unless_failed(result: Result[Output]) -> Result[Output]:
    if result.status is Status.FAILED:
        raise TurnFailed(str(result.error), result)
    return result
