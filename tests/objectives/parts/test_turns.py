"""Turn-level credit on real records. The expected values are worked on paper."""

import pytest
from support import builders

from reinforge.core.records import Author, Episode, Exchange, Group, Segment
from reinforge.objectives.frame import Frame
from reinforge.objectives.parts.select import outside_tag
from reinforge.strategies.batch.filters import most_varied_groups


def episode(lengths, rewards, outcome=0.0, observation=2, ends_observed=False):
    """`rewards` are the environment's, one per turn; `outcome` is another reward's."""
    leaf = builders.prompt([5, 6])
    for index, length in enumerate(lengths):
        leaf = Segment((7,) * length, Author.POLICY, leaf)
        if index + 1 < len(lengths) or ends_observed:
            leaf = Segment((9,) * observation, Author.ENVIRONMENT, leaf)
    exchanges = tuple(Exchange("", reward=reward) for reward in rewards)
    total = outcome + sum(filter(None, rewards))
    return Episode(builders.TASK, (leaf,), reward=total, exchanges=exchanges)


def advantages(*episodes, **settings):
    method = builders.objective("reinforce", **{f"objective__{k}": v for k, v in settings.items()})
    update = next(method.updates(builders.batch(episodes), 1, None))
    return [pytest.approx(update.trace[own]["advantage"], abs=1e-5) for own in episodes]


@pytest.mark.parametrize("observation", [1, 2, 50])
@pytest.mark.parametrize("part", ["turn_returns", "token_returns"])
def test_observations_neither_cut_nor_discount_nor_swallow_the_return(part, observation):
    split = episode([1, 1], [None, 1.0], observation=observation)
    assert advantages(split, advantage=part) == [[1, 1]]
    assert advantages(split, advantage={"name": part, "discount": 0.5}) == [[0.5, 1]]
    last_word = episode([2], [1.0], observation=observation, ends_observed=True)
    assert advantages(last_word, advantage=part) == [[1, 1]]


def test_turns_are_discounted_once_each_and_tokens_once_each():
    own = episode([2, 1, 2], [1.0, 0.0, 2.0], outcome=2.0)
    halved = {"discount": 0.5}
    assert advantages(own, advantage={"name": "turn_returns", **halved}) == [[2, 2, 2, 4, 4]]
    assert advantages(own, advantage={"name": "token_returns", **halved}) == [[0.75, 1.5, 1, 2, 4]]


def test_a_single_reply_is_one_turn():
    reply = builders.episode(builders.prompt([5]), [7, 8], reward=3.0)
    assert advantages(reply, advantage={"name": "turn_returns", "discount": 0.5}) == [[3, 3]]


def test_a_failure_that_farms_step_rewards_loses_only_behind_the_gate():
    farmer = episode([1] * 4, [0.5, 0.5, 0.5, 0.0])
    winner = episode([1, 1], [0.1, 0.0], outcome=1.0)
    z = 0.5**0.5
    assert advantages(farmer, winner, advantage="group_standardized") == [[z] * 4, [-z] * 2]
    assert advantages(farmer, winner, advantage="gated_standardized") == [[-z] * 4, [z] * 2]


@pytest.mark.checks_parts("outside_tag")
def test_text_inside_a_tag_is_left_out_even_if_the_tag_is_split_or_never_closed():
    pieces = ("a", "<info", "rmation>", "b", "</information>c", "d", "", "<information>", "e")
    reply = builders.episode(builders.prompt([5]), range(9), pieces=pieces)
    short = builders.episode(builders.prompt([5]), [1, 2], pieces=("<x>", "b"))
    frame = Frame([reply, short], [0, 0], 9, {})
    kept = outside_tag(frame["episodes"], frame["mask"]).int().tolist()
    assert kept == [[1, 1, 1, 0, 1, 1, 1, 1, 0], [1, 1, 0, 0, 0, 0, 0, 0, 0]]
    assert outside_tag(frame["episodes"], frame["mask"], tag="x")[1, :2].tolist() == [True, False]


def test_the_groups_with_the_most_varied_rewards_are_kept_in_their_order():
    rewards = [[1, 1, 1], [0, 1, 1], [None, 5], [0, 0.5], [0, 1], [1, 0, 1], [0, 0], [2, 2]]
    groups = [Group(tuple(Episode(builders.TASK, (), reward=r) for r in own)) for own in rewards]
    found = most_varied_groups(groups)
    assert found.value == [groups[1], groups[4]]
    assert found.metrics["group_std_kept"] == pytest.approx((3**-0.5 + 2**-0.5) / 2)
    assert most_varied_groups(groups[:2]).value == [groups[1]]
    assert most_varied_groups([]).value == []
