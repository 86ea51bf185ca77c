"""What each turn is to do and to suffer. It follows from the seed and the turn's name alone, so the
provider's process needs no word from the runtime's. Timing is real, so no two runs are the same.
"""

import random
from dataclasses import dataclass

from pullcord import events as ev
from pullcord.core.errors import ErrorKind
from pullcord.testing import Call, Drop, Empty, Hold, HttpError, Raw, Say, StreamError, Think
from tests.soak import effects

DIALECTS = ["compatible", "openai", "anthropic", "gemini", "bedrock"]
ON_PURPOSE = "on purpose"
TURNS_PER_CONVERSATION_SET = 150
SHORT_S = 0.3
"""Every timeout that is meant to be met: of a tool, an approval and a silent stream."""

# Each tool's weight, and the manners in which it can behave.
TOOLS = {
    "awaits": (30, ["plain"] * 5 + ["swallows", "stubborn", "raises"]),
    "interruptible": (20, ["plain"] * 6 + ["stubborn", "spawns", "raises"]),
    "finishing": (7, ["plain"] * 5 + ["stubborn"]),
    "killable": (4, ["plain", "stubborn", "spawns", "raises"]),
    "shell": (10, ["plain", "plain", "tree", "daemon", "stubborn", "background"]),
    "hurried": (4, ["plain", "plain", "stubborn"]),
    "gated": (8, ["plain"]),
    "helper": (7, ["plain"]),
}
_WEIGHTS = [weight for weight, _ in TOOLS.values()]
_MOMENTS = [ev.TurnCreated, ev.ModelRequested, ev.TextDelta, ev.ModelReplied, ev.CallEnded]
_MOMENTS += [ev.ApprovalRequested, ev.RetryScheduled, *[ev.CallStarted] * 7]


@dataclass(frozen=True)
class Move:
    """Something done to a turn, `delay_s` after the first event of the class `moment`."""

    what: str
    moment: type
    delay_s: float
    urgency: str = "now"
    elsewhere: bool = False
    """It goes through the second runtime."""


class Plan:
    def __init__(self, seed, number):
        self._random = pick = random.Random(f"{seed}/{number}")
        self.name = str(number)
        self.principal = pick.choice(["ann", "bob"])
        self.agent = pick.choice([*DIALECTS, *DIALECTS, "gateway"])
        self.conversation, self.if_busy = None, "refuse"
        if pick.random() < 0.12:
            self.conversation = f"shared{number // TURNS_PER_CONVERSATION_SET}"
            self.if_busy = pick.choices(["queue", "supersede", "refuse"], [16, 2, 1])[0]
        self.seconds = pick.uniform(0.02, 0.8) if pick.random() < 0.05 else None
        self.decision = pick.choice(["approve", "approve", "reject", "ignore"])
        self.decides_elsewhere = pick.random() < 0.3
        self.reader = pick.choice(["none", "eager", "slow", "leaves", "cancelled", "elsewhere"])
        self.moves = [
            self._move(what)
            for what, chance in [
                ("stop turn", 0.35),
                ("stop turn", 0.08),
                ("stop call", 0.2),
                ("steer", 0.1),
                ("follow_up", 0.05),
            ]
            if pick.random() < chance
        ]

    def _move(self, what):
        pick = self._random
        urgencies = ["now", "now", "no_grace"] + ["after_step"] * (what == "stop turn")
        return Move(
            what,
            ev.CallStarted if what == "stop call" else pick.choice(_MOMENTS),
            pick.choice([0, 0, 0.002, 0.02, 0.1, 0.3]) * pick.random(),
            pick.choice(urgencies),
            pick.random() < 0.3,
        )


def prompt(name):
    return f"[turn {name}] " + "Please see to it. " * 30


def step(seed, folder, name, index, *, gateway):
    """The answer to a turn's request number `index`. A sub-agent is named after its call's tag."""
    pick = random.Random(f"{seed}/{name}/{index}")
    if gateway and pick.random() < 0.25:
        silences = [Hold(), ["", Hold()], ["Well", Hold()], Empty()]
        return pick.choice([*silences, HttpError(ErrorKind.QUOTA_EXHAUSTED, ON_PURPOSE)])
    if pick.random() < 0.07:
        return _fault(pick)
    actions = [Think("Let me see.")] if pick.random() < 0.2 else []
    if pick.random() < 0.65 - 0.25 * index:
        tags = [f"{name}-{index}{letter}" for letter in "abc"[: pick.choice([1, 1, 1, 2, 3])]]
        return [*actions, *(_call(pick, folder, tag) for tag in tags)]
    pace_s = pick.choice([0, 0, 0.002, 0.02])
    return [*actions, Say("Here is what I found. ", pace=pace_s), "It is a long story. " * 40]


def _fault(pick):
    return pick.choice(
        [
            HttpError(500, ON_PURPOSE),
            HttpError(ErrorKind.OVERLOADED, ON_PURPOSE),
            HttpError(ErrorKind.THROTTLED, ON_PURPOSE, retry_after=0),
            HttpError(ErrorKind.INVALID, ON_PURPOSE),
            HttpError(ErrorKind.CONTEXT_OVERFLOW),
            ["Half of it", StreamError(ErrorKind.OVERLOADED, ON_PURPOSE)],
            ["Half of it", Drop()],
            ["Half of it", Raw(b"data: {not JSON}\n\n")],
            Drop(),
        ]
    )


def _call(pick, folder, tag):
    (name,) = pick.choices(list(TOOLS), _WEIGHTS)
    manner = pick.choice(TOOLS[name][1])
    seconds = pick.choice([0.8] if manner == "stubborn" else [0, 0, 0.02, 0.1, 0.4])
    trail = f"{folder}/{tag.partition('-')[0]}"
    if name == "helper":
        return Call(name, {"prompt": f"[turn {tag}]"})
    if name == "shell":
        command = effects.script(trail, tag, seconds, manner)
        return Call(name, {"command": command, "background": manner == "background"})
    # Pydantic keeps the last 16,384 strings of up to 64 characters, which would look like a leak.
    return Call(name, {"work": f"{tag} {trail}".ljust(65), "seconds": seconds, "manner": manner})
