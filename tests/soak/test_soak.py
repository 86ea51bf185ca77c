"""A short soak, and one with faults planted in the runtime, to show that each check can fail."""

import asyncio
import contextlib
import itertools
import json
import os
import sqlite3
import subprocess
import sys
import threading

import pytest
from msgspec.structs import replace

from pullcord import Agent, Runtime, tool
from pullcord.testing import Call, HttpError, ScriptedModel
from pullcord.turn.accounts import Account
from pullcord.work.jobs.admission import Admission
from tests.soak import audit, effects
from tests.soak.soak import soak
from tests.soak.users import Users

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The census reads /proc.")


@pytest.mark.slow
def test_a_hundred_turns_keep_the_contract_and_leak_nothing(tmp_path, pytestconfig):
    # In a process of its own, since what earlier tests have dropped would count as the soak's.
    program = (
        "import asyncio, json, sys; from pathlib import Path; from tests.soak.soak import soak\n"
        "report = asyncio.run(soak(Path(sys.argv[1]), turns=100, rounds=1, patience_s=60))\n"
        "print(json.dumps([report.problems, len(report.missing)]))"
    )
    command = [sys.executable, "-c", program, tmp_path]
    output = subprocess.check_output(command, cwd=pytestconfig.rootpath)
    problems, missing = json.loads(output.splitlines()[-1])
    assert problems == []
    # The rarer kinds depend on timing, and need the long run.
    assert missing < len(audit.KINDS) / 2


@pytest.mark.slow
async def test_planted_faults_are_found(tmp_path, monkeypatch):
    kept, over, start = [], threading.Event(), Runtime.start
    release, released = Admission.release, itertools.count()

    async def leaky_start(self, agent, prompt, **options):
        if options.get("turn_id") == "t5":
            threading.Thread(target=over.wait, name="planted").start()
            kept.extend(
                [subprocess.Popen(["tail", "-f", os.devnull]), os.open(os.devnull, os.O_RDONLY)]
            )
            # More than the allocator may hold, or give back meanwhile, of earlier tests' memory.
            kept.extend([asyncio.create_task(asyncio.Queue().get()), b"x" * 2**29])
            kept.append([object() for _ in range(20_000)])
            asyncio.get_running_loop().call_soon(int, "not a number")
        turn = await start(self, agent, prompt, **options)
        if options.get("turn_id") == "t0":
            await turn.result()
            raise KeyError("an error that no caller expects")
        return turn

    def leaky_release(self, job, outcome):
        if not job.order.needs_slot or not job.started or next(released):
            release(self, job, outcome)

    monkeypatch.setattr(Runtime, "start", leaky_start)
    monkeypatch.setattr(Admission, "release", leaky_release)
    try:
        report = await soak(tmp_path, turns=8, rounds=2, patience_s=0)
    finally:
        over.set()
        kept[0].kill()
        kept[0].wait()
        os.close(kept[1])
        kept[2].cancel()
    found = dict(report.problems)
    held = {"threads": "planted", "tasks": "Queue", "descriptors": os.devnull, "processes": "tail"}
    for kind, name in held.items():
        assert name in found[kind]
        assert name in found[f"{kind} after closing"]
    assert "not a number" in found["no_complaints"]
    assert "no caller expects" in found["callers_get_an_answer"]
    assert {"slots", "blocks", "resident memory"} <= found.keys()
    assert "summary" in report.missing


async def audited(runtime, folder, step, during=None):
    """The rules that one turn breaks. Its tool leaves a first mark, and a last one when let go."""
    entered, let_go = threading.Event(), threading.Event()

    @tool(stop="finish", grace=0)
    def work(tag: str, last_mark: str):
        effects.mark(folder / "1", f"began {tag}")
        entered.set()
        let_go.wait(60)
        effects.mark(folder / "1", f"{last_mark} {tag}")

    with ScriptedModel([step, "Done"]) as scripted:
        turn = await runtime.start(Agent(scripted.model, tools=[work]), "Go", turn_id="t1")
        if during is not None:
            await asyncio.to_thread(entered.wait, 60)
            await during(turn)
        let_go.set()
        await turn.result()
    while await runtime.work():
        await asyncio.sleep(0.01)
    return [rule for rule, _ in (await audit.audit(runtime, folder))[1]]


WORK = Call("work", {"tag": "1-0a", "last_mark": "finished"})


@pytest.mark.parametrize("lying", [False, True])
async def test_a_false_confirmation_is_found(runtime, tmp_path, monkeypatch, lying):
    async def stop(turn):
        Users(runtime, runtime, {}, tmp_path).note("1", await turn.cancel())

    if lying:
        true = Account.receipt
        monkeypatch.setattr(
            Account, "receipt", lambda *args, **named: replace(true(*args, **named), confirmed=True)
        )
    broken = await audited(runtime, tmp_path, WORK, stop)
    assert broken == ["no_effect_after_a_confirmed_stop"] * lying


@pytest.mark.parametrize(
    ("step", "rule"),
    [
        (Call("work", {"tag": "1-0a", "last_mark": "left"}), "completed_means_finished"),
        (HttpError(400), "fails_only_on_purpose"),
    ],
)
async def test_a_wrong_ending_is_found(runtime, tmp_path, step, rule):
    assert await audited(runtime, tmp_path, step) == [rule]


@pytest.mark.parametrize(
    ("damage", "rule"),
    [
        ("DELETE FROM events WHERE tag = 'turn_ended'", "one_ending"),
        (
            "UPDATE events SET body = replace(body, 'completed', 'not_started') "
            "WHERE tag = 'call_ended'",
            "never_ran_means_no_effect",
        ),
    ],
)
async def test_a_wrong_journal_is_found(runtime, tmp_path, journal_path, damage, rule):
    assert await audited(runtime, tmp_path, WORK) == []
    with contextlib.closing(sqlite3.connect(journal_path, timeout=60)) as db, db:
        db.execute(damage)
    assert [found for found, _ in (await audit.audit(runtime, tmp_path))[1]] == [rule]
