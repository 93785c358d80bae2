"""The pre-training role: loads its own part of each batch, updates the weights and their average, and saves."""

import functools
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np

from egolap import files, process
from egolap.checkpoints import manifest, store
from egolap.checkpoints.manifest import ModelMetadata
from egolap.config.jobs import AugmentationConfig, PretrainConfig
from egolap.data import loader
from egolap.data.loader import Stream
from egolap.data.mixture import Mixture
from egolap.model import weights
from egolap.model.layers import Weights, scope
from egolap.pretrain import loss
from egolap.pretrain.examples import Examples, make_examples, measure
from egolap.rollouts import Peer
from egolap.runs.folder import RunFolder
from egolap.targets.target import make_target
from egolap.training import mesh, optimizer
from egolap.training.mesh import Mesh

UNCHANGED = AugmentationConfig(crop=1, rotation_deg=0, colour=0, wrist_dropout=0)


def moving_average(decay: float, average: Weights, new: Weights, step: jax.Array) -> Weights:
    """An EMA corrected for its start, so that a short run's average holds nothing of the initial weights."""
    share = (1 - decay) / (1 - decay**step)
    return jax.tree.map(lambda old, new: old + share * (new - old), average, new)


class Pretrainer:
    def __init__(
        self,
        config: PretrainConfig,
        run: str,
        data: str,
        metadata: ModelMetadata,
        start: str | None,
        resume: str | None,
        peer: Peer,
    ) -> None:
        process.keep_large_blocks()
        mesh.reserve_cpu_devices(config.learner.devices)
        mesh.join_hosts(peer, config.learner.hosts, config.cluster.start_seconds)
        self._config, self._dataset = config, Mixture(data)
        self._mesh = Mesh.claim("learner", config.learner, config.learner.fsdp, config.learner.hosts)
        order = RunFolder(run).info().data_order
        self._processor = metadata.processor(self._dataset, trained_on=True)
        self._loader = loader.Loader(self._dataset.train, order.seed, order.offset)
        self._saver = store.Saver(run, config.checkpoint, metadata)

        if source := resume or start:
            stored = store.Stored(files.path(source) / manifest.WEIGHTS)
            self._average = stored.read(weights.layout(metadata.model), self._mesh.sharding, "float32")
            if not scope(self._average, "expert"):  # PaliGemma has none
                self._average |= self._mesh.place(
                    weights.initialise(weights.part(metadata.model, "expert"), config.seed)
                )
        else:
            initial = weights.from_scratch(metadata.model, self._processor.tokenizer.numbers(), config.seed)
            self._average = self._mesh.place(initial)
        saved = store.load(files.path(resume) / manifest.STATE, place=self._mesh.sharding) if resume else {}
        current = scope(saved, "current") or {name: value.copy() for name, value in self._average.items()}
        self._optimizer = optimizer.Optimizer(config.optimizer, self._mesh, current, saved)

        shardings = self._mesh.shardings(current)
        target = make_target(config.target, self._processor, RunFolder(run).codec)
        sizes = measure(config, self._processor, target, self._dataset, metadata.model.vision.image_size)
        # Validation sees whole, unchanged observations and the action alone.
        plain = config.model_copy(update={"augmentation": UNCHANGED, "reasoning_context": 0.0})
        self._examples, self._plain_examples = (
            functools.partial(make_examples, each, self._processor, target, sizes) for each in (config, plain)
        )
        accumulate = functools.partial(loss.accumulate, metadata.model, config)
        self._accumulate = self._mesh.jit(
            accumulate, mostly_prefix=True, donate_argnums=0, out_shardings=(shardings, self._mesh.replicated)
        )
        losses = functools.partial(loss.sample_losses, metadata.model, plain)
        self._losses = self._mesh.jit(losses, out_shardings=self._mesh.replicated)
        blend = functools.partial(moving_average, config.ema_decay)
        self._blend = self._mesh.jit(blend, donate_argnums=0, out_shardings=shardings)
        self._reader = ThreadPoolExecutor(1)
        self._ahead: dict[int, Future[list[Examples]]] = {}

    def update(self, step: int) -> dict[str, float]:
        self._saver.check()
        loaded = self._ahead.get(step) or self._reader.submit(self._load, step)
        self._ahead = {step + 1: self._reader.submit(self._load, step + 1)}
        working = optimizer.cast(self._optimizer.weights, self._config.precision)
        total, parts = self._optimizer.zeros(self._optimizer.weights), []
        for examples in loaded.result():
            total, metrics = self._accumulate(total, working, self._mesh.split(examples))
            parts.append(jax.device_get(metrics))
        applied = self._optimizer.apply(total)
        self._average = self._blend(self._average, self._optimizer.weights, np.float32(step))
        return {name: sum(float(part[name]) for part in parts) for name in parts[0]} | applied

    def validate(self) -> dict[str, float]:
        """Losses of the averaged weights on held-out episodes."""
        heldout, size = self._dataset.heldout, self._config.batch_size // self._config.microbatches
        positions = heldout.evenly_spaced(self._config.validation.observations)
        working, losses = optimizer.cast(self._average, self._config.precision), []
        for first in range(0, len(positions), size):
            rows = [positions[min(first + row, len(positions) - 1)] for row in self._mesh.local_rows(size)]
            generators = [loader.generator(0, Stream.VALIDATION, 0, row) for row in rows]
            examples = self._plain_examples([heldout[row] for row in rows], generators)
            losses.append(np.stack(self._losses(working, self._mesh.split(examples))))
        text, flow = np.concatenate(losses, axis=1)[:, : len(positions)].mean(1).tolist()
        return {"text_loss": text, "flow_loss": flow}

    def save(self, step: int) -> None:
        current = {f"current.{name}": value for name, value in self._optimizer.weights.items()}
        self._saver.save(step, mesh.digest(self._average), self._average, self._optimizer.moments() | current)

    def wait(self) -> None:
        self._saver.wait()

    def _load(self, step: int) -> list[Examples]:
        config, size = self._config, self._config.batch_size // self._config.microbatches
        parts = [[first + row for row in self._mesh.local_rows(size)] for first in range(0, config.batch_size, size)]
        return [
            self._examples(
                [self._loader[(step - 1) * config.batch_size + row] for row in rows],
                [loader.generator(config.seed, Stream.PRETRAINING, step, row) for row in rows],
            )
            for rows in parts
        ]
