"""Finding a data set by its name, and reading its checked transitions."""

import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gymnasium
import torch
from gymnasium import Space

from reinforge.config.settings.control import ControlDataSettings
from reinforge.control.datasets import minari_sets
from reinforge.control.datasets.d4rl_files import d4rl_spaces, read_d4rl
from reinforge.control.datasets.dataset import Dataset
from reinforge.control.datasets.validation import check_recorded_in, validated
from reinforge.control.protocols import Transitions
from reinforge.control.spaces import Spaces, as_gymnasium, describe_spaces
from reinforge.core.errors import UserError

Source = str | os.PathLike[str]

_MINARI_ID = re.compile(r"[-\w]+(/[-\w]+)*-v\d+")
# h5py and Minari report damage in all of these ways.
_DAMAGE = (OSError, ValueError, LookupError, TypeError, AssertionError, RuntimeError)
log = logging.getLogger("reinforge")


def read_dataset(source: Source, observation_space: Space, action_space: Space) -> Dataset:
    """Read a Minari set, by its folder or id, or a D4RL-style HDF5 file."""
    path, name = _locate(source), os.fspath(source)
    with _explained(source):
        if path.is_file():
            dataset = read_d4rl(path)
        else:
            observed, acted = minari_sets.spaces_in(path)
            check_recorded_in(name, "observation", observed, observation_space)
            check_recorded_in(name, "action", acted, action_space)
            dataset = minari_sets.read_minari(path)
    return validated(dataset, name, observation_space, action_space)


def spaces_of(source: Source) -> Spaces:
    """The spaces that a data set was recorded in. For an HDF5 file they are a guess."""
    path = _locate(source)
    with _explained(source):
        if not path.is_file():
            return describe_spaces(*minari_sets.spaces_in(path))
        guessed = replace(describe_spaces(*d4rl_spaces(path)), is_guessed=True)
    log.warning(
        f"{source} does not state its spaces, so they are guessed from its values ({guessed}). A "
        "policy takes no action outside them. If the real ones differ, train with --env."
    )
    return guessed


def metadata_of(source: Source) -> dict[str, Any]:
    """What a Minari set says of itself. An HDF5 file says nothing."""
    return {} if (path := _locate(source)).is_file() else minari_sets.metadata_of(path)


def environment_of(source: Source) -> str | None:
    """The Gymnasium id that is all it takes to make the set's environment again, if any."""
    if not (text := metadata_of(source).get("env_spec")):
        return None
    with _explained(source):
        recorded = json.loads(text)
        spec = gymnasium.registry.get(recorded["id"])
        arguments = {k: v for k, v in recorded["kwargs"].items() if k != "render_mode"}
        is_plain = (
            spec is not None
            and not recorded.get("additional_wrappers")
            and (arguments, recorded["max_episode_steps"]) == (spec.kwargs, spec.max_episode_steps)
        )
    if not is_plain:
        log.warning(
            f"{source} was recorded in {recorded['id']}, which is not installed, or had other "
            "arguments or wrappers then. To evaluate in it, give it with --env."
        )
    return recorded["id"] if is_plain else None


@contextmanager
def _explained(source: Source) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise UserError(
            f"{source} is damaged: {error}. Download, copy or record it again."
        ) from error
    except ImportError as error:  # a set in Arrow's format, without pyarrow
        raise UserError(f"{source}: {error}") from error


def _locate(source: Source) -> Path:
    """An HDF5 file, or the folder that holds a Minari set's metadata.json."""
    name = os.fspath(source)
    path = Path(name).expanduser()
    if path.is_file():
        is_minaris = path.name in ("main_data.hdf5", "metadata.json")
        return path.parent if is_minaris and path.with_name("metadata.json").exists() else path
    if not path.exists():
        if not _MINARI_ID.fullmatch(name):
            raise UserError(
                f"There is no data set {name}. Give a Minari set's folder or id, or an HDF5 file."
            )
        path = minari_sets.require_minari().storage.get_dataset_path(name)
        if not path.exists():
            raise UserError(
                f"There is no folder {name}, and no Minari set of that id in {path}. Check the "
                f"name, or fetch it: minari download {name}"
            )
    for folder in (path / "data", path):
        if (folder / "metadata.json").is_file():
            return folder
    raise UserError(f"{name} is not a Minari set: it has no data/metadata.json. Check the path.")


@dataclass(frozen=True)
class TrainingData:
    spaces: Spaces
    transitions: Transitions  # in the order of their episodes, with every end marked
    fingerprint: str


def load_data(settings: ControlDataSettings, described: Spaces | None) -> TrainingData:
    """Without an environment's spaces, those of the data set serve."""
    described = described or spaces_of(settings.source)
    dataset = read_dataset(settings.source, *as_gymnasium(described))
    transitions = Transitions(
        observation=described.observation.pack(dataset.observations),
        action=described.action.from_env(torch.from_numpy(dataset.actions)),
        reward=torch.from_numpy(dataset.rewards),
        next_observation=described.observation.pack(dataset.next_observations),
        terminated=torch.from_numpy(dataset.terminated),
        truncated=torch.from_numpy(dataset.ended & ~dataset.terminated),
        valid=torch.ones(len(dataset), dtype=torch.bool),
    )
    return TrainingData(described, transitions, dataset.fingerprint)
