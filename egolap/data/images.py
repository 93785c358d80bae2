"""Storing images, and letterboxing them for the model."""

import base64
import io

import numpy as np
from jaxtyping import UInt8
from PIL import Image

QUALITY = 92


def fit(width: int, height: int, size: int) -> tuple[int, int]:
    """The same shape, with the longer side equal to `size`."""
    longer = max(width, height)
    return max(1, width * size // longer), max(1, height * size // longer)


def compress(pixels: UInt8[np.ndarray, "height width 3"], size: int) -> bytes:
    image, buffer = Image.fromarray(pixels), io.BytesIO()
    if max(image.size) > size:
        image = image.resize(fit(*image.size, size), Image.Resampling.BILINEAR)
    image.save(buffer, "JPEG", quality=QUALITY, subsampling=0)
    return buffer.getvalue()


def letterbox(picture: bytes | UInt8[np.ndarray, "height width 3"], size: int) -> UInt8[np.ndarray, "S S 3"]:
    """Resized with its shape kept, and padded with black. An odd pixel goes to the bottom or right."""
    image = (
        Image.open(io.BytesIO(picture), formats=["JPEG"]) if isinstance(picture, bytes) else Image.fromarray(picture)
    )
    width, height = fit(*image.size, size)
    image.draft("RGB", (width, height))  # shrinks while decoding
    canvas = Image.new("RGB", (size, size))
    canvas.paste(image.resize((width, height), Image.Resampling.BILINEAR), ((size - width) // 2, (size - height) // 2))
    return np.asarray(canvas)


def thumbnail(jpeg: bytes, size: int) -> bytes:
    image, buffer = Image.open(io.BytesIO(jpeg), formats=["JPEG"]), io.BytesIO()
    image.thumbnail((size, size))
    image.save(buffer, "JPEG", quality=80)
    return buffer.getvalue()


def data_url(jpeg: bytes) -> str:
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
