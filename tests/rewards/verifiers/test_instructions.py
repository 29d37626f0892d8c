import json

import pytest

from reinforge.core.errors import UserError
from reinforge.core.scores import Status
from reinforge.rewards.verifiers.instructions.kinds import KINDS
from reinforge.rewards.verifiers.instructions.verifier import instructions

ENGLISH = "the weather is warm today and the children are playing in the garden"
GERMAN = "das wetter ist heute warm und die kinder spielen im garten"
# An instruction, its arguments, a reply that follows it, and some that do not.
CASES = [
    ("keywords:existence", {"keywords": ["cat", "c++"]}, "Cats like C++", "A cat"),
    (
        "keywords:frequency",
        {"keyword": "cat", "relation": "at least", "frequency": 2},
        *("Cat, cats", "cat"),
    ),
    ("keywords:forbidden_words", {"forbidden_words": ["cat"]}, "A catalogue", "A Cat."),
    (
        "keywords:letter_frequency",
        {"letter": "#", "let_relation": "less than", "let_frequency": 2},
        *("#a", "#a #b"),
    ),
    ("language:response_language", {"language": "de"}, GERMAN, ENGLISH, "123"),
    (
        "length_constraints:number_sentences",
        {"relation": "less than", "num_sentences": 3},
        *("Dr. Li paid 3.50 in the U.S. today. Why?", 'One. "Two!" Three'),
    ),
    (
        "length_constraints:number_paragraphs",
        {"num_paragraphs": 2},
        *("a\n***\nb\n***", "a\n\nb", "a *** *** b"),
    ),
    (
        "length_constraints:number_words",
        {"relation": "at least", "num_words": 3},
        *("it's here", "is , here"),
    ),
    (
        "length_constraints:nth_paragraph_first_word",
        {"num_paragraphs": 2, "nth_paragraph": 2, "first_word": "elm"},
        *('Oak\n\n"Elm, too"', "Elm\n\nElms", "Oak\n\nElm\n\nAsh"),
    ),
    ("detectable_content:number_placeholders", {"num_placeholders": 2}, "[a] [b]", "[a] [b\n]"),
    ("detectable_content:postscript", {"postscript_marker": "P.S."}, "Hi\np. s. bye", "PS bye"),
    (
        "detectable_format:number_bullet_lists",
        {"num_bullets": 2},
        *("**Title**\n* a\n  - b", "* a", "* a\n* b\n* c"),
    ),
    ("detectable_format:constrained_response", {}, "My answer is no.", "No."),
    (
        "detectable_format:number_highlighted_sections",
        {"num_highlights": 2},
        *("*a* and **b**", "**a** and * *"),
    ),
    (
        "detectable_format:multiple_sections",
        {"section_spliter": "Day", "num_sections": 2},
        *("Day 1 a\nDay 2 b", "Day 1 a\nday 2 b"),
    ),
    ("detectable_format:json_format", {}, '```JSON\n{"a": 1}\n```', 'Here: {"a": 1}'),
    ("detectable_format:title", {}, "<<Joy>>\ntext", "<< >>", "<<a\nb>>"),
    ("combination:two_responses", {}, "a\n******\nb", "a ****** a", "a *** b"),
    ("combination:repeat_prompt", {"prompt_to_repeat": "Say hi."}, "say hi. Hi", "Hi. Say hi."),
    ("startend:end_checker", {"end_phrase": "Any questions?"}, '"any questions?"\n', "Any more?"),
    ("startend:quotation", {}, ' "a\nb" ', '"', '"a" b'),
    (
        "change_case:capital_word_frequency",
        {"capital_relation": "at least", "capital_frequency": 2},
        *("I like NASA.", "WELL-KNOWN Words"),
    ),
    ("change_case:english_capital", {}, ENGLISH.upper(), ENGLISH, GERMAN.upper()),
    ("change_case:english_lowercase", {}, ENGLISH, ENGLISH.capitalize(), GERMAN),
    ("punctuation:no_comma", {}, "a; b", "a, b"),
]
TWO = {"instruction_id_list": ["punctuation:no_comma", "startend:quotation"], "kwargs": [{}, {}]}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_each_kind_tells_following_from_not(case):
    kind, arguments, *replies = case
    values = [instructions(r, instruction_id_list=[kind], kwargs=[arguments]) for r in replies]
    assert [score.value for score in values] == [1] + [0] * (len(replies) - 1)


def test_all_25_kinds_have_a_case():
    assert {case[0] for case in CASES} == set(KINDS) and len(KINDS) == 25


def test_all_must_be_met_unless_a_fraction_is_asked_for():
    assert instructions("a b", **TWO).value == 0
    assert instructions("a b", **TWO).detail == "not followed: startend:quotation"
    assert instructions("a b", credit="fraction", **TWO).value == 0.5
    assert instructions(" ", credit="fraction", **TWO).status is Status.NO_ANSWER


def test_the_loose_criterion_forgives_an_opening_line():
    assert [instructions('Sure, here:\n"a"', loose=x, **TWO).value for x in (False, True)] == [0, 1]


def test_arguments_may_be_json_text_with_blanks_and_floats(graded):
    row = {
        "instruction_id_list": '["length_constraints:number_words"]',
        "kwargs": json.dumps([{"relation": "at least", "num_words": 2.0, "keyword": None}]),
    }
    assert [s.value for s in graded("instructions", [(row, "a b"), (row, "a")])] == [1, 0]


@pytest.mark.parametrize(
    ("kind", "arguments", "message"),
    [
        ("punctuation:no_commas", {}, "Did you mean 'punctuation:no_comma'"),
        ("length_constraints:number_words", {"relation": "at least"}, "num_words"),
        ("length_constraints:number_words", {"relation": "most", "num_words": 1}, "'less than'"),
    ],
)
def test_an_unreadable_instruction_is_refused(graded, kind, arguments, message):
    with pytest.raises(UserError, match=message):
        graded("instructions", [({"instruction_id_list": [kind], "kwargs": [arguments]}, "a")])


def test_every_row_of_ifeval_can_be_graded(shared_rows):
    rows = shared_rows("ifeval/input_data.jsonl")
    assert [instructions("Hello, you.", **row).status for row in rows] == [Status.GRADED] * 541
