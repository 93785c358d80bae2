"""Folders that may be named as on the Hugging Face hub."""

import re
from pathlib import Path
from typing import Literal

from egolap.errors import UserError
from egolap.files import PathLike


def fetch(source: PathLike, kind: Literal["model", "dataset"], patterns: list[str] | None = None) -> Path:
    """Returns `source` if it exists locally, and otherwise downloads the repository `owner/name` to the hub's cache."""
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
