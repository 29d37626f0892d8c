import dataclasses

import numpy as np
import pytest
from gymnasium import spaces
from scipy import integrate, stats

from reinforge.analysis.statistics import Estimate
from reinforge.control.datasets.dataset import Dataset
from reinforge.control.evaluation.actors import actor_for
from reinforge.control.evaluation.estimates import (
    ESTIMATORS,
    Estimates,
    PolicyEstimates,
    estimate_actors,
)
from reinforge.control.evaluation.importance import ImportanceWeights
from reinforge.core.errors import UserError

# Three states and an end, two actions. MOVES[state, action] is the chance of each next state.
MOVES = np.array(
    [
        [[0.7, 0.2, 0.0, 0.1], [0.1, 0.6, 0.3, 0.0]],
        [[0.5, 0.2, 0.1, 0.2], [0.0, 0.3, 0.7, 0.0]],
        [[0.3, 0.0, 0.6, 0.1], [0.2, 0.2, 0.2, 0.4]],
    ]
)
REWARDS = np.array([[0.0, -0.5], [0.5, 0.0], [2.0, 1.0]])
STARTS, HORIZON, DISCOUNT = [0.6, 0.4, 0.0], 5, 0.9
POLICIES = {"poor": ([0, 0, 1], 0.2), "best": ([1, 1, 0], 0.0), "fair": ([1, 1, 0], 0.6)}
BEHAVIOUR = [1, 0, 0], 0.8


def chances(greedy, noise):
    return np.eye(2)[greedy] * (1 - noise) + noise / 2


def exact(greedy, noise):
    values = np.zeros(4)
    for _ in range(HORIZON):
        values[:3] = (chances(greedy, noise) * (REWARDS + DISCOUNT * MOVES @ values)).sum(1)
    return STARTS @ values[:3]


def actor(greedy, noise):
    return actor_for(lambda states: np.array([*greedy, 0])[states], spaces.Discrete(2), noise)


def recorded(episodes, seed):
    generator, table, parts = np.random.default_rng(seed), chances(*BEHAVIOUR), []

    def draw(weights):
        return int(np.searchsorted(np.cumsum(weights), generator.random()))

    for _ in range(episodes):
        states, actions = [draw(STARTS)], []
        while len(actions) < HORIZON and states[-1] != 3:
            actions.append(draw(table[states[-1]]))
            states.append(draw(MOVES[states[-1], actions[-1]]))
        taken = states[:-1], actions
        own = np.array(states), np.array(actions), REWARDS[taken]
        parts.append(Dataset.of_episode(*own, states[-1] == 3, np.log(table[taken])))
    return Dataset.joined(parts)


def estimated(dataset, names=POLICIES):
    return estimate_actors(dataset, {n: actor(*POLICIES[n]) for n in names}, DISCOUNT, HORIZON)


def test_every_estimate_matches_the_exact_value_of_a_tabular_mdp():
    found = estimated(recorded(10_000, seed=0))
    assert (list(found.policies), found.ranked_by) == (["best", "fair", "poor"], "doubly_robust")
    assert found.behaviour.low < exact(*BEHAVIOUR) < found.behaviour.high
    for name, policy in POLICIES.items():
        for estimator in ESTIMATORS:
            own = getattr(found.policies[name], estimator)
            assert own.value == pytest.approx(exact(*policy), abs=(own.high - own.low) * 0.75)
            assert own.high - own.low < 0.5  # the policies are over 1 apart


def test_fitted_q_is_the_value_in_the_mdp_that_the_counts_describe():
    data = recorded(200, seed=1)
    counts = np.zeros((3, 2, 4))
    np.add.at(counts, (data.observations, data.actions, data.next_observations), 1)
    values = np.zeros(4)
    for _ in range(HORIZON):
        q = REWARDS + DISCOUNT * counts @ values / counts.sum(2)
        values[:3] = (chances(*POLICIES["fair"]) * q).sum(1)
    expected = values[[data.observations[rows.start] for rows in data.episodes]].mean()
    assert estimated(data, ["fair"]).policies["fair"].fitted_q.value == pytest.approx(expected)


def test_the_intervals_cover_the_exact_value_about_as_often_as_they_claim():
    every = [estimated(recorded(150, seed), ["fair"]).policies["fair"] for seed in range(20)]
    for estimator in ESTIMATORS:
        found = [getattr(own, estimator) for own in every]
        assert sum(own.low < exact(*POLICIES["fair"]) < own.high for own in found) >= 17


