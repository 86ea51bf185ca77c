import threading
import weakref

import pytest

from pullcord.work.jobs.announcement import Announcement


@pytest.mark.parametrize("asked", [False, True], ids=["no future", "a future"])
def test_a_listener_that_raises_is_logged_and_keeps_no_other_from_hearing(asked, caplog):
    announcement, heard = Announcement(), []
    announcement.listen(lambda _: 1 / 0)
    announcement.listen(heard.append)
    assert not (asked and announcement.future.done())
    announcement.make("end")
    assert heard == ["end"]
    assert "ZeroDivisionError" in caplog.text


def test_listeners_and_the_futures_callbacks_are_called_in_the_order_of_their_adding():
    announcement, heard = Announcement(), []
    announcement.listen(lambda _: heard.append(1))
    announcement.listen(lambda _: heard.append(2))
    announcement.future.add_done_callback(lambda _: heard.append(3))
    announcement.listen(lambda _: heard.append(4))
    announcement.make("end")
    announcement.listen(lambda _: heard.append(5))
    assert heard == [1, 2, 3, 4, 5]


def test_a_listener_finds_the_future_done():
    announcement, found = Announcement(), []
    announcement.listen(lambda _: found.append(announcement.future.result(0)))
    announcement.make("end")
    assert found == ["end"]


@pytest.mark.parametrize("asked", [False, True], ids=["no future", "a future"])
def test_it_lets_go_of_its_listeners(asked):
    announcement, listener = Announcement(), lambda _: None
    announcement.listen(listener)
    assert not (asked and announcement.future.done())
    held, listener = weakref.ref(listener), None
    announcement.make("end")
    assert held() is None


def test_whoever_races_with_the_value_gets_it_once():
    for _ in range(200):
        announcement, heard = Announcement(), []
        maker = threading.Thread(target=announcement.make, args=["end"])
        announcement.listen(heard.append)
        maker.start()
        announcement.listen(heard.append)
        future = announcement.future
        announcement.listen(heard.append)
        maker.join()
        assert (future.result(0), heard) == ("end", ["end"] * 3)
