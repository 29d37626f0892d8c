"""From whatever names a data set to its checked transitions."""

import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium
from gymnasium import Space

from reinforge.control.datasets import minari_sets
from reinforge.control.datasets.d4rl_files import d4rl_spaces, read_d4rl
from reinforge.control.datasets.dataset import Dataset
from reinforge.control.datasets.validation import check_recorded_in, validated
from reinforge.control.spaces import Spaces, describe_spaces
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
    """Those that it was recorded in, or for an HDF5 file a guess at them."""
    path = _locate(source)
    with _explained(source):
        if not path.is_file():
            return describe_spaces(*minari_sets.spaces_in(path))
        guessed = replace(describe_spaces(*d4rl_spaces(path)), is_guessed=True)
    log.warning(
        "%s does not state its spaces, so they are guessed from its values (%s). A policy takes no "
        "action outside them. If the real ones differ, train with --env.",
        *(source, guessed),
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
            "%s was recorded in %s, which is not installed, or had other arguments or wrappers "
            "then. To evaluate in it, give it with --env.",
            *(source, recorded["id"]),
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
