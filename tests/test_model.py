import functools

import jax
import numpy as np
import plain
import pytest
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st
from ours import generate
from plain import MODEL

from egolap.config.hardware import RoleConfig
from egolap.config.jobs import PretrainConfig
from egolap.config.model import EOS, ModelConfig
from egolap.config.supervised import UNAUGMENTED
from egolap.data.observation import ObservationBatch
from egolap.model import decoding, expert, head, tree, weights
from egolap.model.layers import scope
from egolap.pretrain import loss
from egolap.pretrain.examples import Examples
from egolap.training.mesh import Mesh

RNG = np.random.default_rng(0)
HOST = plain.random_weights(0)
HOST["trunk.embedding"][EOS] *= 4  # so that some completions end early
WEIGHTS = jax.device_put(HOST)
MARKER = [7, 9]
# The second observation has a shorter prompt and no middle camera; what lies under its masks is junk.
BATCH = ObservationBatch(
    pixels=RNG.integers(0, 256, (2, 3, 12, 12, 3), np.uint8),
    camera_mask=np.array([[1, 1, 1], [1, 0, 1]], bool),
    prompt=RNG.integers(3, 150, (2, 8)),
    prompt_mask=np.arange(8) < np.array([[8], [5]]),
)
EXAMPLES = Examples(
    observations=BATCH,
    blank=np.zeros((2, 3), bool),
    augmentation_keys=np.zeros((2, 2), np.uint32),
    text=(TEXT := RNG.integers(3, 150, (2, 33)))[:, :-1],
    labels=TEXT[:, 1:],
    loss_mask=(np.arange(32) >= np.array([[0], [4]])) & (np.arange(32) < np.array([[32], [11]])),
    actions=RNG.standard_normal((2, 30, 14), np.float32),
    noise=RNG.standard_normal((2, 30, 14), np.float32),
    time=np.array([0.31, 0.77], np.float32),
)


def unpadded(b):
    return BATCH.pixels[b][BATCH.camera_mask[b]], BATCH.prompt[b][BATCH.prompt_mask[b]].tolist()


@pytest.fixture(scope="module")
def network():
    return plain.network(HOST)


@functools.cache
def sampled(temperature):
    uniforms = np.random.default_rng(1).random((2, 12, 6), np.float32)
    uniforms[:, 0] = decoding.GREEDY
    uniforms[:, 2], uniforms[:, 3, :3] = uniforms[:, 1], uniforms[:, 1, :3]  # a twin, and a branch
    return jax.jit(functools.partial(generate, MODEL, MARKER, temperature=temperature))(WEIGHTS, BATCH, uniforms)


@pytest.mark.parametrize(("temperature", "chunk_tokens"), [(1.0, 14), (1.5, 200)])
def test_cached_decoding_and_the_tree_agree_with_transformers(network, temperature, chunk_tokens):
    prefix, drawn = sampled(temperature)
    tokens, logprobs, lengths, finished = jax.device_get(drawn)
    assert finished.any() and not finished.all()
    packed = tree.pack(MARKER, tokens, lengths, chunk_tokens)
    scored = jax.jit(functools.partial(tree.score, MODEL.trunk, temperature=temperature))(WEIGHTS, prefix, packed)
    for b, g in np.ndindex(lengths.shape):
        completion = tokens[b, g, : lengths[b, g]]
        assert EOS not in completion[:-1] and (completion[-1] == EOS) == finished[b, g]
        expected = plain.logprobs(network, *unpadded(b), MARKER, completion, temperature).detach().numpy()
        expected = np.pad(expected, (0, 6 - len(expected)))
        np.testing.assert_allclose(logprobs[b, g], expected, atol=1e-4, rtol=0)
        np.testing.assert_allclose(scored[b, g], expected, atol=1e-4, rtol=0)
    greedy = tokens[0, 0, : lengths[0, 0]].tolist()
    logits = plain.forward(network, *unpadded(0), MARKER + greedy).logits[0, -len(greedy) - 1 : -1]
    assert logits.argmax(-1).tolist() == greedy


