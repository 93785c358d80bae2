"""Readers of recordings. Each gives columns and images as they were published; a spec says what they mean."""

from importlib.util import find_spec
from pathlib import Path

from egolap import files, hub
from egolap.data.sources import folders
from egolap.data.sources.source import Source
from egolap.errors import UserError

ZARR_SIGNS = ("zarr.json", "obs_head_pose", "images.front_1")  # a store that is half downloaded may lack the first


def open_source(location: files.PathLike) -> Source:
    """Opens a folder, one episode's file, or a hub name, with the reader for the format that its files show."""
    root = hub.fetch(location, "dataset")
    if (root / "meta/info.json").exists():
        from egolap.data.sources.lerobot import LeRobot

        return LeRobot(root)
    if versions := folders.find(root, lambda place: (place / "features.json").is_file(), depth=2):
        from egolap.data.sources.rlds import Rlds

        if len(versions) > 1:
            raise UserError(f"{root} holds {len(versions)} RLDS datasets; name one, such as {min(versions)}")
        return Rlds(versions[0])
    if stores := folders.find(root, _is_zarr):
        _require("zarr", "EgoVerse")
        from egolap.data.sources.egoverse import EgoVerse

        return EgoVerse(root, stores)
    if tables := folders.with_suffix(root, ".hdf5"):
        _require("h5py", "EgoDex")
        from egolap.data.sources.egodex import EgoDex

        return EgoDex(root, tables)
    logs = [file for file in folders.with_suffix(root, ".mcap") if file.stem != "annotation"]
    if logs:
        _require("mcap_protobuf", "ABC")
        from egolap.data.sources.abc_mcap import AbcMcap

        return AbcMcap(root, logs)
    raise UserError(
        f"{location} holds no recordings that egolap reads: LeRobot (meta/info.json), RLDS (features.json), "
        "EgoVerse (zarr.json), EgoDex (*.hdf5) or ABC (*.mcap)"
    )


def _is_zarr(place: Path) -> bool:
    """Returns whether `place` is a Zarr store. EgoVerse's bucket names one `<hash>.zarr`, its downloader `<hash>`."""
    return place.is_dir() and (place.suffix == ".zarr" or any((place / name).exists() for name in ZARR_SIGNS))


def _require(module: str, kind: str) -> None:
    if not find_spec(module):
        raise UserError(f"reading {kind} needs {module}; install the `formats` extra")
