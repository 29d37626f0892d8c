"""A control run's records, by the steps that its user counts, and what they say of its health."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from reinforge.analysis.diagnoses.diagnosis import Diagnosis
from reinforge.analysis.diagnoses.history import History, column, comparable, level
from reinforge.analysis.statistics import t_quantile
from reinforge.config.tables import read_toml
from reinforge.runs.files import Row
from reinforge.runs.run import Run

MEASURE = "mean_return"


@dataclass(frozen=True)
class ControlRecords:
    """In these rows `step` counts environment steps, or offline updates, and not rollouts."""

    metrics: list[Row]
    evals: list[Row]
    config: dict[str, Any]

    @classmethod
    def of(cls, run: Run) -> "ControlRecords":
        config = read_toml(run.config)
        stride = max(config["control"]["envs"], 1) * config["control"]["rollout_steps"]
        metrics, evals = (
            [row | {"step": row["step"] * stride} for row in rows]
            for rows in (run.metrics, run.evals)
        )
        return cls(metrics, list(map(_with_interval, evals)), config)

    @property
    def unit(self) -> str:
        return "environment steps" if self.config["control"]["envs"] else "updates"

    @property
    def evaluations(self) -> list[Row]:
        return comparable(self.evals, MEASURE)

    @property
    def diagnoses(self) -> list[Diagnosis]:
        if not self.metrics:
            return []
        return [*self._no_endings(), *self._over_limit(), *self._unlearned(), *self._trend()]

    def _no_endings(self) -> Iterator[Diagnosis]:
        envs, steps = self.config["control"]["envs"], self.metrics[-1]["step"]
        if envs and steps >= 5000 * envs and not column(self.metrics, "reward"):
            finding = f"none has in {steps // envs:,} steps of each environment."
            advice = "If they never do, give them a limit: --set env.max_episode_steps=1000."
            yield Diagnosis("no_endings", "no episode has ended", finding, advice)

    def _over_limit(self) -> Iterator[Diagnosis]:
        limit = self.config.get("constraint", {}).get("limit", math.inf)
        if (cost := level(History(self.metrics).latest, "cost")) > limit + abs(limit) / 10:
            finding = f"the latest episodes cost {cost:.3g} on average, and the limit is {limit:g}."
            advice = "Train for longer, or have constraint.multiplier raise the price faster."
            yield Diagnosis("over_limit", "over the cost limit", finding, advice)

    def _unlearned(self) -> Iterator[Diagnosis]:
        rounds = [row for row in self.metrics if row.get("preference_accuracy") is not None][-10:]
        if len(rounds) == 10 and (share := level(rounds, "preference_accuracy")) < 0.55:
            finding = f"it predicted {share:.0%} of the teacher's answers in the last 10 rounds."
            advice = "If the return is low too, raise preferences.per_round or preferences.updates."
            yield Diagnosis("guessing", "the learned reward is unsure", finding, advice, "note")

    def _trend(self) -> Iterator[Diagnosis]:
        if len(evals := self.evaluations) < 2:
            return
        first, last, best = evals[0], evals[-1], max(evals, key=lambda row: row[MEASURE])
        middle = evals[(len(evals) - 1) // 2]

        def change(before: Row) -> str:
            ends = (f"{row[MEASURE]:.4g} at step {row['step']:,}" for row in (before, last))
            return "the evaluated return went from {} to {}.".format(*ends)

        if _is_above(best, last):
            advice = "`--checkpoint best` has the earlier policy. If it recurs, lower optim.lr."
            yield Diagnosis("falling", "the return has fallen", change(best), advice)
        elif _is_above(last, middle) and last[MEASURE] > evals[-2][MEASURE]:
            yield Diagnosis("learning", "learning", change(middle), "More steps may help.", "good")
        elif _is_above(last, first):
            yield Diagnosis("levelled", "learned, then levelled off", change(first), kind="good")
        else:
            advice = " ".join(self._advice_for_stalling())
            yield Diagnosis("stalled", "no clear progress", change(first), advice, "note")

    def _advice_for_stalling(self) -> Iterator[str]:
        """Only those that this run has not taken already."""
        if not self.config["control"]["envs"]:
            yield "Try more steps, or data with better episodes."
        elif len(returns := column(self.metrics, "reward")) > 1 and len(set(returns)) == 1:
            yield (
                "Training episodes all earned the same, so there was nothing to learn from. If "
                "more can be earned, reward partial progress, or start from recorded episodes."
            )
        else:
            yield "Try more steps, or another optim.lr."
        if not self.config.get("network", {}).get("normalize"):
            yield "If observations are numbers of very different sizes, set network.normalize=true."
        if self.evaluations[-1].get("std_return"):
            yield "More eval.episodes would show a smaller change."


def _with_interval(row: Row) -> Row:
    if (count := row["episodes"]) < 2:
        return row
    half = t_quantile(count - 1) * row["std_return"] / math.sqrt(count - 1)
    return row | {f"{MEASURE}_interval": [row[MEASURE] - half, row[MEASURE] + half]}


def _is_above(one: Row, other: Row) -> bool:
    """By more than the noise of their episodes, and than a twentieth."""
    ends = (row.get(f"{MEASURE}_interval") or (0, 0) for row in (one, other))
    noise = math.hypot(*((high - low) / 2 for low, high in ends))
    return bool(one[MEASURE] - other[MEASURE] > max(noise, abs(other[MEASURE]) / 20))
