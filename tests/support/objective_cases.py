"""Seeded batches, twice over: as tokens for plain loops, and as the frame that parts read."""

import math
import random

import numpy as np
import torch

from reinforge.core.records import Author, Draw, Episode, Finish, Role, Sampling, Segment, Task
from reinforge.objectives.frame import Frame
from support.plain_loops import registry

PROMPT = Segment((5,) * 6, Author.PROMPT)
DIFFERENTIABLE = (
    "logprob",
    "entropy",
    "mean_logprob",
    "log_normalizer",
    *registry.DIFFERENTIABLE,
)
GIVEN = (
    *DIFFERENTIABLE, "old_logprob", "old_entropy", "old_proxy", "old_mean_logprob", "ref_logprob",
    "ref_flattened", "ref_certainty", "ref_log_normalizer", "old_attention_entropy", "hidden",
    "top_ids", "top_logprobs", "attention_weights", "attention_distances", "advantage",
    "selected", "weight", "noise", "level", "low_entropy", "bounds", *registry.INPUTS,
)  # fmt: skip
REWARDS = [[1, 0, 0, 0.25, 0, 0], [1, 1, 0, 0.75], [1, 1], [0, 0], [1, 0.75], [1]]
CASES = {
    "stale": {},
    "slightly stale": {"drift": 0.1},
    "on-policy": {"drift": 0.0},
    "extreme ratios": {"jumps": (-60, -19, 19, 60)},
    "one-token replies": {"lengths": [1]},
    "one token in all": {"lengths": [1], "rewards": [[1]]},
    "nothing selected": {"selected": 0.0},
    "no spread": {"rewards": [[0.1] * 3, [0.1] * 4], "advantage": 0.0},
}


class Token:
    """Its own values and its reply's, and the company it keeps.

    `reply` and `everything` are the tokens of its reply and of the batch, and `kept` those that are
    selected. `group` and `replies` have the first token of each reply of its group and of all.
    """

    max_tokens = 16

    def __init__(self, **values):
        vars(self).update(values)


def _token(rng, drift, jumps, **values):
    def logprob():
        return -rng.expovariate(0.4)

    change = rng.choice(jumps) if jumps and rng.random() < 0.4 else rng.gauss(0, drift)
    old = logprob() - max(change, 0)
    gaps = [rng.choice([*jumps, rng.gauss(0, 0.6)]) for _ in range(2)]
    return Token(
        **values,
        **{name: logprob() for name in ("old_proxy", "ref_flattened")},
        **{name: rng.gauss(-9, 1) for name in ("mean_logprob", "old_mean_logprob")},
        **{name: rng.gauss(9, 1) for name in ("log_normalizer", "ref_log_normalizer")},
        **{name: rng.random() for name in ("noise", "weight", "old_attention_entropy")},
        **{name: rng.expovariate(1) * (rng.random() > 0.1) for name in ("entropy", "old_entropy")},
        logprob=old + change,
        old_logprob=old,
        ref_logprob=-abs(old + gaps[0]),
        sampler_logprob=-abs(old + gaps[1]) * values["sampled"],
        ref_certainty=rng.uniform(0.95, 1),
        token_reward=rng.choice([0.0, rng.gauss(0, 1)]),
        level=rng.uniform(-1, 1),
        low_entropy=rng.random() < 0.5,
        bounds=(rng.uniform(0.6, 1), rng.uniform(1, 1.6)),
        hidden=[rng.gauss(0, 1) for _ in range(3)],
        top_ids=rng.sample(range(6), 3),
        top_logprobs=[math.log(rng.uniform(0.01, 1 / 3)) for _ in range(3)],
        attention_weights=[rng.uniform(0.01, 1 / 3) for _ in range(3)],
        attention_distances=rng.sample(range(1, values["t"] + len(PROMPT.ids) + 1), 3),
    )


def tokens(
    seed, rewards=REWARDS, lengths=(1, 2, 5, 12), drift=0.5, jumps=(), selected=0.8, advantage=1.0
):
    """The first token of each reply. The groups' rows are mixed up."""
    rng, replies, everything, kept = random.Random(seed), [], [], []
    for task, own in enumerate(rewards):
        group, phrase = [], [rng.randrange(4) for _ in range(12)]
        for row, reward in enumerate(own):
            baseline, level = row == 3, rng.gauss(0, advantage) * (row != 2)
            shared = {
                "task": task, "raw_reward": reward, "reward": reward * 2 - 0.5 * task,
                "correct": reward >= 0.5, "baseline": baseline, "truncated": rng.random() < 0.3,
                "sampled": rng.random() < 0.9, "reply": (reply := []), "group": group,
                "replies": replies, "everything": everything, "kept": kept,
            }  # fmt: skip
            reply += [
                _token(
                    rng, drift, jumps, t=t, **shared,
                    id=phrase[t] if rng.random() < 0.8 else rng.randrange(8),
                    advantage=level * rng.uniform(0.5, 1.5),
                    selected=not baseline and rng.random() < selected,
                )
                for t in range(rng.choice(lengths))
            ]  # fmt: skip
            group.append(reply[0])
        replies += group
    rng.shuffle(replies)
    everything += [x for first in replies for x in first.reply]
    kept += [x for x in everything if x.selected]
    for name, make in registry.REPLY_INPUTS.items():
        rng = random.Random(f"{seed} {name}")
        for first in replies:
            value = make(rng, first)
            for x in first.reply:
                vars(x)[name] = value
    for name, make in registry.INPUTS.items():
        rng = random.Random(f"{seed} {name}")
        for x in everything:
            vars(x)[name] = make(rng, x)
    return replies


def _episode(first):
    ids, read = tuple(x.id for x in first.reply), lambda k: tuple(vars(x)[k] for x in first.reply)
    draw = Draw(Sampling(16), read("sampler_logprob"), read("entropy"), (0,) * len(ids))
    return Episode(
        Task(str(first.task), "prompt"),
        (Segment(ids, Author.POLICY, PROMPT, draw if first.sampled else None),),
        Finish.LENGTH if first.truncated else Finish.STOP,
        role=Role.BASELINE if first.baseline else Episode.role,
        reward=first.raw_reward,
        shaped=first.reward,
        token_rewards=read("token_reward"),
    )


def frame(replies):
    def table(name):
        rows = [np.array([vars(x)[name] for x in first.reply]) for first in replies]
        return torch.nn.utils.rnn.pad_sequence([*map(torch.from_numpy, rows)], batch_first=True)

    values = {name: table(name) for name in GIVEN}
    values |= {name: table(name)[:, :1] for name in registry.REPLY_INPUTS}
    return Frame(
        [_episode(first) for first in replies],
        [first.task for first in replies],
        max(len(first.reply) for first in replies),
        values | {"max_tokens": Token.max_tokens, "correct_at": 0.5},
    )
