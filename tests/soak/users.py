"""Plays one plan against the runtime, through its public names, as an application would."""

import asyncio
import contextlib
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from pullcord import Budget, Busy, Conflict, Runtime
from pullcord import events as ev
from tests.simulation.checker import check_history, require
from tests.soak import effects, plans


@dataclass
class Users:
    runtime: Runtime
    other: Runtime
    agents: dict
    folder: Path
    mix: Counter = field(default_factory=Counter)
    """What happened that the journal cannot show."""

    async def play(self, plan):
        try:
            turn = await self.runtime.start(
                self.agents[plan.agent],
                plans.prompt(plan.name),
                turn_id=f"t{plan.name}",
                principal=plan.principal,
                conversation=plan.conversation,
                if_busy=plan.if_busy,
                budget=Budget(seconds=plan.seconds),
            )
        except Busy:
            self.mix["turn refused as busy"] += 1
            return
        self.mix["turn queued"] += turn.status == "queued"
        async with asyncio.TaskGroup() as group:
            group.create_task(self._decide(plan, turn))
            group.create_task(self._read(plan, turn))
            for move in plan.moves:
                group.create_task(self._move(plan, turn, move))
            result = await turn.result()
            if result.receipt is not None:
                self.note(plan.name, result.receipt)
            check_history(result.messages)

    def note(self, name, receipt):
        self.mix["receipt confirmed" if receipt.confirmed else "receipt unconfirmed"] += 1
        if receipt.confirmed:
            effects.mark(self.folder / name, f"confirmed {receipt.id}")

    async def _move(self, plan, turn, move):
        async with contextlib.aclosing(turn.events()) as events:
            async for event in events:
                if isinstance(event, move.moment):
                    break
            else:
                return
        await asyncio.sleep(move.delay_s)
        runtime = self.other if move.elsewhere else self.runtime
        if move.what.startswith("stop"):
            receipt = await runtime.cancel(
                event.call_id if move.what == "stop call" else turn.id,
                principal=plan.principal,
                after_step=move.urgency == "after_step",
                grace=move.urgency != "no_grace",
            )
            self.note(plan.name, receipt)
            if receipt.already_ended:
                self.mix["stop too late"] += 1
            elif move.elsewhere:
                self.mix[f"{move.what} from the second runtime"] += 1
            return
        handle = await runtime.turn(turn.id, principal=plan.principal)
        with contextlib.suppress(Conflict):
            await getattr(handle, move.what)("One more thing.")

    async def _decide(self, plan, turn):
        runtime = self.other if plan.decides_elsewhere else self.runtime
        async for event in turn.events():
            if isinstance(event, ev.ApprovalRequested) and plan.decision != "ignore":
                with contextlib.suppress(Conflict):
                    await getattr(runtime, plan.decision)(event.call_id, principal=plan.principal)

    async def _read(self, plan, turn):
        if plan.reader == "none":
            return
        if plan.reader in ("elsewhere", "leaves", "cancelled") and int(plan.name) % 2:
            turn = await self.other.turn(turn.id, principal=plan.principal)
            self.mix["reader in the second runtime"] += 1
        if plan.reader == "leaves":
            async for event in turn.events():
                if event.seq >= 3:
                    self.mix["reader dropped"] += 1
                    break  # Its generator is left to the garbage collector.
        elif plan.reader == "cancelled":
            try:
                await asyncio.wait_for(_read_all(turn, 0), 0.02)
            except TimeoutError:
                self.mix["reader cancelled"] += 1
        else:
            await _read_all(turn, 0.02 if plan.reader == "slow" else 0)
            self.mix["reader slow" if plan.reader == "slow" else "reader eager"] += 1


async def _read_all(turn, pause_s):
    seq, text = 0, ""
    async for event in turn.events():
        if event.seq:
            seq += 1
            require(event.seq == seq, "readers_miss_nothing", event)
        if isinstance(event, ev.TextDelta):
            text += event.text
        elif isinstance(event, ev.TextReset):
            text = ""
        elif isinstance(event, ev.ModelReplied | ev.ModelInterrupted):
            require(text == (event.message.text if event.message else ""), "deltas_add_up", text)
            text = ""
        if pause_s:
            await asyncio.sleep(pause_s)
    require(isinstance(event, ev.TurnEnded), "readers_miss_nothing", event)
