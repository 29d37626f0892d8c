import bz2
import gzip
import json
import lzma
import re
import subprocess
import sys
import tracemalloc

import pytest

from reinforge.config.settings import DataSettings
from reinforge.core.errors import UserError
from reinforge.data import json_scanner, limits, text
from reinforge.data.tasks import iter_tasks, load_tasks, open_sources

ROWS = [{"question": "Café, or tea?", "answer": "007"}, {"question": "Two", "answer": "2.50"}]
PAIRS = [("Café, or tea?", "007"), ("Two", "2.50")]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'question,answer\n"Café, or tea?",007\nTwo,2.50\n'


def pairs(source, **settings):
    return [(t.prompt, t.answer) for t in load_tasks(DataSettings(source=source, **settings))]


def write(folder, name, content):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(path)


FORMS = {
    "plain.jsonl": JSONL,
    "windows.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n\r\n"),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "lines.json": JSONL,
    "array.jsonl": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2),
    "row_per_line.json": f"[\n{json.dumps(ROWS[0])},\n{json.dumps(ROWS[1])}\n]",
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "no_suffix": JSONL,
    "plain.csv": CSV,
    "windows.csv": "\ufeff" + CSV.replace("\n", "\r\n") + ",\r\n",
    "cp1252.csv": CSV.encode("cp1252"),
    "semicolons.csv": "sep=;\nQuestion;ANSWER\nCafé, or tea?;007\nTwo;2.50",
    "titled.csv": "My tasks,\n\n" + CSV,
    "spaced.csv": 'question, answer\n"Café, or tea?", 007\nTwo, 2.50\n',
    "unmarked_utf16.csv": CSV.encode("utf-16-le"),
    "cp1252.jsonl": JSONL.encode("cp1252"),
    "old_mac.csv": CSV.replace("\n", "\r"),
    "old_mac.jsonl": JSONL.replace("\n", "\r"),
    "exported.csv": "Questions\nExported,2024-05-01\nBy,sales\n\n" + CSV + "Total,9.5\n",
    "packed.jsonl.gz": gzip.compress(JSONL.encode()),
    "packed.csv.gz": gzip.compress(CSV.encode("utf-16")),
    "packed.json.bz2": bz2.compress(json.dumps(ROWS).encode()),
    "packed.xz": lzma.compress(JSONL.encode()),
    "splits.json": json.dumps({"test": [{"question": "other"}], "train": ROWS}),
    "questions.json": json.dumps({"task": "sums", "authors": [{"name": "a"}], "questions": ROWS}),
    "joined_arrays.json": f"{json.dumps(ROWS[:1])}\n{json.dumps(ROWS[1:])}\n",
    "pasted.jsonl": f"```json\n// two tasks\n{JSONL}```\n",
    "pasted.json": f"```json\n{json.dumps(ROWS, indent=1)}\n```\n",
    "pasted.csv": f"```csv\n{CSV}```\n",
    "tabs.tsv": "question\tanswer\nCafé, or tea?\t007\nTwo\t2.50\n",
}


@pytest.mark.parametrize("name", FORMS)
def test_every_way_to_save_the_rows_reads_the_same(tmp_path, name):
    assert pairs(write(tmp_path, name, FORMS[name])) == PAIRS


def test_csv_cells_stay_text_and_origins_count_physical_lines(tmp_path):
    path = write(tmp_path, "a.csv", 'prompt,answer\n"two\nlines",None\n\nnext,NaN\n')
    tasks = load_tasks(DataSettings(source=path))
    assert [(t.answer, t.origin) for t in tasks] == [
        ("None", "a.csv, line 2"),
        ("NaN", "a.csv, line 5"),
    ]


