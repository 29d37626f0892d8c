"""Proxies for the objects of the other process, and what the tests will not ask of one.

An object of the program's is never shown the value that a test compares it with, so it cannot
claim to equal it, to be near it or to hold it. This runs in the sandbox.
"""

from __future__ import annotations

import _operator
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def _special(names: str) -> list[str]:
    return [f"__{name}__" for name in names.split()]


_BINARY = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift"
_COMPARISONS = _special("eq ne lt le gt ge")
_ARITHMETIC = [f"__{side}{name}__" for name in _BINARY.split() for side in ("", "r", "i")]
_MEASURES = _special("abs bool int float complex index round floor ceil trunc neg pos invert")
_OTHERS = _special("call len iter next reversed getitem setitem delitem enter str repr format")
METHODS = {*_COMPARISONS, *_ARITHMETIC, *_MEASURES, *_OTHERS, *_special("contains exit")}
LABELS = _special("name qualname doc")
# Libraries act on others, such as `__array_interface__`, which gives an address in memory.
_READABLE = {*LABELS, *_special("dict wrapped")}
_PREDICATES = ("startswith", "endswith", "issubset", "issuperset", "isdisjoint")  # these compare


class State:
    def __init__(self, link: Any, number: int) -> None:
        self.link, self.number = link, number
        self.hash: int | None = None
        self.plain: list[Any] | None = None
        self.has_seen_operand = False  # it came of arithmetic with a number of the tests'


def _ask(target: Any, method: str, /, *arguments: Any, **named: Any) -> Any:
    state = target.__reference__
    return state.link.ask(method, state.number, *arguments, **named)


def _attribute(target: Any, name: str) -> Any:
    if name.startswith("__") and name not in _READABLE:
        raise AttributeError(name)
    if name in _PREDICATES and is_proxy(target) and target.__state__.link.is_tests:
        if (value := plain_value(target)) is not target:
            return getattr(value, name)
        kind = type(target).__name__
        if not (kind[:1].isupper() and kind in target.__state__.link.words):  # as they do a `Trie`
            raise AttributeError(f"`{name}` needs text, a set, or a class that the tests name")
    return _ask(target, "getattr", name)


class ProxyType(type):
    """The type of a class that stands for one of the other process's."""

    __getattr__ = _attribute

    def __new__(cls, name: str, bases: tuple[type, ...], body: dict[str, Any]) -> Any:
        """A test's subclass of the program's class is made beside that, and calls back."""
        if "__reference__" in body:
            return super().__new__(cls, name, bases, body)
        if not all(type(base) is ProxyType for base in bases):
            raise TypeError(f"{name} cannot inherit from both the program's and the tests' classes")
        cell = body.pop("__classcell__", None)
        members = tuple((key, type(value).__name__, value) for key, value in body.items())
        made = _ask(bases[0], "subclass", name, bases, members)
        if cell is not None:
            cell.cell_contents = made
        return made

    def __call__(cls, /, *arguments: Any, **named: Any) -> Any:
        return _ask(cls, "__call__", *arguments, **named)

    def __setattr__(cls, name: str, value: Any) -> None:
        _ask(cls, "setattr", name, value)

    def __iter__(cls) -> Any:  # an enumeration's members
        return _ask(cls, "__iter__")

    def __getitem__(cls, key: Any) -> Any:
        return _ask(cls, "__getitem__", key)

    def __len__(cls) -> int:
        return _ask(cls, "__len__")

    def __bool__(cls) -> bool:
        return True


class Proxy:
    __slots__ = ("__state__",)
    __getattr__ = _attribute

    def __setattr__(self, name: str, value: Any) -> None:
        _ask(self, "setattr", name, value)

    def __delattr__(self, name: str) -> None:
        _ask(self, "delattr", name)

    def __copy__(self) -> Any:
        return _ask(self, "copy")

    def __deepcopy__(self, memo: Any) -> Any:
        return _ask(self, "deepcopy")


class _StateDescriptor:
    """A class and each of its instances stand for different objects."""

    def __init__(self, state: State) -> None:
        self.state = state

    def __get__(self, instance: Any, owner: type) -> State:
        return self.state if instance is None else instance.__state__


def proxy_class(state: State, name: str, bases: list[type], methods: list[str], like: type) -> type:
    """`like` is a built-in base, which `isinstance` is to find too."""
    body: dict[str, Any] = {method: _method(method) for method in METHODS.intersection(methods)}
    body |= {"__slots__": (), "__reference__": _StateDescriptor(state), "__hash__": _hash}
    body["__doc__"] = property(lambda self: _attribute(self, "__doc__"))
    body["__class__"] = property(lambda self: type(self) if like is object else like)
    return ProxyType(name, tuple(bases) or (Proxy,), body)


