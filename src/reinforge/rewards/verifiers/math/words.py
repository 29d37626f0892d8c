"""Rewriting values that are spelt in words, or in other signs, as digits and LaTeX."""

import re
from collections.abc import Callable

from reinforge.rewards.verifiers.math.units import MONTHS, measure_of

_SIGNS = str.maketrans(
    {
        **dict.fromkeys("\N{MINUS SIGN}\N{EN DASH}\N{FULLWIDTH HYPHEN-MINUS}", "-"),
        **dict.fromkeys("\N{HYPHEN}\N{NON-BREAKING HYPHEN}\N{FIGURE DASH}", "-"),
        **dict.fromkeys("\N{MIDDLE DOT}\N{DOT OPERATOR}", r"\cdot "),
        **dict.fromkeys("≈\N{FULLWIDTH EQUALS SIGN}", "="),
        "\N{FULLWIDTH FULL STOP}": ".",
        "\N{FRACTION SLASH}": "/",
        "≠": r"\ne ",
        **dict.fromkeys("\N{NO-BREAK SPACE}\N{THIN SPACE}\N{NARROW NO-BREAK SPACE}", " "),
        **{chr(0xFF10 + digit): str(digit) for digit in range(10)},
        "\N{FULLWIDTH COLON}": ":",
        "\N{MULTIPLICATION SIGN}": r"\times ",
        "\N{DIVISION SIGN}": r"\div ",
        "±": r"\pm ",
        "π": r"\pi ",
        "∞": r"\infty ",
        "≤": r"\le ",
        "≥": r"\ge ",
        "°": r"^\circ ",
        "½": r"\frac{1}{2}",
        "¼": r"\frac{1}{4}",
        "¾": r"\frac{3}{4}",
        "⅓": r"\frac{1}{3}",
        "⅔": r"\frac{2}{3}",
        "\N{GREEK SMALL LETTER MU}": "µ",
        "℃": r"^\circ C",
        "℉": r"^\circ F",
        "`": "",
        "\r": "",
    }
)
_RAISED = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
SCALES = {"dozen": 12, "hundred": 10**2, "thousand": 10**3}
SCALES |= {"million": 10**6, "billion": 10**9, "trillion": 10**12}
_UNDER_TWENTY = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen"
    " sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_SMALL = {word: value for value, word in enumerate(_UNDER_TWENTY.split())}
_SMALL |= {word: 10 * value for value, word in enumerate(_TENS.split(), 2)}
_ORDINALS = "third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth"
_PARTS = {word: value for value, word in enumerate(_ORDINALS.split(), 3)}
_PARTS |= {"half": 2, "halve": 2, "quarter": 4, "sixteenth": 16, "twentieth": 20}
_PARTS |= {"hundredth": 100, "thousandth": 1000, "millionth": 10**6}
_PART, _SCALE, _DIGIT = "|".join(_PARTS), "|".join(SCALES), "|".join(list(_SMALL)[:10])
_BELOW_100 = rf"(?:(?:{_TENS.replace(' ', '|')})[ -](?:{_DIGIT})|{'|'.join(_SMALL)})\b"
_SPELT = re.compile(
    rf"\b(?P<whole>(?:{_BELOW_100}|a(?= (?:{_SCALE})))"
    rf"(?: (?:{_SCALE})\b(?:(?: and)? {_BELOW_100})?){{0,8}})"
    rf"(?: point(?P<places>(?: (?:{_DIGIT})\b){{1,12}}))?"
    rf"(?P<part>[ -](?:{_PART})s?\b(?!-| grade))?",
    re.IGNORECASE,
)
_LEAD = re.compile(
    r"(?:[:={>#]|\b(?:is|are|be|was|were|equals|has|have|needs?|gets?|not|than))"
    r"[\s*$]*(?:(?:negative|minus|about|exactly) )?$"
)
# Left as prose, "negative 3" and "3 squared" would both be read as 3.
_SPOKEN: dict[str, str | Callable[[re.Match[str]], str]] = {
    r"\b(?:[Nn]egative|[Mm]inus) (?=\$?\d)": "-",
    r"(?<![\d.])(\d+(?:\.\d+)?)((?: degrees)?) below zero": r"-\1\2",
    rf"(?i)(?<=\d )({_SCALE.removeprefix('dozen|')})s?\b": lambda scale: scale[1].lower(),
    r"(?<=\d) point (?=\d)": ".",
    r"(?<=\d) root (\d+)": r"\\sqrt{\1}",
    r"(?<=\d) plus (?=\d)": " + ",
    r"(?<=\d) (?:times|multiplied by) (?=\d)": r" \\times ",
    r"(?<=\d) (?:divided by|over) (?=\d)": " / ",
    r"(?<=\d) to the power(?: of)? (-?\d+)": r"^{\1}",
    r"(?<=\d) squared\b": "^2",
    r"(?<=\d) cubed\b": "^3",
    r"(?<!\d)(\d+) factorial\b": r"(\1!)",
    r"(?<=\d) per ?cent\b": "%",
    r"(?<=\d) ?([ap])\.m\b\.?": r" \1m",
    rf"(?<=\d) and an? ({_PART})\b(?!-| grade)": lambda part: f" 1/{_PARTS[part[1]]}",
    r"(?<![\d/])(\d+) and (?=\d+/\d)": r"\1 ",
    r"\bsquare root of (\d+)": r"\\sqrt{\1}",
    r"(?:^|(?<=: )|(?<=answer is ))(?:a )?half(?=\.?$)": "1/2",
}
# "2 quarters" are coins, and "2 third graders" are children.
_FRACTION = re.compile(
    rf"(?<![\d./])(\d+)[ -](?!quarters?\b(?! of))(?:({_PART})s|(?<=\b1.)({_PART}))\b(?!-| grade)"
)
_IN_TEXT = re.compile(
    rf"(?<=\d)(?:\\?[ ,;])?\\text\{{ ?((?:{_SCALE}|{_PART}|percent|squared|cubed)[a-z ]*)\}}"
)
_MONTH = rf"(?P<month>{'|'.join(name.title() for name in MONTHS)})\b\.?"
_DAY, _YEAR = r"(?P<day>\d\d?)(?:st|nd|rd|th)?\b", r",? (?P<year>\d{4})\b"
_DATES = [rf"\b{_MONTH} {_DAY}(?:{_YEAR})?", rf"\b{_DAY}(?: of)? {_MONTH}{_YEAR}"]
_DATES += [rf"\b{_MONTH} (?P<day>\d{{4}})\b(?P<year>)"]
_COMPOUND = re.compile(
    r"(?<![\d.,/])(\d{1,9}) ?([a-z]+),? (?:and )?(?=(\d{1,3}) ?([a-z]+)\b)\3 ?\4"
)
_SUBDIVISIONS = {
    ("hour", "minute"): 60,
    ("minute", "second"): 60,
    ("day", "hour"): 24,
    ("week", "day"): 7,
    ("year", "month"): 12,
    ("foot", "inch"): 12,
    ("pound", "ounce"): 16,
    ("dollar", "cent"): 100,
}


