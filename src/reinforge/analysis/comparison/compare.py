"""`compare`: statistics across runs, and what they allow one to say."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np

from reinforge.analysis import statistics
from reinforge.analysis.comparison.curves import learning_curve, profile, score_at, thresholds_for
from reinforge.analysis.comparison.differences import changes_metric, differences, differing
from reinforge.analysis.comparison.files import write_files
from reinforge.analysis.comparison.pairwise import has_few_seeds, judge_pairs, verdict
from reinforge.analysis.comparison.results import Comparison, Summary
from reinforge.analysis.comparison.run_scores import AXES, RunScore, find_runs, listed, score_runs
from reinforge.analysis.comparison.scaling_law import Fit, fit_sigmoid
from reinforge.analysis.comparison.score_table import read_scores
from reinforge.analysis.statistics import ENOUGH_SEEDS, Scores
from reinforge.config.keywords import called_from_python
from reinforge.core.errors import UserError, suggest
from reinforge.runs.files import PathLike

Grid = dict[str, dict[str, list[RunScore]]]  # by method, then task


@called_from_python
def compare(
    *sources: PathLike | Iterable[PathLike],
    metric: str | None = None,
    at_equal: str | None = None,
    fit: str | None = None,
    out: PathLike | None = None,
) -> Comparison:
    """Say which method is better, if the runs can tell, as `reinforge compare` does.

    `sources` are run folders, a study's folder, or CSV files with the columns method, task, seed
    and score. `metric` names a number of the held-out evaluations, such as "pass@4". `at_equal`
    scores the runs at the same "steps", "tokens" or "seconds" instead of at their ends, and `fit`
    fits a sigmoid to score against one of those. `out` is a folder for CSV, LaTeX and SVG files.

    The result has a `verdict` in words, each method's scores in `methods`, the differences in
    `pairs`, and any `warnings`. `as_json()` returns every figure.
    """
    groups = ([s] if isinstance(s, str | os.PathLike) else s for s in sources)
    paths = [Path(path).expanduser() for group in groups for path in group]
    scores, metric, warnings = _read(paths, metric)
    scores = _on_shared_tasks(_each_seed_once(scores, warnings), warnings)
    axes = [axis for axis in AXES if all(axis in run.spent for run in scores)]
    for option, axis in (("--at-equal", at_equal), ("--fit", fit)):
        if axis is not None and axis not in axes:
            hint = suggest(axis, axes) if axes else "Give run folders, which have a history."
            raise UserError(f"{option} {axis}: these scores have no such axis. {hint}")
    if at_equal:
        scores, metric = _at_equal(scores, at_equal), f"{metric} at equal {AXES[at_equal]}"
    warnings += _mismatches(scores, metric, bool(at_equal))
    comparison = _compared(scores, metric, axes, fit, warnings)
    if out is not None:
        write_files(comparison, Path(out).expanduser(), inputs=paths)
    return comparison


def _read(paths: Sequence[Path], metric: str | None) -> tuple[list[RunScore], str, list[str]]:
    if not paths:
        raise UserError("There is nothing to compare. Give run folders, or a CSV file of scores.")
    tabled = [score for path in paths if not path.is_dir() for score in read_scores(path)]
    if not (folders := [path for path in paths if path.is_dir()]):
        if metric is not None:
            raise UserError("--metric chooses among a run's numbers, and a CSV has one. Drop it.")
        return tabled, "score", []
    entries, of_the_study = find_runs(folders)
    scores, metric, warnings = score_runs(entries, metric or of_the_study)
    return scores + tabled, metric, warnings


def _each_seed_once(scores: Sequence[RunScore], warnings: list[str]) -> list[RunScore]:
    kept, repeats = dict[tuple[str, str, str], RunScore](), []
    for run in scores:
        if kept.setdefault((run.method, run.task, str(run.seed)), run) is not run:
            repeats.append(f"{run.method} on {run.task}, seed {run.seed}")
    if repeats:
        warnings.append(
            f"A seed is evidence only once, so repeats are left out: {listed(repeats)}."
        )
    return list(kept.values())


def _on_shared_tasks(scores: list[RunScore], warnings: list[str]) -> list[RunScore]:
    grid = _grid(scores)
    tasks = dict.fromkeys(run.task for run in scores)
    gaps = [(method, task) for task in tasks for method in grid if task not in grid[method]]
    shared = tasks.keys() - {task for _, task in gaps}
    lacking = listed(f"{method} has no score on {task}" for method, task in gaps)
    if not shared:
        raise UserError(
            f"The methods have no task in common: {lacking}. Compare runs that were trained on "
            "the same data, with the same tasks held out."
        )
    if gaps:
        warnings.append(f"Only the tasks that every method has are compared: {lacking}.")
    return [run for run in scores if run.task in shared]


def _at_equal(scores: Sequence[RunScore], axis: str) -> list[RunScore]:
    """Each run's score at the largest budget that all runs on its task reached."""
    budgets: dict[str, float] = {}
    for run in scores:
        budgets[run.task] = min(run.spent[axis][-1], budgets.get(run.task, np.inf))
    if late := [run for run in scores if run.spent[axis][0] > budgets[run.task]]:
        raise UserError(
            f"{late[0].method} was first scored after another run had ended, so they have no "
            f"budget of {AXES[axis]} in common. Drop --at-equal, or leave out the short run."
        )
    return [replace(run, score=float(score_at(run, axis, budgets[run.task]))) for run in scores]


