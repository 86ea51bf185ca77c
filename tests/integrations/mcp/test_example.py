import subprocess
import sys

import pytest

from tests.tools.mcp.support import ROOT


@pytest.mark.slow
def test_the_example_runs(tmp_path):
    example = ROOT / "examples/mcp_stop.py"
    run = subprocess.run([sys.executable, example], cwd=tmp_path, capture_output=True, text=True)
    assert run.stdout.splitlines() == [
        "The client saw bank_crawl: unknown",
        "The client saw bank_transfer: unknown",
        "On the server, the crawl: stopped",
        "On the server, the ledger: debit credit",
    ], run.stderr
