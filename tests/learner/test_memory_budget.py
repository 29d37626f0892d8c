import random

import pytest
import torch
from support import builders, tiny
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from reinforge.learner.learner import LocalLearner


class PeakBytes(TorchDispatchMode):
    """The most bytes alive at once in tensors that operators made."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak, self.largest = {}, 0, 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.alive = {ref: size for ref, size in self.alive.items() if not ref.expired()}
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                storage = tensor.untyped_storage()
                self.alive[StorageWeakRef(storage)] = storage.nbytes()
                self.largest = max(self.largest, tensor.numel())
        self.peak = max(self.peak, sum(self.alive.values()))
        return result


def usage(folder, replies, prompt_length, budget):
    rng, network = random.Random(0), tiny.network(folder)
    context = builders.prompt(rng.choices(range(5, 40), k=prompt_length))
    episodes = [
        builders.episode(context, rng.choices(range(5, 40), k=24), rng.random())
        for _ in range(replies)
    ]
    learner = LocalLearner(network, builders.settings().optim, budget)
    (update,) = builders.objective().updates(builders.batch(episodes), 1, learner.signals)
    with PeakBytes() as meter:
        learner.update(update, lr=0.0)
    return meter


def test_256_replies_train_in_the_memory_of_8(tiny_model):
    few, many = (usage(tiny_model(), n, prompt_length=30, budget=128).peak for n in (8, 256))
    assert many == pytest.approx(few, rel=0.05)


def test_a_long_prompt_needs_no_tokens_by_tokens_tensor(tiny_model):
    assert usage(tiny_model(), 2, prompt_length=2000, budget=4096).largest < 2000**2 / 10
