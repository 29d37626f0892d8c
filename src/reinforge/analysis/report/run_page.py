"""The page of one run."""

import shlex
import time
from typing import Any

from reinforge.analysis.diagnoses.history import History, column, level
from reinforge.analysis.diagnoses.language import diagnose
from reinforge.analysis.report import curves, replies
from reinforge.analysis.report.page import render
from reinforge.config.tables import leaves, read_toml
from reinforge.core.errors import UserError
from reinforge.runs.run import Run

_LONGEST_SETTING = 2000  # characters


def run_page(run: Run) -> str:
    require_progress(run, "reinforge train")
    info, metrics, evals = run.info, run.metrics, run.evals
    history = History(metrics, evals)
    rewards = {row["step"]: row.get("reward") for row in metrics}
    trained = "reward" if column(metrics, "reward") else "loss"
    sampling = info.get("sampling", {})
    data = {
        "steps": [
            {"step": s, "reward": rewards.get(s), "groups": list(map(replies.without_ids, groups))}
            for s, groups in replies.shown_groups(run).items()
        ],
        "rewarded": trained == "reward",
        "heldOut": replies.held_out_groups(run),
        "divergenceCommand": f"reinforge report {shlex.quote(str(run.path))} --divergence",
        "referenceIsStart": not any(column(metrics, "reference_reset")),
        "truncatedSampling": bool(sampling.get("top_k")) or sampling.get("top_p", 1) < 1,
    }
    return render(
        "run.html",
        ["page.js", "tokens.js", "exchanges.js", "replies.js"],
        **about(run),
        step=metrics[-1]["step"] if metrics else 0,
        trained=trained,
        first=next(iter(column(metrics, trained)), None),
        latest=level(history.latest, trained),
        latest_steps=len(history.latest),
        held_out=history.evaluations,
        greedy=history.greedy,
        measure=history.measure,
        tokens=sum(column(metrics, "tokens_generated")),
        diagnoses=diagnose(metrics, evals),
        charts=curves.run_charts(metrics, evals),
        window=curves.window(len(metrics)),
        times=curves.time_shares(metrics, run.pauses),
        time_chart=curves.time_chart(metrics) if metrics else "",
        data=replies.script_data(data),
    )


def require_progress(run: Run, command: str) -> None:
    if not run.metrics and not run.evals:
        raise UserError(
            f"{run.path} ({run.status}) has not finished a step, so there is nothing to report. "
            f"Wait, or go on with: {command} --out {run.path} --resume"
        )


def about(run: Run) -> dict[str, Any]:
    """What the page of any run says of how it was run."""
    info, config = run.info, read_toml(run.config)
    facts = {k: v for k, v in info.items() if k not in ("identity", "learners", "status")}
    return {
        "title": run.path.resolve().name,
        "info": info,
        "config": config,
        "written": time.strftime("%Y-%m-%d %H:%M %Z"),
        "tables": {
            name: [(key, str(value)[:_LONGEST_SETTING]) for key, value in leaves(table)]
            for name, table in (("Settings", config), ("Versions, hardware and inputs", facts))
        },
    }
