"""What is slow to import stays out until it is needed."""

import subprocess
import sys

import pytest

REPORT = """
import atexit, sys
at_start = set(sys.modules)
atexit.register(lambda: print(*sys.modules.keys() - at_start))
"""


def packages_loaded_by(code, *arguments):
    """Those outside the standard library, and all that was printed."""
    command = [sys.executable, "-c", REPORT + code, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    names = {name.partition(".")[0] for name in done.stdout.splitlines()[-1].split()}
    packages = {name for name in names - sys.stdlib_module_names if not name.startswith("_")}
    return packages - {"typing_extensions"}, done.stdout + done.stderr


def test_the_main_names_need_only_msgspec():
    packages, printed = packages_loaded_by("from pullcord import Agent, Runtime, tool")
    assert packages == {"msgspec", "pullcord"}
    assert "Traceback" not in printed


@pytest.mark.parametrize(
    ("arguments", "answer"), [(["ps"], "Nothing is running"), (["cancel", "turn_9"], "turn_9")]
)
def test_the_urgent_commands_load_nothing_heavy(arguments, answer):
    packages, printed = packages_loaded_by("from pullcord.cli import main; main()", *arguments)
    assert answer in printed
    assert not packages & {"aiohttp", "cloudpickle", "genai_prices", "psutil", "pydantic", "rich"}
