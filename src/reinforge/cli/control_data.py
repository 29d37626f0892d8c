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
from reinforge.cli.options import SEED, Json, Set
from reinforge.runs.progress import aligned, printable, show_messages

Policies = Annotated[list[str], Argument(metavar="RUN...", help="Run folders, or `random`.")]
Checkpoints = Annotated[
    list[str] | None,
    Option(metavar="WHICH", help="last (the default), best, all or a number. Repeatable."),
]
_NOISE = "The chance of a random action or, if continuous, the noise as a share of half the range."


def record(
    policies: Policies,
    out: Annotated[Path, Option(metavar="DIR", help="The new Minari set's folder.")],
    episodes: Annotated[int, Option(min=1, help="Episodes in all, shared by the policies.")] = 100,
    noise: Annotated[list[float] | None, Option(help=f"{_NOISE} Repeatable.")] = None,
    checkpoint: Checkpoints = None,
    env: Annotated[
        str | None, Option(metavar="NAME", help="The environment. Default: the first run's.")
    ] = None,
    videos: Annotated[bool, Option("--videos", help="Also write a GIF of each episode.")] = False,
    seed: Annotated[int, Option(help=SEED)] = 0,
    overrides: Set = None,
    as_json: Json = False,
) -> None:
    """Record policies' episodes as a Minari data set."""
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
    discount: Annotated[float, Option(help="The discount; `control eval` uses 1.")] = 1.0,
    horizon: Annotated[
        int | None, Option(help="The most steps in an episode. Default: the set's time limit.")
    ] = None,
    noise: Annotated[float, Option(help=f"Judge the policies with this noise. {_NOISE}")] = 0.0,
    checkpoint: Checkpoints = None,
    as_json: Json = False,
) -> None:
    """Estimate and rank policies from recorded episodes, without the environment."""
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
    rows = {name: vars(estimates) for name, estimates in found.policies.items()}
    keys = [k for k in next(iter(rows.values())) if any(r[k] is not None for r in rows.values())]
    table = [[name, *(_shown(row[key], ".4g") for key in keys)] for name, row in rows.items()]
    print(f"Returns in {found.horizon} steps, with 95% intervals:")
    print(aligned([["policy", *keys], *table]))
    print(f"The recorded episodes themselves average {found.behaviour:.4g}.")
    for sentence in found.verdicts:
        print(printable(sentence))


def _shown(value: object, spec: str) -> str:
    return "-" if value is None else format(value, spec)
