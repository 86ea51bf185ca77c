"""A click or a key does what the person meant, or nothing."""

import pytest
from playwright.sync_api import expect

from pullcord.testing import Call, Hold

pytestmark = pytest.mark.browser

# Clicks in the task after the drawing, since a person's click comes within a fraction of a second.
_HIT_WHEN_GONE = """button => {
    const { x, y, width, height } = button.getBoundingClientRect();
    const [left, top] = [x + width / 2, y + height / 2];
    const covers = (other, box = other.getBoundingClientRect()) =>
        box.left < left && left < box.right && box.top < top && top < box.bottom;
    window.hit = new Promise((resolve) => {
        new MutationObserver((_, observer) => {
            if (button.isConnected) return;
            observer.disconnect();
            document.elementFromPoint(left, top).click();
            resolve([...document.querySelectorAll("button")].some((other) => covers(other)));
        }).observe(document.body, { childList: true, subtree: true });
    });
}"""


def test_an_approval_that_slides_under_the_pointer_is_not_approved(console, page, server):
    pay = Call("transfer", {"account": 1, "memo": "rent"})
    first, second = (server.begin("Pay one", [pay, "Paid."]) for _ in range(2))
    expect(console.button("Approve")).to_have_count(2)
    console.button("Approve").first.evaluate(_HIT_WHEN_GONE)
    server.ask(f"v1/approvals/{first}.1/reject", {})
    assert page.evaluate("hit"), "The second card did not take the first one's place."
    console.see_updates()
    assert [each["id"] for each in server.ask("v1/approvals")["data"]] == [f"{second}.1"]
    console.button("Approve").click()
    expect(page.locator(".approval")).to_have_count(0)


def test_nor_is_a_turn_stopped_that_slides_under_it(console, page, server):
    first, second = (server.begin("Run on", [Hold()]) for _ in range(2))
    expect(console.button("Stop turn: model openai:gpt-4o")).to_have_count(2)
    console.button("Stop: turn ops").first.evaluate(_HIT_WHEN_GONE)
    server.ask(f"v1/cancel/{first}", {})
    assert page.evaluate("hit")
    console.see_updates()
    assert server.ask(f"v1/turns/{second}")["status"] == "running"


def test_escape_leaves_a_box_and_stops_nothing(console, page):
    console.say("Pay two", [Call("transfer", {"account": 1, "memo": "rent"})])
    expect(console.approval).to_be_visible()
    for label in ("Reason for rejecting", "Search conversations", "Period"):
        page.get_by_label(label).press("Escape")
        expect(page.get_by_label(label)).not_to_be_focused()
    console.see_updates()
    expect(console.status).to_have_text("waiting")


def test_running_tells_two_calls_of_one_tool_apart(console, page, tmp_path):
    console.say(
        "Twice", [[Call("export", {"until": str(tmp_path / name)}) for name in "ab"], "Both."]
    )
    rows = page.locator("#running [data-kind=tool]")
    expect(rows).to_contain_text([str(tmp_path / "a"), str(tmp_path / "b")])
    expect(rows).to_contain_text(["call 1", "call 2"])
    expect(page.locator("#running [data-kind=turn]")).to_contain_text("Twice")
    for name in "ab":
        (tmp_path / name).touch()
    expect(console.status).to_have_text("completed")  # Or later tests could count late endings.
