"""The React example, as its command starts it, in Chromium."""

import re
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from playwright.sync_api import expect

from tests.server.console.browser import chromium
from tests.server.support import WAIT_S, environment

pytestmark = pytest.mark.front_ends
SERVER = Path(__file__).parents[3] / "examples/react-chat/server.py"


def eventually(find):
    give_up_at = time.monotonic() + WAIT_S
    while not (found := find()):
        assert time.monotonic() < give_up_at
        time.sleep(0.02)
    return found


@pytest.fixture
def example(tmp_path):
    log, env = tmp_path / "log", environment(tmp_path) | {"PORT": "0"}
    with log.open("w") as errors:
        child = subprocess.Popen([sys.executable, SERVER], cwd=tmp_path, env=env, stderr=errors)
    try:
        url = eventually(lambda: re.search(r"running on (\S+)", log.read_text()))[1]
        yield url, psutil.Process(child.pid)
    finally:
        child.kill()
        child.wait()


def test_stop_reload_approve_and_undo(example, tmp_path):
    url, server = example
    expect.set_options(timeout=WAIT_S * 1000)

    def reports():
        return [p for p in server.children(recursive=True) if "sleep(60)" in str(p.cmdline())]

    with chromium() as browser:
        page, errors = browser.new_page(), []
        page.on("pageerror", lambda error: errors.append(error.stack))

        def press(name):
            page.get_by_role("button", name=name).last.click()

        def send(text):
            page.get_by_label("Message").fill(text)
            press("Send")

        page.goto(url)
        send("Build <b>the report</b>")
        running = eventually(reports)
        page.reload()
        expect(page.get_by_label("Call")).to_contain_text("Running")
        expect(page.get_by_text("Build <b>the report</b>")).to_be_visible()
        assert all(process.is_running() for process in running)
        press("Stop")
        expect(page.get_by_label("Receipt")).to_contain_text("Everything was seen to end")
        assert not any(process.is_running() for process in running)

        def once_the_stream_has_ended(stop):
            held[0].fulfill(response=held[0].fetch())
            stop.continue_()

        held = []
        page.route("**/chat", lambda route: held.append(route))
        page.route("**/cancel", once_the_stream_has_ended)
        send("Order a lamp")
        press("Stop")
        expect(page.get_by_label("Receipt")).to_have_count(2)
        page.unroute_all()

        send("Order a lamp")
        expect(page.get_by_role("button", name="Approve")).to_be_visible()
        page.reload()
        assert not (tmp_path / "orders").exists()
        press("Approve")
        expect(page.get_by_role("button", name="Undo")).to_have_count(3)
        assert [order.read_text() for order in (tmp_path / "orders").iterdir()] == ["lamp"]
        press("Undo")
        expect(page.get_by_label("Undo")).to_contain_text("order: undone")
        assert list((tmp_path / "orders").iterdir()) == []
        expect(page.get_by_role("alert")).to_have_count(0)
        assert errors == []
