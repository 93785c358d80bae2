"""Text as token ids, and fitting a tokenizer for a model that is trained from scratch."""

import re
from collections.abc import Iterable, Sequence
from typing import Literal

import tokenizers

from egolap.config.model import Conventions
from egolap.errors import UserError
from egolap.language import grammar, grounding, prompt

PAD, EOS, BOS = 0, 1, 2  # as in PaliGemma
ECHO = -1  # an empty marker: the text opens with the prompt's last token; see `trunk.Prefix.before`
SPECIAL = ("<pad>", "<eos>", "<bos>")
CODE, SEGMENT = "<code{}>", "<seg000>"
MAX_PROMPT_TOKENS = 1024
MAX_RATIONALE_TOKENS = 512


class Tokenizer:
    """Prompt, markers, rationale and action are encoded apart, so that no token spans two of them."""

    def __init__(self, tokenizer_json: str, conventions: Conventions) -> None:
        self.conventions = conventions
        self._tokenizer = tokenizers.Tokenizer.from_str(tokenizer_json)
        self._tokenizer.encode_special_tokens = True  # "<eos>" in an instruction is text
        self.size = self._tokenizer.get_vocab_size()

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        """Special tokens stay visible, so that a stray one makes a completion invalid."""
        return self._tokenizer.decode_batch(sequences, skip_special_tokens=False)

    def prompt(self, text: str) -> list[int]:
        ids = [BOS, *self.encode(text)]
        if len(ids) > MAX_PROMPT_TOKENS:
            raise UserError(f"the prompt '{text[:60]}…' has over {MAX_PROMPT_TOKENS} tokens; shorten its instruction")
        return ids

    def marker(self, mode: Literal["action", "reasoning"]) -> list[int]:
        """The given first tokens of a target, by which the caller picks the mode."""
        if mode == "reasoning" and not self.conventions.reason_marker:
            raise UserError("this checkpoint has no markers, so it gives no rationales; use the action mode")
        text = self.conventions.action_marker if mode == "action" else self.conventions.reason_marker
        return self.encode(text) or [ECHO]

    def split(self, text: str, reasoning: bool) -> tuple[str, str]:
        """A completion's rationale and action. In reasoning mode, one without the second marker has no action."""
        if not reasoning:
            return "", text
        rationale, marker, action = text.rpartition(self.conventions.action_marker)
        return (rationale, action) if marker else (text, grammar.Invalid.NO_MARKER)

    def target(
        self, action: str | list[int], rationale: str = "", learn_rationale: bool = False
    ) -> tuple[list[int], list[bool]]:
        """A target's ids, and which of them get loss (§3.5). A long rationale is cut, the action never."""
        marked = bool(self.conventions.action_marker)
        rationale = rationale if marked else ""
        given = self.marker("reasoning" if rationale else "action")
        reasons = []
        if rationale:
            reasons = self.encode(f" {prompt.clean(rationale)}")[:MAX_RATIONALE_TOKENS]
            reasons += self.encode(f" {self.conventions.action_marker}")
        answer = [*(self.encode(" " * marked + action) if isinstance(action, str) else action), EOS]
        return given + reasons + answer, [False] * len(given) + [learn_rationale] * len(reasons) + [True] * len(answer)

    def code_ids(self, count: int) -> range:
        """The token for each of a codec's codes. In PaliGemma they count down from below `<seg000>`, as in openpi."""
        first, last = (self._tokenizer.token_to_id(CODE.format(code)) for code in (0, count - 1))
        if first is not None and last is not None:
            return range(first, last + 1)
        if (top := self._tokenizer.token_to_id(SEGMENT)) is None or top < 2 * count:
            raise UserError(f"this checkpoint has no spare tokens for {count} codes; start from scratch or PaliGemma")
        return range(top - 1, top - 1 - count, -1)

    def numbers(self) -> dict[int, float]:
        """Token id to value, for the tokens that are whole numbers; and for locations, in a range of their own."""
        values = {f" {n}": float(n) for n in range(prompt.BINS)}
        values |= {text: prompt.BINS * (2 + n / grounding.BINS) for n, text in enumerate(grounding.LOCATIONS)}
        return {ids[0]: value for text, value in values.items() if len(ids := self.encode(text)) == 1}


def fit_tokenizer(
    texts: Iterable[str], conventions: Conventions, vocabulary: int, locations: bool = False, codes: int = 0
) -> str:
    """Byte-level BPE over `texts`. Each number to 255, and each fixed stretch of text between numbers, is one token.

    Tokens for `locations` and `codes` come on top of `vocabulary`.
    """
    fixed = [*_fixed_stretches(conventions), *(f" {n}" for n in range(prompt.BINS))]
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    if vocabulary < (least := len(SPECIAL) + len(alphabet) + len(fixed)):
        raise UserError(f"model.trunk.vocabulary is {vocabulary}, but bytes and the grammar need {least}; raise it")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocabulary - len(fixed), special_tokens=list(SPECIAL), initial_alphabet=alphabet, show_progress=False
    )
    pieces = (piece for text in texts for piece in re.split(r"<loc\d{4}>", f" {prompt.clean(text)}"))
    tokenizer.train_from_iterator(pieces, trainer)
    fixed += grounding.LOCATIONS * locations
    tokenizer.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in fixed])
    tokenizer.add_special_tokens([CODE.format(code) for code in range(codes)])
    return tokenizer.to_str()


def _fixed_stretches(conventions: Conventions) -> list[str]:
    phrases = [words for axis in grammar.AXES for words in (axis.positive, axis.negative)] + [*grammar.GRIPPER_PHRASES]
    before = ["", *(f" {unit}," for unit in dict.fromkeys(axis.unit for axis in grammar.AXES))]
    markers = conventions.action_marker, conventions.reason_marker, f" {conventions.action_marker}"
    return [
        prompt.OPENING,
        *(prompt.REQUEST.format(frame=name) for name in prompt.FRAME_NAMES.values()),
        prompt.CLOSING,
        *(markers if conventions.action_marker else ()),
        f" {grammar.ARM_LABELS[0]}",
        f". {grammar.ARM_LABELS[1]}",
        *(f"{unit} {phrase}" for unit in before for phrase in phrases),
    ]
