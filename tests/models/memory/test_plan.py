import functools
from dataclasses import replace

import pytest
import torch
import transformers
from support import builders, tiny

from reinforge.core.errors import UserError
from reinforge.models.devices import Hardware
from reinforge.models.files.source import open_model
from reinforge.models.loading.load import skeleton
from reinforge.models.loading.quantization import Quantized
from reinforge.models.memory.plan import GB, plan_memory
from reinforge.models.memory.shape import measure_shape
from reinforge.models.memory.workload import rollout_workload

GPU = Hardware(torch.device("cuda"), torch.bfloat16)  # a plan needs no device
CPU = Hardware(torch.device("cpu"), torch.float32)


@pytest.fixture(scope="module")
def four_billion(tmp_path_factory):
    """The configuration of Qwen3-4B, and no weights."""
    folder = tmp_path_factory.mktemp("4b")
    transformers.Qwen3Config(
        vocab_size=151936,
        hidden_size=2560,
        intermediate_size=9728,
        num_hidden_layers=36,
        num_attention_heads=32,
        num_key_value_heads=8,
        head_dim=128,
        tie_word_embeddings=True,
    ).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


@functools.cache
def shape_of(folder, hardware, adapter=None, bits=None):
    settings = builders.settings(model=folder, model__adapter=adapter, model__bits=bits)
    model = skeleton(open_model(settings.model))
    return measure_shape(model, hardware, bits and Quantized(True, "nf4"))


def plan(folder, hardware, prompt=512, **overrides):
    settings = builders.settings(model=folder, **{"rollout__max_tokens": 4096} | overrides)
    shape = shape_of(folder, hardware, overrides.get("model__adapter"), settings.model.bits)
    others = {"reference": 4 * shape.trained_count}
    return plan_memory(shape, rollout_workload(settings, prompt), settings, hardware, others=others)


@pytest.fixture(autouse=True)
def host_of_64_gb(monkeypatch):
    for module in ("memory.plan", "devices"):
        monkeypatch.setattr(f"reinforge.models.{module}.host_memory", lambda: 64 * GB)


def test_a_4b_model_with_lora_and_long_replies_fits_24_gb(four_billion):
    found = plan(four_billion, GPU, model__adapter="lora", learner__memory_gb=24)
    assert found.held["weights"] == pytest.approx(2 * 4.02e9 + 4 * 33e6, rel=0.01)
    assert found.peak < 24 * GB
    assert found.activation_checkpointing
    assert found.cache_tokens >= 8 * 4096  # a whole group decodes at once


def test_4_bits_shrink_the_base_and_ample_memory_needs_no_recomputing(four_billion):
    found = plan(four_billion, GPU, model__adapter="lora", model__bits=4, learner__memory_gb=80)
    assert found.held["weights"] < 3.1 * GB
    assert not found.activation_checkpointing


def test_a_cpu_gives_up_packed_weights_when_they_do_not_fit(four_billion, monkeypatch):
    monkeypatch.setattr("reinforge.kernels.products.onednn_instructions", lambda: "AVX512")
    assert not plan(four_billion, CPU, model__adapter="lora", learner__memory_gb=24).derived_weights


def test_explicit_settings_are_kept(four_billion):
    chosen = {"micro_batch_tokens": 5000, "activation_checkpointing": False, "memory_gb": 24}
    found = plan(four_billion, GPU, learner=chosen)
    assert (found.micro_batch_tokens, found.activation_checkpointing) == (5000, False)
    assert found.peak > 24 * GB


def test_a_plan_is_printed_without_the_phases_that_it_lacks(four_billion):
    both = plan(four_billion, GPU, learner={"memory_gb": 80})
    assert "while sampling" in str(both) and "while updating" in str(both)
    assert "while updating" not in str(replace(both, trains=False))
    for learner in (replace(both, samples=False), replace(both, cache_tokens=0)):
        assert "while sampling" not in str(learner) and "cache" not in str(learner)


def test_a_sharded_learner_plans_for_its_share_and_for_no_sampling(four_billion):
    settings = builders.settings(model=four_billion, learner__memory_gb=24)
    shape = shape_of(four_billion, GPU)
    work = replace(rollout_workload(settings, 512), samples=False)
    found = plan_memory(shape, work, settings, GPU, shards=8)
    # 4.02 billion parameters in float32, with two moments each.
    assert found.held["weights"] == pytest.approx(4 * 4.02e9 / 8, rel=0.01)
    assert found.held["optimiser"] == pytest.approx(8 * 4.02e9 / 8, rel=0.01)
    assert found.peak == found.update_peak < 24 * GB
    assert not found.sampling


