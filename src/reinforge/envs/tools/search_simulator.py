"""`simulated_search`: a model writes the results, useful or noisy. ZeroSearch, arXiv:2505.04588"""

import itertools
import random
import re
from dataclasses import dataclass
from typing import Annotated

from annotated_types import Ge, Le

from reinforge.config.schedules import value_at
from reinforge.config.settings.base import Count
from reinforge.core.errors import UserError
from reinforge.core.seeds import derive_seed
from reinforge.envs.tool_calling.toolbox import Setup, ToolError
from reinforge.envs.tools.corpus import Passage
from reinforge.envs.tools.query_tool import Answer, QueryTool
from reinforge.envs.tools.retrieval import Search, listed
from reinforge.envs.tools.simulator import Simulator, SimulatorSettings
from reinforge.rewards.judges.prompt_text import escaped, prompt_text

_PROMPT = """Act as a search engine. Someone is working on this question: {question}
Its answer is: {answer}
They search for: {query}

Write {count} {quality} results of about 30 words each. Useful results hold the facts that the \
search asks for. Noisy ones are near its subject, but do not help to find the answer. Put each on \
a line of its own, starting with "Doc 1:", "Doc 2:" and so on, and write nothing else."""
_SLOT = re.compile(r"\{(question|answer|query|count|quality)\}")
_LABEL = re.compile(r"^[\s*#-]*Doc(?:ument)? ?\d+[*\s]*[:.)][*\s]*", re.IGNORECASE | re.MULTILINE)
_LONGEST_QUERY = 1000  # characters


@dataclass(kw_only=True)
class SimulatedSearch(SimulatorSettings, QueryTool):
    """A second model writes the search results. To the policy, the tool looks like `search`."""

    top_k: Count = 5
    noise: Annotated[float, Ge(0), Le(1)] = 0.0  # each call's chance of noisy results
    prompt: str = _PROMPT  # for a simulator that was tuned on words of its own

    name = Search.name
    description = Search.description
    scheduled = ("top_k", "noise")
    waits_for_service = True

    def __post_init__(self) -> None:
        for slot in ("{query}", "{quality}") if self.noise else ("{query}",):
            if slot not in self.prompt:
                raise UserError(f"tool.simulated_search.prompt has no {slot}. Add it.")
        self._simulator = Simulator("tool.simulated_search", self)

    def close(self) -> None:
        self._simulator.close()

    def _for_episode(self, setup: Setup) -> Answer:
        calls, task = itertools.count(), setup.task
        count, known = value_at(self.top_k, setup.step), task.answer
        known = known[0] if isinstance(known, list | tuple) and known else known
        asked = task.columns.get("question") or prompt_text(task.prompt)

        async def answer(query: str) -> str:
            if not query.strip():
                raise ToolError("The query is empty.")
            seed = derive_seed(setup.seed, "search", setup.step, next(calls), query)
            is_noisy = random.Random(seed).random() < value_at(self.noise, setup.step)
            slots = {
                "question": asked,
                "answer": "not known" if known is None else known,
                "query": " ".join(query[:_LONGEST_QUERY].split()),
                "count": count,
                "quality": "noisy" if is_noisy else "useful",
            }
            text = escaped(_SLOT.sub(lambda slot: str(slots[slot[1]]), self.prompt))
            written = (await self._simulator.ask(text, seed)).text
            parts = _LABEL.split(written)[1:] or written.splitlines()
            return listed([Passage("", " ".join(p.split())) for p in parts if p.strip()][:count])

        return answer


simulated_search = SimulatedSearch
__all__ = ["simulated_search"]
