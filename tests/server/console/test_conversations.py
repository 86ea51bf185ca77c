"""Finding, keeping and changing conversations."""

import datetime
import json

import pytest
from playwright.sync_api import expect

from pullcord import Agent
from pullcord.testing import Call, HttpError, ScriptedModel, Tokens
from tests.server.pages.support import PNG

pytestmark = pytest.mark.browser


def prompts_of(request):
    return [message.text for message in request.messages if message.role == "user"]


def test_every_conversation_and_turn_can_be_reached(console, page, server):
    async def fill(runtime):
        with ScriptedModel(lambda request: "Noted.") as scripted:
            # Cost is split by agent only if there are several.
            await Agent(scripted.model, name="porter").run("Open up", runtime=runtime)
            agent = Agent(scripted.model, name="clerk")
            for number in range(220):
                await agent.run(f"Ledger {number}.", runtime=runtime, conversation=f"l{number}")
            for number in range(55):
                await agent.run(f"More {number}", runtime=runtime, conversation="l3")

    server.beside(fill)
    titles = page.locator(".history .subject")
    expect(titles.first).to_have_text("Ledger 3.")
    expect(titles).to_have_count(30)
    reached = titles.all_text_contents()
    while "Ledger 0." not in reached:
        console.button("Older").click()
        expect(titles.first).not_to_have_text(reached[-30])
        reached += titles.all_text_contents()
    assert reached[1:220] == [f"Ledger {number}." for number in range(219, -1, -1) if number != 3]
    page.get_by_label("Search conversations").fill("more 54")
    expect(titles).to_have_text(["Ledger 3."])

    page.get_by_role("link", name="Records").click()
    rows, main = page.locator(".records tbody tr"), page.get_by_role("main")
    main.get_by_label("Agent").fill("clerk")
    main.get_by_label("Status").select_option("completed")
    main.get_by_label("To", exact=True).fill("2001-01-01")
    console.button("Find").click()
    expect(main).to_contain_text("Nothing fits")
    main.get_by_label("To", exact=True).fill(str(datetime.date.today()))
    main.get_by_label("User").fill("local")
    console.button("Find").click()
    expect(rows.first).to_contain_text("More 54")
    main.get_by_role("button", name="Older").click()
    main.get_by_role("link", name="More 0", exact=True).click()
    expect(page.locator(".said")).to_have_text(["More 0"])
    page.get_by_role("link", name="Open its conversation").click()
    expect(page.locator(".said").last).to_have_text("More 54")
    for shown in range(10, 56, 10):
        expect(page.locator(".said")).to_have_count(shown)
        console.button("Show earlier turns").click()
    expect(page.locator(".said")).to_have_text(["Ledger 3.", *(f"More {n}" for n in range(55))])

    expect(page.locator("#cost dt:text-is('clerk')")).to_be_visible()
    page.get_by_label("Period").select_option("Between dates")
    page.get_by_label("Last day").fill("2001-01-01")
    expect(page.locator("#cost")).to_contain_text("No model request has ended in this period")


def test_a_conversation_is_renamed_exported_and_deleted(console, page, server):
    console.say("Keep this", ["Kept."])
    expect(console.status).to_have_text("completed")
    console.button("Rename").click()
    page.get_by_label("Title").fill("<b>Minutes</b>")
    page.keyboard.press("Enter")
    expect(page.locator(".history [aria-current] .subject")).to_have_text("<b>Minutes</b>")
    with page.expect_download() as download:
        console.button("Export").click()
    events = [json.loads(line) for line in download.value.path().read_text().splitlines()]
    assert (events[0]["event"], events[-1]["event"]) == ("turn_created", "turn_ended")
    fork = server.beside(
        lambda runtime: runtime.fork(events[0]["conversation"], after=events[0]["turn"])
    )
    console.button("Delete").click()
    console.button("Delete for good").click()
    expect(page.locator(".welcome")).to_be_visible()
    expect(page.locator(".notice")).to_contain_text(f"'{fork}' began with a copy")
    expect(page.locator(".history")).not_to_contain_text("Minutes")
    assert server.ask(f"v1/turns?conversation={events[0]['conversation']}")["data"] == []


def test_a_message_to_a_deleted_conversation_is_handed_back(console, page, server):
    console.say("Soon gone", ["Yes."])
    expect(console.status).to_have_text("completed")
    expect(page.locator(".timeline summary")).to_contain_text("1 request")
    name, asked = server.ask("v1/turns")["data"][0]["conversation"], len(server.model.requests)
    # The page must have yet to notice. Once a listing has failed, no earlier update is under way.
    with page.expect_event("requestfailed", lambda request: f"conversation={name}" in request.url):
        page.route("**/v1/turns?*", lambda route: route.abort())
    server.beside(lambda runtime: runtime.delete(name))
    console.say("And then?")
    expect(page.locator(".notice")).to_contain_text("Not sent")
    page.unroute("**/v1/turns?*")
    expect(page.locator("#gone")).to_contain_text("This conversation is gone")
    expect(page.locator(".turn")).to_have_count(0)
    expect(console.message).to_have_value("And then?")
    assert len(server.model.requests) == asked


