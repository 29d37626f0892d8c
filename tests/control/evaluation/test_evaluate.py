import json
import shutil

import gymnasium as gym
import minari
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from PIL import Image
from support import control_envs

from reinforge import UserError, control
from reinforge.control.datasets.sources import environment_of, read_dataset
from reinforge.control.evaluation.variation import grid_of

QUICK = {"control.envs": 1, "control.rollout_steps": 16, "control.epochs": 1, "eval.episodes": 0}


class Toll(gym.Env):
    """Three steps, each paying `rate` times `gears[1]`. It writes to one observation array."""

    observation_space = spaces.Box(0, 2000, (2,))
    action_space = spaces.Box(10, 20, (1,))

    def __init__(self, rate=1.0, render_mode=None):
        self.pay, self.gears, self.seen = rate, np.ones(2), np.zeros(2, np.float32)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.seen[:] = 1000, 1000 + self.np_random.normal()
        return self.seen, {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.seen[0] += 1
        return self.seen, self.pay * self.gears[1], bool(self.seen[0] == 1003), False, {}

    def render(self):
        return np.full((8, 12, 3), 60 * (self.seen[0] - 1000), np.uint8)


class Room(gym.Env):
    observation_space = spaces.Dict(
        view=spaces.Box(0, 255, (8, 8, 3), np.uint8),
        door=spaces.Discrete(3, start=1),
        hand=spaces.Tuple([spaces.Box(-1, 1, (2,)), spaces.MultiBinary(2)]),
    )
    action_space = spaces.Discrete(4, start=5)

    def reset(self, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), float(action), action == 5, False, {}


def trained(folder, env, **settings):
    return control.train(env=env, steps=32, out=folder, set=QUICK | settings)


@pytest.fixture(scope="module")
def toll(tmp_path_factory):
    more = {"optim.lr": 0.02, "checkpoint.every": 16}
    return trained(tmp_path_factory.mktemp("runs") / "toll", f"{__file__}:Toll", **more)


@pytest.fixture(scope="module")
def room(tmp_path_factory):
    more = {"env.max_episode_steps": 4, "network.image_features": 8, "optim.lr": 0.01}
    return trained(tmp_path_factory.mktemp("runs") / "room", f"{__file__}:Room", **more)


@pytest.fixture(scope="module")
def pole(tmp_path_factory):
    return trained(
        tmp_path_factory.mktemp("runs") / "pole", "CartPole-v1", **{"env.max_episode_steps": 30}
    )


def test_a_recording_mixes_checkpoints_noise_and_random_play(toll, tmp_path):
    how = {"episodes": 11, "noise": [0.1, 0.5], "checkpoint": "all", "videos": True}
    shares = control.record([toll, "random"], tmp_path / "set", **how)
    assert [(share.noise, share.episodes) for share in shares] == [
        (0.1, 3), (0.5, 2), (0.1, 2), (0.5, 2), (None, 2)
    ]  # fmt: skip
    assert minari.MinariDataset(tmp_path / "set/data").total_steps == 33
    data = read_dataset(tmp_path / "set", Toll.observation_space, Toll.action_space)
    assert data.observations[:, 0].tolist() == [1000, 1001, 1002] * 11
    assert data.log_probs[-6:] == pytest.approx(np.log(0.1))
    assert len(list((tmp_path / "set/videos").iterdir())) == 11
    control.record([toll, "random"], tmp_path / "again", **how | {"videos": False})
    again = read_dataset(tmp_path / "again", Toll.observation_space, Toll.action_space)
    assert again.fingerprint == data.fingerprint


def test_the_policy_that_recorded_a_set_is_estimated_at_the_sets_own_mean(room, tmp_path):
    (share,) = control.record(room, tmp_path / "set", episodes=25, noise=0.5)
    found = control.estimate(room, tmp_path / "set", noise=0.5)
    (estimate,) = found.policies.values()
    assert found.horizon == 4
    assert estimate.effective_episodes == pytest.approx(25)
    assert estimate.importance_sampling.value == pytest.approx(share.mean_return)
    assert json.loads(json.dumps(found.as_json()))["ranking"] == [str(room.path)]


def test_an_offline_run_is_scored_beside_what_recorded_its_data(pole, tmp_path, caplog):
    data, plain = tmp_path / "set", {"env.max_episode_steps": "none"}
    (share,) = control.record(pole, data, episodes=3, noise=1.0, set=plain)
    settings = {"control.rollout_steps": 2, "eval.episodes": 0, "network.hidden": [8]}
    run = control.train(recipe="bc", data=data, steps=2, out=tmp_path / "bc", set=settings)
    assert control.evaluate(run, episodes=1)["behaviour"] == {
        "mean_return": pytest.approx(share.mean_return),
        "best_without_noise": share.mean_return_without_noise,
    }
    shutil.rmtree(data)
    assert "behaviour" not in control.evaluate(run, episodes=1)


def test_a_set_does_not_pass_a_changed_environment_off_as_the_plain_one(tmp_path):
    control.record("random", tmp_path / "set", env="Pendulum-v1", episodes=1, set={"env.g": 2.0})
    assert environment_of(tmp_path / "set") is None


def test_mistakes_in_recording_write_nothing(toll, room, tmp_path):
    cases = [
        ([toll, room], {}, "room does not fit the environment"),
        ("random", {}, "Give --env"),
        (toll, {"noise": 1.5}, "from 0 to 1"),
        (toll, {"noise": [0.1, 0.2], "episodes": 1}, "cannot cover 2"),
        (toll, {"set": {"optim.lr": 1}}, "only the environment"),
        (toll, {"set": {"env.rate": float("inf")}, "episodes": 1}, "reward at step 0 .* inf"),
        (tmp_path / "none", {}, "not a run folder"),
    ]
    for policies, arguments, message in cases:
        with pytest.raises(UserError, match=message):
            control.record(policies, tmp_path / "set", **arguments)
    assert not list(tmp_path.iterdir())


def test_a_family_of_environments_has_a_mean_and_a_worst_case(toll):
    row = control.evaluate(toll, episodes=2, vary=["rate=1:3:3", "gears.1=-1,2"])
    assert row["mean_return"] == 3
    assert [point["mean_return"] for point in row["varied"]["points"]] == [-3, 6, -6, 12, -9, 18]
    assert row["varied"]["mean_return"] == 3
    assert (row["varied"]["worst_return"], row["varied"]["worst_at"]) == (
        -9,
        {"rate": 3, "gears.1": -1},
    )
    with pytest.raises(UserError, match=r"no argument or attribute 'rte'. Did you mean 'rate'"):
        control.evaluate(toll, vary={"rte": [1]})


def test_a_carts_mass_takes_effect(pole):
    points = control.evaluate(pole, episodes=4, vary={"masscart": [1.0, 1e6]})["varied"]["points"]
    assert points[0]["mean_return"] != points[1]["mean_return"]


def test_ranges_and_lists_are_parsed():
    assert [point["g"] for point in grid_of("g=8:9")] == [8, 8.25, 8.5, 8.75, 9]
    assert grid_of(["map=4x4, 8x8", "wet=true"]) == [
        {"map": m, "wet": True} for m in ("4x4", "8x8")
    ]
    for text in ("g", "g=", "g=1,,2", "g=a:b", "g=1:2:1"):
        with pytest.raises(UserError, match="NAME=LOW:HIGH"):
            grid_of(text)


def test_a_gif_has_a_frame_for_every_state(toll, room, tmp_path):
    row = control.evaluate(toll, episodes=1, video=tmp_path / "one.gif")
    with Image.open(row["video"]["file"]) as film:
        assert (film.n_frames, film.size) == (4, (12, 8))
        film.seek(3)
        assert film.convert("RGB").getpixel((0, 0)) == (180, 180, 180)
    with pytest.raises(UserError, match="take render_mode"):
        control.evaluate(room, episodes=1, video=tmp_path / "two.gif")
    with pytest.raises(UserError, match=r"ends in .gif or .mp4"):
        control.evaluate(toll, episodes=1, video=tmp_path / "one.avi")


@pytest.mark.real
def test_onnx_holds_the_normalisation_and_the_action_scaling(toll, tmp_path):
    path, policy = control.export(toll, tmp_path / "policy.onnx"), control.load_policy(toll)
    seen = np.random.default_rng(0).normal(1000.5, 1, (7, 2)).astype(np.float32)
    session = onnxruntime.InferenceSession(path)
    (actions,) = session.run(["action"], {"observation": seen})
    assert actions == pytest.approx(np.array([policy.predict(row) for row in seen]), abs=1e-4)
    assert actions.min() >= 10 and actions.max() <= 20 and np.ptp(actions) > 0.1
    assert session.run(None, {"observation": seen[:1]})[0].shape == (1, 1)
    assert b"site-packages" not in path.read_bytes()


@pytest.mark.real
def test_onnx_has_an_input_for_each_array_of_an_observation(room, tmp_path):
    session = onnxruntime.InferenceSession(control.export(room, tmp_path / "policy.onnx"))
    policy = control.load_policy(room)
    for seen in (Room().reset(seed=seed)[0] for seed in range(10)):
        arrays = {"view": seen["view"], "door": seen["door"], "hand.0": seen["hand"][0]}
        arrays["hand.1"] = seen["hand"][1].astype(np.float32)
        (actions,) = session.run(
            None, {f"observation.{k}": np.array([v]) for k, v in arrays.items()}
        )
        assert actions.tolist() == [policy.predict(seen)]


@pytest.mark.real
@pytest.mark.parametrize(
    ("recipe", "env"),
    [
        ("sac", "Pendulum-v1"),
        ("td3", "Pendulum-v1"),
        ("dqn", "Acrobot-v1"),
        ("ppo", control_envs.Dials),
    ],
)
def test_onnx_holds_every_kind_of_policy(recipe, env, tmp_path):
    changes = {"network.hidden": [8], "control.rollout_steps": 16, "eval.episodes": 0}
    changes |= {} if recipe == "ppo" else {"replay.warmup": 8}
    run = control.train(recipe=recipe, env=env, steps=16, out=tmp_path / "run", set=changes)
    session = onnxruntime.InferenceSession(control.export(run, tmp_path / "policy.onnx"))
    space = (gym.make(env) if isinstance(env, str) else env()).observation_space
    space.seed(0)
    seen, policy = np.array([space.sample() for _ in range(7)]), control.load_policy(run)
    (actions,) = session.run(None, {"observation": seen})
    assert actions == pytest.approx(np.array([policy.predict(row) for row in seen]), abs=1e-4)
