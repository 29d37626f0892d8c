"""`math`: a reply's last answer against a reference."""

import re
from typing import Any

from reinforge.core.scores import Score, Status
from reinforge.rewards.verifiers import NO_ANSWER, Verifier
from reinforge.rewards.verifiers.cells import as_text
from reinforge.rewards.verifiers.math.extraction import Answer, reference_in, stated_in
from reinforge.rewards.verifiers.math.units import agree, split_unit
from reinforge.rewards.verifiers.math.values import (
    compare_plainly,
    is_unworked,
    number_in,
    readings,
)
from reinforge.rewards.verifiers.replies import marked

_LONGEST_EXPRESSION = 1000


def math(completion: str, answer: Any, prompt: Any = "") -> Score:
    """1 if the reply's last answer is mathematically equal to the reference, and worked out."""
    return _without_algebra(completion, answer, prompt) or _with_algebra(completion, answer)


def _without_algebra(completion: str, answer: Any, prompt: Any = "") -> Score | None:
    reference, given = reference_in(answer), stated_in(completion)
    if not reference.value or len(reference.value) > _LONGEST_EXPRESSION:
        problem = f"the reference {answer!r:.60} states no mathematical answer"
        return Score(None, Status.ERROR, problem)
    in_words = re.match("[A-Za-z]{2,}", reference.value)  # the same words answer "less than 5"
    if in_words and (marked(completion) or "").casefold() == as_text(answer).strip().casefold():
        return Score(1.0)
    if not given.value:
        return NO_ANSWER
    if len(given.value) > _LONGEST_EXPRESSION:
        return Score(0.0, detail="the answer is too long to compare")
    verdicts = [compare_plainly(reference=a, answer=b) for a, b in _pairs(reference, given)]
    if all(verdict is False for verdict in verdicts):
        return Score(0.0)
    asked = prompt if isinstance(prompt, str) else " ".join(str(m.get("content")) for m in prompt)
    if is_unworked(reference=reference.value, answer=given.value, question=asked):
        return Score(0.0, detail="a number is asked for, and the answer is an expression")
    return Score(1.0) if any(verdicts) else None


def _with_algebra(completion: str, answer: Any) -> Score:
    from reinforge.rewards.verifiers.math.symbolic import equivalent

    pairs = _pairs(reference_in(answer), stated_in(completion))
    undecided = [(a, b) for a, b in pairs if compare_plainly(reference=a, answer=b) is None]
    return Score(float(any(equivalent(reference=a, answer=b) for a, b in undecided)))


def _pairs(reference: Answer, given: Answer) -> list[tuple[str, str]]:
    """The readings of the two values, of which one must match. Empty if the units differ."""
    # "12m" is metres beside a unit, or in answer to a number. Otherwise it is a product.
    if reference.unit or (number_in(reference.value) and re.search(r"\d[mgL]$", given.value)):
        given = _with_letter_as_unit(given)
    if given.unit:
        reference = _with_letter_as_unit(reference)
    units = [f"percent {a.unit}" if a.value.endswith("%") else a.unit for a in (reference, given)]
    if not agree(*units):
        return []
    return [(a, b) for a in readings(reference.value) for b in readings(given.value)]


def _with_letter_as_unit(answer: Answer) -> Answer:
    value, unit = split_unit(answer.value, any_letter=True)
    return Answer(value, f"{unit} {answer.unit}".strip())


Verifier(
    math,
    quick=_without_algebra,
    ideal_reply=lambda task: f"\\boxed{{{reference_in(task.answer)}}}",
    preload="reinforge.rewards.verifiers.math.symbolic",
    stated_answer=lambda reply: str(stated_in(reply)),
).declare()
