"""Parts for `strategy.batch` that steer the temperature, or the strength of guidance."""

import math

from reinforge.config.part_info import needs
from reinforge.config.parts import Result
from reinforge.core.records import Group
from reinforge.objectives.ranges import AboveOne, Count, Positive, PositiveShare, Share
from reinforge.rewards.metrics import mean
from reinforge.strategies.memory import Memory

__all__ = ["hold_entropy", "strength_by_reward_trend", "strength_for_pass_rate"]


@needs(warns={"temperature_at_bound": "cannot move the temperature further. Raise its `reach`."})
def hold_entropy(
    groups: list[Group],
    drawn: list[Group],
    sampling: Memory,
    state: dict[str, float] | None,
    *,
    target: Positive | None = None,
    rate: PositiveShare = 0.07,
    reach: AboveOne = 2.0,
) -> Result:
    """Adjusts the temperature T to keep the step's mean entropy H at `target`. arXiv:2505.18573

    T becomes T (1 + rate T log(target / H)), within a factor `reach` of its first value. `target`
    defaults to the first step's H.
    """
    draws = [t.draw for group in drawn for e in group.episodes for t in e.turns if t.draw]
    entropy = mean(h for draw in draws if draw.sampling.temperature for h in draw.entropies)
    now = sampling["temperature"]
    if entropy is None:
        return Result(groups)
    entropy = max(entropy, 1e-8)
    first = state or {"entropy": entropy, "temperature": now}
    wanted = now * (1 + rate * now * math.log((target or first["entropy"]) / entropy))
    bounded = min(max(wanted, first["temperature"] / reach), first["temperature"] * reach)
    sampling["temperature"] = bounded
    return Result(groups, {"temperature": now, "temperature_at_bound": bounded != wanted}, first)


@needs(explorer_settings=["strength"])
def strength_by_reward_trend(
    groups: list[Group],
    drawn: list[Group],
    explorer: Memory,
    state: list[float] | None,
    *,
    window: Count = 2,
) -> Result:
    """After `window` steps, the next multiplies strength by their mean reward over its own.

    So help fades as the reward rises, and grows as it falls: to 1, at a reward of 0.
    arXiv:2508.13023
    """
    earlier, strength = state or [], explorer["strength"]
    reward = mean(episode.reward for group in drawn for episode in group.episodes)
    if reward is None:
        return Result(groups)
    if len(earlier) < window:
        return Result(groups, {"strength": strength}, [*earlier, reward])
    if reward <= 0:
        explorer["strength"] = 1.0
    elif (before := sum(earlier) / len(earlier)) > 0:
        explorer["strength"] = min(strength * before / reward, 1.0)
    return Result(groups, {"strength": strength}, [])


@needs(explorer_settings=["strength"])
def strength_for_pass_rate(
    groups: list[Group],
    drawn: list[Group],
    explorer: Memory,
    *,
    target: Share = 0.5,
    rate: Share = 0.2,
    pass_mark: float = 1.0,
) -> Result:
    """Adjusts the explorer's `strength` by rate x (target - the share of guided replies that pass).

    It stays between 0 and 1. In a step with no guided reply, all replies count.
    """
    episodes = [episode for group in drawn for episode in group.episodes]
    watched = [episode for episode in episodes if episode.guidance] or episodes
    passed = mean(e.reward >= pass_mark for e in watched if e.reward is not None)
    strength = explorer["strength"]
    if passed is not None:
        explorer["strength"] = min(max(strength + rate * (target - passed), 0.0), 1.0)
    return Result(groups, {"strength": strength})
