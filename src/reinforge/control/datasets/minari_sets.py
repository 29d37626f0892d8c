"""Minari's format, through Minari's own storage classes."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.envs.registration import EnvSpec

from reinforge.control.datasets.dataset import Dataset, arrays_in, concatenate, take
from reinforge.core.errors import UserError
from reinforge.core.extras import require_extra
from reinforge.runs.files import atomic_folder, read_json

LOG_PROBS = "action_log_probs"  # among the infos, as D4RL names them


def require_minari() -> Any:
    require_extra("A data set of episodes", "control")
    import minari

    return minari


def metadata_of(data: Path) -> dict[str, Any]:
    """`data` is the folder that holds metadata.json."""
    metadata = read_json(data / "metadata.json")
    # Without the spaces, Minari would call whatever entry point the file names to learn them.
    if not isinstance(metadata, dict) or {"observation_space", "action_space"} - metadata.keys():
        raise UserError(f"{data / 'metadata.json'} does not give the spaces. Restore the file.")
    return metadata


def spaces_in(data: Path) -> tuple[Space, Space]:
    storage = _storage(data)
    return storage.observation_space, storage.action_space


def read_minari(data: Path) -> Dataset:
    storage = _storage(data)
    stored = storage.get_episodes(range(storage.total_episodes))
    episodes = [_episode(episode) for episode in stored if len(episode["rewards"])]
    if not episodes:
        raise ValueError("it has no episodes")
    return Dataset.joined(episodes)


def _storage(data: Path) -> Any:
    metadata_of(data)
    return require_minari().dataset.minari_storage.MinariStorage.read(data)


def _episode(stored: Mapping[str, Any]) -> Dataset:
    steps, observations = len(stored["rewards"]), stored["observations"]
    for name, extra in (("observations", 1), ("actions", 0)):
        if odd := {len(array) for array in arrays_in(stored[name])} - {steps + extra}:
            raise ValueError(f"episode {stored['id']} has {steps} rewards and {min(odd)} {name}")
    log_probs = (stored.get("infos") or {}).get(LOG_PROBS)
    return Dataset.of_episode(
        observations,
        stored["actions"],
        stored["rewards"],
        bool(stored["terminations"][-1]),
        None if log_probs is None else log_probs[-steps:],  # the first info is the reset's
    )


def check_free(folder: Path) -> None:
    if folder.is_file() or any(folder.glob("*")):
        raise UserError(f"{folder} is already there, and is not empty. Choose another --out.")


def write_dataset(
    dataset: Dataset,
    folder: str | Path,
    observation_space: Space,
    action_space: Space,
    spec: EnvSpec | None = None,
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Write a new Minari set, whole or not at all. Images are stored without loss."""
    minari, folder = require_minari(), Path(folder).resolve()
    check_free(folder)
    name = re.sub(r"[^-\w]", "_", folder.name)
    about = {
        "dataset_id": name if re.search(r".-v\d+$", name) else f"{name}-v0",
        "minari_version": minari.__version__,
    }
    try:
        with atomic_folder(folder) as aside:
            storage = minari.dataset.minari_storage.MinariStorage.new(
                aside / "data", observation_space, action_space, spec, jpeg_encoding=False
            )
            storage.update_metadata(about | dict(metadata or {}))
            storage.update_episodes(_buffer(dataset, rows) for rows in dataset.episodes)
    except OSError as error:
        raise UserError(f"Cannot write {folder}: {error}. Choose another --out.") from error


def _buffer(dataset: Dataset, rows: slice) -> Any:
    final = take(dataset.next_observations, slice(rows.stop - 1, rows.stop))
    log_probs = dataset.log_probs
    return require_minari().data_collector.EpisodeBuffer(
        observations=concatenate([take(dataset.observations, rows), final]),
        actions=dataset.actions[rows],
        rewards=dataset.rewards[rows],
        terminations=dataset.terminated[rows],
        truncations=dataset.ended[rows] & ~dataset.terminated[rows],
        infos={} if log_probs is None else {LOG_PROBS: np.append(0.0, log_probs[rows])},
    )
