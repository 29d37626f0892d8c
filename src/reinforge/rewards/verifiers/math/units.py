"""The unit that follows a value, and whether two units agree. Nothing is converted."""

import re

_PREFIXES = {"": "", "n": "nano", "µ": "micro", "m": "milli", "c": "centi", "d": "deci"}
_PREFIXES |= {"k": "kilo", "M": "mega", "G": "giga"}
_METRIC = (
    "m meter metre, g gram gramme, L liter litre, s second sec, N newton, J joule, W watt, V volt,"
    "A ampere amp, Hz hertz, Pa pascal, B byte, mol mole, cal calorie, Ω ohm"
)
_OTHERS = (
    "minute min, hour hr h, day, week wk, month, year yr, decade, century centuries,"
    "inch inches, foot feet ft, yard yd, mile mi, acre, hectare, kilogram kilo, ounce oz,"
    "pound lb gbp, ton tonne, gallon gal, quart qt, pint, cup, teaspoon tsp, tablespoon tbsp,"
    "dollar buck usd, cent penny pennies pence, euro eur, yen yuan, rupee, degree deg, radian rad,"
    "percent"
)
_MONTHS = (
    "january jan, february feb, march mar, april apr, may, june jun, july jul, august aug,"
    "september sep sept, october oct, november nov, december dec"
)
# Each of these kinds is compared apart from the measure: "10 north" agrees with "10 km north".
_QUALIFIERS = {
    "direction": "north, south, east, west, northeast, northwest, southeast, southwest,"
    "clockwise, counterclockwise anticlockwise, upward, downward, forward, backward",
    "temperature": "celsius centigrade C, fahrenheit F, kelvin K",
    "clock": "am, pm",
    "era": "BC BCE, AD CE",
    "change": "increase gain profit more, decrease loss less fewer",
    "month": _MONTHS,
}
CURRENCIES = {"$": "dollar", "€": "euro", "£": "pound", "¥": "yen", "₹": "rupee", "¢": "cent"}


def _names(table: str) -> dict[str, str]:
    """The first name of each group, by each of its names."""
    return {name: group.split()[0] for group in table.split(",") for name in group.split()}


MONTHS = _names(_MONTHS)
_MEASURES = {
    (short if name == symbol else long) + name: long + group.split()[1]
    for short, long in _PREFIXES.items()
    for group in _METRIC.split(",")
    for symbol in group.split()[:1]
    for name in group.split()
} | _names(_OTHERS)
_MEASURES |= {"ml": "milliliter", "l": "liter"}
_KINDS = {
    name: (kind, first)
    for kind, table in _QUALIFIERS.items()
    for name, first in _names(table).items()
}
_SPEEDS = {r"\bmph\b": "mile/hour", r"\bkm?ph\b": "km/hour", r"\bcc\b": "cm^3"}
# These belong to the value. The others are the rest of the sentence.
_OPERATORS = (
    "and or not pi sqrt sin cos tan cot sec(?=.[a-z(]) csc log ln exp mod factorial times plus"
    " minus hundred thousand [a-z]+illion dozen"
)
_OPERATOR = re.compile(rf"\b(?!times$|and [a-z]{{3,}}s$)(?:{'|'.join(_OPERATORS.split())})\b")
_NO_UNIT = (
    f"{_OPERATORS} a an the but so as at by for from in of on to with is are was were be has have"
    " had will would can cannot could must each every all total altogether overall left remains?"
    " now then than that which who when while if because since after before again too here there"
    " it he she they we maybe perhaps though over about ago away long instead st nd rd th"
    " [a-z]{3,}(?:ly|ed)"
)
_WORD = rf"(?!(?:{'|'.join(_NO_UNIT.split())})\b)[^\W\d_]+\b(?:\^\{{?-?\d\}}?| squared| cubed)?"
_LINK = r" ?/ ?|[ -]| to the (?=north|south|east|west)| an? (?=hour|day|week|month|year)"
_PHRASE = re.compile(rf"{_WORD}(?:(?:{_LINK}){_WORD}){{0,4}}")
_TEXT = re.compile(r"\\(?:text\w*|mbox|mathrm|operatorname)\s?\{([^{}]*)\}")
_DEGREES = re.compile(r"\^\s?\{?\\circ\s?\}?|\\degree")
_VALUE_END = re.compile(r"(?:[\d})]|\\pi\b)(?=[^\d})])")
_JOINED = re.compile("[kcm]m|[km]g|ml|ft|lb|oz|hr|[ap]m|[a-z][A-Z]")  # 2ms may be a product
_ORDINAL = re.compile(r"(?<=\d)\s?(?:\^\{?)?(?:\\text\{)?(?:st|nd|rd|th)\b\}{0,2}")


def unit_opening(text: str) -> str:
    """The words at the start of `text` that could name a unit."""
    found = _PHRASE.match(text)
    return found[0] if found else ""


