"""The objective on given log-probabilities. Expected values are worked on paper."""

import math
import random

import pytest
import torch
from support import builders

from reinforge import Result
from reinforge.core.errors import UserError
from reinforge.core.records import Finish, Role

CONTEXT = builders.prompt([5])


def table(*groups, lengths=None, **columns):
    """Each group is a list of rewards. By default a reply is one token of log-probability -1."""
    lengths = iter(lengths or [1] * sum(map(len, groups)))
    data = builders.batch(
        *([builders.episode(CONTEXT, [6] * next(lengths), r) for r in g] for g in groups)
    )
    default = [[-1.0] * e.length for group in data.groups for e in group.episodes]
    return builders.Table(data, **{"logprob": default} | columns)


def advantages(advantage, *groups, lengths=None):
    """With this surrogate and no averaging, -dloss/dlogprob is the advantage."""
    method = builders.objective(
        "rloo", objective__advantage=advantage, objective__aggregate=lambda selected: selected * 1.0
    )
    ((_, gradient),) = table(*groups, lengths=lengths).losses(method)
    return [-row[0] if row else None for row in gradient]


@pytest.mark.parametrize(
    ("recipe", "weights"),
    [
        # Rewards 1, 0, 0, 0: centred 3/4 and -1/4, spread 1/2. Lengths 1, 2, 2, 3; the limit is 4.
        ("grpo", [1.5 / 4, -0.5 / 8, -0.5 / 8, -0.5 / 12]),
        ("dapo", [1.5 / 8, -0.5 / 8, -0.5 / 8, -0.5 / 8]),
        ("dr_grpo", [0.75 / 16, -0.25 / 16, -0.25 / 16, -0.25 / 16]),
        ("rloo", [1 / 4, -1 / 12, -1 / 12, -1 / 12]),
    ],
)
def test_each_recipe_weighs_tokens_as_its_formula_says(recipe, weights):
    method = builders.objective(recipe, rollout__max_tokens=4)
    ((_, gradient),) = table([1, 0, 0, 0], lengths=[1, 2, 2, 3]).losses(method)
    for row, weight in zip(gradient, weights, strict=True):
        assert row == pytest.approx([-weight] * len(row), rel=1e-5)


def test_dapo_clips_higher_and_only_on_the_side_that_the_advantage_favours():
    ratios = [0.7, 0.9, 1.25, 1.3]
    now = [[-1 + math.log(r) for r in ratios]] * 2
    data = table([1, 0], lengths=[4, 4], logprob=now, old_logprob=[[-1.0] * 4] * 2)
    _, (_, (winner, loser)) = data.losses(builders.objective("dapo", optim__epochs=2))
    scale = math.sqrt(0.5) / 8
    assert winner == pytest.approx([-scale * r for r in (0.7, 0.9, 1.25, 0)], rel=1e-5)
    assert loser == pytest.approx([scale * r for r in (0, 0.9, 1.25, 1.3)], rel=1e-5)


def negative_likelihood(logprob):
    return -logprob


FIT = {"objective__surrogate": "none", "objective__terms__fit": negative_likelihood}


@pytest.mark.parametrize("split", [False, True])
def test_one_denominator_serves_the_whole_update(split):
    data = table([0, 0], lengths=[1, 3], logprob=[[-4.0], [0.0] * 3])
    assert data.losses(builders.objective("dapo", **FIT), split)[0][0] == pytest.approx(1)


def test_each_update_has_its_own_denominator():
    data = table([0], [0], lengths=[1, 3], logprob=[[-4.0], [-1.0] * 3])
    method = builders.objective("dapo", optim__updates_per_batch=2, **FIT)
    assert [loss for loss, _ in data.losses(method)] == pytest.approx([4, 1])


@pytest.mark.parametrize("aggregate", ["token_mean", "sequence_mean", "group_token_mean"])
def test_what_leaves_the_sum_leaves_the_count(aggregate):
    kept, cut = (
        builders.episode(CONTEXT, [6] * 2, 0),
        builders.episode(CONTEXT, [6] * 8, 0, finish=Finish.LENGTH),
    )
    data = builders.Table(builders.batch([kept, cut]), logprob=[[-1.0] * 2, [-7.0] * 8])
    method = builders.objective(
        objective__select__a="finished_only", objective__aggregate=aggregate, **FIT
    )
    assert data.losses(method)[0][0] == pytest.approx(1)


