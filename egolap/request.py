"""What a policy is asked, checked as a recording's frames are. `data.contract` checks that it fits a robot."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import simplejpeg
from jaxtyping import UInt8
from PIL import Image

from egolap.data.episode import Camera
from egolap.data.images import BLACK
from egolap.data.observation import Observation
from egolap.errors import UserError
from egolap.language.prompt import FRAME_NAMES, Frame

Images = Mapping[Camera, Any]  # arrays of shape (height, width, 3), PIL images, JPEG bytes, or None
MAX_INSTRUCTION = 10_000  # characters
MAX_SIDE = 8192  # pixels


@dataclass(frozen=True)
class Request(Observation):
    """An observation, and how to answer it. An image may also be a PIL image, floats from 0 to 1, or None."""

    frame: Frame | None = None  # in which to answer; by default, the embodiment's
    seed: int | Sequence[int] | None = None  # of the expert's noise; by default, the policy's own stream


def checked(request: Request) -> Request:
    """The request with its state as float32, its images as uint8, and no entry for a missing camera."""
    if not isinstance(request, Request):
        raise UserError(f"a batch holds a {type(request).__name__}; give a list of egolap.policy.Request")
    if not isinstance(request.instruction, str) or not any(map(str.isalnum, request.instruction)):
        raise UserError("the instruction is blank, or is no text; give the task in words")
    if len(request.instruction) > MAX_INSTRUCTION:
        raise UserError(f"the instruction has over {MAX_INSTRUCTION} characters; shorten it")
    if request.frame not in (None, *FRAME_NAMES):
        raise UserError(f"frame is {request.frame!r}; give one of {', '.join(FRAME_NAMES)}")
    try:
        np.random.SeedSequence(request.seed)
    except (TypeError, ValueError):
        raise UserError(f"seed is {request.seed!r}; give a whole number from 0 up") from None
    try:
        state = np.asarray(request.state, np.float32)
    except (TypeError, ValueError, OverflowError):
        raise UserError("state must be a row of finite numbers") from None
    return dataclasses.replace(request, images=_cameras(request.images), state=state)


def channels_last(image: Any) -> Any:
    """Moves an array's channels to the end if they come first, as in LeRobot's tensors. Anything else is kept."""
    shape = tuple(getattr(image, "shape", ()))
    return np.moveaxis(np.asarray(image), 0, -1) if len(shape) == 3 and shape[0] == 3 != shape[2] else image


def _cameras(images: Images) -> dict[Camera, UInt8[np.ndarray, "height width 3"]]:
    if not isinstance(images, Mapping):
        raise UserError("images must map cameras to pictures, as in {'base': rgb}")
    given = {camera: _pixels(camera, image) for camera, image in images.items() if image is not None}
    brightest = {camera: image.max() for camera, image in given.items()}
    if given and max(brightest.values()) <= BLACK:
        raise UserError(f"every image is black ({', '.join(map(str, given))}); check the cameras")
    return {camera: image for camera, image in given.items() if brightest[camera]}  # clients fill a gap with zeros


def _pixels(camera: Camera, image: Any) -> UInt8[np.ndarray, "height width 3"]:
    if isinstance(image, bytes):  # as a dataset's samples hold it
        image = _decoded(camera, image)
    if isinstance(image, Image.Image):
        image = image.convert("RGB")
    pixels = np.asarray(image) if hasattr(image, "__array__") or isinstance(image, Image.Image) else np.empty(0)
    if pixels.shape[2:] != (3,) or not pixels.size or max(pixels.shape) > MAX_SIDE:
        raise UserError(f"the {camera} image must be an array of shape (height, width, 3), within {MAX_SIDE}")
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype.kind != "f" or not ((pixels >= 0) & (pixels <= 1)).all():
        raise UserError(f"the {camera} image must hold uint8, or floats from 0 to 1")
    return (255 * pixels).astype(np.uint8)


def _decoded(camera: Camera, jpeg: bytes) -> UInt8[np.ndarray, "height width 3"]:
    with contextlib.suppress(ValueError):
        if max(simplejpeg.decode_jpeg_header(jpeg)[:2]) <= MAX_SIDE:
            return simplejpeg.decode_jpeg(jpeg)
    raise UserError(f"the {camera} image's bytes must be a JPEG file, within {MAX_SIDE} pixels a side")
