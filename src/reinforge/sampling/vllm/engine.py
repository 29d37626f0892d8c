"""What a server holds: which weights, and whether it is awake."""

import asyncio
import contextlib
import shutil
import time
import uuid
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from reinforge.core.concurrency import shielded
from reinforge.core.errors import ReinforgeError, SamplerLost, UserError
from reinforge.core.protocols import Weights
from reinforge.sampling.vllm.server import Server
from reinforge.sampling.vllm.tokens import IMPOSSIBLE
from reinforge.sampling.vllm.weights import WeightFiles


@dataclass(frozen=True)
class LoadedWeights:
    """One sending of weights. The server stamps each reply with its label."""

    version: int
    label: str  # never used twice, as a version is after a restart
    model: str | None

    def body(self, ids: Sequence[int], options: Mapping[str, Any]) -> dict[str, Any]:
        return {"model": self.model, "token_ids": ids, "sampling_params": options}


@dataclass(frozen=True)
class StagedWeights:
    version: int
    files: Path
    since: float  # when the transfer began, which has one timeout for all its stages


class Engine:
    """Weights pass through `folder`, which the server must see. One call runs at a time.

    With `discards`, the server drops its weights when it sleeps, since new ones usually follow.
    The last files are then kept, for when it is needed before that, as after an evaluation.
    """

    def __init__(
        self, server: Server, weight_files: WeightFiles, folder: Path, *, discards: bool
    ) -> None:
        self.server = server
        self._files, self._folder, self._discards = weight_files, folder, discards
        error = ReinforgeError(f"{server} has not been sent the weights.")
        self._loaded: LoadedWeights | Exception = error
        self._asleep = True  # an earlier run may have left it so

    async def ready(self) -> LoadedWeights:
        if isinstance(self._loaded, Exception):
            raise self._loaded
        loaded = self._loaded
        if self._asleep and self._discards:
            # If the request that needs it were cancelled meanwhile, no weights would be held.
            files = self._folder / loaded.label
            await shielded(self.load(StagedWeights(loaded.version, files, time.monotonic())))
        elif self._asleep:
            async with self.within("did not wake up"):
                await self.server.call("/wake_up")
            self._asleep = False
        return loaded

    async def stage(self, weights: Weights) -> StagedWeights:
        """Write the files. The server can go on sampling meanwhile."""
        if weights.tensors is None:
            raise ReinforgeError("A vLLM sampler needs the weights themselves, and got none.")
        files = self._folder / f"step-{weights.version}-{uuid.uuid4().hex[:8]}"
        since = time.monotonic()
        async with self.within(f"was not handed the weights of step {weights.version}"):
            try:
                files.mkdir(parents=True)
                await asyncio.to_thread(self._files.write, weights.tensors, files)
            except TimeoutError:
                raise
            except (OSError, SafetensorError) as error:
                shutil.rmtree(files, ignore_errors=True)
                raise ReinforgeError(
                    f"The weights for vLLM could not be written in {self._folder}: {error}. "
                    "Make room there; for a server that is started, TMPDIR names the place."
                ) from None
        return StagedWeights(weights.version, files, since)

    async def load(self, staged: StagedWeights) -> None:
        """Until one succeeds, requests fail as it did: the server may hold a mixture."""
        what = f"did not load the weights of step {staged.version}"
        self._loaded = ReinforgeError(f"{self.server} {what}.")
        try:
            async with self.within(what, staged.since):
                self._loaded = loaded = await self._swap(staged)
        except ReinforgeError as error:
            self._loaded = error
            raise
        is_needed = self._discards or loaded.model  # the server may read an adapter's again
        for files in self._folder.iterdir():
            if not (is_needed and files == staged.files):
                await asyncio.to_thread(shutil.rmtree, files, ignore_errors=True)

    async def sleep(self) -> None:
        """The cache is dropped. The weights are too, or else they move to the host's memory."""
        if not self._asleep:
            self._asleep = True
            async with self.within("did not go to sleep"):
                await self.server.call(f"/sleep?level={2 if self._discards else 1}")

    def confirm(self, choice: Mapping[str, Any], loaded: LoadedWeights) -> None:
        """Check the stamp on a reply's last piece."""
        if other := {span["version"] for span in choice["weight_versions"] or ()} - {loaded.label}:
            raise SamplerLost(
                f"{self.server} sampled from the weights {other.pop()!r}, and was sent "
                f"{loaded.label!r}. It has been restarted, or another run uses it too."
            )

    def close(self) -> None:
        self.server.stop()
        shutil.rmtree(self._folder, ignore_errors=True)

    async def _swap(self, staged: StagedWeights) -> LoadedWeights:
        server = self.server
        if self._asleep:  # the cache's memory comes later, which leaves room for loading
            await server.call("/wake_up?tags=weights")
        await server.call("/pause?mode=abort")
        try:
            model = await self._files.load(server, staged.files)
        except ReinforgeError as error:
            raise type(error)(f"{error}\nIt must be able to read {staged.files}.") from None
        if self._asleep:
            await server.call("/wake_up?tags=kv_cache")
            self._asleep = False
        loaded = LoadedWeights(staged.version, staged.files.name, model)
        if not (await server.call("/reset_prefix_cache")).json()["success"]:
            raise ReinforgeError(server.report("could not drop what the old weights cached."))
        await server.call("/update_weight_version", {"new_version": loaded.label})
        await server.call("/resume")
        await self._try(loaded)
        return loaded

    async def _try(self, loaded: LoadedWeights) -> None:
        """Draw the only token allowed. Its probability is 1 if the server reports it as drawn."""
        options = {"max_tokens": 1, "allowed_token_ids": [0], "logprobs": 0, "ignore_eos": True}
        (choice,) = (await self.server.generate(loaded.body([0], options)))["choices"]
        if not choice.get("weight_versions"):
            raise UserError(f"{self.server} does not say which weights it used. Use vLLM 0.32.")
        self.confirm(choice, loaded)
        if IMPOSSIBLE < choice["logprobs"]["content"][0]["logprob"] < -1e-6:
            raise UserError(
                f"{self.server} reports log-probabilities without the temperature. "
                f"{self.server.advice}"
            )

    @contextlib.asynccontextmanager
    async def within(self, what: str, since: float | None = None) -> AsyncIterator[None]:
        spent = 0 if since is None else time.monotonic() - since
        try:
            async with asyncio.timeout(self.server.timeout - spent):
                yield
        except TimeoutError:
            what += f" within {self.server.timeout:g} s. If it needs longer, raise cluster.timeout."
            raise ReinforgeError(self.server.report(what)) from None
