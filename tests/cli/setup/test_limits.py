"""The file's guards either hold, or say that they cannot."""

import json
import sys

import pytest

from pullcord import config
from pullcord.cli.setup.agents import choose_agent, split_agent
from pullcord.cli.setup.runtimes import open_runtime
from pullcord.config import ConfigError
from pullcord.steward.diagnosis.doctor import examine
from pullcord.testing import Call
from tests.cli.support import pullcord
from tests.tools.mcp.support import HERE, NEW

SHOP = """
from pathlib import Path
from pullcord import Agent, tool
from pullcord.tools.plugins import Plugin

print("importing")

def refund() -> str:
    Path("ran").touch()
    return "done"

@tool(name="void_order")
def cancel() -> str:
    return refund()

def get_config() -> str:
    return ""

def wipe() -> str:
    return refund()

class Vault(Plugin):
    def tools(self):
        return [wipe]

agent = Agent("compatible:scripted", tools=[refund])
"""
SUPPORT = """
[agents.support]
tools = ["shop:refund", "shop:cancel", "shop:get_config"]
"""
PLUGIN = '[agents.support]\nplugins = ["vault"]\n'
SERVER = f"""
[agents.support]
tools = ["plain"]
[mcp.plain]
command = {json.dumps([sys.executable, "-S", str(HERE / "plain_server.py"), "log", NEW])}
"""


@pytest.fixture
def write(folder, model, monkeypatch):
    (folder / "shop.py").write_text(SHOP)
    (info := folder / "vault-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: vault\nVersion: 0\n")
    (info / "entry_points.txt").write_text("[pullcord.plugins]\nvault = shop:Vault\n")
    monkeypatch.setattr(sys, "path", [str(folder), *sys.path])
    model("Not asked.")

    def write(entries, rest=SUPPORT):
        limits = f"[limits]\nrequire_approval = {json.dumps(entries)}\n"
        (folder / "pullcord.toml").write_text(f'model = "compatible:scripted"\n{limits}{rest}')

    yield write
    sys.modules.pop("shop", None)


async def outcomes(reference="support"):
    agent = choose_agent(reference, None, None)
    async with open_runtime(None, runs=[agent]) as runtime:
        return [call.outcome for call in (await agent.run("Go", runtime=runtime)).calls]


async def diagnosis():
    found = [each for each in await examine() if each.area == "config"]
    return "\n".join(f"{each.level}: {each.message}; {each.remedy}" for each in found)


@pytest.mark.slow
def test_the_command_gates_a_tool_that_is_named_as_in_tools(write, model, folder):
    model(Call("refund"), "No.", Call("refund"), "Yes.")
    write(["shop:refund"])
    done = pullcord("run", "support", "Go", "--json")
    assert json.loads(done.stdout)["calls"][0]["outcome"] == "rejected"
    assert not (folder / "ran").exists()
    assert pullcord("run", "support", "Go", "--yes").returncode == 0 and (folder / "ran").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "command", [["run", "support", "Go"], ["serve", "--port", "0"], ["mcp", "shop:refund"]]
)
def test_a_command_refuses_to_start_on_a_typo(write, command):
    write(["refnud"])
    done = pullcord(*command)
    assert done.returncode == 2 and "did you mean 'refund'?" in done.stderr and not done.stdout


@pytest.mark.parametrize(
    ("entry", "rest", "name"),
    [
        ("refund", SUPPORT, "refund"),
        (" refund ", SUPPORT, "refund"),
        ("shop:cancel", SUPPORT, "void_order"),
        ("shop:*", SUPPORT, "void_order"),
        ("wipe", PLUGIN, "wipe"),
        ("plain_e*", SERVER, "plain_echo"),
    ],
)
async def test_an_entry_gates_its_tool_in_silence(write, model, caplog, entry, rest, name):
    model(Call(name), "No.")
    write([entry], rest)
    assert await outcomes() == ["rejected"] and "require_approval" not in caplog.text
    assert "is valid" in await diagnosis()


@pytest.mark.parametrize(
    ("entry", "meant"),
    [
        *(
            (entry, "'refund'")
            for entry in ("refnud", "refunds", "Refund", "shop.refund", "refund()", "refund.*")
        ),
        ("refund|void_order", "'refund', 'void_order'"),
        ("refund, void_order", "'refund', 'void_order'"),
        ("refund void_order", "'refund', 'void_order'"),
        ("void-*", "'void_order'"),
        ("cancel", "'void_order'"),
        ("shop:refnud", "cannot load 'shop:refnud'"),
        ("shpo:*", "matches nothing in any agent's tools"),
    ],
)
async def test_a_mistaken_entry_is_refused_everywhere(write, entry, meant):
    write([entry])
    for use in (
        lambda: open_runtime(None, runs=[choose_agent("support", None, None)]),
        lambda: config.load().runtime_options(),
    ):
        with pytest.raises(ConfigError) as raised:
            use()
        assert meant in str(raised.value) and "pullcord.toml" in str(raised.value)
    said = await diagnosis()
    assert "problem" in said and meant in said and "is valid" not in said


