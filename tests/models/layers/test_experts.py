"""Mixtures of experts against transformers' loop over experts, and PEFT's W + BA."""

import copy
import functools
import json
import tomllib

import peft
import pytest
import tomli_w
import torch
import transformers
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from support import builders, plain, tiny
from support.triton_on_cpu import interpreted
from torch.utils._python_dispatch import TorchDispatchMode

import reinforge
from reinforge.config.settings import ModelSettings
from reinforge.core.errors import UserError
from reinforge.kernels import trial
from reinforge.models.devices import Hardware, choose_hardware
from reinforge.models.files.source import open_model
from reinforge.models.layers import experts_trial
from reinforge.models.layers.experts_trial import LOOP, TRITON, agrees
from reinforge.models.layers.experts_weights import experts_in
from reinforge.models.loading.adapters import merged
from reinforge.models.loading.load import load_model, network_of, skeleton
from reinforge.models.loading.quantization import Quantized
from reinforge.models.memory.shape import measure_shape

SIZES = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 16}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4, "num_experts_per_tok": 2}
QWEN = {"num_experts": 4, "moe_intermediate_size": 32}
GATED_DELTA = QWEN | {"shared_expert_intermediate_size": 32}
GATED_DELTA |= {"layer_types": ["linear_attention", "full_attention"]}
GATED_DELTA |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
GATED_DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
GROUPED = {"n_routed_experts": 4, "moe_intermediate_size": 32, "n_group": 1, "topk_group": 1}
MIXTURES = {
    "qwen3_moe": QWEN,
    "qwen3_5_moe_text": GATED_DELTA,
    "qwen3_next": GATED_DELTA,
    "gpt_oss": {"num_local_experts": 4},
    "gemma4_text": QWEN
    | {"enable_moe_block": True, "top_k_experts": 2, "global_head_dim": 16}
    | {"hidden_size_per_layer_input": 0},
    "granitemoehybrid": {"num_local_experts": 4, "shared_intermediate_size": 32}
    | {"layer_types": ["attention"] * 2},
    "nemotron_h": GROUPED
    | {
        "layers_block_type": ["mamba", "moe", "attention"],
        "moe_shared_expert_intermediate_size": 32,
    }
    | {"mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 4, "n_groups": 1}
    | {"chunk_size": 8},
    "lfm2_moe": QWEN | {"num_dense_layers": 0, "layer_types": ["conv", "full_attention"]},
    "mixtral": {"num_local_experts": 4},
    "deepseek_v3": GROUPED
    | {"first_k_dense_replace": 0, "num_hidden_layers": 3, "q_lora_rank": 64, "kv_lora_rank": 64}
    | {"qk_rope_head_dim": 16, "qk_nope_head_dim": 8, "v_head_dim": 16},
}
IDS = torch.arange(5, 17)[None]
LORA = {"name": "lora", "rank": 4}


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    @functools.cache
    def make(kind):
        ids = {"bos_token_id": tiny.START, "eos_token_id": tiny.END, "pad_token_id": tiny.PAD}
        options = SIZES | ids | MIXTURES[kind] | {"vocab_size": tiny.VOCABULARY}
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, initializer_range=0.1, **options)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for name, parameter in model.named_parameters():
            if "experts" in name or "router" in name or ".gate." in name:
                parameter.data = (torch.randn_like(parameter) / 10).bfloat16().float()
        model.save_pretrained(folder := tmp_path_factory.mktemp(kind))
        tiny.tokenizer().save_pretrained(folder)
        return str(folder)

    return make


def ours(folder, **settings):
    """With any adapter moved off its start."""
    source = open_model(ModelSettings(name=str(folder), **{"device": "cpu"} | settings))
    hardware = choose_hardware(source.settings)
    network = network_of(load_model(source, hardware, seed=0), source, hardware)
    torch.manual_seed(1)
    for name, parameter in network.model.named_parameters():
        if "lora_B" in name and not source.adapter:
            parameter.data.normal_(std=0.02)
    return network


def theirs(folder, adapter=None):
    kind = transformers.AutoModelForCausalLM
    model = kind.from_pretrained(folder, experts_implementation="eager")
    if adapter:
        model = peft.PeftModel.from_pretrained(model, adapter, is_trainable=True).get_base_model()
    return model.eval()


def results(model):
    logits = model(input_ids=IDS.to(model.device), use_cache=False).logits.float().cpu()
    return logits, plain.gradient(model, logits.log_softmax(-1)[0, range(12), IDS[0] + 1].sum())


def assert_same(model, reference, tolerance=1e-4):
    (logits, gradient), expected = results(model), results(reference)
    assert (logits - expected[0]).norm() < tolerance * expected[0].norm()
    plain.assert_same_gradient(gradient, expected[1], tolerance)


def forms(model):
    return {experts.config._experts_implementation for experts in experts_in(model)}


def adapted(network):
    """The rank on each of the experts' projections."""
    wrappers = [m for m in network.model.modules() if hasattr(m, "parameter_name")]
    return {wrapper.parameter_name: wrapper.r["default"] for wrapper in wrappers}


