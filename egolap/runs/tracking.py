"""Mirrors a run's log to Weights & Biases. The run folder is the record, so a failure here only turns this off."""

import itertools
import logging
import queue
import threading
from importlib.util import find_spec
from typing import Any

import numpy as np

from egolap import files
from egolap.config.jobs import WandbConfig
from egolap.config.task_rl import TaskRlConfig
from egolap.errors import UserError
from egolap.runs.episodes import success_by_task
from egolap.runs.folder import Row, RunFolder
from egolap.runs.records import read_step, step_file

TABLE = ("instruction", "target", "completion", "reward", "advantage", "invalid_reason")
EPISODE_TABLE = ("task", "seed", "success", "reward", "steps", "terminated", "error")
TABLE_ROWS = 64
BACKLOG = 10_000
CLOSE_SECONDS = 60
log = logging.getLogger(__name__)


def check_available(config: WandbConfig) -> None:
    """Refuse a job that asks for wandb where it is not installed."""
    if config.project and not find_spec("wandb"):
        raise UserError("wandb.project is set, but wandb is not installed; install the `wandb` extra")


class Tracker:
    """Sends the log's rows from a thread of its own, so that a slow or hung client never holds up a step.

    wandb cannot take a step back, and a resume repeats steps. So each row is sent once, by the first job to reach it;
    a repeat has the same values.
    """

    def __init__(self, config: WandbConfig, run: RunFolder, done: int) -> None:
        self._config, self._run = config, run
        self._rows: queue.Queue[Row | None] = queue.Queue()
        self._thread = threading.Thread(target=self._mirror, args=(done,), daemon=True)
        if config.project:
            self._thread.start()

    def add(self, row: Row) -> None:
        """Queue a row, unless the client has fallen too far behind."""
        if self._thread.is_alive() and self._rows.qsize() < BACKLOG:
            self._rows.put(row)

    def close(self) -> None:
        """Wait a while for the queued rows to be sent."""
        if self._thread.is_alive():
            self._rows.put(None)
            self._thread.join(CLOSE_SECONDS)

    def _mirror(self, done: int) -> None:
        try:
            import wandb

            info, marker = self._run.info(), self._run.path / "wandb-step"
            client = wandb.init(
                project=self._config.project,
                entity=self._config.entity or None,
                id=info.id,
                resume="allow",
                name=self._run.path.name,
                config=info.config,
                dir=str(self._run.path) if files.is_local(self._run.path) else None,
                settings=wandb.Settings(console="off", quiet=True, disable_git=True, x_disable_meta=True),
            )
            # Online, the server knows how far it got. Offline, only we do.
            sent = int(marker.read_text()) if client.offline and marker.exists() else client.step - 1
            describe = self._episodes if info.command == TaskRlConfig.COMMAND else self._samples
            for row in itertools.chain(self._run.rows()[:done], iter(self._rows.get, None)):
                if row["step"] > sent:
                    sent = row["step"]
                    client.log(row | describe(wandb, sent), step=sent, commit=True)
                    if client.offline:
                        files.write_atomic(marker, str(sent).encode())
            client.finish()
        except Exception as error:
            log.warning("wandb failed, and training goes on without it: %s", str(error).partition("\n")[0])

    def _episodes(self, wandb: Any, step: int) -> dict[str, Any]:
        """Each task's success in a step, and now and then a table of its episodes."""
        file = step_file(self._run, step)
        media: dict[str, Any] = {f"success/{task}": rate for task, rate in success_by_task(self._run, [step]).items()}
        if file.exists() and (step - 1) % self._config.samples_every == 0:
            rows = read_step(file, EPISODE_TABLE).to_pylist()
            media["samples"] = wandb.Table(list(EPISODE_TABLE), [list(row.values()) for row in rows])
        return media

    def _samples(self, wandb: Any, step: int) -> dict[str, Any]:
        """Histograms of a step's rollouts, and now and then a table of completions."""
        file = step_file(self._run, step)
        if not file.exists():
            return {}
        table = read_step(file, (*TABLE, "valid"))
        valid = table.filter(table["valid"])["reward"].to_numpy()
        media = {"valid_rewards": wandb.Histogram(valid), "advantages": wandb.Histogram(np.array(table["advantage"]))}
        if (step - 1) % self._config.samples_every == 0:
            rows = table.select(TABLE).slice(0, TABLE_ROWS).to_pylist()
            media["samples"] = wandb.Table(list(TABLE), [list(row.values()) for row in rows])
        return media
