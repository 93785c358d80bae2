"""Begins, forks or reopens a run folder. Nothing is written until the job's inputs have passed their checks."""

import abc
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from egolap import files
from egolap.checkpoints import manifest
from egolap.checkpoints.manifest import Checkpoint, ModelMetadata
from egolap.config.jobs import JobConfig
from egolap.data.dataset import Dataset
from egolap.data.mixture import Mixture
from egolap.envs.simulate import simulate
from egolap.errors import TooLargeError, UserError
from egolap.runs import lock, settings, tracking
from egolap.runs.folder import RunFolder, step_of
from egolap.runs.info import DataOrder, Fork, RunInfo
from egolap.sim import tasks

NO_DATA = "no data was given; pass --data DIR, made by `egolap data prepare`"


class Requirements[Config: JobConfig](abc.ABC):
    """What one training command asks of its inputs."""

    @abc.abstractmethod
    def default_start(self, config: Config) -> files.PathLike | None:
        """The first weights, if there is no `--init`. None means random ones."""

    @abc.abstractmethod
    def metadata(
        self,
        config: Config,
        data: Mixture | None,
        source: Checkpoint | None,
        earlier: RunFolder | None,
        trained_on: bool,
    ) -> ModelMetadata:
        """Check that the job can go on from `source`, and give the metadata of the checkpoints it will save.

        `earlier` is the run that is resumed or forked. `trained_on` says that it was training on this very data.
        """

    def needs_data(self, config: Config) -> bool:
        """Whether the job reads a dataset. If not, `metadata` is given None."""
        return True

    def code_digest(self, config: Config) -> str:
        """Identifies the user's own code that the result depends on."""
        return ""

    def keep_inputs(self, config: Config, run: RunFolder, parent: RunFolder | None) -> None:  # noqa: B027
        """Copy into a new run whatever else it must find unchanged later."""


@dataclass(frozen=True, kw_only=True)
class OpenRun[Config: JobConfig]:
    """A run folder that this job has locked."""

    folder: RunFolder
    config: Config  # with what the run remembers
    data: Mixture | None
    metadata: ModelMetadata
    finished: bool
    check_lock: Callable[[], None]

    @property
    def dataset(self) -> Mixture:
        """The data of a job that needs some."""
        assert self.data is not None
        return self.data


@dataclass(frozen=True, kw_only=True)
class _Plan[Config: JobConfig]:
    """How a new run begins."""

    config: Config
    start: Checkpoint | None
    data: Mixture | None  # None if none is needed, or if it is yet to be simulated
    simulates: bool = False
    parent: RunFolder | None = None
    fork_point: Checkpoint | None = None
    fork: Fork | None = None


@contextlib.contextmanager
def open_run[Config: JobConfig](
    config: Config,
    needs: Requirements[Config],
    out: files.PathLike,
    init: files.PathLike | None = None,
    fork: files.PathLike | None = None,
) -> Iterator[OpenRun[Config]]:
    """Lock the run at `out`, which is begun unless it exists."""
    run = RunFolder(out)
    run.check_usable()
    tasks.select(config.selection.tasks)
    plan = metadata = None
    if run.exists():
        settings.for_resume(config, run)  # refuses before the wait for the lock
    else:
        plan = _plan_fork(config, needs, init, fork) if fork else _plan_start(config, needs, run, init)
        _check_outside(run, plan)
        tracking.check_available(plan.config.wandb)
        metadata = None if plan.simulates else _initial_metadata(plan, needs, plan.data)
    run.path.mkdir(parents=True, exist_ok=True)
    with lock.hold(run.path) as check_lock:
        if plan and not run.exists():  # another job may have begun it since
            opened = _begin(plan, needs, run, metadata, config, check_lock)
            with run.undone_by(TooLargeError):  # the cure is in settings that a run cannot change
                yield opened
        else:
            yield _reopen(config, needs, run, init, check_lock)


def simulated(folder: files.PathLike, episodes: int, *how: Any) -> files.PathLike:
    """A dataset of so many simulated demonstrations, which is made unless it is there."""
    if not episodes:
        raise UserError(NO_DATA)
    if not files.path(folder).exists():
        simulate(episodes, folder, *how)
    if (found := len(Dataset(folder).index)) != episodes:
        raise UserError(f"simulated_episodes is {episodes}, but {folder} has {found}; set it back, or change --out")
    return folder


def _plan_start[Config: JobConfig](
    config: Config, needs: Requirements[Config], run: RunFolder, init: files.PathLike | None
) -> _Plan[Config]:
    init = init or needs.default_start(config)
    start = manifest.find(init) if init else None
    if not needs.needs_data(config):
        return _Plan(config=config, start=start, data=None)
    origin = _run_with_data(start)
    can_simulate = config.simulated_episodes and files.is_local(run.path)
    if config.data:
        data = _given_data(config)
    elif origin and not (can_simulate and _asks_for_other_demonstrations(config, origin)):
        data = origin.dataset()
    elif can_simulate:
        data = None
    else:
        raise UserError(NO_DATA)
    return _Plan(config=config, start=start, data=data, simulates=data is None)


