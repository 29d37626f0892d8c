"""How the built-in rewards are found."""

import functools
import subprocess
import sys

from reinforge.rewards.verifiers import verifier_of
from reinforge.rewards.verifiers.text import exact

NEW_MODULE = """
from reinforge.core.scores import Score
from reinforge.rewards.verifiers import Verifier

__all__ = ["short"]

def short(completion):
    return Score(float(len(completion) < 3))

Verifier(short, quick=short).declare()
"""
PROGRAM = """
import sys, reinforge, reinforge.rewards.verifiers as verifiers
verifiers.__path__.append(sys.argv[1])
rows = [{"prompt": "Hi", "completion": text} for text in ("no", "a long reply")]
print([row.score for row in reinforge.score(rows, reward="short").rows])
slow = ("torch", "sympy", "httpx", "reinforge.sandbox.supervisor", "code.harness")
print([name for name in sys.modules if name.endswith(slow)])
"""


def test_one_new_module_adds_a_verifier_and_finding_it_imports_nothing_slow(tmp_path):
    (tmp_path / "short.py").write_text(NEW_MODULE)
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM, tmp_path], text=True)
    assert printed.splitlines() == ["[1.0, 0.0]", "[]"]


def test_a_wrapper_of_a_verifier_is_a_function_of_the_user():
    assert verifier_of(exact).function is exact
    assert verifier_of(functools.wraps(exact)(lambda completion, answer: 1.0)) is None
