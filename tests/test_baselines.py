"""The paper's other targets, retrieval, and the grid."""

import dataclasses
import json
import re

import jax
import numpy as np
import pytest
import safetensors.numpy
import tokenizers
from commands import here, rows, snapshot
from hypothesis import given
from hypothesis import strategies as st
from recording import write_recording

from egolap.checkpoints import manifest
from egolap.config import loading
from egolap.config.codecs import FastConfig, OatConfig
from egolap.data import traces
from egolap.data.dataset import Dataset
from egolap.errors import UserError
from egolap.evaluation import retrieval
from egolap.language import grounding
from egolap.language.tokens import Tokenizer
from egolap.sim import camera, demonstrations, demonstrator
from egolap.sim.tabletop import Tabletop
from egolap.targets import autoencoder, codecs, fast, oat

# The orthonormal DCT-II, from its definition.
COSINES = np.cos(np.pi * np.outer(np.arange(30), np.arange(30) + 0.5) / 30) * np.sqrt([[1 / 30]] + [[2 / 30]] * 29)


def smooth(count, columns, seed=0):
    """Chunks within [-1, 1], of four motions that matter less and less."""
    motions = np.cos(np.arange(4)[:, None, None] * (np.linspace(0, 2, 30)[:, None] + np.arange(columns)))
    return np.tensordot(np.random.default_rng(seed).uniform(-1, 1, (count, 4)) * [0.5, 0.25, 0.15, 0.1], motions, 1)


def places(text):
    return np.array(re.findall(r"<loc(\d{4})>", text), int).reshape(-1, 2)


@pytest.mark.parametrize("columns", [7, 14])
def test_fast_loses_only_the_rounding_even_of_chunks_unlike_those_it_was_fitted_to(columns):
    codec = fast.Fast(fast.fit(FastConfig(vocabulary=300), smooth(200, 7)))
    wild = np.random.default_rng(0).uniform(-1, 1, (20, 30, columns))
    chunks = np.concatenate([smooth(20, columns, 1), wild, np.sign(wild), np.ones((1, 30, columns))])
    codes = codec.encode(chunks)
    np.testing.assert_allclose(codec.decode(codes, columns), COSINES.T @ np.rint(10 * COSINES @ chunks) / 10, atol=1e-9)
    assert max(map(len, codes[:20])) < 30 * columns / 4 and max(map(max, codes)) < codec.size <= 300


def test_a_tokenizer_in_the_released_layout_loads_and_its_code_does_not_run(tmp_path):
    """That one is a byte-level BPE over characters, offset by its lowest coefficient."""
    chunks = smooth(100, 7)
    texts = ["".join(chr(int(value) + 354) for value in np.rint(10 * COSINES @ chunk).flat) for chunk in chunks]
    theirs = tokenizers.ByteLevelBPETokenizer()
    theirs.train_from_iterator(texts, vocab_size=400, show_progress=False)
    theirs.save(str(tmp_path / "tokenizer.json"))
    settings = {"scale": 10, "min_token": -354, "vocab_size": 2048, "auto_map": {"AutoProcessor": "code.Processor"}}
    (tmp_path / "processor_config.json").write_text(json.dumps(settings))
    (tmp_path / "code.py").write_text("raise SystemExit")
    codec = codecs.open_codec(tmp_path)
    codes = codec.encode(chunks)
    assert codes == [theirs.encode(text).ids for text in texts]
    np.testing.assert_allclose(codec.decode(codes, 7), COSINES.T @ np.rint(10 * COSINES @ chunks) / 10, atol=1e-9)
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(UserError, match="damaged"):
        codecs.open_codec(tmp_path)


