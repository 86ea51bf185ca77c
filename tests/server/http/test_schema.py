import os
import subprocess
import sys

import httpx2
import pytest

from tests.server.support import Process


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(tmp_path, stage):
    (tmp_path / "pullcord.toml").write_text("[steward]\nenabled = false\n")
    # Real names and ids, so that requests get past the look-ups.
    (tmp_path / "schemathesis.toml").write_text(
        '[dictionaries.agents]\nvalues = ["helper"]\n'
        '[dictionaries.ids]\nvalues = ["known", "known.1", "known.model1"]\n'
        "[parameters]\n"
        '"body.model" = { dictionary = "agents", probability = 0.9 }\n'
        '"body.agent" = { dictionary = "agents", probability = 0.9 }\n'
        '"body.prompt" = { dictionary = "agents", probability = 0.9 }\n'
        '"body.input" = { dictionary = "agents", probability = 0.9 }\n'
        '"path.name" = { dictionary = "agents", probability = 0.9 }\n'
        '"path.id" = { dictionary = "ids", probability = 0.7 }\n'
    )
    with Process(tmp_path, stage) as server:
        known = {"agent": "helper", "prompt": "Go", "turn_id": "known"}
        httpx2.post(f"{server.url}/v1/turns", json=known, trust_env=False).raise_for_status()
        run = subprocess.run(
            [
                *(sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"),
                *("--checks", "not_a_server_error,response_schema_conformance"),
                *("--phases", "fuzzing", "--mode", "all", "--seed", "7"),
                *("--max-examples", os.environ.get("PULLCORD_FUZZ_EXAMPLES", "6")),
            ],
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
    assert run.returncode == 0, run.stdout + run.stderr
    assert len(stage.requests) > 1 and "Traceback" not in server.log.read_text()
