"""The ASGI application: the routes of every protocol, behind the guard."""

import contextlib
import functools
import importlib.metadata
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from pullcord.core.durations import seconds
from pullcord.core.errors import PullcordError, UsageError
from pullcord.models import Model
from pullcord.runtime.api.agent import Agent
from pullcord.runtime.api.runtime import Runtime
from pullcord.runtime.hosting import hosting
from pullcord.runtime.hosting.service import Service
from pullcord.runtime.telemetry.switch import tracers
from pullcord.server import console
from pullcord.server.forwarding import Forwarded
from pullcord.server.http import schema
from pullcord.server.http.access import Access, Caller, Identify
from pullcord.server.http.errors import as_api_error
from pullcord.server.http.guard import Guard, Limits, path_in_app
from pullcord.server.http.replies import error_reply, json_reply
from pullcord.server.http.request_context import TURN_HEADER
from pullcord.server.lifecycle import AppLifecycle
from pullcord.server.protocols.ag_ui import routes as ag_ui
from pullcord.server.protocols.native import (
    branching,
    history,
    operations,
    stewardship,
    turns,
    waits,
)
from pullcord.server.protocols.openai import chat, files, repeats, responses
from pullcord.server.protocols.vercel import routes as vercel
from pullcord.server.telemetry import metrics

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider

DRAIN_S = 20.0
PUBLIC_PATHS = ("/health",)
"""What may be read without a key. The rules on `Host` and `Origin` still hold."""


def create_app(
    agents: Agent[Any] | Sequence[Agent[Any]],
    *,
    runtime: Runtime | None = None,
    steward: Model | str | None = None,
    deps: Callable[[str], Any] | None = None,
    hosts: Iterable[str] = (),
    origins: Iterable[str] = (),
    identify: Identify | None = None,
    limits: Limits | None = None,
    drain: float = DRAIN_S,
    otel: "bool | TracerProvider" = False,
) -> "App":
    """An ASGI application that serves `agents`, each under its name.

    Args:
        runtime: It stays yours to close. By default the app has one on the default journal.
        steward: A model for the agent `steward`, which is served only if this is given.
        deps: From a principal to the `deps` of its turn, plain or async. A resume calls it again.
        hosts: The names that the app answers to, besides loopback and its own address.
        origins: The other sites whose pages may call it, such as "https://app.example.com".
        identify: Your own sign-in, in place of API keys: from a request to a `Caller` or None.
        drain: The seconds that running turns get to end by themselves at shutdown.
        otel: True makes spans on the global tracer provider; or pass the provider to use.
    """
    seconds("drain=", drain, zero=True)
    if limits is not None and not isinstance(limits, Limits):
        raise UsageError(f"limits= takes a Limits(...), not {type(limits).__name__}.")
    for name, function in {"deps": deps, "identify": identify}.items():
        if function is not None and not callable(function):
            raise UsageError(f"{name}= takes a function, not {type(function).__name__}.")
    limits, used = limits or Limits(), runtime or Runtime()
    if deps is not None and hosting.outbox_of(used) is not None:
        raise UsageError("Workers run this runtime's turns, so give deps= to the Worker.")
    served, variants = hosting.by_name(agents), {}
    if steward is not None:
        agent, variants["steward"] = stewardship.steward_variant(used, steward)
        served = hosting.by_name([*served.values(), agent])
    service = Service(used, served, variants, deps=deps, max_turns=limits.turns)
    observers = tracers(otel)
    access = Access(used, hosts=hosts, origins=origins, identify=identify)
    return App(service, access, limits, observers, drain_s=drain, owns_runtime=runtime is None)


