"""Where tasks come from, and how they become prompts."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from reinforge.config.settings.base import Count, PartSpec, Rate, Strings, Table
from reinforge.core.errors import UserError, suggest

GENERATED = ("generated:", "reasoning_gym:")  # how the name of a generated source starts


class SourceSettings(Table):
    source: Any = None
    """A file, a Hub id, `generated:NAME` or `reasoning_gym:NAME`; from Python, a list or a
    `Dataset` too."""
    split: str = "train"
    """The split of a Hub data set or of generated tasks."""
    subset: str | None = None
    """The configuration of a Hub data set."""
    revision: str | None = None
    """The branch, tag or commit of a Hub data set. Default: its latest."""
    files: str | list[str] | None = None
    """The files to read from a Hub data set or a folder, as names or patterns. Default: those of
    the split."""
    sheet: str | None = None
    """The sheet of a workbook. Default: the one whose header names a prompt."""
    encoding: str | None = None
    """Of a text file with no byte-order mark. Default: UTF-8."""
    quoted: bool | None = None
    """Whether quotes enclose the cells of a CSV or TSV file. Default: they do, unless a TSV file
    is a table only with its quotes as text."""
    difficulty: Count | None = None
    """Of generated tasks, from 1. Default: 1, or Reasoning Gym's own."""
    size: Count | None = None
    """How many tasks to generate. Default: 2,000, or 200 of the `test` split."""
    prompt_column: str | None = None
    """Default: found by its name."""
    answer_column: str | None = None
    """Default: found by its name. `a.b` reaches into a column."""
    image_column: str | Literal[False] | None = None
    """Holds a row's image, or a list of them. Default: found by its name. `false`: none."""
    hidden_columns: Strings | None = None
    """Columns that the model is not shown, though named like `context` or `system`."""
    system: str | None = None
    """A system prompt, for prompts that have none."""
    template: str | None = None
    """Builds the prompt from the row, as in `"Solve: {question}"`."""
    version: Annotated[int, Field(ge=1, le=2)] = 2
    """Of the rules for reading and holding out rows. A run stored without it has 1, and so keeps
    the tasks that it began with."""

    @field_validator("encoding")
    @classmethod
    def _is_encoding(cls, name: str | None) -> str | None:
        try:
            "".encode(name or "utf-8")
        except LookupError:
            raise ValueError("expected an encoding, such as cp1251, gbk or shift_jis") from None
        return name


class MixSource(SourceSettings):
    split: str | None = None  # type: ignore[assignment]
    version: Annotated[int, Field(ge=1, le=2)] | None = None  # type: ignore[assignment]
    weight: Rate = 1.0
    """Its share of the prompts drawn is its weight over the sum of the weights."""
    reward: dict[str, PartSpec] = {}
    """Rewards for its tasks alone, by label."""


class DataSettings(SourceSettings):
    mix: dict[str, MixSource] = {}
    """Several sources, by name, in place of `source`. Each takes a `weight`, a `reward`, and the
    settings from `source` to `template`, whose defaults are those of `data`."""
    chat: bool | None = None
    """Send text prompts through the chat template. Default: where the model has one."""
    shuffle: bool = True
    """Visit the tasks in a new order each epoch."""
    overlong: Literal["refuse", "drop"] = "refuse"
    """For prompts that leave no room for the reply. They are never shortened."""

    def sources(self) -> dict[str, SourceSettings]:
        """Each source's settings, by its name in the mix. A lone source's name is empty."""
        if not self.mix:
            return {"": self}
        shared = {key: getattr(self, key) for key in SourceSettings.model_fields}
        return {
            name: source.model_copy(
                update={key: value for key, value in shared.items() if getattr(source, key) is None}
            )
            for name, source in self.mix.items()
        }

    @field_validator("mix", mode="before")
    @classmethod
    def _has_known_keys(cls, mix: Any) -> Any:
        for name, table in mix.items() if isinstance(mix, dict) else ():
            if not re.fullmatch(r"[\w-]+", name):
                raise UserError(f"data.mix.{name}: name a source with letters, digits, _ and -.")
            for key in table if isinstance(table, dict) else ():
                if key not in MixSource.model_fields:
                    hint = suggest(key, MixSource.model_fields)
                    raise UserError(f"Unknown setting data.mix.{name}.{key}. {hint}")
        return mix

    @model_validator(mode="after")
    def _has_one_kind_of_source(self) -> Self:
        if self.source is None and not self.mix:
            raise UserError("data.source is not set. Give it with --data.")
        if self.source is not None and self.mix:
            raise UserError(
                "Both data.source and data.mix are set. Move the source into the mix, or remove it "
                "with --set data.source=none."
            )
        for name, source in self.mix.items():
            if source.source is None:
                raise UserError(f"data.mix.{name}.source is not set. Give it a file or a Hub id.")
        return self
