"""Images in prompts. A prompt stays text: a marker, made from its content, holds an image's place.

So whatever compares, splits or rewrites prompts tells images apart without knowing of them. This
process keeps where each image is, and not its pixels.
"""

import base64
import functools
import hashlib
import io
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reinforge.core.errors import UserError
from reinforge.core.virtual_tokens import KEY_BITS

_MARKER = re.compile(rf"<image:([0-9a-f]{{{KEY_BITS // 4}}})>")


@dataclass(frozen=True)
class _Image:
    place: str  # an absolute path, or a `data:` URI
    digest: bytes
    size: tuple[int, int]


_known: dict[int, _Image] = {}


def register(place: str) -> str:
    """The image's marker. Raises OSError, which gives the cause, if it cannot be read."""
    content = _content(place)
    digest = hashlib.sha256(content).digest()
    key = int.from_bytes(digest[: KEY_BITS // 8])
    while key in _known and _known[key].digest != digest:
        key = (key + 1) % (1 << KEY_BITS)
    size = _known[key].size if key in _known else _decoded(content).size
    _known[key] = _Image(place, digest, size)
    return marker_of(key)


def split(text: str) -> list[str | int]:
    """The pieces of text, and between them the images' keys. An unknown marker is text."""
    pieces: list[str | int] = []
    start = 0
    for match in _MARKER.finditer(text):
        if (key := int(match[1], 16)) in _known:
            pieces += [text[start : match.start()], key]
            start = match.end()
    return [*pieces, text[start:]]


def keys_in(text: str) -> list[int]:
    return [piece for piece in split(text) if isinstance(piece, int)]


def places_in(text: str) -> list[str]:
    """Each image's path or `data:` URI, as an image column takes them."""
    return [_known[key].place for key in keys_in(text)]


def unknown_in(text: str) -> str | None:
    """A marker that was copied from another process, without its image."""
    return next((m[0] for m in _MARKER.finditer(text) if int(m[1], 16) not in _known), None)


def marker_of(key: int) -> str:
    return f"<image:{key:0{KEY_BITS // 4}x}>"


def size_of(key: int) -> tuple[int, int]:
    return _known[key].size


def any_known() -> bool:
    return bool(_known)


def copier() -> Callable[[], None]:
    """Called in another process, it makes the images that are known here known there."""
    return functools.partial(_add_known, dict(_known))


def _add_known(known: dict[int, _Image]) -> None:
    _known.update(known)


def load(key: int) -> Any:
    """As an RGB image of Pillow's, turned as its EXIF data says."""
    image = _known[key]
    try:
        content = _content(image.place)
    except OSError as error:
        raise UserError(f"{image.place} cannot be read any more ({error}). Restore it.") from None
    if hashlib.sha256(content).digest() != image.digest:
        raise UserError(f"{image.place} has changed since the data was read. Restore it.")
    return _decoded(content)


def as_uri(image: Any) -> str:
    """An image file's bytes, or an image of Pillow's, as text that JSON can hold."""
    if not isinstance(image, bytes | bytearray):
        with io.BytesIO() as file:
            _upright(image).save(file, "PNG", compress_level=1)
            image = file.getvalue()
    return "data:image/*;base64," + base64.b64encode(image).decode()


def _content(place: str) -> bytes:
    try:
        if place.startswith("data:"):
            return base64.b64decode(place.partition(",")[2])
        if not Path(place).is_file():
            raise OSError("there is no such file")
        return Path(place).read_bytes()
    except ValueError as error:
        raise OSError(str(error)) from None


def _decoded(content: bytes) -> Any:
    from PIL import Image, UnidentifiedImageError

    try:
        with Image.open(io.BytesIO(content)) as image:
            return _upright(image)
    except UnidentifiedImageError:
        raise OSError("it is in no known image format") from None
    except Exception as error:  # each of Pillow's decoders raises its own kinds
        raise OSError(str(error) or type(error).__name__) from None


def _upright(image: Any) -> Any:
    """In RGB, with anything transparent on white."""
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
