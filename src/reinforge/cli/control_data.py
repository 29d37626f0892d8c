"""`control record` and `control estimate`."""

import contextlib
import json
import logging
import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import reinforge.control
from reinforge.cli.options import Json, Set
from reinforge.runs.progress import printable, show_messages

Policies = Annotated[list[str], Argument(metavar="RUN...", help="Control runs, or `random`.")]
Checkpoints = Annotated[
    list[str] | None,
    Option(metavar="WHICH", help="best, last (the default), all or a number. Repeatable."),
]
_NOISE = "The chance of a random action; if continuous, the deviation as a share of half the range."


def record(
    policies: Policies,
    out: Annotated[Path, Option(metavar="DIR", help="The new Minari set's folder.")],
    episodes: Annotated[int, Option(min=1, help="In all, divided evenly.")] = 100,
    noise: Annotated[list[float] | None, Option(help=f"{_NOISE} Repeatable.")] = None,
    checkpoint: Checkpoints = None,
    env: Annotated[str | None, Option(metavar="NAME", help="Default: the first run's.")] = None,
    videos: Annotated[bool, Option("--videos", help="Also write a GIF of each episode.")] = False,
    seed: Annotated[int, Option(help="Every random choice derives from it.")] = 0,
    overrides: Set = None,
    as_json: Json = False,
) -> None:
    """Record policies' episodes as a Minari data set."""
    from reinforge.analysis.comparison.text import aligned

    show_messages()
    if videos:
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # or pygame looks for a screen
    with contextlib.redirect_stdout(sys.stderr):  # an environment may print
        behaviours = reinforge.control.record(
            policies,
            out,
            episodes=episodes,
            noise=noise or 0.0,
            checkpoint=checkpoint or "last",
            env=env,
            videos=videos,
            seed=seed,
            set=overrides,
        )
    if as_json:
        print(json.dumps(list(map(asdict, behaviours))))
        return
    table = [["policy", "noise", "episodes", "steps", "mean return", "without noise"]]
    for b in behaviours:
        returns = (_shown(value, ".2f") for value in (b.mean_return, b.mean_return_without_noise))
        table.append([b.policy, _shown(b.noise, "g"), str(b.episodes), str(b.steps), *returns])
    print(printable(f"{aligned(table)}\nThe data set is in {out}"))


def estimate(
    policies: Policies,
    data: Annotated[str, Option(metavar="SET", help="A Minari set or an HDF5 file.")],
    discount: Annotated[float, Option(help="At 1, returns are those of `control eval`.")] = 1.0,
    horizon: Annotated[
        int | None, Option(help="An episode's most steps. Default: the set's time limit.")
    ] = None,
    noise: Annotated[float, Option(help=f"Judge the policies with this noise. {_NOISE}")] = 0.0,
    checkpoint: Checkpoints = None,
    as_json: Json = False,
) -> None:
    """Estimate and rank policies from recorded episodes, without the environment."""
    from reinforge.analysis.comparison.text import aligned

    show_messages()
    found = reinforge.control.estimate(
        policies,
        data,
        discount=discount,
        horizon=horizon,
        noise=noise,
        checkpoint=checkpoint or "last",
    )
    for warning in found.warnings:
        logging.getLogger("reinforge").warning("%s", warning)
    if as_json:
        print(json.dumps(found.as_json()))
        return
    rows = {name: vars(own) for name, own in found.policies.items()}
    keys = [k for k in next(iter(rows.values())) if any(r[k] is not None for r in rows.values())]
    table = [[name, *(_shown(row[key], ".4g") for key in keys)] for name, row in rows.items()]
    print(f"Returns in {found.horizon} steps, with 95% intervals:")
    print(aligned([["policy", *keys], *table]))
    print(f"The recorded episodes themselves average {found.behaviour:.4g}.")
    for sentence in found.verdicts:
        print(printable(sentence))


def _shown(value: object, spec: str) -> str:
    return "-" if value is None else format(value, spec)
