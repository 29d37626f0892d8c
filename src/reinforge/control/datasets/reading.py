"""From whatever names a data set to its checked transitions."""

import os
import re
from pathlib import Path
from typing import Any

from gymnasium import Space

from reinforge.control.datasets import minari_sets
from reinforge.control.datasets.d4rl_files import read_d4rl
from reinforge.control.datasets.dataset import Dataset
from reinforge.control.datasets.fitting import check_recorded_in, fitted
from reinforge.core.errors import UserError

Source = str | os.PathLike[str]

_MINARI_ID = re.compile(r"[-\w]+(/[-\w]+)*-v\d+")
# h5py and Minari report damage in all of these ways.
_DAMAGE = (OSError, ValueError, LookupError, TypeError, AssertionError, RuntimeError)


def read_dataset(source: Source, observation_space: Space, action_space: Space) -> Dataset:
    """Read a Minari set, by its folder or id, or a D4RL-style HDF5 file."""
    path, name = _locate(source), os.fspath(source)
    try:
        if path.is_file():
            dataset = read_d4rl(path)
        else:
            dataset, observed, acted = minari_sets.read_minari(path)
            check_recorded_in(name, "observation", observed, observation_space)
            check_recorded_in(name, "action", acted, action_space)
    except _DAMAGE as error:
        raise UserError(
            f"{name} is damaged: {error}. Download, copy or record it again."
        ) from error
    except ImportError as error:  # a set in Arrow's format, without pyarrow
        raise UserError(f"{name}: {error}") from error
    return fitted(dataset, name, observation_space, action_space)


def metadata_of(source: Source) -> dict[str, Any]:
    """What a Minari set says of itself. An HDF5 file says nothing."""
    return {} if (path := _locate(source)).is_file() else minari_sets.metadata_of(path)


def environment_of(source: Source) -> str | None:
    """The Gymnasium id that the set was recorded in, if it says."""
    try:
        return minari_sets.environment_in(metadata_of(source))
    except _DAMAGE as error:
        raise UserError(f"{source} has a damaged env_spec ({error}). Give --env.") from error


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
