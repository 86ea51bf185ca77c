"""One process is killed in the middle of an order, and another finishes it. Nobody pays twice.

python examples/crash_and_resume.py
PULLCORD_MODEL=ollama:qwen3 python examples/crash_and_resume.py
"""

import asyncio
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from pullcord import Agent, Runtime, ToolContext, tool
from pullcord.testing import Call, Request, ScriptedModel, Step

FIRST_PROCESS = sys.argv[1:2] == ["--first"]


def charge(cents: int, ctx: ToolContext[Path]) -> str:
    """Charge the customer's card."""
    with open(ctx.deps / "charges.txt", "a") as charges:
        print(cents, file=charges)
    return "Charged."


@tool(idempotent=True)  # So a resume may run it again. Otherwise its outcome would be `unknown`.
def book_courier(ctx: ToolContext) -> str:
    """Book a courier. The courier's service ignores a key that it has seen."""
    print(f"Booking with the key {ctx.idempotency_key}", flush=True)
    if FIRST_PROCESS:
        ctx.cancel.wait()  # A slow service. The kill comes here.
    return "Booked."


def script(request: Request) -> Step:
    return [Call("charge", {"cents": 950}), Call("book_courier"), "Sent."][len(request.results)]


async def handle_order(folder: Path) -> None:
    with ScriptedModel(script) as scripted:
        model = os.environ.get("PULLCORD_MODEL") or scripted.model
        agent = Agent(model, name="shop", tools=[charge, book_courier])
        async with Runtime(folder / "journal.db") as runtime:
            if FIRST_PROCESS:
                prompt = "Charge 950 cents. Once that has worked, book a courier."
                turn = await runtime.start(agent, prompt, turn_id="order-17", deps=folder)
            else:
                for work in await runtime.work():
                    print(f"Found {work.kind} {work.name}: {work.status}")
                turn = await runtime.resume(agent, "order-17", deps=folder)
            result = await turn.result()
    print(f"{result.status}: {result.error or result.output}")


def main(folder: Path) -> None:
    charges = folder / "charges.txt"
    charges.touch()
    command = [sys.executable, __file__, "--first", folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as first:
        said = first.stdout.readline()
        first.kill()
    if not said.startswith("Booking"):
        sys.exit(f"The first process never began to book. {said}")
    print(f"{said}Killed the first process.")
    asyncio.run(handle_order(folder))
    print("Charges:", charges.read_text().split())


if __name__ == "__main__":
    if FIRST_PROCESS:
        asyncio.run(handle_order(Path(sys.argv[2])))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch))
