"""Runs a replica on held-out observations."""

import functools
from collections.abc import Sequence

import numpy as np

from egolap import rng
from egolap.actors.replica import Replica, arm_counts, completions_of
from egolap.actors.requests import EvalRequest
from egolap.model import decoding, expert, trunk
from egolap.rollouts import EvalResult

SEED = 0  # every run is evaluated with the same random numbers, which pairs the results


class Evaluator:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._flow_loss = replica.mesh.jit(functools.partial(expert.flow_loss, replica.metadata.model))
        self._integrate = replica.mesh.jit(functools.partial(expert.integrate, replica.metadata.model))

    def evaluate(self, request: EvalRequest) -> list[EvalResult]:
        """Compute each observation's served chunk, flow loss and completions."""
        replica = self._replica
        generators = [rng.generator(SEED, rng.Stream.EVALUATION, 0, index) for index in request.indices]
        inputs = replica.observe(replica.batch(request.observations))
        prefix = replica.encode(replica.current("trunk"), inputs)

        draws = [expert.draw_flow(replica.metadata.model.expert, generator) for generator in generators]
        noise, time = map(np.stack, zip(*draws, strict=True))
        flow_inputs = replica.mesh.shard_batch(replica.fill((request.actions, noise, time)))
        losses = np.asarray(self._flow_loss(replica.current("expert"), prefix, *flow_inputs))[: len(draws)].tolist()
        chunks = self._served_chunks(prefix, request.indices)
        if replica.metadata.actions != "language" or all(robot.joints for robot in replica.settings.robots.values()):
            return [EvalResult(completions=None, chunk=chunks[row], flow_loss=loss) for row, loss in enumerate(losses)]

        shape = 1 + request.samples, replica.settings.sampling.limit
        uniforms = np.stack([generator.random(shape, np.float32) for generator in generators])
        uniforms[:, 0] = decoding.GREEDY
        decoded = replica.decode(prefix, uniforms, arm_counts(request.observations))
        return [
            EvalResult(completions=completions_of(decoded, row), chunk=chunks[row], flow_loss=loss)
            for row, loss in enumerate(losses)
        ]

    def _served_chunks(self, prefix: trunk.Prefix, indices: Sequence[int]) -> Sequence[np.ndarray | None]:
        replica = self._replica
        if not replica.metadata.has_expert:
            return [None] * len(indices)
        noise = np.stack([expert.evaluation_noise(replica.metadata.model.expert, index) for index in indices])
        chunks = self._integrate(replica.current("expert"), prefix, replica.mesh.shard_batch(replica.fill(noise)))
        return list(np.asarray(chunks))
