"""Tests that are written in Python: what each runs, and which of their names are the program's."""

import ast
import builtins
import re
import sys
import warnings
from collections.abc import Iterable
from dataclasses import dataclass

from reinforge.rewards.verifiers.cells import BadRow

_BUILT_IN = {*vars(builtins), "_reinforge"}
_MODULES = {name: name for name in (*sys.stdlib_module_names, "numpy", "pandas", "pytest")}
_MODULES |= {"np": "numpy", "pd": "pandas"}


@dataclass(frozen=True)
class Check:
    shown: str
    source: str  # statements, which pass by running to their end


@dataclass(frozen=True)
class Names:
    """How the tests use names. Nothing here depends on the program."""

    words: set[str]
    modules: dict[str, tuple[str, list[str]]]  # used with no import: the module and its attributes
    shadowed: set[str]  # built-ins that the task asks the program to define
    imports: str  # of the standard library, which the program may rely on too


def parsed(source: str) -> ast.Module:
    """Raises SyntaxError for all that Python would refuse. Nothing is run."""
    try:
        with warnings.catch_warnings(action="ignore"):
            compile(source, "solution.py", "exec", dont_inherit=True)
            return ast.parse(source)
    except (ValueError, RecursionError, MemoryError) as error:
        raise SyntaxError(str(error) or "it is nested too deeply") from None


def read_setup(source: str) -> str:
    return _script(_parsed_test(source).body)


def read_checks(test: str, entry_point: str) -> list[Check]:
    body = _parsed_test(test.strip()).body
    if len(body) == 1 and isinstance(body[0], ast.Expr) and isinstance(body[0].value, ast.Compare):
        body = [ast.Assert(body[0].value)]
    if body and all(isinstance(statement, ast.Assert) for statement in body):
        return [_assertion(statement) for statement in body if isinstance(statement, ast.Assert)]
    if cases := _test_cases(body):
        body = [s for s in body if not _is_guard(s) and not _starts_runner(s)]
    used = {node.id for s in body for node in ast.walk(s) if isinstance(node, ast.Name)}
    for unused in [s for s in body if getattr(s, "name", None) not in (None, *used, *cases)]:
        body += _parsed_test("\n".join(_calls(unused, entry_point))).body
    # A script that only defines things, or that guards itself by __name__, would pass anything.
    runs = cases or any(map(_runs, body))
    if any(map(_is_guard, body)) or not runs or not re.search(r"assert|raise|\.fail\(", test):
        raise BadRow(
            f"the test {test.strip()!r:.60} would assert nothing. Write it as top-level asserts, "
            "`test_...` functions, `unittest` classes or a `check` function, with no `__main__` "
            "guard around them"
        )
    shown = next((s for s in body if getattr(s, "name", None) in cases), body[-1])
    runner = f"\n_reinforge.unittest({', '.join(cases)})" if cases else ""
    return [Check(ast.unparse(shown), _script(body) + runner)]


def helpers(stub: str, entry_point: str, tests: str) -> str:
    """The imports and finished functions of a prompt, if the tests use any: these are theirs."""
    kept: list[ast.stmt] = []
    for statement in parsed(stub).body:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            kept += [] if "__future__" in ast.unparse(statement) else [statement]
        elif isinstance(statement, ast.FunctionDef) and statement.name != entry_point:
            is_finished = any(isinstance(n, ast.Return | ast.Yield) for n in ast.walk(statement))
            kept += [statement] if is_finished else []
    module = ast.Module(kept, [])
    is_used = bound_names(ast.walk(module)) & set(re.findall(r"\w+", tests))
    return f"{ast.unparse(module)}\n" if is_used else ""