def test_a_draft_stays_with_its_conversation(console, page):
    console.say("Drafting", ["Yes."])
    expect(console.status).to_have_text("completed")
    console.message.fill("Half a reply")
    page.get_by_role("link", name="New conversation").click()
    expect(console.message).to_have_value("")
    console.message.fill("Something new")
    page.reload()
    expect(console.message).to_have_value("Something new")
    page.go_back()
    expect(console.message).to_have_value("Half a reply")


def test_a_failed_message_is_tried_again_and_an_earlier_one_is_edited(console, page, server):
    script = ["One.", HttpError(400, "Not now")]
    console.say("First", script)
    expect(console.status).to_have_text("completed")
    console.say("Second")
    expect(console.status).to_have_text("failed")
    script[1] = "Two."
    console.button("Try again").last.click()
    expect(console.replies).to_have_text(["One.", "Two."])
    assert prompts_of(server.model.requests[-1]) == ["First", "Second"]

    server.scripts["Primo"] = ["Uno."]
    console.button("Edit").first.click()
    expect(page.get_by_role("dialog")).to_contain_text("and the 1 turn after it")
    page.get_by_label("New text").fill("Primo")
    console.button("Send instead").click()
    expect(page.locator("article .reply")).to_have_text(["Uno."])
    expect(page.locator(".rewound")).to_have_count(3)
    assert prompts_of(server.model.requests[-1]) == ["Primo"]


def test_an_edit_keeps_the_messages_attachments(console, page, server):
    server.scripts |= {"What is this?": ["A dot."], "And now?": ["Still a dot."]}
    image = {"type": "image_url", "image_url": f"data:image/png;base64,{PNG}"}
    id = server.begin([{"type": "text", "text": "What is this?"}, image])
    page.goto(f"{server.url}#turn={id}")
    console.button("Edit").click()
    expect(page.get_by_role("dialog")).to_contain_text("keeps its 1 attachment")
    expect(page.get_by_label("New text")).to_have_value("What is this?")
    page.get_by_label("New text").fill("And now?")
    console.button("Send instead").click()
    expect(page.locator("article .reply")).to_have_text(["Still a dot."])
    assert PNG in str(server.model.requests[-1].json)


def test_changed_files_have_a_diff_and_are_undone(console, page, server):
    notes = server.folder / "project" / "notes.txt"
    write = Call("write_file", {"path": notes.name, "content": "<b>new</b>\n"})
    page.get_by_label("Agent").select_option("coder")
    console.say("Take notes", [write, "Written."])
    page.get_by_text("What it would change").click()
    expect(page.locator(".approval .diff .good")).to_have_text("+<b>new</b>")
    console.button("Approve").click()
    expect(console.status).to_have_text("completed")
    page.get_by_text("Changed files").click()
    expect(page.locator(".changes li")).to_have_text(["notes.txtcreated"])
    expect(page.locator(".diff .good")).to_have_text("+<b>new</b>")
    assert notes.exists()
    console.button("Undo").click()
    console.button("Undo its effects").click()
    expect(page.get_by_role("region", name="Undo report")).to_contain_text("notes.txtundone")
    assert not notes.exists()


def test_an_undo_that_leaves_an_effect_does_not_look_complete(console, page):
    console.say("Say it", [Call("echo", {"text": "\x1b[1;31mred\x1b[0m\x1b]0;t\x07."}), "Said."])
    expect(page.locator(".output")).to_have_text("red.")
    console.button("Undo").click()
    console.button("Undo its effects").click()
    report = page.get_by_role("region", name="Undo report")
    expect(report).to_contain_text("Not wholly undone")
    expect(report.locator(".badge")).to_have_text("irreversible")


def test_a_retry_gives_the_providers_reason_and_does_not_hide_the_cost(console, page, server):
    answers = iter([HttpError(429, "Slow down, please", headers={"retry-after-ms": "1"})])

    class Script:
        def __getitem__(self, step):
            return next(answers, ["Yes.", Tokens(1000, 100)])

    console.say("Throttled", Script())
    expect(page.locator(".note.warn")).to_contain_text("Slow down, please")
    expect(page.locator(".timeline summary")).to_contain_text("2 requests · $0.0035")
    expect(page.locator(".byline time")).to_contain_text(str(datetime.date.today().year))
