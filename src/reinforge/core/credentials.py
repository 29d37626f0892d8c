"""Recognising keys and passwords, so that they stay out of run folders and messages."""

import re
from collections.abc import Mapping
from typing import Any

_NAME = (
    r"(?:[a-z\d]+[_-])*"
    r"(?:api[_-]?key|(?:secret|access)[_-]key|(?:hf|api|auth|access)[_-]token|password|authorization)"
)
_IN_TEXT = re.compile(
    "|".join(
        [
            r"(?<=://)[^\s/@:]*:[^\s/@]+(?=@)",  # a URL's user and password
            rf"(?<![\w.-])(?P<name>--{_NAME}[= ]|{_NAME}=)[^\s&'\"]+",  # an option, a query
            r"(?<![\w./-])(?:hf_[a-z\d]{30,}|sk-[\w-]{32,})(?![\w/-])",  # known by their shape
        ]
    ),
    re.IGNORECASE,
)
_COMMAND_LINES = ("command", "args")


def masked(text: str) -> str:
    return _IN_TEXT.sub(lambda found: f"{found['name'] or ''}***", text)


def is_credential(key: str, value: Any) -> bool:
    """Whether a setting holds one, by its dotted key or by its value. A prompt may mention any."""
    name = key.rpartition(".")[2]
    if isinstance(value, Mapping):
        return any(is_credential(str(inner), item) for inner, item in value.items())
    if isinstance(value, list | tuple):
        items = [" ".join(map(str, value))] if name in _COMMAND_LINES else value
        return any(is_credential(name, item) for item in items)
    if not (isinstance(value, str) and value):
        return False
    if re.fullmatch(_NAME, name, re.IGNORECASE):
        return True
    return (name in _COMMAND_LINES or not value.split()[1:]) and masked(value) != value
