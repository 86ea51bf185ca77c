"""Connects, reads and writes on blocking sockets, with or without TLS, that end on a stop.

A plain socket is polled together with a descriptor that the stop makes readable, so only the
waiter is woken. If the call had a request on the connection, that is then shut down: the peer
learns that nobody waits, and no later user can take the reply for its own.
"""

import contextlib
import errno
import inspect
import math
import os
import select
import socket
import sys
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary, ref

from pullcord.core.errors import Cancelled
from pullcord.work.owned import libraries
from pullcord.work.owned.owned_thread import SLICE_S, OwnedThread, monotonic, running

_Call = Callable[..., Any]
_DONT_WAIT = getattr(socket, "MSG_DONTWAIT", 0)

_requests: "WeakKeyDictionary[socket.socket, ref[OwnedThread]]" = WeakKeyDictionary()
"""Who last sent on each socket."""


def wrap_receive(receive: _Call, flags_at: int | None) -> _Call:
    """`flags_at` is the position of the argument that can say not to wait."""

    def waking_receive(sock: socket.socket, *args: Any, **kwargs: Any) -> Any:
        if (thread := running.thread) is not None and _blocks(sock, socket.SO_RCVTIMEO):
            positional = args[flags_at] if flags_at is not None and len(args) > flags_at else 0
            if args[:1] != (0,) and not kwargs.get("flags", positional) & _DONT_WAIT:
                _await(thread, sock, _deadline(sock), writing=False)
        return receive(sock, *args, **kwargs)

    return waking_receive


def wrap_send(send: _Call, *, whole: bool) -> _Call:
    """`whole` is true for `sendall`."""

    def waking_send(sock: socket.socket, data: Any, flags: int = 0) -> Any:
        if (thread := running.thread) is None or not _may_cut_a_write(sock) or flags & _DONT_WAIT:
            return send(sock, data, flags)
        if not inspect.ismethoddescriptor(send):  # Another's wrapper, which must not be passed by.
            thread.check()
            _requests[sock] = ref(thread)
            return send(sock, data, flags)
        give_up_at, sent = _deadline(sock), 0
        with memoryview(data) as view, view.cast("B") as octets:
            while True:
                _await(thread, sock, give_up_at, writing=True, midway=sent > 0)
                _requests[sock] = ref(thread)
                with contextlib.suppress(BlockingIOError):
                    sent += socket.SocketType.send(sock, octets[sent:], flags | _DONT_WAIT)
                    # Without a timeout, `send` too returns only when it has sent everything.
                    if sent >= len(octets) or not (whole or give_up_at == math.inf):
                        return None if whole else sent

    return waking_send


def wrap_connect(connect: _Call, *, raises: bool) -> _Call:
    """`raises` is false for `connect_ex`, which returns the error's number."""

    def waking_connect(sock: socket.socket, address: Any) -> Any:
        if (thread := running.thread) is None or not _blocks(sock, socket.SO_SNDTIMEO):
            return connect(sock, address)
        thread.check()
        # Another's wrapper, such as a guard on addresses, must not be passed by.
        if sock.family not in (socket.AF_INET, socket.AF_INET6) or not inspect.ismethoddescriptor(
            connect
        ):
            return connect(sock, address)
        give_up_at, timeout_s = _deadline(sock), sock.gettimeout()
        sock.settimeout(0)
        try:
            number = socket.SocketType.connect_ex(sock, address)
        finally:
            sock.settimeout(timeout_s)
        if number in (errno.EINPROGRESS, errno.EWOULDBLOCK):
            _requests[sock] = ref(thread)
            try:
                _await(thread, sock, give_up_at, writing=True)
            except TimeoutError:
                if raises:
                    raise
                return errno.EWOULDBLOCK
            number = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            del _requests[sock]
        if number and raises:
            raise OSError(number, os.strerror(number))
        return None if raises else number

    return waking_connect


