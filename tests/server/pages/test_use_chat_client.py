"""The `Chat` class behind `useChat`, against a real server."""

import pytest

from pullcord.messages import Citation
from pullcord.testing import Call, Cited, Drop, Hold, HttpError, Say, Think
from tests.server.pages.agents import make
from tests.server.pages.support import CHAT, LOCATE, NOTES, PNG, prompts, real_server
from tests.server.support import Gate, get, until

pytestmark = pytest.mark.front_ends
CLIENT = "chat", "chat"
SEND = "await page.chat.sendMessage({text});"
SHOWN = "const {messages, seen, error} = page.chat; return {messages, seen, error: error?.message}"
ANSWERED = "await until(() => page.chat.seen.finishes.length == 2);"
APPROVE = """
    const before = page.chat.seen.finishes.length;
    const {approval} = page.chat.lastMessage.parts.find((p) => p.state == "approval-requested");
    await page.chat.addToolApprovalResponse({id: approval.id, approved, reason: "Not today."});
    await until(() => page.chat.seen.finishes.length > before);
"""


def parts(shown):
    """The last message's parts, each as its text or as its type and state."""
    assert shown.get("error") is None
    return [
        part.get("text") or " ".join(filter(None, (part["type"], part.get("state"))))
        for part in shown["messages"][-1]["parts"]
        if part["type"] != "step-start"
    ]


def part(shown, type):
    return next(each for each in shown["messages"][-1]["parts"] if each["type"] == type)


async def assert_history_is_as_shown(server, shown):
    async with server.http() as http:
        stored = await get(http, f"{CHAT}/c/messages")
    assert [each["id"] for each in stored["messages"]] == [m["id"] for m in shown["messages"]]
    assert parts(stored) == [each for each in parts(shown) if each != "data-progress"]


async def test_a_turn_with_reasoning_a_call_and_its_progress(server, js, stage, tmp_path):
    gate = Gate(tmp_path / "gate", "upload")
    stage.play([Think("Hmm."), Say("One moment."), gate.call], Say("It is up."))
    await js(
        "page.sent = page.chat.sendMessage({text: 'Go'});"
        "await until(() => page.chat.seen.data.length)"
    )
    gate.open()
    shown = await js("await page.sent;" + SHOWN)
    assert parts(shown) == [
        *("Hmm.", "One moment.", "tool-upload output-available", "data-progress", "It is up.")
    ]
    assert part(shown, "tool-upload")["output"] == {"bytes": 7}
    assert part(shown, "data-progress")["data"]["text"] == "half way"
    assert (shown["seen"]["toolCalls"], shown["seen"]["finishes"]) == ([], ["stop"])
    await assert_history_is_as_shown(server, shown)


async def test_attachments_reach_the_model(server, js, stage):
    files = [
        {"type": "file", "mediaType": "image/png", "url": f"data:image/png;base64,{PNG}"},
        {"type": "file", "mediaType": "text/plain", "url": f"data:text/plain;base64,{NOTES}"},
    ]
    await js("await page.chat.sendMessage({text: 'Look', files})", files=files)
    assert PNG in str(stage.said()) and "the notes" in str(stage.said())


async def test_a_stop_ends_a_def_tools_process_and_shows_the_receipt(server, js, stage, build):
    stage.play(build.call)
    id = await js(
        "page.sent = page.chat.sendMessage({text: 'Go'});"
        "await until(() => page.chat.lastMessage?.parts.some((p) => p.toolCallId));"
        "return page.chat.messages[0].id"
    )
    process = await build.process()
    async with server.http() as http:
        receipt = (await http.post(f"{CHAT}/c/cancel", json={"messageId": id})).json()
    assert receipt["confirmed"] and not process.is_running()
    shown = await js("await page.sent;" + SHOWN)
    assert parts(shown) == ["tool-build output-error", "data-receipt"]
    assert part(shown, "tool-build")["errorText"].startswith("cancelled")
    assert part(shown, "data-receipt")["data"] == receipt
    assert shown["seen"]["finishes"] == ["interrupted"]
    await assert_history_is_as_shown(server, shown)