def normalised(text: str) -> str:
    text = re.sub(r"√\s?(\d+|\w|\([^()]{1,80}\))", r"\\sqrt{\1}", text.translate(_SIGNS))
    text = re.sub("⁻?[⁰¹²³⁴-⁹]+", lambda power: f"^{{{power[0].translate(_RAISED)}}}", text)
    has_digits = bool(re.search(r"\d", text))
    text = _SPELT.sub(lambda words: _in_digits(words, has_digits), _IN_TEXT.sub(r" \1", text))
    text = _FRACTION.sub(lambda part: f"{part[1]}/{_PARTS[part[2] or part[3]]}", text)
    for words, signs in _SPOKEN.items():
        text = re.sub(words, signs, text)
    for date in _DATES:
        text = re.sub(date, _date, text)
    text = re.sub(r"\\boxed\{ ?\}", "", _COMPOUND.sub(_in_one_unit, text))  # an echo of the prompt
    return re.sub(r"(?<=\w)\*\*(?=-?\d)", "^", text).strip()


def _in_digits(words: re.Match[str], has_digits: bool) -> str:
    """Words stay words where they are no result, as in "$18 for the two books" and "this one"."""
    before = words.string[max(0, words.start() - 200) : words.start()]
    after = words.string[words.end() : words.end() + 200]
    is_offered = re.search(r"\b(?:or|maybe|\d and) $", before[-8:]) or re.match(r" or \d", after)
    is_result = not has_digits or (_LEAD.search(before[-30:]) and not _among_digits(before, after))
    is_pronoun = words[0].lower() == "one" and (
        re.match(r"-| (?:of|way|that|which|can|could|might)\b", after)
        or re.search(r"(?i)\b(?:this|that|each|which|no|any|the|a \w+) $", before[-20:])
    )
    if is_pronoun or not (is_offered or is_result):
        return words[0]
    total = group = 0
    for word in re.split("[ -]", words["whole"].lower()):
        if (scale := SCALES.get(word, 0)) > 100:
            total, group = total + (group or 1) * scale, 0
        else:
            group = (group or 1) * scale if scale else group + _SMALL.get(word, 0)
    places = "".join(str(_SMALL[word]) for word in (words["places"] or "").lower().split())
    part = _PARTS.get((words["part"] or "")[1:].lower().removesuffix("s"))
    return f"{total + group}{'.' * bool(places)}{places}{f'/{part}' if part else ''}"


def _among_digits(before: str, after: str) -> bool:
    sentence = re.split(r"[.!?:]\s|\n", before)[-1] + re.split(r"[.!?,]\s|\n", after)[0]
    return bool(re.search(r"\d", sentence))


def _date(date: re.Match[str]) -> str:
    """As ISO 8601 writes it. In a part of a date, the month follows the number as its unit."""
    month = MONTHS[date["month"].lower()]
    if not date["year"]:
        return f"{date['day']} {month}"
    number = list(dict.fromkeys(MONTHS.values())).index(month) + 1
    return f"{date['year']}-{number:02}-{int(date['day']):02}"


def _in_one_unit(both: re.Match[str]) -> str:
    """5 hours 30 minutes is neither 5 nor 30."""
    parts = _SUBDIVISIONS.get((measure_of(both[2]), measure_of(both[4])))
    return f"{int(both[1]) * parts + int(both[3])}/{parts} {both[2]}" if parts else both[0]
