import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import plain
import pytest
import torch
from plain import MODEL

from egolap.config.grpo import LossConfig
from egolap.config.hardware import RoleConfig
from egolap.config.jobs import GrpoConfig
from egolap.config.optimizer import OptimizerConfig
from egolap.data.padding import pad
from egolap.learner import gradients, loss
from egolap.model import tree, vision, weights
from egolap.pretrain.trainer import moving_average
from egolap.rollouts import Completions, Group
from egolap.training.mesh import Mesh
from egolap.training.state import ParameterGroup, TrainState

MARKER, TEMPERATURE = [7], 0.7


@functools.cache
def batch(model):
    """Ragged groups from a small alphabet, so that the tree has twins and branches. Each has its own prefix size."""
    host = plain.random_weights(0, model)
    rng, network, cases = np.random.default_rng(0), plain.network(host, model), []
    for cameras, words in [(3, 8), (1, 3), (2, 6)]:
        pixels, prompt = rng.integers(0, 256, (cameras, 12, 12, 3)), rng.integers(3, 150, words).tolist()
        lengths = rng.integers(1, 6, 8)
        tokens = rng.integers(3, 5, (8, 5)) * (np.arange(5) < lengths[:, None])
        now = [plain.logprobs(network, pixels, prompt, MARKER, np.maximum(ids, 3), TEMPERATURE) for ids in tokens]
        sampler, reference = torch.stack(now).detach().numpy() + rng.normal(0, 0.3, (2, 8, 5)).astype(np.float32)
        observation = pixels[None], np.ones((1, cameras), bool), *pad([prompt])
        features = jax.jit(functools.partial(vision.observe, model.vision))(host, *observation).features
        completions = Completions(tokens=tokens, lengths=lengths, finished=lengths > 0)
        group = Group(
            completions=completions, features=np.array(features[0]), prompt=prompt,
            sampler_logprobs=sampler, reference_logprobs=reference,
        )  # fmt: skip
        cases.append((pixels, group))
    return cases, rng.normal(size=(3, 8))


def trunk_of(host):
    return {name: value for name, value in host.items() if name.startswith("trunk.")}


def plain_grpo(model, host, on_policy, cap=0):
    (cases, advantages), network, losses = batch(model), plain.network(host, model), []
    for (pixels, group), group_advantages in zip(cases, advantages, strict=True):
        for g, (length, advantage) in enumerate(zip(group.completions.lengths, group_advantages, strict=True)):
            new = plain.logprobs(
                network, pixels, group.prompt, MARKER, group.completions.tokens[g, :length], TEMPERATURE
            )
            sampler = torch.tensor(group.sampler_logprobs[g, :length])
            reference = torch.tensor(group.reference_logprobs[g, :length])
            weight = (new.detach() - sampler).exp().clamp(max=cap) if cap else 1
            losses.append(plain.grpo_loss(new, new.detach() if on_policy else sampler, reference, advantage, weight))
    (total := torch.stack(losses).mean()).backward()
    return total.item(), plain.gradients(network, trunk_of(host), model)


def our_grpo(model, trained, frozen, microbatches, chunk_tokens, on_policy, **settings):
    config = GrpoConfig(**settings)
    accumulate = functools.partial(gradients.accumulate, model.trunk, config.loss, TEMPERATURE, config.learner.remat)
    accumulate = Mesh.create("learner", config.learner).jit(accumulate)
    pack = functools.partial(tree.pack, MARKER, chunk_tokens=chunk_tokens)
    (cases, advantages), total, value = batch(model), jax.tree.map(np.zeros_like, trained), 0
    for members in microbatches:  # -1 only fills the shape
        groups, group_weights = [cases[i][1] for i in members], (np.array(members) >= 0) / len(cases)
        each = gradients.assemble(groups, advantages[members], group_weights, pack, model.vision)
        total, statistics = accumulate(total, trained, frozen, each, on_policy)
        value += statistics["loss"]
    return value, total


@pytest.mark.parametrize("family", plain.FAMILIES)
@pytest.mark.parametrize(
    ("microbatches", "chunk_tokens", "on_policy", "settings"),
    [
        ([[0, 1, 2]], 384, True, {}),
        ([[0, 1, 2]], 1, False, {}),
        pytest.param([[0, 1, 2]], 200, False, {"learner": {"attention": "fused"}}, marks=pytest.mark.slow),
        ([[0, 1], [2, -1]], 12, True, {"learner": {"remat": True}, "loss": {"mismatch_cap": 1.1}}),
    ],
)
def test_loss_and_gradients_equal_the_plain_method(family, microbatches, chunk_tokens, on_policy, settings):
    model = plain.FAMILIES[family]
    host = plain.random_weights(0, model)
    value, found = our_grpo(model, trunk_of(host), {}, microbatches, chunk_tokens, on_policy, **settings)
    expected_value, expected = plain_grpo(model, host, on_policy, settings.get("loss", {}).get("mismatch_cap"))
    assert value == pytest.approx(expected_value, rel=1e-4)
    plain.assert_close(found, expected)


def test_adapter_gradients_follow_from_the_merged_models():
    host, specs = plain.random_weights(0), weights.trained_by_grpo(MODEL, 2)
    adapters = weights.initialise({name: tensor._replace(std=0.1) for name, tensor in specs.items()}, 0)
    _, found = our_grpo(MODEL, adapters, trunk_of(host), [[0, 1, 2]], 384, True)
    _, merged = plain_grpo(MODEL, weights.merge_adapters(host | adapters), True)
    expected = {}
    for name in {name.rpartition(".")[0] for name in adapters}:
        expected[f"{name}.lora_a"] = merged[f"{name}.kernel"] @ adapters[f"{name}.lora_b"].T
        expected[f"{name}.lora_b"] = adapters[f"{name}.lora_a"].T @ merged[f"{name}.kernel"]
    plain.assert_close(found, expected)