async def test_work_that_outlasts_a_stop_is_not_shown_as_stopped(server, js, stage, tmp_path):
    gate = Gate(tmp_path / "gate", "stubborn")
    stage.play(gate.call)
    await js("page.sent = page.chat.sendMessage({text: 'Go'})")
    await gate.entered()
    async with server.http() as http:
        await http.post(f"{CHAT}/c/cancel")
    shown = await js("await page.sent;" + SHOWN)
    gate.open()
    assert part(shown, "tool-stubborn")["errorText"].startswith("abandoned")
    assert part(shown, "data-receipt")["data"]["confirmed"] is False


async def test_the_clients_own_stop_ends_the_process_if_the_page_asks(
    server, js, stage, visit, build
):
    stage.play(build.call)
    await visit(server, query="?on_disconnect=stop")
    await js("page.chat.sendMessage({text: 'Go'})")
    process = await build.process()
    await js("await page.chat.stop()")
    await until(lambda: not process.is_running())


async def test_a_reload_in_mid_reply_gets_the_whole_message_once(server, js, stage):
    stage.play(["First.", Call("locate")], ["Half", Hold(), " and half."])
    await js(
        """
        page.chat = chat(api, "c", {body: {tools}, outputs: {locate: "Oslo"}});
        page.chat.sendMessage({text: "Go"});
        await until(() => JSON.stringify(page.chat.messages).includes("Half"));
        await page.chat.stop();
        const {messages} = await (await fetch(`${api}/c/messages`)).json();
        page.chat = chat(api, "c", {messages});
        page.sent = page.chat.resumeStream();
        await until(() => JSON.stringify(page.chat.messages).includes("Half"));
        """,
        api=server.url + CHAT,
        tools={"locate": LOCATE},
    )
    stage.release()
    shown = await js("await page.sent; await page.chat.resumeStream();" + SHOWN)
    assert parts(shown) == ["First.", "tool-locate output-available", "Half and half."]
    assert (len(shown["messages"]), len(stage.requests)) == (2, 2)
    assert shown["seen"]["toolCalls"] == []  # The page's tool did not run again.


async def test_an_approval_outlives_a_killed_server(js, stage, tmp_path, visit, gated):
    stage.play(["May I?", gated.call], "I did.")
    with real_server(tmp_path, stage) as first:
        await visit(first)
        shown = await js(SEND + SHOWN, text="Go")
    assert parts(shown) == ["May I?", "tool-gated approval-requested"]
    assert not gated.runs
    with real_server(tmp_path, stage, "--allow-origin", "https://app.example") as second:
        async with second.http() as http:
            assert (await http.get("/health", headers={"origin": "https://app.example"})).is_success
        await visit(second, messages=shown["messages"])
        shown = await js(APPROVE + SHOWN, approved=True)
        assert parts(shown) == ["May I?", "tool-gated output-available", "I did."]
        await assert_history_is_as_shown(second, shown)
    assert gated.runs == 1


async def test_a_denial_tells_the_model_why(server, js, stage, gated):
    stage.play(gated.call)
    shown = await js(SEND + APPROVE + SHOWN, text="Go", approved=False)
    assert parts(shown) == ["tool-gated output-denied", "Done."]
    assert "Not today." in stage.said()[-1][1] and not gated.runs
    await assert_history_is_as_shown(server, shown)


async def test_a_decision_made_elsewhere_stands(server, js, stage, runtime, gated):
    stage.play(gated.call)
    await js(SEND, text="Go")
    await runtime.reject((await runtime.approvals())[0].id)
    shown = await js(APPROVE + SHOWN, approved=True)
    assert parts(shown) == ["tool-gated output-denied", "Done."]
    assert part(shown, "tool-gated")["approval"]["approved"] is False