def subclass(base: type, name: str, bases: tuple[type, ...], members: Any) -> type:
    def bound(function: Any) -> Any:
        return lambda *arguments, **named: function(*arguments, **named)

    binders: dict[str, Callable[[Any], Any]] = {
        "function": bound,
        "staticmethod": staticmethod,
        "property": lambda value: property(value.fget, value.fset),
    }
    body = {key: binders.get(kind, lambda x: x)(value) for key, kind, value in members}
    metaclass: Any = type(base)
    return metaclass(name, bases, body)


class _Super:
    def __init__(self, kind: type, instance: Any) -> None:
        self.pair = kind, instance

    def __getattribute__(self, name: str) -> Any:
        kind, instance = object.__getattribute__(self, "pair")
        return _ask(kind, "super", instance, name)


def any_super(*arguments: Any) -> Any:
    """The tests' `super`, which also finds what a class of the program's defines."""
    if not arguments:
        caller = sys._getframe(1)
        arguments = caller.f_locals["__class__"], caller.f_locals[caller.f_code.co_varnames[0]]
    return _Super(*arguments) if type(arguments[0]) is ProxyType else super(*arguments)


def proxy(kind: type, state: State) -> Any:
    made: Any = object.__new__(kind)
    object.__setattr__(made, "__state__", state)
    return made


def is_proxy(value: Any) -> bool:
    return type(type(value)) is ProxyType


def plain_value(value: Any) -> Any:
    """The copied value that a proxy stands for. Anything else, as it is."""
    if not is_proxy(value) or value.__state__.has_seen_operand:
        return value
    if (found := value.__state__.plain) is None:
        found = [item for item in _ask(value, "plain") if not is_proxy(item)]
        if not found or not isinstance(found[0], list | set | dict):
            value.__state__.plain = found  # or `low < value < high` could get two answers
    return found[0] if found else value


def _hash(self: Any) -> int:
    if self.__state__.hash is None:
        raise TypeError(f"unhashable type: {type(self).__name__!r}")
    return self.__state__.hash


def _method(name: str) -> Callable[..., Any]:
    guarded = _GUARDED.get(name, _ask)

    def method(self: Any, /, *arguments: Any, **named: Any) -> Any:
        link = self.__state__.link
        if link.is_decoding and name == "__eq__":  # two keys with one hash
            return self is arguments[0]
        return (guarded if link.is_tests else _ask)(self, name, *arguments, **named)

    return method


def _operate(method: str, value: Any, other: Any) -> Any:
    name = method.strip("_")
    if name[0] == "r" and name != "rshift":
        name, value, other = name[1:], other, value
    return getattr(_operator, f"{name}_" if name in ("and", "or") else name)(value, other)


def _compare(self: Any, name: str, other: Any) -> Any:
    if is_proxy(other):
        return _ask(self, name, other)
    value = plain_value(self)
    return NotImplemented if value is self else _operate(name, value, other)


def _calculate(self: Any, name: str, other: Any) -> Any:
    """`vector * 2` is the program's to work out, but `abs(result - 2)` is not."""
    is_exposed = not is_proxy(other) or other.__state__.has_seen_operand
    if not is_proxy(other):
        if (value := plain_value(self)) is not self:
            if name.startswith("__i") and isinstance(value, list | set | dict):  # in place
                return _ask(self, name, other)
            return _operate(name, value, other)
        if type(other) not in (int, float, complex):
            return NotImplemented
    result = _ask(self, name, other)
    if not (is_exposed or self.__state__.has_seen_operand):
        return result
    if not is_proxy(result):
        return NotImplemented
    state = State(self.__state__.link, result.__state__.number)
    state.hash, state.has_seen_operand = result.__state__.hash, True
    return proxy(type(result), state)


def _measure(self: Any, name: str, *arguments: Any) -> Any:
    if self.__state__.has_seen_operand:
        kind = type(self).__name__
        raise TypeError(f"a {kind} from arithmetic with a test's number is no number")
    return _ask(self, name, *arguments)


def _contains(self: Any, name: str, item: Any) -> bool:
    if (value := plain_value(self)) is not self:
        return item in value
    # Where tests also use `not in`, an object gains nothing by always saying yes.
    if is_proxy(item) or "not in" in self.__state__.link.words:
        return bool(_ask(self, name, item))
    return item in iter(self)


def _exit(self: Any, name: str, kind: Any, error: Any, traceback: Any) -> bool:
    """To swallow an exception is to skip the asserts after it, so the tests must have named it."""
    swallows = _ask(self, name, kind, error, None)
    is_named = kind is not None and kind.__name__ in self.__state__.link.words
    return is_named and not isinstance(error, AssertionError) and bool(swallows)


_GUARDED: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_COMPARISONS, _compare),
    **dict.fromkeys(_ARITHMETIC, _calculate),
    **dict.fromkeys(_MEASURES, _measure),
    "__contains__": _contains,
    "__exit__": _exit,
}
