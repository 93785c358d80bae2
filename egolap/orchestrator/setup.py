"""Checks a job's inputs, and begins, forks or reopens its run folder. Nothing is written until the checks pass."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from egolap import files
from egolap.checkpoints import manifest
from egolap.checkpoints.manifest import Card, Checkpoint
from egolap.config.jobs import GrpoConfig, JobConfig, PretrainConfig, SamplingConfig
from egolap.conversion.convert import imported
from egolap.data.loader import Encoder, specimens
from egolap.data.mixture import Mixture
from egolap.errors import UserError
from egolap.pretrain import card as cards
from egolap.rewards.scoring import load_function
from egolap.runs import lock, tracking
from egolap.runs.folder import RunFolder, RunInfo, changes
from egolap.sim import tasks
from egolap.targets import codecs
from egolap.targets.codecs import ChunkCodec

FIXED_IN_FORKS = ("model.", "conventions.", "lora.", "target.")
NO_DATA = "no data was given; pass --data DIR, made by `egolap data prepare`"
Parent = tuple[RunFolder, Checkpoint]  # of a fork


@dataclass(frozen=True, kw_only=True)
class OpenRun:
    folder: RunFolder
    dataset: Mixture
    card: Card
    check_lock: Callable[[], None]

    def finished(self, config: JobConfig) -> bool:
        if config.steps not in manifest.saved_steps(self.folder.path):
            return False
        newest = manifest.newest_whole(self.folder.path)
        if newest is None or newest.step < config.steps:
            return False
        self.folder.rewind(newest.step, self.folder.rows())
        return True


@contextlib.contextmanager
def open_run(
    config: PretrainConfig | GrpoConfig, out: files.PathLike, init: files.PathLike | None, fork: files.PathLike | None
) -> Iterator[OpenRun]:
    run = RunFolder(out)
    run.check_usable()
    if run.exists():
        run.check_resumable(config)
    elif isinstance(config, PretrainConfig) and config.base and not (init or fork):
        init = imported(config.base)
    parent = None if run.exists() or not fork else _fork_point(config, fork)
    earlier = run if run.exists() else parent[0] if parent else None
    start, codec = _start(config, earlier, init), None
    if isinstance(config, GrpoConfig):
        tasks.select(config.sim.tasks)
        if config.rewards.function:
            load_function(config.rewards.function)
    elif config.target.codec:
        codec = codecs.open_codec(earlier.codec if earlier else config.target.codec, [config.target.actions])
    tracking.check_available(config.wandb)
    source = parent[1] if parent else start
    config = config.model_copy(update={"data": _data(config, run, source)})
    ready = _inputs(config, run, source, codec) if config.data else None

    run.path.mkdir(parents=True, exist_ok=True)
    with lock.hold(run.path) as check_lock:
        if run.exists():
            run.check_resumable(config, quiet=True)  # another job may have begun it since
        if not ready:
            simulated(run.dataset(config), config.simulated_episodes)
        dataset, card = ready or _inputs(config, run, source, codec)
        if run.exists():
            _check_same(config, run, dataset)
            info = run.info().model_copy(update={"config": config.model_dump()})
        else:
            info = _begin(config, run, dataset, start, parent)
            if codec:
                codecs.save(codec.files, run.codec)
        run.write_info(info)
        yield OpenRun(folder=run, dataset=dataset, card=card, check_lock=check_lock)


def _fork_point(config: JobConfig, fork: files.PathLike) -> Parent:
    checkpoint = manifest.find(fork, state=True)
    parent = RunFolder(checkpoint.folder.parent.parent)
    if (info := parent.info()).command != config.COMMAND:
        raise UserError(f"--fork: {parent.path} is a {info.command} run; to start from its weights, use --init")
    for key in changes(info.settings, config):
        if key.startswith(FIXED_IN_FORKS):
            raise UserError(f"{key} differs from {parent.path}, and a fork cannot change it; set it back")
    if config.steps <= checkpoint.step:
        raise UserError(f"steps is {config.steps}, but the fork begins after step {checkpoint.step}; raise it")
    return parent, checkpoint


def _start(config: JobConfig, earlier: RunFolder | None, init: files.PathLike | None) -> Checkpoint | None:
    """The first weights. A run that exists, or is forked, has its own copy, which `--init` must not contradict."""
    if earlier is None:
        if init is None and isinstance(config, GrpoConfig):
            raise UserError("GRPO starts from a pre-trained model; pass --init CHECKPOINT")
        return manifest.find(init) if init else None
    digest = earlier.info().start_digest
    if init and files.path(init).exists() and manifest.find(init).weights_digest != digest:
        raise UserError(
            f"--init {init} is not what {earlier.path} began with; leave --init out, or choose another --out"
        )
    start = manifest.find(earlier.start) if digest else None
    if start and start.weights_digest != digest:
        raise UserError(f"{earlier.start} is not what the run began with; put the original back")
    return start


def _data(config: JobConfig, run: RunFolder, source: Checkpoint | None) -> str:
    """The set that was given; or else the one that this run had, or its source's. Empty means simulate one."""
    if config.data:
        if not files.is_local(config.data):
            raise UserError(f"data: {config.data} must be on a local or mounted file system; copy or mount it")
        return str(files.path(config.data))
    if run.exists():
        return run.info().settings.data
    if config.simulated_episodes and files.is_local(run.path):
        return ""
    if origin := source and RunFolder.holding(source.folder):
        return origin.dataset(origin.info().settings)
    raise UserError(NO_DATA)


