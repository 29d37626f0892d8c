"""Sources that make their tasks: `generated:NAME` and `reasoning_gym:NAME`."""

import contextlib
import functools
import io
import logging
import random
from collections.abc import Callable, Iterator
from typing import Any

from reinforge.config.lookup import built_in
from reinforge.config.settings.data import GENERATED, SourceSettings
from reinforge.core.errors import UserError, suggest
from reinforge.core.extras import require_extra
from reinforge.core.seeds import derive_seed
from reinforge.data import puzzles
from reinforge.data.identity import digest

Row = dict[str, Any]

_SIZES = {"train": 2000, "test": 200}
_TEST_SHARE = 5  # one prompt in this many belongs to the test split
_HARDEST = 10
_PATIENCE = 500  # draws in a row with nothing new, after which the task is taken to have run out
_BLOCK = 500  # some of Reasoning Gym's data sets make all their items at once
log = logging.getLogger("reinforge")


def is_generated(name: str) -> bool:
    return name.startswith(GENERATED)


def generated_rows(source: str, settings: SourceSettings) -> Iterator[Row]:
    """Distinct tasks, the same in every run. A prompt's hash puts it in one split for good."""
    if settings.split not in _SIZES:
        raise UserError(f"{source} has no split {settings.split!r}. Choose train or test.")
    family, _, name = source.partition(":")
    draw = (_built_in if family == "generated" else _reasoning_gym)(name, settings.difficulty)
    size = settings.size or _SIZES[settings.split]
    seen, index, misses = set[str](), 0, 0
    while len(seen) < size and misses < _PATIENCE:
        row, index, misses = draw(index), index + 1, misses + 1
        key = digest(row["prompt"])
        if key not in seen and (int(key, 16) % _TEST_SHARE == 0) == (settings.split == "test"):
            seen.add(key)
            misses = 0
            yield row
    if len(seen) < size:
        log.warning("%s has only about %d distinct tasks at this difficulty.", source, len(seen))


def _built_in(name: str, difficulty: int | None) -> Callable[[int], Row]:
    makers, level = built_in(puzzles), difficulty or 1
    if name not in makers:
        raise UserError(f"There is no generated task {name!r}. {suggest(name, makers)}")
    if level > _HARDEST:
        raise UserError(f"data.difficulty = {level}: generated:{name} has 1 to {_HARDEST}.")

    def draw(index: int) -> Row:
        generator = random.Random(derive_seed(name, level, index))
        return makers[name](generator, level) | {"difficulty": level}

    return draw


def _reasoning_gym(name: str, difficulty: int | None) -> Callable[[int], Row]:
    require_extra(f"reasoning_gym:{name}", "reasoning-gym")
    from reasoning_gym import factory

    names = factory.DATASETS.keys() - {"composite"}
    if name not in names:
        raise UserError(f"Reasoning Gym has no task {name!r}. {suggest(name, names)}")
    kind, default = factory.DATASETS[name]
    curriculum = _at_level(factory, name, difficulty) if difficulty else None

    @functools.lru_cache(maxsize=1)
    def block(number: int) -> Any:
        fixed = {"seed": number * _BLOCK, "size": _BLOCK}  # it adds the index to the seed
        return kind(curriculum.generate_configuration(fixed) if curriculum else default(**fixed))

    def draw(index: int) -> Row:
        try:
            with contextlib.redirect_stdout(io.StringIO()):  # some print their progress
                entry = block(index // _BLOCK)[index % _BLOCK]
        except Exception as error:  # its generators give up in their own ways
            raise UserError(
                f"Reasoning Gym could not make a {name} task ({type(error).__name__}: {error}). "
                "Choose another data.difficulty."
            ) from error
        row = {"prompt": entry["question"], "answer": entry["answer"], "difficulty": difficulty}
        return row | {"metadata": entry["metadata"] | {"source_dataset": name}}

    return draw


def _at_level(factory: Any, name: str, difficulty: int) -> Any:
    if name not in factory.CURRICULA:
        raise UserError(f"reasoning_gym:{name} has no levels. Unset data.difficulty.")
    curriculum = factory.create_curriculum(name)
    levels = max(len(attribute.levels) for attribute in curriculum.attributes.values())
    if difficulty > levels:
        raise UserError(f"data.difficulty = {difficulty}: reasoning_gym:{name} has 1 to {levels}.")
    curriculum.set_global_level(difficulty - 1)
    return curriculum
