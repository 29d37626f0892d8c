"""The recipes for tools and environments, through the real loop."""

from statistics import mean

import pytest
from support import tool_tasks
from support.builders import RECOMPUTED, changed, largest_gap
from support.ci_cases import in_ci
from support.grading import MockServer

import reinforge

SEARCHING = ["r1_searcher", "r_search", "search_r1", "search_r1_format"]
CALLING = ["grpo_tcr", "still_3", "rlfactory", "rltr"]
PLAYING = ["g_ra", "starpo", "starpo_s", "steppo", "turn_rloo", "userrl"]
SHORT = "rollout.prompts=2", "rollout.group_size=12", "rollout.max_tokens=3", "optim.lr=0.02"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tool_tasks.calling_model(tmp_path_factory.mktemp("calling"))


def called(calls):
    return any(call.status == "ok" for call in calls)


def python(code: str):
    """Stands in for the sandbox, which would start a process for each episode."""
    return "4"


def rises(job, *settings, **arguments):
    run = reinforge.train(**changed(job, *SHORT, RECOMPUTED, *settings, steps=8, **arguments))
    rewards = [row["reward"] for row in run.metrics]
    assert mean(rewards[-2:]) > mean(rewards[:2]) + 0.2, rewards
    assert largest_gap(run.metrics) < 1e-4
    return run


@pytest.mark.parametrize("recipe", in_ci(SEARCHING, ["search_r1"]))
def test_the_search_recipes_learn_to_search(job, model, tmp_path, recipe):
    settings = f"tool.search.corpus={tool_tasks.corpus(tmp_path)}", "rollout.max_turns=2"
    run = rises(job, *settings, recipe=recipe, model=model, reward=called)
    rows = run.episodes.read("train", 8)
    results = {c["result"] for row in rows for c in row["exchanges"][0].get("calls", ())}
    assert "Doc 1(Title: Sums) the sum is 4" in results


@pytest.mark.evidence
def test_a_query_is_rewarded_by_what_it_retrieves(job, model, tmp_path):
    rows = [{"prompt": f"q{n}", "relevant": ["Sums"]} for n in range(4)]
    corpus = f"tool.search.corpus={tool_tasks.corpus(tmp_path)}"
    rises(job, corpus, recipe="deepretrieval", model=model, reward="retrieved", data=rows)


@pytest.mark.evidence
def test_a_model_plays_the_search_engine(job, model):
    with MockServer(lambda _: "Doc 1: the sum is 4") as server:
        settings = f"tool.search.url={server.url}", "tool.search.model=m", "rollout.max_turns=2"
        rises(job, *settings, recipe="zerosearch", model=model, reward=called)
    assert any("sum" in question for question in server.questions)


@pytest.mark.evidence
@pytest.mark.parametrize("recipe", CALLING)
def test_the_tool_recipes_learn_to_call(job, model, recipe):
    stops = {"rollout.stop_ids": list(range(5, 35))}  # so that most episodes end in good form
    rises(
        job,
        {"tool.python": python},
        stops,
        "rollout.max_turns=2",
        recipe=recipe,
        model=model,
        reward=called,
    )


@pytest.mark.parametrize("recipe", in_ci(PLAYING, ["turn_rloo"]))
def test_the_turn_recipes_learn_from_an_environments_rewards(job, recipe):
    del job["reward"]
    run = rises(job, {"env": tool_tasks.Digits}, recipe=recipe)
    assert {row["turns"] for row in run.metrics} == {2}
