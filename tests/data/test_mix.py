import json
import re
import sqlite3
from collections import Counter

import pytest

import reinforge
from reinforge import Task, UserError, read_tasks
from reinforge.cli.main import main
from reinforge.config.schedules import Schedule
from reinforge.data.holdout import split_holdout
from reinforge.strategies.tasks.epochs import in_epochs

CONFIG = """
reward = "marks.py:everywhere"
[data]
system = "Be brief"
[data.mix.sums]
source = "sums.jsonl"
weight = 3
reward = "marks.py:digits"
[data.mix.words]
source = "words.csv"
template = "Spell {word}"
system = "Spell it"
reward.spelling = { name = "marks.py:constant", value = 10 }
"""
MARKS = """
def everywhere(completion): return 100
def digits(completion, answer): return sum(map(str.isdigit, completion)) / 6
def constant(word, *, value: float = 0, unused: int = 1): return value
"""


def pool(**sizes):
    return [Task(f"{s}{n}", f"{s}{n}", source=s) for s, size in sizes.items() for n in range(size)]


def batches(tasks, weights, count, steps, seed=0):
    state, drawn = None, []
    for step in range(1, steps + 1):
        result = in_epochs(tasks, count, 2, seed, True, weights, step, state)
        state = json.loads(json.dumps(result.state))
        drawn.append([task for task, _ in result.value])
    return drawn


@pytest.fixture
def config(tmp_path):
    rows = (json.dumps({"question": f"{n}+1?", "answer": n + 1}) for n in range(9))
    (tmp_path / "sums.jsonl").write_text("\n".join(rows))
    (tmp_path / "words.csv").write_text("word\ncat\ndog\nowl\n")
    (tmp_path / "marks.py").write_text(MARKS)
    (tmp_path / "mix.toml").write_bytes(CONFIG.replace("\n", "\r\n").encode("utf-8-sig"))
    return tmp_path / "mix.toml"


def test_each_source_has_its_own_settings_over_the_shared_ones(config):
    tasks = read_tasks(config)
    assert Counter(task.source for task in tasks) == {"sums": 9, "words": 3}
    texts = [[message["content"] for message in task.prompt] for task in (tasks[0], tasks[-1])]
    assert texts == [["Be brief", "0+1?"], ["Spell it", "Spell owl"]]


def test_every_batch_has_the_blend_and_each_source_has_epochs_of_its_own():
    drawn = batches(pool(a=6, b=40), {"a": 3.0, "b": 1.0}, count=4, steps=4)
    assert [Counter(task.source for task in batch) for batch in drawn] == [{"a": 3, "b": 1}] * 4
    ids = [task.id for batch in drawn for task in batch if task.source == "a"]
    assert len(set(ids[:6])) == len(set(ids[6:])) == 6
    assert ids[:6] != ids[6:]


def test_a_small_weight_gets_its_share_across_batches():
    drawn = batches(pool(a=5, b=5, c=5), {"a": 0.9, "b": 0.07, "c": 0.03}, count=2, steps=50)
    assert Counter(task.source for batch in drawn for task in batch) == {"a": 90, "b": 7, "c": 3}


def test_a_scheduled_weight_brings_a_source_in():
    later = Schedule(steps=[1, 3], values=[0, 1], shape="hold")
    drawn = batches(pool(a=4, b=4), {"a": 1.0, "b": later}, count=4, steps=4)
    assert [sum(task.source == "b" for task in batch) for batch in drawn] == [0, 0, 2, 2]


@pytest.mark.parametrize(
    ("holdout", "expected"),
    [(0.1, {"a": 8, "b": 1, "c": 1}), (1, {"a": 1, "b": 1, "c": 1})],
)
def test_the_holdout_covers_every_source(holdout, expected):
    train, held = split_holdout(pool(a=94, b=4, c=2), holdout)
    assert Counter(task.source for task in held) == expected
    assert len(train) + len(held) == 100


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.mix.sums.wieght=2", "data.mix.sums.wieght. Did you mean 'weight'"),
        ("data.mix.sums.weight=-1", "data.mix.sums.weight = -1"),
        ("data.mix.more.weight=2", "data.mix.more.source is not set"),
        ("data.mix.words.template={wrod}", "data.mix.words: data.template has {wrod}"),
    ],
)
def test_a_mistake_names_its_source(config, override, message):
    with pytest.raises(UserError, match=re.escape(message)):
        read_tasks(config, set=override)


def test_a_source_given_later_replaces_the_mix_but_not_the_reverse(config):
    assert len(read_tasks(config, set={"data.source": ["a"]})) == 1
    with pytest.raises(UserError, match=r"Both data\.source and data\.mix"):
        read_tasks(["a"], set={"data.mix.b": ["b"]})


def test_a_mix_trains_with_a_reward_for_each_source_and_resumes_exactly(config, job, tmp_path):
    only_evaluated = {"data.mix.extra": {"source": ["x", "y"], "weight": 0}}
    common = {"model": job["model"], "set": [*job["set"], "eval.holdout=2", only_evaluated]}
    whole = reinforge.train(config, **common, out=tmp_path / "whole", steps=4)
    reinforge.train(config, **common, out=tmp_path / "halves", steps=2)
    halves = reinforge.train(out=tmp_path / "halves", resume=True, steps=4)
    weights = [(run.model / "model.safetensors").read_bytes() for run in (whole, halves)]
    assert weights[0] == weights[1]
    for row in whole.metrics:
        assert (row["reward/everywhere"], row["reward/words_spelling"]) == (100, 10)
        assert row["reward"] == pytest.approx(100 + 10 / 4 + row["reward/sums_digits"] * 3 / 4)

    (tmp_path / "marks.py").write_text(MARKS + "# changed")
    with pytest.raises(UserError, match=r"the code of data\.mix\.sums\.reward\.digits"):
        reinforge.train(out=tmp_path / "halves", resume=True, steps=5)


def test_each_source_gets_the_schema_of_its_own_database(tmp_path, capsys):
    (tmp_path / "dbs").mkdir()
    for name in ("shop", "zoo"):
        database = sqlite3.connect(tmp_path / "dbs" / f"{name}.sqlite")
        database.execute(f"CREATE TABLE {name}_items (id INTEGER)")
        database.close()
    (tmp_path / "rows.csv").write_text("question,query,db_id\nHow many?,SELECT 1,shop\n")
    (tmp_path / "mix.toml").write_text("""
        data.template = "{schema} {question}"
        data.mix.a = { source = "rows.csv", reward.sql.database = "dbs/{db_id}.sqlite" }
        data.mix.b = { source = "rows.csv", reward.sql.database = "dbs/zoo.sqlite" }
    """)
    with pytest.raises(SystemExit, match="0"):
        main(["data", str(tmp_path / "mix.toml"), "--json"])
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [re.findall(r"(\w+)_items", row["prompt"]) for row in rows] == [["shop"], ["zoo"]]
