"""`egolap data prepare`: turns recorded episodes into a dataset, in parallel and resumably."""

import collections
import contextlib
import dataclasses
import functools
import logging
import multiprocessing
import shutil
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pydantic
import xxhash
from tqdm import tqdm

from egolap import files, process
from egolap.config.base import Settings
from egolap.data import dataset, writing
from egolap.data.descriptions import read_chains
from egolap.data.episode import Episode
from egolap.data.interpret import Interpreter
from egolap.data.profile import PROFILE_FILE, Extent, make_profile
from egolap.data.sources import open_source
from egolap.data.sources.source import Source
from egolap.data.spec import SPEC_FILE, Body, Direction, Layout, Spec
from egolap.data.survey import EPISODES, blame, survey
from egolap.data.writing import Entry
from egolap.errors import UserError

READER_VERSION = 2  # raised when a recording comes to give other samples, so that no resume mixes the two
TURNED_AWAY = -0.5  # the cosine of 120°
log = logging.getLogger(__name__)


class Order(Settings):
    """The settings of one preparation job: all that a worker needs to know."""

    source: str
    spec: Spec
    description: str | None
    cameras: list[str]
    folder: str
    hold_out: bool


class Preparer:
    """A worker that reads a recording's episodes and writes their files."""

    def __init__(self, order: Order) -> None:
        self._order, self.source = order, open_source(order.source)
        description = Path(order.description) if order.description else None
        self._interpreter = Interpreter(order.spec, read_chains(order.spec, description))

    def write(self, index: int) -> Entry:
        """Reads and writes one episode. An unusable one gives an entry that says why it was skipped."""
        order = self._order
        try:
            episode = self._interpreter.episode(index, self.source.read(index))
            if order.spec.cameras and not episode.images:
                raise UserError("it has none of the spec's cameras")
            heldout = order.hold_out and index % order.spec.holdout_every == 0
            entry = writing.write_episode(episode, order.spec, Path(order.folder), heldout)
        except UserError as error:
            return Entry(episode=index, skipped=blame(index, error))
        extents = [Extent.of(episode, arm) for arm in range(len(order.spec.arms))]
        return entry.model_copy(update={"stamp": _stamp(self.source, index, order.cameras), "extents": extents})


Workers = Callable[[Order, Sequence[int]], Generator[Entry, None, None]]


def on_this_machine(order: Order, indices: Sequence[int]) -> Generator[Entry, None, None]:
    """Prepares the episodes on this machine's cores, and yields their entries in order."""
    yield from _on_all_cores(Preparer(order).write, indices)


def prepare(
    source: files.PathLike,
    spec: Spec,
    out: files.PathLike,
    urdf: Path | None = None,
    partial: bool = False,
    workers: Workers = on_this_machine,
) -> dataset.Dataset:
    """Prepares the recording at `source` as a dataset at `out`. After a failure, the same call resumes.

    With `partial`, what is missing or unusable is counted and left out. Otherwise the first such thing is an error.
    """
    out = files.local(out)
    files.check_free(out)
    recording = open_source(source)
    found = survey(recording, spec, urdf)
    if found.problems and not partial:
        raise UserError(f"{source}: {'; '.join(found.problems)}; mend that, or add --partial to use what is there")
    if found.doubts:
        kinds, texts = zip(*found.doubts, strict=True)
        allow = list(dict.fromkeys([*spec.allow, *kinds]))
        raise UserError(f'{source}: {" ".join(texts)} Correct the spec, or if that is right add "allow={allow}"')

    indices = [index for index in recording.indices if index not in found.missing]
    with files.work_folder(out) as work:
        folder = work / "set"
        order = Order(
            source=str(recording.root),
            spec=found.spec,
            description=str(urdf.absolute()) if urdf else None,
            cameras=found.cameras,
            folder=str(folder),
            hold_out=_holds_out(indices, spec),
        )
        entries = _write_episodes(work, order, recording, indices, workers, partial)
        for index, file in found.missing.items():
            entries[index] = Entry(episode=index, skipped=f"episode {index}: {file} is missing")
        written = [entries[index] for index in recording.indices]
        for entry in written:
            if entry.skipped:
                dataset.episode_file(folder, entry.episode).unlink(missing_ok=True)
        if not partial:
            _check_cameras(found.spec, written)
        notes = [*found.problems, *found.notes, *recording.notes]
        if found.spec.in_joint_space:
            notes.append("it is in joint space, so it has no language actions: `pretrain`, `eval` and `serve` take it")
        writing.finish(folder, written, found.spec, name=Path(source).resolve().name, notes=notes)
        (folder / SPEC_FILE).write_text(found.spec.model_dump_json(indent=1), encoding="utf-8")
        if found.spec.arms and not found.spec.head:
            _write_profile(folder, found.interpreter, recording, written)
        files.publish(folder, out)
    return dataset.Dataset(out)


