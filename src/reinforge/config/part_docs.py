"""Parts' formulas and settings, read from their source so that torch stays unloaded."""

import functools
from dataclasses import dataclass
from pathlib import Path

import griffe

from reinforge.config.lookup import file_of, label_of
from reinforge.config.slots import slot_of


@dataclass(frozen=True)
class Description:
    formula: str
    defaults: dict[str, str]  # as written


def describe_part(key: str, name: str) -> Description | None:
    """`key` is the part's setting, such as "objective.ratio". A user's file is read, not run."""
    slot = slot_of(key)
    home = Path(__file__).parents[1].joinpath(*(slot.package if slot else "rewards").split("."))
    files = [file] if (file := file_of(name)) else [home.with_suffix(".py"), *home.rglob("*.py")]
    for file in files:
        if function := _functions(file).get(label_of(name)):
            kind = griffe.ParameterKind.keyword_only
            settings = (p for p in function.parameters if p.kind is kind and p.default is not None)
            formula = function.docstring.value if function.docstring else ""
            return Description(formula, {p.name: str(p.default) for p in settings})
    return None


@functools.cache
def _functions(file: Path) -> dict[str, griffe.Function]:
    try:
        members = griffe.visit(file.stem, file, file.read_text("utf-8-sig")).members
    except (OSError, SyntaxError, UnicodeError):
        return {}
    return {name: found for name, found in members.items() if isinstance(found, griffe.Function)}
