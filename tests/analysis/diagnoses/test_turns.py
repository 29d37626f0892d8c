import pytest
from support.builders import changed

import reinforge
from reinforge.analysis.diagnoses.language import diagnose

HEALTHY = {"reward": 0.3, "tool_calls": 2, "tool_calls/a": 1, "tool_calls/b": 1, "calls/ok": 1}


def found(*changes, evals=()):
    """Of eight steps with each set of changes in turn."""
    rows = [HEALTHY | own for own in changes for _ in range(8)]
    every = diagnose([{"step": step} | row for step, row in enumerate(rows, 1)], evals)
    return {one.name: one for one in every if one.name not in ("early", "stalled")}


@pytest.mark.parametrize(
    ("changes", "name", "words"),
    [
        ({"calls/malformed": 0.4, "calls/unknown": 0.2}, "miswritten_calls", "60% of the calls"),
        ({"calls/unknown": 0.9}, "miswritten_calls", "named no tool"),
        ({"calls/timeout": 0.7}, "failing_tools", "rollout.tool_timeout"),
        ({"tool_calls/b": 0}, "unused_tool", "called b."),
        ({"tool_calls": 0, "tool_calls/a": 0, "tool_calls/b": 0}, "no_tool_calls", "earlier ones"),
        ({"crashed": 0.25, "ungraded": 0.25}, "crashes", "25%"),
        ({"limit/turns": 0.8}, "out_of_turns", "rollout.max_turns"),
    ],
)
def test_each_fault_is_named_alone_while_it_lasts(changes, name, words):
    assert list(found({}, changes)) == [name]
    assert words in str(found({}, changes)[name])
    assert not found(changes, {})


def test_a_run_whose_model_never_calls_its_tool_is_told_so(job, caplog):
    def lookup(query: str):
        return "4"

    reinforge.train(**changed(job, {"tool.lookup": lookup}, "rollout.prompts=1", steps=8))
    assert "step 8: no tool is called: no episode over steps 1 to 8 called lookup" in caplog.text


def test_without_a_reward_a_rising_held_out_loss_is_the_fault():
    def evals(*losses):
        return [{"step": s, "loss": v, "measure": "negative_loss"} for s, v in enumerate(losses)]

    assert not found({"reward": None}, evals=evals(2, 1, 1.05))
    (only,) = found({"reward": None}, evals=evals(2, 1, 1.5)).values()
    assert "from 1 at step 1 to 1.5 at step 2" in only.finding
