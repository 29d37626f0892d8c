"""Running a program against its tests, and saying what went wrong."""

import functools
import marshal
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from types import CodeType
from typing import Any

from reinforge.rewards.verifiers.code.calls import usual_imports
from reinforge.rewards.verifiers.code.scripts import read_names
from reinforge.rewards.verifiers.code.suite import Suite
from reinforge.sandbox import Ending, Outcome, Sandbox

# What is sent to the sandbox, each after those that it imports.
_HARNESS = ("values", "proxies", "encoding", "link", "harness")


class Fault(StrEnum):
    SYNTAX = "syntax error"
    RUNTIME = "runtime error"
    TIME = "timeout"
    WRONG = "wrong result"


@dataclass(frozen=True)
class Failure:
    fault: Fault
    text: str
    line: int = 0  # in the program, from 1, where that is known


def run_checks(
    sandbox: Sandbox, program: str, suite: Suite, seconds: float, solution: str
) -> list[Failure | None]:
    """One result for each check. They share the program's process and a time limit."""
    sources = [check.source for check in suite.checks]
    names = read_names("\n".join([suite.setup, *sources]), suite.entry_point, solution)
    steps = [(check.shown, ("script", check.source)) for check in suite.checks]
    job = {"words": names.words, "modules": names.modules, "shadowed": names.shadowed}
    job |= {"program": program, "setup": suite.setup, "imports": names.imports}
    return _run_steps(sandbox, job, steps, seconds)


def run_calls(
    sandbox: Sandbox, program: str, suite: Suite, seconds: float, tolerance: float
) -> Iterator[Failure | None]:
    """Each call has a process and a time limit."""
    job = {"program": program, "imports": usual_imports(program)}
    for call in suite.calls:
        step = "call", suite.entry_point, call.arguments, call.accepted, tolerance
        yield from _run_steps(sandbox, job, [(call.shown(suite.entry_point), step)], seconds)


def run_pairs(
    sandbox: Sandbox, program: str, suite: Suite, seconds: float, tolerance: float
) -> Iterator[Failure | None]:
    """Each pair has a process and a time limit."""
    for number, (stdin, wanted) in enumerate(suite.pairs, 1):
        outcome = sandbox.run(program, stdin=stdin, seconds=seconds)
        failure = _stopped(outcome, seconds) or _crashed(outcome)
        if failure is None and not _same_output(outcome.stdout, wanted, tolerance):
            shown = f"test {number} printed {outcome.stdout!r:.60}, not {wanted!r:.60}"
            failure = Failure(Fault.WRONG, shown)
        yield failure


def until_stopped(results: Iterable[Failure | None], to_end: bool) -> Iterator[Failure | None]:
    """It stops at a timeout, or unless `to_end`, at any failure."""
    for failure in results:
        yield failure
        if failure is not None and (failure.fault is Fault.TIME or not to_end):
            return


def _run_steps(
    sandbox: Sandbox, job: dict[str, Any], steps: list[tuple[str, Any]], seconds: float
) -> list[Failure | None]:
    """A step is how it is shown, and what `harness` does for it."""
    given = marshal.dumps(job | {"steps": [step for _, step in steps]})
    outcome = sandbox.run(_harness(), stdin=given, seconds=seconds)
    found = re.findall(r"^(-?\d+) (\w+) (\d{1,9}) (.*)$", outcome.report, re.M)
    records = {int(index): (kind, int(line), text) for index, kind, line, text in found}
    if -1 in records and records[-1][0] != "done":
        return [Failure(Fault.RUNTIME, records[-1][2], records[-1][1])] * len(steps)
    ended = f"it exited with code {outcome.exit_code} before the tests had finished"
    ended = records[-2][2] if -2 in records else ended
    cut_short = _stopped(outcome, seconds) or Failure(Fault.RUNTIME, ended)
    return [
        _verdict(shown, *records[index]) if index in records else cut_short
        for index, (shown, _) in enumerate(steps)
    ]


def _verdict(shown: str, kind: str, line: int, text: str) -> Failure | None:
    if kind == "done":
        return None
    if kind == "raised":
        return Failure(Fault.RUNTIME, text, line)
    heading = shown.partition("\n")[0]
    result = f"got {text:.60}" if kind == "got" else "failed"
    return Failure(Fault.WRONG, f"{heading:.120} {result}")


def _stopped(outcome: Outcome, seconds: float) -> Failure | None:
    if outcome.ending is Ending.TIME:
        return Failure(Fault.TIME, f"the program ran for more than {seconds:g} s")
    if outcome.ending is not Ending.EXITED:
        return Failure(Fault.RUNTIME, f"the program passed its limit on {outcome.ending}")
    return None


def _crashed(outcome: Outcome) -> Failure | None:
    if outcome.exit_code == 0:
        return None
    lines = re.findall(r'File "program\.py", line (\d{1,9})', outcome.stderr)
    said = outcome.stderr.strip().rpartition("\n")[2][:200]
    text = said or f"it exited with code {outcome.exit_code}"
    return Failure(Fault.RUNTIME, text, int(lines[-1]) if lines else 0)


def _same_output(given: str, wanted: str, tolerance: float) -> bool:
    a, b = ([line.rstrip() for line in text.rstrip().split("\n")] for text in (given, wanted))
    if a == b or not tolerance:
        return a == b
    words = [line.split() for line in a], [line.split() for line in b]
    return list(map(len, words[0])) == list(map(len, words[1])) and all(
        x == y or _close(x, y, tolerance)
        for x, y in zip(given.split(), wanted.split(), strict=True)
    )


def _close(given: str, wanted: str, tolerance: float) -> bool:
    try:  # an expected integer stays exact
        near = math.isclose(float(given), float(wanted), rel_tol=tolerance, abs_tol=tolerance)
    except ValueError:
        return False
    return near and not wanted.lstrip("-").isdigit()


@functools.cache
def _harness() -> CodeType:
    """The sandbox cannot import this package, and to compile there would slow every reply."""
    lines = ["import marshal, sys"]
    for name in _HARNESS:
        source = Path(__file__).with_name(f"{name}.py").read_text(encoding="utf-8")
        compiled = marshal.dumps(compile(source, f"{name}.py", "exec", optimize=2))
        lines.append(f"module = sys.modules['{__package__}.{name}'] = type(sys)({name!r})")
        lines.append(f"exec(marshal.loads({compiled!r}), vars(module))")
    return compile("\n".join([*lines, "module.main()"]), "harness.py", "exec")
