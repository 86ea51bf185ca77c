import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from pullcord.work.per_process import per_process
from tests.work.support import PATIENCE_S


def test_threads_that_ask_first_at_once_get_the_same_object():
    both = threading.Barrier(2, timeout=PATIENCE_S)
    get = per_process(lambda: [both.wait()])
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: get(), range(2))
    assert first is second is get()


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_a_forked_child_makes_its_own():
    get = per_process(object)
    parents = get()
    if (pid := os.fork()) == 0:
        os._exit(get() is parents or get() is not get())
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 0
