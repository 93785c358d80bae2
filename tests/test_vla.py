import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from commands import egolap
from flax import nnx

from egolap.checkpoints import manifest, store
from egolap.data.mixture import Mixture
from egolap.errors import UserError
from egolap.language.tokens import REPEAT_LAST_PROMPT_TOKEN
from egolap.model import decoding, expert, trunk, vision
from egolap.policy import Policy
from egolap.vla import VLA


@pytest.fixture
def vla(sft):
    return VLA.from_checkpoint(sft)


@pytest.fixture(scope="module")
def examples(sft):
    """A batch of observations, and their normalised actions."""
    metadata, data = manifest.find(sft).metadata, Mixture(sft / "data")
    processor = metadata.processor(data)
    samples = [data.train[position] for position in data.train.evenly_spaced(4)]
    batch = processor.batch([processor.observation(sample) for sample in samples])
    return batch, np.stack([processor.actions(sample) for sample in samples]).astype(np.float32)


def assert_same_bits(found, expected):
    jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), found, expected)


def test_the_module_gives_the_bits_of_the_pure_functions(sft, vla, examples):
    (batch, actions), model, rng = examples, vla.metadata.model, np.random.default_rng(0)
    weights = store.load(manifest.find(sft).folder / manifest.WEIGHTS)
    noise, time = rng.standard_normal(actions.shape, np.float32), rng.random(4, np.float32)
    marker, uniforms = jnp.array([7, 9]), rng.random((4, 3, 5), np.float32)
    assert_same_bits(jax.device_get(vla.weights()), weights)
    np.testing.assert_array_equal(vla.trunk.layers[0].q.kernel[...], weights["trunk.0.q.kernel"])
    np.testing.assert_array_equal(vla.expert.action_in.bias[...], weights["expert.in.bias"])

    def pure(weights, batch):
        states, prefix = trunk.run_prefix(model.trunk, weights, vision.observe(model.vision, weights, *batch))
        return (
            (states, prefix.mask),
            expert.integrate(model, weights, prefix, jnp.asarray(noise)),
            expert.flow_loss(model, weights, prefix, *map(jnp.asarray, (actions, noise, time))),
            decoding.decode(model.trunk, weights, prefix, marker, jnp.asarray(uniforms), 1.5),
        )

    def through_module(vla, batch):
        prefix = vla.encode(batch)
        return (
            vla.features(batch),
            vla.sample_actions(prefix, noise),
            vla.flow_loss(prefix, actions, noise, time),
            vla.decode(prefix, marker, uniforms, 1.5),
        )

    assert_same_bits(vla.jit(through_module)(batch), jax.jit(pure)(weights, batch))


@pytest.mark.parametrize("marker", [[7, 9], [REPEAT_LAST_PROMPT_TOKEN]])
def test_teacher_forcing_agrees_with_decoding(vla, examples, marker):
    def both(vla, batch):
        prefix = vla.encode(batch)
        drawn = vla.decode(prefix, marker, np.random.default_rng(0).random((4, 3, 5), np.float32), 1.5)
        return drawn.logprobs, vla.logprobs(prefix, marker, drawn.tokens, jnp.minimum(drawn.lengths, 4), 1.5)

    decoded, forced = vla.jit(both)(examples[0])
    np.testing.assert_allclose(forced[..., :4], decoded[..., :4], atol=1e-4)
    assert np.all(forced[..., 0] < 0) and not forced[..., 4].any()


def test_a_second_load_is_not_compiled_again(sft, vla):
    traces = []
    norm = nnx.jit(lambda vla: traces.append(vla.metadata) or vla.trunk.norm[...].sum())
    assert norm(vla) == norm(VLA.from_checkpoint(sft)) and len(traces) == 1
    norm(VLA(vla.metadata.model_copy(update={"expert_trained": False}), vla.weights()))
    assert [metadata.expert_trained for metadata in traces] == [True, False]


def test_a_user_trains_a_new_head_and_the_expert_and_saves(sft, vla, examples, tmp_path):
    (batch, actions), before, rng = examples, vla.weights(), np.random.default_rng(0)
    noise, time = rng.standard_normal(actions.shape, np.float32), rng.random(4, np.float32)
    vla.value = nnx.Linear(vla.metadata.model.trunk.width, 1, rngs=nnx.Rngs(0))
    trainable = nnx.All(nnx.Param, lambda path, _: path[0] in ("value", "expert"))
    optimizer = nnx.Optimizer(vla, optax.adam(1e-2), wrt=trainable)

    def losses(vla):
        states, mask = vla.features(batch)
        value = vla.value(states.mean(1, where=mask[..., None]))
        parts = jnp.mean((value - 3) ** 2), vla.flow_loss(vla.encode(batch), actions, noise, time).mean()
        return sum(parts), parts

    @nnx.jit
    def step(vla, optimizer):
        gradients, parts = nnx.grad(losses, argnums=nnx.DiffState(0, trainable), has_aux=True)(vla)
        optimizer.update(vla, gradients)
        return parts

    history = np.array([step(vla, optimizer) for _ in range(40)])
    assert np.all(history[-1] < 0.7 * history[0]), history[[0, -1]]
    changed = {name.split(".")[0] for name, weight in vla.weights().items() if np.any(weight != before[name])}
    assert changed == {"expert"}

    vla.save(tmp_path / "tuned")
    assert_same_bits(VLA.from_checkpoint(tmp_path / "tuned").weights(), vla.weights())
    assert Policy(tmp_path / "tuned").metadata == vla.metadata
    start = ["--init", tmp_path / "tuned", "--data", sft / "data", "--out", tmp_path / "run"]
    egolap("grpo", "smoke", *start, "steps=1", "fleet.actors=0")
    np.testing.assert_array_equal(
        VLA.from_checkpoint(tmp_path / "run").expert.action_out.kernel[...], vla.expert.action_out.kernel[...]
    )


def test_mistakes_get_one_line_and_leave_nothing(sft, vla, examples, tmp_path):
    with pytest.raises(UserError, match="float32, bfloat16"):
        VLA.from_checkpoint(sft, "half")
    text_only = VLA(vla.metadata, {name: weight for name, weight in vla.weights().items() if "expert." not in name})
    with pytest.raises(UserError, match="no action expert"):
        text_only.jit(lambda vla: vla.sample_actions(vla.encode(examples[0]), examples[1]))()
    vla.trunk.norm[...] *= np.nan
    with pytest.raises(UserError, match=r"trunk\.norm holds NaN"):
        vla.save(tmp_path / "broken")
    assert not (tmp_path / "broken").exists()
