"""Cuts a byte-level BPE tokenizer down to some of its tokens. It can still encode any text, in smaller pieces."""

import json
from collections.abc import Iterable

import tokenizers

from egolap.errors import UserError


def prune(tokenizer: tokenizers.Tokenizer, needed: Iterable[int], size: int) -> tokenizers.Tokenizer:
    """Keeps the `needed` ids, the bytes and the special tokens, and then the earliest merges, to `size` in all."""
    if not isinstance(tokenizer.decoder, tokenizers.decoders.ByteLevel):
        raise UserError("only a byte-level tokenizer, such as SmolVLM's, can lose tokens; set adapt.vocabulary=0")
    fields = json.loads(tokenizer.to_str())
    ids, merges = tokenizer.get_vocab(), fields["model"]["merges"]
    parts = {left + right: (left, right) for left, right in merges}
    kept = ids.keys() - parts.keys()

    def keep(token: str) -> None:
        """Keeps a token, with all from which it is merged."""
        if token not in kept:
            kept.add(token)
            for part in parts[token]:
                keep(part)

    tokens = {index: token for token, index in ids.items()}
    for index in needed:
        keep(tokens[index])
    if len(kept) > size:
        raise UserError(f"adapt.vocabulary is {size}, but bytes, the grammar and the data need {len(kept)}; raise it")
    for token in parts:
        if len(kept) < size:
            keep(token)

    new_ids = {token: index for index, token in enumerate(sorted(kept, key=ids.__getitem__))}
    fields["model"]["vocab"] = {token: new_ids[token] for token in fields["model"]["vocab"] if token in kept}
    fields["model"]["merges"] = [pair for pair in merges if {*pair, "".join(pair)} <= kept]
    fields["added_tokens"] = [token | {"id": new_ids[token["content"]]} for token in fields["added_tokens"]]
    return tokenizers.Tokenizer.from_str(json.dumps(fields))


def kept_ids(before_json: str, after_json: str) -> list[int]:
    """Lists the id that each token of a pruned tokenizer had before."""
    before, after = (tokenizers.Tokenizer.from_str(each).get_vocab() for each in (before_json, after_json))
    return sorted(before[token] for token in after)
