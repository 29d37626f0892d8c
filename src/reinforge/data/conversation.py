"""A row as every way of training reads it, whichever trainer's format it came in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from reinforge.core.records import Message, Prompt, Role

Row = Mapping[str, Any]
NO_WEIGHT = "with weight 0"  # the fault of a row that has nothing left to train on


@dataclass(frozen=True)
class OfflineReply:
    """A reply that the run did not sample itself at this step."""

    content: Prompt  # text, or the messages that follow the prompt
    role: Role = Role.TRAINED
    score: float | None = None
    cut: bool = False  # it hit a length limit, so nothing closes it
    segments: Sequence[Row] = ()  # its ids, where a model with this vocabulary sampled it

    def __repr__(self) -> str:
        """The ids and fingerprints in run folders are digests of this text, so it cannot change."""
        return f"Given({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else self.content[-1]["content"]

    @property
    def is_empty(self) -> bool:
        if isinstance(self.content, str):
            return not self.content.strip()
        said = [message for message in self.content if message["role"] == "assistant"]
        return not any(m["content"].strip() or m.get("tool_calls") for m in said)


@dataclass(frozen=True)
class Conversation:
    """Its messages are in the form that transformers' chat templates take."""

    prompt: Prompt = ""  # with its system message, history, passages, options and images
    replies: tuple[OfflineReply, ...] = ()
    answer: Any = None  # for rewards; the model is not shown it
    template_args: Row = field(default_factory=dict)  # `tools` among them
    columns: Row = field(default_factory=dict)  # the row, less the replies and their scores
    whole: bool = False  # each reply is a whole text, to be given without a chat template
    history: bool = False  # the assistant's messages in the prompt are replies too
    fault: str = ""  # why its replies cannot be learned from


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0
