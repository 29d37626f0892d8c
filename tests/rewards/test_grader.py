import asyncio
import re
import sys
import threading

import numpy as np
import pytest

from reinforge.config.parts import Result
from reinforge.config.settings import GradingSettings, PartSpec
from reinforge.core.errors import ReinforgeError, UserError
from reinforge.core.records import Author, Episode, Group, Segment, Task
from reinforge.core.scores import Score, Status
from reinforge.rewards.grader import Grader
from reinforge.rewards.metrics import score_metrics

TASK = Task("t", "p", "a", {"level": 3, "prompt": "raw"}, "train.jsonl, line 12")


def rewards(shaping=None, timeout=30.0, **specs):
    def parts(table):
        return {k: PartSpec(**v) if type(v) is dict else PartSpec(name=v) for k, v in table.items()}

    grading = GradingSettings(timeout=timeout, in_process=True)
    return Grader(parts(specs), parts(shaping or {}), grading, max_tokens=100)


def grade(grader, *replies, shape=True, **fields):
    episodes = tuple(
        Episode(TASK, (Segment((0,) * len(reply), Author.POLICY),), completion=reply, **fields)
        for reply in replies
    )
    return asyncio.run(grader.grade(Group(episodes), shape=shape)).episodes


def test_the_reward_is_the_weighted_sum_of_the_scores_that_apply():
    grader = rewards(
        right={"name": "exact", "weight": 2},
        long={"name": lambda completion: len(completion) if completion != "a" else None},
    )
    episodes = grade(grader, "a", "bcd")
    assert [(e.reward, e.shaped) for e in episodes] == [(2, 2), (3, 3)]
    assert episodes[0].scores["long"].status is Status.NOT_APPLICABLE


def test_a_function_gets_what_it_names():
    seen = []

    def named(prompt, episode, absent=5, *, level, answer, scale: float = 1.0):
        seen.append((prompt, episode.task.id, absent, level, answer, scale))

    async def everything(**inputs):
        seen.append(inputs)

    grade(rewards(it={"name": named, "scale": 2}), "c")
    grade(rewards(it=everything), "c", reasoning="r", answered=False)
    assert seen == [
        ("p", "t", 5, 3, "a", 2.0),
        {"completion": "", "reasoning": "r", "prompt": "p", "answer": "a", "level": 3},
    ]


def test_a_scheduled_setting_follows_the_step():
    schedule = {"steps": [0, 10], "values": [0, 1]}
    grader = rewards(it={"name": lambda *, size=0.0: size, "size": schedule})
    grader.step = 4
    assert grade(grader, "x")[0].reward == pytest.approx(0.4)


@pytest.mark.parametrize("value", [True, 1, np.float32(1), np.bool_(True), Score(1)])
def test_numbers_bools_and_scores_are_values(value):
    assert grade(rewards(it=lambda: value), "x")[0].scores["it"] == Score(1.0)


def test_a_missing_score_is_ungraded_and_counted():
    grader = rewards(it=lambda completion: None if completion == "?" else -1)
    episodes = grade(grader, "x", "y", "z", "?")
    assert [e.reward for e in episodes] == [e.shaped for e in episodes] == [-1, -1, -1, None]
    expected = {"reward/it": -1, "ungraded": 0.25, "no_answer": 0, "timeouts": 0, "errors": 0}
    assert score_metrics(episodes) == expected


@pytest.mark.parametrize(
    "function",
    [
        lambda: 1 / 0,
        lambda: sys.exit(0),
        lambda: float("nan"),
        lambda: float("inf"),
        lambda: "1",
        lambda: [1.0],
        lambda: Score(float("nan")),
        lambda: Score(0.0, Status.ERROR),
    ],
)
def test_a_failure_is_never_a_wrong_answer(function):
    (episode,) = grade(rewards(right="exact", it=function), "a")
    assert (episode.scores["it"].value, episode.scores["it"].status) == (None, Status.ERROR)
    assert episode.reward is None


