from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import reinforge.control
from reinforge.runs.progress import printable


def command(
    run: Annotated[Path, Argument(help="A run of `control train`.")],
    file: Annotated[Path, Argument(help="The .onnx file to write.")],
    checkpoint: Annotated[str, Option(help="best, last or a number.")] = "last",
) -> None:
    """Write a policy as ONNX, with its normalisation and action scaling inside."""
    path = reinforge.control.export(run, file, checkpoint=checkpoint)
    print(printable(f"The policy is in {path}. ONNX Runtime gives the same actions."))
