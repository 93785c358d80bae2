"""Whole jobs: what they train, what they record, and what they refuse."""

import shutil

import jax
import ml_dtypes
import numpy as np
import plain
import pytest
from commands import here, outcome, rows, snapshot
from hypothesis import given
from hypothesis import strategies as st
from recording import write_recording

from egolap import wire
from egolap.actors.sampler import Sampler
from egolap.checkpoints import manifest, store
from egolap.config.grpo import RewardConfig
from egolap.config.jobs import PretrainConfig
from egolap.data.mixture import Mixture
from egolap.errors import JobError, UserError
from egolap.pretrain.examples import ExampleMaker
from egolap.rewards.lines import ScoreRow, score_lines
from egolap.runs.records import read_rollouts
from egolap.targets.target import make_target
from egolap.training import sync


def weights_of(location):
    return store.load(manifest.find(location).folder / manifest.WEIGHTS)


def test_pretraining_learns_text_and_actions(sft):
    log = rows(sft)
    assert [row["step"] for row in log] == list(range(1, 121))
    assert log[-1]["heldout_text_loss"] < 0.3 * log[0]["text_loss"]
    assert log[-1]["heldout_flow_loss"] < 0.5 * log[0]["flow_loss"]
    assert here("status", sft)["weights_digest"] == wire.digest(weights_of(sft))


def test_dropouts_have_the_papers_rates(sft):
    dataset, count = Mixture(sft / "data"), 2000
    config, metadata = PretrainConfig(), manifest.find(sft).metadata
    target = make_target(config.target, processor := metadata.processor(dataset), "")
    generators = [np.random.default_rng(index) for index in range(count)]
    batch = ExampleMaker(config, processor, target, dataset).make([dataset.train[0]] * count, generators)
    reasons, supervised = batch.text[:, 0] == processor.tokenizer.marker("reasoning")[0], batch.loss_mask[:, 0]
    np.testing.assert_allclose([reasons.mean(), (reasons & supervised).mean()], [0.5, 0.25], atol=0.03)
    np.testing.assert_allclose(batch.blank.mean(0), [0, 0.1, 0.1], atol=0.02)
    np.testing.assert_allclose((~batch.observations.camera_mask).mean(0), [0, 0.08, 0.08], atol=0.015)
    assert batch.time.mean() == pytest.approx(0.6, abs=0.025)


def test_grpo_trains_the_trunk_and_nothing_else(sft, unbroken):
    before, after = weights_of(sft), weights_of(unbroken())
    assert before.keys() == after.keys()
    for name in before:
        assert (before[name].tobytes() != after[name].tobytes()) == name.startswith("trunk."), name
    log = rows(unbroken())
    assert max(row["sampler_mismatch"] for row in log) < 1e-5
    assert log[0]["kl"] < 1e-9 < log[-1]["kl"]


def test_every_rollout_is_recorded_with_the_reward_of_its_text(unbroken):
    table = read_rollouts(unbroken(1)).to_pylist()
    assert len(table) == 6 * 4 * 8
    assert {(row["step"], row["weights_step"]) for row in table} == {(n, max(0, n - 2)) for n in range(1, 7)}
    assert len({(row["episode"], row["frame"]) for row in table}) == 6 * 4
    for first in range(0, len(table), 8):
        group = table[first : first + 8]
        line = ScoreRow(target=group[0]["target"], completions=[row["completion"] for row in group]).model_dump_json()
        (scored,) = score_lines([line], "", RewardConfig())
        assert [[row[key] for row in group] for key in ("reward", "advantage")] == [
            scored["rewards"],
            scored["advantages"],
        ]


@pytest.mark.slow
def test_grpo_raises_the_held_out_reward(sft, grpo, tmp_path):
    settings = ["steps=120", "fleet.actors=0", "optimizer.learning_rate=1e-3", "checkpoint.every=120"]
    here(*grpo, "--out", tmp_path, *settings)
    before, after = here("eval", sft), here("eval", tmp_path)
    assert after["sampled_cost"] < 0.5 * before["sampled_cost"]
    assert after["valid_sampled_cost"] < 0.9 * before["valid_sampled_cost"]  # not only by fewer invalid strings