def test_an_empty_mask_gives_zero():
    episodes = [builders.episode(CONTEXT, [6], reward, finish=Finish.LENGTH) for reward in (0, 1)]
    data = builders.Table(builders.batch(episodes), logprob=[[-1.0]] * 2)
    assert data.losses(builders.objective(objective__select__a="finished_only")) == [
        (0, [[0], [0]])
    ]


@pytest.mark.parametrize("rewards", [[1], [1, 1, 1, 1.000001], [0.1] * 3, [1e12 + 0.1] * 3])
def test_no_real_spread_gives_no_advantage(rewards):
    assert advantages("group_standardized", rewards) == [0] * len(rewards)


def test_groups_are_matched_by_identity_and_may_differ_in_size():
    assert advantages("group_centered", [1, 1, 1], [0]) == [0, 0, 0, 0]
    assert advantages("leave_one_out", [3, 0, 0], [5], [1, 0]) == [3, -1.5, -1.5, 0, 1, -1]
    assert advantages("leave_one_out", [0, 1], [0, 3, 0], [5]) == [-1, 1, -1.5, 3, -1.5, 0]


def test_a_reply_without_tokens_does_not_move_the_baseline():
    assert advantages("group_centered", [9, 1, 0], lengths=[0, 1, 1]) == [None, 0.5, -0.5]


def test_an_ungraded_reply_is_in_neither_baseline_nor_loss():
    assert advantages("group_centered", [-1, -1, None]) == [0, 0, 0]
    ((_, gradient),) = table([1, 0, None]).losses(builders.objective("rloo"))
    assert gradient == [[-0.5], [0.5], [0]]


def test_the_kl_of_a_very_unlikely_token_has_a_finite_gradient():
    data = table([0], logprob=[[-101.0]], ref_logprob=[[-1.0]])
    ((loss, gradient),) = data.losses(builders.objective(objective__terms__kl__weight=1))
    assert torch.tensor([loss, *gradient[0]], dtype=torch.float32).isfinite().all()


@pytest.mark.parametrize(
    ("estimator", "value"), [("k1", 0.5), ("k2", 0.125), ("k3", math.exp(-0.5) - 0.5)]
)
def test_kl_estimators(estimator, value):
    method = builders.objective(objective__terms__kl={"estimator": estimator, "weight": 2})
    assert table([0], ref_logprob=[[-1.5]]).losses(method)[0][0] == pytest.approx(2 * value)


def test_a_baseline_episode_counts_in_the_mean_and_gets_no_gradient():
    episodes = [
        builders.episode(CONTEXT, [6], 1),
        builders.episode(CONTEXT, [6], 0, role=Role.BASELINE),
    ]
    data = builders.Table(builders.batch(episodes), logprob=[[-1.0]] * 2)
    assert data.losses(builders.objective("rloo"))[0][1] == [[-1], [0]]


def test_a_skipped_episode_still_counts_in_the_denominator():
    assert table([1, 0], [1, 1]).losses(builders.objective("rloo"))[0][1] == [
        [-0.25],
        [0.25],
        [0],
        [0],
    ]


def test_a_surrogate_that_acts_without_an_advantage_is_not_skipped():
    method = builders.objective(objective__surrogate=lambda ratio, advantage, logprob: logprob)
    assert table([1, 1]).losses(method)[0][1] == [[-0.5], [-0.5]]


def test_a_users_part_gets_signals_settings_and_schedules():
    def favour_uncertain(advantage, entropy, *, strength: float = 0.5):
        return advantage * (1 + strength * entropy)

    ramp = {"name": favour_uncertain, "strength": {"steps": [0, 10], "values": [0, 1]}}
    method = builders.objective("rloo", objective__credit__uncertain=ramp)
    ((_, gradient),) = table([1, 0], entropy=[[2.0], [4.0]]).losses(method, step=5)
    assert gradient == [[-(1 + 1) / 2], [(1 + 2) / 2]]


def test_a_part_with_memory_gets_back_what_it_returned():
    def against_last_batch(reward, state):
        return Result(reward - (state or 0), {"baseline": state or 0}, reward.mean().item())

    method = builders.objective("rloo", objective__advantage=against_last_batch)
    assert [table([3]).losses(method)[0][1], table([5]).losses(method)[0][1]] == [[[-3]], [[-2]]]


