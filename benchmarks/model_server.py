"""The scripted model, in a process of its own so that its CPU is not counted.

The first prompt is the script: `steps N`, `chunks N`, `paced N`, `hold`, or `call NAME JSON`.
"""

import contextlib
import subprocess
import sys

from pullcord.testing import Call, Hold, Say, ScriptedModel

PACE_S = 0.001


def step(request):
    verb, _, rest = request.messages[0].text.partition(" ")
    done = len(request.results)
    if verb == "steps" and done < int(rest):
        return Call("quick", {"n": done}, id=f"call_{done}")
    if verb == "chunks":
        return Say("word " * int(rest))
    if verb == "paced":
        return Say("word " * int(rest), pace=PACE_S)
    if verb == "hold":
        return ["Once upon", Hold()]
    if verb == "call" and not done:
        return Call(*rest.split(" ", 1))
    return "done"


@contextlib.contextmanager
def model_server(*, lean=False):
    """Yields the base URL. The lean one is `benchmarks.lean_server`."""
    command = [sys.executable, "-m", "benchmarks.lean_server" if lean else __name__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        yield server.stdout.readline().decode().strip()


if __name__ == "__main__":

    def forgetful(request):
        scripted.requests.clear()
        return step(request)

    with ScriptedModel(forgetful) as scripted:
        print(scripted.base_url, flush=True)
        sys.stdin.read()
