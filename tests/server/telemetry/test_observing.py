"""Metrics, spans and the steward."""

import openai
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from prometheus_client.parser import text_string_to_metric_families

from pullcord import Agent, Runtime
from pullcord.server import create_app
from pullcord.steward import LocalModel
from pullcord.testing import Call, Hold, HttpError, Tokens, VirtualClock
from tests.server.served_agents import make, wait_for
from tests.server.support import (
    Gate,
    Process,
    command,
    ended,
    get,
    hosted,
    make_key,
    start,
    turn_when,
    until,
)
from tests.steward.support import Engines, ready


async def scrape(http):
    families = text_string_to_metric_families((await http.get("/metrics")).text)
    return {
        (sample.name.removeprefix("pullcord_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


async def test_metrics_count_stops_slots_and_parks_under_bounded_labels(stage, tmp_path):
    gate = Gate(tmp_path / "gate", "stubborn")
    stage.play(HttpError(429, retry_after=600), [Call("made_up"), gate.call])
    async with (
        Runtime(clock=VirtualClock()) as runtime,
        hosted(create_app(make(stage.model), runtime=runtime)) as server,
        server.http() as http,
    ):
        id = await start(http)
        await gate.entered()
        await http.post(f"/v1/cancel/{id}")
        found = await scrape(http)
        gate.open()
        await turn_when(http, id, lambda turn: turn["receipt"]["confirmed"])
        later = await scrape(http)
    assert found["stop_latency_seconds_count", "helper"] == 1
    assert found["stop_latency_seconds_sum", "helper"] > 0
    assert found["parks_total", "throttled", "compatible:scripted"] == 1
    assert [found[name, "stubborn"] for name in ("abandoned_work", "slots_used", "slots")] == [
        1,
        1,
        3,
    ]
    assert found["calls_total", "not_started", "(unknown)"] == 1 and "made_up" not in str(found)
    assert later["abandoned_work", "stubborn"] == 0
    assert later["late_endings_total", "completed", "stubborn"] == 1


async def test_spans_nest_through_a_sub_agent_and_hold_no_content(stage, runtime, gate):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    child = Agent(stage.model, name="child", tools=[wait_for])
    app = create_app(
        Agent(stage.model, name="helper", tools=[child]), runtime=runtime, otel=provider
    )
    stage.play([Call("child", {"prompt": "a secret"}), Tokens(11, 5)], gate.call)
    async with hosted(app) as server, server.http() as http:
        id = await start(http, prompt="a secret")
        await gate.entered()
        await http.post(f"/v1/cancel/{id}")
    spans = exporter.get_finished_spans()
    names = {span.context.span_id: span.name for span in spans}
    assert {(span.name, span.parent and names[span.parent.span_id]) for span in spans} == {
        ("invoke_agent helper", None),
        ("chat scripted", "invoke_agent helper"),
        ("execute_tool child", "invoke_agent helper"),
        ("invoke_agent child", "execute_tool child"),
        ("chat scripted", "invoke_agent child"),
        ("execute_tool wait_for", "invoke_agent child"),
    }
    assert spans[0].attributes["gen_ai.usage.input_tokens"] == 11
    assert spans[-1].attributes["pullcord.outcome"] == "cancelled"
    assert not any("secret" in span.to_json() for span in spans)


async def test_the_steward_answers_503_until_it_is_ready(serve, runtime, tmp_path):
    engines = Engines(tmp_path)
    server = await serve(steward=LocalModel([engines.candidate("a"), engines.candidate("b")]))
    root_key = await make_key(runtime, "root", operator=True)
    async with (
        server.openai(root_key, max_retries=0) as client,
        server.http(root_key) as root,
        server.http(await make_key(runtime, "ann")) as ann,
    ):
        with pytest.raises(openai.InternalServerError) as raised:
            await client.responses.create(model="steward", input="How are things?")
        assert (raised.value.status_code, raised.value.code) == (503, "steward_not_ready")
        assert int(raised.value.response.headers["retry-after"]) > 0
        await ready(runtime, "a")
        answer = await client.responses.create(model="steward", input="And now?", temperature=0)
        assert answer.status == "completed"
        assert (await scrape(root))["canary_passed", "local"] == 1
        (hers,), (full,) = [(await get(http, "/v1/steward"))["data"] for http in (ann, root)]
        assert (hers["state"], hers["placed"], full["placed"]["candidate"]) == ("ready", None, "a")
        unknown = await root.put("/v1/steward/preferences", json={"candidates": ["c"]})
        assert unknown.status_code == 400
        await root.put("/v1/steward/preferences", json={"candidates": ["b"]})
        pid = (await ready(runtime, "b")).placed.pid
        await root.post("/v1/steward/restart")
        await ready(runtime, "b", other_than=pid)


async def test_the_steward_sees_what_the_key_that_asks_may_see(serve, runtime, stage):
    server = await serve(steward=stage.model)
    stage.play(Hold())
    async with server.http(await make_key(runtime, "ann")) as ann:
        hers = await start(ann)
        await stage.arrived()
    for operator in (False, True):
        stage.play(Call("running_work"))
        async with server.http(await make_key(runtime, "bob", operator=operator)) as bob:
            await ended(bob, await start(bob, agent="steward"))
        assert (hers in stage.said()[-1][1]) == operator


@pytest.mark.slow
async def test_serve_reads_pullcord_toml(tmp_path, stage):
    (tmp_path / "pullcord.toml").write_text(
        f'model = "m"\n[models.m]\nname = "compatible:x"\nbase_url = "{stage.base_url}"\n'
        f"[agents.writer]\n[server]\nmax_body_bytes = 200\n{Engines(tmp_path).toml('a')}"
    )
    with Process(tmp_path, stage, agents=()) as server:
        async with server.http() as http:
            assert [m["id"] for m in (await get(http, "/v1/models"))["data"]] == [
                "writer",
                "steward",
            ]
            assert (await ended(http, await start(http, agent="writer")))["output"] == "Done."
            assert (await http.post("/v1/turns", content=b" " * 201)).status_code == 413

            async def placed():
                return (await get(http, "/v1/steward"))["data"][0]["state"] == "ready"

            await until(placed)
        port = server.url.rpartition(":")[2]
        taken = command(tmp_path, "serve", "--port", port)
        assert taken.returncode == 2 and "try another --port" in taken.stderr
        # The port is taken, so this could not listen even if the rule were broken.
        exposed = command(tmp_path, "serve", "--host", "0.0.0.0", "--port", port)
        assert exposed.returncode == 2 and "pullcord keys create" in exposed.stderr
        server.child.terminate()
        assert await server.exited() == 0
