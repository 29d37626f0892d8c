"""The built-in generated tasks. Each makes one row, which the `math` reward can grade.

`episodes` alone has no answer: it is for environments.
"""

import operator
from collections.abc import Sequence
from random import Random
from typing import Any

__all__ = ["arithmetic", "episodes", "largest", "scheduling", "subsequence"]

Row = dict[str, Any]

_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_IN_A_BOX = r"End with their numbers in increasing order, separated by commas, inside \boxed{}."


def episodes(random: Random, difficulty: int) -> Row:
    """Only a number, for an environment that makes its own problems."""
    return {"prompt": f"Episode {random.randrange(10**9)}"}


def largest(random: Random, difficulty: int) -> Row:
    """The largest of `difficulty + 2` numbers, which gain a digit at every other level."""
    digits = 2 + (difficulty - 1) // 2
    numbers = random.sample(range(10 ** (digits - 1), 10**digits), difficulty + 2)
    prompt = f"Which is the largest of these numbers: {_listed(numbers)}?"
    return {"prompt": prompt, "answer": str(max(numbers))}


def arithmetic(random: Random, difficulty: int) -> Row:
    """`difficulty` operations on numbers below 100. Products come in at level 3."""
    signs = "+-" if difficulty < 3 else "+-*"

    def expression(operations: int) -> tuple[str, int]:
        if not operations:
            return str(number := random.randrange(100)), number
        left = random.randrange(operations)
        (a, x), (b, y) = expression(left), expression(operations - 1 - left)
        sign = random.choice(signs)
        return f"({a} {sign} {b})", _OPERATORS[sign](x, y)

    text, value = expression(difficulty)
    return {"prompt": f"What is {text[1:-1]}?", "answer": str(value)}


def scheduling(random: Random, difficulty: int) -> Row:
    """The largest set of `difficulty + 4` activities that do not overlap. Only one is largest."""
    while True:
        starts = [random.randrange(480, 1020, 5) for _ in range(difficulty + 4)]
        spans = [(start, start + random.randrange(10, 125, 5)) for start in starts]
        order = sorted(range(len(spans)), key=spans.__getitem__)
        chain = _only_longest_chain(order, spans)
        if 1 < len(chain) < len(spans):
            break
    table = "\n".join(f"{n}: {_clock(a)} to {_clock(b)}" for n, (a, b) in enumerate(spans, 1))
    return _choice(
        f"These activities need the same room. One may start just as another ends.\n{table}\n"
        "Choose as many as possible that do not overlap.",
        chain,
    )


def subsequence(random: Random, difficulty: int) -> Row:
    """The longest increasing subsequence of `difficulty + 4` values. Only one is longest."""
    while True:
        values = random.sample(range(1, 1000), difficulty + 4)
        chain = _only_longest_chain(range(len(values)), [(v, v) for v in values])
        if 1 < len(chain) < len(values):
            break
    table = "\n".join(f"{n}: {value}" for n, value in enumerate(values, 1))
    return _choice(
        f"Each row has a number and a value.\n{table}\n"
        "Choose as many rows as possible whose values strictly increase from top to bottom.",
        chain,
    )


def _only_longest_chain(order: Sequence[int], spans: Sequence[tuple[int, int]]) -> list[int]:
    """The longest run through `order` in which no span starts before the last has ended.

    It is empty if several tie.
    """
    best: list[tuple[list[int], int]] = []  # ending at each item: a longest chain, and how many
    for item in order:
        before = [(chain, n) for chain, n in best if spans[chain[-1]][1] <= spans[item][0]]
        chain, count = _longest(before or [([], 1)])
        best.append(([*chain, item], count))
    chain, count = _longest(best)
    return chain if count == 1 else []


def _longest(chains: list[tuple[list[int], int]]) -> tuple[list[int], int]:
    longest = max((chain for chain, _ in chains), key=len)
    return longest, sum(count for chain, count in chains if len(chain) == len(longest))


def _choice(question: str, chain: list[int]) -> Row:
    answer = _listed(sorted(index + 1 for index in chain))
    return {"prompt": f"{question} {_IN_A_BOX}", "answer": answer, "count": len(chain)}


def _listed(numbers: Sequence[int]) -> str:
    return ", ".join(map(str, numbers))


def _clock(minutes: int) -> str:
    return f"{minutes // 60:02}:{minutes % 60:02}"
