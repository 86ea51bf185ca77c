"""Every point that Pullcord wraps, and the one step that puts the wrappers in place.

The first call that runs with `reach` installs them. A library that is imported later is wrapped
then. Outside a call each wrapper only passes through.
"""

import functools
import importlib
import logging
import os
import sys
import threading
from types import ModuleType
from typing import NamedTuple

import wrapt  # type: ignore[import-untyped, unused-ignore]

from pullcord.work.owned import (
    conditions,
    constructed_tasks,
    duckdb_queries,
    loop_callbacks,
    pools,
    queries,
    queues,
    sockets,
    spawning,
    tasks,
    threads,
    unseen_jobs,
    waits,
)
from pullcord.work.owned.wrapping import Wrap, rebind, wrap_function, wrap_method

logger = logging.getLogger("pullcord")
partial = functools.partial


class Point(NamedTuple):
    module: str
    owner: str
    """The class in that module. Empty for the module's own functions."""
    names: str
    wrap: Wrap


_lock = threading.Lock()
_installed = False


def install() -> None:
    """Put the wrappers in place, once for the process and its forks."""
    global _installed
    if _installed:
        return
    with _lock:
        if _installed:
            return
        replaced = []
        for point in POINTS:
            if point.wrap.__module__ == spawning.__name__ and sys.platform != "linux":
                point = point._replace(wrap=spawning.wrap_unseen)  # Finding one needs /proc.
            if point.owner:
                wrapt.register_post_import_hook(partial(_wrap_methods, point), point.module)
            else:
                module = importlib.import_module(point.module)
                names = [name for name in point.names.split() if hasattr(module, name)]
                replaced += [wrap_function(module, name, point.wrap) for name in names]
        wrapt.register_post_import_hook(duckdb_queries.watch_module, "duckdb")
        constructed_tasks.watch_registry()
        rebind(replaced)
        _installed = True


def _wrap_methods(point: Point, module: ModuleType) -> None:
    if point.module == "schedule" and not hasattr(module, "default_scheduler"):
        return  # An application's own module of that name.
    for name in point.names.split():
        try:
            wrap_method(getattr(module, point.owner), name, point.wrap)
        except AttributeError:
            if os.name == "posix":  # Windows lacks some of the standard library's.
                logger.warning(
                    "This version of %s has no %s.%s, so a stop cannot reach work through it.",
                    *(point.module, point.owner, name),
                )


_FETCHES = "execute executemany fetchone fetchmany fetchall"
_TRANSACTS = (
    "commit rollback reset set_session set_isolation_level set_client_encoding lobject "
    "tpc_begin tpc_prepare tpc_commit tpc_rollback"
)
_HANDS_OVER = "apply_async _map_async imap imap_unordered"
_WATCHES = "add_reader add_writer"
_SERVES = "create_server create_unix_server"
_RECEIVES_INTO = "recv_into recvfrom_into recvmsg"
_LOKY = "joblib.externals.loky.process_executor"

