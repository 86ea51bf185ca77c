"""Pullcord's column of `make bench-peers`, without its timings; and that the harness can say no."""

import contextlib
import functools

import pytest

from benchmarks.model_server import step
from benchmarks.peers import costs, faults, report, stops
from benchmarks.peers.adapters import pullcord as adapter
from benchmarks.peers.frameworks import BARE, PULLCORD
from benchmarks.peers.host import Host
from benchmarks.peers.startup import startup_costs
from pullcord import Model, Runtime
from pullcord.testing import ScriptedModel, VirtualClock

pytestmark = pytest.mark.slow
AMPLE_S = 30


class LocalHost(Host):
    """Keeps the adapter in this process, where a test can tamper with it."""

    @contextlib.asynccontextmanager
    async def subject(self, base_url, folder, **options):
        async with contextlib.aclosing(adapter.Subject(base_url, folder, **options)) as subject:
            await subject.open()
            await subject.new_conversation()
            yield subject


@pytest.fixture
def local(tmp_path):
    return LocalHost(PULLCORD, tmp_path)


@pytest.fixture
def no_waiting(monkeypatch):
    monkeypatch.setattr(adapter, "Runtime", lambda path: Runtime(path, clock=VirtualClock()))


def unhandled(column):
    return {row: cell for row, cell in column.items() if not cell["handled"]}


async def test_pullcord_handles_every_stop(tmp_path):
    async with Host(PULLCORD, tmp_path) as host:
        column = await stops.stop_scenarios(host, rounds=1, patience_s=AMPLE_S)
    assert len(column) == 12
    assert unhandled(column) == {}
    assert column["Next request has every call paired"]["text"] == "yes"
    assert column["No effect once the stop has returned"]["text"] == "yes, and confirmed"


@pytest.mark.parametrize("kind", ["looping", "fetching", "querying", "fanning_out", "spawning"])
async def test_a_false_confirmation_is_seen_through(kind, local, monkeypatch):
    async def only_claims(self):
        return True

    monkeypatch.setattr(adapter.Subject, "cancel", only_claims)
    monkeypatch.setattr(stops, "SETTLE_S", 0)
    stop = await stops.stop_once(local, kind, patience_s=0.1)
    assert (stop.confirmed, stop.ended_after_ms, stop.went_on) == (True, None, True)


async def test_pullcord_handles_every_fault(local, no_waiting):
    column = await faults.fault_scenarios(local)
    assert unhandled(column) == {}
    assert column["Nine 429s"]["tries"][0]["requests"] == 10
    assert column["Every stream empty"]["tries"][0]["requests"] > 1
    assert column["Context overflow after 5 turns"]["tries"][0]["overflows"] > 0


async def test_giving_up_is_no_recovery(local, no_waiting, monkeypatch):
    monkeypatch.setattr(adapter, "Model", functools.partial(Model, retries=0))
    assert unhandled(await faults.fault_scenarios(local))["Nine 429s"]["text"] == "fails"


CALL = {"role": "assistant", "tool_calls": [{"id": "a"}]}
RESULT = {"role": "tool", "tool_call_id": "a"}
USER = {"role": "user"}


@pytest.mark.parametrize(
    ("messages", "paired"),
    [
        ([USER, CALL, RESULT, USER], True),
        ([USER, CALL], False),
        ([USER, CALL, USER, RESULT], False),
        ([USER, CALL, RESULT, RESULT], False),
    ],
)
def test_pairing(messages, paired):
    assert stops.calls_are_paired(messages) is paired


async def test_every_cost_is_taken_and_shown(tmp_path, monkeypatch):
    for size in ("FEW_STEPS", "STEPS", "CHUNKS", "PACED_CHUNKS"):
        monkeypatch.setattr(costs, size, 2)
    monkeypatch.setattr(costs, "CHEAP_REPEATS", 1)
    async with Host(PULLCORD, tmp_path) as ours, Host(BARE, tmp_path) as bare:
        with ScriptedModel(step) as scripted:
            url = scripted.base_url
            steps = await costs.step_costs([ours, bare], url, rounds=1)
            chunks = await costs.chunk_costs([ours, bare], url, rounds=1)
            startup = await startup_costs([ours], url, rounds=1)
    assert {name: set(figures) for name, figures in steps.items()} == {
        "pullcord": {"steps_2_stored"},
        "bare": {"steps_2"},
    }
    assert "| CPU µs per chunk, paced |" in report.markdown(results_of(chunks))
    assert "| Import and first turn, ms |" in report.markdown(results_of(startup))


def results_of(figures):
    versions = dict.fromkeys(figures, "1")
    return {"machine": "M", "rounds": 1, "versions": versions, "scenarios": {}, "figures": figures}


def test_results_replace_the_measured_part_of_a_page():
    samples = {
        "pullcord": {"steps_200_stored": [3]},
        "langgraph": {"steps_200": [40], "steps_200_stored": [27]},
        "strands": {"steps_200": [33]},
        "bare": {"steps_200": [2]},
    }
    results = results_of({name: costs.summarised(taken) for name, taken in samples.items()})
    page = report.with_results("A\n<!-- measured -->\nstale\n<!-- /measured -->\nZ\n", results)
    assert "| CPU ms per step, 200 steps, in memory |  | 40.0 | 33.0 | 2.00 |" in page
    assert "| CPU ms per step, 200 steps, on disk | 3.00 | 27.0 |  |  |" in page
    assert "stale" not in page
    assert report.with_results(page, results) == page
