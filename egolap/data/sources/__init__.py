"""Readers of recordings. Each gives columns and images as they were published; a spec says what they mean."""

from importlib.util import find_spec
from pathlib import Path

from egolap import files, hub
from egolap.data.sources.source import Source
from egolap.errors import UserError

DEPTH = 4  # of folders, within which episode files are looked for


def open_source(location: files.PathLike) -> Source:
    """A folder, one episode's file, or a hub name. The format is told by its files."""
    root = hub.fetch(location, "dataset")
    if (root / "meta/info.json").exists():
        from egolap.data.sources.lerobot import LeRobot

        return LeRobot(root)
    if versions := [file.parent for depth in range(3) for file in root.glob("*/" * depth + "features.json")]:
        from egolap.data.sources.rlds import Rlds

        if len(versions) > 1:
            raise UserError(f"{root} holds {len(versions)} RLDS datasets; name one, such as {min(versions)}")
        return Rlds(versions[0])
    if stores := _episodes(root, ".zarr", "zarr"):
        from egolap.data.sources.egoverse import EgoVerse

        return EgoVerse(root, stores)
    if tables := _episodes(root, ".hdf5", "h5py"):
        from egolap.data.sources.egodex import EgoDex

        return EgoDex(root, tables)
    if logs := [file for file in _episodes(root, ".mcap", "mcap_protobuf") if file.stem != "annotation"]:
        from egolap.data.sources.abc_mcap import AbcMcap

        return AbcMcap(root, logs)
    raise UserError(
        f"{location} holds no recordings that egolap reads: LeRobot (meta/info.json), RLDS (features.json), "
        "EgoVerse (*.zarr), EgoDex (*.hdf5) or ABC (*.mcap)"
    )


def _episodes(root: Path, suffix: str, module: str) -> list[Path]:
    def walk(place: Path, depth: int) -> list[Path]:
        if place.suffix == suffix:
            return [place]
        if not depth or not place.is_dir():
            return []
        # Hidden files include the ._ copies that macOS leaves beside everything.
        inside = sorted(entry for entry in place.iterdir() if not entry.name.startswith("."))
        return [file for entry in inside for file in walk(entry, depth - 1)]

    if (found := walk(root, DEPTH)) and not find_spec(module):
        raise UserError(f"reading *{suffix} needs {module}; install the `formats` extra")
    return found
