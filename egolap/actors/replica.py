"""An actor's copy of the model: the starting and the latest weights, and the passes that need no gradient."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from egolap.actors.requests import SamplerSettings
from egolap.actors.weights import ActorWeights
from egolap.checkpoints import manifest
from egolap.config.model import ARM_STATE
from egolap.data import padding
from egolap.data.observation import Observation, ObservationBatch
from egolap.language.automaton import build_automaton
from egolap.model import decoding, trunk, vision
from egolap.rollouts import Completions
from egolap.training.feature_cache import open_cache
from egolap.training.mesh import Mesh


class Replica(ActorWeights):
    """Every batch is filled to `settings.request_size` rows, so that each pass is compiled once."""

    def __init__(self, settings: SamplerSettings) -> None:
        checkpoint = manifest.Checkpoint.open(settings.start)
        super().__init__(checkpoint, Mesh.create("sampler", settings.hardware), settings.precision)
        self.mesh.check_fits("sampler", settings.hardware, settings.planned_gib)
        self.settings = settings
        self.metadata = checkpoint.metadata
        self.processor = self.metadata.model_copy(update={"embodiments": settings.robots}).processor()
        self.marker = self.processor.tokenizer.marker(settings.sampling.mode)
        self.automaton = build_automaton(self.processor.tokenizer, settings.sampling)

        model, sampling = self.metadata.model, settings.sampling
        self._features = open_cache(model, self.stored.read, self.mesh, settings.precision, settings.feature_cache_gib)
        self._observe = self.mesh.jit(functools.partial(vision.observe, model.vision))
        self.encode = self.mesh.jit(functools.partial(trunk.encode_prefix, model.trunk))
        self.concatenate = self.mesh.jit(lambda parts: jax.tree.map(lambda *x: jnp.concatenate(x), *parts))
        options = sampling.model_dump(include={"temperature", "ignore_eos", "merge"})
        decode = functools.partial(decoding.decode, model.trunk, **options)
        self._decode = self.mesh.jit(decode)
        self._decode_under_grammar = self.mesh.jit(
            lambda starts, *arguments: decode(*arguments, automaton=self.automaton, starts=starts)
        )

    def batch(
        self, observations: Sequence[Observation], prompts: Sequence[list[int]] | None = None
    ) -> ObservationBatch:
        """The observations as arrays, filled to a whole request."""
        batch = self.processor.batch(observations, prompt_length=self.settings.prompt_length, prompts=prompts)
        return self.fill(self._features.attach(batch) if self._features else batch)

    def observe(self, batch: ObservationBatch, reference: bool = False) -> trunk.PrefixInputs:
        """Run the latest vision encoder, or the `reference`'s."""
        weights = self.reference("vision") if reference else self.current("vision")
        return self._observe(weights, *self.mesh.shard_batch(batch))

    def decode(
        self, prefix: trunk.Prefix, uniforms: Float[np.ndarray, "B G T"], arms: Sequence[int] | None = None
    ) -> decoding.Decoded:
        """Draw completions from the latest weights, with one uniform number for each token.

        `sampling.grammar` applies only if each row's number of `arms` is given; see `arm_counts`.
        """
        marker = np.array(self.marker, np.int32)
        filled = self.mesh.shard_batch(self.fill(uniforms))
        if self.automaton is None or arms is None:
            return jax.device_get(self._decode(self.current("trunk"), prefix, marker, filled))
        starts = self.mesh.shard_batch(self.fill(self.automaton.start(arms)))
        return jax.device_get(self._decode_under_grammar(starts, self.current("trunk"), prefix, marker, filled))

    def fill(self, rows: Any) -> Any:
        """Fill arrays to a whole request, by repeating their last row."""
        return jax.tree.map(lambda x: x[padding.padded_indices(len(x), self.settings.request_size)], rows)


def arm_counts(observations: Sequence[Observation]) -> list[int]:
    """The number of arms in each observation."""
    return [len(observation.state) // ARM_STATE for observation in observations]


def split_rows[Rows: tuple](rows: Rows, size: int) -> list[Rows]:
    """Split a batch into consecutive batches of `size`."""
    starts = range(0, len(rows[0]), size)
    return [jax.tree.map(operator.itemgetter(slice(first, first + size)), rows) for first in starts]


def completions_of(decoded: decoding.Decoded, row: int) -> Completions:
    """One observation's part of a decoded batch."""
    return Completions(
        tokens=np.asarray(decoded.tokens[row]),
        lengths=np.asarray(decoded.lengths[row]),
        finished=np.asarray(decoded.finished[row]),
    )
