"""`instructions`: whether a reply follows instructions that a program can check."""

import functools
import inspect
import typing
from collections.abc import Callable, Mapping
from typing import Any, Literal

from reinforge.core.cells import structured
from reinforge.core.errors import suggest
from reinforge.core.scores import Score
from reinforge.rewards.verifiers import NO_ANSWER, Verifier
from reinforge.rewards.verifiers.cells import BadRow, cell, reads_row
from reinforge.rewards.verifiers.instructions.kinds import KINDS


@reads_row
def instructions(
    completion: str, *, credit: Literal["all", "fraction"] = "all", loose: bool = False, **row: Any
) -> Score:
    """1 if the reply follows all of the row's instructions, or the share that it follows."""
    checks = _checks(row)
    if not completion.strip():
        return NO_ANSWER
    readings = _loose_readings(completion) if loose else [completion]
    missed = [kind for kind, check in checks if not any(map(check, readings))]
    share = 1 - len(missed) / len(checks)
    detail = f"not followed: {', '.join(missed)}" if missed else ""
    return Score(share if credit == "fraction" else float(not missed), detail=detail)


def _loose_readings(reply: str) -> list[str]:
    """IFEval's loose criterion: also without the first line, the last line, or any asterisks."""
    lines = reply.split("\n")
    cuts = [reply, *("\n".join(kept).strip() for kept in (lines[1:], lines[:-1], lines[1:-1]))]
    return [text for cut in cuts for text in (cut, cut.replace("*", "")) if text.strip()]


def _checks(row: Mapping[str, Any]) -> list[tuple[str, Callable[[str], bool]]]:
    kinds = structured(cell(row, "instruction_id_list"))
    if not isinstance(kinds, list) or not kinds:
        raise BadRow('the row needs an `instruction_id_list`, such as ["punctuation:no_comma"]')
    tables = structured(cell(row, "kwargs")) or [{}] * len(kinds)
    if not isinstance(tables, list) or len(tables) != len(kinds):
        raise BadRow(f"`kwargs` must be a list of {len(kinds)} tables, one for each instruction")
    return [(kind, _check(str(kind), table)) for kind, table in zip(kinds, tables, strict=True)]


def _check(kind: str, table: Any) -> Callable[[str], bool]:
    if kind not in KINDS:
        raise BadRow(f"there is no instruction {kind!r:.60}. {suggest(kind, KINDS)}")
    given = structured(table) or {}
    if not isinstance(given, Mapping):
        raise BadRow(f"the `kwargs` of {kind} must be a table, not {table!r:.60}")
    # Parquet gives every row every argument, as None where it does not apply.
    _, *parameters = inspect.signature(KINDS[kind]).parameters.values()
    arguments = {p.name: _argument(kind, p, given.get(p.name)) for p in parameters}
    return functools.partial(KINDS[kind], **arguments)


def _argument(kind: str, parameter: inspect.Parameter, value: Any) -> Any:
    wanted = parameter.annotation
    if wanted is int:
        needs, fits = "a whole number", str(value).removesuffix(".0").isdecimal()
        value = int(float(value)) if fits else value
    elif wanted is str:
        needs, fits = "a text", _is_text(value)
    elif wanted == list[str]:
        value = structured(value)
        needs = "a list of texts"
        fits = isinstance(value, list) and bool(value) and all(map(_is_text, value))
    else:
        needs = " or ".join(map(repr, typing.get_args(wanted)))
        fits = value in typing.get_args(wanted)
    if not fits:
        raise BadRow(f"{kind} needs `{parameter.name}` in `kwargs`: {needs}, not {value!r:.60}")
    return value


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip())


Verifier(instructions, preload="langdetect", reads=("instruction_id_list", "kwargs")).declare()
