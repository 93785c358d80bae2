"""Runs a policy in Gymnasium environments, many episodes at a time."""

import collections
import contextlib
import math
import numbers
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np
from jaxtyping import Float

from egolap import control
from egolap.config.closed_loop import SimConfig
from egolap.config.model import ARM_ACTION, ARM_STATE
from egolap.envs import video
from egolap.errors import UserError
from egolap.language import grammar
from egolap.policy import Answer, Policy, Request
from egolap.sim import tasks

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


@dataclass(kw_only=True)
class EpisodeInProgress:
    """An environment, and how far its episode has got."""

    env: gymnasium.Env
    seed: int
    observation: dict[str, Any]
    record_video: bool
    frames: list[Any] = field(default_factory=list)
    steps: int = 0
    done: bool = False
    info: dict[str, Any] = field(default_factory=dict)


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

    def run(self, request: EpisodeRequest) -> list[Outcome]:
        """Runs the requested episodes in a batch. One that ends hands its environment to the next seed."""
        waiting = collections.deque(request.seeds)
        running: list[EpisodeInProgress] = []
        outcomes = []
        with contextlib.ExitStack() as stack:
            env_count = min(self._config.batch, len(waiting))
            free_envs = [stack.enter_context(make(request.task)) for _ in range(env_count)]
            while running or waiting:
                while free_envs and waiting:
                    running.append(_start(request, free_envs.pop(), waiting.popleft()))
                for episode, answer in zip(running, self._ask_policy(request.task, running), strict=True):
                    self._execute(episode, self._targets(episode, answer))
                    if episode.done:
                        outcomes.append(_outcome(request.task, episode))
                        free_envs.append(episode.env)
                running = [episode for episode in running if not episode.done]
        return outcomes

    def _ask_policy(self, task: str, episodes: list[EpisodeInProgress]) -> list[Answer]:
        """Gets each episode's next chunk, in a batch that is padded to one size so that nothing compiles again."""
        requests = [_policy_request(task, episode) for episode in episodes]
        requests += requests[-1:] * (self._config.batch - len(requests))
        answers = self._policy.answer(requests, "action" if self._config.control == "language" else None)
        return answers[: len(episodes)]

    def _targets(self, episode: EpisodeInProgress, answer: Answer) -> Float[np.ndarray, "steps state"]:
        """Turns an answer into the states to reach, one for each step until the policy is asked again."""
        if answer.frame is None:
            raise UserError("this imported model's actions are not tool motions; run `egolap pretrain --init` on it")
        state = np.asarray(episode.observation["state"])
        rate = _steps_per_second(episode.env)
        if self._config.control == "language":
            steps = math.ceil(rate)  # whole steps, so that the motion and the gripper's change are completed
            chunk = _language_chunk(answer.language_action or "", state, steps)
            return control.targets(state, chunk, answer.frame, steps)
        steps = max(1, round(self._config.replan_seconds * rate))
        return control.targets(state, answer.actions, answer.frame, rate)[:steps]

    def _execute(self, episode: EpisodeInProgress, targets: Float[np.ndarray, "steps state"]) -> None:
        """Steps the environment through `targets`, or until the episode ends."""
        env = episode.env
        unwrapped: Any = env.unwrapped
        for number, target in enumerate(targets, 1):
            unwrapped.looking = number == len(targets)  # the policy sees only the last step's images
            episode.observation, _, terminated, truncated, episode.info = env.step(target.astype(np.float32))
            episode.steps += 1
            if episode.record_video and env.render_mode:
                episode.frames.append(env.render())
            if terminated or truncated or episode.steps >= self._config.max_steps:
                episode.done = True
                unwrapped.looking = True  # for the next episode's first observation
                return


def make(task: str) -> gymnasium.Env:
    """Makes the environment for one of the suite's tasks, with or without a look, or for a Gymnasium id."""
    env_id = task
    options: dict[str, Any] = {}
    if tasks.is_builtin(task):
        name, options["look"] = tasks.split_look(task)
        env_id = f"egolap.sim.tabletop:{name}-v0"
    try:
        return gymnasium.make(env_id, render_mode="rgb_array", disable_env_checker=True, **options)
    except (ImportError, TypeError, gymnasium.error.Error) as error:
        raise UserError(f"cannot make the environment {task}: {error!s:.200}; is it on PYTHONPATH?") from None


def _start(request: EpisodeRequest, env: gymnasium.Env, seed: int) -> EpisodeInProgress:
    observation, _ = env.reset(seed=seed)
    record_video = request.record_video and seed == request.seeds[0]
    return EpisodeInProgress(env=env, seed=seed, observation=observation, record_video=record_video)


def _steps_per_second(env: gymnasium.Env) -> float:
    rate = env.metadata.get("render_fps")
    if not isinstance(rate, numbers.Real) or not 0 < float(rate) < math.inf:
        raise UserError("the environment must give its steps a second, as metadata['render_fps']")
    return round(float(rate), 6)


def _policy_request(task: str, episode: EpisodeInProgress) -> Request:
    """Builds the policy's input. The layout and the step seed the expert's noise, so two policies meet the same."""
    observation = episode.observation
    seed = [episode.seed, episode.steps]
    try:
        return Request(observation["instruction"], observation["images"], observation["state"], seed=seed)
    except (LookupError, TypeError):
        raise UserError(f"{task} must observe a dict of `instruction`, `images` and `state`") from None


def _language_chunk(text: str, state: control.State, steps: int) -> control.ActionChunk:
    """Parses a language action into a chunk of `steps` rows. Text that does not parse moves nothing."""
    grippers_open = (state[ARM_STATE - 1 :: ARM_STATE] >= 0.5).tolist()
    (motion,), (invalid,) = grammar.parse_all([text], grippers_open)
    if invalid:
        motion = np.zeros((len(grippers_open), ARM_ACTION))
        motion[:, -1] = grippers_open
    return control.as_chunk(motion, state, steps)


def _outcome(task: str, episode: EpisodeInProgress) -> Outcome:
    if "success" not in episode.info:
        raise UserError(f"{task} must report `success` in the info of each step")
    success = bool(episode.info["success"])
    progress = float(episode.info.get("progress", success))
    webm = video.encode_webm(episode.frames, _steps_per_second(episode.env)) if episode.frames else b""
    return Outcome(task=task, seed=episode.seed, success=success, progress=progress, steps=episode.steps, video=webm)
