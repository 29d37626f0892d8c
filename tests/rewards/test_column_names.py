import pytest
from support.grading import grade, rewards

from reinforge import UserError
from reinforge.core.records import Task

TASK = Task("t", "p", "a", {"Ticket text": "abc", "URGENT": True})


@pytest.mark.parametrize(
    "function",
    [
        lambda completion, ticket_text, urgent=False: len(ticket_text) + urgent,
        lambda completions, ticket_text, urgent, **_: [len(ticket_text[0]) + urgent[0]],
        lambda solution_str, ticket_text, urgent: len(ticket_text) + urgent,
    ],
    ids=["own", "trl", "verl"],
)
def test_an_argument_matches_a_column_loosely(function):
    grader = rewards(it=function)
    grader.check_inputs(TASK)
    assert grade(grader, "x", task=TASK)[0].reward == 4


def test_a_verifier_matches_a_column_loosely():
    task = Task("t", "p", None, {"Answer Key": "B", "Choices": ["x", "y"]})
    assert [e.reward for e in grade(rewards(it="choice"), "A", "B", task=task)] == [0, 1]


def test_an_argument_that_two_columns_match_is_refused():
    task = Task("t", "p", "a", {"Level": 1, "LEVEL": 2})
    with pytest.raises(UserError, match="Did you mean 'LEVEL' or 'Level'"):
        rewards(it=lambda level: level).check_inputs(task)
