import dataclasses
import json

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

from reinforge.control.datasets.dataset import Dataset
from reinforge.control.datasets.minari_sets import write_dataset
from reinforge.control.datasets.sources import environment_of, read_dataset
from reinforge.core.errors import UserError

SEEN, DONE = spaces.Box(-100, 100, (1,)), spaces.Box(-2, 2, (1,))


def column(*values):
    return np.array(values, np.float32)[:, None]


def two_episodes():
    """A true ending after 2 steps, then a time limit after 3."""
    first = column(0, 1, 2), column(1, -1), np.array([1.0, 2]), True, np.array([-0.1, -0.2])
    second = column(10, 11, 12, 13), column(0, 2, 0), np.array([3.0, 4, 5]), False, -np.ones(3)
    return Dataset.joined([Dataset.of_episode(*first), Dataset.of_episode(*second)])


def d4rl(path, **changes):
    arrays = {
        "observations": column(0, 1, 10, 11, 12, 20, 21),
        "actions": column(1, -1, 0, 2, 0, 1, 1),
        "rewards": np.arange(1.0, 8),
        "terminals": [0, 1, 0, 0, 0, 0, 0],
        "timeouts": [0, 0, 0, 0, 1, 0, 0],
        "next_observations": column(1, 2, 11, 12, 13, 21, 22),
    }
    with h5py.File(path / "set.hdf5", "w") as file:
        file.update({k: v for k, v in (arrays | changes).items() if v is not None})
    return path / "set.hdf5"


