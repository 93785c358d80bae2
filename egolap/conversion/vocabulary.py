"""A released model's tokenizer, as the JSON that a checkpoint keeps."""

import shutil
import tempfile
from importlib.util import find_spec
from pathlib import Path

import tokenizers

from egolap import files, hub
from egolap.errors import UserError

NAMES = ["tokenizer.json", "tokenizer.model"]


def read_tokenizer(source: files.PathLike) -> tokenizers.Tokenizer:
    """Reads a tokenizer from a hub name, a folder, a `tokenizer.json` or a SentencePiece model."""
    place = hub.fetch(source, "model", NAMES)
    candidates = [place, *(place / name for name in NAMES)]
    file = next((candidate for candidate in candidates if candidate.is_file()), None)
    if file is None:
        raise UserError(f"{source} has no {' or '.join(NAMES)}; name the model's with --tokenizer")
    if file.suffix == ".model" and not (find_spec("sentencepiece") and find_spec("transformers")):
        raise UserError(f"{file} is a SentencePiece model; install the `sentencepiece` extra, or give tokenizer.json")
    try:
        tokenizer = tokenizers.Tokenizer.from_str(
            _from_sentencepiece(file) if file.suffix == ".model" else file.read_text("utf-8-sig")
        )
    except Exception as error:  # which is all that `tokenizers` raises
        raise UserError(f"{file} is not a tokenizer ({error!s:.100}); fetch it again") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _from_sentencepiece(file: Path) -> str:
    from transformers import GemmaTokenizer

    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(file, Path(folder, "tokenizer.model"))
        return GemmaTokenizer.from_pretrained(folder, mask_token=None).backend_tokenizer.to_str()