@pytest.mark.slow
def test_reasoning_bfloat16_adapters_and_several_passes_resume_exactly(sft, grpo, tmp_path):
    job = [
        *grpo, "fleet.actors=0", "fleet.staleness=2", "sampling.mode=reasoning", "precision=bfloat16", "lora.rank=2",
        "update.passes=2", "update.minibatches=2", "loss.mismatch_cap=2", "optimizer.learning_rate=3e-3",
    ]  # fmt: skip
    here(*job, "--out", tmp_path / "whole")
    here(*job, "--out", tmp_path / "parts", "steps=3")
    here(*job, "--out", tmp_path / "parts")
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")
    assert max(row["clipped_tokens"] for row in rows(tmp_path / "whole")) > 0
    valid = [row["completion"] for row in read_rollouts(tmp_path / "whole").to_pylist() if row["valid"]]
    assert all("Action:" in text for text in valid) and np.mean([text.index("Action:") > 0 for text in valid]) > 0.9
    before, after = weights_of(sft), weights_of(tmp_path / "whole")
    assert np.linalg.matrix_rank(after["trunk.0.up.kernel"] - before["trunk.0.up.kernel"], tol=1e-5) == 2
    np.testing.assert_array_equal(after["trunk.embedding"], before["trunk.embedding"])


def test_a_fork_keeps_its_parents_past_and_changes_the_future(grpo, unbroken, tmp_path):
    parent = unbroken(1)
    job = [*grpo, "fleet.actors=0", "fleet.staleness=1", "--fork", parent / "checkpoints/step-000002"]
    here(*job, "--out", tmp_path / "same")
    assert outcome(tmp_path / "same") == outcome(parent)
    here(*job, "--out", tmp_path / "other", "seed=1", "fleet.staleness=3")
    ours, theirs = outcome(tmp_path / "other")[2], outcome(parent)[2]
    assert [a == b for a, b in zip(ours, theirs, strict=True)] == [True] * 2 + [False] * 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (["seed=1"], "seed is 1, but .* was run with 0"),
        (["loss.kl_weight=0"], "loss.kl_weight is"),
        (["steps=2"], "has reached step 6"),
        (["--data", "nowhere"], "not a prepared set"),
        (["--init", "{run}"], "is not what .* began with"),
    ],
)
def test_a_resume_that_would_alter_the_result_is_refused(grpo, unbroken, change, message):
    run = unbroken()
    before = snapshot(run)
    with pytest.raises(UserError, match=message):
        here(*grpo, "--out", run, *(part.format(run=run) for part in change))
    assert snapshot(run) == before


def test_inputs_that_do_not_fit_are_refused_before_anything_is_written(grpo, tmp_path):
    here(*write_recording(tmp_path / "recording"), "--out", tmp_path / "one-arm")
    for change, message in [
        (["--data", tmp_path / "one-arm"], "does not fit .* one-arm"),
        (["--init", tmp_path], "not a checkpoint"),
        (["sampling.max_tokens=3"], "max_tokens is too small"),
        (["rewards.function=absent:cost"], "cannot load absent:cost"),
        (["--out", tmp_path / "recording"], "is not a run folder"),
    ]:
        with pytest.raises(UserError, match=message):
            here(*grpo, "--out", tmp_path / "run", *change)
    assert not (tmp_path / "run").exists()
    with pytest.raises(UserError, match=r"learner.device is gpu, but JAX cannot open it: .*gpu"):
        here(*grpo, "--out", tmp_path / "run", "fleet.actors=0", "learner.device=gpu")


def test_pretraining_goes_on_from_a_checkpoint_that_fits(sft, tmp_path):
    job = ["pretrain", "smoke", "--init", sft, "--data", sft / "data", "--out", tmp_path, "steps=1"]
    with pytest.raises(UserError, match=r"model\.trunk\.width is 32, not 64"):
        here(*job, "model.trunk.width=64")
    here(*job)
    assert rows(tmp_path)[0]["text_loss"] < 0.3 * rows(sft)[0]["text_loss"]