@pytest.mark.long
def test_oats_first_tokens_carry_the_most_and_its_training_resumes_to_the_same_bits(tmp_path, monkeypatch):
    monkeypatch.setattr(oat, "SAVE_EVERY", 250)
    optimizer = ["optimizer.learning_rate=5e-3", "optimizer.decay_steps=400", "optimizer.muon=true"]  # as the presets'
    config = loading.load(OatConfig, "smoke", ["steps=400", "width=32", "batch_size=32", "dropout=0.02", *optimizer])
    whole = oat.train(config, smooth(2000, 14), tmp_path / "state")
    assert oat.train(config, smooth(2000, 14), tmp_path / "state") == whole  # from step 250
    codec, chunks = oat.Oat(whole), smooth(200, 14, 1)
    codes = np.array(codec.encode(chunks))
    assert codec.size == 1920 and codes.shape == (200, 4) and codes.min() >= 0 and codes.max() < 1920
    one, four = (np.mean((codec.decode(codes[:, :kept], 14) - chunks) ** 2) for kept in (1, 4))
    assert four < one < chunks.var(0).mean() / 3
    digits, weights = np.ones((3, 4, 4), np.float32), safetensors.numpy.load(whole[oat.WEIGHTS])
    digits[1, 2:] = digits[2, 1] = 3
    plain, beyond, within = autoencoder.decode(config, *jax.device_put((weights, digits, np.full(3, 2))))
    assert np.abs(beyond - plain).max() < 1e-6 < 1e-3 < np.abs(within - plain).max()


@pytest.mark.parametrize("body", ["robot", "hand"])
def test_projections_and_boxes_agree_with_what_the_simulators_camera_shows(body):
    """A ball's pixels are found by ray casting, which shares nothing with the projection."""
    misses = []
    for seed in range(6):
        lens = demonstrations.demonstrate(world := Tabletop("ball-in-tray", body), seed)[0].lens
        world.reset(seed=seed)
        world._data.qpos[:2] = world._data.qpos[6:8] = 0.9  # the arms are out of the way
        world.step(demonstrator.act(world)[0])
        shown = camera.render(world._model, world._data, "base", 480).geoms == world._model.geom("thing0").id
        now = lens._replace(pose=type(world.head)(*(each[None] for each in world.head)))
        (point,) = traces.project(now, world.things[None, 0, :3])
        misses.append(point * 480 - 0.5 - np.argwhere(shown).mean(0))
        low, high = dict(world.boxes())[f"{world.colours[0]} ball"]
        assert (low < point).all() and (point < high).all() and (high - low < 0.12).all()
    assert np.abs(misses).max() < 0.5  # of 480 pixels


def test_a_specs_lens_gives_traces_of_the_next_second(tmp_path):
    """The camera looks straight down, with the image's top forward, and the hand sinks away from it."""
    lens = "lens={size=[400,300], focal=[200,200], centre=[200,150], fixed=[-0.2,0.1,1.5,3.14159265,0,-1.57079633]}"
    here(*write_recording(tmp_path / "recording"), lens, "cameras.base=wrist", "--out", tmp_path / "set")
    windows = next(Dataset(tmp_path / "set").train.episodes())
    for frame in (0, 7):
        x, y, z = np.transpose([windows[frame + ahead].state[:3] for ahead in (2, 4, 6, 8, 10)])
        expected = np.column_stack([0.5 - (x + 0.2) / (1.5 - z) / 2, 0.5 - (y - 0.1) / (1.5 - z) / 2]) * 1024
        np.testing.assert_allclose(places(windows[frame].trace), expected - 0.5, atol=0.51)


def test_the_composite_and_its_location_bins():
    corners = np.array([[1.5, 1], [0, 0.25]])
    text = grounding.composite("grasp the cup.", grounding.write_boxes([("cup", corners)], (640, 320)), "")
    assert text == "Subtask: grasp the cup. Objects: cup<loc0256><loc0256><loc0768><loc1023>."
    episode = demonstrations.demonstrate(Tabletop("pick-can"), 0)[0]
    behind = dataclasses.replace(episode, positions_m=episode.positions_m + np.diag([0, 0, 5])[1:])
    assert re.fullmatch(r"left(<loc\d{4}>){10}", traces.traces(behind, episode.lens)[0])


