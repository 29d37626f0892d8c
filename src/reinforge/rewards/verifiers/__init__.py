"""The built-in rewards. Importing this is quick: slow libraries load in the workers."""

from reinforge.rewards.verifiers import choice, overlap, patch, ranking, shapes, text, tool_use
from reinforge.rewards.verifiers.code import verifier
from reinforge.rewards.verifiers.instructions import verifier as instructions
from reinforge.rewards.verifiers.math import verifier as math_answers
from reinforge.rewards.verifiers.sql import verifier as sql
from reinforge.rewards.verifiers.verifier import NO_ANSWER, Verifier

__all__ = ["NO_ANSWER", "VERIFIERS", "Verifier"]

VERIFIERS = {
    "math": math_answers.MATH,
    "exact": text.EXACT,
    "choice": choice.CHOICE,
    "f1": text.F1,
    "rouge_l": overlap.ROUGE_L,
    "chrf": overlap.CHRF,
    "bleu": overlap.BLEU,
    "keywords": text.KEYWORDS,
    "regex": shapes.REGEX,
    "format": shapes.FORMAT,
    "json_schema": shapes.JSON_SCHEMA,
    "code": verifier.CODE,
    "sql": sql.SQL,
    "instructions": instructions.INSTRUCTIONS,
    "patch": patch.PATCH,
    "retrieval": ranking.RETRIEVAL,
    "ranking": ranking.RANKING,
    "tool_calls": tool_use.TOOL_CALLS,
    "retrieved": tool_use.RETRIEVED,
}
