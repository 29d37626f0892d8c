"""Shows that a change to the source leaves every recipe's gradients as they were.

    python benchmarks/gradients.py record /tmp/before.json     # before the change
    python benchmarks/gradients.py compare /tmp/before.json    # after it

Each recipe trains for a few steps on its job in tests/support/recipe_fixtures.py. What is kept is
each step's gradient norm and the last checkpoint: the weights of every model and head, and Adam's
moments, which are sums of all the gradients. Record and compare on one machine.
"""

import argparse
import fnmatch
import gc
import hashlib
import json
import logging
import math
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

import reinforge

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.recipe_fixtures import Workspace, recipe_names

ROUNDING = 1e-4  # relative to a vector's length
DIRECTIONS = 8

Summary = dict[str, dict[str, Any]]  # by vector: its digest, its length and its projection


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("file", type=Path)
    parser.add_argument("recipes", nargs="*", help="such as dapo or 'control/*'; default: all")
    arguments = parser.parse_args()
    is_recording = arguments.action == "record"
    if not is_recording and not arguments.file.is_file():
        parser.error(f"{arguments.file} does not exist. Write it with `record` first.")
    recorded = json.loads(arguments.file.read_text()) if arguments.file.exists() else {}
    names = [*recipe_names("language"), *(f"control/{name}" for name in recipe_names("control"))]
    names += [] if is_recording else sorted(recorded.keys() - names)  # a lost recipe must fail
    for pattern in arguments.recipes:
        if not fnmatch.filter(names, pattern):
            parser.error(f"No recipe matches {pattern!r}. `reinforge recipes` lists them.")
    patterns = arguments.recipes or ["*"]
    chosen = [name for name in names if any(fnmatch.fnmatch(name, p) for p in patterns)]

    counts: Counter[str] = Counter()
    for name, found in summaries(chosen):
        if isinstance(found, Exception):
            verdict, detail = "failed", f"{type(found).__name__}: {found}"
        elif is_recording:
            recorded[name], verdict, detail = found, "recorded", ""
        else:
            verdict, detail = compared(recorded.get(name), found)
        counts[verdict] += 1
        print(f"{name:26}{verdict:17}{detail}".rstrip(), flush=True)
    if is_recording:
        arguments.file.write_text(json.dumps(recorded))
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.items()))
    sys.exit(bool(counts.keys() - {"recorded", "identical", "within rounding"}))


def summaries(names: list[str]) -> Iterator[tuple[str, Summary | Exception]]:
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder, Workspace(folder) as workspace:
        for name in names:
            gc.freeze()  # or each full collection would walk all that was imported
            family, _, recipe = name.rpartition("/")
            try:
                run = workspace.train(family or "language", recipe)
                yield name, {label: summary(vector) for label, vector in vectors(run).items()}
            except Exception as error:
                yield name, error


def vectors(run: reinforge.Run) -> dict[str, torch.Tensor]:
    """A model's tensors are joined, as some have a gradient that is nothing but rounding."""
    pieces = defaultdict(list)
    for stage, part in (run.stages or {"": run}).items():
        norms = [row["grad_norm"] or 0.0 for row in part.metrics]
        pieces[str(Path(stage, "grad_norm"))].append(torch.tensor(norms, dtype=torch.float64))
        checkpoint = part.checkpoint()
        for file in sorted(checkpoint.rglob("*.safetensors")):
            label = Path(stage, file.relative_to(checkpoint).with_suffix(""))
            for key, tensor in sorted(load_file(file).items()):
                if tensor.is_floating_point():
                    # A control agent's state holds a flat tensor for each network and moment.
                    kind = key if file.stem == "state" else key.rpartition(".")[2]
                    pieces[f"{label}:{kind}"].append(tensor.flatten().double())
    return {label: torch.cat(tensors).nan_to_num(0, 0, 0) for label, tensors in pieces.items()}


def summary(vector: torch.Tensor) -> dict[str, Any]:
    """The distance between two projections estimates that between their vectors."""
    directions = torch.randn(DIRECTIONS, len(vector), generator=torch.Generator().manual_seed(0))
    return {
        "digest": hashlib.sha256(vector.numpy().tobytes()).hexdigest()[:16],
        "length": vector.norm().item(),
        "projection": (directions.double() @ vector / math.sqrt(DIRECTIONS)).tolist(),
    }


def compared(before: Summary | None, after: Summary) -> tuple[str, str]:
    if before is None:
        return "not recorded", ""
    errors = {
        label: math.dist(old["projection"], new["projection"]) / max(old["length"], 1e-12)
        for label, old in before.items()
        if (new := after.get(label)) and new["digest"] != old["digest"]
    }
    worst = max(errors, key=errors.__getitem__, default=None)
    detail = f"{errors[worst]:.1e} in {worst}" if worst else ""
    if unmatched := sorted(before.keys() ^ after.keys()):
        return (
            "different",
            f"only one side has {', '.join(unmatched)}; {detail or 'no other change'}",
        )
    if worst is None:
        return "identical", ""
    return "within rounding" if errors[worst] <= ROUNDING else "different", detail


if __name__ == "__main__":
    main()
