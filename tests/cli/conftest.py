import contextlib

import pytest

from pullcord.testing import ScriptedModel
from tests.cli.support import Running


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("PYTHONUTF8", "1")
    for name in ("PULLCORD_MODEL", "PULLCORD_BASE_URL", "PULLCORD_DEBUG", "NO_COLOR"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path


@pytest.fixture
def model(monkeypatch):
    """Starts a scripted model and makes it the command's default."""
    with contextlib.ExitStack() as stack:

        def serve(*steps):
            scripted = stack.enter_context(ScriptedModel(steps))
            monkeypatch.setenv("PULLCORD_MODEL", "compatible:scripted")
            monkeypatch.setenv("PULLCORD_BASE_URL", scripted.base_url)
            return scripted

        yield serve


@pytest.fixture
def start():
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **how: stack.enter_context(
            contextlib.closing(Running(arguments, **how))
        )
