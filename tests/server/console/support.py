"""A server process, the model behind it, and a person at its console."""

import asyncio
import contextlib
import json
import os
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from playwright.sync_api import expect

from pullcord import Runtime
from pullcord.messages import AssistantMessage, UserMessage
from pullcord.runtime.hosting import hosting, keys
from pullcord.testing import ScriptedModel

ROOT = Path(__file__).parents[3]
WAIT_S = 30


def until(condition):
    deadline = time.monotonic() + WAIT_S
    while not (found := condition()):
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.02)
    return found


class Server:
    """`scripts` has the model's steps for each opening prompt."""

    def __init__(self, folder, prefix="", journal=None):
        self.folder, self.prefix, self.scripts = folder, prefix, {}
        self.model = ScriptedModel(self._step, provider="openai")
        self.env = {**os.environ, "PULLCORD_JOURNAL": journal or str(folder / "journal.db")}
        self.env["PULLCORD_SNAPSHOTS"] = str(folder / "snapshots")
        # Bound but not listening, it keeps the port ours between restarts.
        self._port = socket.socket()
        self._port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        self._port.bind(("127.0.0.1", 0))
        self.port = self._port.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}{prefix}/"

    def __enter__(self):
        self.model.__enter__()
        self.start()
        return self

    def __exit__(self, *exception):
        self.kill()
        self.model.__exit__()
        self._port.close()

    def start(self):
        arguments = [str(self.port), self.model.base_url, self.prefix, str(self.folder)]
        command = [sys.executable, "-m", "tests.server.console.served", *arguments]
        self.process = subprocess.Popen(command, cwd=ROOT, env=self.env)
        until(self._is_up)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def ask(self, path, body=None, key=None):
        headers = {"content-type": "application/json", "authorization": f"Bearer {key}"}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, headers)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(request, timeout=WAIT_S) as response:
            return json.load(response)

    def wake_steward(self):
        """Its model is placed on first use, and that use is refused while it starts."""
        with contextlib.suppress(urllib.error.HTTPError):
            self.ask("v1/turns", {"agent": "steward", "prompt": "Hello"})

    def make_key(self, principal, *, operator=False):
        row, key = self._write(lambda store: keys.create(store, principal, operator=operator))
        return row.id, key

    def revoke_key(self, id):
        self._write(lambda store: keys.revoke(store, id))

    def begin(self, prompt, script=None, **options):
        """Start a background turn, as another client would, and return its id."""
        if script is not None:
            self.scripts[prompt] = script
        body = {"agent": "ops", "prompt": prompt, "background": True, **options}
        return self.ask("v1/turns", body)["id"]

    def beside(self, act):
        """Await `act(runtime)` on a runtime of this process that shares the journal."""

        async def run():
            async with Runtime(self.env["PULLCORD_JOURNAL"]) as runtime:
                return await act(runtime)

        with ThreadPoolExecutor() as elsewhere:  # Playwright has this thread's event loop.
            return elsewhere.submit(asyncio.run, run()).result()

    def _write(self, change):
        async def write(runtime):
            return await (await hosting.journal_of(runtime)).write(change)

        return self.beside(write)

    def _is_up(self):
        assert self.process.poll() is None, "The server exited."
        try:
            return self.ask("health")
        except OSError:
            return False

    def _step(self, request):
        opening = next(each for each in request.messages if isinstance(each, UserMessage))
        script = self.scripts[opening.text]
        return script[sum(isinstance(each, AssistantMessage) for each in request.messages)]


class Console:
    def __init__(self, page, server):
        self.page, self.server = page, server
        self.message = page.get_by_role("textbox", name="Message", exact=True)
        self.status = page.locator(".turn-status").last
        self.receipt = page.get_by_role("region", name="Stop receipt")
        self.replies = page.locator(".reply .text")
        # Until the turn's stream has the call, its card is another element, in the side panel.
        self.approval = page.locator("#transcript .approval")
        self.processes = page.locator("#running [data-kind=process]")

    def open(self, url=None):
        self.page.goto(url or self.server.url)
        expect(self.page.locator("#link")).to_have_text("Live")
        return self

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def say(self, text, script=None):
        if script is not None:
            self.server.scripts[text] = script
        self.message.fill(text)
        self.message.press("Enter")

    def sign_in(self, key):
        self.page.locator("#key").fill(key)
        self.page.keyboard.press("Enter")

    def pid_of(self, name):
        row = self.processes.filter(has_text=name).first
        return int(row.get_attribute("data-work"))

    def tab_to(self, target, key="Tab"):
        expect(target).to_be_visible()
        for _ in range(40):
            if target.evaluate("element => element === document.activeElement"):
                return
            self.page.keyboard.press(key)
        raise AssertionError(f"The keyboard does not reach {target}.")

    def see_updates(self):
        """Return once the page has been redrawn from newer answers of the server."""
        self.page.evaluate("""async () => {
            const { state, refresh } = await import(new URL("console/state.js", location));
            for (let round = 0, seen = state.link; round < 3; ) {
                refresh();
                await new Promise((resolve) => setTimeout(resolve, 40));
                if (state.link !== seen) [round, seen] = [round + 1, state.link];
            }
        }""")
