"""A reward function's parameters, sorted into inputs and settings."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from reinforge.config.lookup import label_of
from reinforge.config.parts import Part, load_part
from reinforge.config.settings import PartSpec
from reinforge.core.column_names import find_column
from reinforge.core.errors import UserError, suggest, where
from reinforge.core.records import Task


@dataclass(frozen=True)
class Signature:
    part: Part
    optional: frozenset[str]  # inputs that have a default
    takes_all: bool  # it has **kwargs

    def columns(self, task: Task, given: Collection[str]) -> dict[str, Any]:
        """The row's cells, and again under the names by which the function asks for them."""
        found = {n: find_column(n, task.columns) for n in self.part.inputs if n not in given}
        return {**task.columns, **{n: task.columns[name] for n, name in found.items() if name}}

    def select(self, offered: Mapping[str, Any], on_request: Mapping[str, Any]) -> dict[str, Any]:
        """What the function names of both, and with `**kwargs`, all of `offered`."""
        both = {**offered, **on_request}
        named = {name: both[name] for name in self.part.inputs if name in both}
        return {**offered, **named} if self.takes_all else named

    def check(self, task: Task, given: Collection[str], answer: str) -> None:
        """Refuse a task that lacks a column, or lacks the answer that `answer` asks for."""
        part = self.part
        for name in part.inputs:
            if name in self.optional:
                continue
            if name == answer and task.answer is None:
                raise UserError(
                    f"{part} needs an answer, but {where(task)} has none. Add it, or name its "
                    f"column with --set data.answer_column=NAME (the row has "
                    f"{', '.join(task.columns) or 'no columns'})."
                )
            if name not in given and not find_column(name, task.columns):
                raise UserError(
                    f"{part} asks for {name!r}, but {where(task)} has no such column. "
                    f"{suggest(name, {*given, *task.columns})} Rename the argument or give it a "
                    f"default; a setting goes after a `*`, with --set {part.key}.{name}=VALUE."
                )


def parameters_of(key: str, function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):
        raise UserError(f"{key}: {function!r} has no signature. Wrap it in a function.") from None
    if any(p.kind is p.POSITIONAL_ONLY for p in parameters.values()):
        raise UserError(f"{key}: a reward gets its inputs by name. Remove the `/` from it.")
    return parameters


def read_signature(
    key: str,
    spec: PartSpec,
    function: Callable[..., Any],
    given: Collection[str],
    reserved: Collection[str],
) -> Signature:
    """`given` are the inputs that are no columns, and `reserved` the keys that are no settings."""
    parameters = parameters_of(key, function).values()
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    options = spec.options.keys() - set(reserved)
    settings = [p for p in named if _is_setting(p, options, given)]
    inputs = [p for p in named if p not in settings]
    stub = _with_only(function, settings, label_of(spec.name))
    part = load_part(key, PartSpec(name=stub, **spec.options), {}, None, reserved)
    return Signature(
        replace(part, name=spec.name, function=function, inputs=tuple(p.name for p in inputs)),
        optional=frozenset(p.name for p in inputs if p.default is not p.empty),
        takes_all=any(p.kind is p.VAR_KEYWORD for p in parameters),
    )


def _is_setting(p: inspect.Parameter, options: Collection[str], given: Collection[str]) -> bool:
    has_default = p.default is not p.empty
    if p.kind is p.KEYWORD_ONLY:
        return p.name in options or (has_default and p.name not in given)
    # Functions written for other libraries have their options among the plain parameters.
    return p.name in options and has_default and p.name not in given


def _with_only(
    function: Callable[..., Any], settings: list[inspect.Parameter], name: str
) -> Callable[..., Any]:
    """The function as `load_part` should see it: it takes each keyword-only name for a setting."""
    stub: Any = functools.wraps(function, updated=())(lambda: None)
    stub.__name__ = name
    stub.__signature__ = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in settings])
    return stub
