import asyncio
import contextlib
import getpass
import json
import os
import re
import sqlite3
import subprocess
import sys
import threading
import time

import pytest

from pullcord import Agent, Runtime, tool
from pullcord.cli.attend.reports import receipt_lines
from pullcord.cli.setup.runtimes import open_runtime
from pullcord.cli.terminal.text import paint
from pullcord.steward.diagnosis.doctor import examine
from pullcord.testing import Call, Hold, ScriptedModel
from pullcord.tools import shell
from tests.cli.support import TURN_ID, alive, as_json, pullcord, until, user_texts
from tests.work.support import Flag

pytestmark = pytest.mark.slow


def off_loop(function, *arguments):
    return asyncio.to_thread(function, *arguments)


def test_another_terminal_approves_lists_and_cancels(model, start):
    model(Call("shell", {"command": "echo pid=$$.; exec sleep 300"}))
    run = start("run", "--wait-for-approval", "Go")
    call, turn = run.err.expect(rf"pullcord approve (({TURN_ID})\.1)").groups()
    listed = pullcord("ps").stdout
    assert re.search(
        rf"{turn} +waiting .* local .*:{run.process.pid}\n└─ tool shell +{call}", listed
    )
    assert "command: echo pid=$$.; exec sleep 300" in listed
    assert pullcord("approve", call).returncode == 0
    pid = run.err.expect(r"pid=(\d+)\.")[1]
    until(lambda: f"pid {pid}" in pullcord("ps").stdout)

    done = pullcord("cancel", turn)
    assert done.returncode == 0
    assert not alive(pid)
    assert run.wait() == 4
    for shown in (done.stdout, run.err.text):
        assert f"Receipt for {turn}: cancelled (user, by local)" in shown
    late = pullcord("reject", call)
    assert (late.returncode, "local has approved it" in late.stderr) == (1, True)


async def test_the_operator_reaches_everyone_and_a_principal_only_its_own():
    with ScriptedModel([Hold()]) as scripted:
        async with Runtime() as runtime:
            id = "t" * 128
            turn = await runtime.start(Agent(scripted.model), "Go", principal="alice", turn_id=id)
            await scripted.holding(0)
            everyone, bob, refused = await asyncio.gather(
                off_loop(pullcord, "ps"),
                off_loop(as_json, "ps", "--principal", "bob"),
                off_loop(pullcord, "cancel", id, "--principal", "bob"),
            )
            assert f" {id}.model1 " in everyone.stdout
            assert bob["work"] == []
            assert (refused.returncode, turn.status) == (1, "running")
            receipt = await off_loop(as_json, "cancel", id)
    assert (receipt["confirmed"], receipt["reason"]) == (True, "operator")
    assert receipt["requester"] == f"operator:{getpass.getuser()}"


async def test_abandoned_work_is_unconfirmed_listed_and_then_counted():
    entered, release = threading.Event(), threading.Event()

    @tool(stop="finish", grace=0)
    def stuck() -> None:
        entered.set()
        release.wait(60)

    with ScriptedModel([Call("stuck")]) as scripted:
        async with Runtime() as runtime:
            turn = await runtime.start(Agent(scripted.model, tools=[stuck]), "Go")
            assert await off_loop(entered.wait, 60)
            done = await off_loop(pullcord, "cancel", turn.id, "--reason", "policy", "--no-grace")
            listed = await off_loop(pullcord, "ps")
            release.set()
    assert done.returncode == 3
    assert re.search("(policy, by local)(?s:.*)NOT confirmed", done.stdout)
    assert re.search(rf"{turn.id}\.1 +abandoned, still running", listed.stdout)
    assert "stuck: 1 completed" in pullcord("ps").stdout


async def test_steering_follow_ups_and_rejection_reach_the_model():
    with ScriptedModel([Call("shell", {"command": "true"}), "A.", "B."]) as scripted:
        async with Runtime() as runtime:
            turn = await runtime.start(Agent(scripted.model, tools=[shell()]), "Go")
            await asyncio.gather(
                off_loop(pullcord, "follow-up", turn.id, "then", "this"),
                off_loop(pullcord, "steer", turn.id, "now this"),
            )
            await off_loop(pullcord, "reject", f"{turn.id}.1", "--reason", "not today")
            await turn.result()
    assert "not today" in scripted.requests[1].messages[2].text
    assert user_texts(scripted.requests[1]) == ["Go", "now this"]
    assert user_texts(scripted.requests[2]) == ["Go", "now this", "then this"]


async def test_log_follows_a_background_command_until_it_is_cancelled(start, folder):
    command = "echo one; until [ -e go ]; do sleep 0.02; done; printf 'two\\033\\n'; exec sleep 300"
    with ScriptedModel([Call("shell", {"command": command, "background": True}), "On."]) as model:
        async with Runtime() as runtime:
            agent = Agent(model.model, tools=[shell(approval=False, background=True)])
            id = (await agent.run("Go", runtime=runtime)).id + ".1-bg"
            log = start("log", id, "--follow")
            await off_loop(log.out.expect, "│ one\n")
            (folder / "go").touch()
            await off_loop(log.out.expect, r"│ two\\x1b\n")
            assert log.out.text.count("│ one") == 1
            assert (await off_loop(pullcord, "cancel", id)).returncode == 0
    assert log.wait() == 0
    log.out.expect("work_settled .*outcome=cancelled")
    assert "model_replied" not in log.out.text


