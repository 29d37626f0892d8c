"""Whether the data's own references pass their verifier. If one does not, no reply can."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

from reinforge.core.concurrency import gather
from reinforge.core.errors import UserError, where
from reinforge.core.records import Task
from reinforge.core.scores import Score, Status
from reinforge.rewards.functions import VerifierScorer

_AT_ONCE = 256
_SAMPLE = 256  # of references that only need to pass mostly, and cost a process each
_SHOWN = 3


def passes(score: Score) -> bool:
    return score.value is not None and score.value >= 1


def falls_short(score: Score) -> bool:
    return score.status is not Status.NOT_APPLICABLE and not passes(score)


@dataclass
class ReferenceCheck:
    """Counts the references that one verifier fails."""

    scorer: VerifierScorer
    checked: int = 0
    failed: int = 0
    _shown: list[str] = field(default_factory=list)

    @property
    def lenient(self) -> bool:
        return self.scorer.verifier.lenient

    @property
    def unusable(self) -> bool:
        return self.failed > (self.checked / 2 if self.lenient else 0)

    async def score(self, tasks: Sequence[Task]) -> list[Score]:
        """Scores the references of these tasks, and adds them to the counts."""
        scores = await gather(map(self.scorer.score_reference, tasks))
        for task, score in zip(tasks, scores, strict=True):
            self.checked += 1
            if falls_short(score):
                self.failed += 1
                if len(self._shown) < _SHOWN:
                    cause = f"{score.detail:.240}" or f"{task.answer!r:.60}"
                    self._shown.append(f"{where(task)} ({cause})")
        return scores

    def message(self) -> str:
        counted = f"{self.failed} of the {self.checked}"
        shown = "; ".join(self._shown) + ("; ..." if self.failed > len(self._shown) else "")
        if self.lenient:
            return (
                f"{self.scorer.part} fails {counted} reference solutions that were checked: "
                f"{shown}. Fix those rows or the reward's settings. `reinforge score` lists them."
            )
        return (
            f"{self.scorer.part} cannot use {counted} reference answers, so no reply could match "
            f"them: {shown}. Correct or remove those rows, or choose another column with "
            "--set data.answer_column=NAME."
        )


async def refuse_bad_references(scorer: VerifierScorer, tasks: Sequence[Task]) -> None:
    references = ReferenceCheck(scorer)
    if references.lenient and len(tasks) > _SAMPLE:
        tasks = [tasks[index * len(tasks) // _SAMPLE] for index in range(_SAMPLE)]
    for start in range(0, len(tasks), _AT_ONCE):
        await references.score(tasks[start : start + _AT_ONCE])
    if references.unusable:
        raise UserError(references.message())
    if references.failed:
        logging.getLogger("reinforge").warning("%s", references.message())
