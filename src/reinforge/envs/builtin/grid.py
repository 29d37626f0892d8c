"""What games on a grid share: maps, moves and distances."""

import random
from abc import abstractmethod
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import ClassVar

from reinforge.config.settings.base import Count
from reinforge.core.errors import UserError, where
from reinforge.core.records import Task
from reinforge.envs.builtin.actions import named
from reinforge.envs.builtin.game import Game, Result

Cell = tuple[int, int]  # row and column
Map = dict[Cell, str]

MOVES = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}


class BadMap(Exception):
    """The message ends the sentence "the map ..."."""


@dataclass(kw_only=True)
class GridGame(Game):
    """Played on the task's `map`, or else on one drawn from the seed."""

    moves_per_turn: Count = 1

    _signs: ClassVar[str]  # what a map may hold

    def __post_init__(self) -> None:
        self._random = random.Random(self.seed)
        self._set_up(self._random_map())

    def check(self, task: Task) -> None:
        if (given := task.columns.get("map")) is None:
            return
        try:
            self._set_up(_parsed(given, self._signs))
        except BadMap as problem:
            raise UserError(f"{where(task)}: the map {problem}.") from None

    def reset(self, task: Task) -> str:
        self.check(task)  # which sets up its map
        most = self.moves_per_turn
        moves = "one move" if most == 1 else f"a line of up to {most} moves"
        return f"{self._rules()} End each reply with {moves}: {', '.join(MOVES)}.\n{self._view()}"

    def _play(self, text: str) -> tuple[str, Result]:
        moves = named(text, MOVES)
        if not moves:
            return f"That has no move. Choose from {', '.join(MOVES)}.", Result.INVALID
        notes = []
        for move in moves[-1:] if self.moves_per_turn == 1 else moves[: self.moves_per_turn]:
            note, result = self._move(move)
            notes.append(note)
            if self._is_over(result):
                break
        return "\n".join([*filter(None, notes), self._view()]), result

    @abstractmethod
    def _random_map(self) -> Map:
        """A map that can be solved."""

    @abstractmethod
    def _set_up(self, cells: Map) -> None:
        """Raises `BadMap`."""

    @abstractmethod
    def _move(self, move: str) -> tuple[str, Result]: ...

    @abstractmethod
    def _rules(self) -> str: ...

    @abstractmethod
    def _view(self) -> str: ...


def beside(cell: Cell, move: str, steps: int = 1) -> Cell:
    down, right = MOVES[move]
    return cell[0] + steps * down, cell[1] + steps * right


def square(size: int) -> list[Cell]:
    return [(row, column) for row in range(size) for column in range(size)]


def holding(cells: Map, signs: str) -> set[Cell]:
    return {cell for cell, sign in cells.items() if sign in signs}


def only(cells: Map, signs: str) -> Cell:
    if len(found := holding(cells, signs)) != 1:
        raise BadMap(f"needs one {' or '.join(signs)}, and has {len(found)}")
    return found.pop()


def distances(start: Cell, free: Collection[Cell]) -> dict[Cell, int]:
    """The fewest moves to each cell that can be reached."""
    found, waiting = {start: 0}, deque([start])
    while waiting:
        here = waiting.popleft()
        for cell in (beside(here, move) for move in MOVES):
            if cell in free and cell not in found:
                found[cell] = found[here] + 1
                waiting.append(cell)
    return found


def picture(cells: Map) -> str:
    """With spaces between the signs, so that each is a token of its own."""
    rows: dict[int, list[str]] = {}
    for (row, _), sign in sorted(cells.items()):
        rows.setdefault(row, []).append(sign)
    return "\n".join(" ".join(row) for row in rows.values())


def attempts(what: str) -> Iterator[int]:
    yield from range(1000)
    raise UserError(f"No map that can be solved was found. Choose {what}.")


def _parsed(given: object, signs: str) -> Map:
    lines = given if isinstance(given, list | tuple) else str(given).splitlines()
    rows = ["".join(str(line).split()) for line in lines if str(line).strip()]
    if len({len(row) for row in rows}) != 1:
        raise BadMap("needs rows of one length; spaces do not count")
    if (sign := min(set("".join(rows)) - set(signs), default=None)) is not None:
        raise BadMap(f"has {sign!r}. It may hold {' '.join(signs)}")
    return {(r, c): sign for r, row in enumerate(rows) for c, sign in enumerate(row)}
