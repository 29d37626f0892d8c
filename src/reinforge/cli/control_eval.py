import contextlib
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from typer import Option

import reinforge.control
from reinforge.cli.options import Checkpoint, ControlRun, Json, Seed, Set
from reinforge.runs.files import Row
from reinforge.runs.progress import aligned, printable


def command(
    run: ControlRun,
    episodes: Annotated[
        int | None, Option(min=1, help="How many to play. Default: eval.episodes.")
    ] = None,
    checkpoint: Checkpoint = "last",
    env: Annotated[
        str | None, Option(metavar="NAME", help="The environment. Default: the run's.")
    ] = None,
    vary: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=VALUES",
            help="Also score over a parameter of the environment: g=8:12 or g=8,10. Repeatable.",
        ),
    ] = None,
    video: Annotated[
        Path | None, Option(metavar="FILE", help="Record an episode as a .gif or .mp4 file.")
    ] = None,
    seed: Seed = None,
    overrides: Set = None,
    as_json: Json = False,
) -> None:
    """Score a run's policy on new episodes."""
    if video:
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # or pygame looks for a screen
    with contextlib.redirect_stdout(sys.stderr):  # an environment may print
        row = reinforge.control.evaluate(
            run,
            episodes=episodes,
            checkpoint=checkpoint,
            env=env,
            vary=vary,
            video=video,
            seed=seed,
            set=overrides,
        )
    print(json.dumps(row) if as_json else printable("\n".join(_lines(row))))


def _lines(row: Row) -> Iterator[str]:
    cost = f", cost {row['mean_cost']:.2f}" if "mean_cost" in row else ""
    yield (
        f"Mean return {row['mean_return']:.2f} over {row['episodes']} episodes "
        f"({row['min_return']:.2f} to {row['max_return']:.2f}), "
        f"length {row['mean_length']:.1f}{cost}."
    )
    if behaviour := row.get("behaviour"):
        yield f"The episodes that it learned from average {behaviour['mean_return']:.2f}."
        if (best := behaviour["best_without_noise"]) is not None:
            yield f"The best policy that recorded them earns {best:.2f} without its noise."
    if varied := row.get("varied"):
        scores = ["mean_return", "min_return", *(["mean_cost"] if cost else [])]
        table = [
            [*map(_shown, point["at"].values()), *(f"{point.get(name, 0):.2f}" for name in scores)]
            for point in varied["points"]
        ]
        yield aligned([[*varied["worst_at"], *scores], *table])
        place = ", ".join(f"{name}={_shown(value)}" for name, value in varied["worst_at"].items())
        yield (
            f"Over these, the mean is {varied['mean_return']:.2f}, and the worst is "
            f"{varied['worst_return']:.2f}, at {place}."
        )
    if video := row.get("video"):
        yield f"An episode with return {video['return']:.2f} is in {video['file']}"


def _shown(value: object) -> str:
    return str(float(f"{value:.4g}") if isinstance(value, float) else value)
