"""A limit on the mean cost of an episode, held by a price on cost."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import Field

from reinforge.config.parts import Result
from reinforge.config.settings.control import ConstraintSettings
from reinforge.config.slots import SLOTS
from reinforge.control.episodes import EpisodeTracker, mean_total
from reinforge.control.protocols import Transitions
from reinforge.control.state import State, join_states, load_states, pack_json, unpack_json
from reinforge.core.errors import UserError

NotNegative = Annotated[float, Field(ge=0)]

__all__ = ["dual_ascent"]


def dual_ascent(
    excess: float,
    state: float | None,
    *,
    rate: NotNegative = 0.3,
    proportional: NotNegative = 0.0,
    initial: NotNegative = 0.0,
) -> Result:
    """total <- max(0, total + rate x excess); the price is max(0, total + proportional x excess).

    The second term answers at once, while the total builds up. arXiv:2007.03964
    """
    total = max(0.0, (initial if state is None else state) + rate * excess)
    return Result(max(0.0, total + proportional * excess), state=total)


class Constraint:
    def __init__(self, settings: ConstraintSettings, envs: int, longest: int = 10_000) -> None:
        self._longest = longest  # steps to wait for the first episode to end
        self.settings, self._tracker = settings, EpisodeTracker(envs)
        self.part = SLOTS["constraint.multiplier"].load(settings.multiplier)
        self.price = 0.0
        self._excess: float | None = None
        self._memory: dict[str, Any] = {}

    def update(self, steps: Sequence[Transitions], step: int) -> None:
        """Set the price by the episodes that end in these steps."""
        settings, ended = self.settings, self._tracker.add(steps)
        if not ended:
            if self._excess is None and self._tracker.lengths.min() > self._longest:
                raise UserError(
                    f"constraint.limit is for an episode, and none has ended in {self._longest} "
                    "steps. Give them a time limit with env.max_episode_steps, or raise "
                    "eval.max_steps."
                )
            return
        if (cost := mean_total(ended, settings.cost)) is None:
            raise UserError(
                f"Episodes have ended, and no step had a number in info[{settings.cost!r}]. Report "
                "the cost there at every step, or name its key with --set constraint.cost=KEY."
            )
        aim = settings.limit * (1 - settings.margin)
        # As a share of the larger, so that one rate serves costs of any size, and a limit of 0.
        excess = (cost - aim) / (max(abs(cost), aim) or 1)
        change = 0.0 if self._excess is None else excess - self._excess
        inputs, self._excess = {"excess": excess + settings.optimism * change}, excess
        price = self.part(inputs.__getitem__, step, self._memory).value
        if not isinstance(price, int | float) or not price >= 0:
            raise UserError(f"{self.part} gave {price!r}. Return a number that is not negative.")
        self.price = float(price)

    def abandon_episodes(self) -> None:
        self._tracker.abandon_episodes()

    def state_dict(self) -> State:
        stored = pack_json([self.price, self._excess, self._memory])
        return {"price": stored} | join_states({"tally": self._tracker})

    def load_state_dict(self, state: State) -> None:
        self.price, self._excess, self._memory = unpack_json(state["price"])
        load_states({"tally": self._tracker}, state)
