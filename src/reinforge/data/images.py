"""A row's images: from its image column into its prompt."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from reinforge.config.settings.data import SourceSettings
from reinforge.core import images
from reinforge.core.cells import cell_at, structured
from reinforge.core.column_names import find_column
from reinforge.core.errors import UserError, suggest
from reinforge.core.messages import as_messages
from reinforge.core.records import Prompt
from reinforge.data.columns import names_in

PLACEHOLDER = "<image>"
_NAMES = ("image", "images", "image_path", "image_file")
_IMAGE = re.compile(r"data:image/|.*\.(png|jpe?g|gif|webp|bmp|tiff?|avif|p[pgb]m)$", re.IGNORECASE)
log = logging.getLogger("reinforge")


def undecoded(rows: Any) -> Any:
    """A `datasets` data set that gives its images as the files that they are."""
    for name, feature in (getattr(rows, "features", None) or {}).items():
        inner = getattr(feature, "feature", feature)  # of a list
        if type(inner).__name__ == "Image":
            files = type(inner)(decode=False)
            rows = rows.cast_column(name, files if inner is feature else [files])
    return rows


def with_images_as_text(
    row: dict[str, Any], settings: SourceSettings, origin: str
) -> dict[str, Any]:
    """The row with each image as a path or a `data:` URI, so that JSON can keep it."""
    in_memory = not isinstance(settings.source, str | os.PathLike)
    for name, cell in row.items():
        named = name == settings.image_column or name.casefold() in _NAMES
        try:
            if named or not isinstance(cell, str | int | float | list | None):
                row[name] = _as_text(cell, named, in_memory)
        except (OSError, ValueError) as error:
            raise _unreadable(origin, "the image", error) from None
    return row


def choose_image_column(
    head: Sequence[Mapping[str, Any]], settings: SourceSettings, source: str
) -> str | None:
    """The one that is set, or else one with a usual name whose cells look like images."""
    names, chosen = names_in(head), settings.image_column
    if chosen is False:
        return None
    if chosen is not None:
        if chosen in names:
            return chosen
        problem = f"data.image_column = {chosen!r}, but {source} has no such column."
        raise UserError(f"{problem} {suggest(chosen, names)}")
    for name in filter(None, (find_column(usual, names) for usual in _NAMES)):
        if any(_holds_images(row.get(name)) for row in head):
            return name
    if holding := [name for name in names if all(_holds_images(row.get(name)) for row in head)]:
        log.warning(
            f"{source}: the column {holding[0]!r} seems to hold images, and the model is not shown "
            f"them. To show them, set data.image_column={holding[0]}. To leave them out without "
            "this warning, set data.image_column=false."
        )
    return None


def text_of_part(part: Any, settings: SourceSettings, origin: str) -> str | None:
    """A part of a message as text. A bare `{"type": "image"}` is the place of the row's next."""
    if not isinstance(part, Mapping):
        return part if isinstance(part, str) else None
    if part.get("type") not in ("image", "image_url", "input_image"):
        return part["text"] if isinstance(part.get("text"), str) else None
    places = ("image_url.url", "image_url", "image", "url", "path")
    if (place := next(filter(None, (cell_at(part, key) for key in places)), None)) is None:
        return PLACEHOLDER if "source" not in part else None
    if settings.image_column is False:
        return ""
    return _marker(_as_text(place, True, False), settings, origin)


def with_images(prompt: Prompt, cell: Any, settings: SourceSettings, origin: str) -> Prompt:
    """Each image takes the place of an `<image>`; with none, they open the first user message."""
    markers = [_marker(item, settings, origin) for item in _listed(cell)]
    messages = as_messages(prompt)
    texts = [message["content"] for message in messages]
    places = sum(text.count(PLACEHOLDER) for text in texts)
    if places == 0 and all(marker in "".join(texts) for marker in markers):
        return prompt  # a run wrote this row, with its markers in place
    if places == 0:
        first = next(i for i, message in enumerate(messages) if message["role"] == "user")
        texts[first] = "".join(markers) + texts[first]
    elif places == len(markers):
        left = iter(markers)
        texts = [re.sub(PLACEHOLDER, lambda _: next(left), text) for text in texts]
    else:
        raise UserError(
            f"{origin}: the prompt has {places} {PLACEHOLDER}, and the row has {len(markers)} "
            "images. Give one for each, or take them all out of the prompt."
        )
    if isinstance(prompt, str):
        return texts[0]
    return [{**message, "content": text} for message, text in zip(prompt, texts, strict=True)]


def _as_text(cell: Any, named: bool, in_memory: bool) -> Any:
    """`named`: the column is one for images. A path `in_memory` has no file to be relative to."""
    if isinstance(cell, Mapping) and cell and cell.keys() <= {"bytes", "path"}:
        is_image = named or len(cell) == 2  # as `datasets` stores one
        image = cell.get("bytes") or cell.get("path")
        return _as_text(image, True, in_memory) if is_image else cell
    if type(cell).__module__.startswith("PIL.") or (named and isinstance(cell, bytes | bytearray)):
        return images.as_uri(cell)
    if not named:
        return cell
    if isinstance(cell, list | tuple) or getattr(cell, "dtype", None) == "object":
        return [_as_text(item, named, in_memory) for item in cell]
    cell = os.fspath(cell) if isinstance(cell, os.PathLike) else cell
    is_path = in_memory and isinstance(cell, str) and os.path.isfile(cell)  # noqa: PTH113
    return str(Path(cell).absolute()) if is_path else cell


def _marker(item: Any, settings: SourceSettings, origin: str) -> str:
    if not isinstance(item, str):
        raise UserError(f"{origin}: {item!r:.60} is not an image. Give a path, or a file's bytes.")
    if re.match(r"https?://", item):
        raise UserError(
            f"{origin}: the image is a URL ({item:.80}). Download it and give its path, or leave "
            "the images out with --set data.image_column=false."
        )
    is_inline = item.startswith("data:")
    place = item if is_inline else str(_folder(settings.source) / os.path.expanduser(item))  # noqa: PTH111
    try:
        return images.register(place)
    except OSError as error:
        image = "the image" if is_inline else f"the image {place}"
        raise _unreadable(origin, image, error.strerror or error) from None


def _unreadable(origin: str, image: str, cause: object) -> UserError:
    return UserError(f"{origin}: {image} cannot be read: {cause}. Replace it, or remove the row.")


def _folder(source: Any) -> Path:
    """What paths are relative to."""
    if not isinstance(source, str | os.PathLike) or not os.path.exists(source):  # noqa: PTH110
        return Path.cwd()
    path = Path(source).absolute()
    return path if path.is_dir() else path.parent


def _holds_images(cell: Any) -> bool:
    return any(isinstance(item, str) and _IMAGE.match(item[:4096]) for item in _listed(cell))


def _listed(cell: Any) -> list[Any]:
    items = cell if isinstance(cell := structured(cell), list) else [cell]
    return [item for item in items if (item if isinstance(item, str) else item is not None)]
