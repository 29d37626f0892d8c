import itertools
import json

import pytest

from reinforge import Run, UserError
from reinforge.runs import episodes
from reinforge.runs.files import append_row
from reinforge.runs.progress import printable


def test_a_line_that_a_kill_cut_short_is_left_out(tmp_path):
    append_row(tmp_path / "metrics.jsonl", {"step": 1, "loss": float("nan")})
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 2, "rew')
    assert Run(tmp_path).metrics == [{"step": 1, "loss": None}]


def test_episodes_stay_bounded_and_keep_the_first_and_the_newest(tmp_path, monkeypatch):
    monkeypatch.setattr(episodes, "MAX_FILES", 30)
    monkeypatch.setattr(episodes, "MAX_FILE_BYTES", 500)
    log = episodes.EpisodeLog(tmp_path)
    for step in range(1, 101):
        log.write("train", step, [{"completion": "x" * 100}] * 50)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= 30 * 500
    assert {1, *range(81, 101)} <= set(log.steps("train"))


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"format_version": 99, "status": "finished"}))
    with pytest.raises(UserError, match="Upgrade Reinforge"):
        Run(tmp_path).checkpoint()


def test_a_models_text_cannot_drive_the_terminal():
    assert printable("é[red]\x1b[2J\r\n") == "é[red]\\x1b[2J\\r\n"


def test_episodes_are_kept_in_whole_groups(tmp_path, monkeypatch):
    monkeypatch.setattr(episodes, "MAX_FILE_BYTES", 1000)
    log = episodes.EpisodeLog(tmp_path)
    for step, size, kept in ((1, 3, [0, 0, 0, 1, 1, 1]), (2, 9, [0] * 9)):
        log.write("train", step, [{"group": n // size, "text": "x" * 100} for n in range(40)])
        assert [row["group"] for row in log.read("train", step)] == kept


def test_the_kept_steps_span_a_long_run(tmp_path, monkeypatch):
    monkeypatch.setattr(episodes, "MAX_FILES", 40)
    monkeypatch.setattr(episodes, "write_text", lambda path, text: path.touch())
    log = episodes.EpisodeLog(tmp_path)
    for step in range(1, 1001):
        log.write("train", step, [])
    steps = log.steps("train")
    assert len(steps) <= 40 and max(b - a for a, b in itertools.pairwise(steps)) <= 100
