"""Transitions in the order in which they happened, in the environment's own units."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

Arrays = Any  # an array, or a dictionary or tuple of them, as its space is built


def map_arrays(function: Callable[..., Any], *trees: Arrays) -> Arrays:
    """Call it on the arrays that are at the same place in each."""
    if isinstance(trees[0], dict):
        return {key: map_arrays(function, *(tree[key] for tree in trees)) for key in trees[0]}
    if isinstance(trees[0], tuple):
        return tuple(map_arrays(function, *parts) for parts in zip(*trees, strict=True))
    return function(*trees)


def arrays_in(tree: Arrays) -> Iterator[np.ndarray]:
    if isinstance(tree, dict | tuple):
        for part in [tree[key] for key in sorted(tree)] if isinstance(tree, dict) else tree:
            yield from arrays_in(part)
    else:
        yield tree


def take(tree: Arrays, rows: Any) -> Arrays:
    return map_arrays(lambda array: array[rows], tree)


def concatenate(trees: Sequence[Arrays]) -> Arrays:
    return map_arrays(lambda *arrays: np.concatenate(arrays), *trees)


@dataclass(frozen=True, eq=False)
class Dataset:
    observations: Arrays
    actions: np.ndarray
    rewards: np.ndarray
    next_observations: Arrays
    terminated: np.ndarray  # true endings, after which nothing more could be earned
    ended: np.ndarray  # the last step of every episode, whatever ended it
    log_probs: np.ndarray | None = None  # of each action, under the policy that took it

    @classmethod
    def of_episode(
        cls,
        observations: Arrays,
        actions: np.ndarray,
        rewards: np.ndarray,
        terminated: bool,
        log_probs: np.ndarray | None = None,
    ) -> "Dataset":
        """There is one more observation than there are actions."""
        ended = np.arange(len(rewards)) == len(rewards) - 1
        before, after = take(observations, slice(-1)), take(observations, slice(1, None))
        return cls(before, actions, rewards, after, ended & terminated, ended, log_probs)

    @classmethod
    def joined(cls, parts: Sequence["Dataset"]) -> "Dataset":
        """It has log-probabilities only if every part has."""
        names = [n for n in cls.__dataclass_fields__ if all(vars(p)[n] is not None for p in parts)]
        return cls(**{name: concatenate([vars(part)[name] for part in parts]) for name in names})

    def only(self, episodes: np.ndarray) -> "Dataset":
        """The episodes for which the mask is true."""
        rows = episodes[self.episode_numbers]
        fields = ((name, vars(self)[name]) for name in self.__dataclass_fields__)
        return Dataset(**{name: take(data, rows) for name, data in fields if data is not None})

    @property
    def episode_numbers(self) -> np.ndarray:
        """The number of each step's episode."""
        return np.cumsum(self.ended) - self.ended

    def __len__(self) -> int:
        return len(self.rewards)

    @cached_property
    def episodes(self) -> list[slice]:
        ends = (np.flatnonzero(self.ended) + 1).tolist()
        return [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]

    def returns(self, discount: float = 1.0) -> np.ndarray:
        each = (self.rewards[episode].astype(float) for episode in self.episodes)
        return np.array([rewards @ discount ** np.arange(len(rewards)) for rewards in each])

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        steps = self.observations, self.actions, self.rewards, self.next_observations
        for array in arrays_in((*steps, self.terminated, self.ended)):
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()[:16]
