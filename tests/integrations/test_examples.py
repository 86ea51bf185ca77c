import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).parents[2] / "examples"
PRINTS = {
    "langgraph": ["lint: No problems.", "deploy: [This call was interrupted midway"],
    "pydantic_ai": ["The build was stopped.", "The run was cancelled."],
    "openai_agents": ["everything was seen to end", "tool deploy"],
}


def python(*arguments):
    command = [sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=110)


@pytest.mark.parametrize("name", PRINTS)
def test_the_example_runs_and_publishes_nothing(name):
    run = python(EXAMPLES / f"stop_{name}.py")
    assert run.returncode == 0, run.stderr
    assert all(line in run.stdout for line in PRINTS[name]), run.stdout
    assert "Published" not in run.stdout


@pytest.mark.parametrize("name", PRINTS)
def test_a_missing_framework_is_one_line_with_the_remedy(name):
    hide = "import sys; sys.modules.update(langgraph=None, pydantic_ai=None, agents=None)"
    run = python("-c", f"{hide}; import pullcord.integrations.{name}")
    assert run.stderr.splitlines()[-1].endswith(f"pip install 'pullcord[{name.replace('_', '-')}]'")


def test_a_supervisor_is_stopped_from_another_process_and_repaired_in_a_third():
    run = python(EXAMPLES / "langgraph_supervisor.py")
    assert (run.returncode, run.stderr) == (0, "")
    for line in [
        "everything was seen to end",
        "tool charge [r1.2]: completed",
        "tool ship [r1.3]: cancelled",
        "The server saw the stop",
        "charge: Charged 500 cents.",
        "ship: [This call was interrupted midway",
    ]:
        assert line in run.stdout, run.stdout
    assert "Shipped!" not in run.stdout
