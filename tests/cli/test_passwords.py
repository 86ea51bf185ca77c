"""No password of a URL or a connection string is shown, however it is written or misplaced."""

import subprocess
import sys
import traceback
from pathlib import Path

import psutil
import pytest

from pullcord import Agent, Model, PullcordError, Runtime
from pullcord.cluster import Temporal
from pullcord.core.passwords import without_passwords
from tests.cli.support import until
from tests.cluster.postgres import free_port

HOST = f"127.0.0.1:{free_port()}"
URL = f"postgresql://app:hunter2@{HOST}/db"
DSN = "host=127.0.0.1 password=hunter2"
LOCATIONS = [
    URL,
    *(URL.replace("hunter2", f"hunter2{each}hunter2") for each in "@/ %#?:'"),
    URL.replace("hunter2", "12/hunter2"),
    URL.replace(":hunter2", "%3Ahunter2"),
    URL.replace("hunter2", "hunter2" * 30),
    *(
        URL.replace("postgresql://", each)
        for each in ("", "postgres//", "postgresql:/", "mysql://")
    ),
    *(f"{each}{URL}" for each in ("jdbc:", "DATABASE_URL=", '"', "app:hunter2@")),
    *(f"postgresql://{HOST}/db{each}password=hunter2" for each in ("?", "&", ";", " ", "?ssl")),
    f"postgresql://{HOST}/db?sslmode=require&password=hunter2&nonsense",
    DSN,
    "sslmode=require password = 'hunter2 hunter2' host=127.0.0.1",
    "Server=127.0.0.1;Pwd=hunter2",
]


def complaint(done):
    assert done.returncode
    return done.stdout + done.stderr


def shown(error):
    return repr(error) + "".join(traceback.format_exception(error))


def portless(text):
    """A test's id, which has to be the same in each of pytest's workers."""
    return text.replace(HOST, "host")


@pytest.mark.parametrize("location", LOCATIONS, ids=portless)
async def test_a_journal_that_cannot_be_opened(location, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for given in (location, Path(location)):
        with pytest.raises(PullcordError) as raised:
            async with Runtime(given):
                pass
        assert "hunter2" not in shown(raised.value)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("secret", [URL, DSN, URL.replace("hunter2", "hunter2" * 30)], ids=portless)
@pytest.mark.parametrize(
    "line",
    [
        "{}",
        "ps {}",
        "ps --journal {}",
        "ps --jornal={}",
        "cancel {}",
        "cancel turn --timeout {}",
        "export {}",
        "keys {}",
        "copy {} --journal {}",
        "run {} Hi",
        "run --model {} Hi",
        "run --model compatible:name --base-url {} Hi",
        "serve {}",
    ],
)
def test_a_command_that_is_given_one_in_any_place(line, secret, here):
    said = complaint(here(*(word.format(secret) for word in line.split())))
    assert "rror" in said and "hunter2" not in said


@pytest.mark.parametrize("location", [URL, DSN, f"app:hunter2@{HOST}/db"], ids=portless)
def test_the_doctor(location, here):
    said = complaint(here("doctor", "--journal", location))
    assert "problem" in said and "hunter2" not in said


@pytest.mark.parametrize(
    "misuse",
    [
        Temporal,
        Model,
        Agent,
        lambda url: Model("compatible:name", base_url=url),
        lambda url: Runtime(default_stop=url),
        lambda url: Runtime(lease=url),
    ],
)
@pytest.mark.parametrize(
    "url", [URL, f"https://app:hunter2@{HOST}/v1", f"https://hunter2@{HOST}/v1"], ids=portless
)
def test_another_argument_that_is_given_one(misuse, url):
    with pytest.raises(PullcordError) as raised:
        misuse(url)
    assert "hunter2" not in shown(raised.value)


@pytest.mark.parametrize(
    "text",
    [
        "The journal postgresql://app@db:5432/agents cannot be reached; tell ops@example.com.",
        "Try http://127.0.0.1:8080/v1, http://[::1]:80 or 'http://localhost:8080'.",
        "See https://example.com/@app, https://example.com?to=ops@example.com or ssh://git@host.",
        "postgresql://app@one,two:5432,5433/db",
        "vertex:claude@20250101 is not for operator:alice@example.com at C:/data/journal.db",
    ],
)
def test_what_holds_no_password_is_kept(text):
    assert without_passwords(text) == text


@pytest.mark.parametrize(
    "path",
    ["runs//2026-01-01T10:00:00", "user=ann/journal.db", "runs/10:00/ann@example.com/j.sqlite3"],
)
def test_a_path_that_only_looks_like_a_database_is_a_file(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert Runtime(path).journal == str(tmp_path / path)


def test_a_running_command_hides_it_from_the_list_of_processes(tmp_path):
    (tmp_path / "slow.py").write_text("import sys; open('argv', 'w').write(sys.argv[-1]); input()")
    command = [sys.executable, "-m", "pullcord", "run", "slow:agent", "Hi", "--journal", URL]
    with subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.PIPE) as process:
        try:
            assert until(lambda: (file := tmp_path / "argv").exists() and file.read_text()) == URL
            listed = psutil.Process(process.pid).cmdline()
        finally:
            process.kill()
    assert listed == [*command[:-1], URL.replace("hunter2", "*******")]
