"""A sampler whose completions come from vLLM. Image features, reference log-probs and evaluation stay in JAX."""

import os
from collections.abc import Sequence

import numpy as np
from jaxtyping import Shaped

from egolap.actors.requests import RolloutRequest, SamplerSettings
from egolap.actors.sampler import Sampler
from egolap.actors.vllm.engine import Engine, engine_dtype
from egolap.data.observation import Observation
from egolap.errors import JobError
from egolap.model import decoding, trunk, weights
from egolap.training.sync import WeightUpdate

TOLERANCE = {"float32": 1e-3, "bfloat16": 0.1}  # of the mean gap in log-prob


def share_gpu() -> None:
    """Keep JAX from taking the memory that vLLM needs. Call it before JAX starts."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


class VllmSampler(Sampler):
    """Samples with vLLM, after checking that its log-probs match JAX's."""

    def __init__(self, settings: SamplerSettings) -> None:
        share_gpu()
        super().__init__(settings)
        self._engine = Engine(settings, self._replica.metadata.model, self._replica.marker)
        self._engine.load(self._replica.reference("trunk"))
        self._check_parity()

    def load(self, update: WeightUpdate) -> None:
        """Applies a weight update in JAX, and copies the trunk into vLLM with any adapters merged."""
        super().load(update)
        assert self._replica.version is not None
        tensors = self._replica.reference("trunk") | self._replica.version.tensors
        dtype = engine_dtype(self._settings)
        on_host = {
            name: np.asarray(x).astype(dtype, copy=False) for name, x in tensors.items() if name.startswith("trunk.")
        }
        self._engine.load(weights.merge_adapters(on_host))

    def _decode(
        self,
        request: RolloutRequest,
        inputs: trunk.PrefixInputs,
        features: Sequence[Shaped[np.ndarray, "I D"]],
        prompts: Sequence[list[int]],
    ) -> decoding.Decoded:
        seeds = [int(generator.integers(2**50)) for generator in self._generators(request)]
        return self._replica.fill(self._engine.draw(features, prompts, seeds))

    def _check_parity(self) -> None:
        """Compare vLLM's log-probs with the reference's, which at the starting weights are the learner's."""
        size = self._replica.metadata.model.vision.image_size
        base, wrist = np.random.default_rng(0).integers(256, size=(2, size, size, 3), dtype=np.uint8)
        name, robot = next(iter(self._settings.robots.items()))
        observation = Observation(
            "pick it up", {"base": base, "left_wrist": wrist}, robot.statistics.state.middle, name
        )
        (group,) = self.rollout(RolloutRequest(step=0, indices=[0], observations=[observation]))
        gap = np.abs(group.sampler_logprobs - group.reference_logprobs).sum() / group.completions.lengths.sum()
        if not gap < TOLERANCE[self._settings.precision]:
            raise JobError(f"vLLM's log-probs differ from the learner's by {gap:.3g}; use sampling.backend=jax")
