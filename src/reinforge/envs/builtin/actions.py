"""Finding the action in a turn that may also think aloud."""

import re
from collections.abc import Iterable

_TAGGED = re.compile(r"<(answer|action|guess)>")


def stated(text: str) -> str:
    """What the last `<answer>`, `<action>` or `<guess>` tag holds, or else the whole text."""
    if tags := list(_TAGGED.finditer(text)):
        text = text[tags[-1].end() :].partition(f"</{tags[-1][1]}>")[0]
    return text.strip()


def named(text: str, names: Iterable[str]) -> list[str]:
    """The names, as whole words in any case, on the last stated line that has any."""
    ordered = sorted(names, key=len, reverse=True)  # "turn left" before "left"
    choices = "|".join(f"({re.escape(name)})" for name in ordered)
    pattern = re.compile(rf"(?<!\w)(?:{choices})(?!\w)", re.IGNORECASE)
    for line in reversed(stated(text).splitlines()):
        if found := [ordered[(match.lastindex or 1) - 1] for match in pattern.finditer(line)]:
            return found
    return []
