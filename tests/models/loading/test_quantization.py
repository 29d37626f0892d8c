"""Tiny checkpoints that are stored quantised, against the same weights written out in full."""

import json
import shutil
import weakref

import peft
import pytest
import torch
import transformers
from bitsandbytes import functional
from safetensors.torch import load_file, save_file
from support import builders, plain, tiny

import reinforge
from reinforge.config.settings import ModelSettings
from reinforge.core.errors import UserError
from reinforge.models.devices import choose_hardware
from reinforge.models.files.source import open_model
from reinforge.models.layers import experts_weights
from reinforge.models.layers.experts_weights import experts_in, is_quantized
from reinforge.models.loading.load import load_model

IDS = torch.arange(5, 17)[None]
SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4, "num_experts_per_tok": 2}
SIZES |= {"num_local_experts": 4, "moe_intermediate_size": 32, "vocab_size": tiny.VOCABULARY}
SIZES |= {"eos_token_id": tiny.END, "pad_token_id": tiny.PAD, "initializer_range": 0.1}


# Each takes a weight, and gives the tensors that stand for it, by suffix, and what they mean.
def nf4(weight):
    codes, state = functional.quantize_4bit(weight, quant_type="nf4")
    stored = {f".{key}": value for key, value in state.as_dict(packed=True).items()}
    return stored | {"": codes}, functional.dequantize_4bit(codes, state)


def int8(weight):
    scale = weight.abs().amax(1)
    codes = (127 * weight / scale[:, None]).round().to(torch.int8)
    return {"": codes, "SCB": scale}, codes * scale[:, None] / 127


def fp8(weight):
    scale = 1e-3 + 1e-3 * torch.rand(weight.shape[0] // 32, weight.shape[1] // 32)
    each = torch.kron(scale, torch.ones(32, 32))
    codes = (weight / each).to(torch.float8_e4m3fn)
    return {"": codes, "_scale_inv": scale}, codes.float() * each


def packed_int4(weight):
    from compressed_tensors.compressors import pack_to_int32

    groups = weight.unflatten(1, (-1, 32))
    scale = groups.abs().amax(-1) / 7
    codes = (groups / scale[..., None]).round().to(torch.int8)
    stored = {"_packed": pack_to_int32(codes.flatten(1), 4), "_scale": scale}
    return stored | {"_shape": torch.tensor(weight.shape)}, (codes * scale[..., None]).flatten(1)


def mxfp4(weight):
    """Random codes, with blocks whose largest is small. `weight` is [experts, inputs, outputs]."""
    shape = weight.shape[0], weight.shape[2], weight.shape[1] // 32
    codes = torch.randint(16, (*shape, 32)) & torch.randint(16, (*shape, 1))
    powers = torch.randint(-7, -3, shape)
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes & 7] * (1 - 2 * (codes >> 3))
    stored = {"_blocks": (codes[..., ::2] + 16 * codes[..., 1::2]).byte()}
    stored["_scales"] = (powers + 127).byte()
    return stored, (values * 2.0 ** powers[..., None]).flatten(2).mT.contiguous()


INT4 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32}
METHODS = {
    "nf4": (nf4, {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}),
    "int8": (int8, {"load_in_8bit": True}),
    "fp8": (fp8, {"weight_block_size": [32, 32], "activation_scheme": "dynamic"}),
    "mxfp4": (mxfp4, {"modules_to_not_convert": ["lm_head"]}),
    "compressed-tensors": (
        packed_int4,
        {"config_groups": {"all": {"targets": ["Linear"], "weights": INT4}}, "ignore": ["lm_head"]}
        | {"format": "pack-quantized", "quantization_status": "compressed"},
    ),
}


def describe(folder, table):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": table}))


def checkpoints(root, method, kind):
    """The quantised folder, and the one with the same values in float32."""
    torch.manual_seed(0)
    stored, whole = root / "stored", root / "whole"
    config = transformers.AutoConfig.for_model(kind, **SIZES)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(whole)
    tiny.tokenizer().save_pretrained(whole)
    shutil.copytree(whole, stored)
    (encode, table), tensors = METHODS[method], load_file(whole / "model.safetensors")
    encoded = dict(tensors)
    for name, weight in tensors.items():
        if weight.ndim == 3 if method == "mxfp4" else name.endswith("proj.weight"):
            parts, tensors[name] = encode(encoded.pop(name))
            encoded |= {(name + k).replace("weightSCB", "SCB"): v for k, v in parts.items()}
    save_file(tensors, whole / "model.safetensors")
    save_file(encoded, stored / "model.safetensors")
    describe(
        stored, table | {"quant_method": "bitsandbytes" if "load_in" in str(table) else method}
    )
    return str(stored), str(whole)


def load(folder, trains=True, **settings):
    source = open_model(ModelSettings(name=folder, device="cpu", **settings))
    return load_model(source, choose_hardware(source.settings), 0, trains)


