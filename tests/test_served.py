"""The served policy's error, and the choice of a run's best checkpoint by it."""

import shutil

import numpy as np
import pytest
from commands import egolap as command
from commands import here, outcome, rows
from scipy.spatial.transform import Rotation

import egolap
from egolap import control
from egolap.checkpoints import manifest, store
from egolap.data.images import letterbox
from egolap.data.mixture import Mixture
from egolap.evaluation import served
from egolap.language import frames
from egolap.runs import records
from egolap.runs.folder import RunFolder

SMALL_MODEL = [
    "model.vision.keypoints=4", "model.vision.state_token=true", "model.expert.row_scaling=0.8",
    "model.expert.steps=10", "model.expert.noise=0", "model.expert.denoising_steps=2", "flow_samples=2",
    "augmentation.shift=1",
]  # fmt: skip
GRPO = ["grpo", "smoke", "fleet.actors=0", "validation.every=2", "validation.observations=32"]
EXPERT = ["supervised.flow_weight=1", "supervised.batch_size=8"]


@pytest.fixture(scope="session")
def small(once):
    """A checkpoint with all that the small presets add, on a set that is large enough to validate on."""
    arguments = "steps=60", "validation.every=30", "validation.observations=32", "simulated_episodes=12"
    return once("small", "pretrain", "smoke", *arguments, *SMALL_MODEL)


@pytest.fixture(scope="session")
def ruined(once, small):
    """A GRPO run whose expert learns far too fast."""
    return once("ruined", *GRPO, "--init", small, *EXPERT, "supervised.optimizer.learning_rate=1")


def part(location, name):
    return store.load(manifest.find(location, best=False).folder / manifest.WEIGHTS, (f"{name}.",))


def test_errors_of_a_known_motion():
    recorded, ours = np.zeros((2, 30, 2, 7))
    ours[:, 0, :2] = np.outer(np.arange(1, 31), [0.003, 0.004])  # 0.5 cm further off at each step, with one arm
    ours[10:, 1, 5] = np.radians(179)
    recorded[10:, 1, 5] = np.radians(-178)  # 3° apart, across the half turn
    assert served.pose_errors(ours, recorded) == pytest.approx(
        {"error_cm": 0.5 * 5.5 / 2, "chunk_error_cm": 0.5 * 15.5 / 2, "error_deg": 0, "chunk_error_deg": 1.0}
    )
    recorded[20:, 0, 6] = ours[29:, 0, 6] = ours[5:, 1, 6] = 1
    counts = served.gripper_counts(ours, recorded, [False, False])
    assert counts == {"gripper_changes": 1, "caught_changes": 1, "false_changes": 1}


def test_eval_reports_the_error_of_what_a_robot_would_do(small):
    """By another route: `Policy`'s answers, as a controller's targets, against the recording's."""
    policy, heldout = egolap.Policy(small), egolap.load_dataset(small / "data").heldout
    distances, angles, still = [], [], []
    for sample in (heldout[position] for position in heldout.evenly_spaced(8)):
        images = {name: letterbox(jpeg, 48) for name, jpeg in sample.observation.images.items()}
        chunk = policy.infer(sample.instruction, images, sample.state)
        ours, theirs = (control.targets(sample.state, c, "base", 30).reshape(-1, 10) for c in (chunk, sample.actions))
        distances.append(100 * np.linalg.norm(ours[:, :3] - theirs[:, :3], axis=1).reshape(30, 2))
        turns = [Rotation.from_matrix(frames.from_six_d(each[:, 3:9])) for each in (ours, theirs)]
        angles.append(np.degrees((turns[0].inv() * turns[1]).magnitude()))
        still.append(
            100 * np.linalg.norm(theirs.reshape(30, 2, 10)[..., :3] - sample.state.reshape(2, 10)[:, :3], axis=-1)
        )
    found = here("eval", small, "--observations", 8)
    assert found["error_cm"] == pytest.approx(np.mean(np.array(distances)[:, :10]), rel=0.02)
    assert found["chunk_error_cm"] == pytest.approx(np.mean(distances), rel=0.02)
    assert found["chunk_error_deg"] == pytest.approx(np.mean(angles), rel=0.02)
    assert found["still_chunk_error_cm"] == pytest.approx(np.mean(still), rel=1e-3)


def test_scaled_rows_lose_no_motion(small):
    data = Mixture(small / "data")
    processor, sample = manifest.find(small).metadata.processor(data), data.train[3]
    restored = processor.physical_chunk(processor.robots[sample.dataset], processor.actions(sample))
    np.testing.assert_allclose(restored, sample.actions[2::3], atol=1e-6)


