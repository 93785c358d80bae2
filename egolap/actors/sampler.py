"""Samples groups, and does all else that needs no gradient: image features and reference log-probs."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from egolap import wire
from egolap.checkpoints import manifest, store
from egolap.config.jobs import GrpoConfig
from egolap.data import loader
from egolap.data.loader import Stream
from egolap.language.tokens import EOS, Tokenizer
from egolap.model import decoding, expert, tree, trunk, vision
from egolap.model.layers import Weights
from egolap.rollouts import Completions, Group, Probe, ProbeResult, RolloutRequest, WeightUpdate
from egolap.training import sync
from egolap.training.mesh import Mesh

PROBE_SEED = 0  # every run is probed with the same random numbers, which pairs the results
Unchanging = tuple[trunk.PrefixInputs, trunk.Prefix]  # an observation's image features, and the reference's prefix


class Sampler:
    """Starts with the weights of the checkpoint `start`, which remain the reference."""

    def __init__(self, config: GrpoConfig, start: str) -> None:
        checkpoint, sampling = manifest.Checkpoint.open(start), config.sampling
        self._config, self._model, self._folder = config, checkpoint.metadata.model, checkpoint.folder
        self._marker = Tokenizer(checkpoint.metadata.tokenizer, checkpoint.metadata.conventions).marker(sampling.mode)
        self._mesh = Mesh.claim("sampler", config.sampler)
        self._vision, self._reference = self._read("vision."), self._read("trunk.")
        self._held: sync.Version | None = None
        self._kept: dict[str, Unchanging] = {}
        self._room = sampling.reuse_gib * 2**30

        def compiled(function: Any, *given: Any, **named: Any) -> Any:
            return self._mesh.jit(functools.partial(function, *given, **named))

        model, stop = self._model, -1 if sampling.ignore_eos else EOS
        self._observe = self._mesh.jit(functools.partial(vision.observe, model.vision), mostly_prefix=True)
        self._encode = self._mesh.jit(functools.partial(trunk.encode_prefix, model.trunk), mostly_prefix=True)
        self._encode_for_learner = compiled(trunk.encode_for_gradient, model.trunk, config.learner.remat)
        self._decode = compiled(
            decoding.decode, model.trunk, temperature=sampling.temperature, stop=stop, merge=sampling.merge
        )
        self._score = compiled(tree.score, model.trunk, temperature=sampling.temperature)
        self._flow_loss = compiled(expert.flow_loss, model)
        self._join = self._mesh.jit(lambda parts: jax.tree.map(lambda *x: jnp.concatenate(x), *parts))

    def load(self, update: WeightUpdate) -> None:
        self._held = sync.decode(update, self._held)
        vars(self).pop("_trained", None)

    def sample(self, work: RolloutRequest) -> list[Group]:
        seen, references = zip(*self._unchanging(work), strict=True)
        drawn, encoded = self._draw(work, inputs := self._join(seen))
        logprobs, scored = np.asarray(drawn.logprobs), self._reference_logprobs(references, drawn)
        return [
            Group(
                samples=_samples(drawn, b),
                features=features,
                prompt=work.observations[b].prompt,
                sampler_logprobs=logprobs[b],
                reference_logprobs=scored[b],
                encoded=encoded.get(b),
            )
            for b, features in enumerate(self._features(work, inputs))
        ]

    def probe(self, probe: Probe) -> list[ProbeResult]:
        losses, prefix, generators = self._probe_expert(probe)
        shape = (1 + probe.samples, self._config.sampling.limit)
        uniforms = np.stack([rng.random(shape, np.float32) for rng in generators])
        uniforms[:, 0] = decoding.GREEDY
        drawn = self._complete(prefix, uniforms)
        return [ProbeResult(samples=_samples(drawn, b), flow_loss=loss) for b, loss in enumerate(losses)]

    def flow_losses(self, probe: Probe) -> list[float]:
        return self._probe_expert(probe)[0]

    def _probe_expert(self, probe: Probe) -> tuple[list[float], trunk.Prefix, list[np.random.Generator]]:
        """The flow losses, and what sampling goes on from."""
        generators = [loader.generator(PROBE_SEED, Stream.PROBING, 0, index) for index in probe.indices]
        noise, time = zip(*(expert.draw_flow(self._model.expert, rng) for rng in generators), strict=True)
        inputs = self._join([self._observe(self._vision, *self._mesh.split(part)) for part in self._parts(probe)])
        prefix = self._encode(self._reference | self._trained, inputs)
        flow = self._flow_loss(self._expert, prefix, *self._fill((probe.actions, np.stack(noise), np.stack(time))))
        return np.asarray(flow)[: len(generators)].tolist(), prefix, generators

    def _draw(
        self, work: RolloutRequest, inputs: trunk.PrefixInputs
    ) -> tuple[decoding.Decoded, dict[int, trunk.PrefixVjp]]:
        """Also, if they are shared, the prefixes of the learner's passes, by each one's first row."""
        config, encoded = self._config, {}
        generators = [loader.generator(config.seed, Stream.SAMPLING, work.step, i) for i in work.indices]
        uniforms = [rng.random((config.sampling.group_size, config.sampling.limit), np.float32) for rng in generators]
        if config.fleet.share_prefix:
            frozen = {name: value for name, value in self._reference.items() if name not in self._trained}
            for first, part in _in_parts(jax.device_get(inputs), config.pass_size).items():
                encoded[first] = self._encode_for_learner(self._trained, frozen, self._mesh.split(part))
            prefix = self._join([each.prefix for each in encoded.values()])
        else:
            prefix = self._encode(self._reference | self._trained, inputs)
        return self._complete(prefix, np.stack(uniforms)), encoded

    def _complete(self, prefix: trunk.Prefix, uniforms: np.ndarray) -> decoding.Decoded:
        weights, marker = self._reference | self._trained, np.array(self._marker, np.int32)
        return jax.device_get(self._decode(weights, prefix, marker, self._fill(uniforms)))

    def _reference_logprobs(self, prefixes: Sequence[trunk.Prefix], drawn: decoding.Decoded) -> np.ndarray:
        """No more at a time than the learner takes, since observations that go together wait for the longest."""
        config, scored = self._config, []
        together = math.gcd(config.sampling.batch, config.update.batch)
        for index, part in enumerate(_in_parts(drawn, together * config.sampler.devices).values()):
            tokens, lengths = np.asarray(part.tokens), np.asarray(part.lengths)
            packed = tree.pack(self._marker, tokens, lengths, config.update.chunk_tokens, config.sampling.merge)
            prefix = self._join(prefixes[index * together :][:together])
            scored.append(self._score(self._reference, prefix, self._mesh.split(packed)))
        return np.concatenate(scored)

    def _unchanging(self, work: RolloutRequest) -> list[Unchanging]:
        """Each device takes one observation at a time, so what is kept has the very bits that computing gives."""
        found = []
        for part in self._parts(work):
            key = wire.digest(part._asdict())
            if (result := self._kept.get(key)) is None:
                inputs = self._observe(self._vision, *self._mesh.split(part))
                result = inputs, self._encode(self._reference, inputs)
                # Nothing is ever evicted: in a shuffled epoch, what came last is no likelier to come next.
                if work.recurs and (size := sum(x.nbytes for x in jax.tree.leaves(result))) <= self._room:
                    self._kept[key], self._room = result, self._room - size
            found.append(result)
        return found

    def _parts(self, work: RolloutRequest) -> list[loader.ObservationBatch]:
        views = loader.stack(work.observations, self._model.vision.image_size, prompt_room=work.prompt_room)
        return list(_in_parts(self._repeat_last(views), self._config.sampler.devices).values())

    def _features(self, work: RolloutRequest, inputs: trunk.PrefixInputs) -> list[np.ndarray]:
        """Of each observation's live cameras."""
        features, patches = np.asarray(inputs.features), self._model.vision.patches
        return [features[b, : len(each.images) * patches] for b, each in enumerate(work.observations)]

    def _repeat_last(self, rows: Any) -> Any:
        """A short unit repeats its last observation, so that every unit has one shape."""
        return jax.tree.map(lambda x: x[np.minimum(np.arange(self._config.unit_size), len(x) - 1)], rows)

    def _fill(self, rows: Any) -> Any:
        return self._mesh.split(self._repeat_last(rows))

    @functools.cached_property
    def _trained(self) -> Weights:
        return self._mesh.place(self._held.tensors if self._held else {})

    @functools.cached_property
    def _expert(self) -> Weights:
        return self._read("expert.")

    def _read(self, part: str) -> Weights:
        return self._mesh.place(store.load(self._folder / manifest.WEIGHTS, (part,), dtype=self._config.precision))


def _in_parts(rows: Any, size: int) -> dict[int, Any]:
    """By each part's first row."""
    return {first: type(rows)(*(x[first : first + size] for x in rows)) for first in range(0, len(rows[0]), size)}


def _samples(drawn: decoding.Decoded, b: int) -> Completions:
    return Completions(
        tokens=np.asarray(drawn.tokens[b]), lengths=np.asarray(drawn.lengths[b]), finished=np.asarray(drawn.finished[b])
    )
