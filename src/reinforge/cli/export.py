from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import reinforge
from reinforge.cli.options import Checkpoint


def command(
    run: Annotated[Path, Argument(help="The run folder.")],
    folder: Annotated[Path, Argument(metavar="DIR", help="Where to write the model.")],
    checkpoint: Checkpoint = "last",
    merge: Annotated[bool, Option("--merge", help="Merge LoRA into the base weights.")] = False,
    average_with: Annotated[
        list[Path] | None,
        Option(metavar="RUN", help="Another reward model, to average weights with. Repeatable."),
    ] = None,
) -> None:
    """Write a run's weights as a Hugging Face folder."""
    reinforge.export(
        run, folder, checkpoint=checkpoint, merge=merge, average_with=average_with or ()
    )
    print(f"The model is in {folder}")
