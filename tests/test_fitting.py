"""Whether a job fits its device."""

import pytest
from commands import egolap, here

from egolap.errors import TooLargeError
from egolap.training import frozen

# As nvidia-smi gives them for an RTX 4090 and an H100, and JAX's default share of that.
OFFERED_GIB = {"gpu-24gb": 0.75 * 24564 / 1024, "gpu-80gb": 0.75 * 81559 / 1024}


@pytest.mark.parametrize("preset", OFFERED_GIB)
def test_the_gpu_presets_are_planned_to_fit(preset):
    assert 8 < here("plan", preset, "--job", "pretrain")["learner_gib_per_device"] < OFFERED_GIB[preset]
    assert 8 < here("plan", preset)["shared_gib_per_device"] < OFFERED_GIB[preset]
    assert here("plan", preset, "--job", "pretrain", "lora.rank=0")["learner_gib_per_device"] > OFFERED_GIB[preset]


def test_a_job_that_cannot_fit_reads_no_weights_and_leaves_its_folder_free(sft, grpo, tmp_path, monkeypatch):
    monkeypatch.setattr(frozen.FrozenWeights, "part", None)
    pretrain = ["pretrain", "smoke", "--data", sft / "data", "--out", tmp_path / "run"]
    with pytest.raises(TooLargeError, match=r"the learner needs about \S+ GiB on each device, and cpu offers \d"):
        here(*pretrain, "model.trunk.mlp_width=1000000000")
    with pytest.raises(TooLargeError, match="the learner needs"):
        here(*grpo, "fleet.actors=0", "learner.memory_gib=0.001", "--out", tmp_path / "run")
    monkeypatch.undo()
    assert here(*pretrain, "steps=1", "validation.every=0")["state"] == "finished"


@pytest.mark.long
def test_an_actor_on_ray_refuses_too(grpo, tmp_path):
    error = egolap(*grpo, "sampler.memory_gib=0.0001", "--out", tmp_path / "run", status=2).stderr
    assert "the sampler needs about" in error and not (tmp_path / "run/run.json").exists()