def logits_and_gradient(model):
    logits = model(input_ids=IDS).logits
    return logits, plain.gradient(model, logits.log_softmax(-1)[..., 7].sum())


CASES = [
    ("nf4", "llama"),
    ("int8", "llama"),
    ("fp8", "qwen3_moe"),
    ("compressed-tensors", "qwen3_moe"),
    ("mxfp4", "gpt_oss"),
]


@pytest.mark.parametrize(("method", "kind"), CASES)
def test_an_adapter_gets_the_gradient_of_the_stored_values(tmp_path, method, kind):
    stored, whole = checkpoints(tmp_path, method, kind)
    network = tiny.network(stored, adapter={"name": "lora", "rank": 4})
    network.wrapper.save_pretrained(tmp_path / "adapter")
    network.body.set_attn_implementation("eager")
    reference = peft.PeftModel.from_pretrained(
        plain.load(whole), tmp_path / "adapter", is_trainable=True
    )
    logits, gradient = logits_and_gradient(network.model)
    expected = logits_and_gradient(reference.get_base_model())
    torch.testing.assert_close(logits, expected[0], atol=1e-4, rtol=0)
    plain.assert_same_gradient(gradient, expected[1])
    assert any(map(is_quantized, experts_in(network.model))) == (method == "mxfp4")


@pytest.mark.parametrize(("method", "kind"), CASES[1:])
def test_an_expanded_model_is_trained_whole_and_saved_in_full(tmp_path, method, kind):
    stored, whole = checkpoints(tmp_path, method, kind)
    model = load(stored)
    assert all(p.requires_grad and p.dtype == torch.float32 for p in model.parameters())
    model.save_pretrained(saved := tmp_path / "saved")
    assert "quantization_config" not in (saved / "config.json").read_text()
    torch.testing.assert_close(plain.load(saved).state_dict(), plain.load(whole).state_dict())


@pytest.mark.parametrize(("method", "kind"), [CASES[0], CASES[-1]])
def test_a_run_over_4_bits_is_evaluated_and_merged(job, tmp_path, method, kind):
    stored, whole = checkpoints(tmp_path, method, kind)
    run = reinforge.train(**builders.changed(job, "model.adapter=lora", model=stored, steps=1))
    exported = plain.load(reinforge.export(run, tmp_path / "export", merge=True))
    expected = peft.PeftModel.from_pretrained(plain.load(whole), run.model)(IDS).logits
    torch.testing.assert_close(exported(IDS).logits, expected, atol=1e-4, rtol=0)
    assert (expected - plain.load(whole)(IDS).logits).abs().max() > 1e-3
    scores = [
        reinforge.evaluate(name, data=job["data"], reward=job["reward"], set="rollout.max_tokens=4")
        for name in (stored, whole)
    ]
    assert scores[0].mean_reward == scores[1].mean_reward > 0


@pytest.mark.parametrize(("method", "kind"), [("fp8", "qwen3_moe"), ("mxfp4", "gpt_oss")])
def test_one_stack_of_experts_at_a_time_is_held_in_full(tmp_path, monkeypatch, method, kind):
    stacks, alive, quantize = [], [], experts_weights.quantize

    def watch(stack, kind):
        stacks.append(weakref.ref(stack.untyped_storage()))
        alive.append(sum(storage() is not None for storage in stacks))
        return quantize(stack, kind)

    monkeypatch.setattr(experts_weights, "quantize", watch)
    model = load(checkpoints(tmp_path, method, kind)[0], adapter={"name": "lora"}, bits=4)
    assert alive == [1] * 4
    assert all(map(is_quantized, experts_in(model)))


@pytest.mark.parametrize(
    ("table", "settings", "message"),
    [
        ({"load_in_4bit": True}, [], "stored in 4 bits.*model.adapter=lora"),
        ({"load_in_4bit": True}, ["model.adapter=ia3"], "works under lora, dora and rslora"),
        (
            {"quant_method": "gptq", "bits": 4},
            ["model.adapter=lora"],
            "gptq, and cannot be trained",
        ),
        ({"quant_method": "awq", "bits": 4}, [], "awq, and cannot be trained"),
        ({"group_size": 64, "bits": 4}, [], "an unnamed method, and cannot be loaded"),
        ({"quant_method": "fp8"}, ["model.adapter=lora", "model.bits=4"], "Unset model.bits"),
    ],
)
def test_what_cannot_train_is_refused_before_weights_load(job, tmp_path, table, settings, message):
    folder = shutil.copytree(job["model"], tmp_path / "model")
    describe(folder, table)
    (folder / "model.safetensors").write_bytes(b"never read")
    with pytest.raises(UserError, match=message):
        reinforge.train(**builders.changed(job, *settings, model=str(folder)))
