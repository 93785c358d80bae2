"""Driving a robot from a checkpoint: one prefix pass and ten Euler steps. Text is decoded only if asked for."""

import functools
import threading
from collections.abc import Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, UInt8

from egolap import control, files
from egolap.checkpoints import manifest, store
from egolap.config.jobs import SamplingConfig
from egolap.config.model import ModelConfig
from egolap.data import contract, loader
from egolap.data.embodiments import Embodiment
from egolap.data.episode import CAMERAS
from egolap.data.images import letterbox
from egolap.errors import UserError
from egolap.language.grammar import Invalid
from egolap.language.prompt import Frame, write_prompt
from egolap.language.tokens import MAX_PROMPT_TOKENS, Tokenizer
from egolap.model import decoding, expert, trunk, vision
from egolap.model.layers import Weights
from egolap.request import Images, Request, checked

Mode = Literal["action", "reasoning"]
Text = tuple[str | None, str | None]  # a language action and its rationale
LONG_PROMPT_TOKENS = 256
CONVERTIBLE = {("base", "tool"), ("head", "tool"), ("tool", "base")}  # by the rotation in the state


class Answer(NamedTuple):
    actions: Float[np.ndarray, "steps action"]
    frame: Frame | None  # of its translations; None if an imported model's are not known to have one
    language_action: str | None = None  # None if not asked for, or if the model never got to one
    rationale: str | None = None
    limited: bool = False  # whether the chunk was slowed to the top speed or turn rate


class Observed(NamedTuple):
    """A request that fits `robot`, as the model takes it."""

    request: Request
    robot: Embodiment
    pixels: UInt8[np.ndarray, "C S S 3"]
    prompt: list[int]


def encode(model: ModelConfig, weights: Weights, views: loader.ObservationBatch) -> trunk.Prefix:
    return trunk.encode_prefix(model.trunk, weights, vision.observe(model.vision, weights, *views))


