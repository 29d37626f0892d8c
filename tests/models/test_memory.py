from dataclasses import replace

import pytest
import rig
import tiny
import torch
import transformers

from reinforge.models.devices import Hardware
from reinforge.models.loading import skeleton
from reinforge.models.memory import GB, plan_memory
from reinforge.models.shape import measure_shape
from reinforge.models.source import open_model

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


def plan(folder, hardware, **overrides):
    settings = rig.settings(model=folder, rollout__max_tokens=4096, **overrides)
    shape = measure_shape(skeleton(open_model(settings.model)), hardware, settings.model.bits)
    others = {"reference": 4 * shape.trained_count}
    return plan_memory(shape, settings, hardware, longest_prompt=512, others=others)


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
    settings = rig.settings(model=four_billion, learner__memory_gb=24)
    shape = measure_shape(skeleton(open_model(settings.model)), GPU, None)
    found = plan_memory(shape, settings, GPU, 512, shards=8, samples=False)
    # 4.02 billion parameters in float32, with two moments each.
    assert found.held["weights"] == pytest.approx(4 * 4.02e9 / 8, rel=0.01)
    assert found.held["optimiser"] == pytest.approx(8 * 4.02e9 / 8, rel=0.01)
    assert found.peak == found.update_peak < 24 * GB
    assert not found.sampling


def test_each_sharded_learner_plans_for_all_of_a_four_bit_base(four_billion):
    settings = rig.settings(
        model=four_billion, model__adapter="lora", model__bits=4, learner__memory_gb=24
    )
    shape = measure_shape(skeleton(open_model(settings.model)), GPU, 4)
    found = plan_memory(shape, settings, GPU, 512, shards=8, samples=False)
    assert found.held["weights"] > 4.02e9 / 2