BROKEN = {
    "cut.jsonl": (JSONL + '\n{"question": "x\n', "line 4: not valid JSON"),
    "first.jsonl": ('{"question": "x"\n' + JSONL, "line 1: not valid JSON"),
    "array.json": ('[\n{"prompt": "a"},\n{"prompt": }\n]', "line 3: not valid JSON"),
    "deep.jsonl": (JSONL + "[" * 100_000, "line 3: the row is nested more than 64"),
    "nested.jsonl": (JSONL + '{"a":' * 65 + "1" + "}" * 65, "line 3: the row is nested"),
    "keys.jsonl": (JSONL + '{"question": "a", "question": "b"}', "'question' is there twice"),
    "short.json": (json.dumps(ROWS)[:-1], "line 1: not valid JSON (the file ends early"),
    "lists.json": (json.dumps({"a": ROWS, "b": ROWS}), "data.split"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-12], "cut short"),
    "chinese.csv": ("prompt\n一加一等于几\n".encode("gbk"), "line 2: the text is not UTF-8"),
    "old.xls": (b"\xd0\xcf\x11\xe0", "Save it as .xlsx"),
    "cut.xlsx": (b"PK\x03\x04 and no more", "not a whole workbook"),
    "number.jsonl": (JSONL + "7\n", "line 3: 7 is not a row"),
    "missing.jsonl": (JSONL + '{"answer": "1"}\n', "line 3: the row has no 'question'"),
    "blank.json": ('[\n{"prompt": "a"},\n{"prompt": " "}]', "line 3, item 2: the prompt"),
    "bytes.jsonl": (JSONL.encode() + b'{"question": "\xff"}', "line 3: the text is not UTF-8"),
    "empty.jsonl": ("\n", "no rows"),
    "header.csv": ("prompt,answer\n", "no rows"),
    "ragged.csv": (CSV + "one, two,3\n", "line 4: the row has 3 cells"),
    "quote.csv": (CSV + '"open,3\nmore,4\n', "line 4: the row cannot be read"),
    "twice.csv": ("prompt,answer,answer\na,1,2\n", "two columns are named 'answer'"),
    "cut.parquet": (b"PAR1 and no more", "not a whole Parquet file"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_refused_with_its_place(tmp_path, name):
    content, message = BROKEN[name]
    with pytest.raises(UserError, match=re.escape(message)) as error:
        pairs(write(tmp_path, name, content))
    assert name in str(error.value)


def test_another_encoding_can_be_named(tmp_path):
    path = write(tmp_path, "a.csv", "prompt,answer\n一加一等于几,二\n".encode("gbk"))
    assert pairs(path, encoding="gbk") == [("一加一等于几", "二")]


def test_a_value_is_not_taken_for_the_header(tmp_path):
    path = write(tmp_path, "a.csv", "words,kind\nfirst,question\nsecond,riddle\n")
    with pytest.raises(UserError, match="no prompt column among 'words', 'kind'"):
        pairs(path)


def test_a_task_that_reads_total_is_kept_unless_it_is_the_last_row(tmp_path, caplog):
    path = write(tmp_path, "a.csv", "prompt,answer\nTotal,1\nSum,2\nTotal,3\n")
    assert pairs(path) == [("Total", "1"), ("Sum", "2")]
    assert "line 4 is a total" in caplog.text


def test_one_indented_row_with_a_list_of_tests_is_one_task(tmp_path):
    row = {"prompt": "Echo", "tests": [{"input": "a", "output": "a"}]}
    assert pairs(write(tmp_path, "a.json", json.dumps(row, indent=1))) == [("Echo", None)]


@pytest.mark.parametrize("piece", [1, 2, 3, 7, 19])
def test_json_reads_the_same_wherever_it_is_cut(tmp_path, monkeypatch, piece):
    monkeypatch.setattr(text, "_PIECE", piece)
    monkeypatch.setattr(json_scanner, "_READ_AHEAD", 1)
    values = [-1.25e-30, 10**40, True, None, '\\"]},é😀', [[], {}], {"a": [1]}]
    rows = [{"prompt": "p" * n, "answer": value} for n, value in enumerate(values * 3, 1)]
    path = write(tmp_path, "a.json", json.dumps({"n": 1234567.5, "data": rows, "after": [1]}))
    assert pairs(path) == [(row["prompt"], row["answer"]) for row in rows]


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [
        ("a.jsonl", JSONL + '{"question": "', "x"),
        ("a.json", '[\n\n{"question": "', "x"),
        ("a.csv", 'question\nfirst\n"open', "more\n"),
    ],
)
def test_an_endless_row_is_refused_before_the_rest_is_read(
    tmp_path, monkeypatch, name, start, filler
):
    monkeypatch.setattr(limits, "LONGEST_ROW", 100_000)
    monkeypatch.setattr(text, "_PIECE", 10_000)
    packed = gzip.compress((start + filler * 2_000_000).encode())
    with pytest.raises(UserError, match="line 3: the row has more than 100,000 characters"):
        pairs(write(tmp_path, f"{name}.gz", packed[:-8]))  # its end is damaged, and never reached


