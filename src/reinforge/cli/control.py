"""`reinforge control`: its subcommands."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

import reinforge.control
from reinforge.cli import control_data, control_eval, control_export
from reinforge.cli.options import Json, Seed, Set
from reinforge.cli.recipes import show
from reinforge.core.garbage_collection import mark_as_command

app = Typer(
    help="Train and score agents in Gymnasium environments.",
    callback=mark_as_command,
    no_args_is_help=True,
    rich_markup_mode=None,
)


@app.command("train")
def train(
    config: Annotated[Path | None, Argument(help="A TOML file of settings.")] = None,
    recipe: Annotated[
        str | None, Option(metavar="NAME", help="The method: a name or a .toml file. Default: ppo.")
    ] = None,
    env: Annotated[
        str | None, Option(metavar="NAME", help="A Gymnasium id, or file.py:factory.")
    ] = None,
    data: Annotated[
        str | None, Option(metavar="SET", help="Recorded episodes: a Minari set or an HDF5 file.")
    ] = None,
    out: Annotated[Path | None, Option(help="The run folder. Default: a new one in runs/.")] = None,
    steps: Annotated[int | None, Option(help="Environment steps in all; offline, updates.")] = None,
    seed: Seed = None,
    overrides: Set = None,
    resume: Annotated[bool, Option("--resume", help="Continue the run in --out.")] = False,
    start_from: Annotated[
        Path | None,
        Option("--from", metavar="RUN", help="Start from a run's networks and settings."),
    ] = None,
) -> None:
    """Train an agent. Flags beat the file, and the file beats the recipe."""
    run = reinforge.control.train(
        config,
        recipe=recipe,
        env=env,
        data=data,
        out=out,
        steps=steps,
        seed=seed,
        set=overrides,
        resume=resume,
        start_from=start_from,
    )
    print(f"To score it: reinforge control eval {run.path}")
    print(f"Finished. The policy is in {run.model}")


app.command("eval")(control_eval.command)
app.command("record")(control_data.record)
app.command("estimate")(control_data.estimate)
app.command("export")(control_export.command)


@app.command("recipes")
def recipes(
    name: Annotated[str | None, Argument(help="A recipe's name, or a .toml file.")] = None,
    as_json: Json = False,
) -> None:
    """List the methods for control, or explain one."""
    show("control", name, as_json)
