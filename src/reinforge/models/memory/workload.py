"""The size of the work that a memory plan must allow for."""

from dataclasses import dataclass

from reinforge.config.settings import Settings, StrategySettings

_LIKELY_OBSERVATION = 64  # tokens


@dataclass(frozen=True)
class Workload:
    """The largest batch that a model will be given, and what is done with it."""

    prompts: int
    replies: int  # to each prompt
    prompt_tokens: int
    reply_tokens: int  # in a long reply; an episode of many turns may exceed it
    longest: int  # tokens in the longest sequence
    trains: bool = True
    samples: bool = True
    on_policy: bool = True  # each step trains on replies that it has sampled
    forks: bool = False  # an explorer goes on from earlier replies


def rollout_workload(
    settings: Settings, prompt_tokens: int, episode_tokens: int | None = None
) -> Workload:
    """`episode_tokens` is the limit of an episode with many turns."""
    rollout = settings.rollout
    longest = episode_tokens or prompt_tokens + rollout.max_tokens
    reply = longest - prompt_tokens
    if episode_tokens:  # few episodes come near their limit
        reply = min(settings.turns * (rollout.max_tokens + _LIKELY_OBSERVATION), reply)
    forks = settings.strategy.explore != StrategySettings().explore
    return Workload(rollout.prompts, rollout.group_size, prompt_tokens, reply, longest, forks=forks)
