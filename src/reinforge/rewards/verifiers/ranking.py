"""Verifiers of a list of ids: `retrieval` and `ranking`."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal

from annotated_types import Ge, Gt, Le

from reinforge.core.cells import structured
from reinforge.core.scores import Score, Status
from reinforge.rewards.verifiers import NO_ANSWER, Verifier
from reinforge.rewards.verifiers.cells import BadRow, as_text, cell, reads_row
from reinforge.rewards.verifiers.replies import last_block, marked

__all__ = ["ranking", "retrieval"]

Metric = Literal["ndcg", "recall", "precision", "mrr", "map", "hit"]
Gains = Mapping[str, float]  # the relevant ids, each with its positive grade
RELEVANT = ("relevant", "relevant_ids", "relevant_docids", "qrels")
_LONGEST_LIST = 20_000  # characters


@reads_row
def retrieval(
    completion: str, *, metric: Metric = "ndcg", k: Annotated[int, Ge(1)] = 10, **row: Any
) -> Score:
    """A metric of the first k ids that the reply lists, as trec_eval defines it."""
    gains = gains_of(cell(row, *RELEVANT, "answer"))
    if not (listed := list(dict.fromkeys(_listed_in(completion)))):
        return NO_ANSWER
    return Score(METRICS[metric](listed[:k], gains, k))


@reads_row
def ranking(
    completion: str,
    answer: Any,
    *,
    k: Annotated[int, Ge(1)] = 10,
    recall_weight: float = 0.2,
    overlap_weight: float = 0.1,
    persistence: Annotated[float, Gt(0), Le(1)] = 1.0,
    malformed: float = -1.0,
    **row: Any,
) -> Score:
    """NDCG@k + 0.2 recall@k + 0.1 overlap with the reference order (ReasonRank, arXiv:2508.07050).

    A list that is not an order of all the candidates gets 0.
    """
    order, gains = _ids(answer), gains_of(cell(row, *RELEVANT))
    if len(order) < 2 or len(set(order)) != len(order):
        raise BadRow(f"the answer {answer!r:.60} is not an order, such as [2] > [3] > [1]")
    names = _ids(cell(row, "initial_list"))  # the documents that the prompt numbers from 1
    named = {str(number): name for number, name in enumerate(names, 1)}
    if not gains.keys() & {named.get(item, item) for item in order}:
        raise BadRow("none of the ids in the answer is `relevant`")
    if not (listed := _listed_in(completion)):
        return Score(malformed, Status.NO_ANSWER)
    if sorted(listed) != sorted(order):
        return Score(0.0, detail="it does not list each candidate once")
    top = [named.get(item, item) for item in listed[:k]]
    return Score(
        _ndcg(top, gains, k)
        + recall_weight * METRICS["recall"](top, gains, k)
        + overlap_weight * _overlap(listed, order, persistence)
    )


def _ndcg(top: Sequence[str], gains: Gains, k: int) -> float:
    def dcg(grades: Sequence[float]) -> float:
        return sum(grade / math.log2(rank + 1) for rank, grade in enumerate(grades, 1))

    return dcg([gains.get(item, 0) for item in top]) / dcg(sorted(gains.values())[::-1][:k])


def _ranks(top: Sequence[str], gains: Gains) -> list[int]:
    return [rank for rank, item in enumerate(top, 1) if item in gains]


METRICS: dict[str, Callable[[Sequence[str], Gains, int], float]] = {
    "ndcg": _ndcg,
    "recall": lambda top, gains, k: len(_ranks(top, gains)) / len(gains),
    "precision": lambda top, gains, k: len(_ranks(top, gains)) / k,
    "hit": lambda top, gains, k: float(bool(_ranks(top, gains))),
    "mrr": lambda top, gains, k: 1 / min(_ranks(top, gains), default=math.inf),
    "map": lambda top, gains, k: (
        sum(found / rank for found, rank in enumerate(_ranks(top, gains), 1)) / len(gains)
    ),
}


def _overlap(a: Sequence[str], b: Sequence[str], persistence: float) -> float:
    """Rank-biased overlap: the share common to both at depth d, averaged with weights p^d."""
    weights = [persistence**depth for depth in range(len(a))]
    shares = [len({*a[:depth]} & {*b[:depth]}) / depth for depth in range(1, len(a) + 1)]
    return sum(w * share for w, share in zip(weights, shares, strict=True)) / sum(weights)


def gains_of(value: Any) -> dict[str, float]:
    table = structured(value)
    try:
        graded = table if isinstance(table, Mapping) else dict.fromkeys(_ids(value), 1)
        if gains := {str(name): float(g) for name, g in graded.items() if float(g or 0) > 0}:
            return gains
    except (TypeError, ValueError):
        pass
    raise BadRow(f"the row needs `relevant` ids, as a list or a table of grades, not {value!r:.60}")


def _listed_in(reply: str) -> list[str]:
    """The marked answer, or else the last block or paragraph."""
    stated = marked(reply)
    if stated is None or not _ids(stated):
        stated = last_block(reply, ("json",)).rpartition("\n\n")[2]
    return _ids(stated[-_LONGEST_LIST:])


def _ids(value: Any) -> list[str]:
    """From a list, `[3] > [1]`, or single words between commas or lines. Prose has none."""
    items = structured(value)
    if not isinstance(items, list):
        text = as_text(value).strip().removesuffix(".")
        if bracketed := re.findall(r"\[([^\[\]\s,]+)\]", text):
            return bracketed
        pieces = re.split(r"[,;>\n]", re.sub(r"(?m)^(?:\d+[.)]|[-*]) +", "", text))
        items = [piece.strip(" \t\r[]\"'") for piece in pieces]
        items = [] if any(" " in item for item in items) else items
    return [text for item in items if (text := as_text(item).strip())]


Verifier(retrieval, retrieval, reads=RELEVANT).declare()
Verifier(ranking, ranking, reads=(*RELEVANT, "initial_list")).declare()