def test_a_killed_run_is_an_orphan_and_resumes(model, start):
    scripted = model(Hold(), "Finished.")
    run = start("run", "Go")
    scripted.holding_sync(0)
    run.process.kill()
    run.wait()
    turn = re.search(rf"({TURN_ID}) +orphaned", pullcord("ps").stdout)[1]
    done = pullcord("resume", turn)
    assert (done.returncode, done.stdout) == (0, "Finished.\n")
    assert "Resumed" in done.stderr


async def test_a_remembered_stop_meets_its_turn():
    with ScriptedModel(["Never."]) as scripted:
        async with Runtime() as runtime:
            done = await off_loop(pullcord, "cancel", "later", "--remember", "5m")
            result = await Agent(scripted.model).run("Go", runtime=runtime, turn_id="later")
    assert (done.returncode, "has not started" in done.stdout) == (3, True)
    assert (result.status, scripted.requests) == ("cancelled", [])


def test_housekeeping(here):
    with ScriptedModel(["A.", "B."]) as scripted:
        first = Agent(scripted.model).run_sync("Go", conversation="one")
        Agent(scripted.model).run_sync("Go", conversation="two", principal="alice")
    events = map(json.loads, here("export", "two").stdout.splitlines())
    assert [event["event"] for event in events][-2:] == ["model_replied", "turn_ended"]
    assert re.search(r"model_replied.*\n +│ A\.\n", here("log", first.id).stdout)
    assert here("prune", "--older-than", "0").returncode == 2
    assert json.loads(here("prune", "--older-than", "1d", "--json").stdout) == {"deleted": 0}
    assert here("delete", "one").returncode == 0
    assert re.fullmatch(r"CONVERSATION.*\ntwo +alice +1 .*\n", here("list").stdout)
    assert json.loads(here("prune", "--older-than", "0s", "--json").stdout) == {"deleted": 1}
    with contextlib.closing(sqlite3.connect(os.environ["PULLCORD_JOURNAL"])) as db:
        actions = db.execute("SELECT action, principal, target FROM actions ORDER BY at").fetchall()
    assert actions == [("deleted", "local", "one"), ("deleted", "", "1 conversation")]


def test_ps_and_cancel_import_nothing_heavy():
    for arguments in (["ps"], ["cancel", "nothing"]):
        command = [sys.executable, "-X", "importtime", "-m", "pullcord", *arguments]
        report = subprocess.run(command, capture_output=True, text=True).stderr
        imported = set(re.findall(r"\| +(\w+)", report))
        assert "sqlite3" in imported
        assert not imported & {"aiohttp", "genai_prices"}


def test_help_lists_every_command_and_version_names_the_release(here):
    from pullcord.cli.app import COMMANDS

    assert set(re.findall(r"^  ([a-z-]+(?: [a-z]+)?)  ", here("--help").stdout, re.M)) >= set(
        COMMANDS
    )
    assert re.fullmatch(r"pullcord \d+\.\d+\S*\n", here("--version").stdout)


async def test_ps_and_the_doctor_explain_stuck_work_and_leftovers(runtime):
    entered, release = Flag(), Flag()

    def crawl():
        threading.Thread(target=time.sleep, args=[600], name="crawler", daemon=True).start()

    def solve():
        entered.set()
        release.hold()

    with ScriptedModel([Call("crawl"), Call("solve")]) as scripted:
        turn = await runtime.start(Agent(scripted.model, tools=[crawl, solve]), "Go", turn_id="t")
        await entered
        try:
            receipt = "\n".join(paint(line, False) for line in receipt_lines(await turn.cancel()))
            listed = (await asyncio.to_thread(pullcord, "ps")).stdout
            diagnosis = " ".join(f"{each.message} {each.remedy}" for each in await examine(runtime))
        finally:
            release.set()
        assert (await runtime.cancel("t.1-left")).confirmed
    for said in (receipt, listed, diagnosis):
        assert "`pullcord cancel t.1-left`" in said and said.count("Stuck at") == 1
    assert "thread crawler" in receipt and "NOT confirmed" in receipt


async def test_a_receipt_gives_the_whole_reason_for_work_that_was_not_seen(folder):
    (folder / "pullcord.toml").write_text("limits.reach = false")
    entered = asyncio.Event()

    async def wait():
        entered.set()
        await asyncio.Event().wait()

    with ScriptedModel([Call("wait")]) as scripted:
        async with open_runtime(None, runs=[]) as runtime:
            turn = await runtime.start(Agent(scripted.model, tools=[wait]), "Go")
            await entered.wait()
            receipt = await turn.cancel()
    (unseen,) = receipt.work[0].children
    assert len(unseen.name) > 40
    assert any(paint(line, False).endswith(unseen.name) for line in receipt_lines(receipt))
