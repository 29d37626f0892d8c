import json

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from support.control_envs import Dials

from reinforge import UserError, control
from reinforge.config.settings.control import ControlDataSettings
from reinforge.config.settings.control_preferences import PreferenceSettings
from reinforge.control.datasets.dataset import Dataset
from reinforge.control.datasets.minari_sets import write_dataset
from reinforge.control.datasets.sources import load_data
from reinforge.control.preferences.comparison_file import read_comparisons
from reinforge.control.preferences.recent import RecentSteps
from reinforge.control.preferences.reward_learner import RewardLearner
from reinforge.control.preferences.segments import Segments, cut, fair_starts
from reinforge.control.preferences.teachers import higher_return, ranked_factors
from reinforge.control.protocols import Transitions

LINE = spaces.Box(-1, 1, (1,))
SMALL = {"network.hidden": [16], "eval.episodes": 0, "control.minibatch": 32}
ASKING = {"segment_steps": 4, "every": 100, "updates": 5, "hidden": [16]}
RANKED = {"name": "ranked_factors", "factors": ["-miss"], "margin": 0}


class Copy(gym.Env):
    """The action should be the observation. The reward is `pay` times the miss."""

    observation_space = action_space = LINE

    def __init__(self, pay=-1.0):
        self.pay = pay

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.draw(), {}

    def draw(self):
        self.aim = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.aim

    def step(self, action):
        miss, self.steps = float(abs(action - self.aim)[0]), self.steps + 1
        return self.draw(), self.pay * miss, False, self.steps == 10, {"miss": miss}


def weights(run):
    return torch.cat([p.detach().ravel() for p in control.load_policy(run).parameters()])


def copies(folder, episodes=40, pay=-1.0):
    """Episodes of 10 random steps, and how much each missed."""
    seen, done = np.random.default_rng(0).uniform(-1, 1, (2, episodes, 11, 1)).astype("f")
    misses = abs(seen - done)[:, :10, 0]
    parts = map(Dataset.of_episode, seen, done[:, :10], pay * misses, [False] * episodes)
    write_dataset(Dataset.joined(list(parts)), folder, LINE, LINE)
    return load_data(ControlDataSettings(source=str(folder)), None), misses.sum(1)


def judged(path, misses, count=40):
    pairs = np.random.default_rng(1).integers(len(misses), size=(count, 2))
    rows = (f"{a},{b},{'first' if misses[a] < misses[b] else 'second'}\n" for a, b in pairs)
    path.write_text("first,second,better\n" + "".join(rows))
    return path


def steps_of(rewards, terminated=(), truncated=()):
    rows = torch.arange(len(rewards))
    ends = [torch.isin(rows, torch.tensor(at, dtype=int)) for at in (terminated, truncated)]
    seen = rows[:, None].float()
    return Transitions(seen, rows, torch.tensor(rewards), seen, *ends, rows >= 0)


@pytest.mark.parametrize("recipe", ["ppo", "sac"])
def test_the_agent_never_sees_the_reward(tmp_path, recipe):
    def trained(name, pay, **more):
        own = {"control.envs": 2, "control.rollout_steps": 50, "env.pay": pay}
        own |= {"replay.warmup": 150} if recipe == "sac" else {"control.epochs": 1}
        settings = SMALL | own | more
        run = control.train(recipe=recipe, env=Copy, steps=200, out=tmp_path / name, set=settings)
        return weights(run), run.metrics[-1]["reward"]

    asking = ASKING | {"teacher": RANKED}
    paid, low = trained("a", -1.0, preferences=asking)
    fined, high = trained("b", 50.0, preferences=asking)
    assert low < 0 < high  # the log still has the true return
    assert torch.equal(paid, fined)
    contrary = ASKING | {"teacher": RANKED | {"factors": ["miss"]}}
    assert not torch.equal(paid, trained("c", -1.0, preferences=contrary)[0])
    assert not torch.equal(trained("d", -1.0)[0], trained("e", 50.0)[0])


def test_nor_does_an_offline_agent_that_learns_from_a_file(tmp_path):
    def trained(name, pay):
        file = judged(tmp_path / "pairs.csv", copies(tmp_path / f"{name}-set", pay=pay)[1])
        settings = SMALL | {"control.rollout_steps": 10, "preferences": ASKING | {"file": file}}
        data, out = tmp_path / f"{name}-set", tmp_path / name
        return control.train(recipe="iql", data=data, steps=10, out=out, set=settings)

    paid, fined = trained("a", -1.0), trained("b", 50.0)
    assert torch.equal(weights(paid), weights(fined))
    assert paid.metrics[-1]["comparisons"] == 40


def test_a_resumed_run_ends_where_an_unbroken_one_does(tmp_path):
    own = {"control.envs": 2, "control.rollout_steps": 17, "control.epochs": 1}
    settings = SMALL | own | {"preferences": ASKING | {"teacher": RANKED, "budget": 50}}
    whole = control.train(env=Copy, steps=442, out=tmp_path / "whole", set=settings)
    control.train(env=Copy, steps=170, out=tmp_path / "split", set=settings)
    split = control.train(env=Copy, steps=442, out=tmp_path / "split", set=settings, resume=True)
    assert torch.equal(weights(whole), weights(split))
    assert sorted({row["comparisons"] for row in split.metrics}) == [0, 20, 40, 50]


def test_the_learned_reward_follows_the_true_one(tmp_path):
    data, _ = copies(tmp_path / "set")
    torch.manual_seed(0)
    settings = PreferenceSettings(segment_steps=4, budget=200, updates=25, lr=3e-3)
    learned, steps = RewardLearner(settings, data.spaces, 1, torch.Generator()), data.transitions
    learned.start_from(steps, is_all=True)
    assert np.corrcoef(learned.reward(steps.observation, steps.action), steps.reward)[0, 1] > 0.9


