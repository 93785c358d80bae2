"""The role that runs a policy in Gymnasium environments, many episodes at a time."""

import collections
import contextlib
import io
import math
import numbers
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import av
import gymnasium
import numpy as np

from egolap import control
from egolap.config.closed_loop import SimConfig
from egolap.config.model import ARM_STATE
from egolap.errors import UserError
from egolap.language import grammar
from egolap.policy import Answer, Policy, Request
from egolap.sim import tasks

INSTRUCTION_TOKENS = 24


@dataclass(frozen=True, kw_only=True)
class Unit:
    task: str
    seeds: list[int]
    film: bool  # the first episode


@dataclass(frozen=True, kw_only=True)
class Outcome:
    task: str
    seed: int
    success: bool
    progress: float
    steps: int
    video: bytes = b""  # WebM


@dataclass(kw_only=True)
class Trial:
    """An episode under way."""

    world: gymnasium.Env
    seed: int
    observation: dict[str, Any]
    frames: list[Any] | None
    steps: int = 0
    over: bool = False
    info: dict[str, Any] = field(default_factory=dict)


class EpisodeRunner:
    def __init__(self, checkpoint: str, config: SimConfig) -> None:
        self._config = config
        self._policy = Policy(
            checkpoint,
            embodiment=config.embodiment or None,
            instruction_tokens=INSTRUCTION_TOKENS,
            noise=config.noise,
            text_only=config.control == "language",
        )

    def run(self, unit: Unit) -> list[Outcome]:
        """An episode that ends gives its place in the batch to the next."""
        waiting, outcomes, trials = collections.deque(unit.seeds), [], list[Trial]()
        with contextlib.ExitStack() as stack:
            free = [stack.enter_context(make(unit.task)) for _ in range(min(self._config.batch, len(waiting)))]
            while trials or waiting:
                while free and waiting:
                    world, seed = free.pop(), waiting.popleft()
                    filmed = unit.film and seed == unit.seeds[0]
                    trials.append(
                        Trial(
                            world=world, seed=seed, observation=world.reset(seed=seed)[0], frames=[] if filmed else None
                        )
                    )
                requests = [_request(unit.task, trial) for trial in trials]
                requests += requests[-1:] * (self._config.batch - len(requests))
                answers = self._policy.answer(requests, "action" if self._config.control == "language" else None)
                for trial, answer in zip(trials, answers, strict=False):
                    self._follow(trial, answer)
                outcomes += [_outcome(unit.task, trial) for trial in trials if trial.over]
                free += [trial.world for trial in trials if trial.over]
                trials = [trial for trial in trials if not trial.over]
        return outcomes

    def _follow(self, trial: Trial, answer: Answer) -> None:
        if answer.frame is None:
            raise UserError("this imported model's actions are not tool motions; run `egolap pretrain --init` on it")
        state, rate, chunk = np.asarray(trial.observation["state"]), _rate(trial.world), answer.actions
        count = max(1, round(self._config.replan_seconds * rate))
        if self._config.control == "language":
            opened = (state[ARM_STATE - 1 :: ARM_STATE] >= 0.5).tolist()
            (motion,), (invalid,) = grammar.parse_all([answer.language_action or ""], opened)
            still = np.outer(opened, np.eye(7)[-1])  # what is no language action moves nothing
            rate = count = math.ceil(rate)  # whole steps, so that the motion and the gripper's change are completed
            chunk = control.as_chunk(still if invalid else motion, state, count)
        goals = control.targets(state, chunk, answer.frame, rate)[:count]
        for index, target in enumerate(goals, 1):
            trial.world.unwrapped.looking = index == len(goals)  # type: ignore[attr-defined]
            trial.observation, _, ended, cut, trial.info = trial.world.step(target.astype(np.float32))
            trial.steps += 1
            if trial.frames is not None and trial.world.render_mode:
                trial.frames.append(trial.world.render())
            if ended or cut or trial.steps >= self._config.max_steps:
                trial.over, trial.world.unwrapped.looking = True, True  # type: ignore[attr-defined]
                return


def make(task: str) -> gymnasium.Env:
    if tasks.is_builtin(task):
        name, look = tasks.split_look(task)
        return gymnasium.make(
            f"egolap.sim.tabletop:{name}-v0", render_mode="rgb_array", disable_env_checker=True, look=look
        )
    try:
        return gymnasium.make(task, render_mode="rgb_array", disable_env_checker=True)
    except (ImportError, TypeError, gymnasium.error.Error) as error:
        raise UserError(f"cannot make the environment {task}: {error!s:.200}; is it on PYTHONPATH?") from None


def _rate(world: gymnasium.Env) -> float:
    rate = world.metadata.get("render_fps")
    if not isinstance(rate, numbers.Real) or not 0 < float(rate) < math.inf:
        raise UserError("the environment must give its steps a second, as metadata['render_fps']")
    return round(float(rate), 6)


def _request(task: str, trial: Trial) -> Request:
    """The expert's noise follows the layout and the step, so that two policies meet the same."""
    try:
        seen = trial.observation
        return Request(seen["instruction"], seen["images"], seen["state"], seed=[trial.seed, trial.steps])
    except (LookupError, TypeError):
        raise UserError(f"{task} must observe a dict of `instruction`, `images` and `state`") from None


def _outcome(task: str, trial: Trial) -> Outcome:
    if "success" not in trial.info:
        raise UserError(f"{task} must report `success` in the info of each step")
    success = bool(trial.info["success"])
    video = _film(trial.frames, _rate(trial.world)) if trial.frames else b""
    progress = float(trial.info.get("progress", success))
    return Outcome(task=task, seed=trial.seed, success=success, progress=progress, steps=trial.steps, video=video)


def _film(frames: list[np.ndarray], rate: float) -> bytes:
    height, width, _ = frames[0].shape
    options = {"crf": "30", "b": "0", "deadline": "realtime", "cpu-used": "8"}
    with av.open(buffer := io.BytesIO(), "w", "webm") as video:
        fps = Fraction(rate).limit_denominator(1001)
        stream: Any = video.add_stream("libvpx-vp9", fps, options, width=width, height=height)
        for frame in (*map(av.VideoFrame.from_ndarray, frames), None):
            video.mux(stream.encode(frame))
    return buffer.getvalue()
