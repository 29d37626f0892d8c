"""Parts for `strategy.tasks` that spend replies where some, but not all, will pass.

`pass_rate` is the memory of a `track_pass_rate` part with that label. The work of a step does not
grow with the number of tasks.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from reinforge.config.part_info import needs
from reinforge.config.parts import Result
from reinforge.core.protocols import Signal
from reinforge.core.records import Episode, Task
from reinforge.core.seeds import derive_seed
from reinforge.objectives.ranges import Count, Margin, Share
from reinforge.strategies.rollouts import Rollouts
from reinforge.strategies.tasks.epochs import in_epochs
from reinforge.strategies.tasks.similarity import by_similarity, prompt_tail

__all__ = ["by_pass_rate", "by_predicted_pass_rate"]


@needs(warns={"retirement_shortfall": "reached `max_rounds`, and took tasks that are solved."})
def by_pass_rate(
    tasks: Sequence[Task],
    count: int,
    group_size: int,
    seed: int,
    shuffle: bool,
    weights: Mapping[str, Any],
    step: int,
    pass_rate: Mapping[str, float],
    state: dict[str, Any] | None,
    *,
    retire_at: Share | None = None,
    max_rounds: Count = 10,
    candidates: Count = 1,
    target: Share = 0.5,
    softness: Margin = 0.05,
    references: Annotated[int, Field(ge=0)] = 256,
    spread: Share = 0.0,
) -> Result:
    """Chooses tasks by how often their replies pass. Each of its three rules is off by default.

    Tasks whose rate has reached `retire_at` are skipped, for at most `max_rounds` rounds. Of
    `candidates` times as many as needed, those nearest `target` are taken, with odds of
    exp(-distance / softness). A `spread` of the replies goes to harder tasks. A new task's rate is
    guessed from similar ones among the last `references`. It reads a `track_pass_rate` part
    labelled `pass_rate`.
    """
    cursor, recent = (state["cursor"], state["recent"]) if state else (None, {})
    key = derive_seed(seed, "by_pass_rate", step, str(cursor))
    wanted, live, retired = count * candidates, list[Task](), list[Task]()
    for _ in range(max_rounds):
        more = wanted - len(live)
        offer = in_epochs(tasks, more, group_size, seed, shuffle, weights, step, cursor)
        cursor = offer.state
        for task, _ in offer.value:
            is_done = retire_at is not None and pass_rate.get(task.id, -1) >= retire_at
            (retired if is_done else live).append(task)
        if len(live) >= wanted:
            break
    shortfall = max(count - len(live), 0)
    pool = _distinct_first(live + retired[:shortfall], count)
    known = [(text, pass_rate[name]) for name, text in recent.items() if name in pass_rate]
    new = [task for task in pool if task.id not in pass_rate and (candidates > 1 or spread)]
    guessed = dict(zip((task.id for task in new), by_similarity(new, known, target), strict=True))
    rates = np.array([pass_rate.get(task.id, guessed.get(task.id, target)) for task in pool])
    taken = _nearest(rates, count, target, softness, key)
    chosen = [pool[index] for index in taken]
    texts = [*recent.items(), *((task.id, prompt_tail(task)) for task in chosen)]
    recent = dict(texts[max(len(texts) - references, 0) :])
    metrics = {"expected_pass_rate": float(rates[taken].mean()) if chosen else None}
    if retire_at is not None:
        metrics |= {"tasks_retired": len(retired), "retirement_shortfall": shortfall}
    pairs = list(zip(chosen, budgets(rates[taken], group_size, spread), strict=True))
    return Result(pairs, metrics, {"cursor": cursor, "recent": recent})


@needs(heads=["head"])
def by_predicted_pass_rate(
    tasks: Sequence[Task],
    count: int,
    group_size: int,
    seed: int,
    shuffle: bool,
    weights: Mapping[str, Any],
    step: int,
    rollouts: Rollouts,
    state: Any,
    *,
    head: str = "expected_reward",
    candidates: Count = 4,
    target: Share = 0.5,
    softness: Margin = 0.0,
) -> Result:
    """Of `candidates` times as many tasks as needed, those that a head on the prompt puts nearest
    `target`. It costs a forward pass over their prompts. arXiv:2602.12642
    """
    offer = in_epochs(tasks, count * candidates, group_size, seed, shuffle, weights, step, state)
    pool = _distinct_first([task for task, _ in offer.value], count)
    prompts = [Episode(task, (rollouts.prompt(task),)) for task in pool]
    expected = rollouts.signals(prompts, {head: Signal(head=head, at="prompt")})[head]
    rates = expected.flatten().double().cpu().numpy()
    taken = _nearest(rates, count, target, softness, derive_seed(seed, head, step, str(state)))
    metrics = {"expected_pass_rate": float(rates[taken].mean())}
    return Result([(pool[index], group_size) for index in taken], metrics, offer.state)


def _distinct_first(pool: list[Task], count: int) -> list[Task]:
    """Without the repeats that a new epoch brings, unless too few would be left."""
    distinct = list({task.id: task for task in pool}.values())
    return distinct if len(distinct) >= count else pool


def _nearest(rates: np.ndarray, count: int, target: float, softness: float, key: int) -> np.ndarray:
    """Indices, in order. Gumbel noise draws them without replacement."""
    noise = np.random.default_rng(key).gumbel(size=len(rates))
    return np.sort(np.argsort(abs(rates - target) - softness * noise, kind="stable")[:count])


def budgets(rates: np.ndarray, group_size: int, spread: float) -> list[int]:
    """Replies for each task, with the usual total. Each gets (1 - spread) of the usual number, and
    two if that is fewer; the rest go by rank, from 1 for the easiest. arXiv:2505.18573
    """
    least = min(max(round((1 - spread) * group_size), 2), group_size)
    ranks = (rates > rates[:, None]).sum(1) + ((rates == rates[:, None]).sum(1) + 1) / 2
    extra = (group_size - least) * len(rates)
    exact = extra * ranks / max(ranks.sum(), 1)
    whole = np.floor(exact).astype(int)
    whole[np.argsort(whole - exact, kind="stable")[: extra - whole.sum()]] += 1
    return (least + whole).tolist()