def test_policies_whose_intervals_overlap_are_not_called_better():
    ends = {"cql": (674, -193, 1542), "bc": (366, 358, 373), "random": (5, 1, 9)}
    each = {name: PolicyEstimates(fitted_q=Estimate(*row)) for name, row in ends.items()}
    found = Estimates(each, "fitted_q", Estimate(300), 1.0, 30, [])
    assert found.as_json()["undecided"] == [["cql", "bc"], ["cql", "random"]]
    assert found.verdicts == [
        "We cannot tell whether cql is better than bc, random.",
        "By fitted_q, bc is better than random.",
    ]


def test_episodes_without_noise_are_not_reweighted():
    noisy = recorded(100, seed=3)
    certain = Dataset.of_episode(
        np.zeros(3, int), np.zeros(2, int), np.zeros(2), False, np.zeros(2)
    )
    mixed, alone = (
        estimated(data, ["best"]).policies["best"]
        for data in (Dataset.joined([certain] * 100 + [noisy]), noisy)
    )
    assert mixed.importance_sampling == alone.importance_sampling


def test_reweighting_agrees_with_sums_worked_on_paper():
    def episode(*rewards):
        return Dataset.of_episode(
            np.zeros(len(rewards) + 1), np.zeros(len(rewards)), np.array(rewards), True
        )

    data = Dataset.joined([episode(1.0, 4.0), episode(3.0)])
    weights = ImportanceWeights.of(
        data, np.log([2, 1.5, 0.5]), discount=0.5
    )  # w: [2, 3] and [0.5, 0.5]
    assert weights.importance_sampling().value == pytest.approx((2 + 6 + 1.5) / 2)
    assert weights.weighted().value == pytest.approx(3.5 / 2.5 + 6 / 3.5)
    assert weights.effective_episodes == pytest.approx(3.5**2 / 9.25)
    robust = weights.doubly_robust(np.array([10.0, 20]), np.array([1.0, 0, -1]))
    assert robust.value == pytest.approx(15 + 1.5 / 2.5)


def test_long_episodes_neither_overflow_nor_pass_for_evidence():
    steps = np.zeros(2001), np.zeros(2000), np.ones(2000), False
    data = Dataset.joined([Dataset.of_episode(*steps)] * 2)
    weights = ImportanceWeights.of(data, np.repeat([1.0, 0.5], 2000), discount=1.0)
    assert weights.importance_sampling() is None
    assert weights.weighted().value == pytest.approx(2000)
    assert weights.effective_episodes == pytest.approx(1)
    assert ImportanceWeights.of(data, np.full(4000, -np.inf), 1.0).weighted() is None


def test_without_log_probabilities_fitted_q_ranks_and_a_warning_says_so():
    found = estimated(dataclasses.replace(recorded(300, seed=2), log_probs=None))
    assert (list(found.policies), found.ranked_by) == (["best", "fair", "poor"], "fitted_q")
    assert found.as_json()["policies"]["best"]["weighted"] is None
    assert "no action_log_probs" in found.warnings[0]
    with pytest.raises(UserError, match="one episode"):
        estimated(recorded(1, seed=0))


def test_continuous_noise_has_the_density_that_it_reports():
    space, seen = spaces.Box(10, 20, (1,)), np.zeros((5000, 1))
    noisy = actor_for(lambda rows: np.full((len(rows), 1), 19, np.float32), space, noise=0.4)
    peer = stats.truncnorm(-4.5, 0.5, loc=19, scale=2)
    actions = noisy.act(seen, np.random.default_rng(0))
    assert stats.kstest(actions[:, 0], peer.cdf).pvalue > 0.01
    assert noisy.log_probs(seen, actions) == pytest.approx(peer.logpdf(actions[:, 0]), abs=1e-5)
    uniform = actor_for(None, space, 0.0)
    density = lambda a: np.exp(uniform.log_probs(seen[:1], np.array([[a]])))[0]  # noqa: E731
    assert integrate.quad(density, 10, 20)[0] == pytest.approx(1)


def test_discrete_noise_keeps_to_the_space_and_to_its_probabilities():
    noisy = actor_for(lambda rows: np.full(len(rows), 6), spaces.Discrete(3, start=5), noise=0.3)
    actions, counts = np.unique(
        noisy.act(np.zeros(9000), np.random.default_rng(0)), return_counts=True
    )
    assert actions.tolist() == [5, 6, 7]
    assert counts / 9000 == pytest.approx([0.1, 0.8, 0.1], abs=0.015)
    assert np.exp(noisy.log_probs(np.zeros(3), actions)) == pytest.approx([0.1, 0.8, 0.1])
