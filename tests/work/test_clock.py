import threading
from concurrent.futures import ThreadPoolExecutor

from pullcord.work import clock


def test_threads_that_ask_first_at_once_get_the_same_clocks(monkeypatch):
    clock.all_clocks()
    both, make = threading.Barrier(2), clock._Clocks.__new__

    def slowly(*parts):
        both.wait(30)
        return make(*parts)

    pid, asking, getpid = object(), threading.local(), clock.os.getpid
    monkeypatch.setattr(clock._Clocks, "__new__", slowly)
    monkeypatch.setattr(clock.os, "getpid", lambda: getattr(asking, "pid", None) or getpid())
    with ThreadPoolExecutor(2, initializer=lambda: setattr(asking, "pid", pid)) as pool:
        first, second = pool.map(lambda _: clock.all_clocks(), range(2))
    assert first is second
