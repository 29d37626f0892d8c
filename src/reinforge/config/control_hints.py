"""What to say of a control recipe or setting that does not exist, where it is no misspelling."""

import difflib
import re
from collections.abc import Iterable

CUSTOM_NETWORKS = (
    "Custom networks are not supported. Shape the built-in one with network.hidden and "
    "network.activation, or compute your own features in a gymnasium.ObservationWrapper."
)
# By the words in a name.
_UNSUPPORTED = {
    r"^network\.(name|class|module)|extractor|policy_kwargs": CUSTOM_NETWORKS,
    r"lstm|gru|rnn|recurren|frame_?stack|n_stack": (
        "Policies with memory are not supported. Let the environment's factory wrap it in "
        "gymnasium.wrappers.FrameStackObservation."
    ),
    r"(?<![a-z])her(?![a-z])|hindsight|goal": (
        "Hindsight replay (HER) is not supported. Put the goal in the observation, and reward "
        "coming nearer to it."
    ),
    r"mask": (
        "Action masks are not supported. Let the environment take every action, with a penalty "
        "for an invalid one."
    ),
    r"mappo|(?<![a-z])ippo|maddpg|qmix|multi_?agent|marl": (
        "Several agents are not supported. Train one, with the others inside the environment."
    ),
}


def unsupported(name: str) -> str | None:
    """If the name asks for a method that control lacks: that, and what to do instead."""
    return next(
        (hint for words, hint in _UNSUPPORTED.items() if re.search(words, name, re.I)), None
    )


def setting_hint(key: str, known: Iterable[str]) -> str | None:
    """The same for a setting; or its table's settings, if only the table's name is alike."""
    table, _, last = key.rpartition(".")
    beside = [name.removeprefix(f"{table}.") for name in known if name.startswith(f"{table}.")]
    if beside and not difflib.get_close_matches(last, beside):
        return unsupported(key) or f"The settings of {table} are: {', '.join(beside)}."
    return unsupported(key)
