"""What a library does at the very moment when its call's scope closes."""

import asyncio

from pullcord.work.owned.origins import owner
from pullcord.work.owned.scope import Bystander
from tests.work.support import AMPLE_S, Flag, ended, stopped, submit

library = {"__name__": "library"}
exec(
    compile("def later(loop, it): return loop.call_later(60, it)", "/site-packages/it.py", "exec"),
    library,
)


async def test_work_that_begins_while_the_scope_is_closing_is_counted(executor):
    asked = []

    class Late(Bystander):
        def as_member(self):
            asked.append(self)

    class Starter(Bystander):
        def __init__(self, scope):
            self.scope = scope

        def as_member(self):
            self.scope.remove_bystander(self)
            self.scope.add_bystander("late", Late())

    async def work():
        scope = owner().scope
        scope.add_bystander(starter := Starter(scope), starter)

    await ended(submit(executor, work))
    assert asked


async def test_a_timer_that_goes_while_the_scope_is_closing_is_unseen(executor):
    began, timers = Flag(), []

    class Earlier(Bystander):
        def let_go(self):
            timers.pop().cancel()  # As when it fires, after which what it starts has no owner.

    async def work():
        owner().scope.add_bystander("earlier", Earlier())
        timers.append(library["later"](asyncio.get_running_loop(), print))
        began.set() or await asyncio.sleep(AMPLE_S)

    call = submit(executor, work)
    await began
    assert (await stopped(call)).unseen
