"""PEFT's kinds of adapter against PEFT's own forward."""

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from support import builders, model_checks, plain, tiny
from support.ci_cases import in_ci
from transformers import AutoModelForCausalLM

import reinforge
from reinforge.core.errors import UserError
from reinforge.models.loading.adapters import merged

KINDS = {
    "dora": {"rank": 4},
    "rslora": {"rank": 4},
    "pissa": {"rank": 4},
    "olora": {"rank": 4},
    "ia3": {},
    "lokr": {"decompose_factor": 4},
    "loha": {"rank": 2, "alpha": 4},
    "vera": {"rank": 8, "d_initial": 0.5},
    "miss": {"rank": 4},
    "oft": {"oft_block_size": 8},
    "fourierft": {"n_frequency": 20, "scaling": 10.0},
    "gralora": {"rank": 4},
    "ln_tuning": {},
}
IDS = torch.tensor([[5, 6, 7, 8]])


def logits(network):
    return network.head(network.outputs([IDS[0].numpy()]).hidden)[None]


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_is_sampled_trained_and_saved_exactly(tiny_model, tmp_path, kind):
    adapter = {"name": kind} | KINDS[kind]
    base = plain.load(tiny_model())(IDS).logits
    torch.testing.assert_close(logits(tiny.loaded(tiny_model(), adapter=adapter)), base)
    network = tiny.network(tiny_model(), adapter=adapter)
    trained = logits(network)
    assert network.fast
    assert (trained - base).abs().max() > 1e-2

    model = model_checks.own_model(AutoModelForCausalLM, tiny_model(), network)
    (reply,) = model_checks.sample(network, [(5, 6)])
    expected = plain.logprobs(model, (5, 6), reply.ids).tolist()
    assert reply.draw.logprobs == pytest.approx(expected, abs=1e-4)
    batch = builders.random_batch((3, 2))
    model_checks.assert_learns_as(
        network, model, batch, lambda e: plain.turn_logprobs(model, e.turns[0])
    )

    network.wrapper.save_pretrained(tmp_path / "adapter")
    again = tiny.loaded(str(tmp_path / "adapter"))
    torch.testing.assert_close(logits(again), trained, atol=1e-4, rtol=0)
    merged(again.wrapper).save_pretrained(tmp_path / "merged")
    torch.testing.assert_close(
        plain.load(tmp_path / "merged")(IDS).logits, trained, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("kind", in_ci(["dora", "vera"], ["dora"]))
def test_a_run_resumes_and_exports(job, tmp_path, kind):
    job = builders.changed(job, f"model.adapter={kind}", "model.adapter.rank=8", steps=2)
    run = reinforge.train(**job)
    reinforge.train(**job | {"out": tmp_path / "halves", "steps": 1})
    reinforge.train(**job | {"out": tmp_path / "halves", "resume": True})
    assert builders.final_weights(tmp_path / "halves") == builders.final_weights(run.path)
    trained = AutoPeftModelForCausalLM.from_pretrained(run.model).eval()(IDS).logits
    exported = plain.load(reinforge.export(run, tmp_path / "export", checkpoint=2, merge=True))
    torch.testing.assert_close(exported(IDS).logits, trained, atol=1e-4, rtol=0)
    assert (trained - plain.load(job["model"])(IDS).logits).abs().max() > 1e-3
    with pytest.raises(UserError, match="training goes on with it"):
        tiny.loaded(str(run.model), adapter={"name": "lora", "rank": 8})


def test_a_kinds_own_settings_reach_peft(tiny_model):
    adapter = {"name": "lokr", "rank": 2, "alpha": 6, "decompose_both": True, "targets": "up_proj"}
    network = tiny.loaded(tiny_model(), adapter=adapter)
    config = network.wrapper.peft_config["default"]
    assert (config.r, config.alpha, config.decompose_both) == (2, 6, True)
    assert all("up_proj" in name for name, p in network.model.named_parameters() if p.requires_grad)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["=prefix_tuning"], "virtual tokens"),
        (["=adalora"], "change of ranks"),
        (["=lily"], "depends on later ones"),
        (["=dorra"], "Did you mean 'dora'"),
        (["=ia3", ".rank=4"], r"model\.adapter\.rank: ia3 has no such setting"),
        (["=vera", ".d_inital=1"], "Did you mean 'd_initial'"),
        (["=vera", ".d_initial=high"], "d_initial = 'high'.*number"),
        (["=lora", ".r=4"], "Here it is 'rank'"),
        (["=lora", ".lora_dropout=0.1"], "disagree"),
        (["=lora", ".init_lora_weights=eva"], "choose from true, gaussian"),
        (
            ["=lora", '.targets=["q_proj","vproj"]'],
            "no layer is named 'vproj'. Did you mean 'v_proj'",
        ),
        (["=road"], "divisible by group_size"),
    ],
)
def test_what_cannot_work_is_refused_with_the_cause(job, settings, message):
    with pytest.raises(UserError, match=message):
        reinforge.train(**builders.changed(job, *(f"model.adapter{text}" for text in settings)))
    assert not (job["out"] / "metrics.jsonl").exists()


@pytest.mark.parametrize("kind", ["dora", "rslora"])
def test_an_adapter_over_4_bits_is_merged_exactly(tiny_model, tmp_path, kind):
    folder = tiny_model(hidden_size=64, intermediate_size=64)
    network = tiny.network(folder, bits=4, adapter={"name": kind, "rank": 4})
    trained = logits(network)
    merged(network.wrapper).save_pretrained(tmp_path)
    torch.testing.assert_close(plain.load(tmp_path)(IDS).logits, trained, atol=1e-4, rtol=0)


def test_only_lora_goes_over_4_bits(job):
    with pytest.raises(UserError, match="works under lora, dora and rslora"):
        reinforge.train(**builders.changed(job, "model.adapter=ia3", "model.bits=4"))