POINTS = [
    Point("threading", "Thread", "start", threads.wrap_start),
    Point("_thread", "", "start_new_thread", threads.wrap_start_new_thread),
    Point("threading", "Thread", "join", threads.wrap_join),
    Point("concurrent.futures.thread", "ThreadPoolExecutor", "submit", pools.wrap_thread_submit),
    Point(
        "concurrent.futures.process",
        "ProcessPoolExecutor",
        "submit",
        partial(pools.wrap_process_submit, install),
    ),
    Point(_LOKY, "ProcessPoolExecutor", "submit", partial(pools.wrap_process_submit, install)),
    Point("concurrent.futures", "Future", "add_done_callback", pools.wrap_add_done_callback),
    Point("multiprocessing.pool", "Pool", _HANDS_OVER, partial(pools.wrap_pool_method, install)),
    Point(
        "anyio._backends._asyncio",
        "AsyncIOBackend",
        "run_sync_in_worker_thread",
        pools.wrap_run_in_thread,
    ),
    Point("aiosqlite.core", "Connection", "_execute", pools.wrap_run_in_thread),
    Point("asyncio", "BaseEventLoop", "create_task", tasks.wrap_create_task),
    Point("asyncio", "BaseEventLoop", "call_at", loop_callbacks.wrap_call_later),
    Point("asyncio", "BaseEventLoop", "call_soon", loop_callbacks.wrap_call_soon),
    Point("asyncio", "BaseEventLoop", "call_soon_threadsafe", loop_callbacks.wrap_threadsafe),
    Point("asyncio", "SelectorEventLoop", _WATCHES, loop_callbacks.wrap_add_watcher),
    Point("asyncio", "SelectorEventLoop", _SERVES, loop_callbacks.wrap_create_server),
    Point("asyncio", "", "run_coroutine_threadsafe", tasks.wrap_run_threadsafe),
    Point("asyncio.runners", "", "_cancel_all_tasks", tasks.wrap_closing_cancel),
    Point("uvloop", "Loop", "create_task", tasks.wrap_create_task),
    Point("uvloop", "Loop", "call_later", loop_callbacks.wrap_call_later),
    Point("uvloop", "Loop", "call_soon", loop_callbacks.wrap_call_soon),
    Point("uvloop", "Loop", "call_soon_threadsafe", loop_callbacks.wrap_threadsafe),
    Point("uvloop", "Loop", _WATCHES, loop_callbacks.wrap_add_watcher),
    Point("uvloop", "Loop", _SERVES, loop_callbacks.wrap_create_server),
    Point("uvloop", "Loop", "subprocess_exec subprocess_shell", spawning.wrap_uvloop_spawn),
    Point("subprocess", "Popen", "__init__", spawning.wrap_popen),
    Point("multiprocessing.process", "BaseProcess", "start", spawning.wrap_process_start),
    Point("os", "", "system", spawning.wrap_system),
    Point("os", "", "posix_spawn posix_spawnp", spawning.wrap_posix_spawn),
    Point("os", "", "fork forkpty", spawning.wrap_fork),
    Point("time", "", "sleep", waits.wrap_sleep),
    Point("threading", "Condition", "wait", waits.wrap_condition_wait),
    Point("queue", "Queue", "__init__", queues.wrap_init),
    Point("queue", "Queue", "put", queues.wrap_put),
    Point("queue", "Queue", "get", queues.wrap_get),
    Point("queue", "Queue", "join", queues.wrap_join),
    Point("queue", "SimpleQueue", "put put_nowait", queues.wrap_put),
    Point("queue", "SimpleQueue", "get get_nowait", queues.wrap_simple_get),
    Point("asyncio", "Queue", "__init__", queues.wrap_init),
    Point("asyncio", "Queue", "put_nowait", queues.wrap_put),
    Point("asyncio", "Queue", "get_nowait", queues.wrap_get),
    Point("multiprocessing.queues", "Queue", "__init__", unseen_jobs.wrap_init),
    Point("multiprocessing.queues", "Queue", "put", unseen_jobs.wrap_process_put),
    Point("multiprocessing.queues", "JoinableQueue", "put", unseen_jobs.wrap_process_put),
    Point("multiprocessing.queues", "SimpleQueue", "__init__", unseen_jobs.wrap_init),
    Point("multiprocessing.queues", "SimpleQueue", "put", unseen_jobs.wrap_process_put),
    Point("anyio.streams.memory", "MemoryObjectSendStream", "__init__", unseen_jobs.wrap_init),
    Point("anyio.streams.memory", "MemoryObjectSendStream", "send_nowait", unseen_jobs.wrap_send),
    Point("sched", "scheduler", "__init__", unseen_jobs.wrap_init),
    Point("sched", "scheduler", "enterabs", unseen_jobs.wrap_schedule),
    Point("apscheduler.schedulers.base", "BaseScheduler", "__init__", unseen_jobs.wrap_init),
    Point("apscheduler.schedulers.base", "BaseScheduler", "add_job", unseen_jobs.wrap_schedule),
    Point("schedule", "Scheduler", "__init__", unseen_jobs.wrap_init),
    Point("schedule", "Job", "do", unseen_jobs.wrap_schedule),
    Point("threading", "Condition", "notify", conditions.wrap_notify),
    Point("multiprocessing.queues", "Queue", "get", waits.wrap_get),
    Point("select", "", "select", waits.wrap_select),
    Point("selectors", "DefaultSelector", "select", waits.wrap_selector),
    Point("selectors", "PollSelector", "select", waits.wrap_selector),
    Point("httpcore._synchronization", "Lock", "__enter__", waits.wrap_httpcore_lock),
    Point("httpcore2._synchronization", "Lock", "__enter__", waits.wrap_httpcore_lock),
    Point("socket", "socket", "connect", partial(sockets.wrap_connect, raises=True)),
    Point("socket", "socket", "connect_ex", partial(sockets.wrap_connect, raises=False)),
    Point("socket", "socket", "accept", partial(sockets.wrap_receive, flags_at=None)),
    Point("socket", "socket", "recv recvfrom", partial(sockets.wrap_receive, flags_at=1)),
    Point("socket", "socket", _RECEIVES_INTO, partial(sockets.wrap_receive, flags_at=2)),
    Point("socket", "socket", "send", partial(sockets.wrap_send, whole=False)),
    Point("socket", "socket", "sendall", partial(sockets.wrap_send, whole=True)),
    Point("ssl", "SSLSocket", "read", partial(sockets.wrap_tls, writing=False)),
    Point("ssl", "SSLSocket", "send write do_handshake", partial(sockets.wrap_tls, writing=True)),
    Point("psycopg", "Connection", "wait", queries.wrap_psycopg),
    Point(
        "psycopg2.extensions",
        "cursor",
        f"{_FETCHES} callproc copy_from copy_to copy_expert",
        queries.wrap_psycopg2,
    ),
    Point("psycopg2.extensions", "cursor", "scroll close", queries.wrap_use),
    Point("psycopg2.extensions", "connection", _TRANSACTS, queries.wrap_use),
    Point("sqlite3", "Connection", "execute executemany executescript", queries.wrap_sqlite),
    Point("sqlite3", "Connection", "commit rollback __exit__", queries.wrap_use),
    Point("sqlite3", "Cursor", f"{_FETCHES} executescript", queries.wrap_sqlite),
    Point("duckdb", "DuckDBPyConnection", "__getattribute__", duckdb_queries.wrap_lookup),
]
