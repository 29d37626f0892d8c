"""The calculator, Python, SQL and the editor."""

import asyncio
import contextlib
import sqlite3
import subprocess
import sys
import threading

import psutil
import pytest
from support.tool_calls import results, task_with

from reinforge.core.errors import UserError
from reinforge.envs.tool_calling.toolbox import Setup, ToolError
from reinforge.envs.tools.arithmetic import calculator
from reinforge.envs.tools.database import sql
from reinforge.envs.tools.interpreter import python
from reinforge.envs.tools.text_editor import editor
from reinforge.sandbox import sqlite

ENDLESS = "WITH RECURSIVE n(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM n) SELECT {} FROM n"


def test_no_optional_package_and_no_torch_is_imported():
    late = {"torch", "transformers", "bm25s", "mcp", "gymnasium", "textarena", "websockets"}
    program = "import sys; from reinforge.config.slots import SLOTS\n"
    program += "assert 'sql' in SLOTS['tool'].parts and 'maze' in SLOTS['env'].parts\n"
    program += f"print({late} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("0.1 + 0.2", "0.3"),
        ("2^10 - 24", "1000"),
        ("-2**2", "-4"),
        ("1,234,567 × 2 =", "2469134"),
        ("max(1,234)", "234"),
        ("1/3*3", "1"),
        ("2/3", "0.666666666667"),
        ("10^15 + 1/2", "1000000000000000.5"),
        ("2^70", "1180591620717411303424"),
        ("12345678901234567.1 * 10", "123456789012345671"),
        ("sqrt(16) + 9^0.5", "7"),
        ("1.0001^1000", "1.1051653926"),
        ("round(2.5) + round(1.005, 2)", "4.01"),
        ("7 // 2 + 7 % 2 + comb(5, 2) + factorial(4) + gcd(12, 18)", "44"),
        ("cos(pi) + ln(e)", "0"),
    ],
)
def test_the_calculator_is_exact_where_it_can_be(expression, value):
    assert calculator(expression) == value


@pytest.mark.parametrize(
    ("expression", "problem"),
    [
        ("9^9^9^9", "too large"),
        ("1e999999999", "too large"),
        ("factorial(10^9)", "too large"),
        ("round(1, 10^9)", "too large"),
        ("exp(700) * exp(700)", "too large"),
        ("1/(2-2)", "by zero"),
        ("sqrt(-1)", "no value"),
        ("(-8)^0.5", "no value"),
        ("factorial(2.5)", "not a whole number"),
        ("open('x')", "not arithmetic"),
        ("(1).real", "not arithmetic"),
        ("'a' * 3", "not arithmetic"),
        ("2 +", "not an arithmetic"),
        ("-" * 1990 + "1", "not an arithmetic"),
        ("1+" * 2000, "2000 characters"),
    ],
    ids=lambda text: text[:20],
)
def test_the_calculator_refuses_all_else(expression, problem):
    with pytest.raises(ToolError, match=problem):
        calculator(expression)


def test_python_prints_keeps_files_for_its_episode_and_leaves_no_process():
    before = psutil.Process().children(recursive=True)
    with contextlib.closing(python()) as tool, contextlib.closing(python()) as other:
        assert tool.python("x = 'é'\nprint(x)\nopen('f', 'w').write('kept')") == "é\n4"
        assert tool.python("```python\nopen('f').read()\n```") == "'kept'"
        assert tool.python("y = 1") == "It printed nothing."
        assert tool.python("sorted(dir())[0], __name__") == "('__builtins__', '__main__')"
        assert other.python("import os\nos.listdir()") == "[]"
    assert psutil.Process().children(recursive=True) == before


def test_python_that_raises_hangs_or_prints_gigabytes_is_an_error_and_the_next_call_works():
    with contextlib.closing(python(timeout=0.5, memory_mb=256)) as tool:
        for code, problem in [
            (
                "print('so far')\n1 / 0",
                r'(?s)\Aso far\nTraceback[^\n]*\n  File "<code>", line 2.*Zero',
            ),
            ("def f(:", "SyntaxError"),
            ("import sys; sys.exit(3)", "exited with code 3"),
            ("import time; time.sleep(99)", "more than 0.5 s"),
            ("for _ in range(10_000): print('x' * 10**6)", "printed more than 1 MB"),
            ("bytearray(10**10)", "MemoryError"),
        ]:
            with pytest.raises(ToolError, match=problem) as error:
                tool.python(code)
            assert len(str(error.value)) < 600
        assert tool.python("6 * 7") == "42"


def test_replay_keeps_the_variables_of_calls_that_succeeded():
    with contextlib.closing(python(replay=True)) as tool:
        assert tool.python("x = 2\nprint('once')") == "once"
        with pytest.raises(ToolError):
            tool.python("x = 100\nraise ValueError")
        assert tool.python("x * 21") == "42"


def test_a_call_that_fails_only_when_replayed_does_not_fail_those_after_it():
    with contextlib.closing(python(replay=True)) as tool:
        tool.python("import os\nos.mkdir('out')")
        tool.python("x = 2")
        assert tool.python("x, os.listdir()") == "(2, ['out'])"


@pytest.fixture
def shop(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "shop.sqlite")) as connection:
        connection.executescript(
            "CREATE TABLE items (name TEXT, price); CREATE VIRTUAL TABLE notes USING fts5(text);"
            "INSERT INTO items VALUES ('pen', 1.5), ('ink\npot', NULL), ('cap', x'00');"
            "INSERT INTO notes VALUES ('blue ink');"
        )
    with contextlib.closing(
        sql(database=f"{tmp_path}/{{db_id}}.sqlite", rows=3, timeout=0.2)
    ) as box:
        yield box