def _run_with_data(start: Checkpoint | None) -> RunFolder | None:
    origin = RunFolder.holding(start.folder) if start else None
    return origin if origin and origin.info().data_digest else None


def _asks_for_other_demonstrations(config: JobConfig, origin: RunFolder) -> bool:
    """Whether to simulate a dataset, and not take that of the run which the first weights come from."""
    theirs = origin.info().settings
    other_tasks = not theirs.data and theirs.simulated_tasks != config.simulated_tasks
    return other_tasks or any(settings.is_given(config, key) for key in ("simulated_episodes", "simulated_tasks"))


def _plan_fork[Config: JobConfig](
    given: Config, needs: Requirements[Config], init: files.PathLike | None, fork: files.PathLike
) -> _Plan[Config]:
    checkpoint = manifest.find(fork, state=True)
    parent = RunFolder(checkpoint.folder.parent.parent)
    config, changed = settings.for_fork(given, parent)
    if config.steps <= checkpoint.step:  # the parent has come to its end, so the command's own is meant
        config = config.with_budget_of(given)
    if config.steps <= checkpoint.step:
        raise UserError(f"{config.budget}, but the fork begins after step {checkpoint.step}; raise it")
    data = None
    if needs.needs_data(config):
        data = _given_data(config) if _gives_data(given, parent) else parent.dataset()
    if _digest(data) != parent.info().data_digest:
        changed["data_digest"] = parent.info().data_digest[:8]
    return _Plan(
        config=config,
        start=_own_start(parent, init),
        data=data,
        parent=parent,
        fork_point=checkpoint,
        fork=Fork(step=checkpoint.step, changed=changed),
    )


def _check_outside(run: RunFolder, plan: _Plan) -> None:
    """A new run clears away a failed start's leftovers, so none of its inputs may lie among them."""
    places = [checkpoint.folder for checkpoint in (plan.start, plan.fork_point) if checkpoint]
    places += [dataset.folder for dataset in plan.data.sets.values()] if plan.data else []
    for place in places:
        if files.is_inside(place, run.path):
            raise UserError(f"{place} lies inside {run.path}, which is not a run yet; choose another --out")


def _initial_metadata[Config: JobConfig](
    plan: _Plan[Config], needs: Requirements[Config], data: Mixture | None
) -> ModelMetadata:
    if data:
        data.verify()
    same_data = plan.parent is not None and plan.parent.info().data_digest == _digest(data)
    return needs.metadata(plan.config, data, plan.fork_point or plan.start, plan.parent, same_data)


def _begin[Config: JobConfig](
    plan: _Plan[Config],
    needs: Requirements[Config],
    run: RunFolder,
    metadata: ModelMetadata | None,
    given: Config,
    check_lock: Callable[[], None],
) -> OpenRun[Config]:
    run.begin()
    config = plan.config.model_copy(update={"data": str(plan.data.location) if plan.data else ""})
    data = plan.data
    if plan.simulates:
        data = Mixture(simulated(run.simulated_data, config.simulated_episodes, config.simulated_tasks))
    metadata = metadata or _initial_metadata(plan, needs, data)
    if data and not plan.parent:
        config = _judged_on_own_tasks(config, data)
    record: dict[str, Any] = {"data_order": DataOrder.for_seed(config.seed)}
    if plan.start:
        plan.start.copy(run.start, state=False)
        record |= {"start_digest": plan.start.weights_digest, "start_config": _history(plan.start)}
    if plan.parent:
        record |= _copy_parent(plan, run)
    needs.keep_inputs(config, run, plan.parent)
    info = RunInfo(
        command=config.COMMAND,
        config=config.model_dump(),
        sources=given.provenance.sources,
        data_digest=_digest(data),
        code_digest=needs.code_digest(config),
        **record,
    )
    run.write_info(info)
    return OpenRun(
        folder=run,
        config=config,
        data=Mixture(data.location, config.validation_episodes) if data else None,
        metadata=metadata,
        finished=False,
        check_lock=check_lock,
    )


def _judged_on_own_tasks[Config: JobConfig](config: Config, data: Mixture) -> Config:
    """Unless `sim.tasks` is given, make it what simulated data demonstrates. Success elsewhere would choose wrongly."""
    names = list(dict.fromkeys(name for dataset in data.sets.values() for name in dataset.simulated_tasks))
    if not names or "tasks" in config.selection.model_fields_set:
        return config
    return config.model_copy(update={"sim": config.sim.model_copy(update={"tasks": names})})


def _history(start: Checkpoint) -> dict[str, Any]:
    origin = RunFolder.holding(start.folder)
    if origin is None:
        return {}
    info = origin.info()
    return info.start_config if start.weights_digest == info.start_digest else info.history(start.step)


