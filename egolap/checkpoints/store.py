"""Arrays to and from Orbax. Saves run in the background, and no device layout is needed to restore."""

import contextlib
import errno
import functools
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from jax.experimental import multihost_utils

from egolap import files, process, wire
from egolap.checkpoints import checksums, manifest
from egolap.checkpoints.manifest import ModelMetadata
from egolap.config.jobs import CheckpointConfig
from egolap.errors import JobError, UserError

process.tune()

PART_BYTES, CHUNK_BYTES = 1 << 29, 1 << 26
CHECKSUM_MILLISECONDS = 1_800_000  # that the first host waits for another's
Placer = Callable[[tuple[int, ...]], jax.sharding.Sharding]


def orbax_path(folder: epath.Path) -> epath.Path:
    """Returns a path to `folder` that is safe for Orbax, which misreads brackets and backslashes."""
    if not re.search(r"[][*?\\]", os.fspath(folder)):
        return folder
    if not files.is_local(folder):
        raise UserError(f"{folder}: Cloud Storage takes [, ], * and ? for wildcards; choose a name without them")
    link = Path(tempfile.mkdtemp(dir=_links().name), "parent")
    link.symlink_to(folder.parent)
    return files.path(link / folder.name)


@functools.cache
def _links() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory(prefix="egolap-links-")


def _readable(part: epath.Path) -> epath.Path:
    """Returns a path from which Orbax can read `part`.

    Format 1 under a name with brackets lacks Orbax's merged index. The one process's own index stands in.
    """
    own = part / "ocdbt.process_0"
    if (part / "manifest.ocdbt").exists() or not own.exists() or not files.is_local(part):
        return orbax_path(part)
    view = Path(tempfile.mkdtemp(dir=_links().name))
    for entry in (*part.iterdir(), *own.iterdir()):
        (view / entry.name).symlink_to(entry)
    return files.path(view)


class Stored:
    """The named arrays in a checkpoint's `weights` or `state`, read on demand. Imported weights have several parts."""

    def __init__(self, folder: epath.Path) -> None:
        self._checkpoint = folder.parent
        # The bare handler: the manifest is the commit, and Orbax's own marks differ between file systems.
        self._reader = ocp.PyTreeCheckpointHandler()
        with self._noticing_pruning():
            parts = map(_readable, files.children(folder, "part-*") or [folder])
            self._parts = {part: self._reader.metadata(part).tree for part in parts}
        self.arrays = {name: array for part in self._parts.values() for name, array in part.items()}

    def read(self, names: Container[str], place: Placer | None = None, dtype: str | None = None) -> dict[str, Any]:
        """Reads the arrays with these names: onto devices as `place` says, or else into NumPy."""
        with self._noticing_pruning():
            parts = [_restore(self._reader, *part, names, place, dtype) for part in self._parts.items()]
        return {name: array for part in parts for name, array in part.items()}

    @contextlib.contextmanager
    def _noticing_pruning(self) -> Iterator[None]:
        try:
            yield
        except Exception:  # Orbax wraps TensorStore's errors in a bare Exception
            manifest.check_not_pruned(self._checkpoint)
            raise


def _restore(
    reader: ocp.PyTreeCheckpointHandler,
    folder: epath.Path,
    arrays: Mapping[str, Any],
    names: Container[str],
    place: Placer | None = None,
    dtype: str | None = None,
) -> dict[str, Any]:
    wanted = {name: array for name, array in arrays.items() if name in names}
    if not wanted:
        return {}
    how = {
        name: ocp.ArrayRestoreArgs(sharding=place(tuple(array.shape)), dtype=dtype)
        if place
        else ocp.RestoreArgs(np.ndarray, dtype=dtype)
        for name, array in wanted.items()
    }
    return reader.restore(folder, args=ocp.args.PyTreeRestore(wanted, restore_args=how, partial_restore=True))


