"""Driving a robot from a checkpoint: one prefix pass and a few Euler steps. Text is decoded only if asked for."""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from egolap import files
from egolap.checkpoints import manifest
from egolap.checkpoints.manifest import Checkpoint
from egolap.config.grpo import SamplingConfig
from egolap.data import interpret
from egolap.data.embodiments import Embodiment
from egolap.data.observation import Observation, ObservationBatch
from egolap.driving.driver import RecordedObservation, Targets
from egolap.driving.drivers import Drivers
from egolap.driving.limits import UserLimits
from egolap.errors import UserError
from egolap.language.grammar import Invalid
from egolap.language.prompt import Space
from egolap.model import decoding, trunk
from egolap.request import Images, Request
from egolap.robot_io import Answer, Mode, RobotIO, Text
from egolap.vla import VLA

__all__ = ["Answer", "Mode", "Policy", "Request", "Targets"]


class Policy:
    """A checkpoint that answers requests, from any number of threads.

    Prompts are padded to one of three lengths, the first of which fits `instruction_tokens`. `top_speed` is in m/s,
    and `top_turn_rate` in degrees a second. `noise` replaces the checkpoint's `model.expert.noise`. With `text_only`,
    the expert is not run, and chunks have no rows. `top_joint_speed` and `workspace` are as in `UserLimits`.
    """

    def __init__(
        self,
        checkpoint: files.PathLike,
        precision: str = "float32",
        seed: int = 0,
        embodiment: str | None = None,
        instruction_tokens: int = 48,
        noise: float | None = None,
        top_speed: float | None = None,
        top_turn_rate: float | None = None,
        text_only: bool = False,
        top_joint_speed: float | None = None,
        workspace: Sequence[float] | None = None,
    ) -> None:
        found, vla = manifest.despite_pruning(functools.partial(_load, checkpoint, precision))
        self.metadata, self.weights_digest = found.metadata, found.weights_digest
        if not (_has_trained_expert(found, vla) or (text_only and self.metadata.has_language_actions)):
            raise UserError(
                f"{checkpoint} has no action expert that was trained; "
                "run `egolap pretrain --init` on it first, with flow_weight above 0"
            )
        self._io = RobotIO(self.metadata, embodiment, instruction_tokens, top_speed, top_turn_rate)
        self.robots = self._io.robots
        limits = UserLimits(top_joint_speed=top_joint_speed, workspace=None if workspace is None else tuple(workspace))
        self.drivers, self._only_targets = Drivers(self.robots, limits, top_speed), limits != UserLimits()
        self._rng, self._text_only = np.random.default_rng(seed), text_only
        self._noise = self.metadata.model.expert.noise if noise is None else noise
        self._locks: dict[tuple[tuple[int, ...], Mode | None], threading.Lock] = {}
        self._encode = vla.jit(VLA.encode)
        self._sample_actions = vla.jit(VLA.sample_actions)
        self._decode = vla.jit(VLA.decode)

    @property
    def modes(self) -> list[Mode]:
        """The kinds of text that this checkpoint can give."""
        if not self.metadata.has_language_actions:
            return []
        return ["action", "reasoning"] if self.metadata.conventions.reason_marker else ["action"]

    def frame_of(self, robot: Embodiment) -> Space | None:
        """The frame of a robot's chunks. An imported π0.5's may be joint speeds, and so have none."""
        return self._io.frame_of(robot)

    def infer(
        self,
        instruction: str,
        images: Images,
        state: Float[np.ndarray, " state"],
        embodiment: str | None = None,
        seed: int | None = None,
    ) -> Float[np.ndarray, "steps action"]:
        """The next second's chunk in physical units. `state` and the result are as in a prepared set."""
        return self.answer([Request(instruction, images, state, embodiment, seed=seed)])[0].actions

    def act(
        self,
        observation: RecordedObservation,
        task: str | None = None,
        *,
        last_action: Any = None,
        rate: float | None = None,
        embodiment: str | None = None,
        seed: int | None = None,
    ) -> Targets:
        """The next second's targets, for an observation with the keys and units of the robot's recordings.

        `task` is by default the observation's own. `last_action` is the row of targets that the robot was given last,
        and `rate` its controller's steps a second, by default the recordings'.
        """
        name, driver = self.drivers.choose(observation, embodiment)
        task = observation.get("task") if task is None else task
        if not isinstance(task, str) or self._text_only:
            raise UserError("targets need a task, in words, and a policy that is not text_only")
        reading = driver.read(observation, last_action)
        instruction = interpret.instruction(driver.profile.spec.instruction, task)
        (answer,) = self._answer([Request(instruction, reading.images, reading.state, name, seed=seed)], None)
        return driver.targets(reading, answer.actions, rate, answer.limited)

    def answer(self, requests: Sequence[Request], mode: Mode | None = None) -> list[Answer]:
        """Answers a batch. With a `mode`, the likeliest text is decoded too, from the same prefix."""
        if self._only_targets:
            raise UserError("a chunk cannot keep a workspace or a top joint speed; send the observation as recorded")
        return self._answer(requests, mode)

    def compile(self) -> None:
        """Compiles for the usual prompt length now, so that no such request has to wait for it."""
        name, robot = next(iter(self.robots.items()))
        black = Observation("", {"base": np.zeros((1, 1, 3), np.uint8)}, robot.statistics.state.middle, name)
        batch = self._io.batch([black], [self._io.processor.tokenizer.prompt("")])
        for mode in (None, *self.modes):
            self._run(batch, np.zeros((1, *self.metadata.model.expert.chunk), np.float32), mode)

    def _answer(self, requests: Sequence[Request], mode: Mode | None) -> list[Answer]:
        if mode and mode not in self.modes:
            has = self.modes or "no language actions"
            raise UserError(f"this checkpoint cannot answer in the mode '{mode}'; it has {has}")
        if requests is None:
            raise UserError("the batch is None; give a list of egolap.policy.Request")
        batch = [self._io.process(request, mode) for request in requests]
        if not batch:
            return []
        seeds = [each.request.seed for each in batch]
        generators = [self._rng if seed is None else np.random.default_rng(seed) for seed in seeds]
        noise = np.stack([rng.standard_normal(self.metadata.model.expert.chunk, np.float32) for rng in generators])
        observations = self._io.batch([each.request for each in batch], [each.prompt for each in batch])
        chunks, texts = self._run(observations, self._noise * noise, mode)
        return [self._io.finish(*parts) for parts in zip(batch, chunks, texts, strict=True)]

    def _run(self, batch: ObservationBatch, noise: np.ndarray, mode: Mode | None) -> tuple[np.ndarray, list[Text]]:
        """Returns normalised chunks and texts. Only calls of one shape take turns, so compiling holds up no others."""
        with self._locks.setdefault((batch.prompt.shape, mode), threading.Lock()):
            prefix = self._encode(batch)
            chunks = noise[:, :0] if self._text_only else np.asarray(self._sample_actions(prefix, noise))
            return chunks, self._decode_text(prefix, mode) if mode else [(None, None)] * len(noise)

    def _decode_text(self, prefix: trunk.Prefix, mode: Mode) -> list[Text]:
        """Decodes each observation's likeliest text."""
        tokenizer, reasoning = self._io.processor.tokenizer, mode == "reasoning"
        greedy = np.full((len(prefix.mask), 1, SamplingConfig(mode=mode).limit), decoding.GREEDY, np.float32)
        decoded = jax.device_get(self._decode(prefix, np.array(tokenizer.marker(mode)), greedy))
        texts = []
        for ids, length, finished in zip(
            decoded.tokens[:, 0], decoded.lengths[:, 0], decoded.finished[:, 0], strict=True
        ):
            (text,) = tokenizer.decode([ids[: length - finished].tolist()])  # without the EOS
            rationale, action = tokenizer.split(text, reasoning)
            complete = finished and not isinstance(action, Invalid)
            texts.append((action.strip() if complete else None, rationale.strip() if reasoning else None))
        return texts


def _load(checkpoint: files.PathLike, precision: str) -> tuple[Checkpoint, VLA]:
    found = manifest.find(checkpoint)
    return found, VLA.from_checkpoint(found, precision)


def _has_trained_expert(checkpoint: Checkpoint, vla: VLA) -> bool:
    if checkpoint.metadata.has_expert and checkpoint.format == 1:  # which does not record it
        return bool(vla.expert.find("norm.kernel").any())  # zero until the expert is trained
    return checkpoint.metadata.has_expert
