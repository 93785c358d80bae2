"""Text as token ids, and fitting a tokenizer for a model that is trained from scratch."""

import re
from collections.abc import Iterable, Sequence
from typing import Literal

import tokenizers

from egolap.config.model import Conventions, TrunkConfig
from egolap.errors import UserError
from egolap.language import grammar, grounding, prompt

REPEAT_LAST_PROMPT_TOKEN = -1  # stands in for an empty marker; see `trunk.Prefix.for_text`
SPECIAL = ("<pad>", "<eos>", "<bos>")
CODE, SEGMENT = "<code{}>", "<seg000>"
MAX_PROMPT_TOKENS = 1024
MAX_RATIONALE_TOKENS = 512


class Tokenizer:
    """Converts prompts and targets to token ids, and completions back to text.

    Prompt, markers, rationale and action are encoded apart, so that no token spans two of them. `trunk` has the special
    tokens' ids, which by default are Gemma's.
    """

    def __init__(self, tokenizer_json: str, conventions: Conventions, trunk: TrunkConfig | None = None) -> None:
        self.conventions = conventions
        self._trunk = trunk or TrunkConfig()
        self.eos = self._trunk.eos
        self._tokenizer = tokenizers.Tokenizer.from_str(tokenizer_json)
        self._tokenizer.encode_special_tokens = True  # "<eos>" in an instruction is text
        self.size = self._tokenizer.get_vocab_size()

    def encode(self, text: str) -> list[int]:
        """Encodes text, with no special tokens."""
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        """Decodes a batch. Special tokens stay visible, so that a stray one makes a completion invalid."""
        return self._tokenizer.decode_batch(sequences, skip_special_tokens=False)

    def prompt(self, text: str) -> list[int]:
        """Encodes a prompt with the chat template around it, and refuses one that is too long."""
        ids = [*self._trunk.before_prompt, *self.encode(text), *self._trunk.after_prompt]
        if len(ids) > MAX_PROMPT_TOKENS:
            raise UserError(f"the prompt '{text[:60]}…' has over {MAX_PROMPT_TOKENS} tokens; shorten its instruction")
        return ids

    def marker(self, mode: Literal["action", "reasoning"]) -> list[int]:
        """Returns the forced first tokens of a completion (its prefill), by which the caller picks the mode."""
        if mode == "reasoning" and not self.conventions.reason_marker:
            raise UserError("this checkpoint has no markers, so it gives no rationales; use the action mode")
        text = self.conventions.action_marker if mode == "action" else self.conventions.reason_marker
        return self.encode(text) or [REPEAT_LAST_PROMPT_TOKEN]

    def split(self, text: str, reasoning: bool) -> tuple[str, str]:
        """Splits a completion into rationale and action. In reasoning mode, one without the action marker has none."""
        if not reasoning:
            return "", text
        rationale, marker, action = text.rpartition(self.conventions.action_marker)
        return (rationale, action) if marker else (text, grammar.Invalid.NO_MARKER)

    def target(
        self, action: str | list[int], rationale: str = "", learn_rationale: bool = False
    ) -> tuple[list[int], list[bool]]:
        """Encodes a training target, and marks the tokens that get loss (§3.5).

        `action` is text, or token ids already. A long rationale is cut, the action never.
        """
        action_marker = self.conventions.action_marker
        if rationale and action_marker:
            forced = self.marker("reasoning")
            reasoning = self.encode(f" {prompt.clean(rationale)}")[:MAX_RATIONALE_TOKENS]
            reasoning += self.encode(f" {action_marker}")
        else:
            forced = self.marker("action")
            reasoning = []
        if isinstance(action, str):
            action = self.encode(f" {action}" if action_marker else action)
        answer = [*action, self.eos]
        loss_mask = [False] * len(forced) + [learn_rationale] * len(reasoning) + [True] * len(answer)
        return forced + reasoning + answer, loss_mask

    def code_ids(self, count: int) -> range:
        """Returns the ids of an action tokenizer's codes. In PaliGemma they count down from `<seg000>` (openpi)."""
        first = self._tokenizer.token_to_id(CODE.format(0))
        last = self._tokenizer.token_to_id(CODE.format(count - 1))
        if first is not None and last is not None:
            return range(first, last + 1)
        top = self._tokenizer.token_to_id(SEGMENT)
        if top is None or top < 2 * count:
            raise UserError(f"this checkpoint has no spare tokens for {count} codes; start from scratch or PaliGemma")
        return range(top - 1, top - 1 - count, -1)

    def numbers(self) -> dict[int, float]:
        """Maps the ids of whole numbers to their values, and those of locations to a range of their own."""
        values = {f" {n}": float(n) for n in range(prompt.BINS)}
        values |= {text: prompt.BINS * (2 + n / grounding.BINS) for n, text in enumerate(grounding.LOCATIONS)}
        encoded = [(self.encode(text), value) for text, value in values.items()]
        return {ids[0]: value for ids, value in encoded if len(ids) == 1}


def fit_tokenizer(
    texts: Iterable[str],
    conventions: Conventions,
    vocabulary: int,
    locations: bool = False,
    codes: int = 0,
    joint_space: bool = False,
) -> str:
    """Fits a byte-level BPE tokenizer to `texts`, and returns it as JSON.

    Each number to 255, and each fixed piece of the prompt and grammar, is one token. Tokens for `locations`, `codes`
    and the prompt of `joint_space` come on top of `vocabulary`.
    """
    fixed = [*template_pieces(conventions), *(f" {n}" for n in range(prompt.BINS))]
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    least = len(SPECIAL) + len(alphabet) + len(fixed)
    if vocabulary < least:
        raise UserError(f"model.trunk.vocabulary is {vocabulary}, but bytes and the grammar need {least}; raise it")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocabulary - len(fixed), special_tokens=list(SPECIAL), initial_alphabet=alphabet, show_progress=False
    )
    pieces = (piece for text in texts for piece in re.split(r"<loc\d{4}>", f" {prompt.clean(text)}"))
    tokenizer.train_from_iterator(pieces, trainer)
    if locations:
        fixed += grounding.LOCATIONS
    if joint_space:
        fixed.append(prompt.REQUEST.format(frame=prompt.SPACE_NAMES["joint"]))
    tokenizer.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in fixed])
    tokenizer.add_special_tokens([CODE.format(code) for code in range(codes)])
    return tokenizer.to_str()


def template_pieces(conventions: Conventions) -> list[str]:
    """Lists the fixed text that comes between the numbers of a prompt or an action."""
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
