"""The checkpoints of a run: written to a temporary folder, flushed, renamed, then pruned."""

import hashlib
import json
import logging
import shutil
from collections.abc import Callable, Collection
from itertools import filterfalse
from pathlib import Path

from reinforge.runs.files import atomic_folder, remove_folder, write_json

_MANIFEST = "manifest.json"
# The files that this process has read, by `_identity`, so that it reads none twice.
_checksums: dict[tuple[int, ...], str] = {}


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:06d}"

    def steps(self) -> list[int]:
        """The steps whose checkpoints are not known to be damaged, oldest first."""
        return [step for step in self._present() if self._matches(step, reads=False)]

    def damaged(self) -> list[int]:
        return [step for step in self._present() if not self._matches(step, reads=False)]

    def verify(self, step: int) -> bool:
        """Whether its files have their checksums. If not, it is no longer among the `steps`."""
        return self._matches(step, reads=True)

    def choose_verified(self, choose: Callable[[], list[int]]) -> list[int]:
        """Ask `choose` for some of the `steps`, and again as long as one proves to be damaged."""
        while damaged := list(filterfalse(self.verify, chosen := choose())):
            logging.getLogger("reinforge").warning("%s is damaged.", self.path(damaged[0]))
        return chosen

    def newest_verified(self) -> int | None:
        return next(filter(self.verify, reversed(self.steps())), None)

    def save(self, step: int, write: Callable[[Path], None]) -> None:
        with atomic_folder(self.path(step)) as staging:
            write(staging)
            found = filter(Path.is_file, sorted(staging.rglob("*")))
            files = {file.relative_to(staging).as_posix(): file for file in found}
            sizes = {name: file.stat().st_size for name, file in files.items()}
            checksums = {name: _checksum(file) for name, file in files.items()}
            write_json(staging / _MANIFEST, {"step": step, "bytes": sizes, "sha256": checksums})

    def prune(self, keep: Collection[int]) -> None:
        for step in set(self._present()) - set(keep):
            remove_folder(self.path(step))
        for leftover in self.folder.glob(".step-*"):  # of a process that was killed
            shutil.rmtree(leftover, ignore_errors=True)

    def _present(self) -> list[int]:
        numbers = (path.name.removeprefix("step-") for path in self.folder.glob("step-*"))
        return sorted(int(number) for number in numbers if number.isdigit())

    def _matches(self, step: int, reads: bool) -> bool:
        folder = self.path(step)
        try:
            manifest = json.loads((folder / _MANIFEST).read_bytes())
            sizes, checksums = manifest["bytes"], manifest.get("sha256", {})
            return all((folder / name).stat().st_size == n for name, n in sizes.items()) and all(
                _checksum(folder / name) == checksum
                for name, checksum in checksums.items()
                if reads or _identity(folder / name) in _checksums
            )
        except (OSError, ValueError, KeyError):
            return False


def _identity(file: Path) -> tuple[int, ...]:
    """It changes when the file is written to, and not when its folder is renamed."""
    status = file.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _checksum(file: Path) -> str:
    if (identity := _identity(file)) not in _checksums:
        with file.open("rb") as opened:
            _checksums[identity] = hashlib.file_digest(opened, "sha256").hexdigest()
    return _checksums[identity]