def _read_back(part: epath.Path, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Open what was just written as a later job will. Orbax reports some failures only as warnings."""
    try:
        arrays = ocp.PyTreeCheckpointHandler().metadata(part).tree
        found = {name: tuple(array.shape) for name, array in arrays.items()}
    except Exception as error:
        raise ValueError(f"it cannot be read back ({error})") from error
    if found != shapes:
        raise ValueError("it reads back with other arrays than were written")


def load(
    folder: epath.Path, prefixes: tuple[str, ...] = ("",), place: Placer | None = None, dtype: str | None = None
) -> dict[str, Any]:
    """Reads the arrays whose names begin with one of `prefixes`."""
    stored = Stored(folder)
    return stored.read({name for name in stored.arrays if name.startswith(prefixes)}, place, dtype)


def write_streamed(folder: epath.Path, tensors: Iterable[tuple[str, np.ndarray]], metadata: ModelMetadata) -> None:
    """Writes a checkpoint in parts, so that its weights need not fit in memory together."""
    digests: dict[str, str] = {}
    for index, part in enumerate(in_parts(tensors)):
        digests |= {name: wire.array_digest(tensor) for name, tensor in part.items()}
        place = folder / manifest.WEIGHTS / f"part-{index:03d}"
        write_tree(place, part)
        _read_back(orbax_path(place), {name: tensor.shape for name, tensor in part.items()})
    manifest.commit(folder, 0, wire.combine(digests), metadata)


def in_parts(tensors: Iterable[tuple[str, np.ndarray]]) -> Iterator[dict[str, np.ndarray]]:
    """Groups arrays into parts of about `PART_BYTES`. Each part is emptied when the next is asked for."""
    part: dict[str, np.ndarray] = {}
    for name, tensor in tensors:
        part[name] = np.ascontiguousarray(tensor)
        if sum(each.nbytes for each in part.values()) >= PART_BYTES:
            yield part
            part.clear()
    if part:
        yield part


def write_tree(folder: epath.Path, tree: Mapping[str, Any]) -> None:
    """Writes NumPy arrays with Orbax, without copying them first."""
    in_place = ocp.type_handlers.NumpyHandler(deepcopy_host_arrays=False)
    registry = ocp.type_handlers.create_type_handler_registry((np.ndarray, in_place))
    folder.parent.mkdir(parents=True, exist_ok=True)
    chunks = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=CHUNK_BYTES), tree)
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(type_handler_registry=registry)) as writer:
        writer.save(orbax_path(folder), ocp.args.PyTreeSave(tree, save_args=chunks))


class Saver:
    """Writes one run's checkpoints, one at a time. Old ones go only after a newer one has been read back."""

    def __init__(self, run: files.PathLike, config: CheckpointConfig, metadata: ModelMetadata) -> None:
        self._run, self._config, self._metadata = files.path(run), config, metadata
        orbax_path(self._run)  # refuses a name that no save could use
        self._writers = {
            part: ocp.AsyncCheckpointer(
                ocp.PyTreeCheckpointHandler(),
                multiprocessing_options=ocp.options.MultiprocessingOptions(barrier_sync_key_prefix=part),
            )
            for part in (manifest.WEIGHTS, manifest.STATE)
        }
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None

    def save(self, step: int, digest: str, weights: Mapping[str, Any], state: Mapping[str, Any]) -> None:
        """Starts a save, and returns once the arrays have left the devices. Every host must call it."""
        self.wait()
        folder = manifest.step_folder(self._run, step)
        with self._explained(folder):
            if jax.process_index() == 0:
                folder.rmtree(missing_ok=True)  # what a killed save left
                _check_disk(self._run, sum(array.nbytes for array in (*weights.values(), *state.values())))
                folder.mkdir(parents=True)
            if jax.process_count() > 1:
                multihost_utils.sync_global_devices(f"save {step}")
            shapes = {}
            for part, arrays in {manifest.WEIGHTS: weights, manifest.STATE: state}.items():
                if arrays:
                    place = orbax_path(folder / part)
                    self._writers[part].save(place, ocp.args.PyTreeSave(dict(arrays)))
                    shapes[place] = {name: array.shape for name, array in arrays.items()}
        self._pending = self._thread.submit(self._finish, folder, step, digest, shapes)

    def check(self) -> None:
        """Raise now if a save in the background has failed."""
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        """Blocks until the save under way is committed, and raises if it failed."""
        if self._pending:
            self._pending.result()

    def _finish(self, folder: epath.Path, step: int, digest: str, shapes: Mapping[epath.Path, Any]) -> None:
        with self._explained(folder):
            for writer in self._writers.values():
                writer.wait_until_finished()
            recorded = _checksums_of_other_hosts(folder, step)
            if jax.process_index() == 0:
                for place, written in shapes.items():
                    _read_back(place, written)
                manifest.commit(folder, step, digest, self._metadata, recorded)
                manifest.record_saved_step(self._run, step)
                self._prune(step)

    def _prune(self, newest: int) -> None:
        committed = manifest.saved_steps(self._run)
        kept = set(committed[-self._config.keep :])
        if self._config.keep_every:
            kept |= {step for step in committed if step % self._config.keep_every == 0}
        for step in manifest.saved_steps(self._run, committed=False):
            if step < newest and step not in kept:
                manifest.remove(manifest.step_folder(self._run, step))

    @contextlib.contextmanager
    def _explained(self, folder: epath.Path) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as ValueError
            reason = "no space left on the disk" if "No space left" in str(error) else str(error).splitlines()[0]
            raise JobError(
                f"cannot write {folder}: {reason}; earlier checkpoints are whole, so resume later"
            ) from error


def _checksums_of_other_hosts(folder: epath.Path, step: int) -> dict[str, str]:
    """Has each host take the checksums of the files that it wrote, and returns them to the first. All must call it."""
    if jax.process_count() == 1:
        return {}
    # Through the coordinator, since a collective on this thread could cross one of the training step's.
    coordinator, rank = ocp.multihost.get_jax_distributed_client(), jax.process_index()
    if rank:
        homes = (folder / part / f"ocdbt.process_{rank}" for part in (manifest.WEIGHTS, manifest.STATE))
        own = [file for home in homes if home.exists() for file in checksums.walk(home)]
        coordinator.key_value_set(f"checksums/{step}/{rank}", json.dumps(checksums.record(folder, own)))
        return {}
    keys = (f"checksums/{step}/{other}" for other in range(1, jax.process_count()))
    parts = [json.loads(coordinator.blocking_key_value_get(key, CHECKSUM_MILLISECONDS)) for key in keys]
    return {name: checksum for part in parts for name, checksum in part.items()}


def _check_disk(run: epath.Path, size: int) -> None:
    """Raises if the disk lacks `size` free bytes, before half a checkpoint fills it."""
    if files.is_local(run) and run.exists() and shutil.disk_usage(run).free < size:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
