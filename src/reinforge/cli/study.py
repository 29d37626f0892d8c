import contextlib
import logging
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from reinforge.cli.compare import show
from reinforge.cli.options import Json, Set
from reinforge.core.errors import ReinforgeError, UserError

log = logging.getLogger("reinforge")


def command(
    file: Annotated[Path, Argument(help="A config file with variants, data sets and seeds.")],
    out: Annotated[
        Path | None, Option(metavar="DIR", help="The study's folder. Default: runs/FILE_NAME.")
    ] = None,
    parallel: Annotated[int, Option(metavar="N", help="How many runs train at a time.")] = 1,
    shard: Annotated[
        str, Option(metavar="I/N", help="Train only share I of N of the runs, counting from 1.")
    ] = "1/1",
    overrides: Set = None,
    as_json: Json = False,
) -> None:
    """Train every variant on every data set and seed, and compare them. Repeat it to resume."""
    from reinforge.experiments.study.api import study

    with contextlib.redirect_stdout(sys.stderr):  # a user's file may print
        result = study(file, out=out, parallel=parallel, shard=shard, set=overrides)
    for variant, values in result.tuned.items():
        log.info("The search chose for %s: %s", variant, values)
    try:
        show(result.compare(), as_json)
    except UserError as error:
        if shard == "1/1" and not result.failures:
            raise
        log.info("There is no comparison yet. %s", error)
    if failures := result.failures:
        kind = UserError if all(failure.is_mistake for failure in failures) else ReinforgeError
        raise kind(
            f"{len(failures)} of the runs failed; the same command tries them again. The first "
            f"was {failures[0].run} (see {failures[0].log}): {failures[0].message}"
        )
