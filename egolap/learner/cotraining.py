"""Supervised training beside RL: the pre-training loss on demonstrations, at each step."""

import functools
from dataclasses import dataclass

from egolap import files
from egolap.checkpoints import manifest, store
from egolap.checkpoints.manifest import ModelMetadata
from egolap.config.supervised import CoTrainingConfig, SupervisedConfig
from egolap.config.target import TargetConfig
from egolap.data.loader import Loader
from egolap.data.mixture import Mixture
from egolap.learner.weights import LearnerWeights
from egolap.model import weights as layouts
from egolap.model.layers import Weights
from egolap.pretrain import loss
from egolap.pretrain.batches import SupervisedBatches
from egolap.pretrain.examples import ExampleMaker, Examples
from egolap.targets.target import make_target
from egolap.training.feature_cache import FeatureCache, open_cache
from egolap.training.mesh import Mesh
from egolap.training.state import Metrics, ParameterGroup, sum_gradients


@dataclass(frozen=True, kw_only=True)
class CoTrainingSettings:
    config: CoTrainingConfig
    data: str
    validation_episodes: int
    seed: int
    remat: bool
    start: str  # the checkpoint with the vision encoder, for the cache
    precision: str
    feature_cache_gib: float


class Demonstrations:
    """The gradient of the pre-training loss, on numbered batches of a dataset."""

    def __init__(
        self,
        config: SupervisedConfig,
        data: Mixture,
        seed: int,
        remat: bool,
        metadata: ModelMetadata,
        mesh: Mesh,
        features: FeatureCache | None = None,
    ) -> None:
        processor = metadata.processor(data, trained_on=True)
        maker = ExampleMaker(config, processor, make_target(TargetConfig(), processor, ""), data, features)
        self._batches = SupervisedBatches(config, maker, Loader(data.train, seed), mesh, seed)
        accumulate = functools.partial(loss.accumulate, metadata.model, config, remat)
        self._accumulate = mesh.jit(accumulate, donate_argnums=0)

    def add_gradients(self, number: int, total: Weights, weights: LearnerWeights) -> tuple[Weights, Metrics]:
        """Add the gradient on batch `number`, counted from 1, for those weights that `total` has."""
        everything = weights.whole()
        trainable = {name: everything.pop(name) for name in total}

        def accumulate(total: Weights, examples: Examples) -> tuple[Weights, dict]:
            return self._accumulate(total, trainable, examples, everything)

        total, metrics = sum_gradients(accumulate, total, self._batches.microbatches(number))
        del metrics["loss"]  # that name is the RL loss's
        return total, metrics


class CoTraining:
    """Trains the expert, and optionally the vision encoder, as parameter groups of their own.

    The trunk gets a gradient only from a text loss, or from a flow loss without insulation. Otherwise its weights are
    the same, to the bit, as without any of this.
    """

    def __init__(self, settings: CoTrainingSettings, metadata: ModelMetadata, mesh: Mesh) -> None:
        self._config, self._model = settings.config, metadata.model
        data = Mixture(settings.data, settings.validation_episodes)
        start = store.Stored(files.path(settings.start) / manifest.WEIGHTS)
        features = open_cache(metadata.model, start.read, mesh, settings.precision, settings.feature_cache_gib)
        self._demonstrations = Demonstrations(
            settings.config, data, settings.seed, settings.remat, metadata, mesh, features
        )

    def parameter_groups(self) -> dict[str, ParameterGroup]:
        trains = {"expert": self._config.flow_weight > 0, "vision": self._config.vision}
        optimizer = self._config.optimizer
        return {
            part: ParameterGroup.adamw(layouts.part(self._model, part), optimizer) for part in trains if trains[part]
        }

    def gradients(self, step: int, weights: LearnerWeights) -> tuple[Weights, Metrics]:
        """The step's supervised gradient, for its own groups, and for the trunk if the loss reaches that."""
        groups = [*self.parameter_groups(), *(["trunk"] if self._config.reaches_trunk else [])]
        return self._demonstrations.add_gradients(step, weights.state.zeros(*groups), weights)
