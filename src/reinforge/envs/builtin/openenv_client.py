"""`openenv`: an environment on an OpenEnv server, with a WebSocket session for each episode.

It speaks the protocol itself, as OpenEnv's package needs an MCP SDK older than the `mcp` tool's.
"""

import asyncio
import contextlib
import functools
import json
import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import httpx

from reinforge.config.settings.base import Strings
from reinforge.core.cells import structured
from reinforge.core.errors import ReinforgeError, UserError, suggest
from reinforge.core.extras import require_extra
from reinforge.core.records import Task
from reinforge.envs.builtin.actions import stated
from reinforge.envs.builtin.observations import as_text
from reinforge.envs.tools.addresses import checked_url
from reinforge.rewards.verifiers.replies import last_block

_SEEDS = 2**31
_LARGEST_MESSAGE = 2**26
_FIRST_WAIT, _LONGEST_WAIT = 0.05, 1.0  # for a free session


@dataclass
class OpenEnv:
    """An environment on an OpenEnv server. It resets with `arguments` and the column `options`."""

    seed: int = 0
    _: KW_ONLY
    url: str
    action: str | None = None  # the field that takes the turn. Default: a lone one, or else JSON
    show: Strings | None = None  # the observation's fields. Default: all but `metadata`
    arguments: dict[str, Any] | None = None
    instructions: str = ""  # go before the first observation

    def __post_init__(self) -> None:
        require_extra("The openenv environment", "openenv")
        url = checked_url("env.url", self.url, ("http", "https", "ws", "wss"))
        self._rest = re.sub(r"^(http|ws)", "", url.rstrip("/").removesuffix("/ws"), flags=re.I)
        schemas = _schemas(f"http{self._rest}/schema")
        self._schema, self._fields = schemas["action"], _fields(schemas["action"])
        shown = [*_fields(schemas["observation"]), "metadata"]
        for setting, names, known in (
            ("action", [self.action] if self.action else [], self._fields),
            ("show", self.show or [], shown),
        ):
            if (name := min(set(names) - set(known), default=None)) is not None:
                raise UserError(
                    f"env.{setting}: there is no field {name!r}. {suggest(name, known)}"
                )
        needed = self._schema.get("required") or list(self._fields)
        self._field = self.action or (needed[0] if len(needed) == 1 else None)
        self._socket: Any = None

    async def reset(self, task: Task) -> str:
        from websockets.asyncio.client import connect

        options = structured(task.columns.get("options"))
        data = {"seed": self.seed % _SEEDS, **(self.arguments or {})}
        data |= options if isinstance(options, Mapping) else {}
        wait = _FIRST_WAIT
        while True:
            # No pings: the loop that would answer them pauses while the policy samples.
            self._socket = await connect(
                f"ws{self._rest}/ws", max_size=_LARGEST_MESSAGE, ping_interval=None
            )
            reply = await self._ask("reset", data)
            if reply.get("code") != "CAPACITY_REACHED":
                break
            await self.close()
            await asyncio.sleep(wait)
            wait = min(2 * wait, _LONGEST_WAIT)
        form = f"Write each action as a JSON object with these fields: {json.dumps(self._fields)}"
        hint = "" if self._field else form
        return "\n".join(filter(None, (self.instructions, hint, self._shown(reply))))

    async def step(self, text: str) -> tuple[str, float | None, bool]:
        action: Any = text.strip()
        if self._field is None or not _takes_text(self._fields[self._field]):
            action = stated(last_block(text, ("json",)))
            with contextlib.suppress(ValueError, RecursionError):
                action = json.loads(action, parse_constant=str)
        if self._field is None and not isinstance(action, dict):
            return "That is not a JSON object.", 0.0, False
        reply = await self._ask("step", {self._field: action} if self._field else action)
        if reply.get("code") == "VALIDATION_ERROR":
            faults = (
                f"{' '.join(map(str, e['loc']))}: {e['msg']}" for e in reply.get("errors", ())
            )
            return f"That is not a valid action. {'; '.join(faults)}", 0.0, False
        reward = reply.get("reward")
        return self._shown(reply), float(reward or 0), bool(reply.get("done"))

    async def close(self) -> None:
        socket, self._socket = self._socket, None
        if socket is not None:
            await socket.close()

    async def _ask(self, kind: str, data: Any) -> dict[str, Any]:
        from websockets.exceptions import ConnectionClosed

        with contextlib.suppress(ConnectionClosed):  # a full server says so, and hangs up
            await self._socket.send(json.dumps({"type": kind, "data": data}, default=str))
        return dict(json.loads(await self._socket.recv())["data"])

    def _shown(self, reply: Mapping[str, Any]) -> str:
        if "observation" not in reply:
            raise ReinforgeError(f"the OpenEnv server failed: {reply.get('message')!s:.300}")
        fields = reply["observation"]
        names = self.show or [name for name in fields if name != "metadata"]
        return as_text({name: fields.get(name) for name in names})


@functools.lru_cache(maxsize=8)
def _schemas(url: str) -> dict[str, Any]:
    try:
        found = httpx.get(url, timeout=60).raise_for_status().json()
        return {name: dict(found[name]) for name in ("action", "observation")}
    except (httpx.HTTPError, ValueError, LookupError, TypeError) as error:
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise UserError(f"env.url: no OpenEnv server answers at {url} ({cause}).") from None


def _fields(schema: Mapping[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in schema.get("properties", {}).items() if k != "metadata"}


def _takes_text(field: Mapping[str, Any]) -> bool:
    """Any text, as opposed to one of a few."""
    return any(k.get("type") == "string" and "enum" not in k for k in field.get("anyOf", [field]))


openenv = OpenEnv
__all__ = ["openenv"]
