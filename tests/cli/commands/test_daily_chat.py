"""The default agent's workspace, and looking back at a chat or taking it back."""

import json

import pytest

from pullcord.cli.attend.waits import approval_lines
from pullcord.cli.setup.assistant import Equipment, assistant
from pullcord.cli.terminal.text import paint
from pullcord.core.reports import Approval
from pullcord.testing import Call, Hold
from tests.cli.support import pullcord, user_texts

pytestmark = pytest.mark.slow

EDIT = Call("edit_file", {"path": "notes.txt", "old_text": "teal", "new_text": "red"})


@pytest.fixture
def project(folder, monkeypatch):
    (project := folder / "project").mkdir()
    (project / "notes.txt").write_text("I like teal.\n")
    monkeypatch.chdir(project)
    return project


def test_an_edit_is_reviewed_as_a_diff_then_undone_and_rewound(model, start, project):
    watch = "seq 1 30; while [ ! -e go ]; do sleep 0.02; done"
    steps = [EDIT, "It is **red** now.", Call("shell", {"command": watch}), "**Ran**.", "Fine."]
    scripted = model(*steps)
    chat = start("chat", "--sandbox", terminal=True)
    for shown, keys in [
        ("sandboxed, without the network(?s:.*)> ", "paint\r"),
        (r"-I like teal\.\s+\+I like red\.(?s:.*)Run it\?", "y\r"),
        (r"It is red now\.\r\n", "/diff\r"),
        (r"\+I like red\.", "/undo\r"),
        ("Complete", "/undo\r"),
        ("No turn here has effects to undo", "count\r"),
        (r"Run it\?", "y\r"),
        (r"│ 29\s+│ 30", "/rewind\r"),
    ]:
        chat.out.expect(shown)
        chat.type(keys)
    chat.out.expect("for when no turn runs")
    assert (project / "notes.txt").read_text() == "I like teal.\n"
    (project / "go").touch()
    chat.out.expect(r"earlier lines are in(?s:.*)Ran\.\r\n")
    chat.type("/rewind 1\r")
    chat.out.expect("Rewound 2 turns(?s:.*)> paint")
    chat.type(" it blue\r")
    chat.out.expect(r"Fine\.\r\n")
    assert user_texts(scripted.requests[-1]) == ["paint it blue"]


def test_continue_finds_this_folders_chat_and_commands_take_it_back(
    model, here, project, monkeypatch
):
    scripted = model("One.", EDIT, "Two.", "Elsewhere.", "Three.")
    assert pullcord("chat", "--yes", input="one\ntwo\n/history\n/undo 9\n").returncode == 1
    (project / "other").mkdir()
    monkeypatch.chdir(project / "other")
    assert "No recent chat with assistant" in pullcord("chat", "--continue").stderr
    pullcord("chat", input="elsewhere\n")
    monkeypatch.chdir(project)

    name = json.loads(here("list", "--json").stdout)[1]["name"]
    first, second = json.loads(here("list", name, "--json").stdout)
    assert (first["prompt"], second["prompt"]) == ("one", "two")
    assert here("fork", second["id"], "--name", "kept").stdout == "kept\n"
    assert (project / "notes.txt").read_text() == "I like red.\n"
    assert here("rewind", second["id"], "--undo").returncode == 0
    assert (project / "notes.txt").read_text() == "I like teal.\n"
    assert "already been rewound" in here("rewind", second["id"]).stderr
    assert pullcord("chat", "--continue", input="/fork\nthree\n").stdout == "Three.\n"
    assert user_texts(scripted.requests[-1]) == ["one", "three"]


def test_an_undo_that_was_held_up_is_repeated_before_any_earlier_one(model, project):
    model(EDIT, "Red.", Call("shell", {"command": "sleep 300", "background": True}), "Serving.")
    chat = pullcord("chat", "--yes", input="paint\nserve\n/undo\n/undo\n")
    assert (project / "notes.txt").read_text() == "I like red.\n", chat.stderr


def test_a_resumed_turn_gets_its_sandbox_back(model, start, here, folder, project, monkeypatch):
    scripted = model(Hold(), Call("shell", {"command": "touch inside ../outside"}), "Done.")
    run = start("run", "--sandbox", "Go")
    scripted.holding_sync(0)
    run.process.kill()
    run.wait()
    id = json.loads(here("ps", "--json").stdout)["work"][0]["id"]
    monkeypatch.chdir(folder)
    assert f"workspace is {project}" in here("resume", id).stderr
    monkeypatch.chdir(project)
    assert pullcord("resume", id, "--yes").stdout == "Done.\n"
    assert (project / "inside").exists() and not (folder / "outside").exists()


def instructions():
    return assistant("compatible:x", Equipment(workspace=True)).instructions


def test_guides_are_read_from_the_top_of_the_repository_down(folder, project, monkeypatch):
    (folder / "AGENTS.md").write_text("Outside.")
    (project / ".git").mkdir()
    (project / "AGENTS.md").write_bytes("\ufeffUse tabs.\r\nBe kind.".encode())
    (inner := project / "inner").mkdir()
    (inner / "AGENTS.md").write_text("Use spaces here.")
    monkeypatch.chdir(inner)
    text = instructions()
    assert 0 < text.index("\n\nUse tabs.\nBe kind.") < text.index("Use spaces here.")
    assert "Outside" not in text


@pytest.mark.parametrize("fault", ["leads out", "not UTF-8", "over 64 KiB"])
def test_a_guide_that_cannot_be_used_says_why(folder, project, caplog, fault):
    guide = project / "AGENTS.md"
    if fault == "leads out":
        (folder / "private").write_text("secret")
        guide.symlink_to(folder / "private")
    else:
        guide.write_bytes("secret".encode("utf-16") if fault == "not UTF-8" else b"secret" * 20000)
    assert "AGENTS.md" not in instructions() and fault in caplog.text


def test_only_chat_has_the_workspace_unasked_and_never_in_the_home_folder(project, monkeypatch):
    chat = Equipment(prefers_workspace=True)
    assert chat.has_workspace and not Equipment().has_workspace
    assert not Equipment(workspace=False, prefers_workspace=True).has_workspace
    monkeypatch.setenv("HOME", str(project))
    assert not chat.has_workspace and Equipment(sandbox=True).has_workspace


def test_a_chat_with_nowhere_to_keep_snapshots_still_runs_commands(model, project, monkeypatch):
    monkeypatch.setenv("PULLCORD_SNAPSHOTS", str(project / "notes.txt" / "snapshots"))
    model(Call("shell", {"command": "touch ran"}), "Done.")
    pullcord("chat", "--yes", input="go\n")
    assert (project / "ran").exists()


@pytest.mark.parametrize(
    "flags", ["--network", "--sandbox --no-workspace", "a:b --sandbox", "--continue -c x"]
)
def test_flags_that_would_not_hold_are_refused(here, flags):
    refused = here("chat", *flags.split())
    assert refused.returncode == 2 and flags.split()[-1].strip("x") in refused.stderr


@pytest.mark.parametrize(("text", "repeated"), [("plain", False), ("zero\u200bwidth", True)])
def test_a_diff_stands_for_a_text_only_if_it_hides_nothing(text, repeated):
    arguments = {"path": "a", "content": text}
    approval = Approval(id="t.1", name="w", arguments=arguments, principal="p", expires_at=0)
    lines = approval_lines(approval, f"--- /dev/null\n+++ b/a\n+{text}\n")
    assert any("content:" in paint(line, False) for line in lines) == repeated
