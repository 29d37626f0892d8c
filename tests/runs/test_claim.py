import shutil

import pytest
from support.builders import changed, final_weights

import reinforge
from reinforge import ReinforgeError, UserError


def test_resuming_without_checkpoints_never_replaces_the_trained_model(job):
    run = reinforge.train(**changed(job, steps=2))
    before = final_weights(run), run.metrics
    shutil.rmtree(run.checkpoints.folder)
    with pytest.raises(UserError, match="start_from="):
        reinforge.train(out=run, resume=True, steps=1)
    assert (final_weights(run), run.metrics) == before


@pytest.mark.parametrize("resume", [False, True])
def test_a_run_that_failed_before_its_first_step_gives_way_to_a_mended_one(job, resume):
    def broken(advantage, *, factor: float = 0.0):
        return advantage / factor

    part = {"objective.credit.mine": broken}
    with pytest.raises(ReinforgeError):
        reinforge.train(**changed(job, part, steps=1))
    assert reinforge.Run(job["out"]).status == "failed"
    mended = changed(job, part, "objective.credit.mine.factor=2", steps=1, resume=resume)
    assert reinforge.train(**mended).status == "finished"
