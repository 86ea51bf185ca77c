import subprocess

from pullcord.work.interrupt.safe_points import When
from tests.work.owned import stress_nesting, stress_sharing
from tests.work.support import until


def test_randomly_nested_work_is_never_falsely_confirmed():
    tally = stress_nesting.run(range(40))
    assert tally.false == [] and tally.kinds["confirmed"] > 10


async def test_the_judge_catches_work_that_goes_on(tmp_path):
    (path := tmp_path / "marks").touch()
    with subprocess.Popen(["sh", "-c", stress_nesting.shell_loop(path)]) as loop:
        await until(path.read_text)
        assert "process" in await stress_nesting.what_goes_on(path, None)
        loop.kill()


def test_random_stops_harm_nothing_that_is_shared():
    assert stress_sharing.run(range(60)) == []


def test_the_checks_catch_a_wait_that_is_cut_anywhere(monkeypatch):
    monkeypatch.setattr("pullcord.work.interrupt.safe_points.at_wait", lambda *_, **__: When.NOW)
    monkeypatch.setattr("pullcord.work.interrupt.interrupt.Interrupt.answered", False)
    assert "its cleanup was cut" in stress_sharing.run(range(3))[0]


def test_the_timers_of_the_stop_itself_are_not_taken_for_a_librarys():
    # In these, a task waits to be cancelled after its parent, and ends before its timer fires.
    tally = stress_nesting.run([14, 83, 182] * 2)
    assert [receipt for *_, receipt in tally.unconfirmed if "timers" in receipt] == []
