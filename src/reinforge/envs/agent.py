"""An episode that the user's agent leads, through a chat endpoint of its own."""

import asyncio
from dataclasses import replace
from typing import Any

from reinforge.core.records import CallStatus, Finish, Message
from reinforge.envs.agent_line import AgentLine, Answer, Asked, Ended, line_to_agent
from reinforge.envs.conversation import Conversation, SamplerFailure, Turn
from reinforge.envs.endpoint import BadRequest, Json
from reinforge.envs.harness import Harness
from reinforge.envs.openai_chat import ChatMessage, assistant_message, completion, read_request
from reinforge.envs.template_syntax import as_tool_call
from reinforge.envs.toolbox import Setup
from reinforge.envs.venue import VenueLost
from reinforge.models.dialogue import Refused
from reinforge.models.transcript import Said


async def run_agent(harness: Harness, conversation: Conversation, setup: Setup) -> Finish:
    desk = _Desk(conversation)
    try:
        async with harness.venue.open(line_to_agent, setup) as line:
            reward = await _attend(line, desk)
    except (SamplerFailure, VenueLost):
        raise
    except Exception:
        if not desk.refused:
            raise
        reward = 0.0  # it failed for being stopped: leaving it out would make running on free
    if not conversation.turns:
        raise RuntimeError("it returned without calling the endpoint")
    last = conversation.turns[-1]
    last.exchange = replace(last.exchange, reward=reward)
    return conversation.limit or (Finish.LENGTH if last.exchange.cut else Finish.STOP)


async def _attend(line: AgentLine, desk: "_Desk") -> float | None:
    """Answer the agent's requests, side by side, until it gives its reward."""

    async def answer(asked: Asked) -> None:
        await line.reply(asked.number, await desk.answer(asked.body))

    listening = asyncio.ensure_future(line.listen())
    tasks: set[asyncio.Future[Any]] = {listening}
    try:
        while True:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done - {listening}:
                task.result()
            if listening in done:
                if isinstance(heard := listening.result(), Ended):
                    return heard.reward
                listening = asyncio.ensure_future(line.listen())
                tasks |= {listening, asyncio.ensure_future(answer(heard))}
            tasks -= done
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


class _Desk:
    """Answers one agent's requests."""

    def __init__(self, conversation: Conversation) -> None:
        self.refused = False
        self._conversation = conversation
        self._given: list[tuple[Any, Turn]] = []  # each turn, with the gist of its message

    async def answer(self, body: Json) -> Answer:
        try:
            request = read_request(body)
            messages = self._messages(request.messages)
            turn = await self._conversation.speak(messages, request.schemas, request.stop)
        except BadRequest as error:
            return Answer(error)
        except (Refused, ValueError, TypeError, AttributeError, RecursionError) as error:
            return Answer(BadRequest(str(error)))
        if turn is None:
            return Answer(self._at_limit(), at_limit=True)
        return Answer(self._completion(turn, request.stop), is_turn=True)

    def _at_limit(self) -> Json | BadRequest:
        """First an empty reply, on which most agents end in good order; then errors."""
        if self.refused:
            return BadRequest("The episode is at its limit.", "context_length_exceeded")
        self.refused = True
        return completion(len(self._given), assistant_message("", "", ()), True, 0, 0)

    def _completion(self, turn: Turn, stop: list[str]) -> Json:
        exchange, content = turn.exchange, turn.content
        calls = list(zip(turn.call_ids, exchange.calls, strict=True))
        if any(call.status is CallStatus.MALFORMED for call in exchange.calls):
            content, calls = exchange.text, []  # as a server would: the agent gets the text
            turn.said = replace(turn.said, calls=())
        for text in stop:
            content = content.partition(text)[0]
        message = assistant_message(content, exchange.reasoning, calls)
        self._given.append((ChatMessage.model_validate(message).gist, turn))
        written = len(turn.said.turn.ids)
        read = len(turn.said.turn.path_ids) - written
        return completion(len(self._given), message, exchange.cut, read, written)

    def _sampled(self, sent: list[ChatMessage]) -> dict[int, Turn]:
        """The turn that each message is, by its place. Of equal turns, the latest."""
        turns, unused = {}, list(self._given)
        for place, message in reversed(list(enumerate(sent))):
            gist = message.gist if message.role == "assistant" else None
            equal, ids = [g for g in unused if g[0] == gist], [c.id for c in message.tool_calls]
            if equal := [g for g in equal if ids and g[1].call_ids == ids] or equal:
                unused.remove(equal[-1])
                turns[place] = equal[-1][1]
        return turns

    def _messages(self, sent: list[ChatMessage]) -> list[Message | Said]:
        untrusted, turns = self._conversation.transcript.untrusted, self._sampled(sent)
        messages: list[Message | Said] = []
        asked: dict[str | None, tuple[str, Turn | None, int]] = {}  # by the agent's id of a call
        for place, message in enumerate(sent):
            role = "system" if message.role == "developer" else message.role
            plain: Json = {"role": role, "content": message.content}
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


def _note_result(turn: Turn, index: int, result: str) -> None:
    calls = list(turn.exchange.calls)
    calls[index] = replace(calls[index], result=result, status=CallStatus.OK)
    turn.exchange = replace(turn.exchange, calls=tuple(calls))
