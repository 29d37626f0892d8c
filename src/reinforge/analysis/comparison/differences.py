"""Which settings and user code tell runs apart."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from reinforge.config.migration import read_config
from reinforge.config.settings import ClusterSettings
from reinforge.config.tables import leaves
from reinforge.runs.run import Run

# The settings of a cluster that bear on the result, as they are without one.
_IN_ONE_PROCESS = {"max_staleness": 0, "engine": "builtin"}
# These say where or how safely a run is computed, and change its result only by rounding.
INCIDENTAL = (
    "resolved",
    "data.version",  # where it changes the tasks, their fingerprint tells
    "learner",
    "checkpoint",
    "tracking",
    "rollout.cache_gb",
    "model.device",
    "grading.workers",
    "grading.in_process",
    "eval.every",
    "control.device",
    "control.threads",
    *(f"cluster.{key}" for key in ClusterSettings.model_fields if key not in _IN_ONE_PROCESS),
)
_OPTIONAL = ("objective", "replay", "preferences")  # a control run may lack these whole tables
UNSET = "unset"
SOURCE = re.compile(r"data\.(mix\.[^.]+\.)?source|eval\.data")  # keys that say where data lies
_OF_A_REWARD = re.compile(r"(?:data\.mix\.([^.]+)\.)?reward\.([^.]+)\.(.+)")


def under(key: str, names: Iterable[str]) -> bool:
    """Whether a dotted key is one of `names`, or inside one."""
    return any(key == name or key.startswith(f"{name}.") for name in names)


def changes_metric(key: str, metric: str) -> bool:
    """Whether a change of this setting changes what the metric means."""
    if not (match := _OF_A_REWARD.fullmatch(key)):
        return key == "eval.pass_mark" and metric.startswith(("pass@", "majority"))
    source, label, option = match.groups()
    if metric.startswith("reward/"):  # one reward's own mean, before its weight
        logged = f"{source}_{label}" if source else label
        return metric.split("/")[1] == logged and option != "weight"
    return True


def settings_of(run: Run) -> dict[str, str]:
    """What decides a run's result, but for the seed. User code counts by its text, not its path."""
    settings = {
        key: str(value)
        for key, value in leaves(read_config(run.config))
        if not under(key, (*INCIDENTAL, "seed"))
        and (key.removeprefix("cluster."), value) not in _IN_ONE_PROCESS.items()
    }
    for key, code in run.info.get("code", {}).items():
        if not under(key, INCIDENTAL):
            settings[f"{key}.name"] = f"{code['label']} (code {code['digest'][:8]})"
    return settings


def differing(tables: Sequence[Mapping[str, Any]]) -> list[str]:
    """The keys whose values are not the same in every table."""
    keys = dict.fromkeys(key for table in tables for key in table)
    return [key for key in keys if any(t.get(key) != tables[0].get(key) for t in tables)]


def differences(runs: Sequence[tuple[str, str, Mapping[str, str]]]) -> dict[str, dict[str, str]]:
    """From each run's method, task and settings: each method's value of what differs on a task."""
    keys: dict[str, None] = {}
    for task in dict.fromkeys(task for _, task, _ in runs):
        tables = [settings for _, on, settings in runs if on == task]
        keys |= dict.fromkeys(
            key for key in differing(tables) if not _comes_with_table(key, tables)
        )
    values: dict[str, dict[str, dict[str, None]]] = {key: {} for key in keys}
    for method, _, settings in runs:
        for key in keys:
            values[key].setdefault(method, {})[settings.get(key, UNSET)] = None
    return {key: {m: " / ".join(seen) for m, seen in row.items()} for key, row in values.items()}


def _comes_with_table(key: str, tables: Sequence[Mapping[str, str]]) -> bool:
    """Whether the runs that have its table at all agree on it, so that it would only be clutter."""
    if (name := key.partition(".")[0]) not in _OPTIONAL:
        return False
    return len({run.get(key) for run in tables if any(under(k, (name,)) for k in run)}) == 1
