"""Comparisons that need no algebra: plain numbers in exact arithmetic, dates and words."""

import re
from dataclasses import dataclass
from fractions import Fraction

from reinforge.rewards.verifiers.math.words import SCALES, normalised

_ROUNDED_DIGITS = 6  # a decimal with fewer significant digits is taken as exact
_WRAPPER = re.compile(r"\\(?:text(?:bf|it|rm)?|math(?:bf|rm|it)|mbox)\s?\{([^{}]*)\}")
_SPACING = re.compile(r"\\(?:left|right|displaystyle)(?![a-z])|(?<!\\)\\[!,;: ]|~")
_NUMBER = re.compile(
    r"(?P<sign>[-+]?) ?(?:"
    r"(?P<decimal>(?:[1-9]\d{0,2}(?:,\d\d)*(?:,\d{3})+|\d+)(?:\.\d*)?|\.\d+)"
    r"(?:[eE](?P<exponent>[-+]?\d{1,3}))?"
    r"|(?:(?P<whole>\d+) )?(?P<top>\d+) ?/ ?(?P<bottom>\d+)"
    rf")(?: ?(?P<scale>{'|'.join(SCALES)}))?(?P<percent> ?(?:\\?%|percent))?"
)
_REPEATING = re.compile(r"(-?)(\d*)\.(\d*)\\overline\{(\d+)\}")
_IN_BASE = re.compile(r"(\w+?)_\{?(\d+)\}?")
_TIME = re.compile(r"0?(\d{1,2}:\d\d(?::\d\d)?)")
_DATE = re.compile(r"\d{4}([-/.])\d\d?\1\d\d?|\d\d?([-/.])\d\d?\2(?:\d\d){1,2}")
_DIGIT_GROUPS = re.compile(r"\d+(?:-\d+)+")  # in a reference: a score, a range or a code
_POWER_OF_TEN = re.compile(
    r"(?<=\d) ?(?:\\times|\\cdot|[x*]) ?10 ?\^ ?[{(]?([-+]?\d{1,3})[})]?(?!\d)"
)
_DECIMAL_COMMA = re.compile(
    r"(.*= ?)?([-+]?(?:\d+|\d{1,3}(?:[. ]\d{3})+))(,|\{,\})(\d+)( ?\D*|[eE].*| ?\\times.*)"
)
_TIMES = r"\\times|\\cdot|\\div|[*x]"
_ARITHMETIC = re.compile(rf"[\d)}}!](?:[-+]|{_TIMES})[-\d(.\\]|[\d)]\(|\)\d")
_QUOTIENT = re.compile(r"-?(?:([\d.]+)/([\d.]+)|\\[dt]?frac\{([\d.]+)\}\{([\d.]+)\})")


@dataclass(frozen=True)
class Number:
    value: Fraction
    slack: Fraction  # half a unit in the last place of a long decimal, else 0
    percent: bool = False


def readings(text: str) -> list[str]:
    """With a decimal comma as a point. "1,5" may also be two values, and then comes first."""
    match = _DECIMAL_COMMA.fullmatch(text)
    if match is None or (re.fullmatch(r"[-+]?[1-9]\d{0,2}", match[2]) and len(match[4]) == 3):
        return [text]
    decimal = f"{match[1] or ''}{re.sub('[. ]', '', match[2])}.{match[4]}{match[5]}"
    is_pair = re.fullmatch(r"-?\d+,(?:0|[1-9]\d?)", text)
    return [text, decimal] if is_pair else [decimal]