def test_a_hang_in_process_is_a_timeout_and_the_next_reply_is_graded():
    release = threading.Event()
    grader = rewards(timeout=0.3, it=lambda completion: completion == "ok" or release.wait())
    episodes = grade(grader, "hang", "ok")
    release.set()
    assert [e.scores["it"].status for e in episodes] == [Status.TIMEOUT, Status.GRADED]


def test_sustained_failure_stops_the_run_and_is_logged_once(caplog):
    def backend(completion):
        return completion == "ok" or {}["down"]

    grader = rewards(judge=backend)
    grade(grader, *["x"] * 70)  # one hard task
    grade(grader, "ok")
    grade(grader, *["x"] * 63)
    with pytest.raises(ReinforgeError, match=r"64 replies.*reward\.judge.*KeyError: 'down'"):
        grade(grader, "x")
    (record,) = caplog.records
    assert f"test_grader.py, line {backend.__code__.co_firstlineno + 1}" in record.getMessage()


def test_in_process_calls_come_in_order_and_print_to_standard_error(capsys):
    with rewards(it=lambda completion: print(completion, end="")) as grader:
        grade(grader, *"abcdef")
        print("mine", end="")
    assert tuple(capsys.readouterr()) == ("mine", "abcdef")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda levle: 1, "train.jsonl, line 12 has no such column. Did you mean 'level'?"),
        (lambda *, size: 1, "--set reward.it.size=VALUE"),
        (lambda answer: 1, "needs an answer, but line 13 has none"),
        ("math", "needs an answer, but line 13 has none"),
    ],
)
def test_an_absent_input_is_refused_before_training(function, message):
    with pytest.raises(UserError, match=re.escape(message)):
        asyncio.run(rewards(it=function).check([TASK, Task("u", "p", origin="line 13")]))


def test_an_absent_input_with_a_default_is_allowed():
    asyncio.run(rewards(it=lambda answer=None, level=0: 1).check([Task("u", "p")]))


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        ({"it": "maths"}, "Did you mean 'math'"),
        ({"it": {"name": "exact", "ignorecase": True}}, "Did you mean 'ignore_case'"),
        ({"it": {"name": "exact", "ignore_case": "perhaps"}}, "reward.it.ignore_case"),
        ({"it": {"name": "exact", "weight": "heavy"}}, "plain number"),
    ],
)
def test_bad_reward_settings_are_refused(specs, message):
    with pytest.raises(UserError, match=re.escape(message)):
        rewards(**specs)


def test_the_overlong_penalty_grows_across_the_buffer_and_spares_the_raw_reward():
    grader = rewards({"long": "overlong_penalty"}, it=lambda: 1)
    replies = ["x" * length for length in (10, 80, 85, 100)]
    assert [e.shaped for e in grade(grader, *replies)] == [1, 1, 0.75, 0]
    assert [e.reward for e in grade(grader, *replies)] == [1, 1, 1, 1]
    assert [e.shaped for e in grade(grader, *replies, shape=False)] == [1, 1, 1, 1]
    assert [part.key for part in grader.parts] == ["reward.it", "shaping.long"]


def test_a_shaper_cannot_give_an_ungraded_reply_a_reward():
    grader = rewards(
        {"s": lambda reward: np.ones(2)}, it=lambda completion: completion == "a" or None
    )
    assert [e.shaped for e in grade(grader, "a", "b")] == [1, None]


def test_a_shaper_remembers_through_states():
    def counting(reward, state):
        return Result(reward + (state or 0), state=(state or 0) + 1)

    grader = rewards({"count": counting}, it=lambda: 0)
    grader.states = {"shaping.count": 5}
    assert [grade(grader, "x")[0].shaped for _ in range(2)] == [5, 6]
    assert grader.states == {"shaping.count": 7}


@pytest.mark.parametrize("shaper", [lambda reward: 1.0, lambda reward: reward * np.nan])
def test_a_shaper_that_loses_rewards_is_refused(shaper):
    with pytest.raises(UserError, match=r"shaping\.bad"):
        grade(rewards({"bad": shaper}, it=lambda: 1), "x")
