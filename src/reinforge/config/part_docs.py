"""Parts' formulas and settings, read from their source so that torch stays unloaded."""

import ast
import functools
from dataclasses import dataclass
from pathlib import Path

from reinforge.config.lookup import file_of, label_of

_PACKAGE = Path(__file__).parents[1]
_HOMES = {
    "objective": "objectives",
    "strategy": "strategies",
    "offline": "strategies",
    "shaping": "rewards",
    "optim": "learner",
    "constraint": "control",
    "preferences": "control/preferences",
    "replay": "control/replay",
}


@dataclass(frozen=True)
class Description:
    formula: str
    defaults: dict[str, str]  # as written


def describe_part(key: str, name: str) -> Description | None:
    """`key` is the part's setting, such as "objective.ratio". A user's file is read, not run."""
    if file := file_of(name):
        return _functions(file).get(label_of(name))
    home = _PACKAGE / _HOMES.get(key.partition(".")[0], "rewards")
    for module in sorted(home.rglob("*.py")):
        if f"def {name}(" in module.read_text(encoding="utf-8") and name in _functions(module):
            return _functions(module)[name]
    return None


@functools.cache
def _functions(file: Path) -> dict[str, Description]:
    try:
        body = ast.parse(file.read_bytes()).body
    except (OSError, SyntaxError):
        return {}
    return {
        node.name: Description(
            ast.get_docstring(node) or "",
            {
                argument.arg: ast.unparse(default)
                for argument, default in zip(
                    node.args.kwonlyargs, node.args.kw_defaults, strict=True
                )
                if default is not None
            },
        )
        for node in body
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    }
