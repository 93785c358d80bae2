"""Answers a client's message with a policy. The transport is openpi's: one msgpack map each way."""

from typing import Annotated, Any, NamedTuple

import msgpack
import numpy as np
import pydantic

from egolap import wire
from egolap.data.episode import Camera
from egolap.errors import UserError
from egolap.language.prompt import FRAME_NAMES
from egolap.policy import Mode, Policy, Request
from egolap.request import channels_last
from egolap.serving import stock_clients
from egolap.serving.stock_clients import ALOHA, ALOHA_RESET_POSE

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
ALOHA_CAMERAS: dict[str, Camera] = {
    "cam_high": "base",
    "cam_left_wrist": "left_wrist",
    "cam_right_wrist": "right_wrist",
}
ALOHA_UNUSED_CAMERA = "cam_low"
ROTATION_VALUES = 18  # in two arms' rotation matrices, which have an image's shape but are not one
DROID_STATE = ("joint_position", "gripper_position")
FRAMES = {words: frame for frame, words in FRAME_NAMES.items()}


class Message(pydantic.BaseModel):
    """The fields of a client's request. Other keys are its observation, or are ignored unless they hold an image."""

    prompt: str | None = None
    observation: dict[str, Any] = {}
    frame_description: str | None = None
    embodiment: str | None = None
    text: Mode | None = None
    seed: Annotated[int, pydantic.Field(ge=0)] | None = None
    # With an observation as it was recorded:
    task: Any = None
    last_action: Any = None
    rate: float | None = None


class ClientOptions(NamedTuple):
    """What the server does for clients that cannot ask for it."""

    prompt: str | None = None  # for those that send no instruction
    rows: int | None = None  # of a chunk to send, for those that insist on so many


def metadata(policy: Policy) -> dict[str, Any]:
    """Builds the first message that a client gets. An imported checkpoint does not record its rows a second."""
    steps = policy.metadata.model.expert.steps
    robots: dict[str, dict[str, Any]] = {
        name: {
            "frame": policy.frame_of(robot),
            "cameras": robot.cameras,
            "state_size": robot.state_size,
            "action_size": robot.action_size,
            "rows_per_second": steps if robot.native else None,
        }
        for name, robot in policy.robots.items()
    }
    for name, driver in policy.drivers.by_name.items():
        keys = [names[0] for names in driver.keys]
        robots[name]["recorded"] = {"keys": keys, "names": driver.profile.names, "rate": driver.profile.fps}
    described = {"embodiments": robots, "action_horizon": steps, "text": policy.modes, "weights": policy.weights_digest}
    return described | ({"reset_pose": ALOHA_RESET_POSE} if ALOHA.asset in robots else {})


def reply(policy: Policy, frame: bytes | str, options: ClientOptions) -> dict[str, Any]:
    """Decodes and checks a client's message, and returns the fields of its reply."""
    fields, message = _decode(frame)
    prompt = next((text for text in (message.prompt, message.task, options.prompt) if text is not None), None)
    if prompt is None:
        raise UserError("prompt: Field required; send the instruction, or give the server one with --prompt")
    values = fields | message.observation
    if _is_as_recorded(message, values):
        return _targets(policy, message, prompt, values)
    unprefixed = {str(key).removeprefix("observation/"): each for key, each in values.items()}
    answer = _chunk(policy, message, prompt, unprefixed)
    return answer | {"actions": answer["actions"][: options.rows]}


def _decode(frame: bytes | str) -> tuple[dict[Any, Any], Message]:
    try:
        fields = wire.decode(frame) if isinstance(frame, bytes) else None
    except (ValueError, TypeError, LookupError, OverflowError, SyntaxError, msgpack.UnpackException):
        fields = None
    if not isinstance(fields, dict):
        raise UserError("a request is one binary msgpack map, with arrays packed as openpi-client packs them")
    try:
        return fields, Message.model_validate(fields)
    except pydantic.ValidationError as error:
        first = error.errors(include_input=False)[0]
        raise UserError(f"{first['loc'][0]}: {first['msg']}") from None


def _is_as_recorded(message: Message, values: dict[Any, Any]) -> bool:
    """Whether a message has a `task` in place of a `prompt`, or LeRobot's keys in place of a state."""
    if message.task is not None and message.prompt is None:
        return True
    has_state = "state" in values or "observation/state" in values
    return not has_state and any(str(key).startswith("observation.") for key in values)


def _targets(policy: Policy, message: Message, task: str, values: dict[str, Any]) -> dict[str, Any]:
    """Answers an observation that is as its robot recorded it."""
    if message.text or message.frame_description:
        raise UserError("targets have no text or frame; leave out text and frame_description")
    for key, value in values.items():
        _refuse_encoded(key, value)
    options = message.model_dump(include={"rate", "embodiment", "seed"})
    return policy.act(values, task, last_action=message.last_action, **options)._asdict()


def _chunk(policy: Policy, message: Message, prompt: str, values: dict[str, Any]) -> dict[str, Any]:
    """Answers an observation that is in the model's own terms, or in those of a stock client."""
    if message.frame_description not in (None, *FRAMES):
        raise UserError(f"frame_description must be one of: {', '.join(FRAMES)}")
    state, embodiment = _state(values), message.embodiment
    if client := stock_clients.recognise(values, state):
        embodiment = stock_clients.choose_robot(client, policy, embodiment)
    if client == ALOHA:
        state, values = stock_clients.aloha_state(state), _aloha_images(values["images"])
    frame = FRAMES.get(message.frame_description or "")
    request = Request(prompt, _images(values), state, embodiment, frame, message.seed)
    (answer,) = policy.answer([request], message.text)
    actions = stock_clients.aloha_actions(state, answer.actions) if client == ALOHA else answer.actions
    return answer._asdict() | {"actions": actions, "reasoning": answer.language_action}  # where LAP's clients look


def _aloha_images(images: dict[str, Any]) -> dict[str, Any]:
    used = {key: image for key, image in images.items() if key != ALOHA_UNUSED_CAMERA}
    return {ALOHA_CAMERAS.get(key, str(key)): channels_last(image) for key, image in used.items()}


def _refuse_encoded(key: str, value: Any) -> None:
    if isinstance(value, bytes):  # a small JPEG can decode to far more than a message may hold
        raise UserError(f"{key!s:.80} must be an array, and an image one of shape (height, width, 3)")


def _images(values: dict[str, Any]) -> dict[Camera, Any]:
    """Collects a message's images by camera, and refuses one that would go unused."""
    images: dict[Camera, Any] = {}
    for key, value in values.items():
        if key in IMAGE_KEYS and value is not None:
            if IMAGE_KEYS[key] in images:
                raise UserError(f"{key} is a second image for the {IMAGE_KEYS[key]} camera; send one")
            _refuse_encoded(key, value)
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
