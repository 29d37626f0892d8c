"""`sokoban`: push every box onto a target."""

from dataclasses import dataclass
from typing import Annotated

from annotated_types import Ge, Le

from reinforge.config.settings.base import Count
from reinforge.envs.builtin import grid
from reinforge.envs.builtin.game import Result
from reinforge.envs.builtin.grid import MOVES, BadMap, Cell, GridGame, Map, beside

_WALLS = 0.15  # each inner cell's chance of being one
_PULLS = 3  # for each box


@dataclass(kw_only=True)
class Sokoban(GridGame):
    """The model pushes boxes onto targets. Dense rewards pay for moving a box nearer to one."""

    size: Annotated[int, Ge(5), Le(30)] = 6  # with the outer walls
    boxes: Count = 1

    _signs = "#_OX*PS"

    def _random_map(self) -> Map:
        """Boxes are pulled away from a solved room, so that pushes can bring them back."""
        room = dict.fromkeys(grid.square(self.size), "#")
        inner = [cell for cell in room if min(cell) > 0 and max(cell) < self.size - 1]
        for _ in grid.attempts("fewer env.boxes or a larger env.size"):
            floor = [cell for cell in inner if self._random.random() >= _WALLS]
            if len(floor) <= self.boxes:
                continue
            at, *targets = self._random.sample(floor, self.boxes + 1)
            boxes = set(targets)
            for _ in range(self._random.randint(self.boxes, _PULLS * self.boxes)):
                near = grid.distances(at, set(floor) - boxes)
                pulls = [
                    (box, move)
                    for box in sorted(boxes)
                    for move in MOVES
                    if beside(box, move) in near and beside(box, move, 2) in near
                ]
                if pulls:
                    box, move = self._random.choice(pulls)
                    boxes, at = boxes - {box} | {beside(box, move)}, beside(box, move, 2)
            if boxes.isdisjoint(targets):
                break
        at = self._random.choice(list(grid.distances(at, set(floor) - boxes)))
        return _marked(room | dict.fromkeys(floor, "_"), set(targets), boxes, at)

    def _set_up(self, cells: Map) -> None:
        self._at = grid.only(cells, "PS")
        self._boxes, self._targets = grid.holding(cells, "X*"), grid.holding(cells, "O*S")
        if len(self._boxes) != len(self._targets):
            raise BadMap(f"has {len(self._boxes)} boxes for {len(self._targets)} targets")
        if self._boxes == self._targets:
            raise BadMap("has no box to move")
        self._room = {cell: "#" if sign == "#" else "_" for cell, sign in cells.items()}
        self._start_distance = self._distance()

    def _move(self, move: str) -> tuple[str, Result]:
        cell, beyond = beside(self._at, move), beside(self._at, move, 2)
        entered = beyond if cell in self._boxes else cell
        if self._room.get(entered) != "_" or entered in self._boxes:
            return f"The move {move} is blocked.", Result.GOES_ON
        if cell in self._boxes:
            self._boxes = self._boxes - {cell} | {beyond}
        self._at = cell
        if self._boxes == self._targets:
            return "Every box is on a target.", Result.WON
        return "", Result.GOES_ON

    def _distance(self) -> int:
        return sum(
            min(abs(row - r) + abs(column - c) for r, c in self._targets)
            for row, column in self._boxes
        )

    def _progress(self) -> float:
        return 1 - self._distance() / self._start_distance

    def _rules(self) -> str:
        return (
            "Push every box X onto a target O. You are P, and # is a wall. On a target, a box is * "
            "and you are S. You cannot pull a box, or push two at once."
        )

    def _view(self) -> str:
        return grid.picture(_marked(self._room, self._targets, self._boxes, self._at))


def _marked(room: Map, targets: set[Cell], boxes: set[Cell], at: Cell) -> Map:
    cells = room | dict.fromkeys(targets, "O")
    cells |= {box: "*" if box in targets else "X" for box in boxes}
    return cells | {at: "S" if at in targets else "P"}


sokoban = Sokoban
__all__ = ["sokoban"]
