"""The model calls of one turn."""

import math
from collections.abc import Awaitable, Callable
from typing import Any

from pullcord.core.errors import ModelError
from pullcord.core.events import Event
from pullcord.core.messages import AssistantMessage
from pullcord.core.model import ModelObserver, ModelRequest, Purpose, Reply
from pullcord.models.clock import Clock
from pullcord.models.faults.faults import Fault
from pullcord.models.http.outgoing import RequestWatcher
from pullcord.models.http.route import Route
from pullcord.models.recovery.call import Call


class ModelSession:
    """Makes the model calls of one turn, one at a time.

    It owns the turn's routes, in the order in which to try them, and the call in flight, on the
    event loop. After a stop, `whole` and `partial` give what that call had received.
    """

    def __init__(
        self,
        routes: Callable[[], Awaitable[list[Route]]],
        clock: Clock,
        deadline: float | None,
        watcher: RequestWatcher | None,
    ) -> None:
        self._find_routes = routes
        self._routes: list[Route] = []
        self._clock = clock
        self._watcher = watcher
        self._deadline = math.inf if deadline is None else deadline
        self._call: Call | None = None

    async def ask(
        self, request: ModelRequest, observer: ModelObserver, purpose: Purpose = Purpose.TURN
    ) -> Reply:
        """Get one reply, retrying, parking and falling back as needed.

        Raises `ModelError` when that gives up, and `ContextOverflow` at once. Cancelling the task
        closes the connection or ends the wait, and records the attempt in flight. It then waits
        only if another node relays the request, for that node to confirm the close.
        """
        self._call = None
        self._routes = self._routes or await self._find_routes()
        call = self._call = Call(
            self._routes, request, observer, purpose, self._clock, self._deadline, self._watcher
        )
        route, reply = await call.run()
        self._call = None  # Its response and draft would stay for as long as the tools run.
        if route is not self._routes[0]:
            # The turn stays with a fallback that works, rather than wait out the first each step.
            self._routes.remove(route)
            self._routes.insert(0, route)
        return reply

    async def fit(
        self, request: ModelRequest, record: Callable[[Event], None] | None
    ) -> ModelRequest:
        """Leave out the attachments that the first model has no room for. They may be references.

        `ask` does so too, for each model that it tries, but needs the data of all of them.
        """
        self._routes = self._routes or await self._find_routes()
        return self._routes[0].fitter.fit(request, record)

    def drop_requests(self) -> None:
        """Free the latest request and the encoded history. No call may be in flight."""
        self._routes, self._call = [], None

    def whole(self) -> Reply | None:
        """Return the latest call's reply, if all of it had arrived when the call was cancelled."""
        return self._call.attempt.reply if self._call and self._call.attempt else None

    def partial(self) -> AssistantMessage | None:
        """Return the text and reasoning that the latest call streamed and did not withdraw."""
        return self._call.attempt.partial() if self._call and self._call.attempt else None

    def enforces_only_without_tools(self, schema: dict[str, Any]) -> bool:
        """Whether forbidding calls would hold the model that answered last to `schema`."""
        return bool(self._routes) and self._routes[0].encoder.enforces_only_without_tools(schema)

    def give_up(self, error: ModelError) -> None:
        """Count an overflow that compaction could not cure against the endpoint's breaker."""
        if self._call and self._call.overflowed:
            fault = Fault(error.kind, "the last request was too large even after compaction")
            self._call.overflowed.endpoint.breaker.failed(fault, self._clock.now())
