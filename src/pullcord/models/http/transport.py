"""The HTTP pool. Importing this module and making a `Network` are slow: do both in a thread."""

import asyncio
import base64
import contextlib
import os
import socket
import ssl
import urllib.request
from collections.abc import AsyncIterator, Mapping
from functools import lru_cache

import aiohttp
import certifi
from aiohttp.connector import Connection
from yarl import URL

from pullcord.core.errors import ErrorKind, UsageError
from pullcord.core.text import describe, one_line
from pullcord.models.faults.classify import redact
from pullcord.models.faults.faults import Fault
from pullcord.models.http.tap import Take, Tap
from pullcord.models.providers.providers import is_loopback, variable
from pullcord.models.wire.body import Body
from pullcord.work.pacing import Pacer

CONNECT_TIMEOUT_S = 20
REQUESTS_PER_PASS = 32
"""Thousands begun together would hold up the loop until all their connections had timed out."""
ERRORS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)
_MAX_PLAIN_BYTES = 2**20
"""aiohttp warns about a larger body that is given as bytes."""
_CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
_FRAMING_HEADERS = ("content-length", "transfer-encoding")


class Network:
    """The proxy and the trusted certificates for one base URL. It never changes once made.

    aiohttp can read the environment itself, but then does so in a thread for every request, and
    also sends whatever password ~/.netrc has for the host.
    """

    def __init__(self, base_url: str) -> None:
        url = URL(base_url)
        self.address = str(url.origin())
        self.loopback = is_loopback(url.host)
        self.proxy = None if self.loopback else _proxy(url)
        self.tls: ssl.SSLContext | bool = True
        if url.scheme == "https" or (self.proxy and self.proxy.scheme == "https"):
            self.tls = _tls_context(variable(*_CA_VARIABLES), variable("SSL_CERT_DIR"))

    def headers(self, given: Mapping[str, str]) -> dict[str, str]:
        """The headers to send for `given`, whose names are in lower case."""
        headers = {name: value for name, value in given.items() if name not in _FRAMING_HEADERS}
        if not "".join((*headers, *headers.values())).isprintable():
            raise UsageError(f"A header for {self.address} is not one line of text.")
        proxy, tunnelled = self.proxy, self.address.startswith("https:")
        if proxy and not tunnelled and (proxy.user or proxy.password):
            # Older versions of aiohttp send the login only with a connection's first request.
            login = f"{proxy.user or ''}:{proxy.password or ''}".encode()
            headers["proxy-authorization"] = f"Basic {base64.b64encode(login).decode()}"
        return headers

    def fault(self, error: BaseException, secrets: list[str]) -> Fault:
        """Classify one of `ERRORS`, with `secrets` removed from its text."""
        where = self.address
        if self.proxy:
            where += f" through the proxy {self.proxy.origin()}"
            secrets = [*secrets, self.proxy.password or "", self.proxy.raw_password or ""]
        retry, unreachable = True, True
        if isinstance(error, aiohttp.ClientConnectorCertificateError):
            reason = getattr(error.certificate_error, "verify_message", "")
            detail = f"the certificate of {where} is not trusted ({reason}); "
            detail += "if a private authority signed it, set SSL_CERT_FILE to that one's bundle"
            retry = False
        elif isinstance(error, aiohttp.ClientHttpProxyError):
            detail = f"cannot reach {where}: it answered {error.status}"
            retry = error.status >= 500
        elif isinstance(error, aiohttp.ClientConnectorError):
            refused = isinstance(error.os_error, ConnectionRefusedError)
            reason = "connection refused" if refused else error.strerror or describe(error.os_error)
            detail = f"cannot connect to {where} ({reason})"
        elif isinstance(error, aiohttp.ConnectionTimeoutError):
            detail = f"cannot connect to {where} within {CONNECT_TIMEOUT_S} s"
        else:
            detail, unreachable = f"the connection to {where} broke ({describe(error)})", False
        detail = one_line(redact(detail, secrets))
        return Fault(ErrorKind.TRANSPORT, detail, retry=retry, unreachable=unreachable)


