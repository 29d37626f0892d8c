"""A small random model learns to repeat the word that its prompt starts with."""

from statistics import fmean
from typing import Any

from .models import folder_of
from .product import train
from .stages import Context, Failed

_WORDS = ("w4", "w5", "w6", "w7")
_ENOUGH = 0.6  # a policy that ignores the prompt gets at most a quarter
_REPLY, _STEPS, _LAST = 4, 120, 5


def repeats(completion: str, answer: str) -> float:
    return completion.split().count(answer) / _REPLY


def learn(context: Context, name: str) -> None:
    rewards, gaps = list[float](), list[float]()

    def on_step(metrics: dict[str, Any]) -> None:
        rewards.append(metrics["reward"])
        if metrics["logprob_gap"] is not None:  # a step that trained on nothing has none
            gaps.append(metrics["logprob_gap"])
        if len(rewards) % _LAST == 0:
            first, last = fmean(rewards[:_LAST]), fmean(rewards[-_LAST:])
            context.record(steps_taken=len(rewards), first_reward=first, last_reward=last)
            context.record(largest_logprob_gap=max(gaps, default=None))
            if last >= _ENOUGH:
                raise SystemExit

    rows = [{"prompt": f"{word} w{8 + n}", "answer": word} for word in _WORDS for n in range(4)]
    settings = {
        "rollout": {"prompts": 8, "group_size": 16, "max_tokens": _REPLY},
        "optim.lr": 3e-3 if context.tiny else 5e-4,
    }
    model = folder_of(context, name, vocab_size=32)
    train(context, settings, _STEPS, on_step, model=model, data=rows, reward=repeats)
    if (last := fmean(rewards[-_LAST:])) < _ENOUGH:
        raise Failed(f"The reward reached {last:.2f}, and should reach {_ENOUGH}.")
