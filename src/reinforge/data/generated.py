"""Sources that make their tasks: `generated:NAME` and `reasoning_gym:NAME`."""

import functools
import logging
import os
import pickle
import random
import subprocess
import sys
from collections.abc import Callable, Iterator

from reinforge.config.settings.data import SourceSettings
from reinforge.core.errors import UserError, suggest
from reinforge.core.extras import require_extra
from reinforge.core.seeds import derive_seed
from reinforge.data import puzzles
from reinforge.data.identity import digest
from reinforge.data.puzzles import Row

_SIZES = {"train": 2000, "test": 200}
_TEST_SHARE = 5  # one prompt in this many belongs to the test split
_HARDEST = 10
_MOST_MISSES = 500  # after this many draws in a row with nothing new, the tasks have run out
log = logging.getLogger("reinforge")


def generated_rows(source: str, settings: SourceSettings) -> Iterator[Row]:
    """Distinct tasks, the same in every run. A prompt's hash puts it in one split for good."""
    if settings.split not in _SIZES:
        raise UserError(f"{source} has no split {settings.split!r}. Choose train or test.")
    family, _, name = source.partition(":")
    size, count = settings.size or _SIZES[settings.split], 0
    if family == "generated":
        rows = distinct_rows(_built_in(name, settings.difficulty), settings.split, size)
    else:
        require_extra(source, "reasoning-gym")
        rows = pickle.loads(_from_reasoning_gym(name, settings.difficulty, settings.split, size))
    for row in rows:
        count += 1
        yield row
    if count < size:
        log.warning("%s has only about %d distinct tasks at this difficulty.", source, count)


def distinct_rows(draw: Callable[[int], Row], split: str, size: int) -> Iterator[Row]:
    seen, index, misses = set[str](), 0, 0
    while len(seen) < size and misses < _MOST_MISSES:
        row, index, misses = draw(index), index + 1, misses + 1
        key = digest(row["prompt"])
        if key not in seen and (int(key, 16) % _TEST_SHARE == 0) == (split == "test"):
            seen.add(key)
            misses = 0
            yield row


@functools.lru_cache(maxsize=4)
def _from_reasoning_gym(name: str, difficulty: int | None, split: str, size: int) -> bytes:
    """Pickled rows, from a process with a fixed hash seed: some generators go through sets."""
    done = subprocess.run(
        [sys.executable, "-P", "-m", "reinforge.data.reasoning_gym_rows"],
        input=pickle.dumps((name, difficulty, split, size)),
        env=os.environ | {"PYTHONHASHSEED": "0", "PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
    )
    if done.returncode:
        lines = done.stderr.decode(errors="replace").strip().splitlines()
        raise UserError(lines[-1] if lines else f"Reasoning Gym exited with {done.returncode}.")
    return done.stdout


def _built_in(name: str, difficulty: int | None) -> Callable[[int], Row]:
    makers, level = {name: getattr(puzzles, name) for name in puzzles.__all__}, difficulty or 1
    if name not in makers:
        raise UserError(f"There is no generated task {name!r}. {suggest(name, makers)}")
    if level > _HARDEST:
        raise UserError(f"data.difficulty = {level}: generated:{name} has 1 to {_HARDEST}.")

    def draw(index: int) -> Row:
        generator = random.Random(derive_seed(name, level, index))
        return makers[name](generator, level) | {"difficulty": level}

    return draw
