"""The recipes of trees and reuse, through `train`."""

import itertools

import pytest
from support.builders import changed
from support.ci_cases import in_ci
from support.strategy_checks import OBJECTIVES, check_strategy, under_objective

import reinforge
from reinforge.core.errors import UserError

# Each with settings that keep it small, and a metric that shows it at work in the resumed half.
RECIPES = {
    "treerl": (["strategy.explore.forks=1"], None),
    "spo_chain": (["strategy.explore.probes=1", "strategy.explore.every=3"], None),
    "spo_tree": (["strategy.explore.branches=2"], None),
    "pppo": (["strategy.explore.probes=2"], None),
    "deepsearch": (
        [
            "strategy.explore.width=2",
            "strategy.explore.depth=3",
            "strategy.batch.solutions.pass_mark=0.1",
        ],
        "solutions_used",
    ),
    "spec_rl": ([], "draft_tokens"),
    "april": (["rollout.stop_ids=[0,1,2,3,4,20,21,22,23,24]"], "partial_mixed"),
    "rollout_replay": ([], "replayed"),
    "rorecomp": (["strategy.batch.recompose.capacity=2"], "compensation_groups"),
}


def small(job, recipe, *more):
    tasks = [{"prompt": f"{number}?"} for number in range(4)]
    sizes = "rollout.prompts=2", "rollout.group_size=3"
    return changed(job, *sizes, *RECIPES[recipe][0], *more, data=tasks)


@pytest.mark.parametrize(
    "recipe", in_ci(RECIPES, ["deepsearch", "spec_rl", "april", "rollout_replay", "rorecomp"])
)
def test_it_resumes_bit_for_bit(job, tmp_path, recipe):
    more = ["objective.correct_at=0.1"] if recipe == "deepsearch" else []
    run, metric = check_strategy(small(job, recipe, *more), tmp_path, recipe), RECIPES[recipe][1]
    assert metric is None or any(row[metric] for row in run.metrics[2:])


@pytest.mark.parametrize(
    ("recipe", "objective"),
    in_ci(
        list(itertools.product(RECIPES, OBJECTIVES[1:])), [("treerl", "cispo"), ("april", "rloo")]
    ),
)
def test_it_runs_under_two_more_objectives(job, tmp_path, recipe, objective):
    file, metric = under_objective(recipe, objective, tmp_path), RECIPES[recipe][1]
    run = reinforge.train(**small(job, recipe) | {"recipe": file, "steps": 4 if metric else 1})
    assert any(row["grad_norm"] for row in run.metrics)
    assert metric is None or any(row[metric] for row in run.metrics)


class Counting:
    def reset(self, task):
        return "1?"

    def step(self, text):
        return "2?", sum(map(str.isdigit, text)), False


def test_partial_rollouts_carry_episodes_of_several_turns(job, tmp_path):
    settings = [
        "rollout.prompts=2",
        "rollout.group_size=2",
        "rollout.max_turns=2",
        *RECIPES["april"][0],
    ]
    job = changed(job, *settings, env=f"{__file__}:Counting", reward=None)
    reinforge.train(**job | {"recipe": "april", "steps": 2})
    run = reinforge.train(**job | {"recipe": "april"}, resume=True)
    assert any(row["partial_mixed"] for row in run.metrics[2:])
    rows = [row for step in range(1, 5) for row in run.episodes.read("train", step)]
    assert len(rows) == 2 * len({row["task"] for row in rows}) == 16
    trained, last = sum(row["tokens"] for row in rows), run.metrics[-1]
    assert sum(row["tokens_generated"] for row in run.metrics) == trained + last["partial_tokens"]


def test_trees_refuse_episodes_of_several_turns(job):
    with pytest.raises(UserError, match="single replies only"):
        reinforge.train(**changed(job, recipe="treerl", env=f"{__file__}:Counting"))


def test_tree_search_is_refused_without_its_cache(job):
    with pytest.raises(UserError, match="solutions"):
        reinforge.train(**changed(job, "strategy.batch.solutions=none", recipe="deepsearch"))
