import contextlib
import sqlite3

import pytest

from reinforge.core.errors import UserError
from reinforge.core.scores import Score, Status
from reinforge.rewards.verifiers.sql.verifier import sql

TABLE = "CREATE TABLE t (n INTEGER, name TEXT)"


@pytest.fixture
def database(tmp_path):
    path = tmp_path / "a shop?.sqlite"
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.executescript(f"{TABLE}; INSERT INTO t VALUES (1, 'a'), (1, 'b'), (2, 'c');")
    return str(path)


@pytest.mark.parametrize(
    ("reference", "reply", "value"),
    [
        ("SELECT n FROM t", "SELECT DISTINCT n FROM t", 0),
        ("SELECT DISTINCT n FROM t", "SELECT n FROM t", 0),
        ("SELECT n FROM t", "VALUES (1), (2), (2)", 0),
        ("SELECT n FROM t", "SELECT n FROM t ORDER BY n DESC", 1),
        ("SELECT n FROM t ORDER BY n", "SELECT n FROM t ORDER BY n DESC", 0),
        ("SELECT name FROM t ORDER BY n", "VALUES ('b'), ('a'), ('c')", 1),
        ("SELECT name FROM t ORDER BY n LIMIT 3; -- all", "VALUES ('b'), ('a'), ('c')", 1),
        ("SELECT name FROM t ORDER BY n", "VALUES ('a'), ('c'), ('b')", 0),
        ("SELECT name FROM t ORDER BY n, name", "VALUES ('b'), ('a'), ('c')", 0),
        ("SELECT n FROM (SELECT n FROM t ORDER BY n)", "VALUES (2), (1), (1)", 1),
        ("SELECT n FROM t WHERE name != 'order by;'", "VALUES (2), (1), (1)", 1),
        ("SELECT n, name FROM t", "SELECT name, n FROM t", 0),
        ("SELECT 0.3, 2, NULL", "SELECT 0.1 + 0.2, 2.0, NULL", 1),
        ("SELECT 123456789012345", "SELECT 123456789012346", 0),
        ("SELECT 1e-20", "SELECT 2e-20", 0),
        ("SELECT 1", "SELECT '1'", 0),
        ("SELECT 1", "SELECT 1 WHERE 0", 0),
    ],
)
def test_results_are_multisets_in_the_order_asked_for(database, reference, reply, value):
    assert sql(reply, query=reference, database=database).value == value


@pytest.mark.parametrize(
    "reply",
    [
        " select 2; ",
        "```sql\nSELECT 1\n```\nNo:\n```SQL\n-- two\nSELECT 2;\n```\nIt gives:\n```\n2\n```",
        "Try ```sql SELECT 2```.",
        "<answer>WITH x AS (SELECT 2) SELECT * FROM x</answer>",
        "```\nSELECT 2",
    ],
)
def test_the_last_fenced_query_or_else_the_bare_reply_is_run(database, reply):
    assert sql(reply, answer="SELECT 2", database=database) == Score(1.0)


def test_mismatch_error_timeout_and_no_answer_are_apart(database, graded):
    endless = "WITH RECURSIVE c(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM c) SELECT max(i) FROM c"
    replies = ["SELECT 1", "SELECT nothing FROM t", endless, "With respect, no."]
    pairs = [({"query": "SELECT 2"}, reply) for reply in replies]
    scores = graded("sql", pairs, database=database, timeout=0.2)
    assert [(s.value, s.status, s.detail.partition(":")[0]) for s in scores] == [
        (0, Status.GRADED, "wrong result"),
        (0, Status.GRADED, "query error"),
        (0, Status.TIMEOUT, "timeout"),
        (0, Status.NO_ANSWER, ""),
    ]


def test_an_empty_reference_is_flagged(database, graded):
    pairs = [({"query": "SELECT n FROM t WHERE n > 5"}, "SELECT 1 WHERE 0")]
    with pytest.raises(UserError, match="no rows"):
        graded("sql", pairs, database=database)
    assert sql(pairs[0][1], database=database, allow_empty=True, **pairs[0][0]).value == 1


@pytest.mark.parametrize(
    "write",
    [
        "DELETE FROM t",
        "DROP TABLE t",
        "SELECT 2; DELETE FROM t",
        "WITH x AS (SELECT 1) UPDATE t SET n = 2 RETURNING n",
        "ATTACH '{folder}/new.db' AS new",
        "VACUUM INTO '{folder}/new.db'",
        "PRAGMA user_version = 2",
    ],
)
def test_a_write_changes_nothing(database, tmp_path, write):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    score = sql(write.format(folder=tmp_path), query="SELECT 2", database=database)
    assert score.value == 0 and score.detail.startswith("query error")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_columns_may_come_in_any_order_on_request(database):
    settings = {"query": "SELECT n, name FROM t", "database": database, "any_column_order": True}
    assert sql("SELECT name, n FROM t", **settings).value == 1
    assert sql("VALUES ('c', 1), ('b', 1), ('a', 2)", **settings).value == 0


def test_a_template_finds_the_database_and_its_schema(database, tmp_path):
    template, row = f"{tmp_path}/{{db_id}}.sqlite", {"db_id": "a shop?", "SQL": "SELECT 2"}
    assert sql("SELECT max(n) FROM t", database=template, **row).value == 1
    assert sql.verifier.columns(row, database=template) == {"schema": f"{TABLE};"}
    missing = sql("SELECT 2", database=template, db_id="other", query="SELECT 2")
    assert missing.status is Status.ERROR and "other.sqlite" in missing.detail


def test_the_users_function_runs_the_queries(database, tmp_path, graded):
    file = tmp_path / "db.py"
    file.write_text(
        "import sqlite3\ndef run(query, file):\n    return sqlite3.connect(file).execute(query)\n"
    )
    row = {"query": "SELECT n FROM t", "file": database}
    replies = ["DROP TABLE t", "SELECT x", "VALUES (2), (1), (1)"]
    scores = graded("sql", [(row, reply) for reply in replies], execute=f"{file}:run")
    assert [score.value for score in scores] == [0, 0, 1]


def test_a_server_that_goes_down_is_not_a_wrong_answer():
    answers = [[(2,)]]
    score = sql("SELECT 2", query="SELECT 2", execute=lambda query: answers.pop())
    assert (score.value, score.status) == (None, Status.ERROR)


def test_spider_queries_match_themselves(shared_rows, shared_data, graded):
    pairs = [(row, row["query"]) for row in shared_rows("spider/questions.jsonl")]
    template = f"{shared_data}/spider/database/{{db_id}}.sqlite"
    assert graded("sql", pairs, database=template) == [Score(1.0)] * 88
