"""Requests between the tests' process and the program's. This runs in the sandbox.

The two take turns. Whichever waits for an answer serves the other's requests, such as a callback.
A message is one line of JSON, because `pickle` and `marshal` trust what they read.
"""

from __future__ import annotations

import _json  # `json` imports `re`, which is slow
import _thread
import builtins
import sys

from reinforge.rewards.verifiers.code.encoding import TESTS, Encoding
from reinforge.rewards.verifiers.code.proxies import LABELS, METHODS, subclass
from reinforge.rewards.verifiers.code.values import plain

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn


class _Json:
    strict, object_hook, object_pairs_hook = True, None, None
    parse_int, parse_float, parse_constant = int, float, float


_C: Any = _json
_parse = _C.make_scanner(_Json)
_format = _C.make_encoder(None, None, _C.encode_basestring_ascii, None, ":", ",", 0, 0, 1)
# Tests replace these to give a program input and to read its output.
_CONSOLE = [
    (module, name, getattr(module, name))
    for module, names in ((sys, ("stdin", "stdout", "stderr")), (builtins, ("input", "print")))
    for name in names
]
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "getattr": getattr,
    "setattr": setattr,
    "delattr": delattr,
    "plain": lambda value: tuple(plain(value)),
    "copy": lambda value: __import__("copy").copy(value),
    "deepcopy": lambda value: __import__("copy").deepcopy(value),
    "await": lambda value: __import__("asyncio").run(value),
    "subclass": subclass,
    "super": lambda kind, instance, name: getattr(super(kind, instance), name),
}


class Link:
    """`end` leaves the process. A broken link raises nothing, since a test might catch that."""

    def __init__(
        self, incoming: int, outgoing: int, end: Callable[[bool], NoReturn], is_tests: bool
    ) -> None:
        self.is_tests, self.is_decoding, self._end = is_tests, False, end
        self.words: set[str] = set()  # those that the tests use
        self.encoding = Encoding(self)
        self._incoming, self._outgoing = open(incoming, "rb"), open(outgoing, "wb")  # noqa: SIM115
        self._turn = _thread.RLock()

    def ask(self, operation: str, number: int, /, *arguments: Any, **named: Any) -> Any:
        """Have the other side do this to the object that it lent under that number."""
        console = [
            (index, getattr(module, name))
            for index, (module, name, usual) in enumerate(_CONSOLE)
            if self.is_tests and getattr(module, name) is not usual
        ]
        with self._turn:
            self._send("ask", operation, number, arguments, tuple(named.items()), tuple(console))
            kind, value = self.serve()
        if kind == "value":
            return value
        # It would quietly end a `map` over a test's cases.
        is_stray = self.is_tests and operation != "__next__" and "StopIteration" not in self.words
        if is_stray and isinstance(value, StopIteration):
            raise RuntimeError("the program raised StopIteration")
        raise value

    def serve(self) -> tuple[str, Any]:
        """Answer requests until an answer comes."""
        while (message := self._receive())[0] == "ask":
            try:
                answer = "value", self._perform(*message[1:])
            except BaseException as error:
                answer = "error", error
            del message
            self._send(*answer)
            del answer
        return message[0], message[1]

    def _perform(
        self, operation: str, number: int, arguments: Any, named: Any, console: Any
    ) -> Any:
        target = self.encoding.lent[number]
        if self.is_tests:
            _permit(operation, target, arguments, console)
        function = getattr(type(target), operation) if operation in METHODS else None
        replaced = [(*_CONSOLE[index][:2], value) for index, value in console]
        before = [(module, name, getattr(module, name)) for module, name, _ in replaced]
        try:
            for change in replaced:
                setattr(*change)
            return (function or _OPERATIONS[operation])(target, *arguments, **dict(named))
        finally:
            for change in before:
                setattr(*change)

    def _send(self, *message: Any) -> None:
        try:
            if self.is_decoding:
                self._end(False)
            data = [list(map(self.encoding.encode, message)), *self.encoding.changes()]
            self._outgoing.write("".join(_format(data, 0)).encode() + b"\n")
            self._outgoing.flush()
        except BaseException as error:
            self._end(isinstance(error, BrokenPipeError))

    def _receive(self) -> list[Any]:
        try:
            if not (line := self._incoming.readline()):
                self._end(True)
            self.is_decoding = True
            parts, changed, dropped = _parse(line.decode(), 0)[0]
            message = list(map(self.encoding.decode, parts))
            self.encoding.apply(changed, dropped)
            self.is_decoding = False
            is_error = message[0] == "error" and isinstance(message[1], BaseException)
            if is_error or (message[0], len(message)) in (("ask", 6), ("value", 2)):
                return message
        except BaseException:
            pass
        self._end(False)


def _permit(operation: str, target: Any, arguments: Any, console: Any) -> None:
    """The program may use what the tests gave it, but not reach the tests through it."""
    is_library = isinstance(target, type) and target.__module__ != TESTS
    if console or is_library or operation in ("subclass", "super", "await"):
        raise AttributeError("the tests did not give that to the program")
    if operation in ("getattr", "setattr", "delattr"):
        if type(name := arguments[0]) is not str:
            raise TypeError("an attribute's name must be a string")
        is_private = name.startswith("_") and not (operation == "getattr" and name in LABELS)
        is_code = callable(target) or callable(getattr(type(target), name, None))
        if is_private or (operation != "getattr" and is_code):
            raise AttributeError(f"{name!r} belongs to the tests")
