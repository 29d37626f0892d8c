"""Signals that read several models' whole distributions at the same tokens.

Only hidden states are kept for a micro-batch. The output layers run on a few rows at a time, and
again in the backward pass, so no model's tokens x vocabulary table is ever held.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from reinforge.core.protocols import Chunk, Signal
from reinforge.core.records import Segment
from reinforge.learner.signals.forward_pass import queries_of
from reinforge.learner.signals.logit_chunks import LogitChunk
from reinforge.models.memory import plan
from reinforge.models.networks.network import Network

_TABLES_PER_MODEL = 4  # logits, log-probabilities, and what a reader makes of them


def compare(
    signal: Signal, turns: Sequence[Segment], networks: Sequence[Network], states: Sequence[Tensor]
) -> Tensor:
    """The signal at every token of the turns. Only the first model gets a gradient."""
    queries = queries_of(turns)

    def read(rows: slice, *pieces: Tensor) -> Tensor:
        def chunk(network: Network, hidden: Tensor) -> Chunk:
            return LogitChunk(hidden, network.head(hidden), queries[rows])

        with torch.no_grad():
            others = list(map(chunk, networks[1:], pieces[1:]))
        return signal.read(chunk(networks[0], pieces[0]), *others)

    row_bytes = 4 * networks[0].vocabulary * _TABLES_PER_MODEL * len(networks)
    size = max(plan.LOGIT_CHUNK_BYTES // row_bytes, 1)
    values = []
    for index, pieces in enumerate(zip(*(hidden.split(size) for hidden in states), strict=True)):
        rows = slice(index * size, (index + 1) * size)
        values.append(checkpoint(read, rows, *pieces, use_reentrant=False))
    return torch.cat(values)
