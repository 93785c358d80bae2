"""The reward role: token ids in, scores out, a whole step at a time."""

from collections.abc import Sequence

import numpy as np

from egolap.config.grpo import RewardConfig
from egolap.config.model import Conventions
from egolap.language.grammar import Invalid
from egolap.language.tokens import Tokenizer
from egolap.rewards.scoring import Scorer, TextGroup
from egolap.rollouts import Completions, Scores, Target


class RewardService:
    """Decodes sampled tokens and scores them. With `reasoning`, only the text after the action marker counts."""

    def __init__(self, config: RewardConfig, tokenizer_json: str, conventions: Conventions, reasoning: bool) -> None:
        self._scorer = Scorer(config)
        self._tokenizer = Tokenizer(tokenizer_json, conventions)
        self._reasoning = reasoning

    def score(self, targets: Sequence[Target], samples: Sequence[Completions]) -> list[Scores]:
        """Scores each group of `samples` against its target."""
        return self._scorer.score([self._decode(*pair) for pair in zip(targets, samples, strict=True)])

    def _decode(self, target: Target, samples: Completions) -> TextGroup:
        ends = samples.lengths - samples.finished  # without the EOS
        sequences = [ids[:end].tolist() for ids, end in zip(samples.tokens, ends.tolist(), strict=True)]
        texts = self._tokenizer.decode(sequences)
        actions = [self._tokenizer.split(text, True)[1] for text in texts] if self._reasoning else texts.copy()
        for index in np.flatnonzero(~samples.finished):
            actions[index] = Invalid.UNFINISHED
        return TextGroup(target=target, texts=list(map(str.strip, texts)), actions=actions)
