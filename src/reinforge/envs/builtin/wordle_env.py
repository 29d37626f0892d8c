"""`wordle`: find a word from the marks on each guess."""

import functools
import random
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from reinforge.config.settings.base import Count
from reinforge.core.errors import UserError, where
from reinforge.core.records import Task
from reinforge.envs.builtin.actions import stated
from reinforge.envs.builtin.game import Game, Result

_DEFAULT_WORDS = Path(__file__).with_name("words.txt")


@dataclass(kw_only=True)
class Wordle(Game):
    """The model guesses a secret word: the task's answer, or else one drawn from `words`.

    Dense rewards follow the share of letters right in the best guess; a misplaced one counts half.
    """

    words: str | list[str] | None = None  # a file of words, or the words themselves
    guesses: Count = 6
    strict: bool = False  # whether a guess must be in the list

    def __post_init__(self) -> None:
        given = self.words if self.words is not None else str(_DEFAULT_WORDS)
        self._words = _read(given) if isinstance(given, str) else _checked(given)

    def check(self, task: Task) -> None:
        if task.answer is None:
            return
        word = str(task.answer).strip().lower()
        if not word.isalpha():
            raise UserError(
                f"{where(task)}: the answer is Wordle's secret, and {word!r:.40} is not a word."
            )
        if self.strict and word not in self._words:
            raise UserError(f"{where(task)}: {word!r} could never be guessed. Add it to env.words.")

    def reset(self, task: Task) -> str:
        self.check(task)
        secret = (
            random.Random(self.seed).choice(self._words) if task.answer is None else task.answer
        )
        self._secret, self._left, self._best = str(secret).strip().lower(), self.guesses, 0.0
        return (
            f"Find my word of {len(self._secret)} letters in {self.guesses} guesses. I mark each "
            "letter of a guess: G is in the right place, Y is elsewhere in the word, and X is not "
            "in it. End each reply with your guess."
        )

    def _play(self, text: str) -> tuple[str, Result]:
        size = len(self._secret)
        self._left -= 1
        fitting = [w for w in re.findall(r"[^\W\d_]+", stated(text).lower()) if len(w) == size]
        if not fitting:
            said, result = f"That has no word of {size} letters.", Result.INVALID
        elif self.strict and fitting[-1] not in self._words:
            said, result = f"{fitting[-1]} is not in my list.", Result.INVALID
        else:
            marked = marks(fitting[-1], self._secret)
            self._best = max(self._best, (marked.count("G") + marked.count("Y") / 2) / size)
            said, result = f"{' '.join(fitting[-1])}\n{' '.join(marked)}", Result.GOES_ON
            if fitting[-1] == self._secret:
                return f"{said}\nYou have found it.", Result.WON
        ending = f"Guesses left: {self._left}." if self._left else f"It was {self._secret}."
        return f"{said}\n{ending}", result

    def _is_over(self, result: Result) -> bool:
        return result is Result.WON or not self._left

    def _progress(self) -> float:
        return self._best


def marks(guess: str, secret: str) -> str:
    """A repeated letter is marked Y only as often as the secret has it to spare, from the left."""
    pairs = list(zip(guess, secret, strict=True))
    spare = Counter(wanted for given, wanted in pairs if given != wanted)
    marked = ""
    for given, wanted in pairs:
        marked += "G" if given == wanted else "Y" if spare[given] > 0 else "X"
        spare[given] -= given != wanted
    return marked


def _read(name: str) -> tuple[str, ...]:
    path = Path(name).expanduser()
    try:
        return _words_in(path, path.stat().st_mtime_ns)
    except (OSError, UnicodeError) as error:
        raise UserError(f"env.words: cannot read {name} ({error}). Name a UTF-8 file.") from None


@functools.lru_cache(maxsize=4)
def _words_in(path: Path, _modified: int) -> tuple[str, ...]:
    return _checked(re.findall(r"[^\s,]+", path.read_text(encoding="utf-8-sig")))


def _checked(words: list[str]) -> tuple[str, ...]:
    if not words:
        raise UserError("env.words has no words. List them with spaces or line breaks between.")
    for word in words:
        if not word.isalpha():
            raise UserError(f"env.words has {word!r:.40}, which is not all letters. Remove it.")
    return tuple(sorted({word.lower() for word in words}))


wordle = Wordle
__all__ = ["wordle"]
