"""Choosing the short form of a test that has many long cases."""

import functools

import pytest


def in_ci(cases, kept):
    """Parameters for `cases`, of which all but those `kept` are left to `make evidence-tests`."""
    assert all(case in cases for case in kept)
    evidence = functools.partial(pytest.param, marks=pytest.mark.evidence)
    return [
        case if case in kept else evidence(*case) if isinstance(case, tuple) else evidence(case)
        for case in cases
    ]
