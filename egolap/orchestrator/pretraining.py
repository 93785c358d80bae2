"""`egolap pretrain`."""

import contextlib
from typing import Any

from egolap import files, plan
from egolap.checkpoints.manifest import Checkpoint, ModelMetadata
from egolap.cluster import ray_backend
from egolap.cluster.workers import Backend, Role
from egolap.config.jobs import PretrainConfig
from egolap.conversion.convert import imported
from egolap.data.mixture import Mixture
from egolap.evaluation import heldout
from egolap.evaluation.served import Measures
from egolap.orchestrator.job import Job
from egolap.orchestrator.opening import Requirements, open_run
from egolap.orchestrator.selection import Selection
from egolap.pretrain import initial
from egolap.pretrain.trainer import Pretrainer
from egolap.runs.folder import Row, RunFolder
from egolap.runs.status import status
from egolap.targets import codecs
from egolap.training.setup import LearnerSetup


def pretrain(
    config: PretrainConfig, out: files.PathLike, init: files.PathLike | None = None, fork: files.PathLike | None = None
) -> dict[str, Any]:
    """Pre-train the run at `out`, from the checkpoint `init` if there is one, or resume it. Returns its status."""
    with open_run(config, PretrainRequirements(), out, init, fork) as run, contextlib.ExitStack() as stack:
        if run.finished:
            Selection(run, Backend()).begin(run.config.steps)
        else:
            config, backend = run.config, Backend()
            if config.learner.hosts > 1 or config.cluster.address:
                backend = stack.enter_context(ray_backend.connect(config.cluster))
                roles = {"learner": (config.learner, config.learner.hosts)}
                config = config.model_copy(update=backend.resolve_devices(roles))
            PretrainJob(config, run, backend, ("text_loss", "flow_loss")).train()
    return status(out)


class PretrainRequirements(Requirements[PretrainConfig]):
    def default_start(self, config: PretrainConfig) -> files.PathLike | None:
        return imported(config.base) if config.base else None

    def metadata(
        self,
        config: PretrainConfig,
        data: Mixture | None,
        source: Checkpoint | None,
        earlier: RunFolder | None,
        trained_on: bool,
    ) -> ModelMetadata:
        assert data is not None
        initial.check_joint_space(config, data)
        if config.target.grounded:
            initial.check_grounded(data)
        codes = _action_tokenizer(config, earlier).size if config.target.codec else 0
        if source is None:
            return initial.from_scratch(config, data, codes)
        if trained_on:
            return initial.resumed(config, source.metadata, data)
        metadata = initial.continued(config, source.metadata, data, codes)
        if earlier is None:
            initial.check_asked(config, metadata)
        metadata.processor(data)  # refuses a robot with more columns than the expert
        return metadata

    def keep_inputs(self, config: PretrainConfig, run: RunFolder, parent: RunFolder | None) -> None:
        if config.target.codec:
            codecs.save(_action_tokenizer(config, parent).files, run.codec)


def _action_tokenizer(config: PretrainConfig, earlier: RunFolder | None) -> codecs.ActionTokenizer:
    return codecs.open_codec(earlier.codec if earlier else config.target.codec, [config.target.actions])


class PretrainJob(Job):
    config: PretrainConfig

    def learner_role(self, setup: LearnerSetup) -> Role:
        return Role(Pretrainer, (setup, self.config))

    def learner_gib(self) -> float:
        data, metadata = self.run.dataset, self.run.metadata
        counts = metadata.processor(data, trained_on=True).token_counts(data.train)
        shape = plan.SampleSize(data.cameras, counts.padded_prompt, counts.action)
        return plan.plan_pretraining(self.config, metadata.model, shape)["learner_gib_per_device"]

    def step(self, step: int) -> Row:
        return self.learner.call("update", step)

    def validate(self, step: int) -> Measures:
        data = self.run.dataset
        positions = data.validation.evenly_spaced(self.config.validation.observations)
        text_losses, results = self.learner.call("validate", positions)
        processor = self.run.metadata.processor(data, trained_on=True)
        samples = [data.validation[position] for position in positions]
        return heldout.by_observation(processor, data, samples, results) | {"text_loss": text_losses}
