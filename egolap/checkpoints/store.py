"""Arrays to and from Orbax. Saves run in the background, and no device layout is needed to restore."""

import contextlib
import errno
import os
import shutil
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from jax.experimental import multihost_utils

from egolap import files, wire
from egolap.checkpoints import manifest
from egolap.checkpoints.manifest import Card
from egolap.config.jobs import CheckpointConfig
from egolap.errors import JobError

PART_BYTES, CHUNK_BYTES = 1 << 29, 1 << 26
Placer = Callable[[tuple[int, ...]], jax.sharding.Sharding]


class Stored:
    """The named arrays in a folder, read on demand. An imported checkpoint holds them in several parts."""

    def __init__(self, folder: epath.Path) -> None:
        # The bare handler: the manifest is the commit, and Orbax's own marks differ between file systems.
        self._reader = ocp.PyTreeCheckpointHandler()
        self._parts = {part: self._reader.metadata(part).tree for part in sorted(folder.glob("part-*")) or [folder]}
        self.arrays = {name: array for part in self._parts.values() for name, array in part.items()}

    def read(self, names: Container[str], place: Placer | None = None, dtype: str | None = None) -> dict[str, Any]:
        """On devices as `place` says, or else in NumPy."""
        found: dict[str, Any] = {}
        for folder, arrays in self._parts.items():
            if wanted := {name: array for name, array in arrays.items() if name in names}:
                how = {
                    name: ocp.ArrayRestoreArgs(sharding=place(tuple(array.shape)), dtype=dtype)
                    if place
                    else ocp.RestoreArgs(np.ndarray, dtype=dtype)
                    for name, array in wanted.items()
                }
                request = ocp.args.PyTreeRestore(wanted, restore_args=how, partial_restore=True)
                found |= self._reader.restore(folder, args=request)
        return found


def load(
    folder: epath.Path, prefixes: tuple[str, ...] = ("",), place: Placer | None = None, dtype: str | None = None
) -> dict[str, Any]:
    """The arrays whose names begin with one of `prefixes`."""
    stored = Stored(folder)
    return stored.read({name for name in stored.arrays if name.startswith(prefixes)}, place, dtype)


def write_streamed(folder: epath.Path, tensors: Iterable[tuple[str, np.ndarray]], card: Card) -> None:
    """A checkpoint of weights that need not fit in memory together."""
    digests: dict[str, str] = {}
    for index, part in enumerate(in_parts(tensors)):
        digests |= {name: wire.array_digest(tensor) for name, tensor in part.items()}
        write_tree(folder / manifest.WEIGHTS / f"part-{index:03d}", part)
    manifest.commit(folder, 0, wire.combine(digests), card)


def in_parts(tensors: Iterable[tuple[str, np.ndarray]]) -> Iterator[dict[str, np.ndarray]]:
    """Each part is emptied when the next is asked for."""
    part: dict[str, np.ndarray] = {}
    for name, tensor in tensors:
        part[name] = np.ascontiguousarray(tensor)
        if sum(each.nbytes for each in part.values()) >= PART_BYTES:
            yield part
            part.clear()
    if part:
        yield part


def write_tree(folder: epath.Path, tree: Mapping[str, Any]) -> None:
    in_place = ocp.type_handlers.NumpyHandler(deepcopy_host_arrays=False)
    registry = ocp.type_handlers.create_type_handler_registry((np.ndarray, in_place))
    chunks = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=CHUNK_BYTES), tree)
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(type_handler_registry=registry)) as writer:
        writer.save(folder, ocp.args.PyTreeSave(tree, save_args=chunks))


class Saver:
    """Writes one run's checkpoints, one at a time. Old ones go only after a newer one is whole."""

    def __init__(self, run: files.PathLike, config: CheckpointConfig, card: Card) -> None:
        self._run, self._config, self._card = files.path(run), config, card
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
        """Returns once the arrays have left the devices. Every host must call it."""
        self.wait()
        folder = manifest.step_folder(self._run, step)
        with self._explained(folder):
            if jax.process_index() == 0:
                folder.rmtree(missing_ok=True)  # what a killed save left
                _check_disk(self._run, sum(array.nbytes for array in (*weights.values(), *state.values())))
                folder.mkdir(parents=True)
            if jax.process_count() > 1:
                multihost_utils.sync_global_devices(f"save {step}")
            for part, arrays in {manifest.WEIGHTS: weights, manifest.STATE: state}.items():
                if arrays:
                    self._writers[part].save(folder / part, ocp.args.PyTreeSave(dict(arrays)))
        self._pending = self._thread.submit(self._finish, folder, step, digest)

    def check(self) -> None:
        """Raise now if a save in the background has failed."""
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        if self._pending:
            self._pending.result()

    def _finish(self, folder: epath.Path, step: int, digest: str) -> None:
        with self._explained(folder):
            for writer in self._writers.values():
                writer.wait_until_finished()
            if jax.process_index() == 0:
                manifest.commit(folder, step, digest, self._card)
                self._prune(step)

    def _prune(self, newest: int) -> None:
        whole, every = manifest.saved_steps(self._run), self._config.keep_every
        kept = {*whole[-self._config.keep :], *(step for step in whole if every and step % every == 0)}
        for step in manifest.saved_steps(self._run, committed=False):
            if step < newest and step not in kept:
                folder = manifest.step_folder(self._run, step)
                (folder / manifest.MANIFEST).unlink(missing_ok=True)  # first, so that half of it never looks whole
                folder.rmtree()

    @contextlib.contextmanager
    def _explained(self, folder: epath.Path) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as ValueError
            reason = "no space left on the disk" if "No space left" in str(error) else str(error).splitlines()[0]
            raise JobError(
                f"cannot write {folder}: {reason}; earlier checkpoints are whole, so resume later"
            ) from error


def _check_disk(run: epath.Path, size: int) -> None:
    """Better to know first than to fill the disk with half a checkpoint."""
    if files.is_local(run) and run.exists() and shutil.disk_usage(run).free < size:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
