"""Planning a run on fixed replies: who writes those that are missing, and what is left to learn."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from reinforge.config.parts import Part
from reinforge.config.settings import ModelSettings, Settings
from reinforge.config.slots import SLOTS
from reinforge.core import virtual_tokens
from reinforge.core.errors import UserError
from reinforge.core.records import Group, Role, Task
from reinforge.data.dropped import counted, nothing_left
from reinforge.data.examples import Example
from reinforge.data.sources import name_of
from reinforge.models.loading.classifiers import refuse_unless_classifier
from reinforge.models.memory.workload import Workload
from reinforge.models.text.dialogue import Dialogue
from reinforge.rewards.grader import Grader
from reinforge.runs.driver import Outcome
from reinforge.runs.interrupts import run_to_end
from reinforge.runs.progress import number, printable
from reinforge.runs.run import weights_of
from reinforge.strategies.rollouts import Rollouts
from reinforge.strategies.sources.batch_plan import BatchPlan
from reinforge.strategies.sources.fixed_source import FixedSource
from reinforge.training.offline.collector import AT_ONCE, Collector
from reinforge.training.offline.encoder import Encoder, longest_path
from reinforge.training.offline.refusals import (
    check_unused_settings,
    refuse_method,
    refuse_without_scores,
)
from reinforge.training.planning.backend import Placement
from reinforge.training.planning.inputs import TaskSets, is_scored_by_reward
from reinforge.training.planning.method import Method
from reinforge.training.planning.policy import PolicyPlan, plan_policy
from reinforge.training.planning.requirements import at_their_longest
from reinforge.training.planning.source import ReplyFiles, RunInputs, SourceSize

log = logging.getLogger("reinforge")


@dataclass(frozen=True)
class OfflinePlan:
    inputs: RunInputs
    policy: PolicyPlan
    tasks: TaskSets
    parts: list[Part]
    collector: Collector
    examples: tuple[list[Example], list[Example]]  # to train on, and to measure the loss on
    dropped: Counter[str]  # of those to train on, by cause
    is_ready: bool = False  # the groups below are made
    groups: list[Group] = field(default_factory=list)
    held_out_groups: list[Group] = field(default_factory=list)
    uncollected: int = 0  # examples that `for_one_batch` has left out

    @staticmethod
    def check_settings(settings: Settings, method: Method, rewards: Grader) -> None:
        refuse_method(settings, method.objective)

    @classmethod
    def of(cls, inputs: RunInputs, tasks: TaskSets) -> Self:
        settings, rewards, objective = inputs.settings, inputs.rewards, inputs.method.objective
        offline, samples = settings.offline, is_scored_by_reward(settings, tasks.held_out)
        policy, (fitting,) = plan_policy(
            settings,
            [tasks.held_out if samples else []],
            inputs.env_factory,
            hardware_for=inputs.backend.hardware,
            aux_spec=inputs.method.aux_spec,
        )
        tasks = replace(tasks, held_out=fitting or tasks.held_out)
        parts = [
            SLOTS["offline.prepare"].load(spec, f"offline.prepare.{label}")
            for label, spec in offline.prepare.items()
        ]
        if offline.reward_head:
            refuse_unless_classifier(policy.source)
        train, held_out = _examples(tasks.train), _examples([] if samples else tasks.held_out)
        if not rewards.rewards and offline.examples != "demonstrations":
            refuse_without_scores(settings, [*train, *held_out], objective)
        writer, alike = None, False
        if unanswered := [example for example in (*train, *held_out) if not example.replies]:
            writer, ids = _plan_writer(inputs, unanswered)
            train = [example for example in train if example.replies or example.id in ids]
            held_out = [example for example in held_out if example.replies or example.id in ids]
            alike = writer.policy.source.tokenizer_digest == policy.source.tokenizer_digest
            if writer.policy.episode_runner and (offline.reward_head or not alike):
                raise UserError(
                    "Episodes of many turns can train only a policy with the tokenizer and chat "
                    "template of the model that wrote them. Choose such a teacher, or remove "
                    "--tool, --env and --agent."
                )
        else:
            check_unused_settings(settings, samples)
        scores_pairs = offline.examples == "scored" or objective.needs_reward
        collector = Collector(inputs, policy.chat, writer, alike, scores_pairs)
        plan = cls(inputs, policy, tasks, parts, collector, (train, held_out), tasks.dropped)
        if plan._must_collect:
            return plan
        if rewards.rewards and not samples:
            log.info("The reward is not used, as this run has no reply to grade.")
        return plan.prepared((None, None))

    @property
    def size(self) -> SourceSize:
        train = len(self.groups if self.is_ready else self.examples[0])
        return SourceSize("examples", train, len(self.held_out_groups or self.tasks.held_out))

    @property
    def workload(self) -> Workload:
        """Until the replies are known, it allows only for evaluation."""
        samples = is_scored_by_reward(self.inputs.settings, self.tasks.held_out)
        work = replace(self.policy.workload, samples=samples, on_policy=False)
        if not self.is_ready:
            return work if samples else replace(work, prompt_tokens=0, reply_tokens=1, longest=1)
        groups = [*self.groups, *self.held_out_groups]
        lengths = [(longest_path(e), e.length) for group in groups for e in group.episodes]
        longest = max(whole for whole, _ in lengths)
        context = min(max(max(whole - reply for whole, reply in lengths), 0), longest - 1)
        longest = max(longest, work.longest * samples)
        replies = max(len(group.episodes) for group in groups)
        return replace(
            work,
            replies=replies,
            prompt_tokens=context,
            reply_tokens=longest - context,
            longest=longest,
        )

    @property
    def identity(self) -> dict[str, str]:
        writer = self.inputs.settings.offline.teacher and self.collector.writer
        return {"teacher": writer.policy.source.revision} if writer else {}

    @property
    def details(self) -> dict[str, Any]:
        return {"examples": len(self.groups), "dropped": dict(self.dropped)}

    @property
    def _must_collect(self) -> bool:
        return any(map(self.collector.is_pending, [*self.examples[0], *self.examples[1]]))

    def prepared(self, files: ReplyFiles, has_trained: bool = False) -> Self:
        if self.is_ready:
            return self
        train, held_out = self.examples
        is_gone = files[0] and not files[0].exists()
        if has_trained and is_gone and any(map(self.collector.is_pending, train)):
            raise UserError(f"{files[0]} is gone, and the run has trained on it. Restore it.")
        if self._must_collect:
            train, held_out = run_to_end(self.collector.complete(self.examples, files))
        data, dropped = self.inputs.settings.data, Counter(self.dropped)
        return replace(
            self,
            is_ready=True,
            dropped=dropped,
            groups=self._groups(train, "the mix" if data.mix else name_of(data.source), dropped),
            held_out_groups=self._groups(held_out, "the held-out data", Counter()),
        )

    def open(self, rollouts: Rollouts, steps: int) -> FixedSource:
        return FixedSource(self.groups, BatchPlan.of(self.inputs.settings, steps))

    def for_one_batch(self) -> Self:
        if self.is_ready:
            return self
        train, count = self.examples[0], self.inputs.settings.rollout.prompts
        few = replace(self, examples=(train[:count], []), uncollected=len(train[count:]))
        return few.prepared((None, None))

    def preview(self) -> tuple[str, str, list[str]]:
        spell, episodes = Dialogue(self.policy.chat).raw, self.groups[0].episodes
        context = episodes[0].turns[0].parent
        prompt = spell([i for i in context.path_ids if i < virtual_tokens.FIRST]) if context else ""
        paragraphs = []
        for episode in episodes[:2]:
            kind = "" if episode.role is Role.TRAINED else f" ({episode.role})"
            turns = "\n[...]\n".join(spell(turn.ids) for turn in episode.turns)
            paragraphs.append(f"Trained on{kind}:\n{printable(turns)}")
        return episodes[0].task.origin, prompt, paragraphs

    def summary(self, outcome: Outcome) -> tuple[dict[str, str], list[str]]:
        tried, metrics = len(self.examples[0]), outcome.metrics
        scope = f" of the first {tried} prompts" if self.uncollected else ""
        figures = {"examples": f"{len(self.groups)}{scope}"}
        figures["dropped"] = counted(self.dropped) or "none"
        figures |= {name: number(metrics[name]) for name in ("loss", "accuracy") if name in metrics}
        rest = (
            f"Before training, the run collects replies to all {tried + self.uncollected} prompts."
        )
        return figures, [rest] if self.uncollected else []

    def _groups(self, examples: list[Example], name: str, dropped: Counter[str]) -> list[Group]:
        if not examples:
            return []
        collector, chat = self.collector, self.collector.chat
        has_scores = any(r.score is not None for example in examples for r in example.replies)
        has_scores |= collector.scores_pairs and bool(self.inputs.rewards.rewards)
        offline, reads_scores = self.inputs.settings.offline, collector.scores_pairs
        most = min(filter(None, [offline.max_length, self.policy.aux_models.context]), default=None)
        encoder = Encoder(offline, chat, most, dropped, has_scores, reads_scores)
        groups = encoder.groups(examples)
        for part in self.parts if groups else ():
            before = len(groups)
            groups = part({"groups": groups, "chat": chat}.__getitem__, 1).value
            if not all(isinstance(group, Group) for group in groups):
                raise UserError(f"{part} must return a list of Groups.")
            groups = [group for group in groups if group.episodes]
            dropped.update(["filtered"] * (before - len(groups)))
            if not (groups := encoder.fitting(groups)):
                break
        if not groups:
            raise nothing_left(name, dropped or Counter(empty=len(examples)))
        if dropped:
            limit = f" (above {most} tokens)" if dropped["too long"] else ""
            level = logging.INFO if dropped.keys() == {"filtered"} else logging.WARNING
            causes = counted(dropped) + limit
            log.log(level, "Dropped from %s: %s. %d left.", name, causes, len(groups))
        return groups


def _examples(tasks: Sequence[Task]) -> list[Example]:
    return [task if isinstance(task, Example) else Example.of(task) for task in tasks]


def _plan_writer(inputs: RunInputs, examples: list[Example]) -> tuple[Placement, set[str]]:
    """The model that draws, and the ids of the examples that fit its context."""
    settings, teacher = inputs.settings, None
    model, rollout = settings.model, settings.rollout
    if settings.offline.examples == "pairs" and rollout.group_size < 2:
        raise UserError("A pair needs two replies, so rollout.group_size must be 2 or more, not 1.")
    if name := settings.offline.teacher:
        shared = {"device", "precision", "trust_remote_code", "reasoning_tags"}
        teacher = ModelSettings(name=weights_of(name), **model.model_dump(include=shared))
    log.info(
        "%s writes %d replies to each of %d prompts, once.",
        name or model.name,
        rollout.group_size,
        len(examples),
    )
    longest = at_their_longest(inputs.method.strategy.parts, examples, rollout.max_tokens)
    writer, (fitting,) = plan_policy(
        settings,
        [longest or examples],
        inputs.env_factory,
        hardware_for=inputs.backend.hardware,
        teacher=teacher,
        trains=False,
    )
    work = replace(writer.workload, prompts=min(len(examples), AT_ONCE))
    return inputs.backend.place(writer, work), {task.id for task in fitting}