class Policy:
    """A checkpoint that answers requests, from any number of threads.

    Prompts are padded to one of three lengths, the first of which has room for `instruction_tokens`. `top_speed` is in
    m/s, and `top_turn_rate` in degrees a second. With `text_only`, the expert is not run, and chunks have no rows.
    """

    def __init__(
        self,
        checkpoint: files.PathLike,
        precision: str = "float32",
        seed: int = 0,
        embodiment: str | None = None,
        instruction_tokens: int = 48,
        noise: float = 1.0,
        top_speed: float | None = None,
        top_turn_rate: float | None = None,
        text_only: bool = False,
    ) -> None:
        found = manifest.find(checkpoint, best=True)
        self.metadata, self._tokenizer = found.metadata, Tokenizer(found.metadata.tokenizer, found.metadata.conventions)
        weights = store.load(found.folder / manifest.WEIGHTS, dtype=precision)
        has_expert = self.metadata.has_expert
        if has_expert and found.format == 1:  # it does not say so, but this kernel is zero until the expert is trained
            has_expert = weights["expert.norm.kernel"].any()
        if not (has_expert or (text_only and self.metadata.has_language_actions)):
            raise UserError(
                f"{checkpoint} has no action expert that was trained; "
                "run `egolap pretrain --init` on it first, with flow_weight above 0"
            )
        self.robots = contract.named(self.metadata.embodiments, embodiment)
        self._limits = _limits(self.robots, top_speed, top_turn_rate)
        self._weights = jax.device_put(weights)
        self._rng, self._noise, self._text_only = np.random.default_rng(seed), noise, text_only
        self._cameras = max(len(robot.cameras) for robot in self.robots.values())
        widest = (self._prompt("", robot.frame, np.ones(robot.state_size)) for robot in self.robots.values())
        usual = max(map(len, widest)) + instruction_tokens
        self._rooms = usual, max(usual, LONG_PROMPT_TOKENS), max(usual, MAX_PROMPT_TOKENS)
        self._turns: dict[tuple[tuple[int, ...], Mode | None], threading.Lock] = {}
        model = self.metadata.model
        self._encode = jax.jit(functools.partial(encode, model))
        self._integrate = jax.jit(functools.partial(expert.integrate, model))
        self._decode = jax.jit(functools.partial(decoding.decode, model.trunk, temperature=1.0))

    @property
    def modes(self) -> list[Mode]:
        """The kinds of text that this checkpoint can give."""
        if not self.metadata.has_language_actions:
            return []
        return ["action", "reasoning"] if self.metadata.conventions.reason_marker else ["action"]

    def frame_of(self, robot: Embodiment) -> Frame | None:
        """The frame of a robot's chunks. An imported π0.5's may be joint speeds, and so have none."""
        return robot.frame if robot.native or self.metadata.pretrained else None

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
        """Answers a batch. With a `mode`, the likeliest text is decoded too, from the same prefix."""
        if mode and mode not in self.modes:
            raise UserError(f"this checkpoint cannot answer in the mode '{mode}'; it has {self.modes or 'none'}")
        if requests is None:
            raise UserError("the batch is None; give a list of egolap.policy.Request")
        batch = [self._observe(checked(request), mode) for request in requests]
        if not batch:
            return []
        seeds = [each.request.seed for each in batch]
        streams = [self._rng if seed is None else np.random.default_rng(seed) for seed in seeds]
        noise = np.stack([rng.standard_normal(self.metadata.model.expert.chunk, np.float32) for rng in streams])
        views = self._views([each.pixels for each in batch], [each.prompt for each in batch])
        chunks, texts = self._run(views, self._noise * noise, mode)
        if not np.isfinite(chunks).all():
            raise UserError("the model's actions are not finite; serve another checkpoint")
        return [self._finish(*parts) for parts in zip(batch, chunks, texts, strict=True)]

    def compile(self) -> None:
        """Compiles for the usual prompt length now, so that no such request has to wait for it."""
        size = self.metadata.model.vision.image_size
        views = self._views([np.zeros((1, size, size, 3), np.uint8)], [self._tokenizer.prompt("")])
        for mode in (None, *self.modes):
            self._run(views, np.zeros((1, *self.metadata.model.expert.chunk), np.float32), mode)

    def _observe(self, request: Request, mode: Mode | None) -> Observed:
        robot = contract.robot_for_request(self.robots, request.state, request.images, request.embodiment)
        size = self.metadata.model.vision.image_size
        pixels = np.stack([letterbox(request.images[camera], size) for camera in CAMERAS if camera in request.images])
        if robot.native or self.metadata.pretrained:
            state = robot.normalise_state(request.state)
        else:  # openpi neither clips a state nor sets a constant value apart
            limits = robot.statistics.state
            state = 2 * (request.state - np.array(limits.low)) / (limits.span + 1e-6) - 1
        prompt = self._prompt(request.instruction, self._prompt_frame(robot, request.frame, mode), state)
        return Observed(request, robot, pixels, prompt)

    def _prompt_frame(self, robot: Embodiment, wanted: Frame | None, mode: Mode | None) -> Frame:
        """The frame that the prompt names, which is one that the model was trained on. `_finish` converts from it."""
        if wanted in (None, robot.frame):
            return robot.frame
        if not robot.native and self.metadata.pretrained and wanted == "tool":
            return wanted  # LAP learnt to say a motion in either frame, and its chunks stay in the base frame
        if not robot.native or (robot.frame, wanted) not in CONVERTIBLE:
            raise UserError(f"this robot's chunks cannot be given in the {wanted} frame; leave frame_description out")
        if mode:
            raise UserError(f"this robot's text is in the {robot.frame} frame only; leave frame_description out")
        return robot.frame

    def _prompt(self, instruction: str, frame: Frame, state: np.ndarray) -> list[int]:
        return self._tokenizer.prompt(write_prompt(instruction, frame, state, self.metadata.conventions.prompt))

    def _views(self, pixels: Sequence[np.ndarray], prompts: Sequence[list[int]]) -> loader.ObservationBatch:
        room = min(room for room in self._rooms if room >= max(map(len, prompts)))
        return loader.ObservationBatch(*loader.pad(pixels, self._cameras), *loader.pad(prompts, room))

    def _run(
        self, views: loader.ObservationBatch, noise: np.ndarray, mode: Mode | None
    ) -> tuple[np.ndarray, list[Text]]:
        """Normalised chunks, and texts. Only calls of one shape take turns, so a compilation holds up no others."""
        with self._turns.setdefault((views.prompt.shape, mode), threading.Lock()):
            prefix = self._encode(self._weights, views)
            chunks = noise[:, :0] if self._text_only else np.asarray(self._integrate(self._weights, prefix, noise))
            return chunks, self._speak(prefix, mode) if mode else [(None, None)] * len(noise)

    def _finish(self, observed: Observed, normalised: np.ndarray, text: Text) -> Answer:
        robot, request = observed.robot, observed.request
        chunk, limited = robot.denormalise(normalised), False
        if not robot.native or self._text_only:
            return Answer(chunk, self.frame_of(robot), *text)
        frame = request.frame or robot.frame
        if frame != robot.frame:
            chunk = control.change_frame(chunk, request.state, to_tool=frame == "tool")
        if self._limits or not robot.clipped:  # clipping is a limit already
            chunk, limited = control.limit(chunk, self._limits or control.Limits())
        return Answer(chunk, frame, *text, limited)

    def _speak(self, prefix: trunk.Prefix, mode: Mode) -> list[Text]:
        greedy = np.full((len(prefix.mask), 1, SamplingConfig(mode=mode).limit), decoding.GREEDY, np.float32)
        drawn = jax.device_get(self._decode(self._weights, prefix, jnp.array(self._tokenizer.marker(mode)), greedy))
        ends, reasoning = (drawn.lengths - drawn.finished)[:, 0], mode == "reasoning"
        texts = self._tokenizer.decode([ids[:end].tolist() for ids, end in zip(drawn.tokens[:, 0], ends, strict=True)])
        return [
            (action.strip() if done and not isinstance(action, Invalid) else None, why.strip() if reasoning else None)
            for (why, action), done in zip(
                (self._tokenizer.split(t, reasoning) for t in texts), drawn.finished[:, 0], strict=True
            )
        ]


def _limits(robots: contract.Robots, top_speed: float | None, top_turn_rate: float | None) -> control.Limits | None:
    """The limits that the user gave, if any."""
    given = {"speed_m_s": top_speed, "turn_deg_s": top_turn_rate}
    chosen = {name: value for name, value in given.items() if value is not None}
    if not chosen:
        return None
    if not all(value > 0 for value in chosen.values()):
        raise UserError("the top speed and the top turn rate must be above 0")
    imported = [name for name, robot in robots.items() if not robot.native]
    if imported:
        raise UserError(
            f"the units and rate of {', '.join(imported)} are an imported model's, so no top speed or turn rate can "
            "be kept; limit the robot in its client, or choose another embodiment"
        )
    return control.Limits(**chosen)
