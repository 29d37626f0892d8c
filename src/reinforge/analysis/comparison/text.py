"""A comparison as tables of plain text, for the terminal and the report."""

from reinforge.analysis.comparison.results import Comparison
from reinforge.analysis.comparison.run_scores import AXES
from reinforge.analysis.statistics import LEVEL
from reinforge.runs.progress import aligned, printable

Table = list[list[str]]  # the first row is the header


def tables(comparison: Comparison) -> dict[str, Table]:
    """The tables that have rows, by title."""
    level, tasks = f"{LEVEL:.0%}", comparison.tasks
    where = tasks[0] if len(tasks) == 1 else f"{len(tasks)} tasks"
    basis = f"means, with {level} t" if comparison.few_seeds else f"IQMs, with {level} bootstrap"
    joint = " that hold for all pairs at once" if len(comparison.pairs) > 1 else ""
    found = {
        f"{comparison.metric} on {where}, with {level} bootstrap intervals": methods(comparison),
        f"Differences in {basis} intervals{joint}": _pairs(comparison),
        "Sigmoid fit": _fits(comparison),
        "Settings and code that differ": _differences(comparison),
    }
    return {title: table for title, table in found.items() if len(table) > 1}


def as_text(comparison: Comparison) -> str:
    blocks = [f"{title}\n{aligned(table)}" for title, table in tables(comparison).items()]
    return printable("\n\n".join([*blocks, comparison.verdict]))


def methods(comparison: Comparison) -> Table:
    # On one task the median over tasks is the mean again.
    names = ["IQM", "mean"] if len(comparison.tasks) == 1 else ["IQM", "median", "mean"]
    table = [["method", "seeds", *names, *(axis for axis in AXES if axis in comparison.curves)]]
    for method, summary in comparison.methods.items():
        estimates = [f"{getattr(summary, name.lower())}" for name in names]
        costs = [f"{cost:,.0f}" for cost in summary.cost.values()]
        table.append([method, str(summary.seeds), *estimates, *costs])
    return table


def _pairs(comparison: Comparison) -> Table:
    table = [["A", "B", "A - B", "P(A beats B)", "better"]]
    for pair in comparison.pairs:
        numbers = f"{pair.difference:+.3f}", f"{pair.improvement:.2f}"
        table.append([pair.first, pair.second, *numbers, pair.better or "cannot tell"])
    return table


def _fits(comparison: Comparison) -> Table:
    table = [["method", "task", "midpoint", "steepness", "ceiling"]]
    for method, tasks in comparison.fits.items():
        for task, fit in tasks.items():
            cells = ["-", "-", f"none: {fit.declined}"]
            if fit.declined is None:
                cells = [f"{fit.midpoint:.3g}", f"{fit.steepness:.2f}", f"{fit.ceiling}"]
            table.append([method, task, *cells])
    return table


def _differences(comparison: Comparison) -> Table:
    """A row per value, which stays narrow however many methods there are."""
    table = [["setting", "value", "methods"]]
    for key, values in comparison.differences.items():
        if key == "recipe" and all(method == value for method, value in values.items()):
            continue
        for index, value in enumerate(dict.fromkeys(values.values())):
            users = [method for method, used in values.items() if used == value]
            table.append(["" if index else key, value, ", ".join(users)])
    return table
