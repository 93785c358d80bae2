"""The pre-training role: updates the weights and their moving average, validates, and saves."""

import functools

import jax
import numpy as np
import optax

from egolap import files, process, rng
from egolap.checkpoints import manifest, store
from egolap.config.jobs import PretrainConfig
from egolap.config.model import ModelConfig
from egolap.config.supervised import UNAUGMENTED
from egolap.data import padding
from egolap.data.loader import Loader
from egolap.data.mixture import Mixture
from egolap.data.observation import ObservationBatch
from egolap.model import expert, trunk, vision, weights
from egolap.model.layers import Weights, scope
from egolap.pretrain import loss
from egolap.pretrain.batches import SupervisedBatches
from egolap.pretrain.examples import ExampleMaker, Examples
from egolap.rollouts import EvalResult
from egolap.runs.folder import RunFolder
from egolap.targets.target import make_target
from egolap.training import mesh
from egolap.training.mesh import Mesh
from egolap.training.setup import LearnerSetup
from egolap.training.state import Metrics, ParameterGroup, TrainState, cast, sum_gradients

CURRENT = "current"  # within a checkpoint's `state`: the weights that train. Its `weights` are their average.


def moving_average(decay: float, average: Weights, new: Weights, step: jax.Array) -> Weights:
    """Updates an EMA that is corrected for its start, so that it holds nothing of the initial weights."""
    step_size = (1 - decay) / (1 - decay**step)
    return optax.incremental_update(new, average, step_size)


def _served_chunks(model: ModelConfig, weights: Weights, batch: ObservationBatch, noise: jax.Array) -> jax.Array:
    prefix = trunk.encode_prefix(model.trunk, weights, vision.observe(model.vision, weights, *batch))
    return expert.integrate(model, weights, prefix, noise)


class Pretrainer:
    """One host of the pre-training learner. All hosts get the same calls."""

    def __init__(self, setup: LearnerSetup, config: PretrainConfig) -> None:
        process.keep_large_blocks()
        self._config, self._mesh = config, Mesh.for_learner(setup)
        self._data, run, model = (
            Mixture(setup.data, config.validation_episodes),
            RunFolder(setup.run),
            setup.metadata.model,
        )
        self._processor = setup.metadata.processor(self._data, trained_on=True)
        self._saver = store.Saver(setup.run, setup.checkpoints, setup.metadata)

        self._average = self._first_weights(setup)
        saved = store.load(files.path(setup.resume) / manifest.STATE, place=self._mesh.sharding) if setup.resume else {}
        current = scope(saved, CURRENT) or {name: weight.copy() for name, weight in self._average.items()}
        groups = {"model": ParameterGroup.adamw(weights.parameter_specs(model), config.optimizer)}
        self._state = TrainState(groups, current, saved, self._mesh)

        target, order = make_target(config.target, self._processor, run.codec), run.info().data_order
        loader = Loader(self._data.train, order.seed, order.offset)
        maker = ExampleMaker(config, self._processor, target, self._data)
        self._batches = SupervisedBatches(config, maker, loader, self._mesh, config.seed)
        # Validation sees whole, unchanged observations and the action alone.
        unaided = {"augmentation": UNAUGMENTED, "reasoning_context": 0.0, "flow_samples": 1}
        plain = config.model_copy(update=unaided)
        self._plain_maker = ExampleMaker(plain, self._processor, target, self._data)

        shardings, replicated, remat = self._mesh.shardings(current), self._mesh.replicated, setup.hardware.remat
        accumulate = functools.partial(loss.accumulate, model, config, remat)
        self._accumulate = self._mesh.jit(
            accumulate, mostly_prefix=True, donate_argnums=0, out_shardings=(shardings, replicated)
        )
        losses = functools.partial(loss.example_losses, model, plain, remat)
        self._losses = self._mesh.jit(losses, out_shardings=replicated)
        self._serve = self._mesh.jit(functools.partial(_served_chunks, model), out_shardings=replicated)
        self._metadata = setup.metadata
        blend = functools.partial(moving_average, config.ema_decay)
        self._blend = self._mesh.jit(blend, donate_argnums=0, out_shardings=shardings)

    def update(self, step: int) -> Metrics:
        """Train on one batch."""
        self._saver.check()
        current = cast(self._state.weights, self._config.precision)

        def accumulate(total: Weights, examples: Examples) -> tuple[Weights, dict[str, jax.Array]]:
            return self._accumulate(total, current, examples)

        gradients, metrics = sum_gradients(accumulate, self._state.zeros("model"), self._batches.microbatches(step))
        metrics |= self._state.apply(gradients, step)
        self._average = self._blend(self._average, self._state.weights, np.float32(step))
        return metrics

    def validate(self, positions: list[int]) -> tuple[np.ndarray, list[EvalResult]]:
        """Run the averaged weights on these validation samples. Returns their text losses, and the other results."""
        split, size = self._data.validation, self._config.batch_size // self._config.microbatches
        average, parts = cast(self._average, self._config.precision), []
        for part in padding.batches(positions, size):
            filled = padding.repeat_last(part, size)
            own = [filled[row] for row in self._mesh.local_rows(size)]
            generators = [rng.generator(0, rng.Stream.VALIDATION, 0, position) for position in own]
            examples = self._plain_maker.make([split[position] for position in own], generators)
            noise = np.stack([expert.evaluation_noise(self._metadata.model.expert, position) for position in own])
            examples, noise = self._mesh.shard_batch((examples, noise))
            parts.append((*self._losses(average, examples), self._serve(average, examples.observations, noise)))
        text, flow, chunks = (np.concatenate(each)[: len(positions)] for each in zip(*parts, strict=True))
        results = [
            EvalResult(completions=None, flow_loss=float(loss), chunk=chunk if self._metadata.has_expert else None)
            for loss, chunk in zip(flow, chunks, strict=True)
        ]
        return text, results

    def save(self, step: int) -> None:
        """Begin to save a checkpoint, in the background."""
        current = {f"{CURRENT}.{name}": weight for name, weight in self._state.weights.items()}
        self._saver.save(step, mesh.digest(self._average), self._average, self._state.optimizer_arrays() | current)

    def wait(self) -> None:
        """Wait until a save that is under way is complete."""
        self._saver.wait()

    def _first_weights(self, setup: LearnerSetup) -> Weights:
        model, source = setup.metadata.model, setup.resume or setup.start
        if not source:
            return self._mesh.shard_weights(
                weights.from_scratch(model, self._processor.tokenizer.numbers(), setup.seed)
            )
        stored = store.Stored(files.path(source) / manifest.WEIGHTS)
        first = stored.read(weights.parameter_specs(model), self._mesh.sharding, "float32")
        if not scope(first, "expert"):  # PaliGemma has none
            first |= self._mesh.shard_weights(weights.initialise(weights.part(model, "expert"), setup.seed))
        return first
