"""Ids above every vocabulary, which stand for what is not a token.

Prefixes are found by their ids, in the sampler's cache and in the learner's trees. A virtual id is
made from the content that it stands for, so equal ids always mean equal computation.
"""

import hashlib
from collections.abc import Sequence

FIRST = 1 << 32  # no token's id is as high
DECODER = FIRST  # ends an encoder's input, and is the decoder's start token
FIRST_IMAGE = 1 << 62
KEY_BITS, ROW_BITS = 48, 14


def for_encoder(ids: Sequence[int]) -> tuple[int, ...]:
    """An encoder reads both ways, so its inputs share all or nothing: a digest goes first."""
    digest = hashlib.blake2b(repr(tuple(ids)).encode(), digest_size=7).digest()
    return (FIRST + 1 + int.from_bytes(digest), *ids, DECODER)


def image_id(key: int, row: int) -> int:
    """Stands for one row of an image's features."""
    return FIRST_IMAGE | key << ROW_BITS | row


def image_row(token: int) -> tuple[int, int]:
    """The image's key, and the row."""
    return divmod(token - FIRST_IMAGE, 1 << ROW_BITS)