def test_a_damaged_checkpoint_is_set_aside_and_the_run_is_made_whole(grpo, unbroken, tmp_path, caplog):
    run = shutil.copytree(unbroken(), tmp_path / "moved")
    largest = max(snapshot(run / "checkpoints/step-000006/weights").items(), key=lambda item: len(item[1]))
    largest[0].write_bytes(largest[1][:-10])
    (run / "checkpoints/step-000004/checkpoint.json").write_text("{")
    with pytest.raises(UserError, match="step-000006 is damaged"):
        here("eval", run)
    here(*grpo, "--out", run, "fleet.actors=0")
    assert "resuming from step 2" in caplog.text
    assert len(list(run.glob("checkpoints/damaged-*"))) == 2
    assert outcome(run) == outcome(unbroken())


@given(st.integers(0, 2**32 - 1), st.sampled_from([np.float32, ml_dtypes.bfloat16]), st.floats(0, 1))
def test_weight_deltas_are_lossless_for_any_bits(seed, dtype, changed):
    rng = np.random.default_rng(seed)
    old, other = np.frombuffer(rng.bytes(2 * 600 * np.dtype(dtype).itemsize), dtype).reshape(2, 20, 30)
    new = np.where(rng.random(old.shape) < changed, other, old)
    update = sync.encode(sync.Version(1, {"w": new}), sync.Version(0, {"w": old}))
    assert update.tensors["w"].nbytes <= new.nbytes * (0.3 if changed < 0.02 else 1)
    received = sync.decode(wire.unpack(sync.WeightUpdate, wire.pack(update)), sync.Version(0, {"w": old}))
    assert received.tensors["w"].tobytes() == new.tobytes()


def test_deltas_of_many_blocks_are_lossless_on_threads():
    rng = np.random.default_rng(0)
    masters = {f"w{i}": rng.normal(0, 0.02, 2 * sync.BLOCK + i).astype(np.float32) for i in (0, 3, 9)}
    old, new = (
        sync.Version(step, {name: (w + step * 1e-6).astype(ml_dtypes.bfloat16) for name, w in masters.items()})
        for step in (0, 1)
    )
    update = sync.encode(new, old)
    assert update.digest == wire.digest(new.tensors) != wire.digest(old.tensors)
    assert all(delta.nbytes < new.tensors[name].nbytes / 20 for name, delta in update.tensors.items())
    assert wire.digest(sync.decode(update, old).tensors) == update.digest


def test_a_delta_on_the_wrong_weights_is_caught():
    zeros, ones = (sync.Version(0, {"w": np.full(1000, value, np.float32)}) for value in (0, 1))
    with pytest.raises(JobError, match="digest"):
        sync.decode(sync.encode(sync.Version(1, zeros.tensors), zeros), ones)


@pytest.mark.slow
def test_reuse_changes_no_bit_and_nothing_compiles_after_the_first_step(sft, tmp_path, monkeypatch):
    """The set has under 160 windows, so the second step's are all repeats."""
    job = ["grpo", "smoke", "--init", sft, "--data", sft / "data", "fleet.actors=0", "observations=160", "steps=3"]
    job += ["sampling.batch=40", "update.batch=40", "sampling.group_size=2"]
    kept, compiled, rollout = [], [], Sampler.rollout

    def count(event, *_, **__):
        compiled.extend([len(rows(tmp_path / "kept"))] * (event == "/jax/core/compile/jaxpr_to_mlir_module_duration"))

    monkeypatch.setattr(Sampler, "rollout", lambda self, ask: kept.append(len(self._cache)) or rollout(self, ask))
    jax.monitoring.register_event_duration_secs_listener(count)
    here(*job, "--out", tmp_path / "kept")
    jax.monitoring.unregister_event_duration_listener(count)
    assert set(compiled) - {3} == {0} and kept[-1] == len(Mixture(sft / "data").train) < 160
    here(*job, "--out", tmp_path / "again", "sampling.reuse_gib=0")
    assert kept[-1] == 0 and outcome(tmp_path / "again") == outcome(tmp_path / "kept")


def test_sharing_the_samplers_prefix_gives_the_same_update(grpo, unbroken, tmp_path):
    here(*grpo, "--out", tmp_path, "fleet.actors=0", "fleet.share_prefix=true", "sampling.batch=2", "steps=2")
    found, expected = (
        store.load(manifest.step_folder(run, 2) / "state", ("adam.mu.",)) for run in (tmp_path, unbroken())
    )
    plain.assert_close(found, expected)
