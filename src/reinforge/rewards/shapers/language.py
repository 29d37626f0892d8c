"""Whether a reply keeps to its prompt's language, as far as Unicode scripts can tell."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np

from reinforge.core.records import Episode, Prompt
from reinforge.rewards.shapers import Share, Weight

__all__ = ["language_consistency"]

_NOT_PROSE = re.compile(
    r"```.*?(?:```|\Z)|`[^`\n]*`|\$\$.{0,2000}?\$\$|\$[^$\n]{0,200}\$"
    r"|\\\[.{0,2000}?\\\]|\\\(.{0,200}?\\\)|\\[a-zA-Z]+|https?://\S+|</?\w+>",
    re.DOTALL,
)
_VARIABLE = re.compile(r"(?<![A-Za-z])[A-Za-z](?![A-Za-z])")
_KANA = ("HIRAGANA", "KATAKANA", "KATAKANA-HIRAGANA")
_LETTERS_PER_SIGN = {"CJK": 3, "KANA": 2, "HANGUL": 2}  # a sign says as much as several letters


def language_consistency(
    reward: np.ndarray,
    episodes: Sequence[Episode],
    *,
    bonus: Weight = 0.1,
    purity: Share = 0.9,
) -> np.ndarray:
    """reward + bonus if the reasoning and the completion are in the prompt's script.

    Each needs `purity` of its letters in that script, code and formulas aside. Languages that share
    a script, as English and French do, are not told apart. arXiv:2506.10910
    """
    return reward + bonus * np.array([_is_consistent(episode, purity) for episode in episodes])


def _is_consistent(episode: Episode, purity: float) -> bool:
    asked = _scripts(_last_request(episode.task.prompt))
    written = list(filter(None, map(_scripts, (episode.reasoning, episode.completion))))
    if not asked or not written:  # without words there is no language to keep to, or to leave
        return bool(episode.completion.strip())
    script = asked.most_common(1)[0][0]
    return all(counts[script] >= purity * counts.total() for counts in written)


def _last_request(prompt: Prompt) -> str:
    if isinstance(prompt, str):
        return prompt
    return next((str(m.get("content")) for m in reversed(prompt) if m["role"] == "user"), "")


def _scripts(text: str) -> Counter[str]:
    counts: Counter[str] = Counter()
    prose = unicodedata.normalize("NFKC", _NOT_PROSE.sub(" ", text))
    for letter, count in Counter(_VARIABLE.sub("", prose)).items():
        if letter.isalpha():
            script = unicodedata.name(letter, "?").split()[0]
            script = "KANA" if script in _KANA else script
            counts[script] += count * _LETTERS_PER_SIGN.get(script, 1)
    if counts["KANA"]:  # Japanese is written in both
        counts["KANA"] += counts.pop("CJK", 0)
    return +counts
