"""Spans after OpenTelemetry's GenAI conventions, which carry content only when asked to."""

import contextlib
import logging
from collections.abc import Sequence
from typing import Any

from opentelemetry import context, trace
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from pullcord.core import events as ev
from pullcord.core import ids
from pullcord.core.events import Event
from pullcord.core.events.sites import TRACES
from pullcord.core.ledger.surface import Surface
from pullcord.core.outcomes import Outcome, Status
from pullcord.runtime.execution.run import TurnRun
from pullcord.runtime.telemetry import content

logger = logging.getLogger("pullcord")
traces = Surface(TRACES)
_W3C = TraceContextTextMapPropagator()
_PROVIDERS = {"bedrock": "aws.bedrock", "gemini": "gcp.gemini", "vertex": "gcp.vertex_ai"}


class Tracing:
    """Makes spans from what turns store, timed by the events and not by their commits.

    It owns each running turn's open spans, on the runtime's loop. A stop ends them through the
    events that it causes.
    """

    def __init__(self, provider: trace.TracerProvider | None = None) -> None:
        self._tracer = trace.get_tracer("pullcord", tracer_provider=provider)
        self._turns: dict[TurnRun, _Spans] = {}

    def observe(self, run: TurnRun, events: Sequence[Event]) -> None:
        try:
            self._observe(run, events)
        except Exception:  # A sampler or a span processor is the application's code.
            logger.exception("The spans of %s could not be made.", run.info.id)

    def _observe(self, run: TurnRun, events: Sequence[Event]) -> None:
        if run not in self._turns:
            # Another tracer has the turn if both the runtime and its server have `otel` on.
            if run.around_call is not None or not events:
                return
            above = self._turns.get(run.parent) if run.parent else None
            call = above.calls.get(ids.parent_call_of(run.info.id) or "") if above else None
            began_at = run.info.row.created_at if run.info.row.epoch == 1 else events[0].at
            self._turns[run] = _Spans(self._tracer, run, call or _caller_of(run), began_at)
            run.task.add_done_callback(lambda _: self._turns.pop(run))
        for event in events:
            traces.handle(event, self._turns[run])


def _caller_of(run: TurnRun) -> Span:
    """The span that a turn belongs under, also when another process started it."""
    current = run.tasks.new_context().run(trace.get_current_span)
    if (traceparent := run.log.state.created.traceparent) is None:
        return current
    stored = trace.get_current_span(_W3C.extract({"traceparent": traceparent}))
    is_same_trace = stored.get_span_context().trace_id == current.get_span_context().trace_id
    return current if is_same_trace else stored


class _Spans:
    """The open spans of one turn. Those still open when its driver retires are ended then."""

    def __init__(self, tracer: trace.Tracer, run: TurnRun, above: Span, at: float) -> None:
        self._tracer, self.asked_at = tracer, at
        self.calls: dict[str, Span] = {}
        self.requests, self.with_content = run.log.requests, content.is_wanted()
        self.chat: tuple[Span, ev.AttemptEnded] | None = None
        """A request that has ended, and whose reply has yet to pass the hooks."""
        self._tasks, self._turn_id, self._conversation = (
            run.tasks,
            run.info.id,
            run.info.conversation,
        )
        self.begin_agent(run.info.agent.name, above, at)
        run.around_call = self._inside_call
        # A turn that is released, suspended or replaced has no terminal event here.
        driver = run.driver
        run.task.add_done_callback(lambda _: self._end_the_rest(driver.state.status))

    def begin_agent(self, name: str, above: Span, at: float) -> None:
        about = {"agent.name": name, "conversation.id": self._conversation}
        self.turn = self.start("invoke_agent", name, above, at, about)
        self.turn.set_attribute("pullcord.turn.id", self._turn_id)
        # Never detached: it changes only the turn's own copy of the context variables.
        self._tasks.change_context(lambda: context.attach(trace.set_span_in_context(self.turn)))

    def start(
        self, operation: str, name: str, above: Span, at: float, about: dict[str, Any]
    ) -> Span:
        about = {"operation.name": operation, **about}
        return self._tracer.start_span(
            f"{operation} {name}",
            trace.set_span_in_context(above),
            SpanKind.CLIENT if operation == "chat" else SpanKind.INTERNAL,
            {f"gen_ai.{key}": value for key, value in about.items() if value is not None},
            start_time=_ns(at),
        )

    def end_chat(self) -> None:
        if self.chat is not None:
            (span, attempt), self.chat = self.chat, None
            _end(span, attempt.at, attempt.outcome, attempt.error.kind if attempt.error else None)

    def _inside_call(self, call_id: str) -> contextlib.AbstractContextManager[object]:
        return trace.use_span(self.calls.get(call_id, self.turn))

    def _end_the_rest(self, status: Status) -> None:
        self.end_chat()
        for span in (*self.calls.values(), self.turn):
            if span.is_recording():
                span.set_attribute("pullcord.outcome", str(status))
                span.end()


