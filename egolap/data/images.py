"""Storing images, and letterboxing them for the model."""

import base64
import io

import numpy as np
import simplejpeg
from jaxtyping import UInt8
from PIL import ExifTags, Image, ImageOps

from egolap.errors import UserError

QUALITY = 92
FORMATS = ["JPEG", "PNG"]
BLACK = 12  # of 255; no pixel of a black image is brighter
Picture = bytes | UInt8[np.ndarray, "height width 3"]


def fit(width: int, height: int, size: int) -> tuple[int, int]:
    """Scales a width and height, at the same aspect ratio, so that the longer side equals `size`."""
    longer = max(width, height)
    return max(1, width * size // longer), max(1, height * size // longer)


def compress(picture: Picture, size: int) -> bytes:
    """Encodes an image as a colour JPEG whose sides are at most `size`. One that is so already is returned as it is."""
    picture = _upright(picture) if isinstance(picture, bytes) else picture
    if isinstance(picture, bytes):
        if simplejpeg.is_jpeg(picture):
            height, width, colour_space, _ = simplejpeg.decode_jpeg_header(picture)
            if max(height, width) <= size and colour_space == "YCbCr":
                return picture
    elif np.shape(picture)[2:] != (3,) or picture.dtype != np.uint8:
        raise UserError("each image must be a uint8 array of shape (height, width, 3)")
    return simplejpeg.encode_jpeg(np.asarray(_resized(picture, size, enlarge=False)), QUALITY, fastdct=False)


def letterbox(picture: Picture, size: int) -> UInt8[np.ndarray, "S S 3"]:
    """Resizes an image at its aspect ratio, and pads it square with black. An odd pixel goes to the bottom or right."""
    if isinstance(picture, bytes) and max(simplejpeg.decode_jpeg_header(picture)[:2]) == size:
        picture = simplejpeg.decode_jpeg(picture)
    if isinstance(picture, bytes) or max(picture.shape[:2]) != size:
        picture = np.asarray(_resized(picture, size, enlarge=True))
    canvas = np.zeros((size, size, 3), np.uint8)
    height, width, _ = picture.shape
    top, left = (size - height) // 2, (size - width) // 2
    canvas[top : top + height, left : left + width] = picture
    return canvas


def is_black(jpeg: bytes) -> bool:
    """Returns whether a JPEG is black all over, judged at the smallest scale to which it decodes."""
    return bool(simplejpeg.decode_jpeg(jpeg, min_height=1, min_width=1).max() <= BLACK)


def thumbnail(jpeg: bytes, size: int) -> bytes:
    """Shrinks a JPEG to at most `size`, at a lower quality."""
    return simplejpeg.encode_jpeg(np.asarray(_resized(jpeg, size, enlarge=False)), 80, colorsubsampling="420")


def data_url(jpeg: bytes) -> str:
    """Wraps a JPEG in a base64 `data:` URL."""
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"


def _upright(file: bytes) -> Picture:
    """Applies an image's EXIF orientation, as a viewer would. A file that needs none is returned as it is."""
    if b"Exif\0" not in file and b"eXIf" not in file:
        return file
    image = Image.open(io.BytesIO(file), formats=FORMATS)
    if image.getexif().get(ExifTags.Base.Orientation, 1) == 1:
        return file
    return np.asarray(ImageOps.exif_transpose(image).convert("RGB"))


def _resized(picture: Picture, size: int, enlarge: bool) -> Image.Image:
    if isinstance(picture, bytes):
        image: Image.Image = Image.open(io.BytesIO(picture), formats=FORMATS)
    else:
        image = Image.fromarray(picture)
    shape = fit(*image.size, size if enlarge else min(size, max(image.size)))
    image.draft("RGB", shape)  # shrinks while decoding
    return image.convert("RGB").resize(shape, Image.Resampling.BILINEAR)
