import re

import psutil
import pytest
from playwright.sync_api import expect

from pullcord.testing import Call, Hold
from tests.server.console.support import until

pytestmark = pytest.mark.browser

LONG_COMMAND = Call("shell", {"command": "echo begun; sleep 600 | cat"})
CONFIRMED = re.compile(r"\bconfirmed\b")


def test_approve_then_stop_ends_the_process_and_shows_the_receipt(console, page):
    console.say("Run it", [LONG_COMMAND])
    expect(page.locator(".approval pre")).to_have_text(LONG_COMMAND.arguments["command"])
    expect(console.processes).to_have_count(0)
    console.button("Approve").click()
    process = psutil.Process(console.pid_of("sleep"))
    expect(page.locator(".output")).to_have_text("begun")
    expect(page.locator("#slots [data-tool=shell]")).to_contain_text("1 of 4 in use")
    assert process.is_running()

    console.button("Stop").click()
    expect(console.receipt).to_contain_text("Stop confirmed")
    assert not process.is_running()
    expect(console.receipt).to_have_class(CONFIRMED)
    expect(console.receipt).to_contain_text(f"sleeppid {process.pid}ended")
    expect(console.status).to_have_text("cancelled")
    expect(page.locator("#running")).to_contain_text("Nothing is running")
    expect(page.locator(".output")).to_contain_text("begun")
    expect(page.locator(".timeline .request")).to_be_visible()
    ended = page.locator("[data-span$='.1'] .verdict")
    expect(ended).to_have_text(re.compile(r"cancelled .+ after the stop"))

    shown = page.locator(".turn").inner_text()
    page.reload()
    expect(page.locator(".turn")).to_have_text(shown, use_inner_text=True)


def test_without_a_stop_the_turn_completes_and_has_no_receipt(console, page):
    console.say("Run a short one", [Call("shell", {"command": "echo fine"}), "It ran."])
    console.button("Approve").click()
    expect(console.status).to_have_text("completed")
    expect(console.replies).to_have_text(["It ran."])
    expect(page.locator(".output")).to_contain_text("fine")
    expect(console.receipt).to_have_count(0)


def test_a_process_stops_through_its_call_and_the_turn_goes_on(console, page):
    console.server.scripts["Dig in"] = [LONG_COMMAND, "I was stopped."]
    console.say("Delegate", [Call("helper", {"prompt": "Dig in"}), "So be it."])
    process = psutil.Process(console.pid_of("sleep"))
    expect(page.locator("#running li li li li [data-kind=process]").first).to_be_visible()
    expect(page.locator("#running")).to_contain_text("A process stops through the call that owns")
    console.processes.filter(has_text="sleep").get_by_role("button").click()
    expect(page.locator(".notice.good")).to_contain_text("everything was seen to end")
    assert not process.is_running()
    expect(console.status).to_have_text("completed")

    page.get_by_role("link", name="Open the sub-agent's turn").click()
    expect(console.receipt).to_contain_text("Stop of this call confirmed")
    expect(console.replies).to_have_text(["I was stopped."])


def test_abandoned_work_is_unconfirmed_until_it_really_ends(console, page, tmp_path):
    console.say("Export", [Call("export", {"until": str(tmp_path / "go")})])
    until((tmp_path / "go.entered").exists)
    console.button("Stop").click()
    expect(page.locator("#abandoned .node")).to_contain_text("export")
    expect(console.status).to_have_text("cancelled")
    expect(console.receipt).to_contain_text("outlasted the stop")
    expect(console.receipt.locator("h3")).to_have_text("Stop not confirmed")
    expect(console.receipt).not_to_have_class(CONFIRMED)
    expect(page.locator("#slots")).to_contain_text("1 held by abandoned work")
    expect(page.locator(".history [aria-current]")).to_contain_text("work still runs")
    verdict = page.locator("[data-span$='.1'] .verdict")
    expect(verdict).to_contain_text("still running")
    console.button("Stop again: tool export").click()
    expect(page.locator(".notice")).to_contain_text("The work still runs")
    expect(page.locator(".notice")).not_to_contain_text("already ended")

    (tmp_path / "go").touch()
    expect(console.receipt.last).to_have_class(CONFIRMED)
    expect(console.receipt.last).to_contain_text("ended late")
    expect(verdict).to_have_text(re.compile(r"completed late, .+ after the stop"))
    expect(page.locator(".output")).to_contain_text("Exported 1,204 rows.")
    expect(page.locator("#abandoned .node")).to_have_count(0)
    expect(page.locator(".notice")).to_have_count(0)
    expect(page.locator("#abandoned .facts").first).to_have_text("export1 completed")


