"""`calculator`: arithmetic in exact fractions, on numbers of bounded size. Nothing is `eval`ed."""

import ast
import math
import operator
import re
from collections.abc import Callable
from decimal import Context, Decimal
from fractions import Fraction
from typing import Any

from reinforge.envs.tool_calling.toolbox import ToolError

Number = Fraction | float  # a float once something inexact has been done

_LONGEST = 2000  # characters
_BITS = 10_000
_DIGITS = 12
_TOO_LARGE = "A number is too large."
_SIGNS = str.maketrans({"^": "**", "\u00d7": "*", "\u00f7": "/", "\u2212": "-", "\n": " "})
_CONSTANTS = {"pi": math.pi, "e": math.e}


def calculator(expression: str) -> str:
    """Work out an arithmetic expression, such as (2 + 3) * sqrt(16) / 7.

    Args:
        expression: Numbers, + - * / // % ^, brackets, and functions such as sqrt, log and round.
    """
    if len(expression) > _LONGEST:
        raise ToolError(f"The expression has more than {_LONGEST} characters.")
    text = expression.translate(_SIGNS).strip().removesuffix("=")
    if not re.search(r"[a-z]\s*\(", text):  # within a call, commas part the arguments
        text = re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", text)
    try:
        return _shown(_value(ast.parse(text, mode="eval").body, text))
    except ZeroDivisionError:
        raise ToolError("Division by zero.") from None
    except OverflowError:
        raise ToolError(_TOO_LARGE) from None
    except (SyntaxError, RecursionError, MemoryError):
        raise ToolError("That is not an arithmetic expression.") from None
    except (ValueError, TypeError) as error:
        raise ToolError(f"It has no value: {error}.") from None


def _value(node: ast.expr, text: str) -> Number:
    value: Any
    match node:
        case ast.Constant(int(whole)) if not isinstance(whole, bool):
            value = whole
        case ast.Constant(float()):
            written = Decimal(ast.get_source_segment(text, node) or "")
            _bound(abs(written.adjusted()))
            value = Fraction(written)
        case ast.Name(name) if name in _CONSTANTS:
            value = _CONSTANTS[name]
        case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
            value = _value(operand, text) * (-1 if isinstance(sign, ast.USub) else 1)
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            value = _OPERATORS[type(sign)](_value(left, text), _value(right, text))
        case ast.Call(ast.Name(name), arguments, []) if name in _FUNCTIONS:
            value = _FUNCTIONS[name](*(_value(argument, text) for argument in arguments))
        case _:
            raise ToolError(
                f"{ast.unparse(node):.60} is not arithmetic. The functions are "
                f"{', '.join(_FUNCTIONS)}."
            )
    if isinstance(value, float):
        _bound(0 if math.isfinite(value) else math.inf)
        return value
    _bound(_bits(exact := Fraction(value)))
    return exact


def _shown(value: Number) -> str:
    if isinstance(value, float):
        return f"{value + 0.0:.{_DIGITS}g}"
    if value.denominator == 1:
        return str(value.numerator)
    whole = len(str(abs(int(value))))
    digits = Context(prec=max(_DIGITS, whole + 4))
    return f"{digits.divide(Decimal(value.numerator), Decimal(value.denominator)):g}"


def _bits(value: Fraction) -> int:
    return max(value.numerator.bit_length(), value.denominator.bit_length())


def _bound(bits: float) -> None:
    if bits > _BITS:
        raise ToolError(_TOO_LARGE)


def _power(base: Number, exponent: Number) -> Number:
    is_exact = isinstance(base, Fraction) and isinstance(exponent, Fraction) and not exponent % 1
    if is_exact and (_bits(Fraction(base)) - 1) * max(exponent, -exponent) <= _BITS / 2:
        return Fraction(base) ** int(exponent)
    return math.pow(base, exponent)


def _whole(value: Number, most: float = math.inf) -> int:
    if value % 1:
        raise ValueError(f"{float(value):g} is not a whole number")
    _bound(0 if -most <= value <= most else math.inf)
    return int(value)


def _round(value: Number, digits: Number = 0.0) -> Fraction:
    """Halves go away from zero, as on paper."""
    scale = Fraction(10) ** _whole(digits, 100)
    size = math.floor(abs(Fraction(value)) * scale + Fraction(1, 2)) / scale
    return -size if value < 0 else size


_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
}
_FROM_MATH = "sqrt exp log log2 log10 sin cos tan asin acos atan floor ceil"
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(math, name) for name in _FROM_MATH.split()},
    "ln": math.log,
    "abs": abs,
    "min": min,
    "max": max,
    "round": _round,
    "gcd": lambda *values: math.gcd(*map(_whole, values)),
    "lcm": lambda a, b: math.lcm(_whole(a), _whole(b)),
    "factorial": lambda n: math.factorial(_whole(n, 1000)),
    "comb": lambda n, k: math.comb(_whole(n, 10_000), _whole(k)),
}


__all__ = ["calculator"]
