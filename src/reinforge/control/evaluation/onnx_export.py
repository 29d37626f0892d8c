"""`control export`: a policy as ONNX, from raw observations to the environment's actions."""

import contextlib
import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from reinforge.control.policy import Policy
from reinforge.control.saved_runs import load_policy
from reinforge.core.errors import ReinforgeError, UserError
from reinforge.core.extras import require_extra
from reinforge.runs.files import PathLike

_PROBES = 100  # observations on which the file must agree with the policy


def export(run: PathLike, out: PathLike, *, checkpoint: str | int = "last") -> Path:
    """Write a policy as an ONNX file, as `reinforge control export` does, and return its path.

    The file has a batched input for each array of the observation, and the output `action`. It is
    written only if ONNX Runtime gives the policy's actions on random observations.

    :param run: The run, or its folder.
    :param out: The file to write, whose name ends in .onnx.
    :param checkpoint: Which policy to export: "last", "best" or a checkpoint's number.
    """
    require_extra("Export", "onnx")
    if (path := Path(out).expanduser()).suffix != ".onnx":
        raise UserError(f"{path}: give the file to write, with a name such as policy.onnx.")
    model = _Deployed(load_policy(run, checkpoint)).eval()
    probes = _probes(model.policy)
    names = [".".join(map(str, ("observation", *field.path))) for field in model.fields]
    with torch.no_grad():
        expected = model(*probes).numpy()
    # The exporter warns of its own internals, and of packages that it does not need here.
    with warnings.catch_warnings(action="ignore"), contextlib.ExitStack() as stack:
        logger = logging.getLogger("torch.onnx")
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        program: Any = torch.onnx.export(
            model,
            tuple(probe[:2] for probe in probes),
            input_names=names,
            output_names=["action"],
            dynamic_shapes=(tuple({0: "batch"} for _ in probes),),
            verbose=False,
        )
    proto = program.model_proto
    for node in proto.graph.node:  # stack traces, with this machine's paths
        del node.metadata_props[:]
    content = proto.SerializeToString()
    _check(content, dict(zip(names, probes, strict=True)), expected)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        aside = path.with_name(f".{path.name}.partial")
        aside.write_bytes(content)
        aside.replace(path)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Choose another file.") from None
    return path


class _Deployed(nn.Module):
    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy, self.fields = policy, policy.spaces.observation.fields

    def forward(self, *arrays: Tensor) -> Tensor:
        pairs = zip(self.fields, arrays, strict=True)
        columns = [field.columns(x.reshape(x.shape[0], -1)).float() for field, x in pairs]
        return self.policy(torch.cat(columns, 1))


def _probes(policy: Policy) -> list[Tensor]:
    """Random observations, spread as those that the policy was trained on if it knows how."""
    generator, space, probes = torch.Generator().manual_seed(0), policy.spaces.observation, []
    rows = torch.randn(_PROBES, space.size, generator=generator)
    if policy.normalizer.enabled:
        rows = policy.normalizer.centre + rows / policy.normalizer.scale
    pieces = rows.split([field.size for field in space.fields], 1)
    for field, values in zip(space.fields, pieces, strict=True):
        if field.kind == "image":
            values = torch.randint(256, values.shape, generator=generator, dtype=torch.uint8)
        elif field.kind == "category":
            drawn = torch.randint(2**31, (_PROBES, len(field.counts)), generator=generator)
            values = torch.tensor(field.starts) + drawn % torch.tensor(field.counts)
        probes.append(values.reshape(_PROBES, *field.shape).contiguous())
    return probes


def _check(content: bytes, inputs: dict[str, Tensor], expected: np.ndarray) -> None:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    (actions,) = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
    agrees = np.isclose(actions, expected, rtol=1e-3, atol=1e-4 * max(np.abs(expected).max(), 1))
    # Rounding may break a near tie between discrete actions the other way.
    if agrees.mean() < (1 if expected.dtype.kind == "f" else 0.98):
        raise ReinforgeError(
            f"In ONNX Runtime, {1 - agrees.mean():.0%} of the actions differ from the policy's, so "
            "nothing was written. Try other versions of onnxscript and onnxruntime."
        )
