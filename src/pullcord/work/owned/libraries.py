"""What Pullcord knows of particular libraries, apart from the points that it wraps."""

import queue
import sys
from collections.abc import Callable
from types import FrameType

_TELEMETRY = (
    *("logging", "loguru", "opentelemetry.sdk", "langsmith", "posthog", "tqdm._monitor"),
    *("sentry_sdk.worker", "sentry_sdk.monitor", "sentry_sdk.sessions", "agents.tracing"),
)
# Where these run a call's work, that is owned item by item.
_POOLS = (
    *("concurrent.futures", "anyio", "aiosqlite", "joblib.externals.loky", "loky"),
    *("multiprocessing.pool", "multiprocessing.managers"),
)

SERVICE_THREADS = (
    *(*_TELEMETRY, *_POOLS, "asyncio"),
    *("multiprocessing.queues", "multiprocessing.resource_sharer", "pymongo.periodic_executor"),
)
"""The threads that these start serve every call."""

NO_JOBS = (*_TELEMETRY, *_POOLS, "langgraph", "urllib3", "redis.connection", "psycopg_pool.sched")
"""What these put on a queue is a record, a connection or a pool's item, and never a job."""

SAVES_FINISHED_WORK = ("langgraph.pregel._loop",)
"""What these start writes a checkpoint. A stop waits for it, as it does for cleanup."""

SHIELDS_TOOLS = ("agents.run_internal.tool_execution",)
"""These put a tool under `asyncio.shield` only to pass a cancel on to it themselves."""

_AGENT_FRAMEWORKS = ("langgraph.", "langchain_core.", "pydantic_ai.", "pydantic_graph.", "agents.")
_THEIR_SERVICES = (
    *("langgraph.store.", "langgraph.checkpoint.", "langgraph.cache.", "langchain_core.tracers."),
    *("pydantic_ai.mcp.", "agents.mcp.", "agents.tracing."),
)
_HOUSEKEEPERS = (
    *(f"{module}." for module in _TELEMETRY),
    *("aiohttp.", "asyncpg.", "psycopg_pool.", "pymongo.periodic_executor.", "websockets."),
    *(*_THEIR_SERVICES, "mcp.client.", "mcp.shared."),
)


def runs_own_code(module: str) -> bool:
    """Whether what this module starts is a step of the run that its caller asked for."""
    return f"{module}.".startswith(_AGENT_FRAMEWORKS) and not f"{module}.".startswith(
        _THEIR_SERVICES
    )


def only_keeps_house(module: str) -> bool:
    """Whether this module's timers and endless loops only serve requests, or keep house."""
    return f"{module}.".startswith(_HOUSEKEEPERS)


def _time_out(_: FrameType) -> None:
    raise queue.Empty from None


_AFTER_A_CUT_WAIT: dict[tuple[str, str], Callable[[FrameType], object]] = {
    # These pools lose count of a connection after any error but their own timeout.
    ("psycopg_pool.pool", "WaitingClient.wait"): lambda _: True,
    ("urllib3.connectionpool", "HTTPConnectionPool._get_conn"): _time_out,
    # A connection refuses every later request until it has been closed.
    ("http.client", "HTTPConnection.getresponse"): lambda frame: frame.f_locals["self"].close(),
}


def recover_from_cut_wait() -> bool:
    """Keep the library whose wait a stop has just ended usable for other calls.

    Returns true if the wait should time out in place of raising `Cancelled`, or raises what the
    library takes for a timeout. The interrupt then comes again at the next safe point.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        place = str(frame.f_globals.get("__name__")), frame.f_code.co_qualname
        if recover := _AFTER_A_CUT_WAIT.get(place):
            return bool(recover(frame))
        frame = frame.f_back
    return False
