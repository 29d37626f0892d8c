"""The command line and the environment of a server that we start."""

import os
import shutil
import socket
import sys
from pathlib import Path

import torch

from reinforge.config.settings.vllm import VllmSettings
from reinforge.core.errors import UserError
from reinforge.models.devices import Hardware
from reinforge.models.files.source import ModelSource
from reinforge.models.memory.plan import GB, MemoryPlan

# Any server needs the routes for weights and for ids, and probabilities as they were drawn.
NEEDED_VARIABLES = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
NEEDED_OPTIONS = ["--tokens-only", "--logprobs-mode=processed_logprobs", "--max-logprobs=-1"]

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_ON_ONE_MACHINE = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
    "VLLM_NO_USAGE_STATS": "1",
}
_ON_A_CPU = {
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # the learner has the same cores
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # no worker process, which would spin while it waits
    "TORCHDYNAMO_DISABLE": "1",  # no C++ compiler is needed
}
_CPU_BLOCK = 32  # tokens; sequences share only whole blocks, and vLLM's own are four times this
_USABLE = 0.85  # of the GPU memory that the plan leaves to a sampler
MOST_SPARE_IDS = 1024  # that vLLM's newer model runner can mask


def program(settings: VllmSettings) -> list[str]:
    name, *words = settings.command
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    if not (found := shutil.which(str(Path(name).expanduser()), path=path)):
        raise UserError(
            f"cluster.vllm.command: there is no program {name} on {socket.gethostname()}. Install "
            "it (pip install vllm), give its path, or name a running server in cluster.vllm.url."
        )
    return [found, *words]


def model_options(source: ModelSource, hardware: Hardware) -> list[str]:
    revision = source.base_options["revision"]
    return [
        source.base,
        *([f"--revision={revision}"] if revision else []),
        *(["--trust-remote-code"] if source.settings.trust_remote_code else []),
        f"--dtype={str(hardware.dtype).removeprefix('torch.')}",
        "--generation-config=vllm",
        "--max-model-len=auto",
        "--disable-uvicorn-access-log",
    ]


def device_options(
    cache_gb: float | None, hardware: Hardware, memory: MemoryPlan, colocated: bool
) -> list[str]:
    cache = int((cache_gb or 0) * GB)
    if hardware.is_cpu:
        tokens = max(memory.cache_tokens, memory.longest) + (2 * memory.rows + 2) * _CPU_BLOCK
        cache = cache or tokens * memory.shape.cache
        options = ["--enforce-eager", f"--block-size={_CPU_BLOCK}"]
    else:
        gpus = torch.cuda.device_count()
        share = _USABLE * min(memory.limit / (gpus * hardware.memory()), 1)
        options = [f"--tensor-parallel-size={gpus}", f"--gpu-memory-utilization={share:.2f}"]
        if gpus > 1:  # or else it may place workers of its own on the run's Ray cluster
            options.append("--distributed-executor-backend=mp")
        if colocated:
            options.append("--enable-sleep-mode")
    return [*options, f"--kv-cache-memory-bytes={cache}"] if cache else options


def environment(hardware: Hardware, spare: range) -> dict[str, str]:
    defaults = _ON_A_CPU if hardware.is_cpu else {}
    runner = {"VLLM_USE_V2_MODEL_RUNNER": "0"} if len(spare) > MOST_SPARE_IDS else {}
    return defaults | dict(os.environ) | _ON_ONE_MACHINE | NEEDED_VARIABLES | runner


def free_address(host: str) -> tuple[int, str]:
    """A port that is free on `host`, and the URL by which this machine reaches it."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.create_server((host, 0), family=family) as listener:
            port = listener.getsockname()[1]
    except OSError as error:
        raise UserError(
            f"cluster.vllm.host = {host}: {socket.gethostname()} cannot listen there "
            f"({error.strerror}). Name one of its own addresses, or unset it."
        ) from None
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return port, f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
