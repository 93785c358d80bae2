"""Windows as supervised examples. Each one's random choices come from its own generator."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from egolap.config.jobs import PretrainConfig
from egolap.data import loader
from egolap.data.dataset import Window
from egolap.model import expert


class Examples(NamedTuple):
    views: loader.Views
    blank: Bool[np.ndarray | Array, "B C"]
    augmentation_keys: UInt32[np.ndarray | Array, "B 2"]
    text: Int[np.ndarray | Array, "B N"]
    labels: Int[np.ndarray | Array, "B N"]  # the token after each of `text`
    supervised: Bool[np.ndarray | Array, "B N"]
    actions: Float[np.ndarray | Array, "B steps size"]
    noise: Float[np.ndarray | Array, "B steps size"]
    time: Float[np.ndarray | Array, " B"]


def make_examples(
    config: PretrainConfig,
    encoder: loader.Encoder,
    cameras: int,
    room: loader.Room,
    image_size: int,
    windows: Sequence[Window],
    generators: Sequence[np.random.Generator],
) -> Examples:
    targets = [_target(config, encoder, window, rng) for window, rng in zip(windows, generators, strict=True)]
    drops = [_drop_cameras(config, window.cameras, rng) for window, rng in zip(windows, generators, strict=True)]
    blank, hidden = (loader.pad(rows, cameras).values for rows in zip(*drops, strict=True))
    noise, time = map(np.stack, zip(*(expert.draw_flow(encoder.expert, rng) for rng in generators), strict=True))
    jitter = [
        rng.normal(0, config.augmentation.state_noise, len(w.state)) for w, rng in zip(windows, generators, strict=True)
    ]
    views = loader.stack(list(map(encoder.observation, windows, jitter)), image_size, cameras, room.prompt)
    return Examples(
        views=views._replace(cameras=views.cameras & ~hidden),
        blank=blank,
        augmentation_keys=np.stack([rng.integers(2**32, size=2, dtype=np.uint32) for rng in generators]),
        text=loader.pad([ids[:-1] for ids, _ in targets], room.target - 1).values,
        labels=loader.pad([ids[1:] for ids, _ in targets], room.target - 1).values,
        supervised=loader.pad([supervised[1:] for _, supervised in targets], room.target - 1).values,
        actions=np.stack([encoder.actions(window) for window in windows]),
        noise=noise,
        time=time,
    )


def _target(
    config: PretrainConfig, encoder: loader.Encoder, window: Window, rng: np.random.Generator
) -> tuple[list[int], list[bool]]:
    """Eq. 7: one coin puts the rationale in the target, and another gives it loss."""
    context, learn = (rng.random(2) < (config.reasoning_context, config.reasoning_loss)).tolist()
    return encoder.codec.target(encoder.target(window).action, window.rationale if context else "", learn)


def _drop_cameras(
    config: PretrainConfig, cameras: Sequence[str], rng: np.random.Generator
) -> tuple[Bool[np.ndarray, " C"], Bool[np.ndarray, " C"]]:
    """Which cameras are blanked, and which of those are also masked."""
    drop, show = rng.random((2, len(cameras)))
    blank = (drop < config.augmentation.wrist_dropout) & (np.array(cameras) != "base")
    blank &= not blank.all()
    return blank, blank & (show >= config.augmentation.show_blank)
