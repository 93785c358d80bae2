"""Turns observations and samples into the model's inputs and targets, the same way in training and in serving."""

import dataclasses
import functools
import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, UInt8

from egolap.config.model import CHUNK_STEPS, STATE_SIZE, ModelConfig
from egolap.data import contract, fovea, images, windows
from egolap.data.dataset import Sample
from egolap.data.embodiments import Embodiment
from egolap.data.episode import CAMERAS, Camera
from egolap.data.loader import calibration_samples
from egolap.data.mixture import ConcatenatedSplit
from egolap.data.observation import Observation, ObservationBatch
from egolap.data.padding import pad
from egolap.language import grammar
from egolap.language.prompt import Space, clean, write_prompt
from egolap.language.tokens import MAX_PROMPT_TOKENS, Tokenizer
from egolap.rollouts import Target

KEPT_OF_LONG_INSTRUCTION = 0.8
SPARE_PROMPT_TOKENS = 64  # since noise on the state changes its digits
log = logging.getLogger(__name__)


class TokenCounts(NamedTuple):
    """The most tokens that a dataset usually needs."""

    prompt: int
    action: int

    @property
    def padded_prompt(self) -> int:
        """The length to pad prompts to. Attention's matmuls are up to half as fast again with keys in eights."""
        return 8 * math.ceil(self.prompt / 8)


