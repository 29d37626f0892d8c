import json
from dataclasses import astuple
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
from support.ci_cases import in_ci

from reinforge.analysis import statistics
from reinforge.analysis.comparison.compare import compare
from reinforge.analysis.comparison.curves import profile
from reinforge.analysis.comparison.pairwise import judge_pairs
from reinforge.analysis.comparison.scaling_law import fit_sigmoid

PEER = json.loads(Path(__file__).with_name("rliable_expected.json").read_text())


def agrees(ours, theirs, noise):
    """Values are exact. The ends of intervals differ by the luck of the resampling."""
    assert ours[0] == pytest.approx(theirs[0], abs=1e-12)
    assert list(ours[1:]) == pytest.approx(theirs[1:], abs=noise)


def aggregates(scores):
    each = statistics.iqm, statistics.mean, statistics.median
    return np.stack([aggregate(scores) for aggregate in each], axis=-1)


def test_compare_agrees_with_rliable_on_the_same_table(tmp_path):
    lines = [
        f"{method},task{task},{seed},{score}"
        for method, table in PEER["scores"].items()
        for seed, row in enumerate(table)
        for task, score in enumerate(row)
    ]
    (tmp_path / "scores.csv").write_text("\n".join(["method,task,seed,score", *lines]))
    comparison = compare(tmp_path / "scores.csv")
    for method, expected in PEER["aggregates"].items():
        for name, theirs in expected.items():
            agrees(astuple(getattr(comparison.methods[method], name)), theirs, noise=0.003)
    agrees(astuple(comparison.pairs[0].improvement), PEER["improvement"], noise=0.01)


@pytest.mark.parametrize("method", PEER["scores"])
def test_profiles_agree_with_rliable(method):
    table = np.array(PEER["scores"][method])
    band = profile(list(table.T), np.array(PEER["thresholds"]))
    for *ours, theirs in zip(band.y, band.low, band.high, PEER["profiles"][method], strict=True):
        agrees(ours, theirs, noise=1.01 / table.size)  # shares move a run at a time


@pytest.mark.parametrize(
    ("seeds", "tasks", "least"),
    in_ci([(10, 1, 0.87), (10, 5, 0.9), (30, 1, 0.91), (30, 5, 0.92)], [(10, 1, 0.87)]),
)
def test_bootstrap_intervals_cover_the_truth_at_about_their_rate(seeds, tasks, least):
    centres = np.arange(tasks) - (tasks - 1) / 2  # symmetric, so every aggregate is truly 0
    draws = np.random.default_rng(0).normal(centres[:, None], 1, size=(2000, tasks, seeds))
    found = [statistics.bootstrap(aggregates, list(d), resamples=500) for d in draws]
    rates = np.mean([[e.low <= 0 <= e.high for e in row] for row in found], axis=0)
    print(f"{seeds} seeds, {tasks} tasks: IQM, mean and median covered {rates}")
    assert least <= rates.min() and rates.max() <= 0.97


@pytest.mark.parametrize(("seeds", "tasks"), in_ci([(3, 1), (3, 5), (8, 1), (8, 5)], [(3, 1)]))
def test_intervals_from_few_seeds_cover_the_truth(seeds, tasks):
    centres = np.arange(tasks) - (tasks - 1) / 2
    draws = np.random.default_rng(0).normal(centres[:, None], 1, size=(1000, tasks, seeds))
    found = [
        [*statistics.bootstrap(aggregates, list(d), resamples=300), statistics.t_interval(list(d))]
        for d in draws
    ]
    rates = np.mean([[e.low <= 0 <= e.high for e in row] for row in found], axis=0)
    print(f"{seeds} seeds, {tasks} tasks: IQM, mean, median and t-interval covered {rates}")
    assert rates.min() >= 0.93 and rates[-1] <= 0.97


@pytest.mark.parametrize(
    ("seeds", "tasks", "lead"), in_ci([(3, 1, 0), (3, 1, 2), (3, 5, 1), (8, 1, 2)], [(3, 1, 2)])
)
def test_the_chance_of_improvement_is_covered_with_few_seeds(seeds, tasks, lead):
    truth = scipy.stats.norm.cdf(lead / 2**0.5)
    draws = np.random.default_rng(0).normal(size=(400, 2, tasks, seeds))
    found = [statistics.improvement_interval(list(a + lead), list(b)) for a, b in draws]
    rate = np.mean([e.low <= truth <= e.high for e in found])
    print(f"{seeds} seeds, {tasks} tasks, a lead of {lead}: covered {rate}")
    assert rate >= 0.93


