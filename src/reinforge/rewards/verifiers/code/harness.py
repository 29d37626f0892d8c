"""What runs a reply's tests inside the sandbox: they have one process, and the program another.

The program's is forked before the tests are read, so they are nowhere in its memory. For each
step, the tests' process writes "index kind line text" to descriptor 3, which only it holds.
"""

from __future__ import annotations

import _signal
import builtins
import marshal
import os
import sys

from reinforge.rewards.verifiers.code.encoding import PROGRAM, TESTS, line_of
from reinforge.rewards.verifiers.code.link import Link
from reinforge.rewards.verifiers.code.proxies import any_super, plain_value

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn

_ROOT = 0  # the number under which the program's process lends its `_Program`


class _Program:
    def __init__(self) -> None:
        module = sys.modules[PROGRAM] = type(sys)(PROGRAM)
        self._names = vars(module)

    def __call__(self, action: str, *arguments: Any) -> Any:
        return getattr(self, action)(*arguments)

    def run(self, source: str, file: str) -> None:
        exec(compile(source, file, "exec", dont_inherit=True), self._names)

    def find(self, name: str) -> tuple[Any, ...]:
        return (self._names[name],) if name in self._names else ()

    def define(self, name: str, value: Any) -> None:
        self._names[name] = value

    def remove(self, name: str) -> None:
        del self._names[name]


class _Names(dict[str, object]):
    """The tests' built-ins. A name that neither they nor Python define is the program's."""

    def __init__(self, program: Callable[..., Any], modules: dict[str, Any]) -> None:
        super().__init__(vars(builtins), super=any_super)
        self._program, self._modules = program, modules

    def __missing__(self, name: str) -> Any:
        if name in self._modules:
            module_name, attributes = self._modules[name]
            module = __import__(module_name, fromlist=attributes)
            if all(hasattr(module, attribute) for attribute in attributes):
                return self.setdefault(name, module)
        if name.startswith("__") or not (found := self._program("find", name)):
            raise KeyError(name)
        return found[0]


class _Tests:
    """The tests' module. What `scripts` adds to their source calls this as `_reinforge`."""

    def __init__(self, link: Link, modules: dict[str, Any]) -> None:
        self.program = lambda *arguments: link.ask("__call__", _ROOT, *arguments)
        self._built_in = _Names(self.program, modules)
        module = sys.modules[TESTS] = type(sys)(TESTS)
        self._names = vars(module)
        self._names.update(__builtins__=self._built_in, _reinforge=self)
        solution = {  # the program, for tests that import it or patch it
            "__all__": [],
            "__getattr__": lambda _, name: self._imported(name),
            "__setattr__": lambda _, name, value: self.program("define", name, value),
            "__delattr__": lambda _, name: self.program("remove", name),
        }
        sys.modules[PROGRAM] = type(PROGRAM, (type(sys),), solution)(PROGRAM)

    def start(self, job: dict[str, Any]) -> None:
        self.program("run", job["imports"], "imports.py")
        self.program("run", job["program"], f"{PROGRAM}.py")
        for name in job.get("shadowed", ()):
            for value in self.program("find", name):
                self._built_in[name] = value
        self.script(job.get("setup", ""))

    def script(self, source: str) -> None:
        exec(compile(source, f"{TESTS}.py", "exec", dont_inherit=True), self._names)

    def call(self, name: str, arguments: list[Any], accepted: list[Any], tolerance: float) -> None:
        classes = self.program("find", "Solution")
        is_method = classes and hasattr(classes[0], name)
        function = getattr(classes[0](), name) if is_method else self._imported(name)
        result = _as_json(function(*arguments))
        if not any(_matches(result, expected, tolerance) for expected in accepted):
            raise _Unequal(result)

    def equal(self, actual: Any, expected: Any) -> None:
        if not actual == expected:
            raise _Unequal(actual)

    def unittest(self, *classes: Any) -> None:
        import unittest

        errors = []

        class Result(unittest.TestResult):
            def addError(self, test: Any, err: Any) -> None:
                errors.append(err[1])

            addFailure = addError

            def addSubTest(self, test: Any, subtest: Any, err: Any) -> None:
                errors.extend([err[1]] if err else [])

        result = Result()
        unittest.TestSuite(map(unittest.TestLoader().loadTestsFromTestCase, classes)).run(result)
        if errors:
            raise errors[0]
        if result.unexpectedSuccesses or result.testsRun <= len(result.skipped):
            raise AssertionError

    def _imported(self, name: str) -> Any:
        if name.startswith("__") or not (found := self.program("find", name)):
            raise AttributeError(f"the program does not define {name!r}")
        return found[0]


