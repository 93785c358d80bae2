"""The pre-training role: updates the weights and their moving average, validates, and saves."""

import functools
from collections.abc import Collection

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
from egolap.model.weights import HostWeights
from egolap.pretrain import loss
from egolap.pretrain.adaptation import AdaptedWeights
from egolap.pretrain.batches import SupervisedBatches
from egolap.pretrain.examples import ExampleMaker, Examples
from egolap.rollouts import EvalResult
from egolap.runs.folder import RunFolder
from egolap.targets.target import make_target
from egolap.training import mesh
from egolap.training.feature_cache import open_cache
from egolap.training.frozen import FrozenWeights, Read
from egolap.training.mesh import Mesh
from egolap.training.setup import LearnerSetup
from egolap.training.state import Metrics, ParameterGroup, TrainState, cast, sum_gradients

CURRENT = "current"  # within a checkpoint's `state`: the weights that train. Its `weights` are their average.
AVERAGE = "average"  # there too: the average of the adapters, which its `weights` have merged in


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
        self._config, self._mesh, self._metadata = config, Mesh.for_learner(setup), setup.metadata
        self._data = Mixture(setup.data, config.validation_episodes)
        self._processor = setup.metadata.processor(self._data, trained_on=True)
        self._saver = store.Saver(setup.run, setup.checkpoints, setup.metadata)
        # Validation sees whole, unchanged observations and the action alone.
        plain = config.model_copy(update={"augmentation": UNAUGMENTED, "reasoning_context": 0.0, "flow_samples": 1})
        read = self._first_weights(setup)
        self._load_weights(setup, read)
        self._open_batches(RunFolder(setup.run), read, plain)
        self._compile(plain, setup.hardware.remat)

    def _load_weights(self, setup: LearnerSetup, read: Read) -> None:
        """Places the frozen weights, those that train with their optimiser state, and their moving average."""
        config, model, sharding = self._config, self._metadata.model, self._mesh.sharding
        specs = weights.trained_by_pretraining(model, config.lora.rank, config.freeze_vision)
        frozen = weights.parameter_specs(model).keys() - specs.keys()
        self._frozen = FrozenWeights(read, frozen, self._mesh, config.precision)
        saved = store.load(files.path(setup.resume) / manifest.STATE, place=sharding) if setup.resume else {}
        if setup.resume:
            stored = store.Stored(files.path(setup.resume) / manifest.WEIGHTS)
            self._average: Weights = stored.read(specs, sharding, "float32") | scope(saved, AVERAGE)
        else:
            adapters = {name: spec for name, spec in specs.items() if weights.is_adapter(name)}
            first = read(specs.keys() - adapters.keys(), dtype="float32") | weights.initialise(adapters, setup.seed)
            self._average = self._mesh.shard_weights(first)
        current = scope(saved, CURRENT) or {name: weight.copy() for name, weight in self._average.items()}
        self._state = TrainState({"model": ParameterGroup.adamw(specs, config.optimizer)}, current, saved, self._mesh)

    def _open_batches(self, run: RunFolder, read: Read, plain: PretrainConfig) -> None:
        """Opens the training batches, and the maker of validation's `plain` ones."""
        config, order = self._config, run.info().data_order
        target = make_target(config.target, self._processor, run.codec)
        features = open_cache(self._metadata.model, read, self._mesh, config.precision, config.feature_cache_gib)
        maker = ExampleMaker(config, self._processor, target, self._data, features)
        loader = Loader(self._data.train, order.seed, order.offset)
        self._batches = SupervisedBatches(config, maker, loader, self._mesh, config.seed)
        self._plain_maker = ExampleMaker(plain, self._processor, target, self._data, features)

    def _compile(self, plain: PretrainConfig, remat: bool) -> None:
        model, jit, replicated = self._metadata.model, self._mesh.jit, self._mesh.replicated
        shardings = self._mesh.shardings(self._state.weights)
        accumulate = functools.partial(loss.accumulate, model, self._config, remat)
        self._accumulate = jit(accumulate, donate_argnums=0, out_shardings=(shardings, replicated))
        self._losses = jit(functools.partial(loss.example_losses, model, plain, remat), out_shardings=replicated)
        self._serve = jit(functools.partial(_served_chunks, model), out_shardings=replicated)
        blend = functools.partial(moving_average, self._config.ema_decay)
        self._blend = jit(blend, donate_argnums=0, out_shardings=shardings)

    def update(self, step: int) -> Metrics:
        """Train on one batch."""
        self._saver.check()
        current = cast(self._state.weights, self._config.precision)

        def accumulate(total: Weights, examples: Examples) -> tuple[Weights, dict[str, jax.Array]]:
            return self._accumulate(total, current, examples, self._frozen.whole())

        gradients, metrics = sum_gradients(accumulate, self._state.zeros("model"), self._batches.microbatches(step))
        metrics |= self._state.apply(gradients, step)
        self._average = self._blend(self._average, self._state.weights, np.float32(step))
        return metrics

    def validate(self, positions: list[int]) -> tuple[np.ndarray, list[EvalResult]]:
        """Run the averaged weights on these validation samples. Returns their text losses, and the other results."""
        split, size = self._data.validation, self._config.batch_size // self._config.microbatches
        average, parts = self._frozen.whole() | cast(self._average, self._config.precision), []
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
        state = self._state.optimizer_arrays()
        state |= {f"{CURRENT}.{name}": weight for name, weight in self._state.weights.items()}
        state |= {f"{AVERAGE}.{name}": weight for name, weight in self._average.items() if weights.is_adapter(name)}
        model = self._frozen.merged_with(self._average)
        self._saver.save(step, mesh.digest(model), model, state)

    def wait(self) -> None:
        """Wait until a save that is under way is complete."""
        self._saver.wait()

    def _first_weights(self, setup: LearnerSetup) -> Read:
        """Returns a reader of the weights with which the run began."""
        if setup.start:
            return AdaptedWeights(setup.start, setup.metadata, setup.seed).read

        def draw(names: Collection[str], dtype: str) -> HostWeights:
            if not names:
                return {}
            drawn = weights.from_scratch(setup.metadata.model, self._processor.tokenizer.numbers(), setup.seed)
            return cast({name: drawn[name] for name in names}, dtype)

        return draw
