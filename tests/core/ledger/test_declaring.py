import json
import re
import subprocess
import sys

import pytest

from pullcord import Agent, Runtime, ToolContext, UsageError
from pullcord.core.codec import decode_event, encode_event
from pullcord.core.ledger.declarations import event_classes
from pullcord.events import Event, Surface, Surfaced, UnknownEvent, audit
from pullcord.testing import Call, ScriptedModel

IMPORT = "from pullcord.events import Event, Surfaced\n"
GOOD = "class Good(Event, tag='app.good', posture=Surfaced()): ...\n"
BAD = [
    "class NoPosture(Event, tag='app.a'): ...\n",
    "class NoTag(Event, posture=Surfaced()): ...\n",
    "class NotAPosture(Event, tag='app.b', posture='surfaced'): ...\n",
    "class Inherits(Good): ...\n",
]


@pytest.mark.parametrize("source", BAD)
def test_an_undeclared_event_fails_at_import(source):
    scope = {"__name__": __name__}
    exec(IMPORT + GOOD, scope)
    with pytest.raises(TypeError, match=r"posture|tag"):
        exec(source, scope)


@pytest.mark.apps
def test_an_undeclared_event_fails_under_mypy(tmp_path):
    (tmp_path / "app.py").write_text("".join([IMPORT, GOOD, *BAD]))
    command = [sys.executable, "-m", "mypy", str(tmp_path / "app.py")]
    report = subprocess.run(command, capture_output=True, text=True).stdout
    assert set(re.findall(r"app\.py:(\d+): error", report)) == {"3", "4", "5", "6"}, report


def test_an_application_cannot_take_one_of_our_tags():
    with pytest.raises(UsageError, match="Pullcord's own"):

        class Forged(Event, tag="turn_ended", posture=Surfaced()): ...


def test_an_unknown_tag_decodes_without_loss():
    body = '{"seq":7, "at":1.5,"big":123456789012345678901234567890,"x":[1.10,{"é":null}]}'
    event = decode_event("from.the.future", body)
    assert (type(event), event.seq, event.at) == (UnknownEvent, 7, 1.5)
    assert encode_event(event) == ("from.the.future", body)


async def test_an_application_defines_emits_shows_and_audits_its_own_event():
    class Deployed(Event, tag="app.deployed", posture=Surfaced(), surfaces={"board"}):
        version: str

    def deploy(ctx: ToolContext) -> None:
        ctx.emit(Deployed(version="1.2"))

    board, shown = Surface("board"), []
    board.on(Deployed)(lambda event, rows: rows.append(event.version))
    assert audit([Deployed], [board]) == []
    with ScriptedModel([Call("deploy"), "Done."]) as scripted:
        async with Runtime() as runtime:
            turn = await runtime.start(Agent(scripted.model, tools=[deploy]), "Go")
            async for event in turn.events():
                board.handle(event, shown)
    assert shown == ["1.2"]

    del event_classes()["app.deployed"]
    async with Runtime() as stranger:
        [kept] = [each for each in await stranger.log(turn.id) if isinstance(each, UnknownEvent)]
        exported = map(json.loads, await stranger.export(turn.conversation))
    assert kept.original_tag == "app.deployed"
    assert [line["version"] for line in exported if line["event"] == "app.deployed"] == ["1.2"]
