"""Reading a text file as it was saved, in one pass and a bounded piece at a time."""

import bz2
import codecs
import gzip
import lzma
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from reinforge.core.errors import UserError
from reinforge.data import limits

_PIECE = 2**20
_PACKED: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh9": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # starts with UTF-16's mark, so it goes first
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "UTF-8-sig",
}
_REMEDY = (
    "Save the file as UTF-8. For a file of tasks, you can name its encoding instead, as in "
    "--set data.encoding={}."
)


class TextFile:
    """A file's lines, with their ends as they are. A long line comes in several pieces.

    The encoding is that of the byte-order mark, or else the one given, or else UTF-8.
    """

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        with path.open("rb") as file:
            magic = file.read(8)
        self._path = path
        self._open = next((o for mark, o in _PACKED.items() if magic.startswith(mark)), open)
        with self._open(path, "rb") as file:
            start = file.read(4)
        marked = (name for mark, name in _MARKS.items() if start.startswith(mark))
        self._encoding = next(marked, encoding or "UTF-8")

    def __iter__(self) -> Iterator[str]:
        number = 1
        try:
            with self._open(self._path, "rt", encoding=self._encoding, newline="") as file:
                while piece := file.readline(_PIECE):
                    if number == 1 and "\0" in piece:
                        raise UserError(
                            f"{self._path} holds NUL bytes, so it is not text, or is UTF-16 with "
                            f"no byte-order mark. {_REMEDY.format('utf-16-le')}"
                        )
                    number += piece[-1] in "\r\n"
                    yield piece
        except UnicodeDecodeError as error:
            # The decoder reads ahead of the lines that it has given.
            number += len((error.object[: error.start] + b".").splitlines()) - 1
            raise UserError(
                f"{self._path}, line {number}: the text is not "
                f"{self._encoding.removesuffix('-sig')} (byte {error.object[error.start]:#04x}). "
                + _REMEDY.format("cp1252 (Western Europe), cp1251, gbk or shift_jis")
            ) from None


def join_lines(pieces: Iterable[str], path: Path) -> Iterator[str]:
    """Whole lines, up to the limit on a row."""
    parts, number = list[str](), 1
    for piece in pieces:
        if len(piece) == _PIECE and piece[-1] != "\n":
            parts.append(piece)
            if len(parts) * _PIECE > limits.LONGEST_ROW + _PIECE:
                raise limits.too_long(f"{path}, line {number}")
            continue
        line = "".join([*parts, piece]) if parts else piece
        if len(line) > limits.LONGEST_ROW:
            raise limits.too_long(f"{path}, line {number}")
        parts, number = [], number + 1
        yield line
    if parts:
        yield "".join(parts)