def compare_plainly(*, reference: str, answer: str) -> bool | None:
    """Whether the two are the same, or None where it takes algebra to tell."""
    left, right = _squeezed(reference), _squeezed(answer)
    if _DATE.fullmatch(left) or _DATE.fullmatch(right) or _DIGIT_GROUPS.fullmatch(reference):
        fields = [[part.lstrip("0") for part in re.split("[-/.]", side)] for side in (left, right)]
        return fields[0] == fields[1]  # as sums, all dates of a year would be near its number
    if (wanted := number_in(reference)) is not None:
        # "1/2 or 0.5" states one value twice, and "x = 3 + 4 = 7" states 7.
        offers = re.split(r", | or | and |,(?=[a-z] ?=)", _WRAPPER.sub(r" \1 ", answer))
        if re.search(r"[<>/]=|\\not|\\[ngl]eq?(?![a-z])", answer):
            return False
        if "!=" in answer:  # 5!=120 is a factorial
            return None
        given = [number_in(offer.rpartition("=")[2]) for offer in offers]
        if whole := number_in(answer):
            return _same_number(wanted, whole)
        if all(given):
            return all(_same_number(wanted, number) for number in given if number)
    elif left == right:
        return True
    in_base = _IN_BASE.fullmatch(left), _IN_BASE.fullmatch(right)
    if in_base[0] and in_base[1]:
        return in_base[0].groups() == in_base[1].groups()
    times = _TIME.fullmatch(left.lower()), _TIME.fullmatch(right.lower())
    if times[0] and times[1]:  # as ratios, 3:00 and 4:00 would both be infinite
        return times[0][1] == times[1][1]
    if re.fullmatch(r"\(?[A-Za-z]\)?", left) and re.fullmatch(r"\(?[A-Za-z]\)?", right):
        return left.strip("()").lower() == right.strip("()").lower()
    if right.isalpha() and len(right) > 1 and wanted is not None:
        return None if right in ("pi", "sqrt") else False
    # As products, anagrams are equal. Only "ab" and the like may be one, of "a \\cdot b".
    is_word = left.isalpha() and len(left) > 1 and left != "pi"
    if is_word and (right.isalpha() or len(left) > 3 or not left.islower()):
        return left.casefold() == right.casefold()
    if re.fullmatch(r"(?=.*[A-Z])[A-Z\d]{2,}", left) and right.isalnum():
        return left == right.upper()
    return None


def is_unworked(*, reference: str, answer: str, question: str) -> bool:
    """Whether a number is asked for, and the answer leaves its calculation undone.

    To say "13 + 24" for 37 takes no skill. A power, root or factorial is a usual way to write a
    number, and so is a fraction. They are unworked only where they repeat the question.
    """
    wanted, result = number_in(reference), answer.rpartition("=")[2]
    if wanted is None or re.search(r", | or | and ", result):  # one value, in several forms
        return False
    if "e" in reference and re.search(r"\de(?![-+]?\d)", result):  # 2e-1 may hold Euler's number
        return False
    written = _squeezed(result)
    if quotient := _QUOTIENT.fullmatch(written):
        bottom = quotient[2] or quotient[4]
        if written == _squeezed(reference) or bottom == str(wanted.value.denominator):
            return False
        if wanted.value.denominator == 1:
            return True
    elif number_in(result):
        return False
    elif _ARITHMETIC.search(written):
        return True
    bare, asked = (re.sub("[{}]", "", text) for text in (written, _squeezed(normalised(question))))
    return bool(re.search(r"\d", bare)) and bare in asked


def number_in(text: str) -> Number | None:
    """The value of a text that is one number."""
    text = _SPACING.sub("", _WRAPPER.sub(r" \1", text)).replace("{,}", ",")
    text = re.sub(r"\\[dt]?frac\s?(?:\{(\d+)\}|(\d))\s?(?:\{(\d+)\}|(\d))", r" \1\2/\3\4", text)
    text = _POWER_OF_TEN.sub(r"e\1", " ".join(text.split()))
    if repeating := _REPEATING.fullmatch(text):
        sign, whole, fixed, cycle = repeating.groups()
        value = int(f"0{whole}{fixed}") + Fraction(int(cycle), 10 ** len(cycle) - 1)
        return Number(int(f"{sign}1") * value / 10 ** len(fixed), Fraction(0))
    is_grouped = re.fullmatch(r"-?\d{1,3}(?: \d{3})+(?:\.\d+)?", text)
    match = _NUMBER.fullmatch(text.replace(" ", "") if is_grouped else text)
    if match is None:
        return None
    slack = Fraction(0)
    if match["decimal"]:
        digits = match["decimal"].replace(",", "")
        scale = Fraction(10) ** int(match["exponent"] or 0)
        value, places = Fraction(digits) * scale, len(digits.partition(".")[2])
        if places and len(digits.replace(".", "").lstrip("0")) >= _ROUNDED_DIGITS:
            slack = scale / 10**places / 2
    elif int(match["bottom"]):
        value = int(match["whole"] or 0) + Fraction(int(match["top"]), int(match["bottom"]))
    else:
        return None
    value *= SCALES.get(match["scale"], 1)
    return Number(-value if match["sign"] == "-" else value, slack, bool(match["percent"]))


def _same_number(a: Number, b: Number) -> bool:
    if abs(a.value - b.value) <= max(a.slack, b.slack):
        return True
    share, plain = (a, b) if a.percent else (b, a)  # 50% answers both "what share" and "what %"
    return share.percent and not plain.percent and share.value / 100 == plain.value


def _squeezed(text: str) -> str:
    return "".join(_SPACING.sub("", _WRAPPER.sub(r"\1", text)).split())
