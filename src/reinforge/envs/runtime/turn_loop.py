"""An episode that Reinforge leads: a turn with calls goes to the tools, any other to the world."""

from dataclasses import replace
from typing import Any

from reinforge.core.records import Finish, Message, Task
from reinforge.envs.runtime.env_factory import EnvFactory
from reinforge.envs.runtime.env_session import EnvSession, scene_of
from reinforge.envs.runtime.episode_state import EpisodeState, Turn
from reinforge.envs.tool_calling.toolbox import Setup
from reinforge.models.text.transcript import SampledTurn, Transcript


async def play(env_factory: EnvFactory, conversation: EpisodeState, setup: Setup) -> Finish:
    async with env_factory.executor.open(scene_of, setup) as env_session:
        finish = await _turns(env_session, env_factory, conversation, setup)
        conversation.completion = await env_session.completion()
    return finish


def first_messages(
    task: Task, observation: str, transcript: Transcript
) -> list[Message | SampledTurn]:
    """A first observation replaces all of the prompt but the system's messages."""
    prompt = task.prompt
    messages: Any = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not observation:
        return list(messages)
    system = [message for message in messages if message["role"] in ("system", "developer")]
    return [*system, {"role": "user", "content": transcript.untrusted(observation)}]


async def _turns(
    env_session: EnvSession, env_factory: EnvFactory, conversation: EpisodeState, setup: Setup
) -> Finish:
    conversation.opening = await env_session.reset()
    messages = first_messages(setup.task, conversation.opening, conversation.transcript)
    while turn := await conversation.speak(messages, env_factory.schemas):
        if turn.exchange.calls:
            if conversation.limit or not conversation.has_turns_left:
                break  # nobody would read the results
            answers = await _use_tools(turn, env_session, conversation)
        elif env_factory.env is None:
            return Finish.LENGTH if turn.exchange.cut else Finish.STOP
        else:
            text, reward, done = await env_session.step(turn.exchange.text)
            text, cut = _bounded(text, conversation)
            turn.exchange = replace(turn.exchange, observation=text, reward=reward, shortened=cut)
            if done:
                return Finish.STOP
            answers = [{"role": "user", "content": text}]
        if conversation.limit:
            break
        messages += [turn.said, *conversation.transcript.untrusted(answers)]
    return conversation.limit or Finish.TURNS


async def _use_tools(
    turn: Turn, env_session: EnvSession, conversation: EpisodeState
) -> list[Message]:
    """In the order written, as a tool may have state."""
    calls, shortened = [], False
    for call in turn.exchange.calls:
        call = await env_session.use(call)
        result, cut = _bounded(call.result, conversation)
        calls.append(replace(call, result=result))
        shortened |= cut
    turn.exchange = replace(turn.exchange, calls=tuple(calls), shortened=shortened)
    return [
        {
            "role": "tool",
            "tool_call_id": key,
            "name": call.name or "unknown",
            "content": call.result,
        }
        for call, key in zip(calls, turn.call_ids, strict=True)
    ]


def _bounded(text: str, conversation: EpisodeState) -> tuple[str, bool]:
    rules = conversation.rules
    return rules.dialogue.shortened(text, rules.settings.max_observation_tokens)
