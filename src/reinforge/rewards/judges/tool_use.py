"""Judges of what the policy gathered with its tools, whatever it then answered."""

from dataclasses import dataclass
from statistics import fmean

from reinforge.config.settings.base import Count
from reinforge.core.concurrency import gather
from reinforge.core.errors import UserError, where
from reinforge.core.records import Episode, Task
from reinforge.core.scores import Score, Status
from reinforge.rewards.judges.judge import ReplyJudge
from reinforge.rewards.judges.prompt_text import prompt_text
from reinforge.rewards.judges.questions import Answer, finished_text, verdict
from reinforge.rewards.judges.transcript import call_text, message_blocks, transcript_of
from reinforge.rewards.verifiers import NO_ANSWER
from reinforge.rewards.verifiers.text import f1
from reinforge.rewards.workers.dispatch import Workers

__all__ = ["judge_calls", "judge_evidence"]


@dataclass(kw_only=True)
class CallsJudge(ReplyJudge):
    """The share of the votes that find the tool calls complete. arXiv:2508.19598

    The judge sees the task, later observations, the calls and their results, and no other text of
    the policy's.
    """

    instructions: str = "Decide whether they gathered all that is needed to carry out the task."
    votes: Count = 1

    def attach(self, key: str, workers: Workers) -> None:
        super().attach(key, workers)
        if self.read != "completion":
            raise UserError(f"{key} reads the tool calls, and no reply. Remove {key}.read.")
        self._refuse_equal_votes(self.votes)

    async def _judge(self, episode: Episode, reply: str) -> Score:
        def read(answer: Answer) -> bool:
            return verdict(answer, "Complete", "yes|no").lower() == "yes"

        request = f"You are checking the tool calls that were made for a task. {self.instructions}"
        calls = {f"call{n}": call_text(call) for n, call in enumerate(episode.calls, 1)}
        transcript = transcript_of(episode)
        observations = [line for line in transcript.later if line[0] in ("system", "user")]
        blocks = self._task_blocks(transcript.task, episode.task) | message_blocks(observations)
        blocks |= calls or {"calls": "No tool was called."}
        form = "Give your reasons briefly. Then end with a line `Complete: yes` or `Complete: no`."
        votes = await gather(self._ask(request, blocks, form, read, n) for n in range(self.votes))
        return Score(fmean(votes))


@dataclass(kw_only=True)
class EvidenceJudge(ReplyJudge):
    """The F1 of the answer that another model gives from the reply's evidence. arXiv:2506.04185

    The evidence is what the reply's last <tag> holds.
    """

    tag: str = "evidence"

    def attach(self, key: str, workers: Workers) -> None:
        super().attach(key, workers)
        if self.reference is not None:
            raise UserError(f"{key} must not show its model the answer. Remove {key}.reference.")

    def check(self, task: Task) -> None:
        if (score := f1("", task.answer)).status is Status.ERROR:
            raise UserError(f"{self.key} needs an answer at {where(task)}: {score.detail}.")

    async def _judge(self, episode: Episode, reply: str) -> Score:
        _, opened, rest = reply.rpartition(f"<{self.tag}>")
        evidence, closed, _ = rest.partition(f"</{self.tag}>")
        if not (opened and closed and evidence.strip()):
            return NO_ANSWER
        # The system message tells the policy how to reply, and would mislead this model.
        prompt = [m for m in transcript_of(episode).opening if m["role"] != "system"]
        blocks = {"question": prompt_text(prompt), "evidence": evidence.strip()}
        request = "Answer the question from the evidence alone."
        form = "Reply with the answer in a few words, and nothing else."
        said = await self._ask(request, blocks, form, finished_text)
        return Score(f1(said, episode.task.answer).value, detail=f"it answered: {said:.200}")


judge_calls, judge_evidence = CallsJudge, EvidenceJudge
