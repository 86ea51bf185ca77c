"""Converts the text, image and file parts of a request into Pullcord's messages."""

import base64
import itertools
import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PrivateAttr, model_validator
from pydantic_core import PydanticCustomError

from pullcord.core.errors import UsageError
from pullcord.core.messages import PDF, Attachment, Document, Image, UserMessage
from pullcord.core.text import storable
from pullcord.runtime.hosting.client_tools import MAX_CLIENT_TOOLS
from pullcord.turn.imported import as_user_message

_IMAGE_PREFIX = re.compile(r"data:(image/[a-z0-9.+-]{1,40});base64,")
_FILE_PREFIX = re.compile(r"data:([\w./+-]{0,120})(?:;[^;,]{1,60}){0,4};base64,", re.ASCII)
# A URL goes to the provider as it is. Other schemes would name its files, or our buckets.
_WEB = ("https://", "http://")
_MANY_FIELDS = 64


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _few_unknown_fields(cls, given: Any) -> Any:
        """Each is an error of its own, which is slow to make, and only one is reported."""
        if isinstance(given, dict) and len(given) > _MANY_FIELDS:
            return dict(itertools.islice(given.items(), _MANY_FIELDS))
        return given


def at_most(count: int, what: str) -> BeforeValidator:
    """Refuse a longer list or object before its items are validated, unlike `max_length`."""

    def check(given: Any) -> Any:
        if isinstance(given, list | dict) and len(given) > count:
            message = "A request can have at most {count} {what}"
            raise PydanticCustomError("too_long", message, {"count": count, "what": what})
        return given

    return BeforeValidator(check)


FEW_TOOLS = at_most(MAX_CLIENT_TOOLS, "tools")


class Resendable(Strict):
    id: str | None = Field(default=None, description="A resend with this id is stored once.")


class _Part(BaseModel):
    # Clients send back what they were given, with its ids and annotations.
    model_config = ConfigDict(strict=True, extra="ignore")


class TextPart(_Part):
    type: Literal["text", "input_text", "output_text"]
    text: str


class Referring(_Part):
    """A part that may name a stored file. The route looks that up, and calls `attach`."""

    file_id: str | None = Field(
        default=None, description="From /v1/files, for OpenAI's routes only."
    )
    _attached: Attachment | None = PrivateAttr(None)

    def attach(self, file: Attachment) -> None:
        self._attached = file


class ImageUrl(_Part):
    url: str


class ImagePart(Referring):
    type: Literal["image_url", "input_image"]
    image_url: str | ImageUrl | None = None


class File(Referring):
    file_data: str | None = Field(None, description="A PDF or a text, as base64 or a data: URL.")
    file_url: str | None = Field(None, description="Of a PDF. The provider fetches it.")
    filename: str | None = Field(None, max_length=255)


class InputFilePart(File):
    type: Literal["input_file"]


class FilePart(_Part):
    type: Literal["file"]
    file: File


_AnyPart = TextPart | ImagePart | InputFilePart | FilePart
Part = Annotated[_AnyPart, Field(discriminator="type")]
Content = str | Annotated[list[Part], Field(fail_fast=True)]


def user_message(content: Content | None, *, may_be_empty: bool = False) -> UserMessage:
    return as_user_message(_pieces(content), may_be_empty=may_be_empty)


def text_and_attachments(content: Content | None) -> tuple[str, tuple[Attachment, ...]]:
    pieces = _pieces(content)
    text = "\n".join(piece for piece in pieces if isinstance(piece, str))
    return text, tuple(piece for piece in pieces if not isinstance(piece, str))


def plain_text(content: Content | None) -> str:
    text, attachments = text_and_attachments(content)
    if attachments:
        raise UsageError("Only a user's message or a tool's result can hold an image or a file.")
    return text


def stored_files(content: Content | None) -> list[Referring]:
    """The parts that have nothing but the id of a stored file."""
    if not isinstance(content, list):
        return []
    files = (part.file if isinstance(part, FilePart) else part for part in content)
    named = (file for file in files if not isinstance(file, TextPart) and file.file_id is not None)
    return [
        f
        for f in named
        if not (f.image_url if isinstance(f, ImagePart) else f.file_data or f.file_url)
    ]


def _pieces(content: Content | None) -> list[str | Attachment]:
    return [content] if isinstance(content, str) else [_piece(part) for part in content or ()]


def _piece(part: _AnyPart) -> str | Attachment:
    if isinstance(part, TextPart):
        return part.text
    file = part.file if isinstance(part, FilePart) else part
    if file._attached is not None:
        return file._attached
    if isinstance(file, ImagePart):
        given = file.image_url
        return as_image(given.url if isinstance(given, ImageUrl) else given or "")
    return as_document(file)


def as_image(url: str) -> Image:
    if url.startswith(_WEB):
        return Image(url=url)
    if (match := _IMAGE_PREFIX.match(url)) and (data := _decoded(url[match.end() :])) is not None:
        return Image(data, match[1])
    raise UsageError("An image is an http(s) URL, or data:image/TYPE;base64,DATA.")


def as_document(file: File) -> Document:
    name = storable(file.filename or "")
    if (file.file_data is None) == (file.file_url is None):
        raise UsageError(
            "A file needs either file_data or file_url, or on OpenAI's routes a file_id."
        )
    if file.file_data is None:
        if not (file.file_url or "").startswith(_WEB):
            raise UsageError("A file_url is an http(s) URL.")
        return Document(name=name, url=file.file_url)
    match = _FILE_PREFIX.match(file.file_data)
    declared = match[1].lower() if match else ""
    if (data := _decoded(file.file_data[match.end() if match else 0 :])) is None:
        raise UsageError("A file's file_data is base64, or data:TYPE;base64,DATA.")
    return document_of(data, declared, name)


def document_of(data: bytes, declared: str, name: str) -> Document:
    # Browsers label text files in many ways, so the bytes decide. Document refuses other kinds.
    if declared == PDF or data.startswith(b"%PDF-"):
        return Document(data, PDF, name)
    return Document(data, declared if declared.startswith("text/") else "text/plain", name)


def _decoded(text: str) -> bytes | None:
    try:
        return base64.b64decode(text, validate=True)
    except ValueError:
        return None
