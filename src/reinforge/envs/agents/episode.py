"""An episode that the user's agent leads, through a chat endpoint of its own."""

import asyncio
import json
import logging
from dataclasses import replace
from typing import Any

from reinforge.core.records import CallStatus, Finish, Message, ToolCall
from reinforge.envs.agents.openai_chat import (
    BadRequest,
    ChatMessage,
    ChatRequest,
    Json,
    assistant_message,
    completion,
    token_logprobs,
)
from reinforge.envs.agents.session import (
    AgentReply,
    AgentRequest,
    AgentResult,
    AgentSession,
    LostReply,
    open_agent_session,
)
from reinforge.envs.runtime.env_factory import EnvFactory
from reinforge.envs.runtime.episode_state import EpisodeState, SamplerFailure, Turn
from reinforge.envs.runtime.executor import ExecutorLost
from reinforge.envs.single_turn import spoken_ids
from reinforge.envs.tool_calling.execution import checked_arguments
from reinforge.envs.tool_calling.signatures import BadArguments
from reinforge.envs.tool_calling.toolbox import Setup
from reinforge.models.text.chat_template import as_tool_call
from reinforge.models.text.dialogue import TemplateRefused
from reinforge.models.text.transcript import SampledTurn

_MAX_LOST = 8  # for each turn that an episode may have


async def run_agent(env_factory: EnvFactory, state: EpisodeState, setup: Setup) -> Finish:
    handler = _RequestHandler(state)
    try:
        async with env_factory.executor.open(open_agent_session, setup) as session:
            reward = await _serve_requests(session, handler)
    except (SamplerFailure, ExecutorLost):
        raise
    except Exception:
        if not handler.refused:
            raise
        reward = 0.0  # it failed for being stopped: leaving it out would make running on free
    if not state.turns:
        raise RuntimeError("it returned without calling the endpoint, or waiting for its reply")
    last = state.turns[-1]
    last.exchange = replace(last.exchange, reward=reward)
    return state.limit or (Finish.LENGTH if last.exchange.cut else Finish.STOP)


async def _serve_requests(session: AgentSession, handler: "_RequestHandler") -> float | None:
    """Answer the agent's requests, side by side, until it gives its reward."""

    async def answer(asked: AgentRequest) -> None:
        reply = await handler.answer(asked.number, asked.request)
        del sampling[asked.number]
        await session.reply(asked.number, reply)

    listening = asyncio.ensure_future(session.listen())
    tasks: set[asyncio.Future[Any]] = {listening}
    sampling: dict[int, asyncio.Future[None]] = {}  # by request
    try:
        while True:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done - {listening}:
                if not task.cancelled():
                    task.result()
            tasks -= done
            if listening not in done:
                continue
            match listening.result():
                case AgentResult(reward):
                    return reward
                case AgentRequest(number) as asked:
                    sampling[number] = asyncio.ensure_future(answer(asked))
                    tasks.add(sampling[number])
                case LostReply(number):
                    if unwanted := sampling.get(number):
                        unwanted.cancel()
                        await asyncio.wait([unwanted])
                    handler.withdraw(number)
            tasks.add(listening := asyncio.ensure_future(session.listen()))
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


