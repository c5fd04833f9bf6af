"""Checks a file that an owner attaches. One bad image in a conversation makes the API refuse every later request."""

import re
from dataclasses import dataclass
from io import BytesIO

import anyio

from hopd.api.fields import MIB
from hopd.api.steering import MAX_ATTACHMENT, WithAnAttachment
from hopd.core.errors import OptionError

MAX_IMAGE = 5 * MIB * 3 // 4
"""Anthropic's API takes 5 MiB of base64."""
MAX_SIDE = 8000
_MEDIA_TYPES = {"PNG": "image/png", "JPEG": "image/jpeg", "GIF": "image/gif", "WEBP": "image/webp"}
_AN_IMAGES_NAME = re.compile(r"\.(png|jpe?g|gif|webp)$", re.IGNORECASE)
_LONGEST_NAME = 200


@dataclass(frozen=True)
class Attachment:
    name: str
    content: bytes
    media_type: str | None
    """The type of an image that a model can see, or None for any other file."""


async def attachment_of(request: WithAnAttachment) -> Attachment | None:
    if request.attach is None and request.attachment is None:
        return None
    name = re.split(r"[/\\]", request.attach or "")[-1]
    content = request.attachment or b""
    if name in ("", ".", "..") or not name.isprintable() or len(name.encode()) > _LONGEST_NAME:
        raise OptionError("attach", f"needs a file's name, of up to {_LONGEST_NAME} bytes", "write it as crash.log")
    if not content:
        raise OptionError("attach", "was given an empty file", f"send its content too, as in: < {name}")
    if len(content) > MAX_ATTACHMENT:
        raise OptionError("attach", f"takes up to {MAX_ATTACHMENT // MIB} MiB", "copy a larger file to /wrk with scp")
    return Attachment(name, content, await anyio.to_thread.run_sync(_media_type_of, name, content))


def _media_type_of(name: str, content: bytes) -> str | None:
    """Goes by the content, since the API refuses an image whose stated type is wrong."""
    from PIL import Image, UnidentifiedImageError  # Most daemons never need it.

    too_large = OptionError(
        "attach", f"takes an image of up to {MAX_IMAGE / MIB} MiB and {MAX_SIDE} pixels a side", "scale it down"
    )
    damaged = OptionError("attach", f"was given {name}, which is not a whole image", "save it again as PNG or JPEG")
    try:
        with Image.open(BytesIO(content), formats=list(_MEDIA_TYPES)) as image:
            if len(content) > MAX_IMAGE or max(image.size) > MAX_SIDE:
                raise too_large
            image.load()
            return _MEDIA_TYPES.get(image.format or "", "image/jpeg")  # A camera's JPEG may be called MPO.
    except UnidentifiedImageError:
        if _AN_IMAGES_NAME.search(name):
            raise damaged from None
        return None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise too_large from None
    except (OSError, SyntaxError, ValueError):
        raise damaged from None
