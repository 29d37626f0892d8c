"""Training on fixed replies: the data's own, or some that are drawn once."""

from typing import Literal, Self

from pydantic import model_validator

from reinforge.config.settings.base import Count, PartSpec, Table
from reinforge.core.errors import UserError

Examples = Literal["demonstrations", "pairs", "labelled", "scored"]


class OfflineSettings(Table):
    examples: Examples | None = None
    """The kind of fixed replies to train on: `demonstrations` to imitate, `pairs` of a chosen and a
    rejected reply, replies `labelled` good or bad, or `scored` ones. Unset, each step samples."""
    replies_from: Literal["data", "model", "teacher"] | None = None
    """Who writes them. Default: the teacher if named, else the data if it has any, else the model.
    """
    teacher: str | None = None
    """A model or a run that writes the replies. Its vocabulary may differ."""
    max_length: Count | None = None
    """Examples with more tokens, prompt and reply together, are dropped. Default: the context."""
    prepare: dict[str, PartSpec] = {}
    """Parts that filter or change the examples once before training, in order."""
    reward_head: str | None = None
    """The label of a head whose first output is a reward. The run then produces a reward model."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.examples is None and (given := [name for name, value in self if value]):
            raise UserError(
                f"offline.{given[0]} is for recipes that learn from fixed replies, such as sft and "
                "dpo. Remove it, or choose such a recipe."
            )
        if self.replies_from == "teacher" and not self.teacher:
            raise UserError(
                "This recipe learns from a teacher's replies. Name the model or run with "
                "--set offline.teacher=MODEL."
            )
        if self.teacher and self.replies_from in ("data", "model"):
            raise UserError(
                f"offline.teacher has no effect with replies_from = {self.replies_from}. Unset one."
            )
        return self
