"""`maze` and `frozen_lake`: walk to the goal."""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Ge, Le, Lt

from reinforge.envs.builtin import grid
from reinforge.envs.builtin.game import Result
from reinforge.envs.builtin.grid import MOVES, BadMap, GridGame, Map, beside

_ACROSS = {"up": ("left", "right"), "left": ("up", "down")}
_ACROSS |= {"down": _ACROSS["up"], "right": _ACROSS["left"]}


class _Walk(GridGame):
    """Progress is the share of the shortest way that has been covered."""

    def _set_up(self, cells: Map) -> None:
        self._at, self._goal = grid.only(cells, "P"), grid.only(cells, "G")
        self._cells = cells | {self._at: "_"}
        self._distances = grid.distances(self._goal, grid.holding(cells, "_P"))
        if self._at not in self._distances:
            raise BadMap("has no way from P to G")
        self._start_distance = self._distances[self._at]

    def _progress(self) -> float:
        return 1 - self._distances[self._at] / self._start_distance

    def _view(self) -> str:
        return grid.picture(self._cells | {self._at: "P"})

    def _arrival(self) -> tuple[str, Result]:
        return ("You are at the goal.", Result.WON) if self._at == self._goal else _GOES_ON


_GOES_ON = "", Result.GOES_ON


@dataclass(kw_only=True)
class Maze(_Walk):
    """The model walks to the goal of a random maze. `view` shows it the whole "map", or only the
    nearest "walls", or those and its "position", as in LMRL-Gym (arXiv:2311.18232)."""

    size: Annotated[int, Ge(2), Le(50)] = 3  # rooms a side; a move is half of the way to the next
    view: Literal["map", "position", "walls"] = "map"

    _signs = "#_PG"

    def _random_map(self) -> Map:
        cells = dict.fromkeys(grid.square(2 * self.size + 1), "#")
        rooms = [(row, column) for row, column in cells if row % 2 and column % 2]
        start, goal = self._random.sample(rooms, 2)
        trail, unseen = [start], set(rooms) - {start}
        while trail:
            if moves := [move for move in MOVES if beside(trail[-1], move, 2) in unseen]:
                move = self._random.choice(moves)
                door, room = beside(trail[-1], move), beside(trail[-1], move, 2)
                cells[door] = cells[room] = "_"
                unseen.remove(room)
                trail.append(room)
            else:
                trail.pop()
        return cells | {start: "P", goal: "G"}

    def _move(self, move: str) -> tuple[str, Result]:
        if self._is_walled(move):
            return f"A wall stops the move {move}.", Result.GOES_ON
        self._at = beside(self._at, move)
        return self._arrival()

    def _is_walled(self, move: str) -> bool:
        return self._cells.get(beside(self._at, move), "#") == "#"

    def _rules(self) -> str:
        keys = {
            "map": " You are P, the goal is G, # is a wall and _ is free.",
            "position": " Rows count downwards, and columns to the right.",
        }
        return f"Walk through the maze to the goal.{keys.get(self.view, '')}"

    def _view(self) -> str:
        if self.view == "map":
            return super()._view()
        walls = f"Walls: {', '.join(filter(self._is_walled, MOVES)) or 'none'}."
        places = "You are at row {}, column {}. The goal is at row {}, column {}."
        return walls if self.view == "walls" else f"{places.format(*self._at, *self._goal)} {walls}"


@dataclass(kw_only=True)
class FrozenLake(_Walk):
    """The model crosses a grid of ice with holes. Gymnasium's slippery ice is `slip` = 2/3."""

    size: Annotated[int, Ge(2), Le(50)] = 4
    holes: Annotated[float, Ge(0), Lt(1)] = 0.2  # each cell's chance of being one
    slip: Annotated[float, Ge(0), Le(1)] = 0.0  # the chance that a move goes to one side

    _signs = "O_PG"

    def _random_map(self) -> Map:
        for _ in grid.attempts("fewer env.holes"):
            places = grid.square(self.size)
            start, goal = self._random.sample(places, 2)
            cells = {cell: "O" if self._random.random() < self.holes else "_" for cell in places}
            cells |= {start: "P", goal: "G"}
            if goal in grid.distances(start, grid.holding(cells, "_G")):
                break
        return cells

    def _set_up(self, cells: Map) -> None:
        super()._set_up(cells)
        self._at_fall: float | None = None

    def _move(self, move: str) -> tuple[str, Result]:
        slips = self._random.random() < self.slip
        made = self._random.choice(_ACROSS[move]) if slips else move
        note = f"You slip {made}. " if slips else ""
        cell = beside(self._at, made)
        if self._cells.get(cell) == "O":
            # A fall loses any progress made.
            self._at_fall, self._at = min(self._progress(), 0.0), cell
            return f"{note}You fall into a hole.", Result.LOST
        self._at = cell if cell in self._cells else self._at
        said, result = self._arrival()
        return f"{note}{said}".strip(), result

    def _progress(self) -> float:
        return super()._progress() if self._at_fall is None else self._at_fall

    def _rules(self) -> str:
        slippery = " The ice is slippery: a move may go to one side." if self.slip else ""
        return f"Cross the ice to the goal. You are P, the goal is G, and O is a hole.{slippery}"


frozen_lake = FrozenLake
maze = Maze
__all__ = ["frozen_lake", "maze"]