def test_extreme_log_ratios_keep_the_gradient_finite():
    far = np.float32([200, -200, 200, -200])
    tokens = loss.TokenBatch(np.float32([0.5, 0.5, 0, 0]), np.float32([-1, 1, 1, -1]), far, far, -far)
    value, gradient = jax.value_and_grad(lambda x: loss.grpo_loss(LossConfig(), x, tokens, False)[0])(jnp.zeros(4))
    assert np.isfinite(value) and np.isfinite(gradient).all()


def adamw_state(config, start):
    group = ParameterGroup.adamw({name: weights.ParameterSpec(value.shape) for name, value in start.items()}, config)
    mesh = Mesh.create("learner", RoleConfig())
    return TrainState({"all": group}, mesh.shard_weights(start), {}, mesh)


def test_optimizer_equals_torch_and_refuses_a_non_finite_gradient():
    config = OptimizerConfig(learning_rate=0.1, warmup_steps=4, weight_decay=0.1)
    theirs = torch.nn.Parameter(torch.tensor([1.0, -2.0, 3.0]))
    adamw = torch.optim.AdamW([theirs], betas=(0.9, 0.95), weight_decay=0.1)
    state = adamw_state(config, {"w": np.float32([1, -2, 3])})
    for index, gradient in enumerate(np.random.default_rng(0).standard_normal((8, 3), np.float32)):
        theirs.grad, adamw.param_groups[0]["lr"] = torch.tensor(gradient), 0.1 * min(1, (index + 1) / 4)
        torch.nn.utils.clip_grad_norm_([theirs], 1.0)
        adamw.step()
        assert not state.apply({"w": gradient}, 2 * index + 1)["skipped"]
        assert state.apply({"w": np.float32([0, np.inf, 0])}, 2 * index + 2)["skipped"]
    np.testing.assert_allclose(state.weights["w"], theirs.detach(), rtol=1e-5)


def test_muon_evens_the_singular_values_of_a_kernels_step_and_leaves_the_rest_to_adam():
    gradient = np.random.default_rng(0).normal(0.5, 1, (8, 32)).astype(np.float32)
    zeros = dict.fromkeys(["a.kernel", "a.lora_a", "a.lora_b", "embedding"], 0 * gradient)
    config = OptimizerConfig(learning_rate=1, warmup_steps=0, epsilon=1e-15, muon=True, lora_ratio=3)
    state = adamw_state(config, zeros)
    state.apply(dict.fromkeys(zeros, gradient), 1)
    moved = state.weights
    np.testing.assert_allclose(moved["embedding"], -np.sign(gradient), atol=1e-3)
    np.testing.assert_allclose(moved["a.lora_a"], moved["a.kernel"], atol=1e-5)
    np.testing.assert_allclose(moved["a.lora_b"], 3 * moved["a.kernel"], atol=1e-5)
    left, _, right = np.linalg.svd(-np.sign(gradient), full_matrices=False)
    values = left.T @ moved["a.kernel"] @ right.T / (0.2 * 32**0.5)
    np.testing.assert_allclose(values, np.diag(np.diag(values)), atol=1e-3)
    np.testing.assert_allclose(np.diag(values), 1, atol=0.33)  # five iterations get no closer


def test_parameter_groups_update_independently_and_restore_exactly():
    shape, mesh = weights.ParameterSpec((3,)), Mesh.create("learner", RoleConfig())
    config = OptimizerConfig(learning_rate=0.1, warmup_steps=0, weight_decay=0)
    groups = {
        "actor": ParameterGroup.adamw({"a": shape}, config),
        "critic": ParameterGroup(specs={"c": shape}, optimizer=optax.trace(0.5), learning_rate=lambda n: 1 / (n + 1)),
    }
    state = TrainState(groups, {"a": jnp.zeros(3), "c": jnp.zeros(3)}, {}, mesh)
    gradient, broken = np.float32([0.1, -0.2, 0.3]), np.float32([0, np.nan, 0])

    # For a constant gradient Adam moves by the rate. The critic's large gradient is not clipped, nor clips the actor's.
    metrics = state.apply({"a": gradient, "c": 100 * gradient}, 1)
    assert not metrics["skipped"] and metrics["critic_gradient_norm"] == pytest.approx(100 * metrics["gradient_norm"])
    assert state.apply({"a": gradient, "c": broken}, 2)["skipped"]
    np.testing.assert_allclose(state.weights["a"], -0.2 * np.sign(gradient), rtol=1e-4)
    np.testing.assert_allclose(state.weights["c"], -100 * gradient, rtol=1e-6)
    assert state.apply({"a": broken, "c": 100 * gradient}, 3)["skipped"]
    state.apply({"c": 100 * gradient}, 4)
    np.testing.assert_allclose(state.weights["a"], -0.2 * np.sign(gradient), rtol=1e-4)
    np.testing.assert_allclose(state.weights["c"], -100 * gradient * (1 + 1.5 / 2 + 1.75 / 3), rtol=1e-6)

    def contents(state):
        return jax.tree.map(np.array, (state.weights, state.optimizer_arrays()))

    restored = TrainState(groups, *jax.device_put(contents(state)), mesh)
    for each in (state, restored):
        each.apply({"a": gradient[::-1], "c": -gradient}, 5)
    np.testing.assert_equal(contents(restored), contents(state))


def test_average_holds_nothing_of_the_initial_weights():
    average = {"w": 1000.0}
    for step, value in enumerate([1.0, 2.0, 4.0], 1):
        average = moving_average(0.5, average, {"w": value}, step)
    assert average["w"] == pytest.approx((0.25 * 1 + 0.5 * 2 + 4) / 1.75)
