"""Runs a replica on held-out observations."""

import functools

import numpy as np

from egolap import rng
from egolap.actors.replica import Replica, completions_of
from egolap.actors.requests import EvalRequest, EvalResult
from egolap.model import decoding, expert

SEED = 0  # every run is evaluated with the same random numbers, which pairs the results


class Evaluator:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._flow_loss = replica.mesh.jit(functools.partial(expert.flow_loss, replica.metadata.model))

    def evaluate(self, request: EvalRequest) -> list[EvalResult]:
        """Each observation's flow loss and completions, of which the first is the greedy one."""
        replica = self._replica
        generators = [rng.generator(SEED, rng.Stream.EVALUATION, 0, index) for index in request.indices]
        inputs = replica.concatenate([replica.observe(batch) for batch in replica.device_batches(request.observations)])
        prefix = replica.encode(replica.current("trunk"), inputs)

        draws = [expert.draw_flow(replica.metadata.model.expert, generator) for generator in generators]
        noise, time = map(np.stack, zip(*draws, strict=True))
        flow_inputs = replica.mesh.shard_batch(replica.fill((request.actions, noise, time)))
        losses = np.asarray(self._flow_loss(replica.current("expert"), prefix, *flow_inputs))[: len(draws)].tolist()
        if replica.metadata.actions != "language":
            return [EvalResult(completions=None, flow_loss=loss) for loss in losses]

        shape = 1 + request.samples, replica.settings.sampling.limit
        uniforms = np.stack([generator.random(shape, np.float32) for generator in generators])
        uniforms[:, 0] = decoding.GREEDY
        decoded = replica.decode(prefix, uniforms)
        return [EvalResult(completions=completions_of(decoded, row), flow_loss=loss) for row, loss in enumerate(losses)]