def test_a_segment_may_run_into_a_true_ending_but_not_into_a_time_limit():
    steps = steps_of([1.0, 2, 3, 4, 5, 6, 7], terminated=[2], truncated=[6])
    assert fair_starts(steps, 3).tolist() == [True, True, True, True, True, False, False]
    segments = cut(steps, torch.tensor([1, 4]), 3)
    assert segments.reward.tolist() == [[2, 3, 0], [5, 6, 7]]
    assert segments.present.tolist() == [[True, True, False], [True] * 3]


def test_no_segment_joins_two_environments_or_an_abandoned_episode_to_the_next():
    recent = RecentSteps()
    for step in range(3):
        recent.add(steps_of([step, 10.0 + step]))
        if step == 0:
            recent.cut_short()
    steps = recent.drain()
    assert steps.reward.tolist() == [0, 1, 2, 10, 11, 12]
    assert steps.reward[fair_starts(steps, 2)].tolist() == [1, 11]


def test_teachers_answer_as_worked_by_hand():
    def segments(goal, fuel):
        goal, fuel = (torch.tensor(sums, dtype=torch.float32)[:, None] for sums in (goal, fuel))
        return Segments(goal, goal, goal > -1, goal, {"goal": goal, "fuel": fuel})

    first, second = segments([9, 5, 5, 0], [9, 9, 4, 0]), segments([0, 4, 5, 9], [0, 0, 5, 9])
    assert higher_return(first, second).tolist() == [1, 1, 0.5, 0]
    # The deviations are 3.4 and 4.2: goal decides the outer pairs, and fuel the second.
    answers = ranked_factors(first, second, factors=["goal", "-fuel"])
    assert answers.nan_to_num(-1).tolist() == [1, 0, -1, 0]


def test_a_factor_that_has_not_happened_yet_counts_as_nothing(tmp_path, caplog):
    asking = ASKING | {"teacher": RANKED | {"factors": ["-crashed", "-miss"]}}
    settings = SMALL | {"control.envs": 1, "control.epochs": 1, "preferences": asking}
    run = control.train(env=Copy, steps=128, out=tmp_path / "run", set=settings)
    assert run.metrics[-1]["comparisons"] == 20
    assert "no step has 'crashed'" in caplog.text


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "first,first_start,second,second_start,better\n0,1,1,0,second\n1,2,0,0,tie\n"),
        (
            "b.csv",
            "Pairs\n\nFirst;First start;Second;Second start;Better\n0;1;1;0;Second\n1;2,0;0;0;TIE",
        ),
        (
            "c.jsonl",
            "\n".join(
                json.dumps(
                    {"first": a, "first_start": s, "second": 1 - a, "second_start": 0, "better": b}
                )
                for a, s, b in [(0, 1, "second"), (1, 2, "tie")]
            ),
        ),
    ],
)
def test_a_file_of_comparisons_is_read(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    read = read_comparisons(tmp_path / name, steps_of([0.0] * 7, [2], [6]), segment_steps=2)
    assert read.action.tolist() == [[[1, 2], [3, 4]], [[5, 6], [0, 1]]]
    assert read.answer.tolist() == [0, 0.5]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("first,second,better\n0,1,first\n0,2,first", "line 3: second is '2'.*0 to 1"),
        ("first,second,better\n0,1,1", "better is '1'. Write first, second or tie"),
        ("first,second,winner\n0,1,first", "line 2 has no better"),
        ("first,second,better,first_start\n0,1,tie,0", "has no second_start"),
        ("first,second,better,first_start,second_start\n0,1,tie,0,3", "runs past its episode's 4"),
        ("first,second,better\n", "has no comparisons"),
    ],
)
def test_a_fault_in_the_file_is_named_with_its_line(tmp_path, text, message):
    (tmp_path / "pairs.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        read_comparisons(tmp_path / "pairs.csv", steps_of([0.0] * 7, [2], [6]), segment_steps=2)


@pytest.mark.parametrize(
    ("preferences", "message"),
    [
        ({"teacher": lambda first, second: "left"}, "Give 20 numbers"),
        ({"segment_steps": 11}, "Lower preferences.segment_steps"),
        ({"teacher": RANKED | {"factors": ["speed"]}}, "no step has 'speed'"),
        ({"file": "pairs.csv"}, "preferences.data=SET"),
        ({"teacher": "ranked_factors"}, "preferences.teacher.factors has no default"),
    ],
)
def test_settings_that_cannot_teach_are_explained(tmp_path, preferences, message):
    settings = SMALL | {"control.envs": 1, "control.epochs": 1, "preferences": ASKING | preferences}
    with pytest.raises(UserError, match=message):
        control.train(env=Copy, steps=128, out=tmp_path / "run", set=settings)


def test_a_recipe_that_reads_no_rewards_refuses_preferences(tmp_path):
    control.record("random", tmp_path / "set", env="CartPole-v1", episodes=2)
    with pytest.raises(UserError, match="bc reads no rewards"):
        changes = {"preferences.budget": 2, "preferences.updates": 1}
        control.train(recipe="bc", data=tmp_path / "set", out=tmp_path / "run", set=changes)


def test_a_reward_is_learned_for_several_choices_at_once(tmp_path):
    asking = {"every": 64, "per_round": 99, "budget": 297, "segment_steps": 1, "candidates": 1}
    changes = {"preferences": asking, "control.rollout_steps": 8, "control.epochs": 2}
    changes |= {"optim.lr": 0.003, "eval.episodes": 0}
    run = control.train(recipe="preference_ppo", env=Dials, steps=1280, out=tmp_path, set=changes)
    assert control.evaluate(run)["mean_return"] == 2
