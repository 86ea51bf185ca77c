"""Pauses, questions, decisions and handoffs on the command line."""

import json
import signal

import pytest

from pullcord.cli.attend.answering import parse_answer
from pullcord.core.durations import NEVER
from pullcord.testing import Call, Hold
from tests.cli.support import pullcord, until, user_texts

pytestmark = pytest.mark.slow

COLOUR = Call("ask_user", {"question": "Which?", "choices": ["red", "blue"]})
NAME = Call("ask_user", {"question": "Your name?"})
FILE = """
model = "compatible:scripted"
[limits]
approval_timeout = "never"
[agents.desk]
tools = ["ask_user", "shell"]
handoffs = ["billing"]
[agents.billing]
tools = ["ask_user", "shell"]
handoffs = ["desk"]
"""


def touch(name):
    return Call("shell", {"command": f"touch {name}"})


@pytest.fixture(autouse=True)
def configured(folder):
    (folder / "pullcord.toml").write_text(FILE)


def test_with_no_terminal_a_question_is_declined_aloud(model):
    scripted = model(COLOUR, "Then red.")
    done = pullcord("run", "desk", "Go", "--yes")
    assert (done.returncode, done.stdout) == (0, "Then red.\n")
    assert "Which?" in done.stderr and "--wait-for-answer" in done.stderr
    assert "no terminal" in scripted.requests[1].results[0].text


def test_another_terminal_answers_and_bad_answers_change_nothing(model, start, here, folder):
    scripted = model(Call("transfer_to_billing"), COLOUR, NAME, touch("a"), touch("c"), "Done.")
    run = start(
        "run", "desk", "Go", "--wait-for-answer", "--wait-for-approval", "--json", "-c", "c"
    )
    id = run.err.expect(r"(?s)→ billing has the conversation.*`pullcord answer (\S+)`")[1]
    listed = here("ps").stdout
    assert all(each in listed for each in ("desk → billing", "- blue", "It does not expire."))
    [question] = json.loads(here("ps", "--json").stdout)["questions"]
    assert (question["id"], question["expires_at"]) == (id, NEVER)

    before = here("log", id).stdout
    for arguments, status, words in [
        (["answer", id, "green"], 2, "is not one of ['red', 'blue']"),
        (["answer", id, "red", "--principal", "bob"], 1, "no turn or call"),
        (["answer", f"{id}9", "red"], 1, "no turn or call"),
        (["approve", id], 1, "it is a question"),
    ]:
        refused = here(*arguments)
        assert refused.returncode == status and words in refused.stderr, refused.stderr
    assert here("log", id).stdout == before
    assert [here("answer", id, "red", "--request-id", "r").returncode for _ in "12"] == [0, 0]
    assert "local has answered it" in here("answer", id, "blue").stderr
    assert here("log", id).stdout.count("question_answered") == 1

    here("decline", run.err.expect(r"`pullcord answer (\S+)`")[1], "--reason", "Private.")
    id = run.err.expect(r"`pullcord approve (\S+)`")[1]
    for arguments in ("{", "[]", '{"command": 1}'):
        assert here("approve", id, "--arguments", arguments).returncode == 2
    here("approve", id, "--arguments", '{"command": "touch b"}', "--remember")
    assert run.wait() == 0 and json.loads(run.out.text)["agent"] == "billing"
    assert "changed the arguments" in run.err.text
    assert [name for name in "abc" if (folder / name).exists()] == ["b", "c"]
    assert scripted.requests[2].results[-1].text == "red"
    assert "Private." in scripted.requests[3].results[-1].text
    assert "again for: shell." in here("forget-approvals", "c").stdout


