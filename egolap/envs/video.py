"""Encodes an episode's frames as a video that a browser plays."""

import io
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import av
import numpy as np
from jaxtyping import UInt8

VP9_OPTIONS = {"crf": "30", "b": "0", "deadline": "realtime", "cpu-used": "8"}  # constant quality, at top speed


def encode_webm(frames: Sequence[UInt8[np.ndarray, "H W 3"]], fps: float) -> bytes:
    """Encodes RGB frames as VP9 in a WebM container."""
    height, width, _ = frames[0].shape
    rate = Fraction(fps).limit_denominator(1001)
    buffer = io.BytesIO()
    with av.open(buffer, "w", "webm") as container:
        stream: Any = container.add_stream("libvpx-vp9", rate, VP9_OPTIONS, width=width, height=height)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        container.mux(stream.encode(None))  # flushes the encoder
    return buffer.getvalue()
