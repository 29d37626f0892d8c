"""`recurrence.step` for large states on a CPU, where moving them is most of the cost."""

import torch
from torch import Tensor

# Below this size of one row's state, the calls for each row cost more than copying would.
SMALLEST_STATE_BYTES = 256 << 10


@torch.no_grad()
def step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor | None,
    states: Tensor,
    slots: Tensor,
) -> Tensor:
    """Each state is changed where it lies, so only the first pass over it misses the cache."""
    heads = v.shape[1]
    with torch.autocast("cpu", enabled=False):
        q, k = (x.float().repeat_interleave(heads // x.shape[1], 1)[:, :, None] for x in (q, k))
        decay, values = log_decay.float().exp()[..., None, None], v.float()[:, :, None]
        beta = None if beta is None else beta.float()[..., None, None]
        outputs = []
        for row, slot in enumerate(slots.tolist()):  # on a CPU there is no device to wait for
            state, key, u = states[slot].mul_(decay[row]), k[row], values[row]
            if beta is not None:
                u = (u - torch.bmm(key, state)) * beta[row]
            outputs.append(torch.bmm(q[row], state.addcmul_(key.mT, u)))
        return torch.stack(outputs)[:, :, 0].to(v.dtype)
