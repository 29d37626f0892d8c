"""Scores from a CSV file with the columns method, task, seed and score."""

import csv
import io
import math
from pathlib import Path

from reinforge.analysis.comparison.run_scores import RunScore
from reinforge.core.errors import UserError

COLUMNS = ("method", "task", "seed", "score")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def as_text_cell(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{text}" if text.startswith(_FORMULA_STARTS) else text


def read_scores(path: Path) -> list[RunScore]:
    text = _read(path)
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
    try:
        rows = [(reader.line_num, row) for row in reader if any(map(str.strip, row))]
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num} is not valid CSV: {error}.") from None
    header = [name.strip().lower() for name in rows[0][1]] if rows else []
    if missing := [name for name in COLUMNS if name not in header]:
        raise UserError(
            f"{path} has no column {', '.join(missing)}. Its first line must name the columns "
            f"{', '.join(COLUMNS)}."
        )
    if len(rows) == 1:
        raise UserError(f"{path} has no scores. Add a row for each run.")
    scores, lines = [], dict[tuple[str, str, str], int]()
    for line, row in rows[1:]:
        where = f"{path}, line {line}"
        if len(row) != len(header):
            raise UserError(f"{where} has {len(row)} cells, but the header has {len(header)}.")
        method, task, seed, score = cells = [_unguarded(row[header.index(n)]) for n in COLUMNS]
        if "" in cells:
            raise UserError(f"{where} has no {COLUMNS[cells.index('')]}. Add it, or drop the row.")
        if (first := lines.setdefault((method, task, seed), line)) != line:
            raise UserError(
                f"{where} repeats line {first}: {method} on {task}, seed {seed}. Keep one of them."
            )
        number = _number(score.replace(",", ".") if delimiter == ";" else score, where)
        scores.append(RunScore(method, task, seed, number))
    return scores


def _read(path: Path) -> str:
    try:
        raw = path.read_bytes()
        return raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as CSV in UTF-8.") from None


def _unguarded(cell: str) -> str:
    cell = cell.strip()
    return cell[1:] if as_text_cell(cell[1:]) == cell else cell


def _number(text: str, where: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise UserError(f"{where}: the score {text!r:.40} is not a finite number. Correct it.")
    return number
