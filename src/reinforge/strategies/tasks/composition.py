"""A part for `strategy.tasks` that chains solved tasks into harder ones with known answers."""

import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from reinforge.config.part_info import needs
from reinforge.config.parts import Result
from reinforge.core.records import Task
from reinforge.core.seeds import derive_seed
from reinforge.objectives.ranges import Count, Share
from reinforge.strategies.tasks.epochs import in_epochs

__all__ = ["composed_when_solved"]

COMPOSED = "composed_of"  # the column of a composed task that holds its parts' ids
# A whole number that stands alone: not within a word, a decimal, a time, a power or a sum of money.
_NUMBER = re.compile(r"(?<![\w.,:^{$])\d{1,15}(?![\w%}]|[.,:]\d)")


def _longest(task: Task, _max_tokens: int, *, depth: int, **_: Any) -> Task:
    return _chained([_text(task)] * depth, [10**15] * (depth - 1), task)


@needs(
    longest_prompt=_longest,
    warns={
        "composition_shortfall": (
            "could not chain a solved task to `depth`. That takes a number in its "
            "prompt, and other solved tasks with whole numbers as answers."
        )
    },
)
def composed_when_solved(
    tasks: Sequence[Task],
    count: int,
    group_size: int,
    seed: int,
    shuffle: bool,
    weights: Mapping[str, Any],
    step: int,
    pass_rate: Mapping[str, float],
    state: Any,
    *,
    depth: Count = 2,
    solved_at: Share = 0.9,
    max_tries: Count = 32,
) -> Result:
    """Tasks in epochs. In one whose pass rate has reached `solved_at`, a number is replaced by
    another solved task's answer plus an offset, and so on to `depth` tasks. arXiv:2602.12036

    Those others must have whole numbers as answers. After `max_tries` random picks the chain stays
    as it is. `pass_rate` is the memory of a `track_pass_rate` part with that label.
    """
    offer = in_epochs(tasks, count, group_size, seed, shuffle, weights, step, state)
    rng = random.Random(derive_seed(seed, "compose", step, str(state)))

    def is_solved(task: Task) -> bool:
        return pass_rate.get(task.id, 0) >= solved_at

    def composed(last: Task) -> tuple[Task, int]:
        chain, texts, offsets = [last], [_text(last)], list[int]()
        for _ in range(max_tries):
            if len(chain) == depth or not (numbers := list(_NUMBER.finditer(texts[0]))):
                break
            other, number = rng.choice(tasks), rng.choice(numbers)
            if other in chain or not is_solved(other) or (value := _value(other)) is None:
                continue
            # Variables count from the last problem, so that those already placed keep their names.
            texts[0] = f"{texts[0][: number.start()]}N{len(chain)}{texts[0][number.end() :]}"
            chain, texts = [other, *chain], [_text(other), *texts]
            offsets = [int(number[0]) - value, *offsets]
        if not offsets:
            return last, 1
        ids = [task.id for task in chain]
        task = replace(last, id="+".join(ids), columns={**last.columns, COMPOSED: ids})
        return _chained(texts, offsets, task), len(chain)

    made = [composed(task) if is_solved(task) else (task, depth) for task, _ in offer.value]
    metrics = {
        "tasks_composed": sum(COMPOSED in task.columns for task, _ in made),
        "composition_shortfall": sum(length < depth for _, length in made),
    }
    return Result([(task, group_size) for task, _ in made], metrics, offer.state)


def _text(task: Task) -> str:
    return task.prompt if isinstance(task.prompt, str) else str(task.prompt[-1]["content"])


def _value(task: Task) -> int | None:
    text = str(task.answer).rpartition("####")[2].strip().replace(",", "")
    return int(text) if re.fullmatch(r"-?\d{1,15}", text) else None


def _chained(texts: Sequence[str], offsets: Sequence[int], task: Task) -> Task:
    problems = [f"Problem {number}: {text}" for number, text in enumerate(texts, 1)]
    for index, offset in enumerate(offsets):
        change = f"{'minus' if offset < 0 else 'plus'} {abs(offset)}"
        problems[index] += (
            f"\nLet N{len(offsets) - index} be the answer to problem {index + 1}, {change}."
        )
    text = "\n\n".join([*problems, f"Give the answer to problem {len(texts)}."])
    if isinstance(task.prompt, str):
        return replace(task, prompt=text)
    return replace(task, prompt=[*task.prompt[:-1], {**task.prompt[-1], "content": text}])