@pytest.mark.parametrize("kind", MIXTURES)
def test_logits_and_gradients_are_transformers_own(mixture, kind):
    model = ours(mixture(kind)).model
    assert forms(model) == {LOOP}
    assert_same(model, theirs(mixture(kind)))


@pytest.mark.parametrize("kind", MIXTURES)
def test_lora_reaches_the_experts_and_peft_loads_it(mixture, tmp_path, kind):
    network = ours(mixture(kind), adapter=LORA)
    assert forms(network.model) == {LOOP}
    assert list(adapted(network).values()) == [2, 2]  # two experts share the rank of 4
    network.wrapper.save_pretrained(tmp_path / "first")
    ours(tmp_path / "first").wrapper.save_pretrained(tmp_path / "again")
    assert_same(network.model, theirs(mixture(kind), tmp_path / "again"))


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss", "nemotron_h"])
def test_4_bit_experts_pass_gradients_and_are_merged(mixture, tmp_path, kind):
    network = ours(mixture(kind), adapter=LORA, bits=4)
    network.wrapper.save_pretrained(tmp_path / "adapter")
    reference = theirs(mixture(kind), tmp_path / "adapter")
    for name, parameter in reference.named_parameters():
        if network.model.get_parameter(name).dtype == torch.uint8:
            parameter.data = dequantize_4bit(*quantize_4bit(parameter.data, quant_type="nf4"))
        elif ".experts." in name and parameter.ndim == 3:
            weight = parameter.data.mT if kind == "gpt_oss" else parameter.data
            parts = quantize_4bit(weight.contiguous(), blocksize=32, quant_type="nf4")
            weight.copy_(dequantize_4bit(*parts))
    assert_same(network.model, reference)
    merged(network.wrapper).save_pretrained(tmp_path / "merged")
    found = theirs(tmp_path / "merged")(IDS).logits
    torch.testing.assert_close(found, reference(IDS).logits, atol=1e-4, rtol=0)


def test_experts_can_stay_unrounded_over_a_4_bit_base(mixture):
    model = ours(mixture("qwen3_moe"), adapter=LORA, bits=4, round_experts=False).model
    found = {name: p for name, p in model.named_parameters() if name.endswith("down_proj")}
    stored = [
        p for n, p in theirs(mixture("qwen3_moe")).named_parameters() if n.endswith("down_proj")
    ]
    assert stored and all(torch.equal(a, b) for a, b in zip(found.values(), stored, strict=True))


@pytest.mark.parametrize("bits", [None, 4])
def test_the_plan_counts_the_bytes_that_are_held(mixture, bits):
    source = open_model(ModelSettings(name=mixture("qwen3_moe"), adapter=LORA, bits=bits))
    model = ours(source.base, adapter=LORA, bits=bits).model
    scales = [m.weight.absmax for m in model.modules() if hasattr(m, "quant_state")]
    tensors = (*model.parameters(), *model.buffers(), *scales)
    held = sum(tensor.untyped_storage().nbytes() for tensor in tensors) if bits else None
    cpu = Hardware(torch.device("cpu"), torch.float32)
    shape = measure_shape(skeleton(source), cpu, bits and Quantized(True, "nf4"))
    assert shape.weights == pytest.approx(held or 4 * model.num_parameters(), rel=0.01)
    assert shape.product_count > 2 * (4 * 64 * 64 + 2 * 3 * 64 * 32)  # attention, two experts


def test_autocast_checkpointing_and_copies_keep_the_gradient(mixture):
    network = ours(mixture("gpt_oss"), adapter=LORA, precision="bfloat16")
    twin = copy.deepcopy(network)
    twin.checkpoint_activations()
    with network.hardware.autocast():
        logits, gradient = results(network.model)
        for parameter in network.model.parameters():
            parameter.data.zero_()  # the copy must read none of these
        torch.testing.assert_close(results(twin.model), (logits, gradient), atol=0, rtol=0)
    assert forms(twin.model) == {LOOP}
    assert {grad.dtype for grad in gradient.values()} == {torch.float32}


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        is_new = isinstance(result, torch.Tensor) and not function.is_view
        self.seen.append((function, result.numel() if is_new else 0))
        return result


@pytest.mark.parametrize("bits", [None, 4])
def test_decoding_runs_the_same_operations_on_any_routing_and_copies_no_weight(mixture, bits):
    layer, runs = ours(mixture("gpt_oss"), adapter=LORA, bits=bits).model.model.layers[0], []
    for index in ([[0, 1], [1, 0]], [[3, 2], [0, 1]]):
        inputs = torch.ones(2, 64), torch.tensor(index), torch.ones(2, 2)
        with torch.no_grad(), Operations() as operations:
            layer.mlp.experts(*inputs)
        runs.append(operations.seen)
    assert runs[0] == runs[1]
    reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    assert not any(reads & set(function.tags) for function, _ in runs[0])
    assert max(size for _, size in runs[0]) == 2 * 2 * 64


