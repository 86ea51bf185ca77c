"""Keeps the whole of a result that is too long to send, and loads it for the model to read."""

import asyncio
import dataclasses
import logging
from collections.abc import Callable
from concurrent.futures import Future

from msgspec.structs import replace

from pullcord.core import events as ev
from pullcord.core import media
from pullcord.core.messages import AssistantMessage, Message, ToolMessage
from pullcord.core.model import ModelRequest
from pullcord.core.text import Excerpt, clip, one_line
from pullcord.journal import Store
from pullcord.runtime.execution.hooks import HookDidNotPass, HookRunner
from pullcord.runtime.execution.info import TurnInfo
from pullcord.runtime.execution.turn_log import TurnLog
from pullcord.tools.results import MAX_RESULT_CHARS, ToolError
from pullcord.turn.compaction.limits import Limits
from pullcord.turn.compaction.sizes import BYTES_PER_TOKEN
from pullcord.turn.shortened import LISTED_IDS, exchange_of
from pullcord.work.owned.origins import detached

Ended = ev.CallEnded | ev.WorkSettled
_MIN_PAGE_SIZE, _MAX_PAGE_SIZE = 400, 20_000
logger = logging.getLogger("pullcord")


def sent_part(text: str, excerpt: Excerpt | None = None) -> str:
    """What the model is sent of a result's text. `excerpt` is the tool's own choice, if any."""
    if excerpt is not None:
        # If a hook has changed the text, the excerpt may hold what it removed.
        text = (
            str(excerpt) if text == excerpt.whole else clip(text, max(len(excerpt), _MIN_PAGE_SIZE))
        )
    return clip(text, MAX_RESULT_CHARS)


def request_size(info: TurnInfo, log: TurnLog) -> int | None:
    """Roughly how many bytes a request may have, if the model's window is known."""
    limits = Limits(info.agent.model.context_window, info.agent.model.max_output_tokens)
    tokens = limits.under(log.transcript.view.overflow if log.transcript else None).budget
    return tokens and tokens * BYTES_PER_TOKEN


class LongResults:
    """Writes and reads the conversation's rows of `results`.

    It owns nothing that changes. `keep` is for any thread, and the rest for the turn's loop. The
    partial result of a stopped call is kept like any other.
    """

    def __init__(self, info: TurnInfo, log: TurnLog, hooks: HookRunner) -> None:
        self._info, self._log, self._hooks = info, log, hooks

    def keep(self, event: Ended, sent: str, record: Callable[[Ended], None]) -> None:
        """Store the event's text, which has passed the hooks, and then `record` it with `sent`."""
        row, driver = self._info.row, self._log.driver
        work_id = event.call_id if isinstance(event, ev.CallEnded) else event.work_id

        def put(store: Store) -> bool:
            # A replaced owner writes nothing, and a deleted turn gets no row that would outlive it.
            if (now := store.turn_again(row)) is None or now.epoch != row.epoch:
                return False
            store.results.make_room(row.principal, row.conversation, len(event.text))
            store.results.put(row.key, work_id, event.text, store.now())
            return True

        def shortened(*, kept: bool) -> Ended:
            return dataclasses.replace(event, text=sent, kept_chars=len(event.text) if kept else 0)

        def written(write: Future[bool]) -> None:
            if error := write.exception():
                logger.warning("The whole result of %s is not kept: %s", work_id, error)
            record(shortened(kept=not error and write.result()))

        write = driver.journal.submit(put)
        if driver.retired:  # Nothing would keep the journal open for a second write after this.
            record(shortened(kept=True))
        else:
            write.add_done_callback(written)

    async def load(self, id: str, call_id: str) -> str:
        """The whole of a result that the model was told it can read. Raises `ToolError`."""
        transcript, info = self._log.transcript, self._info
        assert transcript is not None
        source = transcript.shortened.get(id)
        past = self._log.whole_past if transcript.forgotten else None
        if past and (source is None or source.index < transcript.forgotten):
            with detached():  # The journal's threads and connections are not this call's.
                replaying = asyncio.ensure_future(past.read())
            transcript = await replaying
            transcript.extend(self._log.driver.events)
        if (source := transcript.shortened.get(id)) is None:
            known = ", ".join(list(transcript.shortened)[-LISTED_IDS:])
            raise ToolError(f"No result has the id {one_line(id, 80)!r}. The latest are: {known}.")
        prompt, call, result = exchange_of(source, transcript.messages)
        if work_id := source.work_id:
            with detached():
                reading = asyncio.ensure_future(
                    self._log.driver.journal.read(
                        lambda store: store.results.get(info.principal, info.conversation, work_id)
                    )
                )
            if (text := await reading) is None:
                raise ToolError("That result is no longer kept. Make its call again if you may.")
            result = replace(result, text=text)
        # The hook sees it whole and as its own tool's, since it would not know half of a secret.
        messages: list[Message] = [*prompt, AssistantMessage((call,)), result]
        if "before_model" in self._hooks.stages and media.digests(media.in_messages(messages)):
            journal, key = self._log.driver.journal, self._log.driver.key
            with detached():
                loading = asyncio.ensure_future(
                    journal.read(lambda store: store.media.whole_messages(key, messages))
                )
            messages = await loading
        request = ModelRequest(messages=messages, instructions=info.instructions)
        try:
            request = await self._hooks.apply("before_model", request, call_id)
        except HookDidNotPass as error:
            raise ToolError(f"That result is withheld: {error}") from None
        for message in request.messages:
            if isinstance(message, ToolMessage) and message.tool_call_id == call.id:
                return message.text
        raise ToolError("That result is withheld.")

    def page_size(self) -> int:
        """In bytes: about a quarter of what a request may hold."""
        if (size := request_size(self._info, self._log)) is None:
            return _MAX_PAGE_SIZE
        return min(max(size // 4, _MIN_PAGE_SIZE), _MAX_PAGE_SIZE)
