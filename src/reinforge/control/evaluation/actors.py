"""A deterministic policy with noise whose probabilities are known exactly.

Recording and estimating share it, so a ratio of two probabilities is always of like with like.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from gymnasium import spaces
from scipy.special import ndtr, ndtri

from reinforge.control.datasets.dataset import Arrays, arrays_in
from reinforge.control.spaces import real_bounds
from reinforge.core.errors import UserError

Choose = Callable[[Arrays], np.ndarray]  # a batch of observations to actions, in their own units

Choices = Iterator[tuple[np.ndarray, np.ndarray]]  # actions, and the probability of each
_DRAWS = 4  # that stand for a continuous distribution in an expectation


class Actor(Protocol):
    def act(self, observations: Arrays, generator: np.random.Generator) -> np.ndarray: ...

    def log_probs(self, observations: Arrays, actions: np.ndarray) -> np.ndarray | None:
        """None if its actions have no density."""

    def choices(self, observations: Arrays, generator: np.random.Generator) -> Choices:
        """Actions and their weights, for an expectation over what it would do."""


def actor_for(choose: Choose | None, space: Any, noise: float) -> Actor:
    """Without `choose`, every action is as likely as any other."""
    if not 0 <= noise <= 1:
        raise UserError(f"--noise {noise}: give a number from 0 to 1.")
    if isinstance(space, spaces.Discrete):
        if choose is None:
            return EpsilonGreedy(lambda seen: _repeated(space.start, seen), space, 1.0)
        return EpsilonGreedy(choose, space, noise)
    if choose and not noise:
        return Noiseless(choose)
    if not isinstance(space, spaces.Box):
        raise UserError(
            f"--noise and `random` need Discrete or Box actions, and these are {space}. Give a "
            "run, without --noise."
        )
    if choose is None and not np.isfinite(real_bounds(space.low, space.high)).all():
        raise UserError(f"There is no uniform policy in {space}. Give a run, with --noise.")
    return Gaussian(choose, space, noise) if choose else Uniform(space)


@dataclass(frozen=True)
class Noiseless:
    choose: Choose

    def act(self, observations: Arrays, generator: np.random.Generator) -> np.ndarray:
        return self.choose(observations)

    def log_probs(self, observations: Arrays, actions: np.ndarray) -> None:
        return None

    def choices(self, observations: Arrays, generator: np.random.Generator) -> Choices:
        yield (actions := self.choose(observations)), np.ones(len(actions))


@dataclass(frozen=True)
class EpsilonGreedy:
    """With probability `noise`, the action is drawn uniformly from them all."""

    choose: Choose
    space: spaces.Discrete
    noise: float

    def act(self, observations: Arrays, generator: np.random.Generator) -> np.ndarray:
        greedy = self.choose(observations)
        drawn = self.space.start + generator.integers(self.space.n, size=len(greedy))
        return np.where(generator.random(len(greedy)) < self.noise, drawn, greedy)

    def log_probs(self, observations: Arrays, actions: np.ndarray) -> np.ndarray:
        is_greedy = self.choose(observations) == actions
        with np.errstate(divide="ignore"):
            return np.log(is_greedy * (1 - self.noise) + self.noise / self.space.n)

    def choices(self, observations: Arrays, generator: np.random.Generator) -> Choices:
        greedy, count = self.choose(observations), int(self.space.n)
        yield greedy, np.full(len(greedy), 1.0 - self.noise)
        for action in self.space.start + np.arange(count if self.noise else 0):
            yield np.full(len(greedy), action), np.full(len(greedy), self.noise / count)


@dataclass(frozen=True)
class Gaussian:
    """Its deviation is `noise` times half the range. It is truncated at the bounds, not clipped,
    so that no single action has a probability of its own."""

    choose: Choose
    space: spaces.Box
    noise: float

    def act(self, observations: Arrays, generator: np.random.Generator) -> np.ndarray:
        return self._around(self.choose(observations), generator)

    def log_probs(self, observations: Arrays, actions: np.ndarray) -> np.ndarray:
        deviation, _, inside = self._shape(means := self.choose(observations))
        scale = deviation * inside * np.sqrt(2 * np.pi)
        each = -(((actions - means) / deviation) ** 2) / 2 - np.log(scale)
        return each.reshape(len(actions), -1).sum(1)

    def choices(self, observations: Arrays, generator: np.random.Generator) -> Choices:
        means = self.choose(observations)
        for _ in range(_DRAWS):
            yield self._around(means, generator), np.full(len(means), 1 / _DRAWS)

    def _around(self, means: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        deviation, below, inside = self._shape(means)
        drawn = means + deviation * ndtri(below + inside * generator.random(means.shape))
        return drawn.clip(self.space.low, self.space.high).astype(self.space.dtype)

    def _shape(self, means: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The deviation, and the probability below the bounds and between them."""
        low, high = real_bounds(self.space.low, self.space.high)
        deviation = self.noise * np.nan_to_num((high - low) / 2, posinf=1.0)
        below = ndtr((low - means) / deviation)
        return deviation, below, ndtr((high - means) / deviation) - below


@dataclass(frozen=True)
class Uniform:
    space: spaces.Box

    def act(self, observations: Arrays, generator: np.random.Generator) -> np.ndarray:
        low = _repeated(self.space.low, observations)
        return generator.uniform(low, self.space.high).astype(self.space.dtype)

    def log_probs(self, observations: Arrays, actions: np.ndarray) -> np.ndarray:
        return np.full(len(actions), -np.log(self.space.high - self.space.low, dtype=float).sum())

    def choices(self, observations: Arrays, generator: np.random.Generator) -> Choices:
        for _ in range(_DRAWS):
            actions = self.act(observations, generator)
            yield actions, np.full(len(actions), 1 / _DRAWS)


def _repeated(action: Any, observations: Arrays) -> np.ndarray:
    return np.broadcast_to(action, (len(next(arrays_in(observations))), *np.shape(action)))
