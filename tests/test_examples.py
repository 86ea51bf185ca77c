"""The programs in examples/. Those for other frameworks and MCP run with those packages' tests."""

import contextlib
import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import httpx2
import psutil
import pytest

from pullcord.testing import Call, ScriptedModel
from tests.cli.support import Transcript, alive, until

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture(autouse=True)
def name_model(tmp_path, monkeypatch):
    """With no call of this, an example uses its own script."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PULLCORD_MODEL", raising=False)
    with contextlib.ExitStack() as stack:

        def name(script):
            scripted = stack.enter_context(ScriptedModel(script))
            monkeypatch.setenv("PULLCORD_MODEL", "compatible:named")
            monkeypatch.setenv("PULLCORD_BASE_URL", scripted.base_url)

        yield name


def run(name, *arguments, input=""):
    command = [sys.executable, EXAMPLES / name, *arguments]
    done = subprocess.run(command, input=input, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    return done.stdout


@contextlib.contextmanager
def running(name, *arguments):
    command = [sys.executable, EXAMPLES / name, *arguments]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, **pipes, bufsize=0) as process:
        said = Transcript(process.stdout.fileno())
        try:
            yield process, said
        finally:
            process.terminate()
            said.join()


def test_the_index_lists_every_example():
    listed = re.findall(r"^\| \[(.*?)\]", (EXAMPLES / "README.md").read_text(), re.M)
    present = {path.name for path in EXAMPLES.glob("[a-z]*")}
    assert set(listed) == present


def test_the_coding_agent_fixes_the_bug():
    printed = run("coding_agent.py", input="y\ny\ny\n")
    assert re.findall(r"exit code (\d)", printed) == ["1", "0"]


def test_the_coding_agent_takes_no_for_an_answer_and_stops_at_ctrl_c(name_model, tmp_path):
    write = Call("write_file", {"path": "new.txt", "text": "!"})
    name_model([write, Call("shell", {"command": "echo $$ > pid; exec sleep 600"})])
    with running("coding_agent.py", "Do it") as (process, said):
        process.stdin.write(b"Not that file.\ny\n")
        pid = until(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())
        process.send_signal(signal.SIGINT)
        said.expect("everything was seen to end")
    assert not alive(pid) and not (tmp_path / "new.txt").exists()


def test_a_resumed_order_is_charged_once_and_booked_under_one_key():
    printed = run("crash_and_resume.py")
    first, second = re.findall(r"with the key (\S+)", printed)
    assert first == second and "Found turn shop: orphaned" in printed
    assert printed.endswith("completed: Sent.\nCharges: ['950']\n")


def test_the_order_takes_a_named_model(name_model):
    name_model([Call("book_courier"), "On the house."])
    assert run("crash_and_resume.py").endswith("completed: On the house.\nCharges: []\n")


def renderers(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return [each for each in psutil.Process(pid).children() if "-c" in each.cmdline()]


@pytest.mark.parametrize("named", [False, True])
def test_the_stop_button_ends_the_subprocess(name_model, named):
    if named:
        name_model([["Named.", Call("render")]])
    with running("stop_button.py", "0") as (process, said):
        url = said.expect(r"running on (\S+) ")[1]
        with httpx2.Client(base_url=url, trust_env=False, timeout=60) as http:
            assert "Stop</button>" in http.get("/").text
            id = http.post("/turns", json={"prompt": "Render"}).json()
            [child] = until(lambda: renderers(process.pid))
            receipt = http.post(f"/turns/{id}/stop").text
            frames = http.get(f"/turns/{id}/events").text.split("data: ")[1:]
            assert http.post("/turns/other/stop").status_code == 404
        assert "everything was seen to end" in receipt and not alive(child.pid)
    assert json.loads(frames[-1])["status"] == "cancelled"
    assert ("Named." in "".join(frames)) == named
