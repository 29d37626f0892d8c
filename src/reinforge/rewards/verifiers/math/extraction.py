"""Finding the answer in a reply or a reference. An empty value means that there is none.

This runs outside the workers, so every search is bounded.
"""

import math
import re
from decimal import Decimal
from typing import Any, NamedTuple

from reinforge.rewards.verifiers import claims
from reinforge.rewards.verifiers.cells import as_text
from reinforge.rewards.verifiers.math.units import CURRENCIES, measure_of, split_unit, unit_opening
from reinforge.rewards.verifiers.math.words import normalised
from reinforge.rewards.verifiers.replies import HEADING, braced

Span = tuple[int, int]
_TAIL = 4000  # characters searched after a marker, or for a last value
_MARKERS_TRIED = 20
_MARKER = re.compile(
    r"(?P<box>\\(?:boxed|fbox)\b)|(?P<hashes>(?<!#)####(?!#))|(?P<tag><answer>)"
    r"|\banswer(?:[*_ ]{0,4}(?: is)?[*_ ]{0,4}[:=]|(?P<weak> is\b))"
    r"|^[#* ]{0,8}(?:final )?answer[* ]{0,4}$",
    re.IGNORECASE | re.MULTILINE,
)
_NOT_PROSE = r"sqrt|pi|sin|cos|tan|log|ln|exp|dozen|hundred|thousand|(?:m|b|tr)illion"
_WORD = re.compile(
    rf"(?<![\\\w{{^])(?!(?:{_NOT_PROSE})\b)"
    r"(?:[^\W\d_]{2,}(?:'\w+)?(?![\w}])(?:/[a-z]+)?(?:\^\{?-?\d\}?)?|[aAiI](?= [a-z]{2}))"
    r"|[\u3001-\u9fff\uac00-\ud7af\uff01\uff0c]+"  # Chinese, Japanese and Korean touch numbers
)
_TEXT_GROUP = re.compile(r"\\(?:text\w*|mbox|mathrm|operatorname)\s?\{[^{}]*\}")
_FORMULA = re.compile(
    r"\$\$([^$]{1,400})\$\$|\\\[(.{1,400}?)\\\]|\\\((.{1,400}?)\\\)"
    r"|(?<![\\\d])\$([^$\n]{1,400})(?<![\s\\])\$(?!\d)",  # "$5 and $6" is money
    re.DOTALL,
)
# Outside a box or a formula, "41!" is an exclamation. Tags and calculator notes end a value too.
_SENTENCE_END = re.compile(r"(?<!\\)[.;?!](?=[\s*]|$)|(?<=\D):\s|\n|</?[a-z|][\w|]*>|<<[^<>]*>>")
# What makes a value a bound, or only a part of the answer.
_BOUND = re.compile(
    r"\b(?:(?:less|more|greater|fewer|smaller|larger|bigger|higher|lower) than(?: or equal to)?"
    r"|(?<!left )over|under|above|below|exceeds?|exceeding|beyond|in excess of|short of|upwards of"
    r"|between(?: \S+(?: \w+)? and)?|(?<!from )(?<![\w.])[\d.]+ to"
    r"|(?:is|ranges|anywhere) from(?: \S+ to)?|half(?: of)?|twice|double|triple|divisible by"
    r"|(?:root|square|cube|reciprocal|multiple|divisor|opposite) of)[ (]*$"
)
_INEQUALITY = re.compile(r"(?:(?<![-=\w/\n>])[<>]=?|\\[lg](?:eq?|t))[ (]*$")
# A box after one of these is how a least or greatest value is usually given.
_LIMIT = re.compile(
    r"(?:\b(?:at (?:least|most)|(?:no|not) (?:more|less|fewer) than)"
    r"|(?:(?<![a-z] )|(?<=\bis )|(?<=\bbe )|(?<=\bhas ))\bup to)[ (]*$"
)
_OPEN_ENDED = re.compile(
    r",? ?\(?(?:or (?:more|less|fewer|greater|higher|lower|above|below|over|under|not|something)"
    r"|and (?:up|above|over|below|under)(?! ?\w)|at (?:the )?(?:least|most)(?! ?\w))\b"
    r"| (?:to|through) -?\d| ?(?:more|less|times \w+) than \d"
    r"| (?:plus|minus|times|divided by) [b-z]\b|; ?-?[\d.]+ ?(?:;|\.?$)"
    r"| if .*\b(?:otherwise|else)\b"
)
_OR_NEXT = re.compile(rf"(?i)[ $*)\\\]]*(?>{claims.OR}(?! {claims.DOUBT})) (?:about )?")
_OR_PREVIOUS = re.compile(rf"(?i)\b{claims.OR} (?:[ $*]|\\[(\[])*(?:\w ?= ?)?$")
_WORKING = re.compile(r"(?:[^=,]{1,20}, )?(?=[^=a-z]{1,80}[-+*/][^=a-z]{1,80}=)")
_BOX = re.compile(r"\\boxed(?=\{)")
_CLOSING = re.compile(r"^(?:[ $*_]|\\[)\]])*")


