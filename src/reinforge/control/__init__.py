"""Agents for Gymnasium environments. Nothing here needs a language model.

The names in `__all__` are the public interface. Each is imported when it is first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

from reinforge.core.errors import UserError

if TYPE_CHECKING:
    from reinforge.control.api import evaluate, train
    from reinforge.control.saved import load_policy

__all__ = ["evaluate", "load_policy", "train"]

_HOMES = {"evaluate": "api", "load_policy": "saved", "train": "api"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require_gymnasium()
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def require_gymnasium() -> None:
    try:
        importlib.import_module("gymnasium")
    except ImportError:
        raise UserError(
            "Control needs Gymnasium. Install it: pip install 'reinforge[control]'"
        ) from None
