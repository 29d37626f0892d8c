"""Guessing a number for a new task from the tasks whose prompts are most like its own."""

import functools
import itertools
import re
import zlib
from collections.abc import Sequence

import numpy as np

from reinforge.core.records import Task

_WIDTH = 2048  # of the hashed features
_CHARACTERS = 2000  # that are kept of a prompt
_SHARPNESS = 10.0


def prompt_tail(task: Task) -> str:
    """The end of its prompt, where a shared preamble is least likely to be."""
    prompt = task.prompt
    return (prompt if isinstance(prompt, str) else str(prompt[-1].get("content")))[-_CHARACTERS:]


def by_similarity(
    tasks: Sequence[Task], known: Sequence[tuple[str, float]], default: float
) -> list[float]:
    """The mean of the known (text, value) pairs' values, weighted by softmax(10 cosine).

    The cosine is between counts of words, word pairs and numbers' sizes, weighted by rarity.
    """
    if not tasks or not known:
        return [default] * len(tasks)
    texts, values = zip(*known, strict=True)
    keys = np.stack([_features(text) for text in texts])
    queries = np.stack([_features(prompt_tail(task)) for task in tasks])
    holders = (keys > 0).sum(0)  # a term that no known text has tells nothing
    rarity = np.log((1 + len(keys)) / (1 + holders)) * (holders > 0)
    keys, queries = (_unit(counts * rarity) for counts in (keys, queries))
    attention = np.exp(_SHARPNESS * queries @ keys.T)
    return (attention @ np.array(values) / attention.sum(1)).tolist()


@functools.lru_cache(maxsize=1024)
def _features(text: str) -> np.ndarray:
    words = re.findall(r"\d+|[^\W\d]+|\S", text.casefold())
    sizes = ["#" * len(word) for word in words if word.isdigit()]
    terms = [*words, *sizes, *map(" ".join, itertools.pairwise(words))]
    cells = [zlib.crc32(term.encode(errors="replace")) % _WIDTH for term in terms]
    return np.log1p(np.bincount(np.array(cells, dtype=int), minlength=_WIDTH))


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-12)
