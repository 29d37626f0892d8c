"""How the learners of a run find each other."""

import ipaddress
import os
import socket
from collections.abc import Sequence
from datetime import timedelta

import psutil
import torch
from torch import distributed

# One may wait while another loads or writes a large model. A death is the controller's to notice.
_PATIENCE = timedelta(hours=4)


def listen(host: str) -> distributed.TCPStore:
    """The store that the others join. Given no socket, it would listen on every address."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    server = socket.create_server((host, 0), family=family)
    return distributed.TCPStore(
        host,
        server.getsockname()[1],
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=server.detach(),
    )


def join(rank: int, hosts: Sequence[str], port: int, on_gpus: bool) -> None:
    """`hosts` has each learner's address. Tensors on a CPU go by gloo, and on a GPU by NCCL."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(entry.address == hosts[rank] for entry in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            if ipaddress.ip_address(hosts[rank]).is_loopback:
                os.environ.setdefault("NCCL_SOCKET_IFNAME", name)
    distributed.init_process_group(
        "cpu:gloo,cuda:nccl" if on_gpus else "gloo",
        store=distributed.TCPStore(hosts[0], port, timeout=_PATIENCE),
        rank=rank,
        world_size=len(hosts),
        timeout=_PATIENCE,
    )
    # Connect now, while the wait is bounded.
    for device in ("cpu", "cuda") if on_gpus else ("cpu",):
        distributed.all_reduce(torch.zeros(1, device=device))
