"""`egolap pretrain`."""

import contextlib
from typing import Any

from egolap import files
from egolap.checkpoints.manifest import Card, Checkpoint
from egolap.config.jobs import PretrainConfig
from egolap.conversion.convert import imported
from egolap.data.mixture import Mixture
from egolap.orchestrator import cluster
from egolap.orchestrator.job import Job
from egolap.orchestrator.opening import Requirements, open_run
from egolap.orchestrator.workers import Site
from egolap.pretrain import card as cards
from egolap.pretrain.trainer import Pretrainer
from egolap.runs.folder import Row, RunFolder
from egolap.runs.status import status
from egolap.targets import codecs


def pretrain(
    config: PretrainConfig, out: files.PathLike, init: files.PathLike | None = None, fork: files.PathLike | None = None
) -> dict[str, Any]:
    """Train, or resume, the run at `out`. Returns its status."""
    with open_run(config, PretrainRequirements(), out, init, fork) as run, contextlib.ExitStack() as stack:
        if not run.finished:
            config, site = run.config, Site()
            if config.learner.hosts > 1 or config.cluster.address:
                site = stack.enter_context(cluster.connect(config.cluster))
                config = config.model_copy(update=site.settle({"learner": (config.learner, config.learner.hosts)}))
            PretrainJob(config, run, site).train()
    return status(out)


class PretrainRequirements(Requirements[PretrainConfig]):
    def default_start(self, config: PretrainConfig) -> files.PathLike | None:
        return imported(config.base) if config.base else None

    def card(
        self,
        config: PretrainConfig,
        data: Mixture,
        source: Checkpoint | None,
        earlier: RunFolder | None,
        trained_on: bool,
    ) -> Card:
        if config.target.grounded:
            cards.check_grounded(data)
        codes = _codec(config, earlier).size if config.target.codec else 0
        if source is None:
            return cards.from_scratch(config, data, codes)
        if trained_on:
            return cards.resumed(config, source.card, data)
        card = cards.continued(config, source.card, data, codes)
        if earlier is None:
            cards.check_asked(config, card)
        card.encoder(data)  # refuses a robot with more columns than the expert
        return card

    def keep_inputs(self, config: PretrainConfig, run: RunFolder, parent: RunFolder | None) -> None:
        if config.target.codec:
            codecs.save(_codec(config, parent).files, run.codec)


def _codec(config: PretrainConfig, earlier: RunFolder | None) -> codecs.ChunkCodec:
    return codecs.open_codec(earlier.codec if earlier else config.target.codec, [config.target.actions])


class PretrainJob(Job):
    LEARNER = Pretrainer
    SHOWN = ("text_loss", "flow_loss")

    def learner_arguments(self, resume: str | None) -> tuple[Any, ...]:
        folder = self.run.folder
        start = str(folder.start) if folder.info().start_digest else None
        return self.config, str(folder.path), str(self.run.dataset.location), self.run.card, start, resume

    def step(self, step: int) -> Row:
        return self.call_learner(Pretrainer.update, step)

    def validate(self, step: int) -> Row:
        return self.call_learner(Pretrainer.validate)
