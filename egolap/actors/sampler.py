"""The sampler: draws groups of completions, with their image features and reference log-probs."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Shaped

from egolap import rng, wire
from egolap.actors.evaluator import Evaluator
from egolap.actors.replica import Replica, arm_counts, completions_of, split_rows
from egolap.actors.requests import EvalRequest, RolloutRequest, SamplerSettings
from egolap.data import padding
from egolap.data.observation import ObservationBatch
from egolap.model import decoding, tree, trunk
from egolap.rollouts import EvalResult, Group
from egolap.training.sync import WeightUpdate


class FrozenPass(NamedTuple):
    """What does not change as the policy trains: the reference's image features and prefix."""

    inputs: trunk.PrefixInputs
    reference_prefix: trunk.Prefix


class Sampler:
    """An actor. It starts with the weights of `settings.start`, which remain the reference."""

    def __init__(self, settings: SamplerSettings) -> None:
        self._settings = settings
        self._replica = Replica(settings)
        self._evaluator = Evaluator(self._replica)
        # Observations on a device in one pass. As in the learner, since they take memory and wait for the longest.
        self._together = math.gcd(settings.sampling.batch, settings.scoring.batch)
        self._cache: dict[str, FrozenPass] = {}
        self._cache_bytes_left = settings.sampling.reuse_gib * 2**30
        score = functools.partial(
            tree.score,
            self._replica.metadata.model.trunk,
            temperature=settings.sampling.temperature,
            automaton=self._replica.automaton,
        )
        self._score = self._replica.mesh.jit(score)

    def load(self, update: WeightUpdate) -> None:
        """Take the learner's new weights."""
        self._replica.load(update)

    def rollout(self, request: RolloutRequest) -> list[Group]:
        """Sample one group of completions for each observation."""
        replica = self._replica
        prompts = [replica.processor.prompt(observation) for observation in request.observations]
        batch = replica.batch(request.observations, prompts)
        # With one observation for each device, so that what is cached never depends on the others.
        frozen = [self._frozen_pass(part, request.cacheable) for part in split_rows(batch, replica.mesh.size)]
        if replica.trained("vision"):
            inputs = replica.observe(batch)
        else:
            inputs = replica.concatenate([each.inputs for each in frozen])
        features = self._features(request, inputs)

        decoded = self._decode(request, inputs, features, prompts)
        sampler_logprobs = np.asarray(decoded.logprobs)
        reference_logprobs = self._reference_logprobs([each.reference_prefix for each in frozen], decoded)
        return [
            Group(
                completions=completions_of(decoded, row),
                features=features[row],
                prompt=prompt,
                sampler_logprobs=sampler_logprobs[row],
                reference_logprobs=reference_logprobs[row],
            )
            for row, prompt in enumerate(prompts)
        ]

    def evaluate(self, request: EvalRequest) -> list[EvalResult]:
        """Run the latest weights on held-out observations."""
        return self._evaluator.evaluate(request)

    def _generators(self, request: RolloutRequest) -> list[np.random.Generator]:
        return [rng.generator(self._settings.seed, rng.Stream.SAMPLING, request.step, i) for i in request.indices]

    def _decode(
        self,
        request: RolloutRequest,
        inputs: trunk.PrefixInputs,
        features: Sequence[Shaped[np.ndarray, "I D"]],
        prompts: Sequence[list[int]],
    ) -> decoding.Decoded:
        """Draw the completions. A back end reads the observations from `inputs`, or from `features` and `prompts`."""
        shape = self._settings.sampling.group_size, self._settings.sampling.limit
        uniforms = np.stack([generator.random(shape, np.float32) for generator in self._generators(request)])
        return self._replica.decode(self._policy_prefix(request, inputs), uniforms, arm_counts(request.observations))

    def _policy_prefix(self, request: RolloutRequest, inputs: trunk.PrefixInputs) -> trunk.Prefix:
        replica = self._replica
        parts = map(replica.mesh.shard_batch, split_rows(jax.device_get(inputs), self._together * replica.mesh.size))
        return replica.concatenate([replica.encode(replica.current("trunk"), part) for part in parts])

    def _frozen_pass(self, batch: ObservationBatch, cacheable: bool) -> FrozenPass:
        """Compute what does not depend on the policy, or find it in the cache, which holds the very same bits."""
        key = wire.digest({name: array for name, array in batch._asdict().items() if array is not None})
        if key in self._cache:
            return self._cache[key]
        inputs = self._replica.observe(batch, reference=True)
        result = FrozenPass(inputs, self._replica.encode(self._replica.reference("trunk"), inputs))
        size = sum(array.nbytes for array in jax.tree.leaves(result))
        # Nothing is ever evicted: in a shuffled epoch, what came last is no likelier to come next.
        if cacheable and size <= self._cache_bytes_left:
            self._cache[key] = result
            self._cache_bytes_left -= size
        return result

    def _features(self, request: RolloutRequest, inputs: trunk.PrefixInputs) -> list[Shaped[np.ndarray, "I D"]]:
        """Each observation's image features, without those of absent cameras."""
        features, vision = np.asarray(inputs.features), self._replica.metadata.model.vision
        return [features[row, : vision.tokens(len(each.images))] for row, each in enumerate(request.observations)]

    def _reference_logprobs(
        self, prefixes: Sequence[trunk.Prefix], decoded: decoding.Decoded
    ) -> Float[np.ndarray, "B G T"]:
        """Score completions under the starting weights, given the prefixes of `_frozen_pass`."""
        replica, sampling, scoring = self._replica, self._settings.sampling, self._settings.scoring
        rows = self._together * replica.mesh.size
        parts = zip(padding.batches(prefixes, self._together), split_rows(decoded, rows), strict=True)
        scored = []
        for own_prefixes, part in parts:
            tokens, lengths = np.asarray(part.tokens), np.asarray(part.lengths)
            packed = tree.pack(replica.marker, tokens, lengths, scoring.chunk_tokens, sampling.merge, replica.automaton)
            prefix = replica.concatenate(own_prefixes)
            scored.append(self._score(replica.reference("trunk"), prefix, replica.mesh.shard_batch(packed)))
        return np.concatenate(scored)