class Response(aiohttp.ClientResponse):
    """A response whose `close` aborts an unfinished exchange, where aiohttp's would flush it.

    A plain close first sends what is buffered and then waits for the peer's TLS shutdown, so a
    server that has stopped reading would never see it. The response owns its connection, on the
    event loop, until its body ends. A cancel while the headers are awaited aborts that too.
    """

    _socket: asyncio.Transport | None = None
    _reusable = False
    _pid = 0

    async def start(self, connection: Connection) -> aiohttp.ClientResponse:
        protocol, self._socket = connection.protocol, connection.transport
        self._pid = os.getpid()
        await super().start(connection)
        # llama.cpp offers keep-alive and then closes the socket, at times under the next request.
        self._reusable = self.headers.get("server") != "llama.cpp" and not self._is_sending()
        if not self._reusable and protocol is not None:
            protocol.force_close()
            if self.content.is_eof():  # It is in the pool already, but nobody has run since.
                self._abort()
        return self

    @property
    def open_socket(self) -> asyncio.Transport | None:
        """The connection, while more of the body can come on it."""
        ours = self._socket
        return None if ours is None or ours.is_closing() or self.content.is_eof() else ours

    def close(self) -> None:
        # A reusable connection went back to the pool when the body ended, and may be another's.
        if self._reusable and self.content.is_eof():
            self.release()
        else:
            self._abort()
            super().close()

    def _is_sending(self) -> bool:
        ours = self._socket
        return ours is None or ours.is_closing() or ours.get_write_buffer_size() > 0

    def _abort(self) -> None:
        if self._socket is not None:
            if self._pid == os.getpid() and not self._socket.is_closing():
                _shut_down(self._socket)
            self._socket.abort()
            self._socket = None


def _shut_down(transport: asyncio.Transport) -> None:
    """End the connection itself. A close would not, while a forked child has a copy of it."""
    with contextlib.suppress(OSError):
        borrowed = socket.socket(fileno=transport.get_extra_info("socket").fileno())
        try:
            borrowed.shutdown(socket.SHUT_RDWR)
        finally:
            borrowed.detach()


class Pool:
    """The connections of one runtime, on its event loop. A stop closes only that call's own.

    It keeps no cookies and follows no redirects, and aiohttp never resends a POST.
    """

    errors = ERRORS

    def __init__(self) -> None:
        self._pacer = Pacer(REQUESTS_PER_PASS)
        self._session = aiohttp.ClientSession(
            # No limit: a turn has one request in flight at most, and the runtime bounds turns.
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            response_class=Response,
            timeout=aiohttp.ClientTimeout(total=None, connect=CONNECT_TIMEOUT_S),
        )

    async def post(
        self, network: Network, url: str, headers: Mapping[str, str], body: Body
    ) -> aiohttp.ClientResponse:
        """Send a request, and return once its headers are in. A cancel aborts the connection."""
        await self._pacer.wait()
        if self._session.closed:
            raise aiohttp.ClientConnectionError("The runtime has closed.")
        # Recorders such as vcrpy know both of these kinds of body, and give their own response.
        size = body.size()
        data = body.whole() if size <= _MAX_PLAIN_BYTES else _in_pieces(body)
        return await self._session.post(
            URL(url, encoded=url.isascii()),
            data=data,
            headers={**network.headers(headers), "content-length": str(size)},
            allow_redirects=False,
            proxy=network.proxy,
            ssl=network.tls,
        )

    async def read(self, response: aiohttp.ClientResponse, take: Take) -> None:
        """Give `take` each piece of the body, until that ends or `take` wants no more."""
        wants_more, body = True, response.content
        if isinstance(response, Response) and (connection := response.open_socket):
            wants_more = await Tap(connection, body, take).read()
        while wants_more and (data := await body.readany()):
            wants_more = take(data)

    async def close(self) -> None:
        await self._session.close()


async def _in_pieces(body: Body) -> AsyncIterator[bytes]:
    for piece in body.pieces():
        yield piece
        await asyncio.sleep(0)  # A socket that keeps up would never let the loop run.


def _proxy(url: URL) -> URL | None:
    proxies = urllib.request.getproxies()
    address = proxies.get(url.scheme) or proxies.get("all")
    if not address or urllib.request.proxy_bypass(f"{url.host}:{url.port}"):
        return None
    try:
        proxy = URL(address if "://" in address else f"http://{address}")
    except ValueError:
        proxy = URL()
    if proxy.scheme not in ("http", "https") or not proxy.host:
        raise UsageError(
            f"The proxy for {url.host} is not an http or https URL; "
            f"set {url.scheme.upper()}_PROXY to one, or add the host to NO_PROXY."
        )
    return proxy


@lru_cache(maxsize=8)
def _tls_context(bundle: str | None, folder: str | None) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=bundle, capath=folder)
    except OSError as error:
        name = next((name for name in _CA_VARIABLES if os.environ.get(name)), "SSL_CERT_DIR")
        raise UsageError(
            f"Cannot load the certificates in {bundle or folder} ({error.strerror}); check {name}."
        ) from None
    if not (bundle or folder) and not context.cert_store_stats()["x509_ca"]:
        # Python's own installer for macOS comes with no certificates.
        context.load_verify_locations(certifi.where())
    context.set_alpn_protocols(["http/1.1"])
    return context
