"""The plain loops of every other file in this folder, gathered.

Each holds a function `part(x, **settings)` for each of its parts, and any of these tables:

    OTHER_SETTINGS = {"part": [{"setting": 0.5}]}  # to try beside the defaults
    INPUTS = {"old_value": lambda rng, x: rng.random()}  # more values per token, made in order
    REPLY_INPUTS = {"rejected": lambda rng, x: ...}  # per episode; `x` is its first token
    DIFFERENTIABLE = ["value"]  # those of INPUTS whose gradients are compared too

A part that no loop over tokens can state has a test in objectives/parts that is marked
`checks_parts("part")`.
"""

import importlib
from pathlib import Path

MODULES = [
    importlib.import_module(f"{__package__}.{file.stem}")
    for file in sorted(Path(__file__).parent.glob("*.py"))
    if file.stem not in ("__init__", "registry")
]


def _merged(table):
    return {k: v for module in MODULES for k, v in vars(module).get(table, {}).items()}


OTHER_SETTINGS, INPUTS, REPLY_INPUTS = map(_merged, ["OTHER_SETTINGS", "INPUTS", "REPLY_INPUTS"])
DIFFERENTIABLE = [name for module in MODULES for name in vars(module).get("DIFFERENTIABLE", ())]


def loop_of(part):
    return next((vars(module)[part] for module in MODULES if part in vars(module)), None)
