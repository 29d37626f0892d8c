"""The plain path: transformers' own forward on one sequence at a time. Shares no product code."""

import torch
import transformers

from support.tiny import VOCABULARY


def load(folder, like=None, four_bits=False):
    """The model in `folder`; with `like`, given that network's adapter and current weights."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    if four_bits:
        round_to_4_bits(model.model.layers)
    if like is not None:
        if like.wrapper is not like.model:
            import peft

            model = peft.get_peft_model(model, like.wrapper.peft_config["default"]).get_base_model()
        trained = {name: p for name, p in like.model.named_parameters() if p.requires_grad}
        assert not model.load_state_dict(trained, strict=False).unexpected_keys
    return model.eval()


def round_to_4_bits(layers):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    for layer in layers.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = dequantize_4bit(*quantize_4bit(layer.weight.data, quant_type="nf4"))


def distributions(model, context, reply, temperature=1.0):
    """[len(reply), vocabulary] log-probabilities."""
    logits = model(input_ids=torch.tensor([[*context, *reply]])).logits[0, :, :VOCABULARY]
    return (logits[len(context) - 1 : -1] / temperature).log_softmax(-1)


def logprobs(model, context, reply, temperature=1.0):
    return distributions(model, context, reply, temperature)[range(len(reply)), list(reply)]


def turn_logprobs(model, turn):
    return logprobs(model, turn.parent.path_ids, turn.ids)


def gradient(model, loss):
    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    grads = torch.autograd.grad(loss, list(parameters.values()), materialize_grads=True)
    return dict(zip(parameters, grads, strict=True))


def assert_same_gradient(found, expected, tolerance=1e-4):
    """Relative to the whole gradient, and loosely for each tensor, so that none can hide."""
    assert found.keys() == expected.keys()
    whole = torch.cat([g.flatten() for g in expected.values()]).norm()
    error = torch.cat([(found[k].cpu() - g).flatten() for k, g in expected.items()]).norm()
    assert whole > 0
    assert error <= tolerance * whole
    for name, grad in expected.items():
        assert (found[name].cpu() - grad).norm() <= 10 * tolerance * (grad.norm() + 1e-3 * whole), (
            name
        )
