"""A sampler whose completions come from vLLM. Image features, reference log-probs and probes stay in JAX."""

import os

import numpy as np

from egolap.actors.sampler import Sampler
from egolap.actors.vllm.engine import Engine, engine_dtype
from egolap.config.jobs import GrpoConfig
from egolap.data import images, loader
from egolap.data.loader import Stream
from egolap.errors import JobError
from egolap.language.tokens import BOS, SPECIAL
from egolap.model import decoding, trunk, weights
from egolap.rollouts import Observation, RolloutRequest, WeightUpdate

SHARED_GPU = "XLA_PYTHON_CLIENT_PREALLOCATE", "false"  # or JAX would leave vLLM no memory
TOLERANCE = {"float32": 1e-3, "bfloat16": 0.1}  # of the mean gap in log-prob
TRIAL_PROMPT = 24  # tokens


class VllmSampler(Sampler):
    def __init__(self, config: GrpoConfig, start: str) -> None:
        os.environ.setdefault(*SHARED_GPU)
        super().__init__(config, start)
        self._engine = Engine(config, self._model, self._marker)
        self._engine.load(self._reference)
        self._check()

    def load(self, update: WeightUpdate) -> None:
        super().load(update)
        assert self._held is not None
        tensors, dtype = self._reference | self._held.tensors, engine_dtype(self._config)
        on_host = {name: np.asarray(tensor).astype(dtype, copy=False) for name, tensor in tensors.items()}
        self._engine.load(weights.merge_adapters(on_host))

    def _draw(
        self, work: RolloutRequest, inputs: trunk.PrefixInputs
    ) -> tuple[decoding.Decoded, dict[int, trunk.PrefixVjp]]:
        streams = [loader.generator(self._config.seed, Stream.SAMPLING, work.step, i) for i in work.indices]
        prompts, seeds = [each.prompt for each in work.observations], [int(rng.integers(2**50)) for rng in streams]
        return self._repeat_last(self._engine.draw(self._features(work, inputs), prompts, seeds)), {}

    def _check(self) -> None:
        """At the starting weights, the reference's log-probs are the learner's."""
        rng, size = np.random.default_rng(0), self._model.vision.image_size
        pictures = [images.compress(each, size) for each in rng.integers(256, size=(2, size, size, 3), dtype=np.uint8)]
        prompt = [BOS, *rng.integers(len(SPECIAL), self._model.trunk.vocabulary, TRIAL_PROMPT).tolist()]
        (group,) = self.sample(
            RolloutRequest(step=0, indices=[0], observations=[Observation(images=pictures, prompt=prompt)])
        )
        gap = np.abs(group.sampler_logprobs - group.reference_logprobs).sum() / group.samples.lengths.sum()
        if not gap < TOLERANCE[self._config.precision]:
            raise JobError(f"vLLM's log-probs differ from the learner's by {gap:.3g}; use sampling.backend=jax")
