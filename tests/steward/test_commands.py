"""The commands, as processes, and the doctor's findings."""

import asyncio
import json
import os

import pytest

from pullcord import Runtime, steward
from pullcord.steward import Canary, LocalModel
from pullcord.steward.diagnosis.doctor import examine, guarantees
from pullcord.testing import ScriptedModel
from tests.cli.support import pullcord
from tests.steward.support import ready, until


@pytest.mark.slow
async def test_another_process_sees_asks_and_directs_the_placed_model(engines, runtime):
    async def command(*arguments):
        done = await asyncio.to_thread(pullcord, "steward", *arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout

    cards = [engines.candidate(name) for name in "ab"]
    await steward.start(runtime, LocalModel(cards, canary=Canary(interval=600)))
    pid = (await ready(runtime)).placed.pid
    shown = await command("status")
    assert "local: ready" in shown and f"pid {pid}" in shown and "canary probe" in shown
    assert f"a is ready, pid {pid}" in (await asyncio.to_thread(pullcord, "ps")).stdout

    engines.set("a", "silent")
    asking = asyncio.create_task(command("ask", "Why?"))
    await until(lambda: engines.seen("a", "turn"))
    await command("prefer", "b")
    assert (await asking).strip() == "b"
    assert len(engines.seen("a", "start")) == len(engines.seen("b", "start")) == 1


def test_chat_falls_to_the_local_model_and_says_how_to_get_its_engine():
    done = pullcord("chat", "--or-local")
    assert done.returncode == 2 and done.stderr.count("brew install llama.cpp") == 1


@pytest.mark.slow
def test_chat_prefers_the_configured_model_and_agents_come_from_the_file(engines, tmp_path):
    with ScriptedModel(["hosted"]) as scripted:
        (tmp_path / "pullcord.toml").write_text(
            f'model = "mine"\n[models.mine]\nname = "compatible:x"\n'
            f'base_url = "{scripted.base_url}"\n'
            f'[agents.helper]\nmodel = "local"\ninstructions = "Be kind."\n{engines.toml("a")}'
        )
        assert pullcord("chat", "--or-local", input="Hi\n").stdout.strip() == "hosted"
    assert pullcord("run", "helper", "Hi").stdout.strip() == "a"
    assert engines.seen("a", "turn")[0]["body"]["messages"][0]["content"] == "Be kind."


def test_the_doctor_exits_with_one_on_a_problem(tmp_path):
    (tmp_path / "pullcord.toml").write_text("[limit]\n")
    done = pullcord("doctor", "--json")
    (problem,) = (
        each for each in json.loads(done.stdout)["findings"] if each["level"] == "problem"
    )
    assert done.returncode == 1 and "did you mean 'limits'" in problem["message"]


async def findings():
    found = await examine()
    assert all(each.remedy for each in found if each.level != "ok")
    return "\n".join(f"{each.level} {each.area}: {each.message}; {each.remedy}" for each in found)


async def test_the_doctor_on_a_sound_installation(engines, journal_path):
    engines.install("llama-server")
    assert "none yet" in await findings() and not journal_path.exists()
    async with Runtime():
        said = await findings()
    assert "problem" not in said and "is sound" in said and "after a download" in said


async def test_the_doctor_finds_each_fault_and_shows_no_key(journal_path, tmp_path, monkeypatch):
    async with Runtime():
        os.chmod(journal_path, 0o644)
    monkeypatch.setenv("OPENAI_API_KEY", '"sk-secret"')
    monkeypatch.delenv("XAI_API_KEY", raising=False)
    (tmp_path / "pullcord.toml").write_text('model = "local"\n[agents.a]\nmodel = "xai:grok"\n')
    said = await findings()
    for fact in (
        "chmod 600",
        "problem keys: OPENAI_API_KEY has",
        "set XAI_API_KEY",
        "brew install",
    ):
        assert fact in said
    assert "problem engines" in said and "sk-secret" not in said


@pytest.mark.parametrize("provider", ["groq", "mistral", "cerebras", "moonshot"])
async def test_the_doctor_knows_each_providers_key(provider, tmp_path, monkeypatch):
    (tmp_path / "pullcord.toml").write_text(f'model = "{provider}:x"\n')
    monkeypatch.delenv(variable := f"{provider.upper()}_API_KEY", raising=False)
    assert f"set {variable}" in await findings()
    monkeypatch.setenv(variable, "sk-secret")
    assert f"{variable} is set" in (said := await findings()) and "problem keys" not in said


async def test_the_doctor_finds_a_journal_that_is_none(journal_path):
    journal_path.write_text("Dear diary, " * 100)
    assert "problem journal" in await findings()


@pytest.mark.parametrize(
    ("platform", "limit"), [("darwin", "can escape"), ("win32", "can outlive")]
)
def test_the_doctor_states_what_another_system_cannot_guarantee(platform, limit):
    assert limit in next(guarantees(platform)).message