def test_merging_rows_changes_no_completion():
    """Few distinct numbers make twins that part later. Rows grow from one to over half the group, and then finish."""
    uniforms = np.random.default_rng(4).choice(np.float32([0.004, 0.2, 0.4, 0.6, 0.8, 0.95]), (2, 64, 12))
    uniforms[:, :, 1] = np.where(uniforms[:, :, 1] < 0.5, 0.3, 0.8)
    merged, apart = (
        jax.jit(functools.partial(generate, MODEL, MARKER, merge=merge))(WEIGHTS, BATCH, uniforms)[1]
        for merge in (True, False)
    )
    live = [
        max(len({tuple(row[:t]) for row in group.tolist() if EOS not in row[:t]}) for group in apart.tokens)
        for t in range(12)
    ]
    assert len(set(np.digitize(live, [8, 20, 40], right=True))) == 4 and apart.finished.any(), live
    np.testing.assert_array_equal(merged.tokens, apart.tokens)
    np.testing.assert_allclose(merged.logprobs, apart.logprobs, atol=1e-4)


def test_draws_follow_the_softmax_and_never_pick_an_impossible_token():
    logits = np.random.default_rng(2).normal(size=300).astype(np.float32)
    logits[:3] = logits[128:256] = logits[-5:] = -1e4
    uniforms = np.append(np.random.default_rng(3).random(40_000, np.float32), np.float32([0, 1 - 2**-24]))
    tokens, _ = jax.jit(decoding.draw)(logits[None], np.zeros(len(uniforms), int), uniforms)
    counts, chances = np.bincount(tokens, minlength=300), scipy.special.softmax(logits.astype(float))
    assert not counts[chances == 0].any()
    assert scipy.stats.chisquare(counts[chances > 0], len(uniforms) * chances[chances > 0]).pvalue > 0.01


@given(st.lists(st.lists(st.integers(3, 5), min_size=1, max_size=5), min_size=1, max_size=20), st.integers(1, 200))
def test_each_token_is_predicted_once_from_exactly_its_own_history(completions, chunk_tokens):
    tokens, lengths = np.array([[c + [0] * (5 - len(c)) for c in completions]]), np.array([list(map(len, completions))])
    packed = tree.pack(MARKER, tokens, lengths, chunk_tokens)
    fed, depths, ends, nodes = (part[0, : packed.used[0]] for part in packed.chunks)
    np.testing.assert_array_equal((nodes >= 0).sum(0), np.arange(5) < lengths[0, :, None])
    for chunk, g, t in zip(*np.nonzero(nodes >= 0), strict=True):
        row, slot = divmod(nodes[chunk, g, t], fed.shape[-1])
        seen = [i for i in range(slot + 1) if slot < ends[chunk, row, i]]
        assert fed[chunk, row, seen].tolist() == MARKER + completions[g][:t]
        assert depths[chunk, row, seen].tolist() == list(range(len(seen)))


def test_shared_beginnings_are_computed_once():
    tokens = np.array([[[3, 4, 5, 1]] * 30 + [[3, 4, 6, 1]] * 34])
    packed = tree.pack([7], tokens, np.full((1, 64), 4), 384)
    assert (packed.chunks.ends > 0).sum() == 5  # 7, 3, 4, and then 5 or 6


def plain_velocity(network, b, noisy, time):
    cache = plain.forward(network, *unpadded(b), [], use_cache=True).past_key_values
    return plain.velocity(HOST, cache.layers, noisy, time)


def test_ten_euler_steps_from_the_prefix_alone(network):
    actions = jax.jit(functools.partial(expert.integrate, MODEL))(WEIGHTS, sampled(1.0)[0], EXAMPLES.noise)
    for b, x in enumerate(EXAMPLES.noise):
        for time in np.linspace(1, 0.1, 10):
            x = x - 0.1 * plain_velocity(network, b, x, time)
        np.testing.assert_allclose(actions[b], x, atol=1e-3)