@pytest.mark.parametrize(
    ("entry", "rest", "meant"),
    [
        ("wpie", PLUGIN, "'wipe'"),
        ("vault", PLUGIN, "'wipe'"),
        ("plain_ecko", SERVER, "'plain_echo'"),
        ("echo", SERVER, "'plain_echo'"),
        ("plain", SERVER, "'plain_*'"),
        ("plain:echo", SERVER, "'plain_echo'"),
        ("refnud", "", "'refund'"),
    ],
)
async def test_a_mistake_about_a_tool_that_comes_later_refuses_the_turn(
    write, model, entry, rest, meant
):
    scripted = model("Never sent.")
    write([entry], rest)
    with pytest.raises(ConfigError) as raised:
        await outcomes("support" if rest else "shop:agent")
    assert meant in str(raised.value) and not scripted.requests


@pytest.mark.parametrize(
    ("entry", "rest"),
    [("deploy_*", SUPPORT), ("set_config", SUPPORT), ("refunds*", SUPPORT), ("plain_xyz", SERVER)],
)
async def test_an_entry_for_some_other_agent_is_a_warning(write, model, caplog, entry, rest):
    model("Done.")
    write([entry], rest)
    assert await outcomes() == []
    (warning,) = (each for each in caplog.messages if "require_approval" in each)
    assert f"{entry!r} matches no tool" in warning
    assert ("warning" in await diagnosis()) is (rest == SUPPORT)


@pytest.mark.parametrize(
    ("entry", "other"),
    [
        ("missing", 'tools = ["not_installed:missing"]'),
        ("void_order", 'tools = ["shop:cancel"]'),
        ("refund", 'object = "shop:agent"'),
        ("wipe", 'plugins = ["vault"]'),
        ("far_x", 'tools = ["far"]\n[mcp.far]\ncommand = ["absent"]'),
    ],
)
async def test_an_entry_for_another_agent_of_the_file_changes_nothing(
    write, model, caplog, entry, other
):
    model(Call("get_config"), "Done.")
    write([entry], f'[agents.support]\ntools = ["shop:get_config"]\n[agents.other]\n{other}')
    assert await outcomes() == ["completed"] and not caplog.messages


async def test_an_entry_cannot_hold_for_a_tool_that_the_provider_runs(write, caplog):
    searcher = '[agents.support]\nprovider_tools = ["web_search"]'
    write(["*"], searcher)
    open_runtime(None, runs=[choose_agent("support", None, None)])
    assert "'*' cannot hold for web_search" in caplog.text
    write(["web_search"], searcher)
    with pytest.raises(ConfigError, match="which the provider runs itself"):
        await outcomes()


async def test_a_sub_agents_tools_are_checked_too(write):
    write(["refnud"], f'[agents.boss]\ntools = ["support"]\n{SUPPORT}')
    with pytest.raises(ConfigError, match="did you mean 'refund'"):
        await outcomes("boss")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("[server]\nagents = []", "warning: server.agents is empty"),
        ("[worker]\nagents = []", "warning: worker.agents is empty"),
        ("[mcp.a]\nurl = 'http://127.0.0.1/'\napproval = true", "warning: no agent uses mcp.a"),
        (
            "[models.m]\nname = 'openai:gpt-4o'\nfallbacks = ['ollama:mine']\n"
            "[agents.a]\nmodel = 'm'\nbudget.cost_usd = 1",
            "warning: ollama:mine has no known price",
        ),
        (
            "[agents.a]\nmodel = 'local'\nprovider_tools = ['web_search']",
            "problem: agents.a.provider_tools cannot be used with local",
        ),
        ("[server]\nmax_turn = 1", "did you mean 'max_turns'"),
        ("[server]\nmax_turns = 0", "server.max_turns must be"),
        ("[server]\nrequire_approval = ['a']", "'server.require_approval'; put it in [limits]"),
        ("[agents.a]\nmax_calls = 1", "'agents.a.max_calls'; put it in [limits]"),
        ("[limits]\nrequire_approval = ['a']\n[server]\nagents = ['no:a']", "cannot load 'no:a'"),
    ],
)
async def test_the_doctor_finds_a_restriction_without_effect(write, folder, text, said):
    (folder / "pullcord.toml").write_text(text)
    assert said in (found := await diagnosis()) and "is valid" not in found


async def test_a_file_that_is_not_read_is_reported(folder):
    (folder / "pullcord.toml.txt").touch()
    assert "pullcord.toml.txt is not read" in await diagnosis()
    (folder / "pullcord.toml").symlink_to("moved.toml")
    with pytest.raises(ConfigError, match="cannot be read"):
        config.load()


def test_a_misspelt_agent_does_not_silently_become_the_default_one(write, caplog):
    write([])
    assert split_agent(["Help", "me"], None) == (None, ["Help", "me"]) and not caplog.messages
    assert split_agent(["suport", "Go"], None) == (None, ["suport", "Go"])
    assert "did you mean the agent 'support'" in caplog.text
