"""Searches a `corpus` with BM25, or asks a retriever at `url` in Search-R1's protocol."""

import logging
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass

import httpx
import numpy as np

from reinforge.config.schedules import value_at
from reinforge.config.settings.base import Count, Positive, Strings
from reinforge.core.errors import ReinforgeError, UserError
from reinforge.core.extras import require_extra
from reinforge.envs.tool_calling.toolbox import Setup, ToolError
from reinforge.envs.tools.addresses import checked_url
from reinforge.envs.tools.corpus import Passage, passage_in, read_corpus, terms
from reinforge.envs.tools.query_tool import Answer, QueryTool
from reinforge.rewards.workers.threads import Threads

_WORDS, _SECONDS = 200, 20.0
_THREADS = 32
_WAITS = (0.0, 0.5, 2.0)  # before each try
_MOST_TERMS = 512  # of a query


@dataclass(kw_only=True)
class Search(QueryTool):
    corpus: str | None = None
    url: str | None = None
    top_k: Count = 3
    columns: Strings | None = None  # of the corpus, that make up a passage
    words: Count = _WORDS  # a longer passage is split
    timeout: Positive = _SECONDS  # of one request to `url`

    name = "search"
    description = "Search for passages of text. The best matches come first."
    scheduled = ("top_k",)
    waits_for_service = True

    def __post_init__(self) -> None:
        if (self.corpus is None) == (self.url is None):
            raise UserError(
                "The search tool needs either a corpus, with --set tool.search.corpus=FILE, or a "
                "retriever, with --set tool.search.url=http://HOST:PORT/retrieve."
            )
        if self.url is not None and (self.columns or self.words != _WORDS):
            raise UserError("tool.search.columns and .words are for a corpus. Remove them.")
        if self.corpus is not None and self.timeout != _SECONDS:
            raise UserError("tool.search.timeout is for a retriever at a url. Remove it.")
        self._threads = Threads(_THREADS if self.url else 2)
        self._source = (
            Retriever(self.url, self.timeout)
            if self.url is not None
            else Index(read_corpus(str(self.corpus), self.columns or (), self.words))
        )

    def close(self) -> None:
        self._threads.close(wait=False)
        if isinstance(self._source, Retriever):
            self._source.close()

    def _for_episode(self, setup: Setup) -> Answer:
        count = value_at(self.top_k, setup.step)

        async def answer(query: str) -> str:
            if not query.strip():
                raise ToolError("The query is empty.")
            found = await self._threads.run(lambda _: self._source.find(query, count))
            return listed(found)

        return answer


def listed(passages: Iterable[Passage]) -> str:
    """As Search-R1 lays them out."""
    titled = (f"(Title: {p.title}) {p.text}" if p.title else f": {p.text}" for p in passages)
    return "\n".join(f"Doc {n}{text}" for n, text in enumerate(titled, 1)) or "Nothing was found."


class Index:
    def __init__(self, passages: list[Passage]) -> None:
        require_extra("Searching a corpus", "retrieval")
        import bm25s

        logging.getLogger("bm25s").setLevel(logging.WARNING)  # it sets its own to DEBUG
        self._passages, self._index = passages, bm25s.BM25()
        self._numbers: dict[str, int] = {}
        numbered = [
            [self._numbers.setdefault(t, len(self._numbers)) for t in terms(f"{p.title} {p.text}")]
            for p in passages
        ]
        if not self._numbers:
            raise UserError("tool.search.corpus holds no words. Name a file of passages.")
        self._index.index((numbered, dict(self._numbers)), show_progress=False)

    def find(self, query: str, count: int) -> list[Passage]:
        """Only passages that share a term with the query. Ties go by the corpus's order."""
        known = [self._numbers[t] for t in terms(query)[:_MOST_TERMS] if t in self._numbers]
        if not known:
            return []
        scores = self._index.get_scores(known)
        cut = max(len(scores) - count, 0)
        near = np.flatnonzero((scores >= np.partition(scores, cut)[cut]) & (scores > 0))
        return [self._passages[i] for i in near[np.argsort(-scores[near], kind="stable")][:count]]


class Retriever:
    """Posts {"queries", "topk", "return_scores"}, and reads {"result": [[{"document"}]]}."""

    def __init__(self, url: str, seconds: float) -> None:
        self._url, self._seconds = checked_url("tool.search.url", url), seconds
        self._client: httpx.Client | None = None
        self._lock = threading.Lock()
        try:
            self.find("test", 1)
        except ReinforgeError as error:
            self.close()
            raise UserError(f"{error} Check the server, and tool.search.url.") from None

    def find(self, query: str, count: int) -> list[Passage]:
        sendable = query.encode(errors="replace").decode()
        body = {"queries": [sendable], "topk": count, "return_scores": True}
        for wait in _WAITS:
            time.sleep(wait)
            try:
                response = self._connection().post(self._url, json=body)
            except httpx.HTTPError as error:
                cause = f"cannot be reached ({str(error) or type(error).__name__})"
                continue
            cause = f"answered {response.status_code}: {' '.join(response.text.split()):.200}"
            if response.status_code == 200:
                try:
                    hits = response.json()["result"][0][:count]
                    return [passage_in(hit.get("document", hit)) for hit in hits]
                except (ValueError, LookupError, TypeError, AttributeError):
                    cause += ", which is not in Search-R1's format"
            if response.status_code < 500 and response.status_code != 429:
                break
        raise ReinforgeError(f"The retriever at {self._url} {cause}.")

    def close(self) -> None:
        with self._lock:
            if self._client is not None:
                self._client.close()
            self._client = None

    def _connection(self) -> httpx.Client:
        with self._lock:
            self._client = self._client or httpx.Client(timeout=self._seconds)
            return self._client


search = Search
__all__ = ["search"]
