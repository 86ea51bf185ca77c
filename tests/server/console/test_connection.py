import pytest
from playwright.sync_api import expect

from pullcord.testing import Call, Hold
from tests.server.console.support import Console, Server, until

pytestmark = pytest.mark.browser

_HIDE = """hidden => {
    Object.defineProperty(document, "hidden", { value: hidden, configurable: true });
    document.dispatchEvent(new Event("visibilitychange"));
}"""


def test_a_stream_picks_up_in_the_middle_of_a_reply(console, page):
    console.say("Count", [["One, två 🧵, ", Hold(), "three."]])
    expect(console.replies).to_have_text(["One, två 🧵, "])
    page.evaluate(_HIDE, True)  # A hidden tab gives its connection up.
    with page.expect_response("**/events?*"):
        page.evaluate(_HIDE, False)
    console.see_updates()
    assert console.replies.all_text_contents() == ["One, två 🧵,"]
    console.server.model.release()
    expect(console.status).to_have_text("completed")
    expect(console.replies).to_have_text(["One, två 🧵, three."])


def test_a_turn_that_is_shown_as_ended_takes_no_steering_though_its_stream_lags(console, page):
    page.route("**/events?*", lambda route: None)
    console.say("Lag", ["Done."])
    expect(console.status).to_have_text("completed")
    assert console.button("Steer").count() == 0
    assert console.replies.all_text_contents() == ["Done."]


def test_it_says_that_it_is_stale_and_outlives_a_restart(console, page, server, tmp_path):
    console.say("Abandon", [Call("export", {"until": str(tmp_path / "go")})])
    until((tmp_path / "go.entered").exists)
    console.button("Stop").click()
    expect(console.receipt).to_contain_text("outlasted the stop")
    page.get_by_role("link", name="New conversation").click()
    script = [["First.", Call("echo", {"text": "kept"})], ["Second, ", Hold()]]
    console.say("Survive", script)
    expect(console.replies).to_have_text(["First.", "Second, "])
    server.kill()
    try:
        expect(page.locator("#stale")).to_contain_text("Stale: this is how things stood at")
        expect(page.locator("#link")).to_have_text("Reconnecting")
        expect(console.replies).to_have_text(["First.", "Second, "])
        console.say("Not lost")
        expect(page.locator(".notices")).to_contain_text("may not have been sent")
        expect(console.message).to_have_value("Not lost")
        script[1] = ["Second, and whole.", Hold()]
    finally:
        server.start()
    expect(console.replies).to_have_text(["First.", "Second, and whole."])
    expect(page.locator("#stale")).to_have_count(0)
    expect(page.locator(".turn")).to_contain_text("resumed from the journal")
    expect(page.locator(".output")).to_have_text(["kept"])

    page.go_back()
    expect(console.receipt.locator(".badge")).to_have_text("unknown")
    expect(page.locator("#abandoned")).to_contain_text("Not seen to end")
    expect(page.locator("body")).not_to_contain_text("ended late", ignore_case=True)


def test_every_turn_that_was_added_while_it_was_offline_appears(console, page, server):
    prompts = [f"Offline {number}" for number in range(15)]
    console.say(prompts[0], ["Yes."] * 15)
    expect(console.status).to_have_text("completed")
    name = server.ask("v1/turns")["data"][0]["conversation"]
    page.context.set_offline(True)
    for prompt in prompts[1:]:
        server.begin(prompt, conversation=name, background=False)
    page.context.set_offline(False)
    expect(page.locator(".said")).to_have_text(prompts)


def test_a_stop_that_cannot_be_sent_says_so_and_is_sent_again_after_a_reload(console, page):
    console.say("Keep going", [["On and on", Hold()]])
    expect(console.replies).to_have_count(1)
    page.route("**/v1/cancel/*", lambda route: route.abort())
    console.button("Stop").click()
    expect(page.locator(".banner.bad")).to_contain_text("may still be running")
    expect(console.status).to_have_text("running")
    expect(console.receipt).to_have_count(0)
    page.reload()
    expect(page.locator(".banner.bad")).to_contain_text("may still be running")
    page.unroute("**/v1/cancel/*")
    expect(console.receipt).to_contain_text("Stop confirmed")
    expect(page.locator(".banner")).to_have_count(0)


def test_keys_under_a_path_prefix(page, tmp_path):
    requests = []
    page.goto("about:blank")
    page.on("request", lambda request: requests.append(request))
    with Server(tmp_path, prefix="/tools/agents") as server:
        (_, alice), (bob_id, bob) = server.make_key("alice"), server.make_key("bob")
        _, carol = server.make_key("carol")
        _, operator = server.make_key("root", operator=True)
        console = Console(page, server)
        page.goto(server.url.rstrip("/"))
        expect(page.get_by_role("dialog")).to_contain_text("needs an API key")
        console.sign_in("pullcord_mistyped")
        expect(page.get_by_role("dialog")).to_contain_text("That key was refused")
        console.sign_in(alice)
        expect(page.locator(".welcome")).to_be_visible()
        console.say("Alice's secret", [["Working", Hold()]])
        expect(console.replies).to_have_text(["Working"])
        console.message.fill("A secret draft")
        page.reload()
        expect(console.replies).to_have_text(["Working"])
        link = page.url

        console.button("API key: signed in as alice").click()
        console.sign_in(bob)
        expect(page.locator(".history")).to_contain_text("No turns yet")
        expect(page.locator("body")).not_to_contain_text("secret")
        expect(page.locator(".welcome")).to_be_visible()
        expect(console.message).to_have_value("")
        expect(page.locator("#steward")).to_contain_text("An operator's key shows more")
        server.revoke_key(bob_id)
        expect(page.get_by_role("dialog")).to_contain_text("That key was refused")

        console.sign_in(carol)
        expect(page.locator(".welcome")).to_be_visible()
        page.goto(link)
        expect(page.locator("#transcript")).to_contain_text("This needs an operator's key")
        console.button("Enter a key").click()
        console.sign_in(operator)
        expect(console.replies).to_have_text(["Working"])
        expect(console.message).to_have_value("")
        console.button("Stop").click()
        expect(console.receipt).to_contain_text("Requested by operator:root")
        expect(console.button("Send")).to_be_disabled()
        console.button("API key: signed in as root").click()
        console.sign_in(alice)
        expect(console.message).to_have_value("A secret draft")

    assert all(request.url.startswith(server.url[:-1]) for request in requests)
    assert not any("pullcord_" in request.url for request in requests)
    streams = [request for request in requests if "/events?" in request.url]
    assert streams[0].headers["authorization"] == f"Bearer {alice}"
    assert "pullcord_" not in page.evaluate("location + JSON.stringify(localStorage)")
