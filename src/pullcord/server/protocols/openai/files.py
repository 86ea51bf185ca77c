"""`/v1/files`: images and documents that a client stores, to name them by `file_id`."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query
from starlette.responses import Response

from pullcord.core import ids
from pullcord.core.durations import NEVER
from pullcord.core.errors import NotFound, UsageError
from pullcord.core.messages import Attachment, Document, Image
from pullcord.core.text import one_line
from pullcord.journal import Store
from pullcord.journal.tables.uploads import Upload
from pullcord.runtime.api.runtime import lifecycle_of
from pullcord.runtime.control.deleting import Deletion, Remnant, Traces
from pullcord.server.http.content import Referring, document_of
from pullcord.server.http.errors import ApiError, unsupported
from pullcord.server.http.forms import FormField, form_fields
from pullcord.server.http.replies import json_reply
from pullcord.server.http.request_context import Context, RequestContext
from pullcord.server.http.schema import returns

PATH = "/v1/files"
MAX_FILES, MAX_STORED_BYTES = 1000, 2**30
"""Of one principal."""
MAX_NAMED_BYTES = 64 * 2**20
"""Of one request, or a small one could name a large file without end."""
_PURPOSES = ("user_data", "vision", "assistants")
_SECONDS = "expires_after[seconds]"
_FIELDS = ("file", "purpose", "expires_after[anchor]", _SECONDS)
_IMAGES = {b"\x89PNG": "png", b"\xff\xd8\xff": "jpeg", b"GIF8": "gif"}

router = APIRouter(prefix=PATH, tags=["openai"])


@router.post("", openapi_extra=returns(None))
async def create_file(context: Context) -> Response:
    """Store an image, a PDF or a text. The body is a form with `file` and `purpose`."""
    request, who = context.request, context.caller.principal
    form = form_fields(request.headers.get("content-type", ""), await request.body())
    if unknown := [name for name in form if name not in _FIELDS]:
        raise unsupported(unknown[0], "")
    if "file" not in form or "purpose" not in form or form["purpose"].text not in _PURPOSES:
        raise UsageError(f"The form needs a file, and a purpose: {', '.join(_PURPOSES)}.")
    file, life_s = form["file"], _life_s(form.get(_SECONDS))
    name, digest = one_line(file.filename, 255), hashlib.sha256(file.data).digest()
    kind = _image_type(file.data) or document_of(file.data, file.media_type, name).media_type

    def write(store: Store) -> Upload:
        now, size = store.now(), len(file.data)
        expiry = NEVER if life_s is None else now + life_s
        # Ids sort by time, so that a listing can go on after a file that has been deleted.
        id = ids.new_id(f"file_{int(now * 1e6):014x}")
        upload = Upload(id, name, form["purpose"].text, kind or "", size, now, expiry, digest)
        store.uploads.add(who, upload, file.data)
        kept = store.uploads.of(who, now)
        if len(kept) > MAX_FILES or sum(each.size for each in kept) > MAX_STORED_BYTES:
            limits = f"{MAX_FILES} files and {MAX_STORED_BYTES >> 20} MiB"
            raise ApiError(413, "too_many_files", f"You can store {limits}; delete some first.")
        return upload

    return json_reply(_described(await context.service.journal.write(write)))


@router.get("", openapi_extra=returns(None))
async def list_files(
    context: Context,
    after: str | None = None,
    purpose: str | None = None,
    order: Literal["asc", "desc"] = "desc",
    limit: Annotated[int, Query(ge=1, le=10_000)] = MAX_FILES,
) -> Response:
    who = context.caller.principal
    uploads = await context.service.journal.read(lambda s: s.uploads.of(who, s.now()))
    uploads.sort(key=lambda each: each.id, reverse=order == "desc")
    if after is not None:
        uploads = [u for u in uploads if (u.id < after if order == "desc" else u.id > after)]
    data = [_described(each) for each in uploads if purpose in (None, each.purpose)]
    return json_reply({"object": "list", "data": data[:limit], "has_more": len(data) > limit})


@router.get("/{id}", openapi_extra=returns(None))
async def get_file(id: str, context: Context) -> Response:
    who = context.caller.principal
    return json_reply(_described(await context.service.journal.read(lambda s: _find(s, who, id))))


@router.get("/{id}/content", openapi_extra=returns(None))
async def get_file_content(id: str, context: Context) -> Response:
    """Its bytes, under a type that no browser runs."""
    who = context.caller.principal
    data = await context.service.journal.read(lambda s: _data(s, who, _find(s, who, id)))
    return Response(data, media_type="application/octet-stream")


@router.delete("/{id}", openapi_extra=returns(None))
async def delete_file(id: str, context: Context) -> Response:
    """A conversation that used the file keeps its own copy, which `pullcord.remnants` names."""
    who = context.caller.principal

    def write(store: Store) -> Traces:
        upload = _find(store, who, id)
        store.uploads.delete(who, id)
        return Traces(files={(who, upload.digest)})

    remnants: list[Remnant] = []
    deletion = Deletion(await lifecycle_of(context.runtime).ready())
    await deletion.follow(await context.service.journal.write(write))
    await context.service.finish(deletion.finish(remnants.append, deleted_any=True))
    deleted = {"id": id, "object": "file", "deleted": True}
    return json_reply(deleted | {"pullcord": {"remnants": remnants}})


async def attach(context: RequestContext, parts: Sequence[Referring]) -> None:
    """Give each part the stored file that it names."""
    who = context.caller.principal

    def read(store: Store) -> dict[str, Attachment]:
        uploads = _by_id(store, who)
        named = [_among(uploads, part.file_id or "") for part in parts]
        if sum(each.size for each in named) > MAX_NAMED_BYTES:
            message = f"The files that a request names can have {MAX_NAMED_BYTES >> 20} MiB in all."
            raise ApiError(413, "body_too_large", message)
        return {each.id: _attachment(each, _data(store, who, each)) for each in set(named)}

    found = await context.service.journal.read(read) if parts else {}
    for part in parts:
        part.attach(found[part.file_id or ""])


def _find(store: Store, principal: str, id: str) -> Upload:
    return _among(_by_id(store, principal), id)


def _by_id(store: Store, principal: str) -> dict[str, Upload]:
    return {each.id: each for each in store.uploads.of(principal, store.now())}


def _among(uploads: Mapping[str, Upload], id: str) -> Upload:
    if (found := uploads.get(id)) is None:
        raise NotFound(f"There is no file {id!r:.80}.")
    return found


def _data(store: Store, principal: str, upload: Upload) -> bytes:
    if (data := store.uploads.data(principal, upload.id)) is None:
        raise NotFound(f"The file {upload.id!r} has just been deleted.")
    return data


def _attachment(upload: Upload, data: bytes) -> Attachment:
    if upload.media_type.startswith("image/"):
        return Image(data, upload.media_type)
    return Document(data, upload.media_type, upload.name)


def _image_type(data: bytes) -> str | None:
    """The bytes decide, since a client that uploads from memory gives neither name nor type."""
    if data[:4] == b"RIFF" and data[8:12] == b"WEBP":
        return "image/webp"
    return next((f"image/{kind}" for mark, kind in _IMAGES.items() if data.startswith(mark)), None)


def _life_s(field: FormField | None) -> int | None:
    if field is not None and not (
        field.data.isdigit() and len(field.data) < 10 and int(field.data)
    ):
        raise UsageError("expires_after.seconds must be a whole number from 1 to 999999999.")
    return None if field is None else int(field.data)


def _described(upload: Upload) -> dict[str, Any]:
    return {
        "id": upload.id,
        "object": "file",
        "filename": upload.name,
        "purpose": upload.purpose,
        "bytes": upload.size,
        "status": "processed",
        "created_at": int(upload.created_at),
        "expires_at": None if upload.expires_at == NEVER else int(upload.expires_at),
    }