def test_the_triton_form_passes_its_trial_under_the_interpreter(mixture):
    network = ours(mixture("gpt_oss"), adapter=LORA, bits=4, precision="bfloat16")
    with interpreted():
        assert agrees(experts_in(network.model)[0], TRITON, {"down_proj": 2}, network.hardware)


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{}, {"adapter": LORA}, {"adapter": LORA, "bits": 4}])
@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_experts_are_captured_in_a_graph(mixture, kind, settings):
    network = ours(mixture(kind), device="cuda", **settings)
    assert forms(network.model) == {TRITON}
    layer = network.model.model.layers[0].mlp.experts
    x, shares = torch.randn(8, 64, device="cuda"), torch.rand(8, 2, device="cuda")
    index, graph = torch.rand(8, 4, device="cuda").topk(2).indices, torch.cuda.CUDAGraph()
    with torch.no_grad(), network.hardware.autocast():
        layer(x, index, shares)
        with torch.cuda.graph(graph):
            found = layer(x, index, shares)
        index.copy_(3 - index)
        graph.replay()
        torch.testing.assert_close(found, layer(x, index, shares))


@pytest.mark.parametrize("kernels", ["plain", "tuned"])
def test_transformers_serves_where_the_grouped_form_may_not(mixture, monkeypatch, caplog, kernels):
    functions = experts_trial.ALL_EXPERTS_FUNCTIONS
    wrong = {LOOP: lambda *args, right=functions[LOOP], **options: 1.01 * right(*args, **options)}
    monkeypatch.setattr(functions, "_local_mapping", wrong)
    monkeypatch.setattr(trial, "outcomes", {})
    model = ours(mixture("mixtral"), kernels=kernels).model
    assert ("experts is not used" in caplog.text) == (kernels == "tuned")
    assert_same(model, theirs(mixture("mixtral")))


@pytest.mark.parametrize(
    ("kind", "settings", "expected"),
    [
        ("qwen3_moe", {"targets": ["q_proj", "gate_proj"]}, {"gate_up_proj": 2}),
        ("qwen3_moe", {"targets": ["up_proj", "down_proj"]}, {"gate_up_proj": 2, "down_proj": 2}),
        ("mixtral", {"targets": "w2"}, {"down_proj": 2}),
        ("qwen3_next", {"targets": "shared_expert.up_proj"}, {}),
        ("qwen3_moe", {"rank_pattern": {}}, {"gate_up_proj": 4, "down_proj": 4}),
        ("qwen3_moe", {"target_parameters": ["experts.down_proj"]}, {"down_proj": 4}),
        ("qwen3_moe", {"experts": False}, {}),
        ("qwen3_moe", {"name": "dora"}, {}),
        ("qwen3_moe", {"init_lora_weights": "orthogonal"}, {}),
    ],
)
def test_settings_choose_the_experts_weights(mixture, kind, settings, expected):
    assert adapted(ours(mixture(kind), adapter=LORA | settings)) == expected


@pytest.mark.parametrize(("name", "scale"), [("lora", 32 / 4), ("rslora", 32 / 2)])
def test_experts_have_the_scale_of_the_other_layers(mixture, name, scale):
    model = ours(mixture("qwen3_moe"), adapter=LORA | {"name": name}).model
    scales = [m.scaling["default"] for m in model.modules() if hasattr(m, "lora_A")]
    assert scales == pytest.approx([scale] * 12)


@pytest.mark.parametrize("settings", [{"targets": "up_proj"}, {"experts": True}])
def test_other_kinds_are_refused_on_experts(mixture, settings):
    with pytest.raises(UserError, match=r"(only lora and rslora reach|use lora or rslora with)"):
        ours(mixture("qwen3_moe"), adapter={"name": "dora"} | settings)


@pytest.mark.parametrize("is_older", [False, True])
def test_a_run_resumes_and_exports(job, mixture, tmp_path, is_older):
    """An older run has no setting for the experts, and no adapter on them."""
    job = builders.changed(job, "model.adapter=lora", model=mixture("qwen3_moe"), steps=2)
    first = builders.changed(job, "model.adapter.experts=false") if is_older else job
    run = reinforge.train(**first)
    halves = reinforge.train(**first | {"out": tmp_path / "halves", "steps": 1})
    if is_older:
        tables = tomllib.loads(halves.config.read_text())
        del tables["model"]["adapter"]["experts"], tables["data"]["version"]
        halves.config.write_text(tomli_w.dumps(tables))
    early = reinforge.export(halves, tmp_path / "early", checkpoint=1)
    assert (
        bool(json.loads((early / "adapter_config.json").read_text())["target_parameters"])
        != is_older
    )
    reinforge.train(**job | {"out": halves.path, "resume": True})
    assert builders.final_weights(halves.path) == builders.final_weights(run.path)
    exported = theirs(reinforge.export(halves, tmp_path / "export", checkpoint=2, merge=True))
    expected = theirs(job["model"], run.model)(IDS).logits
    torch.testing.assert_close(exported(IDS).logits, expected, atol=1e-4, rtol=0)
    stacks = (experts_in(model)[0].down_proj for model in (exported, theirs(job["model"])))
    assert torch.equal(*stacks) == is_older
