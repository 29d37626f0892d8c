"""Comparisons from a CSV or JSONL file, of episodes in a data set or of segments of them."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from reinforge.control.preferences.segments import Comparisons, cut, fair_starts
from reinforge.control.protocols import Transitions
from reinforge.core.errors import UserError
from reinforge.data.readers.csv_rows import read_csv
from reinforge.data.readers.json_rows import read_json
from reinforge.data.readers.text_file import TextFile

_SIDES = ("first", "second")
_STARTS = ("first_start", "second_start")
_COLUMNS = (*_SIDES, "better", *_STARTS)
_ANSWERS = {"first": 1.0, "second": 0.0, "tie": 0.5}


def read_comparisons(path: Path, steps: Transitions, segment_steps: int) -> Comparisons:
    """Without the columns of starts, whole episodes are compared."""
    rows = list(_rows(path))
    if not rows:
        raise UserError(f"{path} has no comparisons. Add a row for each, under the header.")
    ends = ((steps.terminated | steps.truncated).nonzero()[:, 0] + 1).tolist()
    episodes = [range(start, end) for start, end in zip([0, *ends], ends, strict=False)]
    is_whole = not any(name in row for _, row in rows for name in _STARTS)
    length = max(map(len, episodes)) if is_whole else segment_steps
    is_fair = fair_starts(steps, length)

    def start_of(side: str, where: str, row: Mapping[str, Any]) -> int:
        episode = episodes[_index(row, side, where, len(episodes), "the data set's episodes")]
        if is_whole:
            return episode.start
        start = episode[_index(row, f"{side}_start", where, len(episode), "that episode's steps")]
        if not is_fair[start]:
            raise UserError(
                f"{where}: the {side} segment runs past its episode's {len(episode)} steps. Start "
                f"it earlier, or lower preferences.segment_steps ({length})."
            )
        return start

    starts = torch.tensor([[start_of(side, *row) for side in _SIDES] for row in rows])
    first, second = (cut(steps, column, length) for column in starts.to(is_fair.device).T)
    return Comparisons.of(first, second, steps.reward.new_tensor([_answer(*row) for row in rows]))


def _rows(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    try:
        text = TextFile(path, None)
        if path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
            rows: list[tuple[str, Any]] = list(read_json(text, path, "train"))
        else:
            rows = list(read_csv(text, path, lambda name: _plain(name) in _COLUMNS))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeError as error:
        raise UserError(f"{path} cannot be decoded ({error}). Save it as UTF-8.") from None
    for place, row in rows:
        cells = row.items() if isinstance(row, Mapping) else ()
        yield f"{path}, {place}", {_plain(name): cell for name, cell in cells}


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.strip())).lower()


def _cell(row: Mapping[str, Any], name: str, where: str) -> str:
    if name not in row:
        raise UserError(
            f"{where} has no {name}. Each comparison needs first, second and better, and for "
            "segments also first_start and second_start."
        )
    return str(row[name]).strip()


def _index(row: Mapping[str, Any], name: str, where: str, count: int, what: str) -> int:
    # 1.000 could be a thousand, so only a spreadsheet's one or two zeros are dropped.
    match = re.fullmatch(r"(\d{1,12})([.,]00?)?", cell := _cell(row, name, where))
    if not match or int(match[1]) >= count:
        raise UserError(f"{where}: {name} is {cell!r:.40}. Give one of {what}, 0 to {count - 1}.")
    return int(match[1])


def _answer(where: str, row: Mapping[str, Any]) -> float:
    if (cell := _cell(row, "better", where)).lower() not in _ANSWERS:
        raise UserError(f"{where}: better is {cell!r:.40}. Write first, second or tie.")
    return _ANSWERS[cell.lower()]
