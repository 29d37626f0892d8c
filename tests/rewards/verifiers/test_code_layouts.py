"""Rows in the shapes that APPS's, TACO's and LiveCodeBench's own graders read, and `unittest`."""

import base64
import json
import os
import pickle
import zlib

import pytest

from reinforge.core.scores import Score, Status
from reinforge.rewards.verifiers.code.verifier import code

pytestmark = pytest.mark.usefixtures("bubblewrap")


def packed(value):
    return base64.b64encode(zlib.compress(pickle.dumps(value))).decode()


def functional(given, result):
    return {"input": given, "output": result, "testtype": "functional"}


def apps(inputs, outputs):
    return {"input_output": json.dumps({"fn_name": "add", "inputs": inputs, "outputs": outputs})}


UNITTEST = """
import unittest
class Base(unittest.TestCase):
    def setUp(self): self.two = 2
class Cases(Base):
    def test_twice(self): self.assertEqual(add(self.two, 2), 4)
    def test_others(self):
        with self.subTest(): self.assertAlmostEqual(add(2, 3), 5)
    def test_text(self):
        with self.assertRaises(TypeError): add(None, 1)
    @unittest.skip("not yet")
    def test_later(self): self.fail()
"""
TWO = [functional("2\n2", "4"), functional("2\n3", "5")]


@pytest.mark.parametrize(
    "row",
    [
        apps([[2, 2], [2, 3]], [4, 5]),
        apps([[2, 2], [2, 3]], [[4], [5]]),
        apps(["2\n2", "2\n3"], ["4", "5"]),
        {"tests": TWO, "metadata": {"func_name": "add"}},
        {
            "public_test_cases": json.dumps(TWO[:1]),
            "private_test_cases": packed(json.dumps(TWO[1:])),
            "metadata": '{"func_name": "add"}',
        },
    ],
)
def test_a_function_is_called_with_the_rows_arguments(row):
    method = "class Solution:\n    def add(self, a: Optional[int], b): return floor(a + b)"
    assert code(method, **row) == code("def add(a, b): return a + b", **row) == Score(1.0)
    assert code("def add(a, b): return a * b", credit="fraction", **row).value == 0.5
    assert code("print(4)", **row).value == 0
    assert code.verifier.columns(row) == {"example_test": "add(2, 2) == 4"}


def test_results_are_compared_as_json_stored_them():
    row = apps([[{"1": 2}], [{}]], [{"1": [1, 2]}, {}])
    assert code("def add(d): return {k: (k, v) for k, v in d.items()}", **row) == Score(1.0)
    assert code("def add(n): return n", **apps([[1], [2]], [[1], [2, 2]])).detail.endswith("got 1")
    third = apps([[1]], [[0.333333, 1]])
    assert code("def add(n): return n / 3, n", **third).value == 0
    assert code("def add(n): return n / 3, n", tolerance=1e-5, **third).value == 1


def test_livecodebenchs_standard_input_tests_include_the_private_ones():
    public, private = ([{"input": n, "output": n, "testtype": "stdin"}] for n in "12")
    row = {"public_test_cases": json.dumps(public), "metadata": "{}"}
    row["private_test_cases"] = packed(json.dumps(private))
    assert [code(reply, **row).value for reply in ("print(input())", "print(1)")] == [1, 0]


def test_packed_tests_are_never_unpickled(tmp_path):
    class Folder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    assert code("print(1)", private_test_cases=packed(Folder())).status is Status.ERROR
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    "test",
    [
        UNITTEST,
        f"{UNITTEST}\nif __name__ == '__main__':\n    unittest.main()",
        f"from solution import *\n{UNITTEST}\nunittest.main()",
        "from solution import add\nclass TestAdd:\n    def test_it(self): assert add(2, 3) == 5",
    ],
)
def test_classes_of_tests_are_run(test):
    assert code("def add(a, b): return a + b", test=test) == Score(1.0)
    assert code("def add(a, b): return a * b", test=test).detail.startswith("wrong result")
    assert code("def add(a, b):\n    1 / 0", test=test).detail.endswith("by zero (line 2)")
