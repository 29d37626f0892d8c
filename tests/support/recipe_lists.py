"""What the tests that walk every recipe share. Their jobs are in support/recipe_fixtures.py."""

import functools

import pytest

# learner/test_model_set.py checks that their gradients ignore splits, and
# objectives/test_recipes.py checks the other recipes that sample.
WITH_OTHER_MODELS = [
    "aligndistil", "archer_turns", "distill", "laser", "ma_rlhf", "mopd", "nlpo", "poad", "ppo",
    "rl_v", "rlrt", "rto", "self_distill",
]  # fmt: skip


def in_ci(cases, kept):
    """Parameters for `cases`, of which all but those `kept` are left to `make evidence-tests`."""
    assert all(case in cases for case in kept)
    evidence = functools.partial(pytest.param, marks=pytest.mark.evidence)
    return [
        case if case in kept else evidence(*case) if isinstance(case, tuple) else evidence(case)
        for case in cases
    ]