def test_a_leftover_is_not_abandoned_and_has_a_stop_of_its_own(console, page):
    console.say("Crawl", [Call("crawl"), Hold()])
    thread = page.locator("#running [data-kind=thread]")
    expect(thread).to_contain_text("crawler")
    expect(thread).not_to_contain_text("pid")
    console.button("Stop").click()
    expect(console.status).to_have_text("cancelled")
    receipt = console.receipt.last
    expect(receipt.locator("h3")).to_have_text("Stop not confirmed")
    expect(receipt).to_contain_text(".1-left: A call left this running")
    expect(page.locator("#abandoned .node")).to_have_count(0)
    expect(page.locator("[data-call$='-left'] .badge")).to_have_text("running")

    page.locator("#running [data-kind=leftover]").get_by_role("button").click()
    expect(thread).to_have_count(0)
    expect(receipt).to_have_class(CONFIRMED)
    expect(page.locator("[data-call$='-left'] .badge")).to_have_text("cancelled")


def test_stuck_work_says_where_it_is_stuck(console, page, tmp_path):
    console.say("Solve", [Call("solve", {"until": str(tmp_path / "go")})])
    until((tmp_path / "go.entered").exists)
    console.button("Stop").click()
    for place in (console.receipt, page.locator("#abandoned"), page.locator(".call")):
        expect(place).to_contain_text(re.compile(r"Stuck at .*served\.py:\d+ in solve"))
    (tmp_path / "go").touch()
    expect(page.locator(".stuck")).to_have_count(0)


def test_a_stop_that_overtakes_its_turn_still_stops_it(console, page):
    held, asked = [], len(console.server.model.requests)
    page.route("**/v1/turns", lambda route: held.append(route))
    console.say("Too quick", [Hold()])
    with page.expect_response("**/v1/cancel/*"):
        console.button("Stop").click()
    held[0].continue_()
    expect(console.receipt).to_contain_text("Stop confirmed")
    assert len(console.server.model.requests) == asked


def test_the_keyboard_alone_approves_and_stops(console, page):
    console.server.scripts["By keys"] = [LONG_COMMAND]
    page.keyboard.type("By keys\n")
    expect(console.approval).to_be_visible()
    console.tab_to(console.button("Approve"), "Shift+Tab")
    console.see_updates()
    expect(console.button("Approve")).to_be_focused()
    page.keyboard.press("Enter")
    process = psutil.Process(console.pid_of("sleep"))
    expect(page.locator("#transcript")).to_be_focused()

    stop_call = console.button("Stop: tool shell")
    console.tab_to(stop_call)
    console.see_updates()
    expect(stop_call).to_be_focused()
    console.tab_to(page.get_by_role("button", name="API key"), "Shift+Tab")
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_be_visible()
    page.keyboard.press("Escape")  # This one only closes the dialog.
    page.keyboard.type("/half a thought")
    console.see_updates()
    assert process.is_running()

    page.keyboard.press("Escape")
    expect(console.receipt).to_contain_text("Stop confirmed")
    assert not process.is_running()
    expect(console.message).to_be_focused()
    expect(console.message).to_have_value("half a thought")