class Answer(NamedTuple):
    value: str = ""
    unit: str = ""

    def __str__(self) -> str:
        return f"{self.value} \\text{{ {self.unit}}}" if self.unit else self.value


def reference_in(answer: Any) -> Answer:
    """The marked answer of a worked solution, or else the whole cell, unless that is prose."""
    if isinstance(answer, float) and math.isfinite(answer):
        # The digits beyond are binary noise.
        return Answer(format(Decimal(f"{answer:.15g}"), "f"))
    text = normalised(as_text(answer))
    found = _marked(text, is_reference=True)
    if found is None or not found.value:
        found = _with_unit(text[:_TAIL])
        is_prose = len(_WORD.findall(_TEXT_GROUP.sub("", found.value))) > 3
        found = Answer() if is_prose or _MARKER.search(text) else found
    return found if re.search(r"[^\W_]", found.value) else Answer()


def stated_in(reply: str) -> Answer:
    """The last marked answer, or else the last value stated."""
    text = normalised(reply)
    if (marked := _marked(text)) is not None:
        return marked
    text = re.sub(r"(?<=\n)[ \t]*- ", "", text[-_TAIL:])  # a bullet is no minus sign
    return _first_asserted(text, _last_values(text, (0, len(text))))


def answer_in(reply: str) -> str:
    """That answer's value, without its unit."""
    return stated_in(reply).value


def _marked(text: str, is_reference: bool = False) -> Answer | None:
    """None without a marker. Empty where the reply broke off in its box, or took it back."""
    markers = list(_MARKER.finditer(text))[-_MARKERS_TRIED:]
    withheld = None
    for marker in reversed(markers):
        before = text[max(0, marker.start() - claims.REACH) : marker.start()]
        rest = text[marker.end() : marker.end() + _TAIL]
        if marker["box"]:
            rest = rest.lstrip()
            if (inside := braced(rest) if rest[:1] == "{" else re.split(r"[\s$]", rest)[0]) is None:
                return Answer()
            if not _trimmed(inside):
                continue
            after = rest[len(inside) + 2 * (rest[:1] == "{") :]
            found = _with_unit(inside) if is_reference else _boxed(before, inside, after)
        elif (marker["hashes"] and HEADING.match(rest)) or (
            marker is not markers[0]
            and claims.opens_check(before)
            and (not marker["weak"] or _WORKING.match(rest))
        ):
            continue
        else:
            line = f"{before}{marker[0]} "
            rest = rest.lstrip("*_: \t\n")
            whole = line + rest
            end = len(line) + len(rest.partition("</answer>")[0])
            if not (spans := _stated(whole, (len(line), end), strict=bool(marker["weak"]))):
                continue
            found = _first_asserted(whole, spans)
        if found.value or marker["box"]:
            return found
        withheld = found  # "the answer is not 8" leaves an earlier 7 standing
    return withheld


def _boxed(before: str, inside: str, after: str) -> Answer:
    words = claims.plain(inside)
    if number := re.search(r"-?\d[\d.,/]*", words):
        left, right = words[: number.start()], words[number.end() :]
        is_worded = re.fullmatch("[a-z' ]{3,}", left) or re.match(" ?[a-z]{2}", right)
        if is_worded and _is_withheld(left, right.removeprefix(unit_opening(right)), boxed=False):
            return Answer()
    sign = "-" if re.search(r"(?<![^\s$=])-$", before) else ""
    return _asserted(before, sign + inside, after, boxed=True)


def _first_asserted(text: str, spans: list[Span]) -> Answer:
    found = (_asserted(text[:start], text[start:end], text[end:]) for start, end in spans)
    return next((answer for answer in found if answer.value), Answer())