async def test_a_sub_agents_approval(server, js, stage, gated):
    stage.play(Call("clerk", {"prompt": "File it"}), gated.call, gated.call, "Filed.", "All done.")
    shown = await js(SEND + f"{{{APPROVE}}}" * 2 + SHOWN, text="Go", approved=True)
    done = ["tool-gated output-available"] * 2
    assert parts(shown) == ["tool-clerk output-available", *done, "All done."]
    assert shown["seen"]["finishes"] == ["tool-calls", "tool-calls", "stop"]


async def test_a_call_that_queues_does_not_hold_an_approval_back(server, js, stage, visit, gated):
    stage.play([gated.call, Call("note", gated.call.arguments)])
    await visit(server, "orderly")
    shown = await js(SEND + APPROVE + SHOWN, text="Go", approved=True)
    assert parts(shown) == ["tool-gated output-available", "tool-note output-available", "Done."]


async def test_the_page_runs_its_own_tool_and_answers_a_question(server, js, stage, visit):
    stage.play([Call("locate"), Call("ask_user", {"question": "Which?", "choices": ["a", "b"]})])
    outputs = {"locate": {"city": "Oslo"}, "ask_user": "b"}
    await visit(server, body={"tools": {"locate": LOCATE}}, outputs=outputs)
    shown = await js(SEND + ANSWERED + SHOWN, text="Go")
    assert parts(shown) == [
        *("tool-locate output-available", "tool-ask_user output-available", "Done.")
    ]
    assert shown["seen"]["toolCalls"] == ["locate", "ask_user"]
    assert "Oslo" in stage.said()[-2][1] and stage.said()[-1][1] == "b"


async def test_edit_and_regenerate(server, js, stage):
    stage.play("1", "2", "3", "4", ["Running", Hold()], "6")
    await js("for (const text of ['one', 'two', 'three']) " + SEND)
    await js("await page.chat.sendMessage({text: 'deux', messageId: page.chat.messages[2].id})")
    assert prompts(stage) == ["one", "deux"]
    shown = await js(
        """
        page.chat.regenerate();
        await until(() => JSON.stringify(page.chat.messages).includes("Running"));
        await page.chat.stop();
        await page.chat.regenerate();
        """
        + SHOWN
    )
    assert stage.said() == [("user", "one"), ("assistant", "1"), ("user", "deux")]
    assert parts(shown) == ["6"]
    await assert_history_is_as_shown(server, shown)


async def test_a_stop_that_overtakes_a_regeneration_stops_it(server, js, stage):
    shown = await js(
        """
        let runId;
        page.chat = chat(api, "c", {body: () => ({runId: (runId = crypto.randomUUID())})});
        await page.chat.sendMessage({text: "Go"});
        const send = fetch;
        globalThis.fetch = async (...request) => {
            globalThis.fetch = send;
            const body = JSON.stringify({messageId: page.chat.messages.at(-1).id, runId});
            const headers = {"content-type": "application/json"};
            await send(`${api}/c/cancel`, {method: "POST", headers, body});
            return send(...request);
        };
        await page.chat.regenerate();
        await page.chat.regenerate();
        """
        + SHOWN,
        api=server.url + CHAT,
    )
    assert shown["seen"]["finishes"] == ["stop", "interrupted", "stop"]
    assert len(stage.requests) == 2


async def test_the_text_of_a_failed_attempt_is_taken_back(server, js, stage):
    stage.play(["Wrong", Hold(), Drop()], "Right.")
    await js(
        "page.sent = page.chat.sendMessage({text: 'Go'});"
        "await until(() => JSON.stringify(page.chat.messages).includes('Wrong'))"
    )
    stage.release()
    assert parts(await js("await page.sent;" + SHOWN)) == ["Right."]


