"""Running stages in turn, each in a run folder of its own under stages/."""

import contextlib
import functools
import gc
import logging
import os
import shutil
from collections.abc import Callable, Iterator
from typing import Any

import tomli_w

from reinforge.config.migration import Defaults, format_1_defaults
from reinforge.config.resolve import laid_over, resolve
from reinforge.config.run_config import as_written, refuse_credentials
from reinforge.config.settings import Settings
from reinforge.config.stages import Stage, stages_of
from reinforge.config.tables import Tables, leaves
from reinforge.core.errors import Interrupted, ReinforgeError, UserError
from reinforge.data.identity import fingerprint
from reinforge.runs.claim import changed_settings, claim, failed_at_once, set_status
from reinforge.runs.files import atomic_folder, write_json, write_text
from reinforge.runs.lineage import changed_code
from reinforge.runs.run import FORMAT_VERSION, Run
from reinforge.training.arguments import FREE_ON_RESUME, kept_defaults, settings_from
from reinforge.training.planning.inputs import load_task_sets

Planned = list[tuple[Stage, dict[str, Any]]]
log = logging.getLogger("reinforge")


def train_stages(
    tables: Tables,
    run: Run,
    train: Callable[[Settings, Run], None],
    check: Callable[[Settings], None],
) -> None:
    """`train` runs one stage. `check` refuses bad settings in any of them, before one begins."""
    if run.exists and not run.stages and (run.metrics or run.checkpoints.steps()):
        raise UserError(f"{run.path} is a run without stages. Choose another --out.")
    refuse_credentials(written := as_written(tables))
    folder = run.path.resolve() / "stages"
    planned = stages_of(tables, folder)
    asked = {stage.name: _asked(stage, tables) for stage, _ in planned}
    done = _finished(run, asked)
    for stage, values in planned:
        if stage.name in done:
            settings = resolve(stage.filled(values), _defaults(run, stage))
            _refuse_changed_inputs(stage, settings, run)
    check_stages([pair for pair in planned if pair[0].name not in done], check)
    before = run.own_info.get("stages", {}) if run.exists else {}
    # A stage that has begun keeps its record until it has accepted any change.
    records = asked | {name: before[name] for name, each in run.stages.items() if each.exists}
    folder.mkdir(exist_ok=True)
    info = {"format_version": FORMAT_VERSION, "status": "running", "stages": records}
    info["first_format_version"] = _first_format(run)
    was, config = run.exists and run.own_info, run.path / "config.toml"
    saved = config.read_text("utf-8") if config.exists() else None
    write_json(run.path / "run.json", info)
    write_text(config, tomli_w.dumps(written))
    progressed = False
    try:
        for number, (stage, values) in enumerate(planned, 1):
            ending = ", is done." if stage.name in done else ""
            log.info("Stage %d of %d, %s%s", number, len(planned), stage.name, ending)
            if stage.name not in done:
                with claim(folder / stage.name, resume=True, quiet=True) as stage_run:
                    defaults = _defaults(run, stage)
                    with _naming(stage):
                        train(settings_from(stage.filled(values), defaults=defaults), stage_run)
                records[stage.name], progressed = asked[stage.name], True
                write_json(run.path / "run.json", info)
                gc.collect()
    except Interrupted:
        set_status(run, "interrupted")
        raise Interrupted(
            f"Stopped and saved in stage {stage.name}. To go on: "
            f"reinforge train --out {run.path} --resume"
        ) from None
    except Exception as error:
        if not any(
            stage_run.exists for stage_run in run.stages.values()
        ):  # so leave nothing behind
            for file in (run.path / "run.json", config):
                file.unlink()
            shutil.rmtree(folder)
        elif was and saved and not progressed and isinstance(error, UserError):
            write_json(run.path / "run.json", was)
            write_text(config, saved)
        else:
            set_status(run, "failed", error=str(error))
        raise
    if (last := Run(folder / planned[-1][0].name).model).is_dir():
        with atomic_folder(run.model) as aside:
            shutil.copytree(last, aside, copy_function=_link_or_copy, dirs_exist_ok=True)
    set_status(run, "finished")


def _first_format(run: Run) -> int:
    """The format that the run began in. A resume writes today's."""
    if not run.stages or failed_at_once(run):
        return FORMAT_VERSION
    return run.own_info.get("first_format_version", run.own_info["format_version"])


def _defaults(run: Run, stage: Stage) -> Defaults | None:
    """The defaults of the release that began the run, so that its stages hold out the same rows."""
    if kept := kept_defaults(run.stages[stage.name]):
        return kept
    if _first_format(run) > 1:
        return None
    hardware = [each.info["hardware"] for each in run.stages.values() if each.exists]
    return functools.partial(format_1_defaults, hardware=hardware)


def check_stages(planned: Planned, check: Callable[[Settings], None]) -> None:
    for stage, values in planned:
        with _naming(stage):
            check(stage.settings(values))


@contextlib.contextmanager
def _naming(stage: Stage) -> Iterator[None]:
    try:
        yield
    except ReinforgeError as error:
        error.args = (f"stages.{stage.name}: {error}",)
        raise


def _asked(stage: Stage, tables: Tables) -> dict[str, str]:
    """The stage's settings as they are written, to detect changes on resume."""
    whole: Tables = {}
    for layer in stage.layers:
        whole = laid_over(whole, layer, layer=True)
    shared = {f"shared:{k}": v for k, v in as_written(tables.get("shared") or {}).items()}
    written = ((key, str(value)) for key, value in leaves(as_written(whole)))
    return {key: str(shared.get(value, value)) for key, value in written}


def _finished(run: Run, asked: dict[str, dict[str, str]]) -> set[str]:
    """The stages to leave as they are. Only the latest one that has begun may be changed."""
    begun = {name: stage_run for name, stage_run in run.stages.items() if stage_run.exists}
    if list(asked)[: len(begun)] != list(begun):
        raise UserError(
            f"{run.path} has begun the stages {', '.join(begun)}, so they must come first. Put "
            "them back, or choose another --out."
        )
    done, free = set(), [key for key in FREE_ON_RESUME if not key.startswith(("model.", "data."))]
    free = [key for key in free if key not in ("steps", "epochs")] + ["model.device"]
    for name, stage_run in begun.items():
        changes = changed_settings(run.own_info["stages"][name], asked[name], free)
        if changes and name != list(begun)[-1]:
            raise UserError(
                f"Cannot resume {run.path}: the stage {name} is finished and later ones build on "
                f"it, and this has changed: {'; '.join(changes)}. Change a later stage alone, with "
                "--set stages.NAME.KEY=VALUE, or choose another --out."
            )
        if stage_run.status == "finished" and not changes:
            done.add(name)
    return done


def _refuse_changed_inputs(stage: Stage, settings: Settings, run: Run) -> None:
    """A finished stage's code and data must be unchanged, though they may have been deleted."""
    stage_run = run.stages[stage.name]
    changes = [f"the code in {file}" for file in changed_code(stage_run)]
    # With `drop`, the fingerprint is of the prompts that fit, which takes the model to tell.
    if settings.offline.examples or settings.data.overlong != "drop":
        with contextlib.suppress(UserError):
            trained = load_task_sets(settings).train
            if fingerprint(trained) != stage_run.info["data_fingerprint"]:
                changes.append("the training data")
    if changes:
        raise UserError(
            f"Cannot resume {run.path}: the stage {stage.name} is finished, and this has changed: "
            f"{'; '.join(changes)}. Undo the change, or choose another --out."
        )


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
