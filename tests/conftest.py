import gc
import logging
import os
import signal
import subprocess

import pytest
import trustme

from pullcord import Runtime
from pullcord.cli.app import run_command


def pytest_addoption(parser):
    parser.addoption(
        "--postgres", action="store_true", help="Give the tests their journal in PostgreSQL."
    )
    parser.addoption("--quick", action="store_true", help="Leave out the tests marked slow.")
    parser.addoption("--slow", action="store_true", help="Run only the tests marked slow.")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the cycle collector off the million objects of the modules that the tests import.

    Each full collection would otherwise pause the test that it falls in for up to a second.
    """
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(config, items):
    for option, marker in [("--postgres", "sqlite"), ("--quick", "slow")]:
        if config.getoption(option):
            items[:] = [item for item in items if not item.get_closest_marker(marker)]
    if config.getoption("--slow"):
        items[:] = [item for item in items if item.get_closest_marker("slow")]


def pytest_configure():
    # Without bytecode, each interpreter that a test starts would compile all that it imports.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    # Run with `&` or nohup, the suite inherits these as ignored, and so would every program that
    # a test starts and then signals.
    for name, handler in [("SIGINT", signal.default_int_handler), ("SIGHUP", signal.SIG_DFL)]:
        number = getattr(signal, name, None)
        if number is not None and signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, handler)


@pytest.fixture(scope="session")
def postgres():
    """Shared, so a test that stops its server starts one of its own."""
    from tests.cluster.postgres import Postgres

    with Postgres(fsync=False) as server:
        yield server


@pytest.fixture(autouse=True)
def journal_path(request, tmp_path, monkeypatch):
    """Every test has a default journal of its own, so none touches the user's."""
    path = tmp_path / "journal.db"
    if request.config.getoption("--postgres"):
        path = request.getfixturevalue("postgres").emptied()
    monkeypatch.setenv("PULLCORD_JOURNAL", str(path))
    monkeypatch.setenv("PULLCORD_SNAPSHOTS", str(tmp_path / "snapshots"))
    return path


@pytest.fixture(scope="session")
def one_certificate(tmp_path_factory):
    path = tmp_path_factory.mktemp("authority") / "certificate.pem"
    trustme.CA().cert_pem.write_to_path(path)
    return path


@pytest.fixture(autouse=True)
def no_public_authorities(request, one_certificate, monkeypatch):
    """Loopback needs none, and each HTTP client and each import of aiohttp would load them all."""
    if not request.node.get_closest_marker("install"):  # Those download packages.
        monkeypatch.setenv("SSL_CERT_FILE", str(one_certificate))


@pytest.fixture
async def runtime():
    async with Runtime() as runtime:
        yield runtime


@pytest.fixture
async def other():
    """A second runtime, which reaches the first only through the journal."""
    async with Runtime() as runtime:
        yield runtime


@pytest.fixture
def here(capsys, monkeypatch):
    """Runs a command that attends no turn in this process, which saves starting Python."""
    monkeypatch.setattr(logging, "lastResort", logging.lastResort)

    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            run_command(list(arguments))
        return subprocess.CompletedProcess(arguments, ended.value.code, *capsys.readouterr())

    return run
