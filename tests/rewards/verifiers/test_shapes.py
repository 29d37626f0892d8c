import json
import socket

import pytest

from reinforge.core.errors import UserError
from reinforge.core.scores import Status
from reinforge.rewards.verifiers import NO_ANSWER
from reinforge.rewards.verifiers.formats import format, json_schema, regex

PERSON = {"type": "object", "properties": {"age": {"type": "integer"}}, "required": ["age"]}


def test_regex_searches_unless_the_whole_reply_must_match():
    assert [regex("a 12", pattern=r"\d+", full=full).value for full in (False, True)] == [1, 0]


def test_regex_compares_its_last_answer_group():
    pattern = r"is (?P<answer>\d+)"
    assert [regex("is 3, no, is 4", pattern=pattern, answer=a).value for a in (3, 4)] == [0, 1]
    assert regex("four", pattern=pattern, answer=4) == NO_ANSWER


def test_a_pattern_may_be_a_column_and_a_bad_one_is_refused(graded):
    assert graded("regex", [({"pattern": "^a"}, "ab")])[0].value == 1
    with pytest.raises(UserError, match="no regular expression"):
        graded("regex", [({}, "a")], pattern="(")


@pytest.mark.parametrize(
    ("reasoning", "completion", "settings", "value"),
    [
        ("hm", "\n<answer>4</answer>\n", {}, 1),
        ("", "<think>hm</think> <answer>4</answer>", {}, 1),
        ("", "<answer>4</answer>", {}, 0),
        ("", "<answer>4</answer><think>hm</think>", {}, 0),
        ("hm", "<answer> </answer>", {}, 0),
        ("hm", "<answer>3</answer><answer>4</answer>", {}, 0),
        ("hm", "So <answer>4</answer>", {}, 0),
        ("hm", "So <answer>4</answer>", {"text_outside": True}, 1),
        ("hm", r"So \boxed{4}", {"tags": ("think",), "boxed": True}, 1),
        ("", r"So \boxed{4", {"tags": (), "boxed": True}, 0),
    ],
)
def test_format_wants_each_tag_once_and_in_order(reasoning, completion, settings, value):
    assert format(completion, reasoning, **settings).value == value


@pytest.mark.parametrize(
    ("reply", "value", "status"),
    [
        ('{"age": 3}', 1, Status.GRADED),
        ('Here:\n```json\n{"age": 3}\n```', 1, Status.GRADED),
        ('{"age": "3"}', 0, Status.GRADED),
        ('{"age": 3, "x": NaN}', 0, Status.GRADED),
        ("[" * 5000, 0, Status.GRADED),
        ("Three.", 0, Status.NO_ANSWER),
    ],
    ids=range(6),
)
def test_json_is_checked_against_the_schema(reply, value, status):
    score = json_schema(reply, schema=PERSON)
    assert (score.value, score.status) == (value, status)


def test_a_schema_may_be_a_file_or_a_column_and_a_bad_one_is_refused(graded, tmp_path):
    (file := tmp_path / "person.json").write_text(json.dumps(PERSON))
    assert json_schema("{}", schema=str(file)).detail.endswith("'age' is a required property")
    assert graded("json_schema", [({"schema": json.dumps(PERSON)}, '{"age": 3}')])[0].value == 1
    assert json_schema("", schema={"type": "word"}).status is Status.ERROR


def test_a_schema_fetches_nothing():
    with socket.create_server(("127.0.0.1", 0)) as server:
        schema = {"$ref": f"http://127.0.0.1:{server.getsockname()[1]}/a.json"}
        assert json_schema("1", schema=schema).status is Status.ERROR
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
