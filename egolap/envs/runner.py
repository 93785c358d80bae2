"""The worker that evaluates a checkpoint's policy in Gymnasium environments."""

import math
from dataclasses import dataclass

import numpy as np

from egolap import control
from egolap.benchmarks import catalogue
from egolap.config.closed_loop import SimConfig
from egolap.config.model import ARM_ACTION, ARM_STATE
from egolap.data import padding
from egolap.envs import video
from egolap.envs.episodes import EnvActions, Episode, follow, run_episodes
from egolap.envs.hosts import Hosts
from egolap.language import grammar
from egolap.policy import Policy
from egolap.robot_io import Answer, Mode
from egolap.trajectories import EpisodePlan

INSTRUCTION_TOKENS = 24


@dataclass(frozen=True, kw_only=True)
class EpisodeRequest:
    """Asks for one episode of a task for each seed."""

    task: str
    seeds: list[int]
    record_video: bool  # of the first episode


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """The result of one finished episode."""

    task: str
    seed: int
    success: bool
    progress: float
    steps: int
    video: bytes = b""  # WebM
    error: str = ""  # why it was given up, as a failure


class EpisodeRunner:
    """A worker that holds one checkpoint's policy, and runs the episodes that it is asked for."""

    def __init__(self, checkpoint: str, config: SimConfig) -> None:
        self._config = config
        self._policy = Policy(
            checkpoint,
            embodiment=config.embodiment or None,
            instruction_tokens=INSTRUCTION_TOKENS,
            noise=config.noise,
            text_only=config.control == "language",
        )
        self._hosts = Hosts(config.python, config.seconds, self._policy.metadata)

    def run(self, request: EpisodeRequest) -> list[Outcome]:
        """Runs the requested episodes in a batch."""
        config = self._config
        plans = [
            EpisodePlan(task=request.task, seed=seed, max_steps=config.max_steps, film=request.record_video and not i)
            for i, seed in enumerate(request.seeds)
        ]
        episodes = run_episodes(self._hosts, plans, self._decide, config.batch)
        benchmark = catalogue.benchmark_of(request.task)
        if not (benchmark and benchmark.is_light):  # or every task's environments would stay in memory
            self._hosts.close()
        return list(map(_outcome, episodes))

    def _decide(self, episodes: list[Episode]) -> list[EnvActions]:
        """Gets each episode's next actions, in a batch that is padded to one size so that nothing compiles again.

        The layout and the step seed the expert's noise, so two policies meet the same.
        """
        requests = [episode.request([episode.plan.seed, episode.steps]) for episode in episodes]
        mode: Mode | None = "action" if self._config.control == "language" else None
        answers = self._policy.answer(padding.repeat_last(requests, self._config.batch), mode)
        return [self._actions(episode, answer) for episode, answer in zip(episodes, answers, strict=False)]

    def _actions(self, episode: Episode, answer: Answer) -> EnvActions:
        state = episode.latest["state"]
        if self._config.control == "language" and answer.frame:
            steps = math.ceil(episode.latest["rate"])  # whole steps, so that the motion and the gripper's change end
            chunk = _language_chunk(answer.language_action or "", state, steps)
            return control.targets(state, chunk, answer.frame, steps)
        return follow(episode, answer, self._config.replan_seconds)


def _language_chunk(text: str, state: control.State, steps: int) -> control.ActionChunk:
    """Parses a language action into a chunk of `steps` rows. Text that does not parse moves nothing."""
    grippers_open = (state[ARM_STATE - 1 :: ARM_STATE] >= 0.5).tolist()
    (motion,), (invalid,) = grammar.parse_all([text], grippers_open)
    if invalid:
        motion = np.zeros((len(grippers_open), ARM_ACTION))
        motion[:, -1] = grippers_open
    return control.as_chunk(motion, state, steps)


def _outcome(episode: Episode) -> Outcome:
    return Outcome(
        task=episode.plan.task,
        seed=episode.plan.seed,
        success=episode.latest.get("success", False),
        progress=episode.latest.get("progress", 0.0),
        steps=episode.steps,
        video=video.encode_webm(episode.frames, episode.latest["rate"]) if episode.frames else b"",
        error=episode.error,
    )