@pytest.mark.parametrize("form", ["jsonl", "csv", "array", "wrapped"])
def test_memory_does_not_grow_with_the_rows(tmp_path, monkeypatch, form):
    monkeypatch.setattr(text, "_PIECE", 2**14)

    def peak(count):
        rows = [{"prompt": f"{n:0100}"} for n in range(count)]
        content = {
            "jsonl": "\n".join(map(json.dumps, rows)),
            "csv": "\n".join(["prompt", *(row["prompt"] for row in rows)]),
            "array": json.dumps(rows),
            "wrapped": json.dumps({"data": rows}),
        }
        settings = DataSettings(source=write(tmp_path, "rows", content[form]))
        tracemalloc.start()
        try:
            assert sum(1 for _ in iter_tasks(settings)) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(2000) + 200_000 > peak(6000)  # the further rows are 400,000 characters


def test_rows_need_no_prompt_when_only_completions_are_wanted(tmp_path):
    path = write(tmp_path, "a.csv", "Replies\n\nCompletion;Answer\nIt is 4, I think;4\n")
    (task,) = load_tasks(DataSettings(source=path), need_prompt=False)
    assert (task.prompt, task.answer, task.columns["Completion"]) == ("", "4", "It is 4, I think")


def test_tasks_come_before_the_end_of_the_file_is_parsed(tmp_path):
    path = write(tmp_path, "long.jsonl", JSONL * 2000 + "broken")
    assert next(iter_tasks(DataSettings(source=path))).answer == "007"


def test_parquet_data_sets_and_saved_folders_are_read(tmp_path):
    import datasets

    data = datasets.Dataset.from_list(ROWS)
    data.to_parquet(tmp_path / "a.parquet")
    datasets.DatasetDict(dev=data).save_to_disk(tmp_path / "saved")
    assert pairs(data) == pairs(tmp_path / "a.parquet") == PAIRS
    assert pairs(str(tmp_path / "saved"), split="dev") == PAIRS
    with pytest.raises(UserError, match="no split 'train'"):
        pairs(str(tmp_path / "saved"))


def test_a_hub_id_is_loaded_with_its_subset_and_split(monkeypatch):
    def load_dataset(name, subset, split):
        if (name, subset, split) != ("org/sums", "main", "test"):
            raise ConnectionError("unreachable")
        return ROWS

    monkeypatch.setattr("datasets.load_dataset", load_dataset)
    assert pairs("org/sums", subset="main", split="test") == PAIRS
    with pytest.raises(UserError, match=r"org/other is not a file.*Hub.*unreachable"):
        pairs("org/other")


@pytest.mark.parametrize("name", ["trian.jsonl", "a/b.CSV", "./tasks", "a/b/c", "folder/tasks"])
def test_a_missing_path_never_goes_to_the_hub(tmp_path, monkeypatch, name):
    monkeypatch.setitem(sys.modules, "datasets", None)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "folder").mkdir()
    with pytest.raises(UserError, match="There is no file"):
        pairs(name)


def test_reading_a_text_file_imports_nothing_heavy(tmp_path):
    program = (
        "import sys; from reinforge.data.tasks import *; import reinforge.rewards.grader;"
        "from reinforge.config.settings import DataSettings;"
        "load_tasks(DataSettings(source=sys.argv[1]));"
        "assert not {'torch', 'datasets', 'pyarrow', 'sympy', 'openpyxl'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, write(tmp_path, "a.csv", CSV)], check=True)


@pytest.mark.parametrize(
    ("name", "prompt", "answer", "rows"),
    [
        ("gsm8k/test.jsonl", "question", "answer", 1319),
        ("math500/first250.jsonl", "problem", "answer", 250),
        ("mbpp/mbpp.jsonl", "text", "code", 974),
        ("mbpp/sanitized-mbpp.json", "prompt", "code", 427),
        ("ifeval/input_data.jsonl", "prompt", None, 541),
        ("spider/questions.jsonl", "question", "query", 88),
        ("xquad/xquad.en.json", "question", "answers.text", 1190),
        ("preference/llmbar_natural.json", "input", "label", 100),
    ],
)
def test_public_files_work_as_they_are(shared_data, name, prompt, answer, rows):
    settings = DataSettings(source=shared_data / name)
    columns = next(open_sources(settings)).columns
    assert (columns.prompt, columns.answer) == (prompt, answer)
    assert len(load_tasks(settings)) == rows
