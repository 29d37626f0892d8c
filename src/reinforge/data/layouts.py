"""Well-known layouts, whose columns the names alone do not settle."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from reinforge.core.cells import cell_at
from reinforge.core.errors import UserError


@dataclass(frozen=True)
class Layout:
    name: str
    prompt: str
    answer: str | None
    also: str | None = None  # one more value that marks it
    template: str | None = None  # for a prompt that is not enough on its own
    since: int = 1  # the `data.version` that first knows it


_WITH_TESTS = r"{prompt}\nIt must pass this test:\n{test_list.0}"
_LAYOUTS = (
    Layout("verl", "prompt", "reward_model.ground_truth"),
    Layout("Spider", "question", "query", "db_id", r"{schema}\n\n{question}"),
    Layout("MBPP", "text", "code", "test_list", _WITH_TESTS),
    Layout("MBPP", "prompt", "code", "test_list", _WITH_TESTS),
    Layout("SQuAD", "question", "answers.text", "context"),
    Layout("HellaSwag", "ctx", "label", "endings", since=2),
    Layout("OpenBookQA", "question_stem", "answerKey", "choices", since=2),
    Layout("OpenAI's preferences", "input.messages", None, since=2),
)


def layout_of(rows: Iterable[Mapping[str, Any]], version: int) -> Layout | None:
    for row in rows:
        for layout in (layout for layout in _LAYOUTS if layout.since <= version):
            marks = list(filter(None, (layout.prompt, layout.answer, layout.also)))
            holders = (row.get(name.partition(".")[0]) for name in marks if "." in name)
            if version == 1 and any(isinstance(cell, str) for cell in holders):
                continue  # it reads no JSON in a cell
            if all(cell_at(row, name) is not None for name in marks):
                return layout
    return None


def is_article(row: Mapping[str, Any]) -> bool:
    """Whether a row is one of SQuAD's articles, with questions within its paragraphs."""
    return "paragraphs" in row and cell_at(row, "paragraphs.0.qas") is not None


def questions_in(article: Mapping[str, Any], origin: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """A row for each question, with the columns of its paragraph and its article."""
    shared = {key: value for key, value in article.items() if key != "paragraphs"}
    for number, paragraph in enumerate(article["paragraphs"], 1):
        where = f"{origin}, paragraph {number}"
        questions = paragraph.get("qas") if isinstance(paragraph, Mapping) else None
        if not isinstance(questions, list) or not all(isinstance(q, Mapping) for q in questions):
            raise UserError(f"{where}: there is no list of questions under 'qas'. Add one.")
        passage = shared | {key: value for key, value in paragraph.items() if key != "qas"}
        for index, question in enumerate(questions, 1):
            yield f"{where}, question {index}", passage | question
