"""The result of a comparison."""

from dataclasses import asdict, dataclass, field
from typing import Any

from reinforge.analysis.comparison.curves import Band
from reinforge.analysis.comparison.pairwise import Pair
from reinforge.analysis.comparison.run_scores import RunScore
from reinforge.analysis.comparison.scaling_law import Fit
from reinforge.analysis.statistics import Estimate


@dataclass(frozen=True)
class Summary:
    """One method. The intervals are the stratified bootstrap's."""

    seeds: int  # on the task that has fewest
    iqm: Estimate
    median: Estimate
    mean: Estimate
    cost: dict[str, float]  # of a whole run, on each axis

    def as_json(self) -> dict[str, Any]:
        found = self.iqm.as_json("iqm") | self.median.as_json("median") | self.mean.as_json("mean")
        return found | {"seeds": self.seeds, "cost": self.cost}


@dataclass(frozen=True)
class Comparison:
    verdict: str
    metric: str
    tasks: list[str]
    methods: dict[str, Summary]  # the highest score first
    few_seeds: bool  # if so, pairs and curves are means with t-intervals; else bootstrapped IQMs
    warnings: list[str]
    pairs: list[Pair] = field(repr=False)
    differences: dict[str, dict[str, str]] = field(repr=False)  # by setting, then method
    curves: dict[str, dict[str, Band]] = field(repr=False)  # by axis, then method
    profiles: dict[str, Band] = field(repr=False)
    fits: dict[str, dict[str, Fit]] = field(repr=False)  # by method, then task
    scores: list[RunScore] = field(repr=False)

    def as_json(self) -> dict[str, Any]:
        return {
            "methods": {name: summary.as_json() for name, summary in self.methods.items()},
            "verdict": self.verdict,
            "verdict_rests_on": "t-interval" if self.few_seeds else "bootstrap",
            "metric": self.metric,
            "tasks": self.tasks,
            "warnings": self.warnings,
            "pairs": [pair.as_json() for pair in self.pairs],
            "differences": self.differences,
            "fits": {m: {t: fit.as_json() for t, fit in on.items()} for m, on in self.fits.items()},
            "curves": {a: {m: asdict(b) for m, b in on.items()} for a, on in self.curves.items()},
            "profiles": {name: asdict(band) for name, band in self.profiles.items()},
        }
