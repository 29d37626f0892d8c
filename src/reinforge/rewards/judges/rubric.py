"""A rubric: weighted yes-or-no criteria, perhaps vetoes, each put to the judge or a verifier."""

import json
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError

from reinforge.core.concurrency import gather
from reinforge.core.errors import UserError, where
from reinforge.core.records import Episode, Task
from reinforge.core.scores import Score
from reinforge.rewards.functions import VerifierScorer, load_verifier
from reinforge.rewards.judges.judge import ReplyJudge
from reinforge.rewards.judges.questions import Answer, NoVerdict, verdict
from reinforge.rewards.judges.transcript import message_blocks, transcript_of
from reinforge.rewards.scorer import Progress
from reinforge.rewards.verifiers import NO_ANSWER
from reinforge.rewards.workers.dispatch import Workers

__all__ = ["judge_rubric"]

_Result = tuple[float, str]  # how far a criterion is met, and why


class Criterion(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    text: Annotated[
        str, Field(min_length=1, validation_alias=AliasChoices("text", "criterion", "description"))
    ]
    weight: Annotated[float, Field(validation_alias=AliasChoices("weight", "points"))] = 1.0
    veto: bool = False  # a reply that goes against it gets 0
    name: Annotated[str, Field(validation_alias=AliasChoices("name", "title"))] = ""
    # With these, the judge only copies out what `text` describes, and never sees `answer`.
    verifier: str | None = None
    answer: Any = None
    tags: Any = None  # published rubrics have them


@dataclass(kw_only=True)
class RubricJudge(ReplyJudge):
    """clip(sum of weight * met / sum of positive weights, 0, 1), or 0 on a veto. arXiv:2508.12790

    A criterion with a negative weight describes a fault.
    """

    rubric: list[Any] | None = None
    column: str = "rubric"  # holds each task's own, where `rubric` is not set

    def attach(self, key: str, workers: Workers) -> None:
        super().attach(key, workers)
        self._workers, self._verifiers = workers, dict[str, VerifierScorer]()
        self._shared = None if self.rubric is None else read_criteria(self.rubric, f"{key}.rubric")

    def check(self, task: Task) -> None:
        super().check(task)
        for criterion in self._rubric(task):
            if criterion.verifier is not None:
                self._verifier(criterion.verifier).check(_asking_for(criterion, task))

    async def _judge(self, episode: Episode, reply: str) -> Score:
        if not reply.strip():
            return NO_ANSWER
        rubric = self._rubric(episode.task)
        results = await gather(
            self._verified(c, episode, reply) if c.verifier else self._judged(c, episode, reply)
            for c in rubric
        )
        rows = [(c, met, why) for c, (met, why) in zip(rubric, results, strict=True)]
        vetoed = any(c.veto and (met > 0 if c.weight < 0 else met < 1) for c, met, _ in rows)
        share = sum(c.weight * met for c, met, _ in rows) / sum(max(c.weight, 0) for c in rubric)
        components = {"vetoed": float(vetoed)} if any(c.veto for c in rubric) else {}
        if self._shared:  # each task's own criteria would make a metric each
            components |= {c.name or f"criterion_{n}": m for n, (c, m, _) in enumerate(rows, 1)}
        return Score(
            0.0 if vetoed else min(max(share, 0.0), 1.0),
            detail="\n".join(f"[{met:g}] {c.text}: {why}" for c, met, why in rows),
            components=components,
        )

    async def _judged(self, criterion: Criterion, episode: Episode, reply: str) -> _Result:
        def read(answer: Answer) -> _Result:
            met = verdict(answer, "Verdict", "yes|no").lower() == "yes"
            return float(met), " ".join(answer.text.split())

        return await self._ask(
            "You are checking a reply to a task against one criterion.",
            self._context(episode) | {"reply": reply},
            f"Criterion: {criterion.text}\nIs this true of the reply? Give your reasons in a "
            "sentence or two. Then end with a line `Verdict: yes` or `Verdict: no`.",
            read,
        )

    async def _verified(self, criterion: Criterion, episode: Episode, reply: str) -> _Result:
        transcript = transcript_of(episode)
        stated = await self._ask(
            "You are copying one item out of a reply to a task. Do not solve the task.",
            {"task": transcript.task, **message_blocks(transcript.later), "reply": reply},
            f"Item: {criterion.text}\nEnd with a line `Stated: X`, where X is the item just as the "
            "reply gives it, or NOTHING if the reply does not give it.",
            lambda answer: verdict(answer, "Stated", r"(?<=[:\s])\S[^\n]*").strip(),
        )
        if stated.rstrip(".") == "NOTHING":
            return 0.0, "not stated"
        assert criterion.verifier is not None
        extract = Episode(_asking_for(criterion, episode.task), (), completion=stated)
        score = await self._verifier(criterion.verifier).score_one(extract, Progress())
        if score.value is None:
            raise NoVerdict(f"{criterion.verifier} gave no score: {score.detail}")
        return score.value, f"stated {stated}"

    def _rubric(self, task: Task) -> list[Criterion]:
        if self._shared is not None:
            return self._shared
        if not (cell := task.columns.get(self.column)):
            raise self._lacks(task, "rubric", self.column)
        return read_criteria(cell, f"{where(task)}, column {self.column!r}")

    def _verifier(self, name: str) -> VerifierScorer:
        if name not in self._verifiers:
            self._verifiers[name] = load_verifier(f"{self.key}.rubric", name, {}, self._workers)
        return self._verifiers[name]


def _asking_for(criterion: Criterion, task: Task) -> Task:
    return task if criterion.answer is None else replace(task, answer=criterion.answer)


def read_criteria(given: Any, origin: str) -> list[Criterion]:
    """From a list, from that list as JSON, or from a text with a criterion on each line."""
    if isinstance(given, str) and given.lstrip().startswith(("[{", '["', "[\n")):
        try:
            given = json.loads(given)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{origin}: the rubric is not valid JSON: {error}.") from None
    elif isinstance(given, str):
        given = [line.strip() for line in given.splitlines() if line.strip()]
    criteria = []
    for number, item in enumerate(given if isinstance(given, list | tuple) else [given], 1):
        # Parquet fills the keys that a criterion leaves out with nulls.
        table = item if isinstance(item, dict) else {"text": item}
        try:
            criterion = Criterion.model_validate({k: v for k, v in table.items() if v is not None})
        except ValidationError as error:
            problem = error.errors()[0]
            raise UserError(
                f"{origin}, criterion {number}: {problem['loc'][0]}: {problem['msg']}. A criterion "
                "is a text, or a table of text, weight, veto, name, verifier and answer."
            ) from None
        if criterion.answer is not None and criterion.verifier is None:
            raise UserError(f"{origin}, criterion {number}: an answer needs a verifier. Add one.")
        criteria.append(criterion)
    if not any(criterion.weight > 0 for criterion in criteria):
        raise UserError(f"{origin}: no criterion has a weight above 0. Add one.")
    return criteria


judge_rubric = RubricJudge
