"""Agents for Gymnasium environments. Nothing here needs a language model.

The names in `__all__` are the public interface. Each is imported when it is first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

from reinforge.core.extras import require_extra

if TYPE_CHECKING:
    from reinforge.control.api import evaluate, train
    from reinforge.control.evaluation.estimates import estimate
    from reinforge.control.evaluation.onnx_export import export
    from reinforge.control.evaluation.recorder import record
    from reinforge.control.saved_runs import load_policy

__all__ = ["estimate", "evaluate", "export", "load_policy", "record", "train"]

_HOMES = {
    "estimate": "evaluation.estimates",
    "evaluate": "api",
    "export": "evaluation.onnx_export",
    "load_policy": "saved_runs",
    "record": "evaluation.recorder",
    "train": "api",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require_extra("Control", "control", "gymnasium")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
