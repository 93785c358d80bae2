"""GRPO with `fleet.share_prefix`: in one process, the learner goes back through the sampler's pass over the prefix."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax

from egolap.actors.replica import split_rows
from egolap.actors.requests import RolloutRequest, SamplerSettings
from egolap.actors.sampler import Sampler
from egolap.checkpoints.manifest import ModelMetadata
from egolap.learner.gradients import Microbatch
from egolap.learner.grpo import GrpoObjective, GrpoSettings
from egolap.learner.weights import LearnerWeights
from egolap.model import trunk
from egolap.model.layers import Weights
from egolap.rollouts import GroupBatch
from egolap.training.mesh import Mesh
from egolap.training.state import Metrics, sum_gradients

# One step's forward passes, by the index of each one's first observation. They hold activations, and cannot travel.
Handover = dict[int, trunk.PrefixVjp]


@dataclass(frozen=True)
class SharingSettings:
    grpo: GrpoSettings
    handover: Any  # untyped, so that it arrives as the very same object


class SharingSampler(Sampler):
    def __init__(self, settings: SamplerSettings, remat: bool, handover: Handover) -> None:
        super().__init__(settings)
        self._handover = handover
        encode = functools.partial(trunk.encode_for_gradient, self._replica.metadata.model.trunk, remat)
        self._encode_for_gradient = self._replica.mesh.jit(encode)

    def _policy_prefix(self, request: RolloutRequest, inputs: trunk.PrefixInputs) -> trunk.Prefix:
        replica, size = self._replica, self._settings.scoring.batch
        trainable = replica.trained("trunk")
        frozen = {name: weight for name, weight in replica.reference("trunk").items() if name not in trainable}
        parts = split_rows(jax.device_get(inputs), size)
        passes = [self._encode_for_gradient(trainable, frozen, replica.mesh.shard_batch(part)) for part in parts]
        self._handover.update(zip(request.indices[::size], passes, strict=False))  # the last may be only padding
        return replica.concatenate([each.prefix for each in passes])


class SharingObjective(GrpoObjective):
    def __init__(self, settings: SharingSettings, metadata: ModelMetadata, mesh: Mesh) -> None:
        super().__init__(settings.grpo, metadata, mesh)
        self._handover: Handover = settings.handover

    def _arranged(self, batch: GroupBatch, members: list[int]) -> list[int]:
        return members  # as the sampler batched them

    def _first_gradient(
        self, total: Weights, minibatch: Sequence[Microbatch], weights: LearnerWeights, on_policy: bool
    ) -> tuple[Weights, Metrics]:
        def accumulate(total: Weights, index: int) -> Any:
            forward = self._handover.pop(index * self._microbatch_size)
            frozen = weights.frozen("trunk")
            return self._accumulate(total, weights.of_group("trunk"), frozen, minibatch[index], on_policy, forward)

        return sum_gradients(accumulate, total, range(len(minibatch)))
