"""FAST (Pertsch et al., 2025): a chunk's rounded DCT, lowest frequencies first, compressed by byte-pair encoding."""

import json
import math
from collections.abc import Mapping, Sequence

import numpy as np
import scipy.fft
import tokenizers
from jaxtyping import Float

from egolap.config.codecs import FastConfig
from egolap.config.model import CHUNK_STEPS
from egolap.errors import UserError

Chunk = Float[np.ndarray, "steps action"]
SETTINGS, TOKENIZER = "processor_config.json", "tokenizer.json"  # as in the released tokenizer


def to_characters(chunk: Chunk, scale: float, lowest: int) -> str:
    """Writes each rounded DCT coefficient as a character. They are clipped to lie from `lowest` to its negative."""
    coefficients = np.rint(scale * scipy.fft.dct(chunk, axis=0, norm="ortho")).astype(int)
    code_points = coefficients.ravel().clip(lowest, -lowest) - lowest
    return "".join(map(chr, code_points.tolist()))


class Fast:
    """The FAST action tokenizer, built from the contents of its `FILES`."""

    FILES = (SETTINGS, TOKENIZER)

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self.files = files
        settings = json.loads(files[SETTINGS])
        self._scale = float(settings["scale"])
        self._lowest = int(settings["min_token"])
        self._bpe = tokenizers.Tokenizer.from_buffer(files[TOKENIZER])
        self._bpe.no_truncation()
        self._bpe.no_padding()
        self.size = self._bpe.get_vocab_size()

    def encode(self, chunks: Sequence[Chunk]) -> list[list[int]]:
        """Encodes each normalised chunk as a list of codes, whose length varies."""
        texts = [to_characters(chunk, self._scale, self._lowest) for chunk in chunks]
        return [each.ids for each in self._bpe.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, codes: Sequence[Sequence[int]], columns: int) -> Float[np.ndarray, "B steps action"]:
        """Decodes codes to normalised chunks of `columns` columns.

        A released tokenizer drops a coefficient that is not in its alphabet. What is then missing counts as zero.
        """
        coefficients = np.zeros((len(codes), CHUNK_STEPS * columns))
        for row, text in zip(coefficients, self._bpe.decode_batch(codes), strict=True):
            row[: len(text)] = [ord(character) + self._lowest for character in text[: len(row)]]
        return scipy.fft.idct(coefficients.reshape(len(codes), CHUNK_STEPS, -1) / self._scale, axis=1, norm="ortho")


def fit(config: FastConfig, chunks: Sequence[Chunk]) -> dict[str, bytes]:
    """Trains a FAST tokenizer on `chunks`, and returns its files' contents.

    The alphabet holds every coefficient of a chunk as large as any of `chunks`, so only rounding loses anything.
    """
    largest = max(CHUNK_STEPS**0.5, *(np.linalg.norm(chunk, axis=0).max() for chunk in chunks))
    reach = math.ceil(config.scale * largest)
    alphabet = [chr(n) for n in range(2 * reach + 1)]
    if config.vocabulary < len(alphabet):
        raise UserError(f"vocabulary is {config.vocabulary}, but this scale needs at least {len(alphabet)}; raise it")
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE())
    bpe.decoder = tokenizers.decoders.Fuse()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=config.vocabulary, min_frequency=2, initial_alphabet=alphabet, show_progress=False
    )
    bpe.train_from_iterator((to_characters(chunk, config.scale, -reach) for chunk in chunks), trainer)
    settings = {"scale": config.scale, "min_token": -reach, "vocab_size": bpe.get_vocab_size()}
    return {SETTINGS: json.dumps(settings).encode(), TOKENIZER: bpe.to_str().encode()}