class _RequestHandler:
    """Answers one agent's requests."""

    def __init__(self, state: EpisodeState) -> None:
        self.refused = False
        self._state = state
        self._replies: dict[int, tuple[Any, Turn]] = {}  # by request, with its message's match key
        self._sent_back: set[Turn] = set()
        self._losses = 0

    async def answer(self, number: int, request: ChatRequest) -> AgentReply:
        self._warn_of_sampling(request)
        try:
            turns = self._sampled(request.messages)
            self._sent_back |= set(turns.values())
            turn = await self._state.next_turn(
                self._messages(request.messages, turns),
                request.schemas,
                request.stop,
                request.token_limit,
                request.parallel_tool_calls,
            )
        except (TemplateRefused, ValueError, TypeError, AttributeError, RecursionError) as error:
            return AgentReply(BadRequest(str(error)))
        if turn is None:
            return AgentReply(self._at_limit(number), at_limit=True)
        turn.sent = [_as_text(m, turns.get(place)) for place, m in enumerate(request.messages)]
        return AgentReply(self._completion(number, turn, request), is_turn=True)

    def withdraw(self, number: int) -> None:
        """A turn that the agent did not receive had no part in its reward."""
        if number in self._replies and self._replies[number][1] not in self._sent_back:
            self._state.withdraw(self._replies.pop(number)[1])
        self._losses += 1
        if self._losses > _MAX_LOST * self._state.rules.max_turns:
            raise RuntimeError(
                f"it stopped waiting for {self._losses} replies; raise its client's timeout"
            )

    def _warn_of_sampling(self, request: ChatRequest) -> None:
        sampling, warned = self._state.sampling, self._state.rules.warned
        for name in ("temperature", "top_p", "top_k", "seed"):
            asked = getattr(request, name)
            if asked not in (None, getattr(sampling, name, None)) and name not in warned:
                warned.add(name)
                logging.getLogger("reinforge").warning(
                    "The agent asks for %s = %s, but the run decides how replies are sampled. To "
                    "change that, set %s.",
                    *(name, asked, name if name == "seed" else f"rollout.{name}"),
                )

    def _at_limit(self, number: int) -> Json | BadRequest:
        """First an empty reply, on which most agents end in good order; then errors."""
        if self.refused:
            return BadRequest("The episode is at its limit.", "context_length_exceeded")
        self.refused = True
        return completion(number + 1, assistant_message("", "", ()), True, 0, 0)

    def _completion(self, number: int, turn: Turn, request: ChatRequest) -> Json:
        checked = tuple(_validated(call, request) for call in turn.exchange.calls)
        turn.exchange = replace(turn.exchange, calls=checked)
        exchange, content = turn.exchange, turn.content
        calls = list(zip(turn.call_ids, exchange.calls, strict=True))
        if any(call.status is CallStatus.MALFORMED for call in exchange.calls):
            content, calls = exchange.text, []  # as a server would: the agent gets the text
            turn.said = replace(turn.said, calls=())
        for text in request.stop:
            content = content.partition(text)[0]
        message = assistant_message(content, exchange.reasoning, calls)
        self._replies[number] = ChatMessage.model_validate(message).match_key, turn
        segment, logprobs = turn.said.turn, None
        if request.logprobs and segment.draw is not None:
            pieces = self._state.rules.dialogue.chat.pieces(spoken_ids(segment))
            logprobs = token_logprobs(pieces, segment.draw.logprobs)
        written = len(segment.ids)
        read = len(segment.path_ids) - written
        return completion(number + 1, message, exchange.cut, read, written, logprobs)

    def _sampled(self, sent: list[ChatMessage]) -> dict[int, Turn]:
        """The turn that each message is, by its place. Of equal turns, the latest."""
        turns, unused = {}, list(self._replies.values())
        for place, message in reversed(list(enumerate(sent))):
            key = message.match_key if message.role == "assistant" else None
            equal, ids = [g for g in unused if g[0] == key], [c.id for c in message.tool_calls]
            if equal := [g for g in equal if ids and g[1].call_ids == ids] or equal:
                unused.remove(equal[-1])
                turns[place] = equal[-1][1]
        return turns

    def _messages(
        self, sent: list[ChatMessage], turns: dict[int, Turn]
    ) -> list[Message | SampledTurn]:
        untrusted = self._state.transcript.untrusted
        messages: list[Message | SampledTurn] = []
        asked: dict[str | None, tuple[str, Turn | None, int]] = {}  # by the agent's id of a call
        for place, message in enumerate(sent):
            role = "system" if message.role == "developer" else message.role
            plain: Json = {"role": role, "content": message.content}
            plain |= {"name": message.name} if message.name else {}
            if role == "assistant":
                turn = turns.get(place)
                asked |= {
                    c.id: (c.function.name, turn, n) for n, c in enumerate(message.tool_calls)
                }
                if turn:
                    messages.append(turn.said)
                    continue
                if calls := message.tool_calls:
                    plain["tool_calls"] = [
                        as_tool_call(c.function.name, c.function.arguments, c.id) for c in calls
                    ]
            elif role == "tool":
                name, turn, index = asked.get(message.tool_call_id, ("unknown", None, 0))
                key = turn.call_ids[index] if turn else message.tool_call_id
                plain |= {"name": name, "tool_call_id": key}
                if turn:
                    _note_result(turn, index, message.content)
            messages.append(plain if role == "system" else untrusted(plain))
        return messages


def _as_text(message: ChatMessage, turn: Turn | None) -> Message:
    if turn:
        return {"role": "assistant", "content": turn.exchange.text}
    calls = [f"{name}({json.dumps(a, ensure_ascii=False)})" for name, a in message.match_key[1]]
    role = "system" if message.role == "developer" else message.role
    text = "\n".join(filter(None, [message.content, *calls]))
    return {"role": role, "content": text.encode(errors="replace").decode()}  # it may be stored


def _validated(call: ToolCall, request: ChatRequest) -> ToolCall:
    if call.status is CallStatus.MALFORMED or call.name not in request.strict:
        return call
    schema = next(schema for schema in request.schemas if schema.name == call.name)
    try:
        return replace(call, arguments=checked_arguments(call, schema))
    except BadArguments as error:
        return replace(call, result=str(error), status=CallStatus.MALFORMED)


def _note_result(turn: Turn, index: int, result: str) -> None:
    calls = list(turn.exchange.calls)
    calls[index] = replace(calls[index], result=result, status=CallStatus.OK)
    turn.exchange = replace(turn.exchange, calls=tuple(calls))
