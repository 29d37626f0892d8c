import contextlib
import json
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import reinforge.control
from reinforge.cli.options import Json, Seed, Set


def command(
    run: Annotated[Path, Argument(help="A run of `control train`.")],
    episodes: Annotated[int | None, Option(min=1, help="Default: eval.episodes.")] = None,
    checkpoint: Annotated[str, Option(help="best, last or a number.")] = "last",
    env: Annotated[
        str | None, Option(metavar="NAME", help="Another environment than the run's.")
    ] = None,
    seed: Seed = None,
    overrides: Set = None,
    as_json: Json = False,
) -> None:
    """Score a run's policy on new episodes."""
    with contextlib.redirect_stdout(sys.stderr):  # an environment may print
        row = reinforge.control.evaluate(
            run, episodes=episodes, checkpoint=checkpoint, env=env, seed=seed, set=overrides
        )
    if as_json:
        print(json.dumps(row))
        return
    cost = f", cost {row['mean_cost']:.2f}" if "mean_cost" in row else ""
    print(
        f"Mean return {row['mean_return']:.2f} over {row['episodes']} episodes "
        f"({row['min_return']:.2f} to {row['max_return']:.2f}), "
        f"length {row['mean_length']:.1f}{cost}."
    )
