"""Other libraries' observations, as text."""

import json
from collections.abc import Mapping
from typing import Any


def is_text(observation: Any) -> bool:
    parts = observation.values() if isinstance(observation, Mapping) else [observation]
    return any(isinstance(part, str) for part in parts)


def as_text(observation: Any) -> str:
    """A table gives a line for each field that is filled, or a lone text as it is."""
    if isinstance(observation, str):
        return observation
    if not isinstance(observation, Mapping):
        return json.dumps(observation, ensure_ascii=False, default=_plain)
    texts = {name: as_text(value) for name, value in observation.items() if value is not None}
    filled = {name: text for name, text in texts.items() if text not in ("", "[]")}
    if len(filled) == 1 and isinstance(lone := observation[next(iter(filled))], str):
        return lone
    return "\n".join(f"{name}: {text}" for name, text in filled.items())


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
