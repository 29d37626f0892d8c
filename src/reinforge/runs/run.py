"""Reading a run folder."""

import logging
import os
import time
from pathlib import Path
from typing import Any

from reinforge.config.recipes import COMMANDS, Family
from reinforge.core.errors import UserError
from reinforge.runs.checkpoints import Checkpoints
from reinforge.runs.episodes import EpisodeLog
from reinforge.runs.files import PathLike, Row, read_json, read_rows

FORMAT_VERSION = 2  # config/migration.py has what format 1 implied


def measure_of(evaluation: Row) -> str:
    """The key by which evaluations rank. Higher is better."""
    return evaluation.get("measure", "mean_reward")


def _rank(evaluation: Row) -> tuple[bool, float, float]:
    """Episodes that were all cut never met the cost of an end, so their score beats no other."""
    is_known = not evaluation.get("reward/env/none_finished")
    return is_known, evaluation[measure_of(evaluation)], evaluation.get("negative_loss") or 0


def weights_of(name: str) -> str:
    """A finished run's model folder. Any other name stays as it is."""
    if not (run := Run(name)).exists:
        return name
    run.require("language")
    if run.status != "finished" or not run.model.is_dir():
        raise UserError(
            f"{name} ({run.status}) has no final model. Resume it, or write a checkpoint out with "
            "`reinforge export`."
        )
    return str(run.model.resolve())


def folder_for(out: PathLike | None, config: PathLike | None, resume: bool) -> Path:
    """Where to train: `out`, the run whose config is resumed, or a new folder."""
    if out is None and resume:
        if config is None or not Run(Path(config).parent).exists:
            raise UserError("--resume needs the run's folder. Give it with --out.")
        out = Path(config).parent
    return Path(out or Path("runs", time.strftime("%Y%m%d-%H%M%S"))).expanduser()


class Run:
    """A run folder, finished or not. It can stand wherever a path can.

    A run of several stages has its own status, and reads otherwise as its latest stage does.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = Path(os.path.expanduser(path))  # noqa: PTH111 (unlike Path's, it never raises)

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def exists(self) -> bool:
        return os.path.isfile(self.path / "run.json")  # noqa: PTH113

    @property
    def stages(self) -> dict[str, "Run"]:
        """Its stages, in order, begun or not. Most runs have none."""
        is_staged = self.exists and (self.path / "stages").is_dir()
        names = self.own_info.get("stages", ()) if is_staged else ()
        return {name: Run(self.path / "stages" / name) for name in names}

    @property
    def home(self) -> Path:
        """The folder of its records."""
        return [self.path, *(stage.path for stage in self.stages.values() if stage.exists)][-1]

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.home / "checkpoints")

    @property
    def episodes(self) -> EpisodeLog:
        return EpisodeLog(self.home / "episodes")

    @property
    def info(self) -> dict[str, Any]:
        """The contents of run.json."""
        return (Run(self.home).own_info if self.home != self.path else {}) | self.own_info

    @property
    def own_info(self) -> dict[str, Any]:
        if not self.exists:
            raise UserError(f"{self.path} is not a run folder: it has no run.json. Check the path.")
        info = read_json(self.path / "run.json")
        if info.get("format_version", 0) > FORMAT_VERSION:
            raise UserError(
                f"{self.path} has format version {info['format_version']}, and this Reinforge "
                f"reads up to {FORMAT_VERSION}. Upgrade Reinforge."
            )
        return info

    @property
    def family(self) -> Family:
        return self.own_info.get("family", "language")

    @property
    def is_control(self) -> bool:
        return self.exists and self.family == "control"

    def require(self, family: Family) -> None:
        if self.family != family:
            command = COMMANDS[self.family]
            raise UserError(
                f"{self.path} is a run of `{command} train`, which this cannot use. "
                f"Score it with `{command} eval`, export it with `{command} export`, or go on from "
                f"it with `{command} train`."
            )

    @property
    def status(self) -> str:
        """running (also after a kill), interrupted, failed or finished."""
        return self.info["status"]

    @property
    def config(self) -> Path:
        return self.home / "config.toml"

    @property
    def model(self) -> Path:
        """The final weights and tokenizer, or the final policy."""
        return self.path / "model"

    @property
    def metrics(self) -> list[Row]:
        """A row per step, from 1."""
        return read_rows(self.home / "metrics.jsonl")

    @property
    def evals(self) -> list[Row]:
        """A row per held-out evaluation, from step 0."""
        return read_rows(self.home / "evals.jsonl")

    @property
    def pauses(self) -> list[Row]:
        """A row per evaluation and checkpoint: its `step`, `kind` and `seconds`."""
        return read_rows(self.home / "pauses.jsonl")

    def best_step(self, pending: int | None = None) -> int | None:
        """The checkpoint that did best held out, counting one about to be saved at `pending`."""
        evals, saved = self.evals, {*self.checkpoints.steps(), pending}
        # Scores compare only under the same evaluation settings, which a resume may change.
        rivals = [
            row
            for row in evals
            if row["step"] in saved
            and row[measure_of(row)] is not None
            and row["setup"] == evals[-1]["setup"]
        ]
        ranks = {row["step"]: _rank(row) for row in rivals}
        return max(ranks, key=ranks.__getitem__, default=None)

    def checkpoint(self, which: str | int = "last") -> Path:
        """The folder of the checkpoint "best", "last", or of a step. Its checksums hold."""
        checkpoints = self.checkpoints
        while not checkpoints.verify(step := self._step_of(which)):
            logging.getLogger("reinforge").warning("%s is damaged.", checkpoints.path(step))
        return checkpoints.path(step)

    def _step_of(self, which: str | int) -> int:
        status, steps = self.status, self.checkpoints.steps()
        if not steps and self.checkpoints.damaged():
            raise UserError(f"Every checkpoint of {self.path} is damaged. Restore one.")
        if not steps:
            raise UserError(f"{self.path} ({status}) has no checkpoint yet. Resume it, or wait.")
        if which == "last":
            return steps[-1]
        if which == "best":
            if (best := self.best_step()) is None:
                missing = "held-out evaluation (eval.holdout or eval.data)"
                if self.is_control:
                    missing = "evaluation, or none within its cost limit"
                raise UserError(
                    f"{self.path} has no best checkpoint, as it has no {missing}. "
                    "Use --checkpoint last."
                )
            return best
        if str(which).isdecimal() and int(which) in steps:
            return int(which)
        raise UserError(
            f"{self.path} has no checkpoint {which}. Choose best, last, or one of the steps "
            f"{', '.join(map(str, steps))}."
        )
