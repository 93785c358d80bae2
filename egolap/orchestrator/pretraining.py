"""`egolap pretrain`."""

import contextlib
from typing import Any

from egolap import files
from egolap.checkpoints import manifest
from egolap.config.jobs import PretrainConfig
from egolap.orchestrator import cluster
from egolap.orchestrator.job import Job
from egolap.orchestrator.setup import open_run
from egolap.orchestrator.workers import Site
from egolap.pretrain.trainer import Pretrainer
from egolap.runs.folder import Row
from egolap.runs.status import status


def pretrain(
    config: PretrainConfig, out: files.PathLike, init: files.PathLike | None = None, fork: files.PathLike | None = None
) -> dict[str, Any]:
    """Train, or resume, the run at `out`. Returns its status."""
    with open_run(config, out, init, fork) as run, contextlib.ExitStack() as stack:
        if not run.finished(config):
            site = Site()
            if config.learner.hosts > 1 or config.cluster.address:
                site = stack.enter_context(cluster.connect(config.cluster))
                config = config.model_copy(update=site.settle({"learner": (config.learner, config.learner.hosts)}))
            PretrainJob(config, run, site).train()
    return status(out)


class PretrainJob(Job):
    LEARNER = Pretrainer
    SHOWN = ("text_loss", "flow_loss")

    def learner_arguments(self, resume: str | None) -> tuple[Any, ...]:
        folder = self.run.folder
        card = manifest.Checkpoint.open(resume).card if resume else self.run.card
        start = str(folder.start) if folder.info().start_digest else None
        return self.config, str(folder.path), str(self.run.dataset.location), card, start, resume

    def step(self, step: int) -> Row:
        return self.call_learner(Pretrainer.update, step)

    def validate(self, step: int) -> Row:
        return self.call_learner(Pretrainer.validate)
