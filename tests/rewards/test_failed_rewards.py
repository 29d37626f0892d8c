"""What is not the policy's doing must not teach it."""

import pytest
from support.builders import changed
from support.grading import episode, grade, rewards

import reinforge
from reinforge import Place, ReinforgeError, Score
from reinforge.core.records import Exchange, Finish, Group


def played(finish, *given):
    return episode("x", finish=finish, exchanges=tuple(Exchange("x", reward=r) for r in given))


@pytest.mark.parametrize("limit", [Finish.TURNS, Finish.LENGTH])
@pytest.mark.parametrize(
    ("finished", "cut", "expected"),
    [
        pytest.param([[-1], [None, -2]], [None] * 3, -2, id="a cost at the end"),
        pytest.param([[-1], [0, -2]], [0] * 3, -2, id="zeros before it"),
        pytest.param([[-1, -5]], [-1] * 3, -6, id="a cost at each step too"),
        pytest.param([[-1], [-1, -1]], [-1] * 3, -3, id="the worst already"),
        pytest.param([[1], [0.5]], [None] * 3, 0, id="prizes"),
        pytest.param([[1, -9]], [1] * 3, 3, id="it is paid for staying alive"),
    ],
)
def test_a_cut_episode_does_not_gain_by_missing_its_end(finished, cut, expected, limit):
    group = [*(played(Finish.STOP, *given) for given in finished), played(limit, *cut)]
    totals = [sum(filter(None, given)) for given in finished]
    assert [e.reward for e in grade(rewards(env="env"), *group)] == [*totals, expected]


def test_a_cut_episode_may_keep_its_own_reward():
    grader = rewards(env={"name": "env", "cap_unfinished": False})
    group = played(Finish.STOP, 0, -1), played(Finish.TURNS, 0, 0)
    assert [e.reward for e in grade(grader, *group)] == [-1, 0]


def test_a_group_with_none_finished_goes_by_the_other_groups():
    grader = rewards(env={"name": "env", "weight": 2})
    cut, ends = played(Finish.TURNS, 0), [played(Finish.STOP, r) for r in (-1, -3)]
    groups = [[cut, played(Finish.TURNS, 1)], [ends[0], cut], [ends[1]]]
    shaped = grader.shape([Group(tuple(grade(grader, *own, shape=False))) for own in groups])
    assert [[e.shaped for e in group.episodes] for group in shaped] == [[-6, 2], [-2, -2], [-6]]


def test_cut_episodes_do_not_win_an_evaluation_with_one_sample(job):
    resets = []

    class Toll:
        """An end costs 1. No episode ends before the first step, and only "a" after it."""

        def __init__(self, task, step):
            resets.append(step)
            self.ends = any(resets) and task.prompt == "a"

        def reset(self, task):
            return task.prompt

        def step(self, text):
            return "On.", -float(self.ends), self.ends

    job = changed(job, "rollout.max_turns=2", reward=None, env=Toll, steps=2, data=["c", "d"])
    job["set"] = [*job["set"], "eval.holdout=none", {"eval.data": ["a", "b"]}]
    run = reinforge.train(**job)
    assert [row["mean_reward"] for row in run.evals] == [0, -1]
    assert run.best_step() == 2


def test_the_places_of_a_reward_of_weight_0_reach_no_shaper():
    def at(index):
        return lambda completion: [Score(1.0, place=Place.token(index))]

    def marks(token_reward, placed):
        return [mask.astype(float) for mask in placed]

    idle = {f"idle{index}": {"name": at(index), "weight": 0} for index in (1, 99)}
    [graded] = grade(rewards({"marks": marks}, paid=at(0), **idle), "abc")
    assert graded.token_rewards == (1, 0, 0)
    assert graded.reward == 0 and graded.scores["idle99"].failed


def test_a_reward_of_weight_0_changes_nothing(caplog):
    def good(completion):
        return {"a": 0, "b": 1, "c": None}[completion]

    logged = {"name": lambda completion: 1 / (completion != "a"), "weight": 0}
    graded = grade(rewards(good=good, logged=logged), "a", "b", "c")
    assert [e.reward for e in graded] == [0, 1, None]
    assert [e.scores["logged"].value for e in graded] == [None, 1, 1]
    assert "Its weight is 0" in caplog.text


def test_a_run_that_graded_nothing_fails(job, caplog):
    job = changed(job, "rollout.prompts=2", reward=lambda completion: 1 / 0, steps=2)
    for resume in (False, True):
        with pytest.raises(ReinforgeError, match="No reply of the whole run was graded"):
            reinforge.train(**job, resume=resume)
        run = reinforge.Run(job["out"])
        assert run.status == "failed" and not run.model.exists()
    assert "100% ungraded" in caplog.text