def write_set(
    name: str,
    indices: Sequence[int],
    read: Callable[[int], Episode],
    layout: Layout,
    out: files.PathLike,
    rationale_source: str = "",
    processes: bool = False,
    forward: Direction | None = None,
    down: Direction | None = None,
    notes: Sequence[str] = (),
) -> dataset.Dataset:
    """Writes your own episodes as a dataset at `out`.

    `read` returns the episode at an index. It is called from one thread for each core or, with `processes`, is pickled
    and called from worker processes.
    `forward` and `down` name the tool's axes in the rotations, as a spec does. Without them, the rotations' columns
    must be the tool's forward, left and up, and that is checked as far as numbers can.
    """
    body = Body.parse({"forward": forward or "x", "down": down or "-z"}, "write_set")
    with files.new_folder(out) as folder:
        write = functools.partial(_write, read, body, layout, folder, _holds_out(indices, layout))
        entries = []
        with contextlib.closing(_on_all_cores(write, indices, processes)) as results:
            for entry in tqdm(results, "episodes", len(indices), disable=None):
                entries.append(entry)
                if not (forward or down) and len(entries) in (EPISODES, len(indices)):
                    _check_tool_axes(entries)
        if len({entry.episode for entry in entries}) < len(entries):
            raise UserError("two episodes have the same index; give each its own")
        writing.finish(folder, entries, layout, name=name, rationale_source=rationale_source, notes=list(notes))
    return dataset.Dataset(out)


def relabel(
    source: dataset.Dataset,
    out: files.PathLike,
    texts: Callable[[int, list[int]], dict[str, list[str]]],
    credits: dict[str, Any],
) -> None:
    """Copies a dataset, with columns of text added or replaced.

    `texts` takes an episode's index and its samples' frames, and returns the columns by name. `credits` are fields of
    the dataset's metadata, which say who wrote the texts.
    """
    with files.new_folder(out) as folder:
        entries = source.index.to_pylist()
        for entry in entries:
            table = dataset.read_episode(source.folder, entry["episode"])
            for name, column in texts(entry["episode"], dataset.frames_of(table).tolist()).items():
                if name in table.column_names:
                    table = table.drop_columns([name])
                table = table.append_column(name, pa.array(column, pa.string()))
            entry |= writing.store(folder, entry["episode"], table)
        info = source.info.model_dump(exclude={"index_digest"}) | credits
        writing.write_info(folder, pa.Table.from_pylist(entries), **info)
        for name in (SPEC_FILE, PROFILE_FILE):
            if (source.folder / name).exists():
                shutil.copyfile(source.folder / name, folder / name)


def _write_profile(folder: Path, interpreter: Interpreter, source: Source, entries: Sequence[Entry]) -> None:
    kept = [entry for entry in entries if not entry.skipped]
    extents = [Extent.envelope(arm) for arm in zip(*(entry.extents for entry in kept), strict=True)]
    profile = make_profile(interpreter, source.read(kept[0].episode), kept[0].fps, extents)
    (folder / PROFILE_FILE).write_text(profile.model_dump_json(), encoding="utf-8")


def _write_episodes(
    work: Path, order: Order, source: Source, indices: Sequence[int], workers: Workers, partial: bool
) -> dict[int, Entry]:
    """Writes the episodes that the journal does not list as finished, and returns the old and new entries."""
    journal = _open_journal(work, order)
    entries = _finished_entries(journal, order, source)
    todo = [index for index in indices if index not in entries]
    with journal.open("a", encoding="utf-8") as lines, contextlib.closing(workers(order, todo)) as results:
        for entry in tqdm(results, "episodes", len(indices), initial=len(indices) - len(todo), disable=None):
            if entry.skipped and not partial:
                raise UserError(f"{entry.skipped} (the same command resumes, and with --partial skips such episodes)")
            entries[entry.episode] = entry
            # The newline comes first, to end any line that a killed job left partly written.
            print(f"\n{entry.model_dump_json()}", end="", file=lines, flush=True)
    return entries


