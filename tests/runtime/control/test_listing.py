import asyncio

from pullcord import Agent, Runtime, Status
from pullcord.journal.tables.dispatched import Terms, Ticket
from pullcord.runtime.hosting import hosting
from pullcord.testing import Call, ScriptedModel


async def test_the_calls_of_a_worker_that_has_gone_are_not_listed_as_running(other):
    entered = asyncio.Event()

    async def wait():
        entered.set()
        await asyncio.Event().wait()

    def dispatch_and_lose_the_lease(store):
        (row,) = store.active(None)
        store.dispatched.add(Ticket(row.key, "ticket", "queue", 0, Terms()))
        store.leases.renew(row.owner, -3600)

    with ScriptedModel([Call("wait")]) as scripted:
        async with Runtime(lease=3600) as worker:  # So that it does not renew meanwhile.
            await worker.start(Agent(scripted.model, tools=[wait]), "Go")
            await entered.wait()
            assert [item.status for item in await other.work()] == [Status.RUNNING] * 2
            journal = await hosting.journal_of(other)
            await journal.write(dispatch_and_lose_the_lease)
            listed = [(item.status, item.owner) for item in await other.work()]
    assert listed == [(Status.QUEUED, None), (Status.ORPHANED, None)]
