"""From a run's settings to a sampler whose server is up."""

import logging
import re
import shlex
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from reinforge.config.settings import ClusterSettings
from reinforge.core.errors import UserError
from reinforge.models.devices import Hardware
from reinforge.models.files.source import ModelSource
from reinforge.models.memory.plan import MemoryPlan
from reinforge.sampling.vllm import command
from reinforge.sampling.vllm.engine import Engine
from reinforge.sampling.vllm.process import ServerProcess
from reinforge.sampling.vllm.sampler import VllmSampler
from reinforge.sampling.vllm.server import Server
from reinforge.sampling.vllm.tokens import spare_ids
from reinforge.sampling.vllm.weights import weight_files_for

_TESTED = "0.32"

log = logging.getLogger("reinforge")


async def open_sampler(
    cluster: ClusterSettings,
    source: ModelSource,
    decode: Callable[[Sequence[int]], str],
    memory: MemoryPlan,
    hardware: Hardware,
    cache_gb: float | None = None,
    *,
    index: int,
    folder: Path,
    colocated: bool,
) -> VllmSampler:
    """Reach sampler `index`'s URL, or start a server on all the devices that this process sees.

    `folder` is the run's. It gets a started server's log, and another's weights pass through it.
    """
    vllm, timeout = cluster.vllm, cluster.timeout
    spare, folder = spare_ids(source), folder.resolve()
    weight_files = weight_files_for(source, hardware.dtype)
    needed = [*command.NEEDED_OPTIONS, *weight_files.options]
    if vllm.url:
        variables = [f"{name}={value}" for name, value in command.NEEDED_VARIABLES.items()]
        advice = f"Start it with: {shlex.join([*variables, 'vllm', 'serve', source.base, *needed])}"
        server, scratch = Server(vllm.url[index], timeout, advice), folder / f".vllm-{index}"
    else:
        port, url = command.free_address(vllm.host)
        words = [*command.program(vllm), "serve", *command.model_options(source, hardware), *needed]
        words += command.device_options(cache_gb, hardware, memory, colocated)
        words += [f"--host={vllm.host}", f"--port={port}", *vllm.args]
        scratch = Path(tempfile.mkdtemp(prefix="reinforge-vllm-"))
        output = _logs(folder) / f"vllm-{index}.log"
        process = ServerProcess(words, command.environment(hardware, spare), output, scratch)
        server = Server(url, timeout, f"Use vLLM {_TESTED}, and check cluster.vllm.args.", process)
    # Another's server must keep its weights, and these options give one weights that are not sent.
    has_more = vllm.url or any(re.match("--.*(spec|lora|config)", word) for word in vllm.args)
    discards = colocated and weight_files.is_complete and not has_more
    engine = Engine(server, weight_files, scratch, discards=discards)
    try:
        await server.wait_until_up()
        await _check_context(server, min(memory.longest, source.context or memory.longest))
        await _check_version(server)
        async with engine.within("did not describe its model"):
            await weight_files.inspect(server)
    except BaseException:
        engine.close()
        raise
    return VllmSampler(engine, decode, spare, sleeps=colocated)


def _logs(folder: Path) -> Path:
    try:
        (folder / "logs").mkdir(exist_ok=True)
    except OSError:  # this node does not see the run folder
        return Path(tempfile.mkdtemp(prefix="reinforge-logs-"))
    return folder / "logs"


async def _check_version(server: Server) -> None:
    if not f"{(version := await server.version())}.".startswith(f"{_TESTED}."):
        log.warning(
            f"{server} is version {version}, and only {_TESTED} is tested. Updates to it may fail."
        )


async def _check_context(server: Server, longest: int) -> None:
    if (context := await server.context()) < longest:
        raise UserError(
            f"{server} takes sequences of {context} tokens, and this run's may have {longest}. "
            "Lower rollout.max_tokens, or give it more memory or a larger --max-model-len."
        )
