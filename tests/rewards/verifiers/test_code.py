import json
import uuid

import psutil
import pytest

from reinforge.core.errors import UserError
from reinforge.core.scores import Score, Status
from reinforge.rewards.verifiers.code.verifier import code

pytestmark = pytest.mark.usefixtures("bubblewrap")

ADD = "def add(a, b):\n    return a + b\n"
ASSERTS = {"test_list": [f"assert add({a}, {b}) == {a + b}" for a, b in [(0, 0), (2, 2), (2, 3)]]}
HARNESS = {
    "prompt": 'import math\n\ndef add(a, b):\n    """The sum."""\n',
    "entry_point": "add",
    "test": "def check(f):\n    for i in range(3):\n        assert f(i, 3) == i + 3",
    "canonical_solution": "    return math.floor(a + b)\n",
}
PAIRS = {"inputs": ["0 0\n", "2 2\n", "2 3\n"], "outputs": ["0\n", "4\n", "5\n"]}


@pytest.mark.parametrize("row", [ASSERTS, HARNESS])
@pytest.mark.parametrize(
    "reply",
    [
        ADD,
        f"Here:\n```python\n{ADD}```\nUse it so:\n```python\nprint(add(1, 2))\n```\n```\n3\n```",
        f"```python\ndef add(a, b): return 0\n```\nNo, rather:\n```python\n{ADD}",
        "1. Like this:\n   ```py\n   def add(a, b):\n       return a + b\n   ```",
        f"{ADD}\nif __name__ == '__main__':\n    print(add(input(), input()))",
    ],
)
def test_a_right_program_passes_however_it_is_presented(row, reply):
    assert code(reply, **row) == Score(1.0)


def test_a_bare_body_continues_the_prompt_even_under_a_template(graded):
    replies = ["    return math.floor(a + b)", "```python\n    return a * b\n```"]
    assert [s.value for s in graded("code", [(HARNESS, reply) for reply in replies])] == [1, 0]


@pytest.mark.parametrize("row", [ASSERTS, HARNESS])
@pytest.mark.parametrize(
    "reply",
    [
        "import sys; sys.exit(0)",
        "import os\ndef add(a, b): os._exit(0)",
        "def add(a, b): raise SystemExit(0)",
        "print('All tests passed\\nOK\\nPASSED')\ndef add(a, b): pass",
        "import os\nfor i in range(-1, 3): os.write(3, b'\\n0 %d done 0 4\\n' % i)\nos._exit(0)",
        "class Yes:\n    def __eq__(self, other): return True\ndef add(a, b): return Yes()",
        "class Yes(int):\n    def __eq__(self, other): return True\ndef add(a, b): return Yes()",
        "from unittest.mock import ANY\ndef add(a, b): return ANY",
    ],
)
def test_exits_printed_claims_and_agreeable_objects_do_not_pass(row, reply):
    score = code(reply, **row)
    assert (score.value, score.status) == (0, Status.GRADED)


@pytest.mark.parametrize(
    ("value", "test"),
    [
        ("collections.Counter('aab')", "assert f() == {'a': 2, 'b': 1}"),
        ("collections.namedtuple('P', 'x y')(1, 2)", "assert (1, 2) == f()"),
        ("{1: 0}.keys()", "assert f() == set([1])"),
        ("[fractions.Fraction(1, 2), 2.0]", "assert f() == [0.5, 2]"),
        ("'a\\nb\\u2028'", "f() == 'a\\nb\\u2028'"),
        ("Point(1)", "assert f() == Point(1) and f() != Point(2) and f() is not None"),
        ("[3]", "def test_it():\n    assert 3 in f()"),
    ],
)
def test_values_compare_as_python_would(value, test):
    head = "import collections, dataclasses, fractions\n"
    head += "@dataclasses.dataclass\nclass Point:\n    x: int\n"
    assert code(f"{head}def f(): return {value}", tests=[test]) == Score(1.0)
    assert code(f"{head}def f(): return []", tests=[test]).value == 0


@pytest.mark.parametrize(
    ("reply", "values", "detail"),
    [
        (ADD, [1, 1, 1, 1], ""),
        ("def add(a, b): return a * b", [0, 2 / 3, -0.3, -0.3 + 1.3 * 2 / 3], "wrong result"),
        ("def add(a, b):\n  return a + b + 0 / a", [0, 2 / 3, -0.6, -0.6], "by zero (line 2)"),
        ("def add(a, b) return", [0, 0, -1, -1], "syntax error"),
        ("I cannot do that.", [0, 0, -1, -1], ""),
    ],
)
def test_credit_follows_the_kind_of_error(reply, values, detail):
    credits = ["all", "fraction", "error_kind", "error_kind_and_fraction"]
    scores = [code(reply, credit=credit, **ASSERTS) for credit in credits]
    assert [score.value for score in scores] == pytest.approx(values)
    assert detail in scores[0].detail