def read_names(source: str, entry_point: str, solution: str) -> Names:
    with warnings.catch_warnings(action="ignore"):
        tree = ast.parse(source)
    nodes = list(ast.walk(tree))
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    free = used - bound_names(nodes) - _BUILT_IN
    modules: dict[str, tuple[str, list[str]]] = {}
    for node in nodes:
        match node:
            case ast.Attribute(ast.Name(name), attribute) if name in free and name in _MODULES:
                modules.setdefault(name, (_MODULES[name], []))[1].append(attribute)
    asked = {entry_point, *re.findall(r"^(?:def|class) +(\w+)", solution, re.M)} & used
    if not asked and free <= modules.keys() and "solution" not in source:
        asked = set(filter(None, map(_call_on_literals, nodes)))  # as in `assert sum(1, 2) == 3`
    words = used | {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    if "assertNotIn" in words or any(map(_denies_membership, nodes)):
        words.add("not in")
    imports = "\n".join(ast.unparse(s) for s in tree.body if _imports_library(s))
    return Names(words, modules, asked & _BUILT_IN, imports)


def bound_names(nodes: Iterable[ast.AST]) -> set[str]:
    names = set()
    for node in nodes:
        match node:
            case ast.Name(name, ast.Store()) | ast.arg(name) | ast.ExceptHandler(_, str(name)):
                names.add(name)
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                names.add(name)
            case ast.alias(name, alias):
                names.add(alias or name.partition(".")[0])
    return names


def _parsed_test(source: str) -> ast.Module:
    try:
        return parsed(source)
    except SyntaxError as error:
        raise BadRow(f"the test {source!r:.60} is not Python: {error.msg}") from None


def _assertion(statement: ast.Assert) -> Check:
    shown = ast.unparse(statement)
    match statement.test:
        case ast.Compare(actual, [ast.Eq()], [expected]):
            if not any(isinstance(node, ast.Name) for node in ast.walk(actual)):
                actual, expected = expected, actual
            call = ast.Call(ast.Name("_reinforge.equal"), [actual, expected], [])
            return Check(shown, ast.unparse(call))
    return Check(shown, shown)


def _script(body: list[ast.stmt]) -> str:
    """A class that only holds data, such as a list's node, is given to the program too."""
    lines = []
    for statement in body:
        lines.append(ast.unparse(statement))
        if isinstance(statement, ast.ClassDef) and _holds_data(statement):
            lines.append(f"_reinforge.program('define', {statement.name!r}, {statement.name})")
    return "\n".join(lines)


def _holds_data(kind: ast.ClassDef) -> bool:
    methods, bases = _methods(kind), " ".join(map(ast.unparse, kind.bases))
    decorators = "".join(map(ast.unparse, kind.decorator_list))
    is_record = not bases and ("__init__" in methods or "dataclass" in decorators)
    is_data = is_record or bool(re.search(r"(Error|Exception|Enum|NamedTuple)$", bases))
    return is_data and all(method.startswith("__") for method in methods)


def _methods(kind: ast.ClassDef) -> list[str]:
    return [s.name for s in kind.body if isinstance(s, ast.FunctionDef | ast.AsyncFunctionDef)]


def _test_cases(body: list[ast.stmt]) -> list[str]:
    """The `unittest` classes, if any class has a test."""
    classes = [statement for statement in body if isinstance(statement, ast.ClassDef)]
    cases: list[str] = []
    for kind in classes:
        if any(base.endswith("TestCase") or base in cases for base in map(ast.unparse, kind.bases)):
            cases.append(kind.name)
    return cases if any(m.startswith("test") for kind in classes for m in _methods(kind)) else []


def _calls(definition: ast.stmt, entry_point: str) -> list[str]:
    """What runs a test that the script only defines."""
    match definition:
        case ast.FunctionDef("check"):
            if not entry_point:
                raise BadRow("the tests define `check`, but the row has no `entry_point`")
            return [f"check({entry_point})"]
        case ast.FunctionDef(name, arguments) if name.startswith("test"):
            if len(arguments.args) > len(arguments.defaults):
                raise BadRow(
                    f"the test `{name}` takes arguments, and pytest's fixtures and parameters are "
                    "not run. Write its cases as a loop"
                )
            return [f"{name}()"]
        case ast.AsyncFunctionDef(name) if name.startswith("test"):
            return [f"__import__('asyncio').run({name}())"]
        case ast.ClassDef(name) if name.startswith("Test"):
            methods = _methods(definition)
            if any(method.startswith("setup") for method in methods):
                raise BadRow(f"pytest's setup of `{name}` is not run. Use `unittest.TestCase`")
            return [f"{name}().{method}()" for method in methods if method.startswith("test")]
    return []


def _runs(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Expr):
        return not isinstance(statement.value, ast.Constant)
    return isinstance(statement, ast.Assert | ast.For | ast.With | ast.Try)


def _is_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "__name__" in ast.unparse(statement.test)


def _starts_runner(statement: ast.stmt) -> bool:
    is_simple = isinstance(statement, ast.Expr)
    return is_simple and bool(re.match(r"(unittest\.)?main\(", ast.unparse(statement)))


def _call_on_literals(node: ast.AST) -> str | None:
    match node:
        case ast.Call(ast.Name(name)):
            return name if sum(isinstance(n, ast.Name) for n in ast.walk(node)) == 1 else None
    return None


def _denies_membership(node: ast.AST) -> bool:
    match node:
        case (
            ast.NotIn()
            | ast.UnaryOp(ast.Not(), ast.Compare(ops=[ast.In()]))
            | ast.Call(ast.Attribute(attr="assertFalse"), [ast.Compare(ops=[ast.In()]), *_])
        ):
            return True
    return False


def _imports_library(statement: ast.stmt) -> bool:
    match statement:
        case ast.Import([ast.alias(module), *_]) | ast.ImportFrom(str(module)):
            package = module.partition(".")[0]
            return package in _MODULES and package not in ("unittest", "pytest", "__future__")
    return False
