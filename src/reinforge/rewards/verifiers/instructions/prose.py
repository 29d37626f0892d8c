"""Counting sentences and words, and naming a language, with no model to download."""

import functools
import re
from pathlib import Path
from typing import Any

_ABBREVIATIONS = re.compile(
    r"mrs?|ms|dr|prof|sr|jr|st|vs|inc|ltd|co|corp|gen|col|lt|sen|rep|ave|ft"
    r"|jan|feb|aug|sept?|oct|nov|dec|(?:[a-z]\.)+[a-z]",
    re.IGNORECASE,
)
_ENDED = re.compile(r"(?<![.?!])([.?!]+)[\"'\u201d\u2019)\]}*]*$")
_CLITIC = re.compile(r"(?i)(?<=\w)(?=n't\b|'(?:s|m|d|ll|re|ve)\b)")
_BETWEEN_WORDS = re.compile(
    r"[\s?!;@#$%&*()\[\]{}<>\"\u201c\u201d\u2018\u2019]|[:,](?!\d)|--|\.\.+"
)


def sentences(text: str) -> int:
    """One ends at `.`, `?` or `!` before a space, but not at an abbreviation or an ellipsis."""
    words = text.split()
    return sum(map(_ends_sentence, words, words[1:])) + bool(words)


def _ends_sentence(word: str, following: str) -> bool:
    if (end := _ENDED.search(word[-40:])) is None:
        return False
    if end[1][-1] != ".":
        return True
    stem = word[-40:][: end.start()].lstrip("\"'([*")
    is_initial = len(stem) == 1 and stem.isalpha()
    if len(end[1]) > 1 or is_initial or _ABBREVIATIONS.fullmatch(stem):
        return False
    return not (stem.isdigit() and following[0].islower())


def capital_words(text: str) -> int:
    """A hyphenated word is one, and a contraction is two, as in the Penn Treebank."""
    return sum(word.isupper() for word in _BETWEEN_WORDS.split(_CLITIC.sub(" ", text)))


def language_of(text: str) -> str:
    """An ISO 639-1 code, by langdetect, or "" for a text with no letters that it knows."""
    from langdetect import LangDetectException

    detector = _detectors().create()
    detector.append(text)
    try:
        return detector.detect()
    except LangDetectException:
        return ""


@functools.cache
def _detectors() -> Any:
    from langdetect.detector_factory import PROFILES_DIRECTORY, DetectorFactory

    # It samples from the text, so a fixed seed and order of languages make a verdict repeatable.
    factory = DetectorFactory()
    profiles = sorted(Path(PROFILES_DIRECTORY).iterdir())
    factory.load_json_profile([path.read_text(encoding="utf-8") for path in profiles])
    factory.set_seed(0)
    return factory