class _Unequal(AssertionError):
    def __str__(self) -> str:
        return repr(self.args[0])


def _as_json(value: Any) -> Any:
    """Expected results were stored as JSON, which has no tuples, and only text for keys."""
    value = plain_value(value)
    if type(value).__module__ == "numpy":
        value = value.tolist()
    if isinstance(value, dict):
        return {str(k) if type(k) is int else k: _as_json(item) for k, item in value.items()}
    return list(map(_as_json, value)) if isinstance(value, list | tuple) else value


def _matches(result: Any, expected: Any, tolerance: float) -> bool:
    if result == expected or not tolerance:
        return bool(result == expected)
    if type(expected) is float and type(result) in (int, float):
        return __import__("math").isclose(result, expected, rel_tol=tolerance, abs_tol=tolerance)
    if type(result) is type(expected) is dict and result.keys() == expected.keys():
        return all(_matches(result[key], expected[key], tolerance) for key in expected)
    if type(result) is type(expected) is list and len(result) == len(expected):
        return all(_matches(a, b, tolerance) for a, b in zip(result, expected, strict=True))
    return False


def _step(index: int, action: Callable[..., None], *arguments: Any) -> bool:
    kind, line, text = "done", 0, ""
    try:
        action(*arguments)
    except BaseException as error:
        line = line_of(error)
        kind = "failed" if isinstance(error, AssertionError) and not line else "raised"
        try:
            text = f"{type(error).__name__}: {error}".removesuffix(": ")
            kind, text = ("got", str(error)) if type(error) is _Unequal else (kind, text)
        except Exception:
            text = type(error).__name__
    _report(index, kind, line, text)
    return kind == "done"


def _report(index: int, kind: str, line: int, text: str) -> None:
    text = text[:200].replace("\n", " ")
    os.write(3, f"{index} {kind} {line} {text}\n".encode(errors="replace"))


def _allow_tracing(allowed: bool) -> None:
    """Both run as one user, so the program could otherwise open the tests' memory and pipes."""
    if sys.platform == "linux":
        import ctypes

        if ctypes.CDLL(None).prctl(4, int(allowed), 0, 0, 0):  # PR_SET_DUMPABLE
            raise OSError("prctl failed")


def _serve_program(incoming: int, outgoing: int) -> NoReturn:
    for descriptor in (0, 3):
        os.dup2(empty := os.open(os.devnull, os.O_RDWR), descriptor)
        os.close(empty)
    _allow_tracing(True)
    link = Link(incoming, outgoing, lambda is_closed: os._exit(0 if is_closed else 1), False)
    link.encoding.lent[_ROOT] = _Program()
    link.serve()
    os._exit(1)


def main() -> NoReturn:
    """Step -1 is the program and the setup, and -2 says why the steps ended early."""
    _allow_tracing(False)
    sys.setrecursionlimit(sys.getrecursionlimit() + 20)  # for the frames that serve a request
    requests, answers = os.pipe(), os.pipe()
    if (child := os.fork()) == 0:
        os.close(requests[1])
        os.close(answers[0])
        _serve_program(requests[0], answers[1])
    os.close(requests[0])
    os.close(answers[1])
    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)  # or the program could raise it in a test

    def end(is_closed: bool) -> NoReturn:
        text = "a value could not pass between the program and the tests"
        if is_closed:
            code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            text = f"it exited with code {code} before the tests had finished"
        _report(-2, "raised", 0, text)
        os._exit(0)

    job = marshal.loads(sys.stdin.buffer.read())
    link = Link(answers[0], requests[1], end, True)
    link.words = job.get("words", set())
    tests = _Tests(link, job.get("modules", {}))
    if _step(-1, tests.start, job):
        for index, (action, *arguments) in enumerate(job["steps"]):
            _step(index, getattr(tests, action), *arguments)
    os.kill(child, _signal.SIGKILL)
    os._exit(0)
