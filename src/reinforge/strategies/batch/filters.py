"""Parts for `strategy.batch`: from the groups drawn to the groups trained on."""

from collections.abc import Awaitable, Callable

from reinforge.config.parts import Result
from reinforge.core.records import Group
from reinforge.objectives.ranges import Count

__all__ = ["drop_flat_groups", "refill_flat_groups"]


def drop_flat_groups(groups: list[Group]) -> list[Group]:
    """Keep the groups whose raw rewards differ."""
    return [group for group in groups if group.has_spread]


async def refill_flat_groups(
    groups: list[Group],
    draw: Callable[[int], Awaitable[list[Group]]],
    *,
    max_rounds: Count = 10,
) -> Result:
    """Replace groups with equal raw rewards by new tasks until the batch is full. arXiv:2503.14476

    After `max_rounds` rounds of sampling it trains on what it has, and reports the shortfall.
    """
    kept, rounds = drop_flat_groups(groups), 1
    while len(kept) < len(groups) and rounds < max_rounds:
        kept += drop_flat_groups(await draw(len(groups) - len(kept)))
        rounds += 1
    return Result(kept, {"refill_rounds": rounds, "refill_shortfall": len(groups) - len(kept)})
