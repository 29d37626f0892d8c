"""`choice`: the option that a reply picks, against the right one."""

import re
from collections.abc import Mapping
from typing import Any

from reinforge.core.options import LETTERS, MARKUP, Options, letters_with_text
from reinforge.core.records import Task
from reinforge.core.scores import Score
from reinforge.rewards.verifiers import NO_ANSWER, Verifier, claims
from reinforge.rewards.verifiers.cells import BadRow, cell, reads_row
from reinforge.rewards.verifiers.replies import marked, untagged

__all__ = ["choice"]

_ANSWERS = ("answer", "answerkey", "answer_idx", "answer_index")
_TAIL = 2000
# Before most words, "A" and "I" are words themselves.
_BARE = r"(?![AI] +(?!(?:because|since|is|isn't|or|and|as|cannot|[A-Z])\b)\w)[A-Z](?![\w'-]|\.\w)"
_LETTER = re.compile(rf"(?<!\w)(?:(?i:option|choice|letter) +)?(?:[(\[][A-Za-z][)\]]|{_BARE})")
# In mid-sentence a bare letter may be anything, such as vitamin C, unless these words lead to it.
_PICKS = re.compile(
    r"\b(?:(?:it|that|answer|option|choice|one)(?: is|'s| (?:must|should|has to) be)|pick|choose"
    r"|clearly|definitely|probably|therefore|thus"
    r"|select|go with|leaves|(?:so|but|wait|actually|rather),?) $"
)
_JOINT = re.compile(rf"\)?(?:(?:[.:]? [^.\n]{{1,80}}?)??{claims.OR} | ?[,;/&+|]? ?|,? and )")
_ALSO = re.compile(r" (?:is (?:also|possible)|(?:could|might|may) (?:also )?(?:be|work))\b")
_CORRECTION = re.compile(r"\b(?:wait|actually|rather|sorry|i mean)\b[^.\n]{0,30}$")


@reads_row
def choice(completion: str, **row: Any) -> Score:
    """1 if the reply picks the right option, and only that one."""
    options = Options.of(row)
    wanted = _reference(row, options)
    if not (picked := _picked(completion, options.texts)):
        return NO_ANSWER
    return Score(float(picked == {wanted}))


def _reference(row: Mapping[str, Any], options: Options) -> str:
    answer = cell(row, *_ANSWERS)
    readings = options.meant_by(answer)
    if len(readings) == 1:
        return readings.pop()
    shown = f"the answer {answer!r:.60}"
    if readings:
        raise BadRow(f"{shown} could mean {sorted(readings)}. Write its letter")
    raise BadRow(f"{shown} is not an option's letter, its text, or its index from 0")


def _picked(reply: str, options: Mapping[str, str]) -> set[str]:
    stated = marked(reply)
    text = MARKUP.sub("", (untagged(reply) if stated is None else stated)[-_TAIL:]).strip()
    letters = set(options or LETTERS)
    if (alone := re.fullmatch(r"([A-Za-z])[.)]?", text)) and alone[1].upper() in letters:
        return {alone[1].upper()}
    if by_text := letters_with_text(text, options):
        return set(by_text)
    mentions = [m for m in _LETTER.finditer(text) if _letter(m) in letters]
    picks: list[re.Match[str]] = []
    hedged = False
    for mention in mentions:
        before, after = text[: mention.start()], _after(mention, options)
        if claims.denied(before, after) or claims.retracted(_letter(mention), after):
            continue
        left = claims.plain(before[-claims.REACH :])
        gap = _after(picks[-1], options)[: mention.start() - len(text)] if picks else ""
        if picks and (_JOINT.fullmatch(claims.plain(gap)) or _ALSO.match(after)):
            picks.append(mention)
            hedged = True
        elif picks and _CORRECTION.search(left) and _PICKS.search(left):
            picks, hedged = [mention], False
        elif picks and picks[0].start() == 0 and stated is not None:
            continue  # what follows a marked letter explains it
        elif _is_pick(mention, left, after) and not claims.doubted(left):
            picks.append(mention)
    picked = set(map(_letter, picks))
    if len(picks) == 1:  # in "B. Rome", the text may be another option's
        line = text[picks[0].end() :].partition("\n")[0]
        line = re.sub(r"(?i)^[\s.):,(-]*(?:or )?|\)\.?$", "", line)
        picked.update(letters_with_text(line, options))
    elif len(picked) > 1 and not hedged:
        return set()  # a reply that goes through them all picks none
    return picked


def _letter(mention: re.Match[str]) -> str:
    return mention[0].rstrip(")]")[-1].upper()


def _after(mention: re.Match[str], options: Mapping[str, str]) -> str:
    """What follows the letter and, if that comes next, its option's text."""
    rest = mention.string[mention.end() :]
    option = MARKUP.sub("", options.get(_letter(mention), "")).rstrip(".")
    return re.sub(rf"(?i)^[.):]? \(?{re.escape(option)}\)?(?!\w)", "", rest) if option else rest


def _is_pick(mention: re.Match[str], left: str, after: str) -> bool:
    if not left or _PICKS.search(left):
        return True
    if len(mention[0]) > 1:
        return mention[0].rstrip(")]")[-1].isupper()
    is_listed = left.endswith("\n") and re.match(r"[.)](?:\s|$)", mention.string[mention.end() :])
    return bool(is_listed or re.match(r" is (?:the )?(?:correct|right|answer)\b", after))


def _ideal_reply(task: Task) -> str:
    row = {**task.columns, "answer": task.answer}
    return f"Answer: {_reference(row, Options.of(row))}"


def _stated(reply: str) -> str | None:
    picked = _picked(reply, {})
    return picked.pop() if len(picked) == 1 else None


def _columns(row: Mapping[str, Any], **_: Any) -> dict[str, Any]:
    lines = Options.of(row).lines
    return {"lettered_choices": lines} if lines else {}


Verifier(
    choice,
    choice,
    _ideal_reply,
    columns=_columns,
    reads=("choices", *_ANSWERS),
    stated_answer=_stated,
).declare()