def test_validation_has_episodes_of_its_own_and_begins_at_the_start(small, ruined):
    data = Mixture(small / "data", validation_episodes=64)
    train, validation, heldout = (set(each.splits[0].indices) for each in (data.train, data.validation, data.heldout))
    assert validation and len(train) + len(validation) + len(heldout) == len(train | validation | heldout) == 12
    assert set(records.read_rollouts(ruined)["episode"].to_pylist()) <= train
    step = here("status", small)["best_step"]
    before = records.read_columns(records.validation_file(RunFolder(small), step, 32))
    at_start = records.read_columns(records.validation_file(RunFolder(ruined), 0, 32))
    assert set(at_start["episode"]) == validation
    np.testing.assert_allclose(at_start["error_cm"], before["error_cm"], rtol=1e-3)  # by an actor, and by the trainer


def test_pretraining_keeps_its_least_error(small):
    errors = {row["step"]: row["heldout_error_cm"] for row in rows(small) if "heldout_error_cm" in row}
    assert len(errors) == 2 and manifest.find(small).step == min(errors, key=errors.get)


def test_a_run_that_makes_the_policy_worse_serves_its_start(small, ruined, tmp_path):
    assert here("status", ruined)["best_step"] == 0
    assert manifest.find(ruined).weights_digest == manifest.find(small).weights_digest
    assert here("eval", ruined, "--observations", 16)["step"] == 0
    last = here("eval", manifest.step_folder(ruined, 4), "--observations", 16)
    assert last["error_cm"] > 2 * last["start"]["error_cm"]["mean"]

    # A kill may come before the start is kept. With other settings, all must be measured again too.
    shutil.rmtree(shutil.copytree(ruined, tmp_path / "run") / "best")
    assert here(*GRPO, "validation.observations=16", "--out", tmp_path / "run")["best_step"] == 0


@pytest.mark.slow
def test_a_run_that_makes_the_policy_better_serves_its_best(ruined, tmp_path):
    start = manifest.step_folder(ruined, 4)
    here(
        "pretrain", "smoke", "--init", start, "--out", tmp_path, "steps=60", *SMALL_MODEL, "validation.observations=32"
    )
    assert manifest.find(tmp_path).step == 60


def test_with_insulation_the_trunk_is_the_same_with_and_without_the_expert(small, ruined, tmp_path):
    here(*GRPO, "--init", small, "--out", tmp_path)
    np.testing.assert_equal(part(ruined, "trunk"), part(tmp_path, "trunk"))
    start = manifest.find(small).folder
    assert not np.array_equal(part(ruined, "trunk")["trunk.norm"], part(start, "trunk")["trunk.norm"])
    assert not np.array_equal(part(ruined, "expert")["expert.out.kernel"], part(start, "expert")["expert.out.kernel"])
    np.testing.assert_equal(part(tmp_path, "expert"), part(start, "expert"))
    np.testing.assert_equal(part(ruined, "vision"), part(start, "vision"))


@pytest.mark.slow
def test_training_every_part_resumes_on_ray_to_the_same_bits(small, tmp_path):
    everything = ["supervised.text_weight=1", "supervised.insulation=false", "supervised.vision=true"]
    job = [*GRPO, "--init", small, *EXPERT, *everything, "fleet.staleness=1", "sampling.grammar=true"]
    here(*job, "--out", tmp_path / "whole")
    here(*job, "--out", tmp_path / "parts", "steps=2")
    command(*job, "--out", tmp_path / "parts", "steps=4", "fleet.actors=1")
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")
    before, after = part(manifest.find(small).folder, "vision"), part(tmp_path / "whole", "vision")
    assert not np.array_equal(before["vision.colours"], after["vision.colours"])


def test_a_model_that_transformers_lacks_is_not_exported(small, tmp_path):
    with pytest.raises(egolap.UserError, match="no keypoints"):
        here("export", small, "--out", tmp_path / "out")


def test_a_new_look_is_simulated_and_judged_on_its_own_tasks(small, tmp_path):
    look = ["simulated_episodes=3", "simulated_tasks=block-on-plate@teal"]
    here(*GRPO, "--init", small, "--out", tmp_path, "steps=1", "validation.every=0", *look)
    assert Mixture(tmp_path / "data").digest != Mixture(small / "data").digest
    found = here("eval", tmp_path, "--sim", "episodes=1", "workers=0", "max_steps=3")
    assert [row["task"] for row in found["tasks"]] == ["block-on-plate@teal"]
