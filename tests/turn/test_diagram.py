from pullcord import Status
from pullcord.turn.fold import replay
from tests.simulation.world import World
from tests.turn import diagram


def test_the_page_is_not_stale():
    assert diagram.PAGE.read_text("utf-8") == diagram.current_page(), "Run `make docs`."


def test_it_has_every_stored_status_and_every_arrow_that_simulated_turns_take():
    drawn, taken = diagram.transitions(), set()
    for seed in range(200):
        world = World(seed)
        world.run()
        first, *rest = world.storage.log
        taken.update(diagram.changes(replay([first]), rest))
    assert len(taken) > 10 and taken <= drawn
    assert {status for arrow in drawn for status in arrow[:2]} == set(Status) - {Status.ORPHANED}
