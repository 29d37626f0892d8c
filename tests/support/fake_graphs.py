"""What a CUDA graph demands of a decoding step, checked on a CPU."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from reinforge.models.attention.backend import AttentionBackend
from reinforge.models.attention.interface import additive, attend, with_sinks

_READS = ("item", "tolist", "numpy", "cpu", "nonzero", "unique", "masked_select", "__bool__")
_READS += ("__int__", "__float__", "__index__", "unique_consecutive", "bincount")


class HostReads(torch.overrides.TorchFunctionMode):
    """Lists the calls that would make the host wait for a device."""

    def __init__(self):
        super().__init__()
        self.names, self._on_host = [], []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
        # Tensors that have been brought to the host, and what is made from them, cost nothing more.
        is_here = bool(args) and any(args[0] is x for x in self._on_host)
        if name == "cpu":
            result = result.clone()
        if name == "cpu" or is_here:
            self._on_host += tree_leaves(result)
        if name in _READS and not is_here:
            self.names.append(name)
        return result


class Recording(TorchDispatchMode):
    """As a graph does, it replays the same operators on the same memory, and runs no Python."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert torch.Tag.data_dependent_output not in func.tags, func
        if func is torch.ops.aten.index.Tensor:
            assert all(index is None or index.dtype != torch.bool for index in args[1])
        else:
            assert torch.Tag.dynamic_output_shape not in func.tags, func
        result = func(*args, **kwargs or {})
        self.calls.append((func, args, kwargs or {}, result))
        return result

    def replay(self):
        for func, args, kwargs, result in self.calls:
            again = func(*args, **kwargs)
            for kept, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                if isinstance(kept, torch.Tensor) and kept.data_ptr() != new.data_ptr():
                    kept.copy_(new)


def use_recorded_graphs(monkeypatch):
    """Gives a list that gains each graph."""
    graphs = []

    def capture(step):
        step()
        with HostReads() as reads, Recording() as graph:
            step()
        assert not reads.names
        graphs.append(graph)
        return graph.replay

    monkeypatch.setattr("reinforge.sampling.graphs.capture_for", lambda _: capture)
    monkeypatch.setattr("reinforge.kernels.trial.outcomes", {})
    return graphs


def _whole_width(batch):
    def attention(layer, q, k, v, rule):
        back = batch.lengths[:, None] - torch.arange(batch.slots.shape[1])
        visible = (back > 0) & (back <= (rule.window or back.shape[1]))
        keys, values = (x[batch.slots * visible].transpose(1, 2) for x in (k, v))
        mask = additive(visible[:, None, None], q.dtype)
        output, mass = attend(q.unflatten(1, (k.shape[1], -1)), keys, values, mask, rule)
        output, mass = output.flatten(1, 2), mass.flatten(1)
        return output if rule.sinks is None else with_sinks(output, mass, rule.sinks)

    return attention


# Stands in for the Triton kernel, whose launches a dispatch mode cannot see.
FIXED_SHAPES = AttentionBackend(decode=_whole_width, capturable=True)
