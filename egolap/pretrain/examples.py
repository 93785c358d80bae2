"""Samples as batches of supervised examples. Each example's random choices come from its own generator."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from egolap.config.supervised import SupervisedConfig
from egolap.data.dataset import Sample
from egolap.data.loader import calibration_samples
from egolap.data.mixture import Mixture
from egolap.data.observation import ObservationBatch
from egolap.data.padding import pad
from egolap.data.processor import Processor
from egolap.model import expert
from egolap.targets.target import TextTarget
from egolap.training.feature_cache import FeatureCache


class Examples(NamedTuple):
    """All that the supervised loss needs of a batch, its random numbers included."""

    observations: ObservationBatch
    blank: Bool[np.ndarray | Array, "B C"]  # the cameras whose images are turned black
    augmentation_keys: UInt32[np.ndarray | Array, "B 2"]
    text: Int[np.ndarray | Array, "B N"]
    labels: Int[np.ndarray | Array, "B N"]  # the token after each of `text`
    loss_mask: Bool[np.ndarray | Array, "B N"]
    actions: Float[np.ndarray | Array, "B steps size"]
    noise: Float[np.ndarray | Array, "B *draws steps size"]
    time: Float[np.ndarray | Array, "B *draws"]


class ExampleMaker:
    """Makes batches of one shape, which is measured on the data."""

    def __init__(
        self,
        config: SupervisedConfig,
        processor: Processor,
        target: TextTarget,
        data: Mixture,
        features: FeatureCache | None = None,
    ) -> None:
        self._config, self._processor, self._target, self._features = config, processor, target, features
        self._cameras = data.cameras
        self._prompt_length = processor.token_counts(data.train).padded_prompt
        samples = calibration_samples(data.train)
        reasons = [target.reasons(sample) if config.reasoning_context else "" for sample in samples]
        texts = map(processor.tokenizer.target, target.actions(samples), reasons)
        self.text_length = max(len(ids) for ids, _ in texts) - 1

    def make(self, samples: Sequence[Sample], generators: Sequence[np.random.Generator]) -> Examples:
        """Make a batch, with one generator for each sample."""
        processor = self._processor
        rows = []
        for sample, action, rng in zip(samples, self._target.actions(samples), generators, strict=True):
            ids, loss_mask = self._text(action, self._target.reasons(sample), rng)
            blank, hidden = self._drop_cameras(sample.cameras, rng)
            draws = [expert.draw_flow(processor.model.expert, rng) for _ in range(self._config.flow_samples)]
            noise, time = map(np.stack, zip(*draws, strict=True))
            state_noise = rng.normal(0, self._config.augmentation.state_noise, len(sample.state))
            key = rng.integers(2**32, size=2, dtype=np.uint32)
            rows.append((ids, loss_mask, blank, hidden, noise, time, state_noise, key))
        texts, loss_masks, blanks, hiddens, noises, times, state_noises, keys = zip(*rows, strict=True)

        observations = [processor.observation(sample) for sample in samples]
        batch = processor.batch(observations, self._cameras, self._prompt_length, state_noise=state_noises)
        blank, hidden = pad(blanks, self._cameras).values, pad(hiddens, self._cameras).values
        if self._features:
            blanked = batch._replace(pixels=batch.pixels * ~blank[..., None, None, None])
            batch = self._features.attach(blanked)
        return Examples(
            observations=batch._replace(camera_mask=batch.camera_mask & ~hidden),
            blank=blank,
            augmentation_keys=np.stack(keys),
            text=pad([ids[:-1] for ids in texts], self.text_length).values,
            labels=pad([ids[1:] for ids in texts], self.text_length).values,
            loss_mask=pad([mask[1:] for mask in loss_masks], self.text_length).values,
            actions=np.stack([processor.actions(sample) for sample in samples]),
            noise=np.stack(noises),
            time=np.stack(times),
        )

    def _text(self, action: str | list[int], reasons: str, rng: np.random.Generator) -> tuple[list[int], list[bool]]:
        """The target and its loss mask (Eq. 7): one coin puts the reasoning in it, and another gives that loss."""
        chances = self._config.reasoning_context, self._config.reasoning_loss
        in_context, learnt = (rng.random(2) < chances).tolist()
        return self._processor.tokenizer.target(action, reasons if in_context else "", learnt)

    def _drop_cameras(
        self, cameras: Sequence[str], rng: np.random.Generator
    ) -> tuple[Bool[np.ndarray, " C"], Bool[np.ndarray, " C"]]:
        """Choose which cameras are blanked, and which of those are also masked."""
        augmentation = self._config.augmentation
        drop, show = rng.random((2, len(cameras)))
        blank = (drop < augmentation.wrist_dropout) & (np.array(cameras) != "base")
        if blank.all():
            blank[:] = False
        return blank, blank & (show >= augmentation.show_blank)