def test_sql_shows_rows_and_errors(shop):
    wanted = {
        "SELECT * FROM items;": "name | price\npen | 1.5\nink pot | NULL\ncap | (1 bytes)",
        "SELECT name FROM items WHERE 0": "name\n(no rows)",
        ENDLESS.format("x"): "x\n1\n2\n3\n(more rows follow these 3)",
        "SELECT text FROM notes('ink')": "text\nblue ink",
        "SELECT name FROM pragma_table_info('items')": "name\nname\nprice",
        "SELECT cost FROM items": "ERROR The query failed: no such column: cost",
        ENDLESS.format("count(*)"): "ERROR The query failed: it ran for more than 0.2 s",
        "SELECT zeroblob(1000000000)": "ERROR The query failed: string or blob too big",
    }
    assert results(shop, *wanted, task=task_with(db_id="shop")) == list(wanted.values())


def test_sql_changes_nothing(shop, tmp_path):
    before = (tmp_path / "shop.sqlite").read_bytes()
    writes = [
        "DELETE FROM items",
        "SELECT 1; DROP TABLE items",
        "CREATE TEMP TABLE t (x)",
        "PRAGMA query_only = OFF",
        "PRAGMA soft_heap_limit = 0",
        f"ATTACH '{tmp_path}/new.sqlite' AS new",
        f"VACUUM INTO '{tmp_path}/copy.sqlite'",
        "",
    ]
    assert all(r.startswith("ERROR") for r in results(shop, *writes, task=task_with(db_id="shop")))
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [before]


def test_a_cancelled_query_stops(shop, monkeypatch):
    began, ended, run = threading.Event(), threading.Event(), sqlite.results

    @contextlib.contextmanager
    def watched(*arguments):
        began.set()
        try:
            with run(*arguments) as cursor:
                yield cursor
        finally:
            ended.set()

    async def episode():
        async with shop.open(Setup(task_with(db_id="shop"), 0, 0)) as call:
            running = asyncio.ensure_future(call("sql", {"query": ENDLESS.format("count(*)")}))
            await asyncio.to_thread(began.wait)
            running.cancel()

    monkeypatch.setattr(sqlite, "results", watched)
    shop.timeout = 600
    asyncio.run(episode())
    assert ended.wait(30)


def test_a_task_without_a_database_is_refused(shop, tmp_path):
    (tmp_path / "text.sqlite").write_text("not a database, but long enough to look at" * 9)
    for box, columns, problem in [
        (shop, {}, "has no 'db_id'"),
        (shop, {"db_id": "other"}, r"no database .*other\.sqlite\. Check tool\.sql\.database"),
        (shop, {"db_id": "text"}, "cannot be read"),
        (sql(), {}, r"--set tool\.sql\.database=PATH"),
    ]:
        with pytest.raises(UserError, match=f"line 3: .*{problem}"):
            box.check(task_with(**columns))
    own = task_with(database=str(tmp_path / "shop.sqlite"))
    assert results(sql(), "SELECT count(*) n FROM items", task=own) == ["n\n3"]


def test_the_editor_keeps_its_text_and_shows_it_after_each_edit():
    tool = editor(task_with(file="a\r\nb\r\nc\r\n"))
    assert tool.view() == "1| a\n2| b\n3| c"
    assert tool.insert(0, "x\ny") == "1| x\n2| y\n3| a\n4| b\n5| c"
    assert tool.delete(2, 3) == "1| x\n2| b\n3| c"
    assert tool.rewrite(3, "  b") == "1| x\n2| b\n3|   b"
    assert tool.replace("x\nb", "z") == "1| z\n2|   b"
    assert tool.view(2) == "2|   b\n(2 lines in all)"
    assert tool.completion() == "z\n  b"
    assert editor(task_with()).view() == "The file is empty."


def test_an_edit_that_fails_changes_nothing():
    tool = editor(task_with(text="aaa\nb"), column="text")
    for edit, arguments, problem in [
        (tool.replace, ("aa", "c"), "more than once"),
        (tool.replace, ("q", "c"), "does not hold"),
        (tool.rewrite, (0, "c"), "no such line"),
        (tool.insert, (-1, "c"), "no such line"),
        (tool.delete, (2, 3), "no such line"),
        (tool.view, (3,), "no such line"),
        (tool.insert, (1, "c" * 10**6), "1,000,000 characters"),
    ]:
        with pytest.raises(ToolError, match=problem):
            edit(*arguments)
    assert tool.completion() == "aaa\nb"
    with pytest.raises(UserError, match=r"line 3 has no column 'text'. Did you mean 'texts'"):
        tool.check(task_with(texts=""))


def test_an_edit_of_a_long_text_shows_its_surroundings():
    tool = editor(task_with(file="\n".join(f"<{n}>" for n in range(1, 101))))
    shown = tool.replace("<50>", "new").splitlines()
    assert (shown[0], shown[5], shown[-2:]) == (
        "45| <45>",
        "50| new",
        ["55| <55>", "(100 lines in all)"],
    )


def test_the_editor_runs_the_rows_tests_after_each_edit():
    task = task_with(file="def add(a, b):\n    return a - b", tests=["assert add(2, 3) == 5"])
    tool = editor(task, tests=True)
    assert "Tests fail: runtime error: NameError" in tool.replace("- b", "+ c")
    assert tool.rewrite(2, "    return a + b").endswith("a + b\nAll tests pass.")
    with pytest.raises(UserError, match=r"tool\.editor\.tests: tasks\.jsonl, line 3"):
        tool.check(task_with(file=""))
