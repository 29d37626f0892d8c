"""The records that flow round the loop. All are frozen: change one with `dataclasses.replace`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from typing import TYPE_CHECKING, Any

from reinforge.core.scores import Score

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

Message = Mapping[str, Any]
Prompt = str | list[Message]
Metrics = dict[str, float | None]


@dataclass(frozen=True)
class Task:
    """One row of the data."""

    id: str  # stable across runs and row orders
    prompt: Prompt
    answer: Any = None
    columns: Mapping[str, Any] = field(default_factory=dict)  # the whole row, by its own names
    origin: str = ""  # for messages: "train.jsonl, line 12"
    source: str = ""  # its data source's name, in a mix
    # The row's own arguments of the chat template, such as `tools` or `enable_thinking`.
    template_args: Mapping[str, Any] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Any:
        """A column of the row, or else the task's `prompt`, `answer` or `id`."""
        return {"prompt": self.prompt, "answer": self.answer, "id": self.id, **self.columns}[name]


class Author(StrEnum):
    PROMPT = "prompt"
    POLICY = "policy"
    ENVIRONMENT = "environment"
    DEMONSTRATION = "demonstration"
    START = "start"  # the beginning of a reply, which is only context


class Finish(StrEnum):
    STOP = "stop"
    LENGTH = "length"  # the last turn was cut off, at the turn's limit or the episode's
    TURNS = "turns"  # the policy would have gone on beyond `rollout.max_turns`
    CRASH = "crash"  # the environment or agent failed, so the episode is not graded


class Role(StrEnum):
    TRAINED = "trained"
    BASELINE = "baseline"  # counts in group statistics, and gets no gradient
    CHOSEN = "chosen"
    REJECTED = "rejected"


@dataclass(frozen=True)
class Sampling:
    """How tokens are drawn. Nothing that ships with a model overrides it."""

    max_tokens: int
    temperature: float = 1.0  # 0 is greedy
    top_k: int | None = None
    top_p: float = 1.0
    stop_ids: frozenset[int] = frozenset()
    stop_strings: tuple[str, ...] = ()
    # From each next token's entropy at `temperature` to a factor on that temperature.
    temperature_rule: Callable[[Tensor], Tensor] | None = None

    @property
    def truncates(self) -> bool:
        return self.top_k is not None or self.top_p < 1


@dataclass(frozen=True, eq=False)
class Routing:
    """The experts that sampling sent each token to. They hold for any start of `ids`."""

    ids: np.ndarray  # [tokens]: the context and the reply, but for its last token
    experts: np.ndarray  # [tokens, routers, experts per token]


@dataclass(frozen=True, eq=False)
class Draw:
    """How a segment was sampled, with one entry per token."""

    sampling: Sampling
    logprobs: tuple[float, ...]
    entropies: tuple[float, ...]
    versions: tuple[int, ...]  # of the weights
    support: tuple[np.ndarray, ...] | None = None  # the ids that top-k and top-p left
    temperatures: tuple[float, ...] | None = None  # where a rule varied them
    context: int | None = None  # the hash of the ids that were continued
    exact: bool = True  # the learner would find these values; not so in another precision or engine
    knows_entropies: bool = True  # if not, each is -log p, which is right only in the mean
    routing: Routing | None = None  # for routing replay


@dataclass(frozen=True, eq=False)
class Segment:
    """Token ids by one author. `parent` is the context to train on, whatever was sampled with.

    Segments compare by identity: episodes that fork hold the very same segment.
    """

    ids: tuple[int, ...]
    author: Author
    parent: Segment | None = None
    draw: Draw | None = None

    @property
    def path(self) -> list[Segment]:
        """The segments from the root to this one."""
        path = [self]
        while path[-1].parent is not None:
            path.append(path[-1].parent)
        return path[::-1]

    def start(self, length: int) -> Segment:
        """Its first tokens, as a segment of their own."""
        draw = self.draw
        if draw is not None:
            names = "logprobs", "entropies", "versions", "support", "temperatures"
            per_token = {name: getattr(draw, name) for name in names}
            draw = replace(draw, **{k: v and v[:length] for k, v in per_token.items()})
        return replace(self, ids=self.ids[:length], draw=draw)

    @property
    def path_ids(self) -> tuple[int, ...]:
        return tuple(token for segment in self.path for token in segment.ids)


