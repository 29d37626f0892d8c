"""D4RL's format: one HDF5 file of arrays with a row per step."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from reinforge.control.datasets.dataset import Arrays, Dataset, arrays_in, take
from reinforge.control.datasets.minari_sets import LOG_PROBS, require_minari
from reinforge.core.errors import UserError

_NEEDED = ("observations", "actions", "rewards", "terminals")
_OPTIONAL = ("timeouts", "next_observations", f"infos/{LOG_PROBS}")
log = logging.getLogger("reinforge")


def read_d4rl(path: Path) -> Dataset:
    stored = _read(path)
    steps = len(stored["rewards"])
    for name, tree in stored.items():
        if counts := {len(array) for array in arrays_in(tree)} - {steps}:
            raise ValueError(f"it has {steps} rewards and {min(counts)} {name}")
    if not steps:
        raise ValueError("it has no steps")
    terminated = _flags(stored["terminals"], "terminals")
    ended = terminated | _flags(stored.get("timeouts", terminated), "timeouts")
    ended[-1] = True
    observations, keep = stored["observations"], np.ones(steps, bool)
    if (following := stored.get("next_observations")) is None:
        if "timeouts" not in stored:
            log.warning(
                f"{path} has neither timeouts nor next_observations, so an episode that a time "
                "limit cut is joined to the next one. Add either array to the file."
            )
        # What followed the last step before a time limit is lost, so the one before it is last.
        following = take(observations, np.arange(steps) + ~ended)
        keep = terminated | ~ended
        ended[:-1] |= ~keep[1:]
    else:  # the rows may also have been shuffled, thinned or joined
        for now, then in zip(arrays_in(observations), arrays_in(following), strict=True):
            jumps = ~np.isclose(now[1:], then[:-1])
            ended[:-1] |= jumps.any(tuple(range(1, jumps.ndim)))
    if not keep.any():
        raise ValueError("no step has a next observation")
    log_probs = stored.get(f"infos/{LOG_PROBS}")
    return Dataset(
        take(observations, keep),
        take(stored["actions"], keep),
        stored["rewards"].reshape(steps)[keep],
        take(following, keep),
        terminated[keep],
        ended[keep],
        None if log_probs is None else log_probs.reshape(steps)[keep],
    )


def d4rl_spaces(path: Path) -> tuple[Space, Space]:
    """The file does not state them, so they are guessed from its values."""
    stored = _read(path)
    return _space(stored["observations"]), _action_space(stored["actions"], path)


def _action_space(actions: Arrays, path: Path) -> Space:
    if not isinstance(actions, np.ndarray):
        raise UserError(f"{path} has a group of actions. Store them as one array.")
    if actions.dtype.kind in "iu" and actions.size == len(actions):
        lowest = min(int(actions.min()), 0)
        return spaces.Discrete(int(actions.max()) + 1 - lowest, start=lowest)
    # A value that is not finite is refused later, with its place.
    values = np.nan_to_num(actions.astype(np.float32), posinf=0, neginf=0)
    if (np.abs(values) <= 1.0001).all():  # D4RL's custom
        return spaces.Box(-1, 1, actions.shape[1:])
    if (values == values.round()).all():
        raise UserError(
            f"The actions in {path} are all whole numbers, which may be choices or amounts. Store "
            "choices as one column of integers, or give --env, which says what they are."
        )
    return spaces.Box(np.asarray(values.min(0)), np.asarray(values.max(0)))


def _space(values: Arrays) -> Space:
    if isinstance(values, dict):
        return spaces.Dict({key: _space(array) for key, array in values.items()})
    if values.dtype == np.uint8:
        return spaces.Box(0, 255, values.shape[1:], np.uint8)
    return spaces.Box(-np.inf, np.inf, values.shape[1:])


def _read(path: Path) -> dict[str, Arrays]:
    require_minari()
    import h5py

    def arrays(node: Any) -> Arrays:
        return {k: arrays(v) for k, v in node.items()} if isinstance(node, h5py.Group) else node[()]

    if not h5py.is_hdf5(path):
        raise UserError(f"{path} is not an HDF5 file. Give one, or a Minari set's folder or id.")
    with h5py.File(path, "r") as file:
        if missing := [name for name in _NEEDED if name not in file]:
            raise UserError(
                f"{path} has no {missing[0]!r}; it holds {', '.join(file) or 'nothing':.200}. A "
                f"D4RL-style file has the arrays {', '.join(_NEEDED)}."
            )
        return {name: arrays(file[name]) for name in (*_NEEDED, *_OPTIONAL) if name in file}


def _flags(values: np.ndarray, name: str) -> np.ndarray:
    if not np.isin(values, (0, 1)).all():
        raise ValueError(f"its {name} are not all 0 or 1")
    return values.reshape(len(values)).astype(bool)
