"""One episode of many turns, whoever leads it: its contexts, its limits, and its record."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from reinforge.config.settings import RolloutSettings
from reinforge.core.protocols import Sampler
from reinforge.core.records import Episode, Exchange, Finish, Sampling, Segment, Task, ToolCall
from reinforge.core.seeds import derive_seed
from reinforge.envs.episode import spoken_ids, take_turn
from reinforge.envs.formats import Format, Messages, TemplateFormat
from reinforge.envs.template_syntax import as_tool_call
from reinforge.envs.toolbox import Schema
from reinforge.models.dialogue import Dialogue
from reinforge.models.transcript import Said, Transcript


class SamplerFailure(Exception):
    """Carries the sampler's own error past the handlers that are there for the user's code."""

    def __init__(self, error: Exception) -> None:
        self.error = error


@dataclass(frozen=True)
class Rules:
    """What all of a run's conversations share."""

    dialogue: Dialogue
    format: Format
    settings: RolloutSettings
    max_turns: int
    max_tokens: int  # of any context with its turn


@dataclass(eq=False)
class Turn:
    said: Said
    exchange: Exchange  # replaced as it is answered
    content: str  # without thinking and calls
    call_ids: list[str]
    answered: bool  # it did not end inside a thought


class Conversation:
    def __init__(self, rules: Rules, sampler: Sampler, sampling: Sampling, seed: int) -> None:
        self.rules, self.transcript = rules, Transcript(rules.dialogue)
        self.turns: list[Turn] = []
        self.limit: Finish | None = None  # the one that has ended it
        self.opening = ""
        self.completion: str | None = None  # what a tool has made, to be graded as the reply
        self._offered: dict[str, None] = {}
        self._sampler, self._sampling, self._seed = sampler, sampling, seed
        self._started = self._calls = 0
        self._open: list[Segment] = []  # turns that nothing has carried on from

    @property
    def has_turns_left(self) -> bool:
        return self._started < self.rules.max_turns

    async def speak(
        self, messages: Messages, schemas: Sequence[Schema] = (), stop: Sequence[str] = ()
    ) -> Turn | None:
        """The policy's next turn, or None at a limit of the episode."""
        rules, sampling = self.rules, self._sampling
        if not self.has_turns_left:
            self.limit = Finish.TURNS
            return None
        context = self.transcript.context(*rules.format.shown(messages, schemas))
        room = rules.max_tokens - len(context.segment.path_ids)
        if room < 1:
            if not self._started:
                raise ValueError(
                    f"the first prompt has {rules.max_tokens - room} tokens, which leaves no room "
                    f"in rollout.max_episode_tokens = {rules.max_tokens}"
                )
            self.limit = Finish.LENGTH
            return None
        strings = (*sampling.stop_strings, *rules.format.stop_strings(schemas), *stop)
        sampling = replace(
            sampling, max_tokens=min(sampling.max_tokens, room), stop_strings=strings
        )
        rewritten = self._started > 0 and context.after not in self._open
        self._open = [turn for turn in self._open if turn is not context.after]
        self._started += 1
        self._offered |= dict.fromkeys(schema.name for schema in schemas)
        seed = derive_seed(self._seed, self._started)
        try:
            segment, finish = await take_turn(context.segment, self._sampler, sampling, seed)
        except Exception as error:
            raise SamplerFailure(error) from error
        self._open.append(segment)
        if finish is Finish.LENGTH and len(segment.ids) == room:
            self.limit = Finish.LENGTH
        turn = self._read(self.transcript.said(context, segment, spoken_ids(segment)), schemas)
        turn.exchange = replace(turn.exchange, cut=finish is Finish.LENGTH, rewritten=rewritten)
        self.turns.append(turn)
        return turn

    def episode(self, task: Task, finish: Finish, error: str = "") -> Episode:
        if not self.turns:
            return Episode(task, (), finish, error=error)
        chat = self.rules.dialogue.chat
        exchanges = {turn.said.turn: turn.exchange for turn in self.turns}
        inner = {segment for turn in exchanges for segment in turn.path[:-1]}
        paths = tuple(turn for turn in exchanges if turn not in inner)
        last = self.turns[-1]
        text = last.exchange.text, last.exchange.reasoning, last.answered
        if self.completion is not None:
            text = self.completion, last.exchange.reasoning, True
        episode = Episode(task, paths, finish, *text, tools=tuple(self._offered), error=error)
        return replace(
            episode,
            opening=self.opening,
            out_of_room=self.limit is Finish.LENGTH,
            pieces=tuple(piece for turn in episode.turns for piece in chat.pieces(turn.ids)),
            exchanges=tuple(exchanges[turn] for turn in episode.turns),
        )

    def _read(self, said: Said, schemas: Sequence[Schema]) -> Turn:
        form, chat = self.rules.format, self.rules.dialogue.chat
        reading = chat.read(said.context.segment.path_ids, spoken_ids(said.turn))
        is_native = isinstance(form, TemplateFormat)
        content, calls = reading.completion, list[ToolCall]()
        if schemas and (reading.answered or not is_native):  # a closing tag stops a thought too
            before, calls = form.syntax.read(said.text, schemas)
            calls = calls if form.parallel else calls[:1]
            content = before.strip() if calls else content
        ids = [f"call{self._calls + index:05d}" for index in range(len(calls))]
        self._calls += len(calls)
        if is_native and calls:
            written: list[Any] = [
                as_tool_call(call.name or "unknown", dict(call.arguments), key)
                for call, key in zip(calls, ids, strict=True)
            ]
            said = replace(said, content=content, calls=written)
        exchange = Exchange(reading.completion, reading.reasoning, tuple(calls))
        return Turn(said, exchange, content, ids, reading.answered)