def _asserted(before: str, written: str, after: str, boxed: bool = False) -> Answer:
    """The value with its unit, and with any that is offered beside it, unless it is withheld."""
    # Punctuation at either end belongs to the sentence.
    core = written if boxed else written.lstrip(" *_,:>=").rstrip(" *_,(")
    start = written.index(core)
    before, after = before[-claims.REACH :] + written[:start], written[start + len(core) :] + after
    if not boxed and (working := _WORKING.match(core)):
        # The words that lead to "50 - 8 = 42" speak of its terms, unless they deny it outright.
        before, core = "not " * claims.plain(before).endswith("not "), core[working.end() :]
    value, unit = _with_unit(core)
    rest = _CLOSING.sub("", after[: claims.REACH * 10])
    rest = re.sub(r"^in(?=\.?$|\.?\n|\. |[<*])", "inches", re.sub(r"^\((\w+)\)", r"\1", rest))
    if more := unit_opening(rest):
        after, unit = rest[len(more) :], f"{unit} {more}".strip()
    said = f" {more}{after}" if more in ("more", "less") else after
    if _is_withheld(before, said, boxed) or claims.retracted(value, after):
        return Answer()
    name = _named(core) or _named(re.split(r"[ $(](?=\w ?=)", before)[-1])
    values = [_offered_before(before, name), Answer(value, unit), _offered_after(after)]
    # "2 hours, or 120 minutes" is one answer.
    kept = [v for v in values if len({measure_of(unit), measure_of(v.unit)} - {""}) < 2]
    return Answer(", ".join(v.value for v in kept if v.value), unit)


def _offered_before(before: str, name: str) -> Answer:
    """The 8 of "8 or 7". In "2x = 14, or x = 7", "or" only restates an equation."""
    joint = _OR_PREVIOUS.search(before[-60:])
    text = before[: -len(joint[0])] if joint else ""
    for box in list(_BOX.finditer(text))[-1:]:
        inside = braced(text[box.end() :]) or ""
        if len(text[box.end() + len(inside) :].split()) < 4:
            return _with_unit(inside)
    for start, end in _last_values(text, (0, len(text)))[:1] if joint else ():
        value, words = text[start:end], text[end:].strip(" $*\\)")
        is_restated = "=" in value and (_named(value) != name if name else "^" in value)
        if re.search(r"\d|\\pi", value) and len(words.split()) < 3 and not is_restated:
            return _with_unit(f"{value.rpartition('=')[2]} {unit_opening(words)}")
    return Answer()


def _offered_after(after: str) -> Answer:
    if (joint := _OR_NEXT.match(after[: claims.REACH])) is None:
        return Answer()
    text = after[joint.end() : claims.REACH]
    sentence = _between(_SENTENCE_END, text, (0, len(text)))[0]
    (start, end), *later = _runs(text, sentence)
    if box := _BOX.search(text, start, end):
        return _with_unit(braced(text[box.end() :]) or "")
    value = text[start:end]
    # "Alternatively, $a = 2b$ gives the same" opens another method.
    is_method = re.search(r"[.\n]", joint[0]) and (len(later) > 1 or "=" in value)
    if is_method or not _trimmed(value):
        return Answer()
    return _with_unit(f"{value} {unit_opening(text[end:])}")


def _named(equation: str) -> str:
    """The x of "x = 7"."""
    found = re.match(r"[ $*(\\]*([a-zA-Z]) ?=", equation)
    return found[1] if found else ""


def _is_withheld(before: str, after: str, boxed: bool) -> bool:
    """Whether the value between the two is denied, doubted, or only a bound."""
    left = re.sub(r"\b[a-z] ?= ?$", "", claims.plain(before[-claims.REACH :]))
    if (limit := _LIMIT.search(left)) or claims.doubted(left):
        is_of_answer = limit and re.search(r"answer\W*(?:is )?$", left[: limit.start()])
        if is_of_answer or not boxed:
            return True
        left = left[: limit.start()] if limit else left
    return bool(
        claims.denied(left, after, marked=boxed)
        or _BOUND.search(left)
        or (_INEQUALITY.search(left) and not (boxed and re.search(r"(?:=|\\[lg]eq?)\W*$", left)))
        or _OPEN_ENDED.match(claims.plain(after[: claims.REACH]))
    )


