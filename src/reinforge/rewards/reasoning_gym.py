"""Reasoning Gym's own scorers, for the tasks of `reasoning_gym:NAME`."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

from reinforge.core.scores import Score, Status

__all__ = ["reasoning_gym"]

_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)


def reasoning_gym(
    completion: str,
    prompt: Any,
    metadata: Mapping[str, Any],
    answer: Any = None,
    difficulty: int | None = None,
) -> Score:
    """The task's own score, from 0 to 1, of the last `<answer>` block or else the whole reply."""
    given = (_TAGGED.findall(completion) or [completion])[-1].strip()
    if not given:
        return Score(0.0, Status.NO_ANSWER)
    question = prompt if isinstance(prompt, str) else prompt[-1]["content"]
    entry = {"question": question, "answer": answer, "metadata": metadata}
    return Score(float(_scorer(metadata["source_dataset"], difficulty)(given, entry)))


@functools.cache
def _scorer(name: str, difficulty: int | None) -> Callable[[str, dict[str, Any]], float]:
    """Some scorers read the task's configuration, such as the range of its numbers."""
    from reasoning_gym import factory

    kind, default = factory.DATASETS[name]
    if difficulty is None:
        return kind(default(size=1)).score_answer
    curriculum = factory.create_curriculum(name)
    curriculum.set_global_level(difficulty - 1)
    return kind(curriculum.generate_configuration({"size": 1})).score_answer
