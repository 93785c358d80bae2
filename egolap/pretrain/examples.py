"""Windows as supervised examples. Each one's random choices come from its own generator."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from egolap.config.jobs import PretrainConfig
from egolap.data import loader
from egolap.data.dataset import Sample
from egolap.data.mixture import Mixture
from egolap.language.tokens import Tokenizer
from egolap.model import expert
from egolap.targets.target import Target


class Examples(NamedTuple):
    views: loader.ObservationBatch
    blank: Bool[np.ndarray | Array, "B C"]
    augmentation_keys: UInt32[np.ndarray | Array, "B 2"]
    text: Int[np.ndarray | Array, "B N"]
    labels: Int[np.ndarray | Array, "B N"]  # the token after each of `text`
    supervised: Bool[np.ndarray | Array, "B N"]
    actions: Float[np.ndarray | Array, "B steps size"]
    noise: Float[np.ndarray | Array, "B steps size"]
    time: Float[np.ndarray | Array, " B"]


class Sizes(NamedTuple):
    """What every batch is padded to."""

    cameras: int
    image: int
    prompt: int
    text: int


def measure(
    config: PretrainConfig, processor: loader.Processor, target: Target, data: Mixture, image_size: int
) -> Sizes:
    windows = loader.calibration_samples(data.train)
    reasons = [target.reasons(window) if config.reasoning_context else "" for window in windows]
    longest = max(len(ids) for ids, _ in map(processor.tokenizer.target, target.actions(windows), reasons))
    return Sizes(data.cameras, image_size, processor.room(data.train).prompt, longest - 1)


def make_examples(
    config: PretrainConfig,
    processor: loader.Processor,
    target: Target,
    sizes: Sizes,
    windows: Sequence[Sample],
    generators: Sequence[np.random.Generator],
) -> Examples:
    texts = zip(target.actions(windows), map(target.reasons, windows), generators, strict=True)
    targets = [_text(config, processor.tokenizer, *each) for each in texts]
    drops = [_drop_cameras(config, window.cameras, rng) for window, rng in zip(windows, generators, strict=True)]
    blank, hidden = (loader.pad(rows, sizes.cameras).values for rows in zip(*drops, strict=True))
    noise, time = map(np.stack, zip(*(expert.draw_flow(processor.expert, rng) for rng in generators), strict=True))
    jitter = [
        rng.normal(0, config.augmentation.state_noise, len(w.state)) for w, rng in zip(windows, generators, strict=True)
    ]
    views = loader.stack(list(map(processor.observation, windows, jitter)), sizes.image, sizes.cameras, sizes.prompt)
    return Examples(
        views=views._replace(cameras=views.cameras & ~hidden),
        blank=blank,
        augmentation_keys=np.stack([rng.integers(2**32, size=2, dtype=np.uint32) for rng in generators]),
        text=loader.pad([ids[:-1] for ids, _ in targets], sizes.text).values,
        labels=loader.pad([ids[1:] for ids, _ in targets], sizes.text).values,
        supervised=loader.pad([supervised[1:] for _, supervised in targets], sizes.text).values,
        actions=np.stack([processor.actions(window) for window in windows]),
        noise=noise,
        time=time,
    )


def _text(
    config: PretrainConfig, tokenizer: Tokenizer, action: str | list[int], reasons: str, rng: np.random.Generator
) -> tuple[list[int], list[bool]]:
    """Eq. 7: one coin puts the reasoning in the target, and another gives it loss."""
    context, learn = (rng.random(2) < (config.reasoning_context, config.reasoning_loss)).tolist()
    return tokenizer.target(action, reasons if context else "", learn)


def _drop_cameras(
    config: PretrainConfig, cameras: Sequence[str], rng: np.random.Generator
) -> tuple[Bool[np.ndarray, " C"], Bool[np.ndarray, " C"]]:
    """Which cameras are blanked, and which of those are also masked."""
    drop, show = rng.random((2, len(cameras)))
    blank = (drop < config.augmentation.wrist_dropout) & (np.array(cameras) != "base")
    blank &= not blank.all()
    return blank, blank & (show >= config.augmentation.show_blank)
