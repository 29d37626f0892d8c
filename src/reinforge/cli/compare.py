import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from reinforge.cli.options import Json
from reinforge.runs.progress import show_messages

if TYPE_CHECKING:
    from reinforge.analysis.comparison.results import Comparison


def command(
    sources: Annotated[
        list[Path],
        Argument(
            metavar="RUN... | SCORES.csv",
            help="Run folders, a study's folder, or a CSV with method, task, seed and score.",
        ),
    ],
    metric: Annotated[
        str | None,
        Option(metavar="NAME", help="The score: mean_reward (default), reward/LABEL, pass@4, ..."),
    ] = None,
    at_equal: Annotated[
        str | None,
        Option(metavar="AXIS", help="Score at equal steps, tokens or seconds, not at the end."),
    ] = None,
    fit: Annotated[
        str | None,
        Option(metavar="AXIS", help="Fit a sigmoid to score against steps, tokens or seconds."),
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Write CSV, a LaTeX table and SVG figures here.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Say which method is better, if the runs can tell."""
    from reinforge.analysis.comparison.compare import compare

    show(compare(sources, metric=metric, at_equal=at_equal, fit=fit, out=out), as_json)


def show(comparison: "Comparison", as_json: bool) -> None:
    from reinforge.analysis.comparison.text import as_text

    show_messages()
    for warning in comparison.warnings:
        logging.getLogger("reinforge").warning("%s", warning)
    print(json.dumps(comparison.as_json()) if as_json else as_text(comparison))
