"""The sampler and the learner on all the kernels of a GPU, in Triton's interpreter."""

import pytest
from sampling.test_graphs import running_ahead
from sampling.test_sampler import PROMPTS, assert_drawn_from, sample
from support import builders, model_checks, plain, tiny, triton_on_cpu
from support.triton_on_cpu import triton_backend

from reinforge.kernels.recurrent.recurrence import Recurrence
from reinforge.models.layers.experts_trial import TRITON
from reinforge.models.layers.experts_weights import experts_in


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3", "gpt_oss", "qwen3_5_text"])
def test_padded_rounds_and_the_update_equal_the_models_own(tiny_model, kind, monkeypatch):
    from reinforge.kernels.recurrent.triton_step import step

    monkeypatch.setattr("reinforge.kernels.trial.outcomes", {})
    monkeypatch.setattr("reinforge.sampling.runner.BUCKETS", (5,))
    monkeypatch.setattr("reinforge.sampling.graphs.capture_for", lambda _: lambda step: step)
    network, model = tiny.network(tiny_model(kind)), plain.load(tiny_model(kind))
    network.attention = triton_backend()
    network.recurrence = network.recurrence and Recurrence(step=step)
    for experts in experts_in(network.model):
        experts.config._experts_implementation = TRITON
    with triton_on_cpu.interpreted():
        samples = sample(running_ahead(network), PROMPTS[:2], 2, max_tokens=3)
        assert_drawn_from(model, samples)
        batch = builders.random_batch((2, 2))
        model_checks.assert_learns_as(
            network, model, batch, lambda e: plain.turn_logprobs(model, e.turns[0])
        )
