"""RL from task success: actors run whole episodes, and the action expert learns from the environment's reward."""

import collections
import functools
import logging
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from egolap import rng
from egolap.actors.explorer import Explorer
from egolap.actors.requests import EpisodesRequest, ExplorerSettings
from egolap.algorithms import curriculum
from egolap.algorithms.base import Algorithm, Experience, RunContext
from egolap.algorithms.replay import Replay, sample_episodes
from egolap.benchmarks import catalogue
from egolap.checkpoints.manifest import Checkpoint, ModelMetadata
from egolap.cluster.workers import Role
from egolap.config.task_rl import TaskRlConfig
from egolap.data.mixture import Mixture
from egolap.envs import video
from egolap.envs.probe import probe
from egolap.errors import UserError
from egolap.learner.expert_objective import ExpertSettings
from egolap.learner.flow_ppo import FlowPpoObjective
from egolap.learner.guided import GuidedObjective
from egolap.learner.objective import Objective
from egolap.rewards import equations
from egolap.runs import failures
from egolap.runs.folder import Row
from egolap.sim import tasks
from egolap.trajectories import Decisions, Rollout, TaskBatch, Trajectory, join, transitions_of

HISTORY_STEPS = 100  # from which tasks are judged, and the size of rewards
log = logging.getLogger(__name__)


