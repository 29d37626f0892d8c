"""Drawing and grading, once, the replies that the data lacks. A run keeps them in its folder."""

import contextlib
import functools
import gc
import logging
import shutil
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from reinforge.core import images
from reinforge.core.concurrency import gather
from reinforge.core.records import Episode, Finish, Group, Role
from reinforge.data.conversation import OfflineReply
from reinforge.data.examples import Example
from reinforge.models.text.chat import Chat
from reinforge.models.text.demonstrations import with_text
from reinforge.runs.files import Row, read_rows, write_rows
from reinforge.strategies.rollouts import Rollouts
from reinforge.strategies.sources.batch_plan import BatchPlan
from reinforge.strategies.sources.rollout_source import RolloutSource
from reinforge.training.offline.encoder import stored
from reinforge.training.planning.backend import Placement
from reinforge.training.planning.source import RunInputs

AT_ONCE = 64  # prompts; a run that is stopped loses at most these
log = logging.getLogger("reinforge")


@dataclass(frozen=True)
class Collector:
    inputs: RunInputs
    chat: Chat  # the policy's
    writer: Placement | None  # the model that draws
    keeps_ids: bool  # the writer reads prompts as the policy does
    scores_pairs: bool  # labelled replies need scores too

    def is_pending(self, example: Example) -> bool:
        if not example.replies:
            return True
        kind = self.inputs.settings.offline.examples
        if kind == "demonstrations" or not self.inputs.rewards.rewards:
            return False
        unscored = [reply for reply in example.replies if reply.score is None]
        return any(reply.role is Role.TRAINED or self.scores_pairs for reply in unscored)

    async def complete(
        self, sets: Sequence[Sequence[Example]], files: Sequence[Path | None]
    ) -> list[list[Example]]:
        """Each set with its replies and scores, from its file if that has been written."""
        with contextlib.ExitStack() as stack:
            completed, writing = [], functools.cache(lambda: self._load_writer(stack))
            for examples, file in zip(sets, files, strict=True):
                pending, rows = list(filter(self.is_pending, examples)), []
                if pending and file and file.exists():
                    rows = read_rows(file)
                elif pending:
                    rows = await self._collect(pending, file, writing)
                completed.append(_with_rows(examples, rows))
        writing.cache_clear()
        gc.collect()
        return completed

    def _load_writer(self, stack: contextlib.ExitStack) -> Rollouts:
        assert self.writer is not None
        sampler = stack.enter_context(self.inputs.backend.sampler(self.writer))
        return self.writer.policy.rollouts(sampler, self.inputs.rewards)

    async def _collect(
        self, examples: list[Example], file: Path | None, writing: Callable[[], Rollouts]
    ) -> list[Row]:
        rows, parts = list[Row](), file and file.with_suffix(".parts")
        for number, start in enumerate(range(0, len(examples), AT_ONCE), 1):
            some, part = examples[start : start + AT_ONCE], parts and parts / f"{number}.jsonl"
            if part and part.exists():
                rows += read_rows(part)
                continue
            new = await self._graded([example for example in some if example.replies])
            if unanswered := [example for example in some if not example.replies]:
                new += await self._drawn(unanswered, writing())
            if part:
                part.parent.mkdir(parents=True, exist_ok=True)
                write_rows(part, new)
            rows += new
            log.info("Collected replies to %d of %d prompts.", start + len(some), len(examples))
        if file and parts:
            write_rows(file, rows)
            shutil.rmtree(parts)
        return rows

    async def _graded(self, examples: list[Example]) -> list[Row]:
        async def graded(example: Example) -> list[Row]:
            texts = [reply.text for reply in example.replies]
            episodes = tuple(with_text(Episode(example, ()), text, self.chat) for text in texts)
            group = await self.inputs.rewards.grade(Group(episodes), shape=False)
            return [_row(example, t, e) for t, e in zip(texts, group.episodes, strict=True)]

        return [row for rows in await gather(map(graded, examples)) for row in rows]

    async def _drawn(self, examples: list[Example], rollouts: Rollouts) -> list[Row]:
        inputs, keyed = self.inputs, rollouts.under("fixed", examples[0].id)
        plan = BatchPlan.of(inputs.settings)
        once = replace(plan, prompts=len(examples), shuffle=False, weights={})
        source = RolloutSource(examples, inputs.method.strategy, keyed, inputs.rewards, once)
        batch = await source.next(1)
        by_id, rows = {example.id: example for example in examples}, []
        for group in batch.groups:
            for episode in group.episodes:
                if episode.role is Role.BASELINE or episode.finish is Finish.CRASH:
                    continue
                example = by_id[episode.task.id]
                row = _row(example, self._text(episode), episode) | {"finish": episode.finish}
                if self.keeps_ids:
                    prompt = None if rollouts.episode_runner else self.chat.prompt(example)
                    row["segments"] = stored(episode, prompt)
                rows.append(row)
        return rows

    def _text(self, episode: Episode) -> str:
        opening, closing = self.chat.reasoning_tags
        if not episode.reasoning:
            return episode.completion
        return opening + episode.reasoning + closing * episode.answered + episode.completion


def _row(example: Example, text: str, episode: Episode) -> Row:
    """It also serves as a row of data for another run."""
    task = {"task": example.id, "prompt": example.prompt, "answer": example.answer}
    if places := images.places_in(str(example.prompt)):
        task["image"] = places
    if example.template_args:
        task["chat_template_kwargs"] = example.template_args
    return task | {"completion": text, "reward": episode.reward}


def _with_rows(examples: Sequence[Example], rows: Sequence[Row]) -> list[Example]:
    by_task = defaultdict(list)
    for row in rows:
        by_task[row["task"]].append(row)

    def completed(example: Example, found: list[Row]) -> Example:
        if example.replies:
            scored = zip(example.replies, found, strict=True)
            replies = [replace(reply, score=row["reward"]) for reply, row in scored]
        else:
            replies = [
                OfflineReply(
                    row["completion"],
                    score=row["reward"],
                    cut=row["finish"] == Finish.LENGTH,
                    segments=row.get("segments", ()),
                )
                for row in found
            ]
        return replace(example, replies=tuple(replies))

    return [completed(e, by_task[e.id]) if e.id in by_task else e for e in examples]