async def test_a_failure_and_a_refusal_are_the_pages_error(server, js, stage):
    stage.play(HttpError(400, "No such model."))
    assert "No such model." in (await js(SEND + SHOWN, text="Go"))["error"]
    assert (await js(SEND + SHOWN, text=" "))["error"] == "The prompt is empty."


async def test_a_running_calls_question_is_answered_like_a_tool(server, js, stage, visit):
    stage.play(Call("confirm"))
    await visit(server, outputs={"sure": True})
    shown = await js(SEND + ANSWERED + SHOWN, text="Go")
    assert parts(shown) == ["tool-confirm output-available", "tool-sure output-available", "Done."]
    assert stage.said()[-1] == ("tool", "told true")
    await assert_history_is_as_shown(server, shown)


async def test_sources_a_tools_image_and_steering(server, js, stage, runtime, gate):
    source = Citation(url="https://a.example/", title="A")
    stage.play([Call("photo"), gate.call], Cited("So it is.", source))
    await js(
        "page.sent = page.chat.sendMessage({text: 'Go'});"
        "await until(() => page.chat.lastMessage?.parts.some((p) => p.type == 'file'))"
    )
    await (await runtime.turn(await js("return page.chat.lastMessage.id"))).steer("Hurry")
    gate.open()
    shown = await js("await page.sent;" + SHOWN)
    assert part(shown, "file")["url"] == f"data:image/png;base64,{PNG}"
    assert part(shown, "data-steering")["data"]["parts"][0]["text"] == "Hurry"
    assert part(shown, "source-url")["url"] == source.url
    await assert_history_is_as_shown(server, shown)


async def test_an_answer_that_is_not_accepted_is_taken_back(server, js, stage, visit):
    stage.play('{"total": "many"}', '{"total": 3}')
    await visit(server, "typed")
    shown = await js(SEND + SHOWN, text="Go")
    assert parts(shown) == ['{"total": 3}']
    await assert_history_is_as_shown(server, shown)


async def test_going_on_after_a_broken_connection_doubles_nothing(server, js, stage, gated):
    stage.play(gated.call, ["Half", Hold(), " and half."])
    await js(
        SEND
        + """
        const {approval} = page.chat.lastMessage.parts.at(-1);
        page.chat.addToolApprovalResponse({id: approval.id, approved: true});
        await until(() => JSON.stringify(page.chat.messages).includes("Half"));
        await page.chat.stop();
        """,
        text="Go",
    )
    stage.release()
    shown = await js("await page.chat.sendMessage();" + SHOWN)
    assert parts(shown) == ["tool-gated output-available", "Half and half."]


async def test_arguments_that_the_clients_parser_refuses_come_as_text(server, js, stage):
    stage.play([Call("note", '{"__proto__": 1}'), Call("note", '{"\\u005f_proto__": 1}')])
    assert parts(await js(SEND + SHOWN, text="Go")) == [*["tool-note output-error"] * 2, "Done."]


async def test_a_new_chat_can_resume_only_because_it_gets_no_404(server, js, visit):
    resume = "await page.chat.resumeStream(); return page.chat.status"
    assert await js(resume) == "ready"
    await visit(server, "nobody")
    assert await js(resume) == "error"


async def test_a_fork_loads_and_goes_on(server, js, visit, stage, runtime):
    stage.play(Call("photo"), "1")
    agent = make(stage.model)[0]
    first = await agent.run("one", runtime=runtime, conversation="source")
    await runtime.fork("source", after=first.id, name="c")
    async with server.http() as http:
        copied = await get(http, f"{CHAT}/c/messages")
    assert parts(copied) == ["tool-photo output-available", "file", "1"]
    await visit(server, body={"system": "Unused."}, **copied)
    shown = await js(SEND + SHOWN, text="two")
    assert prompts(stage)[0] == "one" and shown["seen"]["data"][0]["data"] == ["system"]
    await assert_history_is_as_shown(server, shown)
