"""Equivalence by Math-Verify. It can take any time and memory, so only workers import this."""

import functools
import itertools
import logging
import re
from dataclasses import replace
from fractions import Fraction
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify
from sympy.core.function import AppliedUndef

from reinforge.rewards.verifiers.math.values import number_in

_DIGITS = 60
_LARGEST_EXPONENT = 100_000
_DEEPEST = 20  # the parser's time grows steeply with nesting
_E_NOTATION = re.compile(r"(?<![\w.])(\d+(?:\.\d+)?)[eE]\+?(-?\d{1,3})\b")
_EULER = re.compile(r"(?<![a-z\\])e\b(?![-+]\d)")  # beside it, 2e-1 is twice that number, less 1
# Its own list of units has "t" and "ab" in it, which makes 2t equal to 2.
_READING = LatexExtractionConfig(
    boxed_match_priority=0,
    normalization_config=replace(LatexExtractionConfig().normalization_config, units=False),
)

# It warns that its timeouts are off. They rest on signals; the worker is killed instead.
logging.getLogger("math_verify").setLevel(logging.ERROR)


def equivalent(*, reference: str, answer: str) -> bool:
    sides = [reference, answer]
    if not any(map(_EULER.search, sides)):
        sides = [_E_NOTATION.sub(r"(\1 \\times 10^{\2})", side) for side in sides]
    wanted, given = map(_parsed, sides)
    if wanted is None or given is None:
        return False
    if _is_vast(wanted) or _is_vast(given):
        return bool(wanted == given)  # as written: no machine could work it out
    slack = max(n.slack if n else Fraction(0) for n in map(number_in, (reference, answer)))
    if _is_constant(wanted) and isinstance(given, sympy.FiniteSet):  # one value, in several forms
        return bool(given.args) and all(_same(wanted, form, slack) for form in given.args)
    return _same(wanted, given, slack)


def _same(wanted: Any, given: Any, slack: Fraction) -> bool:
    is_relation = isinstance(wanted, sympy.Eq) and not wanted.lhs.is_Atom
    if is_relation and _is_constant(given) and not isinstance(wanted.lhs, AppliedUndef):
        return False  # 0 does not answer x + y = 0, as 5 does x = 5
    if isinstance(given, sympy.Eq) and _is_constant(wanted):
        given = given.rhs
    if _is_constant(wanted) and _is_constant(given):
        # Math-Verify's tolerance is absolute, which makes all small numbers equal.
        a, b = sympy.N(wanted, _DIGITS), sympy.N(given, _DIGITS)
        if a.is_finite and b.is_finite:
            exact = not (wanted.has(sympy.Float) or given.has(sympy.Float))
            if wanted.doit().is_Rational and given.doit().is_Rational and exact:
                return bool(wanted.doit() == given.doit())
            relative = sympy.Rational(1, 10 ** (_DIGITS - 10 if exact else 13))
            return bool(abs(a - b) <= max(sympy.Rational(slack), relative * abs(a)))
    return bool(
        verify(
            gold=wanted,
            target=given,
            float_rounding=12,
            numeric_precision=_DIGITS,
            allow_set_relation_comp=True,
            timeout_seconds=None,
        )
    )


@functools.lru_cache(maxsize=4096)
def _parsed(text: str) -> Any:
    """The whole text as one expression, or None. A part that happens to parse is no answer."""
    if max(itertools.accumulate((c in "({[") - (c in ")}]") for c in text)) > _DEEPEST:
        return None
    if re.fullmatch(r"[-\d.]+(?: [\d.]+)+", text):  # it would read "1 2" as 1 + 2
        return None
    text = re.sub(r",? (?:and|or) ", ", ", text)
    text = re.sub(r"(?<![\\a-z])sqrt\(([^()]*)\)", r"\\sqrt{\1}", " ".join(text.split()))
    text = re.sub(r"(?<![\\a-z])pi\b", r"\\pi", re.sub(r"\^(-?\d+)", r"^{\1}", text))
    found = parse(
        f"\\boxed{{{text}}}",
        [_READING],
        fallback_mode="no_fallback",
        extraction_mode="first_match",
        parsing_timeout=None,
    )
    return found[0] if found else None


def _is_vast(value: Any) -> bool:
    """Whether it holds a power or a factorial too large to compute. Inner ones are seen first."""
    for node in sympy.postorder_traversal(value):
        if isinstance(node, sympy.Pow | sympy.exp | sympy.factorial | sympy.gamma):
            size = sympy.N(node.args[-1], 5)
            if size.is_comparable and size.is_finite and abs(size) > _LARGEST_EXPONENT:
                return True
    return False


def _is_constant(value: Any) -> bool:
    # A percentage holds an unevaluated factor, and Math-Verify has rules of its own for it.
    is_number = isinstance(value, sympy.Expr) and not value.is_Matrix and value.is_number
    return bool(is_number and not value.has(sympy.UnevaluatedExpr))


equivalent(reference=r"\frac{x}{2}", answer="0.5x")  # builds the parser before any deadline runs
