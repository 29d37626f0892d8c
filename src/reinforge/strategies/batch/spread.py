"""A part for `strategy.batch` that keeps the tasks on which the policy is least settled."""

from statistics import stdev

from reinforge.config.parts import Result
from reinforge.core.records import Group
from reinforge.objectives.ranges import PositiveShare
from reinforge.rewards.metrics import mean

__all__ = ["most_varied_groups"]


def most_varied_groups(groups: list[Group], *, share: PositiveShare = 0.25) -> Result:
    """The `share` of the groups, and at least one, whose raw rewards have the largest standard
    deviation. Ties go to those drawn first. arXiv:2504.20073
    """
    spreads = [_spread(group) for group in groups]
    ranked = sorted(range(len(groups)), key=lambda index: -spreads[index])
    kept = sorted(ranked[: max(int(share * len(groups) + 1e-9), 1)])
    metrics = {"group_std": mean(spreads), "group_std_kept": mean(spreads[i] for i in kept)}
    return Result([groups[index] for index in kept], metrics)


def _spread(group: Group) -> float:
    rewards = [episode.reward for episode in group.episodes if episode.reward is not None]
    return stdev(rewards) if len(rewards) > 1 else 0.0
