"""Checking a data set against its environment, and giving it the environment's types."""

from dataclasses import replace

import numpy as np
from gymnasium import Space, spaces

from reinforge.control.datasets.dataset import Arrays, Dataset
from reinforge.control.spaces import real_bounds
from reinforge.core.errors import UserError

_ROUNDING = 1e-4  # of an action's range


def validated(
    dataset: Dataset, source: str, observation_space: Space, action_space: Space
) -> Dataset:
    fit, number = _Validator(dataset, source), spaces.Box(-np.inf, np.inf, ())
    log_probs = dataset.log_probs
    return replace(
        dataset,
        observations=fit.values(dataset.observations, observation_space, "observation"),
        actions=fit.actions(dataset.actions, action_space),
        rewards=fit.values(dataset.rewards, number, "reward"),
        next_observations=fit.values(dataset.next_observations, observation_space, "observation"),
        log_probs=None if log_probs is None else fit.values(log_probs, number, "log-probability"),
    )


def check_recorded_in(source: str, what: str, recorded: Space, space: Space) -> None:
    """The spaces that a set declares can differ where its values do not show it."""
    if isinstance(recorded, spaces.MultiBinary):
        agree = recorded.shape == space.shape
    elif isinstance(recorded, spaces.Box) and isinstance(space, spaces.Box):
        theirs, ours = (real_bounds(box.low, box.high) for box in (recorded, space))
        # The bounds of observations are often loose, and change between versions.
        agree = theirs.shape == ours.shape and (what == "observation" or np.allclose(theirs, ours))
    else:
        # The arrays inside a nested space are checked one by one, and integer types may differ.
        is_nested = isinstance(space, spaces.Dict | spaces.Tuple)
        agree = is_nested or _choices(recorded) == _choices(space)
    if not agree:
        raise _mismatch(source, f"its {what} space is {recorded}", space)


def _choices(space: Space) -> list[object]:
    return [np.ravel(getattr(space, name, ())).tolist() for name in ("n", "nvec", "start")]


def _mismatch(source: str, finding: str, space: Space) -> UserError:
    return UserError(
        f"{source} does not match the environment: {finding}, and the environment has {space}. "
        "Give the environment that it was recorded in, or another data set."
    )


class _Validator:
    def __init__(self, dataset: Dataset, source: str) -> None:
        self._ended, self._source = dataset.ended, source

    def actions(self, values: Arrays, space: Space) -> np.ndarray:
        actions = self.values(values, space, "action")
        if not isinstance(space, spaces.Box):
            return actions
        low, high = real_bounds(space.low, space.high)
        slack = _ROUNDING * np.nan_to_num(high - low, posinf=1.0)
        outside = (actions < space.low - slack) | (actions > space.high + slack)
        self._refuse(outside, actions, "action", space)
        return actions.clip(space.low, space.high)

    def values(self, values: Arrays, space: Space, what: str) -> Arrays:
        if isinstance(space, spaces.Dict):
            if not isinstance(values, dict) or (space.spaces.keys() - values.keys()):
                keys = f"the keys {', '.join(values)}" if isinstance(values, dict) else "no keys"
                raise _mismatch(self._source, f"each {what} has {keys}", space)
            return {k: self.values(values[k], sub, f"{what} {k!r}") for k, sub in space.items()}
        if isinstance(space, spaces.Tuple) and isinstance(values, tuple):
            if len(values) != len(space):
                raise _mismatch(self._source, f"each {what} has {len(values)} parts", space)
            return tuple(self.values(*pair, what) for pair in zip(values, space, strict=True))
        if not isinstance(values, np.ndarray) or values.dtype.kind not in "biuf":
            raise _mismatch(self._source, f"its {what} is not an array of numbers", space)
        return self._array(values, space, what)

    def _array(self, values: np.ndarray, space: Space, what: str) -> np.ndarray:
        shape = space.shape
        if shape is None or (values.shape[1:] != shape and {values.shape[1:], shape} != {(), (1,)}):
            raise _mismatch(self._source, f"each {what} has shape {values.shape[1:]}", space)
        with np.errstate(invalid="ignore", over="ignore"):
            typed = values.astype(space.dtype, copy=False)
        if (faulty := ~(np.isfinite(values) & np.isfinite(typed))).any():
            raise UserError(
                f"{self._source}: the {what} {self._first(faulty, values)}, which is not a finite "
                "number. Correct that value, or remove the episode."
            )
        if typed.dtype.kind != "f":
            self._refuse(typed != values, values, what, space)
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            count = space.n if isinstance(space, spaces.Discrete) else space.nvec
            outside = (typed < space.start) | (typed >= space.start + count)
            self._refuse(outside, values, what, space)
        return typed.reshape(len(typed), *shape)

    def _refuse(self, faulty: np.ndarray, values: np.ndarray, what: str, space: Space) -> None:
        if faulty.any():
            raise _mismatch(self._source, f"the {what} {self._first(faulty, values)}", space)

    def _first(self, faulty: np.ndarray, values: np.ndarray) -> str:
        place = np.unravel_index(faulty.argmax(), faulty.shape)
        ends = np.flatnonzero(self._ended[: place[0]])
        step = place[0] - (ends[-1] + 1 if len(ends) else 0)
        return f"at step {step} of episode {len(ends)} (from 0) holds {values[place]:g}"
