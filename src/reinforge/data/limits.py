"""How large and how deep a row may be. Beyond these, a file is refused before it fills memory."""

from dataclasses import dataclass
from typing import Any

from reinforge.core.errors import UserError

LONGEST_ROW = 32_000_000  # characters of a text file, or bytes of another
DEEPEST_ROW = 64  # lists and objects within each other
LARGEST_WORKBOOK = 2_000_000_000  # bytes, unpacked

_NESTED = frozenset({dict, list, tuple})


@dataclass
class JsonRowLength:
    """Measures rows by their brackets, since decoded values take twenty times their text."""

    row_depth: int = 1  # the brackets that enclose a row
    _depth: int = 0
    _length: int = 0
    _open: str = ""  # the quote and the backslash that the text so far leaves open

    def after(self, block: str) -> int:
        """The characters of the row that is still open after this further text."""
        import numpy as np

        text = (self._open + block).replace("\\\\", "  ").replace('\\"', "  ")
        self._open = '"' * (text.count('"') % 2) + "\\" * text.endswith("\\")
        codes = np.frombuffer(text.encode("ascii", "replace"), np.uint8)
        marks = codes * ~np.logical_xor.accumulate(codes == ord('"'))  # 0 within strings
        opens, closes = (np.isin(marks, list(pair)) for pair in (b"[{", b"]}"))
        depth = self._depth + np.cumsum(opens.astype(np.int8) - closes)
        self._depth = int(depth[-1]) if text else self._depth
        # Within an object, only objects are rows: a comma there may part the items of a cell.
        ends = closes | (marks == ord(",")) if self.row_depth < 2 else marks == ord("}")
        found = np.flatnonzero(ends & (depth <= self.row_depth))
        self._length = len(text) - int(found[-1]) if len(found) else self._length + len(block)
        return self._length


def too_large(where: str) -> UserError:
    """For Parquet and workbooks, which are measured before they are decoded."""
    return UserError(
        f"{where}: a row unpacks to more than {LONGEST_ROW:,} bytes. Remove it, or move the large "
        "value to a file of its own."
    )


def too_long(where: str) -> UserError:
    return UserError(
        f"{where}: the row has more than {LONGEST_ROW:,} characters. Look for a quote or a "
        "bracket that is never closed, or move the large value to a file of its own."
    )


def too_deep(where: str) -> UserError:
    return UserError(f"{where}: the row is nested more than {DEEPEST_ROW} deep. Flatten it.")


def check_depth(row: dict[str, Any], where: str) -> None:
    if _NESTED.isdisjoint(map(type, row.values())):
        return
    level: list[Any] = [row]
    for _ in range(DEEPEST_ROW):
        inside = (item for one in level for item in (one.values() if type(one) is dict else one))
        # By identity, or a Python list that holds itself twice would double at each level.
        level = list({id(item): item for item in inside if type(item) in _NESTED}.values())
        if not level:
            return
    raise too_deep(where)
