"""From places in an episode's text to its trained tokens."""

import bisect
import itertools
from collections.abc import Iterable, Iterator

from reinforge.core.records import Episode
from reinforge.core.scores import Place, Score, Text


class Misplaced(Exception):
    """A place is not in its episode."""


def text_of(episode: Episode, which: Text) -> str:
    """`full_reply` is all that the policy wrote, with its reasoning block and the tags."""
    if which == "full_reply":
        return "".join(episode.pieces) or episode.completion
    if which == "reasoning":
        return episode.reasoning
    return episode.completion if episode.answered else ""


def steps_of(text: str, separator: str) -> list[tuple[int, int]]:
    """The start and end of each stretch between separators that is not blank."""
    steps, start = [], 0
    for step in text.split(separator):
        if step.strip():
            steps.append((start, start + len(step)))
        start += len(step) + len(separator)
    return steps


def on_tokens(episode: Episode, scores: Iterable[Score]) -> Iterator[tuple[int, float]]:
    """The index of each token that a placed score lands on, with the value that it gets."""
    text, ends = "".join(episode.pieces), list(itertools.accumulate(map(len, episode.pieces)))
    for score in scores:
        assert score.place is not None and score.value is not None
        indices = _tokens_at(score.place, episode, text, ends)
        for index in indices if score.place.each else indices[-1:]:
            yield index, score.value


def _tokens_at(place: Place, episode: Episode, written: str, ends: list[int]) -> range:
    """`written` is the text of all the trained tokens, and `ends` is where each ends in it."""
    if not (isinstance(place.start, int) and isinstance(place.end, int)):
        raise Misplaced(f"a place needs whole numbers, not {place.start!r:.30}")
    if place.unit == "token":
        index = _index(place, episode.length)
        return range(index, index + 1)
    if place.unit == "turn":
        starts = [0, *itertools.accumulate(len(turn.ids) for turn in episode.turns)]
        index = _index(place, len(starts) - 1)
        return range(starts[index], starts[index + 1])
    if place.unit not in ("completion", "reasoning", "full_reply"):
        raise Misplaced(f"a span is of completion, reasoning or full_reply, not {place.unit!r}")
    text = text_of(episode, place.unit)
    if not 0 <= place.start < place.end <= len(text):
        raise Misplaced(
            f"it placed a score at {place.unit}[{place.start}:{place.end}], which is empty or "
            f"beyond its {len(text)} characters"
        )
    # The reasoning comes first and the completion last, and either may quote the other.
    offset = written.find(text) if place.unit == "reasoning" else written.rfind(text)
    if offset < 0 or len(ends) != episode.length:
        raise Misplaced(f"the episode's tokens do not spell its {place.unit}")
    first = bisect.bisect_right(ends, offset + place.start)
    return range(first, bisect.bisect_left(ends, offset + place.end) + 1)


def _index(place: Place, count: int) -> int:
    if not -count <= place.start < count:
        raise Misplaced(f"it placed a score at {place.unit} {place.start}, and there are {count}")
    return place.start % count
