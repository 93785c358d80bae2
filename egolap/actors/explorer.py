"""The actor of RL from task success: it runs whole episodes under one version of the weights, with exploration."""

import functools
import operator
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from egolap import rng
from egolap.actors.requests import EpisodesRequest, ExplorerSettings
from egolap.actors.weights import ActorWeights
from egolap.checkpoints.manifest import Checkpoint
from egolap.data import padding
from egolap.data.observation import ObservationBatch
from egolap.envs.episodes import EnvActions, Episode, follow, run_episodes
from egolap.envs.hosts import Hosts
from egolap.errors import UserError
from egolap.model import exploration, layers, trunk, vision
from egolap.model.exploration import Explored
from egolap.model.layers import Weights
from egolap.robot_io import Processed, RobotIO
from egolap.training.mesh import Mesh
from egolap.training.sync import WeightUpdate
from egolap.trajectories import Decisions, Rollout, Trajectory, join

NOISE_RANGE = 0.3, 1.6  # of `guided.noise`; quiet episodes show what the policy does, and loud ones what it might
SMALL_BATCH = 4  # once so many times fewer episodes are left, the policy runs in a batch that much smaller


class Draw(NamedTuple):
    """A batch of decisions' random numbers."""

    noise: Float[np.ndarray | Array, "B steps size"]  # from which the expert starts
    epsilon: Float[np.ndarray | Array, "B #steps size"]  # that explores
    scored_step: Int[np.ndarray | Array, " B"]


@dataclass(kw_only=True)
class Notes:
    """What is kept of an episode while it runs."""

    rng: np.random.Generator
    noise_scale: float
    features: list[Float[np.ndarray, " features"]]
    actions: list[Float[np.ndarray, " columns"]]
    decisions: list[Decisions]


class PolicyPass(NamedTuple):
    """One call of the policy. Its arrays may have more rows than there were episodes."""

    processed: list[Processed]
    decisions: Decisions
    chunks: Float[np.ndarray, "B steps size"]
    trunk_features: Float[np.ndarray, "B D"] | None


def act(
    settings: ExplorerSettings, weights: Weights, batch: ObservationBatch, draw: Draw
) -> tuple[Explored, Float[Array, "B D"] | None]:
    """Sample an exploring chunk for each observation. A critic without the true state gets the trunk's mean output."""
    model = settings.model
    states, prefix = trunk.run_prefix(model.trunk, weights, vision.observe(model.vision, weights, *batch))
    noise, epsilon, scored_step = map(jnp.asarray, draw)
    if settings.method == "guided":
        explored = exploration.sample_offset(model, weights, prefix, noise, epsilon)
    else:
        explored = exploration.sample_sde(model, settings.noise, weights, prefix, noise, epsilon, scored_step)
    if settings.shapes.privileged:
        return explored, None
    return explored, layers.rms(jnp.mean(states, axis=1, where=prefix.mask[..., None], dtype=jnp.float32))


