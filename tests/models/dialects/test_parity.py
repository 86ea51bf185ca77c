import os
import subprocess
import sys

import pytest

from pullcord.models.providers.providers import PROVIDERS
from pullcord.testing.wires.registry import WIRES
from tests.models.dialects import parity


def test_every_provider_has_a_row_on_every_axis():
    assert parity.MATRIX.keys() == PROVIDERS.keys() == WIRES.keys()
    for provider, cells in parity.MATRIX.items():
        assert tuple(cells) == parity.AXES
        for axis, claim in cells.items():
            assert claim.witness or (axis == "quota" and PROVIDERS[provider].local)


@pytest.mark.slow
def test_pytest_still_collects_every_witness():
    rows = parity.MATRIX.items()
    witnesses = {c.test_id(provider) for provider, row in rows for c in row.values()} - {None}
    files = sorted({witness.partition("::")[0] for witness in witnesses})
    collected = subprocess.run(
        [sys.executable, "-m", "pytest", "--collect-only", "-q", "-p", "no:cacheprovider", *files],
        cwd=parity.ROOT,
        env={**os.environ, "PYTEST_ADDOPTS": ""},
        capture_output=True,
        text=True,
        check=True,
    )
    assert witnesses - set(collected.stdout.splitlines()) == set()


def test_the_page_is_not_stale():
    assert parity.PAGE.read_text("utf-8") == parity.page(), "Run `make docs`."
