"""Verifiers of a reply's shape: `regex`, `format` and `json_schema`."""

import functools
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from reinforge.core.cells import structured
from reinforge.core.errors import UserError
from reinforge.core.scores import Score, Status
from reinforge.rewards.verifiers import NO_ANSWER, Verifier
from reinforge.rewards.verifiers.cells import BadRow, as_text, cell, reads_row
from reinforge.rewards.verifiers.replies import braced, last_block

__all__ = ["format", "json_schema", "regex"]

_REASONING_TAG = "think"


@reads_row
def regex(completion: str, *, pattern: str | None = None, full: bool = False, **row: Any) -> Score:
    """1 if the pattern is found. A group named `answer` must, in the last match, be the answer."""
    compiled, answer = _compiled(pattern), cell(row, "answer")
    compares = "answer" in compiled.groupindex
    if compares and not as_text(answer).strip():
        raise BadRow("the pattern has a group named `answer`, but the row has no answer")
    if not (reply := completion.strip()):
        return NO_ANSWER
    last = compiled.fullmatch(reply) if full else [None, *compiled.finditer(reply)][-1]
    if not compares:
        return Score(float(last is not None))
    if last is None:
        return NO_ANSWER
    return Score(float((last["answer"] or "").strip() == as_text(answer).strip()))


def format(
    completion: str,
    reasoning: str = "",
    *,
    tags: tuple[str, ...] = (_REASONING_TAG, "answer"),
    text_outside: bool = False,
    boxed: bool = False,
) -> Score:
    """1 if the reply is these tags in this order, each once and none empty."""
    if not completion.strip():
        return NO_ANSWER
    # The reasoning block has been cut from the completion, and its opening tag may be the prompt's.
    has_block = _REASONING_TAG in tags and reasoning.strip()
    rest = f"<{_REASONING_TAG}>.</{_REASONING_TAG}>{completion}" if has_block else completion
    if wrong := [t for t in tags if rest.count(f"<{t}>") != 1 or rest.count(f"</{t}>") != 1]:
        return Score(0.0, detail=f"it needs <{wrong[0]}> and </{wrong[0]}> once each")
    outside = ""
    for tag in tags:
        before, _, rest = rest.partition(f"<{tag}>")
        inside, closed, rest = rest.partition(f"</{tag}>")
        if not closed or not inside.strip():
            return Score(0.0, detail=f"<{tag}> is empty or out of order")
        outside += before
    is_free = text_outside or set(tags) <= {_REASONING_TAG}
    if not is_free and (outside + rest).strip():
        return Score(0.0, detail="there is text outside the tags")
    _, box, after = completion.rpartition("\\boxed{")
    if boxed and not (box and (braced("{" + after) or "").strip()):
        return Score(0.0, detail="it has no \\boxed{...}")
    return Score(1.0)


@reads_row
def json_schema(
    completion: str, *, schema: str | dict[str, Any] | None = None, **row: Any
) -> Score:
    """1 if the reply, or its last JSON block, is valid under the schema."""
    from jsonschema.exceptions import best_match
    from referencing.exceptions import Unresolvable

    validator = _validator(_schema_text(cell(row, "json_schema") if schema is None else schema))
    text = last_block(completion, ("json",))
    try:
        value = json.loads(text, parse_constant=_no_constant)
    except (ValueError, RecursionError) as error:
        is_attempt = text.startswith(("{", "["))
        return Score(0.0, Status.GRADED if is_attempt else Status.NO_ANSWER, f"not JSON: {error}")
    try:
        problem = best_match(validator.iter_errors(value))
    except Unresolvable as error:
        raise BadRow(f"the schema refers to {error.ref!r}. Put that in its `$defs`") from None
    except (RecursionError, OverflowError):
        return Score(0.0, detail="not valid: it is too deep or too large")
    if problem is None:
        return Score(1.0)
    return Score(0.0, detail=f"not valid: {problem.json_path:.60}: {problem.message:.140}")


def _compiled(pattern: Any) -> re.Pattern[str]:
    if not pattern:
        raise BadRow("there is no pattern. Add a `pattern` column, or --set reward.regex.pattern=")
    try:
        return re.compile(str(pattern), re.DOTALL)
    except re.error as error:
        raise BadRow(f"the pattern {pattern!r:.60} is no regular expression: {error}") from None


def _no_constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON number")


def _schema_text(schema: Any) -> str:
    if isinstance(table := structured(schema), Mapping):
        return json.dumps(table)
    if isinstance(schema, str) and schema.endswith(".json"):
        try:
            return Path(schema).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            raise BadRow(f"the schema cannot be read: {error}") from None
    raise BadRow(
        f"the schema is {schema!r:.60}. Give a JSON object in a `schema` column, or "
        "--set reward.json_schema.schema=FILE.json"
    )


@functools.lru_cache(maxsize=256)
def _validator(text: str) -> Any:
    import jsonschema
    import referencing

    try:
        schema = json.loads(text)
        kind = jsonschema.validators.validator_for(schema)
        kind.check_schema(schema)
    except (ValueError, TypeError, jsonschema.SchemaError) as error:
        raise BadRow(f"the schema is not valid: {str(error).splitlines()[0]:.200}") from None
    # An empty registry, because the default one fetches a `$ref` from the network.
    return kind(schema, registry=referencing.Registry(), format_checker=kind.FORMAT_CHECKER)


def _format_ready(*, tags: tuple[str, ...] = ("answer",), boxed: bool = False, **_: Any) -> None:
    if not tags and not boxed:
        raise UserError("reward.format checks nothing. Give it `tags`, or set `boxed`.")
    if wrong := [tag for tag in tags if not re.fullmatch(r"[^<>/\s]+", tag)]:
        raise UserError(f"reward.format.tags has {wrong[0]!r}. Give a tag's name, as in 'answer'.")


Verifier(regex).declare()  # in a worker: a pattern can backtrack without end
Verifier(format, format, ready=_format_ready).declare()
Verifier(json_schema, preload="jsonschema", reads=("json_schema",)).declare()
