"""A row's tests, from the layouts that code data sets have."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from reinforge.core.cells import structured
from reinforge.rewards.verifiers.cells import BadRow, as_text, cell, cells
from reinforge.rewards.verifiers.code.calls import Call, read_calls, unpacked
from reinforge.rewards.verifiers.code.scripts import Check, read_checks, read_setup

_COLUMNS = ("test_list", "tests", "test", "test_cases", "unit_tests", "test_code", "input_output")
SUITE_COLUMNS = (
    *_COLUMNS,
    *("public_test_cases", "private_test_cases", "inputs", "outputs", "challenge_test_list"),
    *("entry_point", "test_imports", "test_setup_code", "metadata", "fn_name", "func_name"),
)
_INPUTS, _OUTPUTS = ("input", "stdin"), ("output", "stdout", "expected_output", "expected")


@dataclass(frozen=True)
class Suite:
    checks: tuple[Check, ...] = ()
    setup: str = ""
    pairs: tuple[tuple[str, str], ...] = ()  # standard input, and the output that it should give
    calls: tuple[Call, ...] = ()  # of the entry point
    entry_point: str = ""

    def __len__(self) -> int:
        return len(self.checks) + len(self.pairs) + len(self.calls)


def read_suite(row: Mapping[str, Any], challenge: bool = False) -> Suite:
    entry_point = as_text(cell(row, "entry_point")).strip()
    found = cells(row, *(("test",) if entry_point else ()), *_COLUMNS)
    if not found and (parts := cells(row, "public_test_cases", "private_test_cases")):
        found = [[test for part in parts for test in unpacked(part)]]
    if not found and cell(row, "inputs") is not None:
        found = [{name: structured(cell(row, name)) for name in ("inputs", "outputs")}]
    tests = structured(next(iter(found), cell(row, "answer")))
    if isinstance(tests, Mapping) or (isinstance(tests, list) and _all(tests, Mapping)):
        return _from_data(tests, row)
    if isinstance(tests, str) and (found or re.search(r"^\s*assert\b", tests, re.MULTILINE)):
        tests = [tests]
    if not isinstance(tests, list) or not _all(tests, str):
        raise BadRow(
            "the row has no tests. Give it `test_list` (asserts), `test` and `entry_point` (a "
            "`check` function), or `inputs` and `outputs`"
        )
    tests = tests + (_lines(cell(row, "challenge_test_list")) if challenge else [])
    setup = "\n".join(_lines(cell(row, "test_imports")) + _lines(cell(row, "test_setup_code")))
    checks = tuple(check for test in tests for check in read_checks(test, entry_point))
    return Suite(checks, read_setup(setup), entry_point=entry_point)


def _all(items: list[Any], kind: type) -> bool:
    return bool(items) and all(isinstance(item, kind) for item in items)


def _lines(value: Any) -> list[str]:
    value = structured(value)
    return list(map(str, value)) if isinstance(value, list) else [as_text(value)] if value else []


def _from_data(tests: Any, row: Mapping[str, Any]) -> Suite:
    if isinstance(tests, Mapping):
        inputs, outputs = (structured(_first(tests, (f"{n}s", n))) for n in ("input", "output"))
        tests = [tests]
    else:
        inputs, outputs = ([_first(test, keys) for test in tests] for keys in (_INPUTS, _OUTPUTS))
    if not (isinstance(inputs, list) and isinstance(outputs, list) and len(inputs) == len(outputs)):
        raise BadRow("the tests need lists `inputs` and `outputs` of the same length")
    kinds = {test.get("testtype") for test in tests}
    if "functional" in kinds and "stdin" in kinds:
        raise BadRow("the tests mix `functional` and `stdin`. Give a row one `testtype`")
    metadata = structured(cell(row, "metadata")), structured(tests[0].get("metadata"))
    places = tests[0], *metadata, row
    names = (cell(p, "fn_name", "func_name") for p in places if isinstance(p, Mapping))
    function = next(filter(None, map(as_text, names)), "").strip()
    if "functional" in kinds and not (function := function or as_text(cell(row, "entry_point"))):
        raise BadRow("the tests are `functional`, but name no function. Add a column `fn_name`")
    if function and inputs and "stdin" not in kinds:
        return Suite(calls=read_calls(inputs, outputs), entry_point=function)
    pairs = tuple((_stream(a), _stream(b)) for a, b in zip(inputs, outputs, strict=True))
    if not any(output.strip() for _, output in pairs):
        raise BadRow("no test expects any output, so a program that does nothing would pass")
    return Suite(pairs=pairs)


def _first(table: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    return next((table[key] for key in keys if table.get(key) is not None), None)


def _stream(value: Any) -> str:
    if isinstance(value, list):
        return "".join(_stream(line) + "\n" for line in value)
    if not isinstance(value, str | int | float):
        raise BadRow(f"a test's `input` and `output` must be text, not {value!r:.60}")
    return str(value)