def _inputs(
    config: PretrainConfig | GrpoConfig, run: RunFolder, source: Checkpoint | None, codec: ChunkCodec | None
) -> tuple[Mixture, Card]:
    dataset = Mixture(run.dataset(config))
    dataset.verify()
    if isinstance(config, PretrainConfig):
        if config.target.grounded:
            check_grounded(dataset)
        codes = codec.size if codec else 0
        if source:
            card = cards.continued(config, source.card, dataset, codes)
            cards.check_asked(config, card)
            return dataset, card
        return dataset, cards.from_scratch(config, dataset, codes)
    assert source is not None
    if source.card.actions != "language":
        raise UserError(
            f"{source.folder} was trained with target.actions={source.card.actions}, for which there is no parser: "
            "GRPO's reward reads the motion from a language action; pre-train with target.actions=language"
        )
    if not source.card.speaks:
        raise UserError(f"{source.folder} has not learnt language actions; run `egolap pretrain --init` on it first")
    _check_room(config.sampling, source.card.encoder(dataset), dataset)
    return dataset, source.card


def check_grounded(dataset: Mixture) -> None:
    if not any(window.subtask or window.boxes or window.trace for window in specimens(dataset.train)):
        raise UserError(
            f"{dataset.location} has no subtasks, boxes or traces for ecot; "
            "add them with `egolap annotate labels=grounding`, or with a lens in the spec"
        )


def _check_room(sampling: SamplingConfig, encoder: Encoder, dataset: Mixture) -> None:
    """A right answer must be able to be valid."""
    encoder.codec.marker(sampling.mode)  # refuses a mode that the checkpoint lacks
    if (longest := encoder.room(dataset.train).action) > sampling.max_tokens and not sampling.ignore_eos:
        raise UserError(f"sampling.max_tokens is too small: actions in this set take {longest} tokens; raise it")


def simulated(folder: files.PathLike, episodes: int, *how: Any) -> files.PathLike:
    """A set of demonstrations, which is made unless it is there."""
    if not episodes:
        raise UserError(NO_DATA)
    if not files.path(folder).exists():
        from egolap.sim.demonstrations import simulate  # only this needs MuJoCo

        simulate(episodes, folder, *how)
    return folder


def _check_same(config: JobConfig, run: RunFolder, dataset: Mixture) -> None:
    if dataset.digest != run.info().data_digest:
        raise UserError(f"data: {run.dataset(config)} is not the set that {run.path} was run on; give that, or --fork")
    if (saved := manifest.saved_steps(run.path)) and saved[-1] > config.steps:
        raise UserError(f"steps is {config.steps}, but {run.path} has reached step {saved[-1]}; raise it")


def _begin(
    config: JobConfig, run: RunFolder, dataset: Mixture, start: Checkpoint | None, parent: Parent | None
) -> RunInfo:
    info: dict[str, Any] = {"command": config.COMMAND, "config": config.model_dump(), "data_digest": dataset.digest}
    if start:
        start.copy(run.start, state=False)
        origin = RunFolder.holding(start.folder)
        info |= {"start_digest": start.weights_digest, "start_config": origin.info().config if origin else {}}
    if parent:
        folder, checkpoint = parent
        checkpoint.copy(manifest.step_folder(run.path, checkpoint.step), state=True)
        for file in folder.rollout_files()[: checkpoint.step]:
            run.rollouts.mkdir(exist_ok=True)
            file.copy(run.rollouts / file.name, overwrite=True)
        run.rewind(checkpoint.step, folder.rows())
        info |= {"forked_from": str(checkpoint.folder), "start_config": folder.info().start_config}
    return RunInfo(**info)