def _copy_parent(plan: _Plan, run: RunFolder) -> dict[str, Any]:
    """Give a fork its parent's checkpoint, log and rollouts. Returns what its record takes from the parent's."""
    assert plan.parent and plan.fork_point and plan.fork
    step, parent = plan.fork.step, plan.parent.info()
    plan.fork_point.copy(manifest.step_folder(run.path, step), state=True)
    for file in plan.parent.rollout_files():
        if step_of(file) <= step:
            run.rollouts.mkdir(exist_ok=True)
            file.copy(run.rollouts / file.name, overwrite=True)
    run.rewind(step, plan.parent.rows())

    # With another batch size, the data still goes on from where the parent had got to.
    before = type(plan.config).model_validate(parent.config)
    offset = parent.data_order.offset + step * (before.samples_per_step - plan.config.samples_per_step)
    order = parent.data_order if before.seed == plan.config.seed else DataOrder.for_seed(plan.config.seed)
    return {
        "data_order": DataOrder(seed=order.seed, offset=offset),
        "start_config": parent.start_config,
        "forked_from": str(plan.fork_point.folder),
        "forks": [*(earlier for earlier in parent.forks if earlier.step < step), plan.fork],
    }


def _reopen[Config: JobConfig](
    given: Config,
    needs: Requirements[Config],
    run: RunFolder,
    init: files.PathLike | None,
    check_lock: Callable[[], None],
) -> OpenRun[Config]:
    config, info = settings.for_resume(given, run), run.info()
    tracking.check_available(config.wandb)
    start = _own_start(run, init)
    data = _data_of_resumed(given, config, run) if needs.needs_data(config) else None
    if (saved := manifest.saved_steps(run.path)) and saved[-1] > config.steps:
        raise UserError(f"{config.budget}, but {run.path} has reached step {saved[-1]}; raise it")
    code_digest = needs.code_digest(config)
    if info.code_digest not in ("", code_digest):
        raise UserError(
            f"your code, such as rewards.function, has been edited since {run.path} began; put it back, "
            f"or add --fork {run.path} and choose another --out"
        )

    newest = run.resume_point()
    # A fork's first checkpoint is its parent's, which may not have met this data.
    trained_on = newest is not None and newest.step > info.fork_step
    trained_on |= bool(info.forks) and "data_digest" not in info.forks[-1].changed
    metadata = needs.metadata(config, data, newest or start, run, trained_on)

    settings.report(given, config, run)
    if data:
        own = files.is_inside(data.location, run.simulated_data) and not info.config["data"]
        config = config.model_copy(update={"data": "" if own else str(data.location)})
    changes = {"config": config.model_dump(), "sources": given.provenance.sources, "code_digest": code_digest}
    run.write_info(info.model_copy(update=changes))
    finished = newest is not None and newest.step == config.steps
    return OpenRun(
        folder=run,
        config=config,
        data=Mixture(data.location, config.validation_episodes) if data else None,
        metadata=metadata,
        finished=finished,
        check_lock=check_lock,
    )


def _own_start(run: RunFolder, init: files.PathLike | None) -> Checkpoint | None:
    """A run's own copy of its first weights, which `--init` must not contradict."""
    digest = run.info().start_digest
    if init and files.path(init).exists() and not _holds_weights(init, digest):
        raise UserError(f"--init {init} is not what {run.path} began with; leave --init out, or choose another --out")
    start = manifest.find(run.start) if digest else None
    if start and start.weights_digest != digest:
        raise UserError(f"{run.start} is not what the run began with; put the original back")
    return start


def _holds_weights(location: files.PathLike, digest: str) -> bool:
    """Whether a checkpoint has these weights; or a run, as its best or its newest."""
    return any(manifest.find(location, best=best).weights_digest == digest for best in (True, False))


def _data_of_resumed(given: JobConfig, config: JobConfig, run: RunFolder) -> Mixture:
    data = _given_data(config) if _gives_data(given, run) else _own_data(run, config)
    if data.digest != run.info().data_digest:
        raise UserError(f"data: {data.location} is not the set that {run.path} was run on; give that, or --fork")
    data.verify()
    return data


def _digest(data: Mixture | None) -> str:
    return data.digest if data else ""


def _own_data(run: RunFolder, config: JobConfig) -> Mixture:
    if not run.info().config["data"] and not run.simulated_data.exists():
        simulated(run.simulated_data, config.simulated_episodes, config.simulated_tasks)
    return run.dataset()


def _gives_data(given: JobConfig, run: RunFolder) -> bool:
    return bool(given.data) and settings.is_given(given, "data", run)


def _given_data(config: JobConfig) -> Mixture:
    if not files.is_local(config.data):
        raise UserError(f"data: {config.data} must be on a local or mounted file system; copy or mount it")
    return Mixture(config.data)