def test_the_order_of_rows_changes_no_gradient():
    data = builders.random_batch()
    shuffled = builders.batch(
        *(random.Random(0).sample(g.episodes, len(g.episodes)) for g in data.groups[::-1])
    )
    gradients = []
    for version in (data, shuffled):
        episodes = [e for group in version.groups for e in group.episodes]
        given = builders.Table(version, logprob=[[-1.0] * e.length for e in episodes])
        gradients.append(dict(zip(episodes, given.losses(builders.objective())[0][1], strict=True)))
    assert gradients[0] == {e: pytest.approx(row) for e, row in gradients[1].items()}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"objective__advantage": "group_standardised"}, "Did you mean 'group_standardized'"),
        ({"objective__surrogate__hihg": 1}, r"objective\.surrogate\.hihg.*'high'"),
        ({"objective__surrogate__low": -1}, r"objective\.surrogate\.low = -1"),
        ({"objective__credit__a": lambda entrpy: entrpy}, "'entrpy'.*Did you mean 'entropy'"),
        ({"objective__advantage": "none"}, "asks for 'advantage'"),
        ({"objective__surrogate": "none"}, "has no loss"),
        ({"objective__terms__kl__weight": "much"}, r"objective\.terms\.kl\.weight"),
    ],
)
def test_a_bad_objective_is_refused_by_name(overrides, message):
    with pytest.raises(UserError, match=message):
        builders.objective(**overrides)


def test_a_part_that_returns_the_wrong_shape_is_named():
    method = builders.objective(objective__advantage=lambda reward: reward[:, 0])
    with pytest.raises(UserError, match=r"objective\.advantage.*shape \[2\]"):
        table([1, 0], lengths=[2, 2]).losses(method)


def test_an_idle_clip_is_named_with_the_setting_that_wakes_it():
    (sentence,) = builders.objective().inert_parts()
    assert "clip" in sentence and "optim.updates_per_batch" in sentence
    assert builders.objective(optim__epochs=2).inert_parts() == []


@pytest.mark.parametrize(
    ("placement", "expected"),
    [
        # k1 is (0.5, 1) and (2); the rewards are 1 and 0; the coefficient is 0.1.
        ("reward", [[0.85 + 0.2] * 2, [-0.2 - 0.85]]),
        ("advantage", [[1 - 0.15, 1 - 0.1], [-1 - 0.2]]),
        ("loss", [[1 - 0.1] * 2, [-1 - 0.1]]),
    ],
)
def test_a_term_goes_in_the_reward_the_advantage_or_the_loss(placement, expected):
    kl = {"estimator": "k1", "weight": 0.1, "placement": placement}
    data = table([1, 0], lengths=[2, 1], ref_logprob=[[-1.5, -2.0], [-3.0]])
    ((_, gradient),) = data.losses(builders.objective("rloo", objective__terms__kl=kl))
    assert gradient == [pytest.approx([-value / 2 for value in row]) for row in expected]


@pytest.mark.parametrize(("key", "loss"), [("where", 4), ("scale", 1)])
def test_where_narrows_a_terms_count_and_scale_does_not(key, loss):
    more = {
        "objective__statistics__short": lambda length: length < 2,
        f"objective__terms__fit__{key}": "short",
    }
    data = table([0, 0], lengths=[1, 3], logprob=[[-4.0], [-9.0] * 3])
    assert data.losses(builders.objective("dapo", **FIT, **more))[0][0] == pytest.approx(loss)


def test_phases_are_successive_updates_on_their_own_tokens():
    data = table([1, 0], lengths=[2, 1], logprob=[[-0.1, -2.0], [-3.0]])
    first, second = data.losses(builders.objective("rloo", objective__order="unlikely_first"))
    assert (first[1], second[1]) == ([[0, -0.5], [0.5]], [[-0.5, 0], [0]])


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [({}, [0, 0.25]), ({"objective__credit__a": "reward_to_go"}, [0.25] * 2)],
)
def test_rewards_placed_at_tokens_are_never_lost(overrides, expected):
    episodes = [builders.episode(CONTEXT, [6, 7], 0, token_rewards=own) for own in ((0, 0.5), None)]
    data = builders.Table(builders.batch(episodes), logprob=[[-1.0] * 2] * 2)
    ((_, gradient),) = data.losses(builders.objective("rloo", **overrides))
    assert gradient == [[-value for value in expected], [0, 0]]


def test_a_statistic_that_nothing_reads_is_named():
    method = builders.objective("m2po", objective__surrogate="unclipped")
    assert "objective.statistics.bounds" in method.inert_parts()[0]
