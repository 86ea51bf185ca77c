"""Who may take a cluster's empty seat."""

import pytest

from pullcord.journal.owners import new_owner
from pullcord.steward import Node
from pullcord.steward.nodes.roll import Bid, Member, Roll


def bid(rank=(0, 1), *, holds=False, asked=True, serial=0):
    return Bid(node=Node(owner="host:1", holds=holds), rank=rank, asked=asked, serial=serial)


@pytest.mark.parametrize(
    ("mine", "other", "at_once", "after_deferring"),
    [
        pytest.param(bid(), bid(), True, True, id="a tie"),
        pytest.param(bid(), bid(None), True, True, id="the other cannot start anything"),
        pytest.param(bid(), bid((1, 0)), True, True, id="the other has failed"),
        pytest.param(bid(), bid((0, 0)), False, True, id="the other has a better candidate"),
        pytest.param(bid(), bid(None, serial=7), False, True, id="the other has old preferences"),
        pytest.param(bid(), bid(None, holds=True), False, False, id="the other holds it"),
        pytest.param(bid(None), bid(None), False, False, id="it cannot start anything"),
        pytest.param(bid(asked=False), bid(None), False, False, id="nobody needs it"),
        pytest.param(bid(serial=7), bid(None), False, False, id="it has old preferences"),
    ],
)
def test_to_whom_the_seat_falls(mine, other, at_once, after_deferring):
    roll = Roll("local", None, {"other": Member(new_owner(), other)})
    assert roll.falls_to(mine, defers=True) is at_once
    assert roll.falls_to(mine, defers=False) is after_deferring
