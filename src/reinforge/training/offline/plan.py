"""Planning a run on fixed replies: who writes those that are missing, and what is left to learn."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from reinforge.config.lookup import built_in
from reinforge.config.parts import Part, load_part
from reinforge.config.settings import RolloutSettings, Settings, StrategySettings
from reinforge.core.errors import UserError
from reinforge.core.records import Group, Role, Task
from reinforge.data.dropped import counted, nothing_left
from reinforge.data.examples import Example, no_replies
from reinforge.data.sources import name_of
from reinforge.envs.runtime.env_factory import EnvFactory
from reinforge.models.loading.classifiers import refuse_unless_classifier
from reinforge.objectives.engine.objective import Objective
from reinforge.rewards.grader import Rewards
from reinforge.runs.interrupts import run_to_end
from reinforge.runs.run import weights_of
from reinforge.strategies import prepare
from reinforge.strategies.sources.rollout_source import Strategy
from reinforge.training.offline.collector import AT_ONCE, Collector
from reinforge.training.offline.encoder import Encoder, longest_path
from reinforge.training.planning.inputs import TaskSets, is_scored_by_reward
from reinforge.training.planning.policy import PolicyPlan, plan_policy
from reinforge.training.planning.requirements import at_their_longest

log = logging.getLogger("reinforge")


@dataclass(frozen=True)
class Fixed:
    collector: Collector
    parts: list[Part]
    limit: int | None  # tokens in a sequence
    examples: tuple[list[Example], list[Example]]  # to train on, and to measure the loss on
    dropped: Counter[str]  # of those to train on, by cause
    is_ready: bool = False  # the groups below are made
    train: list[Group] = field(default_factory=list)
    held_out: list[Group] = field(default_factory=list)

    @property
    def must_collect(self) -> bool:
        return any(self.collector.is_pending(e) for own in self.examples for e in own)

    @property
    def shape(self) -> tuple[int, int, int]:
        """The most tokens before a reply, the most in a sequence, and the most replies."""
        groups = [*self.train, *self.held_out]
        lengths = [(longest_path(e), e.length) for group in groups for e in group.episodes]
        longest = max(whole for whole, _ in lengths)
        context = min(max(max(whole - reply for whole, reply in lengths), 0), longest - 1)
        return context, longest, max(len(group.episodes) for group in groups)

    def ready(self, files: Sequence[Path | None] = (None, None)) -> "Fixed":
        """With its groups. `files` hold, or are to hold, what is collected for the two sets."""
        train, held_out = self.examples
        if self.must_collect:
            train, held_out = run_to_end(self.collector.complete(self.examples, files))
        settings, dropped = self.collector.settings, Counter(self.dropped)
        name = name_of(settings.data.source) if not settings.data.mix else "the mix"
        return replace(
            self,
            is_ready=True,
            dropped=dropped,
            train=self._groups(train, name, dropped),
            held_out=self._groups(held_out, "the held-out data", Counter()),
        )

    def _groups(self, examples: list[Example], name: str, dropped: Counter[str]) -> list[Group]:
        if not examples:
            return []
        collector, chat = self.collector, self.collector.chat
        has_scores = any(r.score is not None for example in examples for r in example.replies)
        has_scores |= collector.scores_pairs and bool(collector.rewards.rewards)
        offline, reads_scores = collector.settings.offline, collector.scores_pairs
        encoder = Encoder(offline, chat, self.limit, dropped, has_scores, reads_scores)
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
            limit = f" (above {self.limit} tokens)" if dropped["too long"] else ""
            level = logging.INFO if dropped.keys() == {"filtered"} else logging.WARNING
            log.log(
                level, "Dropped from %s: %s%s. %d left.", name, counted(dropped), limit, len(groups)
            )
        return groups


def plan_fixed(
    settings: Settings,
    tasks: TaskSets,
    rewards: Rewards,
    env_factory: EnvFactory,
    strategy: Strategy,
    objective: Objective,
    policy: PolicyPlan,
) -> Fixed:
    offline, samples = settings.offline, is_scored_by_reward(settings, tasks.held_out)
    parts = [
        load_part(f"offline.prepare.{label}", spec, built_in(prepare), prepare.INPUTS)
        for label, spec in offline.prepare.items()
    ]
    sets = _examples(tasks.train), _examples([] if samples else tasks.held_out)
    unanswered = [example for own in sets for example in own if not example.replies]
    _refuse_bad_combinations(settings, objective, policy)
    if not rewards.rewards and offline.examples != "demonstrations":
        _refuse_without_scores(settings, [*sets[0], *sets[1]], objective)
    writer = None
    if unanswered:
        writer, fitting = _plan_writer(settings, unanswered, env_factory, strategy, policy)
        train, held_out = ([e for e in own if e.replies or e.id in fitting] for own in sets)
        sets = train, held_out
    else:
        _name_idle_settings(settings, samples)
    alike = writer is not None and writer.source.tokenizer_digest == policy.source.tokenizer_digest
    if writer and writer.episode_runner and (offline.reward_head or not alike):
        raise UserError(
            "Episodes of many turns are kept as token ids, so they serve only a policy with the "
            "writer's tokenizer and chat template. Choose such a teacher, or remove --tool, --env "
            "and --agent."
        )
    scores_pairs = offline.examples == "scored" or objective.needs_reward
    collector = Collector(settings, rewards, strategy, policy.chat, writer, alike, scores_pairs)
    limit = min(filter(None, [offline.max_length, policy.aux_models.context]), default=None)
    fixed = Fixed(collector, parts, limit, sets, tasks.dropped)
    if rewards.rewards and not (samples or fixed.must_collect):
        log.info("The reward is idle: no reply needs a score, and no held-out one is sampled.")
    return fixed


def _examples(tasks: Sequence[Task]) -> list[Example]:
    return [task if isinstance(task, Example) else Example.of(task) for task in tasks]


def _plan_writer(
    settings: Settings,
    examples: list[Example],
    env_factory: EnvFactory,
    strategy: Strategy,
    policy: PolicyPlan,
) -> tuple[PolicyPlan, set[str]]:
    """The model that draws, and the ids of the examples that fit its context."""
    model, rollout = settings.model, settings.rollout
    if settings.offline.examples == "pairs" and rollout.group_size < 2:
        raise UserError("A pair needs two replies, so rollout.group_size must be 2 or more, not 1.")
    rollout = rollout.model_copy(update={"prompts": min(len(examples), AT_ONCE)})
    if teacher := settings.offline.teacher:
        shared = model.model_dump(include={"device", "precision", "trust_remote_code"})
        model = type(model)(name=weights_of(teacher), reasoning_tags=model.reasoning_tags, **shared)
        rollout = rollout.model_copy(update={"stop_ids": None})
    log.info(
        "%s writes %d replies to each of %d prompts, once.",
        teacher or model.name,
        rollout.group_size,
        len(examples),
    )
    own = settings.model_copy(update={"model": model, "rollout": rollout})
    longest = at_their_longest(strategy.parts, examples, rollout.max_tokens) or examples
    writer, (fitting,) = plan_policy(
        own, [longest], env_factory, trains=False, cluster=policy.cluster
    )
    return writer, {task.id for task in fitting}


def _refuse_without_scores(
    settings: Settings, examples: list[Example], objective: Objective
) -> None:
    replies = [reply for example in examples for reply in example.replies]
    has_verdicts = any(r.score is not None or r.role is not Role.TRAINED for r in replies)
    if not has_verdicts or not all(example.replies for example in examples):
        raise no_replies(settings.data)
    if objective.needs_reward and all(reply.score is None for reply in replies):
        log.warning(
            "The recipe reads scores, and the data has none, so good replies count as 1 and bad "
            "ones as 0. Add score_chosen and score_rejected, or pass --reward."
        )


def _refuse_bad_combinations(settings: Settings, objective: Objective, policy: PolicyPlan) -> None:
    usual, offline = StrategySettings(), settings.offline
    keys = [
        f"strategy.{key}"
        for key in ("tasks", "draw", "batch")
        if getattr(settings.strategy, key) != getattr(usual, key)
    ]
    keys += [key for key in ("shaping", "dense_reward", "objectives") if getattr(settings, key)]
    if keys:
        raise UserError(
            f"{keys[0]} acts on the replies that each step samples, and this recipe's are fixed. "
            "Remove it: offline.prepare filters and changes them."
        )
    for part in objective.stages.parts:
        if drawn := {"sampler_logprob", "sampler_entropy"} & set(part.inputs):
            raise UserError(f"{part} reads {min(drawn)}, which fixed replies lack. Remove it.")
    if label := offline.reward_head:
        head = objective.aux_spec.heads.get(label)
        if not head or (head.model, head.at) != ("policy", "end") or head.hidden or head.bias:
            raise UserError(
                f"offline.reward_head = {label} must name a head that the objective trains, on "
                'the policy, with at = "end", bias = false and no hidden layer.'
            )
        refuse_unless_classifier(policy.source)


def _name_idle_settings(settings: Settings, samples: bool) -> None:
    """Of a run that draws no reply to learn from."""
    if settings.strategy.explore != StrategySettings().explore:
        raise UserError(
            "strategy.explore draws replies, and the data brings its own. Remove it, or set "
            "offline.replies_from=model."
        )
    if settings.has_turns and not samples:
        raise UserError(
            "Nothing is sampled in this run, so --tool, --env and --agent would do nothing. Remove "
            "them; a row's `tools` column goes to the chat template."
        )
    for key in ("group_size",) if samples else ("group_size", "max_tokens"):
        if getattr(settings.rollout, key) != getattr(RolloutSettings(), key):
            other = " Lengths are limited by offline.max_length." if key == "max_tokens" else ""
            log.info("rollout.%s is idle, as the data brings its replies.%s", key, other)
