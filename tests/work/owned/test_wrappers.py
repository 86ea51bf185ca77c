"""The wrappers beside other tools that wrap the same points, and on a machine in trouble."""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from pullcord.work.owned.points import POINTS
from tests.work.support import AMPLE_S

pytestmark = pytest.mark.slow

PRELUDE = """
import asyncio, ctypes, os, resource, subprocess, sys, threading, time
from concurrent.futures import ThreadPoolExecutor
from pullcord import Agent, Runtime, tool
from pullcord.testing import Call, ScriptedModel, assert_stops

def prove(inside=lambda: None):
    began, left = [], []

    def toil():
        try:
            inside()
            began.append(1)
            time.sleep(60)
        finally:
            left.append(1)

    @tool(grace=20)
    def work():
        threading.Thread(target=toil).start()
        ThreadPoolExecutor(1).submit(toil)
        subprocess.run("sleep 60 &", shell=True)
        began.append(1)
        time.sleep(60)

    [call] = assert_stops(work, after=lambda: len(began) == 3).work
    assert len(left) == 2
    assert {"thread", "pool_item", "process"} == {child.kind for child in call.children}, call
"""

OTHERS = {
    "sentry": """
        import sentry_sdk
        from sentry_sdk.integrations.stdlib import StdlibIntegration
        from sentry_sdk.integrations.threading import ThreadingIntegration
        mine = [ThreadingIntegration(), StdlibIntegration()]
        sentry_sdk.init(default_integrations=False, integrations=mine)
        sentry_sdk.set_tag("request", "7")
        seen = []
        prove(lambda: seen.append(sentry_sdk.get_isolation_scope()._tags.get("request")))
    """,
    "opentelemetry": """
        from opentelemetry.instrumentation.threading import ThreadingInstrumentor
        ThreadingInstrumentor().instrument()
        prove()
        ThreadingInstrumentor().uninstrument()
        prove()
    """,
    "coverage": """
        import coverage
        measure = coverage.Coverage(data_file=None, include=[__file__])
        measure.start()
        prove()
        measure.stop()
        lines = open(__file__).read().splitlines()
        assert lines.index("            left.append(1)") + 1 in measure.get_data().lines(__file__)
    """,
    "debugger": """
        import bdb
        class Debugger(bdb.Bdb):
            def trace(self, frame, event, arg):
                names.add(frame.f_code.co_name)
                return self.trace if frame.f_code.co_filename == __file__ else None
        names = set()
        threading.settrace(Debugger().trace)
        prove()
        assert {"work", "toil"} <= names
    """,
    "fork": """
        if (child := os.fork()) == 0:
            prove()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        prove()
    """,
}


def run(tmp_path, *parts):
    program = tmp_path / "program.py"
    program.write_text("\n".join(map(textwrap.dedent, [PRELUDE, *parts])))
    done = subprocess.run(
        [sys.executable, "-W", "ignore", program], capture_output=True, text=True, timeout=AMPLE_S
    )
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("first", ["prove()", ""], ids=["Pullcord first", "Pullcord second"])
@pytest.mark.parametrize("other", OTHERS)
def test_stops_work_beside(tmp_path, other, first):
    run(tmp_path, first, OTHERS[other])


def test_without_reach_nothing_is_wrapped_and_the_receipt_says_what_it_could_not_see(tmp_path):
    program = """
        originals = time.sleep, threading.Thread.start, subprocess.Popen.__init__
        children = []

        @tool(grace=20)
        def work():
            children.append(subprocess.Popen(["sleep", "60"]))
            while True:
                time.sleep(0.001)

        async def main():
            with ScriptedModel([Call("work")]) as scripted:
                async with Runtime(":memory:", reach=False) as runtime:
                    turn = await runtime.start(Agent(scripted.model, tools=[work]), "Go.")
                    while not children:
                        await asyncio.sleep(0.001)
                    return await turn.cancel()

        receipt = asyncio.run(main())
        assert originals == (time.sleep, threading.Thread.start, subprocess.Popen.__init__)
        assert (receipt.confirmed, receipt.work[0].outcome) == (False, "cancelled")
        assert children[0].poll() == -15
        assert "daemons that it may have started (reach=False)" in str(receipt)
    """
    run(tmp_path, program)


@pytest.mark.parametrize("reach, resumes", [(True, True), (True, False), (False, True)])
def test_a_first_answer_need_not_wait_for_the_wrappers(tmp_path, reach, resumes):
    program = f"""
        from pullcord.runtime.api.runtime import lifecycle_of

        original = threading.Thread.start

        @tool(external=True)
        def pick_seat() -> str: ...

        async def main():
            with ScriptedModel([Call("pick_seat")]) as scripted:
                agent = Agent(scripted.model, tools=[pick_seat])
                resumes = [agent] * {resumes}
                async with Runtime(":memory:", reach={reach}, resumes=resumes) as runtime:
                    assert (threading.Thread.start is not original) == {reach and resumes}
                    await runtime.start(agent, "Go.")
                    while lifecycle_of(runtime).turns.runs:
                        await asyncio.sleep(0.001)
                    assert (threading.Thread.start is not original) == {reach}

        asyncio.run(main())
    """
    run(tmp_path, program)


