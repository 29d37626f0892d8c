import json

import pyarrow
import pyarrow.parquet

from reinforge import read_tasks


def test_a_verl_file_is_read_with_its_sources_and_its_own_columns(tmp_path):
    rows = [
        {
            "data_source": source,
            "prompt": [{"role": "user", "content": "1 + 1? Think first."}],
            "question": "1 + 1?",
            "answer": "One and one make two.",
            "reward_model": {"style": "rule", "ground_truth": "2"},
            "extra_info": {"index": index},
        }
        for index, source in enumerate(["openai/gsm8k", "sums"])
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    tasks = read_tasks(tmp_path / "a.parquet")
    assert [(t.prompt, t.answer, t.source, t.columns) for t in tasks] == [
        (row["prompt"], "2", row["data_source"], row) for row in rows
    ]


def test_squad_gives_a_task_for_each_question_with_its_passage(tmp_path):
    def asked(question, *texts):
        return {"question": question, "answers": [{"text": t, "answer_start": 0} for t in texts]}

    paragraph = {
        "context": "Owls hunt at night.",
        "qas": [asked("Who?", "Owls", "owl"), asked("Why?")],
    }
    path = tmp_path / "a.json"
    path.write_text(json.dumps({"data": [{"title": "Owls", "paragraphs": [paragraph]}]}))
    assert [task.answer for task in read_tasks(path)] == [["Owls", "owl"], None]
    assert read_tasks(path)[0].prompt == "Owls hunt at night.\n\nWho?"
    task = read_tasks(path, set={"data.template": "{title}: {context} {question}"})[0]
    assert task.prompt == "Owls: Owls hunt at night. Who?"


def test_a_dotted_name_reaches_into_a_column():
    row = {"task": "Add", "info": {"gold": 3}, "tests": ["assert f()", "assert g()"]}
    settings = {"data.answer_column": "info.gold", "data.template": "{task} {tests.0} {1.5}"}
    (task,) = read_tasks([row], set=settings)
    assert (task.prompt, task.answer) == ("Add assert f() {1.5}", 3)