def test_a_pause_is_lifted_without_the_agent_and_with_it_after_a_crash(model, start, here):
    scripted = model([Hold(), touch("a")], [Hold(), touch("b")], "Done.")
    run = start("run", "desk", "Go", "--yes")
    scripted.holding_sync(0)
    id = until(lambda: json.loads(here("ps", "--json").stdout)["work"])[0]["id"]
    assert "neither paused nor orphaned" in here("resume", id).stderr
    pending = here("pause", id, "--timeout", "0")
    assert pending.returncode == 3 and "still running" in pending.stdout
    scripted.release(0)
    assert json.loads(here("pause", id, "--json").stdout)["status"] == "paused"
    run.err.expect(f"Paused. `pullcord resume {id}`")
    assert " paused " in here("ps").stdout and len(scripted.requests) == 1
    for _ in range(2):
        here("steer", id, "Left", "--request-id", "s")
    assert "Lifted the pause" in here("resume", id).stdout
    assert user_texts(scripted.holding_sync(1)) == ["Go", "Left"]

    here("pause", id, "--timeout", "0")
    scripted.release(1)
    run.err.expect("(?s)Going on.*Paused")
    run.process.kill()
    run.wait()
    resumed = pullcord("resume", id)
    assert (resumed.returncode, resumed.stdout) == (0, "Done.\n")
    assert "is completed" in here("pause", id).stderr


@pytest.mark.parametrize("how", ["Ctrl-C", "resumed elsewhere"])
def test_a_paused_run_is_stopped_or_follows_its_turn(model, start, here, how):
    scripted = model([Hold(), touch("a")], "Done.")
    run = start("run", "desk", "Go", "--yes")
    scripted.holding_sync(0)
    id = until(lambda: json.loads(here("ps", "--json").stdout)["work"])[0]["id"]
    here("pause", id, "--timeout", "0")
    scripted.release(0)
    run.err.expect("Paused")
    if how == "Ctrl-C":
        run.process.send_signal(signal.SIGINT)
        assert run.wait() == 130 and "Confirmed" in run.err.text
    else:
        assert pullcord("resume", "desk", id).stdout == "Done.\n"
        assert (run.wait(), run.out.text) == (0, "Done.\n")


def test_chat_asks_edits_remembers_forgets_and_pauses(model, start, folder):
    steps = [COLOUR, NAME, touch("a"), touch("c"), touch("d"), "One.", [Hold(), touch("e")], "Two."]
    scripted = model(*steps)
    chat = start("chat", "desk", terminal=True)
    for shown, keys in [
        ("> ", "go\r"),
        (r"(?s)2\. blue.*Your answer", "green\r"),
        (r"(?s)is not one of.*Your answer", "2\r"),
        (r"(?s)Your name\?.*Your answer", "\r"),
        (r"Run it\?", "e\r"),
        ("  command: touch a", "\x7fb\r"),
        (r"(?s)touch c.*Run it\?", "a\r"),
        (r"One\.\r\n", "/forget\r"),
        ("again for: shell", "more\r"),
    ]:
        chat.out.expect(shown)
        chat.type(keys)
    scripted.holding_sync(6)
    chat.type("/pause\r")
    chat.out.expect("Pausing after this step")
    scripted.release()
    chat.out.expect(r"Run it\?")
    chat.type("n\r")
    chat.out.expect("rejected")
    assert "Paused. `pullcord resume turn_" in chat.out.text and len(scripted.requests) == 7
    chat.type("/resume\r")
    chat.out.expect(r"Two\.\r\n")
    assert [name for name in "abcde" if (folder / name).exists()] == ["b", "c", "d"]
    assert scripted.requests[1].results[-1].text == "blue"
    assert "declined" in scripted.requests[2].results[-1].text
    assert "withdrawn" not in chat.out.text


@pytest.mark.parametrize(
    ("text", "schema", "value"),
    [
        ("12", {"type": "string"}, "12"),
        ('"12"', {"type": "string"}, '"12"'),
        ("12", {"type": "integer"}, 12),
        ("12", {"anyOf": [{"type": "string"}, {"type": "null"}]}, "12"),
        ("null", {"anyOf": [{"type": "string"}, {"type": "null"}]}, None),
        ('{"row": "A"}', {"type": "object", "required": ["seat"]}, {"row": "A"}),
        ("12A", {}, "12A"),
    ],
)
def test_a_typed_answer_is_read_as_its_question_needs(text, schema, value):
    assert parse_answer(text, schema) == value
