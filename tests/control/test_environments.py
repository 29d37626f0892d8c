import contextlib

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from support import control_envs

from reinforge import UserError
from reinforge.config.settings import PartSpec
from reinforge.config.settings.control import NetworkSettings
from reinforge.control.envs.factory import open_envs
from reinforge.control.envs.sequential import SequentialEnvs
from reinforge.control.episodes import EpisodeTracker, play
from reinforge.control.policy import Policy
from reinforge.control.spaces import describe_spaces, to_env_array

SHARED = control_envs.Toll()
MODES = ["loop", "NEXT_STEP", "SAME_STEP", "DISABLED", "tensors"]


def counters(mode, lengths, ending="terminated"):
    if mode == "loop":
        return SequentialEnvs(
            [control_envs.Counter(n, ending) for n in lengths], torch.device("cpu")
        )
    maker = (
        {"name": control_envs.TensorCounters}
        if mode == "tensors"
        else {"name": control_envs.counters, "mode": mode}
    )
    return open_envs(PartSpec(**maker, lengths=lengths, ending=ending), len(lengths))


def stepped(envs, count, seed=0):
    envs.reset(seed)
    return [envs.step(torch.zeros(envs.count, dtype=torch.long), ["cost"]) for _ in range(count)]


def history(steps, env):
    return [
        tuple(
            column[env].item()
            for column in (
                *(s.observation, s.next_observation, s.reward),
                *(s.terminated, s.truncated, s.info["cost"]),
            )
        )
        for s in steps
        if s.valid[env]
    ]


def policy_for(envs):
    return Policy(envs.spaces, NetworkSettings(hidden=[]), "categorical")


@pytest.mark.parametrize("ending", ["terminated", "truncated", "both"])
@pytest.mark.parametrize("mode", MODES)
def test_every_way_of_resetting_stores_the_same_transitions_from_a_reused_array(mode, ending):
    steps = stepped(counters(mode, [2, 3], ending), 8)
    ends = (ending != "truncated", ending == "truncated", 0.5)  # termination wins
    short = [(0, 1, 1, False, False, 0), (1, 2, 1, *ends)]
    long = [(0, 1, 1, False, False, 0), (1, 2, 1, False, False, 0), (2, 3, 1, *ends)]
    assert history(steps, 0)[:6] == short * 3
    assert history(steps, 1)[:6] == long * 2


@pytest.mark.parametrize("mode", MODES)
def test_episodes_count_only_real_steps_beyond_the_first_and_across_rollouts(mode):
    steps, tally = stepped(counters(mode, [5]), 18), EpisodeTracker(1)
    ended = tally.add(steps[:7]) + tally.add(steps[7:])
    assert [(e.length, e.reward, e.totals) for e in ended] == [(5, 5, {"cost": 0.5})] * 3


@pytest.mark.parametrize("mode", MODES)
def test_evaluation_does_not_favour_the_episodes_that_end_first(mode):
    envs = counters(mode, [1, 20])
    assert [e.length for e in play(policy_for(envs), envs, 4, seed=0)] == [1, 1, 20, 20]
    assert [e.length for e in play(policy_for(envs), envs, 1, seed=0)] == [1]


def test_an_episode_without_an_end_is_cut_with_a_warning(caplog):
    envs = counters("loop", [3, -1])
    played = play(policy_for(envs), envs, 5, seed=0, max_steps=7)
    assert [episode.length for episode in played] == [3, 3, 3, 7, 7]
    assert "2 episodes had not ended after 7 steps" in caplog.text


def test_a_factory_takes_a_time_limit_that_it_does_not_name():
    envs = open_envs(PartSpec(name=control_envs.Counter, length=-1, max_episode_steps=2), 1)
    assert [step.truncated.item() for step in stepped(envs, 4)] == [False, True] * 2


def test_without_a_last_observation_the_one_before_stands_in_with_a_warning(caplog):
    envs = open_envs(PartSpec(name=control_envs.TensorCounters, ending="truncated", final=False), 1)
    assert history(stepped(envs, 2), 0)[1][:2] == (1, 1)
    assert "final_obs" in caplog.text


def test_tensor_environments_are_stepped_without_arrays(monkeypatch):
    envs = counters("tensors", [2, 3])
    monkeypatch.setattr(torch.Tensor, "numpy", None)
    monkeypatch.setattr(torch, "from_numpy", None)
    assert stepped(envs, 3)[2].next_observation.tolist() == [[1], [3]]


def test_actions_are_shifted_scaled_and_bounded_only_at_the_boundary():
    envs = open_envs(PartSpec(name=control_envs.Target), 4)
    envs.reset(0)
    sampled = torch.tensor([[-3.0], [0.0], [0.6], [1.5]])
    step = envs.step(sampled)
    assert step.reward.tolist() == pytest.approx([-8, -3, 0, -2])  # 10, 15, 18, 20
    assert torch.equal(step.action, sampled)
    envs = open_envs(PartSpec(name=control_envs.Target, discrete=True), 2)
    envs.reset(0)
    assert envs.step(torch.tensor([0, 1])).reward.tolist() == [-1, 0]


def test_bounds_that_float32_cannot_hold_and_missing_bounds_are_respected():
    box = spaces.Box(np.array([-0.1, 0.0]), np.array([0.1, np.inf]), dtype=np.float64)
    actions = describe_spaces(spaces.Discrete(1), box).action
    moved = to_env_array(box, actions.to_env(torch.tensor([[5.0, 7.0], [-5.0, -7.0]])))
    assert moved.tolist() == [[0.1, 7.0], [-0.1, 0.0]]