def test_earlier_guards_clocks_and_environments_are_respected_inside_a_call(tmp_path):
    program = """
        import logging, socket

        logger = logging.getLogger("pullcord")
        logger.addFilter(lambda record: "raised PermissionError" not in record.getMessage())

        def refuse(sock, address):
            raise PermissionError(address)

        def work():
            os.putenv("SET_BY_C", "yes")
            assert subprocess.check_output("echo $SET_BY_C", shell=True) == b"yes\\n"
            real, time.monotonic = time.monotonic, lambda: 0.0
            try:
                time.sleep(0.01)
            finally:
                time.monotonic = real
            with socket.socket() as sock:
                sock.connect(("127.0.0.1", port))

        def guarded(sock, address, connect=socket.socket.connect):
            return (refuse if address[1] == port else connect)(sock, address)

        listener = socket.create_server(("127.0.0.1", 0))
        port, socket.socket.connect = listener.getsockname()[1], guarded
        with ScriptedModel([Call("work"), "Done."]) as scripted:
            [call] = Agent(scripted.model, tools=[work]).run_sync("Go.").calls
        assert call.text.startswith("PermissionError"), call
    """
    run(tmp_path, program)


TROUBLE = {
    "no thread can start": """
        def exhaust():
            if os.getuid() == 0:  # The limit does not bind root.
                os.setresuid(65534, 65534, 0)
                ctypes.CDLL(None).setfsuid(0)  # A late import may need a folder that is root's.
            resource.setrlimit(resource.RLIMIT_NPROC, (1, 1))
            try:
                threading.Thread(target=int).start()
            except RuntimeError:
                return
            raise AssertionError("a thread could still start")
    """,
    "no file descriptor is free": """
        def exhaust():
            resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
            try:
                while True:
                    os.open(os.devnull, os.O_RDONLY)
            except OSError:
                pass
    """,
}


@pytest.mark.parametrize("trouble", TROUBLE)
def test_a_stop_works_when(tmp_path, trouble):
    program = """
        import logging, sqlite3
        logging.getLogger("pullcord").setLevel(logging.ERROR)  # A busy machine can block the loop.
        children, user = [], 65534 if os.getuid() == 0 else None
        ENDLESS = "with recursive n(i) as (select 1 union all select 1 from n) select max(i) from n"

        @tool(grace=20)
        def blocking():
            children.append(subprocess.Popen(["sleep", "60"], user=user).pid)
            sqlite3.connect(":memory:").execute(ENDLESS)

        @tool(grace=20)
        async def awaiting():
            child = await asyncio.create_subprocess_exec("sleep", "60", user=user)
            children.append(child.pid)
            await asyncio.sleep(60)

        async def main():
            with ScriptedModel([[Call("blocking"), Call("awaiting")]]) as scripted:
                async with Runtime(":memory:") as runtime:
                    agent = Agent(scripted.model, tools=[blocking, awaiting])
                    turn = await runtime.start(agent, "Go.")
                    while len(children) < 2:
                        await asyncio.sleep(0.001)
                    await asyncio.sleep(1.1)  # Longer than an idle clock thread lives.
                    exhaust()
                    receipt = await turn.cancel()
                    ended = {int(c.id) for w in receipt.work for c in w.children if c.id.isdigit()}
                    assert receipt.confirmed and ended == set(children), str(receipt)
                    os._exit(0)

        asyncio.run(main())
    """
    run(tmp_path, TROUBLE[trouble], program)


def test_the_docs_list_every_wrapped_point():
    page = (Path(__file__).parents[3] / "docs/reference/ownership.md").read_text()
    rows = [set(re.findall(r"\w+", line)) for line in page.splitlines() if line.startswith("|")]
    for point in POINTS:
        words = {point.module.partition(".")[0], *point.owner.split(), *point.names.split()}
        assert any(words <= row for row in rows), point


def test_a_kill_tool_that_can_get_no_thread_fails_with_the_cause(tmp_path):
    program = """
        from pullcord import PullcordError

        @tool(stop="kill")
        def work():
            pass

        async def main():
            with ScriptedModel(["Done."]) as scripted:
                async with Runtime(":memory:") as runtime:
                    agent = Agent(scripted.model, tools=[work])
                    exhaust()
                    try:
                        await asyncio.wait_for(runtime.start(agent, "Go."), 5)
                    except PullcordError as error:
                        os._exit("cannot start a thread" not in str(error))
                    finally:
                        os._exit(1)

        asyncio.run(main())
    """
    run(tmp_path, TROUBLE["no thread can start"], program)