def test_winning_every_pair_of_runs_is_never_called_certain():
    runs = [np.arange(seeds, dtype=float) for seeds in (3, 10, 30)]
    lows = [statistics.improvement_interval([r + 100], [r]).low for r in runs]
    assert lows[0] < 0.5 < lows[1] < lows[2] < 1


def test_few_seeds_give_students_interval_for_a_mean_and_wilsons_for_a_profile():
    runs = np.array([0.7, 0.84, 0.88])
    student = scipy.stats.ttest_1samp(runs, 0).confidence_interval()
    (mean,) = statistics.bootstrap(statistics.mean, [runs])
    assert mean.interval == pytest.approx(list(student), abs=0.002)
    band = profile([runs], np.array([0.9, 0.85, 0.8, 0.6]))
    for above, ends in enumerate(zip(band.low, band.high, strict=True)):
        wilson = scipy.stats.binomtest(above, 3).proportion_ci(method="wilson")
        assert ends == pytest.approx(tuple(wilson), abs=1e-4)


def test_equal_methods_are_seldom_told_apart_however_many_pairs_there_are():
    draws = np.random.default_rng(0).normal(size=(200, 4, 1, 3))
    wrong = [any(p.better for p in judge_pairs(dict(zip("abcd", d, strict=True)))) for d in draws]
    print(f"wrong {np.mean(wrong):.3f}")
    assert np.mean(wrong) <= 0.06


def test_t_and_wilson_intervals_equal_scipys():
    a, b = np.array([0.1, 0.5, 0.4]), np.array([0.0, 0.1, 0.05, 0.2])
    welch = scipy.stats.ttest_ind(a, b, equal_var=False).confidence_interval(0.99)
    assert statistics.t_interval([a], [b], level=0.99).interval == pytest.approx(list(welch))
    student = scipy.stats.ttest_1samp(a, 0).confidence_interval()
    assert statistics.mean_over_tasks(list(a)).interval == pytest.approx(list(student))
    for passed in (0, 3, 20):
        wilson = scipy.stats.binomtest(passed, 20).proportion_ci(method="wilson")
        ours = statistics.mean_over_tasks([1.0] * passed + [0.0] * (20 - passed))
        assert ours.interval == pytest.approx(list(wilson))


def test_the_t_interval_over_tasks_is_not_widened_by_their_difficulty():
    # Each task's mean has variance 1/3, so the mean of two has 1/6, on 4 degrees of freedom.
    estimate = statistics.t_interval([np.array([0.0, 1, 2]), np.array([100.0, 101, 102])])
    assert (estimate.value, estimate.high - 51) == pytest.approx((51, 2.776445 / 6**0.5))


def curves(generator, reach, noise=0.01, seeds=3, between_seeds=0.0):
    x = np.linspace(0, reach, 25)
    share = x**2 / (x**2 + 3000.0**2)
    ceilings = generator.normal(0.7, between_seeds, seeds)
    return [(x, 0.1 + (c - 0.1) * share + generator.normal(0, noise, len(x))) for c in ceilings]


def test_the_fit_recovers_known_parameters():
    fit = fit_sigmoid(curves(np.random.default_rng(0), reach=12_000, noise=0))
    found = [e.value for e in (fit.start, fit.ceiling, fit.midpoint, fit.steepness)]
    assert found == pytest.approx([0.1, 0.7, 3000, 2], rel=1e-5)


@pytest.mark.parametrize(("seeds", "between_seeds"), in_ci([(1, 0), (5, 0.03)], [(1, 0)]))
def test_the_fits_intervals_cover_the_known_parameters(seeds, between_seeds):
    generator = np.random.default_rng(0)
    fits = [fit_sigmoid(curves(generator, 12_000, 0.01, seeds, between_seeds)) for _ in range(100)]
    for name, truth in (("ceiling", 0.7), ("midpoint", 3000), ("steepness", 2)):
        rate = np.mean([getattr(f, name).low <= truth <= getattr(f, name).high for f in fits])
        print(f"{name} covered {rate}")
        assert rate >= 0.88
    assert max(fit.ceiling.high - fit.ceiling.low for fit in fits) < 0.2


def test_the_fit_declines_where_the_data_do_not_fix_the_ceiling():
    generator, x = np.random.default_rng(0), np.arange(20.0)
    for _ in range(4):
        assert "ceiling" in fit_sigmoid(curves(generator, reach=1500)).declined
        assert fit_sigmoid([(x, generator.normal(0.5, 0.02, 20))]).ceiling is None
    for y in (0.01 * x, np.ones(20), 1 / (1 + x)):
        assert fit_sigmoid([(x, y)]).ceiling is None
    assert "8 evaluations" in fit_sigmoid([(x[:3], x[:3])]).declined
