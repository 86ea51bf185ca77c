import shutil

import pytest

from tests.steward.support import Engines


@pytest.fixture(autouse=True)
def engines(tmp_path, monkeypatch):
    """No test here can find a real engine, the user's models, or the real hub."""
    programs = tmp_path / "bin"
    programs.mkdir()
    (programs / "sleep").symlink_to(shutil.which("sleep"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(programs))
    monkeypatch.setenv("PULLCORD_MODELS", str(tmp_path / "models"))
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    for name in ("PULLCORD_MODEL", "PULLCORD_CONFIG", "HF_TOKEN", "HF_HUB_CACHE"):
        monkeypatch.delenv(name, raising=False)
    return Engines(tmp_path)


@pytest.fixture(autouse=True)
def brisk(monkeypatch):
    """Pauses that set only the pace. No verdict depends on them."""
    for name in (
        "keeping.keeper.TICK_S",
        "keeping.status_store.POLL_S",
        "engine.watch.LOOK_EVERY_S",
        "engine.watch.RECHECK_S",
    ):
        monkeypatch.setattr(f"pullcord.steward.{name}", 0.04)
    monkeypatch.setattr("pullcord.steward.engine.child.GRACE_S", 0.1)
