"""Folders that may be named as on the Hugging Face hub, or as in Cloud Storage."""

import collections
import contextlib
import fnmatch
import glob
import itertools
import logging
import re
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from typing import Literal

import platformdirs
import xxhash

from egolap import files
from egolap.errors import UserError
from egolap.files import PathLike

PUBLIC_BUCKETS = ("gs://openpi-assets/", "gs://big_vision/")  # read without looking for credentials
BEGINNING_BYTES, BEGINNING_FILES = 1 << 27, 6  # of a dataset that is only looked at; the latter of each LeRobot folder
log = logging.getLogger(__name__)


def fetch(source: PathLike, kind: Literal["model", "dataset"], patterns: list[str] | None = None) -> Path:
    """Returns `source` if it exists locally, and otherwise downloads the repository `owner/name` to the hub's cache."""
    if kind == "model" and str(source).startswith("gs://"):
        return _from_bucket(str(source).rstrip("/"), patterns or ["*"])
    if local := _local(source):
        return local
    from huggingface_hub import snapshot_download

    with _explaining(str(source), kind):
        return Path(snapshot_download(str(source), repo_type=kind, allow_patterns=patterns))


def fetch_beginning(source: PathLike) -> tuple[Path, bool]:
    """Like `fetch` for a dataset, but downloads only its metadata and first episodes. It says whether that is all."""
    if local := _local(source):
        return local, True
    from huggingface_hub import HfApi, RepoFile, constants

    if constants.HF_HUB_OFFLINE:
        return fetch(source, "dataset"), True
    with _explaining(str(source), "dataset"):
        tree = HfApi().list_repo_tree(str(source), repo_type="dataset", recursive=True)
        sizes = {entry.path: entry.size for entry in tree if isinstance(entry, RepoFile)}
    chosen = _first_files(sizes)
    return fetch(source, "dataset", list(map(glob.escape, chosen))), len(chosen) == len(sizes)


def _first_files(sizes: dict[str, int]) -> list[str]:
    """Chooses a dataset's metadata, and its first files until they pass `BEGINNING_BYTES`."""
    chosen = [path for path in sizes if re.search(r"^meta/|(^|/)(features|dataset_info)\.json$", path)]
    series = collections.defaultdict(list)
    for path in sorted(sizes.keys() - set(chosen)):
        # LeRobot keeps an episode's rows and each camera's video in folders of their own, so those take turns.
        series[re.sub(r"chunk-\d+/.*", "", path) if "meta/info.json" in sizes else ""].append(path)
    spent = 0
    for turn in itertools.islice(itertools.zip_longest(*series.values()), None if "" in series else BEGINNING_FILES):
        if spent > BEGINNING_BYTES:
            break
        chosen += filter(None, turn)
        spent += sum(sizes[path] for path in turn if path)
    return chosen


def _local(source: PathLike) -> Path | None:
    """Returns `source` if it exists, and None if it is a hub name."""
    local = Path(source).expanduser()
    if local.exists():
        return local.absolute()
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", str(source)) or local.parent.exists():
        raise UserError(f"{source}: no such file or folder; give a local path, or a hub name such as owner/name")
    return None


@contextlib.contextmanager
def _explaining(name: str, kind: str) -> Iterator[None]:
    """Turns the hub's errors about a repository into one line, with the cure."""
    from huggingface_hub import errors
    from huggingface_hub.utils import httpx

    try:
        yield
    except (
        errors.HfHubHTTPError,
        errors.LocalEntryNotFoundError,
        errors.HFValidationError,
        httpx.TransportError,
    ) as error:
        response = getattr(error.__cause__, "response", getattr(error, "response", None))
        section = "datasets/" if kind == "dataset" else ""
        page = f"https://huggingface.co/{section}{name}"
        if isinstance(error, errors.GatedRepoError) or getattr(response, "status_code", 0) == 403:
            raise UserError(f"{name} is gated; accept its terms at {page}, then run `hf auth login`") from None
        if response is None:
            raise UserError(f"{name} is not a folder here, and the hub cannot be reached; download it first") from None
        raise UserError(f"{name} is not a folder here, nor open at {page}; if private, run `hf auth login`") from None


def _from_bucket(url: str, patterns: list[str]) -> Path:
    """Downloads an object, or a folder's objects that match, to the user's cache, unless they are there unchanged."""
    if not find_spec("gcsfs"):
        raise UserError(f"{url} is in Cloud Storage; install the `gcs` extra")
    import gcsfs

    options = {"token": "anon"} if url.startswith(PUBLIC_BUCKETS) else {}
    source = PurePosixPath(url.removeprefix("gs://"))
    try:
        bucket = gcsfs.GCSFileSystem(use_listings_cache=False, **options)
        versions = {
            PurePosixPath(name): entry.get("generation")
            for name, entry in bucket.find(str(source), detail=True).items()
            if name == str(source) or any(fnmatch.fnmatch(name.removeprefix(f"{source}/"), each) for each in patterns)
            if not name.endswith("/") and ".." not in name.split("/")
        }
        if not versions:
            raise UserError(f"{url} holds no model; check its name")
        key = xxhash.xxh3_64_hexdigest(repr(versions).encode())
        folder = platformdirs.user_cache_path("egolap") / "downloads" / key
        if not folder.exists():
            log.info("downloading %s into %s", url, folder)
            with files.new_folder(folder) as new:
                bucket.get(list(map(str, versions)), [str(new / name.relative_to(source.parent)) for name in versions])
    except (OSError, gcsfs.retry.HttpError) as error:
        raise UserError(f"{url} cannot be downloaded ({error!s:.100}); check its name and your access") from None
    return folder / source.name
