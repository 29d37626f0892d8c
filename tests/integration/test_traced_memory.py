"""The memory plan for real shapes, against a step of the product itself on fake tensors.

Fake tensors are slow, so two layers are traced, with the choices that were planned for the whole
model. The plan gives what the other layers add, and that is checked by tracing one more.
"""

import asyncio
import gc
from dataclasses import dataclass, replace

import pytest
import torch
import transformers
from support import builders, fake_device, tiny

from reinforge.core.protocols import Request
from reinforge.core.records import Sampling
from reinforge.learner.learner import LocalLearner
from reinforge.models.devices import Hardware
from reinforge.models.files.source import open_model
from reinforge.models.loading.load import skeleton
from reinforge.models.loading.quantization import Quantized
from reinforge.models.memory.plan import GB, plan_memory
from reinforge.models.memory.shape import measure_shape
from reinforge.models.memory.workload import rollout_workload
from reinforge.objectives.parts.signals.per_token import SIGNALS
from reinforge.sampling.sampler import LocalSampler

pytestmark = pytest.mark.slow
GPU = Hardware(torch.device("cuda"), torch.bfloat16)
PROMPT, REPLY = 512, 4096
MODELS = {  # the published configurations of the 4B models; their depth; one layer of each kind
    "qwen3": (
        {"vocab_size": 151936, "intermediate_size": 9728, "head_dim": 128}
        | {"num_attention_heads": 32, "num_key_value_heads": 8},
        36,
        ["full_attention", "full_attention"],
    ),
    "qwen3_5_text": (
        {"vocab_size": 248320, "intermediate_size": 9216, "head_dim": 256}
        | {"num_attention_heads": 16, "num_key_value_heads": 4, "partial_rotary_factor": 0.25}
        | {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_conv_kernel_dim": 4}
        | {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
        32,
        ["linear_attention", "full_attention"],
    ),
}


@dataclass
class SumOfLogprobs:
    """A `Loss` that reads no value on the host."""

    episodes: list
    signals = {"logprob": SIGNALS["logprob"]}  # noqa: RUF012
    rates = {}  # noqa: RUF012

    @property
    def units(self):
        return [[row] for row in range(len(self.episodes))]

    def __call__(self, rows, values):
        return values["logprob"].sum(), {}


def opened(folder, kind, bits, size=None, layers=None):
    options, depth, _ = MODELS[kind]
    options = options | {"hidden_size": 2560, "tie_word_embeddings": True, "layer_types": layers}
    options["num_hidden_layers"] = len(layers) if layers else depth
    transformers.AutoConfig.for_model(kind, **options).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    chosen = {"model__adapter": "lora", "model__bits": bits, "learner__memory_gb": size}
    settings = builders.settings(model=str(folder), rollout__max_tokens=REPLY, **chosen)
    source = open_model(settings.model)
    return settings, source, measure_shape(skeleton(source), GPU, bits and Quantized(True, "nf4"))


def full_micro_batch(plan):
    """Replies to one prompt, all of the full length but the last, which fills the micro-batch."""
    whole, rest = divmod(plan.micro_batch_tokens - PROMPT, REPLY)
    prompt, lengths = builders.prompt([1] * PROMPT), [REPLY] * whole + [rest] * bool(rest)
    return [builders.episode(prompt, [2 + index] * n) for index, n in enumerate(lengths)]


async def sample(sampler, plan):
    """The cache is allocated whole, so a few tokens of every row reach the peak."""
    options = Sampling(max_tokens=2, stop_ids=frozenset())
    requests = (Request((1 + row // 8,) * PROMPT, options, row) for row in range(plan.rows))
    await asyncio.gather(*map(sampler.sample, requests))
    await sampler.release()


def beyond_the_plan(folder, kind, bits, layers, plan):
    """With only these layers, how far the peaks of an update and of sampling are above the plan."""
    settings, source, shape = opened(folder, kind, bits, layers=layers)
    plan = replace(plan, shape=shape)
    model = skeleton(source)
    with fake_device.metered() as meter:
        network = fake_device.network(model, source, plan.longest)
        assert network.fast
        network.vocabulary = source.config.vocab_size  # the tokenizer is a tiny one
        if plan.activation_checkpointing:
            network.checkpoint_activations(plan.activation_offloading)
        learner = LocalLearner(network, settings.optim, plan.micro_batch_tokens)
        learner.update(SumOfLogprobs([]), lr=0.1)  # which makes the optimiser's state
        gc.collect()
        meter.peak = 0
        learner.update(SumOfLogprobs(full_micro_batch(plan)), lr=0.1)
        update, meter.peak = meter.peak, 0
        sizes = plan.cache_tokens, plan.derived_weights
        asyncio.run(sample(LocalSampler(network, str, *sizes, states=plan.states), plan))
    runtime = plan.held["runtime"]
    return runtime + update - plan.update_peak, runtime + meter.peak - plan.sampling_peak


@pytest.mark.parametrize(("bits", "size"), [(None, 24), (4, 16)])
@pytest.mark.parametrize("kind", MODELS)
def test_a_4b_model_with_lora_and_long_replies_fits_as_planned(tmp_path, kind, bits, size):
    settings, _, shape = opened(tmp_path, kind, bits, size)
    plan, layers = (
        plan_memory(shape, rollout_workload(settings, PROMPT), settings, GPU),
        MODELS[kind][2],
    )
    assert plan.cache_tokens >= PROMPT + 8 * REPLY  # a whole group decodes at once
    errors = beyond_the_plan(tmp_path, kind, bits, layers, plan)
    for planned, error in zip((plan.update_peak, plan.sampling_peak), errors, strict=True):
        print(
            f"{kind} in {size} GB: {planned / GB:.1f} planned, {(planned + error) / GB:.1f} traced"
        )
        assert -0.25 * planned < error < 0.03 * planned
        assert planned + error < 0.93 * size * GB
    if (kind, bits) == ("qwen3", 4):
        deeper = beyond_the_plan(tmp_path, kind, bits, [*layers, layers[0]], plan)
        assert deeper == pytest.approx(errors, abs=0.5 * GB / shape.layer_count)
