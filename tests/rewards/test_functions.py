"""Functions written for TRL and verl, and ours that return more than a number."""

import asyncio
import re
from dataclasses import replace

import numpy as np
import pytest
from support.grading import TASK, episode, grade, rewards

from reinforge.core.errors import UserError
from reinforge.core.records import Author, Segment, Task
from reinforge.core.scores import Place, Score, Status
from reinforge.rewards.metrics import score_metrics

CHAT = replace(TASK, prompt=[{"role": "user", "content": "Hi"}])
FILE = """
import asyncio

def make(limit):
    return lambda completion_ids, **kwargs: [len(ids) / limit for ids in completion_ids]

from_a_factory = make(4)

async def batched(prompts, completions, level, log_metric, log_extra, **kwargs):
    await asyncio.sleep(0)
    log_metric("replies", len(completions))
    log_extra("seen", completions)
    return [None if text == "skip" else n for text, n in zip(completions, level)]
"""


def values(episodes):
    return [e.reward for e in episodes]


def test_a_trl_function_gets_what_trl_passes():
    seen = {}

    def reward(prompts, completions, **kwargs):
        seen.update(kwargs, prompts=prompts, completions=completions)
        return np.array([1.0, 0.0])

    grader = rewards(it=reward)
    grader.step, grader.steps, grader.steps_per_epoch = 3, 10, 4
    thought = episode("<think>a</think>b", completion="b", reasoning="a")
    assert values(grade(grader, "ab", thought)) == [1, 0]
    state = seen.pop("trainer_state")
    assert (state.global_step, state.max_steps, state.epoch) == (2, 10, 0.5)
    assert callable(seen.pop("log_metric")) and callable(seen.pop("log_extra"))
    assert seen.pop("completion_ids")[0] == [97, 98]
    assert seen == {
        "prompts": [TASK.prompt] * 2,
        "completions": ["ab", "<think>a</think>b"],
        "level": [3, 3],
        "answer": ["4", "4"],
    }


def test_chat_prompts_get_chat_completions_and_text_prompts_can_ask_for_them():
    def reward(completions, **kwargs):
        return [len(completion[0]["content"]) for completion in completions]

    assert values(grade(rewards(it=reward), "abc", task=CHAT)) == [3]
    assert "reward.it.as_messages=true" in grade(rewards(it=reward), "abc")[0].scores["it"].detail
    assert values(grade(rewards(it={"name": reward, "as_messages": True}), "abc")) == [3]


def test_trl_functions_run_in_workers_and_their_logs_become_components(tmp_path):
    (file := tmp_path / "trl_rewards.py").write_text(FILE)
    specs = {"a": f"{file}:batched", "b": f"{file}:from_a_factory"}
    with rewards(grading={"in_process": False, "workers": 1}, **specs) as grader:
        episodes = grade(grader, "ab", "skip")
    assert values(episodes) == [3.5, 1]
    assert episodes[1].scores["a"].status is Status.NOT_APPLICABLE
    assert episodes[0].scores["a"].detail == "seen: ab"
    assert score_metrics(episodes)["reward/a/replies"] == 2


@pytest.mark.parametrize("returned", [[1.0], 1.0, "ab", None])
def test_a_batch_of_the_wrong_shape_grades_no_reply(returned):
    episodes = grade(rewards(it=lambda completions: returned), "a", "b")
    assert [e.scores["it"].status for e in episodes] == [Status.ERROR] * 2


def test_in_a_batch_nan_means_not_applicable_as_in_trl():
    episodes = grade(rewards(it=lambda completions: [float("nan"), 1]), "a", "b")
    assert [e.scores["it"].status for e in episodes] == [Status.NOT_APPLICABLE, Status.GRADED]


def test_a_trl_function_that_asks_for_an_absent_column_is_refused():
    grader = rewards(it=lambda completions, solution, **kwargs: [])
    with pytest.raises(
        UserError, match=r"'solution', but train\.jsonl, line 12 has no such column"
    ):
        asyncio.run(grader.check([TASK]))


