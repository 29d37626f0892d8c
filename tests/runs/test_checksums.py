import pytest
from support.builders import changed, final_weights

import reinforge
from reinforge import UserError


def damage(checkpoint):
    """The size stays the same."""
    file = checkpoint / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-4096] + bytes(4096))


def test_a_run_resumes_from_before_a_damaged_checkpoint(job, tmp_path, caplog):
    job = changed(job, "checkpoint.every=2")
    whole = reinforge.train(**job | {"steps": 5, "out": tmp_path / "whole"})
    damage(reinforge.train(**job).checkpoint(4))
    resumed = reinforge.train(out=job["out"], resume=True, steps=5)
    assert "Checkpoint 4 is damaged" in caplog.text
    assert final_weights(resumed) == final_weights(whole)
    assert resumed.checkpoints.verify(4)


def test_a_sound_checkpoint_is_not_pruned_for_a_damaged_one(job):
    def on_step(row):
        if row["step"] == 3:
            damage(job["out"] / "checkpoints" / "step-000002")

    run = reinforge.train(**changed(job, "checkpoint.every=1", steps=3), on_step=on_step)
    assert run.checkpoints.steps() == [1, 3]


def test_a_damaged_checkpoint_is_never_exported(job, tmp_path):
    run = reinforge.train(**changed(job, "checkpoint.every=2"))
    damage(run.checkpoint(2))
    with pytest.raises(UserError, match=r"no checkpoint 2.*steps 4"):
        reinforge.export(run, tmp_path / "two", checkpoint=2)
    damage(run.checkpoint(4))
    with pytest.raises(UserError, match="Every checkpoint"):
        reinforge.train(out=run, resume=True, steps=5)
