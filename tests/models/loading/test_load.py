import pytest
import torch
from safetensors.torch import save_file
from support import plain
from torch.utils._python_dispatch import TorchDispatchMode

from reinforge.config.settings import ModelSettings
from reinforge.models.devices import choose_hardware
from reinforge.models.files.source import open_model
from reinforge.models.loading.load import WEIGHTS_FILE, load_model


class Float32Matrices(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.ndim > 1 and not result.is_meta:
            self.count += result.dtype == torch.float32
        return result


def load(folder, trains, **settings):
    source = open_model(ModelSettings(name=folder, device="cpu", precision="bfloat16", **settings))
    return load_model(source, choose_hardware(source.settings), 0, trains)


@pytest.mark.parametrize("trains", [False, True])
def test_only_a_trained_model_is_ever_held_in_float32(tiny_model, tmp_path, monkeypatch, trains):
    plain.load(tiny_model()).bfloat16().save_pretrained(tmp_path)
    open_model(ModelSettings(name=tiny_model())).tokenizer.save_pretrained(tmp_path)
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # a dispatch mode sees only its own thread
    with Float32Matrices() as made:
        model = load(str(tmp_path), trains)
    assert bool(made.count) == trains
    assert {p.dtype for p in model.parameters()} == {torch.float32 if trains else torch.bfloat16}


def test_a_model_that_is_only_evaluated_gets_its_checkpoints_weights(tiny_model, tmp_path):
    trained = {name: p.detach() + 1 for name, p in plain.load(tiny_model()).named_parameters()}
    save_file(trained, tmp_path / WEIGHTS_FILE)
    model = load(tiny_model(), trains=False, checkpoint=str(tmp_path))
    for name, parameter in model.named_parameters():
        assert torch.equal(parameter, trained[name].bfloat16())
