"""`user`: a model plays someone whose needs the policy must find out. UserRL, arXiv:2509.19736"""

import math
import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Literal

from annotated_types import Ge

from reinforge.core.cells import structured
from reinforge.core.concurrency import gather
from reinforge.core.errors import ReinforgeError, UserError, where
from reinforge.core.records import Task
from reinforge.core.seeds import derive_seed
from reinforge.envs.tools.simulator import SimulatorSettings, shared
from reinforge.rewards.judges.prompt_text import judge_prompt, prompt_text
from reinforge.rewards.judges.questions import NoVerdict, verdict

_TRIES = 3  # for a verdict that can be read
_ROLE = (
    "You are the user in a conversation with an assistant. Your brief, which it cannot see, says "
    "who you are and what you want. Be brief, as people are, and tell a detail only when asked."
)
_NUMBERS = r"none|\d{1,6}(?:(?: ?, ?|,? and )\d{1,6})*"


@dataclass
class User(SimulatorSettings):
    """A second model plays a user, from the task's hidden `persona`, `goal` and `details`.

    The policy wins by asking about every detail or, without details, by meeting the goal. Dense
    rewards give each turn the share of the details, by importance, that it is first to ask about.
    """

    seed: int = 0
    _: KW_ONLY
    rewards: Literal["sparse", "dense", "off"] = "sparse"
    turn_penalty: Annotated[float, Ge(0)] = 0.0

    def __post_init__(self) -> None:
        if self.rewards == "off" and self.turn_penalty:
            raise UserError("env.turn_penalty is a reward, and env.rewards is off. Remove one.")
        self._simulator = shared("env", self)

    def check(self, task: Task) -> None:
        has_details = bool(_details(task))
        if self.rewards == "dense" and not has_details:
            raise UserError(
                f"{where(task)}: dense rewards need a column `details`, with a list of what the "
                "assistant should find out. Add it, or --set env.rewards=sparse."
            )
        if self.rewards == "sparse" and not (has_details or task.columns.get("goal")):
            raise UserError(
                f"{where(task)}: the simulated user needs a column `goal` or `details`. Add one, "
                "or --set env.rewards=off and give a --reward."
            )

    def reset(self, task: Task) -> str:
        self.check(task)
        details = _details(task)
        self._open, self._whole = dict(enumerate(details, 1)), sum(size for _, size in details)
        brief = {name: task.columns.get(name) for name in ("persona", "goal")}
        brief["details"] = "; ".join(text for text, _ in details)
        self._brief = "\n".join(f"{name}: {value}" for name, value in brief.items() if value)
        self._said = [f"user: {prompt_text(task.prompt)}"]
        return ""

    async def step(self, text: str) -> tuple[str, float | None, bool]:
        self._said.append(f"assistant: {text}")
        if self.rewards == "off":
            reply, reward, is_won = await self._reply(), None, False
        else:
            both: list[Any] = await gather([self._reply(), self._graded()])
            reply, (share, is_won) = both
            reward = (share if self.rewards == "dense" else is_won) - self.turn_penalty
        self._said.append(f"user: {reply}")
        return reply, reward, is_won

    async def _reply(self) -> str:
        form = "Write only the user's next message."
        answer = await self._simulator.ask(self._asking(_ROLE, form), self._seed("reply"))
        return re.sub(r"^user:\s*", "", answer.text, flags=re.IGNORECASE)

    async def _graded(self) -> tuple[float, bool]:
        if not self._open:
            form = "Has the assistant met the user's goal? End with `Met: yes` or `Met: no`."
            is_met = (await self._verdict(form, "Met", "yes|no")).lower() == "yes"
            return float(is_met), is_met
        listed = "\n".join(f"{number}. {text}" for number, (text, _) in self._open.items())
        form = (
            f"Which of these does the assistant's last message directly ask about?\n{listed}\n"
            "End with a line `Asked: LIST`, where LIST is their numbers, or the word none."
        )
        asked = set(map(int, re.findall(r"\d+", await self._verdict(form, "Asked", _NUMBERS))))
        found = [self._open.pop(number) for number in sorted(asked & self._open.keys())]
        return sum(size for _, size in found) / self._whole, not self._open

    async def _verdict(self, form: str, label: str, pattern: str) -> str:
        question = self._asking("You are checking a conversation against the user's brief.", form)
        for attempt in range(_TRIES):
            answer = await self._simulator.ask(question, self._seed(attempt), greedy=not attempt)
            try:
                return verdict(answer, label, pattern)
            except NoVerdict as error:
                problem = error
        raise ReinforgeError(f"env.model could not grade the turn: {problem}")

    def _asking(self, request: str, form: str) -> str:
        blocks = {"conversation": "\n\n".join(self._said)}
        return judge_prompt(f"{request}\n\nThe brief:\n{self._brief or 'none'}", blocks, form)

    def _seed(self, purpose: int | str) -> int:
        return derive_seed(self.seed, purpose, len(self._said))


def _details(task: Task) -> list[tuple[str, float]]:
    """Each with its importance."""
    given = structured(task.columns.get("details")) or []
    if isinstance(given, Mapping):
        given = [f"{name}: {value}" for name, value in given.items() if value is not None]
    details = []
    for item in given if isinstance(given, list) else re.split(r"[;\n]", str(given)):
        row = item if isinstance(item, Mapping) else {"text": item}
        size = 1.0 if row.get("importance") is None else row["importance"]
        if "text" not in row or not isinstance(size, int | float) or not 0 < size < math.inf:
            raise UserError(
                f"{where(task)}: {item!r:.60} is not a detail. Write a text, or "
                '{"text": "the budget is 500", "importance": 2}.'
            )
        if text := str(row["text"]).strip():
            details.append((text, float(size)))
    return details


user = User
__all__ = ["user"]
