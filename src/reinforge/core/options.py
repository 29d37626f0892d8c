"""The options of a multiple-choice row. The prompt and the `choice` reward both read them here."""

import re
import string
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Self

from reinforge.core.cells import is_empty, structured
from reinforge.core.column_names import plain_name

LETTERS = string.ascii_uppercase
MARKUP = re.compile(r"\\(?:text|math)[a-z]{0,2}|[*_$`{}\"]|\\[()]")
_LISTS = ("choices", "options", "endings", "answerchoices", "answeroptions", "alternatives")
_STEMS = ("option", "choice", "ending", "sol", "op", "")  # as in `option_a`, `choice1` or `A`


@dataclass(frozen=True)
class Options:
    texts: Mapping[str, str]  # by letter; empty where the row has no list of them
    labels: tuple[str, ...] = ()  # the row's own for them, if it has any
    numbered: bool = False  # their columns count from 1, and the answer may or may not

    @classmethod
    def of(cls, row: Mapping[str, Any]) -> Self:
        names = option_columns(row)
        cells = [row[name] for name in names]
        value, labels = structured(cells[0]) if len(cells) == 1 else cells, []
        if isinstance(value, Mapping) and "text" in value:
            value, labels = structured(value["text"]), structured(value.get("label"))
        elif isinstance(value, Mapping):
            labels = sorted(value, key=str) if all(len(str(k)) == 1 for k in value) else [*value]
            value = [value[label] for label in labels]
        elif isinstance(value, list) and all(isinstance(item, Mapping) for item in value):
            value, labels = ([item.get(key) for item in value] for key in ("text", "label"))
        texts = [_text(item) for item in value] if isinstance(value, list) else []
        while texts and not texts[-1]:
            texts.pop()
        bare = [re.sub(rf"(?i)^\(?{a}[.):] *", "", t) for a, t in zip(LETTERS, texts, strict=False)]
        if all(new != old for new, old in zip(bare, texts, strict=False)):  # each has its letter
            texts[: len(bare)] = bare
        marks = tuple(map(str, labels)) if isinstance(labels, list) else ()
        return cls(
            dict(zip(LETTERS, texts, strict=False)) if 1 < len(texts) <= len(LETTERS) else {},
            marks if len(set(marks)) == len(marks) else (),
            len(names) > 1 and names[0].endswith("1"),
        )

    @property
    def lines(self) -> str:
        return "\n".join(f"{letter}. {text}" for letter, text in self.texts.items())

    def are_listed_in(self, text: str) -> bool:
        """Whether each stands there after its letter."""
        return all(
            re.search(rf"(?i)\b{letter}\W{{1,4}}{re.escape(option)}", text)
            for letter, option in self.texts.items()
        )

    def meant_by(self, answer: Any) -> set[str]:
        """The letters that an answer could mean, as a label, a letter, an index or a text."""
        text, letters = _text(answer), "".join(self.texts) or LETTERS
        if text in self.labels[: len(letters)]:  # ARC numbers some options from 1
            return {letters[self.labels.index(text)]}
        if (letter := re.fullmatch(r"\(?([A-Za-z])[.)]?", text)) and letter[1].upper() in letters:
            return {letter[1].upper()}
        index = text.removesuffix(".0")
        places = {int(index), int(index) - self.numbered} if index.isdecimal() else set()
        by_index = {letters[place] for place in places if 0 <= place < len(letters)}
        by_text = set(letters_with_text(text, self.texts))
        return by_index | by_text if isinstance(answer, str) else by_index or by_text


def option_columns(names: Collection[str]) -> tuple[str, ...]:
    """The one column that lists the options, or a column for each."""
    plain = {plain_name(name): name for name in names}
    for name in _LISTS:
        if name in plain:
            return (plain[name],)
    for stem in _STEMS:
        for marks in ("abcdefghij", *(("0123456789", "123456789") if stem else ())):
            found = [plain.get(stem + mark, "") for mark in marks]
            if found[0] and found[1]:
                return tuple(found[: [*found, ""].index("")])
    return ()


def format_1_lines(row: Mapping[str, Any]) -> str:
    """`{lettered_choices}` under `data.version` 1, on which a stored run's prompts depend."""
    cells = {name.lower(): cell for name, cell in row.items() if not is_empty(cell)}
    value = structured(cells.get("choices", cells.get("options")))
    if isinstance(value, Mapping):
        value = structured(value["text"]) if "text" in value else list(value.values())
    if not isinstance(value, list):
        value = [*(cells.get(letter) for letter in "abcdefghij"), None]
        value = value[: value.index(None)]
    texts = zip(LETTERS, map(_text, value), strict=False)
    return "\n".join(f"{a}. " + re.sub(rf"^\(?{a}[.)] +", "", text) for a, text in texts)


def _text(cell: Any) -> str:
    return "" if is_empty(cell) or isinstance(cell, Mapping | list) else str(cell).strip()


def letters_with_text(text: str, options: Mapping[str, str]) -> list[str]:
    """The letters of the options that read like this, apart from markup and letter case."""
    wanted, *keys = (MARKUP.sub("", t).rstrip(".").casefold() for t in (text, *options.values()))
    return [a for a, key in zip(options, keys, strict=True) if options[a] and key == wanted]
