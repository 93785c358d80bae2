"""Between a robot and the model: requests into batches, and normalised chunks into physical ones.

Serving, evaluation and RL all go through this, so RL trains the very policy that is served.
"""

import dataclasses
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Float

from egolap import control
from egolap.checkpoints.manifest import ModelMetadata
from egolap.data import contract, windows
from egolap.data.embodiments import Embodiment
from egolap.data.observation import Observation, ObservationBatch
from egolap.errors import UserError
from egolap.language.prompt import Frame, Space
from egolap.language.tokens import MAX_PROMPT_TOKENS
from egolap.request import Request, checked

Mode = Literal["action", "reasoning"]
Text = tuple[str | None, str | None]  # a language action and its rationale
LONG_PROMPT_TOKENS = 256
CONVERTIBLE = {("base", "tool"), ("head", "tool"), ("tool", "base")}  # by the rotation in the state


class Answer(NamedTuple):
    actions: Float[np.ndarray, "steps action"]
    frame: Space | None  # of its translations; None if an imported model's are not known to have one
    language_action: str | None = None  # None if not asked for, or if the model never got to one
    rationale: str | None = None
    limited: bool = False  # whether the chunk was slowed to the top speed or turn rate
    native: bool = True  # whether the chunk is in this project's conventions, and not in an imported model's


class Processed(NamedTuple):
    """A request that fits `robot`, with its prompt."""

    request: Request
    robot: Embodiment
    prompt: list[int]


class RobotIO:
    """What a checkpoint's robots send and get. `Policy` describes the arguments."""

    def __init__(
        self,
        metadata: ModelMetadata,
        embodiment: str | None,
        instruction_tokens: int,
        top_speed: float | None = None,
        top_turn_rate: float | None = None,
    ) -> None:
        self.metadata = metadata
        self.robots = contract.named(metadata.embodiments, embodiment)
        self.processor = metadata.processor()
        self._limits = _limits(self.robots, top_speed, top_turn_rate)
        self._cameras = max(len(robot.cameras) for robot in self.robots.values())
        usual = max(map(self._longest_bare_prompt, self.robots)) + instruction_tokens
        self._prompt_lengths = usual, max(usual, LONG_PROMPT_TOKENS), max(usual, MAX_PROMPT_TOKENS)

    def frame_of(self, robot: Embodiment) -> Space | None:
        """The frame of a robot's chunks. An imported π0.5's may be joint speeds, and so have none."""
        return robot.frame if robot.native or self.metadata.pretrained else None

    def process(self, request: Request, mode: Mode | None = None) -> Processed:
        """Checks a request, finds its robot, and writes its prompt."""
        request = checked(request)
        robot = contract.robot_for_request(self.robots, request.state, request.images, request.embodiment)
        if mode and robot.joints:
            raise UserError("this robot is in joint space, which has no language actions; ask for no text")
        name = next(name for name, each in self.robots.items() if each is robot)
        named = dataclasses.replace(request, embodiment=name)
        return Processed(named, robot, self.processor.prompt(named, self._prompt_frame(robot, request.frame, mode)))

    def batch(self, observations: Sequence[Observation], prompts: Sequence[list[int]]) -> ObservationBatch:
        """The model's input, with prompts padded to the shortest of the three lengths that fits."""
        length = min(length for length in self._prompt_lengths if length >= max(map(len, prompts)))
        return self.processor.batch(observations, self._cameras, length, prompts)

    def finish(self, processed: Processed, normalised: np.ndarray, text: Text = (None, None)) -> Answer:
        """Puts a chunk into physical units and the frame that was asked for, within the limits."""
        if not np.isfinite(normalised).all():
            raise UserError("the model's actions are not finite; serve another checkpoint")
        robot, request = processed.robot, processed.request
        chunk, limited = self.processor.physical_chunk(robot, normalised), False
        if not robot.native or not len(chunk):
            return Answer(chunk, self.frame_of(robot), *text, native=robot.native)
        if robot.joints:
            is_gripper = windows.gripper_columns(robot.action_size, robot.joints)
            return Answer(np.where(is_gripper, chunk.clip(0, 1), chunk), robot.frame)
        frame = request.frame or robot.frame
        if frame != robot.frame:
            chunk = control.change_frame(chunk, request.state, to_tool=frame == "tool")
        if self._limits or not robot.clipped:  # clipping is a limit already
            chunk, limited = control.limit(chunk, self._limits or control.Limits())
        return Answer(chunk, frame, *text, limited)

    def _longest_bare_prompt(self, name: str) -> int:
        """Counts the tokens of a robot's prompt with no instruction, and with the state that has the most digits."""
        return len(self.processor.prompt(Observation("", {}, np.array(self.robots[name].statistics.state.high), name)))

    def _prompt_frame(self, robot: Embodiment, wanted: Frame | None, mode: Mode | None) -> Space:
        """The frame that the prompt names, which is one that the model was trained on. `finish` converts from it."""
        if wanted in (None, robot.frame):
            return robot.frame
        if not robot.native and self.metadata.pretrained and wanted == "tool":
            return wanted  # LAP learnt to say a motion in either frame, and its chunks stay in the base frame
        if not robot.native or (robot.frame, wanted) not in CONVERTIBLE:
            raise UserError(f"this robot's chunks cannot be given in the {wanted} frame; leave frame_description out")
        if mode:
            raise UserError(f"this robot's text is in the {robot.frame} frame only; leave frame_description out")
        return robot.frame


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
    if in_joint_space := [name for name, robot in robots.items() if robot.joints]:
        raise UserError(
            f"{', '.join(in_joint_space)} is in joint space, so its tool's speed is unknown; "
            "give a top joint speed instead, or choose another embodiment"
        )
    return control.Limits(**chosen)
