"""The types whose values are copied between the tests and the program, and how.

A value is taken apart on one side and built again by the other side's own class, so a copy has
none of the program's methods. This runs in the sandbox, and imports a library only for its values.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def _attributes(*names: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return lambda value: [getattr(value, n) for n in names], lambda kind, parts: kind(*parts)


def _pairs(table: Any) -> list[Any]:
    return [part for pair in table.items() for part in pair]


def _fill_table(table: Any, parts: list[Any]) -> None:
    table.clear()
    for key, value in zip(parts[::2], parts[1::2], strict=True):
        table[key] = value


def _fill_sequence(items: Any, parts: list[Any]) -> None:
    items.clear()
    (items.update if isinstance(items, set) else items.extend)(parts)


def _fill_array(array: Any, parts: list[Any]) -> None:
    array[...] = sys.modules["numpy"].frombuffer(parts[0], array.dtype).reshape(array.shape)


_ITEMS = list, lambda kind, parts: kind(parts)
_TEXT = lambda value: [str(value)], lambda kind, parts: kind(*parts)
_ISO = lambda value: [value.isoformat()], lambda kind, parts: kind.fromisoformat(*parts)
# A type's name: (its value's parts, the value from its type and parts).
IMMUTABLE: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "builtins.int": (lambda value: [hex(value), 16], lambda kind, parts: kind(*parts)),
    "builtins.bytes": (lambda value: [value.hex()], lambda kind, parts: kind.fromhex(*parts)),
    "builtins.complex": _attributes("real", "imag"),
    "fractions.Fraction": _attributes("numerator", "denominator"),
    "datetime.timedelta": _attributes("days", "seconds", "microseconds"),
    "re.Pattern": (lambda v: [v.pattern, v.flags], lambda _, p: sys.modules["re"].compile(*p)),
    "numpy.generic": (
        lambda value: [value.tobytes(), value.dtype.str],
        lambda _, parts: sys.modules["numpy"].frombuffer(*parts)[0],
    ),
    **dict.fromkeys(("builtins.tuple", "builtins.frozenset"), _ITEMS),
    **dict.fromkeys(("builtins.range", "builtins.slice"), _attributes("start", "stop", "step")),
    **dict.fromkeys(("datetime.date", "datetime.time", "datetime.datetime"), _ISO),
    **dict.fromkeys(("decimal.Decimal", "pathlib.PosixPath", "uuid.UUID"), _TEXT),
}
_SEQUENCE: tuple[Callable[..., Any], ...] = lambda _: [], list, _fill_sequence
_TABLE: tuple[Callable[..., Any], ...] = lambda _: [], _pairs, _fill_table
# A type's name: (the arguments that make an empty one, its parts, what puts parts in it).
MUTABLE: dict[str, tuple[Callable[..., Any], ...]] = {
    **dict.fromkeys(("builtins.list", "builtins.set", "builtins.bytearray"), _SEQUENCE),
    **dict.fromkeys(("builtins.dict", "collections.Counter", "collections.OrderedDict"), _TABLE),
    "collections.defaultdict": (lambda value: [value.default_factory], *_TABLE[1:]),
    "collections.deque": (lambda value: [(), value.maxlen], *_SEQUENCE[1:]),
    "numpy.ndarray": (lambda v: [v.shape, v.dtype.str], lambda v: [v.tobytes()], _fill_array),
}
_BASES: tuple[Any, ...] = (int, float, complex, bytes, tuple, frozenset, list, set, dict)
_SCALARS = [f"builtins.{kind.__name__}" for kind in (bool, float, str, object, type(None))]
KNOWN_TYPES = {*IMMUTABLE, *MUTABLE, *_SCALARS, "builtins.generator"}
_UNLISTED = {"builtins.generator": type(_ for _ in ()), "builtins.NoneType": type(None)}


def name_of(kind: Any) -> str:
    return f"{str(kind.__module__).partition('.')[0]}.{kind.__qualname__}"


def form_of(value: Any) -> str:
    """Its key in `IMMUTABLE` or `MUTABLE`, if it has one."""
    name = name_of(type(value))
    if name.startswith("numpy.") and isinstance(getattr(value, "nbytes", None), int):
        if value.dtype.kind not in "biufcSUmM" or not value.itemsize:
            return ""
        return "numpy.generic" if isinstance(value, sys.modules["numpy"].generic) else name
    return name


def known_type(name: str) -> Any:
    if name not in KNOWN_TYPES:
        raise ValueError(name)
    module, _, kind = name.partition(".")
    return _UNLISTED.get(name) or getattr(__import__(module), kind)


def plain(value: Any) -> list[Any]:
    """The copied value that an object stands for, if there is one: a named tuple's is a tuple."""
    if isinstance(value, str):
        return [str.__str__(value)]
    if isinstance(value, type({}.keys()) | type({}.items())):
        return [set(value)]
    for kind in _BASES:
        if isinstance(value, kind):
            return [kind(value)]
    if library := sys.modules.get("collections.abc"):
        abstract = {library.Mapping: dict, library.Set: set, library.MutableSequence: list}
        for interface, concrete in abstract.items():
            if isinstance(value, interface):
                return [concrete(value)]
    if type(value).__module__.startswith(("sympy.", "mpmath.", "numpy")):
        for number in (int, float, str):
            try:
                if (number(value) == value) is True:
                    return [number(value)]
            except (TypeError, ValueError, OverflowError):
                continue
    return []
