"""Python objects as JSON, for the messages between the tests and the program.

Plain values are copied, and other objects are lent by number. A copied list, set or dictionary is
kept equal to its original for as long as both sides hold it. What the program sends is only ever
data: it names no code for the tests to run. This runs in the sandbox.
"""

from __future__ import annotations

import _operator
import builtins
import sys

from reinforge.rewards.verifiers.code.proxies import (
    METHODS,
    ProxyType,
    State,
    is_proxy,
    proxy,
    proxy_class,
)
from reinforge.rewards.verifiers.code.values import (
    IMMUTABLE,
    KNOWN_TYPES,
    MUTABLE,
    form_of,
    known_type,
    name_of,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

TESTS, PROGRAM = "tests", "solution"  # the two modules' names
_CONSTANTS = (NotImplemented, Ellipsis)
_INTERNALS = ("builtins.frame", "builtins.code", "builtins.traceback")  # these lead to globals
_RUNNERS = ("unittest", "_pytest", "builtins")  # the first two's exceptions can skip a test


class Encoding:
    """One side's record of the objects that have crossed."""

    def __init__(self, link: Any) -> None:
        self._link = link
        self._last = int(link.is_tests)  # one side's numbers are odd, and the other's even
        self.lent: dict[int, Any] = {}
        self._borrowed: dict[int, Any] = {}
        self._copies: dict[int, list[Any]] = {}  # [the value, its form, its parts when last sent]
        self._numbers: dict[int, int] = {}  # by `id`, of all three
        self._described: dict[int, int] = {}  # by `id`: the classes that have been described

    def encode(self, value: Any) -> Any:
        kind = type(value)
        if value is None or kind is str or kind is float or kind is bool:
            return value
        if kind is int and value.bit_length() < 64:
            return value
        if is_proxy(value) or kind is ProxyType:
            return ["known", value.__reference__.number]
        if (number := self._numbers.get(id(value))) is not None:
            return ["known", number, None if number in self._copies else _hash(value)]
        if (form := form_of(value)) in IMMUTABLE:
            return ["immutable", form, self._all(IMMUTABLE[form][0](value))]
        if form in MUTABLE:
            empty, parts = (function(value) for function in MUTABLE[form][:2])
            number = self._keep(self._copies, value, [value, form, parts])
            return ["mutable", number, form, self._all(empty), self._all(parts)]
        if form in _INTERNALS:
            return None
        if value is NotImplemented or value is Ellipsis:
            return ["constant", _CONSTANTS.index(value)]
        if isinstance(value, type) and name_of(value) in KNOWN_TYPES:
            return ["type", name_of(value)]
        if isinstance(value, type) and issubclass(value, BaseException):
            return self._exception_class(value)
        if self._link.is_tests and (address := _address(value)):
            return ["import", *address]
        if isinstance(value, type):
            return self._class(value)
        number = self._keep(self.lent, value, value)
        if isinstance(value, BaseException):
            public = [item for item in vars(value).items() if not item[0].startswith("_")]
            parts = self._all([kind, value.args, str(value), tuple(public)])
            return ["exception", number, line_of(value), *parts]
        if form == "builtins.coroutine":
            return ["coroutine", number]
        return ["object", number, self._class(kind), _hash(value)]

    def decode(self, data: Any) -> Any:
        return getattr(self, f"_read_{data[0]}")(*data[1:]) if type(data) is list else data

    def changes(self) -> list[Any]:
        """The copies that this side has changed, and those that it no longer holds."""
        changed, dropped = [], []
        for number in list(self._copies):
            entry = self._copies[number]
            parts, before = MUTABLE[entry[1]][1](entry[0]), entry[2]
            if entry[1] == "numpy.ndarray":
                is_same = parts == before
            else:
                is_same = len(parts) == len(before) and all(map(_operator.is_, parts, before))
            if not is_same:
                entry[2] = parts
                changed.append([number, self._all(parts)])
        parts = before = None
        for number in list(self._copies):
            entry = self._copies[number]
            if sys.getrefcount(entry[0]) == 2:  # the entry, and the argument
                dropped.append(number)
                self._drop(number)
        return [changed, dropped]

    def apply(self, changed: list[Any], dropped: list[int]) -> None:
        for number, parts in changed:
            self._fill(number, parts)
        for number in dropped:
            self._drop(number)

    def _all(self, values: list[Any]) -> list[Any]:
        return list(map(self.encode, values))

    def _keep(self, table: dict[int, Any], value: Any, entry: Any, number: int = 0) -> int:
        if not number:
            number = self._last = self._last + 2
        table[number], self._numbers[id(value)] = entry, number
        return number

    def _borrow(self, number: int, value: Any) -> Any:
        self._keep(self._borrowed, value, value, number)
        return value

    def _drop(self, number: int) -> None:
        del self._numbers[id(self._copies.pop(number)[0])]

    def _fill(self, number: int, parts: list[Any]) -> None:
        entry = self._copies[number]
        _, parts_of, fill = MUTABLE[entry[1]]
        fill(entry[0], list(map(self.decode, parts)))
        entry[2] = parts_of(entry[0])

    def _class(self, kind: type) -> list[Any]:
        if id(kind) in self._described:
            return ["known", self._described[id(kind)]]
        self._last = number = self._described[id(kind)] = self._last + 2
        self.lent[number] = kind
        lineage = kind.__mro__
        bases = [self._class(b) for b in kind.__bases__ if name_of(b) not in KNOWN_TYPES]
        methods = [name for base in lineage for name, m in vars(base).items() if m is not None]
        like = next(name for name in map(name_of, lineage) if name in KNOWN_TYPES)
        return ["class", number, kind.__name__, bases, list(METHODS.intersection(methods)), like]

    def _exception_class(self, kind: type) -> list[Any]:
        if getattr(builtins, kind.__name__, None) is kind:
            return ["built_in_exception", kind.__name__]
        bases = self._all([base for base in kind.__bases__ if issubclass(base, BaseException)])
        number = self._keep(self.lent, kind, kind)
        return ["exception_class", number, kind.__module__, kind.__name__, bases]

    def _read_known(self, number: int, hashed: int | None = None) -> Any:
        if number in self._copies:
            return self._copies[number][0]
        value = self.lent[number] if number in self.lent else self._borrowed[number]
        if is_proxy(value):
            value.__state__.hash = hashed
        return value

    def _read_immutable(self, form: str, parts: list[Any]) -> Any:
        return IMMUTABLE[form][1](known_type(form), list(map(self.decode, parts)))

    def _read_mutable(self, number: int, form: str, empty: list[Any], parts: list[Any]) -> Any:
        if form not in MUTABLE or len(empty) > 2:
            raise ValueError(form)
        value = known_type(form)(*map(self.decode, empty))
        self._keep(self._copies, value, [value, form, []], number)
        self._fill(number, parts)
        return value

    def _read_constant(self, index: int) -> Any:
        return _CONSTANTS[index]

    def _read_type(self, name: str) -> Any:
        return known_type(name)

    def _read_import(self, module: str, name: str) -> Any:
        if self._link.is_tests:
            raise ValueError(module)
        __import__(module)
        return _operator.attrgetter(name)(sys.modules[module]) if name else sys.modules[module]

    def _read_class(self, number: int, name: str, bases: Any, methods: Any, like: str) -> Any:
        bases = list(map(self.decode, bases))
        if not all(type(base) is ProxyType for base in bases):
            raise ValueError(name)
        state = State(self._link, number)
        return self._borrow(number, proxy_class(state, name, bases, methods, known_type(like)))

    def _read_object(self, number: int, kind: Any, hashed: int | None) -> Any:
        if type(kind := self.decode(kind)) is not ProxyType:
            raise ValueError(number)
        state = State(self._link, number)
        state.hash = hashed
        return self._borrow(number, proxy(kind, state))

    def _read_coroutine(self, number: int) -> Any:
        async def awaited() -> Any:
            return self._link.ask("await", number)

        return self._borrow(number, awaited())

    def _read_built_in_exception(self, name: str) -> Any:
        return _exception_type(getattr(builtins, name))

    def _read_exception_class(self, number: int, module: str, name: str, bases: Any) -> Any:
        bases = tuple(_exception_type(self.decode(base)) for base in bases)
        kind = None if module in (TESTS, PROGRAM) else getattr(sys.modules.get(module), name, None)
        if kind and _exception_type(kind).__module__.partition(".")[0] not in _RUNNERS:
            return self._borrow(number, kind)
        return self._borrow(number, type(name, bases, {"__str__": _message}))

    def _read_exception(self, number: int, line: int, *parts: Any) -> Any:
        kind, arguments, message, attributes = map(self.decode, parts)
        error = _exception_type(kind).__new__(kind, *arguments)
        if kind.__module__ == "builtins":
            error.__init__(*arguments)
        error.args = arguments
        vars(error).update(item for item in attributes if not item[0].startswith("_"))
        vars(error).update(_message=str(message), _line=int(line))
        return self._borrow(number, error)


def line_of(error: BaseException) -> int:
    """The line of the program that raised it, or 0."""
    line, frames = vars(error).get("_line", 0), error.__traceback__
    while frames is not None:
        if frames.tb_frame.f_code.co_filename == f"{PROGRAM}.py":
            line = frames.tb_lineno
        frames = frames.tb_next
    return line


def _message(error: BaseException) -> str:
    return vars(error).get("_message") or BaseException.__str__(error)


def _exception_type(kind: Any) -> Any:
    if not (isinstance(kind, type) and issubclass(kind, BaseException)):
        raise ValueError(kind)
    return kind


def _hash(value: Any) -> int | None:
    try:
        return hash(value)
    except Exception:
        return None


def _address(value: Any) -> tuple[str, str] | None:
    """Where the program finds its own copy of a library's module, class or function."""
    if isinstance(value, type(sys)):
        return value.__name__, ""
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    if not (isinstance(module, str) and isinstance(name, str)) or module in (TESTS, PROGRAM):
        return None
    return (module, name) if getattr(sys.modules.get(module), name, None) is value else None
