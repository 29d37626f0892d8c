"""`report`: one page on a run or a study."""

import logging
from pathlib import Path

from reinforge.analysis.comparison.run_scores import is_study
from reinforge.analysis.report.control_page import control_page
from reinforge.analysis.report.run_page import run_page
from reinforge.config.keywords import called_from_python
from reinforge.core.errors import UserError
from reinforge.runs.files import PathLike, write_text
from reinforge.runs.progress import show_messages
from reinforge.runs.run import Run


@called_from_python
def report(source: PathLike, out: PathLike | None = None, *, divergence: bool = False) -> Path:
    """Write one HTML page on a run or a study, as `reinforge report` does, and return its path.

    `source` is the folder of the run or study. `out` is the file, by default `report.html` in that
    folder. `divergence` loads the starting model, to show which tokens training made more likely.
    """
    show_messages()
    run = Run(source)
    if not (run.exists or is_study(run.path)):
        raise UserError(
            f"{run.path} is not the folder of a run or of a study. Check the path; "
            "`reinforge compare` reads a folder of runs."
        )
    if divergence and not run.exists:
        raise UserError("A study's page has no replies. Use --divergence on one of its runs.")
    if divergence and run.is_control:
        raise UserError("A control run has no replies to colour. Drop --divergence.")
    path = run.path / "report.html" if out is None else Path(out).expanduser()
    if path.is_dir():
        raise UserError(f"{path} is a folder. Give --out a file, such as {path / 'report.html'}.")
    if divergence:
        from reinforge.api.divergence import score_with_start  # imports torch

        score_with_start(run)
    if run.stages:
        logging.getLogger("reinforge").info(
            "This is the stage %s. For another: reinforge report %s",
            run.home.name,
            run.path / "stages" / "NAME",
        )
    if run.exists:
        page = control_page(run) if run.is_control else run_page(run)
    else:
        from reinforge.analysis.report.study_page import study_page  # imports scipy

        page = study_page(run.path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, page.encode(errors="replace").decode())
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Choose another --out.") from None
    return path
