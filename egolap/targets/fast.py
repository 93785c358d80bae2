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


def spell(chunk: Chunk, scale: float, lowest: int) -> str:
    """One character for each coefficient. The alphabet runs from `lowest` to its negative."""
    coefficients = np.rint(scale * scipy.fft.dct(chunk, axis=0, norm="ortho")).astype(int)
    return "".join(map(chr, (coefficients.ravel().clip(lowest, -lowest) - lowest).tolist()))


class Fast:
    FILES = (SETTINGS, TOKENIZER)

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self.files, settings = files, json.loads(files[SETTINGS])
        self._scale, self._lowest = float(settings["scale"]), int(settings["min_token"])
        self._pairs = tokenizers.Tokenizer.from_buffer(files[TOKENIZER])
        self._pairs.no_truncation()
        self._pairs.no_padding()
        self.size = self._pairs.get_vocab_size()

    def encode(self, chunks: Sequence[Chunk]) -> list[list[int]]:
        texts = [spell(chunk, self._scale, self._lowest) for chunk in chunks]
        return [each.ids for each in self._pairs.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, codes: Sequence[Sequence[int]], columns: int) -> Float[np.ndarray, "B steps action"]:
        """A released tokenizer drops a coefficient that is not in its alphabet. What is then missing counts as zero."""
        coefficients = np.zeros((len(codes), CHUNK_STEPS * columns))
        for row, text in zip(coefficients, self._pairs.decode_batch(codes), strict=True):
            row[: len(text)] = [ord(character) + self._lowest for character in text[: len(row)]]
        return scipy.fft.idct(coefficients.reshape(len(codes), CHUNK_STEPS, -1) / self._scale, axis=1, norm="ortho")


def fit(config: FastConfig, chunks: Sequence[Chunk]) -> dict[str, bytes]:
    """The alphabet holds every coefficient of a chunk as large as any of `chunks`, so only rounding loses anything."""
    largest = max(CHUNK_STEPS**0.5, *(np.linalg.norm(chunk, axis=0).max() for chunk in chunks))
    reach = math.ceil(config.scale * largest)
    if config.vocabulary < len(alphabet := [chr(n) for n in range(2 * reach + 1)]):
        raise UserError(f"vocabulary is {config.vocabulary}, but this scale needs at least {len(alphabet)}; raise it")
    pairs = tokenizers.Tokenizer(tokenizers.models.BPE())
    pairs.decoder = tokenizers.decoders.Fuse()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=config.vocabulary, min_frequency=2, initial_alphabet=alphabet, show_progress=False
    )
    pairs.train_from_iterator((spell(chunk, config.scale, -reach) for chunk in chunks), trainer)
    settings = {"scale": config.scale, "min_token": -reach, "vocab_size": pairs.get_vocab_size()}
    return {SETTINGS: json.dumps(settings).encode(), TOKENIZER: pairs.to_str().encode()}
