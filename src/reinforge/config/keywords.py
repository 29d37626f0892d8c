"""Errors in the words of a caller in Python, who has keywords in place of flags."""

import functools
import inspect
import re
from collections.abc import Callable
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

from reinforge.config.peer_names import peer_hint
from reinforge.core.errors import ReinforgeError, UserError, suggest

P = ParamSpec("P")
T = TypeVar("T")
on_command_line = ContextVar("on_command_line", default=False)
_KEYWORDS = {
    r"--from (.+?) --out NEW": r'start_from="\1", out=NEW',
    r"(?<!\S)--resume\b": "resume=True",
    r"(?<!\S)--out\b": "out=",
}
_COMMAND = re.compile(r"(?=\breinforge (?:control )?train )")  # to be typed as it is


def called_from_python(function: Callable[P, T]) -> Callable[P, T]:
    """An unknown keyword is answered with ours, and errors name keywords for the run's folder."""
    known = inspect.signature(function).parameters

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        if name := next((name for name in kwargs if name not in known), None):
            raise UserError(
                f"{function.__name__}() has no argument {name!r}. "
                f"{peer_hint(name) or suggest(name, known)} A setting that is not an argument "
                'goes in set={"KEY": VALUE}.'
            )
        try:
            return function(*args, **kwargs)
        except ReinforgeError as error:
            if not on_command_line.get():
                error.args = (_with_keywords(str(error)),)
            raise

    return wrapped


def _with_keywords(message: str) -> str:
    prose, *command = _COMMAND.split(message, maxsplit=1)
    for flag, keyword in _KEYWORDS.items():
        prose = re.sub(flag, keyword, prose)
    return "".join([prose, *command])
