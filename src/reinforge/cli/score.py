import contextlib
import json
import sys
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from reinforge.cli.options import Json, Reward, Set
from reinforge.core.errors import UserError
from reinforge.core.scores import Status
from reinforge.runs.progress import number, printable

if TYPE_CHECKING:
    from reinforge.api.score import ScoredRow, Scoring

_SHOWN = 5  # rows of each kind; every reference that fails is listed


def command(
    file: Annotated[str, Argument(help="A data file, with a reply in each row or without.")],
    reward: Reward = None,
    column: Annotated[
        str | None, Option(metavar="NAME", help="The column of replies. Default: completion.")
    ] = None,
    overrides: Set = None,
    as_json: Json = False,
) -> None:
    """Grade a file's completions, and check that its references pass their own verifier."""
    from reinforge.api.score import score

    output, shown = sys.stdout, dict[str, int]()

    def show(row: "ScoredRow") -> None:
        if as_json:
            print(json.dumps(row.as_json()), file=output)
            return
        kind = _kind(row)
        shown[kind] = shown.get(kind, 0) + 1
        if row.bad_reference or (shown[kind] <= _SHOWN and kind not in _QUIET):
            value = "" if row.score is None else f" ({row.score:g})"
            detail = f": {' '.join(row.detail.split()):.300}" if row.detail else ""
            print(printable(f"{row.origin}: {kind}{value}{detail}"), file=output)

    with contextlib.redirect_stdout(sys.stderr):  # a user's file may print
        result = score(file, reward=reward, column=column, set=overrides, on_row=show)
    if not as_json:
        print(_summary(result))
    if result.problems and result.of_references:
        raise UserError("\n".join(result.problems))
    for problem in result.problems:
        print(f"warning: {printable(problem)}", file=sys.stderr)


_QUIET = ("1 or more", "not applicable")


def _kind(row: "ScoredRow") -> str:
    if row.bad_reference:
        return "reference fails"
    if row.status is Status.GRADED:
        return "1 or more" if (row.score or 0) >= 1 else "below 1"
    return row.status.replace("_", " ")


def _summary(result: "Scoring") -> str:
    rows, statuses = result.statuses.total(), result.statuses
    if result.of_references:
        absent = statuses[Status.NOT_APPLICABLE]
        counts = {"pass": result.passed, "fail": rows - result.passed - absent}
        counts["no reference"] = absent
        title = f"{rows} rows, with no `completion` column (see --column). Their references:"
    else:
        counts = {
            "1 or more": result.passed,
            "below 1": statuses[Status.GRADED] - result.passed,
            "no answer": statuses[Status.NO_ANSWER],
            "timeout": statuses[Status.TIMEOUT],
            "grader error": statuses[Status.ERROR],
            "not applicable": statuses[Status.NOT_APPLICABLE],
        }
        title = f"{rows} rows, mean score {number(result.mean)}"
    return "\n".join([title, *(f"  {name:<20}{count}" for name, count in counts.items())])
