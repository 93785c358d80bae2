"""Translates between the messages of openpi's and LAP's clients and a policy's requests and answers."""

from typing import Annotated, Any

import msgpack
import numpy as np
import pydantic

from egolap import wire
from egolap.data.episode import Camera
from egolap.errors import UserError
from egolap.language.prompt import FRAME_NAMES
from egolap.policy import Answer, Mode, Policy, Request

IMAGE_KEYS: dict[str, Camera] = {
    "base_0_rgb": "base",
    "left_wrist_0_rgb": "left_wrist",
    "right_wrist_0_rgb": "right_wrist",
    "base": "base",
    "left_wrist": "left_wrist",
    "right_wrist": "right_wrist",
    # openpi's DROID client
    "exterior_image_1_left": "base",
    "wrist_image_left": "left_wrist",
    # openpi's LIBERO client
    "image": "base",
    "wrist_image": "left_wrist",
}
ROTATION_VALUES = 18  # in two arms' rotation matrices, which have an image's shape but are not one
DROID_STATE = ("joint_position", "gripper_position")
FRAMES = {words: frame for frame, words in FRAME_NAMES.items()}


class Message(pydantic.BaseModel):
    """The fields of a client's request. Other keys are ignored, as openpi does, unless they hold an image."""

    prompt: str
    observation: dict[str, Any] = {}
    frame_description: str | None = None
    embodiment: str | None = None
    text: Mode | None = None
    seed: Annotated[int, pydantic.Field(ge=0)] | None = None


def metadata(policy: Policy) -> dict[str, Any]:
    """Builds the first message that a client gets. An imported checkpoint does not record its rows a second."""
    steps = policy.metadata.model.expert.steps
    robots = {
        name: {
            "frame": policy.frame_of(robot),
            "cameras": robot.cameras,
            "state_size": robot.state_size,
            "action_size": robot.action_size,
            "rows_per_second": steps if robot.native else None,
        }
        for name, robot in policy.robots.items()
    }
    return {"embodiments": robots, "action_horizon": steps, "text": policy.modes}


def read_request(frame: bytes | str) -> tuple[Request, Mode | None]:
    """Decodes and checks a client's message, and returns the request and the kind of text that it asks for."""
    try:
        fields = wire.decode(frame) if isinstance(frame, bytes) else None
    except (ValueError, TypeError, LookupError, OverflowError, SyntaxError, msgpack.UnpackException):
        fields = None
    if not isinstance(fields, dict):
        raise UserError("a request is one binary msgpack map, with arrays packed as openpi-client packs them")
    try:
        message = Message.model_validate(fields)
    except pydantic.ValidationError as error:
        first = error.errors(include_input=False)[0]
        raise UserError(f"{first['loc'][0]}: {first['msg']}") from None
    values = {str(key).removeprefix("observation/"): value for key, value in fields.items()} | message.observation
    images = _images(values)
    if message.frame_description not in (None, *FRAMES):
        raise UserError(f"frame_description must be one of: {', '.join(FRAMES)}")
    action_frame = FRAMES.get(message.frame_description or "")
    return Request(message.prompt, images, _state(values), message.embodiment, action_frame, message.seed), message.text


def write_reply(answer: Answer) -> dict[str, Any]:
    """Converts an answer to a reply's fields. LAP's clients look for the language action under `reasoning`."""
    return answer._asdict() | {"reasoning": answer.language_action}


def _images(values: dict[str, Any]) -> dict[Camera, Any]:
    """Collects a message's images by camera, and refuses one that would go unused."""
    images: dict[Camera, Any] = {}
    for key, value in values.items():
        if key in IMAGE_KEYS and value is not None:
            if IMAGE_KEYS[key] in images:
                raise UserError(f"{key} is a second image for the {IMAGE_KEYS[key]} camera; send one")
            if isinstance(value, bytes):  # a small JPEG can decode to far more than a message may hold
                raise UserError(f"{key} must be an array of shape (height, width, 3)")
            images[IMAGE_KEYS[key]] = value
        elif isinstance(value, np.ndarray) and value.ndim == 3 and 3 in value.shape and value.size > ROTATION_VALUES:
            raise UserError(f"{key:.80} is no camera; use base_0_rgb, left_wrist_0_rgb or right_wrist_0_rgb")
    return images


def _state(values: dict[str, Any]) -> np.ndarray:
    try:
        parts = [values["state"]] if "state" in values else [values[key] for key in DROID_STATE]
        return np.concatenate([np.atleast_1d(np.asarray(part, np.float32)) for part in parts])
    except (KeyError, ValueError, TypeError, OverflowError):
        raise UserError("observation needs a state, which is an array of numbers") from None
