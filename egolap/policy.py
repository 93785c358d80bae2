"""Driving a robot from a checkpoint: one prefix pass and ten Euler steps. Text is decoded only if asked for."""

import functools
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, UInt8

from egolap import files
from egolap.checkpoints import manifest, store
from egolap.config.jobs import SamplingConfig
from egolap.config.model import ModelConfig
from egolap.data import loader
from egolap.data.embodiments import Embodiment
from egolap.data.episode import CAMERAS, Camera
from egolap.data.images import letterbox
from egolap.errors import UserError
from egolap.language.grammar import Invalid
from egolap.language.prompt import Frame, write_prompt
from egolap.language.tokens import Codec
from egolap.model import decoding, expert, trunk, vision
from egolap.model.layers import Weights

Images = Mapping[Camera, UInt8[np.ndarray, "height width 3"]]
Mode = Literal["action", "reasoning"]
MAX_INSTRUCTION = 10_000  # characters
MAX_SIDE = 8192  # pixels


class Request(NamedTuple):
    instruction: str
    images: Images
    state: Float[np.ndarray, " state"]
    embodiment: str | None = None
    frame: Frame | None = None  # by default, the embodiment's
    seed: int | Sequence[int] | None = None  # of the expert's noise; by default, the policy's own stream


class Answer(NamedTuple):
    actions: Float[np.ndarray, "steps action"]
    frame: Frame  # of its translations
    language_action: str | None = None  # None if not asked for, or if the model never got to one
    rationale: str | None = None


def encode(model: ModelConfig, weights: Weights, views: loader.Views) -> trunk.Prefix:
    return trunk.encode_prefix(model.trunk, weights, vision.observe(model.vision, weights, *views))


