import jax.numpy as jnp
import numpy as np
import plain
import pytest

from egolap.model import expert, keypoints, trunk

RED, BLUE = [1.0, -1, -1], [-1.0, -1, 1]


@pytest.mark.parametrize("seed", range(3))
def test_a_keypoint_finds_its_colour_on_a_grey_table(seed):
    (row, column), axis = np.random.default_rng(seed).integers(0, 16, 2), np.linspace(-1, 1, 21)
    image = np.zeros((21, 21, 3), np.float32)
    image[row : row + 3, column : column + 5] = RED
    red, blue = keypoints.moments(jnp.array([RED, BLUE]), jnp.asarray(image[None, None]))[0, 0]
    np.testing.assert_allclose(red[:2] / 3, [axis[column + 2], axis[row + 1]], atol=1e-4)
    np.testing.assert_allclose(((red[2:4] + 1) / 4) ** 2 - 1e-3, [axis[:5].var(), axis[:3].var()], atol=1e-4)
    assert red[5] > 2 and blue[5] < -1.9


def test_the_mixing_knows_the_order_of_words_and_ignores_padding():
    tables = jnp.asarray(np.random.default_rng(0).normal(size=(9, 2, 3, 3)), jnp.float32)
    one, other = keypoints.mixing_matrix(tables, jnp.array([[3, 4, 5, 6, 7, 0], [3, 4, 7, 6, 5, 0]]))
    np.testing.assert_allclose(one - other, 4 * 0.5 * (tables[7, 1] - tables[5, 1]), atol=1e-5)
    np.testing.assert_allclose(keypoints.mixing_matrix(tables, jnp.array([[3, 4, 5, 6, 7]]))[0], one, atol=1e-5)


def test_several_draws_against_a_prefix_give_the_mean_of_their_losses():
    rng, model = np.random.default_rng(0), plain.MODEL
    weights = {name: jnp.asarray(value) for name, value in plain.random_weights(0).items()}
    features = rng.normal(size=(2, 3, model.trunk.width)).astype(np.float32)
    inputs = trunk.PrefixInputs(features, np.ones((2, 2), int), np.ones((2, 5), bool))
    prefix = trunk.encode_prefix(model.trunk, weights, inputs)
    actions, *noise = jnp.asarray(rng.normal(size=(4, 2, *model.expert.chunk)), jnp.float32)
    time = jnp.asarray(rng.random((3, 2)), jnp.float32)
    apart = [expert.flow_loss(model, weights, prefix, actions, *draw) for draw in zip(noise, time, strict=True)]
    together = expert.flow_loss(model, weights, prefix, actions, jnp.stack(noise, axis=1), time.T)
    np.testing.assert_allclose(together, np.mean(apart, axis=0), rtol=1e-5)
    assert not np.allclose(apart[0], apart[1], rtol=1e-3)
