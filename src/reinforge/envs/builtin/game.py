"""What the built-in games share: their rewards."""

from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass
from enum import Enum, auto
from typing import Annotated, Literal

from annotated_types import Ge


class Result(Enum):
    GOES_ON = auto()
    INVALID = auto()
    WON = auto()
    LOST = auto()


@dataclass
class Game(ABC):
    """Sparse: 1 for the winning turn. Dense: each turn's change in progress.

    Progress is 0 at the start and 1 only at a win, so a won game sums to 1 either way, and going
    round in circles earns nothing.
    """

    seed: int = 0
    _: KW_ONLY
    rewards: Literal["sparse", "dense"] = "sparse"
    invalid_penalty: Annotated[float, Ge(0)] = 0.0  # for a turn with no legal move
    turn_penalty: Annotated[float, Ge(0)] = 0.0

    def step(self, text: str) -> tuple[str, float, bool]:
        before = self._progress()
        observation, result = self._play(text)
        reward = self._progress() - before if self.rewards == "dense" else result is Result.WON
        cost = self.turn_penalty + self.invalid_penalty * (result is Result.INVALID)
        return observation, reward - cost, self._is_over(result)

    def _is_over(self, result: Result) -> bool:
        return result in (Result.WON, Result.LOST)

    @abstractmethod
    def _play(self, text: str) -> tuple[str, Result]: ...

    @abstractmethod
    def _progress(self) -> float: ...