def test_verls_compute_score_gets_its_arguments_and_may_return_a_dict():
    def compute_score(data_source, solution_str, ground_truth, extra_info=None, bonus=0):
        right = solution_str == ground_truth
        return {"score": right + bonus + extra_info["index"], "acc": right, "pred": data_source}

    row = {"data_source": "gsm", "reward_model": {"ground_truth": "7"}, "extra_info": {"index": 10}}
    task = Task("t", "p", None, row)
    grader = rewards(it={"name": compute_score, "bonus": 0.5})
    asyncio.run(grader.check([task]))
    episodes = grade(grader, "7", "8", task=task)
    assert values(episodes) == [11.5, 10.5]
    assert episodes[0].scores["it"].detail == "pred: gsm"
    assert score_metrics(episodes)["reward/it/acc"] == 0.5


def test_verls_batch_form_and_a_function_of_the_group():
    def batch(data_sources, solution_strs, ground_truths, extra_infos):
        return [a == b for a, b in zip(solution_strs, ground_truths, strict=True)]

    def shortest(episodes):
        return [10 * (e.length == min(o.length for o in episodes)) for e in episodes]

    assert values(grade(rewards(a=batch, b=shortest), "4", "5", "66")) == [11, 10, 0]


def test_placed_scores_land_on_their_tokens_with_the_rewards_weight():
    def marks(completion):
        return [
            Score(5),
            Score(1, place=Place.span(2, 4)),
            Score(-1, place=Place.span(0, 3, each=True)),
            Score(7, place=Place.span(0, 2, of="reasoning")),
            Score(0.5, place=Place.token(-1)),
        ]

    pieces = ("<t>", "ab", "</t>", "ab", "c", "de", "")
    turn = Segment((0,) * 7, Author.POLICY)
    reply = replace(episode("abcde"), paths=(turn,), pieces=pieces, reasoning="ab")
    (graded,) = grade(rewards(it={"name": marks, "weight": 2}), reply)
    assert (graded.reward, graded.token_rewards) == (10, (0, 14, 0, -2, -2, 2, 1))
    assert score_metrics([graded])["reward/it/placed"] == 7.5


def test_a_turns_score_lands_on_policy_tokens_only():
    first = Segment((1, 2), Author.POLICY)
    last = Segment((3, 4), Author.POLICY, Segment((9, 9, 9), Author.ENVIRONMENT, first))
    marks = [Score(1, place=Place.turn(0)), Score(2, place=Place.turn(-1, each=True))]
    (graded,) = grade(rewards(it=lambda: marks), replace(episode("abcd"), paths=(last,)))
    assert (graded.reward, graded.token_rewards) == (0, (0, 1, 2, 2))


@pytest.mark.parametrize(
    "returned",
    [
        Score(1, place=Place.token(2)),
        Score(1, place=Place.turn(1)),
        Score(1, place=Place.span(1, 3)),
        Score(1, place=Place.span(1, 1)),
        Score(1, place=(0, 1)),
        Score(float("inf"), place=Place.token(0)),
        [Score(1), Score(2)],
        {"accuracy": 1},
    ],
)
def test_a_score_that_cannot_be_used_is_an_error_and_is_never_dropped(returned):
    (graded,) = grade(rewards(it=lambda: returned), "ab")
    assert (graded.scores["it"].status, graded.reward) == (Status.ERROR, None)


def test_a_timeout_with_a_value_is_trained_on_and_counted():
    episodes = grade(rewards(it=lambda: Score(-1, Status.TIMEOUT)), "loop")
    assert (values(episodes), score_metrics(episodes)["timeouts"]) == ([-1], 1)


def test_each_source_gets_its_own_rewards():
    grader = rewards(
        sums={"name": "math", "sources": ["sums"]},
        poems={"name": lambda completion, rhyme: 0.5, "sources": "poems"},
    )
    sums, poem = replace(TASK, source="sums"), Task("u", "p", None, {"rhyme": 1}, source="poems")
    asyncio.run(grader.check([sums, poem]))
    assert values([*grade(grader, "4", task=sums), *grade(grader, "4", task=poem)]) == [1, 0.5]
    with pytest.raises(UserError, match="No reward applies to train"):
        asyncio.run(grader.check([replace(TASK, source="other")]))


def test_a_reward_with_only_if_is_not_asked_about_replies_that_fail_the_other():
    asked = []
    style = {"name": lambda completion: asked.append(completion) or 0.5, "only_if": "right"}
    assert values(grade(rewards(right="exact", style=style), "4", "5")) == [1.5, 0]
    assert asked == ["4"]
    with pytest.raises(UserError, match=re.escape("reward.style.only_if")):
        rewards(style=style, right="exact")


def test_without_rewards_a_group_passes_through():
    assert values(grade(rewards(), *"x" * 70)) == [None] * 70
