import csv
import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import tomli_w

from reinforge import UserError
from reinforge.analysis.comparison.compare import compare
from reinforge.analysis.comparison.text import as_text


@pytest.fixture
def table(tmp_path):
    def write(methods, name="scores.csv"):
        rows = [[m, "t", seed, x] for m, row in methods.items() for seed, x in enumerate(row)]
        with (tmp_path / name).open("w", newline="") as file:
            csv.writer(file).writerows([["method", "task", "seed", "score"], *rows])
        return tmp_path / name

    return write


@pytest.fixture
def folder(tmp_path):
    """Writes a run folder with an evaluation at each step."""

    def write(recipe, seed, scores, tokens=10, code="0" * 64, status="finished", **settings):
        path = tmp_path / f"run{len(list(tmp_path.iterdir()))}"
        path.mkdir()
        config = {"recipe": recipe, "seed": seed, "data": {"source": "/d/sums.jsonl"}} | settings
        config["reward"] = {"own": {"name": f"{path}/r.py:own"}}
        (path / "config.toml").write_text(tomli_w.dumps(config))
        info = {"status": status, "seed": seed, "data_fingerprint": "f"}
        info["code"] = {"reward.own": {"label": "own", "digest": code}}
        (path / "run.json").write_text(json.dumps(info))
        evals = [
            {"step": step, "mean_reward": x, "pass_at": {"2": 2 * x}, "setup": "s"}
            for step, x in enumerate(scores)
        ]
        steps = [
            {"step": step, "reward": step / 100, "tokens_generated": tokens, "seconds": 2.0}
            for step in range(1, len(scores))
        ]
        for name, rows in (("evals", evals), ("metrics", steps)):
            (path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    return write


def test_three_seeds_claim_no_win_though_every_run_of_one_method_is_ahead(table):
    comparison = compare(table({"a": [0.5, 0.6, 0.9], "b": [0.3, 0.4, 0.45]}))
    assert comparison.methods["a"].iqm.low < comparison.methods["b"].iqm.high
    assert comparison.pairs[0].improvement.low < 0.5
    assert "cannot tell with these seeds" in comparison.verdict
    assert "fewer than 10 seeds" in comparison.warnings[0]


def test_the_verdict_names_what_is_clear_and_what_is_not(table):
    scores = {"c": [0.1, 0.11, 0.12], "a": [0.8, 0.82, 0.84], "b": [0.79, 0.81, 0.83]}
    assert compare(table(scores)).verdict == (
        "a is better than c. b is better than c. Between a and b, we cannot tell with these seeds."
    )


def test_with_ten_seeds_the_verdict_rests_on_the_iqm_which_an_outlier_does_not_move(table):
    steady = [0.5 + seed / 1000 for seed in range(20)]
    comparison = compare(table({"a": steady, "b": [x - 0.2 for x in steady[1:]] + [50]}))
    assert (comparison.verdict, comparison.warnings) == ("a is better than b.", [])


def test_one_seed_gives_no_interval_and_no_winner(table):
    result = compare(table({"a": [1.0], "b": [0.0]})).as_json()
    assert result["methods"]["a"]["iqm_interval"] is None
    assert "cannot tell" in result["verdict"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no column method"),
        ("method,task,seed,score\n", "no scores"),
        ("method,task,score\na,t,1\n", "no column seed"),
        ("method,task,seed,score\na,t,0,1\n\na,t,1,nan\n", "line 4.*not a finite number"),
        ("method,task,seed,score\na,t,0,1\na,t,0,2\n", "line 3 repeats line 2"),
        ("method,task,seed,score\na,t,0\n", "line 2 has 3 cells"),
        ("method,task,seed,score\na,t,0,\n", "line 2 has no score"),
        ("method,task,seed,score\na,t,0,1\nb,u,0,1\n", "no task in common"),
    ],
)
def test_a_bad_table_is_refused_by_line(tmp_path, text, message):
    (tmp_path / "s.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        compare(tmp_path / "s.csv")


def test_a_spreadsheets_csv_is_read_and_a_task_that_one_method_lacks_is_left_out(tmp_path):
    text = "Seed;Method;Task;Score\r\n0;a;t;0,5\r\n0;a;easy;1\r\n0;b;t;0,25\r\n"
    (tmp_path / "s.csv").write_text(text, encoding="utf-8-sig")
    comparison = compare(tmp_path / "s.csv")
    assert [summary.mean.value for summary in comparison.methods.values()] == [0.5, 0.25]
    assert "b has no score on easy" in comparison.warnings[0]


def test_names_stay_text_in_every_export(table, tmp_path):
    names = ["=1+1", "<script>\x1b[2J&", r"\input{x}_%"]
    comparison = compare(table(dict.fromkeys(names, (0.1, 0.2))), out=tmp_path / "out")
    assert "\x1b" not in as_text(comparison)
    for name in ("scores", "summary", "pairs"):
        with (tmp_path / f"out/{name}.csv").open(newline="") as file:
            cells = [cell for row in csv.reader(file) for cell in row]
        assert "'=1+1" in cells and "=1+1" not in cells
    assert r"\textbackslash{}input\{x\}\_\%" in (tmp_path / "out/summary.tex").read_text()
    for name in ("iqm", "profiles", "improvement"):
        svg = ElementTree.parse(tmp_path / f"out/{name}.svg").getroot()
        assert "<script>" in "".join(svg.itertext())
    assert compare(tmp_path / "out/scores.csv").methods == comparison.methods


def test_an_export_never_replaces_its_input(table, tmp_path):
    with pytest.raises(UserError, match="write over"):
        compare(table({"a": [1, 2]}), out=tmp_path)


def test_runs_are_grouped_by_their_settings_and_what_differs_is_listed(folder):
    runs = [folder("grpo", seed, [0, 0.5], optim={"lr": lr}) for lr in (1, 2) for seed in (0, 1)]
    runs.append(folder("dapo", 0, [0, 0.25], code="1" * 64, optim={"lr": 1}))
    comparison = compare(runs)
    seeds = {name: summary.seeds for name, summary in comparison.methods.items()}
    assert seeds == {"grpo optim.lr=1": 2, "grpo optim.lr=2": 2, "dapo": 1}
    assert comparison.differences.keys() == {"recipe", "optim.lr", "reward.own.name"}
    assert comparison.differences["reward.own.name"]["dapo"] == "own (code 11111111)"
    assert "may not measure the same thing" in comparison.warnings[0]
    assert compare(runs, metric="pass@2").methods["dapo"].mean.value == 0.5
    with pytest.raises(UserError, match="Did you mean 'mean_reward'"):
        compare(runs, metric="meanreward")


def test_a_method_that_wins_by_steps_can_lose_at_equal_tokens(folder, tmp_path):
    folder("hungry", 0, [0, 0.4, 0.8], tokens=40)
    folder("frugal", 0, [0, 0.3, 0.6], tokens=10)
    at_the_end, fair = compare(tmp_path), compare(tmp_path, at_equal="tokens")
    assert list(at_the_end.methods) == ["hungry", "frugal"]
    assert at_the_end.methods["hungry"].cost == {"steps": 2, "tokens": 80, "seconds": 4}
    assert at_the_end.curves["tokens"]["hungry"].x == [0, 40, 80]
    assert {m: s.mean.value for m, s in fair.methods.items()} == {"frugal": 0.6, "hungry": 0.2}


def test_the_fit_reads_a_runs_history_on_the_chosen_axis(folder):
    run = folder("grpo", 0, [0.8 * step / (step + 3) for step in range(20)])
    comparison = compare(run, fit="tokens")
    fit = comparison.fits["grpo"]["sums"]
    assert (fit.ceiling.value, fit.midpoint.value) == pytest.approx((0.8, 30))
    assert "0.800 [0.800, 0.800]" in as_text(comparison)


def test_unfinished_repeated_and_mismatched_runs_are_named(folder, tmp_path):
    with pytest.raises(UserError, match="holds no run"):
        compare(tmp_path)
    failed = folder("grpo", 1, [0, 1], status="failed")
    with pytest.raises(UserError, match=r"No run has finished \(1 failed\)"):
        compare(failed)
    folder("grpo", 0, [0, 0.5]), folder("grpo", 0, [0, 0.5]), folder("dapo", 0, [0, 0.1, 0.2])
    comparison = compare(tmp_path)
    assert comparison.methods["grpo"].seeds == 1
    for words in ("seed 1 (failed)", "repeats are left out", "differ in length"):
        assert words in " ".join(comparison.warnings)


def test_without_held_out_tasks_the_training_reward_stands_in_with_a_warning(folder):
    runs = [folder("grpo", seed, [0.9] * 21) for seed in (0, 1)]
    (runs[0] / "evals.jsonl").unlink()
    comparison = compare(*runs)
    assert comparison.methods["grpo"].mean.value == pytest.approx(0.195)
    assert "no held-out evaluation" in comparison.warnings[0]


def test_the_command_prints_only_json_and_needs_no_torch(table):
    script = "import sys; sys.modules['torch'] = None; from reinforge.cli.main import main; main()"
    command = [sys.executable, "-c", script, "compare", table({"a": [1, 2, 3, 10]}), "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["methods"]["a"]["iqm"] == 2.5
    assert "warning: With fewer than 10 seeds" in done.stderr


def test_where_a_run_was_placed_makes_no_other_method_but_staleness_does(folder):
    placed = {"address": "head:1", "learners": 2, "max_staleness": 0, "engine": "builtin"}
    runs = [
        folder("grpo", 0, [0, 0.5]),
        folder("grpo", 1, [0, 0.6], cluster=placed),
        folder("grpo", 0, [0, 0.1], cluster=placed | {"max_staleness": 2}),
    ]
    comparison = compare(runs)
    assert [summary.seeds for summary in comparison.methods.values()] == [2, 1]
    assert list(comparison.differences) == ["cluster.max_staleness"]
