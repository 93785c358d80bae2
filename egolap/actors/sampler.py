"""Samples groups, and does all else that needs no gradient: image features and reference log-probs."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from egolap.checkpoints import manifest, store
from egolap.config.jobs import GrpoConfig, SamplingConfig
from egolap.config.model import ModelConfig
from egolap.data import loader
from egolap.data.loader import Stream
from egolap.language.tokens import EOS, Codec
from egolap.model import decoding, expert, tree, trunk, vision
from egolap.model.layers import Weights
from egolap.rollouts import Group, Probe, ProbeResult, Samples, WeightUpdate, Work
from egolap.training import sync
from egolap.training.mesh import Mesh

PROBE_SEED = 0  # every run is probed with the same random numbers, which pairs the results


def generate(
    model: ModelConfig,
    sampling: SamplingConfig,
    marker: list[int],
    weights: Weights,
    views: loader.Views,
    uniforms: Float[Array, "B G T"],
) -> tuple[trunk.Inputs, trunk.Prefix, decoding.Completions]:
    inputs = vision.observe(model.vision, weights, *views)
    prefix = trunk.encode_prefix(model.trunk, weights, inputs)
    stop = -1 if sampling.ignore_eos else EOS
    drawn = decoding.decode(model.trunk, weights, prefix, jnp.array(marker), uniforms, sampling.temperature, stop)
    return inputs, prefix, drawn


class Sampler:
    """Starts with the weights of the checkpoint `start`, which remain the reference."""

    def __init__(self, config: GrpoConfig, start: str) -> None:
        checkpoint = manifest.Checkpoint.open(start)
        self._config, self._model, self._folder = config, checkpoint.card.model, checkpoint.folder
        self._marker = Codec(checkpoint.card.tokenizer, checkpoint.card.conventions).marker(config.sampling.mode)
        self._mesh = Mesh.claim("sampler", config.sampler)
        self._vision, self._reference = self._read("vision."), self._read("trunk.")
        self._held: sync.Version | None = None
        self._generate = self._mesh.jit(functools.partial(generate, self._model, config.sampling, self._marker))
        self._flow_loss = self._mesh.jit(functools.partial(expert.flow_loss, self._model))
        self._score = self._mesh.jit(
            functools.partial(tree.score, self._model.trunk, temperature=config.sampling.temperature)
        )

    def load(self, update: WeightUpdate) -> None:
        self._held = sync.decode(update, self._held)
        vars(self).pop("_policy", None)

    def sample(self, work: Work) -> list[Group]:
        shape = (self._config.sampling.group_size, self._config.sampling.limit)
        generators = [loader.generator(self._config.seed, Stream.SAMPLING, work.step, i) for i in work.indices]
        uniforms = np.stack([rng.random(shape, np.float32) for rng in generators])
        inputs, _, drawn = self._draw(work, uniforms)
        return self._groups(work, inputs, drawn)

    def _groups(self, work: Work, inputs: trunk.Inputs, drawn: decoding.Completions) -> list[Group]:
        tokens, logprobs, lengths, _ = map(np.asarray, drawn)
        packed = tree.pack(self._marker, tokens, lengths, self._config.update.chunk_tokens)
        reference = np.asarray(self._score(self._reference, inputs, self._mesh.split(packed)))
        features = self._features(work, inputs)
        return [
            Group(
                samples=_samples(drawn, b),
                features=features[b],
                prompt=observation.prompt,
                sampler_logprobs=logprobs[b],
                reference_logprobs=reference[b],
            )
            for b, observation in enumerate(work.observations)
        ]

    def probe(self, probe: Probe) -> list[ProbeResult]:
        generators = [loader.generator(PROBE_SEED, Stream.PROBING, 0, index) for index in probe.indices]
        noise, time = zip(*(expert.draw_flow(self._model.expert, rng) for rng in generators), strict=True)
        shape = (1 + probe.samples, self._config.sampling.limit)
        uniforms = np.stack([rng.random(shape, np.float32) for rng in generators])
        uniforms[:, 0] = decoding.GREEDY
        _, prefix, drawn = self._draw(probe, uniforms)
        flow = self._flow_loss(self._expert, prefix, *self._fill((probe.actions, np.stack(noise), np.stack(time))))
        losses = np.asarray(flow)[: len(generators)].tolist()
        return [ProbeResult(samples=_samples(drawn, b), flow_loss=loss) for b, loss in enumerate(losses)]

    def _draw(self, work: Work, uniforms: np.ndarray) -> tuple[trunk.Inputs, trunk.Prefix, decoding.Completions]:
        views = loader.stack(work.observations, self._model.vision.image_size)
        inputs, prefix, drawn = self._generate(self._vision | self._policy, *self._fill((views, uniforms)))
        return inputs, prefix, jax.device_get(drawn)

    def _features(self, work: Work, inputs: trunk.Inputs) -> list[np.ndarray]:
        """Of each observation's live cameras."""
        features, patches = np.asarray(inputs.features), self._model.vision.patches
        return [features[b, : len(each.images) * patches] for b, each in enumerate(work.observations)]

    def _repeat_last(self, rows: Any) -> Any:
        """A short unit repeats its last observation, so that every unit has one shape."""
        return jax.tree.map(lambda x: x[np.minimum(np.arange(self._config.unit_size), len(x) - 1)], rows)

    def _fill(self, rows: Any) -> Any:
        return self._mesh.split(self._repeat_last(rows))

    @functools.cached_property
    def _policy(self) -> Weights:
        return self._reference | self._mesh.place(self._held.tensors if self._held else {})

    @functools.cached_property
    def _expert(self) -> Weights:
        return self._read("expert.")

    def _read(self, part: str) -> Weights:
        return self._mesh.place(store.load(self._folder / manifest.WEIGHTS, (part,), dtype=self._config.precision))


def _samples(drawn: decoding.Completions, b: int) -> Samples:
    return Samples(
        tokens=np.asarray(drawn.tokens[b]), lengths=np.asarray(drawn.lengths[b]), finished=np.asarray(drawn.finished[b])
    )