@traces.on(ev.HandedOff)
def _handed_off(event: ev.HandedOff, spans: _Spans) -> None:
    _end(spans.turn, event.at, event.tag, None)
    spans.begin_agent(event.agent, spans.turn, event.at)


@traces.on(ev.ModelRequested, ev.Woken)
def _asked(event: Event, spans: _Spans) -> None:
    spans.asked_at = event.at


@traces.on(ev.RetryScheduled)
def _retry_scheduled(event: ev.RetryScheduled, spans: _Spans) -> None:
    spans.asked_at = event.at + event.wait_s


@traces.on(ev.AttemptEnded)
def _attempt_ended(event: ev.AttemptEnded, spans: _Spans) -> None:
    (provider, _, model), usage = event.model.partition(":"), event.usage
    about = {
        "provider.name": _PROVIDERS.get(provider, provider),
        "request.model": model or provider,
        "request.stream": event.streamed,
        "usage.input_tokens": usage.input_tokens,
        "usage.output_tokens": usage.output_tokens,
        "usage.cache_read.input_tokens": usage.cache_read_tokens,
        "usage.reasoning.output_tokens": usage.reasoning_tokens,
    }
    # No other request can have been sent, since each waits until this event is stored.
    sent = spans.requests.latest
    if sent is not None and spans.with_content:
        about |= content.of_request(sent.request)
    spans.end_chat()
    span = spans.start("chat", model or provider, spans.turn, min(spans.asked_at, event.at), about)
    if sent is not None and sent.provider_request_id:
        span.set_attribute("pullcord.provider_request_id", sent.provider_request_id)
    spans.chat, spans.asked_at = (span, event), event.at
    if event.error is not None or event.purpose != "turn":
        spans.end_chat()


@traces.on(ev.ModelReplied, ev.ModelInterrupted)
def _replied(event: ev.ModelReplied | ev.ModelInterrupted, spans: _Spans) -> None:
    if spans.chat is not None and (message := event.message) is not None:
        span, finish = spans.chat[0], event.finish if isinstance(event, ev.ModelReplied) else None
        span.set_attribute(
            "gen_ai.response.finish_reasons", [content.finish_reason(message, finish)]
        )
        if spans.with_content:
            span.set_attribute("gen_ai.output.messages", content.of_reply(message, finish))
    spans.end_chat()


@traces.on(ev.CallStarted)
def _call_started(event: ev.CallStarted, spans: _Spans) -> None:
    about = {"tool.name": event.name, "tool.type": "function", "tool.call.id": event.call_id}
    if spans.with_content:
        about["tool.call.arguments"] = event.arguments
    spans.calls[event.call_id] = spans.start(
        "execute_tool", event.name, spans.turn, event.at, about
    )


@traces.on(ev.CallDeferred)
def _call_deferred(event: ev.CallDeferred, spans: _Spans) -> None:
    if span := spans.calls.pop(event.call_id, None):
        _end(span, event.at, Outcome.NOT_STARTED, None)


@traces.on(ev.CallEnded, ev.WorkSettled)
def _call_ended(event: ev.CallEnded | ev.WorkSettled, spans: _Spans) -> None:
    id = event.call_id if isinstance(event, ev.CallEnded) else event.work_id
    if id in spans.calls and event.outcome is Outcome.ABANDONED:
        spans.calls[id].add_event("abandoned", timestamp=_ns(event.at))  # It lasts until it ends.
    elif span := spans.calls.pop(id, None):
        if spans.with_content:
            span.set_attribute("gen_ai.tool.call.result", event.text)
        failed = event.outcome in (Outcome.FAILED, Outcome.TIMED_OUT)
        _end(span, event.at, event.outcome, event.outcome if failed else None)


@traces.on(ev.StopRequested)
def _stop_requested(event: ev.StopRequested, spans: _Spans) -> None:
    span = spans.calls.get(event.work_id) if event.work_id else spans.turn
    if span is not None and span.is_recording():
        span.add_event("stop_requested", {"reason": event.reason.value}, _ns(event.at))


@traces.on(ev.TurnEnded)
def _turn_ended(event: ev.TurnEnded, spans: _Spans) -> None:
    overdue = event.status if event.status is Status.TIMED_OUT else None
    _end(spans.turn, event.at, event.status, event.error.kind if event.error else overdue)


def _end(span: Span, at: float, outcome: str, error: str | None) -> None:
    span.set_attribute("pullcord.outcome", str(outcome))
    if error is not None:
        span.set_attribute("error.type", str(error))
        span.set_status(StatusCode.ERROR)
    span.end(_ns(at))


def _ns(at: float) -> int:
    return int(at * 1e9)
