"""IFEval's 25 kinds of instruction (Zhou et al., arXiv:2311.07911), under their published ids.

Each takes the reply, and then the row's arguments under their published names.
"""

import json
import re
from collections.abc import Callable
from typing import Literal

from reinforge.rewards.verifiers.instructions.prose import capital_words, language_of, sentences

Relation = Literal["at least", "less than"]

KINDS: dict[str, Callable[..., bool]] = {}


def _kind(family: str) -> Callable[[Callable[..., bool]], Callable[..., bool]]:
    return lambda check: KINDS.setdefault(f"{family}:{check.__name__}", check)


def _holds(count: int, relation: Relation, bound: int) -> bool:
    return count >= bound if relation == "at least" else count < bound


def _between(reply: str, divider: str) -> list[str]:
    """The parts between dividers, or none if two dividers have nothing between them."""
    parts = [part.strip() for part in reply.split(divider)]
    return [part for part in parts if part] if all(parts[1:-1]) else []


@_kind("keywords")
def existence(reply: str, keywords: list[str]) -> bool:
    return all(word.lower() in reply.lower() for word in keywords)


@_kind("keywords")
def frequency(reply: str, keyword: str, relation: Relation, frequency: int) -> bool:
    return _holds(reply.lower().count(keyword.strip().lower()), relation, frequency)


@_kind("keywords")
def forbidden_words(reply: str, forbidden_words: list[str]) -> bool:
    return not any(re.search(rf"(?i)(?<!\w){re.escape(w)}(?!\w)", reply) for w in forbidden_words)


@_kind("keywords")
def letter_frequency(reply: str, letter: str, let_relation: Relation, let_frequency: int) -> bool:
    return frequency(reply, letter, let_relation, let_frequency)


@_kind("language")
def response_language(reply: str, language: str) -> bool:
    found = language_of(reply)
    return language.lower() in (found, found.partition("-")[0])


@_kind("length_constraints")
def number_sentences(reply: str, relation: Relation, num_sentences: int) -> bool:
    return _holds(sentences(reply), relation, num_sentences)


@_kind("length_constraints")
def number_paragraphs(reply: str, num_paragraphs: int) -> bool:
    return len(_between(reply, "***")) == num_paragraphs


@_kind("length_constraints")
def number_words(reply: str, relation: Relation, num_words: int) -> bool:
    return _holds(len(re.findall(r"\w+", reply)), relation, num_words)


@_kind("length_constraints")
def nth_paragraph_first_word(
    reply: str, num_paragraphs: int, nth_paragraph: int, first_word: str
) -> bool:
    openings = [part.split()[0] for part in reply.split("\n\n") if part.strip()]
    if len(openings) != num_paragraphs or not 1 <= nth_paragraph <= num_paragraphs:
        return False
    word = re.split("[.,?!'\"]", openings[nth_paragraph - 1].lstrip("'\""))[0]
    return word.lower() == first_word.lower()


@_kind("detectable_content")
def number_placeholders(reply: str, num_placeholders: int) -> bool:
    closed = (piece for line in reply.split("\n") for piece in line.split("]")[:-1])
    return sum("[" in piece for piece in closed) >= num_placeholders


@_kind("detectable_content")
def postscript(reply: str, postscript_marker: str) -> bool:
    pieces = map(re.escape, re.split(r"(?<=\.)(?=.)", postscript_marker.strip()))
    return re.search(r"\s?".join(pieces), reply, re.IGNORECASE) is not None


@_kind("detectable_format")
def number_bullet_lists(reply: str, num_bullets: int) -> bool:
    starts = [line.lstrip()[:2] for line in reply.split("\n")]
    return sum(start[:1] in ("-", "*") and start != "**" for start in starts) == num_bullets


@_kind("detectable_format")
def constrained_response(reply: str) -> bool:
    return re.search(r"My answer is (?:yes|no|maybe)\.", reply) is not None


@_kind("detectable_format")
def number_highlighted_sections(reply: str, num_highlights: int) -> bool:
    spans = (re.findall(rf"{mark}([^*\n]*){mark}", reply) for mark in (r"\*", r"\*\*"))
    return sum(bool(text.strip()) for texts in spans for text in texts) >= num_highlights


@_kind("detectable_format")
def multiple_sections(reply: str, section_spliter: str, num_sections: int) -> bool:
    return len(re.findall(rf"{re.escape(section_spliter.strip())}\s?\d", reply)) >= num_sections


@_kind("detectable_format")
def json_format(reply: str) -> bool:
    try:
        json.loads(re.sub(r"(?i)\A```(?:json)?|```\Z", "", reply.strip()).strip())
    except (ValueError, RecursionError):
        return False
    return True


@_kind("detectable_format")
def title(reply: str) -> bool:
    insides = (line.partition("<<")[2].rpartition(">>")[0] for line in reply.split("\n"))
    return any(inside.lstrip("<").rstrip(">").strip() for inside in insides)


@_kind("combination")
def two_responses(reply: str) -> bool:
    parts = _between(reply, "******")
    return len(parts) == len(set(parts)) == 2


@_kind("combination")
def repeat_prompt(reply: str, prompt_to_repeat: str) -> bool:
    return reply.lstrip().lower().startswith(prompt_to_repeat.strip().lower())


@_kind("startend")
def end_checker(reply: str, end_phrase: str) -> bool:
    return reply.rstrip().rstrip('"').lower().endswith(end_phrase.strip().rstrip('"').lower())


@_kind("startend")
def quotation(reply: str) -> bool:
    return re.fullmatch(r'".*"', reply.strip(), re.DOTALL) is not None


@_kind("change_case")
def capital_word_frequency(reply: str, capital_relation: Relation, capital_frequency: int) -> bool:
    return _holds(capital_words(reply), capital_relation, capital_frequency)


@_kind("change_case")
def english_capital(reply: str) -> bool:
    # The detector skips all but the first letter of a word in capitals.
    return reply.isupper() and language_of(reply.lower()) == "en"


@_kind("change_case")
def english_lowercase(reply: str) -> bool:
    return reply.islower() and language_of(reply) == "en"


@_kind("punctuation")
def no_comma(reply: str) -> bool:
    return "," not in reply