def test_nested_observations_become_one_row():
    space = spaces.Dict(
        b=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary(2)]),
        a=spaces.Box(0, 9, (2, 1), np.float64),
        c=spaces.MultiDiscrete([2, 3]),
    )
    observation = {"a": np.array([[4.0], [5.0]]), "b": [1, np.array([1, 0])], "c": np.array([1, 0])}
    rows = describe_spaces(space, spaces.Discrete(2)).observation.stack([observation])
    assert rows.tolist() == [[4, 5, 0, 0, 1, 1, 0, 0, 1, 1, 0, 0]]


@pytest.mark.parametrize(
    ("space", "observation", "message"),
    [
        (spaces.Discrete(3), 3, "The observation is 3, and its space has 0 to 2"),
        (spaces.Discrete(3, start=1), 0, "is 0, and its space has 1 to 3"),
        (spaces.Discrete(3), 0.5, "is 0.5"),
        (
            spaces.Dict(a=spaces.MultiDiscrete([2, 4])),
            {"a": [1, -1]},
            r"^Element 1 of the observation\['a'\] is -1, and its space has 0 to 3",
        ),
    ],
)
def test_a_discrete_observation_outside_its_space_is_named(space, observation, message):
    described = describe_spaces(space, spaces.Discrete(2)).observation
    with pytest.raises(UserError, match=message):
        described.stack([space.sample(), observation])


def test_the_padding_among_last_observations_may_be_outside_the_space():
    class Padded(control_envs.TensorCounters):
        single_observation_space = spaces.Discrete(4)

        def step(self, action):
            seen, reward, over, cut, info = super().step(action)
            return (
                seen,
                reward,
                over,
                cut,
                {"final_obs": info["final_obs"].where(over[:, None], -1)},
            )

    last = stepped(open_envs(PartSpec(name=Padded, lengths=[2, 3]), 2), 2)[-1]
    assert last.next_observation.argmax(1).tolist() == [2, 2]
    with pytest.raises(UserError, match="observation is 4"):
        stepped(open_envs(PartSpec(name=Padded, lengths=[3, 4]), 2), 4)


@pytest.mark.parametrize("mode", ["loop", "SAME_STEP"])
def test_dictionaries_with_images_keep_their_last_observation(mode):
    def lamps(num_envs):
        reset = gymnasium.vector.AutoresetMode[mode]
        return gymnasium.vector.SyncVectorEnv([control_envs.Lamp] * num_envs, autoreset_mode=reset)

    steps = stepped(open_envs(PartSpec(name=control_envs.Lamp if mode == "loop" else lamps), 4), 3)
    assert all(torch.equal(step.observation, step.next_observation) for step in steps)
    assert not all(torch.equal(steps[0].observation, step.observation) for step in steps)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"name": "CartPol-v1"}, "no environment 'CartPol-v1'. Did you mean 'CartPole-v1'"),
        ({"name": "CartPole-v1", "wind": 3}, "Could not make .*'wind'"),
        ({"name": "missing.py:make"}, "there is no file missing.py"),
        (
            {"name": control_envs.odd_spaces},
            r"action space is Box\(0, 3, .*, which is not supported",
        ),
        (
            {"name": control_envs.odd_spaces, "observation": True},
            "observation space at note is Text",
        ),
        ({"name": lambda: SHARED}, "the same environment each time"),
        ({"name": lambda: 3}, "returned int"),
        (
            {"name": control_envs.Counter, "bad": "observation", "bad_at": 2},
            "of the observation is NaN",
        ),
        ({"name": control_envs.Counter, "offset": np.nan}, "of the observation is NaN"),
        ({"name": control_envs.Counter, "bad": "reward", "bad_at": 1}, "the reward is inf"),
        (
            {"name": control_envs.Counter, "bad": "raises", "bad_at": 1},
            "raised OSError: the arm is stuck",
        ),
    ],
)
def test_a_faulty_environment_is_named(spec, message):
    with pytest.raises(UserError, match=message):
        stepped(open_envs(PartSpec(**spec), 2), 2)


def test_a_vector_that_does_not_say_how_it_resets_is_refused(monkeypatch):
    monkeypatch.setattr(control_envs.TensorCounters, "metadata", {})
    with pytest.raises(UserError, match="autoreset_mode"):
        counters("tensors", [2])


@pytest.mark.real
def test_environments_in_processes_store_the_same_transitions():
    with contextlib.closing(open_envs(PartSpec(name=control_envs.Counter), 2, "processes")) as envs:
        assert history(stepped(envs, 6), 1) == history(stepped(counters("loop", [2]), 6), 0)


@pytest.mark.parametrize("vector", ["native", pytest.param("envpool", marks=pytest.mark.real)])
def test_compiled_cart_poles_follow_gymnasiums_and_their_seed(vector):
    if vector == "envpool":
        pytest.importorskip("envpool")
    with contextlib.closing(open_envs(PartSpec(name="CartPole-v1"), 3, vector)) as envs:
        steps, again, other = stepped(envs, 30), stepped(envs, 1), stepped(envs, 1, seed=9)
    assert torch.equal(steps[0].observation, again[0].observation)
    assert not torch.equal(steps[0].observation, other[0].observation)
    assert len(EpisodeTracker(3).add(steps)) >= 6
    plain = gymnasium.make("CartPole-v1").unwrapped
    for step in (step for step in steps if step.valid[0]):
        plain.reset()
        plain.state = step.observation[0].double().numpy()
        following, _, terminated, _, _ = plain.step(0)
        assert step.next_observation[0].numpy() == pytest.approx(following, abs=1e-5)
        assert step.terminated[0] == terminated
