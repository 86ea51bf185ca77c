"""The time that a stop gives to own code which a library is calling."""

import gc
import time

import backoff
import pytest

from pullcord.core.errors import Cancelled
from pullcord.work.cancel import CancelSignal
from pullcord.work.interrupt.interrupt import MOMENT_S, Interrupt
from pullcord.work.interrupt.own_code import OwnCode
from tests.work.support import PATIENCE_S


class SlowGarbage:
    """A cycle that makes a collection as slow as it is in a large process."""

    def __init__(self):
        self.cycle = self

    def __del__(self):
        until = time.thread_time() + 2 * MOMENT_S
        while time.thread_time() < until:
            pass


def stop_during(steps):
    """Stop a tool just as a library's callback begins `steps`."""

    def callback():
        interrupt.arm()
        steps()
        return True

    def work():
        backoff.on_predicate(backoff.constant)(callback)()
        pytest.fail("The tool went on after the stop.")

    interrupt = Interrupt(OwnCode(work), CancelSignal())
    with pytest.raises(Cancelled):
        interrupt.run(work)


def test_a_pause_for_garbage_collection_does_not_cut_a_short_callback():
    finished = []

    def steps():
        garbage = [SlowGarbage()]
        gc.collect(garbage.clear() or 2)  # On one line, or a young collection could take it first.
        finished.append(True)

    stop_during(steps)
    assert finished


def test_a_callback_that_keeps_collecting_is_cut():
    def steps():
        give_up = time.monotonic() + PATIENCE_S
        while time.monotonic() < give_up:
            gc.collect()
        pytest.fail("The callback was never cut.")

    stop_during(steps)
