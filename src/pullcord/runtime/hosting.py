"""What a server needs of a runtime, beyond the methods that applications use."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from pullcord.core import events as ev
from pullcord.core.events import Event
from pullcord.core.outcomes import Status, StopReason
from pullcord.journal import Journal
from pullcord.runtime import amendments, opening
from pullcord.runtime.opening import NewTurn
from pullcord.runtime.run import TurnRun
from pullcord.runtime.runtime import Runtime
from pullcord.runtime.turn import Turn
from pullcord.turn.machine import RUNTIME
from pullcord.work.stats import ToolStats

if TYPE_CHECKING:
    from pullcord.runtime.agent import Agent

Observer = Callable[[TurnRun, Sequence[Event]], None]
logger = logging.getLogger("pullcord")


async def journal_of(runtime: Runtime) -> Journal:
    return (await runtime._ready()).journal


async def start(runtime: Runtime, agent: "Agent[Any]", new: NewTurn, deps: Any) -> Turn[Any]:
    """Like `Runtime.start`, for a turn that is already checked."""
    run = await opening.open_new(await runtime._setup(agent, deps, None), new)
    return Turn(run.services, run.row, new.principal, run)


def observe(runtime: Runtime, observer: Observer) -> Callable[[], None]:
    """Show `observer` what this runtime's turns store. Returns a function that ends that."""
    observers = runtime._services.observers

    def guarded(run: TurnRun, events: Sequence[Event]) -> None:
        try:
            observer(run, events)
        except Exception:
            logger.exception("An observer of %s failed.", run.id)

    observers.append(guarded)
    return lambda: observers.remove(guarded)


def load(runtime: Runtime) -> tuple[list[Status], dict[str, ToolStats]]:
    """The status of each turn that this runtime drives, and each tool's use of its slots."""
    services = runtime._services
    return [run.driver.state.status for run in services.runs.values()], services.executor.stats()


def is_closed(runtime: Runtime) -> bool:
    return runtime._services.closing


def runs_here(runtime: Runtime, principal: str, turn_id: str) -> bool:
    return (principal, turn_id) in runtime._services.runs


def released(turn: Turn[Any]) -> asyncio.Future[None]:
    """Done once this runtime no longer drives the turn, or any work that it left running."""
    return _run_of(turn).task


def signal(turn: Turn[Any], reason: StopReason) -> None:
    """Stop a turn of this runtime, without waiting."""
    stop = ev.StopRequested(reason=reason, requester=turn.principal)
    _run_of(turn).driver.stop(shutdown_request() if reason is StopReason.SHUTDOWN else stop)


def shutdown_request() -> ev.StopRequested:
    return ev.StopRequested(reason=StopReason.SHUTDOWN, requester=RUNTIME)


async def wait_ended(turn: Turn[Any]) -> None:
    await turn._ended()


async def suspend(turn: Turn[Any]) -> None:
    """Stop the turn's work in flight, record how each piece ended, and leave it to be resumed.

    A turn that is already stopping ends instead, and at once even if that stop was after-step.
    """
    run = _run_of(turn)
    driver = run.driver
    driver.suspend()
    await driver.wait(lambda: driver.state.closing or driver.state.ending or driver.retired)
    if driver.state.closing and not driver.state.ending:
        driver.stop(shutdown_request())
    await driver.wait(lambda: driver.state.ending or driver.retired)
    # Abandoned work keeps the turn this runtime's, so that its real ending can still be stored.
    if driver.state.at_rest and not driver.state.loose:
        key, epoch = run.row.key, run.row.epoch
        await run.services.journal.write(lambda store: amendments.disown(store, key, epoch))


def _run_of(turn: Turn[Any]) -> TurnRun:
    assert turn._run is not None
    return turn._run
