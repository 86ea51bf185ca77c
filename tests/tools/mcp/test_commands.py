"""`pullcord mcp list`, `login`, `logout`, `read` and `prompt`."""

import asyncio
import io
import json
import signal
import subprocess
import sys

import pytest

from pullcord.cli.setup.agents import choose_agent
from pullcord.cli.setup.runtimes import open_runtime
from pullcord.config import ConfigError
from pullcord.testing import ScriptedModel
from tests.tools.mcp.login_server import Issuer, LoginHandler, browse
from tests.tools.mcp.plain_server import TOOLS


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def hosted(peer, tmp_path):
    server = peer(LoginHandler).http
    server.issuer = Issuer()
    (tmp_path / "pullcord.toml").write_text(f'mcp.hosted.url = "{server.url}"')
    return server


def test_the_list_gives_each_state_with_its_tools_or_its_cause(here, peer, hosted, tmp_path):
    good = peer("http").http
    good.plain.tools = ["echo\x1b[2J"]
    servers = {
        "good": {"url": good.url},
        "hosted": {"url": hosted.url},
        "absent": {"command": "no-such-program"},
        "unset": {"command": "x", "env": {"K": "${UNSET}"}},
        "off": {"command": "x", "disabled": True},
    }
    (tmp_path / "other.json").write_text(json.dumps({"mcpServers": servers}))
    done = here("mcp", "list", "--file", "other.json")
    heads = [line for line in done.stdout.splitlines() if not line.startswith(" ")]
    assert done.returncode == 1 and heads == [
        *("good: ready, 1 tool", "hosted: needs login", "absent: failed"),
        *("unset: failed", "off: disabled"),
    ]
    for words in ("  good_echo__2J\n", "mcp login hosted", "No such file", "the variable UNSET"):
        assert words in done.stdout
    done = here("mcp", "list", "good", "--file", "other.json", "--json")
    tools = [{"name": "good_echo__2J", "description": ""}]
    assert done.returncode == 0
    assert json.loads(done.stdout) == [
        {"name": "good", "state": "ready", "problem": None, "tools": tools}
    ]


def test_a_login_in_the_browser_lasts_until_the_logout(here, hosted, monkeypatch):
    monkeypatch.setattr("webbrowser.open", lambda url: browse(url, "alice"))
    alice = ("--principal", "alice")
    done = here("mcp", "login", "hosted", *alice)
    assert (done.returncode, done.stdout) == (0, "alice is logged in to hosted.\n")
    assert here("mcp", "list", *alice).stdout.startswith(f"hosted: ready, {len(TOOLS)} tools")
    assert here("mcp", "list").stdout.startswith("hosted: needs login")
    assert "tokens are revoked" in here("mcp", "logout", "hosted", *alice).stdout
    assert here("mcp", "list", *alice).stdout.startswith("hosted: needs login")


def test_a_misspelt_approval_is_caught_behind_a_login(here, hosted, tmp_path, monkeypatch):
    monkeypatch.setattr("webbrowser.open", lambda url: browse(url, "me"))
    here("mcp", "login", "hosted")
    with (tmp_path / "pullcord.toml").open("a") as file, ScriptedModel(["Done."]) as model:
        file.write(f"""
            models.m = {{ name = "compatible:m", base_url = "{model.base_url}" }}
            agents.a = {{ model = "m", tools = ["hosted"] }}
            limits.require_approval = ["hosted_ecoh"]
        """)
        file.close()
        with pytest.raises(ConfigError, match="did you mean 'hosted_echo'"):
            asyncio.run(run_configured("a"))


async def run_configured(name):
    agent = choose_agent(name, None, None)
    async with open_runtime(None, runs=[agent]) as runtime:
        await agent.run("Go.", runtime=runtime)


def test_a_login_can_use_a_browser_elsewhere(here, hosted, monkeypatch, capsys):
    class Person(io.StringIO):
        def readline(self):
            [url] = [word for word in capsys.readouterr().err.split() if "://" in word]
            return browse(url, "me", follow=False) + " \r\n"

    monkeypatch.setattr("sys.stdin", Person())
    assert here("mcp", "login", hosted.url, "--no-browser").returncode == 0
    assert here("mcp", "list").returncode == 0


def test_ctrl_c_ends_a_login(hosted, tmp_path, monkeypatch):
    monkeypatch.setenv("BROWSER", "true")
    command = [sys.executable, "-m", "pullcord", "mcp", "login", "hosted"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as login:
        assert "/authorization?" in login.stderr.readline()
        login.send_signal(signal.SIGINT)
        assert (login.wait(), login.stderr.read()) == (130, "")


def test_resources_and_prompts_are_listed_and_printed(here, peer):
    server = peer("http").http
    message = {"role": "user", "content": {"type": "text", "text": "Review it."}}
    results = {
        "resources/list": {
            "resources": [{"name": "a", "uri": "note://a", "description": "First."}]
        },
        "resources/read": {"contents": [{"uri": "note://a", "text": "One\nTwo"}]},
        "prompts/list": {"prompts": [{"name": "review", "arguments": [{"name": "code"}]}]},
        "prompts/get": {"messages": [message]},
    }
    server.plain.canned = {method: {"result": result} for method, result in results.items()}
    assert here("mcp", "read", server.url).stdout == "note://a  First.\n"
    assert here("mcp", "read", server.url, "note://a").stdout == "One\nTwo\n"
    assert here("mcp", "prompt", server.url).stdout == "review code=\n"
    assert here("mcp", "prompt", server.url, "review", "code=a=b").stdout == "Review it.\n"


def test_a_mistaken_name_is_corrected(here, hosted):
    done = here("mcp", "login", "hostd")
    assert done.returncode == 2 and "did you mean 'hosted'" in done.stderr


def test_an_agent_with_a_commands_name_is_still_served(here, tmp_path):
    (tmp_path / "pullcord.toml").write_text('agents.list.model = "ollama:m"')
    assert "go with --http" in here("mcp", "list", "--port", "1").stderr
