"""The rules of the source tree that import-linter does not hold."""

import ast
import tomllib
from pathlib import Path

import pytest

from tests.layout import checks

ROOT = Path(__file__).parents[2]

# Every use of another package's private API, or the standard library's. None may be Pullcord's.
PRIVATE_API = {
    "pullcord.integrations.langgraph.views": (
        "_arun _filter_injected_args _get_runnable_config_param _run"
    ),
    "pullcord.integrations.mcp.private_api": "_lowlevel_server _to_keywords _tool_manager",
    "pullcord.integrations.openai_agents": "_output_type_adapter _type",
    "pullcord.integrations.pydantic_ai": (
        "_function_schema _get_toolset _output_schema _prepare_output_schema"
    ),
    "pullcord.work.interrupt.settrace": "_handle_exitstatus",
    "pullcord.work.owned.pools": (
        "_broken _cache _done_callbacks _executor_manager_thread _flags _job _pool _processes "
        "_state _threads _worker_handler"
    ),
    "pullcord.work.owned.queue_readers": "_callbacks _done_callbacks",
    "pullcord.work.owned.conditions": "_waiters",
    "pullcord.work.owned.queues": "_get _getters _qsize _unfinished_tasks _waiters",
    "pullcord.work.owned.shared_processes": "_children _popen _threads_wakeups",
    "pullcord.work.owned.tasks": "_callbacks _exception _fut_waiter",
    "pullcord.work.owned.unseen_jobs": "_state",
    "pullcord.work.owned.waits": "_acquire_restore _is_owned _release_save _waiters",
    "pullcord.work.processes.python.pickling": "_initializing",
}


@pytest.fixture(scope="module")
def trees():
    source = ROOT / "src"
    return {
        ".".join(path.relative_to(source).with_suffix("").parts).removesuffix(".__init__"): (
            ast.parse(path.read_text("utf-8"))
        )
        for path in sorted(source.rglob("*.py"))
    }


@pytest.fixture(scope="module")
def contracts():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["importlinter"]
    return [contract for contract in settings["contracts"] if contract["type"] == "layers"]


def assert_none(faults):
    assert not faults, "\n".join(["", *faults])


def test_no_module_uses_anothers_private_name(trees):
    assert_none(
        [
            f"{module}:{line} uses {name}"
            for module, tree in trees.items()
            for name, line in checks.foreign_private_names(tree)
            if name not in PRIVATE_API.get(module, "").split()
        ]
    )


def test_all_the_listed_private_api_is_still_used(trees):
    for module, listed in PRIVATE_API.items():
        used = {name for name, _ in checks.foreign_private_names(trees[module])}
        assert set(listed.split()) <= used, module


def test_no_import_by_string_points_upward(trees, contracts):
    assert_none(
        [
            f"{module}:{line} names {named}"
            for module, tree in trees.items()
            for named, line in checks.modules_named_in_strings(tree)
            if checks.points_upward(module, named, contracts)
        ]
    )


def test_every_class_with_state_has_a_docstring(trees):
    assert_none(
        [
            f"{module}:{line} {name}"
            for module, tree in trees.items()
            for name, line in checks.undocumented_classes(tree)
        ]
    )


# Each check is shown to fail.


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("from pullcord.turn.fold import _started", ["_started"]),
        ("from pullcord._hidden import name", ["_hidden"]),
        ("import library._hidden", ["_hidden"]),
        ("run._driver.stop()", ["_driver"]),
        ("run._driver = None", ["_driver"]),
        ("getattr(run, '_driver', None)", ["_driver"]),
        ("from . import wire\ndef _read(): wire._read()", ["_read"]),
        ("class Child(Base):\n    def stop(self): self._lock.acquire()", ["_lock"]),
        ("class Own:\n    def copy(self, other): self._value = other._value", []),
        ("import os\nos._exit(type(os).__name__)", []),
    ],
)
def test_the_check_of_private_names(source, names):
    assert [name for name, _ in checks.foreign_private_names(ast.parse(source))] == names


@pytest.mark.parametrize(
    ("source", "is_upward"),
    [
        ("import_module('pullcord.integrations.langgraph')", True),
        ("import_module(f'pullcord.integrations.{name}')", True),
        ("HOMES = {'Agent': 'pullcord.runtime.api.agent:Agent'}", True),
        ("BOOT = 'import sys; from pullcord.cli import main'", True),
        ("import_module('pullcord.journal.postgres')", True),
        ("import_module('pullcord.tools.base')", False),
        ("import_module('pullcord.work.clock')", False),
        ("open('pullcord.toml')", False),
        ("Behavioural('pullcord.runtime.execution:run')", False),
    ],
)
def test_the_check_of_strings(source, is_upward, contracts):
    named = [name for name, _ in checks.modules_named_in_strings(ast.parse(source))]
    found = [checks.points_upward("pullcord.tools.plugins", name, contracts) for name in named]
    assert any(found) == is_upward


@pytest.mark.parametrize(
    ("source", "is_fault"),
    [
        ("class A:\n    def start(self): self.count = 0", True),
        ("@dataclass\nclass A:\n    count: int", True),
        ("class A(Struct):\n    count: int\na.count += 1", True),
        ("class A(Struct):\n    count: int", False),
        ("class A:\n    'Counts.'\n    def start(self): self.count = 0", False),
        ("@dataclass(frozen=True)\nclass A:\n    count: int", False),
    ],
)
def test_the_check_of_docstrings(source, is_fault):
    assert bool(list(checks.undocumented_classes(ast.parse(source)))) == is_fault
