"""The parts of `offline.prepare` and `dense_reward`, on values worked out on paper."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from support import builders

from reinforge.core.records import Group, Role, Task
from reinforge.rewards import dense
from reinforge.strategies import prepare


def group(*replies, prompt=1, **columns):
    """Each reply is its ids and its reward."""
    task, context = Task("t", "q", columns=columns), builders.prompt([prompt])
    return Group(tuple(replace(builders.episode(context, *reply), task=task) for reply in replies))


def ids(groups):
    return [[list(e.turns[0].ids) for e in g.episodes] for g in groups]


def shaped(groups):
    return [e.shaped for g in groups for e in g.episodes]


def test_best_replies_are_distinct_and_better_than_the_worst():
    groups = [group(([5], 1), ([6], 0), ([5], 1), ([7], 1)), group(([8], 0)), group(([9], 0.5))]
    assert ids(prepare.best_replies(groups)) == [[[5], [7]], [[9]]]
    assert ids(prepare.best_replies(groups, at_least=1, most=1)) == [[[5]]]
    assert ids(prepare.best_replies([group(([5], 1))])) == [[[5]]]
    assert prepare.best_replies([group(([5], 0))]) == []


def test_only_replies_below_the_top_level_get_a_marked_prompt():
    chat = SimpleNamespace(prompt=lambda task: builders.prompt(map(ord, task.prompt)))
    groups = [group(([5], 3), ([6], 2.5), ([7], 1.5), ([8], 0))]
    (marked,) = prepare.marked_by_return(groups, chat, levels=3, mark="{}")
    q, one, two = map(ord, "q12")
    paths = [episode.paths[0].path_ids for episode in marked.episodes]
    assert paths == [(1, 5), (1, 6), (q, one, 7), (q, two, 8)]


def test_leftovers_are_weighted_by_their_advantage():
    groups = [group(([5], 4), ([6], 0)), group(([7], 2), value=1), group(([8], 0))]
    assert shaped(prepare.above_prompt_value(groups, priority=False)) == [2, 1]
    assert shaped(prepare.above_prompt_value(groups)) == pytest.approx([4 / 1.5, 1 / 1.5])


def test_length_harmonized():
    # The mean length is 2: 2/1 - 1 + 2.5 = 3.5; 2/3 - 1 - 2.5 is clipped to -2; the others are 0.
    groups = [group(([5], 1), ([6] * 3, 0)), group(([5], 1), ([6], 1))]
    spread = ((3.5**2 + 2**2) / 4 - 0.375**2) ** 0.5
    expected = [(value - 0.375) / spread for value in (3.5, -2, 0, 0)]
    assert shaped(prepare.length_harmonized(groups)) == pytest.approx(expected)


def test_standardized_in_group_drops_flat_groups_and_clips():
    groups = [group(([5], 1), *[([6], 0)] * 9), group(([7], 1), ([8], 1))]
    assert shaped(prepare.standardized_in_group(groups)) == pytest.approx([2.5, *[-1 / 3] * 9])


def test_a_mismatched_reply_is_the_last_prompts():
    groups = [group(([10 + n], 1), prompt=n) for n in range(3)]
    baselines = [g.episodes[1] for g in prepare.with_mismatched_replies(groups)]
    assert [e.paths[0].path_ids for e in baselines] == [(0, 12), (1, 10), (2, 11)]
    assert {e.role for e in baselines} == {Role.BASELINE}


def test_dense_rewards():
    assert dense.prefix_differences(5, [1, 3, 2, 5]) == [2, -1, 3]
    assert dense.prefix_differences(5, [1, 3, 2, 5], share=0.5) == [1, -0.5, 4]
    assert dense.attention_shares(8, [0.1, 0.3, 0.1], share=0.5) == pytest.approx([0.8, 2.4, 4.8])