class Explorer:
    """An actor. It keeps its environments from one request to the next."""

    def __init__(self, settings: ExplorerSettings) -> None:
        start, env = Checkpoint.open(settings.start), settings.env
        self._settings = settings
        self._mesh = Mesh.create("sampler", settings.hardware)
        self._weights = ActorWeights(start, self._mesh, settings.precision)
        self._io = RobotIO(start.metadata, env.embodiment or None, settings.shapes.instruction_tokens)
        self._hosts = Hosts(env.python, env.seconds, start.metadata, training=True)
        self._act = self._mesh.jit(functools.partial(act, settings))
        self._batch_sizes = [max(1, env.batch // SMALL_BATCH) * self._mesh.size, env.batch * self._mesh.size]
        self._policy_seconds = 0.0

    def load(self, update: WeightUpdate) -> None:
        """Take the learner's new weights."""
        self._weights.load(update)

    def rollout(self, request: EpisodesRequest) -> Rollout:
        """Run the requested episodes to their ends."""
        self._policy_seconds = 0.0
        decide = functools.partial(self._decide, request)
        episodes = run_episodes(self._hosts, request.plans, decide, self._batch_sizes[-1])
        finished = [episode for episode in episodes if not episode.error]
        for part in padding.batches(finished, self._batch_sizes[-1]):
            # A truncated episode's last state still has a value.
            self._note_features(part, None if self._settings.shapes.privileged else self._run_policy(part))
        return Rollout(
            trajectories=list(map(self._trajectory, episodes)),
            decisions=join([decision for episode in finished for decision in episode.notes.decisions]),
            simulation_seconds=sum(episode.seconds for episode in episodes),
            policy_seconds=self._policy_seconds,
        )

    def _decide(self, request: EpisodesRequest, episodes: list[Episode]) -> list[EnvActions]:
        for episode in episodes:
            episode.notes = episode.notes or self._new_notes(request.step, request.first + episode.slot)
        ran = self._run_policy(episodes)
        self._note_features(episodes, ran)

        shapes, actions = self._settings.shapes, []
        for row, episode in enumerate(episodes):
            episode.notes.actions.append(ran.chunks[row, : shapes.rows, : shapes.columns].mean(0))
            episode.notes.decisions.append(jax.tree.map(operator.itemgetter(slice(row, row + 1)), ran.decisions))
            answer = self._io.finish(ran.processed[row], ran.chunks[row])
            actions.append(follow(episode, answer, self._settings.env.replan_seconds))
        return actions

    def _run_policy(self, episodes: Sequence[Episode]) -> PolicyPass:
        size = min(size for size in self._batch_sizes if size >= len(episodes))
        processed = [self._io.process(episode.request()) for episode in episodes]
        batch = self._io.batch([each.request for each in processed], [each.prompt for each in processed])
        draw = join([self._draw(episode.notes) for episode in episodes])
        filled = jax.tree.map(operator.itemgetter(padding.padded_indices(len(processed), size)), (batch, draw))
        weights = self._weights.current("vision") | self._weights.current("trunk") | self._weights.current("expert")

        started = time.perf_counter()
        explored, trunk_features = jax.device_get(self._act(weights, *self._mesh.shard_batch(filled)))
        self._policy_seconds += time.perf_counter() - started
        decisions = Decisions(batch, np.asarray(draw.scored_step), explored.latent, explored.mean, explored.sample)
        return PolicyPass(processed, decisions, explored.chunk, trunk_features)

    def _new_notes(self, step: int, index: int) -> Notes:
        generator = rng.generator(self._settings.seed, rng.Stream.EXPLORATION, step, index)
        scale = self._settings.noise * generator.uniform(*NOISE_RANGE)
        return Notes(rng=generator, noise_scale=scale, features=[], actions=[], decisions=[])

    def _draw(self, notes: Notes) -> Draw:
        """One decision's random numbers, as a batch of one."""
        expert = self._settings.model.expert
        noise, epsilon = notes.rng.standard_normal((2, 1, *expert.chunk), np.float32)
        if self._settings.method == "guided":
            epsilon = notes.noise_scale * epsilon[:, :1]
        return Draw(expert.noise * noise, epsilon, notes.rng.integers(expert.denoising_steps, size=1, dtype=np.int32))

    def _note_features(self, episodes: Sequence[Episode], ran: PolicyPass | None) -> None:
        """Note what the critic reads: the task, and then the true state, or else the trunk's and the robot's."""
        tasks, size = self._settings.tasks, self._settings.shapes.features
        for row, episode in enumerate(episodes):
            state, task = episode.latest["privileged"], episode.plan.task
            if ran and ran.trunk_features is not None:
                request, robot, _ = ran.processed[row]
                state = np.concatenate([ran.trunk_features[row], robot.normalise_state(request.state)])
            if not 0 < len(state) <= size - len(tasks) or not np.isfinite(state).all():
                raise UserError(f"{task} must give `privileged` as finite numbers, and no more than at its start")
            features = np.zeros(size, np.float32)
            features[tasks.index(task)] = 1
            features[len(tasks) : len(tasks) + len(state)] = state
            episode.notes.features.append(features)

    def _trajectory(self, episode: Episode) -> Trajectory:
        shapes, latest = self._settings.shapes, episode.latest
        features, actions = ([], []) if episode.error else (episode.notes.features, episode.notes.actions)
        return Trajectory(
            task=episode.plan.task,
            seed=episode.plan.seed,
            success=latest.get("success", False),
            progress=latest.get("progress", 0.0),
            steps=episode.steps,
            terminated=latest.get("terminated", False),
            error=episode.error,
            features=np.array(features, np.float32).reshape(-1, shapes.features),
            actions=np.array(actions, np.float32).reshape(-1, shapes.columns),
            rewards=np.array(episode.rewards, np.float32),
        )