def _with_unit(text: str) -> Answer:
    # A "$" that no other closes is money.
    is_formula = re.search(r"(?<!\\)\$(?!-?[\d.])", text)
    sign = re.search(r"\\\$|[€£¥₹¢]" if is_formula else r"[$€£¥₹¢]", text)
    value, unit = split_unit(_trimmed(text))
    if sign and not measure_of(unit):
        unit = f"{CURRENCIES[sign[0][-1]]} {unit}".strip()
    return Answer(value, unit)


def _stated(text: str, within: Span, strict: bool) -> list[Span]:
    """Where the answer after a label may be. Unless `strict`, a sentence that holds one will do."""
    start, end = sentence = _between(_SENTENCE_END, text, within)[0]
    words = text[start:end]
    opening, *later = runs = _runs(text, sentence)
    joints = [text[a[1] : b[0]] for a, b in zip(runs, later, strict=False)]
    is_list = joints and set(joints) <= {"and", "or"} and "(or" not in words
    if is_list and all(_holds(text, run) for run in runs):
        return [sentence]  # "x = 1 or x = 2" is all of the answer
    if (formula := _FORMULA.match(text, start, within[1])) and _holds(text, _inner(formula)):
        return [_inner(formula)]
    if _holds(text, opening):
        is_working = "=" in text[opening[1] : end] and "=" not in text[start : opening[1]]
        return _last_values(text, sentence) if is_working else [opening]  # "9 eggs * 2 = 18"
    values = _last_values(text, sentence)
    if not strict:
        return values or [sentence] * _holds(text, sentence)
    if re.match(r"(?:about|approximately|exactly|equal to|therefore|thus) ", words):
        return [run for run in runs if _holds(text, run)][:1]
    if re.fullmatch(r"[A-Z]+\W*", words) or (words.isalpha() and not re.search(r"\d", text)):
        return [sentence]
    # "The answer is divisible by 3" states nothing, and keeps the 3 from being the last value.
    return values if values and _is_withheld(text[: values[-1][0]], "", boxed=False) else []


def _last_values(text: str, within: Span) -> list[Span]:
    """The values of the last sentence that has any, from its end."""
    formulas = [m for m in _FORMULA.finditer(text, *within) if _holds(text, _inner(m))]
    start = formulas[-1].end() if formulas else within[0]
    for sentence in reversed(_between(_SENTENCE_END, text, (start, within[1]))):
        runs = [r for r in _runs(text, sentence) if re.search(r"\d|\\pi|\\infty", text[slice(*r)])]
        if runs:  # only a denial, as in "8, not 7", leaves the value before it standing
            lead = text[: runs[-1][0]][-20:]
            is_denial = re.search(r"\b(?:not|rather than|instead of)\W*$", lead)
            return runs[:-3:-1] if is_denial else runs[-1:]
    if formulas:
        return [_inner(formulas[-1])]
    words = text[slice(*within)]
    is_one_thing = "\n" not in words and (" " not in words or len(_runs(text, within)) == 1)
    return [within] if is_one_thing and re.search(r"[^\W_]", words) else []


def _inner(formula: re.Match[str]) -> Span:
    return formula.span(formula.lastindex or 0)


def _holds(text: str, span: Span) -> bool:
    return bool(_trimmed(text[slice(*span)]))


def _runs(text: str, sentence: Span) -> list[Span]:
    """The stretches between words. Words inside `\\text{}` belong to their formula."""
    start, end = sentence
    masked = _TEXT_GROUP.sub(lambda group: "#" * len(group[0]), text[start:end])
    return [(start + a, start + b) for a, b in _between(_WORD, masked, (0, end - start))]


def _between(separator: re.Pattern[str], text: str, within: Span) -> list[Span]:
    inner = (edge for match in separator.finditer(text, *within) for edge in match.span())
    edges = [within[0], *inner, within[1]]
    return list(zip(edges[::2], edges[1::2], strict=True))


def _trimmed(text: str) -> str:
    """Without emphasis, delimiters, currency signs, and punctuation left over from a sentence."""
    text = re.sub(r"\\?[$€£¥₹¢]|(?<!\\)\\[()\[\]]|\*\*|__", "", text)
    text = text.lstrip(" \t\n*_,:=\"')").rstrip(" \t\n*_,:;.\"'(</-")
    opened, closed = text.count("(") + text.count("["), text.count(")") + text.count("]")
    if opened > closed:
        text = text.removeprefix("(")
    elif closed > opened:
        text = text.removesuffix(")")
    return re.sub(r"^- +(?=.*=)", "", text).strip()  # a bullet before a sum is no minus sign
