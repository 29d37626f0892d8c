"""Sizes are worked out here from each configuration, as its paper or model card describes it."""

import pytest
import torch
import transformers

from reinforge.models.devices import Hardware
from reinforge.models.memory.shape import measure_shape

GPU = Hardware(torch.device("cuda"), torch.bfloat16)  # a shape needs no device
SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
KEYS = 2 * 2 * 8  # and values, of one layer with those sizes
DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_conv_kernel_dim": 4}
DELTA |= {"linear_key_head_dim": 6, "linear_value_head_dim": 10}
DELTA_STATE = 4 * 6 * 10 + 4 * (2 * 2 * 6 + 4 * 10)
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
GEMMA = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
GEMMA |= {"vocab_size_per_layer_input": 50, "hidden_size_per_layer_input": 4}
MAMBA_STATE = 8 * 8 * 5 + 4 * (8 * 8 + 2 * 5)
CASES = {  # the configuration; the numbers in a token's keys and values, and in a row's state
    "qwen3": ({}, 4 * KEYS, 0),
    "qwen3_moe": (EXPERTS, 4 * KEYS, 0),
    "gpt_oss": ({"num_local_experts": 4, "num_experts_per_tok": 2}, 4 * KEYS, 0),
    "gemma4_text": (GEMMA | {"global_head_dim": 24}, KEYS + 2 * 2 * 24, 0),
    "gemma3n_text": (GEMMA | {"activation_sparsity_pattern": [0.9, 0.0, 0.0, 0.0]}, 2 * KEYS, 0),
    "qwen3_5_text": (DELTA, KEYS, 3 * DELTA_STATE),
    "qwen3_next": (DELTA | EXPERTS, KEYS, 3 * DELTA_STATE),
    "lfm2": ({"full_attn_idxs": [1], "conv_L_cache": 3}, KEYS, 3 * 3 * 32),
    "granitemoehybrid": (
        {"layer_types": ["mamba", "attention", "mamba", "mamba"], "mamba_n_heads": 8}
        | {"mamba_d_state": 5, "mamba_chunk_size": 8, "num_local_experts": 4},
        KEYS,
        3 * MAMBA_STATE,
    ),
    "nemotron_h": (
        {"hybrid_override_pattern": "M*EM", "mamba_num_heads": 8, "mamba_head_dim": 8}
        | {"ssm_state_size": 5, "n_groups": 1, "chunk_size": 8},
        KEYS,
        2 * MAMBA_STATE,
    ),
    "deepseek_v3": (
        {"num_key_value_heads": 4, "qk_nope_head_dim": 6, "qk_rope_head_dim": 8, "v_head_dim": 10},
        4 * 4 * (6 + 8 + 10),
        0,
    ),
    "mamba": ({"intermediate_size": 64, "state_size": 5}, 0, 4 * 64 * (5 + 4)),
    "bloom": ({}, 4 * 2 * 32, 0),
}


def skeleton(kind, **options):
    config = transformers.AutoConfig.for_model(kind, **SIZES | options)
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize("kind", CASES)
def test_the_cache_and_the_state_are_summed_over_the_layers_that_hold_them(kind):
    options, keys, state = CASES[kind]
    shape = measure_shape(skeleton(kind, **options), GPU, None)
    assert (shape.cache, shape.state, shape.layer_count) == (2 * (keys + 32), 4 * state, 4)


def test_a_token_is_multiplied_only_by_the_experts_that_it_goes_to():
    shape = measure_shape(skeleton("qwen3_moe", **EXPERTS), GPU, None)
    attention, experts = 32 * (32 + 16 + 16 + 32), 2 * 3 * 32 * 16
    assert shape.product_count == pytest.approx(4 * (attention + experts), rel=0.05)


def test_a_model_that_reads_values_gets_a_rough_shape():
    model = skeleton("qwen3")
    model.model.norm.forward = lambda hidden: hidden * hidden.sum().item()
    assert measure_shape(model, GPU, None).cache == 2 * (4 * KEYS + 32)
