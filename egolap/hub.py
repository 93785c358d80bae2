"""Folders that may be named as on the Hugging Face hub, or as in Cloud Storage."""

import fnmatch
import logging
import re
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from typing import Literal

import platformdirs
import xxhash

from egolap import files
from egolap.errors import UserError
from egolap.files import PathLike

PUBLIC_BUCKETS = ("gs://openpi-assets/", "gs://big_vision/")  # read without looking for credentials
log = logging.getLogger(__name__)


def fetch(source: PathLike, kind: Literal["model", "dataset"], patterns: list[str] | None = None) -> Path:
    """Returns `source` if it exists locally, and otherwise downloads the repository `owner/name` to the hub's cache."""
    if kind == "model" and str(source).startswith("gs://"):
        return _from_bucket(str(source).rstrip("/"), patterns or ["*"])
    local = Path(source).expanduser()
    if local.exists():
        return local.absolute()
    name = str(source)
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) or local.parent.exists():
        raise UserError(f"{source}: no such file or folder; give a local path, or a hub name such as owner/name")
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(name, repo_type=kind, allow_patterns=patterns))
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError, errors.HFValidationError) as error:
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
