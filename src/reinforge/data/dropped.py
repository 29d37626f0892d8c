"""Messages about the rows that cannot be learned from."""

from collections import Counter

from reinforge.core.errors import UserError
from reinforge.data.conversation import NO_WEIGHT


def counted(dropped: Counter[str]) -> str:
    return ", ".join(f"{count} {fault}" for fault, count in dropped.items())


def nothing_left(name: str, dropped: Counter[str]) -> UserError:
    remedies = {
        "empty": "Fill in the prompts and replies.",
        NO_WEIGHT: "Give `weight` 1 to the messages of the assistant that are to be learned.",
        "identical": "The two replies of a pair must differ.",
        "tied": "A pair needs replies whose scores or labels differ: check the reward, or raise "
        "rollout.group_size.",
        "too long": "Raise offline.max_length, or shorten them.",
        "ungraded": "Check the reward.",
        "filtered": "Check the reward and the settings in offline.prepare.",
    }
    remedy = remedies[dropped.most_common(1)[0][0]]
    return UserError(f"No example in {name} is left to learn from: {counted(dropped)}. {remedy}")
