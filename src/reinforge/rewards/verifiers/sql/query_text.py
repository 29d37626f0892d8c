"""What must be known of a query's text: where it ends, whether it reads, whether it sorts."""

import re

from reinforge.rewards.verifiers.replies import fenced, untagged

_LANGUAGES = ("sql", "sqlite", "sqlite3", "postgresql", "postgres", "mysql", "tsql")
_QUOTED_OR_COMMENT = re.compile(
    r"'[^']*'?|\"[^\"]*\"?|`[^`]*`?|\[[^\]]*\]?|(?P<comment>--[^\n]*|/\*.*?(?:\*/|\Z))", re.DOTALL
)
_READS = re.compile(
    r"[\s(]*(?:select\b|values\s*\(|with\s+(?:recursive\s+)?\S+?\s*(?:\(|\bas\b))", re.IGNORECASE
)
_WRITES = re.compile(
    r"\s*(?:insert|update|delete|replace|create|drop|alter|truncate|attach|pragma|vacuum)\b",
    re.IGNORECASE,
)


def query_in(reply: str) -> str:
    """The last fenced query, or else the bare reply. "" if that is no SQL."""
    blocks = fenced(reply, _LANGUAGES)
    if blocks:
        return next(filter(_is_sql, reversed(blocks)), blocks[-1]).strip()
    bare = untagged(reply).strip()
    bare = bare[1:-1] if bare.count("`") == 2 and bare[0] == bare[-1] == "`" else bare
    return bare if _is_sql(bare) else ""


def reads(query: str) -> bool:
    return _READS.match(_masked(query)) is not None


def statement(query: str) -> str | None:
    """The query without its closing semicolon and comments. None if another statement follows."""
    first, _, rest = _masked(query).partition(";")
    return None if rest.replace(";", "").strip() else query[: len(first.rstrip())]


def end_of_order(query: str) -> int | None:
    """Where the outermost ORDER BY clause ends. One in a subquery or a window orders no rows."""
    depth, is_ordered = 0, False
    for token in re.finditer(r"[()]|\b(?:order\s+by|limit|offset|fetch)\b", _masked(query).lower()):
        depth += {"(": 1, ")": -1}.get(token[0], 0)
        if depth == 0 and token[0].startswith("order"):
            is_ordered = True
        elif depth == 0 and is_ordered and token[0].isalpha():
            return token.start()
    return len(query) if is_ordered else None


def _is_sql(text: str) -> bool:
    return reads(text) or _WRITES.match(_masked(text)) is not None


def _masked(query: str) -> str:
    """Of the same length, in ASCII, with nothing left of strings, quoted names and comments."""
    text = _QUOTED_OR_COMMENT.sub(lambda m: (" " if m["comment"] else "_") * len(m[0]), query)
    return text.encode("ascii", "replace").decode()
