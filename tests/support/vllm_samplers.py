"""Opening a vLLM sampler as a run would, and watching its processes."""

import asyncio
import contextlib
import os
import time
from dataclasses import replace

import psutil

from reinforge.config.settings import Settings
from reinforge.models.devices import choose_hardware
from reinforge.models.files.source import open_model
from reinforge.models.loading.load import skeleton
from reinforge.models.memory.plan import plan_memory
from reinforge.models.memory.shape import measure_shape
from reinforge.models.memory.workload import rollout_workload
from reinforge.sampling.vllm.factory import open_sampler


async def opened(model, folder, vllm, *, timeout=10, colocated=False, adapter=None):
    adapter = {"name": adapter} if isinstance(adapter, str) else adapter
    settings = Settings(
        model={"name": model, "device": "cpu", "adapter": adapter},
        data={"source": "unused"},
        rollout={"max_tokens": 64},
        cluster={"vllm": vllm, "timeout": timeout},
    )
    source, hardware = open_model(settings.model), choose_hardware(settings.model)
    shape = measure_shape(skeleton(source), hardware, None)
    work = replace(rollout_workload(settings, 16), trains=False)
    memory = plan_memory(shape, work, settings, hardware)
    parts = settings.cluster, source, source.tokenizer.decode, memory, hardware
    return await open_sampler(*parts, index=0, folder=folder, colocated=colocated)


async def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        await asyncio.sleep(0.002)


def server_of(owner, word):
    """Every process in the session of the child of `owner` whose command has this word."""
    living = (child for child in owner.children() if not is_gone(child))
    (server,) = (child for child in living if word in child.cmdline())
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(OSError):
            if os.getsid(process.pid) == server.pid:
                found.append(process)
    return sorted(found, key=lambda process: process != server)


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
