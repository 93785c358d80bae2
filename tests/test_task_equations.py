"""The equations of RL from task success, against closed forms and values worked out by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from egolap.algorithms import curriculum
from egolap.algorithms.replay import sample_episodes
from egolap.algorithms.task_rl import group_advantages, reward_scale
from egolap.config.task_rl import GuidedConfig, TaskRlConfig, TrainingEnvironmentConfig
from egolap.errors import UserError
from egolap.learner import critic, guided, returns
from egolap.learner.flow_ppo import ppo_losses
from egolap.model import exploration
from egolap.trajectories import Trajectory, transitions_of


def episode(rewards, terminated=True, task="a", seed=0, success=False):
    count = len(rewards)
    outcome = {"success": success, "progress": 0, "steps": count, "terminated": terminated, "error": ""}
    arrays = {"features": np.arange(count + 1.0)[:, None], "actions": np.zeros((count, 1))}
    return Trajectory(task=task, seed=seed, rewards=np.array(rewards, np.float32), **outcome, **arrays)


def test_gae_bootstraps_a_truncated_episode_and_not_a_terminated_one():
    both = transitions_of([episode([0, 0, 2]), episode([2, 0], terminated=False)], reward_scale=2)
    assert both.next_features[:, 0].tolist() == [1, 2, 3, 1, 2]
    values, next_values = np.array([0.5, 0.6, 0.8, 0.3, 0.2]), np.array([0.6, 0.8, 99, 0.2, 0.4])
    errors = returns.td_errors(both, values, next_values, 0.9)
    np.testing.assert_allclose(errors, [0.04, 0.12, 0.2, 0.88, 0.16], atol=1e-6)
    # 0.04 + 0.45 × (0.12 + 0.45 × 0.2), and 0.88 + 0.45 × 0.16
    np.testing.assert_allclose(returns.gae(both, errors, 0.9, 0.5), [0.1345, 0.21, 0.2, 0.952, 0.16], atol=1e-6)
    discounted = values + returns.gae(both, errors, 0.9, 1.0)
    np.testing.assert_allclose(discounted, [0.81, 0.9, 1, 1 + 0.81 * 0.4, 0.9 * 0.4], atol=1e-6)
    assert returns.explained_variance(np.array([0.0, 2]), np.array([0.5, 1.5])) == 0.75


def test_flow_sde_has_the_published_step_and_its_log_prob():
    rng = np.random.default_rng(0)
    x, velocity, sample = rng.standard_normal((3, 5, 4, 6), np.float32)
    time = np.array([1, 0.8, 0.6, 0.4, 0.2], np.float32)
    found = exploration.sde_step(jnp.asarray(x), jnp.asarray(velocity), jnp.asarray(time), 5, 0.5)
    stds = np.array([0.5, 0.44721, 0.27386, 0.18257, 0.11180])[:, None, None]
    np.testing.assert_allclose(found.std, stds, atol=1e-5)
    # πRL writes the mean as a mix of the predicted action and the predicted noise.
    t = time[:, None, None]
    mean = (1.2 - t) * (x - t * velocity) + (t - 0.2 - stds**2 / (2 * t)) * (x + (1 - t) * velocity)
    np.testing.assert_allclose(found.mean, mean, atol=1e-4)
    expected = scipy.stats.norm.logpdf(sample, mean, stds)[:, :2, :3].sum((1, 2))
    np.testing.assert_allclose(exploration.logprob(found, jnp.asarray(sample), 2, 3), expected, rtol=1e-3)


def test_flow_sde_keeps_the_flows_marginals():
    """For actions from N(2, 0.5²), the velocity has a closed form."""
    rng, steps = np.random.default_rng(0), 200
    x, step = rng.standard_normal((4000, 1, 1), np.float32), jax.jit(exploration.sde_step, static_argnums=(3, 4))
    for t in 1 - np.arange(steps) / steps:
        velocity = (t - 0.25 * (1 - t)) / (t**2 + 0.25 * (1 - t) ** 2) * (x - 2 * (1 - t)) - 2
        mean, std = step(x, velocity.astype(np.float32), np.full(len(x), t, np.float32), steps, 0.7)
        x = np.asarray(mean + std * rng.standard_normal(x.shape, np.float32))
    assert (x.mean(), x.std()) == pytest.approx((2, 0.5), abs=0.025)


def test_ppo_clips_on_both_sides():
    ratios, advantages = np.array([1.1, 1.5, 0.5, 0.5, 1.5, 9]), jnp.array([2.0, 2, 2, -2, -2, -2])
    found = ppo_losses(jnp.log(ratios), advantages, 0.2)
    np.testing.assert_allclose(found["loss"], [-2.2, -2.4, -1, 1.6, 3, 6], rtol=1e-6)
    assert found["clipped"].tolist() == [0, 1, 1, 1, 1, 1]


def test_an_improvement_follows_the_critics_slope_for_a_limited_way(monkeypatch):
    monkeypatch.setattr(critic, "value", lambda _, features: features.T)
    monkeypatch.setattr(critic, "advantage", lambda _, features, actions: (actions @ jnp.array([0.03, -0.04]))[None])
    values, epsilon = jnp.array([[0.8], [-0.3], [0.0]]), jnp.ones((3, 4, 2))
    found = guided.improvement(GuidedConfig(noise=0.1, gain=100), {}, values, jnp.zeros((3, 2)), epsilon)
    np.testing.assert_allclose(found, [[0.03, -0.04], [0.06, -0.08], [0.09, -0.12]], rtol=1e-5)


def test_advantages_are_standardised_within_each_layout():
    totals = {("a", 0): [1, 0, 0, 0], ("b", 0): [1, 1], ("a", 1): [-5, -7]}
    episodes = [episode([0, total], task=task, seed=seed) for (task, seed), own in totals.items() for total in own]
    np.testing.assert_allclose(group_advantages(episodes), [3**0.5, *[-(3**-0.5)] * 3, 0, 0, 1, -1], rtol=1e-6)
    assert (reward_scale(episodes), reward_scale([episode([0])])) == (7, 1)


def test_failing_tasks_get_more_episodes_and_stuck_ones_less_time():
    history = [episode([0] * steps, task="easy", success=True) for steps in [10, 12, 12, 12, 12, 12, 30] * 2]
    history += [episode([0], task="easy")] * 4 + [episode([0], task="hard")] * 14
    history += [episode([0] * 60, task="hard", success=True)] * 4
    config = TrainingEnvironmentConfig(focus=0.5, patience=1.5, max_steps=70)
    plans = curriculum.plan_episodes(config, ["easy", "hard"], history, 40, np.random.default_rng(0))
    # With one failure and one success added, the rates are 5/20 and 15/20. The shares are 0.25 + 0.05 and 0.25 + 0.45.
    assert sorted((plan.task, plan.max_steps) for plan in plans) == [("easy", 18)] * 12 + [("hard", 70)] * 28
    assert len({plan.seed for plan in plans}) == 40 and min(plan.seed for plan in plans) >= 3_000_000


@given(st.lists(st.floats(0.01, 1), min_size=1, max_size=9), st.integers(1, 99), st.floats(0, 0.999))
def test_each_task_gets_its_share_to_within_one_episode(weights, count, offset):
    shares = np.array(weights) / sum(weights)
    counts = np.bincount(curriculum.systematic_sample(shares, count, offset), minlength=len(shares))
    assert np.abs(counts - count * shares).max() <= 1 + 1e-9


def test_replay_draws_whole_episodes_within_its_budget():
    episodes = [episode([0] * 3, seed=seed) for seed in range(20)]
    drawn = [[each.seed for each in sample_episodes(episodes, 10, np.random.default_rng(i))] for i in range(99)]
    assert {len(set(seeds)) for seeds in drawn} == {3} and {seed for seeds in drawn for seed in seeds} == set(range(20))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"steps": 5}, "unknown key 'steps'"),
        ({"sim": {"tasks": "pick"}}, "unknown key 'sim.tasks'"),
        ({"method": "group", "episodes_per_step": 12}, "multiple of ppo.group_size"),
        ({"lora": {"rank": 2}}, "train=trunk"),
        ({"learner": {"devices": 3}}, "update.batch must be a multiple"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, reason):
    with pytest.raises(UserError, match=reason):
        TaskRlConfig.parse(settings, "test")


@pytest.mark.parametrize(("anchor", "reached"), [(0.0, 60.0), (0.25, 4.0), (1.0, 1.0)])
def test_an_anchor_bounds_how_far_a_steady_offset_leads(anchor, reached):
    rng = np.random.default_rng(0)
    chunks = start = rng.normal(size=(3, 4, 7))
    offsets = rng.normal(size=(3, 5))
    for _ in range(60):
        chunks = guided.anchored_targets(chunks, start, offsets, anchor)
    np.testing.assert_allclose(
        chunks - start, np.pad(reached * offsets, [(0, 0), (0, 2)])[:, None].repeat(4, 1), atol=1e-6
    )