def test_each_sharded_learner_plans_for_all_of_a_four_bit_base(four_billion):
    settings = builders.settings(
        model=four_billion, model__adapter="lora", model__bits=4, learner__memory_gb=24
    )
    shape = shape_of(four_billion, GPU, "lora", 4)
    work = replace(rollout_workload(settings, 512), samples=False)
    found = plan_memory(shape, work, settings, GPU, shards=8)
    assert found.held["weights"] > 4.02e9 / 2


def test_layers_are_recomputed_when_that_costs_less_than_recomputing_prompts(four_billion):
    lora = {"model__adapter": "lora", "learner__memory_gb": 24}
    # Both fit without checkpointing, at one or two replies to a micro-batch.
    long_prompts = plan(four_billion, GPU, prompt=1300, rollout__max_tokens=236, **lora)
    assert long_prompts.activation_checkpointing
    assert long_prompts.micro_batch_tokens >= 1300 + 8 * 236
    long_replies = plan(four_billion, GPU, prompt=36, rollout__max_tokens=1500, **lora)
    assert not long_replies.activation_checkpointing


def test_activations_are_offloaded_only_when_they_do_not_fit(four_billion):
    lora = {"model__adapter": "lora", "learner__memory_gb": 24}
    assert not plan(four_billion, GPU, **lora).activation_offloading
    long = plan(four_billion, GPU, rollout__max_tokens=26000, **lora)
    assert long.activation_offloading and long.peak < 24 * GB
    assert long.offloaded == long.micro_batch_tokens * 36 * 2560 * 2
    refused = {"learner__activation_offloading": False, "rollout__max_tokens": 26000}
    assert plan(four_billion, GPU, **lora, **refused).peak > long.peak


def test_offloading_needs_a_gpu_and_checkpointing(tiny_model):
    with pytest.raises(UserError, match="this run is on cpu"):
        plan(tiny_model(), CPU, learner__activation_offloading=True)
    with pytest.raises(UserError, match="Remove one of the two"):
        builders.settings(
            learner={"activation_offloading": True, "activation_checkpointing": False}
        )


def test_an_8_bit_optimiser_is_chosen_only_where_it_makes_the_run_fit(four_billion):
    # Weights, reference, gradients and two moments are 80 GB in float32, and 56 GB with 8 bits.
    found = {size: plan(four_billion, GPU, learner__memory_gb=size) for size in (24, 80, 141)}
    assert [found[size].optimizer_bits for size in found] == [32, 8, 32]
    assert found[80].held["optimiser"] == pytest.approx(2 * 4.02e9, rel=0.01)
    assert plan(four_billion, GPU, learner__memory_gb=80, optim__state_bits=32).peak > 80 * GB


def test_recurrent_states_and_the_cache_share_what_is_left(four_billion):
    shape = replace(shape_of(four_billion, GPU, "lora"), state=50 * 10**6)
    sizes = {"rollout__prompts": 8, "rollout__group_size": 8, "rollout__max_tokens": 1024}

    def within(size):
        settings = builders.settings(learner__memory_gb=size, **sizes)
        return plan_memory(shape, rollout_workload(settings, 512), settings, GPU)

    assert within(80).states == 2 * 64 + 2 * 8
    tight = within(16)
    assert 4 < tight.states < 144 and tight.cache_tokens > 1536
    assert tight.sampling_peak == pytest.approx(0.9 * 16 * GB, rel=0.01)


def test_a_cpu_keeps_whole_groups_and_all_outputs_and_spares_other_programs(tmp_path):
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
    sizes |= {"num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49152}
    transformers.LlamaConfig(**sizes, tie_word_embeddings=True).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    batch = {"rollout__prompts": 4, "rollout__group_size": 8, "rollout__max_tokens": 128}
    ample = plan(str(tmp_path), CPU, prompt=150, **batch)
    assert 150 + 8 * 128 <= ample.micro_batch_tokens <= 3072
    per_token = 4 * (30 * (3 * 576 + 2 * 192 + 2 * 1536) + 49152)
    assert ample.kept_bytes == (4 * 150 + 32 * 128) * per_token
    laptop = plan(str(tmp_path), replace(CPU, size=8 * GB), prompt=150, **batch)
    assert laptop.peak < 6 * GB
