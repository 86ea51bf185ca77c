import pytest
from playwright.sync_api import expect

from pullcord.testing import Call, Hold

pytestmark = pytest.mark.browser


def test_questions_are_answered_and_a_handoff_is_shown(console, page):
    colour = Call("ask_user", {"question": "<b>Which?</b>", "choices": ["red", "blue"]})
    name = Call("ask_user", {"question": "Your name?"})
    console.say("Ask", [Call("pick_row"), Call("transfer_to_billing"), colour, name, name, "Bye."])
    card, box = page.locator("#transcript .question"), page.get_by_label("Your answer")
    expect(card).to_contain_text("does not expire")
    box.fill('"front"')
    box.press("Enter")
    expect(page.locator(".notice")).to_contain_text("not of type 'integer'")
    box.fill("9007199254740993")
    console.button("Answer").click()
    expect(card).to_contain_text("<b>Which?</b>")
    expect(page.locator(".note")).to_contain_text(["Handed off to billing."])
    console.button("blue").click()
    expect(card).to_contain_text("Your name?")
    console.button("Decline").click()
    expect(page.locator(".call .badge").nth(3)).to_have_text("failed")
    console.see_updates()  # One that was under way may still have the declined question.

    page.get_by_role("link", name="New conversation").click()
    page.locator("#questions input").fill("Ann")
    console.button("Answer").click()
    page.go_back()
    expect(console.replies).to_have_text(["Bye."])
    told = [each.text for each in console.server.model.requests[-1].messages if each.role == "tool"]
    assert (told[0], told[2], told[4]) == ("9007199254740993", "blue", "Ann")


def test_a_turn_is_paused_and_resumed_and_shows_the_arguments_that_ran(console, page, server):
    transfer = Call("transfer", {"account": 1, "memo": "rent"})
    console.say("Hold on", [["Looking", Hold(), transfer], "Sent."])
    expect(console.replies).to_have_text(["Looking"])
    console.button("Pause").click()
    expect(console.button("Resume")).to_be_visible()
    server.model.release()
    expect(console.status).to_have_text("paused")
    expect(page.locator(".approval")).to_contain_text("does not expire")
    [approval] = server.ask("v1/approvals")["data"]
    changed = {"arguments": {"account": 2, "memo": "rent"}}
    server.ask(f"v1/approvals/{approval['id']}/approve", changed)
    expect(page.locator(".call .gist")).to_contain_text('"account":2')
    expect(page.locator(".call .badge")).to_have_text("paused")
    console.button("Resume").click()
    expect(console.replies).to_have_text(["Looking", "Sent."])


def test_arguments_are_changed_and_a_tool_is_allowed_until_that_is_taken_back(console, page):
    pay = Call("transfer", {"account": 1, "memo": "rent\u202e"})
    console.say("Pay often", [pay, pay, pay, "Paid.", pay])
    console.button("Change arguments").click()
    box = page.get_by_label("Arguments, as JSON")
    assert "rent\\u202e" in box.input_value()
    box.fill('{"account": "two", "memo": ""}')
    console.button("Approve these").click()
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("account")
    box.fill('{"account": 9007199254740993, "memo": ""}')
    console.button("Approve these").click()
    expect(page.locator(".output")).to_contain_text(["Sent to 9007199254740993."])
    console.button("Always allow").click()
    console.button("Approve and allow").click()
    expect(console.replies).to_have_text(["Paid."])
    expect(console.status).to_have_text("completed")
    console.button("Ask again").click()
    expect(page.locator(".notice.good")).to_be_visible()
    console.say("Once more")
    expect(console.button("Approve")).to_be_visible()
    page.goto(f"{console.server.url}#view=actions")
    rows = page.locator(".records tbody tr")
    expect(rows).to_contain_text(["transfer, always", "transfer, with changed arguments"])
