"""Writing files so that a kill at any moment leaves the old version or the new one."""

import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from reinforge.core.errors import UserError

PathLike = str | os.PathLike[str]
Row = dict[str, Any]


def write_text(path: Path, text: str) -> None:
    staging = path.with_name(f".{path.name}.partial")
    staging.write_text(text, encoding="utf-8")
    flush(staging)
    staging.replace(path)


@contextmanager
def writing_to(out: Path) -> Iterator[None]:
    """Make the folder that --out names. A failure to write in it is the user's to put right."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise UserError(f"Cannot write to {out}: {error.strerror}. Choose another --out.") from None


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise UserError(f"{path} is missing or damaged ({error}). Restore it.") from None


def strict_json(value: Any) -> Any:
    """Without what JSON has no spelling for: NaN, infinities, and keys that are not text."""
    if isinstance(value, dict):
        return {str(key): strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(strict_json, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def json_line(row: Row, compact: bool = False) -> str:
    finite = {
        k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()
    }
    return json.dumps(finite, default=str, separators=(",", ":") if compact else None) + "\n"


def append_row(path: Path, row: Row) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(json_line(row))


def write_rows(path: Path, rows: Iterable[Row]) -> None:
    write_text(path, "".join(map(json_line, rows)))


def read_rows(path: Path) -> list[Row]:
    """The whole lines of a JSONL file. A last line that a kill cut short is left out."""
    try:
        lines = path.read_bytes().split(b"\n")[:-1]
    except FileNotFoundError:  # not written yet, or just thinned out by a run in progress
        return []
    rows = []
    for number, line in enumerate(lines, 1):
        try:
            rows.append(json.loads(line))
        except ValueError:
            raise UserError(f"{path}, line {number} is damaged. Fix it, or delete it.") from None
    return rows


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder to fill; then flush it and rename it to `path`."""
    staging = path.with_name(f".{path.name}.partial")
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        yield staging
        for written in (*staging.rglob("*"), staging):
            flush(written)
        if path.exists():
            remove_folder(path)
        staging.rename(path)
        flush(path.parent)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def remove_folder(path: Path) -> None:
    """Rename first, so that a half-deleted folder is never mistaken for a whole one."""
    renamed = path.with_name(f".{path.name}.old")
    shutil.rmtree(renamed, ignore_errors=True)
    path.rename(renamed)
    shutil.rmtree(renamed)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
