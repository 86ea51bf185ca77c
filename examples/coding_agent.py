"""A coding agent that asks before each command and each write. Ctrl-C stops it, with a receipt.

python examples/coding_agent.py                  # Fixes a bug in a scratch project.
PULLCORD_MODEL=ollama:qwen3 python examples/coding_agent.py "Add a test"  # In this folder.
"""

import os
import shlex
import sys
import tempfile
from pathlib import Path

from pullcord import Agent, Approval, Budget, Model, ToolContext, ToolError, tool
from pullcord.testing import Call, ScriptedModel
from pullcord.tools import shell


def inside(root: Path, path: str) -> Path:
    file = (root / path).resolve()
    if not file.is_relative_to(root):
        raise ToolError(f"{path} is outside the project.")
    return file


def read_file(path: str, ctx: ToolContext[Path]) -> str:
    """Read one of the project's files."""
    return inside(ctx.deps, path).read_text("utf-8")


@tool(approval=True, stop="finish")  # A stop never leaves half a file.
def write_file(path: str, text: str, ctx: ToolContext[Path]) -> str:
    """Replace the whole of a file, or create it."""
    inside(ctx.deps, path).write_text(text, "utf-8")
    return f"Wrote {path}."


def ask(request: Approval) -> bool | str:
    # As a repr, so that the model's text cannot redraw the terminal.
    print(f"\n{request.name} {request.arguments!r}")
    answer = input("Allow it? [y, or say why not] ").strip()
    return answer.lower() in ("y", "yes") or answer


def work(model: Model | str, task: str, root: Path) -> None:
    agent = Agent(
        model,
        name="coder",
        instructions="Work on the project in the current folder. Run its tests before you finish.",
        tools=[read_file, write_file, shell(root=root, timeout=300)],
        budget=Budget(steps=40),
    )
    try:
        result = agent.run_sync(task, deps=root, approve=ask)
    except KeyboardInterrupt as interrupt:
        sys.exit("\n".join(["", *getattr(interrupt, "__notes__", ())]))  # The receipt.
    print()
    for call in result.calls:
        last_line = call.text.strip().rpartition("\n")[2]
        print(f"{call.name}: {call.outcome}: {last_line!r}")
    print(result.output)


# The rest is the scratch project, and a script that stands in for a model.

BUGGY = "def mean(values):\n    return sum(values) / (len(values) + 1)\n"
TEST = "from stats import mean\n\nassert mean([2, 4]) == 3\nprint('passed')\n"
RUN_TEST = Call("shell", {"command": f"{shlex.quote(sys.executable)} -B test_stats.py"})
FIX = Call(
    "write_file", {"path": "stats.py", "text": BUGGY.replace("(len(values) + 1)", "len(values)")}
)
SCRIPT = [RUN_TEST, Call("read_file", {"path": "stats.py"}), FIX, RUN_TEST, "That is all I can do."]

if __name__ == "__main__":
    model, task = os.environ.get("PULLCORD_MODEL"), " ".join(sys.argv[1:])
    if task:
        work(model or sys.exit("Set PULLCORD_MODEL to give a task."), task, Path.cwd().resolve())
    else:
        with tempfile.TemporaryDirectory() as folder, ScriptedModel(SCRIPT) as scripted:
            Path(folder, "stats.py").write_text(BUGGY)
            Path(folder, "test_stats.py").write_text(TEST)
            work(model or scripted.model, "Make test_stats.py pass.", Path(folder).resolve())
