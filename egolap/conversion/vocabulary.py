"""A released model's tokenizer, as the JSON that a checkpoint keeps."""

import json
import shutil
import tempfile
from importlib.util import find_spec
from pathlib import Path

import tokenizers

from egolap import files, hub
from egolap.errors import UserError
from egolap.language.grounding import LOCATIONS
from egolap.language.tokens import SPECIAL

NAMES = ["tokenizer.json", "tokenizer.model"]
IMAGE = "<image>"


def read_tokenizer(source: files.PathLike) -> tokenizers.Tokenizer:
    """Reads a tokenizer from a hub name, a folder, a `tokenizer.json` or a SentencePiece model."""
    place = hub.fetch(source, "model", NAMES)
    candidates = [place, *(place / name for name in NAMES)]
    file = next((candidate for candidate in candidates if candidate.is_file()), None)
    if file is None:
        raise UserError(f"{source} has no {' or '.join(NAMES)}; name PaliGemma's with --tokenizer")
    if file.suffix == ".model" and not (find_spec("sentencepiece") and find_spec("transformers")):
        raise UserError(f"{file} is a SentencePiece model; install the `sentencepiece` extra, or give tokenizer.json")
    try:
        fields = json.loads(_from_sentencepiece(file) if file.suffix == ".model" else file.read_bytes())
        # Images are spliced in as features, and a prompt is never cut or padded.
        fields["added_tokens"] = [token for token in fields["added_tokens"] if token["content"] != IMAGE]
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(fields | {"truncation": None, "padding": None}))
    except Exception as error:  # which is all that `tokenizers` raises
        raise UserError(f"{file} is not a tokenizer ({error!s:.100}); fetch it again") from None
    if tuple(map(tokenizer.id_to_token, range(len(SPECIAL)))) != SPECIAL:
        raise UserError(f"{file} does not begin with {', '.join(SPECIAL)}; name PaliGemma's with --tokenizer")
    # PaliGemma's file has a token for each location, but no merges that lead to them.
    locations = [text for text in LOCATIONS if tokenizer.token_to_id(text) is not None]
    tokenizer.add_tokens([tokenizers.AddedToken(text, normalized=False, special=False) for text in locations])
    return tokenizer


def _from_sentencepiece(file: Path) -> str:
    from transformers import GemmaTokenizer

    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(file, Path(folder, "tokenizer.model"))
        return GemmaTokenizer.from_pretrained(folder, mask_token=None).backend_tokenizer.to_str()