@pytest.mark.parametrize("large", [False, True])
def test_pretraining_loss_and_knowledge_insulation(network, large, monkeypatch):
    """A large model has remat, fused attention and a head in blocks."""
    monkeypatch.setattr(head, "BLOCK_ROWS", 40 if large else 150)
    config = PretrainConfig(batch_size=2, augmentation=UNAUGMENTED)
    mesh = Mesh.create("learner", RoleConfig(attention="fused" if large else "plain"))
    accumulate = mesh.jit(functools.partial(loss.accumulate, MODEL, config, large))
    zeros = jax.tree.map(np.zeros_like, HOST)
    found, metrics = accumulate(zeros, WEIGHTS, EXAMPLES)

    text, flow = 0, 0
    for b, (actions, noise, time) in enumerate(zip(*EXAMPLES[-3:], strict=True)):
        logprobs = plain.logprobs(network, *unpadded(b), TEXT[b, :1], TEXT[b, 1:])
        text -= logprobs[torch.tensor(EXAMPLES.loss_mask[b])].mean() / 2
        flow += (
            np.mean((plain_velocity(network, b, (1 - time) * actions + time * noise, time) - noise + actions) ** 2) / 2
        )
    np.testing.assert_allclose([metrics["text_loss"], metrics["flow_loss"]], [text.item(), flow], rtol=1e-4)

    # Outside the expert, the gradient is that of the text loss alone. A key's bias has none, in any softmax.
    network.zero_grad()
    (0.8 * text).backward()
    names = [name for name in HOST if not name.startswith(("expert.", "vision.patch.kernel")) and ".k.bias" not in name]
    plain.assert_close({name: found[name] for name in names}, plain.gradients(network, names))
    assert all(np.any(gradient) for gradient in scope(found, "expert").values())

    # The expert sees the prompt, but not the target.
    assert accumulate(zeros, WEIGHTS, EXAMPLES._replace(text=TEXT[:, 1:]))[1]["flow_loss"] == metrics["flow_loss"]
    other = EXAMPLES._replace(observations=BATCH._replace(prompt=BATCH.prompt[::-1]))
    assert accumulate(zeros, WEIGHTS, other)[1]["flow_loss"] != metrics["flow_loss"]


def test_without_insulation_the_flow_loss_trains_the_trunk():
    config = PretrainConfig(batch_size=2, augmentation=UNAUGMENTED, insulation=False, text_weight=0)
    accumulate = jax.jit(functools.partial(loss.accumulate, MODEL, config, False, jax.tree.map(np.zeros_like, HOST)))
    name = "vision.projector.kernel"
    gradient = accumulate(WEIGHTS, EXAMPLES)[0][name]
    nudge = 0.01 * gradient / np.linalg.norm(gradient)
    up, down = (accumulate(WEIGHTS | {name: WEIGHTS[name] + each}, EXAMPLES)[1]["loss"] for each in (nudge, -nudge))
    assert up - down == pytest.approx(0.02 * np.linalg.norm(gradient), rel=0.02)


def test_default_sizes_are_paligemmas():
    layout = weights.parameter_specs(ModelConfig())
    assert weights.count(scope(layout, "vision")) == 414_803_696
    assert weights.count(scope(layout, "trunk")) == 2_508_531_712
    assert weights.count({k: v for k, v in scope(layout, "expert").items() if "norm" in k}) == 116_505_600


def test_ragged_completions_leave_few_gaps():
    rng = np.random.default_rng(0)
    packed = tree.pack([7], rng.integers(3, 8000, (1, 256, 96)), rng.integers(1, 97, (1, 256)), 384)
    assert (packed.chunks.ends[0, : packed.used[0]] > 0).mean() > 0.88