class Processor:
    """Applies a checkpoint's tokenizer, image size and statistics. `robots` is keyed by `Observation.embodiment`."""

    def __init__(self, tokenizer: Tokenizer, model: ModelConfig, robots: contract.Robots) -> None:
        self.tokenizer = tokenizer
        self.model = model
        self.robots = dict(robots)

    def robot(self, observation: Observation) -> Embodiment:
        """The robot that the observation names, or else the one that it fits."""
        if observation.embodiment in self.robots:
            return self.robots[observation.embodiment]
        return contract.robot_for_request(self.robots, observation.state, observation.images, observation.embodiment)

    def batch(
        self,
        observations: Sequence[Observation],
        cameras: int = 1,
        prompt_length: int = 1,
        prompts: Sequence[list[int]] | None = None,
        state_noise: Sequence[Float[np.ndarray, " state"] | float] | None = None,
    ) -> ObservationBatch:
        """The model's input, padded to at least so many cameras and tokens.

        `prompts` replace the usual ones. `state_noise` is added to each normalised state.
        """
        noisy = list(zip(observations, state_noise or [0] * len(observations), strict=True))
        pixels = pad([self.pixels(each) for each in observations], cameras)
        tokens = pad(prompts or [self.prompt(each, state_noise=noise) for each, noise in noisy], prompt_length)
        state = instructions = None
        if self.model.vision.state_token:
            state = pad([(self._state(each) + noise).astype(np.float32) for each, noise in noisy], STATE_SIZE).values
        if self.model.vision.keypoints:
            length = tokens.values.shape[1]
            instructions = pad([self._instruction(each)[:length] for each in observations], length).values
        return ObservationBatch(pixels.values, pixels.mask, tokens.values, tokens.mask, state, instructions)

    def pixels(self, observation: Observation) -> UInt8[np.ndarray, "C S S 3"]:
        """The letterboxed or foveated images of the cameras that are there, in a fixed order."""
        return np.stack([self._image(observation, camera) for camera in CAMERAS if camera in observation.images])

    def prompt(
        self, observation: Observation, frame: Space | None = None, state_noise: Float[np.ndarray, " state"] | float = 0
    ) -> list[int]:
        """The prompt's token ids. It asks for an action in `frame`, by default the robot's own."""
        return self.tokenizer.prompt(self.prompt_text(observation, frame, state_noise))

    def prompt_text(
        self, observation: Observation, frame: Space | None = None, state_noise: Float[np.ndarray, " state"] | float = 0
    ) -> str:
        """The prompt, without the chat template."""
        state = np.zeros(0) if self.model.vision.state_token else self._state(observation) + state_noise
        wording = self.tokenizer.conventions.prompt
        return write_prompt(observation.instruction, frame or self.robot(observation).frame, state, wording)

    def observation(self, sample: Sample) -> Observation:
        """A sample's observation. `prepare` refuses an over-long instruction, but one that is stored already is cut."""
        observation = sample.observation
        if len(observation.instruction.encode()) < MAX_PROMPT_TOKENS // 2:  # a token holds at least a byte
            return observation
        while len(self.tokenizer.encode(self.prompt_text(observation))) >= MAX_PROMPT_TOKENS - SPARE_PROMPT_TOKENS:
            _report_cut(sample.dataset, sample.episode)
            kept = int(KEPT_OF_LONG_INSTRUCTION * len(observation.instruction))
            observation = dataclasses.replace(observation, instruction=observation.instruction[:kept])
        return observation

    def target(self, sample: Sample) -> Target:
        """The language action that describes a sample's motion. In joint space, it is empty."""
        if sample.joints:
            return Target(action="", grippers=sample.grippers)
        motion = windows.net_motion(sample.actions)
        return Target(
            action=grammar.write(motion, sample.grippers, self.tokenizer.conventions), grippers=sample.grippers
        )

    def normalised_chunk(self, sample: Sample, steps: int = CHUNK_STEPS) -> Float[np.ndarray, "steps action"]:
        """A sample's motion in so many rows, normalised."""
        return self.robots[sample.dataset].normalise(windows.resample(sample.actions, steps, sample.joints))

    def actions(self, sample: Sample) -> Float[np.ndarray, "steps size"]:
        """What the action expert learns of a sample: its normalised chunk, in the expert's shape."""
        expert, robot = self.model.expert, self.robots[sample.dataset]
        chunk = windows.resample(sample.actions, expert.steps, sample.joints) / self._row_scales(robot)
        return windows.widen(robot.normalise(chunk), expert.size)

    def physical_chunk(
        self, robot: Embodiment, chunk: Float[np.ndarray, "steps size"]
    ) -> Float[np.ndarray, "steps action"]:
        """The expert's output in physical units: the inverse of `actions`."""
        return robot.denormalise(chunk) * self._row_scales(robot)[: len(chunk)]

    def token_counts(self, train: ConcatenatedSplit) -> TokenCounts:
        """Measure the longest prompt and action among some of the samples."""
        samples = calibration_samples(train)
        prompts = [self.prompt(self.observation(sample)) for sample in samples]
        loss_masks = [self.tokenizer.target(self.target(sample).action)[1] for sample in samples]
        return TokenCounts(prompt=max(map(len, prompts)), action=max(map(sum, loss_masks)))

    def _image(self, observation: Observation, camera: Camera) -> UInt8[np.ndarray, "S S 3"]:
        vision, picture = self.model.vision, observation.images[camera]
        if vision.fovea and camera == "base":
            return fovea.foveate(vision.fovea, picture, observation.state[:3], vision.image_size)
        return images.letterbox(picture, vision.image_size)

    def _instruction(self, observation: Observation) -> list[int]:
        return self.tokenizer.encode(f" {clean(observation.instruction).rstrip('.')}")

    def _state(self, observation: Observation) -> Float[np.ndarray, " state"]:
        robot = self.robot(observation)
        if robot.native or self.tokenizer.conventions.prompt == "lap":
            return robot.normalise_state(observation.state)
        limits = robot.statistics.state  # openpi neither clips a state nor sets a constant value apart
        return 2 * (observation.state - np.array(limits.low)) / (limits.span + 1e-6) - 1

    def _row_scales(self, robot: Embodiment) -> Float[np.ndarray, "steps action"]:
        """How large each row's motion is, beside the last row's; see `ExpertConfig.row_scaling`. Grippers have 1."""
        expert = self.model.expert
        seconds = np.arange(1, expert.steps + 1, dtype=np.float32)[:, None] / expert.steps
        is_gripper = windows.gripper_columns(robot.action_size, robot.joints)
        return np.where(is_gripper, 1, seconds**expert.row_scaling)


@functools.cache  # once for each episode
def _report_cut(dataset: str, episode: int) -> None:
    log.warning("episode %d of %s has an instruction that is too long for a prompt; its end is cut", episode, dataset)
