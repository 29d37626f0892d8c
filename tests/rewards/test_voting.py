import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest
from support.grading import TASK, grade, rewards

from reinforge.core.errors import UserError
from reinforge.core.scores import Status

UNLABELLED = replace(TASK, answer=None)


def votes(*replies, task=UNLABELLED, **settings):
    with rewards(it={"name": "majority_vote", **settings}) as grader:
        return [e.scores["it"] for e in grade(grader, *replies, task=task)]


def test_equal_answers_vote_together_and_no_answer_never_wins():
    scores = votes("It is 1/2", r"\boxed{0.5}", "Answer: 3", *["I cannot tell"] * 3)
    assert [s.value for s in scores] == [1, 1, 0, 0, 0, 0]
    assert scores[-1].status is Status.NO_ANSWER
    assert scores[0].components == {"agreement": 2 / 6}


def test_a_tie_favours_no_position():
    assert [s.value for s in votes("1", "2", "2", "1", "3")] == [1, 1, 1, 1, 0]


def test_a_label_is_logged_as_the_accuracy_of_the_vote_and_changes_no_reward():
    scores = votes("5", "5", "4", task=TASK)
    assert ([s.value for s in scores], scores[0].components["accuracy"]) == ([1, 1, 0], 0)
    assert votes("4", "4", "5", task=TASK)[0].components["accuracy"] == 1


def test_queries_vote_by_their_results(tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "shop.sqlite")) as database:
        database.executescript("CREATE TABLE t (n); INSERT INTO t VALUES (1), (2);")
    queries = "SELECT max(n) FROM t", "SELECT count(*) FROM t", "SELECT min(n) FROM t"
    broken = ["SELECT nothing FROM nowhere"] * 3
    scores = votes(*queries, *broken, verifier="sql", options={"database": str(path)})
    assert [s.value for s in scores] == [1, 1, 0, 0, 0, 0]


def test_a_verifier_that_cannot_compare_replies_is_refused():
    with pytest.raises(UserError, match="Choose from: choice, exact, math, sql"):
        votes("a", verifier="instructions")
