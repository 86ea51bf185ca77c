"""Generators that only an error keeps open, through the variables in its traceback."""

import contextlib
import gc
import traceback

from pullcord.work.owned.scope import Scope


def release_if_stopped(scope: Scope, error: BaseException) -> None:
    """Without a stop there is no receipt to keep true, and an error tracker wants the variables."""
    if scope.signal.reason is not None:
        release_frames(error)


def release_frames(error: BaseException) -> None:
    """Drop the variables of the finished frames of an error and of all the errors behind it.

    A suspended generator among them runs its cleanup now, and not after its call is said to have
    ended. The tracebacks still print as before.
    """
    pending: list[BaseException | None] = [error]
    seen: dict[int, BaseException] = {}
    while pending:
        if (each := pending.pop()) is None or id(each) in seen:
            continue
        seen[id(each)] = each
        pending += each.__cause__, each.__context__
        if isinstance(each, BaseExceptionGroup):
            pending += each.exceptions
        for frame, _ in traceback.walk_tb(each.__traceback__):
            # The collector tracks only a finished frame. To clear a suspended one would close it,
            # and it may be that of a shared client which has passed the error on.
            if gc.is_tracked(frame):
                with contextlib.suppress(RuntimeError):
                    frame.clear()
