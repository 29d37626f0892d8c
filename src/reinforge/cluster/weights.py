"""Published weights, in Ray's object store."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ray
import torch
from torch import Tensor

from reinforge.core.errors import ReinforgeError

BUCKET_BYTES = 2**28


@dataclass(frozen=True)
class Buckets:
    """A `Weights.tensors`. The weights stay in the store for as long as anyone holds one of these.

    A node fetches each bucket once, for all its workers, and a reader holds one at a time.
    """

    refs: tuple[Any, ...]  # each of NumPy arrays by name, which Ray reads without a copy
    timeout: float  # for each

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        for index, ref in enumerate(self.refs):
            ray.wait(list(self.refs[index : index + 2]), timeout=0)  # fetches the next meanwhile
            try:
                arrays = ray.get(ref, timeout=self.timeout)
            except ray.exceptions.GetTimeoutError:
                raise ReinforgeError(
                    f"The weights did not arrive within {self.timeout:g} s. If that can take "
                    "longer, raise cluster.timeout."
                ) from None
            for name, array in arrays.items():
                yield name, torch.tensor(array)  # the store's own memory is read-only


def in_buckets(sizes: Mapping[str, int]) -> list[Sequence[str]]:
    """The names in order, as many to a bucket as fit, given each tensor's bytes."""
    buckets: list[list[str]] = []
    room = 0
    for name, size in sizes.items():
        if size > room:
            buckets.append([])
            room = BUCKET_BYTES
        buckets[-1].append(name)
        room -= size
    return list(buckets)