def _write(
    read: Callable[[int], Episode], body: Body, layout: Layout, folder: Path, hold_out: bool, index: int
) -> Entry:
    episode = read(index)
    if not np.array_equal(body.tool_axes, np.eye(3)):
        commands = episode.commands and episode.commands._replace(rotations=episode.commands.rotations @ body.tool_axes)
        episode = dataclasses.replace(episode, rotations=episode.rotations @ body.tool_axes, commands=commands)
    return writing.write_episode(episode, layout, folder, hold_out and episode.index % layout.holdout_every == 0)


def _check_tool_axes(entries: Sequence[Entry]) -> None:
    """Refuses tools that seem to point up or back at their base, as when a robot's own axes are read as a tool's."""
    ups = np.mean([entry.ups for entry in entries if entry.arms == entries[0].arms], axis=0)
    for way, cosines in (("up", ups[:, 2]), ("backward", -ups[:, 0])):
        if cosines.min() < TURNED_AWAY:
            raise UserError(
                f"by its rotations, a gripper mostly points {way}, so their columns are hardly its forward, left and "
                'up. Tell write_set the axis along which it approaches: down="z" for most robots, with forward= as '
                'in a spec; or down="-z" if it does point so'
            )


def _holds_out(indices: Iterable[int], layout: Layout) -> bool:
    """Returns whether to hold episodes out, which is unless that would leave nothing to train on."""
    return any(index % layout.holdout_every for index in indices)


def _check_cameras(spec: Spec, entries: Sequence[Entry]) -> None:
    for camera in spec.cameras:
        if not any(camera in entry.cameras for entry in entries):
            raise UserError(
                f"the {camera} camera is black in every episode; correct the spec, or add --partial to drop it"
            )


def _on_all_cores(
    write: Callable[[int], Entry], indices: Sequence[int], processes: bool = False
) -> Generator[Entry, None, None]:
    """Maps `write` over `indices` in parallel, and yields the results in order, with few of them waiting.

    Threads are enough for decoders and encoders, which release the GIL.
    """
    cores = min(32, process.cores())
    waiting: collections.deque[Future[Entry]] = collections.deque()
    spawn = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(cores, spawn, process.follow_parent) if processes else ThreadPoolExecutor(cores)
    try:
        for index in indices:
            waiting.append(pool.submit(write, index))
            if len(waiting) > 4 * cores:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)
    finally:
        pool.shutdown(cancel_futures=True)


def _open_journal(work: Path, order: Order) -> Path:
    """Returns the file that lists finished episodes. Work that was done with other settings is thrown away."""
    kinematics = Path(order.description).read_bytes() if order.description else b""
    key = (
        order.model_dump_json(exclude={"spec": {"allow"}}).encode()
        + kinematics
        + f"{dataset.FORMAT} {READER_VERSION}".encode()
    )
    journal = work / f"{xxhash.xxh3_64_hexdigest(key)}.jsonl"
    if not journal.exists():
        shutil.rmtree(work / "set", ignore_errors=True)
        for other in work.glob("*.jsonl"):
            other.unlink()
        journal.touch()
    (work / "set").mkdir(exist_ok=True)
    return journal


def _finished_entries(journal: Path, order: Order, source: Source) -> dict[int, Entry]:
    """Returns the journal's entries whose source files are unchanged, and whose output file is intact."""
    done: dict[int, Entry] = {}
    listed = set(source.indices)
    for line in journal.read_bytes().splitlines():
        # A kill may leave a line partly written, or a file missing.
        with contextlib.suppress(pydantic.ValidationError, FileNotFoundError):
            entry = Entry.model_validate_json(line)
            if entry.episode not in listed or entry.stamp != _stamp(source, entry.episode, order.cameras):
                continue
            file = dataset.episode_file(Path(order.folder), entry.episode)
            if writing.file_digest(file) == entry.digest:
                done[entry.episode] = entry
    if done:
        log.info("resuming after %d episodes", len(done))
    return done


def _stamp(source: Source, index: int, cameras: list[str]) -> str:
    """Hashes the names, sizes and times of an episode's source files, to tell whether they have changed."""
    facts: list[Any] = [
        (str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in source.files(index, cameras)
    ]
    return xxhash.xxh3_64_hexdigest(repr([facts, source.stamp]).encode())