def wrap_tls(operation: _Call, *, writing: bool) -> _Call:
    """OpenSSL waits in C even after a poll, as for half a record. Only a shutdown ends that."""

    def waking_operation(sock: Any, *args: Any, **kwargs: Any) -> Any:
        if (thread := running.thread) is None or not _blocks(sock, socket.SO_RCVTIMEO):
            return operation(sock, *args, **kwargs)
        if writing and _is_multiplexed():
            return operation(sock, *args, **kwargs)
        if writing:
            # A stop that is already due ends a handshake below, which tells the waiting peer too.
            if operation.__name__ != "do_handshake":
                thread.check()
            _requests[sock] = ref(thread)
        elif not sock.pending():
            _await(
                thread, sock, _deadline(sock), writing=False, timeout="The read operation timed out"
            )
            if _is_multiplexed():
                return operation(sock, *args, **kwargs)
        value, error, aborted = thread.call_abortable(
            lambda: operation(sock, *args, **kwargs), lambda: _shut_down(sock)
        )
        if aborted:  # The end-of-file that it may have read is ours, not the peer's.
            raise thread.interrupt.cancelled()
        if error is not None:
            raise error
        return value

    return waking_operation


def _await(
    thread: OwnedThread,
    sock: socket.socket,
    give_up_at: float,
    *,
    writing: bool,
    midway: bool = True,
    timeout: str = "timed out",
) -> None:
    """Wait until the socket is ready, or raise as its timeout or a stop requires."""
    descriptor, wake = sock.fileno(), thread.wake_descriptor()

    def is_ready(seconds: float) -> bool:
        if not hasattr(select, "poll"):
            watched = [descriptor]
            return any(
                select.select(*(([], watched) if writing else (watched, [])), watched, seconds)
            )
        poll = select.poll()
        poll.register(descriptor, select.POLLOUT if writing else select.POLLIN)
        if wake is not None and seconds > SLICE_S:  # After a stop it stays readable.
            poll.register(wake, select.POLLIN)
        return any(ready == descriptor for ready, _ in poll.poll(math.ceil(seconds * 1000)))

    left_s = None if give_up_at == math.inf else give_up_at - monotonic()
    ring = None if wake is None else thread.wake_by_descriptor
    try:
        has_asked = _has_asked(thread, sock)
        ready = thread.wait(is_ready, left_s, ring, for_reply=has_asked, for_input=True)
    except Cancelled:
        is_stream = sock.type == socket.SOCK_STREAM
        if midway and is_stream and _has_asked(thread, sock) and not _is_multiplexed():
            _shut_down(sock)
            libraries.recover_from_cut_wait()
        raise
    if not ready:
        raise TimeoutError(timeout)


def _has_asked(thread: OwnedThread, sock: socket.socket) -> bool:
    return (sender := _requests.get(sock)) is not None and sender() is thread


def _shut_down(sock: socket.socket) -> bool:
    with contextlib.suppress(OSError):
        socket.SocketType.shutdown(sock, socket.SHUT_RDWR)
    return True


def _blocks(sock: socket.socket, kernel_timeout: int) -> bool:
    """Whether an operation may wait, and by a limit that Python knows of."""
    if (timeout_s := sock.gettimeout()) == 0 or sock.fileno() < 0:
        return False
    return timeout_s is not None or not any(sock.getsockopt(socket.SOL_SOCKET, kernel_timeout, 16))


def _may_cut_a_write(sock: socket.socket) -> bool:
    return bool(_DONT_WAIT) and _blocks(sock, socket.SO_SNDTIMEO) and not _is_multiplexed()


def _deadline(sock: socket.socket) -> float:
    timeout_s = sock.gettimeout()
    return math.inf if timeout_s is None else monotonic() + timeout_s


def _is_multiplexed() -> bool:
    """Whether the connection carries others' requests too, as HTTP/2 does."""
    frame: Any = sys._getframe(1)
    while frame is not None:
        if str(frame.f_globals.get("__name__")).endswith((".http2", ".http2.connection")):
            return True
        frame = frame.f_back
    return False