class CallStatus(StrEnum):
    OK = "ok"
    MALFORMED = "malformed"  # it could not be read, or its arguments do not fit the tool
    UNKNOWN = "unknown"  # there is no such tool
    ERROR = "error"  # the tool raised
    TIMEOUT = "timeout"
    NOT_RUN = "not_run"  # the episode ended first, or the user's agent sent back no result


@dataclass(frozen=True)
class ToolCall:
    name: str  # empty where none could be read
    arguments: Mapping[str, Any] = field(default_factory=dict)
    result: str = ""  # as the policy saw it
    status: CallStatus = CallStatus.NOT_RUN


@dataclass(frozen=True)
class Exchange:
    """One turn as text: what the policy wrote, and what answered it."""

    text: str  # after any reasoning block, with any tool calls as they were written
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    observation: str | None = None  # the environment's answer; the tools' are in `calls`
    reward: float | None = None  # the environment's; an agent's goes with its last turn
    cut: bool = False  # the turn hit its token limit
    shortened: bool = False  # an answer to it was above the limit on observations
    rewritten: bool = False  # its context did not carry on from an earlier turn: a new path
    messages: tuple[Message, ...] = ()  # what an agent sent for this turn, since the turn before
    new_context: bool = False  # the agent did not carry on from that one: `messages` is all it sent


@dataclass(frozen=True, eq=False)
class Episode:
    """One attempt at a task. It counts once in group statistics, however many paths it has."""

    task: Task
    paths: tuple[Segment, ...]  # the last segment of each path; rewritten history starts a new one
    finish: Finish = Finish.STOP
    completion: str = ""  # the policy's last turn, after any reasoning block
    reasoning: str = ""
    answered: bool = True  # false where a reasoning block was left open
    role: Role = Role.TRAINED
    scores: Mapping[str, Score] = field(default_factory=dict)
    reward: float | None = None  # the weighted sum of the scores; filters and evaluation read it
    shaped: float | None = None  # the reward after shaping; objectives read it
    # One per trained token, on top of `shaped`, from scores placed at a turn, a span or a token.
    token_rewards: tuple[float, ...] | None = None
    pieces: tuple[str, ...] = ()  # the text of each trained token; a special one has none
    exchanges: tuple[Exchange, ...] = ()  # one per turn, with tools, an environment or an agent
    opening: str = ""  # the environment's first observation, where it took the prompt's place
    tools: tuple[str, ...] = ()  # the names of those that were offered
    out_of_room: bool = False  # it reached `rollout.max_episode_tokens`
    error: str = ""  # why it crashed
    guidance: float = 0.0  # how much help it was drawn with: 0 is none, 1 all that there is
    written_calls: tuple[ToolCall, ...] = ()  # in a reply that had no tools to run them

    @cached_property
    def turns(self) -> tuple[Segment, ...]:
        """The segments to train on, each once, in order."""
        trained = (Author.POLICY, Author.DEMONSTRATION)
        segments = (segment for leaf in self.paths for segment in leaf.path)
        return tuple(dict.fromkeys(s for s in segments if s.author in trained and s.ids))

    @property
    def calls(self) -> tuple[ToolCall, ...]:
        return tuple(call for exchange in self.exchanges for call in exchange.calls)

    @property
    def length(self) -> int:
        return sum(len(turn.ids) for turn in self.turns)

    @property
    def whole_length(self) -> int:
        """With any start that is not trained on, as the length limit counts it."""
        starts = {s for leaf in self.paths for s in leaf.path if s.author is Author.START}
        return self.length + sum(len(start.ids) for start in starts)


# What the objective made of each trained token, by name: "advantage", "selected", "weight",
# "ratio" and "ref_logprob", each where it was computed.
Trace = dict[Episode, dict[str, list[float]]]


@dataclass(frozen=True)
class Group:
    """Any number of episodes that are compared with each other."""

    episodes: tuple[Episode, ...]

    @property
    def has_spread(self) -> bool:
        """Whether the raw rewards tell any two episodes apart."""
        return len({e.reward for e in self.episodes if e.reward is not None}) > 1


@dataclass(frozen=True)
class Batch:
    """What one step trains on."""

    groups: tuple[Group, ...]
    metrics: Metrics = field(default_factory=dict)
    dropped: tuple[Group, ...] = ()  # sampled and filtered out; kept for the record
    on_policy: bool = False  # drawn by the current weights, in the contexts that are trained on
    objective: str = "objective"  # the name of the objective that it is for
    version: int | None = None  # of the weights that are to learn from it, if rollouts run ahead
    published: int | None = None  # the newest version that the sampler has, if there is a sampler