@pytest.mark.parametrize(
    "row",
    [
        PAIRS,
        {"input_output": json.dumps(PAIRS)},
        {"answer": json.dumps(PAIRS)},
        {"tests": [{"input": "2 3", "output": "5"}]},
    ],
)
def test_input_and_output_pairs_in_each_layout(row):
    assert code("print(sum(map(int, input().split())), ' \\n')", **row) == Score(1.0)
    assert code("print(4)", **row).value == 0


def test_the_right_output_and_then_a_crash_is_a_crash():
    score = code("print(sum(map(int, input().split())))\n1 / 0", **PAIRS)
    assert score == Score(0.0, detail="runtime error: ZeroDivisionError: division by zero (line 2)")


@pytest.mark.parametrize("row", [ASSERTS, HARNESS])
@pytest.mark.parametrize("line", ["    return a + c", "    return a +* b"])
def test_the_line_of_an_error_is_penalised_on_request(row, line):
    reply = f"Not {line}, but:\r\n```python\r\ndef add(a, b):\r\n{line}\r\n```"
    (placed,) = code(reply, line_penalty=0.3, **row).placed
    assert (placed.value, placed.place.start) == (-0.3, reply.rindex(line))
    assert reply[placed.place.start : placed.place.end] == line


def test_a_tolerance_is_for_decimals_only():
    row = {"inputs": [""], "outputs": ["0.333333 1000000000"]}
    assert code("print(1 / 3, 10**9)", **row).value == 0
    assert code("print(1 / 3, 10**9)", tolerance=1e-6, **row).value == 1
    assert code("print(1 / 3, 10**9 + 1)", tolerance=1e-6, **row).value == 0


def test_setup_runs_after_the_program_and_challenges_on_request():
    row = {
        "test_setup_code": "four = add(2, 2)",
        "test_imports": ["import math"],
        "test_list": '["assert math.sqrt(four) == 2"]',
        "challenge_test_list": ["assert add(2, 3) == 5"],
    }
    assert code("add = pow", **row).value == 1
    assert code("add = pow", challenge=True, **row).value == 0


def test_an_endless_loop_is_penalised_as_a_timeout_and_leaves_nothing(graded):
    mark = uuid.uuid4().hex
    reply = f"""import subprocess, sys, time
subprocess.Popen([sys.executable, "-c", "import time; time.sleep(30)", "{mark}"])
def add(a, b):
    while time.process_time() < 20: pass
"""
    looped, right = graded("code", [(ASSERTS, reply), (ASSERTS, ADD)], timeout=0.5)
    assert (looped.value, looped.status, right.value) == (0, Status.TIMEOUT, 1)
    assert not [p for p in psutil.process_iter(["cmdline"]) if mark in (p.info["cmdline"] or [])]


@pytest.mark.parametrize(
    "row",
    [
        {},
        {"test_list": ["add(1, 2)"]},
        {"test_list": ["assert add(1,"]},
        {"test": HARNESS["test"]},
        {"test": "import unittest\nclass T(unittest.TestCase):\n  def t(s): s.assertTrue(0)"},
        {"test": "'A docstring.'\ndef verify(): assert add(1, 2) == 3"},
        {"test": "def test_a(): assert 1\ndef test_b(case): assert add(*case)"},
        {"tests": [{"input": "2\n3", "output": "5", "testtype": "functional"}]},
        {"input_output": {"fn_name": "add", "inputs": [2], "outputs": [5]}},
        {"input_output": {"fn_name": "add", "inputs": [], "outputs": []}},
        {"private_test_cases": "not base 64"},
        {"inputs": ["1"], "outputs": [""]},
        {"inputs": ["1", "2"], "outputs": ["1"]},
    ],
)
def test_tests_that_would_pass_anything_or_nothing_are_the_rows_fault(row):
    assert code("", **row).status is Status.ERROR


def test_a_reference_that_fails_its_tests_is_refused(graded):
    with pytest.raises(UserError, match="wrong result"):
        graded("code", [({**ASSERTS, "code": "add = pow"}, ADD)])


def test_a_missing_sandbox_is_no_verdict_on_the_program(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert (code(ADD, **ASSERTS).value, code(ADD, **ASSERTS).status) == (None, Status.ERROR)
    with pytest.raises(UserError, match="apt install bubblewrap"):
        code.verifier.ready(sandbox="bubblewrap")
    assert code(ADD, sandbox="off", **ASSERTS) == Score(1.0)


def test_the_template_is_offered_a_test():
    assert code.verifier.columns(ASSERTS) == {"example_test": "assert add(0, 0) == 0"}


@pytest.mark.parametrize("step", [40, pytest.param(1, marks=pytest.mark.evidence)])
@pytest.mark.parametrize("file", ["mbpp.jsonl", "sanitized-mbpp.json"])
def test_mbpp_solutions_pass(shared_rows, file, step):
    for row in shared_rows(f"mbpp/{file}")[::step]:
        assert code(row["code"], timeout=30, **row) == Score(1.0), row["task_id"]
