"""Judges that read a whole group at once: to rank its replies, or to sort them by strategy."""

import hashlib
import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from reinforge.core.records import Episode
from reinforge.core.scores import Score
from reinforge.rewards.judges.judge import Judge, ungraded
from reinforge.rewards.judges.questions import Answer, NoVerdict, verdict
from reinforge.rewards.judges.transcript import Line, message_blocks, transcript_of
from reinforge.rewards.places import text_of
from reinforge.rewards.scorer import Progress
from reinforge.rewards.verifiers import NO_ANSWER

__all__ = ["judge_ranking", "judge_strategies"]

SAME_STRATEGY = "same_strategy"  # the component that says how many replies share a reply's


class GroupJudge(Judge):
    """Asks the model to sort the group's distinct replies into sets."""

    compares = True

    async def score(self, episodes: Sequence[Episode], progress: Progress) -> list[Score]:
        transcripts = [transcript_of(episode) for episode in episodes]
        shared = len({t.task for t in transcripts}) == 1  # an environment may open each its own way
        replies = [
            (text_of(episode, self.read), t.later if shared else (("task", t.task), *t.later))
            for episode, t in zip(episodes, transcripts, strict=True)
        ]
        # Judges favour some positions, and an order by hash makes that noise rather than bias.
        shown = sorted({reply for reply in replies if reply[0].strip()}, key=_digest)
        blocks = self._task_blocks(transcripts[0].task if shared else "", episodes[0].task)
        for n, (text, lines) in enumerate(shown, 1):
            blocks |= message_blocks(lines, f"reply{n}_") | {f"reply{n}": text}
        try:
            sets = await self._sets(blocks, len(shown)) if len(shown) > 1 else [[1]][: len(shown)]
        except NoVerdict as error:
            return [ungraded(error)] * len(episodes)
        set_of = {shown[n - 1]: index for index, members in enumerate(sets) for n in members}
        indices = [set_of.get(reply) for reply in replies]
        return [
            NO_ANSWER if index is None else self._score(index, len(sets), indices.count(index))
            for index in indices
        ]

    @abstractmethod
    async def _sets(self, blocks: Mapping[str, str], count: int) -> list[list[int]]: ...

    @abstractmethod
    def _score(self, index: int, sets: int, replies: int) -> Score:
        """Of a reply in set `index` of `sets`, which holds `replies` replies."""


@dataclass(kw_only=True)
class RankingJudge(GroupJudge):
    """(worst rank - rank) / (worst rank - 1): 1 for the best, 0 for the worst. arXiv:2601.23058"""

    instructions: str = "Prefer the replies that are more correct, complete and helpful."

    async def _sets(self, blocks: Mapping[str, str], count: int) -> list[list[int]]:
        return await self._ask(
            f"You are ranking {count} replies to one task. {self.instructions}",
            blocks,
            "Compare them briefly. Then end with a line `Ranking: ORDER`, where ORDER holds each "
            "reply's number once, best first, with > between them, or = between equals.",
            lambda answer: _partition(answer, "Ranking", ">", "=", count),
        )

    def _score(self, index: int, sets: int, replies: int) -> Score:
        value = 1 - index / (sets - 1) if sets > 1 else 1.0
        return Score(value, detail=f"rank {index + 1} of {sets}")


@dataclass(kw_only=True)
class StrategyJudge(GroupJudge):
    """Counts the replies that share each one's strategy, for `rarity_weighted`. Its value is 0."""

    instructions: str = "Go by the main idea of each, and ignore wording, notation and correctness."

    async def _sets(self, blocks: Mapping[str, str], count: int) -> list[list[int]]:
        return await self._ask(
            f"You are sorting {count} replies to one task by their strategy. {self.instructions}",
            blocks,
            "Name the strategies briefly. Then end with a line `Groups: SETS`, where SETS holds "
            "each reply's number once, with commas within a strategy and | between strategies.",
            lambda answer: _partition(answer, "Groups", "|", ",", count),
        )

    def _score(self, index: int, sets: int, replies: int) -> Score:
        components = {SAME_STRATEGY: float(replies), "strategies": float(sets)}
        return Score(0.0, detail=f"strategy {index + 1} of {sets}", components=components)


def _partition(
    answer: Answer, label: str, between: str, within: str, count: int
) -> list[list[int]]:
    number = r"(?:reply ?)?\d{1,6}"
    stated = verdict(answer, label, rf"{number}(?: ?[{between}{within}] ?{number})*")
    sets = [[int(n) for n in re.findall(r"\d+", each)] for each in stated.split(between)]
    if sorted(n for each in sets for n in each) != list(range(1, count + 1)):
        raise NoVerdict(f"the judge's {stated!r} does not name each of {count} replies once")
    return sets


def _digest(reply: tuple[str, Sequence[Line]]) -> bytes:
    text = reply[0] + "".join(role + said for role, said in reply[1])
    return hashlib.sha256(text.encode(errors="replace")).digest()


judge_ranking, judge_strategies = RankingJudge, StrategyJudge
