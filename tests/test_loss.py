"""The GRPO objective, against numbers worked out by hand."""

import jax
import numpy as np
import pytest

from egolap.config.grpo import LossConfig
from egolap.learner import loss

# Three tokens and one of padding, as probabilities.
NOW = np.log(np.float32([0.6, 0.2, 0.4, 0.9]))
TOKENS = loss.TokenBatch(
    loss_weights=np.float32([0.25, 0.25, 0.5, 0]),
    advantages=np.float32([2, 2, -1, 7]),
    sampler_logprobs=np.log(np.float32([0.1, 0.8, 0.4, 0.1])),
    reference_logprobs=np.log(np.float32([0.6, 0.4, 0.2, 0.1])),
    old_logprobs=np.log(np.float32([0.4, 0.4, 0.4, 0.1])),
)


def test_the_surrogate_clips_only_what_would_gain():
    ratios, advantages = np.float32([1.5, 0.5, 1.5, 0.5, 1.1]), np.float32([2, 2, -2, -2, 2])
    np.testing.assert_allclose(loss.surrogate(np.log(ratios), advantages, 0.2), [2.4, 1, -3, -1.6, 2.2], rtol=1e-6)


def test_k3_is_the_ratio_less_one_less_its_log():
    np.testing.assert_allclose(loss.k3(NOW[:3], TOKENS.reference_logprobs[:3]), [0, 0.306853, 0.193147], atol=1e-6)


@pytest.mark.parametrize(
    ("on_policy", "cap", "gain", "slopes", "clipped"),
    [
        # Ratios 1.5, 0.5 and 1 give gains 2.4 (clipped, so flat), 1 and -1.
        (False, 0, 0.35, [0, 0.25, -0.5], 0.25),
        # The same, weighted by old / sampler: 4 (capped at 3), 0.5 and 1.
        (False, 3, 1.425, [0, 0.125, -0.5], 0.25),
        # Every ratio is 1, so the gains are the advantages.
        (True, 0, 0.5, [0.5, 0.5, -0.5], 0),
        # The same, weighted by now / sampler: 6 (capped at 3), 0.25 and 1. The weights carry no gradient.
        (True, 3, 1.125, [1.5, 0.125, -0.5], 0),
    ],
)
def test_the_loss_its_statistics_and_its_gradient(on_policy, cap, gain, slopes, clipped):
    config = LossConfig(kl_weight=0.1, mismatch_cap=cap)
    gradient, statistics = jax.grad(lambda x: loss.grpo_loss(config, x, TOKENS, on_policy), has_aux=True)(NOW)
    kl, kl_slopes = 0.173287, np.array([0, -0.25, 0.25])  # share × (1 - reference / now)
    mismatch = 0.794513  # (ln 6 + ln 4) / 4
    expected = {"loss": 0.1 * kl - gain, "kl": kl, "clipped_tokens": clipped, "sampler_mismatch": mismatch}
    assert {name: float(value) for name, value in statistics.items()} == pytest.approx(expected, abs=1e-5)
    np.testing.assert_allclose(gradient, [*(0.1 * kl_slopes - slopes), 0], atol=1e-5)
