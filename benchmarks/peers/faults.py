"""A provider misbehaves. A framework recovers if the turn still ends with the model's answer."""

import asyncio
import itertools
import time

from benchmarks.peers.provider import ANSWER, Provider, empty_stream, throttled

EARLIER_TURNS = 5


def _prompt(label, tokens):
    return f"{label}: " + "and more " * (tokens * 4 // 9)


async def nine_429s(subject, provider):
    provider.replies = itertools.repeat(throttled, 9)
    return await subject.attempt(prompt="Hello.")


async def one_empty_stream(subject, provider):
    provider.replies = iter([empty_stream])
    return await subject.attempt(prompt="Hello.")


async def every_stream_empty(subject, provider):
    """As behind a gateway that breaks streams. A request that does not stream is answered."""
    provider.replies = itertools.repeat(empty_stream)
    return await subject.attempt(prompt="Hello.")


async def overflow(subject, provider):
    """Five turns fit the window, and the sixth does not. Its prompt must still get through."""
    for number in range(EARLIER_TURNS):
        outcome = await subject.attempt(prompt=_prompt(f"Turn {number}", 1000))
        if outcome != {"answer": ANSWER}:
            raise RuntimeError(f"A turn failed before any fault: {outcome}")
    last = _prompt("The last turn", 4000)
    outcome = await subject.attempt(prompt=last)
    if "answer" in outcome and last not in str(provider.requests[-1]):
        return {"error": "The prompt was cut."}
    return outcome


FAULTS = {
    "Nine 429s": nine_429s,
    "One empty stream": one_empty_stream,
    "Every stream empty": every_stream_empty,
    "Context overflow after 5 turns": overflow,
}


async def fault_scenarios(host):
    """The host's column. The scenarios mostly wait, so they all run at once."""
    cells = await asyncio.gather(*(_cell(host, fault) for fault in FAULTS.values()))
    return dict(zip(FAULTS, cells, strict=True))


async def _cell(host, fault):
    tries = [await _try(host, fault, recovering=False)]
    if tries[0].get("answer") != ANSWER and host.framework.has_recovery_options:
        tries.append(await _try(host, fault, recovering=True))
    handled = tries[-1].get("answer") == ANSWER
    text = _verdict(tries[0])
    if handled and len(tries) > 1:
        text += f"; with options, {_verdict(tries[1])}"
    return {"handled": handled, "text": text, "tries": tries}


async def _try(host, fault, recovering):
    options = {"tools": ["quick"], "stored": True, "recovering": recovering}
    async with (
        Provider() as provider,
        host.subject(provider.base_url, host.new_folder(), **options) as subject,
    ):
        began = time.monotonic()
        outcome = await fault(subject, provider)
        if fault is nine_429s:
            outcome["waited_s"] = time.monotonic() - began
        return {**outcome, "requests": len(provider.requests), "overflows": provider.overflows}


def _verdict(outcome):
    if "error" in outcome:
        return "fails"
    if outcome["answer"] != ANSWER:
        return "wrong answer" if outcome["answer"] else "empty success"
    return f"recovers in {outcome['waited_s']:.0f} s" if "waited_s" in outcome else "recovers"
