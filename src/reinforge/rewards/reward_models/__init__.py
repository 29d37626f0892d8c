"""A Hugging Face classifier or reward model as a reward."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from reinforge.config.parts import Part
from reinforge.config.settings.base import Strings
from reinforge.core.concurrency import gather
from reinforge.core.errors import UserError, suggest
from reinforge.core.records import Episode, Task
from reinforge.core.scores import Place, Score
from reinforge.core.tracebacks import locate
from reinforge.rewards.judges.transcript import transcript_of
from reinforge.rewards.places import steps_of, text_of
from reinforge.rewards.scorer import BuiltInScorer, Progress
from reinforge.rewards.workers.calls import as_score, failure
from reinforge.rewards.workers.dispatch import Workers
from reinforge.rewards.workers.threads import Threads
from reinforge.runs.run import weights_of

if TYPE_CHECKING:
    from reinforge.rewards.reward_models.classifier import Outputs

__all__ = ["reward_model"]


@dataclass(kw_only=True)
class RewardModel(BuiltInScorer):
    """The output of a reward model, or a classifier's probability of `label`."""

    model: str  # a name, a folder or a run
    average_with: Strings | None = None  # further models, whose weights are averaged with its own
    label: str | None = None
    logit: bool = False  # the label's logit in place of its probability
    threshold: float | None = None  # 1 above this and else 0, in place of the value
    layout: Literal["chat", "pair", "joined", "closed", "reply"] | None = None
    read: Literal["completion", "full_reply"] = "completion"
    truncate: bool = False  # keep the end of a text that is too long, rather than fail
    steps: Annotated[str, Field(min_length=1)] | None = None  # a separator: score each step
    device: str = "auto"
    trust_remote_code: bool = False

    def attach(self, key: str, workers: Workers) -> None:
        super().attach(key, workers)
        self._thread, self._is_loaded = Threads(1), False
        self.dense: Part | None = None  # spreads its score over the reply's tokens

    async def prepare(self) -> None:
        if self._is_loaded:
            return
        names = [weights_of(name) for name in (self.model, *(self.average_with or ()))]
        from reinforge.rewards.reward_models.classifier import Classifier  # imports torch

        classifier = Classifier(self.key, names, self.device, self.trust_remote_code)
        labels = classifier.labels
        if (self.label is None and len(labels) > 1) or self.label not in (None, *labels):
            raise UserError(
                f"{self.key}.label must name the label of {self.model} to reward. "
                f"{suggest(self.label or '', labels)}"
            )
        if self.layout == "chat" and not classifier.has_template:
            raise UserError(f"{self.model} has no chat template. Change {self.key}.layout.")
        usual = "chat" if classifier.has_template else "pair" if len(labels) == 1 else "reply"
        self._classifier, self._layout = classifier, self.layout or classifier.layout or usual
        self._is_loaded = True
        if self.dense and not classifier.reads_last_token:
            raise UserError(
                f"{self.dense} needs a reward model that reads from left to right, and "
                f"{self.model} does not. Train one with --recipe reward_model."
            )
        if self.dense and self._layout == "pair":
            self._layout = self.layout or "joined"
        if self.dense and (self._layout == "pair" or self.steps or self.threshold is not None):
            raise UserError(
                f"{self.dense} spreads one score of one text. Unset steps, threshold and "
                f"layout=pair in {self.key}."
            )

    def check_vocabulary(self, name: str, vocabulary: Mapping[str, int]) -> None:
        """Rewards for tokens are for the policy's own. Call it after `prepare`."""
        theirs = self._classifier.vocabulary if self._is_loaded and self.dense else vocabulary
        if any(theirs.get(token) != index for token, index in vocabulary.items()):
            raise UserError(
                f"{self.key} ({self.model}) has another vocabulary than {name}: {len(theirs):,} "
                f"tokens against {len(vocabulary):,}. {self.dense} pays token by token, so train "
                "the reward model from a model of the policy's family, or use --recipe ppo."
            )

    async def score(self, episodes: Sequence[Episode], progress: Progress) -> list[Score]:
        await self.prepare()
        return await gather(self._score_in_thread(episode, progress.step) for episode in episodes)

    def close(self) -> None:
        self._thread.close(wait=True)

    async def _score_in_thread(self, episode: Episode, step: int) -> Score:
        try:
            return as_score(await self._thread.run(lambda _: self._score(episode, step)))
        except UserError as error:
            return failure(str(error))
        except Exception as error:  # such as a template that refuses, or a full device
            return failure(locate(error))

    def _score(self, episode: Episode, step: int) -> float | Score | list[Score]:
        seen = transcript_of(episode).as_chat(self._classifier.plain)
        task, reply = replace(episode.task, prompt=seen), text_of(episode, self.read)
        if self.dense and episode.pieces and reply.strip():
            return self._spread(self.dense, task, reply, step)
        if self.steps is None:
            return self._whole(task, reply)
        return [
            Score(self._whole(task, reply[:end]), place=Place.span(start, end, of=self.read))
            for start, end in steps_of(reply, self.steps)
        ]

    def _spread(self, dense: Part, task: Task, reply: str, step: int) -> Score:
        attends = "attention" in dense.inputs
        tokens = self._classifier.by_token(task, reply, self._layout, self.truncate, attends)
        scores = list(map(self._value, tokens.outputs))
        inputs = {"score": scores[-1], "prefix_scores": scores, "attention": tokens.attention}
        rewards, last = dense(inputs.__getitem__, step).value, Place.token(-1)
        placed = [
            Score(reward, place=Place.span(start, end, of=self.read) if start < end else last)
            for reward, (start, end) in zip(rewards, tokens.spans, strict=True)
        ]
        # Placed scores come on top of the whole one, which the objective pays at the last token.
        return Score(scores[-1], placed=(*placed, Score(-scores[-1], place=last)))

    def _whole(self, task: Task, reply: str) -> float:
        return self._value(self._classifier(task, reply, self._layout, self.truncate))

    def _value(self, outputs: Outputs) -> float:
        logits, probabilities = outputs
        index = 0 if self.label is None else self._classifier.labels.index(self.label)
        value = (logits if self.logit or self.label is None else probabilities)[index]
        return value if self.threshold is None else float(value > self.threshold)


reward_model = RewardModel
