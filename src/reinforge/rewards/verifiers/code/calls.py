"""Tests that give a function's arguments and result as data: APPS's, TACO's and LiveCodeBench's."""

import ast
import base64
import builtins
import importlib
import json
import pickletools
import re
import reprlib
import zlib
from dataclasses import dataclass
from typing import Any

from reinforge.core.cells import structured
from reinforge.rewards.verifiers.cells import BadRow
from reinforge.rewards.verifiers.code.scripts import bound_names, parsed

_LARGEST = 2**29  # bytes of tests, once unpacked
# These sets' own graders import such names for a program, and their starter code relies on it.
_IMPORTED = (
    *("typing", "collections", "math", "itertools", "functools", "heapq", "bisect", "string"),
    *("operator", "copy", "random", "statistics", "fractions", "re", "datetime", "json", "sys"),
    *("io", "time"),
)


@dataclass(frozen=True)
class Call:
    arguments: list[Any]
    accepted: list[Any]  # any of these results passes

    def shown(self, function: str, whole: bool = False) -> str:
        write = repr if whole else reprlib.repr
        return f"{function}({', '.join(map(write, self.arguments))}) == {write(self.accepted[0])}"


def read_calls(inputs: list[Any], outputs: list[Any]) -> tuple[Call, ...]:
    pairs = list(zip(inputs, outputs, strict=True))
    try:
        if all(isinstance(given, str) for given in inputs):  # a line of JSON for each argument
            return tuple(
                Call(
                    [json.loads(line) for line in given.split("\n") if line.strip()],
                    [json.loads(result) if isinstance(result, str) else result],
                )
                for given, result in pairs
            )
        pairs = json.loads(json.dumps(pairs, default=lambda array: array.tolist()))
    except (ValueError, TypeError, AttributeError) as error:
        raise BadRow(f"a function's arguments and result must each be JSON: {error}") from None
    if not all(isinstance(given, list) for given, _ in pairs):
        raise BadRow("with `fn_name`, each of `inputs` must be a list of the function's arguments")
    # Some of APPS's and TACO's tasks put each result in a list, and do not say so.
    is_wrapped = all(isinstance(result, list) and len(result) == 1 for _, result in pairs)
    return tuple(
        Call(list(map(_with_number_keys, given)), [result[0], result] if is_wrapped else [result])
        for given, result in pairs
    )


def unpacked(cell: Any) -> Any:
    """LiveCodeBench's private tests are JSON, pickled, compressed and in base 64."""
    if not isinstance(tests := structured(cell), str):
        return tests
    try:
        pickled = zlib.decompressobj().decompress(base64.b64decode(tests), _LARGEST)
        # Its one string is read out, since to unpickle would run whatever the file says.
        (text,) = (part for _, part, _ in pickletools.genops(pickled) if isinstance(part, str))
        return json.loads(text)
    except (ValueError, zlib.error):
        raise BadRow(
            f"the tests {tests!r:.40} are neither JSON nor packed as LiveCodeBench's are, within "
            f"{_LARGEST >> 20} MB. Give a list of {{input, output}}"
        ) from None


def usual_imports(program: str) -> str:
    """Imports for the names that the program uses and never defines."""
    nodes = list(ast.walk(parsed(program)))
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    owners = {ast.unparse(node.value) for node in nodes if isinstance(node, ast.Attribute)}
    lines = ["__import__('sys').setrecursionlimit(50_000)"]
    for name in sorted(used - bound_names(nodes) - vars(builtins).keys()):
        homes = [home for home in _IMPORTED if hasattr(importlib.import_module(home), name)]
        if name in _IMPORTED and name in owners:
            lines.append(f"import {name}")
        elif name == "np":
            lines.append("import numpy as np")
        elif homes:  # `typing` has a `Counter` and an `OrderedDict` too
            home = "collections" if "collections" in homes else homes[0]
            lines.append(f"from {home} import {name}")
    return "\n".join(lines)


def _with_number_keys(value: Any) -> Any:
    """JSON has turned them into text."""
    if isinstance(value, dict) and all(re.fullmatch(r"0|-?[1-9][0-9]*", key) for key in value):
        return {int(key): item for key, item in value.items()}
    return value