class App:
    """The application that `create_app` gives. Run it with any ASGI server, or mount it.

    A mounted app is told of neither start-up nor shutdown, so enter it in the host's lifespan:
    `async with app`. Entering resumes background turns, and leaving drains. Without that it opens
    on its first request, and never drains.
    """

    def __init__(
        self,
        service: Service,
        access: Access,
        limits: Limits,
        observers: Sequence[hosting.Observer],
        *,
        drain_s: float,
        owns_runtime: bool,
    ) -> None:
        measures = metrics.Metrics()
        self._lifecycle = AppLifecycle(
            service,
            access,
            [measures.observe, *observers],
            drain_s=drain_s,
            owns_runtime=owns_runtime,
        )
        routes = self._routes(measures)
        self._guard: ASGIApp = Guard(
            routes,
            access,
            limits,
            is_public=_is_public,
            lane_of=_lane_of,
            refuse=_refusal,
            form_paths=[files.PATH],
        )
        if access.origins:
            self._guard = CORSMiddleware(
                self._guard,
                allow_origins=sorted(access.origins),
                allow_methods=["*"],
                allow_headers=["*"],
                allow_credentials=True,
                expose_headers=[TURN_HEADER, "retry-after"],
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            try:
                await self._lifecycle.open()
            except Exception as error:
                await _refusal(path_in_app(scope), error)(scope, receive, send)
                return
        await self._guard(scope, receive, send)

    def use_chat(self, request: Request, *, principal: str, agent: str | None = None) -> Response:
        """The response to `useChat`, for a route of your own that has signed `principal` in.

        A path that ends in `/ID/stream`, `/ID/messages` or `/ID/cancel` is answered as that route
        of ours is. `agent` names one of several. A disconnect leaves the turn running.
        """
        return self._forward(request, "chat", principal, agent)

    def ag_ui(self, request: Request, *, principal: str, agent: str | None = None) -> Response:
        """Like `use_chat`, for AG-UI and its `/ID/cancel`. A disconnect stops the turn."""
        return self._forward(request, "ag-ui", principal, agent)

    def _forward(self, request: Request, route: str, principal: str, agent: str | None) -> Response:
        if agent is None:
            agent, *others = self._lifecycle.service.agents
            if others:
                raise UsageError(f"Say which agent= answers: {', '.join([agent, *others])}.")
        return Forwarded(self, request, f"/v1/agents/{agent}/{route}", Caller(principal))

    async def __aenter__(self) -> Self:
        try:
            await self._lifecycle.open()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        """A cancel cuts the drain short, and takes effect once what was left is recorded."""
        await self._lifecycle.close()

    def _routes(self, measures: metrics.Metrics) -> FastAPI:
        @contextlib.asynccontextmanager
        async def lifespan(_: FastAPI) -> AsyncIterator[None]:
            async with self:
                yield

        api = FastAPI(
            title="Pullcord",
            version=importlib.metadata.version("pullcord"),
            lifespan=lifespan,
            openapi_url=None,
            redirect_slashes=False,
            telemetry={"logs": False, "operation_spans": False},  # Its logs could quote a body.
            generate_unique_id_function=lambda route: route.name,
        )
        api.state.service, api.state.access = self._lifecycle.service, self._lifecycle.access
        api.state.metrics, api.state.refusals = measures, repeats.Refusals()
        for kind in (PullcordError, RequestValidationError, HTTPException, Exception):
            api.add_exception_handler(kind, _refuse)
        for module in (
            chat,
            responses,
            files,
            turns,
            waits,
            branching,
            history,
            operations,
            stewardship,
            metrics,
        ):
            api.include_router(module.router)
        for module in (vercel, ag_ui, console):
            api.include_router(module.router)
        document = functools.cache(lambda: schema.document(api, PUBLIC_PATHS))

        @api.get("/openapi.json", include_in_schema=False)
        async def openapi(request: Request) -> Response:
            prefix = request.scope.get("root_path")
            return json_reply(document() | ({"servers": [{"url": prefix}]} if prefix else {}))

        return api


def lifecycle_of(app: App) -> AppLifecycle:
    """The internal side of an `App`."""
    return app._lifecycle


async def _refuse(request: Request, error: Exception) -> Response:
    return _refusal(path_in_app(request.scope), error)


def _refusal(path: str, error: Exception) -> Response:
    """The error, in the shape that the clients of that path read."""
    match path.split("/"):
        case ["", "v1", "agents", _, "chat", *_]:
            return vercel.refusal(as_api_error(error))
        case ["", "v1", "agents", _, "ag-ui", *_]:
            return ag_ui.refusal(as_api_error(error))
    return error_reply(error)


def _is_public(path: str) -> bool:
    return path in PUBLIC_PATHS or console.serves(path)


def _lane_of(path: str) -> str:
    """Requests that end other requests' waits must not be crowded out by those."""
    if path.startswith("/v1/cancel/") or path.endswith("/cancel"):
        return "stop"
    if path.startswith(("/v1/approvals", "/v1/questions")) or path.endswith("/resume"):
        return "answer"
    return ""