def _mismatches(scores: Sequence[RunScore], metric: str, equal_budgets: bool) -> Iterator[str]:
    for task in dict.fromkeys(run.task for run in scores):
        runs = [run for run in scores if run.task == task and run.settings]
        keys = differing([run.settings for run in runs])
        if len({run.setup for run in runs}) > 1:
            yield f"On {task}, the runs differ in their held-out tasks or in how those are sampled."
        name = metric.partition(" at equal ")[0]
        if rewards := [key for key in keys if changes_metric(key, name)]:
            yield (
                f"On {task}, the runs differ in {listed(rewards)}, so their scores may not measure "
                "the same thing. Choose a reward that they share with --metric reward/LABEL."
            )
        if not equal_budgets and len({run.spent["steps"][-1] for run in runs}) > 1:
            yield f"On {task}, the runs differ in length. --at-equal steps compares them fairly."


def _grid(scores: Iterable[RunScore]) -> Grid:
    """Tasks and seeds are sorted, so that the order of the input changes nothing."""
    grid: Grid = {}
    for run in sorted(scores, key=lambda run: (run.method, run.task, str(run.seed))):
        grid.setdefault(run.method, {}).setdefault(run.task, []).append(run)
    return grid


def _compared(
    scores: list[RunScore], metric: str, axes: list[str], fit: str | None, warnings: list[str]
) -> Comparison:
    grid = _grid(scores)
    values: dict[str, Scores] = {
        method: [np.array([run.score for run in runs]) for runs in tasks.values()]
        for method, tasks in grid.items()
    }
    few = has_few_seeds(values)
    rank = statistics.mean if few else statistics.iqm
    values = dict(sorted(values.items(), key=lambda item: -float(rank(item[1]))))
    methods = {method: _summary(arrays, grid[method], axes) for method, arrays in values.items()}
    if (seeds := min(summary.seeds for summary in methods.values())) == 1:
        warnings.append("One seed shows nothing of how runs vary, so it gets no interval.")
    if few and any(summary.seeds > 1 for summary in methods.values()):
        warnings.append(
            f"With fewer than {ENOUGH_SEEDS} seeds (here {seeds}), the verdict rests on "
            "t-intervals of the difference in means."
        )
    pairs, thresholds = judge_pairs(values), thresholds_for([run.score for run in scores])
    return Comparison(
        verdict=verdict(list(values), pairs),
        metric=metric,
        tasks=sorted({run.task for run in scores}),
        methods=methods,
        few_seeds=few,
        warnings=warnings,
        pairs=pairs,
        differences=differences([(r.method, r.task, r.settings) for r in scores if r.settings]),
        curves={
            axis: {m: learning_curve(list(grid[m].values()), axis, few) for m in values}
            for axis in axes
        },
        profiles={method: profile(arrays, thresholds) for method, arrays in values.items()},
        fits={method: _fits(grid[method], fit) for method in values} if fit else {},
        scores=scores,
    )


def _summary(scores: Scores, tasks: Mapping[str, list[RunScore]], axes: list[str]) -> Summary:
    def aggregates(drawn: Scores) -> np.ndarray:
        each = statistics.iqm, statistics.median, statistics.mean
        return np.stack([aggregate(drawn) for aggregate in each], axis=-1)

    iqm, median, mean = statistics.bootstrap(aggregates, scores)
    cost = {a: fmean(run.spent[a][-1] for runs in tasks.values() for run in runs) for a in axes}
    return Summary(statistics.fewest_runs(scores), iqm, median, mean, cost)


def _fits(tasks: Mapping[str, list[RunScore]], axis: str) -> dict[str, Fit]:
    return {
        task: fit_sigmoid([(run.spent[axis], run.history) for run in runs])
        for task, runs in tasks.items()
    }
