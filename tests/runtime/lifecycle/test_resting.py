"""A runtime with nothing to do stops looking, and still notices new work."""

import asyncio
import sys

from pullcord import Agent, Runtime
from pullcord.runtime.hosting import hosting
from pullcord.runtime.lifecycle import resumer, sampling
from pullcord.testing import Call, Hold, ScriptedModel
from pullcord.tools import shell
from tests.durability.support import soon, until

POLL_S = 0.01
OWNER = """
import asyncio, sys
from pullcord import Agent, Model, Runtime

async def main(path, url):
    async with Runtime(path, lease=3600) as runtime:
        await runtime.start(Agent(Model("compatible:scripted", base_url=url)), "Go", turn_id="t")
        await asyncio.Event().wait()

asyncio.run(main(*sys.argv[1:]))
"""


def noting_calls(monkeypatch, module, name):
    calls, real = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda given: calls.append(given) or real(given))
    return calls


async def come_to_rest(calls):
    async def ten_polls_are_left_out():
        calls.clear()
        await asyncio.sleep(10 * POLL_S)
        return not calls

    await until(ten_polls_are_left_out)


async def test_a_resting_resumer_takes_over_from_an_owner_that_dies(monkeypatch, tmp_path):
    async def has_seen_the_owner():
        return len([rows for rows in looks if rows]) > 20

    monkeypatch.setattr(resumer, "POLL_S", POLL_S)
    monkeypatch.setattr(resumer, "ORPHANS_EVERY_S", POLL_S)
    monkeypatch.setattr(resumer, "SWEEP_EVERY_S", 3600)
    looks, path = noting_calls(monkeypatch, resumer, "_orphans"), tmp_path / "own.db"
    with ScriptedModel([Hold(), "Done."]) as scripted:
        async with Runtime(path, resumes=[Agent(scripted.model)]) as runtime:
            await come_to_rest(looks)
            command = sys.executable, "-c", OWNER, path, scripted.base_url
            owner = await asyncio.create_subprocess_exec(*command)
            try:
                await scripted.holding()
                await until(has_seen_the_owner)  # So no commit is still to be noticed.
            finally:
                owner.kill()
                await owner.wait()

            async def is_done():
                return (await runtime.turn("t")).status == "completed"

            await until(is_done)
            await come_to_rest(looks)


async def test_a_sampler_with_no_job_rests_until_there_is_one(monkeypatch, runtime):
    async def shows_output():
        turns = await journal.read(lambda store: store.active(None))
        return any("hello" in sample.output for turn in turns for sample in turn.samples.values())

    monkeypatch.setattr(sampling, "SAMPLE_EVERY_S", POLL_S)
    monkeypatch.setattr(sampling, "QUIET_EVERY_S", (POLL_S, POLL_S))
    samples, journal = (
        noting_calls(monkeypatch, sampling, "take"),
        await hosting.journal_of(runtime),
    )
    with ScriptedModel(["Hi.", Call("shell", {"command": "echo hello; sleep 600"})]) as scripted:
        agent = Agent(scripted.model, tools=[shell(approval=False)])
        await soon((await runtime.start(agent, "One")).result())
        await come_to_rest(samples)
        await runtime.start(agent, "Two")
        await until(shows_output)