def test_retrieval_on_features_with_a_known_answer():
    """Six points on a circle, and the same turned by 40°: each lies nearest to the one before its twin."""
    ours, theirs = (np.exp(1j * np.radians(60 * np.arange(6) + turn)).view(float).reshape(6, 2) for turn in (0, 40))
    twins = np.eye(6, dtype=bool)
    assert retrieval.first_ranks(ours + 50, 3 * theirs - 20, twins).tolist() == [2] * 6
    assert retrieval.first_ranks(ours, theirs, np.roll(twins, -1, 1)).tolist() == [1] * 6
    assert retrieval.first_ranks(0 * ours, theirs, twins).tolist() == [6] * 6  # collapsed features earn nothing
    measures = {"rank": np.array([1, 2, 4, 1]), "direction": np.array([0, 0, 0, 1])}
    found = retrieval.by_direction(measures | {"chance": np.zeros(4), "episode": np.arange(4)})
    assert [(each["r1"].mean(), each["mrr"].mean()) for each in found.values()] == [(1 / 3, 1.75 / 3), (1, 1)]


@given(st.integers(0, 2**32))
def test_ranks_are_those_of_a_sorted_list(seed):
    rng = np.random.default_rng(seed)
    ours, theirs, same = (
        rng.normal(3, 1, (5, 4)),
        rng.normal(-2, 1, (9, 4)),
        np.arange(5)[:, None] % 3 == np.arange(9) % 3,
    )
    expected = []
    for query, right in zip(ours - ours.mean(0), same, strict=True):
        cosines = [query @ each / np.linalg.norm(each) for each in theirs - theirs.mean(0)]
        expected.append(1 + right[np.argsort(cosines)[::-1]].tolist().index(True))
    assert retrieval.first_ranks(ours, theirs, same).tolist() == expected


@pytest.mark.slow
def test_a_run_learns_fast_tokens_outlives_its_codec_and_is_refused_grpo(sft, tmp_path):
    data = ["--data", sft / "data"]
    measured = here("codec", "fast", "smoke", *data, "--out", tmp_path / "codec")
    assert 0 < measured["normalised_error"] < 0.1 / 12**0.5  # that of rounding every coefficient evenly
    job = ["pretrain", "smoke", *data, "--out", tmp_path / "run", "validation.every=0", "flow_weight=0"]
    with pytest.raises(UserError, match="need a codec"):
        here(*job, "target.actions=fast")
    job += ["target.actions=fast", f"target.codec={tmp_path / 'codec'}"]
    here(*job, "steps=1")
    (tmp_path / "codec").rename(tmp_path / "gone")
    here(*job, "steps=30")
    assert rows(tmp_path / "run")[-1]["text_loss"] < rows(tmp_path / "run")[0]["text_loss"] - 1
    with pytest.raises(UserError, match="there is no parser"):
        here("grpo", "smoke", "--init", tmp_path / "run", *data, "--out", tmp_path / "rl")
    assert not (tmp_path / "rl").exists()


@pytest.mark.long
def test_the_grid_trains_compares_and_resumes(tmp_path):
    arms = ["language+ecot+rationale+human", "oat", "in-domain"]
    job = ["grid", "smoke", "--out", tmp_path, "pretrain.simulated_episodes=12", "pretrain.steps=2", "oat.steps=2"]
    job += ["pretrain.validation.every=0", f"grid.arms={','.join(arms)}"]
    result = here(*job)
    assert [arm["name"] for arm in result["arms"]] == arms
    assert ["greedy_cost" in arm for arm in result["arms"]] == [True, False, False]
    assert all(
        0 < arm["human_to_robot_mrr"]["mean"] <= 1 and "interval" in arm["flow_loss"] for arm in result["arms"][1:]
    )
    all_metadata = [manifest.find(tmp_path / "seed-0" / arm).metadata for arm in arms]
    assert [(metadata.actions, len(metadata.embodiments)) for metadata in all_metadata] == [
        ("language", 2),
        ("oat", 1),
        ("none", 1),
    ]
    assert len(Tokenizer(all_metadata[0].tokenizer, all_metadata[0].conventions).encode("<loc0001><loc1023>")) == 2
    alone = here("retrieve", tmp_path / "seed-0/oat", "--data", tmp_path / "data/all.toml", "--observations", 16)
    assert alone["robot_to_human"]["mrr"] == pytest.approx(result["arms"][1]["robot_to_human_mrr"]["mean"])
    before = snapshot(tmp_path)
    assert here(*job) == result
    assert snapshot(tmp_path) == before
