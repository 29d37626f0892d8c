"""Settings that come from an earlier run, to resume it or to repeat it."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from reinforge.config.lookup import file_of
from reinforge.config.recipes import Family, load_recipe
from reinforge.config.resolve import RESOLVED, file_layer
from reinforge.config.run_config import digest_of
from reinforge.config.tables import Tables, part_tables
from reinforge.runs.run import Run

log = logging.getLogger("reinforge")


def run_layer(run: Run, family: Family = "language", *, as_it_ran: bool = False) -> Tables:
    """A run's settings. Its copies of the user's files stand in for those that are gone.

    With `as_it_ran`, they also stand in for those that have changed.
    """
    run.require(family)
    code, tables = run.info["code"], file_layer(run.config)
    for key, part in part_tables(tables):
        file, saved = file_of(part["name"]), code.get(key, {})
        if file is None or not saved.get("copy"):
            continue
        copy = run.home.resolve() / saved["copy"]
        if not file.exists() or (as_it_ran and _changed(file, _digests(run, saved))):
            log.info("%s has changed or is gone; using the run's copy.", file)
            part["name"] = f"{copy}:{saved['label']}"
    return tables


def changed_code(run: Run) -> list[Path]:
    """The user's files that are no longer as the run had them."""
    code, changed = run.info["code"], []
    for key, part in part_tables(file_layer(run.config)):
        file, saved = file_of(part["name"]), code.get(key, {})
        if file and file.exists() and saved.get("copy"):
            # A function that was passed from Python counts by its own text, and not by its file's.
            digests = _digests(run, saved)
            is_by_file = saved["digest"] in digests.values()
            changed += [f for f in _changed(file, digests) if is_by_file or f != file]
    return list(dict.fromkeys(changed))


def config_layer(path: Path, family: Family = "language") -> Tables:
    run = Run(path.parent)
    if run.exists and path.name == run.config.name and not run.stages:
        return run_layer(run, family, as_it_ran=True)
    return file_layer(path)


def resumed_layers(run: Run, given: Sequence[Tables], family: Family = "language") -> list[Tables]:
    """What lies under the settings that are given, when `run` is resumed."""
    layers = [run_layer(run, family)]
    # A recipe file that is named again is read again, so that an edit to it is noticed.
    named = [layer["recipe"] for layer in given if "recipe" in layer and RESOLVED not in layer]
    if named and str(named[-1]).endswith(".toml"):
        layers.append(load_recipe(named[-1], family).tables)
    return layers


def _digests(run: Run, saved: dict[str, Any]) -> dict[str, str]:
    """Of a part's file and then of the modules that it imported, by their names."""
    copy = run.home / saved["copy"]
    return saved.get("files") or {copy.name: digest_of(copy)}


def _changed(file: Path, digests: dict[str, str]) -> list[Path]:
    files = [file, *(file.parent / name for name in list(digests)[1:])]
    pairs = zip(files, digests.values(), strict=True)
    return [path for path, digest in pairs if not path.exists() or digest_of(path) != digest]
