"""Holds the trained weights, applies GRPO updates, publishes the result and saves it."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from egolap import files
from egolap.checkpoints import manifest, store
from egolap.config.jobs import GrpoConfig
from egolap.data import loader
from egolap.errors import JobError
from egolap.language.tokens import Tokenizer
from egolap.learner import gradients, loss
from egolap.model import tree, trunk, weights
from egolap.model.layers import Weights, scope
from egolap.rollouts import Batch, Peer, WeightUpdate
from egolap.training import mesh, optimizer, sync
from egolap.training.mesh import Mesh


class Learner:
    def __init__(self, config: GrpoConfig, run: str, start: str, resume: str | None, peer: Peer) -> None:
        mesh.reserve_cpu_devices(config.learner.devices)
        mesh.join_hosts(peer, config.learner.hosts, config.cluster.start_seconds)
        self._config, self._seat = config, peer
        self._send = sync.encode if config.fleet.actors else sync.hand_over
        self._mesh = Mesh.claim("learner", config.learner, config.learner.fsdp, config.learner.hosts)
        metadata = manifest.Checkpoint.open(start).metadata
        self._marker = Tokenizer(metadata.tokenizer, metadata.conventions).marker(config.sampling.mode)
        self._saver = store.Saver(run, config.checkpoint, metadata)

        # With adapters, a checkpoint's weights are merged, so the frozen part always comes from the start.
        source = start if config.lora.rank else resume or start
        self._frozen = store.load(files.path(source) / manifest.WEIGHTS, place=self._mesh.sharding, dtype="float32")
        state = files.path(resume) / manifest.STATE if resume else None
        saved = store.load(state, ("adam.", "adapters."), self._mesh.sharding) if state else {}
        layout = weights.trained_by_grpo(metadata.model, config.lora.rank)
        if config.lora.rank:
            trained = scope(saved, "adapters") or self._mesh.place(weights.initialise(layout, config.seed))
        else:
            trained = {name: self._frozen.pop(name) for name in layout}
        self._optimizer = optimizer.Optimizer(config.optimizer, self._mesh, trained, saved)
        self._working = optimizer.cast(trained, config.precision)
        self._base = optimizer.cast({k: v for k, v in self._frozen.items() if "trunk." in k}, config.precision)

        # Later steps sample from these, so they are part of the state.
        self._versions = _stale_versions(store.load(state, ("stale.",)) if state else {}, config.precision)
        self._remember(manifest.Checkpoint.open(resume).step if resume else 0)

        self._accumulate = self._mesh.jit(
            functools.partial(gradients.accumulate, metadata.model.trunk, config),
            donate_argnums=0,
            out_shardings=(self._mesh.shardings(trained), self._mesh.replicated),
        )
        self._encode = self._mesh.jit(functools.partial(trunk.encode_prefix, metadata.model.trunk))
        score = functools.partial(tree.score, metadata.model.trunk, temperature=config.sampling.temperature)
        self._score = self._mesh.jit(score, out_shardings=self._mesh.batch)
        self._mismatch = self._mesh.jit(loss.sampler_mismatch, out_shardings=self._mesh.replicated)

    def held(self) -> list[WeightUpdate]:
        """Every version that a later step may sample from, oldest first. Only the first host answers."""
        return [self._send(version) for version in self._versions] if self._seat.rank == 0 else []

    def update(self, step: int, batch: Batch, deltas: bool) -> tuple[dict[str, float], WeightUpdate | None]:
        """Metrics, and from the first host the new weights."""
        self._saver.check()
        config, previous = self._config, self._versions[-1]
        on_policy = config.sampled_version(step) == previous.number
        minibatches = [list(self._passes(batch, members)) for members in self._minibatches(step, len(batch.groups))]
        if config.loss.mismatch_cap:
            minibatches[1:] = [[self._rescored(each) for each in passes] for passes in minibatches[1:]]
        steps_done = step - 1 if config.optimizer.schedule_unit == "steps" else None
        rows = []
        for index, passes in enumerate(minibatches):
            if index == 0 and config.fleet.share_prefix:
                firsts = batch.groups[:: config.pass_size]
                passes = [each._replace(encoded=group.encoded) for each, group in zip(passes, firsts, strict=True)]
            total, metrics = self._gradient(passes, fresh=index == 0 and (on_policy or config.loss.mismatch_cap > 0))
            if index == 0:
                self._check_sampler(step, passes, metrics["sampler_mismatch"])
            rows.append(metrics | self._optimizer.apply(total, steps_done))
            self._working = optimizer.cast(self._optimizer.weights, config.precision)
        self._remember(step)
        means = {name: float(np.mean([row[name] for row in rows])) for name in rows[0]}
        update = self._send(self._versions[-1], previous if deltas else None) if self._seat.rank == 0 else None
        return means | {"sampler_mismatch": rows[0]["sampler_mismatch"]}, update

    def _check_sampler(self, step: int, passes: list[gradients.Pass], gap: float) -> None:
        """Stop the job if the sampler's log-probs are not those of the weights that it was given.

        `gap` is the mean difference from the learner's current weights, which comes free with the gradient. Staleness
        may explain a large one, so then the passes are scored again with the weights that were sampled from.
        """
        limit, number = self._config.loss.mismatch_limit, self._config.sampled_version(step)
        sampled = next(version for version in self._versions if version.number >= number)
        if gap > limit and sampled is not self._versions[-1]:
            stale, gap = self._mesh.place(sampled.tensors), 0.0
            for each in passes:
                gap += float(self._mismatch(self._logprobs(stale, each), each.tokens))
        if gap > limit:
            raise JobError(
                f"step {step}: sampler and learner log-probs differ by {gap:.3g} at equal weights, "
                "which is over loss.mismatch_limit; the update was not applied"
            )

    def _gradient(self, passes: list[gradients.Pass], fresh: bool) -> tuple[Weights, dict[str, float]]:
        total, parts = self._optimizer.zeros(self._optimizer.weights), []
        for each in passes:
            total, statistics = self._accumulate(total, self._working, self._base, each, fresh)
            parts.append(jax.device_get(statistics))
        return total, {name: sum(float(part[name]) for part in parts) for name in parts[0]}

    def save(self, step: int) -> None:
        whole = weights.merge_adapters(self._frozen | self._optimizer.weights)
        state: dict = self._optimizer.moments()
        if self._config.lora.rank:
            state |= {f"adapters.{name}": value for name, value in self._optimizer.weights.items()}
        for version in self._versions[:-1]:
            state |= {f"stale.{version.number}.{name}": value for name, value in version.tensors.items()}
        self._saver.save(step, mesh.digest(whole), whole, state)

    def wait(self) -> None:
        self._saver.wait()

    def _remember(self, number: int) -> None:
        tensors: dict[str, Any] = self._working
        if self._config.fleet.actors:
            tensors = {name: mesh.gather(value) for name, value in tensors.items()}
        if self._config.precision == "float32":  # these are the master weights, which the next update overwrites
            tensors = {name: value.copy() for name, value in tensors.items()}
        newest = sync.Version(number, tensors)
        self._versions = [*self._versions, newest][-1 - self._config.fleet.staleness :]

    def _minibatches(self, step: int, size: int) -> Iterator[np.ndarray]:
        """The first pass keeps the loader's order, which is random already."""
        for index in range(self._config.update.passes):
            rng = loader.generator(self._config.seed, loader.Stream.MINIBATCHES, step, index)
            yield from np.split(rng.permutation(size) if index else np.arange(size), self._config.update.minibatches)

    def _passes(self, batch: Batch, members: np.ndarray) -> Iterator[gradients.Pass]:
        size = self._config.pass_size
        for first in range(0, len(members), size):
            rows = first + np.array(self._mesh.local_rows(size))
            chosen, shares = members[np.minimum(rows, len(members) - 1)], (rows < len(members)) / len(members)
            groups, config = [batch.groups[index] for index in chosen], self._config
            packing = self._marker, config.update.chunk_tokens, batch.prompt_room, config.sampling.merge
            # Over every host's rows, since this host's may all have fewer cameras than another's.
            image_tokens = max(len(batch.groups[index].features) for index in members[first : first + size])
            local = gradients.assemble(groups, batch.advantages[chosen], shares, *packing, image_tokens)
            yield self._mesh.split(local)

    def _rescored(self, each: gradients.Pass) -> gradients.Pass:
        """With the learner's own log-probs, before any update of this step, as the old ones."""
        return each._replace(tokens=each.tokens._replace(old=self._logprobs(self._working, each)))

    def _logprobs(self, trained: Weights, each: gradients.Pass) -> Float[Array, "B G T"]:
        whole = self._base | trained
        return self._score(whole, self._encode(whole, each.inputs), each.tree)


def _stale_versions(saved: dict, precision: str) -> list[sync.Version]:
    numbers = sorted({int(name.split(".")[1]) for name in saved})
    return [sync.Version(number, optimizer.cast(scope(saved, f"stale.{number}"), precision)) for number in numbers]
