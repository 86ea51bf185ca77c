"""The workflow of one turn. It knows the turn's ticket, and nothing else of it.

Running workflows are replayed against this code, so a change to its steps needs a new name.
"""

import asyncio
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy

NAME = "pullcord.turn"
ATTEND = "pullcord.attend"
STOP = "pullcord.stop"
HEARTBEAT_TIMEOUT_S = 3.0
_FOR_EVER = timedelta(days=3650)


@workflow.defn(name=NAME)
class TurnWorkflow:
    @workflow.run
    async def run(self, ticket: str) -> None:
        attending = workflow.start_activity(
            ATTEND,
            ticket,
            start_to_close_timeout=_FOR_EVER,
            heartbeat_timeout=timedelta(seconds=HEARTBEAT_TIMEOUT_S),
            retry_policy=RetryPolicy(timedelta(seconds=0.1), backoff_coefficient=1),
        )
        try:
            await asyncio.shield(attending)
        except asyncio.CancelledError:
            # Cancelling the activity would wait for a heartbeat. A local activity needs neither
            # that nor a free slot, and the journal takes the stop to wherever the turn is.
            await workflow.execute_local_activity(
                STOP,
                ticket,
                start_to_close_timeout=timedelta(seconds=30),
                retry_policy=RetryPolicy(
                    timedelta(seconds=0.2), maximum_interval=timedelta(seconds=5)
                ),
            )
            await attending  # So that Temporal shows it as cancelled only once it has ended.
            raise