class Policy:
    """Requests are padded to one shape, with room for `instruction_tokens`. A longer instruction compiles again."""

    def __init__(
        self,
        checkpoint: files.PathLike,
        precision: str = "float32",
        seed: int = 0,
        embodiment: str | None = None,
        instruction_tokens: int = 48,
        noise: float = 1.0,
    ) -> None:
        found = manifest.find(checkpoint, best=True)
        self.card, self._codec = found.card, Codec(found.card.tokenizer, found.card.conventions)
        if not self.card.embodiments:
            raise UserError(f"{checkpoint} has no action expert; run `egolap pretrain --init` on it first")
        self.robots = self.card.embodiments
        self.robots = self._named(embodiment)
        self._weights = jax.device_put(store.load(found.folder / manifest.WEIGHTS, dtype=precision))
        self._rng, self._noise, model = np.random.default_rng(seed), noise, self.card.model
        self._cameras = max(len(robot.cameras) for robot in self.robots.values())
        widest = (self._prompt("", robot.frame, np.ones(robot.state_size)) for robot in self.robots.values())
        self._room = max(map(len, widest)) + instruction_tokens
        self._encode = jax.jit(functools.partial(encode, model))
        self._integrate = jax.jit(functools.partial(expert.integrate, model))
        self._decode = jax.jit(functools.partial(decoding.decode, model.trunk, temperature=1.0))

    @property
    def modes(self) -> list[Mode]:
        """The kinds of text that this checkpoint can give."""
        if not self.card.speaks:
            return []
        return ["action", "reasoning"] if self.card.conventions.reason_marker else ["action"]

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

    def answer(self, requests: Sequence[Request], mode: Mode | None = None) -> list[Answer]:
        """A batch. With a `mode`, the likeliest text is decoded too, from the same prefix."""
        if mode and mode not in self.modes:
            raise UserError(f"this checkpoint cannot answer in the mode '{mode}'; it has {self.modes or 'none'}")
        robots, pixels, prompts = zip(*map(self._observe, requests), strict=True)
        views = loader.Views(*loader.pad(pixels, self._cameras), *loader.pad(prompts, self._room))
        streams = [self._rng if each.seed is None else np.random.default_rng(each.seed) for each in requests]
        noise = np.stack([rng.standard_normal(self.card.model.expert.chunk, np.float32) for rng in streams])
        prefix = self._encode(self._weights, views)
        # Training saw nothing outside [-1, 1], so a robot is never sent further than the demonstrations went.
        chunks = np.asarray(self._integrate(self._weights, prefix, self._noise * noise)).clip(-1, 1)
        if not np.isfinite(chunks).all():
            raise UserError("the model's actions are not finite; serve another checkpoint")
        texts = self._speak(prefix, mode) if mode else [(None, None)] * len(requests)
        return [
            Answer(robot.statistics.actions.restore(chunk[:, : len(robot.statistics.actions.low)]), robot.frame, *text)
            for robot, chunk, text in zip(robots, chunks, texts, strict=True)
        ]

    def compile(self) -> None:
        """Now, so that no request has to wait for it."""
        name, robot = next(iter(self.robots.items()))
        request = Request(
            "", {robot.cameras[0]: np.zeros((8, 8, 3), np.uint8)}, np.zeros(robot.state_size), name, seed=0
        )
        for mode in (None, *self.modes):
            self.answer([request], mode)

    def _named(self, name: str | None) -> dict[str, Embodiment]:
        if name and name not in self.robots:
            raise UserError(f"no embodiment {name[:80]!r} is known; choose from {', '.join(self.robots)}")
        return {name: self.robots[name]} if name else self.robots

    def _robot(self, request: Request, state: np.ndarray) -> Embodiment:
        known = self._named(request.embodiment)
        sized = {name: robot for name, robot in known.items() if state.shape == (robot.state_size,)}
        if not sized or not np.isfinite(state).all():
            sizes = ", ".join(f"{robot.state_size} for {name}" for name, robot in known.items())
            raise UserError(f"state must be a row of finite numbers, ten for each arm: {sizes}")
        fitting = {name: robot for name, robot in sized.items() if set(request.images) <= set(robot.cameras)}
        if not request.images or not fitting:
            cameras = dict.fromkeys(camera for robot in sized.values() for camera in robot.cameras)
            raise UserError(f"images needs at least one of, and nothing but, the robot's: {', '.join(cameras)}")
        robot, *others = fitting.values()
        if any((other.frame, other.statistics) != (robot.frame, robot.statistics) for other in others):
            raise UserError(f"the request fits several robots; name its embodiment: {', '.join(fitting)}")
        return robot

    def _observe(self, request: Request) -> tuple[Embodiment, UInt8[np.ndarray, "C S S 3"], list[int]]:
        state, size = np.asarray(request.state, np.float32), self.card.model.vision.image_size
        robot = self._robot(request, state)
        for image in request.images.values():
            if image.dtype != np.uint8 or image.shape[2:] != (3,) or not image.size or max(image.shape) > MAX_SIDE:
                raise UserError(f"each image must be a uint8 array of shape (height, width, 3), within {MAX_SIDE}")
        if len(request.instruction) > MAX_INSTRUCTION:
            raise UserError(f"the instruction has over {MAX_INSTRUCTION} characters; shorten it")
        pixels = np.stack([letterbox(request.images[camera], size) for camera in CAMERAS if camera in request.images])
        frame, state = request.frame or robot.frame, robot.statistics.state.normalise(state)
        return robot, pixels, self._prompt(request.instruction, frame, state)

    def _prompt(self, instruction: str, frame: Frame, state: np.ndarray) -> list[int]:
        return self._codec.prompt(write_prompt(instruction, frame, state, self.card.conventions.prompt))

    def _speak(self, prefix: trunk.Prefix, mode: Mode) -> list[tuple[str | None, str | None]]:
        greedy = np.full((len(prefix.mask), 1, SamplingConfig(mode=mode).limit), decoding.GREEDY, np.float32)
        drawn = jax.device_get(self._decode(self._weights, prefix, jnp.array(self._codec.marker(mode)), greedy))
        ends, reasoning = (drawn.lengths - drawn.finished)[:, 0], mode == "reasoning"
        texts = self._codec.decode([ids[:end].tolist() for ids, end in zip(drawn.tokens[:, 0], ends, strict=True)])
        return [
            (action.strip() if done and not isinstance(action, Invalid) else None, why.strip() if reasoning else None)
            for (why, action), done in zip(
                (self._codec.split(t, reasoning) for t in texts), drawn.finished[:, 0], strict=True
            )
        ]