class TaskRl(Algorithm[TaskRlConfig]):
    PROGRESS = ("episodes", "success")

    def __init__(self, run: RunContext[TaskRlConfig]) -> None:
        super().__init__(run)
        config = self.config
        self._tasks = tasks.select(config.env.tasks)
        self._shapes, unrepeatable = probe(config.env, run.metadata, config.critic.privileged)
        if unrepeatable:
            log.warning("%s differs between two tries with one seed, so this run is not exact", unrepeatable[0])
        length = max(HISTORY_STEPS, config.critic.replay_steps)
        self._replay = Replay(run.folder, self._shapes, length, config.fleet.staleness)

    @classmethod
    def needs_data(cls, config: TaskRlConfig) -> bool:
        return config.supervised.is_on

    @classmethod
    def check(cls, config: TaskRlConfig, data: Mixture | None, start: Checkpoint, trained_on: bool) -> None:
        if not start.metadata.has_expert:
            raise UserError(f"{start.folder} has no action expert that was trained; run `egolap pretrain --init` on it")
        if data:
            start.metadata.processor(data, trained_on)  # refuses another robot's demonstrations
        elif config.data:
            raise UserError("rl reads data only as demonstrations; set supervised.flow_weight, or leave --data out")
        # A benchmark's tasks are slow to load, and one of them shows whether it is installed and suits the start.
        names = tasks.select(config.env.tasks)
        by_source = {name.partition(":")[0] if catalogue.benchmark_of(name) else name: name for name in names}
        probe(config.env.model_copy(update={"tasks": [*by_source.values()]}), start.metadata, config.critic.privileged)

    @classmethod
    def metadata(cls, config: TaskRlConfig, start: ModelMetadata) -> ModelMetadata:
        steps = config.denoising_steps or start.model.expert.denoising_steps
        expert = start.model.expert.model_copy(update={"denoising_steps": steps})
        return start.model_copy(update={"model": start.model.model_copy(update={"expert": expert})})

    def actor(self) -> Role:
        config = self.config
        settings = ExplorerSettings(
            start=str(self.run.folder.start),
            model=self.run.metadata.model,
            env=config.env,
            tasks=self._tasks,
            shapes=self._shapes,
            method=config.method,
            noise=config.guided.noise if config.method == "guided" else config.ppo.noise,
            precision=config.precision,
            seed=config.seed,
            hardware=config.sampler,
        )
        return Role(Explorer, (settings,))

    def objective(self) -> tuple[type[Objective], Any]:
        settings = ExpertSettings(
            config=self.config,
            shapes=self._shapes,
            data=str(self.run.data.location) if self.run.data else "",
            data_seed=self.run.folder.info().data_order.seed,
        )
        return GuidedObjective if self.config.method == "guided" else FlowPpoObjective, settings

    def requests(self, step: int) -> list[EpisodesRequest]:
        """Plans from the steps that had ended when these weights were published, so that a resume plans the same."""
        config = self.config
        history = self._replay.up_to(config.fleet.sampled_version(step), HISTORY_STEPS)
        generator = rng.generator(config.seed, rng.Stream.LAYOUTS, step, 0)
        count = config.episodes_per_step // config.group_size
        layouts = curriculum.plan_episodes(config.env, self._tasks, history, count, generator)
        plans, size = [plan for plan in layouts for _ in range(config.group_size)], config.env.episodes_per_request
        return [EpisodesRequest(step=step, first=i, plans=plans[i : i + size]) for i in range(0, len(plans), size)]

    def experience(self, step: int, version: int, results: Sequence[Rollout]) -> Experience:
        config = self.config
        episodes = [episode for result in results for episode in result.trajectories]
        self._replay.add(step, episodes)
        fresh, replayed = self._replay.up_to(step, 1), []
        if config.method != "group":
            generator = rng.generator(config.seed, rng.Stream.REPLAY, step, 0)
            earlier = self._replay.up_to(step - 1, config.critic.replay_steps - 1)
            replayed = sample_episodes(earlier, config.critic.replay_decisions, generator)
        batch = TaskBatch(
            decisions=join([result.decisions for result in results]),
            transitions=transitions_of(fresh + replayed, reward_scale(self._replay.up_to(step, HISTORY_STEPS))),
            group_advantages=np.repeat(group_advantages(fresh), [len(episode.rewards) for episode in fresh]),
        )
        return Experience(batch=batch, record=functools.partial(self._record, step, version, results, batch.decisions))

    def _record(self, step: int, version: int, results: Sequence[Rollout], decisions: Decisions) -> Row:
        episodes = [episode for result in results for episode in result.trajectories]
        self._replay.write(step, version, episodes)
        self._film_a_failure(step, episodes, decisions)
        for each in episodes:
            if each.error:
                log.warning("%s broke twice with the seed %d, and is left out: %s", each.task, each.seed, each.error)
        finished = [each for each in episodes if not each.error]
        return {
            "episodes": step * self.config.episodes_per_step,
            "success": statistics.fmean(each.success for each in finished),
            "reward": statistics.fmean(each.total_reward for each in finished),
            "episode_steps": statistics.fmean(each.steps for each in finished),
            "truncated": statistics.fmean(not each.terminated for each in finished),
            "given_up": len(episodes) - len(finished),
            "decisions": len(decisions.mean),
            "simulation_seconds": sum(result.simulation_seconds for result in results),
            "policy_seconds": sum(result.policy_seconds for result in results),
        }

    def _film_a_failure(self, step: int, episodes: Sequence[Trajectory], decisions: Decisions) -> None:
        """Keep what the policy saw in one failed episode. Requests are shuffled, so every task has its turn."""
        first = 0
        for episode in episodes:
            frames = decisions.observations.pixels[first : first + len(episode.rewards)]
            first += len(frames)
            if not episode.success and not episode.error:
                side_by_side = [np.hstack(cameras) for cameras in frames]
                webm = video.encode_webm(side_by_side, 1 / self.config.env.replan_seconds)
                failures.write(self.run.folder, self._tasks.index(episode.task), step, webm)
                return


def reward_scale(episodes: Sequence[Trajectory]) -> float:
    """The largest total reward of an episode, by size. Divided by it, any reward suits the critic's settings."""
    return max(abs(episode.total_reward) for episode in episodes) or 1.0


def group_advantages(episodes: Sequence[Trajectory]) -> Float[np.ndarray, " episodes"]:
    """Standardises each episode's total reward among those on the same layout, as GRPO does."""
    groups = collections.defaultdict(list)
    for index, episode in enumerate(episodes):
        groups[episode.task, episode.seed].append(index)
    totals = np.array([episode.total_reward for episode in episodes])
    advantages = np.zeros(len(episodes), np.float32)
    for members in groups.values():
        advantages[members] = equations.advantages(totals[members])
    return advantages