def split_unit(text: str, any_letter: bool = False) -> tuple[str, str]:
    """A value and its unit. Most single letters are taken as variables, unless `any_letter`."""
    text = _ORDINAL.sub("", text)
    for end in [match.end() for match in _VALUE_END.finditer(text)][-6:]:
        value, tail = text[:end], re.sub(r"\\[ ,;:!]|~", " ", text[end:])
        words = " ".join(_TEXT.sub(r" \1 ", _DEGREES.sub(" degree ", tail)).split())
        words = re.sub(r"(?<=[a-z])\.| (?=\^)", "", re.sub(r"^in\b(?! \w)", "inch", words))
        unit = unit_opening(words)
        is_prose = re.fullmatch(r"[A-Za-z' ]*", words[len(unit) :]) and not _OPERATOR.search(words)
        if value.count("{") != value.count("}") or not words or not is_prose:
            continue
        if _DEGREES.match(tail.lstrip()) or _TEXT.match(tail.lstrip()):
            is_unit = words not in ("e", "i")
        else:
            is_unit = _is_bare_unit(value, words, tail[0] == " ", any_letter)
        if is_unit and not _DEGREES.search(value) and not re.search(r"\\(?:sin|cos|tan)", value):
            return value.strip(), unit
    return text, ""


def _is_bare_unit(value: str, words: str, spaced: bool, any_letter: bool) -> bool:
    if re.search(r"[a-zA-Z]", re.sub(r".*=|\\[a-z]+|\w+illion|thousand|\d[eE]| ?x ?10", "", value)):
        return False
    first = re.split(r"[ /^-]", words)[0]
    if len(first) == 1:
        is_known = first in _MEASURES or first in _KINDS
        is_usual = (spaced and first in "mgLsh") or words.startswith("m/s")
        return is_usual or (any_letter and is_known)
    is_known = bool(_measure(first)) or first in (*_KINDS, "AM", "PM", "sq", "mph", "kph", "cc")
    if spaced:
        return is_known or (len(first) > 2 and first not in ("abc", "xyz"))
    return is_known and (any_letter or len(first) > 2 or bool(_JOINED.fullmatch(first)))


def measure_of(unit: str) -> str:
    """The known measure that a unit names, or ""."""
    return _parts(unit)[0].get("measure", "") if unit else ""


def agree(a: str, b: str) -> bool:
    """False if both say something of one kind, such as a measure or a direction, and differ."""
    if not (a and b):
        return True
    (left, left_words), (right, right_words) = _parts(a), _parts(b)
    if any(left[kind] != right[kind] for kind in left.keys() & right.keys()):
        return False
    if left.keys() & right.keys():
        return True
    if "measure" in left or "measure" in right:  # "5 km" is not "5 apples", but may be "5 more"
        return not any(word.endswith("s") for word in (right_words if left else left_words))
    stems = [{re.sub("(?:ie|e|y)?s?$", "", w) for w in side} for side in (left_words, right_words)]
    return not all(stems) or bool(stems[0] & stems[1])


def _parts(unit: str) -> tuple[dict[str, str], list[str]]:
    """What it says of each kind, and its other words."""
    for short, full in _SPEEDS.items():
        unit = re.sub(short, full, unit)
    unit = re.sub(r"\b(north|south)[ -](?=east|west)", r"\1", re.sub("[{}]", "", unit))
    unit = re.sub(r"\b(?:square|sq) (\w+)|(\w+) squared", r"\1\2^2", unit)
    unit = re.sub(r"\b(?:cubic|cu) (\w+)|(\w+) cubed", r"\1\2^3", unit)
    unit = re.sub(r" (\w+)\^-(\d)", r"/\1^\2", unit).replace("^1", "")
    head, *rates = re.split(r" ?/ ?| (?:per|an?) ", unit)
    parts: dict[str, str] = {}
    others = []
    for index, phrase in enumerate([head, *rates]):
        for word in re.split("[ -]", phrase) if phrase else ():
            name, _, power = word.partition("^")
            if kind := _KINDS.get(name) or _KINDS.get(name.lower()):
                parts.setdefault(*kind)
            elif measure := _measure(name):
                parts.setdefault("rate" if index else "measure", measure + power)
            elif not index:
                others.append(name.lower())
    # "5 miles a day" answers "5 miles", but a speed is no distance.
    is_length = re.search("meter|mile|foot", parts.get("measure", ""))
    if is_length and re.match("hour|minute|second", parts.get("rate", "")):
        parts["measure"] += "/" + parts["rate"]
    return parts, others


def _measure(word: str) -> str:
    spellings = [word, word.lower(), word.lower().removesuffix("s")] if len(word) > 1 else [word]
    return next((_MEASURES[s] for s in spellings if s in _MEASURES and s != word[:-1][:1]), "")