def test_minari_loads_a_written_set_by_id_and_so_do_we(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    write_dataset(two_episodes(), tmp_path / "mine-v0", SEEN, DONE, gym.spec("Pendulum-v1"))
    first, second = minari.load_dataset("mine-v0").iterate_episodes()
    assert second.observations[:, 0].tolist() == [10, 11, 12, 13]
    assert (first.terminations.tolist(), first.truncations.any()) == ([False, True], False)
    assert (second.truncations.tolist(), second.terminations.any()) == ([False, False, True], False)
    for source in ("mine-v0", tmp_path / "mine-v0", tmp_path / "mine-v0/data/main_data.hdf5"):
        read = read_dataset(source, SEEN, DONE)
        assert read.next_observations[:, 0].tolist() == [1, 2, 11, 12, 13]
        assert read.terminated.tolist() == [False, True, False, False, False]
        assert read.log_probs == pytest.approx([-0.1, -0.2, -1, -1, -1])
        assert read.returns(0.5).tolist() == [2, 6.25]
        assert environment_of(source) == "Pendulum-v1"


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_a_set_that_minari_wrote_is_read(tmp_path, monkeypatch, data_format):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    seen = spaces.Dict(place=spaces.Box(0, 9, (2,)), door=spaces.Discrete(3))
    done = spaces.Discrete(2, start=5)
    episode = EpisodeBuffer(
        observations={"place": np.arange(6, dtype="f").reshape(3, 2), "door": np.array([0, 1, 2])},
        actions=np.array([5, 6]),
        rewards=[0.0, 1.0],
        terminations=[False, True],
        truncations=[False, False],
    )
    minari.create_dataset_from_buffers(
        "lab/doors-v1",
        [episode],
        observation_space=seen,
        action_space=done,
        data_format=data_format,
    )
    read = read_dataset("lab/doors-v1", seen, done)
    assert read.next_observations["place"].tolist() == [[2, 3], [4, 5]]
    assert (read.actions.tolist(), read.log_probs) == ([5, 6], None)
    with pytest.raises(UserError, match="each observation has the keys"):
        read_dataset("lab/doors-v1", spaces.Dict(key=SEEN), done)


def test_images_are_stored_without_loss(tmp_path):
    seen = spaces.Box(0, 255, (32, 32, 3), np.uint8)
    images = np.random.default_rng(0).integers(256, size=(3, 32, 32, 3), dtype=np.uint8)
    episode = Dataset.of_episode(images, column(0, 0), np.zeros(2), True)
    write_dataset(episode, tmp_path / "set", seen, DONE)
    assert (read_dataset(tmp_path / "set", seen, DONE).next_observations == images[1:]).all()


@pytest.mark.parametrize("changes", [{}, {"timeouts": None}, {"rewards": column(*range(1, 8))}])
def test_an_hdf5_file_is_cut_into_episodes(tmp_path, changes):
    read = read_dataset(d4rl(tmp_path, **changes), SEEN, DONE)
    assert read.returns().tolist() == [3, 12, 13]
    assert np.flatnonzero(read.terminated).tolist() == [1]


def test_rows_that_do_not_follow_each_other_are_never_joined(tmp_path):
    thinned = d4rl(tmp_path, observations=column(0, 1, 10, 50, 12, 20, 21))
    assert np.flatnonzero(read_dataset(thinned, SEEN, DONE).ended).tolist() == [1, 2, 4, 6]


def test_without_next_observations_no_step_leads_into_another_episode(tmp_path):
    read = read_dataset(d4rl(tmp_path, next_observations=None), SEEN, DONE)
    going = ~read.terminated
    assert read.observations[:, 0].tolist() == [0, 1, 10, 11, 20]
    assert read.next_observations[going, 0].tolist() == [1, 11, 12, 21]
    assert read.ended.tolist() == [False, True, False, True, True]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": [1, 1, 1, np.nan, 1, 1, 1]}, "reward at step 1 of episode 1 .* holds nan"),
        (
            {"observations": column(0, 1, 10, 11, 12, np.inf, 21)},
            "step 0 of episode 2 .* holds inf",
        ),
        ({"actions": column(0, 3, 0, 0, 0, 0, 0)}, "does not match.*step 1 of episode 0.* holds 3"),
        ({"actions": np.zeros((7, 2))}, r"does not match.*each action has shape \(2,\)"),
        ({"actions": np.zeros((6, 1))}, "damaged: it has 7 rewards and 6 actions"),
        ({"actions": [b"left"] * 7}, "not an array of numbers"),
        ({"terminals": [0, 0.5, 0, 0, 0, 0, 0]}, "terminals are not all 0 or 1"),
        ({"terminals": None}, "has no 'terminals'"),
    ],
)
def test_a_fault_is_named_with_its_place(tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        read_dataset(d4rl(tmp_path, **changes), SEEN, DONE)


def test_discrete_actions_may_be_stored_as_a_column_of_floats_but_must_be_in_range(tmp_path):
    path = d4rl(tmp_path)
    assert read_dataset(path, SEEN, spaces.Discrete(4, start=-1)).actions[:2].tolist() == [1, -1]
    with pytest.raises(UserError, match="holds -1"):
        read_dataset(path, SEEN, spaces.Discrete(4))


def test_a_set_of_other_action_bounds_is_refused_though_its_values_fit(tmp_path):
    write_dataset(two_episodes(), tmp_path / "set", SEEN, DONE)
    with pytest.raises(UserError, match=r"its action space is Box\(-2.0"):
        read_dataset(tmp_path / "set", SEEN, spaces.Box(-5, 5, (1,)))


def test_damaged_and_missing_sets_are_explained(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    for name in "abc":
        write_dataset(two_episodes(), tmp_path / name, SEEN, DONE)
    for path in (tmp_path / "a/data/main_data.hdf5", d4rl(tmp_path)):
        path.write_bytes(path.read_bytes()[:1500])
    (tmp_path / "b/data/metadata.json").write_text(json.dumps({"env_spec": "{}"}))
    (tmp_path / "notes.csv").write_text("a,b")
    cases = {
        tmp_path / "a": "is damaged",
        tmp_path / "set.hdf5": "is damaged",
        tmp_path / "b": "does not give the spaces",
        tmp_path / "notes.csv": "not an HDF5 file",
        tmp_path: "not a Minari set",
        tmp_path / "none.h5": "There is no data set",
        "D4RL/door/human-v2": "minari download D4RL/door/human-v2",
    }
    for source, message in cases.items():
        with pytest.raises(UserError, match=message):
            read_dataset(source, SEEN, DONE)
    with pytest.raises(UserError, match="already there"):
        write_dataset(two_episodes(), tmp_path / "c", SEEN, DONE)


def test_the_fingerprint_follows_the_content():
    one = two_episodes()
    assert one.fingerprint == two_episodes().fingerprint
    assert one.fingerprint != dataclasses.replace(one, rewards=one.rewards + 1).fingerprint
